"""The walker as a Brax environment, and Brax's robots as contextual environments."""

import subprocess
import sys
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs
from brax.io import mjcf

from mbtl_jax import PPO, InputError, train_policy
from mbtl_jax.envs.base import Outcome
from mbtl_jax.envs.brax_adapter import brax_envs, from_brax
from mbtl_jax.envs.robots import AXES
from mbtl_jax.envs.walker import WALKER
from mbtl_jax.envs.walker.brax_env import BipedalWalker
from mbtl_jax.training.ppo import rollout

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def run_episode(env, key, context, actions):
    """Return the outcomes [steps, ...] of `actions`, starting from a reset."""
    initial_state, _ = env.reset(key, context)
    return jax.lax.scan(lambda state, action: env.step(key, state, action, context), initial_state, actions)[
        1
    ]


def test_walker_runs_in_brax_wrappers_with_per_environment_contexts():
    keys, gravities = jax.random.split(jax.random.PRNGKey(0), 2), np.float32([4, 12])
    actions = np.full((150, 4), 0.3, np.float32)

    @jax.jit
    def run_wrapped(keys, gravities):
        env = brax_envs.training.wrap(BipedalWalker(), episode_length=100)
        task_states = jax.vmap(lambda key, gravity: BipedalWalker(gravity=gravity).reset(key))(
            keys, gravities
        )
        state = env.reset(keys).replace(pipeline_state=task_states.pipeline_state)

        def step(state, action):
            state = env.step(state, jnp.stack([action, action]))
            return state, (state.obs, state.done)

        return jax.lax.scan(step, state, actions)[1]

    @jax.jit
    @jax.vmap
    def run_unwrapped(key, gravity):
        return run_episode(WALKER, key, WALKER.context(gravity=gravity), actions[:10]).observation

    observations, done = jax.device_get(run_wrapped(keys, gravities))
    np.testing.assert_allclose(observations[:10].swapaxes(0, 1), run_unwrapped(keys, gravities), atol=1e-3)
    assert np.abs(observations[9, 0] - observations[9, 1]).max() > 0.01
    assert done.any(axis=0).all() and observations.shape[-1] == BipedalWalker().observation_size


class RobotEpisodes(NamedTuple):
    """Six episodes of a Brax robot: the default context, each of `AXES` halved, and another reset key."""

    brax_env: brax_envs.Env
    key: jax.Array  # of all but the last episode
    actions: np.ndarray  # [40, action size]; each action is repeated for five steps
    outcomes: Outcome  # [6, 40, ...]


@cache
def run_robot_episodes(name):
    brax_env = brax_envs.get_environment(name, backend="spring")
    env = from_brax(brax_env)
    factors = np.float32([np.ones(4), *(1 - 0.5 * np.eye(4)), np.ones(4)])
    keys = jax.random.split(jax.random.key(0))[np.array([0, 0, 0, 0, 0, 1])]
    actions = np.repeat(
        np.asarray(jax.random.uniform(jax.random.key(1), (8, brax_env.action_size), minval=-1)), 5, 0
    )
    run = jax.vmap(lambda key, row: run_episode(env, key, dict(zip(AXES, row, strict=True)), actions))
    return RobotEpisodes(brax_env, keys[0], actions, jax.device_get(jax.jit(run)(keys, factors)))


@pytest.mark.parametrize("name", ["walker2d", "hopper"])
def test_each_axis_and_reset_key_change_trajectory(name):
    default, *halved, other_key = run_robot_episodes(name).outcomes.observation
    for axis, observations in zip(AXES, halved, strict=True):
        assert np.abs(observations - default).max() > 0.1, axis
    assert np.abs(other_key[0] - default[0]).max() > 1e-3


def test_default_context_matches_unadapted_brax_environment():
    # The adapter rewrites the hopper's masses.
    brax_env, key, actions, outcomes = run_robot_episodes("hopper")

    def step(state, action):
        state = brax_env.step(state, action)
        return state, (state.obs, state.reward)

    observations, rewards = jax.jit(lambda key: jax.lax.scan(step, brax_env.reset(key), actions[:10])[1])(key)
    np.testing.assert_allclose(outcomes.observation[0, :10], observations, atol=0.02)
    np.testing.assert_allclose(outcomes.reward[0, :10], rewards, atol=0.02)


def test_action_repeat_sums_rewards_until_termination():
    brax_env, key, actions, single_steps = run_robot_episodes("hopper")
    env = from_brax(brax_env, action_repeat=5)
    outcomes = jax.device_get(jax.jit(lambda key: run_episode(env, key, env.context(), actions[::5]))(key))
    has_ended = np.maximum.accumulate(single_steps.terminated[0])
    expected_rewards = (
        np.where(np.r_[False, has_ended[:-1]], 0, single_steps.reward[0]).reshape(8, 5).sum(axis=1)
    )
    is_running = ~np.r_[False, has_ended[4:-1:5]]
    np.testing.assert_allclose(outcomes.reward[is_running], expected_rewards[is_running], atol=0.05)
    np.testing.assert_array_equal(outcomes.terminated[is_running], has_ended[4::5][is_running])
    assert env.horizon == 200


def test_swimmer_steps_or_raises_fluid_force_error():
    try:
        env = from_brax("swimmer", backend="generalized")
    except InputError as error:
        assert "fluid forces" in str(error)
    else:
        state, _ = jax.eval_shape(env.reset, key := jax.random.key(0), env.defaults)
        assert jax.eval_shape(env.step, key, state, np.zeros(2), env.defaults)[1].reward.shape == ()


def test_mujoco_writes_no_log_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from_brax("halfcheetah")
    assert not list(tmp_path.iterdir())


def test_brax_is_imported_only_for_brax_suites_and_prints_nothing():
    code = (
        "import sys, mbtl_jax as mbtl;"
        "mbtl.suite('walker');"
        "print({'brax', 'mujoco'} & sys.modules.keys());"
        "print(len(mbtl.suite('brax-walker2d', 'quick').tasks))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n16\n", "")


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: from_brax("walker3d"), "unknown Brax environment 'walker3d'"),
        (lambda: from_brax("hopper", backend="bullet"), "unknown Brax back end"),
        (lambda: from_brax("hopper", action_repeat=7), "must divide the horizon"),
        (lambda: from_brax("swimmer"), "cannot build 'swimmer' on spring"),
        (lambda: from_brax("fast"), "no physics"),
        (lambda: from_brax(brax_envs.create("hopper")), "without wrappers"),
        (lambda: BipedalWalker(mass=2), "unknown axis 'mass'"),
    ],
)
def test_invalid_argument_raises_input_error(make_env, message):
    with pytest.raises(InputError, match=message):
        make_env()


class ServoEnv(brax_envs.PipelineEnv):
    """A damped slider with a position servo whose target is the action."""

    def __init__(self, backend):
        body = '<joint name="x" type="slide" axis="1 0 0" damping="8"/><geom size=".1" mass="1" contype="0"/>'
        servo = '<actuator><position joint="x" kp="30"/></actuator>'
        model = f"<mujoco><worldbody><body>{body}</body></worldbody>{servo}</mujoco>"
        super().__init__(mjcf.loads(model), backend=backend, n_frames=20)

    def reset(self, key):
        physics = self.pipeline_init(jax.random.uniform(key, (1,)) / 100, jnp.zeros(1))
        return brax_envs.State(physics, physics.q, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.q, done=(physics.q[0] != 0) * 1.0)


@cache
def make_servo_env(backend):
    return from_brax(ServoEnv(backend))


@pytest.mark.parametrize("backend", ["generalized", "mjx"])
def test_strength_scales_servo_gain_not_target(backend):
    env, actions = make_servo_env(backend), np.full((100, 1), 0.5, np.float32)

    @jax.jit
    @jax.vmap
    def compute_positions(strength):
        return run_episode(env, jax.random.key(0), env.context(strength=strength), actions).observation[:, 0]

    disabled, weak, strong = np.asarray(compute_positions(np.float32([0, 0.5, 2])))
    assert strong[3] > 2 * weak[3]
    np.testing.assert_allclose([disabled[-1], weak[-1], strong[-1]], [0, 0.5, 0.5], atol=0.011)


def test_consecutive_episodes_have_distinct_initial_states():
    env, settings = make_servo_env("generalized"), PPO(envs=1, rollout=10)

    @jax.jit
    def collect_steps(key):
        episodes = rollout.init_episodes(env, settings, key, {})
        return toy_envs.collect_random_steps(env, settings, key, episodes, {}, 0)[1]

    steps = jax.device_get(collect_steps(jax.random.key(0)))
    assert steps.terminated.all() and len(np.unique(steps.observation)) == 10


def test_brax_training_stays_float32_with_x64():
    with jax.enable_x64():
        env = from_brax("walker2d", action_repeat=8)
        train = partial(train_policy, env, PPO(steps=512))
        policy = jax.eval_shape(train, jax.random.key(0), {"mass": np.float32(1)})
    assert policy.statistics.mean.dtype == np.float32
