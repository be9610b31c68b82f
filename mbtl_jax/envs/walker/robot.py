"""Kinematics and inertia of the robot: a hull, two thighs and two shins, joined by two hips and two knees.

Units are metres, kilograms and radians. The y axis points up and angles are anticlockwise. The joints cannot
separate, so a pose is seven generalized coordinates: the hull's centre of mass (x, y), then the angles of the
hull, thigh 0, shin 0, thigh 1 and shin 1. The last axis of each array is `envs`.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from mbtl_jax.envs.walker.arrays import compute_sin_cos, materialize_arrays, sum_products, to_column

# Indices of the coordinates.
X, Y, HULL = 0, 1, 2
THIGHS, SHINS = slice(3, 7, 2), slice(4, 7, 2)
ANGLE_MASK = np.arange(7) >= HULL

# Bodies. The hull's outline is divided by the context's `scale`. The legs have a fixed size.
HULL_OUTLINE = np.array([(-30, -8), (34, -8), (34, 1), (6, 9), (-30, 9)], float)
HULL_DENSITY = 5.0
HIP_OFFSET = 8 / 30  # below the hull's origin
LEG_LENGTH = 34 / 30
THIGH_WIDTH = 8 / 30
SHIN_WIDTH = 0.8 * THIGH_WIDTH
LEG_FRICTION = 0.2
_LEG_WIDTHS = np.array([THIGH_WIDTH, SHIN_WIDTH] * 2)
LEG_MASSES = _LEG_WIDTHS * LEG_LENGTH  # at a density of 1
LEG_INERTIAS = LEG_MASSES * (_LEG_WIDTHS**2 + LEG_LENGTH**2) / 12

# Joints: hip 0, knee 0, hip 1, knee 1. Joint angle = child's angle - parent's angle - reference angle.
JOINT_JACOBIAN = np.eye(7)[[3, 4, 5, 6]] - np.eye(7)[[2, 3, 2, 5]]  # [joints, coordinates]
JOINT_REFERENCE = np.array([-0.05, 0.0, 0.05, 0.0])
JOINT_LOWER = np.array([-0.8, -1.6] * 2)
JOINT_UPPER = np.array([1.1, -0.1] * 2)
MOTOR_SPEED = np.array([4.0, 6.0] * 2)
MOTOR_TORQUE = 80.0

# [leg bodies, coordinates]: the fraction of each link's motion that reaches a body's centre of mass. It is 1
# for the links of the body's ancestors and 0.5 for the body's link.
_LINK_FRACTIONS = np.array(
    [
        [1, 1, 1, 0.5, 0, 0, 0],
        [1, 1, 1, 1, 0.5, 0, 0],
        [1, 1, 1, 0, 0, 0.5, 0],
        [1, 1, 1, 0, 0, 1, 0.5],
    ]
)
# [7, 7]: the leg mass that couples each pair of coordinates.
_COUPLING_MASS = _LINK_FRACTIONS.T @ np.diag(LEG_MASSES) @ _LINK_FRACTIONS


def _compute_polygon_moments(outline: np.ndarray) -> tuple[float, np.ndarray, float]:
    """Return the area, the centroid and the polar moment about the centroid, summed over a triangle fan."""
    a, b = outline, np.roll(outline, -1, axis=0)
    areas = (a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]) / 2
    centroid = areas @ (a + b) / (3 * areas.sum())
    moment = areas @ (a * a + a * b + b * b).sum(axis=1) / 6 - areas.sum() * centroid @ centroid
    return float(areas.sum()), centroid, float(moment)


_HULL_AREA, HULL_CENTROID, _HULL_MOMENT = _compute_polygon_moments(HULL_OUTLINE)


class Vector(NamedTuple):
    """A 2D vector with each component in a separate array."""

    x: Array
    y: Array


class Frames(NamedTuple):
    """The position and orientation of each body."""

    pose: Array  # [7, envs]
    sin: Array  # [7, envs] of each angle; 0 for x and y
    cos: Array  # [7, envs] of each angle; 1 for x and y
    scale: Array  # [envs]


def compute_frames(pose: Array, scale: Array) -> Frames:
    """Return the frames for `pose` [7, envs] and the context's `scale` [envs]."""
    return Frames(pose, *materialize_arrays(compute_sin_cos(to_column(ANGLE_MASK) * pose)), scale)


def compute_hull_mass(scale: Array) -> Array:
    """Return the hull's mass in kg at the context's `scale`."""
    return HULL_DENSITY * _HULL_AREA / scale**2


def compute_hull_inertia(scale: Array) -> Array:
    """Return the hull's moment of inertia about its centre of mass, in kg m^2, at the context's `scale`."""
    return HULL_DENSITY * _HULL_MOMENT / scale**4


def transform_hull_points(frames: Frames, points: np.ndarray) -> Vector:
    """Convert `points` [..., 2] from the coordinates of `HULL_OUTLINE` to world coordinates [..., envs]."""
    x, y = (to_column((points - HULL_CENTROID)[..., axis]) / frames.scale for axis in (X, Y))
    sin, cos = frames.sin[HULL], frames.cos[HULL]
    return Vector(frames.pose[X] + cos * x - sin * y, frames.pose[Y] + sin * x + cos * y)


def compute_hull_origin(frames: Frames) -> Vector:
    """Return the world position [envs] of the origin of `HULL_OUTLINE`."""
    return transform_hull_points(frames, np.zeros(2))


def compute_links(frames: Frames) -> Vector:
    """Return the link vector [7, envs] of each coordinate, in world axes.

    The hull's link goes from its centre of mass to the hips, a thigh's from hip to knee, and a shin's from
    knee to foot. The links of x and y are zero.
    """
    is_hull = np.arange(7) == HULL
    x = to_column(-HULL_CENTROID[X] * is_hull) / frames.scale
    y = to_column(-HULL_CENTROID[Y] * is_hull) / frames.scale - to_column(
        [0, 0, HIP_OFFSET] + [LEG_LENGTH] * 4
    )
    return materialize_arrays(Vector(frames.cos * x - frames.sin * y, frames.sin * x + frames.cos * y))


def compute_link_jacobian(links: Vector) -> Vector:
    """Return [7, envs] the velocity that a unit rate of each coordinate gives to the end of its link."""
    return Vector(to_column(np.arange(7) == X) - links.y, to_column(np.arange(7) == Y) + links.x)


def compute_diagonal_inertia(scale: Array) -> Array:
    """Return [7, envs] the hull's mass for x and y, and each body's central inertia for its angle."""
    mass = to_column([1, 1, 0, 0, 0, 0, 0]) * compute_hull_mass(scale)
    hull_inertia = to_column(np.arange(7) == HULL) * compute_hull_inertia(scale)
    return mass + hull_inertia + to_column([0, 0, 0, *LEG_INERTIAS])


def compute_mass_matrix(links: Vector, scale: Array) -> Array:
    """Return the generalized mass matrix [7, 7, envs]."""
    jacobian = compute_link_jacobian(links)
    gram_matrix = jacobian.x[:, None] * jacobian.x + jacobian.y[:, None] * jacobian.y
    return materialize_arrays(
        to_column(_COUPLING_MASS) * gram_matrix + to_column(np.eye(7)) * compute_diagonal_inertia(scale)
    )


def compute_leg_momentum(links: Vector, link_velocity: Vector) -> Array:
    """Project the legs' linear momentum onto each coordinate.

    Args:
        links: [7, envs] from `compute_links`.
        link_velocity: [7, envs] the velocity of each link's end relative to its start.

    Returns:
        [7, envs] generalized momentum.
    """
    jacobian = compute_link_jacobian(links)
    x, y = (sum_products(to_column(_COUPLING_MASS), axis) for axis in materialize_arrays(link_velocity))
    return jacobian.x * x + jacobian.y * y


def to_joint_space(coordinates: Array) -> Array:
    """Convert a pose or velocity [7, envs] to each joint's child value minus its parent value, [4, envs]."""
    return sum_products(to_column(JOINT_JACOBIAN.T), coordinates)


def compute_joint_angles(pose: Array) -> Array:
    """Return the joint angles [4, envs] of `pose` [7, envs], relative to `JOINT_REFERENCE`."""
    return to_joint_space(pose) - to_column(JOINT_REFERENCE)
