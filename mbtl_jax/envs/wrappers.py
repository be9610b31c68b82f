"""Environment wrappers: one adds the context to the observation, and one samples a task per episode."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.base import Agents, Context, Environment, Observation, Outcome, State
from mbtl_jax.errors import InputError
from mbtl_jax.tasks.sets import Tasks


class Mixture(NamedTuple):
    """A distribution over tasks, from which each episode samples one. Training accepts it as a context.

    Both fields are traced, so other tasks or weights of the same shape cause no recompilation.
    """

    contexts: Context  # axis name -> [N]
    weights: Any  # [N], non-negative; they need not sum to 1


def showing_context(env: Environment, tasks: Tasks) -> Environment:
    """Wrap an environment so that each observation includes the context.

    Args:
        env: The environment.
        tasks: The tasks that define the scaling. Each of their coordinates is mapped to [-1, 1].

    Returns:
        An environment whose vector observations have the scaled context appended. Any other observation
        becomes `{"observation": ..., "context": ...}`, with the `privileged_keys` still at the top level.
    """
    return _add_context_input(env, tasks.canonical)


# Compiled programs are cached by the environment's identity, so equal arguments must return the same object.
@lru_cache(maxsize=16)
def _add_context_input(env: Environment, tasks: Tasks) -> Environment:
    """Implement `showing_context` for canonical `tasks`."""
    if reserved_keys := {"observation", "context"}.intersection(env.privileged_keys):
        raise InputError(f"privileged_keys cannot include {sorted(reserved_keys)} if the context is observed")
    append = partial(append_context, privileged_keys=env.privileged_keys)

    def add_context(observation: Observation, context: Context) -> Observation:
        scaled_context = tasks.scale_contexts(jnp.stack([context[name] for name in tasks.names]))
        if isinstance(observation, Agents):
            extended = jax.vmap(append, (0, None))(observation.observation, scaled_context)
            return Agents(extended, observation.active)
        return append(observation, scaled_context)

    def reset(key: Array, context: Context) -> tuple[State, Observation]:
        state, observation = env.reset(key, context)
        return state, add_context(observation, context)

    def step(key: Array, state: State, action: Array, context: Context) -> tuple[State, Outcome]:
        state, (observation, reward, terminated) = env.step(key, state, action, context)
        return state, Outcome(add_context(observation, context), reward, terminated)

    evaluation = env.evaluation and showing_context(env.evaluation, tasks)
    return replace(env, reset=reset, step=step, evaluation=evaluation, _context_scale=tasks)


def append_context(observation: Any, scaled_context: Array, privileged_keys: Collection[str] = ()) -> Any:
    """Add a context to one observation.

    Args:
        observation: An array or a dict of arrays, without batch axes.
        scaled_context: [coordinates], from `Tasks.scale_contexts`.
        privileged_keys: The entries of a dict that stay at the top level, where training looks for them.

    Returns:
        The concatenation if `observation` is a vector, else `{"observation": ..., "context": ...}`.
    """
    if isinstance(observation, Mapping):
        privileged = {key: value for key, value in observation.items() if key in privileged_keys}
        others = {key: value for key, value in observation.items() if key not in privileged_keys}
        return {"observation": others, "context": scaled_context, **privileged}
    if jnp.ndim(observation) != 1:
        return {"observation": observation, "context": scaled_context}
    return jnp.concatenate([observation, scaled_context], dtype=jnp.float32)


def make_task_sampler(mixture: Mixture) -> Callable[[Array], Context]:
    """Return a function that maps a random key to the axes of one task sampled from `mixture`."""
    cumulative_weights = jnp.cumsum(jnp.asarray(mixture.weights, jnp.float32))

    def sample_task(key: Array) -> Context:
        # The threshold is above 0, so a task of weight 0 is never the first to reach it.
        threshold = cumulative_weights[-1] * (1 - jax.random.uniform(key, (), jnp.float32))
        index = jnp.searchsorted(cumulative_weights, threshold, method="scan_unrolled")
        return {name: jnp.asarray(column, jnp.float32)[index] for name, column in mixture.contexts.items()}

    return sample_task


def bind_task(env: Environment, task: Context | Mixture) -> tuple[Environment, Context]:
    """Prepare an environment for training on one task or on a mixture.

    Args:
        env: The environment.
        task: A context, or a `Mixture`.

    Returns:
        `env` and `task` for a context. For a mixture, a wrapper that samples a task at each reset and stores
        it in the state, and an empty context.
    """
    if not isinstance(task, Mixture):
        return env, task
    sample_task = make_task_sampler(task)

    def reset(key: Array, context: Context) -> tuple[State, Observation]:
        task_key, key = jax.random.split(key)
        axes = sample_task(task_key)
        state, observation = env.reset(key, env.context(**axes))
        return (state, axes), observation

    def step(key: Array, state: State, action: Array, context: Context) -> tuple[State, Outcome]:
        inner_state, axes = state
        inner_state, outcome = env.step(key, inner_state, action, env.context(**axes))
        return (inner_state, axes), outcome

    def compute_score(state: State, context: Context) -> Array:
        assert env.score is not None
        return env.score(state[0], env.context(**state[1]))

    functions: dict[str, Any] = {"reset": reset, "step": step, "score": env.score and compute_score}
    return replace(env, **functions, evaluation=None, _get_drawn_axes=lambda state: state[1]), {}
