"""An adapter for Brax robots, with gravity, friction, mass and actuator strength as context axes."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from mbtl_jax.envs import robots
from mbtl_jax.envs.base import Context
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch
from mbtl_jax.errors import InputError, make_unknown_name_error

with robots.suppress_output():
    from brax import envs as brax_envs
    from brax.base import Transform

BACKENDS = ("spring", "positional", "generalized", "mjx")
# Brax's own back ends read these copies of the MJX model's fields.
_BRAX_FIELDS = robots.ScaledFields(
    gravity=("gravity",),
    mass=("link.inertia.mass", "link.inertia.i"),
    inverse_mass=("link.invweight", "dof.invweight"),
    strength=("actuator.gain", "actuator.bias_q", "actuator.bias_qd"),
    force_limits=("actuator.force_range",),
)


def from_brax(
    env: Any,
    *,
    backend: str = "spring",
    horizon: int = 1000,
    action_repeat: int = 1,
    reset_interval: int = 1,
    observation_keys: Sequence[str] | None = None,
) -> DrawableEnvironment:
    """Adapt a Brax environment.

    Args:
        env: A registered name, or a `brax.envs.PipelineEnv` without wrappers.
        backend: The physics back end, if `env` is a name.
        horizon: The time limit, in Brax steps.
        action_repeat: The number of Brax steps for which each action is applied. Their rewards are summed.
        reset_interval: See `Environment`.
        observation_keys: The entries of a dict observation that the policy reads. By default all whose key
            does not contain "privileged". They are flattened and concatenated in sorted order.

    Returns:
        An environment with the axes `gravity`, `friction`, `mass` and `strength`. Each multiplies the model's
        own values, and is 1 by default.
    """
    robots.check_action_repeat(horizon, action_repeat)
    if isinstance(env, str):
        if env not in brax_envs._envs:
            raise make_unknown_name_error("Brax environment", env, brax_envs._envs)
        if backend not in BACKENDS:
            raise make_unknown_name_error("Brax back end", backend, BACKENDS)
        env = _make_registered_env(env, backend)
    if not isinstance(env, brax_envs.PipelineEnv):
        raise InputError(f"expected a brax.envs.PipelineEnv without wrappers, not {type(env).__name__}")
    if not hasattr(env, "sys"):
        raise InputError(f"Brax's {type(env).__name__} has no physics model for the axes to scale")
    if env.sys.enable_fluid:
        _check_fluid_forces(env)
    system = _apply_mass_exponents(env.sys) if env.backend in ("spring", "positional") else env.sys

    def apply_context(context: Context) -> Any:
        robot = copy.copy(env)
        robot.sys = robots.scale_model(system, _BRAX_FIELDS, **context)
        return robot

    return robots.make_environment(
        env,
        apply_context,
        partial(_flatten_observation, keys=observation_keys),
        lambda state, context: _compute_sketch(env.sys.mj_model, state.pipeline_state.x),
        horizon=horizon,
        action_repeat=action_repeat,
        reset_interval=reset_interval,
    )


def _flatten_observation(observation: Any, keys: Sequence[str] | None) -> Array:
    """Return the policy's input. Privileged entries are for a critic: a real robot cannot measure them."""
    available = list(observation) if isinstance(observation, Mapping) else []
    if keys is None and not available:
        return ravel_pytree(observation)[0]
    selected = [key for key in available if "privileged" not in key] if keys is None else keys
    if not selected or not set(selected) <= set(available):
        raise InputError(f"observation_keys must be one or more of the keys {available}, not {selected!r}")
    return ravel_pytree({key: observation[key] for key in selected})[0]


def _make_registered_env(name: str, backend: str) -> Any:
    """Return the Brax environment that is registered as `name`, on `backend`."""
    try:
        with robots.suppress_output(), robots.suppress_mujoco_log():
            return brax_envs.get_environment(name, backend=backend)
    except ValueError as error:  # Some robots do not support every back end.
        raise InputError(f"Brax cannot build {name!r} on {backend}: {error}") from None


def _check_fluid_forces(env: Any) -> None:
    """Raise `InputError` if Brax's fluid forces fail to trace. They use an argument that JAX has removed."""
    try:
        jax.eval_shape(lambda key: env.step(env.reset(key), jnp.zeros(env.action_size)), jax.random.key(0))
    except TypeError as error:
        raise InputError(f"Brax's fluid forces fail under jax {jax.__version__}: {error}") from None


def _apply_mass_exponents(system: Any) -> Any:
    """Return an equivalent `system` whose masses and inertias the back end uses unchanged.

    The spring and positional back ends raise them to a power that the model sets. It is 0 for the ant and the
    hopper, which would cancel the `mass` axis.
    """
    inertia = system.link.inertia
    return system.tree_replace(
        {
            "link.inertia.mass": inertia.mass ** (1 - system.spring_mass_scale),
            "link.inertia.i": inertia.i ** (1 - system.spring_inertia_scale),
            "spring_mass_scale": 0.0,
            "spring_inertia_scale": 0.0,
        }
    )


def _compute_sketch(model: Any, link_poses: Any) -> Sketch:
    """Return the side view of the MuJoCo `model` whose links have the world transforms `link_poses`."""
    is_moving, corners, radii = robots.compute_geom_hulls(model)

    def transform_corners(link_pose: Any, position: Array, rotation: Array, corners: Array) -> Array:
        geom_pose = link_pose.do(Transform(position, rotation))
        return jax.vmap(lambda corner: geom_pose.do(Transform.create(pos=corner)).pos)(corners)

    parent_poses = jax.tree.map(lambda leaf: leaf[model.geom_bodyid[is_moving] - 1], link_poses)
    points = jax.vmap(transform_corners)(
        parent_poses, model.geom_pos[is_moving], model.geom_quat[is_moving], jnp.asarray(corners)
    )
    return robots.project_to_sketch(points, radii)
