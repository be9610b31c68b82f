"""Task sets, in which each task is a context vector over named axes."""

import hashlib
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.tasks.contexts import MAX_TASKS, check_task_count, parse_contexts
from mbtl_jax.tasks.neighbours import Neighbours, convert_to_grid_steps, find_neighbours, scale_to_unit_box

# The source index of the first generalist; further generalists count up from it. No task has this index.
GENERALIST = MAX_TASKS
MAX_REPR_AXES = 8
_CANONICAL_TASKS = WeakValueDictionary[Any, "Tasks"]()


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Tasks:
    """N tasks, on a grid or at arbitrary points.

    Attributes:
        contexts: [N, d] read-only float64, in the user's units. The constructor also accepts a data frame,
            a list of records or a mapping of columns.
        names: [d] the axis names. By default a table's column names, or "axis0", "axis1" and so on.
        log: The axes on which distances are measured logarithmically.
        whole: The integer axes, including the categorical ones.
        categories: The labels of each categorical axis. Its contexts are indices into the labels.
    """

    contexts: np.ndarray
    names: tuple[str, ...]
    log: tuple[str, ...]
    whole: tuple[str, ...]
    categories: Mapping[str, tuple[str, ...]]

    def __init__(
        self,
        contexts: ArrayLike,
        names: Sequence[str] | None = None,
        log: Sequence[str] = (),
        whole: Sequence[str] = (),
        categories: Mapping[str, Sequence[str]] | None = None,
    ):
        (points, names), labels = parse_contexts(contexts, names), categories or {}
        axis_count = points.shape[1]
        axes = tuple(f"axis{i}" for i in range(axis_count)) if names is None else tuple(map(str, names))
        if len(axes) != axis_count or len(set(axes)) != axis_count:
            raise InputError(
                f"contexts with {axis_count} axes need {axis_count} distinct names, not {list(axes)}"
            )
        for name in (*log, *whole, *labels):
            if name not in axes:
                raise make_unknown_name_error("axis", name, axes)
            column = points[:, axes.index(name)]
            if name in log and column.min() <= 0:
                raise InputError(f"logarithmic axis {name!r} must be positive, not {column.min():g}")
            if name in whole and (column % 1).any():
                raise InputError(f"axis {name!r} must be an integer, not {column[column % 1 > 0][0]:g}")
            if name in labels and not np.isin(column, range(len(labels[name]))).all():
                raise InputError(
                    f"categorical axis {name!r} must contain label indices from 0 to {len(labels[name]) - 1}"
                )
        points.flags.writeable = False
        vars(self).update(
            contexts=points,
            names=axes,
            log=tuple(name for name in axes if name in log),
            whole=tuple(name for name in axes if name in (*whole, *labels)),
            categories={name: tuple(labels[name]) for name in axes if name in labels},
        )

    def __len__(self) -> int:
        return len(self.contexts)

    def __repr__(self) -> str:
        def format_range(name: str, values: np.ndarray) -> str:
            if name in self.categories:
                return reprlib.repr(list(self.categories[name]))
            return f"{values.min():.4g}..{values.max():.4g}" + " (log)" * (name in self.log)

        axes = [f"{name}={format_range(name, values)}" for name, values in self.columns().items()]
        axes[MAX_REPR_AXES:] = ["..."] * (len(axes) > MAX_REPR_AXES)
        return f"Tasks(N={len(self)}, {', '.join(axes)})"

    @property
    def axis_kinds(self) -> dict[str, Any]:
        """The constructor arguments `whole` and `categories`, each only if it is not empty."""
        return {name: getattr(self, name) for name in ("whole", "categories") if getattr(self, name)}

    @cached_property
    def canonical(self) -> "Tasks":
        """The shared instance of all equal task sets, for caches that compare by identity."""
        description = self.names, self.log, self.whole, tuple(self.categories.items())
        return _CANONICAL_TASKS.setdefault(
            (hashlib.sha256(self.contexts.tobytes()).digest(), description), self
        )

    @cached_property
    def neighbours(self) -> Neighbours:
        """The nearest neighbours of each task."""
        # Not `coordinates`, which has one column per category instead of one per axis.
        points = np.log(self.contexts, out=self.contexts.copy(), where=np.isin(self.names, self.log)[None])
        categorical = [self.names.index(name) for name in self.categories]
        return find_neighbours(convert_to_grid_steps(scale_to_unit_box(points)), categorical)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON-serializable values."""
        return {"contexts": self.contexts.tolist(), "names": self.names, "log": self.log, **self.axis_kinds}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Tasks":
        """Return the tasks that `to_dict` serialized as `content`."""
        return cls(**content)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that represent these tasks in an .npz file."""
        return {
            "contexts": self.contexts,
            "axes": np.array(self.names),
            "log_axes": np.array(self.log, dtype=str),
            "kinds": np.array(json.dumps(self.axis_kinds)),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Tasks":
        """Return the tasks that `to_arrays` serialized. Only `arrays["contexts"]` is required."""
        names = arrays["axes"].tolist() if "axes" in arrays else None
        kinds = json.loads(str(arrays.get("kinds", "{}")))
        return cls(arrays["contexts"], names, list(arrays.get("log_axes", ())), **kinds)

    def with_contexts(self, contexts: ArrayLike) -> "Tasks":
        """Return the tasks at `contexts` [M, d], on the same axes."""
        return Tasks(contexts, self.names, self.log, **self.axis_kinds)

    def context(self, task: int) -> dict[str, Any]:
        """Look up one task's context.

        Args:
            task: The index of the task.

        Returns:
            Its values by axis name: a label on a categorical axis, an int on an integer axis, else a float.
        """
        values = dict(zip(self.names, self.contexts[task].tolist(), strict=True))
        values |= {name: int(values[name]) for name in self.whole}
        return values | {name: labels[values[name]] for name, labels in self.categories.items()}

    def encode_categories(self, context: Any) -> Any:
        """Replace the labels in `context`, a mapping or a sequence in axis order, by their indices."""

        def encode_value(name: str, value: Any) -> Any:
            if not isinstance(value, str):
                return value
            if value not in self.categories.get(name, ()):
                raise make_unknown_name_error(name, value, self.categories.get(name, ["numbers"]))
            return self.categories[name].index(value)

        if isinstance(context, Mapping):
            return {name: encode_value(name, value) for name, value in context.items()}
        return (
            list(map(encode_value, self.names, context))
            if isinstance(context, list | tuple) and len(context) == len(self.names)
            else context
        )

    @property
    def coordinate_axes(self) -> list[tuple[int, int | None]]:
        """For each coordinate, its axis index and the index of the category that it indicates, if any.

        An axis of three or more categories is one-hot encoded. Any other axis is a single coordinate.
        """
        counts = [len(self.categories.get(name, ())) for name in self.names]
        return [
            (axis, category)
            for axis, count in enumerate(counts)
            for category in (range(count) if count > 2 else [None])
        ]

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        """The name of each coordinate: `AXIS`, or `AXIS=LABEL` for a one-hot coordinate."""
        names = ((self.names[axis], category) for axis, category in self.coordinate_axes)
        return tuple(
            name if index is None else f"{name}={self.categories[name][index]}" for name, index in names
        )

    @property
    def coordinates(self) -> np.ndarray:
        """[N, coordinates] the input of selectors: logarithms for `log` axes, one-hot for categories."""
        return self._compute_coordinates(self.contexts)

    @cached_property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and half the range of each coordinate. A constant coordinate has an infinite radius."""
        low, high = self.coordinates.min(axis=0), self.coordinates.max(axis=0)
        return (high + low) / 2, np.where(high > low, (high - low) / 2, np.inf)

    def scale_contexts(self, contexts: Any) -> Any:
        """Return the coordinates of NumPy or JAX `contexts` [..., d], scaled so these tasks span [-1, 1]."""
        centre, radius = (array.reshape(*[1] * (contexts.ndim - 1), -1) for array in self.centre_and_radius)
        return (self._compute_coordinates(contexts) - centre) / radius

    def _compute_coordinates(self, contexts: Any) -> Any:
        """Map NumPy or JAX `contexts` [..., d] to [..., coordinates]."""
        xp = contexts.__array_namespace__()
        columns = list(xp.moveaxis(contexts, -1, 0))

        def compute_coordinate(axis: int, category: int | None) -> Any:
            if category is not None:
                return xp.where(xp.isfinite(columns[axis]), columns[axis] == category, xp.nan)
            return xp.log(columns[axis]) if self.names[axis] in self.log else columns[axis]

        return xp.stack([compute_coordinate(*pair) for pair in self.coordinate_axes], axis=-1)

    def columns(self, indices: ArrayLike | None = None) -> dict[str, np.ndarray]:
        """Split the contexts by axis, into the form that `train` and `cross_evaluate` take.

        Args:
            indices: The tasks to include; by default all.

        Returns:
            An array of values for each axis name.
        """
        contexts = self.contexts if indices is None else self.contexts[np.asarray(indices)]
        return dict(zip(self.names, contexts.T, strict=True))


def grid(*axes: Axis) -> Tasks:
    """Create the Cartesian product of the axes' levels.

    Args:
        *axes: The axes. The last one varies fastest.

    Returns:
        One task for each combination of levels.

    >>> grid(Axis("mass", 1, 2, 2), Axis("length", 5, 6, 2)).contexts.tolist()
    [[1.0, 5.0], [1.0, 6.0], [2.0, 5.0], [2.0, 6.0]]
    """
    if not axes:
        raise InputError("a grid needs at least one axis")
    check_task_count(math.prod(axis.count for axis in axes))
    mesh = np.meshgrid(*(axis.levels for axis in axes), indexing="ij")
    contexts = np.stack(mesh, axis=-1).reshape(-1, len(axes))
    return Tasks(
        contexts,
        [axis.name for axis in axes],
        [axis.name for axis in axes if axis.log],
        [axis.name for axis in axes if axis.whole],
        {axis.name: axis.labels for axis in axes if axis.labels},
    )
