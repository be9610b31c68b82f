"""The published method in float64 NumPy, for complete rows. It shares no code with the package."""

import numpy as np


def compute_steps(contexts):
    """[N, d] grid steps, without the constant axes."""
    points = contexts[:, np.ptp(contexts, axis=0) > 0]
    levels = np.array([len(np.unique(column)) for column in points.T])
    if levels.prod() != len(points):
        levels = len(points) ** (1 / points.shape[1])
    return ((points - points.min(axis=0)) / np.ptp(points, axis=0) * (levels - 1)).round(9)


def fit_slopes(steps, sources, values):
    offsets = (steps[sources][:, None] - steps[None]).reshape(-1, steps.shape[1])
    design = np.column_stack([np.minimum(offsets, 0), np.maximum(offsets, 0), np.ones(len(offsets))])
    observed_mask = ~np.isnan(values.ravel())
    return np.split(np.linalg.lstsq(design[observed_mask], values.ravel()[observed_mask])[0][:-1], 2)


def compute_criteria(steps, sources, rows):
    """The two spreads of criterion 1 and the slopes of criterion 2."""
    centred = rows - rows.mean(axis=0)
    diagonal = centred[np.arange(len(sources)), sources]
    return diagonal.std(), centred.std(axis=1).mean(), *fit_slopes(steps, sources, centred)


def is_mountain(steps, sources, rows):
    quality, transfer, left, right = compute_criteria(steps, sources, rows)
    return quality < transfer and ((left > 1e-9) & (right < -1e-9)).sum() > len(left) / 2


def compute_l1_distances(points, others):
    return np.abs(points[:, None] - others[None]).sum(axis=-1)


def score_proximity(steps, point):
    """Scores for the nearest task, with halves going to the even coordinate."""
    return -compute_l1_distances((point + 1e-6 * np.sign(point.round(6).round() - point))[None], steps)[
        0
    ].round(8)


def score_clustering(steps, picks):
    nearest = compute_l1_distances(steps[picks], steps).min(axis=0, initial=1e6)
    centroids, moving = steps.copy(), np.arange(len(steps))
    for _ in range(300):
        members = compute_l1_distances(centroids[moving], steps) < nearest - 1e-9
        sizes = members.sum(axis=1, keepdims=True)
        moved = np.where(sizes > 0, members @ steps / np.maximum(sizes, 1), centroids[moving])
        changed = np.abs(moved - centroids[moving]).max(axis=1) > 1e-12
        centroids[moving], moving = moved, moving[changed]
        if not len(moving):
            break
    totals = np.minimum(compute_l1_distances(centroids, steps), nearest).sum(axis=1)
    return score_proximity(steps, centroids[totals.round(6).argmin()])


def constrain_parameters(raw):
    length, scale, noise = np.logaddexp(raw[1:], 0)
    return raw[0], length, scale, noise + 1e-4


def compute_squared_distances(points, others):
    return ((points[:, None] - others[None]) ** 2).sum(axis=-1)


def compute_gp_loss(raw, squared, values):
    """The negative log marginal likelihood per point, and its gradient."""
    mean, length, scale, noise = constrain_parameters(raw)
    shape, identity = np.exp(-squared / 2 / length**2), np.eye(len(values))
    inverse = np.linalg.inv(scale * shape + noise * identity)
    alpha = inverse @ (values - mean)
    loss = (alpha @ (values - mean) - np.linalg.slogdet(inverse)[1]) / 2
    derivatives = scale * shape * squared / length**3, shape, identity
    gradient = np.array(
        [((inverse - np.outer(alpha, alpha)) * derivative).sum() / 2 for derivative in derivatives]
    )
    return loss / len(values), np.array([-alpha.sum(), *gradient / (1 + np.exp(-raw[1:]))]) / len(values)


def fit_gp(raw, points, values):
    squared = compute_squared_distances(points, points)
    first, second, previous = 0, 0, np.inf
    for step in range(1, 501):
        loss, gradient = compute_gp_loss(raw, squared, values)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        raw = raw - 0.1 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        if abs(loss - previous) < 1e-5:
            break
        previous = loss
    return raw


def predict_gp(raw, points, values, queries):
    mean, length, scale, noise = constrain_parameters(raw)
    cross = scale * np.exp(-compute_squared_distances(points, queries) / 2 / length**2)
    kernel = scale * np.exp(-compute_squared_distances(points, points) / 2 / length**2)
    solved = np.linalg.solve(kernel + noise * np.eye(len(points)), cross)
    return mean + (values - mean) @ solved, np.sqrt(scale - (cross * solved).sum(axis=0) + noise)


def score_gp(steps, picks, rows, raw):
    """The scores, and the hyperparameters to carry over."""
    if not picks:
        return score_proximity(steps, steps.max(axis=0) / 2), raw
    rows = (rows - rows.min()) / (np.ptp(rows) or 1)
    diagonal, best = rows[np.arange(len(picks)), picks], rows.max(axis=0)
    raw = fit_gp(raw, steps[picks], diagonal)
    if len(picks) < 3:
        return -best, raw
    mean, std = predict_gp(raw, steps[picks], diagonal, steps)
    left, right = fit_slopes(steps, picks, rows)
    offsets = steps[:, None] - steps[None]
    transfer = np.minimum(offsets, 0) @ left + np.maximum(offsets, 0) @ right
    predicted = (mean + np.sqrt(np.log(len(picks) + 1)) * std)[:, None] + transfer
    return np.maximum(predicted - best, 0).mean(axis=1), raw


def select_tasks(name, contexts, returns, budget, forced=None):
    """Each round's (strategy, scores, pick) for "m", "gp" or "mgp". `forced` overrides the picks."""
    steps, returns, raw = compute_steps(contexts), returns.astype(np.float64), np.zeros(4)
    picks, rounds = [], []
    for k in range(budget):
        if name == "m" or (name == "mgp" and (k < 6 or is_mountain(steps, picks, returns[picks]))):
            strategy, scores = "m", score_clustering(steps, picks)
        else:
            strategy, (scores, raw) = "gp", score_gp(steps, picks, returns[picks], raw)
        scores[picks] = -np.inf
        rounds.append((strategy, scores, int(scores.argmax())))
        picks.append(rounds[-1][2] if forced is None else forced[k])
    return rounds
