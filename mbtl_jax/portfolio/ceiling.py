"""The hypothesis test for stopping a plan early because its policies reach the ceiling, the highest score."""

from collections.abc import Callable

import numpy as np

CEILING_TOLERANCE = 5e-4  # the mean shortfall from the highest score, relative to the gain from training
TEST_EPISODES = 2000
MAX_MISS_RATE = 0.01  # the null hypothesis: at least this fraction of the episodes misses the ceiling
ERROR_RATE = 0.01  # of stopping under the null hypothesis, over all tests of a run


def find_ceiling(rows: np.ndarray, weights: np.ndarray, untrained_score: float) -> float | None:
    """Return the highest score of `rows` [k, N] if policies tie at it and nearly every task reaches it."""
    scored_mask, weighted_mask = ~np.isnan(rows), weights > 0
    compared_mask = (scored_mask.sum(axis=0) > 1) & weighted_mask
    if not compared_mask.any() or not scored_mask.any(axis=0)[weighted_mask].all():
        return None
    highest_score = np.nanmax(rows[:, weighted_mask])
    rows, weights = rows[:, compared_mask], weights[compared_mask]
    shortfall = np.average(highest_score - np.nanmax(rows, axis=0), weights=weights)
    tied_fraction = np.average((rows == highest_score).sum(axis=0) > 1, weights=weights)
    # Policies that have learned nothing also tie, but their gain over untrained policies is zero.
    is_ceiling = tied_fraction > 0.5 and shortfall < CEILING_TOLERANCE * (highest_score - untrained_score)
    return float(highest_score) if is_ceiling else None


def confirm_ceiling(
    ceiling: float,
    weights: np.ndarray,
    evaluate: Callable[[np.ndarray, int], np.ndarray],
    *,
    episodes_per_draw: int,
    test_count: int,
    rng: np.random.Generator,
) -> bool:
    """Run an exact binomial test on new episodes. The earlier ones are biased toward `ceiling`.

    Args:
        ceiling: The highest score so far.
        weights: [N] each episode samples its task with a probability proportional to these.
        evaluate: Maps episode counts [N] and a draw index to each task's mean score [N] under its assigned
            policy. Different draws must use independent episodes.
        episodes_per_draw: The maximum episode count per task in one call of `evaluate`.
        test_count: The maximum number of tests in the run. They share `ERROR_RATE` (Bonferroni).
        rng: Samples the tasks.

    Returns:
        Whether the null hypothesis is rejected.
    """
    from scipy.special import bdtr  # Importing SciPy would add a third to `mbtl study status`.

    remaining, miss_count, draw = rng.multinomial(TEST_EPISODES, weights / weights.sum()), 0, 0
    while bdtr(miss_count, TEST_EPISODES, MAX_MISS_RATE) <= ERROR_RATE / test_count:
        if not remaining.any():
            return True
        counts = np.minimum(remaining, episodes_per_draw)
        # If a task's mean differs from `ceiling` in either direction, all of its episodes count as misses.
        miss_count += counts[~np.isclose(evaluate(counts, draw), ceiling, rtol=1e-6, atol=0)].sum()
        remaining, draw = remaining - counts, draw + 1
    return False
