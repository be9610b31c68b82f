"""The walker as a Brax `Env`, for use with Brax's wrappers and trainers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.base import Context
from mbtl_jax.envs.brax_adapter import brax_envs
from mbtl_jax.envs.walker import episode, sensors
from mbtl_jax.errors import make_unknown_name_error


class PipelineState(NamedTuple):
    """Brax's `pipeline_state`. It includes the context, so that one batch can contain different tasks."""

    walker: episode.WalkerState
    context: Context


class BipedalWalker(brax_envs.Env):
    """The walker with Brax's `reset` and `step`.

    Args:
        **context: Values of `gravity` (default 10), `scale` (30) and `friction` (2.5). They may be traced.
    """

    observation_size = sensors.OBSERVATION_SIZE
    action_size = 4
    backend = "mbtl_jax"

    def __init__(self, **context: float | Array):
        for name in context.keys() - episode.DEFAULT_CONTEXT.keys():
            raise make_unknown_name_error("axis", name, episode.DEFAULT_CONTEXT)
        self._context = {**episode.DEFAULT_CONTEXT, **context}

    def reset(self, rng: Array) -> brax_envs.State:
        """Return an initial state in this instance's context, with terrain sampled from the key `rng`."""
        context = {name: jnp.asarray(value, jnp.float32) for name, value in self._context.items()}
        walker, observation = episode.reset(rng, context)
        return brax_envs.State(PipelineState(walker, context), observation, jnp.float32(0), jnp.float32(0))

    def step(self, state: brax_envs.State, action: Array) -> brax_envs.State:
        """Return the state after `action` [4], using the context stored in `state.pipeline_state`."""
        walker, context = state.pipeline_state
        walker, (observation, reward, terminated) = episode.step(None, walker, action, context)
        done = terminated.astype(jnp.float32)
        return state.replace(
            pipeline_state=PipelineState(walker, context), obs=observation, reward=reward, done=done
        )
