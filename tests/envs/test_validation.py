"""`mbtl.check`, and the validation of what `reset` and `step` return."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.envs import parallel


def make_modified_suite(modify_step):
    def step(key, state, action, context):
        return modify_step(*toy_envs.goal_bandit_env.step(key, state, action, context), context)

    return replace(toy_envs.suite, env=replace(toy_envs.goal_bandit_env, step=step))


@pytest.mark.parametrize(
    ("modify_step", "cause"),
    [
        (
            lambda state, outcome, _: (state + 0.5, outcome),
            r"disagree on state: int32\[\] after reset, float32\[\]",
        ),
        (
            lambda state, outcome, _: (state, outcome._replace(observation=jnp.zeros(3))),
            r"observation: \[2\].*\[3\]",
        ),
        (lambda state, outcome, _: ((state, state), outcome), "different structure"),
        (lambda state, outcome, _: (state, *outcome), "step must return"),
        (lambda state, outcome, _: (state, outcome._replace(reward=jnp.zeros(2))), r"reward has shape \[2\]"),
        (lambda state, outcome, _: (state, outcome._replace(reward=1.0)), "axis 'goal' changed no"),
        (
            lambda state, outcome, task: (state, outcome._replace(reward=1 / task["goal"])),
            "infinite .* at {'goal': 0.0}",
        ),
        (lambda state, outcome, task: (state, outcome._replace(reward=task["gaol"])), "reads 'gaol'"),
    ],
)
def test_check_reports_cause(modify_step, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        mbtl.check(make_modified_suite(modify_step))


def test_run_checks_custom_suite_before_writing(tmp_path):
    with pytest.raises(mbtl.InputError, match="changed no"):
        mbtl.run(
            make_modified_suite(lambda state, outcome, _: (state, outcome._replace(reward=1.0))),
            tmp_path / "run",
        )
    assert not list(tmp_path.iterdir())


def test_step_uses_highest_matmul_precision():
    env = make_modified_suite(
        lambda state, outcome, _: (state, outcome._replace(reward=outcome.observation @ outcome.observation))
    ).env
    keys, task = jax.random.split(jax.random.key(0), 2), {"goal": 1.0}
    program = jax.make_jaxpr(
        lambda: parallel.step(env, keys, parallel.reset(env, keys, task), jnp.zeros((1, 1, 2)), task)
    )
    assert "Precision.HIGHEST" in str(program())


@pytest.mark.parametrize(
    ("construct", "cause"),
    [
        (lambda: mbtl.Box([1], [-1]), "low below its high"),
        (lambda: replace(toy_envs.goal_bandit_env, horizon=20.0), "horizon must be an integer"),
        (lambda: replace(toy_envs.goal_bandit_env, actions=3), "actions must be"),
        (
            lambda: mbtl.check(
                replace(toy_envs.suite, env=replace(toy_envs.goal_bandit_env, reset=lambda *_: jnp.zeros(2)))
            ),
            "reset must",
        ),
    ],
)
def test_malformed_environment_is_rejected(construct, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        construct()
