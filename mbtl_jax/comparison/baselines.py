"""The baselines of a comparison: Independent, Multi-task, Random and the Myopic Oracle.

Every `trials` argument is [T, N]: the training seed of each row in each trial.
"""

import heapq

import numpy as np

from mbtl_jax.comparison.trials import ScaledReturns, TrialResults, score_picks
from mbtl_jax.matrices.files import make_block_slices
from mbtl_jax.portfolio import assignment


def evaluate_independent(matrices: ScaledReturns, trials: np.ndarray) -> TrialResults:
    """Return the results of training every allowed source and evaluating it on itself."""
    tasks = matrices.sources
    diagonal_index = trials[:, tasks], tasks, tasks
    return _make_fixed_results(
        matrices, matrices.read_returns(*diagonal_index), matrices.read_held_out(*diagonal_index), tasks
    )


def evaluate_multitask(
    matrices: ScaledReturns, returns: np.ndarray, held_out: np.ndarray | None
) -> TrialResults:
    """Return the results of one policy for all tasks. Each seed of `returns` [seeds, N] is one trial."""
    held_out_returns = None if held_out is None else np.nan_to_num(matrices.scale_returns(held_out))
    return _make_fixed_results(
        matrices, np.nan_to_num(matrices.scale_returns(returns)), held_out_returns, slice(None)
    )


def _make_fixed_results(
    matrices: ScaledReturns, values: np.ndarray, held_out: np.ndarray | None, targets: np.ndarray | slice
) -> TrialResults:
    """Return the results of a method without rounds, from its scaled `values` [T, targets]."""
    held_out_means = None if held_out is None else held_out.mean(axis=1, dtype=np.float64)
    return TrialResults(
        values.mean(axis=1, dtype=np.float64),
        matrices.compute_per_target_mean(values, targets),
        held_out_means,
    )


def evaluate_random(
    matrices: ScaledReturns, trials: np.ndarray, budget: int, rng: np.random.Generator
) -> TrialResults:
    """Compute the exact expectation of random selection from each column's order statistics.

    Args:
        matrices: The returns.
        trials: [T, N] the training seed of each row.
        budget: The number of distinct sources.
        rng: Orders equidistant sources for the held-out value.

    Returns:
        The expected values over all sequences of sources, in each trial.
    """
    task_count, source_count = matrices.task_count, len(matrices.sources)
    # The best of k draws is among the i lowest with probability C(i, k) / C(N, k).
    draws = np.arange(budget)[:, None]
    rank_probabilities = np.diff(
        np.cumprod(np.maximum(np.arange(source_count + 1) - draws, 0) / (source_count - draws), axis=0)
    )
    rank_sums, best, held_out = (
        np.zeros((len(trials), source_count)),
        np.zeros(trials.shape),
        np.zeros(len(trials)),
    )
    for block in make_block_slices(task_count):
        if matrices.held_out is not None:
            by_distance = _sort_farthest_first(matrices, block, rng)
        for trial, seeds in enumerate(trials):
            index = seeds[matrices.sources], matrices.sources, block
            columns = np.ascontiguousarray(matrices.read_returns(*index).T)
            if (held_out_returns := matrices.read_held_out(*index)) is not None:
                order = np.take_along_axis(
                    by_distance, _argsort_stable(np.take_along_axis(columns, by_distance, 1)), 1
                )
                held_out[trial] += (
                    np.take_along_axis(held_out_returns.T, order, 1).sum(axis=0) @ rank_probabilities[-1]
                )
            columns.sort()
            rank_sums[trial] += columns.sum(axis=0, dtype=np.float64)
            best[trial, block] = np.einsum("yi,i->y", columns, rank_probabilities[-1])
    curves = rank_sums @ rank_probabilities.T / task_count
    held_out_values = None if matrices.held_out is None else held_out / task_count
    return TrialResults(curves[:, -1], matrices.compute_per_target_mean(best), held_out_values, curves)


def _sort_farthest_first(matrices: ScaledReturns, targets: slice, rng: np.random.Generator) -> np.ndarray:
    """Return [targets, sources] indices into the sources, by decreasing distance from each target.

    Among equal returns a target is assigned to the nearest source, which therefore must sort last.
    """
    # Equidistant sources are equally likely to be picked first, so their order is random.
    shuffled = rng.permutation(len(matrices.sources))
    distances = [
        assignment.compute_source_distances(matrices.scaled_contexts, target)
        for target in range(matrices.task_count)[targets]
    ]
    return shuffled[np.argsort(-np.array(distances)[:, matrices.sources[shuffled]], kind="stable")]


def _argsort_stable(values: np.ndarray) -> np.ndarray:
    """Return a stable argsort of each row of non-negative `values`, using NumPy's faster unstable sort."""
    keys = values.astype(np.float32).view(np.uint32).astype(np.uint64) << 32 | np.arange(
        values.shape[1], dtype=np.uint64
    )
    return np.sort(keys).astype(np.uint32)


def evaluate_oracle(
    matrices: ScaledReturns, trials: np.ndarray, budget: int, selection_trial_count: int | None = None
) -> TrialResults:
    """Evaluate the Myopic Oracle: one greedy sequence for all trials, chosen with all returns known.

    Args:
        matrices: The returns.
        trials: [T, N] the training seed of each row.
        budget: The length of the sequence.
        selection_trial_count: Each pick maximises the mean over this many leading trials. All by default.

    Returns:
        The results of the sequence in all T trials.
    """
    all_trials, trials = trials, trials[:selection_trial_count]
    # Unscaled, so that equal gains stay exactly equal and the tie goes to the first source.
    best = np.full(trials.shape, matrices.worst, np.promote_types(matrices.returns.dtype, np.float32))
    # Lazy greedy: a source's gain never grows, so only the head of the queue needs rescoring.
    queue = [(-np.inf, rank, -1) for rank in range(len(matrices.sources))]
    picks: list[int] = []
    while len(picks) < budget:
        _, rank, scored_round = heapq.heappop(queue)
        source = matrices.sources[rank]
        rows = matrices.returns[trials[:, source], source]
        improved = np.where(np.isfinite(rows), np.maximum(rows, best), best)
        if scored_round == len(picks):
            picks.append(int(source))
            best = improved
        else:
            heapq.heappush(queue, (-(improved - best).sum(dtype=np.float64), rank, len(picks)))
    return score_picks(matrices, all_trials, np.tile(picks, (len(all_trials), 1)))
