"""Per-trip statistics of uncontrolled driving, for the comparison with SUMO."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mbtl_jax.envs.traffic.drivers import AVERAGE_CAR, DT, compute_fuel_rate
from mbtl_jax.envs.traffic.road import (
    ARRIVAL_COUNTS,
    LARGE_VALUE,
    SLOT_COUNT,
    UPSTREAM_STOP_LINES,
    Demand,
    Road,
    is_in_zone,
    make_empty_road,
    sample_demand,
    step_road,
)

STEP_COUNT = 1550
NO_JUNCTION_STOP_LINES = (0.0, 0.0)  # the upstream stop lines of a road whose junctions have zero length


class TripStatistics(NamedTuple):
    """The number of completed trips through the zone, and means over them."""

    trips: Array
    speed: Array  # m/s
    time: Array  # s
    stopped_time: Array  # s below 1 m/s
    fuel: Array  # mL


type _Carry = tuple[Road, TripStatistics, TripStatistics]


def make_regular_demand(inflow: float) -> Demand:
    """Return `inflow` average cars per hour at equal intervals from time 0, on the main feeder only."""
    headways = np.repeat([3600 / inflow, LARGE_VALUE], ARRIVAL_COUNTS)
    headways[0] = 0
    return _make_car_demand(jnp.asarray(headways, jnp.float32))


def sample_car_demand(key: Array, inflow: ArrayLike) -> Demand:
    """Sample Poisson arrivals of `inflow` average cars per hour, on both feeders."""
    return _make_car_demand(sample_demand(key, inflow, 0.0).headways)


def _make_car_demand(headways: Array) -> Demand:
    return Demand(headways, jnp.tile(AVERAGE_CAR, (len(headways), 1)))


@partial(jax.jit, static_argnames="upstream_stop_lines")
def simulate_trips(
    demand: Demand, green: ArrayLike, upstream_stop_lines: tuple[float, float] = UPSTREAM_STOP_LINES
) -> TripStatistics:
    """Simulate `STEP_COUNT` uncontrolled steps from an empty road.

    Args:
        demand: The arrivals.
        green: The duration of the main road's green phase, in s.
        upstream_stop_lines: The position of each feeder's stop line.

    Returns:
        The statistics of the trips that were completed.
    """

    def step(carry: _Carry, _: None) -> tuple[_Carry, None]:
        previous_road, trip, totals = carry
        road, speed = step_road(previous_road, demand, green, upstream_stop_lines=upstream_stop_lines)
        zone_mask = is_in_zone(road.position)
        has_exited = is_in_zone(previous_road.position) & ~zone_mask
        ones = jnp.ones_like(speed)
        completed_trip = trip._replace(trips=ones, speed=trip.speed / jnp.maximum(trip.time, DT))
        totals = jax.tree.map(lambda total, value: total + has_exited * value, totals, completed_trip)
        acceleration = (speed - previous_road.speed) / DT
        rates = TripStatistics(ones, speed, ones, speed < 1, compute_fuel_rate(speed, acceleration))
        trip = jax.tree.map(lambda value, rate: jnp.where(zone_mask, value + DT * rate, 0), trip, rates)
        return (road, trip, totals), None

    zeros = TripStatistics(*jnp.zeros((5, SLOT_COUNT), jnp.float32))
    (_, _, totals), _ = jax.lax.scan(step, (make_empty_road(), zeros, zeros), length=STEP_COUNT)
    trip_count = totals.trips.sum()
    return TripStatistics(trip_count, *(total.sum() / trip_count for total in totals[1:]))
