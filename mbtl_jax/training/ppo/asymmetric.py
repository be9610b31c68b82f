"""The inputs of an asymmetric critic: privileged observation keys and the episode's context.

PPO collects rollouts in a wrapped environment whose flat features are the actor's, followed by those that
only the critic reads. The actor then takes a prefix of the features, and the critic takes all of them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.base import Agents, Context, Environment, Observation, Outcome, State
from mbtl_jax.envs.observations import Layout
from mbtl_jax.errors import InputError

_ACTOR_KEY, _CRITIC_KEY = "__actor__", "__critic__"  # A `Layout` sorts its keys, so the actor's come first.


def add_critic_inputs(env: Environment, context: Context, critic_sees_context: bool) -> Environment:
    """Wrap `env` so that its observations end with the inputs that only the critic reads.

    Args:
        env: The environment, possibly bound to a `Mixture`.
        context: The axes of the task. Under a mixture, those of each episode are used instead.
        critic_sees_context: Whether to add the axes, besides the entries in `env.privileged_keys`.

    Returns:
        The wrapped environment, or `env` itself if the critic has no further inputs.
    """
    if not (env.privileged_keys or critic_sees_context):
        return env

    def split_observation(state: State, observation: Observation) -> Observation:
        active = observation.active if isinstance(observation, Agents) else None
        arrays = observation if active is None else observation.observation
        critic_inputs: dict[str, Any] = {}
        if env.privileged_keys:
            _check_privileged_keys(arrays, env.privileged_keys)
            critic_inputs["observation"] = {key: arrays[key] for key in env.privileged_keys}
            arrays = drop_keys(arrays, env.privileged_keys)
        axes = env._get_drawn_axes(state) if env._get_drawn_axes else context
        if critic_sees_context and axes:
            shape = () if active is None else active.shape
            critic_inputs["context"] = {name: jnp.full(shape, axes[name], jnp.float32) for name in axes}
        if not critic_inputs:
            return observation
        arrays = {_ACTOR_KEY: arrays, _CRITIC_KEY: critic_inputs}
        return arrays if active is None else Agents(arrays, active)

    def reset(key: Array, context: Context) -> tuple[State, Observation]:
        state, observation = env.reset(key, context)
        return state, split_observation(state, observation)

    def step(key: Array, state: State, action: Array, context: Context) -> tuple[State, Outcome]:
        state, (observation, reward, terminated) = env.step(key, state, action, context)
        return state, Outcome(split_observation(state, observation), reward, terminated)

    return replace(env, reset=reset, step=step, privileged_keys=())


def get_actor_layout(layout: Layout) -> Layout:
    """Return the layout of the actor's observation, given that of an `add_critic_inputs` environment."""
    if layout.parts[0][0][:1] != (_ACTOR_KEY,):
        return layout
    return Layout(tuple((keys[1:], shape) for keys, shape in layout.parts if keys[0] == _ACTOR_KEY))


def drop_keys(observation: Any, keys: tuple[str, ...]) -> Any:
    """Return `observation` without the top-level entries `keys`, which need not be present."""
    if not (keys and isinstance(observation, Mapping)):
        return observation
    return {key: value for key, value in observation.items() if key not in keys}


def _check_privileged_keys(observation: Any, keys: tuple[str, ...]) -> None:
    available = sorted(observation) if isinstance(observation, Mapping) else []
    if not set(keys) < set(available):
        raise InputError(
            f"privileged_keys must be some but not all keys of a dict observation; got {list(keys)} for an"
            f" observation with the keys {available}"
        )
