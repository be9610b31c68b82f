"""The built-in `Trainer`: it trains and scores a suite's policies, and keeps them in the run's directory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, zip_longest
from pathlib import Path
from threading import Lock

import jax
import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.runs.result import get_policy_path, get_state_path
from mbtl_jax.studies.loop import Failure, PolicyJob, ScoredPolicy, TrainedPolicy
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.tasks.sources import Generalist, Source, encode_source
from mbtl_jax.training import batches, devices
from mbtl_jax.training.algorithm import TrainState
from mbtl_jax.training.policy import Policy, stack_policies
from mbtl_jax.training.policy_files import (
    is_valid_policy_file,
    load_policy,
    load_state,
    save_policy,
    save_state,
)

# Called with a policy's source as in `Run.sources`, its steps or updates so far, and its metrics.
OnMetrics = Callable[[int, int, dict[str, float]], None]

TRAINING_TIME_FRACTION = 0.8  # of a policy's time, for the progress display only
UNTRAINED_TARGET_COUNT = 64  # on which each policy is also scored with its initial weights


@dataclass(frozen=True, eq=False, kw_only=True)
class SuiteJob(PolicyJob):
    """A `PolicyJob` with everything that `SuiteTrainer` needs to know from the study."""

    replica: int = 0  # the number of earlier failures, so that a retry gets other random keys
    runs: int = 1  # the training steps, in units of one specialist's
    screening_counts: np.ndarray | None = None  # [N] episodes on each target; None for all episodes
    previous_stage: "SuiteJob | None" = None  # the generalist that this one continues

    @property
    def first_run_index(self) -> int:
        """The runs of all earlier stages."""
        return self.previous_stage.first_run_index + self.previous_stage.runs if self.previous_stage else 0


@dataclass
class SuiteTrainer:
    """Trains and scores in chunks, each of which is one compiled call."""

    experiment: Experiment
    generalist_weights: np.ndarray  # [N] the relative frequency of each task in a generalist's training
    directory: Path
    advance_progress: Callable[[float], None]  # called with the completed work, in units of one specialist
    on_metrics: OnMetrics | None = None
    _chunk_size: int = 0
    _metrics_lock: Lock = field(default_factory=Lock)

    @property
    def episode_note(self) -> dict[str, int]:
        """The episode counts, stored with each row so that an extension can detect outdated rows."""
        return {"episodes": self.experiment.suite.episodes, "held_out": self.experiment.suite.held_out}

    def train_policies(self, jobs: Sequence[SuiteJob]) -> Iterator[TrainedPolicy]:
        specialist_chunks, generalist_jobs = self._split_jobs(jobs)
        thread_count = devices.get_thread_count()
        is_concurrent = thread_count > 1 or devices.can_overlap_jobs()
        # One chunk for each thread at a time, so that finished policies are saved before more are trained.
        # A generalist's stage trains concurrently with them, but after its previous stage.
        for chunks, stage in zip_longest(
            batched(specialist_chunks, thread_count), batched(generalist_jobs, 1), fillvalue=()
        ):
            calls = [partial(self._train_specialists, chunk) for chunk in chunks]
            calls += [partial(self._train_generalist, job) for job in stage]
            results = devices.run_parallel(calls, len(calls) if is_concurrent else 1)
            for chunk, result in zip([*chunks, list(stage)], results, strict=False):
                yield from self._save_policies(chunk, result)

    def evaluate_policies(self, jobs: Sequence[SuiteJob]) -> list[ScoredPolicy | Failure]:
        chunks, generalist_jobs = self._split_jobs(jobs)
        chunks += [[job] * devices.compute_chunk_size(1, 1) for job in generalist_jobs]
        results = devices.run_parallel([partial(self._evaluate_chunk, chunk) for chunk in chunks])
        return [result for chunk_results in results for result in chunk_results]

    def has_valid_policy(self, source: Source) -> bool:
        return is_valid_policy_file(self.directory / get_policy_path(source))

    def load_policy(self, source: Source) -> Policy:
        template = self.experiment.for_source(source).policy_template
        return load_policy(self.directory / get_policy_path(source), template)

    def evaluate_episodes(
        self, source: Source, policy: Policy, episode_mask: np.ndarray, draw: int
    ) -> np.ndarray:
        """Return [groups, N] the mean scores of `policy` on `episode_mask` [N, episodes] of `draw`."""
        policies = stack_policies([policy] * devices.compute_chunk_size(1, 1))
        experiment = self.experiment.for_source(source)
        return experiment.evaluate_policies(policies, episode_mask, draw, devices.get_thread_count())[0]

    def _split_jobs(self, jobs: Sequence[SuiteJob]) -> tuple[list[list[SuiteJob]], list[SuiteJob]]:
        """Return the specialists' jobs in chunks that are padded by repetition, and the generalists' jobs."""
        specialist_jobs = [job for job in jobs if not isinstance(job.source, Generalist)]
        generalist_jobs = [job for job in jobs if isinstance(job.source, Generalist)]
        if not specialist_jobs:
            return [], generalist_jobs
        # One size for all rounds, so that training compiles once. Padding is free only on an accelerator.
        self._chunk_size = self._chunk_size or (
            devices.compute_chunk_size(1, 1)
            if devices.is_cpu_backend()
            else self.experiment.compute_chunk_size(len(specialist_jobs))
        )
        chunk_indices = batches.make_chunk_indices(len(specialist_jobs), self._chunk_size)
        return [[specialist_jobs[index] for index in indices] for indices in chunk_indices], generalist_jobs

    def _train_specialists(self, chunk: list[SuiteJob]) -> batches.TrainResult:
        replicas, tasks = np.array([job.replica for job in chunk]), np.array([job.source for job in chunk])
        return self.experiment.train_specialists(replicas, tasks, partial(self._report_metrics, chunk))

    def _train_generalist(self, job: SuiteJob) -> batches.TrainResult:
        """Train one stage, and save its train state for the next."""
        padding = np.zeros(devices.compute_chunk_size(1, 1), int)
        start = self._restore_train_state(job.previous_stage) if job.previous_stage else None
        result = self.experiment.train_generalists(
            padding + job.replica,
            range(job.first_run_index, job.first_run_index + job.runs),
            partial(self._report_metrics, [job]),
            start=jax.tree.map(lambda leaf: leaf[None][padding], start),
            restart=job.replica > 0,
            weights=self.generalist_weights,
        )
        save_state(self.directory / get_state_path(job.source), batches.take_rows(result.states, 0))
        return result

    def _restore_train_state(self, job: SuiteJob) -> TrainState:
        """Load the train state of a finished stage, or train the stage again if the file is lost."""
        if is_valid_policy_file(path := self.directory / get_state_path(job.source)):
            return load_state(path, self.experiment.infer_generalist_state())
        return batches.take_rows(self._train_generalist(job).states, 0)

    def _save_policies(self, chunk: list[SuiteJob], result: batches.TrainResult) -> Iterator[TrainedPolicy]:
        """Yield each policy for recording, and then write it, so that every policy file has its event."""
        for job, batch_index in _get_batch_indices(chunk).items():
            path = get_policy_path(job.source)
            storage.remove_file(self.directory / path)  # The event must not refer to a failed attempt's file.
            yield TrainedPolicy(job.source, path, batches.take_rows(result.curves, batch_index), job.runs)
            save_policy(self.directory / path, result.policies[batch_index])

    def _report_metrics(self, chunk: list[SuiteJob], curves: batches.Curves, fraction: float) -> None:
        """Advance the progress by `fraction` of a chunk's training, and pass `curves` to `on_metrics`."""
        batch_indices = _get_batch_indices(chunk)
        self.advance_progress(TRAINING_TIME_FRACTION * fraction * sum(job.runs for job in batch_indices))
        if self.on_metrics is None:
            return
        steps = curves.get("step", curves["update"])[0].tolist()
        names = [name for name in curves if name not in ("step", "update")]
        with self._metrics_lock:
            for job, batch_index in batch_indices.items():
                for point_index, step in enumerate(steps):
                    values = {name: float(curves[name][batch_index, point_index]) for name in names}
                    metrics = {name: value for name, value in values.items() if not np.isnan(value)}
                    self.on_metrics(encode_source(job.source), step, metrics)

    def _evaluate_chunk(self, chunk: list[SuiteJob]) -> list[ScoredPolicy | Failure]:
        experiment, suite = self.experiment.for_source(chunk[0].source), self.experiment.suite
        task_count = len(suite.tasks)
        sample_mask = np.random.default_rng(experiment.seed).permutation(task_count) < UNTRAINED_TARGET_COUNT
        validation_mask = np.arange(suite.episodes + suite.held_out) < suite.episodes
        # A generalist has no task, and the shapes of the initial weights are the same on all of them.
        tasks = np.array([0 if isinstance(job.source, Generalist) else job.source for job in chunk])
        initial_policies = experiment.init_policies(np.array([job.replica for job in chunk]), tasks)
        results = {}
        # One row has enough episodes to fill a device, so evaluation takes one policy on each device.
        for indices in batches.make_chunk_indices(len(set(chunk)), devices.compute_chunk_size(1, 1)):
            jobs = [chunk[index] for index in indices]
            policies = stack_policies(self.load_policy(job.source) for job in jobs)
            episode_mask = np.any([self._make_episode_mask(job, job.first_target) for job in jobs], axis=0)
            scores = experiment.evaluate_policies(
                policies, episode_mask, thread_count=devices.get_thread_count()
            )
            # Only the weights are reset, because normalizing observations does not count as learning.
            untrained_scores = experiment.evaluate_policies(
                policies.replace(weights=initial_policies[indices].weights),
                sample_mask[:, None] & (validation_mask & episode_mask.any(axis=0))[None],
            )
            for job, job_scores, job_untrained_scores in zip(jobs, scores, untrained_scores, strict=True):
                results[job] = self._make_result(job, job_scores, job_untrained_scores[0])
            self.advance_progress((1 - TRAINING_TIME_FRACTION) * sum(job.runs for job in set(jobs)))
        return list(results.values())

    def _make_episode_mask(self, job: SuiteJob, first_target: int) -> np.ndarray:
        """Return [N, episodes] bool: the episodes to run, with the held-out ones last."""
        suite = self.experiment.suite
        episode_count, counts = suite.episodes + suite.held_out, job.screening_counts
        if counts is None:
            counts = np.where(np.arange(len(suite.tasks)) >= first_target, episode_count, 0)
        return np.arange(episode_count)[None] < counts[:, None]

    def _make_result(
        self, job: SuiteJob, scores: np.ndarray, untrained: np.ndarray
    ) -> ScoredPolicy | Failure:
        """Combine `scores` [groups, N] with the rows that `job` keeps."""
        episode_mask, start = self._make_episode_mask(job, first_target=0), job.first_target
        rows = dict(
            zip(("returns", "held_out"), np.where(episode_mask.any(axis=1), scores, np.nan), strict=False)
        )
        if start:
            rows = {name: np.append(job.stored_rows[name][:start], row[start:]) for name, row in rows.items()}
        if np.isnan(rows["returns"]).all():
            return Failure(job.source, InputError("its physics or its loss went non-finite"))
        if job.screening_counts is not None:
            rows = {"returns": rows["returns"], "screened": rows["returns"]}
        rows |= {
            "untrained": untrained,
            "episodes": episode_mask[:, : self.experiment.suite.episodes].sum(axis=1),
        }
        runs = job.runs if isinstance(job.source, Generalist) else None
        return ScoredPolicy(job.source, get_policy_path(job.source), rows, runs=runs, note=self.episode_note)


def _get_batch_indices(chunk: list[SuiteJob]) -> dict[SuiteJob, int]:
    """Return one index for each distinct job of a padded `chunk`."""
    return {job: index for index, job in enumerate(chunk)}
