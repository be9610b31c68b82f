"""The road: two feeders merge at an upstream signal into a one-lane approach to the main signal.

A position is that of the front bumper, in metres from the start of the approach, so positions on the feeders
are negative. The *zone* extends from position 0 to the end of the road.

Vehicles do not overtake, so each feeder allocates slots from a ring buffer. A vehicle keeps its slot for its
entire trip and stores the slot of its leader. No step sorts, searches or moves vehicles between arrays.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mbtl_jax.envs.traffic.drivers import (
    AVERAGE_CAR,
    DT,
    Driver,
    can_stop,
    compute_dynamic_gap,
    compute_idm_speed,
    sample_drivers,
)

STOP_LINE, ROAD_END = 235.6, 485.6  # m
YELLOW_SECONDS, RED_SECONDS = 3.0, 38.0
SIDE_GREEN_SECONDS = 35.0  # The side feeder's green starts with the main road's red.
ENTRY_SPEED, TURN_SPEED = 5.0, 6.51  # m/s
EMERGENCY_DECELERATION = 9.0  # m/s^2
# A finite substitute for infinity. It is the position of an empty slot, too far ahead to slow any vehicle.
LARGE_VALUE = 1e6

# Each pair is (main feeder, side feeder).
UPSTREAM_STOP_LINES = (-11.2, -9.03)
ENTRY_POSITIONS = np.array([-257.2, -251.83], np.float32) + 5.1
INFLOW_FRACTIONS = np.array([0.9, 0.1], np.float32)
RING_SIZES = np.array([32, 8], np.int32)  # While a ring buffer is full, arrivals wait outside the road.
ARRIVAL_COUNTS = np.array([96, 16], np.int32)  # sampled at reset; they repeat if an episode needs more

SLOT_COUNT = int(RING_SIZES.sum())
NO_SLOT = SLOT_COUNT
_SLOT_INDICES = np.arange(SLOT_COUNT, dtype=np.int32)
_IS_SIDE_SLOT = np.repeat([False, True], RING_SIZES)


class Demand(NamedTuple):
    """The arrivals of an episode: those of the main feeder, then those of the side feeder."""

    headways: Array  # [ARRIVAL_COUNTS.sum()] s since the feeder's previous arrival
    drivers: Array  # [ARRIVAL_COUNTS.sum(), 6] with the fields of `Driver` as columns


class Road(NamedTuple):
    """The state of all vehicles."""

    time: Array  # s
    position: Array  # [SLOT_COUNT]; LARGE_VALUE in an empty slot
    speed: Array  # [SLOT_COUNT]
    driver: Driver  # [SLOT_COUNT] per field
    leader: Array  # [SLOT_COUNT] the slot of the vehicle ahead, or NO_SLOT
    newest: Array  # the slot of the rearmost vehicle in the zone, or NO_SLOT
    entered: Array  # [2] the number of vehicles that have entered each feeder
    merged: Array  # [2] the number of vehicles that have passed from each feeder into the zone
    arrived: Array  # [2] s, the scheduled arrival time of the last vehicle that entered each feeder


def sample_demand(key: Array, inflow: ArrayLike, penetration: ArrayLike) -> Demand:
    """Sample Poisson arrivals of `inflow` vehicles per hour, controlled with probability `penetration`."""
    time_key, driver_key = jax.random.split(key)
    rates = np.repeat(INFLOW_FRACTIONS, ARRIVAL_COUNTS) * jnp.asarray(inflow, jnp.float32) / 3600
    headways = jax.random.exponential(time_key, rates.shape, jnp.float32) / rates
    return Demand(headways, sample_drivers(driver_key, len(rates), penetration))


def make_empty_road() -> Road:
    """Return a road at time 0 with no vehicles."""

    def fill_array(value: ArrayLike, shape: int | tuple[()] = SLOT_COUNT, dtype: type = jnp.float32) -> Array:
        return jnp.full(shape, value, dtype)

    return Road(
        time=fill_array(0, ()),
        position=fill_array(LARGE_VALUE),
        speed=fill_array(0),
        driver=Driver(*map(fill_array, AVERAGE_CAR)),
        leader=fill_array(NO_SLOT, SLOT_COUNT, jnp.int32),
        newest=fill_array(NO_SLOT, (), jnp.int32),
        entered=fill_array(0, 2, jnp.int32),
        merged=fill_array(0, 2, jnp.int32),
        arrived=fill_array(0, 2),
    )


def is_in_zone(position: Array) -> Array:
    """Return whether `position` is in [0, ROAD_END), where vehicles are controlled and scored."""
    return (position >= 0) & (position < ROAD_END)


def compute_cycle_time(time: Array, green: ArrayLike) -> Array:
    """Return the seconds since the main road's last green phase started. Both signals use the same plan."""
    return time % (green + YELLOW_SECONDS + RED_SECONDS)


def gather_slots(values: Array, slots: Array, fill_value: float = LARGE_VALUE) -> Array:
    """Return `values[slots]`, with `fill_value` where a slot is `NO_SLOT`."""
    return values.at[slots].get(mode="fill", fill_value=fill_value, wrap_negative_indices=False)


def step_road(
    road: Road,
    demand: Demand,
    green: ArrayLike,
    max_speed: ArrayLike = LARGE_VALUE,
    upstream_stop_lines: tuple[float, float] = UPSTREAM_STOP_LINES,
) -> tuple[Road, Array]:
    """Move every vehicle by one step, then insert the vehicles that are due.

    Args:
        road: The current state.
        demand: The arrivals.
        green: The duration of the main road's green phase, in s.
        max_speed: [SLOT_COUNT] an upper bound on each vehicle's new speed.
        upstream_stop_lines: The position of each feeder's stop line.

    Returns:
        The next state, and [SLOT_COUNT] the speeds during the step, including those of vehicles that exited.
    """
    stop_lines = np.array(upstream_stop_lines, np.float32)
    # A feeder's head vehicle follows the zone's rearmost vehicle, or the other feeder's head vehicle if that
    # one is crossing the junction ahead of it.
    head_slots = jnp.where(road.merged < road.entered, _get_ring_indices(road.merged, RING_SIZES), NO_SLOT)
    head_positions = gather_slots(road.position, head_slots, -LARGE_VALUE)
    must_yield = (head_positions[::-1] > stop_lines[::-1]) & (head_positions[::-1] > head_positions)
    followed_slots = _set_slots(road.leader, head_slots, jnp.where(must_yield, head_slots[::-1], road.newest))
    leader_rear = gather_slots(road.position - road.driver.length, followed_slots)

    gap, leader_speed = leader_rear - road.position, gather_slots(road.speed, followed_slots, 0)
    speed = compute_idm_speed(road.driver, road.speed, gap, leader_speed, road.driver.min_gap)
    speed = jnp.minimum(jnp.minimum(speed, max_speed), _compute_allowed_speed(road, green, stop_lines))
    speed = jnp.maximum(speed, road.speed - EMERGENCY_DECELERATION * DT)
    position = road.position + DT * speed
    position = jnp.where(position < ROAD_END, position, LARGE_VALUE)

    # Clear the references to an empty slot before the slot can be reused.
    leader = jnp.where(leader_rear < ROAD_END, road.leader, NO_SLOT)
    leader = _set_slots(leader, head_slots, jnp.stack([road.newest] * 2))
    head_positions = gather_slots(position, head_slots, -LARGE_VALUE)
    is_merging = (head_positions >= 0) & jnp.stack(
        [head_positions[0] >= head_positions[1], head_positions[1] > head_positions[0]]
    )
    newest = jnp.where(gather_slots(position, road.newest) < ROAD_END, road.newest, NO_SLOT)
    newest = jnp.where(is_merging[0], head_slots[0], jnp.where(is_merging[1], head_slots[1], newest))
    next_road = road._replace(
        position=position, speed=speed, leader=leader, newest=newest, merged=road.merged + is_merging
    )
    return _insert_arrivals(next_road, demand, road.position)._replace(time=road.time + DT), speed


def _compute_allowed_speed(road: Road, green: ArrayLike, stop_lines: np.ndarray) -> Array:
    """Return [SLOT_COUNT] the maximum speed that the signals and the side feeder's turn allow."""
    position, speed, driver = road.position, road.speed, road.driver
    time_after_green = compute_cycle_time(road.time, green) - green
    is_main_closed = time_after_green >= 0
    is_side_closed = (time_after_green < YELLOW_SECONDS) | (
        time_after_green >= YELLOW_SECONDS + SIDE_GREEN_SECONDS
    )
    upstream_distance, main_distance = stop_lines[_IS_SIDE_SLOT.astype(int)] - position, STOP_LINE - position
    is_upstream_closed = jnp.where(_IS_SIDE_SLOT, is_side_closed, is_main_closed)
    stops_upstream = is_upstream_closed & can_stop(driver, speed, upstream_distance)
    stops_at_main = is_main_closed & can_stop(driver, speed, main_distance)
    # The nearest signal at which a driver stops acts as a stationary leader 1 m before the stop line.
    gap = (
        jnp.where(stops_upstream, upstream_distance, jnp.where(stops_at_main, main_distance, LARGE_VALUE)) - 1
    )
    signal_speed = jnp.where(gap < 0.01, 0, compute_idm_speed(driver, speed, gap, 0, 0))
    turn_speed = jnp.sqrt(
        TURN_SPEED**2 + 2 * driver.deceleration * jnp.maximum(upstream_distance - DT * speed, 0)
    )
    return jnp.where(_IS_SIDE_SLOT & (position < 0), jnp.minimum(signal_speed, turn_speed), signal_speed)


def _insert_arrivals(road: Road, demand: Demand, previous_position: Array) -> Road:
    """Insert each feeder's next vehicle if it is due, its slot was empty and the gap ahead is safe."""
    arrival_indices = _get_ring_indices(road.entered, ARRIVAL_COUNTS)
    slots = _get_ring_indices(road.entered, RING_SIZES)
    arrival_time = road.arrived + demand.headways[arrival_indices]
    driver = Driver(*demand.drivers[arrival_indices].T)
    tail_slots = jnp.where(
        road.merged < road.entered, _get_ring_indices(road.entered - 1, RING_SIZES), NO_SLOT
    )
    tail_rear = gather_slots(road.position, tail_slots) - gather_slots(road.driver.length, tail_slots, 0)
    gap = tail_rear - ENTRY_POSITIONS
    tail_speed = gather_slots(road.speed, tail_slots, 0)
    is_gap_safe = gap > driver.min_gap + compute_dynamic_gap(driver, ENTRY_SPEED, tail_speed)
    is_entering = (arrival_time <= road.time) & is_gap_safe & (previous_position[slots] == LARGE_VALUE)
    slots = jnp.where(is_entering, slots, NO_SLOT)
    return road._replace(
        position=_set_slots(road.position, slots, ENTRY_POSITIONS),
        speed=_set_slots(road.speed, slots, np.full(2, ENTRY_SPEED, np.float32)),
        driver=jax.tree.map(lambda old, new: _set_slots(old, slots, new), road.driver, driver),
        leader=_set_slots(road.leader, slots, tail_slots),
        entered=road.entered + is_entering,
        arrived=jnp.where(is_entering, arrival_time, road.arrived),
    )


def _get_ring_indices(counts: Array, sizes: np.ndarray) -> Array:
    """Return [2] the index of each feeder's item number `counts` in two concatenated ring buffers."""
    return counts % sizes + np.array([0, sizes[0]], np.int32)


def _set_slots(values: Array, slots: Array, new_values: Array | np.ndarray) -> Array:
    """Return `values` with `new_values` [2] at `slots` [2]. A select is fused by XLA, unlike a scatter."""
    return jnp.where(
        slots[0] == _SLOT_INDICES, new_values[0], jnp.where(slots[1] == _SLOT_INDICES, new_values[1], values)
    )
