"""The built-in gymnax suites, compared with Gymnasium."""

import itertools

import gymnasium
import jax
import numpy as np
import pytest

import mbtl_jax as mbtl


def list_corner_contexts(tasks):
    ranges = zip(tasks.contexts.min(axis=0), tasks.contexts.max(axis=0), strict=True)
    return [dict(zip(tasks.names, corner, strict=True)) for corner in itertools.product(*ranges)]


def test_cartpole_matches_gymnasium_at_grid_corners():
    suite, rng = mbtl.suite("cartpole"), np.random.default_rng(0)
    step, key, termination_count = jax.jit(suite.env.step), jax.random.key(0), 0
    for context in list_corner_contexts(suite.tasks):
        reference = gymnasium.make("CartPole-v1").unwrapped
        vars(reference).update(context)
        reference.total_mass = context["masscart"] + context["masspole"]
        reference.polemass_length = context["masspole"] * context["length"]
        state, _ = suite.env.reset(key, context)
        reference.reset(seed=0)
        for action in rng.integers(2, size=100):
            state = state.replace(
                **dict(zip(("x", "x_dot", "theta", "theta_dot"), reference.state, strict=True))
            )
            _, outcome = step(key, state, action, context)
            observation, reward, terminated, _, _ = reference.step(action)
            np.testing.assert_allclose(outcome.observation, observation, rtol=1e-5, atol=1e-5)
            assert (outcome.reward, outcome.terminated) == (reward, terminated)
            if terminated:
                termination_count += 1
                reference.reset()
    assert termination_count > 8


def test_pendulum_matches_gymnasium_at_grid_corners():
    suite, rng = mbtl.suite("pendulum"), np.random.default_rng(0)
    step, key = jax.jit(suite.env.step), jax.random.key(0)
    for context in list_corner_contexts(suite.tasks):
        reference = gymnasium.make("Pendulum-v1").unwrapped
        vars(reference).update(context)
        reference.reset(seed=0)
        state, _ = suite.env.reset(key, context)
        for action in rng.uniform(-2, 2, (30, 1)):
            _, outcome = step(
                key, state.replace(theta=reference.state[0], theta_dot=reference.state[1]), action, context
            )
            observation, reward, *_ = reference.step(action)
            np.testing.assert_allclose(
                [*outcome.observation, outcome.reward], [*observation, reward], atol=1e-4
            )


def test_acrobot_matches_gymnasium_on_sampled_tasks():
    suite, rng = mbtl.suite("acrobot"), np.random.default_rng(0)
    step, key = jax.jit(suite.env.step), jax.random.key(0)
    state, _ = suite.env.reset(key, {})
    for task in rng.choice(suite.tasks.contexts, 8):
        context = dict(zip(suite.tasks.names, task, strict=True))
        reference = gymnasium.make("Acrobot-v1").unwrapped
        vars(reference).update({name.upper(): value for name, value in context.items()})
        # The suite puts each link's centre of mass at its midpoint.
        reference.LINK_COM_POS_1, reference.LINK_COM_POS_2 = (
            reference.LINK_LENGTH_1 / 2,
            reference.LINK_LENGTH_2 / 2,
        )
        reference.reset(seed=0)
        for action in rng.integers(3, size=20):
            fields = ("joint_angle1", "joint_angle2", "velocity_1", "velocity_2")
            state = state.replace(**dict(zip(fields, np.float32(reference.state), strict=True)))
            _, outcome = step(key, state, action, context)
            np.testing.assert_allclose(outcome.observation, reference.step(action)[0], atol=1e-4)


def test_cartpole_has_published_grid_and_unobserved_context():
    suite = mbtl.suite("cartpole")
    assert len(suite.tasks) == 1000
    np.testing.assert_allclose(
        suite.tasks.contexts[[0, 1, -1]], [[0.02, 0.2, 0.1], [0.02, 0.2, 0.2], [0.2, 2, 1]]
    )
    first, second = (
        suite.env.reset(jax.random.key(0), task)[1] for task in list_corner_contexts(suite.tasks)[::7]
    )
    np.testing.assert_array_equal(first, second)


def test_derived_parameter_is_rejected_as_axis():
    with pytest.raises(mbtl.InputError, match="total_mass"):
        mbtl.suite("cartpole", axes=["total_mass=1:2:2"])


@pytest.mark.parametrize("name", ["cartpole", "pendulum", "acrobot", "mountaincar"])
def test_every_axis_changes_trajectory(name):
    assert mbtl.check(name) is None


def test_action_is_rescaled_to_task_bounds():
    env, key = mbtl.from_gymnax("Pendulum-v1"), jax.random.key(0)
    context = env.context(max_torque=4.0)
    state, _ = env.step(key, env.reset(key, context)[0], np.array(env.actions.high), context)
    assert state.last_u == 4
