"""`watch` on a run of a drawable toy environment."""

from dataclasses import replace

import jax.numpy as jnp
import pytest
import toy_envs
from PIL import Image

import mbtl_jax as mbtl
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch


def draw_triangle(time, context):
    """Return a triangle that moves forward by `context["goal"]` per step."""
    corners = jnp.array([[[0.0, 0], [1, 0], [0, 1]]]) + jnp.array([time * context["goal"], 0])
    return Sketch(corners, jnp.zeros(1), jnp.array([[-99.0, 0], [99, 0]]), jnp.zeros((0, 2, 2)))


ENV = DrawableEnvironment(**vars(toy_envs.goal_bandit_env), sketch=draw_triangle, step_seconds=0.04)
SUITE = replace(toy_envs.suite, env=ENV, budget=2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy_envs, "drawable_suite", SUITE, raising=False)
        yield mbtl.run("toy_envs:drawable_suite", tmp_path_factory.mktemp("run"), method="m", checked=False)


def test_watch_animates_assigned_policy_on_requested_task(run):
    path, episode = mbtl.watch(run.folder, 6)
    assert path.name == f"policy-{run.assignment[6]}-on-task-6-seed-0.gif"
    assert (episode.steps, episode.distance) == (4, pytest.approx(3 * 1.5))
    with Image.open(path) as gif:
        assert gif.n_frames == 4
    with pytest.raises(mbtl.InputError, match="exists"):
        mbtl.watch(run.folder, 6, out=path)


def test_watch_requires_suite_for_run_of_other_user(run, tmp_path, monkeypatch):
    monkeypatch.setattr("mbtl_jax.suites.locations.user_state_path", lambda name: tmp_path)
    with pytest.raises(mbtl.InputError, match="not built in"):
        mbtl.watch(run.folder, 1)
    assert mbtl.watch(run.folder, 1, suite=SUITE)[1].steps == 4
