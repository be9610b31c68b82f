"""`deploy` and the ONNX file against the scores of a run, and against each other."""

import json
import shutil
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import toy_envs
from brax import actuator
from brax.io import mjcf
from deployment.untrained import KEY, ROADS, UNTRAINED, assign_policies_in_turn, make_constant_policy
from flax import struct
from gymnax.environments import spaces
from gymnax.environments.classic_control import pendulum
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.envs.brax_adapter import brax_envs
from mbtl_jax.training.algorithm import extract_policy

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")

HORIZON = 4
OBSERVATION = np.float32([0.3, 1])


@struct.dataclass
class GearedParams(pendulum.EnvParams):
    road: int = 0
    gear: int = 1


class GearedPendulum(pendulum.Pendulum):
    """Has a fixed start, and asymmetric action bounds that depend nonlinearly on every kind of axis."""

    @property
    def default_params(self):
        return GearedParams(max_steps_in_episode=HORIZON)

    def action_space(self, params):
        grip = jnp.array([0.2, 0.5, 1.0])[params.road]
        return spaces.Box(-grip * params.max_torque / params.gear, jnp.sqrt(params.m) * params.l**2, (1,))

    def reset_env(self, key, params):
        state = pendulum.EnvState(theta=1.0, theta_dot=0.5, last_u=0.0, time=0)
        return self.get_obs(state), state


class Slider(brax_envs.PipelineEnv):
    """Integrates its motor's force directly, since a physics pipeline takes long to compile."""

    def __init__(self):
        body = '<joint name="x" type="slide" axis="0 0 1"/><geom size=".1" mass="1" contype="0"/>'
        motor = '<actuator><motor joint="x" gear="20"/></actuator>'
        model = f"<mujoco><worldbody><body>{body}</body></worldbody>{motor}</mujoco>"
        super().__init__(mjcf.loads(model), backend="spring")

    def reset(self, key):
        observation = {"state": jnp.zeros(1), "privileged_state": jnp.ones(1)}
        return brax_envs.State(None, observation, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        speed = state.obs["state"]
        speed += 0.01 * actuator.to_tau(self.sys, action, speed, speed)
        return state.replace(obs=state.obs | {"state": speed}, reward=speed[0])


def make_gymnax_case():
    original = GearedPendulum()
    axes = [
        mbtl.Axis("max_torque", 2, 8, 2, log=True),
        mbtl.Axis("m", 1, 2, 2),
        mbtl.Axis.listed("l", [0.5, 1.2]),
        mbtl.Axis.integers("gear", 1, 2),
        ROADS,
    ]

    def reset(context):
        return original.reset_env(KEY, original.default_params.replace(**context))[::-1]

    def step(state, action, context):
        observation, state, reward, *_ = original.step_env(
            KEY, state, action, original.default_params.replace(**context)
        )
        return state, observation, reward

    return mbtl.from_gymnax(original), axes, "random", reset, step


def make_brax_case():
    original = Slider()

    def reset(context):
        state = original.reset(KEY)
        return state, state.obs["state"]

    def step(state, action, context):
        state = original.step(state, context["strength"] * action)  # A motor's force is linear in both.
        return state, state.obs["state"], state.reward

    return (
        mbtl.from_brax(original, horizon=HORIZON),
        [mbtl.Axis("strength", 0.5, 1, 3)],
        "random",
        reset,
        step,
    )


def make_native_case():
    def reset(context):
        return 0.5, {"position": jnp.full((1, 2), 0.5)}

    def step(position, action, context):
        position += (action - 1.3) * context["speed"] + context["road"]
        return position, {"position": jnp.full((1, 2), position)}, position

    def step_with_outcome(key, state, action, context):
        state, observation, reward = step(state, action, context)
        return state, mbtl.Outcome(observation, reward, False)

    env = mbtl.Environment(lambda key, context: reset(context), step_with_outcome, mbtl.Discrete(3), HORIZON)
    return env, [mbtl.Axis("speed", 0.1, 1, 2, log=True), ROADS], "multitask", reset, step


@pytest.fixture(scope="module")
def get_case(tmp_path_factory):
    @cache
    def run_case(make_case):
        env, axes, method, reset, step = make_case()
        suite = mbtl.Suite("own", env, axes, UNTRAINED, budget=2, episodes=1, held_out=0)
        return run_suite(suite, method, tmp_path_factory.mktemp("run")), reset, step

    return run_case


def load_onnx_actor(source, path):
    session = onnxruntime.InferenceSession(mbtl.export(source, path))
    dtype = np.float64 if session.get_inputs()[0].type == "tensor(double)" else np.float32

    def act(contexts, observations):
        arrays = observations if isinstance(observations, dict) else {"": observations}
        inputs = {f"observation/{key}".rstrip("/"): np.asarray(array) for key, array in arrays.items()}
        return session.run(["action"], {"context": np.asarray(contexts, dtype), **inputs})[0]

    return act


@pytest.mark.parametrize("make_case", [make_gymnax_case, make_brax_case, make_native_case])
def test_deployment_reproduces_row_in_original_environment(make_case, get_case, tmp_path):
    run, reset, step = get_case(make_case)
    run, tasks = assign_policies_in_turn(mbtl.load_run(run.folder)), run.tasks  # loaded without the suite
    contexts = {
        name: column.astype(np.int32 if name in tasks.whole else np.float32)
        for name, column in tasks.columns().items()
    }
    reset, step = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))
    for act in jax.vmap(mbtl.deploy(run)), load_onnx_actor(run, tmp_path / "controller.onnx"):
        (states, observations), returns = reset(contexts), 0
        for _ in range(HORIZON):
            states, observations, rewards = step(states, act(tasks.contexts, observations), contexts)
            returns += np.ravel(rewards)
        np.testing.assert_allclose(returns, run.get_served_scores()[-1], rtol=1e-4, atol=1e-4)


def test_policy_file_without_action_bounds_takes_them_from_suite(get_case, tmp_path):
    run, *_ = get_case(make_gymnax_case)
    directory = shutil.copytree(run.folder, tmp_path / "run")
    for path in directory.glob("policies/*"):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["mbtl_jax"])
        del metadata["action_bounds"], metadata["context_scale"]
        path.write_bytes(
            safetensors.numpy.save(safetensors.numpy.load_file(path), {"mbtl_jax": json.dumps(metadata)})
        )
    arguments = run.tasks.context(-1), np.ones(3)
    assert mbtl.deploy(directory, suite=run.suite)(*arguments) == mbtl.deploy(run)(*arguments)
    with pytest.raises(mbtl.InputError, match="not built in"):
        mbtl.deploy(directory)


def create_study(directory, tasks, policies):
    """Return a study in which the i-th of `policies`, a dict by source, serves task i."""
    study = mbtl.Study.create(directory / "study", tasks, len(tasks), method="random")
    for index, (source, policy) in enumerate(policies.items()):
        mbtl.save_policy(directory / f"{source}.safetensors", policy)
        study.tell(source, np.eye(len(tasks))[index], policy=directory / f"{source}.safetensors")
    return study


def make_routers(directory, tasks):
    """Return functions from contexts to task indices: on the host, traced, and in ONNX. NaN if invalid."""
    policies = {index: make_constant_policy(index / 200) for index in range(len(tasks))}
    study = create_study(directory, tasks, policies)
    act, onnx_act = mbtl.deploy(study), load_onnx_actor(study, directory / "controller.onnx")
    actors = (
        lambda contexts: [act(context, OBSERVATION) for context in np.array(contexts, float)],
        lambda contexts: jax.vmap(act, (0, None))(np.array(contexts), OBSERVATION),
        lambda contexts: onnx_act(contexts, np.tile(OBSERVATION, (len(contexts), 1))),
    )
    return [lambda contexts, act=act: np.round(100 * (np.ravel(act(contexts)) - 1)) for act in actors]


@pytest.fixture(scope="module")
def routed_grid(tmp_path_factory):
    tasks = mbtl.grid(mbtl.Axis("wind", 0.1, 0.7, 4), mbtl.Axis("mass", 0.3, 2.7, 3, log=True), ROADS)
    return tasks, make_routers(tmp_path_factory.mktemp("grid"), tasks)


def test_routing_at_midpoints_selects_smallest_context(routed_grid):
    tasks, routers = routed_grid
    grid, indices = tasks.contexts.reshape(4, 3, 3, 3), np.arange(len(tasks)).reshape(4, 3, 3)
    between_winds = (grid[:-1] + grid[1:]) / 2
    between_both = between_winds[:, :-1] * [1, np.sqrt(3), 1]
    contexts = np.concatenate([each.reshape(-1, 3) for each in (grid, between_winds, between_both)])
    expected = np.concatenate([indices.ravel(), indices[:-1].ravel(), indices[:-1, :-1].ravel()])
    for route in routers:
        np.testing.assert_array_equal(route(contexts), expected)


def test_routing_of_distant_context_keeps_other_axes(routed_grid):
    for route in routed_grid[1]:
        assert route([[1e7, 2.7, 2], [-1e30, 0.9, 1], [0.5, 1e-30, 1]]).tolist() == [35, 4, 19]


def test_routing_rejects_invalid_context(routed_grid):
    contexts = [[0.1, 1, 7], [0.1, 1, -1], [0.1, 1, 0.5], [0.1, 0, 1], [np.inf, 1, 1], [0.1, 1, np.nan]]
    for route in routed_grid[1]:
        assert np.isnan(route(contexts)).all()


def test_plain_callables_reject_invalid_category_index(tmp_path):
    study = mbtl.Study.create(
        tmp_path, mbtl.grid(mbtl.Axis.categories("door", ["a", "b"])), 1, method="random"
    )
    study.tell(0, [1, 1], policy="policy")
    with pytest.raises(mbtl.InputError, match="no policy serves"):
        mbtl.deploy(study, load=lambda path: lambda: path)([2])


def test_routing_distinguishes_tasks_that_float32_merges(tmp_path):
    tasks = mbtl.grid(mbtl.Axis("time", 1.7e9, 1.7e9 + 300, 6))
    on_host, traced, in_onnx = make_routers(tmp_path, tasks)
    assert on_host(tasks.contexts + 20).tolist() == in_onnx(tasks.contexts + 20).tolist() == [*range(6)]
    with pytest.raises(mbtl.InputError, match="float32"):
        traced(tasks.contexts)


def assert_study_acts(study, contexts, observation, expected):
    observations = np.tile(np.float32(observation), (len(contexts), 1))
    for act in jax.vmap(mbtl.deploy(study)), load_onnx_actor(study, study.folder / "controller.onnx"):
        np.testing.assert_allclose(act(np.float32(contexts), observations), expected, atol=1e-5)


def test_study_with_mixed_widths_is_exported(tmp_path):
    policies = {index: make_constant_policy(index / 4, width) for index, width in enumerate([4, 8, 4])}
    study = create_study(tmp_path, mbtl.grid(mbtl.Axis("goal", 0, 2, 3)), policies)
    assert_study_acts(study, [[0], [1], [2]], OBSERVATION, [[1], [1.5], [2]])


def test_study_with_mixed_observations_is_deployed_but_not_exported(tmp_path):
    policies = {index: make_constant_policy(index / 4, feature_count=2 + index) for index in range(2)}
    study = create_study(tmp_path, mbtl.grid(mbtl.Axis("links", 2, 3, 2)), policies)
    assert mbtl.deploy(study)([3], np.ones(3)) == 1.5
    with pytest.raises(mbtl.InputError, match="one observation and action shape"):
        mbtl.export(study, tmp_path / "controller.onnx")


@pytest.mark.parametrize(
    ("name", "axis", "expected"),
    [
        ("Pendulum-v1", "max_torque", [[0.25], [1.5], [4.5]]),
        ("PointRobot-misc", "max_force", [[0.25, 0.25], [1.5, 1.5], [4.5, 4.5]]),
        ("MountainCarContinuous-v0", "max_action", [[0.125], [2], [6.5]]),
    ],
)
def test_study_rescales_action_to_bounds_between_and_beyond_tasks(name, axis, expected, tmp_path):
    policy = make_constant_policy(0.5, space=mbtl.from_gymnax(name).actions)
    study = create_study(tmp_path, mbtl.grid(mbtl.Axis(axis, 2, 4, 2)), {0: policy})
    assert_study_acts(study, [[0.5], [3], [9]], OBSERVATION, expected)


def test_changed_default_moves_deployed_bounds(tmp_path):
    env = mbtl.from_gymnax("Pendulum-v1")
    policy = make_constant_policy(
        0.5, space=replace(env, defaults=env.defaults | {"max_torque": 6.0}).actions
    )
    assert mbtl.deploy(create_study(tmp_path, toy_envs.suite.tasks, {0: policy}))([1], OBSERVATION) == 3


def test_unsupported_action_bounds_are_rejected(tmp_path):
    class Saturating(pendulum.Pendulum):
        def action_space(self, params):
            return spaces.Box(-1, jnp.arctan(params.m), (1,))

    policy = make_constant_policy(0.5, space=mbtl.from_gymnax(Saturating()).actions)
    with pytest.raises(mbtl.InputError, match=r"jax\.lax\.atan"):
        mbtl.export(
            create_study(tmp_path, mbtl.grid(mbtl.Axis("m", 1, 2, 2)), {0: policy}), tmp_path / "file"
        )


def train_on_mixture(env):
    mixture = mbtl.Mixture(toy_envs.suite.tasks.columns(), np.ones(len(toy_envs.suite.tasks)))
    return jax.jit(lambda: mbtl.train_policy(env, UNTRAINED, KEY, mixture))()


def test_generalist_without_context_input_is_deployed(tmp_path):
    policy = train_on_mixture(toy_envs.goal_bandit_env)
    study = create_study(tmp_path, toy_envs.suite.tasks, {"generalist": policy})
    assert_study_acts(study, [[0.5]], OBSERVATION, [policy(OBSERVATION)])


def test_generalist_without_record_of_context_input_is_deployed(tmp_path):
    study = create_study(tmp_path, toy_envs.suite.tasks, {"generalist": make_constant_policy(0.5)})
    assert mbtl.deploy(study)([1], OBSERVATION) == 2


def test_study_scales_context_as_in_training(tmp_path):
    policy = train_on_mixture(
        mbtl.showing_context(toy_envs.goal_bandit_env, toy_envs.suite.tasks)
    )  # goal from 0 to 2
    wider_tasks = mbtl.grid(mbtl.Axis("wind", 0, 1, 2), mbtl.Axis("goal", 0, 4, 2))
    study = create_study(tmp_path, wider_tasks, {0: policy, "generalist": policy})
    expected = [policy(np.float32([*OBSERVATION, goal - 1])) for goal in (0.9, 3)]
    assert_study_acts(study, [[0, 0.9], [0, 3]], OBSERVATION, expected)
    other_study = create_study(tmp_path / "other", mbtl.grid(mbtl.Axis("wind", 0, 1, 2)), {0: policy})
    with pytest.raises(mbtl.InputError, match=r"reads the axes \['goal'\]"):
        mbtl.deploy(other_study)


class PrivilegedPolicy(mbtl.Policy):
    def act(self, observation, memory):
        assert set(observation["observation"]) == {"state"}
        return observation["observation"]["state"] + observation["secret"] + observation["context"], memory


class PrivilegedAlgorithm(type(UNTRAINED)):
    def policy(self, env, state):
        return PrivilegedPolicy(state, env.actions)


def test_custom_policy_gets_privileged_keys_as_in_training(tmp_path):
    observation = {"state": np.float32([0.25]), "secret": np.float32([0.5])}
    env = replace(
        toy_envs.goal_bandit_env, reset=lambda key, context: (0, observation), privileged_keys=("secret",)
    )
    env = mbtl.showing_context(env, toy_envs.suite.tasks)
    policy = extract_policy(env, PrivilegedAlgorithm(), np.float32(0), {"goal": 2.0})
    expected = policy(env.reset(KEY, {"goal": 2.0})[1])
    study = create_study(tmp_path, toy_envs.suite.tasks, {0: policy})
    like = PrivilegedPolicy(np.float32(0), env.actions)
    act = mbtl.deploy(study, load=lambda path: mbtl.load_policy(path, like))
    assert act([2], observation) == expected == 1.75
