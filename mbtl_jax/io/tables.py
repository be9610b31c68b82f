"""Tables of text cells whose errors name the file and the line, and CSV output."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from pathlib import Path
from unicodedata import normalize

import numpy as np

from mbtl_jax.errors import InputError

MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
NUMBER_PATTERN = re.compile(r"[-+\u2212]?([\d.,]*\d[\d.,]*([eE][-+]?\d+)?|inf)")
_THOUSANDS_PATTERN = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,]\d{3})+")  # may have thousands separators
_COMMENT_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")


@dataclass(frozen=True)
class Dialect:
    """The cell separator and the decimal mark of a CSV file.

    A field that is None is inferred from the file. If the file is ambiguous, reading raises `InputError`.
    """

    separator: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        aliases = {"tab": "\t", "\\t": "\t", "space": " "}
        object.__setattr__(self, "separator", aliases.get(self.separator or "", self.separator))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"separator must be one character, 'tab' or 'space', not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}")


def normalize_column_name(name: str) -> str:
    """Normalize the case, Unicode form and word separators of `name`: `Pole Mass` becomes `pole_mass`."""
    return re.sub(r"[\s_-]+", "_", normalize("NFKC", name).strip().removeprefix("'").casefold())


@dataclass(frozen=True)
class Table:
    """Named columns of text cells."""

    path: Path
    columns: dict[str, list[str]]
    line_numbers: Sequence[int]  # of each row in the file
    dialect: Dialect | None = None  # None for NPY and JSON
    is_headerless: bool = False  # if so, the columns are named "0", "1" and so on

    def __len__(self) -> int:
        return len(self.line_numbers)

    def describe_row(self, row: int | np.integer) -> str:
        """Return the location of the row with index `row` in the file, such as "line 7"."""
        return f"{'line' if self.dialect else 'entry'} {self.line_numbers[int(row)]}"

    def make_error(self, cause: str, row: int | np.integer | None = None) -> InputError:
        """Return an error that names the file, the location of `row` if it is given, and the `cause`."""
        return InputError(f"{self.path}{'' if row is None else ', ' + self.describe_row(row)}: {cause}")

    def select_rows(self, mask: np.ndarray) -> "Table":
        """Return the table of the rows where `mask` is True."""
        columns = {name: list(compress(cells, mask)) for name, cells in self.columns.items()}
        return replace(self, columns=columns, line_numbers=list(compress(self.line_numbers, mask)))

    def find_column(self, names: Iterable[str], without: Collection[str] = ()) -> str | None:
        """Look up a column by its normalized name. Several matches raise `InputError`.

        Args:
            names: The accepted names.
            without: Names to exclude from `names`.

        Returns:
            The column's key in `columns`, or None.
        """
        accepted_names = set(map(normalize_column_name, names)) - set(map(normalize_column_name, without))
        matches = [name for name in self.columns if normalize_column_name(name) in accepted_names]
        if len(matches) > 1:
            raise self.make_error(f"columns {matches[0]!r} and {matches[1]!r} are ambiguous; rename one")
        return matches[0] if matches else None

    def require_column(self, *names: str, without: Collection[str] = ()) -> str:
        """Return the result of `find_column`, or raise `InputError` if no column matches."""
        if (column := self.find_column(names, without)) is None:
            raise self.make_error(f"no column named {names[0]!r}; found {', '.join(map(repr, self.columns))}")
        return column

    def parse_numbers(self, name: str, complete: bool = False) -> np.ndarray:
        """Parse a column of numbers.

        Args:
            name: The column's key in `columns`.
            complete: Whether every cell must be a finite number.

        Returns:
            [rows] float64, with NaN for a missing value.
        """
        cells = self.columns[name]
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = float(cell.replace(",", ".").replace("\u2212", "-"))
            except ValueError:
                if cell.casefold() not in MISSING_VALUES:
                    raise self.make_error(f"{name} is {cell!r}, which is not a number", row) from None
                values[row] = np.nan
        if self.dialect:
            self._check_decimal_marks(name, self.dialect)
        if complete and len(invalid_rows := np.flatnonzero(~np.isfinite(values))):
            first_row = invalid_rows[0]
            raise self.make_error(f"{name} is {cells[first_row]!r}, but must be a finite number", first_row)
        return values

    def _check_decimal_marks(self, name: str, dialect: Dialect) -> None:
        """Reject a number in column `name` whose point or comma may not be the decimal mark."""
        cells = self.columns[name]
        for row, cell in enumerate(cells):
            is_ambiguous = dialect.decimal or _THOUSANDS_PATTERN.fullmatch(cell)
            if is_ambiguous and {*cell} & {".", ","} - {dialect.decimal or self._decimal_mark}:
                cause = "which may contain a thousands separator; remove such separators, and set --decimal"
                raise self.make_error(f"{name} is {cell!r}, {cause}", row)
        # A comma separator splits 12,5 into two cells. The row's length is valid if an empty column follows.
        next_name = dict(pairwise(self.columns)).get(name, "")
        if dialect == Dialect(",") and normalize_column_name(next_name) in _COMMENT_COLUMNS:
            joined_cells = list(map(",".join, zip(cells, self.columns[next_name], strict=True)))
            if all(re.fullmatch(r"-?\d+,\d+", cell) for cell in joined_cells):
                cause = "which could be a decimal comma; separate the cells by semicolons, or set --decimal ."
                raise self.make_error(f"{name} and {next_name} are {joined_cells[0]}, {cause}", 0)

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark of all unambiguous numbers, else the default of the separator. None if they disagree."""
        cells = {cell for column in self.columns.values() for cell in column}
        numbers = [c for c in cells if NUMBER_PATTERN.fullmatch(c) and not _THOUSANDS_PATTERN.fullmatch(c)]
        marks = {*"".join(numbers)} & {".", ","} or {"," if self.dialect == Dialect(";") else "."}
        return marks.pop() if len(marks) == 1 else None


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table as CSV that is safe to open in a spreadsheet.

    Args:
        header: The column names.
        rows: The cells. None and NaN become empty, and text that would run as a formula gets a leading `'`.

    Returns:
        The text of the file.
    """

    def escape_cell(value: object) -> object:
        if isinstance(value, str):
            return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
        return None if isinstance(value, float | np.floating) and np.isnan(value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_cell, row) for row in (header, *rows))
    return text.getvalue()


def make_axis_headers(axes: Sequence[str], reserved_names: Iterable[str]) -> list[str]:
    """Choose a column name for each axis.

    Args:
        axes: The axis names.
        reserved_names: The names of the table's other columns.

    Returns:
        The axis names, with the prefix "axis_" where one would collide with a reserved name.
    """
    reserved, headers = set(map(normalize_column_name, reserved_names)), list[str]()
    for axis in axes:
        header = axis
        while normalize_column_name(header) in reserved or (header != axis and header in (*axes, *headers)):
            header = f"axis_{header}"
        headers.append(header)
    return headers
