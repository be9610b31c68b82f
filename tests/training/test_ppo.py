"""PPO on environments with known solutions, and its components against reference implementations."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from toy_envs import SMALL_PPO, collect_random_steps, goal_bandit_env, make_bandit_env

import mbtl_jax as mbtl
from mbtl_jax.training import distributions, normalization
from mbtl_jax.training.algorithm import init_train_state, run_updates
from mbtl_jax.training.ppo import networks, rollout
from mbtl_jax.training.ppo.algorithm import Samples, make_minibatches

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
update_moments = jax.jit(normalization.update_moments)


def train_policy(env, ppo):
    return jax.jit(partial(mbtl.train_policy, env, ppo))(KEY, {})


@jax.jit
def apply_policy(policy, observation):
    return policy(observation)


def test_continuous_policies_learn_their_training_task():
    goals = {"goal": np.array([0.0, 2.0])}
    policies = mbtl.train(goal_bandit_env, SMALL_PPO, KEYS, goals, chunk=1)
    returns = mbtl.cross_evaluate(goal_bandit_env, policies, goals, KEY, 8)
    np.testing.assert_allclose(returns, [[0, -16], [-16, 0]], atol=2.5)
    assert np.diag(returns).min() > -0.2


@pytest.mark.parametrize(("space", "best"), [(mbtl.Discrete(5), 3), (mbtl.MultiDiscrete([2, 6]), [1, 4])])
def test_discrete_policies_learn_best_action(space, best):
    policy = train_policy(
        make_bandit_env(lambda action, _: jnp.sum(action == jnp.array(best)), space), SMALL_PPO
    )
    assert apply_policy(policy, np.zeros(2)).tolist() == best
    assert jax.eval_shape(policy.__call__, np.zeros((3, 7, 2))).shape == (3, 7, *np.shape(best))


def test_critic_distinguishes_truncation_from_termination():
    def step(key, time, action, context):
        terminates = context["terminates"]
        return time + 1, mbtl.Outcome(jnp.array([terminates * (time + 1.0)]), 1.0, terminates & (time >= 2))

    env = mbtl.Environment(lambda *_: (0, jnp.zeros(1)), step, mbtl.Discrete(2), 3)
    ppo = replace(SMALL_PPO, steps=16384, discount=0.8, normalise_rewards=False, normalise_observations=False)

    @jax.jit
    def learn_start_value(context):
        state, _ = run_updates(env, ppo, ppo.init(env, KEY, context), context, jnp.array([0, ppo.updates]))
        return networks.MLP(ppo.width, ppo.depth, 1).apply(state.parameters.critic, jnp.zeros((1, 1)))[0, 0]

    assert learn_start_value({"terminates": False}) == pytest.approx(1 / (1 - 0.8), abs=0.1)
    assert learn_start_value({"terminates": True}) == pytest.approx(1 + 0.8 + 0.64, abs=0.1)


@pytest.mark.parametrize("horizon", [1, 5, 40])
def test_advantages_match_reference_loop(horizon):
    rng, shape = np.random.default_rng(horizon), (12, 2, 3)
    observation, next_observation = rng.normal(size=(2, 12, 1, 2, 3))
    reward, terminated = rng.normal(size=shape), rng.random(shape) < 0.2
    time = np.arange(12)[:, None, None] + rng.integers(horizon, size=3)
    truncated = (time % horizon == horizon - 1) & ~terminated
    is_end = terminated | truncated
    next_observation[:-1] = np.where(is_end[:-1, None], next_observation[:-1], observation[1:])
    steps = rollout.Rollout(
        observation, next_observation, None, None, reward, None, None, terminated, truncated
    )
    ppo = mbtl.PPO(discount=0.9, gae_lambda=0.8)
    actual = np.asarray(
        jax.jit(partial(rollout.compute_advantages, ppo, horizon, lambda x: 2 * x[0] + 1))(steps)[0]
    )

    expected = 0
    for t in reversed(range(12)):
        value, next_value = 2 * observation[t, 0] + 1, 2 * next_observation[t, 0] + 1
        expected = reward[t] + 0.9 * ~terminated[t] * next_value - value + 0.72 * ~is_end[t] * expected
        np.testing.assert_allclose(actual[t], expected, atol=1e-4)


@pytest.mark.parametrize("reset_interval", [1, 4])
def test_rollout_draws_new_start_states_and_keeps_final_observations(reset_interval):
    env, context = replace(goal_bandit_env, reset_interval=reset_interval), {"goal": 1.0}

    @jax.jit
    def collect_steps(episodes, update_index):
        key = jax.random.fold_in(KEY, update_index)
        return collect_random_steps(env, SMALL_PPO, key, episodes, context, update_index)

    episodes, start_noise = jax.jit(partial(rollout.init_episodes, env, SMALL_PPO))(KEY, context), []
    for update_index in range(3):
        episodes, steps = jax.device_get(collect_steps(episodes, update_index))
        if update_index:  # The first episodes are truncated early, to stagger the step counters.
            assert set(steps.next_observation[:, 1][steps.truncated].tolist()) == {4}
            start_noise += steps.observation[:, 0][steps.observation[:, 1] == 0].tolist()
    assert len(set(start_noise)) == len(start_noise) == 32


@pytest.mark.parametrize("slot_share", [1.0, 0.4])
def test_shared_policy_ignores_inactive_slots(slot_share):
    def reset(key, context):
        active_key, cue_key = jax.random.split(key)
        active, cue = jax.random.uniform(active_key, (5,)) < 0.4, jax.random.bernoulli(cue_key, shape=(5,))
        return (active, cue), mbtl.Agents(jnp.where(active, cue, jnp.nan)[:, None], active)

    def step(key, state, action, context):
        (active, cue), (next_state, observation) = state, reset(key, context)
        return next_state, mbtl.Outcome(
            observation, jnp.where(active, action == cue, jnp.nan), ~next_state[0]
        )

    policy = train_policy(
        mbtl.Environment(reset, step, mbtl.Discrete(2), 6), replace(SMALL_PPO, slot_share=slot_share)
    )
    assert apply_policy(policy, np.array([[0.0], [1.0]])).tolist() == [0, 1]
    assert policy.statistics.mean[0] == pytest.approx(0.5, abs=0.03)


def test_best_checkpoint_is_kept_unless_training_fails():
    # The score is the negative reward, so training makes every checkpoint worse than the first.
    def step(key, _, action, context):
        return -action[0], mbtl.Outcome(jnp.zeros(1), action[0] / context["scale"], False)

    env = mbtl.Environment(
        lambda *_: (0.0, jnp.zeros(1)), step, mbtl.Box([-9], [9]), 2, score=lambda state, _: state
    )
    ppo = replace(SMALL_PPO, checkpoints=16, learning_rate=0.003)

    @jax.jit
    def train_between(state, scale, bin_edges):
        state, _ = run_updates(env, ppo, state, {"scale": scale}, bin_edges)
        best, latest = ppo.policy(env, state), ppo.policy(env, state._replace(best=None))
        return state, best(jnp.zeros(1))[0], latest(jnp.zeros(1))[0], best.failed

    state = jax.jit(partial(init_train_state, env, ppo))(KEY, {"scale": 1.0}, None)
    state, first_action, *_ = train_between(state, 1.0, np.array([0, 4]))
    _, best_action, latest_action, _ = train_between(state, 1.0, np.array([4, ppo.updates]))
    assert first_action == best_action < latest_action - 1
    *_, has_failed = train_between(state, 0.0, np.array([4, ppo.updates]))
    assert has_failed


def test_each_sample_is_in_one_minibatch_per_epoch():
    ppo, ids = mbtl.PPO(epochs=3, minibatches=4), np.arange(1.0, 31.0)
    minibatches = jax.jit(partial(make_minibatches, ppo))(
        KEY, Samples(ids[None], ids[None], ids, ids, ids, np.ones(30))
    )
    epochs = np.where(np.asarray(minibatches.weight) > 0, minibatches.target, 0).reshape(3, -1)
    np.testing.assert_array_equal(np.sort(epochs), np.tile([0, 0, *ids], (3, 1)))
    assert (epochs[0] != epochs[1]).any()


def test_gaussian_matches_scipy():
    rng, space = np.random.default_rng(0), mbtl.Box([0] * 5, [1] * 5)
    means, log_std, sample = rng.normal(size=(5, 7)), rng.normal(size=5), rng.normal(size=(5, 7))
    log_prob, entropy = jax.jit(partial(distributions.compute_log_prob_and_entropy, space))(
        means, log_std, sample
    )
    normal = scipy.stats.norm(means, np.exp(log_std)[:, None])
    np.testing.assert_allclose(log_prob, normal.logpdf(sample).sum(axis=0), rtol=1e-4)
    np.testing.assert_allclose(entropy, normal.entropy().sum(axis=0), rtol=1e-4)


def test_categorical_matches_sample_frequencies():
    @jax.jit
    def draw_samples(logits):
        space = mbtl.MultiDiscrete([2, 3])
        noise = distributions.draw_noise(space, KEY, logits.shape)
        sample = distributions.compute_mode(space, distributions.add_noise(space, logits, None, noise))
        return sample, *distributions.compute_log_prob_and_entropy(space, logits, None, sample)

    logits = np.tile(np.random.default_rng(0).normal(size=(5, 1)), 20_000)
    sample, log_prob, entropy = jax.device_get(draw_samples(logits))
    _, first_indices, counts = np.unique(sample, axis=1, return_index=True, return_counts=True)
    np.testing.assert_allclose(np.exp(log_prob[first_indices]), counts / 20_000, atol=0.01)
    assert entropy[0] == pytest.approx(scipy.stats.entropy(np.exp(log_prob[first_indices])), abs=1e-4)


def test_running_moments_match_numpy_and_leave_constant_feature_unscaled():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(100, 3, (2, 900)), rng.random(900) < 0.5
    values[1], moments = 0.3, normalization.init_moments(2)
    for indices in np.split(np.arange(900), 9):
        moments = update_moments(moments, values[:, indices], weights[indices].astype(float))
    np.testing.assert_allclose(moments.mean, values[:, weights].mean(axis=1), rtol=1e-5)
    expected = [1 / values[0, weights].std(), 1]
    np.testing.assert_allclose(normalization.compute_inverse_std(moments), expected, rtol=1e-4)


@pytest.mark.parametrize("shape", [(64, 64), (64, 4), (2, 64)])
def test_initial_weights_are_orthogonal(shape):
    weights = jax.jit(networks.init_orthogonal, static_argnums=1)(KEY, shape, 2.0)
    np.testing.assert_allclose(np.linalg.svdvals(weights), 2, atol=1e-2)


@pytest.mark.parametrize(("mean", "std"), [(1.0, 1e-4), (-3e5, 2.0), (0.0, 1e-9)])
def test_small_variance_is_standardized_for_any_mean(mean, std):
    values = np.float32(mean + std * np.random.default_rng(0).normal(size=(1, 900)))
    moments = normalization.init_moments(1)
    for batch in np.split(values, 9, axis=1):
        moments = update_moments(moments, batch, np.ones(100, np.float32))
    assert np.std(jax.jit(normalization.standardize)(moments, values)) == pytest.approx(1, abs=0.01)


def test_policy_learns_from_small_variance_around_large_mean():
    def reset(key, context):
        cue = jax.random.uniform(key, minval=-1)
        return cue, (1 + 1e-4 * cue)[None]

    def step(key, cue, action, context):
        next_cue, observation = reset(key, context)
        return next_cue, mbtl.Outcome(observation, action == (cue > 0), False)

    policy = train_policy(
        mbtl.Environment(reset, step, mbtl.Discrete(2), horizon=4), replace(SMALL_PPO, discount=0.5)
    )
    assert apply_policy(policy, 1 + np.array([[-5e-5], [5e-5]])).tolist() == [0, 1]


@pytest.mark.parametrize("terminates", [False, True])
def test_learning_curve_counts_only_complete_episodes(terminates):
    env = make_bandit_env(lambda action, _: 2.0, mbtl.Discrete(2), horizon=11, terminates=terminates)
    curves = mbtl.learn(replace(env, horizon=11 + 500 * terminates), SMALL_PPO, KEYS[:1], {}).curves
    assert curves["step"][0, -1] == 4096 and curves["update"].shape == (1, 64)
    assert set(curves["return"][np.isfinite(curves["return"])].tolist()) == {22}
    assert curves["entropy"][0, 0] == pytest.approx(np.log(2), abs=0.02)


@pytest.mark.parametrize(("depth", "hidden_dtype"), [(1, jnp.float32), (3, jnp.float32), (2, jnp.bfloat16)])
def test_small_batch_apply_matches_network(depth, hidden_dtype):
    rng, network = np.random.default_rng(0), networks.MLP(8, depth, 3, hidden_dtype=hidden_dtype)
    features = rng.normal(size=(5, 2, 2)).astype(np.float32)
    shapes = jax.eval_shape(network.init, KEY, features)
    weights = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)
    actual = jax.jit(lambda weights, x: networks.make_small_batch_apply(network, weights, 4)(x))(
        weights, features
    )
    np.testing.assert_allclose(actual, jax.jit(network.apply)(weights, features), atol=1e-5)
