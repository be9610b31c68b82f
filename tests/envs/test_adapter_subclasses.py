"""The adapters must respect the overrides in subclasses of gymnax's and Brax's environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.io import mjcf
from gymnax.environments import CartPole
from gymnax.wrappers import purerl

import mbtl_jax as mbtl
from mbtl_jax.envs.brax_adapter import brax_envs

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")

KEY = jax.random.key(0)


def compute_first_observation(env, **axes):
    context = env.context(**axes)
    return jax.jit(lambda: env.step(KEY, env.reset(KEY, context)[0], 1, context)[1].observation)()


def test_renamed_cartpole_keeps_derived_parameters():
    class Renamed(CartPole):
        name = "Renamed-v0"

    actual, expected = (
        compute_first_observation(mbtl.from_gymnax(env), masspole=1.0) for env in (Renamed(), CartPole())
    )
    np.testing.assert_array_equal(actual, expected)


def test_derived_parameter_reads_other_derived_parameters():
    derived = {
        "masspole": lambda p: p.masscart / 2,
        "masscart": lambda p: 4 * p.length,
        "tau": lambda p: 2 * p.tau,
    }
    np.testing.assert_allclose(
        compute_first_observation(mbtl.from_gymnax("CartPole-v1", derived=derived), length=1.0),
        compute_first_observation(
            mbtl.from_gymnax("CartPole-v1"), length=1.0, masscart=4.0, masspole=2.0, tau=0.04
        ),
    )


def make_cartpole(is_truncated):
    return type("Truncating", (CartPole,), {"is_truncated": staticmethod(is_truncated)})()


@pytest.mark.parametrize("seconds", [0.05, 20.01])
def test_truncation_by_time_sets_horizon(seconds):
    env = mbtl.from_gymnax(make_cartpole(lambda state, params: state.time * params.tau >= seconds))
    assert env.horizon == np.ceil(seconds / 0.02)
    assert "tau" not in env.defaults and "length" in env.defaults


@pytest.mark.parametrize("wrap", [lambda env: env, purerl.StickyActionWrapper], ids=["unwrapped", "wrapped"])
def test_truncation_by_state_ends_episode_before_time_limit(wrap):
    def is_truncated(state, params):
        return (state.x_dot > 0.5) | (state.time >= params.max_steps_in_episode)

    original = make_cartpole(is_truncated)
    env = mbtl.from_gymnax(wrap(original), params=original.default_params.replace(max_steps_in_episode=4))

    def list_terminations(actions):
        def step(state, action):
            state, outcome = env.step(KEY, state, action, {})
            return state, outcome.terminated

        return jax.lax.scan(step, env.reset(KEY, {})[0], actions)[1]

    # Each push changes the speed by about 0.2. The time limit alone is not a termination.
    pushed, balanced = jax.jit(jax.vmap(list_terminations))(np.array([[1, 1, 1, 1], [0, 1, 0, 1]]))
    assert pushed[:3].tolist() == [False, False, True] and not balanced.any() and env.horizon == 4


class LimitedSliders(brax_envs.PipelineEnv):
    """Three unit masses whose saturated motors are limited on the actuator, the joint and a tendon."""

    def __init__(self):
        limit, geometry = 'actuatorfrcrange="-5 5"', '<geom size=".1" mass="1" contype="0" conaffinity="0"/>'
        bodies = "".join(
            f'<body><joint name="{name}" type="slide" axis="1 0 0" {attribute}/>{geometry}</body>'
            for name, attribute in {"a": "", "b": limit, "c": ""}.items()
        )
        model = f"""<mujoco><option timestep="0.01"/><worldbody>{bodies}</worldbody>
        <tendon><fixed name="c" {limit}><joint joint="c" coef="1"/></fixed></tendon>
        <actuator><general joint="a" gainprm="100" forcerange="-5 5"/><general joint="b" gainprm="100"/>
        <general tendon="c" gainprm="100"/></actuator></mujoco>"""
        super().__init__(mjcf.loads(model), backend="mjx")

    def reset(self, key):
        physics = self.pipeline_init(jnp.zeros(3), jnp.zeros(3))
        return brax_envs.State(physics, physics.qd, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.qd)


def test_strength_scales_every_kind_of_force_limit():
    env = mbtl.from_brax(LimitedSliders())

    def compute_forces(strength):
        context = env.context(strength=strength)
        return env.step(KEY, env.reset(KEY, context)[0], jnp.ones(3), context)[1].observation / 0.01

    forces = jax.jit(jax.vmap(compute_forces))(np.array([0, 0.5, 2]))
    np.testing.assert_allclose(forces, np.tile([[0], [2.5], [10]], 3), atol=1e-3)


class AsymmetricSliders(LimitedSliders):
    def reset(self, key):
        observation = {
            "state": jnp.array([1.0, 2.0]),
            "privileged_state": jnp.array([7.0]),
            "goal": jnp.zeros(1),
        }
        return brax_envs.State(None, observation, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        return state


@pytest.mark.parametrize(
    ("keys", "expected"), [(None, [0, 1, 2]), (["state", "privileged_state"], [7, 1, 2])]
)
def test_actor_input_excludes_privileged_state_by_default(keys, expected):
    env = mbtl.from_brax(AsymmetricSliders(), **{"observation_keys": keys} if keys else {})
    assert compute_first_observation(env).tolist() == expected


def test_unknown_observation_key_is_rejected():
    with pytest.raises(mbtl.InputError, match=r"observation_keys must be .* not \['pixels'\]"):
        compute_first_observation(mbtl.from_brax(AsymmetricSliders(), observation_keys=["pixels"]))
