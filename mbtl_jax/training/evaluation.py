"""Evaluating one policy on many tasks: a queue of episodes, run by a fixed number of parallel environments.

An environment whose episode has ended takes the next one from the queue, so few steps are spent on finished
episodes, and the simulator's memory does not grow with the episode count. An episode's key depends only on
its task index and episode index, so all policies get the same episodes for any environment count.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.errors import InputError
from mbtl_jax.training import devices
from mbtl_jax.training.policy import Memory, Policy

# Steps between refills from the queue: `env.reset_interval`, clipped to this range.
MIN_REFILL_INTERVAL, MAX_REFILL_INTERVAL = 25, 2048
MAX_EPISODES = 2**30  # per policy; episode indices are int32
AGENT_BLOCK_SIZE = 64  # active agents per policy call on a CPU


class EpisodeQueue(NamedTuple):
    """The episodes to run. Its methods take indices [envs] into the queue, which may lie past its end."""

    contexts: Context  # each axis [tasks]
    tasks: Array  # [capacity] each episode's task index
    keys: Array  # [capacity] for steps
    start_keys: Array  # [capacity] for resets
    length: Array | int  # the entries after these are padding

    def get_context(self, indices: Array) -> Context:
        tasks = self.tasks[self._clamp_indices(indices)]
        return {name: jnp.asarray(column)[tasks] for name, column in self.contexts.items()}

    def get_keys(self, indices: Array) -> Array:
        return self.keys[self._clamp_indices(indices)]

    def reset_envs(self, env: Environment, indices: Array) -> parallel.EnvBatch:
        return parallel.reset(env, self.start_keys[self._clamp_indices(indices)], self.get_context(indices))

    def _clamp_indices(self, indices: Array) -> Array:
        return jnp.minimum(indices, len(self.tasks) - 1)


class EpisodeState(NamedTuple):
    """The evaluation episodes in progress."""

    envs: parallel.EnvBatch
    time: Array  # [envs] steps taken
    score: Array  # [envs] so far
    running: Array  # [envs] bool


class _EvaluationState(NamedTuple):
    episodes: EpisodeState
    memory: Memory
    queue_indices: Array  # [envs]
    scores: Array  # [capacity]
    started_count: Array  # episodes taken from the queue


# `(env, policy, queue, env_count) -> [capacity]` scores
type QueueRunner = Callable[[Environment, Any, EpisodeQueue, int], Array]


def count_tasks(contexts: Context) -> int:
    """Return the length of the columns of `contexts`. An environment without axes is one task."""
    return max(map(len, contexts.values()), default=1)


def check_episode_count(task_count: int, episodes: int) -> int:
    """Return `task_count * episodes`. Raise `InputError` unless it is between 1 and `MAX_EPISODES`."""
    if not 0 < (total := task_count * int(episodes)) <= MAX_EPISODES:
        raise InputError(f"tasks x episodes must be between 1 and {MAX_EPISODES:,}, not {total:,}")
    return total


def score_policy(env: Environment, policy: Policy, key: Array, context: Context, episodes: int = 1) -> Array:
    """Compute the mean score of one policy on one task. This is a pure function for an algorithm to call.

    Args:
        env: The environment. Its `evaluation` environment is not used.
        policy: One policy.
        key: A random key.
        context: The task, axis name -> scalar.
        episodes: The number of episodes, which run in parallel.

    Returns:
        A scalar; NaN if an episode went non-finite.
    """
    return compute_episode_scores(env, policy, add_task_axis(context), key, episodes, episodes).mean()


def add_task_axis(context: Context) -> Context:
    """Convert one task's scalars to columns of length 1."""
    return {name: jnp.reshape(value, 1) for name, value in context.items()}


def compute_episode_scores(
    env: Environment,
    policy: Policy,
    contexts: Context,
    key: Array,
    episodes: int,
    env_count: int,
    episode_mask: Array | None = None,
    runner: QueueRunner | None = None,
) -> Array:
    """Compute the score of every episode of one policy.

    Args:
        env: The environment.
        policy: One policy.
        contexts: The tasks, axis name -> [tasks].
        key: A random key.
        episodes: Episodes per task.
        env_count: The number of parallel environments.
        episode_mask: [tasks, episodes] the episodes to run. By default, all.
        runner: A replacement for `run_queue`.

    Returns:
        [tasks, episodes] scores; NaN where an episode is masked out or went non-finite.
    """
    task_count = count_tasks(contexts)
    capacity = task_count * episodes
    order = (
        jnp.arange(capacity) if episode_mask is None else jnp.nonzero(episode_mask.ravel(), size=capacity)[0]
    )
    if not devices.is_key(key):  # from `jax.random.PRNGKey`
        key = jax.random.wrap_key_data(key)
    task_keys = _fold_in_indices(key, jnp.arange(task_count))
    keys = jax.vmap(_fold_in_indices, (0, None))(task_keys, jnp.arange(episodes)).ravel()[order]
    start_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 0)
    length = capacity if episode_mask is None else episode_mask.sum(dtype=jnp.int32)
    queue = EpisodeQueue(contexts, order // episodes, keys, start_keys, length)
    scores = (runner or run_queue)(env, policy, queue, min(env_count, capacity))
    if episode_mask is not None:
        scores = jnp.where(episode_mask.ravel(), scores[jnp.cumsum(episode_mask.ravel()) - 1], jnp.nan)
    return jnp.where(jnp.isfinite(scores), scores, jnp.nan).reshape(task_count, episodes)


def run_queue(env: Environment, policy: Policy, queue: EpisodeQueue, env_count: int) -> Array:
    """Return [capacity] the scores of `queue`. An environment whose episode has ended takes the next one."""
    target_interval = min(max(env.reset_interval, MIN_REFILL_INTERVAL), MAX_REFILL_INTERVAL)
    # Divide the horizon evenly, so that an episode of full length ends at a refill.
    refill_interval = math.ceil(env.horizon / max(env.horizon // target_interval, 1))

    def refill_and_step(carry: _EvaluationState) -> _EvaluationState:
        state, memory, indices, scores, started_count = carry
        is_idle = ~state.running
        indices = jnp.where(is_idle, started_count + jnp.cumsum(is_idle, dtype=jnp.int32) - 1, indices)
        state = EpisodeState(
            parallel.select_envs(is_idle, queue.reset_envs(env, indices), state.envs),
            jnp.where(is_idle, 0, state.time),
            jnp.where(is_idle, 0, state.score),
            indices < queue.length,
        )
        memory = reset_memory(policy, memory, jnp.broadcast_to(is_idle[None], state.envs.active_mask.shape))
        keys, context = queue.get_keys(indices), queue.get_context(indices)

        def step_policy(_: Array, carry: tuple[EpisodeState, Memory]) -> tuple[EpisodeState, Memory]:
            state, memory = carry
            actions, memory = compute_actions(policy, state.envs, memory, state.running)
            state, terminated = step_episodes(env, keys, context, state, actions)
            return state, reset_memory(policy, memory, terminated)

        state, memory = jax.lax.fori_loop(0, refill_interval, step_policy, (state, memory))
        scores = scores.at[indices].set(state.score, mode="drop")
        started_count += jnp.sum(is_idle, dtype=jnp.int32)
        return _EvaluationState(state, memory, indices, scores, started_count)

    def has_work(carry: _EvaluationState) -> Array:
        return (jnp.any(carry.episodes.running) | (carry.started_count < queue.length)) & is_policy_finite

    is_policy_finite, zeros = ~policy.failed, jnp.zeros(env_count, jnp.int32)
    envs = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(queue.reset_envs, env), zeros))
    state = EpisodeState(envs, zeros, zeros.astype(jnp.float32), zeros.astype(bool))
    scores = jnp.full(len(queue.tasks), jnp.nan, jnp.float32)
    carry = _EvaluationState(state, init_memory(policy, envs), zeros, scores, jnp.int32(0))
    return jax.lax.while_loop(has_work, refill_and_step, carry).scores


def step_episodes(
    env: Environment, keys: Array, context: Context, state: EpisodeState, actions: Array
) -> tuple[EpisodeState, Array]:
    """Apply `actions` and update the running episodes' scores. Also return `terminated` [slots, envs]."""
    time = state.time + 1
    step_keys = jax.vmap(jax.random.fold_in)(keys, time)  # XLA removes this if the step is deterministic.
    envs, reward, terminated = parallel.step(env, step_keys, state.envs, actions, context)
    score = (
        state.score + reward.sum(axis=0) if env.score is None else parallel.compute_scores(env, envs, context)
    )
    # A NaN state fails every termination test, and so could keep collecting finite rewards.
    is_finite = jnp.isfinite(state.envs.observation).all(axis=(0, 1))
    score = jnp.where(state.running, jnp.where(is_finite, score, jnp.nan), state.score)
    running = (
        state.running & ~parallel.is_episode_terminated(envs, terminated) & (time < env.horizon) & is_finite
    )
    return EpisodeState(envs, time, score, running), terminated


def init_memory(policy: Policy, envs: parallel.EnvBatch) -> Memory:
    """Return the initial memory of every agent of `envs`, with a leading axis [slots x envs]."""
    agent_count = envs.active_mask.size
    return jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (agent_count, *jnp.shape(leaf))), policy.initial_memory()
    )


def reset_memory(policy: Policy, memory: Memory, reset_mask: Array) -> Memory:
    """Return `memory` with the policy's initial memory for the agents in `reset_mask` [slots, envs]."""

    def reset_leaf(initial: Array, current: Array) -> Array:
        mask = reset_mask.reshape(-1, *[1] * (current.ndim - 1))
        return jnp.where(mask, jnp.expand_dims(initial, 0), current)

    return jax.tree.map(reset_leaf, policy.initial_memory(), memory)


def compute_actions(
    policy: Policy, envs: parallel.EnvBatch, memory: Memory, running: Any
) -> tuple[Array, Memory]:
    """Return the actions [..., slots, envs] and the next memory. Only `running` [envs] need valid actions."""
    features = envs.observation.reshape(len(envs.observation), -1)
    if envs.active is not None and memory is None and devices.is_cpu_backend():
        actions = _compute_active_actions(policy, features, envs, (envs.active & running[None]).ravel())
    else:
        actions, memory = policy.act_in_parallel(features, memory, envs.layout)
    return actions.reshape(*actions.shape[:-1], *envs.active_mask.shape), memory


def _compute_active_actions(policy: Policy, features: Array, envs: parallel.EnvBatch, active: Array) -> Array:
    """Apply `policy` to the `active` agents only, in blocks. In traffic, most slots are empty."""
    (active_indices,) = jnp.nonzero(active, size=len(active) + AGENT_BLOCK_SIZE, fill_value=len(active))

    def fill_block(block_index: Array, actions: Array) -> Array:
        agents = jax.lax.dynamic_slice_in_dim(
            active_indices, block_index * AGENT_BLOCK_SIZE, AGENT_BLOCK_SIZE
        )
        block_features = jnp.take(features, agents, axis=1, mode="clip")
        block_actions, _ = policy.act_in_parallel(block_features, None, envs.layout)
        return actions.at[..., agents].set(block_actions, mode="drop")

    default_action, _ = policy.act_in_parallel(jnp.zeros((len(features), 1), jnp.float32), None, envs.layout)
    block_count = -(-active.sum() // AGENT_BLOCK_SIZE)
    return jax.lax.fori_loop(0, block_count, fill_block, default_action.repeat(len(active), axis=-1))


def _fold_in_indices(key: Array, indices: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
