"""Parsing of a table from a CSV, NPY or JSON file, or from a Python object."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.io.tables import MISSING_VALUES, NUMBER_PATTERN, Dialect, Table, normalize_column_name
from mbtl_jax.tasks.contexts import extract_columns

SAMPLE_SIZE = 50  # lines from which CleverCSV finds the separator, and lines searched for the header


def read_table(source: Any, expected_names: Iterable[str], dialect: Dialect) -> Table:
    """Read a table with at least one row.

    Args:
        source: The path of a file, or an array or any object that `extract_columns` accepts.
        expected_names: Likely column names, which distinguish a CSV header from a title line.
        dialect: The separator and the decimal mark of a CSV file, where they are known.

    Returns:
        The table, with every cell as text.
    """
    is_file = isinstance(source, str | Path)
    path = Path(source if is_file else type(source).__name__)
    if not is_file or path.suffix.lower() == ".npy":
        table = _build_table(path, read_array(path) if is_file else source)
    else:
        with storage.wrap_read_errors(path, "text in UTF-8; save it as CSV UTF-8"):
            text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            table = _build_table(path, _parse_json(path, text))
        else:
            table = _parse_csv(path, text, set(map(normalize_column_name, expected_names)), dialect)
    if not len(table):
        raise table.make_error("the table has no rows")
    return table


def read_array(path: Path) -> np.ndarray:
    """Return the array in the .npy file at `path`. Nothing is unpickled."""
    with storage.wrap_read_errors(path, ".npy file of one non-pickled array"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _parse_json(path: Path, text: str) -> Any:
    """Parse the JSON `text` of the file `path`, and reject duplicate keys."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{path}: the key {key!r} appears twice")
        return content

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None


def _build_table(path: Path, content: Any) -> Table:
    """Convert an array, a data frame or parsed JSON to a table. `path` is for error messages."""
    with storage.wrap_read_errors(path, "table"):
        columns = extract_columns(content)
        is_headerless = columns is None
        if columns is None:
            if (array := np.array(content, dtype=object)).ndim not in (1, 2):
                raise InputError(f"a table must be 1-D or 2-D, not of shape {list(array.shape)}")
            columns = {str(index): column for index, column in enumerate(np.atleast_2d(array.T).tolist())}
        if len(lengths := set(map(len, columns.values()))) > 1:
            raise InputError(f"columns have different lengths, from {min(lengths)} to {max(lengths)}")
    cells = {name.strip(): [str(cell).strip() for cell in column] for name, column in columns.items()}
    return Table(path, cells, range(1, max(lengths, default=0) + 1), is_headerless=is_headerless)


def _parse_csv(path: Path, text: str, expected_names: set[str], dialect: Dialect) -> Table:
    """Parse the CSV `text` of the file `path`. The separator is detected unless `dialect` has one."""
    from clevercsv import Detector  # Slow to import, and only CSV files need it.

    # The second half of the file is data, so punctuation in titles and column names is not sampled.
    lines = [line for line in text.split("\n") if line.strip(",;\t| ")]
    sample = "\n".join(line[:1000] for line in lines[len(lines) // 2 :][:SAMPLE_SIZE])
    separator = dialect.separator or getattr(Detector().detect(sample, ",;\t| "), "delimiter", "") or ","
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=True
    )
    rows, line = {}, 1  # keyed by the number of each row's first line
    try:
        for row in reader:
            rows[line], line = [cell.strip() for cell in row], reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote opens here and is not closed ({error})") from None
    return _assemble_table(path, rows, expected_names, Dialect(separator, dialect.decimal))


def _assemble_table(
    path: Path, rows: dict[int, list[str]], expected_names: set[str], dialect: Dialect
) -> Table:
    """Split the parsed `rows` into titles, the header if there is one, and the columns below."""
    trimmed_rows = {line: _remove_padding(row, dialect) for line, row in rows.items() if any(row)}
    if not trimmed_rows:
        raise InputError(f"{path}: the file is empty")
    header_line, names = _find_header(trimmed_rows, expected_names, dialect)
    if names:  # Concatenated files repeat their header.
        lines = [
            line
            for line in trimmed_rows
            if line > header_line and trimmed_rows[line] != trimmed_rows[header_line]
        ]
    else:  # Without a header a row's position identifies it, so a row of empty cells counts.
        lines = [line for line in rows if line > header_line and rows[line] not in ([], [""])]
    width = len(names) or max((len(trimmed_rows.get(line, ())) for line in lines), default=0)
    body = [
        rows[line] if len(rows[line]) == width else trimmed_rows.get(line, [""] * width) for line in lines
    ]
    for line, row in zip(lines, body, strict=True):
        if len(row) < width and dialect.separator == " ":
            cause = "space-aligned columns do not identify the empty cell; write nan in it"
            raise InputError(f"{path}, line {line}: {len(row)} cells for {width} columns, and {cause}")
        if len(row) > width:
            cause = f"{len(row)} cells under {width} names, split at {dialect.separator!r}"
            raise InputError(f"{path}, line {line}: {cause}; check --separator and any decimal commas")
    columns = [
        (name, [row[index] if index < len(row) else "" for row in body])
        for index, name in enumerate(names or map(str, range(width)))
    ]
    columns = [(name, column) for name, column in columns if name or any(column)]
    for name, count in Counter(normalize_column_name(name) for name, _ in columns).items():
        if count > 1:
            raise InputError(f"{path}, line {header_line}: {count} columns are named {name!r}")
    return Table(path, dict(columns), lines, dialect, is_headerless=not names)


def _remove_padding(row: list[str], dialect: Dialect) -> list[str]:
    """Drop the empty cells that come from runs of spaces, or from other separators at the end of `row`."""
    if dialect.separator == " ":
        return list(filter(None, row))
    return row[: max(index for index, cell in enumerate(row) if cell) + 1]


def _find_header(
    rows: dict[int, list[str]], expected_names: set[str], dialect: Dialect
) -> tuple[int, list[str]]:
    """Return the header's line and names. Without a header, return the last title's line and no names."""
    widths = [len(row) for row in rows.values()][len(rows) // 2 :]
    title_line, candidates = 0, []
    for line, row in list(rows.items())[:SAMPLE_SIZE]:
        if all(NUMBER_PATTERN.fullmatch(cell) or cell.casefold() in MISSING_VALUES for cell in row):
            break
        is_comment, has_number = row[0].partition(" ")[0] == "#", any(map(NUMBER_PATTERN.fullmatch, row))
        names = row[1:] if is_comment and dialect.separator == " " else [row[0].removeprefix("# "), *row[1:]]
        is_expected = not expected_names.isdisjoint(map(normalize_column_name, names))
        if not has_number and (is_expected or len(names) >= min(widths)):
            # Among comments the last one ranks highest, since there numpy.savetxt writes the header.
            rank = not is_comment, is_expected, len(names) == max(widths), line if is_comment else -line
            candidates.append((rank, line, names))
        title_line = line if is_comment or not has_number else title_line
    return max(candidates)[1:] if candidates else (title_line, [])
