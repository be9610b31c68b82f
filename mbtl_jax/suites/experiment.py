"""`Experiment`: seeded training and scoring of a suite's policies, which runs and matrices share."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from mbtl_jax.envs.base import Environment
from mbtl_jax.envs.wrappers import Mixture, showing_context
from mbtl_jax.errors import check_seed
from mbtl_jax.suites.base import Suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, Source
from mbtl_jax.training import batches, devices, sizing
from mbtl_jax.training.algorithm import TrainState, extract_policy, init_train_state
from mbtl_jax.training.batches import MetricsCallback, TrainBatch, TrainResult
from mbtl_jax.training.cross_evaluation import evaluate_chunk, precompile_evaluation
from mbtl_jax.training.policy import Policy

# Independent random streams of one seed.
_SPECIALIST_STREAM, _GENERALIST_STREAM, _EPISODE_STREAM, _EXTRA_EPISODE_STREAM = range(4)


@dataclass(frozen=True)
class Experiment:
    """A suite and the seed that determines every random key of its training and scoring."""

    suite: Suite
    seed: int
    context_scale_tasks: Tasks | None = None  # set the scale of the context input; by default the suite's
    generalist_observes_context: bool = True  # False for domain randomization
    is_for_generalists: bool = False

    def __post_init__(self) -> None:
        check_seed(self.seed)

    @property
    def env(self) -> Environment:
        """The environment with the observations that the policies receive."""
        suite = self.suite
        if self.generalist_observes_context if self.is_for_generalists else suite.show_context:
            return showing_context(suite.env, self.context_scale_tasks or suite.tasks)
        return suite.env

    @cached_property
    def for_generalists(self) -> "Experiment":
        """This experiment with the observations of a generalist."""
        return replace(self, is_for_generalists=True)

    def for_source(self, source: Source) -> "Experiment":
        """Return this experiment with the observations of the policy of `source`."""
        return self.for_generalists if isinstance(source, Generalist) else self

    @cached_property
    def policy_template(self) -> Policy:
        """A policy with abstract arrays, into which a file can be loaded."""
        env, algorithm = self.env, self.suite.training
        context = {name: np.float32(column[0]) for name, column in self.suite.tasks.columns().items()}

        def init_policy(key: Array, context: dict[str, Array]) -> Policy:
            return extract_policy(
                env, algorithm, init_train_state(env, algorithm, key, context, None), context
            )

        return jax.eval_shape(init_policy, jax.random.key(0), context)

    def infer_generalist_state(self) -> TrainState:
        """Return abstract train states of one generalist per device. Raises what initialization raises."""
        batch = self._make_generalist_batch(np.zeros(devices.compute_chunk_size(1, 1), int))
        return batches.infer_init_types(self.for_generalists.env, batch)[0]

    def compute_chunk_size(self, policy_count: int) -> int:
        """Return how many of `policy_count` specialists one call can train and then score."""
        env, contexts = self.env, self.suite.tasks.columns()
        chunk_size = sizing.compute_training_chunk_size(env, self.suite.training, contexts, policy_count)
        if devices.is_cpu_backend():
            return chunk_size
        policies, episode_count = _make_zeros(self.policy_template, policy_count), sum(self._episode_groups)
        return min(
            chunk_size,
            sizing.compute_evaluation_chunk_size(env.evaluation or env, policies, contexts, episode_count),
        )

    def precompile_specialists(self, chunk_size: int) -> list[Future[Any]]:
        """Start compiling the training and scoring of `chunk_size` specialists in background threads."""
        indices = np.zeros(chunk_size, int)
        return devices.submit_background_jobs(
            *self._list_compilations(self._make_specialist_batch(indices, indices))
        )

    def precompile_generalists(self, chunk_size: int) -> list[Future[Any]]:
        """Do the same for `train_generalists`."""
        batch = self._make_generalist_batch(np.zeros(chunk_size, int))
        return devices.submit_background_jobs(*self.for_generalists._list_compilations(batch))

    def init_policies(self, replicas: np.ndarray, tasks: np.ndarray) -> Policy:
        """Return the policies of `train_specialists(replicas, tasks)` before their first update."""
        return batches.init_chunk_policies(self.env, self._make_specialist_batch(replicas, tasks))

    def train_specialists(
        self, replicas: np.ndarray, tasks: np.ndarray, on_metrics: MetricsCallback | None = None
    ) -> TrainResult:
        """Train one chunk on `tasks` [chunk]. Each policy depends only on its own replica and task."""
        return batches.train_chunk(self.env, self._make_specialist_batch(replicas, tasks), on_metrics)

    def train_generalists(
        self,
        replicas: np.ndarray,
        runs: range,
        on_metrics: MetricsCallback | None = None,
        *,
        start: TrainState = None,
        restart: bool = False,
        weights: np.ndarray | None = None,
    ) -> TrainResult:
        """Train one chunk of generalists for a stage: a part of the training that takes the entire budget.

        All stages share one compiled program and one learning rate schedule.

        Args:
            replicas: [chunk] the index of each policy's random stream.
            runs: The stage's part of `range(suite.budget)`, in units of one specialist's training steps.
            on_metrics: Called with the learning curves between compiled calls.
            start: [chunk] the train states of the previous stage.
            restart: Whether to warm-start from `start` with new random keys, instead of continuing it. That
                is implied if `start` has the shapes of another budget.
            weights: [N] the relative frequency of each task in training; by default uniform.
        """
        env, batch = self.for_generalists.env, self._make_generalist_batch(replicas, weights)
        algorithm, budget = batch.algorithm, self.suite.budget
        is_continued = start is not None and not restart
        if is_continued and _list_shapes(start) == _list_shapes(batches.infer_init_types(env, batch)[0]):
            batch = batch._replace(start=devices.shard_like_results(start))
        else:
            batch = self._make_generalist_batch(replicas, weights, runs.start)
            batch = batches.init_chunk(env, batch._replace(start=start))
        updates = range(algorithm.updates * runs.start // budget, algorithm.updates * runs.stop // budget)
        result = batches.continue_chunk(env, batch, updates, on_metrics, keep_states=True)
        if runs.stop == budget:
            return result
        # A checkpoint is from an earlier update, so it would not measure the progress of this stage.
        states = devices.shard_like_results(algorithm._discard_checkpoint(result.states))
        return result._replace(
            policies=batches.continue_chunk(env, batch._replace(start=states), range(0)).policies
        )

    def evaluate_policies(
        self, policies: Policy, episode_mask: np.ndarray | None = None, draw: int = 0, thread_count: int = 1
    ) -> np.ndarray:
        """Return [policies, groups, N] the mean scores on the validation and, if any, the held-out episodes.

        `episode_mask` [N, episodes] selects among both groups. Each `draw` has independent episodes.
        """
        key = self._get_stream_key(_EXTRA_EPISODE_STREAM if draw else _EPISODE_STREAM)
        key = jax.random.fold_in(key, draw) if draw else key
        env, contexts = self.env.evaluation or self.env, self.suite.tasks.columns()
        return evaluate_chunk(env, policies, contexts, key, self._episode_groups, episode_mask, thread_count)

    @property
    def _episode_groups(self) -> tuple[int, ...]:
        return tuple(count for count in (self.suite.episodes, self.suite.held_out) if count)

    def _make_specialist_batch(self, replicas: np.ndarray, tasks: np.ndarray) -> TrainBatch:
        keys = _derive_policy_keys(self._get_stream_key(_SPECIALIST_STREAM), replicas, tasks)
        return TrainBatch.create(self.env, self.suite.training, keys, self.suite.tasks.columns(tasks))

    def _make_generalist_batch(
        self, replicas: np.ndarray, weights: np.ndarray | None = None, first_run_index: int = 0
    ) -> TrainBatch:
        keys = _derive_policy_keys(
            self._get_stream_key(_GENERALIST_STREAM), replicas, np.full_like(replicas, first_run_index)
        )
        algorithm = self.suite.training.scaled(self.suite.budget)
        return TrainBatch.create(self.for_generalists.env, algorithm, keys, self._make_mixture(weights))

    def _list_compilations(self, batch: TrainBatch) -> list[Callable[[], None]]:
        env = self.env

        def precompile_scoring() -> None:
            policies = _make_zeros(batches.infer_init_types(env, batch)[1])
            contexts, key = self.suite.tasks.columns(), self._get_stream_key(_EPISODE_STREAM)
            precompile_evaluation(env.evaluation or env, policies, contexts, key, self._episode_groups)

        return [
            partial(batches.precompile_updates, env, batch),
            precompile_scoring,
            partial(batches.precompile_init, env, batch),
        ]

    def _make_mixture(self, weights: np.ndarray | None) -> Mixture:
        tasks = self.suite.tasks
        return Mixture(tasks.columns(), np.ones(len(tasks)) if weights is None else weights)

    def _get_stream_key(self, stream: int) -> Array:
        return jax.random.fold_in(jax.random.key(self.seed), stream)


def _list_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _make_zeros(types: Policy, *batch_shape: int) -> Policy:
    """Return zeros of the abstract arrays `types`, with `batch_shape` prepended, that take no memory."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf.dtype.type(0), (*batch_shape, *leaf.shape)), types)


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0))
def _derive_policy_keys(key: Array, replica: Array, index: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, replica), index)
