"""The report of a run or a study: `report.html`, its figures and `assignment.csv`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.io import storage
from mbtl_jax.io.tables import format_csv, make_axis_headers
from mbtl_jax.report import context_maps, figures, labels, summary
from mbtl_jax.report.document import Block, Image, Table, format_number, write_report
from mbtl_jax.report.figures import render_png
from mbtl_jax.studies.portfolio import Portfolio

ASSIGNMENT_FILE = "assignment.csv"


def write_portfolio_report(
    directory: Path, title: str, portfolio: Portfolio, get_policy_path: Callable[[int], str]
) -> Path:
    """Write the HTML report and, if any policy has scores, the task-to-policy table.

    Args:
        directory: The output directory.
        title: The title of the report.
        portfolio: The result of a run or a study.
        get_policy_path: Maps a source to the path of its policy, for the table.

    Returns:
        The path of the report.
    """
    blocks: list[Block] = [summary.make_summary_table(portfolio)]
    if not portfolio.failed.all():
        storage.write_file(directory / ASSIGNMENT_FILE, _format_assignment(portfolio, get_policy_path))
        blocks += _iterate_context_blocks(portfolio)
        note = "The mean over all tasks after each policy is added."
        blocks.append(Image("Value during training", render_png(figures.plot_value, portfolio), note))
    if any(portfolio.curves):
        note = (
            "One line per policy; a warm-started policy continues the line of its parent."
            " Returns are of training episodes, with exploration."
        )
        blocks.append(Image("Learning curves", render_png(figures.plot_learning_curves, portfolio), note))
    if verdicts := _collect_verdicts(portfolio):
        note = "The structure is Mountain if both criteria hold."
        blocks.append(Image("Structure detection", render_png(figures.plot_criteria, verdicts), note))
    tables = [_make_decision_table(portfolio), _make_round_table(portfolio), _make_metadata_table(portfolio)]
    return write_report(directory, title, [*blocks, *(table for table in tables if table.rows)])


def _iterate_context_blocks(portfolio: Portfolio) -> Iterator[Block]:
    """Yield the figures and tables that show the assignment and the scores over the context space."""
    layout = context_maps.make_layout(portfolio.tasks, summary.get_test_evaluation(portfolio))
    metric = "Cost" if portfolio.minimise else "Return"
    scores, score_label = summary.get_reported_scores(portfolio), summary.get_score_label(portfolio)

    yield summary.make_serving_table(portfolio)
    notes = [
        "Numbers mark the source tasks, by round." * (not portfolio.general.all()),
        "Each cell shows the most frequent policy along the other axes." * layout.is_projection,
        "The map is by true context; the deployed controller routes by its estimate of the context."
        * (summary.is_context_hidden(portfolio) and len(summary.list_serving_policies(portfolio)) > 1),
    ]
    png = render_png(context_maps.plot_assignment, layout, portfolio)
    yield Image("Policy assignment", png, _join_notes(notes))
    if layout.panels:
        notes = [
            f"The {score_label} of each task's serving policy.",
            "Each cell is the mean along the other axes." * layout.is_projection,
            "A test context is drawn in the nearest slice." * (layout.is_sliced and layout.test is not None),
        ]
        png = render_png(context_maps.plot_score_map, layout, scores, score_label)
        yield Image(f"{metric} over the context space", png, _join_notes(notes))
    notes = [
        "The mean and the range of the tasks at each level of an axis, or in each bin." * bool(layout.panels),
        f"Only the first {len(layout.axes)} axes that vary are shown." * layout.is_truncated,
    ]
    png = render_png(context_maps.plot_score_profiles, layout, scores, score_label)
    yield Image(f"{metric} along each axis", png, _join_notes(notes))
    yield summary.make_worst_task_table(portfolio)


def _join_notes(notes: list[str]) -> str:
    return " ".join(filter(None, notes))


def _collect_verdicts(portfolio: Portfolio) -> dict[int, Mapping[str, Any]]:
    """Return the structure verdicts of the picks and of the plan's decisions, by round."""
    verdicts = {index + 1: pick.verdict for index, pick in enumerate(portfolio.picks) if pick.verdict}
    verdicts |= {
        decision.policy_count: decision.verdict for decision in portfolio.decisions if decision.verdict
    }
    return dict(sorted(verdicts.items()))


def _format_assignment(portfolio: Portfolio, get_policy_path: Callable[[int], str]) -> str:
    """Return the CSV table of each task's context, serving policy and scores."""
    tasks, sources, dtype = portfolio.tasks, portfolio.assignment.tolist(), portfolio.rows.dtype
    result_columns = {
        "source": [portfolio.get_task_id(source) if source >= 0 else None for source in sources],
        "policy": [get_policy_path(source) if source >= 0 else None for source in sources],
        "cost" if portfolio.minimise else "return": portfolio.get_served_scores()[-1].astype(dtype),
    }
    if portfolio.held_out is not None:
        result_columns["held_out"] = portfolio.get_served_scores(held_out=True)[-1].astype(dtype)
    columns: dict[str, Any] = {"task": list(map(portfolio.get_task_id, range(len(tasks))))}
    axis_headers = make_axis_headers(tasks.names, ["task", *result_columns])
    for header, name, values in zip(axis_headers, tasks.names, tasks.contexts.T, strict=True):
        if categories := tasks.categories.get(name):
            columns[header] = [categories[int(value)] for value in values]
        else:
            columns[header] = [
                int(value) if name in tasks.whole else float(f"{value:.12g}") for value in values
            ]
    columns |= result_columns
    return format_csv(list(columns), zip(*columns.values(), strict=True))


def _make_decision_table(portfolio: Portfolio) -> Table:
    rows = [
        [
            str(decision.policy_count),
            decision.reason,
            labels.format_verdict(decision.verdict) if decision.verdict else "not tested",
        ]
        for decision in portfolio.decisions
    ]
    return Table("The plan", ["After round", "Decision", "Structure"], rows)


def _make_round_table(portfolio: Portfolio) -> Table:
    values, assignment = portfolio.values(), portfolio.assignment
    is_failed, is_generalist = portfolio.failed, portfolio.general

    def format_source_score(index: int, source: int) -> str:
        if is_failed[index]:
            return "failed"
        return "n/a" if is_generalist[index] else format_number(portfolio.scores[index, source])

    rows = [
        [
            str(index + 1),
            labels.format_policy_name(portfolio, pick.task),
            labels.format_context(portfolio.tasks, pick.task),
            pick.structure,
            labels.format_pick_reason(portfolio, pick),
            format_source_score(index, pick.task),
            str(np.sum(assignment == pick.task)),
            format_number(values[index]),
        ]
        for index, pick in enumerate(portfolio.picks)
    ]
    header = ["Round", "Policy", "Trained on", "Structure", "Reason", "Source score", "Tasks served", "Value"]
    return Table("Rounds", header, rows, "Tasks served refers to the final assignment.")


def _make_metadata_table(portfolio: Portfolio) -> Table:
    def format_value(value: Any) -> str:
        if not isinstance(value, Mapping):
            return str(value)
        return ", ".join(f"{name} = {item}" for name, item in value.items() if not isinstance(item, Mapping))

    rows = [[name, format_value(value)] for name, value in portfolio.metadata.items()]
    return Table("Settings and versions", ["", ""], rows)
