"""`run`, `matrix` and `check`: the functions behind the commands that train or validate a suite."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from mbtl_jax import suites
from mbtl_jax.deployment.evaluation import evaluate_run
from mbtl_jax.deployment.hidden_context import train_run_estimator
from mbtl_jax.envs.validation import check_environment
from mbtl_jax.errors import InputError
from mbtl_jax.interrupts import preserve_interrupts
from mbtl_jax.io import hosts
from mbtl_jax.io.progress import ProgressCallback, ignore_progress
from mbtl_jax.io.task_tables import TaskId, TaskTable
from mbtl_jax.matrices.builder import build_matrix
from mbtl_jax.matrices.files import Matrix
from mbtl_jax.report.labels import get_method_label
from mbtl_jax.report.portfolios import write_portfolio_report
from mbtl_jax.report.progress import resolve_progress
from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.driver import execute_run
from mbtl_jax.runs.evaluation import save_evaluation
from mbtl_jax.runs.result import TEST_FILE, Run, get_policy_path
from mbtl_jax.runs.trainer import OnMetrics
from mbtl_jax.selection.base import Selector
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.suites import Suite
from mbtl_jax.suites.locations import save_suite_location
from mbtl_jax.suites.settings import prepare_suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import decode_source


@preserve_interrupts()
@hosts.enable_distributed_io()
def run(
    suite: str | Suite,
    out: str | Path,
    *,
    method: str | Selector | None = None,
    context_mode: str | None = None,
    test_tasks: float | TaskTable | Tasks | str | Path | None = None,
    seed: int = 0,
    batch: int | None = None,
    tasks: TaskTable | Tasks | str | Path | None = None,
    weights: ArrayLike | None = None,
    sources: ArrayLike | Sequence[TaskId] | None = None,
    retries: int = 0,
    min_gain: float | None = None,
    extend: bool = False,
    profile: str = "full",
    checked: bool = True,
    progress: ProgressCallback | None = None,
    on_round: Callable[[Portfolio], None] | None = None,
    on_metrics: OnMetrics | None = None,
    **settings: Any,
) -> Run:
    """Spend a budget of training runs, and write the policies, their assignment and a report to `out`.

    Args:
        suite: A suite or its name.
        out: A new or empty directory, or that of a run with the same settings, which then continues.
        method: A selector or its name, or the plan `auto`, `multitask` or `domain-randomization`. By
            default the method of the run in `out`, and `auto` for a new run.
        context_mode: "observed" if the deployed controller reads the context, or "hidden" if it must estimate
            it from observations and actions; the estimator takes 5% of the training steps. By default the
            mode of the run in `out`, and else "observed".
        test_tasks: Contexts to test on, or the fraction of the tasks to draw as such. They are removed from
            the tasks, and the result's `test` holds `evaluate_run` on them. By default those of the run in
            `out`, and else none.
        seed: The seed of all random keys.
        batch: The minimum number of picks to train at a time. They are made without each other's results.
            By default 1, and a sixth of the budget for a plan on an accelerator.
        tasks: Replaces the suite's tasks: any tasks, a file of them, or the result of `read_tasks`.
        weights: [N] the weight of each target in the value.
        sources: The ids of the tasks that may be trained, or a mask [N] of them.
        retries: How often a failed task may be picked again. A failure uses no budget.
        min_gain: Stop when the next policy is estimated to add less than this to the value.
        extend: Allow a larger budget, more tasks or more episodes than the run in `out` has. Its policies are
            scored again, but not trained again.
        profile: The profile of the suite.
        checked: Whether to `check` a custom environment or custom axes first.
        progress: Called with the name of a stage and the fraction of it that is done. By default
            progress bars are shown in a notebook, and nothing elsewhere.
        on_round: Called with the portfolio after each completed policy.
        on_metrics: Called during training with a policy's source, its steps so far and its metrics.
        settings: `budget`, `axes`, `algorithm` and the other overrides of `Suite.with_settings`.

    Returns:
        The run.
    """
    config = resolve_run_config(
        suite,
        out,
        method=method,
        context_mode=context_mode,
        test_tasks=test_tasks,
        seed=seed,
        batch=batch,
        tasks=tasks,
        weights=weights,
        sources=sources,
        retries=retries,
        min_gain=min_gain,
        extend=extend,
        profile=profile,
        checked=checked,
        **settings,
    )
    with resolve_progress(progress) as progress_callback:
        train_estimator = partial(train_run_estimator, config, progress=progress_callback)
        on_finish = train_estimator if config.context_mode == "hidden" else None
        result = execute_run(config, progress_callback, on_round, on_metrics, on_finish)
    if isinstance(suite, str) and suite not in suites.BUILT_IN:
        save_suite_location(result.identity, suite)
    if config.test_table and not result.failed.all():
        save_evaluation(config.directory / TEST_FILE, evaluation := evaluate_run(result, config.test_table))
        result = replace(result, test=evaluation)
    title = f"{get_method_label(config.method.name).rstrip('*')} on {config.suite.name}"
    write_portfolio_report(
        config.directory, title, result, lambda source: get_policy_path(decode_source(source))
    )
    if result.failed.all():
        raise InputError(
            f"every policy of {config.suite.name} failed: its physics or its loss went non-finite"
        )
    return result


@preserve_interrupts()
def matrix(
    suite: str | Suite,
    out: str | Path,
    *,
    profile: str | None = None,
    seed: int = 0,
    multitask: bool = True,
    auto: bool = False,
    extend: bool = False,
    checked: bool = True,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> Matrix:
    """Train a policy for every task and seed, score each on every task, and write the transfer matrix.

    Args:
        suite: A suite or its name.
        out: The `.npz` file. An unfinished matrix with the same settings continues.
        profile: The profile of the suite; by default `full` on an accelerator and `quick` on a CPU.
        seed: The seed of all random keys.
        multitask: Whether to also train one generalist for each seed, on the entire budget.
        auto: Whether to also train the generalists that `compare` needs for the plan `auto`. They can be
            added to a finished matrix.
        extend: Allow more seeds than the matrix in `out` has.
        checked: Whether to `check` a custom environment or custom axes first.
        progress: Called with the name of a stage and the fraction of it that is done.
        settings: The overrides of `Suite.with_settings`.

    Returns:
        The matrix.
    """
    if Path(out).suffix != ".npz":
        raise InputError(f"a matrix file's name ends in .npz, and {out} does not")
    suite = prepare_suite(suite, profile, checked, settings)
    if auto and suite.budget < 3:
        raise InputError(f"auto (--auto) trains generalists only with budget >= 3; got budget={suite.budget}")
    return build_matrix(
        suite, Path(out), seed=seed, multitask=multitask, generalists=auto, extend=extend, progress=progress
    )


def check(suite: str | Suite, **settings: Any) -> None:
    """Validate a suite's environment on its tasks.

    Args:
        suite: A suite or its name.
        settings: The overrides of `Suite.with_settings`.

    Raises:
        InputError: If an axis has no effect, `reset` and `step` disagree in shape, or values are not finite.
    """
    suite = suites.suite(suite, **settings)
    check_environment(suite.env, suite.tasks)
