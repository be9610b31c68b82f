"""`Evaluation`: the returns of a run's controller on a set of tasks, and the file that stores them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.io import storage
from mbtl_jax.tasks.sets import Tasks


@dataclass(frozen=True)
class ReturnSummary:
    """The mean return over a subset of the evaluated tasks."""

    mean: float
    ci95: float | None  # half-width of the 95% interval over episodes; None with one episode per task
    task_count: int

    def __str__(self) -> str:
        return f"{self.mean:.5g}" + ("" if self.ci95 is None else f" ± {self.ci95:.2g}")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The returns of one controller on N tasks. `a - b` holds the differences on common episodes.

    The intervals cover the sampling of episodes. They do not cover other tasks or other training seeds.
    """

    tasks: Tasks
    episode_returns: np.ndarray  # [N, episodes]; a non-finite episode holds the lowest finite return
    is_interpolated: np.ndarray  # [N] bool: every axis lies within the range of the run's tasks
    is_finite: np.ndarray  # [N] bool: every episode of the task stayed finite
    seed: int
    weights: np.ndarray | None = None  # [N] of each task in the means

    @property
    def returns(self) -> np.ndarray:
        """[N] the mean return of each task; NaN if one of its episodes was not finite."""
        return np.where(self.is_finite, self.episode_returns.mean(axis=1), np.nan)

    @cached_property
    def overall(self) -> ReturnSummary:
        """The summary of all tasks."""
        return self._summarize_tasks(np.ones(len(self.tasks), bool)) or ReturnSummary(np.nan, None, 0)

    @property
    def mean(self) -> float:
        """The mean return over all tasks."""
        return self.overall.mean

    @property
    def ci95(self) -> float | None:
        """The half-width of the 95% interval of `mean`; None with one episode per task."""
        return self.overall.ci95

    @cached_property
    def interpolation(self) -> ReturnSummary | None:
        """The summary of the tasks within the range of the run's tasks; None if there are none."""
        return self._summarize_tasks(self.is_interpolated)

    @cached_property
    def extrapolation(self) -> ReturnSummary | None:
        """The summary of the tasks outside the range of the run's tasks; None if there are none."""
        return self._summarize_tasks(~self.is_interpolated)

    def _summarize_tasks(self, task_mask: np.ndarray) -> ReturnSummary | None:
        weights = task_mask * (1.0 if self.weights is None else self.weights)
        if not weights.any():
            return None
        # Episode j of every task is one independent replicate of the whole evaluation.
        estimate = estimate_mean(np.average(self.episode_returns, axis=0, weights=weights))
        return ReturnSummary(estimate.mean, estimate.ci95, int(task_mask.sum()))

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        """Return the paired differences. A task is interpolated if it is so for both runs."""
        if not isinstance(other, Evaluation):
            return NotImplemented
        is_equal = {
            "tasks": self.tasks.names == other.tasks.names
            and np.array_equal(self.tasks.contexts, other.tasks.contexts)
            and self.tasks.categories == other.tasks.categories,
            "episodes": self.episode_returns.shape[1] == other.episode_returns.shape[1],
            "seed": self.seed == other.seed,
            "weights": np.array_equal(self.weights, other.weights),  # type: ignore[arg-type]
        }
        if names := [name for name in is_equal if not is_equal[name]]:
            raise InputError(
                f"a paired comparison needs common episodes, but these differ: {', '.join(names)}"
            )
        return replace(
            self,
            episode_returns=self.episode_returns - other.episode_returns,
            is_interpolated=self.is_interpolated & other.is_interpolated,
            is_finite=self.is_finite & other.is_finite,
        )

    def __repr__(self) -> str:
        subsets = {"interpolation": self.interpolation, "extrapolation": self.extrapolation}
        parts = [f"mean {self.overall} on {len(self.tasks)} tasks x {self.episode_returns.shape[1]} episodes"]
        parts += [f"{name} {subset} on {subset.task_count}" for name, subset in subsets.items() if subset]
        if not self.is_finite.all():
            parts.append(f"non-finite on {np.sum(~self.is_finite)}")
        return f"Evaluation({', '.join(parts)})"


def save_evaluation(path: Path, evaluation: Evaluation) -> None:
    arrays = {each.name: getattr(evaluation, each.name) for each in fields(Evaluation)}
    arrays |= arrays.pop("tasks").to_arrays()
    storage.write_arrays(path, **{name: array for name, array in arrays.items() if array is not None})


def load_evaluation(path: Path) -> Evaluation:
    arrays = storage.read_arrays(path)
    masks = arrays["is_interpolated"], arrays["is_finite"]
    seed, weights = int(arrays["seed"]), arrays.get("weights")
    return Evaluation(Tasks.from_arrays(arrays), arrays["episode_returns"], *masks, seed, weights)
