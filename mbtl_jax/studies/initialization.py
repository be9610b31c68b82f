"""Creating or reopening a study: its init event, and its task table as stored arrays."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mbtl_jax.errors import InputError, check_seed
from mbtl_jax.io import storage
from mbtl_jax.io.tables import format_csv, make_axis_headers, normalize_column_name
from mbtl_jax.io.task_tables import TaskTable, normalize_task_id
from mbtl_jax.studies.event_log import EventLog, compute_digest

if TYPE_CHECKING:
    from mbtl_jax.studies.selector_state import Method

TASKS_FILE = "tasks.csv"


def override_task_options(task_table: TaskTable, weights: Any, sources: Any) -> TaskTable:
    """Return `task_table` with `weights` [N] and `sources` (ids, or a mask [N]), where these are not None."""
    task_count = len(task_table.ids)
    if weights is not None:
        task_table = replace(task_table, weights=np.array(weights, dtype=float))
    if sources is not None:
        mask = np.array(list(sources))
        if mask.dtype != bool:
            mask = np.isin(np.arange(task_count), [task_table.get_index(task) for task in mask])
        task_table = replace(task_table, sources=mask)
    for name, values in {"weights": task_table.weights, "sources": task_table.sources}.items():
        if values is not None and values.shape != (task_count,):
            raise InputError(f"{name} must have shape [{task_count}], not {list(values.shape)}")
    return task_table


def validate_axis_names(names: Sequence[str]) -> None:
    """Reject `names` that a result file could not tell apart: its columns match in any letter case."""
    if len({"task", *map(normalize_column_name, names)}) <= len(names):
        raise InputError(f"axes need names that differ from each other and from 'task', not {list(names)}")


def validate_study_settings(task_table: TaskTable, budget: int, method: "Method", seed: int) -> None:
    """Raise `InputError` for settings that the selector would reject, before any file is written."""
    from mbtl_jax.studies.selector_state import SelectorStateCache, get_selector

    check_seed(seed)
    SelectorStateCache(get_selector(method), task_table, budget, seed, minimise=False)


def write_init_event(
    log: EventLog,
    task_table: TaskTable,
    budget: int,
    method: "Method",
    seed: int,
    *,
    minimise: bool,
    extend: bool,
) -> None:
    """Write the init event and `tasks.csv`, or check that those in `log` match the arguments.

    With `extend`, `task_table` may add tasks after the stored ones, which appends a `tasks` event.
    """
    from mbtl_jax.selection.registry import is_custom_selector
    from mbtl_jax.studies.selector_state import get_selector

    settings = {"seed": int(seed), "minimise": bool(minimise), "method": method.name}
    arrays = task_table.to_arrays()
    log.create_directories()
    if not log.read_init_event():
        event = {
            "event": "init",
            "settings": settings,
            "budget": int(budget),
            "own_selector": is_custom_selector(get_selector(method)),
            "smoothed": True,
            "tasks": log.store_arrays(**arrays),
            "made": storage.get_provenance(),
            "time": time.time(),
        }
        log.append_event(0, event)
    storage.check_settings_match(log.directory, log.read_init_event()["settings"], settings)
    if compute_digest(**arrays) == (stored_digest := _read_tasks_digest(log)):
        log.store_arrays(**arrays)  # This repairs a damaged file.
    stored_table = load_task_table(log, stored_digest)
    adds_tasks = extend and len(task_table.ids) > len(stored_table.ids)
    _check_tasks_match(log, stored_table, task_table, adds_tasks)
    while adds_tasks and not log.append_event(
        len(log.read_events()), {"event": "tasks", "tasks": log.store_arrays(**arrays), "time": time.time()}
    ):
        _check_tasks_match(log, load_task_table(log), task_table, adds_tasks)
    if extend or not storage.path_exists(log.directory / TASKS_FILE):
        headers = ["task", *make_axis_headers(task_table.tasks.names, ["task"])]
        rows = ([task, *task_table.context(index).values()] for index, task in enumerate(task_table.ids))
        storage.write_file(log.directory / TASKS_FILE, format_csv(headers, rows))


def load_task_table(log: EventLog, digest: str | None = None) -> TaskTable:
    """Return the task table stored under `digest`, by default the study's current one."""
    return TaskTable.from_arrays(log.load_arrays(digest or _read_tasks_digest(log)))


def _read_tasks_digest(log: EventLog) -> str:
    return [event["tasks"] for event in log.read_events() if "tasks" in event][-1]


def _check_tasks_match(log: EventLog, stored: TaskTable, requested: TaskTable, adds_tasks: bool) -> None:
    """Raise `InputError` if the tables differ. With `adds_tasks`, only the stored ids and contexts count."""
    stored_arrays, requested_arrays = stored.to_arrays(), requested.to_arrays()
    compared = slice(len(stored.ids) if adds_tasks else None)
    requested_arrays["contexts"], absent = requested_arrays["contexts"][compared], np.empty(0)
    names = ["contexts", "axes", "log_axes", *([] if adds_tasks else ["kinds", "weights", "sources"])]
    differences = [
        name
        for name in names
        if not _are_arrays_equal(stored_arrays.get(name, absent), requested_arrays.get(name, absent))
    ]
    if list(map(normalize_task_id, stored.ids)) != list(map(normalize_task_id, requested.ids[compared])):
        differences.append("ids")
    if differences:
        raise InputError(
            f"{log.directory} holds a study with other {differences[0]};"
            " use the stored tasks or another directory"
        )


def _are_arrays_equal(stored: np.ndarray, requested: np.ndarray) -> bool:
    if stored.shape == requested.shape and stored.dtype.kind == "f":
        # The last bits of a grid differ between machines.
        return np.allclose(stored, requested, rtol=1e-12, atol=0)
    return stored.tolist() == requested.tolist()
