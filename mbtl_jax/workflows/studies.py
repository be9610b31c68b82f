"""`run_study` and `report_study`: a complete study around a user's trainer, and its report."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from mbtl_jax.errors import InputError
from mbtl_jax.interrupts import preserve_interrupts
from mbtl_jax.io import storage
from mbtl_jax.io.task_tables import TableSource, TaskId, TaskTable
from mbtl_jax.report.labels import get_method_label
from mbtl_jax.report.portfolios import write_portfolio_report
from mbtl_jax.studies.loop import Failure, FailureTracker, run_study_loop
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.studies.rows import Row
from mbtl_jax.studies.study import Study
from mbtl_jax.studies.user_trainer import UNSAVED_POLICY_HINT, Context, UserTrainer, resume_jobs, run_workers
from mbtl_jax.tasks.sets import Tasks

logger = logging.getLogger(__name__)

# By study identity, the policies of calls that raised, until the study is continued in this process.
_interrupted_policies: dict[str, dict[int, Any]] = {}


class Policies(dict[int, Any]):
    """The results of `train`, keyed like `Portfolio.sources`."""

    def __missing__(self, source: int) -> NoReturn:
        raise InputError(f"this call trained no policy on task {source}, and {UNSAVED_POLICY_HINT}")


@dataclass(frozen=True, eq=False, kw_only=True)
class StudyResult(Portfolio):
    """A `Portfolio` with its policies. Those of an earlier call are available only if they are paths."""

    policies: Policies
    working_directory: Path = field(default_factory=Path.cwd)  # the base of relative paths in `policies`


@preserve_interrupts()
def run_study(
    tasks: TaskTable | Tasks | TableSource,
    train: Callable[[Context], Any],
    evaluate: Callable[[Any, Context], float | None],
    budget: int,
    *,
    folder: str | Path | None = None,
    known: Mapping[TaskId, Row] | None = None,
    batch: int = 1,
    retries: int = 0,
    patience: int = 5,
    min_gain: float | None = None,
    rescore: bool = False,
    policies: Mapping[int, Any] | None = None,
    **options: Any,
) -> StudyResult:
    """Pick a task, `train` a policy on its context, `evaluate` it on every context, and repeat.

    Args:
        tasks: The tasks, a file or table of them, or the result of `read_tasks`.
        train: Returns a policy, or the path where it saved one. An exception records a failure.
        evaluate: Returns a policy's score on a context. None, NaN or an exception leaves that target out.
        budget: The number of policies to train. Failures do not count.
        folder: The directory for the study and its report. The same call, or one with a larger budget,
            continues it.
        known: The rows of policies that were trained before the study, by task id. They use budget.
        batch: The number of concurrent trainings, each in its own thread.
        retries: How often a failed task may be picked again.
        patience: After this many consecutive failures, their tasks are released and the last error is raised.
        min_gain: Stop when the next policy is estimated to add less than this to the value.
        rescore: Score the policies of earlier calls again, for example after giving `evaluate` more episodes.
        policies: The `policies` of an earlier result, if they are not paths.
        options: `method`, `seed`, `weights`, `sources`, `minimise` and `extend`, as for `Study.create`. With
            `extend`, the earlier policies are scored on the new tasks.

    Returns:
        The portfolio, with the results of `train` in `policies`.

    If an error in `evaluate` stops the study, its attribute `policies` holds all trained policies. With
    `folder`, the next call scores them without training again: paths always, and other policies within the
    same process.

    >>> import mbtl_jax as mbtl
    >>> result = run_study(
    ...     mbtl.grid(mbtl.Axis("mass", 1, 9, 9)),
    ...     train=lambda context: context["mass"],
    ...     evaluate=lambda policy, context: -abs(policy - context["mass"]),
    ...     budget=3,
    ...     method="m",
    ... )
    >>> [result.policies[source] for source in result.assignment]
    [2.0, 2.0, 2.0, 5.0, 5.0, 5.0, 8.0, 8.0, 8.0]
    """
    if min(batch, patience) < 1:
        raise InputError(f"batch and patience must be at least 1, not {batch} and {patience}")
    with ExitStack() as stack:
        study = Study.create(folder or stack.enter_context(TemporaryDirectory()), tasks, budget, **options)
        stack.enter_context(storage.lock_directory(study.folder))
        available_policies = _interrupted_policies.setdefault(study.identity, {}) if folder else {}
        available_policies |= policies or {}
        study.set_budget(budget)
        for task, row in (known or {}).items():
            study.tell(task, row)
        for source, path in study.resolve_policy_paths().items():
            if path is not None:
                available_policies.setdefault(source, path)

        trainer = UserTrainer(study.task_table, train, evaluate, available_policies)
        tracker = FailureTracker(patience, retries)
        run_study_loop(study, resume_jobs(study, available_policies, rescore), trainer, tracker)
        run_workers(study, trainer, tracker, batch, min_gain)
        told_events = study.read_state().get_events_by_status("told")
        if tracker.is_limit_reached or (tracker.failures and not told_events):
            _raise_last_failure(study, tracker.failures, available_policies)

        if folder:
            report_study(study)
        _interrupted_policies.pop(study.identity, None)
        picked_sources = [source for source in told_events if source in study.state.picks]
        if missing_sources := [source for source in picked_sources if source not in available_policies]:
            message = "The policies of the tasks %s were trained earlier, and %s."
            logger.warning(message, missing_sources, UNSAVED_POLICY_HINT)
        return StudyResult(**study.portfolio().get_fields(), policies=Policies(available_policies))


def _raise_last_failure(study: Study, failures: list[Failure], policies: Mapping[int, Any]) -> NoReturn:
    """Release the tasks of `failures`, whose likely cause is the user's code, and raise the last error."""
    error, tasks = failures[-1].error, [study.get_source_id(failure.source) for failure in failures]
    assert error is not None
    for task, failure in zip(tasks, failures, strict=True):
        study.release(task)
        if failure.retained_policy:
            study.record_policy(failure.source, failure.retained_policy.path)
    error.add_note(f"run_study stopped: {len(failures)} run(s) in a row failed, on the tasks {tasks}.")
    if study.state.unscored_policies:
        error.add_note(
            "The trained policies are in this error's `policies`. With `folder`, the next call scores them"
            " again; after `Study(folder).release(task)` it trains that task again instead."
        )
    error.policies = dict(policies)  # type: ignore[attr-defined]
    raise error


def report_study(study: Study | str | Path) -> Path:
    """Write `report.html` and `assignment.csv` into a study's directory.

    Args:
        study: The study or its directory.

    Returns:
        The path of the HTML page.
    """
    study = study if isinstance(study, Study) else Study(study)
    portfolio, paths = study.portfolio(), study.get_policy_paths()
    title = f"{get_method_label(study.settings['method'])} in the study {study.folder.resolve().name}"
    return write_portfolio_report(study.folder, title, portfolio, lambda source: paths.get(source) or "")
