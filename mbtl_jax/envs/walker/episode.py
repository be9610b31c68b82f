"""The walker environment: reach the end of the terrain without the hull touching the ground."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.base import POSITIVE_LIMITS, Context, Outcome
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch
from mbtl_jax.envs.spaces import Box
from mbtl_jax.envs.walker import contacts, dynamics, robot, sensors, terrain
from mbtl_jax.envs.walker.arrays import compile_as_single_kernel, make_unbatched_function, transpose_leaves
from mbtl_jax.envs.walker.dynamics import Motion
from mbtl_jax.envs.walker.robot import HULL, X
from mbtl_jax.envs.walker.sensors import ContactSensors
from mbtl_jax.kernels import dispatch

DEFAULT_CONTEXT = {"gravity": 10.0, "scale": 30.0, "friction": 2.5}
HORIZON = 1600
KERNEL_TOLERANCE = 1e-3
_CHECK_ENV_COUNT = 200  # two kernel blocks, the second incomplete

# Gymnasium creates the robot with its joints separated. This is the pose after Box2D has closed them.
START_POSE = np.array([4.629, terrain.BASE_HEIGHT + 2.394, -0.005, 0.380, -0.505, 0.383, -0.501], np.float32)
_MAX_START_FORCE = 5.0  # N, horizontal, applied for one step

# The corners of a thigh or shin, in units of its (width, length). One is repeated to match the hull's five.
_LEG_OUTLINE = np.array([(-0.5, 0), (0.5, 0), (0.5, 1), (-0.5, 1), (-0.5, 0)])


class WalkerState(NamedTuple):
    """The state of one episode. The field names, nested ones included, are keys in saved train states."""

    motion: Motion  # without the `envs` axis
    touch: ContactSensors  # without the `envs` axis
    ground: Array  # [terrain.POINT_COUNT] terrain heights
    standing: Array  # the reward's shaping potential: forward progress minus hull tilt


def reset(key: Array, context: Context) -> tuple[WalkerState, Array]:
    """Start an episode.

    Args:
        key: Samples the terrain and the initial horizontal force.
        context: A value for each axis of `DEFAULT_CONTEXT`.

    Returns:
        The initial state and observation.
    """
    terrain_key, force_key = jax.random.split(key)
    scale = jnp.asarray(context["scale"], jnp.float32)
    force = jax.random.uniform(force_key, (), jnp.float32, -_MAX_START_FORCE, _MAX_START_FORCE)
    speed = force * dynamics.DT / (robot.compute_hull_mass(scale) + float(robot.LEG_MASSES.sum()))
    velocity = jnp.zeros(7, jnp.float32).at[X].set(speed)
    return init_state(START_POSE, velocity, terrain.generate_heights(terrain_key, scale), context)


def init_state(
    pose: Array | np.ndarray, velocity: Array, heights: Array, context: Context
) -> tuple[WalkerState, Array]:
    """Create a state with zero impulses and cleared contact sensors.

    Args:
        pose: [7] generalized coordinates, as `robot` defines them.
        velocity: [7] their rates.
        heights: [terrain.POINT_COUNT] terrain heights.
        context: A value for each axis of `DEFAULT_CONTEXT`.

    Returns:
        The state and its observation.
    """
    pose, velocity, heights, scale = _to_float32(pose, velocity, heights, context["scale"])
    observation, potential = _compute_observation_and_potential(pose, velocity, heights, scale)
    motion = Motion(pose, velocity, jnp.zeros(dynamics.CONSTRAINT_COUNT, jnp.float32))
    contact_sensors = ContactSensors(jnp.full(4, contacts.NO_EDGE, jnp.int32), jnp.zeros(2, bool))
    return WalkerState(motion, contact_sensors, heights, potential), observation


def step(
    key: Array | None, state: WalkerState, action: Array, context: Context, fall_reward: float = -100.0
) -> tuple[WalkerState, Outcome]:
    """Advance the episode by 0.02 s.

    Args:
        key: Unused, since the dynamics are deterministic.
        state: The current state.
        action: [4] motor commands for hip 0, knee 0, hip 1 and knee 1. They are clipped to [-1, 1].
        context: A value for each axis of `DEFAULT_CONTEXT`.
        fall_reward: The reward of a step in which the hull touches the terrain or moves to x < 0.

    Returns:
        The next state, and its observation, reward and termination flag.
    """
    action, *parameters = _to_float32(
        jnp.clip(action, -1, 1), *(context[name] for name in DEFAULT_CONTEXT), fall_reward
    )
    if dispatch.is_available() and check_step_kernel().result():
        results = jax.lax.platform_dependent(
            state, action, *parameters, cuda=_step_in_kernel, default=_step_in_xla
        )
    else:
        results = _step_in_xla(state, action, *parameters)
    motion, contact_sensors, potential, outcome = results
    return WalkerState(motion, contact_sensors, state.ground, potential), outcome


def build_sketch(state: WalkerState, context: Context) -> Sketch:
    """Return the outlines of the bodies, the terrain and the lidar rays of `state`, for an animation."""
    scale = jnp.asarray(context["scale"], jnp.float32)
    frames = robot.compute_frames(state.motion.pose[:, None], scale[None])
    links = jnp.hstack(robot.compute_links(frames))  # [7, 2]
    x_axes = jnp.hstack([frames.cos, frames.sin])  # [7, 2]

    outlines = [jnp.hstack(robot.transform_hull_points(frames, robot.HULL_OUTLINE))]
    for thigh in (3, 5):
        joint = state.motion.pose[:2] + links[HULL]
        for body, width in ((thigh, robot.THIGH_WIDTH), (thigh + 1, robot.SHIN_WIDTH)):
            basis = jnp.stack([width * x_axes[body], links[body]])
            outlines.append(joint[None] + jnp.asarray(_LEG_OUTLINE) @ basis)
            joint += links[body]

    origin = robot.compute_hull_origin(frames)
    distances = sensors.LIDAR_RANGE * sensors.cast_lidar_rays(origin, state.ground[None])
    offsets = distances * np.stack([np.sin(sensors.LIDAR_ANGLES), -np.cos(sensors.LIDAR_ANGLES)], axis=1)
    rays = jnp.hstack(origin)[None, None] + jnp.stack([0 * offsets, offsets], axis=1)
    ground = jnp.stack([terrain.SPACING * jnp.arange(terrain.POINT_COUNT), state.ground], axis=1)
    return Sketch(jnp.stack(outlines), jnp.zeros(len(outlines)), ground, rays)


@make_unbatched_function
def _compute_observation_and_potential(
    pose: Array, velocity: Array, heights: Array, scale: Array
) -> tuple[Array, Array]:
    frames = robot.compute_frames(pose.T, scale)
    observation = sensors.compute_observation(frames, velocity.T, jnp.zeros((2, len(pose)), bool), heights)
    return observation.T, _compute_potential(frames)


@compile_as_single_kernel
def _step(
    state: WalkerState, action: Array, gravity: Array, scale: Array, friction: Array, fall_reward: Array
) -> tuple[Motion, ContactSensors, Array, Outcome]:
    """Step a batch of environments. Arguments and results have a leading `envs` axis."""
    motion, edges = dynamics.step_physics(
        transpose_leaves(state.motion), transpose_leaves(action), state.ground, gravity, scale, friction
    )
    frames = robot.compute_frames(motion.pose, scale)
    contact_sensors = sensors.update_contact_flags(transpose_leaves(state.touch), edges)
    observation = sensors.compute_observation(frames, motion.velocity, contact_sensors.flags, state.ground)

    x = robot.compute_hull_origin(frames).x
    has_fallen = contacts.has_hull_contact(frames, state.ground) | (x < 0)
    potential = _compute_potential(frames)
    reward = jnp.where(has_fallen, fall_reward, potential - state.standing - 0.028 * sum(jnp.abs(action.T)))
    return (
        transpose_leaves(motion),
        transpose_leaves(contact_sensors),
        potential,
        Outcome(observation.T, reward, has_fallen | (x > terrain.FINISH_X)),
    )


def _run_step_kernel(*args: Any) -> Any:
    """Compute `_step` in one GPU kernel."""
    from mbtl_jax.kernels import lanes  # Importing Mosaic GPU takes a second.

    def step_transposed(*transposed_args: Any) -> Any:
        return transpose_leaves(_step(*transpose_leaves(transposed_args)))

    return transpose_leaves(lanes.map_envs(step_transposed, *transpose_leaves(args)))


_step_in_xla, _step_in_kernel = make_unbatched_function(_step), make_unbatched_function(_run_step_kernel)


@dispatch.cache_check
def check_step_kernel() -> bool:
    """Return whether the GPU kernel matches the XLA step on random states, within `KERNEL_TOLERANCE`."""
    rng = np.random.default_rng(0)

    def sample_normal(mean: Any, std: float, *shape: int) -> Any:
        return rng.normal(mean, std, (_CHECK_ENV_COUNT, *shape)).astype(np.float32)

    motion = Motion(
        pose=sample_normal(START_POSE, 0.2, 7),
        velocity=sample_normal(0, 0.5, 7),
        impulses=sample_normal(0, 0.1, dynamics.CONSTRAINT_COUNT),
    )
    edges: Any = np.full((_CHECK_ENV_COUNT, 4), contacts.NO_EDGE, np.int32)
    state = WalkerState(
        motion,
        touch=ContactSensors(edges, sample_normal(0, 1, 2) > 0),
        ground=sample_normal(terrain.BASE_HEIGHT, 0.1, terrain.POINT_COUNT),
        standing=sample_normal(20, 1),
    )
    action = sample_normal(0, 0.5, 4)
    gravity, scale, friction = sample_normal(10, 1), sample_normal(30, 3), sample_normal(2.5, 0.3)
    fall_reward = sample_normal(-100, 1)
    args = state, action, gravity, scale, friction, fall_reward
    return dispatch.verify_kernel("step", _run_step_kernel, _step, args, KERNEL_TOLERANCE)


def _compute_potential(frames: robot.Frames) -> Array:
    """Return Gymnasium's shaping potential [envs]. Its change over a step is the reward for progress."""
    return 130 * robot.compute_hull_origin(frames).x / frames.scale - 5 * jnp.abs(frames.pose[HULL])


def _to_float32(*values: Array | np.ndarray | float) -> list[Array]:
    return [jnp.asarray(value, jnp.float32) for value in values]


WALKER = DrawableEnvironment(
    reset,
    step,
    Box((-1,) * 4, (1,) * 4),
    HORIZON,
    DEFAULT_CONTEXT,
    reset_interval=64,  # about the episode length of an untrained policy
    limits={"gravity": (0, math.inf), "scale": POSITIVE_LIMITS, "friction": (0, math.inf)},
    sketch=build_sketch,
    step_seconds=dynamics.DT,
)
