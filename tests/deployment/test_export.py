"""The ONNX file against `deploy`, in ONNX Runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import toy_envs
from deployment.untrained import ROADS, UNTRAINED, assign_policies_in_turn
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.cli import main

AXES = [mbtl.Axis("goal", 0.02, 2, 3, log=True), ROADS, mbtl.Axis("constant", 1, 1, 1)]
MULTI_DISCRETE_ENV = toy_envs.make_bandit_env(
    lambda action, context: jnp.sum(action == context["road"]), mbtl.MultiDiscrete([3, 2])
)


@pytest.mark.parametrize(
    ("env", "show_context"),
    [(toy_envs.goal_bandit_env, True), (MULTI_DISCRETE_ENV, False), (toy_envs.image_bandit_env, True)],
    ids=["box", "multi", "dict"],
)
def test_exported_actions_match_deploy(env, show_context, tmp_path):
    suite = mbtl.Suite(
        "toy", env, AXES, UNTRAINED, budget=3, episodes=1, held_out=0, show_context=show_context
    )
    run, rng = run_suite(suite, "random", tmp_path), np.random.default_rng(0)
    assert main(["export", str(tmp_path)]) == 0
    with pytest.raises(mbtl.InputError, match="exists"):
        mbtl.export(run, tmp_path / "controller.onnx")

    contexts = np.float32([np.exp(rng.uniform(-5, 1, 200)), rng.integers(3, size=200), np.ones(200)]).T
    contexts[0, 0] = contexts[1, 1] = np.nan
    observations = np.float32(rng.normal(0, 8, (200, 2)))  # Many lie beyond the normalization's clip bound.
    inputs = {"observation": observations}
    if env is toy_envs.image_bandit_env:
        images, speeds = np.float32(rng.normal(0, 2, (200, 3, 2))), observations[:, 0]
        observations = {"camera": {"image": images}, "speed": speeds}
        inputs = {"observation/camera/image": images, "observation/speed": speeds}
    run = assign_policies_in_turn(run)
    session = onnxruntime.InferenceSession(mbtl.export(run, tmp_path / "all_policies.onnx"))
    (actions,) = session.run(["action"], {"context": contexts, **inputs})
    np.testing.assert_allclose(actions, jax.vmap(mbtl.deploy(run))(contexts, observations), atol=1e-4)
    assert len(np.unique(actions[2:])) > 1
