"""The crop environment: its episodes, its input checks, and learning with the suite's PPO settings."""

from functools import partial
from itertools import product

import jax
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.envs.crop import ENVIRONMENT, Weather, environment
from mbtl_jax.envs.crop.field import MAIZE, SOYBEAN, WEEK_COUNT, init_soil, simulate_years
from mbtl_jax.envs.crop.weather import generate_site_weather

pytestmark = pytest.mark.usefixtures("optimised")
KEY = jax.random.key(0)


@partial(jax.jit, static_argnums=0)
def run_plans(env, plans, context):
    """Return the outcomes [plans, years] of the action sequences `plans` [plans, years, 2]."""
    initial_state, _ = env.reset(KEY, context)

    def run_plan(plan):
        return jax.lax.scan(lambda state, action: env.step(KEY, state, action, context), initial_state, plan)[
            1
        ]

    return jax.vmap(run_plan)(plans)


def make_plans(env):
    """Return continuous soybean for each week, then a soybean-maize rotation for each pair of weeks."""
    cycles = [[(SOYBEAN, week)] for week in range(WEEK_COUNT)]
    cycles += [[(SOYBEAN, first), (MAIZE, second)] for first, second in product(range(WEEK_COUNT), repeat=2)]
    return np.array([np.resize(cycle, (env.horizon, 2)) for cycle in cycles])


def compute_revenues(env, **context):
    return np.asarray(run_plans(env, make_plans(env), env.context(**context)).reward).sum(1)


@pytest.mark.parametrize(
    ("env", "years"), [(ENVIRONMENT, range(19)), (ENVIRONMENT.evaluation, range(18, 35))]
)
def test_episode_uses_its_years_and_observes_previous_crops(env, years):
    plans, context = make_plans(env), env.context(sunlight=1.5, temperature=1.25, rain=0.5)
    history, revenue, terminated = (np.asarray(leaf)[100] for leaf in run_plans(env, plans, context))
    weather = generate_site_weather().select_years(np.array(years)).scale_series(1.5, 1.25, 0.5)
    grain = np.asarray(simulate_years(init_soil(), weather, *plans[100].T)[1].grain)
    np.testing.assert_allclose(revenue, grain * np.resize([363.40, 178.34], len(years)), rtol=1e-3)
    assert list(np.flatnonzero(terminated)) == [len(years) - 1]
    assert list(history[1, :4]) == [MAIZE, SOYBEAN, -1, -1]


def test_best_plan_depends_on_context():
    best_indices = {
        compute_revenues(ENVIRONMENT, sunlight=sunlight, temperature=temperature, rain=rain).argmax()
        for sunlight, temperature, rain in product((0.5, 3.0), (0.75, 1.25, 2.0), (0.5, 3.0))
    }
    assert len({index for index in best_indices if index < WEEK_COUNT}) > 1  # continuous soybean
    assert max(best_indices) >= WEEK_COUNT  # a soybean-maize rotation


def test_constant_weather_sets_horizon_and_makes_sowing_week_irrelevant():
    env = environment(Weather(*(np.full((3, 365), value) for value in (15.0, 20.0, 15.0, 2.0))))
    revenues = np.asarray(run_plans(env, make_plans(env)[:WEEK_COUNT], env.context()).reward)
    assert revenues.shape == (WEEK_COUNT, 3) and revenues.min() > 0
    np.testing.assert_allclose(revenues[:, -1], revenues[0, -1], rtol=0.02)


def test_weather_with_leap_days_is_rejected():
    with pytest.raises(mbtl.InputError, match="365"):
        environment(Weather(*np.ones((4, 3, 366))))


def test_temperature_axis_in_degrees_is_rejected():
    with pytest.raises(mbtl.InputError, match="temperature"):
        mbtl.suite("crop", axes=["temperature=15:40:6"])


def test_state_stays_float32_with_x64():
    with jax.enable_x64():
        context = jax.tree.map(np.float64, ENVIRONMENT.context())
        state, _ = jax.eval_shape(ENVIRONMENT.reset, KEY, context)
        results = jax.eval_shape(ENVIRONMENT.step, KEY, state, np.array([1, 4]), context)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state, results))} == {"float32", "int32", "bool"}


def test_ppo_revenue_is_close_to_best_rotation_on_average():
    suite, contexts = mbtl.suite("crop", "quick"), {"sunlight": [0.5, 1.0, 2.0, 3.0]}
    policies = mbtl.train(suite.env, suite.ppo, jax.random.split(KEY, 4), contexts)
    ppo_revenues = np.diag(mbtl.cross_evaluate(suite.env, policies, contexts, KEY, episodes=1))
    rotation_revenues = []
    for sunlight in contexts["sunlight"]:
        best_index = compute_revenues(ENVIRONMENT, sunlight=sunlight).argmax()
        rotation_revenues.append(compute_revenues(ENVIRONMENT.evaluation, sunlight=sunlight)[best_index])
    assert np.mean(ppo_revenues / rotation_revenues) > 0.95
