"""Collision detection between the robot and the terrain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.walker import robot, terrain
from mbtl_jax.envs.walker.arrays import materialize_arrays, to_column
from mbtl_jax.envs.walker.robot import HULL, SHINS, THIGHS, Frames, Vector, X, Y

CONTACT_MARGIN = 0.02  # m; shapes closer than this are in contact
NO_EDGE = -1

# The hull's vertices, and three points on its underside to detect a terrain peak between two vertices.
_HULL_COLLISION_POINTS = np.array([*robot.HULL_OUTLINE, (-14, -8), (2, -8), (18, -8)])


class ContactGeometry(NamedTuple):
    """The gap and the constraint Jacobians of each point of `Contacts`."""

    gap: Array  # [4, envs] signed distance above the terrain
    normal_jacobian: Array  # [4, 7, envs] speed along the terrain's normal, per unit rate of each coordinate
    tangent_jacobian: Array  # [4, 7, envs] speed along its tangent


class Contacts(NamedTuple):
    """The candidate contact points of the legs, in the order heel 0, heel 1, toe 0, toe 1."""

    geometry: ContactGeometry
    edge_index: Array  # [4, envs] the terrain edge below the point
    is_on_shin: Array  # [4, envs] bool; False if the point is on the thigh


def compute_leg_contacts(frames: Frames, links: Vector, heights: Array) -> Contacts:
    """Find two candidate contact points per leg: its foot's corners, with the knee replacing a higher one.

    Args:
        frames: The bodies' frames.
        links: [7, envs] from `robot.compute_links`.
        heights: [envs, terrain.POINT_COUNT] terrain heights.

    Returns:
        The four points, whether or not they touch the terrain.
    """
    knee = Vector(*(frames.pose[i] + links[i][HULL] + links[i][THIGHS] for i in (X, Y)))  # [legs, envs]
    offset, is_on_shin = materialize_arrays(_find_lowest_corners(frames, links))
    point = Vector(knee.x + offset.x, knee.y + offset.y)
    gap, normal = terrain.compute_clearance(heights, point)
    by_corner = materialize_arrays((gap, terrain.get_edge_index(point.x), is_on_shin, normal, offset))
    by_point = jax.tree.map(lambda leaf: leaf.reshape(4, -1), by_corner)
    gap, edge_index, is_on_shin, normal, offset = materialize_arrays(by_point)

    # A point moves with the hull and its thigh, and rotates about the knee with the body that it is on.
    jacobian = robot.compute_link_jacobian(links)
    thigh_mask, shin_mask = (np.tile(np.eye(7)[body], (2, 1)) for body in (THIGHS, SHINS))
    ancestor_mask = to_column(thigh_mask + (np.arange(7) <= HULL))
    body_mask = jnp.where(is_on_shin[:, None], to_column(shin_mask), to_column(thigh_mask))
    x = ancestor_mask * jacobian.x - body_mask * offset.y[:, None]
    y = ancestor_mask * jacobian.y + body_mask * offset.x[:, None]
    normal_x, normal_y = normal.x[:, None], normal.y[:, None]
    geometry = ContactGeometry(gap, normal_x * x + normal_y * y, normal_y * x - normal_x * y)
    return materialize_arrays(Contacts(geometry, edge_index, is_on_shin))


def has_hull_contact(frames: Frames, heights: Array) -> Array:
    """Return [envs] whether the hull touches the terrain `heights` [envs, terrain.POINT_COUNT]."""
    gap, _ = terrain.compute_clearance(heights, robot.transform_hull_points(frames, _HULL_COLLISION_POINTS))
    return (gap < CONTACT_MARGIN).any(axis=0)


def _find_lowest_corners(frames: Frames, links: Vector) -> tuple[Vector, Array]:
    """Return each leg's two points as offsets [2, legs, envs] from its knee, and which are on the shin."""

    def compute_half_width(body: slice, width: float) -> Vector:
        return Vector(frames.cos[body] * (width / 2), frames.sin[body] * (width / 2))

    shin, thigh = compute_half_width(SHINS, robot.SHIN_WIDTH), compute_half_width(THIGHS, robot.THIGH_WIDTH)
    side = to_column([[-1], [1]])
    foot_corner = Vector(links.x[SHINS] + side * shin.x, links.y[SHINS] + side * shin.y)

    # The knee's lowest corner belongs to the shin or the thigh, whichever extends lower at the joint.
    is_shin_lower = jnp.abs(shin.y) > jnp.abs(thigh.y)
    half_width = _select_vector(is_shin_lower, shin, thigh)
    knee_corner = Vector(-jnp.sign(half_width.y) * half_width.x, -jnp.abs(half_width.y))

    is_knee = (side * shin.y > 0) & (knee_corner.y < foot_corner.y)
    return _select_vector(is_knee, knee_corner, foot_corner), ~is_knee | is_shin_lower


def _select_vector(condition: Array, if_true: Vector, if_false: Vector) -> Vector:
    return Vector(jnp.where(condition, if_true.x, if_false.x), jnp.where(condition, if_true.y, if_false.y))
