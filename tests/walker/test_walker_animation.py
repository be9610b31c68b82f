"""Animations and sketches of the walker and of Brax's robots."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from box2d_walker import get_pose_and_velocity, open_box2d_walker
from PIL import Image

import mbtl_jax as mbtl
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.walker import WALKER, episode
from mbtl_jax.report.animation import HEIGHT, WIDTH, animate
from mbtl_jax.training import normalization
from mbtl_jax.training.ppo.networks import MLP, ActorPolicy


def make_untrained_policy(env=WALKER, observation_size=24):
    network = MLP(8, 1, len(env.actions.low), 0.01)
    weights = network.init(jax.random.key(0), np.zeros(observation_size, np.float32))
    return ActorPolicy(
        weights,
        env.actions,
        normalization.init_moments(observation_size),
        network,
        Layout.from_size(observation_size),
    )


def test_gif_shows_episode_in_real_time(tmp_path):
    path = tmp_path / "new" / "fall.gif"
    env = mbtl.suite("walker").env
    # `animate` simulates the full horizon, even after a fall.
    env = replace(env, evaluation=replace(env.evaluation, horizon=400))
    summary = animate(env, make_untrained_policy(), {"gravity": 14, "scale": 24}, path)
    assert 20 < summary.steps < 400 and summary.score < -80  # The episode ends with a fall, which costs 100.
    with Image.open(path) as gif:
        assert (gif.size, gif.n_frames) == ((WIDTH, HEIGHT), (summary.steps + 1) // 2)
        assert gif.info["duration"] == 40
        first_frame = np.asarray(gif.convert("RGB"))
        gif.seek(gif.n_frames - 1)
        assert (first_frame != np.asarray(gif.convert("RGB"))).any(axis=-1).mean() > 0.01


def test_walker_sketch_matches_box2d_shapes():
    with open_box2d_walker(scale=20) as env:
        env.reset(seed=0)
        for _ in range(12):
            env.step(np.array([1, -1, -1, 1.0]))
    bodies = [env.hull, *env.legs]
    pose, _ = get_pose_and_velocity(env)
    context = WALKER.context(scale=20)
    state = jax.jit(episode.init_state)(pose, np.zeros(7), np.array(env.terrain_y), context)[0]
    sketch = jax.jit(WALKER.sketch)(state, context)
    for body, outline in zip(bodies, np.asarray(sketch.parts), strict=True):
        for corner in body.fixtures[0].shape.vertices:
            assert np.linalg.norm(outline - tuple(body.transform * corner), axis=1).min() < 0.02
    np.testing.assert_allclose(sketch.rays[:, 1], [tuple(ray.p2) for ray in env.lidar], atol=0.01)


def test_brax_sketch_matches_model_heights():
    env = mbtl.suite("brax-walker2d").env
    sketch = jax.jit(lambda key: env.sketch(env.reset(key, env.context())[0], env.context()))(
        jax.random.key(0)
    )
    heights, radii = np.asarray(sketch.parts[..., 1]), np.asarray(sketch.radii)
    assert len(heights) == 7
    assert (heights.max(axis=1) + radii).max() == pytest.approx(1.5, abs=0.02)  # from the MJCF file
    assert (heights.min(axis=1) - radii).min() == pytest.approx(0.04, abs=0.02)


def test_brax_animation_ends_at_horizon(tmp_path):
    env = mbtl.from_brax("inverted_pendulum", horizon=4)
    summary = animate(env, make_untrained_policy(env, 4), {"mass": 1.5}, tmp_path / "pole.gif")
    assert (summary.steps, summary.score) == (4, 4)  # The reward is 1 per step while the pole is upright.
    with Image.open(tmp_path / "pole.gif") as gif:
        assert gif.n_frames > 1


def test_invalid_argument_raises_input_error(tmp_path):
    policy, path = make_untrained_policy(), tmp_path / "walk.gif"
    failed_policy = jax.tree.map(lambda leaf: leaf * np.nan, policy)
    undrawable_env = mbtl.Environment(WALKER.reset, WALKER.step, WALKER.actions, WALKER.horizon)
    for arguments, message in [
        ((undrawable_env, policy, {}, path), "cannot be drawn"),
        ((WALKER, policy, {"mass": 1}, path), "unknown axis 'mass'"),
        ((WALKER, policy, {"scale": 0}, path), "axis 'scale' must lie between"),
        ((WALKER, policy, {}, tmp_path / "walk.mp4"), r"\.gif file"),
        ((WALKER, failed_policy, {}, path), "failed in training"),
    ]:
        with pytest.raises(mbtl.InputError, match=message):
            animate(*arguments)
    assert not list(tmp_path.iterdir())
