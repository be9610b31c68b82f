"""The estimated gain in value from further training of specialists, and of the generalist.

Both estimates assume that value grows with the logarithm of the training steps. Each is the gain if its kind
got all remaining runs, divided by their number, so a generalist can gain before it serves a task.
The rows are not smoothed: that gave the same value, and would dominate the time of a replay.
"""

from typing import NamedTuple

import numpy as np

RECENT_SPECIALIST_COUNT = 3


class Gains(NamedTuple):
    """In the units of the scores. A gain is infinite while there are too few policies to estimate it."""

    specialist: float  # per run
    generalist: float  # per run
    generalist_margin: float  # the value of the generalist's stages minus that of the specialists


def estimate_gains(
    rows: np.ndarray, runs: np.ndarray, generalist_mask: np.ndarray, weights: np.ndarray, remaining_runs: int
) -> Gains:
    """Estimate both gains from the policies so far.

    Args:
        rows: [k, N] the scores in training order. A non-finite one counts as the worst of all.
        runs: [k] the training steps of each policy, in units of one specialist's.
        generalist_mask: [k] bool, the generalist's stages.
        weights: [N] the weight of each target, not all 0.
        remaining_runs: The unspent budget, at least 1.
    """
    if len(rows) < 2:
        return Gains(np.inf, np.inf, 0)
    worst_score = rows.min(where=np.isfinite(rows), initial=np.finfo(np.float32).max)
    rows, weights = np.where(np.isfinite(rows), rows, worst_score).astype(float), weights / weights.sum()
    best_scores = rows.max(axis=0)
    generalist_scores = rows[generalist_mask].max(axis=0, initial=worst_score)
    specialist_scores = rows[~generalist_mask].max(axis=0, initial=worst_score)
    specialist_gain = generalist_gain = np.inf

    if count := np.count_nonzero(~generalist_mask):
        recent_indices = np.flatnonzero(~generalist_mask)[-RECENT_SPECIALIST_COUNT:]
        losses = [best_scores - np.delete(rows, index, axis=0).max(axis=0) for index in recent_indices]
        specialist_gain = np.mean(losses, axis=0) @ weights * count * np.log1p(remaining_runs / count)

    if generalist_mask.sum() > 1:
        total_runs, means = np.cumsum(runs[generalist_mask]), rows[generalist_mask] @ weights
        # The stage at half of the training so far: one stage alone changes too little against the noise.
        halfway_index = max(int(np.sum(2 * total_runs <= total_runs[-1])) - 1, 0)
        slope = (means[-1] - means[halfway_index]) / np.log(total_runs[-1] / total_runs[halfway_index])
        predicted = generalist_scores + slope * np.log1p(remaining_runs / total_runs[-1])
        generalist_gain = np.maximum(predicted - best_scores, 0) @ weights

    margin = (generalist_scores - specialist_scores) @ weights
    return Gains(specialist_gain / remaining_runs, generalist_gain / remaining_runs, margin)
