"""The plan `auto`, replayed on a matrix and its generalists. Every entry has the matrix's episode count."""

import numpy as np

from mbtl_jax.arrays import compute_weighted_row_means
from mbtl_jax.comparison.trials import ScaledReturns, TrialResults
from mbtl_jax.errors import InputError
from mbtl_jax.matrices.files import list_stage_runs
from mbtl_jax.portfolio.assignment import compute_best_policy_indices, gather_assigned_entries
from mbtl_jax.portfolio.plans import PlanInputs, compute_stage_runs, select_auto_step
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.tasks.neighbours import Neighbours
from mbtl_jax.tasks.sources import Generalist, encode_source


def replay_auto(
    matrices: ScaledReturns,
    neighbours: Neighbours,
    trials: np.ndarray,
    picks: np.ndarray,
    generalists: np.ndarray,
    held_out: np.ndarray | None,
) -> TrialResults:
    """Replay the plan in each trial.

    Args:
        matrices: The specialists' returns.
        neighbours: Those of the tasks, for smoothing.
        trials: [T, N] the training seed of each source.
        picks: [T, K] the specialists in the order that the selector picks them.
        generalists: [seeds, stages, N] the generalists' returns.
        held_out: The same on held-out episodes, if any.
    """
    budget, curves, per_target_means, held_out_values = picks.shape[1], [], [], []
    stage_runs = list_stage_runs(budget, stage_count := generalists.shape[1])
    if len(stage_runs) != stage_count:
        raise InputError(f"budget={budget} needs {len(stage_runs)} stages of generalists, not {stage_count}")

    def append_generalists(specialist_rows: np.ndarray, returns: np.ndarray) -> np.ndarray:
        return np.concatenate([specialist_rows, np.nan_to_num(matrices.scale_returns(returns))])

    for seeds, tasks in zip(trials, picks, strict=True):
        seed = seeds[matrices.sources[0]] % len(generalists)
        rows = append_generalists(matrices.read_returns(seeds[tasks], tasks), generalists[seed])
        indices, runs = _run_plan(rows, budget, stage_runs)
        sources = np.append(tasks, np.full(len(rows) - budget, encode_source(Generalist())))[indices]
        estimates = smooth_returns(neighbours, rows[indices]).mean
        best_indices = compute_best_policy_indices(estimates, sources, matrices.scaled_contexts)
        served = gather_assigned_entries(rows[indices], best_indices).astype(np.float64)
        # A generalist counts from the run with which its training ends.
        last_completed = np.searchsorted(np.cumsum(runs), np.arange(1, budget + 1), side="right") - 1
        curves.append(compute_weighted_row_means(served)[last_completed])
        per_target_means.append(matrices.compute_per_target_mean(served[-1]))
        if (
            held_out is not None
            and (specialist_rows := matrices.read_held_out(seeds[tasks], tasks)) is not None
        ):
            held_out_rows = append_generalists(specialist_rows, held_out[seed])[indices]
            held_out_values.append(
                gather_assigned_entries(held_out_rows, best_indices[-1:]).mean(dtype=np.float64)
            )
    values = np.array(curves)
    return TrialResults(
        values[:, -1],
        np.array(per_target_means),
        np.array(held_out_values) if held_out_values else None,
        values,
    )


def _run_plan(rows: np.ndarray, budget: int, stage_runs: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `rows` that the plan trains, and the runs that each takes.

    The first `budget` rows are specialists, and the others are the generalist's stages. A matrix has no
    untrained scores, so the plan never stops at a ceiling.
    """
    indices, runs, weights = list[int](), list[int](), np.ones(rows.shape[1])
    while True:
        generalist_mask = np.array(indices, int) >= budget
        stage, specialist_count = int(generalist_mask.sum()), int((~generalist_mask).sum())
        inputs = PlanInputs(
            rows[indices],
            np.array(runs, int),
            generalist_mask,
            weights,
            sample_weights=weights,
            stage_runs=stage_runs[0],
            batch=compute_stage_runs(budget),
            free_task_count=budget - specialist_count,
            generalist_error="" if stage < len(stage_runs) else "the matrix has no further stage",
        )
        step = select_auto_step(inputs, budget)
        if not (step.specialist_count or step.generalist_runs):
            return np.array(indices), np.array(runs)
        indices += range(specialist_count, specialist_count + step.specialist_count)
        runs += [1] * step.specialist_count
        if step.generalist_runs:
            # A matrix has no row for part of a stage, so the previous stage's is used instead.
            indices.append(budget + stage - (step.generalist_runs < stage_runs[stage] and stage > 0))
            runs.append(step.generalist_runs)
