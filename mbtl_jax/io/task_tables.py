"""Tasks with their ids, weights and source mask, and the matching of a table's rows to them.

A source index is the index of a task, or `GENERALIST` or more for a generalist. This module converts between
source indices and the ids that files and commands use.
"""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import category, normalize

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io.table_files import read_table
from mbtl_jax.io.tables import Dialect, Table, normalize_column_name
from mbtl_jax.tasks.contexts import extract_columns
from mbtl_jax.tasks.sets import GENERALIST, Tasks

TaskId = int | str
TableSource = str | Path | Any  # a file, or an object that `extract_columns` accepts
ID_COLUMNS = ("task", "id", "task_id", "name")
RETURN_COLUMNS = ("return", "returns", "mean_return", "reward", "mean_reward", "score", "value", "result")
_TRUE_VALUES, _FALSE_VALUES = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n", "")


def parse_task_id(task: object) -> TaskId:
    """Return the id `task` as an int if that preserves its text, so "7" becomes 7 and "007" stays a str."""
    text = str(task).strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def normalize_task_id(task: object) -> TaskId:
    """Return the key by which the id `task` is compared, ignoring case, Unicode form and number format.

    A spreadsheet turns "007" into 7, and a data frame turns 7 into "7.0".
    """
    text = normalize("NFKC", str(task)).strip()
    integer_match = re.fullmatch(r"(-?\d{1,18})([.,]0*|\.\d+e\+\d\d)?", text)
    if integer_match and "e" in text:  # `numpy.savetxt` writes every number in scientific notation.
        return int(float(text)) if float(text).is_integer() else text
    return int(integer_match[1]) if integer_match else text.casefold()


def format_source_id(ids: Sequence[TaskId] | None, source: int) -> TaskId:
    """Convert a source index to the id that users see.

    Args:
        ids: The id of each task, or None if the ids are the indices.
        source: A source index.

    Returns:
        The id of the task, or "generalist", "generalist-2" and so on.
    """
    if source >= GENERALIST:
        return "generalist" + f"-{source - GENERALIST + 1}" * (int(source) > GENERALIST)
    return source if ids is None else ids[source]


@dataclass(frozen=True, eq=False, repr=False)
class TaskTable:
    """N tasks with their ids, and optional weights and source mask."""

    tasks: Tasks
    ids: Sequence[TaskId]  # [N]
    weights: np.ndarray | None = None  # [N] the weight of each task as a target
    sources: np.ndarray | None = None  # [N] bool: the tasks that may be trained

    def __repr__(self) -> str:
        return f"TaskTable({self.tasks!r}, ids={reprlib.repr(self.ids)})"

    @classmethod
    def from_any(cls, tasks: "TaskTable | Tasks | TableSource") -> "TaskTable":
        """Convert a file, a table, an array or `Tasks`. Tasks without ids are numbered from 0."""
        if isinstance(tasks, TaskTable):
            return tasks
        if isinstance(tasks, str | Path) or extract_columns(tasks) is not None:
            return read_tasks(tasks)
        tasks = tasks if isinstance(tasks, Tasks) else Tasks(tasks)
        return cls(tasks, range(len(tasks)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that represent this table in an .npz file, without those at their default."""
        has_default_ids = list(self.ids) == list(range(len(self.tasks)))
        # A study names the file by a hash that depends on the order of these keys.
        arrays = {
            **self.tasks.to_arrays(),
            "ids": None if has_default_ids else np.array(self.ids, dtype=str),
            "weights": self.weights,
            "sources": self.sources,
        }
        if not self.tasks.axis_kinds:
            del arrays["kinds"]
        return {name: array for name, array in arrays.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TaskTable":
        """Return the table that `to_arrays` serialized as `arrays`."""
        tasks = Tasks.from_arrays(arrays)
        ids = list(map(parse_task_id, arrays["ids"])) if "ids" in arrays else range(len(tasks))
        return cls(tasks, ids, arrays.get("weights"), arrays.get("sources"))

    @cached_property
    def _indices_by_id(self) -> dict[TaskId, int]:
        return {normalize_task_id(task): index for index, task in enumerate(self.ids)}

    def get_index(self, task: object) -> int:
        """Return the index of the task with the id `task`, or raise `InputError`."""
        if (index := self._indices_by_id.get(normalize_task_id(task))) is None:
            raise InputError(
                f"no task has the id {parse_task_id(task)!r}; ids run from {self.ids[0]} to {self.ids[-1]}"
            )
        return index

    def get_source_index(self, name: object) -> int:
        """Return the source index of `name`: a task's id, "generalist", "generalist-2" and so on."""
        return self._parse_generalist(name) or self.get_index(name)

    def get_source_id(self, source: int) -> TaskId:
        """Invert `get_source_index`. If a task has the id "generalist", the first is "generalist-1"."""
        name = format_source_id(self.ids, source)
        return "generalist-1" if source == GENERALIST and name in self._indices_by_id else name

    @property
    def has_index_ids(self) -> bool:
        """Whether the id of each task equals its index."""
        return list(self._indices_by_id) == list(range(len(self.ids)))

    def context(self, index: int) -> dict[str, Any]:
        """Return the context of the task at `index`, as `Tasks.context` does."""
        return self.tasks.context(index)

    def merge_with_previous(self, previous: "TaskTable") -> "TaskTable":
        """Reorder these tasks to extend an earlier table, so that its task indices stay valid.

        Args:
            previous: A table on the same axes, all of whose tasks are also in this one.

        Returns:
            The tasks of `previous` in their order, followed by the new ones.
        """
        old, new = previous.tasks, self.tasks
        has_same_labels = all(
            new.categories.get(name, ())[: len(labels)] == labels for name, labels in old.categories.items()
        )
        if (old.names, old.log, old.whole) != (new.names, new.log, new.whole) or not has_same_labels:
            raise InputError(
                f"added tasks must have the same axes, {list(old.names)}, with new categories listed last"
            )

        for name in ("weights", "sources"):
            if getattr(previous, name) is not None and getattr(self, name) is None:
                raise InputError(f"the earlier tasks have {name}, so the new tasks need {name} too")

        def compute_keys(contexts: np.ndarray) -> list[tuple[float, ...]]:
            # Rounded, since a grid's last bits depend on its number of levels. Scaling zeroes constant axes.
            constants = contexts[:, np.ptp(new.contexts, axis=0) == 0]
            return list(map(tuple, np.hstack([new.scale_contexts(contexts).round(7), constants])))

        unmatched: dict[tuple[float, ...], list[int]] = defaultdict(list)
        for index, key in enumerate(compute_keys(new.contexts)):
            unmatched[key].append(index)
        matched = [unmatched[key].pop(0) if unmatched[key] else -1 for key in compute_keys(old.contexts)]
        if -1 in matched:
            raise InputError(
                f"the tasks must include all earlier ones, and lack {old.context(matched.index(-1))}"
            )
        added = sorted(index for indices in unmatched.values() for index in indices)
        order = np.array([*matched, *added], int)
        return TaskTable(
            new.with_contexts(np.vstack([old.contexts, new.contexts[order[len(old) :]]])),
            self.ids if isinstance(self.ids, range) else [self.ids[index] for index in order],
            None if self.weights is None else self.weights[order],
            None if self.sources is None else self.sources[order],
        )

    def match_rows(self, table: Table, id_names: Iterable[str], prefixes: Iterable[str]) -> np.ndarray | None:
        """Identify the task of each row by its id or its context. If a row has both, they must agree.

        Args:
            table: The rows to match.
            id_names: The accepted names of the id column.
            prefixes: Prefixes of the axis columns. The first that gives a column for every axis is used.

        Returns:
            [rows] task indices, or None if `table` has neither ids nor contexts.
        """
        id_column = table.find_column(id_names)
        id_matches = None if id_column is None else self._match_ids(table, id_column)
        for prefix in prefixes:
            columns = [column for name in self.tasks.names if (column := table.find_column([prefix + name]))]
            if len(columns) == len(self.tasks.names):
                contexts = np.column_stack(
                    [
                        _parse_axis_column(table, column, self.tasks.categories.get(name))
                        for name, column in zip(self.tasks.names, columns, strict=True)
                    ]
                )
                return self._match_contexts(table, contexts, id_matches)
        return id_matches

    def find_generalists(self, table: Table, id_names: Iterable[str]) -> np.ndarray:
        """Return [rows] the source index of each row whose id names a generalist, and -1 for other rows."""
        cells = table.columns[column] if (column := table.find_column(id_names)) else [""] * len(table)
        sources = {cell: self._parse_generalist(cell) or -1 for cell in set(cells)}
        return np.array([sources[cell] for cell in cells])

    def _parse_generalist(self, name: object) -> int | None:
        """Return the source index of the generalist `name`. None for other names, and for a task's id."""
        key = normalize_task_id(name)
        match = re.fullmatch(r"generalist(?:-([1-9]\d{0,2}))?", str(key))
        return GENERALIST + int(match[1] or 1) - 1 if match and key not in self._indices_by_id else None

    def _match_ids(self, table: Table, column: str) -> np.ndarray:
        """Return [rows] the task index of each id in `column`."""
        cells, indices = table.columns[column], {}
        for cell in dict.fromkeys(cells):
            try:
                indices[cell] = self.get_index(cell)
            except InputError as error:
                raise table.make_error(str(error), cells.index(cell)) from None
        return np.array([indices[cell] for cell in cells])

    def _match_contexts(
        self, table: Table, contexts: np.ndarray, id_matches: np.ndarray | None
    ) -> np.ndarray:
        """Return [rows] the task index of each of `contexts` [rows, d]. Verify `id_matches` if given."""
        tasks, indices, is_unique = self.tasks, id_matches, np.ones(len(contexts), bool)
        if indices is None:
            from scipy.spatial import KDTree  # Slow to import, and tables with ids do not need it.

            with np.errstate(all="ignore"):
                scaled_contexts = np.nan_to_num(tasks.scale_contexts(contexts), posinf=0, neginf=0)
            tree = KDTree(tasks.scale_contexts(tasks.contexts))
            distances, nearest = tree.query(scaled_contexts, k=2, p=np.inf)
            indices, is_unique = nearest[:, 0], 4 * distances[:, 0] < distances[:, 1]
        # Accepts values that were rounded to four significant digits.
        tolerance = 1e-3 * np.abs(tasks.contexts[indices]) + 1e-9 * np.ptp(tasks.contexts, axis=0)
        is_close = (np.abs(contexts - tasks.contexts[indices]) <= tolerance).all(axis=1)
        for row in np.flatnonzero(~(is_close & is_unique)):
            context = contexts[row].tolist()
            if is_close[row]:
                raise table.make_error(f"the context {context} matches more than one task; add ids", row)
            candidate = f"task {self.ids[indices[row]]} is at {tasks.contexts[indices[row]].tolist()}"
            if id_matches is None:
                raise table.make_error(f"no task has the context {context}; {candidate}", row)
            raise table.make_error(f"{candidate}, not {context}", row)
        return indices


def read_tasks(
    path: TableSource,
    *,
    columns: Sequence[str] | None = None,
    log: Sequence[str] = (),
    weights: str | None = None,
    sources: str | None = None,
    whole: Sequence[str] = (),
    categories: Sequence[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
) -> TaskTable:
    """Read tasks from CSV, NPY or JSON, one per row. A column `task`, `id` or `name` contains their ids.

    Args:
        path: The file; or a data frame, a list of records, a mapping of columns or `{id: {axis: value}}`.
            Without an id column, a data frame's index provides the ids.
        columns: The axis columns; by default all columns that have no other role. For an array without a
            header, the names to give to all its columns.
        log: The logarithmic axes.
        weights: The column of target weights.
        sources: The boolean (yes or no) column that marks the tasks that may be trained.
        whole: The integer axes.
        categories: The categorical axes, whose cells are labels.
        separator: The cell separator of a CSV file. By default it is detected.
        decimal: The decimal mark of a CSV file, "." or ",". By default it is detected.

    Returns:
        A table with the fields `tasks`, `ids`, `weights` and `sources`.
    """
    role_names = [name for name in (weights, sources) if name]
    expected_names = [*ID_COLUMNS, *(columns or ()), *log, *whole, *categories, *role_names]
    table = read_table(path, expected_names, Dialect(separator, decimal))
    require_header(table)
    if table.is_headerless:
        names = columns or [f"axis{index}" for index in range(len(table.columns))]
        if not len(set(names)) == len(names) == len(table.columns):
            raise table.make_error(f"columns must be {len(table.columns)} distinct names, not {list(names)}")
        table = Table(table.path, dict(zip(names, table.columns.values(), strict=True)), table.line_numbers)
        columns = None
    # With several id columns, such as `id` and `name`, the first is used and the others are ignored.
    id_columns = [key for name in ID_COLUMNS if (key := table.find_column([name], without=columns or ()))]
    index_columns = [
        name for name in table.columns if _is_index_column(table, name) and name not in (columns or ())
    ]
    non_axis_columns = {*id_columns, *map(table.require_column, role_names), *index_columns}
    if columns:
        axes = list(map(table.require_column, columns))
    else:
        axes = [name for name in table.columns if name not in non_axis_columns]
    if not axes:
        raise table.make_error("no column is an axis")
    labels = {axis: _collect_labels(table.columns[axis]) for axis in map(table.require_column, categories)}
    try:
        contexts = np.column_stack([_parse_axis_column(table, axis, labels.get(axis)) for axis in axes])
    except InputError as error:
        hint = "list the axis columns with --columns, and the categorical ones with --categories"
        raise InputError(f"{error}; {hint}") from None
    if labels:
        _check_merged_labels(table, contexts, list(labels))
    id_column = id_columns[0] if id_columns else _find_unique_index_column(table, index_columns)
    log_axes = list(map(table.require_column, log))
    for axis in log_axes:
        for row in np.flatnonzero(table.parse_numbers(axis) <= 0):
            raise table.make_error(f"the logarithmic axis {axis!r} must be positive", row)
    return TaskTable(
        Tasks(contexts, axes, log_axes, list(map(table.require_column, whole)), labels),
        range(len(table)) if id_column is None else _parse_ids(table, id_column),
        _parse_weights(table, table.require_column(weights)) if weights else None,
        _parse_mask(table, table.require_column(sources)) if sources else None,
    )


def read_row(
    path: str | Path,
    task_table: TaskTable,
    source: int,
    *,
    column: str | None = None,
    in_order: bool = False,
    minimise: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
) -> np.ndarray:
    """Read one policy's returns from a CSV, NPY or JSON file, and match them to the target tasks.

    Args:
        path: The file. If it has a source column, the rows of other sources are skipped.
        task_table: The tasks.
        source: The source index of the policy.
        column: The column of returns; by default one of `RETURN_COLUMNS`.
        in_order: Whether rows without ids or contexts are in the order of the tasks.
        minimise: Whether the column may also be named "cost".
        separator: The cell separator of a CSV file. By default it is detected.
        decimal: The decimal mark of a CSV file. By default it is detected.

    Returns:
        [N] returns, with NaN for the targets that the file omits.
    """
    task_count, axes = len(task_table.ids), task_table.tasks.names
    value_names = [column] if column else ["cost", *RETURN_COLUMNS] if minimise else RETURN_COLUMNS
    id_names = ("target", *ID_COLUMNS)
    table = read_table(path, [*value_names, *id_names, *axes], Dialect(separator, decimal))
    require_header(table)
    if table.is_headerless and len(table.columns) > 1:
        raise table.make_error(
            f"an array of returns must have shape [{task_count}], not {len(table.columns)} columns"
        )
    value_column = "0" if table.is_headerless else table.require_column(*value_names, without=axes)
    values = table.parse_numbers(value_column)
    id_columns = [name for name in id_names if table.find_column([name], without=axes)]
    targets = None if table.is_headerless else task_table.match_rows(table, id_columns[:1], ["target_", ""])
    if targets is None:
        # An array's index can serve as an id, but a table's rows may have been sorted or filtered.
        if not (in_order or (table.is_headerless and task_table.has_index_ids)):
            raise table.make_error(
                f"no column identifies the task of a row; name the column of ids 'task', add the columns"
                f" {', '.join(axes)}, or pass --in-order if the rows are in the order of tasks.csv"
            )
        if len(values) != task_count:
            raise table.make_error(f"{len(values)} returns without ids, for {task_count} tasks")
        return values
    source_names = {"source"} - set(map(normalize_column_name, axes))
    sources = task_table.find_generalists(table, source_names)
    is_task = sources < 0
    source_tasks = task_table.match_rows(table.select_rows(is_task), source_names, ["source_"])
    sources[is_task] = source if source_tasks is None else source_tasks
    rows = np.flatnonzero(sources == source)
    if not len(rows):
        raise table.make_error(f"no row has the source {task_table.get_source_id(source)}")
    check_unique_keys(table, targets[rows], "target", rows)
    returns = np.full(task_count, np.nan)
    returns[targets[rows]] = values[rows]
    return returns


def check_unique_keys(table: Table, keys: np.ndarray, kind: str, rows: np.ndarray | None = None) -> None:
    """Raise `InputError` for the first duplicate key, and name both of its rows.

    Args:
        table: The table that the keys come from.
        keys: One key per row.
        kind: What a key identifies, for the message.
        rows: The row index of each key; by default all rows.
    """
    rows = np.arange(len(keys)) if rows is None else rows
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    for index in np.flatnonzero(first_indices[inverse] != np.arange(len(keys))):
        first_row = rows[first_indices[inverse[index]]]
        raise table.make_error(f"the same {kind} as on {table.describe_row(first_row)}", rows[index])


def require_header(table: Table) -> None:
    """Reject a CSV `table` without a header, in which ids are indistinguishable from axes or returns."""
    if table.is_headerless and table.dialect:
        cause = f"no header names the {len(table.columns)} column(s), split at {table.dialect.separator!r}"
        raise table.make_error(f"{cause}; add one, or check --separator and any decimal commas", 0)


def _parse_axis_column(table: Table, column: str, labels: Sequence[str] | None) -> np.ndarray:
    """Return [rows] the numbers in `column`, or for a categorical axis the indices into `labels`."""
    if labels is None:
        return table.parse_numbers(column, complete=True)
    indices = {}
    for cell in dict.fromkeys(cells := table.columns[column]):
        # An exact match takes precedence: `Axis.categories` may define both "ice" and "Ice".
        text = cell if cell in labels else cell.removeprefix("'")
        key = normalize_task_id(text)
        matches = [text] if text in labels else [label for label in labels if normalize_task_id(label) == key]
        if len(matches) != 1:
            raise table.make_error(f"{column} is {cell!r}, not one of {', '.join(labels)}", cells.index(cell))
        indices[cell] = labels.index(matches[0])
    return np.array([indices[cell] for cell in cells], float)


def _collect_labels(cells: Sequence[str]) -> tuple[str, ...]:
    """Return the first spelling of each category, ignoring letter case and Unicode normal form."""
    labels: dict[TaskId, str] = {}
    for cell in filter(None, cells):
        labels.setdefault(normalize_task_id(cell), cell)
    return tuple(labels.values())


def _check_merged_labels(table: Table, contexts: np.ndarray, columns: Sequence[str]) -> None:
    """Reject rows with equal `contexts` [rows, d] but other spellings: "AA" and "Aa" may be two labels."""
    first_rows: dict[bytes, int] = {}
    for row, context in enumerate(contexts):
        first_row = first_rows.setdefault(context.tobytes(), row)
        for column in columns:
            if table.columns[column][row] != table.columns[column][first_row]:
                cause = f"differs from {table.describe_row(first_row)} only in the spelling of {column}"
                raise table.make_error(f"{cause}; make the labels equal, or distinct beyond letter case", row)


def _find_unique_index_column(table: Table, index_columns: Sequence[str]) -> str | None:
    """Return the index column that identifies the rows. One with duplicates, as after `concat`, does not."""
    unique = [name for name in index_columns if len({*table.columns[name]} - {""}) == len(table)]
    for name in unique[1:]:
        if table.columns[name] != table.columns[unique[0]]:
            raise table.make_error(
                f"the index columns {unique[0]!r} and {name!r} differ; name the column of ids 'task'"
            )
    return unique[0] if unique else None


def _is_index_column(table: Table, column: str) -> bool:
    """Return whether `column` is the row index of a saved data frame."""
    name, cells = normalize_column_name(column), table.columns[column]
    if re.fullmatch(r"|unnamed:_\d+(\.\d+)?|\.\.\.\d+", name):
        return True
    # An axis could have these names too, but is unlikely to have a different integer in every row.
    return name in ("index", "level_0") and len(set(filter(str.isdecimal, cells))) == len(cells)


def _parse_ids(table: Table, column: str) -> list[TaskId]:
    """Return the ids in `column`. Reject unsafe characters, duplicates and a final summary row."""
    cells = table.columns[column]
    for row, cell in enumerate(cells):
        # Ids are used in shell scripts, file names and spreadsheets.
        # `\w` lacks combining marks and joiners, which Hindi, Thai and Persian words contain.
        base_characters = "".join(c for c in normalize("NFKC", cell) if category(c) not in ("Mn", "Mc"))
        if not re.fullmatch(r"\w[\w\u200c\u200d .,:+=@()-]*", base_characters):
            rule = "must start with a letter or digit, and contain only those, spaces and _.,:+=@()-"
            raise table.make_error(f"{cell!r} cannot be an id, which {rule}", row)
    if normalize_column_name(cells[-1]) in ("total", "totals", "sum", "mean", "average"):
        cause = f"{cells[-1]!r} looks like a summary, not a task; delete the row, or rename it"
        raise table.make_error(cause, len(cells) - 1)
    check_unique_keys(table, np.array([str(normalize_task_id(cell)) for cell in cells]), "id")
    return list(map(parse_task_id, cells))


def _parse_weights(table: Table, column: str) -> np.ndarray:
    """Return [rows] the finite, non-negative numbers in `column`."""
    weights = table.parse_numbers(column, complete=True)
    for row in np.flatnonzero(weights < 0):
        raise table.make_error(f"a weight cannot be negative, but {column} is {weights[row]:g}", row)
    return weights


def _parse_mask(table: Table, column: str) -> np.ndarray:
    """Return [rows] the booleans in `column`. An empty cell is False."""
    values = [normalize_column_name(str(normalize_task_id(cell))) for cell in table.columns[column]]
    for row, value in enumerate(values):
        if value not in _TRUE_VALUES + _FALSE_VALUES:
            raise table.make_error(f"{column} is {table.columns[column][row]!r}, not yes or no", row)
    return np.isin(values, _TRUE_VALUES)
