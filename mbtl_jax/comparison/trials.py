"""The returns of a benchmark, and the value of a sequence of picks on them.

A trial assigns a training seed to each row, so the matrix of a trial is never built.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.arrays import compute_running_max, compute_weighted_row_means
from mbtl_jax.errors import InputError
from mbtl_jax.matrices.files import make_block_slices
from mbtl_jax.portfolio import assignment
from mbtl_jax.tasks.sets import Tasks


class ScaledReturns:
    """The matrices of all training seeds, read on the scale that maps their joint range to [0, 1].

    Attributes:
        low, high: The smallest and the largest finite return.
        failed: The number of rows of `sources`, over all seeds, with no finite return.
        missing: The number of other non-finite entries, including held-out ones.
    """

    def __init__(
        self, returns: ArrayLike, held_out: ArrayLike | None, tasks: Tasks, sources: np.ndarray | None = None
    ):
        """Validate the matrices and compute their ranges.

        Args:
            returns: [seeds, N, N] or [N, N], source by target.
            held_out: The returns on held-out episodes, of the same shape, or None.
            tasks: The N tasks.
            sources: The indices of the tasks that may be trained, in tie-breaking order. All by default.
        """
        task_count, self.scaled_contexts = len(tasks), tasks.scale_contexts(tasks.contexts)
        self.sources = np.arange(task_count) if sources is None else sources
        self.returns = add_seed_axis("returns", returns, (task_count, task_count))
        self.seed_count, self.task_count = len(self.returns), task_count
        self.held_out = (
            None if held_out is None else add_seed_axis("held_out", held_out, (task_count, task_count))
        )
        if self.held_out is not None and len(self.held_out) != self.seed_count:
            raise InputError(f"held_out has {len(self.held_out)} seeds, but returns has {self.seed_count}")
        lows, highs = np.full(task_count, np.nan), np.full(task_count, np.nan)
        missing_counts = np.zeros((self.seed_count, task_count), int)
        for matrix, missing in zip(self.returns, missing_counts, strict=True):
            for block in make_block_slices(task_count):
                rows = np.where(np.isfinite(matrix[block]), matrix[block], np.nan)
                lows, highs = np.fmin(lows, np.fmin.reduce(rows)), np.fmax(highs, np.fmax.reduce(rows))
                missing[block] = np.isnan(rows).sum(axis=1)
        missing_counts = missing_counts[:, self.sources]
        self.failed, self.missing = (
            int((missing_counts == task_count).sum()),
            int(missing_counts[missing_counts < task_count].sum()),
        )
        if self.held_out is not None:
            pairs = zip(self.returns, self.held_out, strict=True)
            self.missing += sum(
                int((np.isfinite(matrix_returns) & ~np.isfinite(held_out_returns)).sum())
                for matrix_returns, held_out_returns in pairs
            )
        if np.isnan(lows).all():
            raise InputError("returns has no finite entry")
        self.low, self.high = float(np.nanmin(lows)), float(np.nanmax(highs))
        self._span = self.high - self.low or 1.0
        self.worst = self.high - self._span  # the substitute for a missing return
        # float64, since a target's range may be a tiny fraction of the joint range.
        self._highs, self._spans = (
            np.nan_to_num(self.scale_returns(highs)),
            np.nan_to_num(highs - lows) / self._span,
        )

    @property
    def mean_diagonal(self) -> float | None:
        """The unscaled mean of the finite returns of the sources on themselves, or None."""
        diagonal = self.returns[:, self.sources, self.sources]
        return (
            float(diagonal[np.isfinite(diagonal)].mean(dtype=np.float64))
            if np.isfinite(diagonal).any()
            else None
        )

    @cached_property
    def device_returns(self) -> jax.Array:
        """The scaled returns in float32. Copying each row from the host would cost more than its pick."""
        scaled = np.empty(self.returns.shape, np.float32)
        for block in make_block_slices(self.task_count):
            scaled[:, block] = self.scale_returns(self.returns[:, block])
        return jax.device_put(scaled)

    def scale_returns(self, returns: np.ndarray) -> np.ndarray:
        """Return `returns` on the joint scale, with NaN where not finite. A constant matrix scales to 1."""
        scaled = returns.astype(np.promote_types(returns.dtype, np.float32))
        scaled -= self.high
        scaled /= self._span
        scaled += 1
        scaled[np.isinf(scaled)] = np.nan
        return scaled

    def read_returns(self, *index: np.ndarray | slice | int) -> np.ndarray:
        """Return the scaled returns at `index` (seed, source, target), with 0, the worst, where missing."""
        return np.fmax(self.scale_returns(self.returns[index]), 0)

    def read_held_out(self, *index: np.ndarray | slice | int) -> np.ndarray | None:
        """Return `read_returns` for the held-out episodes, which may be outside [0, 1], or None."""
        if self.held_out is None:
            return None
        return np.nan_to_num(
            np.where(np.isfinite(self.returns[index]), self.scale_returns(self.held_out[index]), 0)
        )

    def compute_per_target_mean(
        self, values: np.ndarray, targets: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the mean of scaled `values` [..., targets] after mapping each target's range to [0, 1]."""
        highs, spans = self._highs[targets], self._spans[targets]
        # A target on which all policies agree gives 1 to any of them, and 0 to a missing return.
        fractions = np.where(
            spans > 0, 1 + (values - highs) / np.where(spans > 0, spans, 1), values >= highs - 1e-6
        )
        return np.maximum(fractions, 0).mean(axis=-1)


@dataclass(frozen=True)
class TrialResults:
    """The results of one method in each of T trials, on the joint scale."""

    values: np.ndarray  # [T] V_K
    per_target: np.ndarray  # [T] V_K with each target scaled by its range
    held_out: np.ndarray | None  # [T] V_K on the held-out episodes
    curves: np.ndarray | None = None  # [T, K] V_1 .. V_K
    picks: np.ndarray | None = None  # [T, K]
    strategy: np.ndarray | None = None  # [T, K] index into the selector's strategies
    structure: np.ndarray | None = None  # [T, K] 1 for Mountain, 0 for none, -1 where detection did not run

    def split(self, trial_count: int, seed_count: int) -> tuple["TrialResults", "TrialResults"]:
        """Return the first `trial_count` trials, and the means of the rest in `seed_count` equal groups."""
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        leading = {name: array[:trial_count] for name, array in arrays.items()}
        means = {
            name: array[trial_count:].reshape(seed_count, -1, *array.shape[1:]).mean(axis=1)
            for name, array in arrays.items()
            if array.dtype.kind == "f"
        }
        return replace(self, **leading), replace(self, **means, picks=None, strategy=None, structure=None)


def add_seed_axis(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` as a numeric array [seeds, *shape]. `name` identifies it in error messages."""
    array = np.asarray(values)
    if array.shape not in (shape, (*array.shape[:1], *shape)) or array.size == 0:
        sizes = ", ".join(map(str, shape))
        raise InputError(f"{name} must have shape [{sizes}] or [seeds, {sizes}], not {list(array.shape)}")
    if not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"{name} must hold numbers, not {array.dtype}")
    return array[None] if array.shape == shape else array


def score_picks(
    matrices: ScaledReturns, trials: np.ndarray, picks: np.ndarray, **details: np.ndarray
) -> TrialResults:
    """Evaluate sequences of picks, assigning each target to its best picked policy.

    Args:
        matrices: The returns.
        trials: [T, N] the training seed of each row in each trial.
        picks: [T, K] the picked sources.
        **details: `strategy` and `structure`, which are passed on to the result.

    Returns:
        The values of each trial.
    """
    curves, per_target, held_out = [], [], []
    for seeds, sources in zip(trials, picks, strict=True):
        rows = matrices.read_returns(seeds[sources], sources)
        best = compute_running_max(rows)
        curves.append(compute_weighted_row_means(best.astype(np.float64)))
        per_target.append(matrices.compute_per_target_mean(best[-1]))
        if (held_out_returns := matrices.read_held_out(seeds[sources], sources)) is not None:
            best_policy_indices = assignment.compute_best_policy_indices(
                rows, sources, matrices.scaled_contexts
            )[-1:]
            held_out.append(
                compute_weighted_row_means(
                    assignment.gather_assigned_entries(held_out_returns, best_policy_indices).astype(
                        np.float64
                    )
                )[0]
            )
    values = np.array(curves)
    held_out_values = np.array(held_out) if held_out else None
    return TrialResults(values[:, -1], np.array(per_target), held_out_values, values, picks, **details)
