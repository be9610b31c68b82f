"""The interfaces for research code: traced coefficients, warm starts, mixtures, networks and memory."""

from dataclasses import replace
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_envs import SMALL_PPO, goal_bandit_env, image_bandit_env, make_image_observation

import mbtl_jax as mbtl
from mbtl_jax.training import devices, sizing

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
GOALS = {"goal": np.array([0.0, 2.0])}


def list_actions(policies):
    return [float(policy(np.ones(2))[0]) for policy in policies]


@pytest.fixture(scope="module")
def result():
    return mbtl.learn(goal_bandit_env, SMALL_PPO, KEYS, GOALS, chunk=1)


def test_learning_rate_varies_under_vmap_and_per_policy():
    def train_with_rate(rate):
        return mbtl.train_policy(
            goal_bandit_env, replace(SMALL_PPO, learning_rate=rate), KEYS[0], {"goal": 2.0}
        )

    rates, keys = np.array([0, 0.02]), KEYS[np.array([0, 0])]
    vmapped = jax.jit(jax.vmap(train_with_rate))(rates)
    batched = mbtl.train(
        goal_bandit_env, replace(SMALL_PPO, learning_rate=rates), keys, {"goal": [2, 2]}, chunk=1
    )
    np.testing.assert_allclose([list_actions(vmapped), list_actions(batched)], [[1, 2]] * 2, atol=0.15)


def test_warm_start_from_stored_state(result, tmp_path):
    mbtl.save_state(tmp_path / "states", result.states)
    template = jax.eval_shape(partial(SMALL_PPO.init, goal_bandit_env), KEY, {"goal": 0.0})
    states = mbtl.load_state(tmp_path / "states", template)
    chex.assert_trees_all_equal(
        *(tree._replace(key=jax.random.key_data(tree.key)) for tree in (states, result.states))
    )
    fine_tune = partial(
        mbtl.train, goal_bandit_env, keys=KEYS, contexts={"goal": [1, 1]}, start=states, chunk=1
    )
    frozen, tuned = (fine_tune(replace(SMALL_PPO, learning_rate=rate)) for rate in (0.0, 0.05))
    np.testing.assert_allclose([list_actions(frozen), list_actions(tuned)], [[0, 2], [1, 1]], atol=0.3)
    with pytest.raises(mbtl.InputError, match="another structure"):
        mbtl.load_state(tmp_path / "states", {"weights": np.zeros(1)})
    with pytest.raises(mbtl.InputError, match="warm start needs the same"):
        fine_tune(replace(SMALL_PPO, critic_sees_context=True))


def test_mixture_weights_apply_without_recompilation(caplog):
    def train_with_weights(weights):
        mixture = mbtl.Mixture({"goal": np.array([0.0, 9.0, 2.0])}, weights)  # Goal 9 gives NaN rewards.
        return mbtl.train(goal_bandit_env, SMALL_PPO, KEYS[:1], mixture)

    first = train_with_weights([3, 0, 1])
    with jax.log_compiles():
        second = train_with_weights([0, 0, 1])
    assert "_update_batch" not in caplog.text
    np.testing.assert_allclose(list_actions(first) + list_actions(second), [0.5, 2], atol=0.3)
    with pytest.raises(mbtl.InputError, match="weights"):
        train_with_weights([0, 0, 0])


def test_cross_evaluate_under_jit_matches_direct_call(result):
    policies, evaluate = result.policies, partial(mbtl.cross_evaluate, key=KEY, episodes=3)
    evaluate_goals = partial(evaluate, goal_bandit_env)
    expected = evaluate_goals(policies, GOALS, chunk=1)
    np.testing.assert_allclose(jax.jit(evaluate_goals)(policies, GOALS), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: evaluate_goals(policies, GOALS))(), expected, rtol=1e-5)
    with pytest.raises(mbtl.InputError, match="unknown axis 'gaol'"):
        jax.jit(partial(evaluate, replace(goal_bandit_env, defaults={"goal": 0.0})))(
            policies, {"gaol": np.ones(2)}
        )


class Torso(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.tanh(
            nn.Dense(8)(observation["camera"]["image"].sum(axis=2) + observation["speed"][:, None])
        )


@pytest.mark.parametrize("network", [None, Torso()], ids=["default", "custom"])
def test_dict_and_image_observations_train_save_and_load(network, tmp_path):
    policies = mbtl.train(image_bandit_env, replace(SMALL_PPO, network=network), KEYS[:1], {})
    assert mbtl.cross_evaluate(image_bandit_env, policies, {}, KEY, 20) == 4
    mbtl.save_policy(tmp_path / "policy", policies[0])
    loaded = mbtl.load_policy(tmp_path / "policy", like=policies[0] if network else None)
    assert jax.jit(lambda rows: loaded(jax.vmap(make_image_observation)(rows)))(
        np.array([2, 0, 1])
    ).tolist() == [2, 0, 1]
    with pytest.raises(mbtl.InputError, match=r"camera/image \[3, 2\], speed \[\] was given"):
        loaded(np.zeros(7))
    if network:
        with pytest.raises(mbtl.InputError, match="custom network"):
            mbtl.load_policy(tmp_path / "policy")


@pytest.mark.parametrize(
    ("network", "cause"), [(nn.BatchNorm(False), "batch_stats"), (jnp.tanh, "flax.linen.Module")]
)
def test_unsupported_network_is_rejected(network, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        mbtl.train(goal_bandit_env, replace(SMALL_PPO, network=network), KEYS, GOALS)


def test_accelerator_chunk_size_follows_custom_network_memory(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(devices, "get_memory_budget", lambda: 2**23)
    narrow, wide = (
        sizing.compute_training_chunk_size(
            goal_bandit_env, replace(SMALL_PPO, network=nn.Dense(width)), GOALS, 1000
        )
        for width in (2, 2000)
    )
    assert narrow > 20 * wide


class StepCounterPolicy(mbtl.Policy):
    def initial_memory(self):
        return 0.0

    def act(self, observation, memory):
        return (self.weights + memory)[None], memory + 1


def test_memory_resets_when_episode_or_agent_ends():
    observation = mbtl.Agents(np.zeros((2, 1)), np.ones(2, bool))

    def step(key, time, action, context):
        terminated = jnp.array([False, time % 2 == 1])  # The second agent is replaced every two steps.
        return time + 1, mbtl.Outcome(observation, action[:, 0] * jnp.array([1, 100]), terminated)

    env = mbtl.Environment(lambda *_: (0, observation), step, mbtl.Box([0], [3]), 5)
    policy = StepCounterPolicy(np.float32(0), env.actions)
    # 40 episodes reuse 16 environments. The first agent's last action is clipped to 3.
    expected = (0 + 1 + 2 + 3 + 3) + 100 * (0 + 1 + 0 + 1 + 0)
    assert mbtl.cross_evaluate(env, policy[None], {}, KEY, 40) == expected
    with pytest.raises(mbtl.InputError, match="recurrent"):
        policy(np.zeros(1))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_stored_state_keeps_prng_implementation(impl, tmp_path):
    state = {"key": jax.random.key(3, impl=impl), "weights": np.ones(2, jnp.bfloat16)}
    mbtl.save_state(tmp_path / "state", state)
    for template in jax.eval_shape(lambda: state), state | {"key": KEY}:
        loaded = mbtl.load_state(tmp_path / "state", template)
        assert loaded["key"] == state["key"] and loaded["weights"].dtype == jnp.bfloat16
