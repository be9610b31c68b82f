"""Allocation of evaluation episodes to the entries that could change the assignment of policies to tasks.

Every policy is first screened with a fraction of its episodes. The remaining episodes go to the entries with
the highest expected improvement over their target's incumbent, the policy with the best smoothed return.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from mbtl_jax.portfolio.smoothing import SmoothedReturns, smooth_returns
from mbtl_jax.tasks.neighbours import Neighbours

SCREENING_FRACTION = 0.25  # of the episodes per entry, and of the targets
MIN_SCREENED_TARGETS = 512
PASS_COUNT = 4
MIN_RELATIVE_GAIN = 1e-6  # of the range of the returns: a smaller expected improvement counts as 0

# Maps an entry mask [k, N] and a pass index to those entries' mean returns [k, N] on that pass's episodes.
EvaluateEntries = Callable[[np.ndarray, int], np.ndarray]


class Scores(NamedTuple):
    """The mean returns of k policies on N targets, and their sample sizes."""

    rows: np.ndarray  # [k, N]; NaN where not evaluated, or where an episode's return was non-finite
    episodes: np.ndarray  # [k, N] each entry's episode count


def allocate_screening_episodes(
    task_count: int, episodes: int, seed: int, include_all_targets: bool
) -> np.ndarray:
    """Return the episode counts of a policy's first evaluation.

    Args:
        task_count: N.
        episodes: The episode count per entry of a full evaluation. If it is 1, every target is included.
        seed: Seeds the sample of targets.
        include_all_targets: Whether to screen every target instead of a sample.

    Returns:
        [N] episode counts; 0 outside the sample.
    """
    sample_size = max(MIN_SCREENED_TARGETS, SCREENING_FRACTION * task_count)
    is_sampled = np.random.default_rng(seed).permutation(task_count) < sample_size
    return (is_sampled | include_all_targets | (episodes == 1)) * math.ceil(SCREENING_FRACTION * episodes)


def allocate_episodes(
    neighbours: Neighbours,
    scores: Scores,
    weights: np.ndarray,
    evaluate: EvaluateEntries,
    episodes: int,
    max_total_episodes: int,
) -> Scores:
    """Evaluate the entries of `select_entries` on new episodes, in up to `PASS_COUNT` passes.

    It stops early if no entry has an expected improvement, or if the returns are deterministic.

    Args:
        neighbours: The targets' neighbours, for smoothing.
        scores: The results of screening.
        weights: [N] the targets' weights.
        evaluate: Evaluates the selected entries of one pass.
        episodes: The episode count per entry in one call of `evaluate`.
        max_total_episodes: The maximum total episode count, including those of `scores`.

    Returns:
        `scores` with the new episodes merged in.
    """
    for pass_index in range(PASS_COUNT):
        max_entry_count = (
            (max_total_episodes - scores.episodes.sum()) // episodes // (PASS_COUNT - pass_index)
        )
        estimate = smooth_returns(neighbours, *scores)
        entry_mask = select_entries(estimate, scores.episodes, weights, max_entry_count)
        if not entry_mask.any():
            break
        new_rows = evaluate(entry_mask, pass_index)
        is_deterministic = (scores.episodes[entry_mask] > 0).all() and np.array_equal(
            new_rows[entry_mask], scores.rows[entry_mask], equal_nan=True
        )
        scores = merge_scores(scores, estimate.mean, entry_mask, new_rows, episodes)
        if is_deterministic:
            break
    return scores


def select_entries(
    estimate: SmoothedReturns, episodes: np.ndarray, weights: np.ndarray, max_entry_count: int
) -> np.ndarray:
    """Select the entries with the highest weighted expected improvement, and their targets' incumbents.

    With s the standard deviation of an entry's difference from the incumbent and z that difference over s,
    the expected improvement is s (z Phi(z) + phi(z)).

    Args:
        estimate: The smoothed returns [k, N].
        episodes: [k, N] each entry's episode count so far.
        weights: [N] the targets' weights.
        max_entry_count: The maximum number of selected entries, including the incumbents.

    Returns:
        [k, N] bool.
    """
    means, targets = np.nan_to_num(estimate.mean, nan=-np.inf), np.arange(len(weights))
    incumbents, is_finite = means.argmax(axis=0), np.isfinite(means)
    std = np.sqrt(estimate.variance + estimate.variance[incumbents, targets][None]).astype(np.float64)
    with np.errstate(all="ignore"):
        z = (means - means[incumbents, targets][None]) / std
        gains = std * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
    gains = np.nan_to_num(gains) * (weights / weights.mean())[None]
    # An incumbent whose return is only interpolated has priority, even if it has no challenger.
    is_interpolated = (episodes[incumbents, targets] == 0) & is_finite[incumbents, targets]
    gains[incumbents, targets] = np.where(is_interpolated, np.inf, 0)

    order = np.argsort(-gains, axis=None, kind="stable")
    order = order[: np.count_nonzero(gains > MIN_RELATIVE_GAIN * np.ptp(means[is_finite]))]
    rows, columns = np.divmod(order, len(targets))
    # A challenger costs one entry, and the first candidate of each target adds one for the incumbent.
    costs = (rows != incumbents[columns]).astype(int)
    costs[np.unique(columns, return_index=True)[1]] += 1
    is_selected, entry_mask = costs.cumsum() <= max_entry_count, np.zeros(means.shape, bool)
    rows, columns = rows[is_selected], columns[is_selected]
    entry_mask[rows, columns] = entry_mask[incumbents[columns], columns] = True
    return entry_mask


def merge_scores(
    scores: Scores, estimates: np.ndarray, entry_mask: np.ndarray, new_rows: np.ndarray, episodes: int
) -> Scores:
    """Merge the mean returns of new episodes into `scores`.

    All policies are evaluated on the same episodes of a target (common random numbers), so part of their
    noise is shared. The mean change of the evaluated entries estimates that part. It is applied to the
    whole column, so that evaluated and other entries stay comparable.

    Args:
        scores: The previous results.
        estimates: [k, N] the smoothed returns, which replace previous entries that have no episode.
        entry_mask: [k, N] bool, the evaluated entries.
        new_rows: [k, N] their mean returns on the new episodes.
        episodes: The number of new episodes per evaluated entry.

    Returns:
        The updated returns and episode counts.
    """
    previous = np.where(scores.episodes > 0, scores.rows, estimates)
    changes = np.ma.masked_invalid(np.where(entry_mask, new_rows - previous, np.nan))
    mean_change = changes.mean(axis=0).filled(0)[None]
    column_update = mean_change * episodes / (episodes + scores.episodes.max(axis=0, keepdims=True))
    entry_update = (new_rows - previous - mean_change) * episodes / (episodes + scores.episodes)
    rows = np.where(entry_mask, previous + column_update + entry_update, scores.rows + column_update)
    # Clip to the observed range: the column update could otherwise exceed the environment's maximum return.
    observed = np.ma.masked_invalid([scores.rows, np.where(entry_mask, new_rows, np.nan)])
    return Scores(rows.clip(observed.min(), observed.max()), scores.episodes + episodes * entry_mask)
