"""Import of transfer matrices from other tools: one square array per seed, or a long-format table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.io.table_files import read_array, read_table
from mbtl_jax.io.tables import Dialect, Table, normalize_column_name
from mbtl_jax.io.task_tables import (
    RETURN_COLUMNS,
    TaskTable,
    check_unique_keys,
    normalize_task_id,
    parse_task_id,
)
from mbtl_jax.matrices.files import Matrix, load_matrix
from mbtl_jax.tasks.sets import Tasks

File = str | Path
MAX_ENTRIES = 2**29  # seeds x N x N of a long-format table: 4 GB
_MISSING_CONTEXTS = "contains no contexts; pass them with --grid or --contexts"
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
# Each splits a file's stem into prefix, seed label, seed number and suffix. The first match applies.
_SEED_PATTERNS = [
    re.compile(r"(?i)(.*)(seed[_ -]?)(\d+)(?![.,]?\d)(.*)"),
    re.compile(r"(.*)((?:(?<![a-zA-Z])(?i:trial|run|rep|s)|Trial|Run|Rep)[_ -]?)(\d+)(\D*)"),
    re.compile(r"(|.*[^\d.,](?<!\de)(?<!\de[-+]))()(\d+)(\D*)"),
]


def read_matrices(
    files: File | Sequence[File],
    tasks: TaskTable | Tasks | File | None = None,
    *,
    column: str | None = None,
    in_order: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
) -> dict[str, Matrix]:
    """Read matrices from `.npz` files, long-format tables, square `.npy` or CSV files, and directories.

    Args:
        files: The paths to read. The `.npy` files in a directory are the seeds of one matrix. So are square
            files whose names differ only in a seed number: `walker_seed7`, or `walker_0`, `walker_1`, ...
        tasks: The contexts for files that contain none.
        column: The column of a long-format table that contains the returns.
        in_order: Whether square files list the tasks in the order of `tasks`. Otherwise the task ids are
            their row indices.
        separator: The delimiter of a CSV file. By default it is detected.
        decimal: The decimal mark of a CSV file, "." or ",". By default it is detected.

    Returns:
        The matrices in the order of `files`, each under the name of its file or directory.
    """
    task_table = None if tasks is None else TaskTable.from_any(tasks)
    paths = [Path(file) for file in ([files] if isinstance(files, str | Path) else files)]
    return_columns = [column] if column else RETURN_COLUMNS
    named_matrices: dict[Path, tuple[str, Matrix]] = {}
    square_arrays: dict[Path, np.ndarray] = {}
    for index, path in enumerate(paths):
        if path in paths[:index]:
            raise InputError(f"{path} is given twice, which would duplicate a matrix or a seed")
        if path.is_dir():
            matrix = _stack_seed_arrays(_read_seed_directory(path), task_table, in_order)
            named_matrices[path] = path.resolve().name, matrix
        elif path.suffix.lower() == ".npy":
            square_arrays[path] = read_array(path)
        elif path.suffix.lower() not in _TABLE_SUFFIXES:
            named_matrices[path] = path.stem, load_matrix(path)
        else:
            table = read_table(path, ["source", "target", *return_columns], Dialect(separator, decimal))
            if table.is_headerless:
                square_arrays[path] = _parse_square_table(table)
            else:
                named_matrices[path] = path.stem, _parse_long_table(table, return_columns, task_table)
    for name, seed_paths in _group_seed_files(list(square_arrays)):
        arrays = {path: square_arrays[path] for path in seed_paths}
        named_matrices[seed_paths[0]] = name, _stack_seed_arrays(arrays, task_table, in_order)
    matrices = {}
    for name, matrix in (named_matrices[path] for path in paths if path in named_matrices):
        if name in matrices:
            raise InputError(f"two matrices would be named {name!r}; rename one of the files")
        matrices[name] = matrix
    return matrices


def _parse_square_table(table: Table) -> np.ndarray:
    """Return [N, N] the entries of a table without a header."""
    if len(table) != len(table.columns):
        raise table.make_error(
            f"{len(table)} rows and {len(table.columns)} columns are not square; a square file has no header"
            " or index column, and a failed run is a row of empty cells"
        )
    return np.column_stack([table.parse_numbers(name) for name in table.columns])


def _read_seed_directory(directory: Path) -> dict[Path, np.ndarray]:
    """Read the `.npy` files of `directory`. A float in their names is a hyperparameter, and must be equal."""
    if not (paths := sorted(directory.glob("*.npy"))):
        raise InputError(f"{directory} contains no .npy file")
    settings = {tuple(re.findall(r"\d+\.\d+|\d+e-?\d+", path.stem)) for path in paths}
    if len(settings) > 1:
        raise InputError(
            f"the file names in {directory} differ in a setting, so they are not the seeds of one matrix;"
            " pass the files individually"
        )
    return {path: read_array(path) for path in paths}


def _group_seed_files(paths: list[Path]) -> list[tuple[str, list[Path]]]:
    """Return each matrix's name and its `paths` in seed order. A file without other seeds is one matrix."""
    candidates: dict[tuple[Path, str, str, str, str], dict[Path, int]] = {}
    for path in paths:
        match = next(filter(None, (pattern.fullmatch(path.stem) for pattern in _SEED_PATTERNS)), None)
        prefix, label, number, suffix = match.groups() if match else (path.stem, "", "-1", "")
        candidates.setdefault((path.parent, path.suffix, prefix, label, suffix), {})[path] = int(number)
    groups = []
    for (*_, prefix, label, suffix), seed_numbers in candidates.items():
        numbers = sorted(seed_numbers.values())
        # Unlabelled numbers are seeds only if they run from 0, or from 1 after a separator. So layers1 and
        # layers2 are two matrices.
        start = 1 if numbers[0] == 1 and not prefix[-1:].isalpha() else 0
        is_consecutive = numbers == list(range(start, start + len(numbers)))
        if len(numbers) > 1 and (label or is_consecutive):
            name = f"{prefix.rstrip('_ -.')}{suffix}".strip("_ -.")
            directory_name = next(iter(seed_numbers)).resolve().parent.name
            groups.append((name or directory_name, sorted(seed_numbers, key=seed_numbers.__getitem__)))
        else:
            groups += [(path.stem, [path]) for path in seed_numbers]
    return groups


def _stack_seed_arrays(
    arrays: dict[Path, np.ndarray], task_table: TaskTable | None, in_order: bool
) -> Matrix:
    """Validate each file's array against `task_table`, and concatenate them along the seed axis."""
    if task_table is None:
        raise InputError(f"{next(iter(arrays))} {_MISSING_CONTEXTS}")
    validated = []
    for path, returns in arrays.items():
        with storage.wrap_read_errors(path, "matrix"):
            tasks = task_table.tasks if in_order else _sort_tasks_by_id(task_table)
            validated.append(Matrix(returns, tasks).returns)
    return Matrix(np.concatenate(validated), tasks)


def _sort_tasks_by_id(task_table: TaskTable) -> Tasks:
    """Return the tasks sorted by id. The ids must be the row indices of a square array, from 0 or from 1."""
    tasks, ids = task_table.tasks, [normalize_task_id(task_id) for task_id in task_table.ids]
    if set(ids) not in ({*range(len(ids))}, {*range(1, len(ids) + 1)}):
        raise InputError(
            f"the task ids are not row indices (0 to {len(ids) - 1}, or 1 to {len(ids)}); if the rows are in"
            " the order of the task file, pass --in-order"
        )
    return tasks.with_contexts(tasks.contexts[np.argsort(ids)])


def _parse_long_table(table: Table, return_columns: Sequence[str], task_table: TaskTable | None) -> Matrix:
    """Return the matrix of a table with one row per source, target and seed. Generalists are skipped."""
    column_names = ", ".join(map(repr, table.columns))
    if not (return_column := table.find_column(return_columns)):
        raise table.make_error(
            f"no column named {return_columns[0]!r}; name one of {column_names} with --column, or remove the"
            " header of a square file"
        )
    task_table = task_table or _infer_task_table(table)
    is_task = task_table.find_generalists(table, ["source", "source_id", "source_task"]) < 0
    values, table = table.parse_numbers(return_column)[is_task], table.select_rows(is_task)
    if not len(table):
        raise table.make_error("every source is a generalist, but a matrix needs sources that are tasks")

    def match_tasks(role: str) -> np.ndarray:
        indices = task_table.match_rows(table, [role, f"{role}_id", f"{role}_task"], [f"{role}_"])
        if indices is None:
            raise table.make_error(f"no column named {role!r}; found {column_names}")
        return indices

    sources, targets, seeds = match_tasks("source"), match_tasks("target"), _parse_seed_indices(table)
    task_count = len(task_table.ids)
    shape = (int(seeds.max()) + 1, task_count, task_count)
    if shape[0] * task_count**2 > MAX_ENTRIES:
        raise table.make_error(
            f"a matrix of shape {list(shape)} exceeds the limit of {MAX_ENTRIES:,} entries"
        )
    flat_indices = np.ravel_multi_index((seeds, sources, targets), shape)
    check_unique_keys(table, flat_indices, "source, target and seed")
    returns = np.full(shape, np.nan)
    returns.flat[flat_indices] = values
    with storage.wrap_read_errors(table.path, "matrix"):
        matrix = Matrix(returns, task_table.tasks)
    source_mask = np.isin(np.arange(task_count), sources)
    return matrix if source_mask.all() else replace(matrix, sources=source_mask)


def _parse_seed_indices(table: Table) -> np.ndarray:
    """Return each row's index among the distinct labels of the seed column; 0 if there is no such column."""
    if not (column := table.find_column(["seed", "trial"])):
        return np.zeros(len(table), int)
    cells = table.columns[column]
    if "" in cells:
        raise table.make_error(f"{column} is empty", cells.index(""))
    # The labels are sorted, so that the order of the rows does not change the trials.
    labels = {cell: str(normalize_task_id(cell)).zfill(20) for cell in set(cells)}
    indices = {label: index for index, label in enumerate(sorted(set(labels.values())))}
    return np.array([indices[labels[cell]] for cell in cells])


def _infer_task_table(table: Table) -> TaskTable:
    """Return the distinct contexts in the `target_<axis>` columns, such as `target_mass`."""
    columns = [name for name in map(normalize_column_name, table.columns) if name.startswith("target_")]
    columns = [name for name in columns if name not in ("target_id", "target_task")]
    if not columns:
        raise InputError(f"{table.path} {_MISSING_CONTEXTS}")
    values = [table.parse_numbers(table.require_column(name), complete=True) for name in columns]
    contexts, first_rows = np.unique(np.column_stack(values), axis=0, return_index=True)
    tasks = Tasks(contexts, [name.removeprefix("target_") for name in columns])
    if id_column := table.find_column(["target", "target_id", "target_task"]):
        return TaskTable(tasks, [parse_task_id(table.columns[id_column][row]) for row in first_rows])
    return TaskTable(tasks, range(len(contexts)))
