"""The walker's observation: hull and joint state, shin contact flags and lidar."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.walker import robot, terrain
from mbtl_jax.envs.walker.arrays import concatenate_rows, materialize_arrays, to_column
from mbtl_jax.envs.walker.contacts import NO_EDGE
from mbtl_jax.envs.walker.robot import HULL, Frames, Vector, X, Y

OBSERVATION_SIZE = 24
LIDAR_RANGE = 16 / 3  # m
LIDAR_ANGLES = 0.15 * np.arange(10)  # measured forward from straight down
_EDGES_IN_RANGE = int(LIDAR_RANGE * np.sin(LIDAR_ANGLES[-1]) / terrain.SPACING) + 2


class ContactSensors(NamedTuple):
    """The state of the shins' contact sensors."""

    edges: Array  # [4, envs] the terrain edge that each point of `Contacts` touches, or `NO_EDGE`
    flags: Array  # [2, envs] bool, one per leg


def update_contact_flags(previous: ContactSensors, edges: Array) -> ContactSensors:
    """Set a leg's flag when its shin hits a terrain edge, and clear it when the shin leaves any edge.

    The flag is cleared even if the shin still touches another edge. This reproduces Gymnasium's behaviour:
    policies trained on exact contact flags perform worse in Box2D.

    Args:
        previous: The sensors before the step.
        edges: [4, envs] the edge that each contact point touched in the step, or `NO_EDGE`.

    Returns:
        The sensors after the step.
    """

    def is_missing_from(edge: Array, other_edges: Array) -> Array:
        """Return whether `edge` [legs, envs] is an edge that neither of the leg's `other_edges` equals."""
        return (edge != NO_EDGE) & (edge != other_edges[:2]) & (edge != other_edges[2:])

    has_ended = is_missing_from(previous.edges[:2], edges) | is_missing_from(previous.edges[2:], edges)
    # A sliding point hits the next edge before it leaves the previous one, so only landings set the flag.
    landings = jnp.where(previous.edges == NO_EDGE, edges, NO_EDGE)
    has_started = is_missing_from(landings[:2], previous.edges) | is_missing_from(
        landings[2:], previous.edges
    )
    return ContactSensors(edges, has_started | (previous.flags & ~has_ended))


def compute_observation(frames: Frames, velocity: Array, contact_flags: Array, heights: Array) -> Array:
    """Assemble the observation, in the order and units of Gymnasium's BipedalWalker.

    Args:
        frames: The bodies' frames.
        velocity: [7, envs] generalized velocity.
        contact_flags: [2, envs] bool.
        heights: [envs, terrain.POINT_COUNT] terrain heights.

    Returns:
        [OBSERVATION_SIZE, envs].
    """
    hull_readings = [
        frames.pose[HULL],
        velocity[HULL] * 0.04,
        velocity[X] * 3.6 / frames.scale,
        velocity[Y] * 2.4 / frames.scale,
    ]
    angles = robot.compute_joint_angles(frames.pose) + to_column([0, 1, 0, 1])
    speeds = robot.to_joint_space(velocity) / to_column(robot.MOTOR_SPEED)
    leg_readings = [
        reading
        for leg, (hip, knee) in enumerate([(0, 1), (2, 3)])
        for reading in (angles[hip], speeds[hip], angles[knee], speeds[knee], contact_flags[leg])
    ]
    return concatenate_rows(
        *(reading[None] for reading in hull_readings + leg_readings),
        cast_lidar_rays(materialize_arrays(robot.compute_hull_origin(frames)), heights),
    )


def cast_lidar_rays(origin: Vector, heights: Array) -> Array:
    """Intersect the lidar rays with the terrain.

    Args:
        origin: [envs] the world position where the rays start.
        heights: [envs, terrain.POINT_COUNT] terrain heights.

    Returns:
        [10, envs] each ray's distance to the terrain as a fraction of `LIDAR_RANGE`, or 1 without a hit.
    """
    index = terrain.get_edge_index(origin.x) + jnp.arange(_EDGES_IN_RANGE + 1, dtype=jnp.int32)[:, None]
    forward = index.astype(jnp.float32) * terrain.SPACING - origin.x
    downward = origin.y - terrain.get_heights(heights, index)
    forward, downward = materialize_arrays((forward, downward))
    sin, cos = to_column(np.sin(LIDAR_ANGLES)), to_column(np.cos(LIDAR_ANGLES))

    def compute_hit_distance(edge: int) -> Array:
        # A ray enters the terrain at an edge whose signed distance from the ray changes from - to +.
        start, end = (forward[point] * cos - downward[point] * sin for point in (edge, edge + 1))
        cross_product = forward[edge + 1] * downward[edge] - forward[edge] * downward[edge + 1]
        return jnp.where((start <= 0) & (end > 0), cross_product / (end - start), LIDAR_RANGE)

    distance = functools.reduce(jnp.minimum, map(compute_hit_distance, range(_EDGES_IN_RANGE)))
    return jnp.clip(distance / LIDAR_RANGE, 0, 1)
