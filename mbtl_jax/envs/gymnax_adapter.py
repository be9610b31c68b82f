"""An adapter for gymnax environments, whose parameters become context axes."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl
from jax import Array
from jax.flatten_util import ravel_pytree

from mbtl_jax.envs.action_bounds import rescale_action, trace_action_bounds
from mbtl_jax.envs.base import MAX_HORIZON, Context, Environment, Outcome, State
from mbtl_jax.envs.jaxpr_analysis import find_used_arguments, select_traceable
from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete
from mbtl_jax.errors import InputError, make_unknown_name_error

DerivedParameters = Mapping[str, Callable[[Any], Any]]

# gymnax stores these as parameters and never recomputes them, so `masscart` alone has no effect.
_CARTPOLE_DERIVED: DerivedParameters = {
    "total_mass": lambda params: params.masscart + params.masspole,
    "polemass_length": lambda params: params.masspole * params.length,
}
_CARTPOLE_PARAMETERS = {"masscart", "masspole", "length", *_CARTPOLE_DERIVED}
_TIME_LIMIT_FIELD = "max_steps_in_episode"


class _Truncation(NamedTuple):
    """The result of analysing an environment's `is_truncated`."""

    horizon: float
    parameters: tuple[str, ...] = ()  # those that set the horizon, and so cannot be axes
    depends_on_state: bool = False  # on a field other than `time`


def from_gymnax(
    env: Any,
    *,
    params: Any = None,
    derived: DerivedParameters | None = None,
    reset_interval: int = 1,
    flatten: bool = True,
) -> Environment:
    """Adapt a gymnax environment. Each scalar parameter except the time limit can be an axis.

    Args:
        env: A registered name, or a gymnax environment, optionally inside gymnax's own wrappers.
        params: The environment's parameters; by default `env.default_params`.
        derived: For each parameter that is computed from others, a function of the parameters. CartPole's
            are built in.
        reset_interval: See `Environment`.
        flatten: Whether to flatten observations to vectors. A convolutional network needs False.

    Returns:
        The contextual environment.

    >>> sorted(from_gymnax("Pendulum-v1").defaults)
    ['dt', 'g', 'l', 'm', 'max_speed', 'max_torque']
    """
    env = _remove_redundant_wrappers(_make_registered_env(env) if isinstance(env, str) else env)
    base_params = env.default_params if params is None else params
    if not isinstance(base_params, type(env.default_params)):
        raise InputError(
            f"params must have the type of `default_params` of {env.name}, not {type(base_params).__name__}"
        )
    # Detected by its parameters, since a subclass or a copy of CartPole may have any name.
    is_cartpole = _get_scalar_types(base_params).keys() >= _CARTPOLE_PARAMETERS
    formulas = {**(_CARTPOLE_DERIVED if is_cartpole else {}), **(derived or {})}
    types = {
        name: kind
        for name, kind in _get_scalar_types(base_params).items()
        if name not in (*formulas, _TIME_LIMIT_FIELD)
    }
    space = env.action_space(base_params)
    actions = _convert_action_space(space)
    is_wrapped = isinstance(env, purerl.GymnaxWrapper)

    def make_params(context: Context) -> Any:
        for name in context.keys() - types.keys():
            raise make_unknown_name_error(f"parameter of {env.name}", name, types or ["none"])
        params = base_params.replace(
            **{name: _cast_parameter(types[name], value) for name, value in context.items()}
        )
        # A formula may read the result of another, so each one in `derived` can need one more pass.
        for _ in range(len(derived or {}) + is_cartpole):
            params = params.replace(
                **{
                    name: formula(params.replace(**{name: getattr(base_params, name)}))
                    for name, formula in formulas.items()
                }
            )
        return params

    def compute_bounds(context: Context) -> tuple[Any, Any]:
        task_space = env.action_space(make_params(context))
        return jnp.asarray(task_space.low), jnp.asarray(task_space.high)

    defaults = {name: kind(getattr(base_params, name)) for name, kind in types.items()}
    truncation = _analyze_truncation(_unwrap(env), make_params, defaults)
    for name in truncation.parameters:
        del types[name], defaults[name]
    is_rescaled = isinstance(actions, Box) and np.isfinite([actions.low, actions.high]).all()
    if is_rescaled and isinstance(actions, Box):
        actions = dataclasses.replace(
            actions, bounds=trace_action_bounds(compute_bounds, defaults, space.shape)
        )

    def format_observation(observation: Any) -> Any:
        return ravel_pytree(observation)[0] if flatten else observation

    def reset(key: Array, context: Context) -> tuple[State, Array]:
        observation, state = (env.reset if is_wrapped else env.reset_env)(key, make_params(context))
        return state, format_observation(observation)

    def step(key: Array, state: State, action: Array, context: Context) -> tuple[State, Outcome]:
        params, action = make_params(context), jnp.reshape(action, space.shape)
        if is_rescaled:  # An axis may change the bounds, while the policy's box is fixed.
            task_space = env.action_space(params)
            action = rescale_action(action, space.low, space.high, task_space.low, task_space.high)
        previous_state = state
        if is_wrapped:  # A wrapper only has the auto-resetting `step`, which reports the final observation.
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            observation = info["final_observation"]
        else:
            observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        if truncation.depends_on_state:
            # The time limit is handled by `horizon`, where PPO bootstraps. An earlier truncation terminates.
            if not is_wrapped:
                truncated = env.is_truncated(state, params.replace(**{_TIME_LIMIT_FIELD: MAX_HORIZON + 1}))
            is_early = _get_time(previous_state) + 1 < truncation.horizon
            terminated = jnp.logical_or(terminated, jnp.logical_and(truncated, is_early))
        return state, Outcome(
            format_observation(observation), jnp.reshape(reward, ()), jnp.reshape(terminated, ())
        )

    limit = float(truncation.horizon)
    return Environment(
        reset,
        step,
        actions,
        int(limit) if limit.is_integer() else limit,  # type: ignore[arg-type]
        defaults,
        reset_interval,
        limits={name: (0, 1) for name, kind in types.items() if kind is bool},
        whole=tuple(name for name, kind in types.items() if kind is not float),
    )


def _make_registered_env(name: str) -> Any:
    """Return the gymnax environment that is registered as `name`."""
    if name not in gymnax.registered_envs:
        raise make_unknown_name_error("gymnax environment", name, gymnax.registered_envs)
    try:
        return gymnax.make(name)[0]
    except OSError as error:
        raise InputError(f"gymnax could not fetch the data of {name}: {error}") from error


def _remove_redundant_wrappers(env: Any) -> Any:
    """Remove the outer logging and flattening wrappers, which the adapter replaces.

    Raise `InputError` for a custom `reset` or `step`, which the adapter would bypass.
    """
    while type(env) in (purerl.LogWrapper, purerl.FlattenObservationWrapper):
        env = env._env
    env_type = type(inner := _unwrap(env))
    if not isinstance(inner, environment.Environment) or any(
        not getattr(env_type, name).__module__.startswith("gymnax.") for name in ("reset", "step")
    ):
        raise InputError(
            f"{env_type.__name__} is not a gymnax environment or wrapper with gymnax's `reset` and `step`;"
            " move its logic into `reset_env` and `step_env`, or wrap the `mbtl.Environment` instead"
        )
    return env


def _unwrap(env: Any) -> Any:
    """Return the environment inside all of gymnax's wrappers."""
    while type(env).__module__ == purerl.__name__:
        env = env._env
    return env


def _get_time(state: State) -> Any:
    """Return the step count inside gymnax's wrapper states, or 0 if the state has no field `time`."""
    while type(state).__module__ == purerl.__name__:
        state = state.env_state
    return getattr(state, "time", 0)


def _analyze_truncation(env: Any, make_params: Callable[[Context], Any], defaults: Context) -> _Truncation:
    """Derive the horizon from `env.is_truncated`, which a subclass may override."""
    params = make_params({})
    limit = getattr(params, _TIME_LIMIT_FIELD)
    if getattr(env.is_truncated, "__func__", None) is environment.Environment.is_truncated:
        return _Truncation(limit)
    start = jax.jit(lambda key: env.reset_env(key, params)[1])(jax.random.key(0))
    if not hasattr(start, "time"):
        return _Truncation(limit, depends_on_state=True)

    def is_truncated(time: Any, state: State, context: Context) -> Array:
        return jnp.reshape(env.is_truncated(state.replace(time=time), make_params(context)), ()).astype(bool)

    first_time = jax.lax.while_loop(
        lambda time: ~is_truncated(time, start, {}) & (time <= MAX_HORIZON), lambda time: time + 1, 1
    )
    horizon = int(first_time) if first_time <= MAX_HORIZON else limit
    traced = select_traceable(partial(is_truncated, 1, start), defaults)
    _, uses_state, uses_parameter = find_used_arguments(is_truncated, 1, start, traced)
    if any(jax.tree.leaves(uses_state)):  # An episode from another initial state may last longer.
        return _Truncation(max(horizon, limit) if limit <= MAX_HORIZON else horizon, depends_on_state=True)
    return _Truncation(horizon, tuple(name for name in defaults if uses_parameter.get(name, True)))


def _get_scalar_types(params: Any) -> dict[str, type]:
    """Return float, int or bool for each scalar in `params`. A `float` annotation overrides an int value."""
    types = {"f": float, "i": int, "u": int, "b": bool}
    values = {field: np.asarray(getattr(params, field.name)) for field in dataclasses.fields(params)}
    return {
        field.name: float if field.type in (float, "float") else types[value.dtype.kind]
        for field, value in values.items()
        if value.ndim == 0 and value.dtype.kind in types
    }


def _cast_parameter(kind: type, value: Any) -> Any:
    """Cast `value` to the type `kind` (float, int or bool) that gymnax expects."""
    return (
        value
        if kind is float or type(value) is kind
        else jnp.asarray(value, jnp.int32 if kind is int else bool)
    )


def _convert_action_space(space: Any) -> ActionSpace:
    """Convert a gymnax action space. A `Box` is flattened."""
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        low, high = (tuple(np.broadcast_to(bound, space.shape).ravel()) for bound in (space.low, space.high))
        return Box(low, high)
    raise InputError(f"gymnax action space {type(space).__name__} is neither Discrete nor Box")
