"""Test contexts: separating them from a run's tasks, so that they influence no training and no choice."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.io.tables import normalize_column_name
from mbtl_jax.io.task_tables import TaskTable, read_tasks
from mbtl_jax.tasks.sets import Tasks

# A test context is a task if it differs from the nearest one by no more than rounding to four digits does,
# and by no more than `MAX_SCALED_DISTANCE` on axes that are scaled to [-1, 1].
MAX_RELATIVE_ERROR, MAX_SCALED_DISTANCE = 5e-4, 0.01


def select_test_tasks(table: TaskTable, request: Any) -> TaskTable:
    """Return the test tasks on the axes of `table`, with their weights.

    They are the tasks in `request`, or a random subset of `table` if `request` is a fraction.
    """
    tasks = table.tasks
    if not isinstance(request, Real):
        test_table = load_tasks_like(request, tasks)
        return replace(test_table, tasks=tasks.with_contexts(align_contexts(test_table.tasks, tasks)))
    if not (0 < float(request) < 1 and 0 < (count := round(float(request) * len(tasks))) < len(tasks)):
        raise InputError(
            f"test_tasks={request} must be a fraction between 0 and 1 that selects at least one of the"
            f" {len(tasks)} tasks and leaves at least one"
        )
    # Independent of the run's seed, so that all methods and seeds are tested on the same contexts.
    return _take_tasks(table, np.sort(np.random.default_rng(0).permutation(len(tasks))[:count]))


def remove_test_tasks(table: TaskTable, test_tasks: Tasks) -> TaskTable:
    """Return `table` without the contexts of `test_tasks`, and without duplicates of those."""
    contexts, task_groups = np.unique(table.tasks.contexts, axis=0, return_inverse=True)
    # The scale of both sets, because an axis that is constant in `table` would otherwise be ignored.
    scale_contexts = table.tasks.with_contexts(np.vstack([contexts, test_tasks.contexts])).scale_contexts
    distances, nearest = KDTree(scale_contexts(contexts)).query(scale_contexts(test_tasks.contexts), p=np.inf)
    # The second term accepts a grid's zero, which can be a rounding error of the axis's range.
    tolerance = MAX_RELATIVE_ERROR * np.abs(contexts[nearest]) + 1e-9 * np.ptp(contexts, axis=0)
    is_close = (np.abs(test_tasks.contexts - contexts[nearest]) <= tolerance).all(axis=1)
    test_mask = np.isin(task_groups, nearest[is_close & (distances <= MAX_SCALED_DISTANCE)])
    if test_mask.all():
        raise InputError("test_tasks contains every task of the run, so none is left to train on")
    return _take_tasks(table, np.flatnonzero(~test_mask))


def _take_tasks(table: TaskTable, indices: np.ndarray) -> TaskTable:
    """Return the tasks of `table` at `indices`. Ids that were indices count from 0 again."""
    has_index_ids = isinstance(table.ids, range)
    ids = range(len(indices)) if has_index_ids else [table.ids[index] for index in indices.tolist()]
    weights, sources = (None if each is None else each[indices] for each in (table.weights, table.sources))
    return TaskTable(table.tasks.with_contexts(table.tasks.contexts[indices]), ids, weights, sources)


def load_tasks_like(tasks: Any, run_tasks: Tasks) -> TaskTable:
    """Return `tasks` as a table. A file is read with the categorical axes of `run_tasks`."""
    if isinstance(tasks, str | Path):
        return read_tasks(tasks, categories=list(run_tasks.categories))
    return TaskTable.from_any(tasks)


def align_contexts(tasks: Tasks, run_tasks: Tasks) -> np.ndarray:
    """Return the contexts [N, d] of `tasks`, with the axis order and the category indices of `run_tasks`."""
    if set(tasks.names) != set(run_tasks.names):
        tasks = _rename_matching_axes(tasks, run_tasks.names)
    if set(tasks.names) != set(run_tasks.names):
        raise InputError(
            f"the tasks must have the run's axes {list(run_tasks.names)}, not {list(tasks.names)}"
        )
    columns = tasks.columns()
    for name, labels in tasks.categories.items():
        if name not in run_tasks.categories:
            raise InputError(f"axis {name!r} is numeric in the run, but has categories in the tasks")
        run_labels, used_indices = run_tasks.categories[name], np.unique(columns[name]).astype(int)
        run_indices = np.zeros(len(labels))
        for index in used_indices:
            if labels[index] not in run_labels:
                raise make_unknown_name_error(name, labels[index], run_labels)
            run_indices[index] = run_labels.index(labels[index])
        columns[name] = run_indices[columns[name].astype(int)]
    # The constructor validates the logarithmic, integer and categorical axes.
    return run_tasks.with_contexts(np.column_stack([columns[name] for name in run_tasks.names])).contexts


def _rename_matching_axes(tasks: Tasks, names: Sequence[str]) -> Tasks:
    """Return `tasks` with each axis renamed to the entry of `names` that has its normalized column name."""
    spellings = {normalize_column_name(name): name for name in names}
    renamed = {name: spellings.get(normalize_column_name(name), name) for name in tasks.names}
    categories = {renamed[name]: labels for name, labels in tasks.categories.items()}
    return Tasks(tasks.contexts, list(renamed.values()), categories=categories)
