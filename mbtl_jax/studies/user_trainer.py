"""`run_study`'s trainer and schedule, around a user's `train` and `evaluate` functions."""

import logging
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.studies.loop import (
    Failure,
    FailureTracker,
    PolicyJob,
    ScoredPolicy,
    TrainedPolicy,
    run_study_loop,
)
from mbtl_jax.studies.study import Study
from mbtl_jax.tasks.sources import Source, encode_source

Context = dict[str, Any]

UNSAVED_POLICY_HINT = (
    "a study stores only paths; let `train` save the policy and return its path, or pass it in `policies`"
)
_WORKER_PREFIX = "run_study thread "
# These indicate a bug in `evaluate`, as opposed to a simulator that a poor policy made unstable.
_PROGRAMMING_ERRORS = (NameError, AttributeError, KeyError, TypeError, ImportError, SyntaxError)
logger = logging.getLogger(__name__)


class _ScoreTypeError(InputError):
    """`evaluate` returned something other than one number, as it will for every policy."""


@dataclass(frozen=True)
class UserTrainer:
    """A `Trainer` that calls `train(context)` and `evaluate(policy, context)`."""

    task_table: TaskTable
    train: Callable[[Context], Any]
    evaluate: Callable[[Any, Context], float | None]
    policies: dict[int, Any]  # keyed like `Portfolio.sources`; filled as soon as `train` returns

    def train_policies(self, jobs: Sequence[PolicyJob]) -> Iterator[TrainedPolicy | Failure]:
        for job in jobs:
            task = encode_source(job.source)
            try:
                self.policies[task] = self.train(self.task_table.context(task))
            except Exception as error:
                yield Failure(job.source, error)
            else:
                yield TrainedPolicy(job.source, self._get_policy_path(job.source))

    def evaluate_policies(self, jobs: Sequence[PolicyJob]) -> Iterator[ScoredPolicy | Failure]:
        return map(self._evaluate_policy, jobs)

    def _get_policy_path(self, source: Source) -> str | Path | None:
        """Return what `train` returned for `source`, if that is a path."""
        policy = self.policies.get(encode_source(source))
        return policy if isinstance(policy, str | Path) else None

    def _evaluate_policy(self, job: PolicyJob) -> ScoredPolicy | Failure:
        """Score the targets from `job.first_target` on. An error on one target keeps the other scores."""
        code, start, task_count = encode_source(job.source), job.first_target, len(self.task_table.ids)
        returns = job.stored_rows["returns"].copy() if start else np.full(task_count, np.nan)
        error_mask, reported_error = np.zeros(task_count, bool), None
        for target in range(start, task_count):
            try:
                score = self.evaluate(self.policies[code], self.task_table.context(target))
                returns[target] = _convert_score(score)
            except Exception as error:
                error_mask[target] = True
                reported_error = error if isinstance(error, _ScoreTypeError) else reported_error or error
        path = self._get_policy_path(job.source)
        is_fatal = bool(error_mask[start:].all()) and isinstance(reported_error, _PROGRAMMING_ERRORS)
        is_fatal |= isinstance(reported_error, _ScoreTypeError) and not np.isfinite(returns[start:]).any()
        if is_fatal or not np.isfinite(returns).any():
            cause = reported_error or InputError("evaluate returned no finite score")
            return Failure(job.source, cause, TrainedPolicy(job.source, path), is_fatal)
        rows = {"returns": returns}
        if reported_error:
            message = "The policy of task %s has no score on %d target(s)."
            logger.warning(
                message, self.task_table.get_source_id(code), error_mask.sum(), exc_info=reported_error
            )
            # NaN with a positive episode count excludes the policy from a target, whatever it scores nearby.
            rows["episodes"] = np.where(error_mask, 1, np.nan)
        return ScoredPolicy(job.source, path, rows, keeps_stored_rows=start > 0)


def resume_jobs(study: Study, policies: Mapping[int, Any], rescore: bool) -> Iterator[list[PolicyJob]]:
    """Yield the scoring that earlier calls left: rows that lack targets, then policies without a row.

    With `rescore`, every told policy is scored on all targets again.
    """
    state = study.state
    first_targets = (
        dict.fromkeys(state.get_events_by_status("told"), 0) if rescore else study.get_incomplete_rows()
    )
    if unavailable := [source for source in first_targets if encode_source(source) not in policies]:
        ids = [study.get_source_id(source) for source in unavailable]
        logger.warning("The policies of the tasks %s keep their stored scores: %s.", ids, UNSAVED_POLICY_HINT)
    for source, first_target in first_targets.items():
        if source not in unavailable:
            stored_rows = study.load_rows(source) if first_target else {}
            yield [PolicyJob(source, True, first_target, stored_rows, on_failure="raise")]
    for source in list(state.unscored_policies):
        if encode_source(source) in policies and (
            source in state.pending or state.used_budget < state.budget
        ):
            # A second failure of the same policy is no evidence against this call's functions.
            has_failed = state.get_status(source) == "failed"
            yield [PolicyJob(source, is_trained=True, on_failure="ignore" if has_failed else "record")]


def run_workers(
    study: Study, trainer: UserTrainer, tracker: FailureTracker, worker_count: int, min_gain: float | None
) -> None:
    """Spend the budget with `worker_count` threads, each of which executes the loop under its own name."""
    workers, cancelled = [f"{_WORKER_PREFIX}{index}" for index in range(worker_count)], Event()
    for source, event in list(study.state.pending.items()):
        if str(event["worker"]).startswith(_WORKER_PREFIX) and event["worker"] not in workers:
            study.release(study.get_source_id(source))  # An interrupted call had more threads than this one.

    def request_round(worker: str) -> list[PolicyJob]:
        if cancelled.is_set() or tracker.is_limit_reached:
            return []
        job = study.ask(worker=worker, min_gain=min_gain)
        return [PolicyJob(study.task_table.get_index(job.task))] if job else []

    def run_worker(worker: str, first_round: list[PolicyJob]) -> None:
        later_rounds = iter(lambda: request_round(worker), [])
        run_study_loop(study, chain([first_round], later_rounds), trainer, tracker)

    # The first picks are made here, so that they do not depend on which thread starts first.
    first_rounds = {worker: jobs for worker in workers if (jobs := request_round(worker))}
    if worker_count == 1:  # In the caller's thread, where Ctrl-C, signals and debuggers reach the trainer.
        return run_worker(workers[0], first_rounds.get(workers[0], []))
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for future in as_completed([pool.submit(run_worker, *item) for item in first_rounds.items()]):
                future.result()
        finally:
            cancelled.set()


def _convert_score(score: Any) -> float:
    """Return the one number in what `evaluate` returned, or NaN for None."""
    if isinstance(score, str):  # Text such as "diverged" is a failure of this policy alone.
        return float(score)
    try:
        # A tensor on an accelerator, or one with a gradient, has `item` but does not convert to an array.
        return float(np.asarray(score.item() if hasattr(score, "item") else score, float).item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise _ScoreTypeError(
            f"evaluate must return one number or None, not {reprlib.repr(score)};"
            " reduce several episodes, or a pair (mean, std), to the mean"
        ) from error
