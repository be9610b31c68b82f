"""The walker compared with Gymnasium's BipedalWalker on Box2D."""

import gymnasium
import jax
import numpy as np
import pytest
from box2d_walker import CONTACT_FLAG_INDICES, compute_step_errors, open_box2d_walker

from mbtl_jax.envs.walker import WALKER, robot, terrain

# gravity, scale, friction
CONTEXTS = {
    "default": (10, 30, 2.5),
    "low gravity and friction": (4, 42, 0.5),
    "high gravity": (16, 24, 4),
    "large hull": (6, 12, 2.5),
}

generate_terrains = jax.jit(jax.vmap(terrain.generate_heights, (0, None)))


@pytest.mark.parametrize("scale", [6, 18, 30, 48])
def test_masses_and_inertias_match_box2d(scale):
    with open_box2d_walker(scale=scale) as env:
        env.reset(seed=0)
    hull = env.hull
    assert robot.compute_hull_mass(scale) == pytest.approx(hull.mass, rel=1e-5)
    assert robot.HULL_CENTROID / scale == pytest.approx(tuple(hull.localCenter), abs=1e-6)
    central_inertia = hull.inertia - hull.mass * hull.localCenter.lengthSquared
    assert robot.compute_hull_inertia(scale) == pytest.approx(central_inertia, rel=1e-5)
    np.testing.assert_allclose(robot.LEG_MASSES, [leg.mass for leg in env.legs], rtol=1e-5)
    np.testing.assert_allclose(robot.LEG_INERTIAS, [leg.inertia for leg in env.legs], rtol=1e-5)


@pytest.fixture(scope="module", params=CONTEXTS)
def step_errors(request):
    context = dict(zip(WALKER.defaults, CONTEXTS[request.param], strict=True))
    return compute_step_errors(context, step_count=600)


def test_observations_and_rewards_match_box2d_after_one_step(step_errors):
    continuous_errors = np.delete(step_errors.observation, CONTACT_FLAG_INDICES, axis=1)
    assert np.median(continuous_errors, axis=0).max() < 0.005
    assert np.percentile(continuous_errors, 90, axis=0).max() < 0.06
    assert np.median(step_errors.reward) < 0.002


def test_contacts_and_terminations_match_box2d(step_errors):
    assert step_errors.contact.mean() < 0.05
    assert step_errors.terminated.mean() < 0.01


def test_lidar_matches_box2d_at_same_pose(step_errors):
    assert step_errors.lidar.max() < 1e-3


def test_initial_observation_matches_box2d_after_joints_close():
    with open_box2d_walker() as env:
        reset_observation, _ = env.reset(seed=0)
        expected, *_ = env.step(np.zeros(4))
    _, observation = jax.device_get(jax.jit(WALKER.reset)(jax.random.key(0), WALKER.context()))
    angle_indices = np.array([0, 4, 6, 9, 11])
    np.testing.assert_allclose(observation[angle_indices], expected[angle_indices], atol=0.01)
    np.testing.assert_allclose(observation[14:], expected[14:], atol=0.002)
    np.testing.assert_allclose(observation[14:], reset_observation[14:], atol=0.02)


@pytest.mark.parametrize("scale", [6, 30])
def test_terrain_statistics_match_box2d(scale):
    with open_box2d_walker(scale=scale) as env:
        expected = np.array([(env.reset(seed=seed), env.terrain_y)[1] for seed in range(60)])
    actual = np.asarray(generate_terrains(jax.random.split(jax.random.key(0), 60), np.float32(scale)))

    def compute_statistics(heights):
        rises = np.diff(heights[:, terrain.START_PAD_POINTS :])
        return rises.std(), (rises == 0).mean(), np.diff(rises).std()

    np.testing.assert_allclose(actual[:, :21], expected[:, :21], atol=1e-6)
    np.testing.assert_allclose(compute_statistics(actual), compute_statistics(expected), rtol=0.06)
    assert actual.std() == pytest.approx(expected.std(), rel=0.25)


def test_horizon_matches_gymnasium():
    assert gymnasium.spec("BipedalWalker-v3").max_episode_steps == WALKER.horizon
