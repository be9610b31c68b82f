"""The command that scores finished runs on any tasks."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mbtl_jax as mbtl
from mbtl_jax.cli import display, options
from mbtl_jax.errors import InputError

if TYPE_CHECKING:
    from mbtl_jax.report.document import Table
    from mbtl_jax.runs.evaluation import Evaluation

SUBSETS = ("overall", "interpolation", "extrapolation")  # attributes of `Evaluation`


@options.expand_option_groups
def evaluate_runs(
    run_directories: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run directories. Each is compared with the first.")
    ],
    *,
    axis: options.GridAxes = None,
    episodes: Annotated[int, typer.Option(help="Episodes per task.")] = 32,
    seed: options.Seed = 0,
    suite: options.RunSuite = None,
    out: Annotated[Path | None, typer.Option(help="A new CSV file for the return of each task.")] = None,
    as_json: options.Json = False,
    file_options: options.WeightedFileOptions,
) -> None:
    """Score the deployed controller of each run on new episodes, by default on the first run's tasks."""
    from mbtl_jax.io import storage
    from mbtl_jax.io.task_tables import TaskTable

    if file_options.contexts and axis:
        raise InputError("give the test tasks either with --contexts or with --axis, not both")
    if out and out.exists():
        raise InputError(f"{out} exists; choose another --out")
    table = file_options.read_tasks()
    if axis:
        table = TaskTable.from_any(mbtl.grid(*map(mbtl.Axis.parse, axis)))
    evaluations: dict[str, Evaluation] = {}
    for directory in run_directories:
        evaluation = mbtl.evaluate_run(directory, table, episodes, seed=seed, suite=suite)
        evaluations[str(directory)] = evaluation
        table = table or TaskTable(evaluation.tasks, range(len(evaluation.tasks)), evaluation.weights)
    if out and table:
        storage.write_file(out, _format_task_returns(table.ids, evaluations))
    (first_name, first), *others = evaluations.items()
    rows = evaluations | {f"{name} - {first_name}": evaluation - first for name, evaluation in others}
    if as_json:
        print(json.dumps(_make_records(rows)))
    else:
        display.print_tables([_make_table(rows)])
    for name, evaluation in evaluations.items():
        if failed_count := int((~evaluation.is_finite).sum()):
            display.print_message(
                f"{name}: {failed_count} task(s) have a non-finite episode, which counts as the lowest return"
            )


def _make_records(rows: Mapping[str, "Evaluation"]) -> list[dict[str, Any]]:
    """Return one JSON record for each row and non-empty subset. JSON has no NaN, so that becomes null."""
    return [
        {"run": name, "tasks": subset}
        | {key: None if value is None or math.isnan(value) else value for key, value in vars(summary).items()}
        for name, evaluation in rows.items()
        for subset in SUBSETS
        if (summary := getattr(evaluation, subset))
    ]


def _make_table(rows: Mapping[str, "Evaluation"]) -> "Table":
    from mbtl_jax.report.document import Table, format_number

    cells = [
        [row["run"], row["tasks"], str(row["task_count"]), *map(format_number, (row["mean"], row["ci95"]))]
        for row in _make_records(rows)
    ]
    episode_count = next(iter(rows.values())).episode_returns.shape[1]
    note = "ci95 is the half-width of the 95% interval over episodes."
    return Table(
        f"Mean return over {episode_count} episode(s) per task",
        ["run", "tasks", "count", "mean", "ci95"],
        cells,
        note + " Differences are paired on common episodes." * (len(rows) > 1),
    )


def _format_task_returns(task_ids: Sequence[int | str], evaluations: Mapping[str, "Evaluation"]) -> str:
    """Return a CSV table with one row for each run and task."""
    from mbtl_jax.io.tables import format_csv, make_axis_headers

    tasks = next(iter(evaluations.values())).tasks
    axis_headers = make_axis_headers(tasks.names, ["run", "task", "interpolated", "return"])
    rows = [
        [name, task_id, *tasks.context(index).values(), "yes" if is_interpolated else "no", mean_return]
        for name, evaluation in evaluations.items()
        for index, (task_id, is_interpolated, mean_return) in enumerate(
            zip(task_ids, evaluation.is_interpolated, evaluation.returns.tolist(), strict=True)
        )
    ]
    return format_csv(["run", "task", *axis_headers, "interpolated", "return"], rows)
