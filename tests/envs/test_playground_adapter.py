"""`from_playground`, compared with Playground's own step and with MuJoCo's C engine."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State, registry, wrapper
from mujoco_playground._src import mjx_env

import mbtl_jax as mbtl
from mbtl_jax.envs import parallel
from mbtl_jax.envs.robots import AXES

KEY = jax.random.key(0)
# Row 0 is the default context, and each further row changes one axis.
CONTEXTS = dict(
    zip(AXES, np.vstack([np.ones(4), 1 + np.diag([-0.5, -0.7, 2, 0.8])]).T.astype("f4"), strict=True)
)


@pytest.fixture(autouse=True)
def _block_downloads(monkeypatch):
    def raise_clone_error():
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    monkeypatch.setattr(mjx_env, "ensure_menagerie_exists", raise_clone_error)


class Puck(MjxEnv):
    """A puck that a servo slides over a floor against a tendon limit, with Playground's dict observation."""

    XML = """<mujoco><option timestep="0.01" iterations="8"/><default><geom friction="0.3"/></default>
    <worldbody><geom type="plane" size="5 5 1"/>
    <body pos="0 0 0.1"><joint name="x" type="slide" axis="1 0 0" armature="0.5"/>
    <joint type="slide" axis="0 0 1"/><geom size="0.1" mass="1"/>
    <geom type="capsule" fromto="0 0 0 0.3 0 0.4" size="0.01" mass="0" contype="0" conaffinity="0"/>
    </body></worldbody>
    <tendon><fixed range="-1 0.05" armature="0.2"><joint joint="x" coef="1"/></fixed></tendon>
    <actuator><position joint="x" kp="40" kv="2" forcerange="-30 30"/></actuator></mujoco>"""
    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        super().__init__(config_dict.create(ctrl_dt=0.01, sim_dt=0.01))
        self._mj_model = mujoco.MjModel.from_xml_string(self.XML)
        self._mjx_model = mjx.put_model(self._mj_model, impl="jax")
        self._torso_mass = self._mj_model.body_subtreemass[1]
        self._advance = self._step_physics  # Playground's environments also store bound methods.

    def _step_physics(self, data, action):
        return mjx_env.step(self.mjx_model, data, action)

    def _compute_observation(self, data):
        return {"state": data.qpos, "privileged_state": jnp.append(data.qvel, self._torso_mass)}

    def reset(self, rng):
        data = mjx_env.make_data(self.mj_model, impl="jax")
        return State(data, self._compute_observation(data), jnp.zeros(()), jnp.zeros(()), {}, {"rng": rng})

    def step(self, state, action):
        data = self._advance(state.data, action)
        done = (data.time > 0.245).astype(float)
        return state.replace(data=data, obs=self._compute_observation(data), reward=jnp.ones(()), done=done)


def run_episodes(env, actions):
    """Apply `actions` [steps, 1] in each of `CONTEXTS`. Every result has the leading axis of contexts."""

    def run_episode(context):
        def step(state, action):
            state, outcome = env.step(KEY, state, action, context)
            return state, (state.data.qpos, outcome)

        initial_state, _ = env.reset(KEY, context)
        final_state, (positions, outcomes) = jax.lax.scan(step, initial_state, actions)
        data = initial_state.data
        return (data.qpos, data.qvel), positions, outcomes, env.sketch(final_state, context)

    names = "initial", "positions", "outcomes", "sketches"
    results = jax.device_get(jax.jit(jax.vmap(run_episode))(CONTEXTS))
    return SimpleNamespace(**dict(zip(names, results, strict=True)))


def simulate_in_mujoco(original_model, initial, actions, gravity, friction, mass, strength):
    """Return [steps, nq] from the C engine, on a model whose derived constants MuJoCo recomputes."""
    model = copy.copy(original_model)
    model.opt.gravity *= gravity
    model.geom_friction *= friction
    for name in "body_mass", "body_inertia", "dof_armature", "tendon_armature":
        getattr(model, name)[:] *= mass
    for name in "actuator_gainprm", "actuator_biasprm", "actuator_forcerange":
        getattr(model, name)[:] *= strength
    mujoco.mj_setConst(model, mujoco.MjData(model))
    data, positions = mujoco.MjData(model), []
    data.qpos, data.qvel = initial
    for action in actions:
        data.ctrl = action
        mujoco.mj_step(model, data)
        positions.append(data.qpos.copy())
    return np.array(positions)


def assert_positions_match_mujoco(episodes, model, actions, action_repeat):
    for index, actual in enumerate(episodes.positions):
        context = {axis: values[index] for axis, values in CONTEXTS.items()}
        initial = [array[index] for array in episodes.initial]
        expected = simulate_in_mujoco(model, initial, actions.repeat(action_repeat, axis=0), **context)
        np.testing.assert_allclose(actual, expected[action_repeat - 1 :: action_repeat], atol=2e-5)


def list_effective_axes(episodes):
    changes = np.abs(episodes.positions[1:] - episodes.positions[0]).max(axis=(1, 2))
    return [axis for axis, change in zip(AXES, changes, strict=True) if change > 1e-3]


CARTPOLE_ACTIONS = np.random.default_rng(0).uniform(-0.5, 1, (30, 1)).astype("f4")
PUCK_ACTIONS = np.ones((15, 1), "f4")


@pytest.fixture(scope="module")
def cartpole():
    return mbtl.from_playground("CartpoleBalance", horizon=len(CARTPOLE_ACTIONS))


@pytest.fixture(scope="module")
def cartpole_episodes(cartpole):
    return run_episodes(cartpole, CARTPOLE_ACTIONS)


@pytest.fixture(scope="module")
def original_cartpole():
    return registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


@pytest.fixture(scope="module")
def puck():
    return Puck()


@pytest.fixture(scope="module")
def puck_episodes(puck):
    return run_episodes(mbtl.from_playground(puck, horizon=30, action_repeat=2), PUCK_ACTIONS)


def test_default_context_matches_playground(cartpole_episodes, original_cartpole):
    def step(state, action):
        state = original_cartpole.step(state, action)
        return state, (state.obs, state.reward)

    expected = jax.jit(lambda key: jax.lax.scan(step, original_cartpole.reset(key), CARTPOLE_ACTIONS)[1])(KEY)
    for actual_values, expected_values in zip(cartpole_episodes.outcomes[:2], expected, strict=True):
        np.testing.assert_allclose(actual_values[0], expected_values, atol=1e-5)


def test_cartpole_axes_match_mujoco(cartpole_episodes, original_cartpole):
    assert_positions_match_mujoco(cartpole_episodes, original_cartpole.mj_model, CARTPOLE_ACTIONS, 1)
    assert list_effective_axes(cartpole_episodes) == ["gravity", "mass", "strength"]  # It has no contacts.


def test_axes_match_mujoco_with_contact_tendon_and_servo(puck_episodes, puck):
    assert_positions_match_mujoco(puck_episodes, puck.mj_model, PUCK_ACTIONS, 2)
    assert list_effective_axes(puck_episodes) == list(AXES)
    assert (puck_episodes.positions[..., 0].max(axis=1) > 0.05).all()  # The tendon limit was active.


def test_mass_scales_cached_torso_mass(puck_episodes):
    torso_mass = puck_episodes.outcomes.observation["privileged_state"][:, 0, -1]
    np.testing.assert_allclose(torso_mass, CONTEXTS["mass"])


def test_time_limit_is_truncation(cartpole, cartpole_episodes):
    terminated = cartpole_episodes.outcomes.terminated
    assert terminated.shape[1] == cartpole.horizon and not terminated.any()


def test_action_repeat_sums_rewards_until_termination(puck_episodes):
    _, reward, terminated = puck_episodes.outcomes
    assert reward[0, :13].tolist() == [2] * 12 + [1]
    assert terminated[0, :13].tolist() == [False] * 12 + [True]


def test_sketch_follows_cart_and_pole(cartpole_episodes):
    cart, pole = cartpole_episodes.sketches.parts[0]
    # MuJoCo computes the poses of the geoms before it integrates, so they lag by one step.
    position, angle = cartpole_episodes.positions[0, -2]
    np.testing.assert_allclose(cart.mean(axis=0), [position, 1], atol=1e-5)
    tip = pole[pole[:, 1].argmax()]
    np.testing.assert_allclose(tip, [position + np.sin(angle), 1 + np.cos(angle)], atol=1e-5)


def test_sketch_applies_geom_rotation(puck_episodes):
    sphere, capsule = puck_episodes.sketches.parts[0]
    np.testing.assert_allclose(capsule[capsule[:, 1].argmax()] - sphere[0], [0.3, 0.4], atol=1e-5)


def test_state_supports_batched_auto_reset(cartpole):
    def step_with_reset(keys):
        envs = parallel.reset(cartpole, keys, CONTEXTS)
        next_envs, _, terminated = parallel.step(cartpole, keys, envs, jnp.zeros((1, 1, 5)), CONTEXTS)
        return envs, parallel.select_envs(terminated[0], envs, next_envs)

    initial, final = jax.eval_shape(step_with_reset, jax.random.split(KEY, 5))
    assert jax.tree.leaves(initial) == jax.tree.leaves(final)
    assert initial.state.info["rng"].dtype == np.uint32


def test_timing_comes_from_config():
    overrides = {"episode_length": 60, "action_repeat": 3, "ctrl_dt": 0.02}
    env = mbtl.from_playground("CartpoleBalance", config_overrides=overrides)
    assert (env.horizon, env.step_seconds, env.privileged_keys) == (20, 0.06, ())


def test_privileged_keys_default_to_privileged_state(puck):
    assert mbtl.from_playground(puck, horizon=1).privileged_keys == ("privileged_state",)
    assert mbtl.from_playground(puck, horizon=1, privileged_keys=[]).privileged_keys == ()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Cartpole", {}, "unknown Playground environment 'Cartpole'.*CartpoleBalance"),
        ("Go1Getup", {}, "could not fetch the MuJoCo Menagerie model of Go1Getup"),
        ("CartpoleBalance", {"config_overrides": {"impl": "warp"}}, "must have impl='jax'"),
        ("CartpoleBalance", {"config_overrides": {"vision": True}}, "vision=False"),
        ("CartpoleBalance", {"config_overrides": {"gravity": 1}}, "invalid config_overrides.*gravity"),
        ("CartpoleBalance", {"action_repeat": 7}, "must divide the horizon of 1000"),
    ],
)
def test_invalid_name_or_config_is_rejected(name, options, message):
    with pytest.raises(mbtl.InputError, match=message):
        mbtl.from_playground(name, **options)


def test_invalid_instance_is_rejected(puck):
    renamed = type("Renamed", (Puck,), {"mjx_model": puck.mjx_model})()
    for env, options, message in [
        (puck, {}, "no episode_length"),
        (puck, {"config_overrides": {"ctrl_dt": 0.1}}, "requires a registered name"),
        (puck, {"horizon": 1, "privileged_keys": ["pixels"]}, r"privileged_keys must be .* not \['pixels'\]"),
        (wrapper.Wrapper(puck), {}, "without wrappers, not Wrapper"),
        (renamed, {}, "must return the attribute `_mjx_model`"),
    ]:
        with pytest.raises(mbtl.InputError, match=message):
            mbtl.from_playground(env, **options)


def test_missing_package_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco_playground", None)
    with pytest.raises(mbtl.InputError, match=r"mbtl_jax\[playground\]"):
        mbtl.from_playground("CartpoleBalance")
