"""Constraints that the measured returns place on the order of policies, independent of the noise model.

Arrays are [N, K], targets by policies, from NumPy or JAX. Higher is better, and NaN is not measured.
A contender is a policy with the least mean regret in some task's neighbourhood.
"""

from typing import Any

import numpy as np

from mbtl_jax.arrays import MIN_DENOMINATOR, compute_mean, fori_loop
from mbtl_jax.tasks.neighbours import Neighbours


def compute_dominance(returns: Any) -> Any:
    """Return [K, K] bool: `[a, b]` if a is at least as good wherever b is measured, and not the reverse."""
    xp = returns.__array_namespace__()
    rows = returns.T.copy()
    is_missing = xp.isnan(rows)

    def compare_row(row: Any) -> Any:
        return ((row[None] >= rows) | is_missing).all(axis=1)

    # One row at a time, so that memory stays O(K N).
    if xp is np:
        is_no_worse: Any = np.stack([compare_row(row) for row in rows])
    else:
        import jax

        is_no_worse = jax.lax.map(compare_row, rows)
    return is_no_worse & ~is_no_worse.T


def mask_best(returns: Any) -> Any:
    """Return [N, K] bool: each target's highest measured returns."""
    xp = returns.__array_namespace__()
    return returns == xp.where(xp.isnan(returns), -xp.inf, returns).max(axis=1, keepdims=True)


def find_contenders(neighbours: Neighbours, returns: Any) -> Any:
    """Return [1, K] bool: the policies that have the least mean regret in some task's neighbourhood."""
    xp = returns.__array_namespace__()
    observed = ~xp.isnan(returns)
    regrets = xp.where(observed, xp.where(observed, returns, -xp.inf).max(axis=1, keepdims=True) - returns, 0)
    totals, counts = (
        values + neighbours.compute_weighted_sum(neighbours.mask.astype(regrets.dtype), values)
        for values in (regrets, observed.astype(regrets.dtype))
    )
    means = xp.where(counts > 0, totals / xp.maximum(counts, 1), xp.inf)
    return ((counts > 0) & (means == means.min(axis=1, keepdims=True))).any(axis=0, keepdims=True)


def clip_locally_dominated(neighbours: Neighbours, estimates: Any, returns: Any, contenders: Any) -> Any:
    """Clip an estimate below that of a reference policy that is measured higher throughout its neighbourhood.

    The reference of a measured entry is the target's best contender. That of a missing entry is the best
    policy on the nearest task where the entry's policy is measured.

    Args:
        neighbours: The targets' neighbours.
        estimates: [N, K] the smoothed returns.
        returns: [N, K] the measured returns.
        contenders: [1, K] bool, from `find_contenders`.

    Returns:
        [N, K] the clipped estimates.
    """
    xp, neighbour_count = estimates.__array_namespace__(), neighbours.index.shape[1]

    def find_best(values: Any) -> Any:
        """Return [N, 1] each target's best policy, or -1. The estimates break ties."""
        is_best = mask_best(values)
        best = xp.where(is_best, estimates, -xp.inf).argmax(axis=1)
        return xp.where(is_best.any(axis=1), best, -1)[:, None]

    def gather_returns(rank: Any) -> Any:
        """Return [N, K] the returns on each target's neighbour number `rank`."""
        values = xp.take(returns, neighbours.index[:, rank], axis=0, mode="clip")
        return xp.where(neighbours.mask[:, rank, None], values, xp.nan)

    def fill_references(rank: Any, references: Any) -> Any:
        is_nearest = (references < 0) & xp.isnan(returns) & ~xp.isnan(gather_returns(rank))
        return xp.where(is_nearest, best_policies[neighbours.index[:, rank]], references)

    def mask_undominated(values: Any) -> Any:
        return ~xp.isnan(values) & ~(values < xp.take_along_axis(values, references, axis=1))

    best_policies = find_best(returns)
    references = xp.where(xp.isnan(returns), -1, find_best(xp.where(contenders, returns, xp.nan)))
    references = fori_loop(xp, neighbour_count, fill_references, references)
    is_undominated = (references < 0) | mask_undominated(returns)
    is_undominated = fori_loop(
        xp, neighbour_count, lambda rank, mask: mask | mask_undominated(gather_returns(rank)), is_undominated
    )
    upper_bounds = _subtract_epsilon(xp.take_along_axis(estimates, references, axis=1))
    return xp.where(~is_undominated & (estimates > upper_bounds), upper_bounds, estimates)


def clip_dominated(estimates: Any, returns: Any, dominance: Any) -> Any:
    """Clip each dominated policy's estimates below those of its best undominated dominator.

    Args:
        estimates: [N, K] the smoothed returns.
        returns: [N, K] the measured returns. Where two are equal, their estimates may be equal too.
        dominance: [K, K] bool, from `compute_dominance`.

    Returns:
        [N, K] the clipped estimates.
    """
    xp = estimates.__array_namespace__()
    is_dominated = dominance.any(axis=0, keepdims=True)
    policy_means = compute_mean(estimates, ~xp.isnan(estimates), axis=0)
    dominators = xp.where(dominance & ~is_dominated.T, policy_means.T, -xp.inf).argmax(axis=0)
    upper_bounds = estimates[:, dominators]
    upper_bounds = xp.where(returns == returns[:, dominators], upper_bounds, _subtract_epsilon(upper_bounds))
    return xp.where(is_dominated & (estimates > upper_bounds), upper_bounds, estimates)


def _subtract_epsilon(values: Any) -> Any:
    """Return slightly smaller values. `nextafter(0)` is subnormal, and XLA flushes that to 0."""
    xp = values.__array_namespace__()
    return values - xp.maximum(2 * float(xp.finfo(values.dtype).eps) * xp.abs(values), MIN_DENOMINATOR)
