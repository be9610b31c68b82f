"""The traffic model compared with results recorded from SUMO 1.28.0.

`benchmarks/fidelity/traffic_sumo.py` makes the comparison with a running SUMO.
"""

import jax
import numpy as np
import pytest

from mbtl_jax.envs.traffic.road import make_empty_road, step_road
from mbtl_jax.envs.traffic.trips import (
    NO_JUNCTION_STOP_LINES,
    make_regular_demand,
    sample_car_demand,
    simulate_trips,
)

# (inflow, green): trips, speed, time, time stopped, fuel
REGULAR_RESULTS = {
    (50, 4): (10, 6.71, 72.00, 15.10, 60.96),
    (300, 4): (15, 6.71, 72.00, 14.50, 60.98),
    (150, 12): (29, 6.18, 78.36, 23.24, 65.69),
    (300, 12): (38, 5.30, 94.47, 37.89, 78.48),
    (50, 24): (10, 7.35, 75.20, 25.20, 62.80),
    (250, 20): (47, 5.69, 84.98, 31.56, 70.84),
    (300, 24): (55, 5.49, 88.15, 35.55, 73.39),
}
# On IntersectionZoo's original network: mean and standard deviation over 10 seeds of trips, speed and time.
RANDOM_RESULTS = {
    (50, 4): ((9.1, 2.8), (7.01, 0.22), (69.9, 3.0)),
    (300, 4): ((15.0, 0), (3.61, 0.72), (168, 39)),
    (150, 12): ((27.8, 5.5), (6.23, 0.30), (79.8, 4.6)),
    (300, 12): ((37.7, 1.3), (4.67, 0.92), (118, 30)),
    (50, 24): ((9.6, 2.6), (7.08, 0.96), (75.3, 6.7)),
    (250, 20): ((47.0, 7.9), (5.93, 0.26), (83.6, 4.6)),
    (300, 24): ((53.9, 7.3), (5.74, 0.24), (86.5, 4.1)),
}
# One car with 20 s of green: time, metres from the start of the feeder, speed.
SINGLE_CAR_TRAJECTORY = [
    (0.5, 5.10, 5.000),
    (1, 7.78, 5.365),
    (10, 84.77, 11.028),
    (20, 211.36, 13.542),
    (25, 251.51, 4.014),
    (40, 256.20, 0),
    (70, 287.89, 6.632),
    (90, 485.64, 4.660),
    (140, 609.86, 11.769),
]


@pytest.mark.parametrize(("inflow", "green"), REGULAR_RESULTS)
def test_regular_departures_match_sumo_within_one_percent(inflow, green):
    actual = simulate_trips(make_regular_demand(inflow), green, NO_JUNCTION_STOP_LINES)
    assert actual.trips == REGULAR_RESULTS[inflow, green][0]
    np.testing.assert_allclose(actual, REGULAR_RESULTS[inflow, green], rtol=0.01)


@jax.jit
def simulate_random_arrivals(inflow, green):
    """Return the trip count, mean speed and mean time for each of 100 seeds."""
    keys = jax.random.split(jax.random.key(0), 100)
    return jax.vmap(lambda key: simulate_trips(sample_car_demand(key, inflow), green)[:3])(keys)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(("inflow", "green"), RANDOM_RESULTS)
def test_random_arrivals_match_sumo_within_three_standard_errors(inflow, green):
    actual = np.array(simulate_random_arrivals(inflow, green))
    expected_mean, expected_std = np.transpose(RANDOM_RESULTS[inflow, green])
    # Variances are pooled because 10 seeds can miss the rare jams: at (50, 4), the standard deviation of
    # SUMO's trip time is 3 s over 10 seeds and more than 10 s over 100.
    variance = (9 * expected_std**2 + 99 * actual.var(1, ddof=1)) / 108
    assert (abs(actual.mean(1) - expected_mean) < 3 * np.sqrt(variance * (1 / 10 + 1 / 100))).all()


def test_single_car_trajectory_matches_sumo():
    demand = make_regular_demand(1)

    def step(road, _):
        road, _ = step_road(road, demand, 20, upstream_stop_lines=NO_JUNCTION_STOP_LINES)
        return road, (road.position[0] + 257.2, road.speed[0])

    _, (positions, speeds) = jax.jit(lambda: jax.lax.scan(step, make_empty_road(), length=280))()
    times, expected_positions, expected_speeds = np.transpose(SINGLE_CAR_TRAJECTORY)
    steps = (2 * times - 1).astype(int)
    np.testing.assert_allclose(np.asarray(positions)[steps], expected_positions, atol=0.1)
    np.testing.assert_allclose(np.asarray(speeds)[steps], expected_speeds, atol=0.05)
