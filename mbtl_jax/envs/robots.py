"""The context axes, the step and the side view that the Brax and MuJoCo Playground adapters share.

MuJoCo is imported only inside functions, so that importing an adapter's name does not load it.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.base import POSITIVE_LIMITS, Context, Observation, Outcome, State
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch
from mbtl_jax.envs.spaces import Box
from mbtl_jax.errors import InputError

AXES = ("gravity", "friction", "mass", "strength")  # each multiplies the model's own values
# MJX also limits the total actuator force on a joint or a tendon, if the flag is set.
_TOTAL_FORCE_LIMITS = {"jnt_actfrcrange": "jnt_actfrclimited", "tendon_actfrcrange": "tendon_actfrclimited"}


class ScaledFields(NamedTuple):
    """The attribute paths that `scale_model` scales in addition to its own, grouped by their factor."""

    gravity: tuple[str, ...] = ()
    mass: tuple[str, ...] = ()
    inverse_mass: tuple[str, ...] = ()
    strength: tuple[str, ...] = ()
    force_limits: tuple[str, ...] = ()  # scaled by `strength` where they are finite


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    """Discard stdout and warnings. The libraries print about optional packages, and warn for each model."""
    with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def suppress_mujoco_log() -> Iterator[None]:
    """Discard MuJoCo's warnings, which it would append to a log file in the working directory."""
    from mujoco import get_mju_user_warning, set_mju_user_warning

    previous_handler = get_mju_user_warning()
    set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        set_mju_user_warning(previous_handler)


def check_action_repeat(horizon: int, action_repeat: int) -> None:
    """Raise `InputError` unless `action_repeat` is a positive divisor of `horizon`."""
    if action_repeat < 1 or horizon % action_repeat:
        raise InputError(f"action_repeat must divide the horizon of {horizon}, and {action_repeat} does not")


def make_environment(
    robot: Any,
    apply_context: Callable[[Context], Any],
    convert_observation: Callable[[Any], Observation],
    sketch: Callable[[State, Context], Sketch],
    *,
    horizon: int,
    action_repeat: int,
    reset_interval: int,
    privileged_keys: tuple[str, ...] = (),
) -> DrawableEnvironment:
    """Build the contextual environment of a Brax or Playground robot.

    Args:
        robot: The library's environment, without wrappers. Its states have the fields `obs`, `reward`,
            `done`, `metrics` and `info`.
        apply_context: Maps a context to a copy of `robot` with a scaled model.
        convert_observation: Maps `state.obs` to the observation.
        sketch: See `DrawableEnvironment`.
        horizon: The time limit, in steps of `robot`.
        action_repeat: The number of those steps for which each action is applied.
        reset_interval: See `Environment`.
        privileged_keys: See `Environment`.

    Returns:
        An environment with the parameters `AXES` and actions in [-1, 1].
    """

    def reset(key: Array, context: Context) -> tuple[State, Observation]:
        state = apply_context(context).reset(key)
        return state, convert_observation(state.obs)

    def step(key: Array, state: State, action: Array, context: Context) -> tuple[State, Outcome]:
        scaled_robot = apply_context(context)

        def repeat_action(_: Array, current: State) -> State:
            # The libraries' `step` mutates the dicts of the state that it is given.
            state_copy = current.replace(metrics={**current.metrics}, info={**current.info})
            next_state = scaled_robot.step(state_copy, action)
            reward = current.reward + jnp.where(current.done > 0, 0, next_state.reward)
            next_state = next_state.replace(reward=reward, done=jnp.maximum(current.done, next_state.done))
            # With x64 on, `step` widens some dtypes of `reset`.
            return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), current, next_state)

        state = state.replace(reward=jnp.zeros((), float), done=jnp.zeros((), float))
        state = jax.lax.fori_loop(0, action_repeat, repeat_action, state)
        return state, Outcome(convert_observation(state.obs), state.reward, state.done > 0)

    return DrawableEnvironment(
        reset,
        step,
        Box((-1,) * robot.action_size, (1,) * robot.action_size),
        horizon // action_repeat,
        dict.fromkeys(AXES, 1.0),
        reset_interval,
        limits=dict.fromkeys(AXES, (0, math.inf)) | {"mass": POSITIVE_LIMITS},
        privileged_keys=privileged_keys,
        sketch=sketch,
        step_seconds=float(robot.dt) * action_repeat,
    )


def scale_model(
    model: Any, extra: ScaledFields, gravity: Array, friction: Array, mass: Array, strength: Array
) -> Any:
    """Apply a context to a physics model, including the constants that MuJoCo derives from the masses.

    Args:
        model: An `mjx.Model`, or a Brax `System`, which extends it.
        extra: Further fields to scale.
        gravity: The factor of the gravity vector.
        friction: The factor of all contact friction coefficients.
        mass: The factor of all masses and inertias.
        strength: The factor of all actuator forces and their limits.

    Returns:
        A scaled copy of `model`.
    """
    from mujoco import mjtBias, mjtGain

    total_limits = (path for path, flag in _TOTAL_FORCE_LIMITS.items() if getattr(model, flag).any())
    force_limits = [*extra.force_limits, "actuator_forcerange", *total_limits]
    inverse_masses = [*extra.inverse_mass, "body_invweight0", "dof_invweight0", "tendon_invweight0"]
    gain_mask = _mask_force_parameters(model.actuator_gaintype == mjtGain.mjGAIN_MUSCLE)
    bias_mask = _mask_force_parameters(model.actuator_biastype == mjtBias.mjBIAS_MUSCLE)
    factors = {
        **dict.fromkeys([*extra.gravity, "opt.gravity"], gravity),
        **dict.fromkeys(["geom_friction", "pair_friction"], friction),
        **dict.fromkeys([*extra.mass, "body_mass", "body_inertia", "body_subtreemass"], mass),
        **dict.fromkeys(inverse_masses, 1 / mass),
        # The gear is not scaled, because it also determines a servo's target position.
        **dict.fromkeys(extra.strength, strength),
        "actuator_gainprm": jnp.where(gain_mask, strength, 1),
        "actuator_biasprm": jnp.where(bias_mask, strength, 1),
        **{path: jnp.where(jnp.isinf(attrgetter(path)(model)), 1, strength) for path in force_limits},
    }
    return model.tree_replace({path: attrgetter(path)(model) * factor for path, factor in factors.items()})


def _mask_force_parameters(is_muscle: np.ndarray) -> np.ndarray:
    """Return [actuators, parameters], True where the force is linear in it. A muscle's others are lengths."""
    from mujoco import mjNGAIN

    columns = np.arange(mjNGAIN)
    return np.where(is_muscle[:, None], np.isin(columns, [2, 3]), columns < 3)


def compute_geom_hulls(model: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Approximate each moving geom by a rounded box: exactly for boxes and capsules, else a bounding sphere.

    Args:
        model: A `mujoco.MjModel`.

    Returns:
        The mask [geoms] of the moving geoms, their corners [moving, 8, 3] in the geom's frame, and their
        radii [moving].
    """
    from mujoco import mjtGeom

    is_moving = model.geom_bodyid > 0
    geom_type, size = model.geom_type[is_moving], model.geom_size[is_moving]
    is_box, is_capsule = geom_type == mjtGeom.mjGEOM_BOX, geom_type == mjtGeom.mjGEOM_CAPSULE
    half_extents = is_box[:, None] * size + np.outer(is_capsule * size[:, 1], [0, 0, 1])
    radii = np.select([is_box, is_capsule], [0, size[:, 0]], model.geom_rbound[is_moving])
    corners = half_extents[:, None] * np.array(list(itertools.product([-1, 1], repeat=3)))
    return is_moving, corners, radii


def project_to_sketch(points: Array, radii: np.ndarray) -> Sketch:
    """Project hulls with world `points` [parts, 8, 3] and `radii` along y, above a flat floor at z = 0."""
    floor = jnp.array([[-1e4, 0], [1e4, 0]])
    return Sketch(points[..., ::2], jnp.asarray(radii), floor, jnp.zeros((0, 2, 2)))
