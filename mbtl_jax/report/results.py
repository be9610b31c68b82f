"""The results tables of a method comparison, with the published values and the caveats of each row."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from mbtl_jax.comparison.published import get_published_estimate
from mbtl_jax.comparison.results import Comparison, MethodResult, Row, aggregate_scores
from mbtl_jax.errors import make_unknown_name_error
from mbtl_jax.intervals import Estimate
from mbtl_jax.io.tables import format_csv
from mbtl_jax.report.document import Table, format_number, render_html_fragment
from mbtl_jax.report.labels import ABLATIONS, SELECTION_BIAS_WARNING, get_method_label
from mbtl_jax.selection.switch import WARMUP_ROWS

BENCHMARKS = "benchmarks"  # the table of trained, as opposed to synthetic, matrices
RECORD_FIELDS = ("table", "row", "method", "mean", "ci95", "score")

Metric = Callable[[MethodResult], Estimate | None]

_VALUE_NOTE = (
    "Mean return over all tasks after K rounds, scaled to [0, 1], with the half-width of its 95% interval"
    " over training seeds. The aggregate is the mean of (method - Random) / (Oracle - Random) over the rows"
    " where the denominator exceeds its noise."
)
_AUTO_NOTE = (
    "*Auto trains a policy that sees the context, and assigns policies by smoothed rows. The other methods"
    " take the maximum of noisy entries, so compare Auto with them on held-out episodes."
)
_PUBLISHED_NOTE = (
    " Published rows (Zhou, Cho and Wu, 2026) come from other simulators, trainers and scales: CARL's"
    " CartPole, in which cart mass has no effect, Box2D, SUMO and Cycles. Our simulators model the same"
    " decision problems, so compare the ranking of the methods, not their values."
)
_HELD_OUT_NOTE = (
    "Policies are assigned on validation episodes and scored on held-out episodes, which removes selection"
    " bias."
)
_TRIAL_INTERVAL_NOTE = (
    "Trials resample the same few training seeds, so this interval underestimates the uncertainty."
    " It is shown for comparison with the paper's."
)
_PER_TARGET_NOTE = "Each target is scaled by its own range, so that easy and hard tasks have equal weight."


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The rows of one or more results tables. `results["cartpole"]` is the `Comparison` of that row."""

    rows: Sequence[Row]

    def __getitem__(self, name: str) -> Comparison:
        return {row.name: row.comparison for row in self.rows}[name]

    def __repr__(self) -> str:
        return f"Results(rows={[row.name for row in self.rows]}, methods={_list_methods(self.rows)})"

    def _repr_html_(self) -> str:
        return render_html_fragment(self.make_tables(include_details=False))

    def records(self) -> list[dict[str, Any]]:
        """List the main results as records.

        Returns:
            One dictionary with the keys `RECORD_FIELDS` per row and method, and per table and method for the
            row "aggregate".
        """
        records: list[tuple[Any, ...]] = []
        for table_name, rows in self._group_by_table().items():
            for row in rows:
                for method, result in row.comparison.methods.items():
                    score = result.score and result.score.mean
                    records.append((table_name, row.name, method, result.mean, result.ci95, score))
            for method, estimate in aggregate_scores(row.comparison for row in rows).items():
                mean, ci95 = (estimate.mean, estimate.ci95) if estimate else (None, None)
                records.append((table_name, "aggregate", method, mean, ci95, mean))
        return [dict(zip(RECORD_FIELDS, record, strict=True)) for record in records]

    def text(self, format: str) -> str:
        """Serialize the results.

        Args:
            format: "markdown" or "latex" for all tables; "csv" or "json" for `records()`.

        Returns:
            The content of a file in that format.
        """
        formatters: dict[str, Callable[[], str]] = {
            "markdown": lambda: "\n".join(table.to_markdown() for table in self.make_tables()),
            "latex": lambda: "\n".join(table.to_latex() for table in self.make_tables()),
            "csv": lambda: format_csv(RECORD_FIELDS, [list(record.values()) for record in self.records()]),
            "json": lambda: json.dumps(self.records(), indent=1, allow_nan=False) + "\n",
        }
        if format not in formatters:
            raise make_unknown_name_error("format", format, formatters)
        return formatters[format]()

    def list_caveats(self) -> list[str]:
        """Return the limitations of all rows, such as reduced settings, missing returns or a small budget."""
        return [caveat for row in self.rows for caveat in _iterate_caveats(row)]

    def make_tables(self, include_details: bool = True) -> list[Table]:
        """Return the non-empty tables. `include_details` adds scores, other scalings and ablations."""
        groups = self._group_by_table().values()
        return [table for rows in groups for table in _iterate_tables(rows, include_details) if table.rows]

    def _group_by_table(self) -> dict[str, list[Row]]:
        return {row.table: [other for other in self.rows if other.table == row.table] for row in self.rows}


def _list_methods(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(method for row in rows for method in row.comparison.methods))


def _iterate_tables(rows: Sequence[Row], include_details: bool) -> Iterator[Table]:
    """Yield the tables of `rows`, which all have the same `table` name."""
    table_name, all_methods = rows[0].table, _list_methods(rows)
    has_ablation_table = set(ABLATIONS) < set(all_methods)
    methods = [method for method in all_methods if not (has_ablation_table and method in ABLATIONS)]

    def make_metric_table(title: str, attribute: str, note: str = "") -> Table:
        estimates = [(row.name, _get_estimates(row, methods, attrgetter(attribute))) for row in rows]
        body = [_format_row(name, values) for name, values in estimates if any(values)]
        return Table(f"{table_name}: {title}", _make_header(methods), body, note)

    value_note = " ".join([_VALUE_NOTE, *[_AUTO_NOTE] * ("auto" in methods), *Results(rows).list_caveats()])
    yield _make_value_table(f"{table_name}: value", rows, methods, value_note)
    yield make_metric_table("value on held-out episodes", "held_out", _HELD_OUT_NOTE)
    if table_name == BENCHMARKS or include_details:
        yield _make_rounds_table(rows, methods)
    if table_name == BENCHMARKS:
        yield _make_matrix_table(rows)
    if not include_details:
        return
    if table_name == BENCHMARKS:
        yield _make_trial_interval_table(rows, methods)
    yield make_metric_table("score", "score", "Random is 0 and the oracle 1.")
    yield make_metric_table("mean value over rounds 1 to K", "curve_mean")
    yield make_metric_table("value with per-target scaling", "per_target", _PER_TARGET_NOTE)
    if has_ablation_table:
        ablation_methods = [method for method in all_methods if method in ("random", "mgp", *ABLATIONS)]
        note = "Random selection replaces one branch of the switch."
        yield _make_value_table(
            f"{table_name}: ablations", rows, ablation_methods, note, include_published=False
        )


def _make_value_table(
    title: str, rows: Sequence[Row], methods: Sequence[str], note: str, include_published: bool = True
) -> Table:
    """Return the table of V_K per row and method, with the published values below each row."""
    table_name = rows[0].table

    def make_published_rows(row_name: str, label: str) -> list[list[str]]:
        """Return the published row in a list, or [] if there is none."""
        estimates = [get_published_estimate(table_name, row_name, method) for method in methods]
        if table_name == BENCHMARKS:  # The paper's intervals are over trials, and have their own table.
            estimates = [estimate and Estimate(estimate.mean, None) for estimate in estimates]
        return [_format_row(label, estimates)] if include_published and any(estimates) else []

    body = []
    for row in rows:
        values = _get_estimates(row, methods, lambda result: Estimate(result.mean, result.ci95))
        body += [_format_row(row.name, values), *make_published_rows(_get_suite_name(row), "  published")]
    has_published_rows = len(body) > len(rows)
    scores = aggregate_scores(row.comparison for row in rows)
    body.append(_format_row("aggregate", [scores[method] for method in methods]))
    if has_published_rows:
        body += make_published_rows("aggregate", "  published, all rows")
        note += _PUBLISHED_NOTE * (table_name == BENCHMARKS)
    return Table(title, _make_header(methods), body, note)


def _make_trial_interval_table(rows: Sequence[Row], methods: Sequence[str]) -> Table:
    """Return the table of V_K with the paper's interval, which is over trials."""
    body = []
    for row in rows:
        values = _get_estimates(row, methods, lambda result: Estimate(result.mean, result.trial_ci95))
        body.append(_format_row(row.name, values))
        published = [get_published_estimate(BENCHMARKS, _get_suite_name(row), method) for method in methods]
        if any(published):
            body.append(_format_row("  published", published))
    title = f"{BENCHMARKS}: the paper's interval over trials"
    return Table(title, _make_header(methods), body, _TRIAL_INTERVAL_NOTE)


def _make_matrix_table(rows: Sequence[Row]) -> Table:
    """Return the table of each matrix's provenance, size and detected structure."""
    body = []
    for row in rows:
        comparison, mgp = row.comparison, row.comparison.methods.get("mgp")
        last_verdicts = np.empty(0) if mgp is None or mgp.structure is None else mgp.structure[:, -1]
        body.append(
            [
                row.name,
                f"{row.made.get('settings', {}).get('profile', 'n/a')}, {row.made.get('device', 'n/a')}",
                f"{comparison.budget} of {comparison.task_count}",
                f"{comparison.seeds}, {comparison.trials}",
                f"{format_number(comparison.low)} to {format_number(comparison.high)}",
                format_number(comparison.mean_diagonal),
                str(comparison.failed),
                f"{np.mean(last_verdicts == 1):.0%}" if (last_verdicts >= 0).any() else "n/a",
            ]
        )
    header = ["", "Made with", "K of N", "Seeds, trials", "Returns", "Mean diagonal", "Failed", "Mountain"]
    note = "Mountain is the fraction of trials in which M/GP-MBTL detected that structure in the last round."
    return Table(f"{BENCHMARKS}: the matrices", header, body, note)


def _make_rounds_table(rows: Sequence[Row], methods: Sequence[str]) -> Table:
    """Return the table of the rounds that each method needs to reach the oracle and the baselines."""
    results = [(row, result) for row in rows for result in row.comparison.methods.values()]
    gaps, body = sorted({gap for _, result in results for gap in result.rounds_to_oracle}), []
    baselines = ("independent", "multitask")
    for row, result in results:
        if result.name not in methods or result.curve is None:
            continue
        round_counts: dict[Any, int | None] = {
            **result.rounds_to_oracle,
            "independent": result.rounds_to_independent,
        }
        if "multitask" in row.comparison.methods:
            round_counts["multitask"] = result.rounds_to_multitask
        cells = [
            str(round_counts[target] or f"> {row.comparison.budget}") if target in round_counts else "n/a"
            for target in (*gaps, *baselines)
        ]
        body.append([f"{row.name}: {get_method_label(result.name)}", *cells])
    header = ["", *(f"Oracle - {gap:g}" for gap in gaps), *map(get_method_label, baselines)]
    note = (
        "Policies trained until the value reaches that of the column. Independent trains N policies, and"
        " Multi-task trains one for the steps of K."
    )
    return Table(f"{rows[0].table}: rounds needed", header, body, note)


def _iterate_caveats(row: Row) -> Iterator[str]:
    """Yield one sentence for each limitation of `row`."""
    comparison, settings = row.comparison, row.made.get("settings", {})
    if full_settings := settings.get("cut"):
        reductions = (
            f"{name.replace('_', '-')} from {full_value:,} to {settings[name]:,}"
            for name, full_value in full_settings.items()
        )
        yield f"{row.name}: the reduced profile cut {', '.join(reductions)}."
    if comparison.source_count < comparison.task_count:
        yield (
            f"{row.name}: only {comparison.source_count} of {comparison.task_count} tasks are candidate"
            " sources, and Independent is the mean over those."
        )
    if comparison.failed:
        yield (
            f"{row.name}: {comparison.failed:,} empty row(s) count as failed policies, with the worst return"
            " (--scored-only excludes sources without returns)."
        )
    if comparison.missing:
        yield f"{row.name}: {comparison.missing:,} missing or non-finite entries count as the worst return."
    if row.table == BENCHMARKS and not any(result.held_out for result in comparison.methods.values()):
        yield f"{row.name}: {SELECTION_BIAS_WARNING}"
    switching_methods = [method for method in ("mgp", *ABLATIONS) if method in comparison.methods]
    if switching_methods and comparison.budget <= WARMUP_ROWS:
        yield (
            f"{row.name}: K = {comparison.budget} is too small for structure detection, which starts in round"
            f" {WARMUP_ROWS + 1}, so {get_method_label(switching_methods[0])} never switches."
        )


def _get_suite_name(row: Row) -> str:
    return row.made.get("settings", {}).get("suite", row.name)


def _get_estimates(row: Row, methods: Sequence[str], metric: Metric) -> list[Estimate | None]:
    """Return `metric` for each of `methods`; None for a method that `row` does not have."""
    results = row.comparison.methods
    return [metric(results[method]) if method in results else None for method in methods]


def _make_header(methods: Sequence[str]) -> list[str]:
    return ["", *map(get_method_label, methods)]


def _format_row(label: str, estimates: Sequence[Estimate | None]) -> list[str]:
    return [label, *map(_format_estimate, estimates)]


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "n/a"
    return f"{estimate.mean:.4f}" + ("" if estimate.ci95 is None else f" ±{estimate.ci95:.4f}")
