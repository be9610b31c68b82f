"""Estimation of each policy's expected return on each target from noisy, incomplete rows.

    return[policy, target] = difficulty[target] + effect[policy, target] + noise

The policy effect varies smoothly with the target. Only the contenders (see `dominance`) determine the
difficulty and the noise model: any other row is estimated relative to them and changes no other estimate.
The result never contradicts measured dominance.

The functions accept NumPy and JAX arrays, and import JAX only for the latter.
"""

from typing import Any, NamedTuple

from mbtl_jax.arrays import MIN_DENOMINATOR, compute_mean, fori_loop
from mbtl_jax.portfolio import dominance
from mbtl_jax.portfolio.noise import fit_noise_model
from mbtl_jax.tasks.neighbours import Neighbours

SWEEP_COUNT, INCOMPLETE_SWEEP_COUNT = 16, 60  # Jacobi iterations without and with missing entries
DAMPING = 0.85
MAX_CORRECTION = (
    3.0  # times a row's mean absolute residual, which preserves discontinuities and isolated peaks
)
MAX_SCORE = 1e4  # in units of the contenders' range: its fourth power must fit in float32


class SmoothedReturns(NamedTuple):
    """The estimated returns of K policies on N targets."""

    mean: Any  # [K, N]; NaN where a policy failed, and in a row without any score
    variance: Any  # [K, N] the approximate error variance of `mean`, from neighbouring residuals


def smooth_returns(neighbours: Neighbours, rows: Any, episodes: Any = None) -> SmoothedReturns:
    """Shrink each return toward its neighbours according to the estimated noise, and fill missing entries.

    Args:
        neighbours: The targets' neighbours.
        rows: [K, N] returns, of which higher is better. An entry is a failure if it is -inf, or NaN with a
            positive episode count. Any other non-finite entry is missing.
        episodes: [K, N] each entry's episode count. By default the counts are equal.

    Returns:
        The estimates and their variances.
    """
    xp = rows.__array_namespace__()
    rows = rows.T  # Targets first, so that neighbours are gathered as contiguous rows.
    observed = xp.isfinite(rows)
    failed = (rows == -xp.inf) | (False if episodes is None else ~observed & (episodes.T > 0))
    returns = xp.where(observed, rows, xp.nan)
    counts = xp.where(observed, 1 if episodes is None else xp.maximum(episodes.T, 1), 0).astype(xp.float32)

    dominates = dominance.compute_dominance(xp.where(failed, -xp.inf, returns))
    undominated = xp.where(dominates.any(axis=0)[None], xp.nan, returns)
    contenders = dominance.find_contenders(neighbours, undominated)
    mean, variance = _estimate_returns(
        neighbours, returns, counts, contenders, dominance.mask_best(undominated)
    )
    mean = dominance.clip_locally_dominated(
        neighbours, xp.where(failed, xp.nan, mean), undominated, contenders
    )
    return SmoothedReturns(dominance.clip_dominated(mean, returns, dominates).T, variance.T)


def _estimate_returns(
    neighbours: Neighbours, returns: Any, counts: Any, contenders: Any, is_best: Any
) -> tuple[Any, Any]:
    """Return the mean and variance [N, K], by damped Jacobi sweeps over the policy effects.

    Where no contender is measured, the entries of `is_best` [N, K] give the target's difficulty.
    """
    xp, observed = returns.__array_namespace__(), counts > 0
    fitted, has_scores = observed & contenders, observed.any(axis=0, keepdims=True)
    # Offsets from an observed entry are exact, so a large mean does not round small differences away.
    origin = xp.where(fitted.any(), xp.where(fitted, returns, -xp.inf).max(), 0)
    offsets = xp.where(observed, returns - origin, 0)
    score_range = xp.where(fitted, -offsets, 0).max()
    unit = xp.maximum(xp.where(score_range > 0, score_range, xp.abs(offsets).max()), MIN_DENOMINATOR)
    scores = xp.clip(offsets / unit, -MAX_SCORE, MAX_SCORE).astype(xp.float32)

    model = fit_noise_model(neighbours, scores, counts, contenders)
    reliability = counts / xp.maximum(counts + model.noise_ratio, MIN_DENOMINATOR)
    difficulty_weights = xp.where(
        fitted.any(axis=1, keepdims=True), reliability * model.precision, reliability * is_best
    )
    difficulty_weights = difficulty_weights / xp.maximum(
        difficulty_weights.sum(axis=1, keepdims=True), MIN_DENOMINATOR
    )

    def average_neighbours(values: Any) -> Any:
        return neighbours.compute_weighted_sum(model.weights, values)

    def compute_residuals(predicted: Any, difficulty: Any) -> tuple[Any, Any]:
        """Return the updated `difficulty` [N, 1], and each score minus that and the `predicted` effect."""
        estimate = (difficulty_weights * (scores - predicted)).sum(axis=1, keepdims=True)
        difficulty = xp.where(observed.any(axis=1, keepdims=True), estimate, average_neighbours(difficulty))
        return difficulty, xp.where(observed, scores - predicted - difficulty, 0)

    def estimate_noise(residuals: Any) -> Any:
        bound = MAX_CORRECTION * compute_mean(xp.abs(residuals), observed, axis=0)
        return xp.clip((1 - reliability) * residuals, -bound, bound)

    # The count is per row, so that a non-contender's missing entries change no other row's estimates.
    is_incomplete = has_scores & ~observed.all(axis=0, keepdims=True)
    is_incomplete = is_incomplete | (is_incomplete & contenders).any()
    sweep_counts = xp.where(is_incomplete, INCOMPLETE_SWEEP_COUNT, SWEEP_COUNT) * (
        is_incomplete | (model.noise_ratio > 0).any()
    )

    def run_sweep(iteration: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        effects, difficulty = state
        predicted = average_neighbours(effects)
        difficulty, residuals = compute_residuals(predicted, difficulty)
        update = DAMPING * (predicted + residuals - estimate_noise(residuals) - effects)
        return xp.where(iteration < sweep_counts, effects + update, effects), difficulty

    policy_means = compute_mean(scores, observed, axis=0)
    difficulty, residuals = compute_residuals(policy_means, xp.zeros((len(scores), 1), xp.float32))
    effects, difficulty = fori_loop(xp, sweep_counts.max(), run_sweep, (policy_means + residuals, difficulty))

    # The trend weights can be negative, so they are applied once, and never to a missing entry.
    extrapolated = neighbours.compute_weighted_sum(model.trend_weights, effects)
    predicted = xp.where(observed, extrapolated, average_neighbours(effects))
    difficulty, residuals = compute_residuals(predicted, difficulty)
    corrected = returns - unit * estimate_noise(residuals)
    mean = xp.where(observed, corrected, origin + unit * (predicted + difficulty))
    squares, square_counts = (values + 2 * average_neighbours(values) for values in (residuals**2, observed))
    variance = unit**2 * squares / xp.maximum(square_counts, MIN_DENOMINATOR) / (counts + 1)
    return xp.where(has_scores, mean, xp.nan), variance
