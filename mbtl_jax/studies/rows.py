"""The rows of one policy: converting what a caller tells into the arrays that a study stores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.errors import InputError
from mbtl_jax.io.task_tables import TaskTable, read_row
from mbtl_jax.tasks.sources import Source, encode_source

Row = ArrayLike | Mapping[Any, float | None] | str | Path
PolicyRows = dict[str, np.ndarray]  # [N] each, under names from `ROW_NAMES`
ROW_NAMES = ("returns", "held_out", "untrained", "episodes", "screened")  # The order is part of the digest.


def parse_rows(rows: Mapping[str, Any], task_table: TaskTable, source: Source, minimise: bool) -> PolicyRows:
    """Return each of `rows` that is not None as a float64 array [N]. The worst score stays infinite."""
    return {
        name: _parse_row(row, task_table, source, minimise) for name, row in rows.items() if row is not None
    }


def _parse_row(row: Any, task_table: TaskTable, source: Source, minimise: bool) -> np.ndarray:
    task_count = len(task_table.ids)
    if isinstance(row, str | Path):
        row = read_row(row, task_table, encode_source(source), minimise=minimise)
    elif hasattr(row, "items"):  # A pandas Series too is matched by its labels, not by its order.
        values_by_index = {task_table.get_index(target): value for target, value in row.items()}
        if len(values_by_index) < len(row):
            raise InputError("the row names a target twice")
        row = [values_by_index.get(index) for index in range(task_count)]
    try:
        values = np.asarray(row, dtype="<f8")
    except (TypeError, ValueError) as error:
        raise InputError(f"a row holds one number for each task: {error}") from None
    if values.shape != (task_count,):
        raise InputError(
            f"a row for {task_count} tasks must have shape [{task_count}], not {list(values.shape)}"
        )
    # Selectors compute in float32. NaN and zero get one bit pattern each, so equal rows have equal digests.
    sign = -1 if minimise else 1
    out_of_range_values = np.where(sign * values < 0, -sign * np.inf, np.nan)
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values + 0.0, out_of_range_values)


def encode_failures(rows: PolicyRows) -> PolicyRows:
    """Return `rows` as they are stored: an infinite return becomes NaN with a positive episode count."""
    if (failure_mask := np.isinf(rows["returns"])).any():
        episodes = rows.get("episodes", np.nan)
        rows = rows | {"episodes": np.where(failure_mask, np.fmax(episodes, 1), episodes)}
    return {name: np.where(np.isinf(rows[name]), np.nan, rows[name]) for name in ROW_NAMES if name in rows}


def fill_from_previous(rows: PolicyRows, previous_rows: PolicyRows) -> PolicyRows:
    """Return `rows` with their NaN entries and their absent rows taken from `previous_rows`."""
    filled = {name: np.where(np.isnan(row), previous_rows.get(name, row), row) for name, row in rows.items()}
    return previous_rows | filled


def fill_episode_counts(counts: np.ndarray, returns: np.ndarray) -> np.ndarray | None:
    """Return `counts` [k, N] as integers, with the median for scores that have none; None if all are NaN."""
    if np.isnan(counts).all():
        return None
    return np.where(np.isnan(counts), np.isfinite(returns) * np.nanmedian(counts), counts).astype(int)
