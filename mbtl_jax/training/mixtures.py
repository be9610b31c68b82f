"""Binding an algorithm's `env` and `context` arguments when it trains on a `Mixture`.

Each episode draws its own task, so no single `context` argument is correct. That is harmless if the
algorithm only forwards `context` to the environment. One that computes with it gets one task per update.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from mbtl_jax.envs.base import Context, Environment, State
from mbtl_jax.envs.jaxpr_analysis import find_used_arguments
from mbtl_jax.envs.wrappers import Mixture, bind_task, make_task_sampler
from mbtl_jax.errors import InputError
from mbtl_jax.training.devices import is_key

_TASK_STREAM = 2**31 - 1  # folded into the algorithm's key; no update has this index


class _MarkedState(NamedTuple):
    """An environment state that can be recognized inside a train state."""

    state: State


def init_on_task(env: Environment, algorithm: Any, key: Array, task: Context | Mixture, start: Any) -> Any:
    """Return the initial train state on `task`, from `algorithm.init`, or `restart` if `start` is given.

    Raises:
        InputError: If `task` is a mixture and the algorithm needs one task for longer than one update.
    """
    env, context = bind_task(env, task)

    def init_state(context: Context) -> Any:
        return (
            algorithm.init(env, key, context)
            if start is None
            else algorithm.restart(env, start, key, context)
        )

    if not isinstance(task, Mixture) or _is_built_in(algorithm):
        return init_state(context)
    state = init_state(context := _make_placeholder_context(task))
    if axis := _find_used_axis(init_state, context):
        cause = "in `init` or `restart`"
    elif (axis := _find_axis_of_update(env, algorithm, state, context)) and _has_persistent_episodes(
        env, algorithm, context
    ):
        cause = "in `update`, and continues episodes across updates"
    else:
        return state
    raise InputError(
        f"{type(algorithm).__name__} reads the axis {axis!r} {cause}, but in a generalist or a Mixture each"
        " episode draws a task; read `env.get_episode_context(env_state, context)` instead of `context`"
    )


def bind_update(
    env: Environment, algorithm: Any, task: Context | Mixture, state: Any
) -> Callable[[Any, Array], Any]:
    """Return `algorithm.update` on `task` as a function of the train state and the update index."""
    bound_env, context = bind_task(env, task)
    if isinstance(task, Mixture) and not _is_built_in(algorithm):
        context, draw_task = _make_placeholder_context(task), make_task_sampler(task)
        if _find_axis_of_update(bound_env, algorithm, state, context):
            return lambda state, update_index: algorithm.update(
                env, state, draw_task(_derive_key(state, update_index)), update_index
            )
    return lambda state, update_index: algorithm.update(bound_env, state, context, update_index)


def _is_built_in(algorithm: Any) -> bool:
    """Return whether `algorithm` is the library's. Those read no axis, so they skip the analysis."""
    methods = (algorithm.init, algorithm.restart, algorithm.update)
    return all(method.__module__.startswith("mbtl_jax.") for method in methods)


def _make_placeholder_context(mixture: Mixture) -> Context:
    """Return a context with the axes of `mixture`, for code that does not use their values."""
    return dict.fromkeys(mixture.contexts, np.float32(np.nan))


def _find_used_axis(function: Callable[[Context], Any], context: Context) -> str | None:
    """Return an axis that `function` computes with. An environment bound to a mixture uses none."""
    return next(
        (name for name, is_used in find_used_arguments(function, context)[0].items() if is_used), None
    )


def _find_axis_of_update(env: Environment, algorithm: Any, state: Any, context: Context) -> str | None:
    def run_update(context: Context) -> Any:
        return jax.jit(partial(algorithm.update, env))(state, context, np.int32(0))

    return _find_used_axis(run_update, context)


def _has_persistent_episodes(env: Environment, algorithm: Any, context: Context) -> bool:
    """Return whether the train state holds a state of `env`."""

    def reset_marked(key: Array, context: Context) -> Any:
        state, observation = env.reset(key, context)
        return _MarkedState(state), observation

    def step_marked(key: Array, marked: _MarkedState, action: Array, context: Context) -> Any:
        state, outcome = env.step(key, marked.state, action, context)
        return _MarkedState(state), outcome

    def unmark_argument(function: Any) -> Any:
        return function and (lambda marked, *arguments: function(marked.state, *arguments))

    def is_marked(node: Any) -> bool:
        return isinstance(node, _MarkedState)

    marked_env = replace(
        env,
        reset=reset_marked,
        step=step_marked,
        score=unmark_argument(env.score),
        _get_drawn_axes=unmark_argument(env._get_drawn_axes),
    )
    state = jax.eval_shape(lambda: algorithm.init(marked_env, jax.random.key(0), context))
    return any(map(is_marked, jax.tree.leaves(state, is_leaf=is_marked)))


def _derive_key(state: Any, update_index: Array) -> Array:
    """Return the key of an update's task, derived from the train state's first key if it has one."""
    key = next(filter(is_key, jax.tree.leaves(state)), jax.random.key(0)).ravel()[0]
    return jax.random.fold_in(jax.random.fold_in(key, _TASK_STREAM), update_index)
