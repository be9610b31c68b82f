"""Terminal output: progress and messages on standard error, tables on standard output."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from mbtl_jax.io.progress import ProgressCallback
from mbtl_jax.report.progress import ProgressTracker

if TYPE_CHECKING:
    from mbtl_jax.report.document import Table

LOG_INTERVAL_SECONDS = 15  # between progress lines if standard error is not a terminal
REDIRECTED_WIDTH = 170  # characters per line if standard output is not a terminal

stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_message(text: str) -> None:
    """Print `text` on standard error, above any progress bars."""
    stderr_console.print(text, soft_wrap=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws one progress bar per stage, or logs periodic lines without a terminal."""
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[remaining_time]}"),
        console=stderr_console,
        redirect_stdout=False,
        disable=not stderr_console.is_terminal,
    )
    bar_ids: dict[str, progress.TaskID] = {}
    tracker = ProgressTracker()
    last_log_time = time.monotonic()

    def update_progress(stage: str, fraction: float) -> None:
        nonlocal last_log_time
        tracker.record_progress(stage, fraction)
        if stage not in bar_ids:
            bar_ids[stage] = bars.add_task(stage, total=1, remaining_time="")
        bars.update(bar_ids[stage], completed=fraction, remaining_time=tracker.format_remaining_time(stage))
        if bars.disable and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print_message(tracker.format_status(stage))

    with bars:
        yield update_progress


def print_tables(tables: Iterable["Table"]) -> None:
    """Print each table with its title and note. A table wider than the terminal is split by columns."""
    width = None if sys.stdout.isatty() else REDIRECTED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for table in tables:
        console.print(table.title, style="bold")
        for column_indices in _split_columns(table, console.width):
            console.print(_make_rich_table(table, column_indices))
        console.print(table.note + "\n" * bool(table.note), style="dim")


def _make_rich_table(table: "Table", column_indices: list[int]) -> RichTable:
    """Convert the columns at `column_indices`. Rows with an indented label are dimmed."""
    rich_table = RichTable(
        *(
            Column(Text(table.header[index]), justify="right" if index else "left", overflow="fold")
            for index in column_indices
        ),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        show_edge=False,
    )
    for row in table.rows:
        cells = (Text(row[index]) for index in column_indices)
        rich_table.add_row(*cells, style="dim" if row[0].startswith(" ") else None)
    return rich_table


def _split_columns(table: "Table", width: int) -> list[list[int]]:
    """Return groups of column indices that fit `width`. Each group starts with column 0, the row labels."""
    column_widths = [max(map(len, column)) + 2 for column in zip(table.header, *table.rows, strict=True)]
    groups = [[0, 1]]
    for index in range(2, len(column_widths)):
        if sum(column_widths[member] for member in groups[-1]) + column_widths[index] > width:
            groups.append([0])
        groups[-1].append(index)
    return groups
