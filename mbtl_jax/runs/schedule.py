"""The rounds of a run: repairs of stored work first, then the picks of its selector or its plan."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mbtl_jax.portfolio.plans import Plan, PlanInputs, compute_stage_runs
from mbtl_jax.runs import screening
from mbtl_jax.runs.config import RunConfig
from mbtl_jax.runs.trainer import SuiteJob, SuiteTrainer
from mbtl_jax.studies.event_log import StudyState
from mbtl_jax.studies.loop import FailureTracker
from mbtl_jax.studies.study import Study
from mbtl_jax.tasks.sources import Generalist, Source, encode_source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """Turns the state of `study` into jobs for `trainer`."""

    config: RunConfig
    study: Study
    trainer: SuiteTrainer
    tracker: FailureTracker

    def iterate_rounds(self) -> Iterator[list[SuiteJob]]:
        """Yield the jobs of each round. The caller records their results before it takes the next."""
        # Repairs come first, because the selector cannot pick while a row is damaged.
        yield self._list_repair_jobs()
        if isinstance(method := self.config.method, Plan):
            yield from self._iterate_plan_rounds(method)
        else:
            while jobs := self._request_specialists(self.config.batch, math.inf, self.config.min_gain):
                yield jobs

    def _iterate_plan_rounds(self, plan: Plan) -> Iterator[list[SuiteJob]]:
        state = self.study.state
        if state.is_round_closed:  # A plan decides between rounds, so an interrupted round finishes first.
            yield self._request_specialists(0, 0)
        while not self.tracker.is_limit_reached:
            step = plan.select_step(self._collect_plan_inputs(plan), state.budget)
            if len(state.pending) > step.specialist_count:  # They were asked for under other settings.
                yield self._request_specialists(0, 0)
                continue
            self.study.record_decision(step.reason)
            jobs = self._request_specialists(step.specialist_count, step.specialist_count)
            if step.generalist_runs:
                stage = sum(isinstance(source, Generalist) for source in state.get_events_by_status("told"))
                jobs.append(self._make_job(Generalist(stage), step.generalist_runs))
            if not jobs:
                return
            yield jobs

    def _request_specialists(
        self, batch: int, max_count: float, min_gain: float | None = None
    ) -> list[SuiteJob]:
        """Ask for `batch` picks, and up to `max_count` while they are independent of the pending results."""
        study, state = self.study, self.study.state
        # A round beyond `batch` only saves time, so it must not train past the failure limit.
        max_count = min(
            max_count, max(batch, self.tracker.max_consecutive_failures - len(self.tracker.failures))
        )
        while (
            not state.is_round_closed
            and not self.tracker.is_limit_reached
            and len(state.pending) < max_count
            and (len(state.pending) < batch or study.ready())
            and study.ask(min_gain=min_gain)
        ):
            pass
        return [self._make_job(source) for source in state.pending]

    def _list_repair_jobs(self) -> list[SuiteJob]:
        """Retrain where a policy file is lost, and rescore where a row is damaged, outdated or incomplete."""
        study, told_events = self.study, self.study.state.get_events_by_status("told")
        if lost_sources := [source for source in told_events if not self.trainer.has_valid_policy(source)]:
            ids = [study.get_source_id(source) for source in lost_sources]
            logger.warning("The policies of the tasks %s are missing or damaged, and are trained again.", ids)
        first_targets = study.get_incomplete_rows()
        if isinstance(self.config.method, Plan):  # The screened targets depend on the number of tasks.
            first_targets = dict.fromkeys(first_targets, 0)
        for source, event in told_events.items():
            is_outdated = event.get("note") != self.trainer.episode_note
            if source in lost_sources or is_outdated or not study.has_valid_rows(source):
                first_targets[source] = 0
        return [
            replace(
                self._make_job(source),
                is_trained=source not in lost_sources,
                first_target=first_target,
                stored_rows=study.load_rows(source) if first_target else {},
                on_failure="ignore",
            )
            for source, first_target in first_targets.items()
        ]

    def _make_job(self, source: Source, runs: int = 1) -> SuiteJob:
        """Return the job of `source`. A generalist that is already trained keeps its stored `runs`."""
        state, stage = self.study.state, source.stage if isinstance(source, Generalist) else 0
        screening_counts = None
        if self.config.screens_policies:
            screening_counts = screening.get_screening_counts(self.config, _is_in_first_round(state, source))
        is_trained = source in state.unscored_policies and self.trainer.has_valid_policy(source)
        if is_trained and isinstance(source, Generalist):
            code = encode_source(source)
            event = next(event for event in reversed(state.events) if event.get("task") == code)
            # Format 2 did not store `runs` here. A stage of its plan `auto` had a third of the budget.
            third = min(state.budget // 3, state.budget - state.used_budget)
            runs = event.get("runs", third if self.config.screens_policies else runs)
        return SuiteJob(
            source,
            is_trained=is_trained,
            replica=state.failure_counts[source],
            runs=state.completed.get(source, {}).get("runs", runs),
            screening_counts=screening_counts,
            previous_stage=self._make_job(Generalist(stage - 1)) if stage else None,
        )

    def _collect_plan_inputs(self, plan: Plan) -> PlanInputs:
        study, state = self.study, self.study.state
        sources, scores = screening.load_screened_scores(self.config, study)
        untrained_scores = np.ma.masked_invalid([study.load_rows(source)["untrained"] for source in sources])
        if any(isinstance(source, Generalist) for source in state.get_events_by_status("failed")):
            generalist_error = "the generalist's physics or loss went non-finite"
        else:  # A plan without specialists has no alternative, so its training raises the actual error.
            generalist_error = self._compatibility_error if plan.trains_specialists else ""
        stage_runs, sample_mask = compute_stage_runs(state.budget), scores.episodes.all(axis=0)
        sample_weights = self.config.target_weights * sample_mask
        return PlanInputs(
            scores.rows,
            np.array([state.completed[source].get("runs", 1) for source in sources], int),
            np.array([isinstance(source, Generalist) for source in sources], bool),
            self.config.target_weights,
            sample_weights=sample_weights if sample_weights.any() else sample_mask,
            stage_runs=stage_runs,
            batch=max(stage_runs, self.config.batch),
            free_task_count=study.count_free_tasks() + len(state.pending),
            generalist_error=generalist_error,
            min_gain=self.config.min_gain,
            untrained_score=float(untrained_scores.mean()) if untrained_scores.count() else np.nan,
            confirm_ceiling=partial(screening.confirm_ceiling, self.config, self.trainer, sources, scores),
        )

    @cached_property
    def _compatibility_error(self) -> str:
        """Why the suite's algorithm or network cannot train a generalist in stages; empty if it can."""
        try:
            self.config.experiment.infer_generalist_state()
        except Exception as error:
            return f"this algorithm cannot train a policy that sees the context ({type(error).__name__})"
        suite = self.config.experiment.suite
        update_count = suite.training.scaled(suite.budget).updates
        if update_count * compute_stage_runs(suite.budget) < suite.budget:
            return f"a generalist's {update_count} update(s) are too few to divide into stages"
        return ""


def _is_in_first_round(state: StudyState, source: Source) -> bool:
    """Return whether `source` is a specialist that was picked before any specialist's row was told.

    The event order decides, so a kill between the rows of one round does not change the answer.
    """
    if isinstance(source, Generalist):
        return False
    told_tasks = [each for each in state.get_events_by_status("told") if not isinstance(each, Generalist)]
    if not told_tasks or source == told_tasks[0]:
        return True
    events = [(event["event"], event.get("task")) for event in state.events]
    first_tell_index = events.index(("tell", told_tasks[0]))
    return ("ask", source) in events[:first_tell_index] and ("ask", source) not in events[first_tell_index:]
