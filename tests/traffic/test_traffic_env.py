"""The traffic environment: its invariants, its reward, and learning with the suite's PPO settings."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.envs.base import Outcome
from mbtl_jax.envs.traffic import AGENT_COUNT, ENVIRONMENT, Measures, measures
from mbtl_jax.envs.traffic.drivers import Driver, compute_fuel_rate, sample_drivers
from mbtl_jax.envs.traffic.env import HORIZON, WARM_UP_STEPS, compute_reward
from mbtl_jax.envs.traffic.road import (
    NO_SLOT,
    RING_SIZES,
    ROAD_END,
    Road,
    is_in_zone,
    make_empty_road,
    sample_demand,
    step_road,
)

pytestmark = pytest.mark.usefixtures("optimised")
MAX_ACTION = ENVIRONMENT.actions.high[0]


class Episode(NamedTuple):
    """The final measures of an episode, and its other values with a leading axis of steps."""

    measures: Measures
    roads: Road
    agent_slots: np.ndarray
    outcomes: Outcome


@jax.jit
def scan_episode(key, context, min_action, max_action):
    def step(state, step_key):
        action = jax.random.uniform(step_key, (AGENT_COUNT, 1), minval=min_action, maxval=max_action)
        state, outcome = ENVIRONMENT.step(step_key, state, action, context)
        return state, (state.road, state.seats, outcome)

    initial_state, _ = ENVIRONMENT.reset(key, context)
    state, history = jax.lax.scan(step, initial_state, jax.random.split(key, HORIZON))
    return Episode(measures(state), *history)


@cache
def run_episode(seed=0, action_range=(MAX_ACTION, MAX_ACTION), **context):
    """Return the `Episode` for actions sampled uniformly from `action_range`, as NumPy arrays."""
    context = {name: float(value) for name, value in ENVIRONMENT.context(**context).items()}
    return jax.device_get(scan_episode(jax.random.key(seed), context, *map(float, action_range)))


def run_random_episode(seed):
    rng = np.random.default_rng(seed)
    inflow, green, penetration, min_action = rng.uniform((50, 2, 0.1, -2.6), (900, 40, 1, 0))
    return run_episode(seed, (min_action, MAX_ACTION), inflow=inflow, green=green, penetration=penetration)


@pytest.mark.parametrize("seed", range(8))
def test_vehicles_are_conserved_and_ordered(seed):
    episode = run_random_episode(seed)
    roads = episode.roads
    is_occupied = roads.position < ROAD_END
    trip_count = roads.entered[-1].sum() - is_occupied[-1].sum()
    assert trip_count == round(episode.measures.throughput * HORIZON / 2 / 3600) > 0
    assert (roads.speed[is_occupied] >= 0).all() and (roads.speed[is_occupied] <= 14).all()
    for step in range(0, HORIZON, 7):
        position, length = roads.position[step], roads.driver.length[step]
        queue = sorted(np.flatnonzero(is_in_zone(position)), key=lambda slot: -position[slot])
        assert list(roads.leader[step, queue[1:]]) == queue[:-1]
        assert (position[queue[1:]] < (position - length)[queue[:-1]]).all()


@pytest.mark.parametrize("seed", range(8))
def test_agent_controls_one_vehicle_from_entry_to_exit(seed):
    _, roads, agent_slots, outcomes = run_random_episode(seed)
    is_active = outcomes.observation.active
    steps, _ = np.nonzero(is_active)
    assert len(steps) and roads.driver.controlled[steps, agent_slots[is_active]].all()
    assert is_in_zone(roads.position[steps, agent_slots[is_active]]).all()
    has_changed = is_active[:-1] & (agent_slots[:-1] != agent_slots[1:])
    np.testing.assert_array_equal(outcomes.terminated[1:], has_changed)
    assert not is_active[outcomes.terminated].any()
    steps, _ = np.nonzero(has_changed)
    assert (roads.position[steps, agent_slots[:-1][has_changed]] > ROAD_END - 7).all()
    assert abs(outcomes.observation.observation[is_active]).max() < 6


def test_traffic_continues_when_agents_and_ring_buffer_are_full():
    _, roads, agent_slots, _ = run_episode(inflow=1500, green=4, penetration=1)
    assert is_in_zone(roads.position).sum(1).max() > AGENT_COUNT == (agent_slots != NO_SLOT).sum(1).max()
    assert (roads.position[:, : RING_SIZES[0]] < ROAD_END).all(1).any()
    assert roads.entered[-1].sum() > 2 * RING_SIZES[0]


def test_maximum_action_equals_uncontrolled_driving():
    @jax.jit
    def run_uncontrolled(key):
        demand, step_count = sample_demand(key, 250, 0.5), WARM_UP_STEPS + HORIZON
        return jax.lax.fori_loop(
            0, step_count, lambda _, road: step_road(road, demand, 20)[0], make_empty_road()
        )

    expected = run_uncontrolled(jax.random.key(0))
    np.testing.assert_allclose(run_episode().roads.position[-1], expected.position, atol=0.01)


def test_score_equals_mean_agent_reward_at_full_penetration():
    episode = run_episode(action_range=(-1, MAX_ACTION), inflow=80, penetration=1)
    was_active = episode.outcomes.observation.active[:-1]
    assert episode.measures.score == pytest.approx(episode.outcomes.reward[1:][was_active].mean(), abs=2e-3)


def test_blocked_road_has_low_score_and_throughput():
    blocked = run_episode(action_range=(-2, -2)).measures
    assert blocked.score < -2 < run_episode().measures.score and blocked.throughput < 20


def test_empty_road_has_zero_measures():
    assert run_episode(inflow=0).measures == (0, 0, 0, 0)


def test_actions_have_no_effect_at_zero_penetration():
    assert run_episode(penetration=0).measures == run_episode(action_range=(-2, -2), penetration=0).measures


def test_each_axis_changes_traffic_in_expected_direction():
    default = run_episode().measures
    assert run_episode(inflow=100).measures.throughput < 0.6 * default.throughput
    assert run_episode(green=4).measures.speed < 0.8 * default.speed
    assert run_episode(penetration=1).measures.speed > run_episode(penetration=0).measures.speed


@pytest.mark.parametrize("axis", ["inflow=-10:100:2", "green=0:20:2", "penetration=10:60:2"])
def test_out_of_range_axis_is_rejected(axis):
    with pytest.raises(mbtl.InputError, match=axis.split("=")[0]):
        mbtl.suite("traffic", axes=[axis])


def test_nan_action_gives_nan_score():
    assert np.isnan(run_episode(action_range=(np.nan, np.nan)).measures.score)


def test_sampled_drivers_match_calibrated_distribution():
    drivers = Driver(*np.asarray(jax.jit(lambda key: sample_drivers(key, 20_000, 0.3))(jax.random.key(0))).T)
    is_human = drivers.controlled == 0
    assert is_human.mean() == pytest.approx(0.7, abs=0.01)
    assert (drivers.length[is_human] == 6).mean() == pytest.approx(0.472, abs=0.015)
    assert drivers.deceleration[is_human & (drivers.length < 7)].mean() == pytest.approx(1.665, abs=0.005)
    assert np.min(drivers[:5]) > 0


def test_reward_and_fuel_match_reference_values():
    speed, acceleration = np.array([0.0, 10.0]), np.array([0.0, 1.0])
    np.testing.assert_allclose(compute_fuel_rate(speed, acceleration), [0.78, 1.10], atol=0.005)
    np.testing.assert_allclose(jax.jit(compute_reward)(speed, acceleration), [-2.4363, 0.2140], atol=1e-4)


def test_state_stays_float32_with_x64():
    with jax.enable_x64():
        key, context = jax.random.key(0), jax.tree.map(np.float64, ENVIRONMENT.context())
        state, _ = jax.eval_shape(ENVIRONMENT.reset, key, context)
        results = jax.eval_shape(ENVIRONMENT.step, key, state, jnp.zeros((AGENT_COUNT, 1)), context)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state, results))} == {"float32", "int32", "bool"}


def test_trained_policy_outperforms_uncontrolled_driving():
    suite, key = mbtl.suite("traffic", "quick", checkpoints=1), jax.random.key(0)
    context = {"inflow": 150.0, "green": 16.0, "penetration": 0.6}
    contexts = {name: [value] for name, value in context.items()}
    policies = mbtl.train(suite.env, suite.ppo, key[None], contexts)
    uncontrolled_score = np.mean([run_episode(seed, **context).measures.score for seed in range(16)])
    assert (
        mbtl.cross_evaluate(suite.env, policies, contexts, key, episodes=16)[0, 0] > uncontrolled_score + 0.2
    )
