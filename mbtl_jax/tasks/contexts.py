"""Conversion of user input to an array of contexts, and of contexts to grid steps."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.tasks.neighbours import convert_to_grid_steps, scale_to_unit_box

MAX_TASKS = 1_000_000
INDEX_COLUMN = ""  # contains the row labels, as in the header that `DataFrame.to_csv` writes


def extract_columns(content: Any) -> dict[str, list[Any]] | None:
    """Convert tabular data to named columns.

    Args:
        content: A structured array, a data frame, a list of records, a mapping of columns,
            `{id: {axis: value}}` or `{id: return}`.

    Returns:
        The columns by name, or None if `content` has no column names.
    """
    if isinstance(content, np.ndarray) and content.dtype.names and content.ndim == 1:
        return {name: content[name].astype(str).tolist() for name in content.dtype.names}
    if hasattr(content, "iloc") and content.ndim == 2:
        names = [name if isinstance(name, str) else f"axis{i}" for i, name in enumerate(content.columns)]
        if len(set(names)) < len(names):
            raise InputError(f"the columns of a data frame need distinct names, not {names}")
        columns = {name: content.iloc[:, i].tolist() for i, name in enumerate(names)}
        return {INDEX_COLUMN: content.index.tolist(), **columns}
    if isinstance(content, list) and all(isinstance(record, Mapping) for record in content):
        names = list({name: None for record in content for name in record})
        return {str(name): [record.get(name) for record in content] for name in names}
    if not isinstance(content, Mapping):
        return None
    if all(np.iterable(value) and not isinstance(value, str | Mapping) for value in content.values()):
        return {str(name): list(column) for name, column in content.items()}
    if not all(isinstance(record, Mapping) for record in content.values()):
        return {"task": list(content), "return": list(content.values())}
    labels = list({key: None for record in content.values() for key in record})
    if not all(str(label).isdecimal() for label in labels):  # {id: {axis: value}}, as CARL's context sets
        return {INDEX_COLUMN: list(content), **(extract_columns(list(content.values())) or {})}
    if all(str(key).isdecimal() for key in content):
        raise InputError("both levels of keys are integers, so either could be the ids; name the axes")
    # {axis: {index: value}}, as `DataFrame.to_dict` and `to_json` write by default
    columns = {str(name): [column.get(label) for label in labels] for name, column in content.items()}
    return {INDEX_COLUMN: labels, **columns}


def parse_contexts(contexts: Any, names: Sequence[str] | None) -> tuple[np.ndarray, Sequence[str] | None]:
    """Convert and validate contexts.

    Args:
        contexts: An array [N, d], or tabular data that `extract_columns` accepts.
        names: The axis names, or None. They select a table's columns if it has them, and else rename them.

    Returns:
        A new finite float64 array [N, d], and the axis names if there are any.
    """
    if (columns := extract_columns(contexts)) is not None:
        columns.pop(INDEX_COLUMN, None)
        selected = list(names if names is not None and set(names) <= set(columns) else columns)
        contexts, names = [columns[name] for name in selected], selected if names is None else names
    try:
        points = np.array(contexts, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"contexts must be numbers of shape [N, d]: {error}") from None
    points = points if columns is None else points.T.copy()
    _check_shape(points)
    check_task_count(len(points))
    if not np.isfinite(points).all():
        raise InputError(f"the context of task {np.argwhere(~np.isfinite(points))[0, 0]} is not finite")
    return points, names


def check_task_count(task_count: int) -> None:
    """Raise `InputError` if `task_count` exceeds `MAX_TASKS`."""
    if task_count > MAX_TASKS:
        raise InputError(f"{task_count:,} tasks exceed the limit of {MAX_TASKS:,}")


def _check_shape(contexts: Any) -> None:
    if contexts.ndim != 2 or 0 in contexts.shape:
        raise InputError(f"contexts must have shape [N, d], not {list(contexts.shape)}")


def compute_grid_steps(contexts: Any) -> Any:
    """Convert contexts to grid steps, the unit in which detection and selection measure distance.

    Each axis runs from 0 to m - 1. On a full grid, m is the axis's number of levels. On any other point set
    it is N^(1/d), where d counts the axes that vary. A constant axis is all zeros.

    Args:
        contexts: [N, d], concrete or traced.

    Returns:
        A float32 JAX array [d, N]. Axes come first so that sums over tasks vectorize.

    >>> compute_grid_steps([[0.1, 7.0], [0.3, 7.0], [0.5, 7.0]]).tolist()
    [[0.0, 1.0, 2.0], [0.0, 0.0, 0.0]]
    """
    import jax  # Imported locally, so that `Tasks` can be used without JAX.

    if isinstance(contexts, jax.core.Tracer):
        _check_shape(contexts)
    else:
        contexts = scale_to_unit_box(parse_contexts(contexts, None)[0])
    return _get_jitted_conversion()(contexts)


@cache
def _get_jitted_conversion() -> Any:
    """Return `convert_to_grid_steps` under `jit`, created on first use."""
    from mbtl_jax import compilation

    return compilation.jit(convert_to_grid_steps)
