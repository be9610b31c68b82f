"""Driver parameters, the car-following model, and the emission and fuel models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

DT = 0.5  # s per step
SPEED_LIMIT = 14.0  # m/s


class Driver(NamedTuple):
    """A vehicle and its parameters in the Intelligent Driver Model (IDM)."""

    length: Array  # m
    acceleration: Array  # m/s^2, maximum
    deceleration: Array  # m/s^2, comfortable
    headway: Array  # s
    min_gap: Array  # m
    controlled: Array  # 1 or 0


# IntersectionZoo's calibrated human drivers. Rows are car, light truck, commercial truck and bus. Columns are
# the fields of `Driver`.
_TYPE_FRACTIONS = np.array([0.425, 0.472, 0.099, 0.0035])
_MEANS = np.array(
    [
        [5.0, 0.744, 1.665, 0.296, 2.204, 0],
        [6.0, 0.744, 1.665, 0.296, 2.204, 0],
        [7.1, 0.746, 1.544, 0.570, 1.299, 0],
        [12.0, 0.746, 1.544, 0.570, 1.299, 0],
    ],
    np.float32,
)
_STANDARD_DEVIATIONS = np.array(
    2 * [[0, 0.007, 0.083, 0.041, 0.178, 0]] + 2 * [[0, 0.007, 0.223, 0.139, 0.554, 0]], np.float32
)
AVERAGE_CAR = _MEANS[0]
CONTROLLED_CAR = np.array([5.0, 2.6, 4.5, 1.0, 2.0, 1], np.float32)


def sample_drivers(key: Array, count: int, penetration: ArrayLike) -> Array:
    """Sample a mix of human drivers and controlled vehicles.

    Args:
        key: The random key. For a fixed key, a higher `penetration` only replaces human drivers.
        count: The number of vehicles.
        penetration: The probability that a vehicle is controlled.

    Returns:
        [count, 6], with the fields of `Driver` as columns.
    """
    uniforms = jax.random.uniform(key, (6, count), jnp.float32)
    type_thresholds = np.cumsum(_TYPE_FRACTIONS / _TYPE_FRACTIONS.sum(), dtype=np.float32)
    type_index = (uniforms[0, :, None] > type_thresholds[None, :-1]).sum(1)
    # A normal distribution truncated at two standard deviations, which keeps every parameter positive.
    z_scores = jnp.pad(
        np.float32(2**0.5) * jax.lax.erf_inv(0.9545 * (2 * uniforms[2:].T - 1)), ((0, 0), (1, 1))
    )
    humans = jnp.asarray(_MEANS)[type_index] + jnp.asarray(_STANDARD_DEVIATIONS)[type_index] * z_scores
    return jnp.where(uniforms[1, :, None] < penetration, CONTROLLED_CAR[None], humans)


def compute_dynamic_gap(driver: Driver, speed: Array | float, leader_speed: Array | float) -> Array:
    """Return the speed-dependent part of the IDM's desired gap, in m. The other part is `driver.min_gap`."""
    braking_factor = 0.5 * jax.lax.rsqrt(driver.acceleration * driver.deceleration)
    return jnp.maximum(0, speed * (driver.headway + (speed - leader_speed) * braking_factor))


def compute_idm_speed(
    driver: Driver, speed: Array, gap: Array, leader_speed: Array | float, min_gap: Array | float
) -> Array:
    """Integrate the IDM over one step, in two half steps as SUMO does.

    Args:
        driver: The following vehicle's parameters.
        speed: Its speed, in m/s.
        gap: The distance from its front bumper to the leader's rear bumper, in m.
        leader_speed: The leader's speed, in m/s.
        min_gap: The desired gap at standstill, in m.

    Returns:
        The speed after `DT`.
    """
    half_step = DT / 2
    for _ in range(2):
        gap = jnp.maximum(gap, 0.001)
        gap_ratio = (min_gap + compute_dynamic_gap(driver, speed, leader_speed)) / gap
        acceleration_factor = 1 - (speed * (1 / SPEED_LIMIT)) ** 4 - gap_ratio**2
        speed = jnp.maximum(0, speed + half_step * driver.acceleration * acceleration_factor)
        gap -= jnp.maximum(0, half_step * (speed - leader_speed))
    return speed


def can_stop(driver: Driver, speed: Array, distance: Array) -> Array:
    """Return whether `driver` can stop for a signal `distance` m ahead. Any driver accepts 3 m/s^2 for it."""
    deceleration = jnp.maximum(driver.deceleration, 3)
    return (distance >= 0) & (2 * deceleration * (distance + DT / 2 * speed) >= speed**2)


def compute_co2_rate(speed: Array, acceleration: Array) -> Array:
    """Return CO2 emissions in g/s: a bilinear fit to IntersectionZoo's surrogate of the EPA's MOVES model."""
    return jnp.maximum(1.03, -0.75 + 0.223 * speed + (1.217 + 0.183 * speed) * acceleration)


def compute_fuel_rate(speed: Array, acceleration: Array) -> Array:
    """Return fuel consumption in mL/s: the VT-CPFM model with the constants of the SD-MBTL authors' code."""
    force = 2.3722 * speed**2 + 1.7851 * speed + 1.7851 + 3278.08 * acceleration
    power = (force * speed / 3312).clip(0)
    return 0.78 + 1.9556e-2 * power + 1e-3 * power**2
