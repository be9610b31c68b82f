"""The wrappers that add the context to the observation and that sample a task per episode."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.envs import parallel
from mbtl_jax.envs.wrappers import bind_task

KEY = jax.random.key(0)
TASKS = mbtl.grid(mbtl.Axis("goal", 0.01, 1, 3, log=True))
MIXTURE = mbtl.Mixture(TASKS.columns(), np.ones(3))


def test_mixture_observation_contains_scaled_sampled_context():
    env, _ = bind_task(mbtl.showing_context(toy_envs.goal_bandit_env, TASKS), MIXTURE)

    @jax.jit
    def step_once(keys):
        return parallel.step(env, keys, parallel.reset(env, keys, {}), jnp.zeros((1, 1, 300)), {})

    envs, reward, _ = step_once(jax.random.split(KEY, 300))
    scaled_goal = np.asarray(envs.observation[-1, 0])
    np.testing.assert_allclose(reward[0], -((10 ** (scaled_goal - 1)) ** 2), rtol=1e-4)
    assert np.bincount(scaled_goal.round().astype(int) + 1).min() > 70


@pytest.mark.parametrize("has_agents", [False, True])
def test_privileged_keys_stay_at_top_level_in_both_wrappers(has_agents):
    observation = {"state": np.zeros((2, 3)), "friction": np.ones((2, 4))}
    if has_agents:
        observation = mbtl.Agents(observation, np.ones(2, bool))
    env = mbtl.Environment(
        lambda *_: (0, observation),
        lambda *_: (0, mbtl.Outcome(observation, 0, False)),
        mbtl.Discrete(2),
        horizon=1,
        privileged_keys=["friction"],
    )
    env, context = bind_task(mbtl.showing_context(env, TASKS), MIXTURE)
    assert env.privileged_keys == ("friction",)
    state, first = jax.eval_shape(env.reset, KEY, context)
    second = jax.eval_shape(env.step, KEY, state, 0, context)[1].observation
    for actual in first, second:
        assert jax.tree.map(lambda leaf: leaf.shape, actual.observation if has_agents else actual) == {
            "observation": {"state": (2, 3)},
            "context": (2, 1) if has_agents else (1,),
            "friction": (2, 4),
        }


def test_privileged_key_named_context_is_rejected():
    with pytest.raises(mbtl.InputError, match=r"cannot include \['context'\]"):
        mbtl.showing_context(replace(toy_envs.image_bandit_env, privileged_keys=("context",)), TASKS)
