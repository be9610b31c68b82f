"""Training and scoring through the public functions, and the conditions under which they use kernels."""

import json
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import mbtl_jax as mbtl
from mbtl_jax.cli import main
from mbtl_jax.envs.walker import WALKER
from mbtl_jax.kernels import dispatch
from mbtl_jax.training import devices, programs
from mbtl_jax.training.cross_evaluation import evaluate_chunk

KEY = jax.random.key(0)
PPO = mbtl.PPO(
    steps=32, envs=4, rollout=4, epochs=1, minibatches=2, checkpoints=2, checkpoint_episodes=2, bfloat16=True
)


def make_drift_env():
    """Return a new environment, for which nothing has been traced. A huge `gain` makes training diverge.

    Like the walker, it has a table in its state that is too large for registers, and a loop in its step.
    """

    def reset(key, context):
        position, winds = jnp.split(jax.random.normal(key, (72,)), [2])
        return (position, winds, jnp.int32(0)), position

    def step(key, state, action, context):
        position, winds, time = state
        velocity = context["gain"] * action + winds.at[7 * time].get(mode="clip")
        position = jax.lax.fori_loop(0, 3, lambda _, position: position + 0.1 * velocity, position)
        return (position, winds, time + 1), mbtl.Outcome(position, -jnp.sum(position**2), position[0] > 1.5)

    return mbtl.Environment(reset, step, mbtl.Box((-1,), (1,)), 5, {"gain": 1.0})


def list_training_kernels(ppo, **context):
    train = partial(mbtl.train_policy, make_drift_env(), ppo)
    return dispatch.list_kernel_names(jax.make_jaxpr(train)(KEY, context))


def test_training_matches_plain_path_and_preserves_state_layout(failing_checks, monkeypatch):
    # The interpreter's callbacks cannot be in a loop under `vmap`.
    monkeypatch.setattr(
        devices, "map_over_devices", lambda f, batch, *shared: jax.lax.map(lambda one: f(one, *shared), batch)
    )
    env, keys = make_drift_env(), jax.random.split(KEY, 3)
    # The last policy's only task is non-finite.
    tasks = mbtl.Mixture({"gain": np.float32([0.5, 1, 3e38])}, np.float32([[1, 1, 0], [0, 1, 0], [0, 0, 1]]))
    learn = partial(mbtl.learn, env, keys=keys, contexts=tasks, chunk=3)
    with dispatch.kernels_enabled(False):
        start = learn(replace(PPO, bfloat16=False)).states  # Adam's step count must carry over from here.
        expected = learn(replace(PPO, bfloat16=False), start=start)
    with programs.record_kernels() as names:
        actual = learn(PPO, start=start)
    assert names == {"rollout", "forward", "update", "episodes"}
    assert jax.tree.map(jax.typeof, actual.states) == jax.tree.map(jax.typeof, expected.states)
    assert actual.policies.failed.tolist() == expected.policies.failed.tolist() == [False, False, True]

    def summarize_result(result):
        states = jax.tree.map(lambda leaf: leaf[:2], result.states)
        change = jax.tree.map(lambda new, old: new - old[:2], states.parameters, start.parameters)
        curves = {name: np.nan_to_num(values[:2]) for name, values in result.curves.items()}
        return ravel_pytree(change)[0], states.optimiser, states.best.score, states.observations, curves

    errors = jax.tree.map(
        dispatch.compute_relative_error, summarize_result(actual), summarize_result(expected)
    )
    assert np.max(jax.tree.leaves(errors)) < 0.01, errors


def test_scoring_matches_plain_path_with_mask_and_failed_policy(failing_checks):
    env, contexts = make_drift_env(), {"gain": np.linspace(0.5, 2, 70, dtype=np.float32)}
    policies = jax.vmap(lambda key: PPO.policy(env, PPO.init(env, key, {})))(jax.random.split(KEY, 2))
    policies = policies.replace(
        weights=jax.tree.map(lambda leaf: leaf.at[0].multiply(3).at[1].set(np.nan), policies.weights)
    )
    episode_mask = np.random.default_rng(0).random((70, 3)) < 0.8
    evaluate = partial(evaluate_chunk, env, policies, contexts, KEY, (2, 1), episode_mask)
    with dispatch.kernels_enabled(False):
        expected = evaluate()
    with programs.record_kernels() as names:
        actual = evaluate()
    assert names == {"episodes"} and np.isnan(actual[1]).all()
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


@dataclass(frozen=True)
class CustomPPO(mbtl.PPO):
    pass


@pytest.mark.usefixtures("failing_checks")
@pytest.mark.parametrize(
    "ppo",
    [replace(PPO, bfloat16=False), replace(PPO, width=32), replace(PPO, depth=3), CustomPPO(**vars(PPO))],
)
def test_unsupported_settings_use_plain_path(ppo):
    assert not list_training_kernels(ppo)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("update", set()),
        ("forward", set()),
        ("rollout", {"forward", "update", "episodes"}),
        ("episodes", {"forward", "update", "rollout"}),
    ],
)
def test_kernel_is_disabled_by_failed_check(failing_checks, name, expected):
    failing_checks.add(name)
    assert list_training_kernels(PPO) == expected


@pytest.mark.usefixtures("failing_checks")
def test_non_float32_context_uses_plain_path():
    assert list_training_kernels(PPO, gain=np.float32(1))
    assert not list_training_kernels(PPO, gain=np.uint32(1))


@pytest.mark.parametrize("passes", [False, True])
def test_walker_step_kernel_requires_passed_check(failing_checks, passes):
    failing_checks.update([] if passes else ["step"])
    state, _ = jax.eval_shape(WALKER.reset, KEY, WALKER.defaults)
    jaxpr = jax.make_jaxpr(lambda state: WALKER.step(KEY, state, jnp.zeros(4), WALKER.defaults))(state)
    assert dispatch.list_kernel_names(jaxpr) == ({"step"} if passes else set())


@pytest.mark.usefixtures("failing_checks")
def test_fingerprint_does_not_depend_on_kernels(monkeypatch):
    with_kernels = programs.compute_fingerprint(replace(WALKER), ())
    monkeypatch.setenv("MBTL_KERNELS", "0")
    assert programs.compute_fingerprint(replace(WALKER), ()) == with_kernels


@pytest.mark.usefixtures("failing_checks")
def test_flag_and_x64_disable_all_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("MBTL_KERNELS", "1")
    with jax.enable_x64():
        assert not dispatch.is_available()
    assert dispatch.is_available()
    assert main(["matrix", "unknown", "--no-kernels", "--out", str(tmp_path / "matrix.npz")]) == 2
    assert not list_training_kernels(PPO)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(lambda x: 1.01 * x, "exceeds"), (lambda x: x * np.nan, "exceeds"), (lambda x: x @ x @ x, "failed")],
)
def test_incorrect_kernel_is_rejected_under_jit(caplog, kernel, message):
    check = dispatch.cache_check(lambda: dispatch.verify_kernel("test", kernel, jnp.abs, [np.ones(3)], 1e-3))
    assert not jax.jit(lambda: check().result())()
    assert message in caplog.text


@pytest.mark.usefixtures("failing_checks")
def test_run_and_matrix_record_kernel_names(tmp_path):
    # With float32 training, only scoring uses a kernel.
    ppo = replace(PPO, bfloat16=False, checkpoints=1)
    suite = mbtl.Suite(
        "drift", make_drift_env(), (mbtl.Axis("gain", 1, 2, 2),), ppo, budget=2, seeds=1, episodes=1
    )
    mbtl.run(suite, tmp_path / "run", method="random", checked=False)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["kernels"] == ["episodes"]
    mbtl.matrix(suite, tmp_path / "matrix.npz", multitask=False, checked=False)
    assert mbtl.load_matrix(tmp_path / "matrix.npz").made["kernels"] == ["episodes"]
