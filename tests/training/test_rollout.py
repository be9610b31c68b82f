"""`init_rollout` and `collect_rollout`, the rollout helper for custom algorithms."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbtl_jax as mbtl

KEY, NAN = jax.random.key(0), np.nan


def reset(key, context):
    noise = jax.random.uniform(key)
    return (0, noise), {"time": jnp.float32(0), "noise": noise[None]}


def step(key, state, action, context):
    """The reward is the action, and the episode terminates after `context["length"]` steps."""
    time, noise = state[0] + 1, state[1]
    observation = {"time": jnp.float32(time), "noise": noise[None]}
    return (time, noise), mbtl.Outcome(observation, action[0], time >= context["length"])


ENV = mbtl.Environment(reset, step, mbtl.Box([0], [2]), horizon=3, defaults={"length": 9.0})


def count_steps(key, observation, memory):
    return memory[None], memory + 1


@partial(jax.jit, static_argnums=(0, 1))
def collect_twice(env, act, context, initial_memory=None):
    """Return the transitions of two consecutive rollouts of 4 steps, in 2 environments."""

    def collect_steps(state, key):
        return mbtl.collect_rollout(env, act, state, key, context, 4)

    state = mbtl.init_rollout(env, KEY, context, 2, initial_memory)
    _, transitions = jax.lax.scan(collect_steps, state, jax.random.split(KEY))
    return jax.tree.map(lambda leaf: leaf.reshape(8, *leaf.shape[2:]), transitions)


@pytest.mark.parametrize(
    ("length", "episode_length", "flag", "episode_return"),
    [(9.0, 3, "truncated", 5), (3.0, 3, "terminated", 5), (2.0, 2, "terminated", 3)],
    ids=["time limit", "termination at time limit", "early termination"],
)
def test_episodes_reset_and_continue_across_rollouts(length, episode_length, flag, episode_return):
    steps = jax.device_get(collect_twice(ENV, count_steps, {"length": length}, 1.0))
    time = np.tile(np.arange(8)[:, None] % episode_length, 2)
    is_end = time == episode_length - 1
    np.testing.assert_array_equal(steps.observation["time"], time)
    np.testing.assert_array_equal(steps.env_state[0], time)
    np.testing.assert_array_equal(steps.next_observation["time"], time + 1)
    np.testing.assert_array_equal(steps.terminated, is_end & (flag == "terminated"))
    np.testing.assert_array_equal(steps.truncated, is_end & (flag == "truncated"))
    np.testing.assert_array_equal(steps.memory, time + 1)
    np.testing.assert_array_equal(steps.action[..., 0], time + 1)
    np.testing.assert_array_equal(
        steps.reward, np.minimum(time + 1, 2)
    )  # The environment gets the clipped action.
    np.testing.assert_array_equal(steps.episode_return, np.where(is_end, episode_return, NAN))
    start_noise = steps.observation["noise"][time == 0]
    assert len(np.unique(start_noise)) == len(start_noise) and steps.active.all()


def test_each_action_gets_distinct_key():
    steps = collect_twice(ENV, lambda key, *_: (jax.random.uniform(key, (1,)), None), {})
    assert len(np.unique(steps.action)) == 16 and steps.memory is None


def test_agent_slots_have_separate_trajectories():
    def make_observation(time):
        # The second slot is empty in step 2, and has a new agent in step 3.
        return mbtl.Agents(jnp.full((3, 1), time), jnp.array([True, time != 2, False]))

    def step_agents(key, time, action, context):
        return time + 1, mbtl.Outcome(make_observation(time + 1), action[:, 0], jnp.zeros(3, bool))

    env = mbtl.Environment(lambda *_: (0, make_observation(0)), step_agents, mbtl.Box([0], [9]), 4)
    steps = jax.device_get(collect_twice(env, count_steps, {}, 1.0))
    assert steps.observation.shape == (8, 2, 3, 1)
    expected = [[NAN, NAN, NAN], [NAN, 1 + 2, NAN], [NAN, NAN, NAN], [1 + 2 + 3 + 4, 1, NAN]]
    np.testing.assert_array_equal(steps.episode_return[:, 0], expected * 2)
    assert np.argwhere(steps.terminated[:4, 0]).tolist() == [[1, 1]]
    assert np.argwhere(steps.truncated[:4, 0]).tolist() == [[3, 0], [3, 1]]


@dataclass(frozen=True)
class LengthRecorder(mbtl.Algorithm):
    """Its policy's weights are each step's episode return and the `length` of that step's episode."""

    updates: int = 2

    def init(self, env, key, context):
        return key, mbtl.init_rollout(env, key, context, 8), jnp.zeros((2, 5, 8))

    def update(self, env, state, context, number):
        key = jax.random.fold_in(state[0], number)
        episodes, steps = mbtl.collect_rollout(env, lambda *_: (jnp.ones(1), None), state[1], key, context, 5)
        lengths = env.get_episode_context(steps.env_state, context)["length"]
        return (state[0], episodes, jnp.stack([steps.episode_return, lengths])), {}

    def policy(self, env, state):
        return mbtl.Policy(state[2], env.actions)


def test_mixture_draws_task_per_episode():
    mixture = mbtl.Mixture({"length": np.array([1.0, 2.0])}, np.ones(2))
    returns, lengths = np.asarray(
        jax.jit(partial(mbtl.train_policy, ENV, LengthRecorder()))(KEY, mixture).weights
    )
    is_end = np.isfinite(returns)
    np.testing.assert_array_equal(returns[is_end], lengths[is_end])
    assert set(returns[is_end]) == {1, 2}


@pytest.mark.parametrize(
    ("act", "context", "message"),
    [
        (lambda *_: jnp.zeros(1), {}, r"must return \(action, memory\)"),
        (lambda *_: (jnp.zeros(2), None), {}, r"has shape \[1\], not \[2\]"),
        (lambda *_: (jnp.zeros(1), jnp.zeros(3)), {}, "initial_memory"),
        (count_steps, {"lenght": 1.0}, "unknown axis 'lenght'"),
    ],
)
def test_invalid_act_or_context_is_rejected(act, context, message):
    with pytest.raises(mbtl.InputError, match=message):
        collect_twice(ENV, act, context)


def test_env_count_must_be_positive():
    with pytest.raises(mbtl.InputError, match="env_count must be a positive integer, not 0"):
        mbtl.init_rollout(ENV, KEY, {}, 0)
