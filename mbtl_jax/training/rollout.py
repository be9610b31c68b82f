"""Stepping parallel environments with auto-reset and time limits.

`init_rollout` and `collect_rollout` are the public interface for custom algorithms. They share the rest of
this module with PPO, which draws its action noise outside the loop and keeps the batch on the last axis.
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment, State
from mbtl_jax.errors import InputError
from mbtl_jax.training import devices
from mbtl_jax.training.policy import Memory, clip_action

MAX_UNROLLED_STATE_SIZE = 64  # elements in one environment's state


class RolloutState(NamedTuple):
    """The episodes in progress. Keep it in the train state to continue them in the next update."""

    envs: parallel.EnvBatch
    time: Array  # [envs] steps since the last reset
    episode_return: Array  # [slots, envs] the sum of rewards so far
    memory: Memory  # each leaf [envs, slots, ...]
    initial_memory: Memory  # of one agent


class Transitions(NamedTuple):
    """The result of `collect_rollout`.

    Leaves have the leading axes [steps, envs], or [steps, envs, slots] for an environment with `Agents`.

    Attributes:
        observation: What the agent acted on, as float32, with the environment's shapes and dict keys.
        action: What `act` returned, before it was clipped to the action space.
        reward: 0 in an inactive slot.
        next_observation: The observation after the step, before any reset.
        terminated: The trajectory ended in a terminal state, whose value is 0.
        truncated: The time limit ended the trajectory. Bootstrap from `next_observation`.
        episode_return: The undiscounted return of the trajectory that this step ended, and otherwise NaN.
        active: Whether an agent acted; always True without `Agents`.
        memory: The memory that `act` received.
        env_state: The environment's state before the step. Its leading axes are always [steps, envs].
    """

    observation: Any
    action: Array
    reward: Array
    next_observation: Any
    terminated: Array
    truncated: Array
    episode_return: Array
    active: Array
    memory: Memory
    env_state: State


def init_rollout(
    env: Environment, key: Array, context: Context, env_count: int, initial_memory: Memory = None
) -> RolloutState:
    """Start an episode in each of `env_count` parallel environments.

    Args:
        env: The environment.
        key: A random key.
        context: The task, axis name -> scalar, as `Algorithm.init` receives it.
        env_count: The number of parallel environments.
        initial_memory: For a recurrent policy, the memory with which each agent starts an episode.

    Returns:
        The state to pass to `collect_rollout`.
    """
    _check_count("env_count", env_count)
    env.check_axis_names(context)
    envs = parallel.reset(env, jax.random.split(key, env_count), context)
    # Strong types, so that the state has the same type before and after a rollout.
    initial_memory = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), initial_memory)
    shape = envs.active_mask.shape
    memory = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*shape[::-1], *leaf.shape)), initial_memory)
    time, episode_return = jnp.zeros(env_count, jnp.int32), jnp.zeros(shape, jnp.float32)
    return RolloutState(envs, time, episode_return, memory, initial_memory)


def collect_rollout(
    env: Environment,
    act: Callable[[Array, Any, Memory], tuple[Array, Memory]],
    state: RolloutState,
    key: Array,
    context: Context,
    step_count: int,
) -> tuple[RolloutState, Transitions]:
    """Step every environment `step_count` times, and reset each episode that terminates or times out.

    This is a pure function that works under `jax.jit` and `jax.vmap`.

    Args:
        env: The environment.
        act: `(key, observation, memory) -> (action, next memory)` for one agent. The memory is None unless
            `init_rollout` was given an `initial_memory`, to which it returns when a trajectory ends.
        state: From `init_rollout` or from the previous call.
        key: A random key, different in each call.
        context: The task, axis name -> scalar, as `Algorithm.update` receives it.
        step_count: Steps per environment.

    Returns:
        The next state, and the transitions.
    """
    _check_count("step_count", step_count)
    env.check_axis_names(context)
    slot_count, env_count = state.episode_return.shape
    has_slots, layout = state.envs.active is not None, state.envs.layout

    def act_on_features(key: Array, features: Array, memory: Memory) -> tuple[Array, Array, Memory]:
        result = act(key, layout.unflatten(features), memory)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"act must return (action, memory), not a {type(result).__name__}")
        action, next_memory = result
        expected, actual = (jax.tree.map(jnp.shape, tree) for tree in (memory, next_memory))
        if actual != expected:
            raise InputError(f"act returned a memory of shape {actual}, but initial_memory has {expected}")
        return action, clip_action(env.actions, action), next_memory

    def step_agents(
        state: RolloutState, starts: parallel.EnvBatch, keys: tuple[Array, Array]
    ) -> tuple[RolloutState, Transitions]:
        (act_keys, step_keys), envs = keys, state.envs
        action, clipped, memory = jax.vmap(jax.vmap(act_on_features))(
            act_keys, envs.observation.T, state.memory
        )
        result = step_with_reset(env, step_keys, envs, state.time, clipped.T, context, starts)
        is_end, active = result.terminated | result.truncated, envs.active_mask
        episode_return = state.episode_return + result.reward

        def reset_leaf(initial: Array, current: Array) -> Array:
            mask = is_end.T.reshape(env_count, slot_count, *[1] * initial.ndim)
            return jnp.where(mask, initial[None, None], current).astype(initial.dtype)

        transition = Transitions(
            observation=layout.unflatten(envs.observation.T),
            action=action,
            reward=result.reward.T,
            next_observation=layout.unflatten(result.next_observation.T),
            terminated=(result.terminated & active).T,
            truncated=result.truncated.T,
            episode_return=jnp.where(is_end & active, episode_return, jnp.nan).T,
            active=active.T,
            memory=state.memory,
            env_state=None,
        )
        if not has_slots:
            transition = jax.tree.map(lambda leaf: leaf[:, 0], transition)
        next_state = state._replace(
            envs=result.envs,
            time=result.time,
            episode_return=jnp.where(is_end, 0, episode_return),
            memory=jax.tree.map(reset_leaf, state.initial_memory, memory),
        )
        return next_state, transition._replace(env_state=envs.state)

    start_key, act_key, step_key = jax.random.split(key, 3)
    starts = draw_start_states(env, start_key, context, env_count, step_count)
    act_keys = jax.random.split(act_key, (step_count, env_count, slot_count))
    step_keys = jax.random.split(step_key, (step_count, env_count))
    return scan_steps(env, step_agents, state, starts, (act_keys, step_keys))


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"{name} must be a positive integer, not {count!r}")


class StepResult(NamedTuple):
    """The result of `step_with_reset`."""

    envs: parallel.EnvBatch  # after the reset
    time: Array  # [envs] steps since the last reset
    next_observation: Array  # [features, slots, envs] before the reset
    reward: Array  # [slots, envs], like all below
    terminated: Array  # also True for an inactive slot
    truncated: Array  # at the time limit, and not terminated


def draw_start_states(
    env: Environment, key: Array, context: Context, env_count: int, step_count: int
) -> parallel.EnvBatch:
    """Return the start states for a rollout of `step_count` steps, with a leading axis of reset intervals."""
    keys = jax.random.split(key, (math.ceil(step_count / env.reset_interval), env_count))
    return jax.vmap(lambda interval_keys: parallel.reset(env, interval_keys, context))(keys)


def step_with_reset(
    env: Environment,
    keys: Array,
    envs: parallel.EnvBatch,
    time: Array,
    actions: Array,
    context: Context,
    starts: parallel.EnvBatch,
) -> StepResult:
    """Apply `actions`, and replace by `starts` the episodes that terminate or reach `env.horizon`."""
    next_envs, reward, terminated = parallel.step(env, keys, envs, actions, context)
    is_timeout = time + 1 >= env.horizon
    is_done = parallel.is_episode_terminated(next_envs, terminated) | is_timeout
    truncated = is_timeout[None] & ~terminated
    envs, time = parallel.select_envs(is_done, starts, next_envs), jnp.where(is_done, 0, time + 1)
    return StepResult(envs, time, next_envs.observation, reward, terminated, truncated)


def scan_steps[Carry, Record](
    env: Environment,
    step: Callable[[Carry, parallel.EnvBatch, Any], tuple[Carry, Record]],
    carry: Carry,
    starts: parallel.EnvBatch,
    inputs: Any,
) -> tuple[Carry, Record]:
    """Scan `step(carry, start states, inputs)` over the leading axis of `inputs`.

    Each step receives the entry of `starts`, from `draw_start_states`, for its reset interval.
    """

    def run_step(carry: Carry, step_inputs: tuple[Array, Any]) -> tuple[Carry, Record]:
        interval_index, inputs = step_inputs
        return step(carry, jax.tree.map(lambda leaf: leaf[interval_index], starts), inputs)

    step_count = len(jax.tree.leaves(inputs)[0])
    interval_indices = jnp.arange(step_count) // env.reset_interval
    unroll = _get_unroll_count(starts, step_count)
    return jax.lax.scan(run_step, carry, (interval_indices, inputs), unroll=unroll)


def _get_unroll_count(starts: parallel.EnvBatch, step_count: int) -> int:
    """Return the steps per iteration of the rollout loop.

    On an accelerator, unrolling saves loop overhead between the few kernels of a small simulator. For a large
    simulator, or a `step_count` that leaves a remainder, it would only add compile time.
    """
    state_size = sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(starts.state))
    is_small = state_size <= MAX_UNROLLED_STATE_SIZE
    return 4 if is_small and step_count % 4 == 0 and not devices.is_cpu_backend() else 1
