"""The structure diagnosis of a transfer matrix, and the report of a method comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.matrices.files import Matrix
from mbtl_jax.report import context_maps, figures
from mbtl_jax.report.document import Block, Image, Table, format_number, write_report
from mbtl_jax.report.labels import format_criteria, get_method_label
from mbtl_jax.report.results import Results
from mbtl_jax.structure.decomposition import Decomposition, decompose
from mbtl_jax.structure.detection import Verdict, detect
from mbtl_jax.studies.portfolio import Portfolio

_FILE_SUFFIXES = {"markdown": "md", "latex": "tex", "csv": "csv", "json": "json"}


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The decomposition and the structure verdict of a matrix or of a portfolio's rows."""

    name: str
    axes: tuple[str, ...]
    returns: np.ndarray  # [sources, N]; costs are negated
    parts: Decomposition
    verdict: Verdict
    mountain_by_seed: tuple[bool, ...]  # empty for a portfolio

    @classmethod
    def from_matrix(cls, name: str, matrix: Matrix, minimise: bool = False) -> Self:
        """Diagnose the mean of `matrix` over its seeds, and test each seed separately."""
        tasks, sign = matrix.tasks, np.float32(-1 if minimise else 1)
        seed_returns = np.ma.masked_invalid(matrix.returns)
        mean_returns = seed_returns.mean(axis=0, dtype=np.float64).filled(np.nan)
        returns = sign * mean_returns.astype(np.promote_types(seed_returns.dtype, np.float32))
        sources = np.arange(len(tasks))
        verdict = detect(tasks.coordinates, sources, returns)
        mountain_by_seed = tuple(
            bool(detect(tasks.coordinates, sources, sign * rows).mountain) for rows in matrix.returns
        )
        return cls(name, tasks.coordinate_names, returns, decompose(returns), verdict, mountain_by_seed)

    @classmethod
    def from_portfolio(cls, name: str, portfolio: Portfolio) -> Self:
        """Diagnose the rows of the portfolio's specialists that did not fail."""
        row_mask, tasks = ~portfolio.failed & ~portfolio.general, portfolio.tasks
        if row_mask.sum() < 2:
            raise InputError(
                f"structure detection needs the rows of at least 2 specialists; {name} has {row_mask.sum()}"
            )
        sources = portfolio.sources[row_mask]
        rows = (-1 if portfolio.minimise else 1) * portfolio.rows[row_mask]
        verdict = detect(tasks.coordinates, sources, rows)
        return cls(name, tasks.coordinate_names, rows, decompose(rows, sources), verdict, ())

    def __repr__(self) -> str:
        return f"Diagnosis({self.format_summary()})"

    def format_summary(self) -> str:
        """Return the verdict with the evidence for both criteria."""
        structure = "Mountain" if self.verdict.mountain else "not Mountain"
        criteria = format_criteria(self.verdict.to_dict())
        if not self.mountain_by_seed:
            return f"{self.name}: {structure}, by its {len(self.returns)} rows. {criteria}"
        seed_counts = f"{sum(self.mountain_by_seed)} of {len(self.mountain_by_seed)}"
        return f"{self.name}: {structure}. {criteria} Seeds that are individually Mountain: {seed_counts}."

    def make_tables(self) -> list[Table]:
        """Return the statistics of the decomposition's components, and the slopes of each axis."""
        component_rows = []
        for title, component in zip(figures.COMPONENT_TITLES, self.parts, strict=False):
            values = np.ma.masked_invalid(component)
            statistics = (np.ma.filled(value, np.nan) for value in (values.std(), values.min(), values.max()))
            component_rows.append([title, *(format_number(float(value)) for value in statistics)])
        slopes = zip(self.axes, self.verdict.left, self.verdict.right, self.verdict.falling, strict=True)
        slope_rows = [
            [axis, format_number(float(left)), format_number(float(right)), "yes" if is_falling else "no"]
            for axis, left, right, is_falling in slopes
        ]
        note = f"J = f + g + h + C, with C = {format_number(float(self.parts.constant))}."
        slope_header = ["Axis", "Source below target", "Source above target", "Falls both ways"]
        return [
            Table(f"{self.name}: decomposition", ["Part", "Std", "Min", "Max"], component_rows, note),
            Table(f"{self.name}: slopes per grid step", slope_header, slope_rows),
        ]

    def make_blocks(self) -> list[Block]:
        """Return the heatmaps, the summary and the tables, as blocks of a report."""
        heatmaps = figures.render_png(figures.plot_decomposition, self.returns, self.parts)
        return [Image(f"{self.name}: heatmaps", heatmaps), self.format_summary(), *self.make_tables()]


def write_results_report(directory: Path, results: Results, matrices: Mapping[str, Matrix]) -> Path:
    """Write `results` in every text format, and the HTML report with its figures.

    Args:
        directory: The output directory.
        results: The rows to report.
        matrices: Matrices by row name. A row that has one also gets a map of its picks and a diagnosis.

    Returns:
        The path of the report.
    """
    for text_format, suffix in _FILE_SUFFIXES.items():
        storage.write_file(directory / f"results.{suffix}", results.text(text_format))
    blocks: list[Block] = [*results.make_tables()]
    for row in results.rows:
        comparison, matrix = row.comparison, matrices.get(row.name)
        title = f"{row.table} {row.name}" if matrix is None else row.name
        blocks.append(Image(f"{title}: rounds", figures.render_png(figures.plot_comparison, comparison)))
        if matrix is None:
            continue
        picks = {
            name: result.picks[0] for name, result in comparison.methods.items() if result.picks is not None
        }
        if picks:
            method = "mgp" if "mgp" in picks else next(iter(picks))
            png = figures.render_png(context_maps.plot_sources, matrix.tasks, picks[method])
            note = (
                f"The sources that {get_method_label(method)} selected in the first trial, numbered by round."
            )
            blocks.append(Image(f"{title}: picks", png, note))
        blocks += Diagnosis.from_matrix(
            row.name, matrix, minimise=comparison.low > comparison.high
        ).make_blocks()
    return write_report(directory, "Comparison of source-task selection methods", blocks)
