"""`mbtl study`: task selection for an external trainer. Messages are printed on standard error."""

import json
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

import mbtl_jax as mbtl
from mbtl_jax.cli import display, options
from mbtl_jax.errors import InputError

EXIT_NO_TASK = 3  # exit status of an `ask` that returns no task

app = typer.Typer(help="Select tasks for an external trainer. Concurrent jobs share one study directory.")

StudyDirectory = Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The study directory.")]
SourceId = Annotated[str, typer.Argument(metavar="TASK", help="Id of the source task, or `generalist`.")]


@app.callback()
def _select_cpu_backend() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # The trainer needs the accelerator and its memory.


@app.command("init")
@options.expand_option_groups
def create_study(
    directory: StudyDirectory,
    *,
    budget: Annotated[int, typer.Option(help=options.BUDGET_HELP)],
    axis: options.GridAxes = None,
    extend: Annotated[
        bool, typer.Option("--extend", help="Add the tasks to the study in DIRECTORY.")
    ] = False,
    minimise: options.Minimise = False,
    method: Annotated[
        str | None,
        typer.Option(
            help="adaptive, mgp (the paper's), m, gp or random. Default: the stored method, else adaptive."
        ),
    ] = None,
    seed: options.Seed = 0,
    task_options: options.TaskFileOptions,
) -> None:
    """Create a study. The command is idempotent."""
    if (task_options.contexts is None) == (not axis):
        raise InputError("specify the tasks with either --contexts or --axis")
    requested_tasks = task_options.read_tasks() or mbtl.grid(*map(mbtl.Axis.parse, axis or []))
    study = mbtl.Study.create(
        directory, requested_tasks, budget, method=method, seed=seed, minimise=minimise, extend=extend
    )
    study.precompile_selector()
    tasks = study.task_table.tasks
    axes = ", ".join(name + " (log)" * (name in tasks.log) for name in tasks.names)
    display.print_message(f"{len(tasks)} tasks over {axes}. Ids and contexts: {directory / 'tasks.csv'}")


@app.command("ask")
def ask_tasks(
    directory: StudyDirectory,
    count: Annotated[int, typer.Option(min=1, help="Maximum number of tasks to print, one per line.")] = 1,
    context: Annotated[
        bool, typer.Option("--context", help="Also print the context, tab-separated.")
    ] = False,
    worker: Annotated[
        str | None, typer.Option(help="Name of this job. A worker with a pending task gets that task again.")
    ] = None,
    min_gain: options.MinGain = None,
    as_json: options.Json = False,
) -> None:
    """Print the id of the next task to train. The exit status is 3 if there is none."""
    if worker and count > 1:
        raise InputError(f"a --worker has one pending task at a time, so --count must be 1, not {count}")
    study, job_count = mbtl.Study(directory), 0
    while job_count < count and (job := study.ask(worker=worker, min_gain=min_gain)):
        fields = [job.task, *job.context.values()] if context else [job.task]
        print(json.dumps(job._asdict()) if as_json else "\t".join(map(str, fields)), flush=True)
        job_count += 1
    if not job_count:
        status = study.status()
        reason = (
            f"the estimated gain is below --min-gain {min_gain}" if status["left"] else _format_counts(status)
        )
        display.print_message(f"No task available: {reason}.")
        raise typer.Exit(EXIT_NO_TASK)


@app.command("tell")
@options.expand_option_groups
def tell_scores(
    directory: StudyDirectory,
    task: SourceId,
    scores_file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The policy's scores: CSV, NPY or JSON.")
    ],
    *,
    policy: Annotated[str | None, typer.Option(help="Path of the policy, for the report.")] = None,
    column: options.ScoreColumn = None,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="The rows have no ids and follow the order of tasks.csv.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Update a recorded row. Scores that are not in FILE are retained."),
    ] = False,
    discard: Annotated[
        bool, typer.Option("--discard", help="Discard the recorded row first, as after retraining.")
    ] = False,
    as_json: options.Json = False,
    csv_options: options.CsvOptions,
) -> None:
    """Record one policy's scores on some or all tasks. A preceding `ask` is not required."""
    import numpy as np

    from mbtl_jax.io.task_tables import read_row

    study = mbtl.Study(directory)
    source = study.task_table.get_source_index(task)
    row = read_row(
        scores_file,
        study.task_table,
        source,
        column=column,
        in_order=in_order,
        minimise=study.settings["minimise"],
        **csv_options.get_dialect(),
    )
    outcome = study.tell(task, row, policy=policy, replace=replace, discard=discard)
    score_count = int(np.isfinite(row).sum())
    if as_json:
        source_id = study.task_table.get_source_id(source)
        print(json.dumps({"task": source_id, "outcome": outcome, "targets": score_count}))
    else:
        display.print_message(f"Task {task}: {outcome}, with scores on {score_count} of {len(row)} targets.")


@app.command("status")
def print_status(
    directory: StudyDirectory,
    gain: Annotated[bool, typer.Option("--gain", help="Also estimate the gain of the next policy.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the told, pending and failed tasks, and print the current value."""
    from mbtl_jax.report.document import format_number
    from mbtl_jax.report.labels import SELECTION_BIAS_WARNING, format_context

    study = mbtl.Study(directory)
    status = study.status()
    if gain:
        status["gain"] = None if math.isnan(estimate := study.gain()) else estimate
    if as_json:
        return print(json.dumps(status))
    remaining = "finished" if status["finished"] else f"{status['left']} remaining"
    print(f"{directory}: {_format_counts(status)}; {remaining}.")
    if status["told"]:
        metric = "cost" if status["minimise"] else "return"
        coverage = f"{status['covered']} of {status['tasks']} tasks"
        print(f"Mean {metric} {format_number(status['value'])}, on {coverage}.")
        portfolio = study.portfolio()
        if portfolio.held_out is None:
            print(SELECTION_BIAS_WARNING)
        else:
            print(f"On held-out episodes: {format_number(portfolio.values(held_out=True)[-1])}.")
    if gain:
        print(f"Estimated gain of the next policy: {format_number(status['gain'])}")
    for state, detail_key in {"told": "policy", "failed": "reason", "pending": "worker"}.items():
        for job in status[state]:
            context = format_context(study.task_table.tasks, study.task_table.get_source_index(job["task"]))
            age = timedelta(seconds=max(int(time.time() - job["time"]), 0))
            print(f"{state:<8} {job['task']!s:<6} {context:<40} {age} ago  {job[detail_key] or ''}".rstrip())


@app.command("fail")
def record_failure(
    directory: StudyDirectory,
    task: SourceId,
    retries: options.Retries = 0,
    reason: Annotated[str, typer.Option(help="Text that `status` shows.")] = "",
) -> None:
    """Record that training failed on a task. A failure does not count against the budget."""
    is_excluded = mbtl.Study(directory).fail(task, retries=retries, reason=reason)
    consequence = "is excluded from selection" if is_excluded else "may be selected again"
    display.print_message(f"Task {task} failed and {consequence}.")


@app.command("release")
def release_tasks(
    directory: StudyDirectory,
    tasks: Annotated[list[str] | None, typer.Argument(metavar="[TASK]...", help="Task ids.")] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="HOURS", min=0, help="Release all tasks pending for this long.")
    ] = None,
) -> None:
    """Make pending or failed tasks selectable again, and print their ids."""
    if not tasks and older_than is None:
        raise InputError("specify the ids of the tasks to release, or --older-than")
    study = mbtl.Study(directory)
    for task in filter(study.release, tasks or []):
        print(task)
    for stale_task in [] if older_than is None else study.release_older(older_than):
        print(stale_task)


@app.command("budget")
def set_budget(
    directory: StudyDirectory, budget: Annotated[int, typer.Argument(metavar="K", help="The new budget.")]
) -> None:
    """Change the budget."""
    study = mbtl.Study(directory)
    study.set_budget(budget)
    display.print_message(f"{_format_counts(study.status())}.")


@app.command("report")
def write_report(directory: StudyDirectory) -> None:
    """Write report.html and assignment.csv, and print the path of the report."""
    print(mbtl.report_study(directory))


def _format_counts(status: dict[str, Any]) -> str:
    told, pending, failed = (len(status[state]) for state in ("told", "pending", "failed"))
    return f"{told} told and {pending} pending of a budget of {status['budget']}, {failed} failed"
