"""The `Matrix` type and its `.npz` file format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.portfolio.plans import compute_stage_runs
from mbtl_jax.tasks.sets import Tasks

BLOCK_ENTRY_COUNT = 2**18  # entries per block in a pass over a full matrix, sized for the CPU cache
_OPTIONAL_RETURNS = ("held_out", "multitask", "multitask_held_out", "generalists", "generalists_held_out")


@dataclass(frozen=True, eq=False, repr=False)
class Matrix:
    """A transfer matrix: the return of each source task's policy on each target task, per training seed.

    NaN marks a failed policy or an entry that was not evaluated. An array of returns without the leading
    seed axis is taken as one seed.

    Attributes:
        returns: [seeds, N, N], source by target.
        tasks: The N tasks.
        held_out: `returns` on held-out episodes, which are hidden from selectors.
        multitask: [seeds, N] the multi-task policy's return on each target.
        multitask_held_out: `multitask` on the held-out episodes.
        budget: The suite's budget K.
        made: Metadata: the settings, library versions and device that produced the matrix.
        sources: [N] bool, the tasks that have a row. None if all were trained.
        generalists: [seeds, stages, N] for the plan `auto`: a generalist's returns after each of the stages
            of `list_stage_runs`.
        generalists_held_out: `generalists` on the held-out episodes.
    """

    returns: np.ndarray
    tasks: Tasks
    held_out: np.ndarray | None = None
    multitask: np.ndarray | None = None
    multitask_held_out: np.ndarray | None = None
    budget: int | None = None
    made: Mapping[str, Any] = field(default_factory=dict)
    sources: np.ndarray | None = None
    generalists: np.ndarray | None = None
    generalists_held_out: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"Matrix({len(self.returns)} seed(s), {self.tasks!r}, budget={self.budget})"

    def __post_init__(self) -> None:
        task_count = len(self.tasks)
        shapes = {"multitask": (task_count,), "generalists": (count_stages(self.generalists), task_count)}
        for name in ("returns", *_OPTIONAL_RETURNS):
            if getattr(self, name) is None:
                continue
            values = np.asarray(getattr(self, name))
            shape = shapes.get(name.removesuffix("_held_out"), (task_count, task_count))
            if values.dtype.kind not in "fiu":
                raise InputError(f"{name} must have a numeric dtype, not {values.dtype}")
            if shape not in (values.shape, values.shape[1:]) or not values.size:
                sizes = ", ".join(map(str, shape))
                raise InputError(
                    f"{name} for {task_count} contexts must have shape [seeds, {sizes}] or [{sizes}],"
                    f" not {list(values.shape)}"
                )
            object.__setattr__(self, name, values.reshape(-1, *shape))
        if self.held_out is not None and self.held_out.shape != self.returns.shape:
            raise InputError(f"held_out has {len(self.held_out)} seeds, but returns has {len(self.returns)}")
        if not np.isfinite(self.returns).any():
            raise InputError("every return is NaN or infinite")

    @property
    def scored_mask(self) -> np.ndarray:
        """[N] bool: the sources that have a finite return in any seed."""
        return np.any([np.isfinite(returns).any(axis=1) for returns in self.returns], axis=0)


def count_stages(generalists: ArrayLike | None) -> int:
    """Return the number of stages in `generalists` [seeds, stages, N] or [stages, N]; 0 for None."""
    return 0 if generalists is None else np.atleast_2d(generalists).shape[-2]


def list_stage_runs(budget: int, stored_stage_count: int = 0) -> list[int]:
    """Return the training steps of each generalist stage of a matrix, in units of one specialist's.

    A matrix of format 2 has two stages, of a third of `budget` each. Any other has at least three.
    """
    if stored_stage_count == 2:
        return [budget // 3] * 2
    return np.diff([*range(0, budget, compute_stage_runs(budget)), budget]).tolist()


def save_matrix(path: str | Path, matrix: Matrix, *, replace: bool = False) -> None:
    """Write a matrix to an `.npz` file atomically.

    Args:
        path: The output file.
        matrix: The matrix to write.
        replace: Whether to overwrite an existing file. Otherwise that raises `InputError`.
    """
    if not replace and storage.path_exists(Path(path)):
        raise InputError(f"{path} exists; use another path, or pass replace=True")
    optional_arrays = {name: getattr(matrix, name) for name in (*_OPTIONAL_RETURNS, "budget", "sources")}
    storage.write_arrays(
        Path(path),
        returns=matrix.returns,
        contexts=matrix.tasks.contexts,
        axes=np.array(matrix.tasks.names),
        log_axes=np.array(matrix.tasks.log, dtype=str),
        kinds=json.dumps(matrix.tasks.axis_kinds),
        made=json.dumps(matrix.made),
        **{name: value for name, value in optional_arrays.items() if value is not None},
    )


def load_matrix(path: str | Path) -> Matrix:
    """Read a matrix from an `.npz` file, without unpickling.

    Args:
        path: A file with at least the arrays `returns` and `contexts`.

    Returns:
        The validated matrix.
    """
    arrays = storage.read_arrays(Path(path))
    with storage.wrap_read_errors(Path(path), "matrix file"):
        for name in ("returns", "contexts"):
            if name not in arrays:
                raise InputError(f"no array named {name!r}; found {', '.join(arrays) or 'none'}")
        axis_names = arrays["axes"].tolist() if "axes" in arrays else None
        axis_kinds = json.loads(str(arrays.get("kinds", "{}")))
        return Matrix(
            arrays["returns"],
            Tasks(arrays["contexts"], axis_names, list(arrays.get("log_axes", ())), **axis_kinds),
            budget=int(arrays["budget"]) if "budget" in arrays else None,
            made=json.loads(str(arrays.get("made", "{}"))),
            **{name: arrays.get(name) for name in (*_OPTIONAL_RETURNS, "sources")},
        )


def make_block_slices(task_count: int) -> list[slice]:
    """Return slices that split one axis of a [task_count, task_count] matrix into cache-sized blocks."""
    size = max(BLOCK_ENTRY_COUNT // task_count, 16)
    return [slice(start, start + size) for start in range(0, task_count, size)]
