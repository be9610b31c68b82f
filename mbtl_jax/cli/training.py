"""The commands that train a suite or use its trained policies."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mbtl_jax as mbtl
from mbtl_jax.cli import display, options

if TYPE_CHECKING:
    from mbtl_jax.studies.portfolio import Portfolio


@options.add_suite_options("seeds")
@options.expand_option_groups
def train_portfolio(
    suite: options.SuiteName,
    *,
    out: Annotated[
        Path | None, typer.Option(help="Output directory for policies and report. Default: runs/SUITE.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="A plan (auto, multitask, domain-randomization) or a selector (adaptive, mgp, m, gp,"
            " random); mgp is the paper's. Default: the method stored in --out, else auto."
        ),
    ] = None,
    context_mode: Annotated[
        str | None,
        typer.Option(
            help="observed: the controller reads the context. hidden: it estimates the context from"
            " observations and actions. Default: the mode stored in --out, else observed."
        ),
    ] = None,
    test_fraction: Annotated[
        float | None, typer.Option(help="Hold this fraction of the tasks out of the run, and test on them.")
    ] = None,
    test_contexts: Annotated[
        Path | None, typer.Option(help="Hold the contexts in this file out of the run, and test on them.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            help="Minimum number of policies per round. Default: 1; K/6 for auto on an accelerator."
        ),
    ] = None,
    extend: Annotated[
        bool, typer.Option("--extend", help="Add budget, tasks or episodes to the run in --out.")
    ] = False,
    retries: options.Retries = 0,
    min_gain: options.MinGain = None,
    profile: Annotated[str, typer.Option(help="full, reduced or quick.")] = "full",
    seed: options.Seed = 0,
    checked: options.Check = True,
    task_options: options.TaskFileOptions,
    **settings: Any,
) -> None:
    """Select source tasks, train up to K policies, and assign a policy to every task."""
    from mbtl_jax.report.document import REPORT_FILE
    from mbtl_jax.report.portfolios import ASSIGNMENT_FILE
    from mbtl_jax.report.summary import format_summary

    if test_contexts and test_fraction is not None:
        raise mbtl.InputError("--test-fraction and --test-contexts are mutually exclusive")
    tasks = task_options.read_tasks()
    out = out or Path("runs", _get_file_stem(suite))
    with display.show_progress() as progress:
        run = mbtl.run(
            suite,
            out,
            method=method,
            context_mode=context_mode,
            test_tasks=test_contexts or test_fraction,
            seed=seed,
            batch=batch,
            tasks=tasks,
            retries=retries,
            min_gain=min_gain,
            extend=extend,
            profile=profile,
            checked=checked,
            progress=progress,
            on_round=_print_round,
            **settings,
        )
    for decision in run.decisions:
        display.print_message(decision.reason)
    print(format_summary(run), end="\n\n")
    print(f"Policies: {out / 'policies'}")
    print(f"Assignment: {out / ASSIGNMENT_FILE}")
    print(f"Report: {out / REPORT_FILE}")


@options.add_suite_options()
def build_matrix(
    suite: options.SuiteName,
    out: Annotated[Path | None, typer.Option(help="Output .npz file. Default: SUITE.npz.")] = None,
    profile: options.Profile = None,
    seed: options.Seed = 0,
    multitask: Annotated[bool, typer.Option(help="Also train the multi-task baseline.")] = True,
    auto: Annotated[
        bool, typer.Option("--auto", help="Also train the generalists of the plan auto.")
    ] = False,
    extend: Annotated[bool, typer.Option("--extend", help="Add seeds to the matrix in --out.")] = False,
    checked: options.Check = True,
    **settings: Any,
) -> None:
    """Train a policy for every task and seed, and evaluate each policy on every task."""
    import numpy as np

    out = out or Path(f"{_get_file_stem(suite)}.npz")
    with display.show_progress() as progress:
        matrix = mbtl.matrix(
            suite,
            out,
            profile=profile,
            seed=seed,
            multitask=multitask,
            auto=auto,
            extend=extend,
            checked=checked,
            progress=progress,
            **settings,
        )
    seed_count, task_count, _ = matrix.returns.shape
    diagonal_returns = matrix.returns.diagonal(axis1=1, axis2=2)
    failed_count = np.isnan(matrix.returns).all(axis=2).sum()
    print(
        f"{out}: {task_count} tasks x {seed_count} seed(s), {matrix.made['settings']['profile']} profile;"
        f" mean diagonal {np.nanmean(diagonal_returns):.5g}, mean transfer {np.nanmean(matrix.returns):.5g},"
        f" {failed_count} failed policies."
    )


def check_suite(suite: options.SuiteName) -> None:
    """Validate an environment: every axis has an effect, reset and step agree, and values are finite."""
    mbtl.check(suite)
    print(f"{suite}: every axis has an effect, reset and step agree, and values are finite.")


def animate_policy(
    directory: Annotated[Path, typer.Argument(metavar="RUN", help="Directory of a run.")],
    task: Annotated[str, typer.Option(help="Id of the target task, as in assignment.csv.")],
    source: Annotated[
        str | None,
        typer.Option(help="Id of the policy's source task. Default: the policy assigned to --task."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Output .gif file. Default: in RUN/animations.")] = None,
    suite: options.RunSuite = None,
    seed: options.Seed = 0,
) -> None:
    """Write a GIF of one episode of a walker or Brax policy."""
    path, episode = mbtl.watch(directory, task, source=source, out=out, suite=suite, seed=seed)
    print(f"{path}: {episode.steps} steps, {episode.distance:.1f} m forward, return {episode.score:.1f}.")


def export_controller(
    directory: Annotated[Path, typer.Argument(metavar="RUN", help="Directory of a run or a study.")],
    out: Annotated[Path | None, typer.Option(help="Output file. Default: RUN/controller.onnx.")] = None,
) -> None:
    """Export the policies, and the routing from a context to its policy, as one ONNX file."""
    print(mbtl.export(directory, out or directory / "controller.onnx"))


def _print_round(portfolio: "Portfolio") -> None:
    """Print one line about the latest policy of `portfolio`."""
    from mbtl_jax.report import labels
    from mbtl_jax.report.document import format_number

    pick = portfolio.picks[-1]
    value = "failed" if portfolio.failed[-1] else f"value {format_number(portfolio.values()[-1])}"
    display.print_message(
        f"{len(portfolio.picks):>3}  {labels.format_policy_name(portfolio, pick.task):<12}"
        f" {labels.format_context(portfolio.tasks, pick.task):<40}"
        f" {pick.structure:<12}  {labels.get_method_label(labels.get_strategy(portfolio, pick)):<10}  {value}"
    )


def _get_file_stem(suite: str) -> str:
    return suite.replace(":", "-")
