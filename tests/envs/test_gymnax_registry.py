"""Every registered gymnax environment and gymnax's wrappers, compared with gymnax's own `step`."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import purerl

import mbtl_jax as mbtl
from mbtl_jax.envs import parallel
from mbtl_jax.envs.validation import sample_random_actions

KEY = jax.random.key(0)
DOWNLOADING_ENV = "MNISTBandit-bsuite"
TINY_PPO = mbtl.PPO(steps=16, envs=2, rollout=4, epochs=1, minibatches=1, width=4, depth=1)


def sample_actions(env, count):
    return sample_random_actions(env.actions, KEY, (1, count))


def assert_steps_match(env, reference, params, context, splits_key=True):
    """Compare 30 random steps from equal states. `splits_key`: gymnax's `step` splits its key first."""

    def step(state, inputs):
        key, action = inputs
        _, next_state, reward, terminated, _, info = reference.step(key, state, action, params)
        _, actual = env.step(jax.random.split(key)[0] if splits_key else key, state, action, context)
        return next_state, (
            actual,
            mbtl.Outcome(info["final_observation"].ravel(), reward.reshape(()), terminated),
        )

    def run_episode(context):
        actions = sample_actions(env, 30)[..., 0, :].T
        return jax.lax.scan(step, env.reset(KEY, context)[0], (jax.random.split(KEY, 30), actions))[1]

    for actual, expected in zip(*jax.jit(run_episode)(context), strict=True):
        np.testing.assert_allclose(actual, expected.reshape(actual.shape), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(set(gymnax.registered_envs) - {DOWNLOADING_ENV}))
def test_registered_env_matches_gymnax_with_all_axes_traced(name):
    env = mbtl.from_gymnax(name)
    reference, params = gymnax.make(name)
    overrides = {"player_speed": 1} if name == "Freeway-MinAtar" else {}  # An integer axis off its default.
    context = {axis: np.float32(value) for axis, value in (env.defaults | overrides).items()}
    assert_steps_match(env, reference, params.replace(**overrides), context)

    def step_with_reset(keys, context):
        envs = parallel.reset(env, keys, context)
        next_envs, _, terminated = parallel.step(env, keys, envs, sample_actions(env, 2), context)
        return envs, parallel.select_envs(terminated[0], envs, next_envs)

    # This is all that PPO does with an environment. `benchmarks/fidelity/adapters.py` trains on each one.
    initial, final = jax.eval_shape(step_with_reset, jax.random.split(KEY), context)
    assert initial == final


def test_training_with_array_valued_bounds():
    policies = mbtl.train(mbtl.from_gymnax("PointRobot-misc"), TINY_PPO, KEY[None], {"max_force": [0.2]})
    assert not policies.failed.any()


def test_download_failure_names_environment(monkeypatch):
    def raise_network_error(name):
        raise OSError("no network")

    monkeypatch.setattr(gymnax, "make", raise_network_error)
    with pytest.raises(mbtl.InputError, match="could not fetch the data of MNIST"):
        mbtl.from_gymnax(DOWNLOADING_ENV)


def test_gymnax_wrappers_apply_and_custom_step_is_rejected():
    class ActionScalingWrapper(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            return self._env.step(key, state, 2 * action, params)

    class DoubleTimeCartPole(gymnax.environments.CartPole):
        def step(self, key, state, action, params=None):
            return super().step(key, state.replace(time=state.time + 1), action, params)

    inner, params = gymnax.make("CartPole-v1")
    sticky = purerl.StickyActionWrapper(inner, 0.7)
    assert_steps_match(mbtl.from_gymnax(purerl.LogWrapper(sticky)), sticky, params, {}, splits_key=False)
    for env in purerl.LogWrapper(ActionScalingWrapper(inner)), DoubleTimeCartPole():
        with pytest.raises(
            mbtl.InputError, match=r"(ActionScalingWrapper|DoubleTimeCartPole) is not a gymnax"
        ):
            mbtl.from_gymnax(env)


def test_fractional_axis_on_integer_parameter_is_rejected():
    env = mbtl.from_gymnax("Freeway-MinAtar")
    with pytest.raises(mbtl.InputError, match=r"'player_speed' must be an integer.* not 2\.5"):
        mbtl.Suite("road", env, [mbtl.Axis("player_speed", 1, 4, 3)])


def test_unknown_parameter_is_rejected_as_axis():
    suite = mbtl.Suite("wall", mbtl.from_gymnax("Breakout-MinAtar"), [mbtl.Axis("speed", 1, 2, 2)])
    with pytest.raises(mbtl.InputError, match="unknown parameter of Breakout-MinAtar 'speed'"):
        mbtl.check(suite)


def test_params_set_defaults_and_horizon():
    reference, params = gymnax.make("Pendulum-v1")
    params = params.replace(g=2, max_steps_in_episode=50)
    env = mbtl.from_gymnax("Pendulum-v1", params=params)
    assert (env.horizon, env.defaults["g"], env.whole) == (50, 2, ())
    assert_steps_match(env, reference, params, {})
    for limit in jnp.inf, 2**31 - 1, 2**63 - 1:
        with pytest.raises(mbtl.InputError, match="horizon must be"):
            mbtl.from_gymnax(reference, params=params.replace(max_steps_in_episode=limit))
