"""The blocks of a report, tables and images, and their rendering as text, Markdown, LaTeX and HTML.

Every renderer escapes its input, because cells and titles contain the user's task ids and axis names.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mbtl_jax.io import storage

if TYPE_CHECKING:
    import jinja2

REPORT_FILE = "report.html"
MAX_FILE_STEM_LENGTH = 80

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


@dataclass(frozen=True)
class Table:
    """A table of strings. A row whose label starts with a space is subordinate to the row above it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def to_text(self) -> str:
        """Return the title, the rows in left-aligned columns, and the note. An empty header is omitted."""
        rows = [self.header, *self.rows] if any(self.header) else self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines, self.note]).strip()

    def to_markdown(self) -> str:
        """Return a heading, a pipe table and the note."""
        header, *rows = (list(map(_escape_markdown, row)) for row in (self.header, *self.rows))
        alignments = [":--", *["--:"] * (len(header) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
        heading = f"### {_escape_markdown(self.title)}"
        return "\n".join([heading, "", *lines, "", _escape_markdown(self.note)]).strip() + "\n"

    def to_latex(self) -> str:
        """Return a `table` environment, which requires the package booktabs."""
        escapes = str.maketrans(_LATEX_ESCAPES)
        header, *rows = (
            " & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in (self.header, *self.rows)
        )
        caption = f"{self.title}. {self.note}".strip().translate(escapes)
        lines = [r"\begin{table}", r"\centering\scriptsize", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


@dataclass(frozen=True)
class Image:
    """A rendered figure with its title and caption."""

    title: str
    png: bytes = field(repr=False)
    note: str = ""


Block = str | Table | Image  # A string is a paragraph.


def format_number(value: float | None) -> str:
    """Return `value` to five significant digits, or "n/a" for None and NaN."""
    return "n/a" if value is None or np.isnan(value) else f"{value:.5g}"


def render_html_fragment(blocks: Sequence[Block]) -> str:
    """Return `blocks` as HTML without a document head or styles, for embedding in a notebook."""
    return _load_template().render(blocks=blocks, is_standalone=False)


def write_report(directory: Path, title: str, blocks: Sequence[Block]) -> Path:
    """Write a self-contained HTML page, and each of its images as a PNG file under `figures`.

    Args:
        directory: The output directory.
        title: The title of the page.
        blocks: The content, in order.

    Returns:
        The path of the page.
    """
    used_stems: set[str] = set()  # case-folded, for case-insensitive file systems
    for image in (block for block in blocks if isinstance(block, Image)):
        base_stem = re.sub(r"\W+", "-", image.title).strip("-")[:MAX_FILE_STEM_LENGTH]
        stems = (f"{base_stem}-{suffix}" if suffix > 1 else base_stem for suffix in count(1))
        stem = next(stem for stem in stems if stem.casefold() not in used_stems)
        used_stems.add(stem.casefold())
        storage.write_file(directory / "figures" / f"{stem}.png", image.png)
    page = _load_template().render(title=title, blocks=blocks, is_standalone=True)
    storage.write_file(directory / REPORT_FILE, page)
    return directory / REPORT_FILE


@cache
def _load_template() -> "jinja2.Template":
    import jinja2  # Deferred: `mbtl study status` imports this module and renders no HTML.

    engine = jinja2.Environment(autoescape=True, trim_blocks=True)
    engine.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return engine.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")
