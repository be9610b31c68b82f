"""The loop that every run and every `run_study` executes: plan and ask, train, score, record.

Only the loop and the schedule that feeds it use the `Study`. A `Trainer` gets jobs and returns results.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, Literal, Protocol

from numpy.typing import ArrayLike

from mbtl_jax.studies.rows import PolicyRows
from mbtl_jax.studies.study import Study
from mbtl_jax.tasks.sources import Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PolicyJob:
    """One policy to train, unless it `is_trained`, and to score."""

    source: Source
    is_trained: bool = False
    first_target: int = 0  # Targets before this index keep their scores from `stored_rows`.
    stored_rows: PolicyRows = field(default_factory=dict)
    on_failure: Literal["record", "ignore", "raise"] = "record"  # A fatal failure is never ignored.


@dataclass(frozen=True, eq=False)
class TrainedPolicy:
    """A trained policy, and the path of its file if it has one."""

    source: Source
    path: str | Path | None
    curve: Mapping[str, ArrayLike] | None = None
    runs: int = 1  # its training steps, in units of one specialist's


@dataclass(frozen=True, eq=False)
class ScoredPolicy:
    """The rows of a policy, and the other arguments of `Study.tell`."""

    source: Source
    path: str | Path | None
    rows: PolicyRows
    keeps_stored_rows: bool = False
    runs: int | None = None
    note: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Failure:
    """A job that produced no row."""

    source: Source
    error: Exception | None = None  # None for a failure that an earlier process recorded
    retained_policy: TrainedPolicy | None = None  # if only the scoring failed, so that a later call can retry
    is_fatal: bool = False  # whether every further job would fail in the same way


class Trainer[JobType: PolicyJob](Protocol):
    def train_policies(self, jobs: Sequence[JobType]) -> Iterable[TrainedPolicy | Failure]:
        """Train and save the policy of each job, and yield each result as soon as it exists."""

    def evaluate_policies(self, jobs: Sequence[JobType]) -> Iterable[ScoredPolicy | Failure]:
        """Score the saved policy of each job on the targets."""


@dataclass
class FailureTracker:
    """The failures since the last success, and any fatal ones before it."""

    max_consecutive_failures: int
    retries: int  # how often a failed task may be picked again
    failures: list[Failure] = field(default_factory=list)
    _lock: Lock = field(default_factory=Lock)  # `run_study` executes the loop in several threads.

    def record_failure(self, failure: Failure) -> None:
        with self._lock:
            self.failures.append(failure)

    def record_success(self) -> None:
        with self._lock:
            self.failures = [failure for failure in self.failures if failure.is_fatal]

    @property
    def is_limit_reached(self) -> bool:
        failures = self.failures
        return len(failures) >= self.max_consecutive_failures or any(each.is_fatal for each in failures)


def run_study_loop[JobType: PolicyJob](
    study: Study,
    rounds: Iterable[Sequence[JobType]],
    trainer: Trainer[JobType],
    tracker: FailureTracker,
    on_result: Callable[[], None] = lambda: None,
) -> None:
    """Train, score and record the jobs of each round.

    Args:
        study: Receives the results.
        rounds: A lazy iterator, so that it plans and asks with all earlier rounds recorded.
        trainer: Trains and scores. A policy is recorded before it is scored, so no training is repeated
            after an error in scoring.
        tracker: Updated with every result. `rounds` should stop asking once its limit is reached.
        on_result: Called after each recorded row or failure.
    """
    for jobs in rounds:
        remaining_jobs = {job.source: job for job in jobs}
        for result in trainer.train_policies([job for job in jobs if not job.is_trained]):
            if isinstance(result, Failure):
                _record_failure(study, remaining_jobs.pop(result.source), result, tracker)
                on_result()
            else:
                study.record_policy(result.source, result.path, result.curve, result.runs)
        for scored in trainer.evaluate_policies(list(remaining_jobs.values())):
            if isinstance(scored, Failure):
                _record_failure(study, remaining_jobs[scored.source], scored, tracker)
            else:
                _record_scores(study, scored, tracker)
            on_result()


def _record_scores(study: Study, scored: ScoredPolicy, tracker: FailureTracker) -> None:
    other_rows: dict[str, Any] = {name: row for name, row in scored.rows.items() if name != "returns"}
    study.tell(
        study.get_source_id(scored.source),
        scored.rows["returns"],
        policy=scored.path,
        replace=True,
        discard=not scored.keeps_stored_rows,
        runs=scored.runs,
        note=scored.note,
        **other_rows,
    )
    tracker.record_success()


def _record_failure(study: Study, job: PolicyJob, failure: Failure, tracker: FailureTracker) -> None:
    error, task = failure.error, study.get_source_id(failure.source)
    if job.on_failure == "raise" and error:
        raise error
    if job.on_failure == "ignore" and not failure.is_fatal:
        return
    raised_error = error if error and error.__traceback__ else None
    logger.warning("The run on task %s failed: %s", task, error, exc_info=raised_error)
    study.fail(task, retries=tracker.retries, reason=repr(error))
    if failure.retained_policy:
        study.record_policy(failure.source, failure.retained_policy.path)
    tracker.record_failure(failure)
