"""One physics step, in Box2D's order: solve for velocities, integrate, then correct positions."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.walker import robot
from mbtl_jax.envs.walker.arrays import concatenate_rows, to_column
from mbtl_jax.envs.walker.contacts import CONTACT_MARGIN, NO_EDGE, ContactGeometry, compute_leg_contacts
from mbtl_jax.envs.walker.robot import ANGLE_MASK, Vector, Y
from mbtl_jax.envs.walker.solver import ConstraintBlock, apply_jacobian, solve_constraints

DT = 0.02  # s
VELOCITY_ITERATIONS = 12
POSITION_ITERATIONS = 3

CONSTRAINT_COUNT = 12  # velocity constraints
_JOINTS, _NORMALS, _TANGENTS = slice(0, 4), slice(4, 8), slice(8, 12)
_LIMIT_SLOP = math.radians(2)  # violation of a joint limit that is not corrected

# ADMM penalty weights, in kg m^2 for joints and kg for contacts. Convergence is fastest when each is close to
# the effective inertia of its constraint.
_JOINT_WEIGHTS = [0.37, 0.1] * 2
_GROUNDED_WEIGHT, _AIRBORNE_WEIGHT = 0.7, 0.03
_LIMIT_WEIGHT, _PENETRATION_WEIGHT = 0.25, 4.0  # for the position correction


class Motion(NamedTuple):
    """The state of the physics."""

    pose: Array  # [7, envs]
    velocity: Array  # [7, envs]
    impulses: Array  # [CONSTRAINT_COUNT, envs] from the previous step, to warm-start the solver


def step_physics(
    motion: Motion, action: Array, heights: Array, gravity: Array, scale: Array, friction: Array
) -> tuple[Motion, Array]:
    """Advance the robot by `DT`.

    Args:
        motion: The current state.
        action: [4, envs] motor commands in [-1, 1].
        heights: [envs, terrain.POINT_COUNT] terrain heights.
        gravity: [envs] downward acceleration.
        scale: [envs] divisor of the hull's size.
        friction: [envs] the terrain's friction coefficient.

    Returns:
        The next state, and [4, envs] the terrain edge that each contact point on a shin touched, or
        `NO_EDGE`.
    """
    frames = robot.compute_frames(motion.pose, scale)
    links = robot.compute_links(frames)
    geometry, edge_index, is_on_shin = compute_leg_contacts(frames, links, heights)
    contact_friction = jnp.sqrt(friction * robot.LEG_FRICTION)
    mass = robot.compute_mass_matrix(links, scale)
    momentum = _compute_unconstrained_momentum(motion.velocity, links, gravity, scale)
    velocity, impulses = _solve_velocity(motion, mass, momentum, geometry, action, contact_friction)
    pose = _correct_pose(motion.pose + DT * velocity, velocity, mass, links, geometry)
    is_touching = is_on_shin & ((geometry.gap < CONTACT_MARGIN) | (impulses[_NORMALS] > 0))
    return Motion(pose, velocity, impulses), jnp.where(is_touching, edge_index, NO_EDGE)


def _compute_unconstrained_momentum(velocity: Array, links: Vector, gravity: Array, scale: Array) -> Array:
    """Return the generalized momentum [7, envs] after gravity and before the constraint impulses.

    Each body keeps the linear velocity that it had before the previous step rotated the links.
    """
    jacobian = robot.compute_link_jacobian(links)
    velocity = velocity - to_column(np.arange(7) == Y) * (gravity * DT)
    # Rotate the Jacobian back by the previous step's angle. The Cayley transform needs no sine and adds no
    # energy.
    half_angle = to_column(ANGLE_MASK) * velocity * (DT / 2)
    cos, sin = (1 - half_angle**2) / (1 + half_angle**2), 2 * half_angle / (1 + half_angle**2)
    link_velocity = Vector(
        velocity * (cos * jacobian.x + sin * links.x), velocity * (cos * jacobian.y + sin * links.y)
    )
    return robot.compute_diagonal_inertia(scale) * velocity + robot.compute_leg_momentum(links, link_velocity)


def _solve_velocity(
    motion: Motion, mass: Array, momentum: Array, geometry: ContactGeometry, action: Array, friction: Array
) -> tuple[Array, Array]:
    """Return the velocity and the impulses that satisfy the motors, joint limits, contacts and friction."""
    is_grounded = geometry.gap < CONTACT_MARGIN
    contact_weights = jnp.where(is_grounded, jnp.float32(_GROUNDED_WEIGHT), _AIRBORNE_WEIGHT)

    def make_block(jacobian: Array, weights: Array, warm_start_impulses: Array) -> ConstraintBlock:
        initial_speeds = apply_jacobian(jacobian, motion.velocity) - warm_start_impulses / weights
        return ConstraintBlock(jacobian, weights, initial_speeds)

    previous = motion.impulses
    blocks = (
        make_block(to_column(robot.JOINT_JACOBIAN), to_column(_JOINT_WEIGHTS), previous[_JOINTS]),
        make_block(geometry.normal_jacobian, contact_weights, jnp.where(is_grounded, previous[_NORMALS], 0)),
        make_block(
            geometry.tangent_jacobian, contact_weights, jnp.where(is_grounded, previous[_TANGENTS], 0)
        ),
    )

    # A motor drives its joint toward a fixed speed. The action sets the direction and the torque limit.
    target_speed = jnp.sign(action) * to_column(robot.MOTOR_SPEED)
    max_change = jnp.abs(action) * (robot.MOTOR_TORQUE * DT) / to_column(_JOINT_WEIGHTS)
    # A joint at a limit cannot move past it, and a foot can at most close its gap within this step.
    angles = robot.compute_joint_angles(motion.pose)
    min_speed = jnp.where(angles <= to_column(robot.JOINT_LOWER), jnp.float32(0), -jnp.inf)
    max_speed = jnp.where(angles >= to_column(robot.JOINT_UPPER), jnp.float32(0), jnp.inf)
    min_normal_speed = jnp.where(is_grounded, 0, -geometry.gap / DT)

    def project_speeds(joint: Array, normal: Array, tangent: Array) -> tuple[Array, Array, Array]:
        new_joint = jnp.clip(
            joint + jnp.clip(target_speed - joint, -max_change, max_change), min_speed, max_speed
        )
        new_normal = jnp.maximum(normal, min_normal_speed)
        friction_limit = friction * (new_normal - normal)  # Coulomb friction
        return new_joint, new_normal, tangent - jnp.clip(tangent, -friction_limit, friction_limit)

    velocity, impulses = solve_constraints(mass, momentum, blocks, project_speeds, VELOCITY_ITERATIONS)
    return velocity, concatenate_rows(*impulses)


def _correct_pose(
    pose: Array, velocity: Array, mass: Array, links: Vector, geometry: ContactGeometry
) -> Array:
    """Return `pose` after the smallest mass-weighted change that removes drift and constraint violations."""
    # Integrating an angle moves a link's end along an arc, whereas its child bodies should move in a line.
    arc_error = (DT * velocity) ** 2 / 2
    drift = robot.compute_leg_momentum(links, Vector(arc_error * links.x, arc_error * links.y))

    angles = robot.compute_joint_angles(pose)
    min_rotation = to_column(robot.JOINT_LOWER - _LIMIT_SLOP) - angles
    max_rotation = to_column(robot.JOINT_UPPER + _LIMIT_SLOP) - angles
    penetration = -geometry.gap - DT * apply_jacobian(geometry.normal_jacobian, velocity)

    def make_block(jacobian: Array, is_violated: Array, weight: float) -> ConstraintBlock:
        weights = jnp.where(is_violated, jnp.float32(weight), 0)
        return ConstraintBlock(jacobian, weights, jnp.zeros_like(penetration))

    blocks = (
        make_block(to_column(robot.JOINT_JACOBIAN), (min_rotation > 0) | (max_rotation < 0), _LIMIT_WEIGHT),
        make_block(geometry.normal_jacobian, penetration > 0, _PENETRATION_WEIGHT),
    )

    def project_displacements(rotation: Array, normal: Array) -> tuple[Array, Array]:
        return jnp.clip(rotation, min_rotation, max_rotation), jnp.maximum(normal, penetration)

    correction, _ = solve_constraints(mass, drift, blocks, project_displacements, POSITION_ITERATIONS)
    return pose + correction
