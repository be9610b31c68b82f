"""An adapter for MuJoCo Playground, with gravity, friction, mass and actuator strength as context axes."""

import copy
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from mbtl_jax.envs import robots
from mbtl_jax.envs.base import Context
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch
from mbtl_jax.errors import InputError, make_unknown_name_error

# With the armature scaled too, the mass matrix is proportional to `mass`. The constants that MuJoCo derives
# from that matrix then scale exactly, and need not be recomputed.
_PLAYGROUND_FIELDS = robots.ScaledFields(mass=("dof_armature", "tendon_armature", "stat.meaninertia"))
# Playground's robots copy these from the model at construction, to convert a random kick to a force.
_CACHED_MASSES = ("_torso_mass", "_cube_mass")


def from_playground(
    env: Any,
    *,
    config_overrides: Mapping[str, Any] | None = None,
    horizon: int | None = None,
    action_repeat: int | None = None,
    reset_interval: int = 1,
    privileged_keys: Sequence[str] | None = None,
) -> DrawableEnvironment:
    """Adapt a MuJoCo Playground environment. Requires the extra `playground`.

    Args:
        env: A registered name, or an `MjxEnv` without wrappers whose model has `impl="jax"`.
        config_overrides: Changes to the default config by flattened key, if `env` is a name.
        horizon: The time limit, in Playground steps. By default the config's `episode_length`.
        action_repeat: The number of Playground steps for which each action is applied. Their rewards are
            summed. By default the config's `action_repeat`.
        reset_interval: See `Environment`.
        privileged_keys: The entries of a dict observation that only a critic may read. By default all whose
            key contains "privileged".

    Returns:
        An environment with Playground's own observations, and the axes `gravity`, `friction`, `mass` and
        `strength`. Each axis multiplies the model's own values, and is 1 by default.
    """
    playground = _import_playground()
    arguments = {"episode_length": horizon, "action_repeat": action_repeat}
    timing = {name: value for name, value in arguments.items() if value is not None}
    if isinstance(env, str):  # Some environments read the timing from their config.
        env = _load_registered_env(playground.registry, env, {**(config_overrides or {}), **timing})
    elif config_overrides:
        raise InputError("config_overrides requires a registered name; pass them to the constructor of env")
    _check_env(playground, env)
    timing = {"action_repeat": 1, **env._config, **timing}
    if "episode_length" not in timing:
        raise InputError(f"the config of {type(env).__name__} has no episode_length; pass horizon")
    robots.check_action_repeat(timing["episode_length"], timing["action_repeat"])
    adapted = robots.make_environment(
        env,
        lambda context: _apply_context(env, context),
        lambda observation: observation,
        lambda state, context: _compute_sketch(env.mj_model, state.data),
        horizon=timing["episode_length"],
        action_repeat=timing["action_repeat"],
        reset_interval=reset_interval,
        privileged_keys=_resolve_privileged_keys(env, privileged_keys),
    )
    # Playground keeps the key in its state. As uint32 data, it can be selected and saved like any array.
    reset = jax.jit(lambda key, context: adapted.reset(jax.random.key_data(key), context))
    # Tracing MJX takes seconds. Under `jit`, all programs of a run share one trace.
    return replace(adapted, reset=reset, step=jax.jit(adapted.step))


def _import_playground() -> Any:
    """Return the module `mujoco_playground`, or raise `InputError` if it is not installed."""
    try:
        with robots.suppress_output():
            import mujoco_playground
    except ModuleNotFoundError as error:
        raise InputError(f"from_playground needs `pip install 'mbtl_jax[playground]'`: {error}") from error
    return mujoco_playground


def _load_registered_env(registry: Any, name: str, overrides: Mapping[str, Any]) -> Any:
    """Load the environment `name` on MJX's JAX implementation, with `overrides` applied to its config."""
    try:
        config = registry.get_default_config(name).lock()
    except ValueError:
        raise make_unknown_name_error("Playground environment", name, registry.ALL_ENVS) from None
    try:
        # Applied here, since `MjxEnv` reads some settings before it applies its own overrides.
        config.update_from_flattened_dict({"impl": "jax"} if "impl" in config else {})
        config.update_from_flattened_dict(overrides)
    except (KeyError, TypeError) as error:
        cause = str(error.args[0]).splitlines()[0]
        raise InputError(f"invalid config_overrides for {name}: {cause}") from None
    if config.get("vision") or config.get("impl", "jax") != "jax":
        raise InputError(f"{name} must have impl='jax' and vision=False, since MuJoCo Warp is not supported")
    try:
        with robots.suppress_output(), robots.suppress_mujoco_log():
            return registry.load(name, config)
    except (subprocess.CalledProcessError, OSError) as error:
        raise InputError(
            f"Playground could not fetch the MuJoCo Menagerie model of {name}: {error}"
        ) from error


def _check_env(playground: Any, env: Any) -> None:
    """Raise `InputError` unless `env` is an unwrapped JAX `MjxEnv` whose model can be replaced."""
    name = type(env).__name__
    if not isinstance(env, playground.MjxEnv) or env.unwrapped is not env:
        raise InputError(f"expected a name or a mujoco_playground.MjxEnv without wrappers, not {name}")
    if vars(env).get("_mjx_model", ()) is not env.mjx_model:
        raise InputError(f"{name}.mjx_model must return the attribute `_mjx_model`, which the axes replace")
    # Warp shares contact buffers between environments, so one episode cannot be reset on its own.
    if env.mjx_model.impl.value != "jax":
        raise InputError(f"the model of {name} must have impl='jax', not {env.mjx_model.impl.value!r}")


def _resolve_privileged_keys(env: Any, keys: Sequence[str] | None) -> tuple[str, ...]:
    """Validate `keys` against the observation of `env`. By default, select those containing "privileged"."""
    sizes = env.observation_size
    available = list(sizes) if isinstance(sizes, Mapping) else []
    selected = [key for key in available if "privileged" in key] if keys is None else keys
    if selected and not set(selected) < set(available):
        raise InputError(
            f"privileged_keys must be some but not all of the observation keys {available}, not {selected!r}"
        )
    return tuple(selected)


def _apply_context(env: Any, context: Context) -> Any:
    """Return a shallow copy of `env` whose model and cached masses are scaled by `context`."""
    robot = copy.copy(env)
    robot._mjx_model = robots.scale_model(env.mjx_model, _PLAYGROUND_FIELDS, **context)
    for name, value in vars(env).items():
        if name in _CACHED_MASSES:
            setattr(robot, name, value * context["mass"])
        elif isinstance(value, MethodType) and value.__self__ is env:  # It would read the unscaled model.
            setattr(robot, name, MethodType(value.__func__, robot))
    return robot


def _compute_sketch(model: Any, data: Any) -> Sketch:
    """Return the side view of the MuJoCo `model` in the `mjx.Data` state `data`."""
    is_moving, corners, radii = robots.compute_geom_hulls(model)
    offsets = jnp.einsum("gij,gcj->gci", data.geom_xmat[is_moving], corners)
    return robots.project_to_sketch(data.geom_xpos[is_moving, None] + offsets, radii)
