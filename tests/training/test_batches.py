"""Batched training and evaluation: chunking, failure isolation, the episode queue, and memory use."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_envs import SMALL_PPO, goal_bandit_env, make_bandit_env

import mbtl_jax as mbtl
from mbtl_jax.training import batches, cross_evaluation, devices, programs, sizing
from mbtl_jax.training.evaluation import compute_episode_scores

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 5)
GOALS = {"goal": np.linspace(0, 2, 5)}
ACTIONS = goal_bandit_env.actions


@pytest.fixture(scope="module")
def policies():
    return mbtl.train(goal_bandit_env, SMALL_PPO, KEYS, GOALS, chunk=1)


@pytest.fixture(scope="module")
def policies_in_chunks():
    return mbtl.train(goal_bandit_env, SMALL_PPO, KEYS, GOALS, chunk=3)


def make_variable_length_env(on_step=None):
    """Episodes last `context["length"]` steps, and every step's reward is a per-episode random constant."""

    def step(key, state, action, context):
        time, reward = state
        if on_step:
            jax.debug.callback(on_step)
        return (time + 1, reward), mbtl.Outcome(jnp.zeros(2), reward, time + 1 >= context["length"])

    return mbtl.Environment(lambda key, _: ((0, jax.random.uniform(key)), jnp.zeros(2)), step, ACTIONS, 110)


def run_episodes(env, policy, contexts, episodes, env_count):
    """Call `compute_episode_scores` as one program, which compiles faster than its eager operations."""
    return jax.jit(lambda: compute_episode_scores(env, policy, contexts, KEY, episodes, env_count))()


def test_results_are_independent_of_chunk_size(policies, policies_in_chunks):
    chex.assert_trees_all_close(policies_in_chunks, policies, atol=1e-3)
    one, three = (
        mbtl.cross_evaluate(goal_bandit_env, policies, GOALS, KEY, 3, chunk=size) for size in (1, 3)
    )
    np.testing.assert_allclose(one, three, atol=1e-4)


def test_diverged_policy_does_not_affect_its_chunk(policies_in_chunks):
    mixed = mbtl.train(goal_bandit_env, SMALL_PPO, KEYS, {"goal": [0, 9, 1, 1.5, 2]}, chunk=3)
    assert mixed.failed.tolist() == [False, True, False, False, False]
    chex.assert_trees_all_equal(mixed[np.array([0, 2])], policies_in_chunks[np.array([0, 2])])
    returns = mbtl.cross_evaluate(goal_bandit_env, mixed, {"goal": [0, 1, 2, 9, 1]}, KEY, 3, chunk=3)
    np.testing.assert_array_equal(np.isnan(returns), mixed.failed[:, None] | (np.arange(5) == 3))


def test_episode_returns_are_independent_of_env_count(policies):
    env, lengths = make_variable_length_env(), np.float32([1, 30, 7, 500, 110, 26])
    rewards = run_episodes(env, policies[0], {"length": np.ones(6)}, episodes=3, env_count=18)
    assert len(np.unique(rewards)) == 18
    returns = run_episodes(env, policies[0], {"length": lengths}, episodes=3, env_count=4)
    np.testing.assert_allclose(returns, rewards * lengths.clip(max=110)[:, None], rtol=1e-5)


def test_evaluation_refills_finished_episodes(policies):
    steps, lengths = [], np.where(np.arange(64) % 8 == 0, 110.0, 5.0)
    env = make_variable_length_env(lambda: steps.append(1))
    run_episodes(env, policies[0], {"length": lengths}, episodes=1, env_count=8)
    jax.effects_barrier()
    assert 0 < 8 * len(steps) < 0.5 * 64 * 110


def test_evaluation_uses_score_of_evaluation_env(policies):
    evaluation_env = replace(make_variable_length_env(), score=lambda state, task: state[0] * task["length"])
    env = replace(goal_bandit_env, evaluation=evaluation_env)
    np.testing.assert_array_equal(
        mbtl.cross_evaluate(env, policies[:1], {"length": [3, 5]}, KEY, 2), [[9, 25]]
    )


def test_evaluation_uses_frozen_training_statistics(policies):
    def step(key, state, action, context):
        return state, mbtl.Outcome(state, action[0], False)

    observation, policy = np.float32([3, 7]), policies[2]
    env = mbtl.Environment(lambda *_: (observation, observation), step, ACTIONS, 50)
    assert policy.statistics.mean[1] == pytest.approx(1.5, abs=0.05)
    assert run_episodes(env, policy, {}, 1, 1)[0, 0] == pytest.approx(
        50 * float(policy(observation)[0]), rel=1e-4
    )
    without_statistics = policy.replace(statistics=jax.tree.map(np.zeros_like, policy.statistics))
    assert policy(observation) != without_statistics(observation)


def measure_bytes(function, *args):
    usage = jax.jit(function).lower(*args).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes + usage.argument_size_in_bytes


def test_memory_is_independent_of_steps_and_horizon(policies):
    def measure_training(steps):
        train = partial(mbtl.train_policy, goal_bandit_env, replace(SMALL_PPO, steps=steps))
        return measure_bytes(train, KEY, {"goal": 1.0})

    def measure_evaluation(horizon, episodes):
        evaluate = partial(
            cross_evaluation._evaluate_batch, replace(goal_bandit_env, horizon=horizon), (episodes,), 16
        )
        return measure_bytes(evaluate, policies[:1], GOALS, KEY, None)

    assert measure_training(10**9) < 1.1 * measure_training(4096)
    # Each episode may add only its keys and its score.
    assert measure_evaluation(10**6, 20_000) - measure_evaluation(100, 100) < 64 * 5 * 20_000


@pytest.mark.usefixtures("optimised")
def test_accelerator_path_learns_within_memory_budget(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(devices, "get_memory_budget", lambda: 2**22)
    axes = ["masspole=0.1:0.1:1", "masscart=1:1:1"]
    suite = mbtl.suite("cartpole", steps=40_000, learning_rate=3e-3, checkpoints=1, axes=axes)
    assert 1 < sizing.compute_training_chunk_size(suite.env, suite.ppo, suite.tasks.columns(), 10) < 10
    contexts = suite.tasks.columns([0, 4, 9])
    policies = mbtl.train(suite.env, suite.ppo, KEYS[:3], contexts)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(policies)} == {"float32"}
    assert np.diag(mbtl.cross_evaluate(suite.env, policies, contexts, KEY, 4)).mean() > 400


def test_accelerator_matmul_precision_follows_bfloat16_setting(monkeypatch):
    def list_matmuls(ppo):
        program = jax.jit(partial(mbtl.train_policy, goal_bandit_env, replace(ppo, depth=2))).lower(
            KEY, {"goal": 1.0}
        )
        return [line for line in program.as_text().splitlines() if "dot_general" in line]

    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    assert any("bf16" in line for line in list_matmuls(SMALL_PPO))
    assert all(
        "HIGHEST" in line and "bf16" not in line for line in list_matmuls(replace(SMALL_PPO, bfloat16=False))
    )


@pytest.mark.parametrize("name", ["cartpole", "pendulum"])
def test_training_with_x64_enabled(name):
    suite = mbtl.suite(name, steps=1024, checkpoints=2, width=8, depth=1)
    with jax.enable_x64():
        policies = mbtl.train(suite.env, suite.ppo, KEYS[:1], suite.tasks.columns([0]))
        returns = mbtl.cross_evaluate(suite.env, policies, suite.tasks.columns([0, 1]), KEY, 2)
    assert np.isfinite(returns).all()


def test_only_lapack_programs_take_lock(policies, monkeypatch):
    lapack_env = make_bandit_env(
        lambda action, _: jnp.linalg.solve(jnp.eye(9) + action, jnp.ones(9))[0], ACTIONS
    )
    requests = []
    monkeypatch.setattr(devices, "get_thread_count", lambda: 2)
    monkeypatch.setattr(
        devices, "get_lapack_lock", lambda is_needed: requests.append(is_needed) or nullcontext()
    )
    mbtl.cross_evaluate(lapack_env, policies[:1], {}, KEY, 1)
    mbtl.train(goal_bandit_env, SMALL_PPO, KEYS[:1], {"goal": [1.0]}, chunk=1)
    assert requests[0] and not any(requests[1:])


@pytest.mark.parametrize(
    ("policy_count", "limit", "expected"), [(3000, 5000, 1000), (10, 4, 4), (9, 4, 3), (5, 0, 1)]
)
def test_chunk_size_is_even_and_within_limit(monkeypatch, policy_count, limit, expected):
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    assert devices.compute_chunk_size(policy_count, limit) == expected


def test_score_may_be_nan_before_final_step(policies):
    env = replace(make_variable_length_env(), score=lambda state, task: jnp.sqrt(state[0] - 2.0))
    assert mbtl.cross_evaluate(env, policies[:1], {"length": [11]}, jax.random.PRNGKey(0), 2) == 3


def test_policy_batch_iteration_terminates(policies):
    first, *others = jax.tree.map(jnp.asarray, policies)
    assert len(others) == 4
    with pytest.raises(mbtl.InputError, match="not a batch"):
        mbtl.cross_evaluate(goal_bandit_env, first, GOALS, KEY, 1)


def test_accelerator_env_count_divides_episodes_evenly(monkeypatch):
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    assert sizing.compute_env_count(216, 648) == 216
    for episode_count in np.random.default_rng(0).integers(100, 50_000, 50).tolist():
        env_count = sizing.compute_env_count(episode_count, 700)
        assert -(-episode_count // env_count) * env_count < 1.02 * episode_count


@pytest.mark.parametrize(("operation", "is_deterministic"), [("add", True), ("set", False)])
def test_gpu_scatter_add_requests_deterministic_ops(operation, is_deterministic, monkeypatch):
    def compute_reward(action, _):
        return getattr(jnp.zeros(3).at[jnp.array([0, 0, 2])], operation)(action)[0]

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(programs.compilation, "get_jitted", lambda function, static, **options: options)
    options = programs.get_jitted_program(
        batches._init_batch, (), (make_bandit_env(compute_reward, ACTIONS),)
    )
    assert ("xla_gpu_exclude_nondeterministic_ops" in options) == is_deterministic


def test_skipping_inactive_slots_preserves_scores(policies, monkeypatch):
    def draw_observation(key):
        return mbtl.Agents(jax.random.normal(key, (7, 2)), jax.random.uniform(key, (7,)) < 0.6)

    def step(key, state, action, context):
        return state, mbtl.Outcome(draw_observation(key), action[:, 0] * jnp.arange(7), jnp.zeros(7, bool))

    env = mbtl.Environment(lambda key, _: (0, draw_observation(key)), step, ACTIONS, 5)
    with_skipping = run_episodes(env, policies[1], {}, episodes=50, env_count=40)
    monkeypatch.setattr(devices, "is_cpu_backend", lambda: False)
    np.testing.assert_allclose(with_skipping, run_episodes(env, policies[1], {}, 50, 40), rtol=1e-5)


def test_partitioning_tasks_over_threads_preserves_scores(policies, monkeypatch):
    goals = {"goal": np.linspace(0, 6, 100)}  # Goals above 5 give NaN rewards.
    episode_mask = np.random.default_rng(0).random((100, 3)) < 0.7
    evaluate = partial(
        cross_evaluation.evaluate_chunk, goal_bandit_env, policies[2:3], goals, KEY, (1, 2), episode_mask
    )
    expected, episode_counts, run_program = evaluate(), [], programs.run_program
    monkeypatch.setattr(
        programs, "run_program", lambda *args: episode_counts.append(args[-1].sum()) or run_program(*args)
    )
    np.testing.assert_array_equal(evaluate(thread_count=2), expected)
    assert len(episode_counts) == 2 and sum(episode_counts) == episode_mask.sum()
