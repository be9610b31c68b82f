"""The traffic environment: one policy limits the acceleration of each controlled vehicle in the zone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.base import POSITIVE_LIMITS, Agents, Context, Environment, Outcome
from mbtl_jax.envs.spaces import Box
from mbtl_jax.envs.traffic.drivers import DT, SPEED_LIMIT, compute_co2_rate, compute_fuel_rate
from mbtl_jax.envs.traffic.road import (
    LARGE_VALUE,
    NO_SLOT,
    RED_SECONDS,
    ROAD_END,
    SLOT_COUNT,
    STOP_LINE,
    YELLOW_SECONDS,
    Demand,
    Road,
    compute_cycle_time,
    gather_slots,
    is_in_zone,
    make_empty_road,
    sample_demand,
    step_road,
)

AGENT_COUNT = 8  # A controlled vehicle that enters when no agent is free follows the IDM for its entire trip.
WARM_UP_STEPS, HORIZON = 50, 1500
SENSOR_RANGE = 100.0  # m; a leader beyond it is observed as absent


class Totals(NamedTuple):
    """Sums over the steps that vehicles spent in the zone.

    Each field is [SLOT_COUNT], one sum per road slot, which avoids a reduction in every step.
    """

    steps: Array
    reward: Array
    speed: Array
    fuel: Array
    trips: Array


class TrafficState(NamedTuple):
    """The state of one episode. The field names, nested ones included, are keys in saved train states."""

    road: Road
    demand: Demand
    seats: Array  # [AGENT_COUNT] the road slot of each agent's vehicle, or NO_SLOT
    totals: Totals


class Measures(NamedTuple):
    """Episode statistics over all vehicles in the zone, including human drivers and unfinished trips."""

    score: Array  # mean reward per vehicle and step; the entry of the transfer matrix
    speed: Array  # m/s
    fuel: Array  # L/100 km
    throughput: Array  # vehicles per hour that left the zone


def compute_reward(speed: Array, acceleration: Array) -> Array:
    """Return a vehicle's reward: its speed, minus penalties for stopping and for the CO2 of the step."""
    return (speed - 35 * jnp.maximum(0, 1 - speed) - 3 * DT * compute_co2_rate(speed, acceleration)) / 15


def measures(state: TrafficState) -> Measures:
    """Summarise an episode.

    Args:
        state: The state after any number of steps.

    Returns:
        The score, speed, fuel consumption and throughput since the end of the warm-up.
    """
    total = Totals(*(values.sum() for values in state.totals))
    steps = jnp.maximum(total.steps, 1)
    hours = jnp.maximum(state.road.time - WARM_UP_STEPS * DT, DT) / 3600
    fuel = 100 * total.fuel / jnp.maximum(total.speed, 1)
    return Measures(total.reward / steps, total.speed / steps, fuel, total.trips / hours)


def reset(key: Array, context: Context) -> tuple[TrafficState, Agents]:
    """Start an episode by simulating `WARM_UP_STEPS` uncontrolled steps from an empty road.

    Args:
        key: Samples the arrivals and the drivers.
        context: The values of `inflow`, `green` and `penetration`.

    Returns:
        The initial state and the agents' observations.
    """
    demand = sample_demand(key, context["inflow"], context["penetration"])
    totals = Totals(*jnp.zeros((len(Totals._fields), SLOT_COUNT), jnp.float32))

    def step_uncontrolled(_: Array, state: TrafficState) -> TrafficState:
        return _assign_agent_slots(state, step_road(state.road, demand, _get_green_seconds(context))[0])

    state = TrafficState(make_empty_road(), demand, jnp.full(AGENT_COUNT, NO_SLOT, jnp.int32), totals)
    state = jax.lax.fori_loop(0, WARM_UP_STEPS, step_uncontrolled, state)
    return state, _compute_observation(state, context)


def step(key: Array, state: TrafficState, action: Array, context: Context) -> tuple[TrafficState, Outcome]:
    """Advance the episode by `DT`.

    Args:
        key: Unused, since `reset` samples all arrivals.
        state: The current state.
        action: [AGENT_COUNT, 1] accelerations in m/s^2. The IDM's speed is an upper bound on the result.
        context: The values of `inflow`, `green` and `penetration`.

    Returns:
        The next state, and each agent's observation, reward and termination flag. An agent terminates when
        its vehicle leaves the zone.
    """
    previous_road, agent_slots = state.road, state.seats
    max_acceleration = (
        jnp.full(SLOT_COUNT, LARGE_VALUE, jnp.float32)
        .at[agent_slots]
        .set(action[:, 0].astype(jnp.float32), mode="drop")
    )
    green = _get_green_seconds(context)
    max_speed = jnp.maximum(previous_road.speed + DT * max_acceleration, 0)
    road, speed = step_road(previous_road, state.demand, green, max_speed)

    was_in_zone, acceleration = is_in_zone(previous_road.position), (speed - previous_road.speed) / DT
    rewards, has_exited = compute_reward(speed, acceleration), was_in_zone & ~is_in_zone(road.position)
    increments = Totals(was_in_zone, rewards, speed, compute_fuel_rate(speed, acceleration), has_exited)
    totals = jax.tree.map(
        lambda total, increment: total + jnp.where(was_in_zone, increment, 0), state.totals, increments
    )
    state = _assign_agent_slots(state._replace(totals=totals), road)
    terminated = (agent_slots != NO_SLOT) & (state.seats != agent_slots)
    agents = _compute_observation(state, context)
    return state, Outcome(agents, gather_slots(rewards, agent_slots, 0), terminated)


def _get_green_seconds(context: Context) -> Array:
    return jnp.asarray(context["green"], jnp.float32)


def _assign_agent_slots(state: TrafficState, road: Road) -> TrafficState:
    """Return `state` with the next `road` and updated agent slots.

    A controlled vehicle that entered the zone gets the first free agent. An agent whose vehicle exited is
    freed.
    """
    has_entry = (road.merged != state.road.merged).any()
    has_new_agent = has_entry & (gather_slots(road.driver.controlled, road.newest, 0) > 0)
    agent_indices = np.arange(AGENT_COUNT, dtype=np.int32)
    first_free_index = jnp.where(state.seats == NO_SLOT, agent_indices, AGENT_COUNT).min()
    agent_slots = jnp.where(gather_slots(road.position, state.seats) < ROAD_END, state.seats, NO_SLOT)
    agent_slots = jnp.where(has_new_agent & (agent_indices == first_free_index), road.newest, agent_slots)
    return state._replace(road=road, seats=agent_slots)


def _compute_observation(state: TrafficState, context: Context) -> Agents:
    """Return each agent's features, on fixed scales of order 1.

    The vehicles behind an agent are not observed, since they cannot affect its reward.
    """
    road, agent_slots, green = state.road, state.seats, _get_green_seconds(context)
    position, speed = gather_slots(road.position, agent_slots, 0), gather_slots(road.speed, agent_slots, 0)
    leader = gather_slots(road.leader, agent_slots, NO_SLOT)
    gap = jnp.minimum(gather_slots(road.position - road.driver.length, leader) - position, SENSOR_RANGE)
    leader_speed = jnp.where(gap < SENSOR_RANGE, gather_slots(road.speed, leader, 0), SPEED_LIMIT)
    phase = compute_cycle_time(road.time, green)
    arrival_phase = compute_cycle_time(phase + (STOP_LINE - position) / jnp.maximum(speed, 1), green)
    must_wait = (position < STOP_LINE) & (arrival_phase > green)
    wait_seconds = jnp.where(must_wait, green + YELLOW_SECONDS + RED_SECONDS - arrival_phase, 0)
    features = (
        speed / 4 - 2,
        (position - STOP_LINE) / 100,
        position > STOP_LINE,
        leader_speed / 4 - 2,
        gap / 50 - 1,
        phase < green,
        jnp.maximum(green + YELLOW_SECONDS - phase, 0) / 10,  # time until red
        (green + YELLOW_SECONDS + RED_SECONDS - phase) / 15 - 2,  # time until the next green
        wait_seconds / 10,  # predicted wait at the stop line, at constant speed
        green / 20 - 0.7,
        context["penetration"] - 0.35,
    )
    columns = [jnp.broadcast_to(jnp.asarray(feature, jnp.float32), AGENT_COUNT) for feature in features]
    return Agents(jnp.stack(columns, axis=1), agent_slots != NO_SLOT)


ENVIRONMENT = Environment(
    reset,
    step,
    Box((-2.6,), (2.6,)),
    HORIZON,
    defaults={"inflow": 250.0, "green": 20.0, "penetration": 0.5},
    reset_interval=HORIZON,
    score=lambda state, context: measures(state).score,
    limits={"inflow": (0, 3600), "green": POSITIVE_LIMITS, "penetration": (0, 1)},
)
