"""Extreme and invalid values in the declaration of an environment."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl

KEY = jax.random.key(0)
FLOAT32_MAX = float(np.finfo(np.float32).max)


def test_training_with_float32_max_bounds_and_max_horizon():
    bandit_env = toy_envs.make_bandit_env(
        lambda action, _: -abs(action - 0.5).sum(),
        mbtl.Box([-FLOAT32_MAX, 0], [FLOAT32_MAX] * 2),
        terminates=True,
    )
    env = replace(bandit_env, horizon=10**8)
    policies = mbtl.train(env, replace(toy_envs.SMALL_PPO, envs=32, steps=16384), KEY[None], {})
    np.testing.assert_allclose(policies[0](np.zeros(2)), 0.5, atol=0.15)
    assert mbtl.cross_evaluate(env, policies, {}, KEY, 2) > -1


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: replace(toy_envs.goal_bandit_env, horizon=10**9), "horizon"),
        (lambda: replace(toy_envs.goal_bandit_env, horizon=np.inf), "horizon"),
        (lambda: replace(toy_envs.image_bandit_env, privileged_keys="speed"), "privileged_keys must be"),
        (lambda: mbtl.Discrete(0), "choices"),
        (lambda: mbtl.MultiDiscrete([2, 1.5]), "choices"),
        (lambda: replace(toy_envs.suite, episodes=2.5), "episodes"),
        (
            lambda: mbtl.check(
                replace(
                    toy_envs.suite,
                    env=toy_envs.make_bandit_env(
                        lambda _, task: 1.0 if task["goal"] else 0.0, mbtl.Discrete(2)
                    ),
                )
            ),
            "an `if` or a shape",
        ),
    ],
)
def test_invalid_declaration_is_rejected(declare, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        declare()


def test_single_discrete_action_is_always_selected():
    env = toy_envs.make_bandit_env(lambda action, _: jnp.float32(1 - action), mbtl.Discrete(1))
    assert mbtl.cross_evaluate(env, mbtl.train(env, toy_envs.SMALL_PPO, KEY[None], {}), {}, KEY, 1) == 4
