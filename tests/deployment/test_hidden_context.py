"""The hidden context mode: its estimator, its run, and its controller in `deploy` and in ONNX Runtime."""

import json
import shutil
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from deployment.untrained import KEY, ROADS, UNTRAINED
from gymnax.environments.classic_control import pendulum

import mbtl_jax as mbtl
from mbtl_jax.deployment import context_estimator, hidden_context
from mbtl_jax.deployment.evaluation import EVALUATION_STREAM
from mbtl_jax.envs.observations import Layout

HORIZON = 8
TEST_TASKS = mbtl.grid(mbtl.Axis.listed("goal", [-0.7, -0.2, 0.4, 0.8]))


def reset_drift(key, context):
    position = jax.random.uniform(key, (1,), minval=-1, maxval=1)
    return position, position


def step_drift(key, position, action, context):
    """The best action is the goal. Each step reveals the action's error, with noise."""
    error = action - context["goal"]
    position = position + error + 0.05 * jax.random.normal(key, (1,))
    return position, mbtl.Outcome(position, -(error[0] ** 2), False)


DRIFT_ENV = mbtl.Environment(reset_drift, step_drift, mbtl.Box([-1], [1]), HORIZON)


class GoalPolicy(mbtl.Policy):
    """The optimal policy of `DRIFT_ENV`: it outputs its context input, or else the goal it was trained on."""

    def initial_memory(self):
        return 0  # the step count, so that the controller has two memories

    def act(self, observation, memory):
        return (observation[1:] if len(observation) > 1 else self.weights), memory + 1


@dataclass(frozen=True)
class GoalAlgorithm(mbtl.Algorithm):
    """Returns `GoalPolicy` without training, so that every loss of return is due to the estimator."""

    updates: int = 20
    steps_per_update: int = 3200

    def init(self, env, key, context):
        return jnp.float32(env.get_episode_context(env.reset(key, context)[0], context)["goal"])[None]

    def update(self, env, state, context, number):
        return state, {}

    def policy(self, env, state):
        return GoalPolicy(state, env.actions)


DRIFT_SUITE = mbtl.Suite(
    "drift",
    DRIFT_ENV,
    [mbtl.Axis("goal", -1, 1, 9)],
    algorithm=GoalAlgorithm(),
    budget=5,
    episodes=1,
    held_out=0,
)


TOTAL_STEPS = 5 * 20 * 3200


def run_hidden(suite, directory, method, **options):
    return mbtl.run(suite, directory, method=method, context_mode="hidden", checked=False, **options)


@pytest.fixture(autouse=True, scope="module")
def shorten_runs():
    """Skip the report's figures, and take fewer gradient steps, which suffice for these environments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mbtl_jax.workflows.training.write_portfolio_report", lambda *arguments: None)
        patch.setattr(context_estimator, "UPDATE_COUNT", 100)
        yield


@pytest.fixture(scope="module")
def generalist_run(tmp_path_factory):
    return run_hidden(DRIFT_SUITE, tmp_path_factory.mktemp("generalist"), "multitask", test_tasks=TEST_TASKS)


def get_first_step_cost():
    """Return the mean cost of one step without information, in which the best action is 0."""
    return np.mean(TEST_TASKS.contexts**2)


def test_generalist_loses_only_first_step(generalist_run):
    assert -1.2 * get_first_step_cost() < generalist_run.test.mean < -0.9 * get_first_step_cost()


def test_estimator_steps_count_against_budget(generalist_run):
    estimator_steps = json.loads((generalist_run.folder / "estimator.json").read_text())["steps"]
    assert estimator_steps == 0.05 * TOTAL_STEPS
    assert generalist_run.curves[0]["step"][-1] == TOTAL_STEPS - estimator_steps
    with pytest.raises(mbtl.InputError, match="at least 2; got updates=1"):
        run_hidden(DRIFT_SUITE, generalist_run.folder / "other", "multitask", updates=1)


def test_report_labels_scores_with_true_context(generalist_run):
    assert "The others use the true context" in generalist_run._repr_html_()


def test_estimate_routes_among_specialists(tmp_path):
    run = run_hidden(DRIFT_SUITE, tmp_path, "random")
    assert len(set(run.assignment)) == 5
    act = mbtl.deploy(run)
    for goal in run.tasks.contexts[run.sources, 0]:
        position, memory = np.zeros(1), None
        for _ in range(HORIZON):
            action, memory = act(position, memory)
            position = position + action - goal
        assert action == np.float32(goal) and memory[1] == [HORIZON]


def test_interrupted_run_resumes_to_same_estimator(generalist_run, tmp_path):
    def interrupt_estimator(stage, fraction):
        if "estimator" in stage and fraction >= 0.5:
            raise KeyboardInterrupt

    options = {"test_tasks": TEST_TASKS}
    with pytest.raises(KeyboardInterrupt):
        run_hidden(DRIFT_SUITE, tmp_path, "multitask", progress=interrupt_estimator, **options)
    with pytest.raises(mbtl.InputError, match="no context estimator"):
        mbtl.deploy(tmp_path, suite=DRIFT_SUITE)
    run = mbtl.run(DRIFT_SUITE, tmp_path, checked=False)
    np.testing.assert_array_equal(run.test.episode_returns, generalist_run.test.episode_returns)
    mbtl.run(DRIFT_SUITE, tmp_path, checked=False, progress=interrupt_estimator)  # It is not trained again.


def test_damaged_estimator_is_trained_again(generalist_run, tmp_path):
    for name in ("estimator.json", "estimator.safetensors"):
        directory = shutil.copytree(generalist_run.folder, tmp_path / name)
        (directory / name).write_text("damaged")
        with pytest.raises(mbtl.InputError, match="no context estimator"):
            mbtl.deploy(directory, suite=DRIFT_SUITE)
    mbtl.run(DRIFT_SUITE, directory, checked=False)
    assert (directory / name).read_bytes() == (generalist_run.folder / name).read_bytes()


def test_extended_run_estimates_added_tasks(generalist_run, tmp_path):
    directory = shutil.copytree(generalist_run.folder, tmp_path / "run")
    run = mbtl.run(DRIFT_SUITE, directory, checked=False, extend=True, axes=[mbtl.Axis("goal", -1, 1.5, 11)])
    before, after = (
        hidden_context.load_hidden_controller(each)[0].estimator for each in (generalist_run, run)
    )
    assert before.estimate_bounds.ravel().tolist() == [-1, 1]
    assert after.estimate_bounds.ravel().tolist() == [-1, 1.5]


def test_domain_randomization_keeps_whole_budget(tmp_path):
    run = run_hidden(DRIFT_SUITE, tmp_path, "domain-randomization")
    assert run.curves[0]["step"][-1] == TOTAL_STEPS
    assert json.loads((tmp_path / "estimator.json").read_text())["steps"] == 0
    assert mbtl.deploy(run)([0.3])[0] == run.policy(run.sources[0]).weights


def test_call_with_context_is_rejected(generalist_run):
    with pytest.raises(mbtl.InputError, match="without a context"):
        mbtl.deploy(generalist_run)([0.5], np.zeros(1))


def make_pendulum_case():
    """Return specialists and a generalist with continuous actions, to be stepped in gymnax itself."""
    original = pendulum.Pendulum()

    def reset(key, context):
        return original.reset_env(key, original.default_params.replace(**context))[::-1]

    def step(key, state, action, context):
        observation, state, reward, *_ = original.step_env(
            key, state, action, original.default_params.replace(**context)
        )
        return state, (observation, reward, False)

    env = replace(mbtl.from_gymnax(original), horizon=HORIZON)
    return env, [mbtl.Axis("m", 0.2, 2, 3, log=True), mbtl.Axis("l", 0.5, 1, 2)], "auto", reset, step


def make_dict_case():
    """Return a generalist with discrete actions, a dict observation and a categorical axis."""

    def reset(key, context):
        position = jax.random.normal(key, (1, 2))
        return position, {"position": position, "time": jnp.zeros(())}

    def step(key, position, action, context):
        position += (action - 1.3) * context["speed"] + 0.3 * context["road"] - jax.random.uniform(key)
        return position, mbtl.Outcome({"position": position, "time": jnp.ones(())}, position.sum(), False)

    env = mbtl.Environment(reset, step, mbtl.Discrete(3), HORIZON)
    return env, [mbtl.Axis("speed", 0.1, 1, 2), ROADS], "multitask", reset, step


def load_onnx_actor(run, path):
    session = onnxruntime.InferenceSession(mbtl.export(run, path))
    shapes = {each.name: each.shape for each in session.get_inputs()}
    assert "context" not in shapes

    def compute_actions(observations, memory):
        arrays = observations if isinstance(observations, dict) else {"": observations}
        inputs = {f"observation/{key}".rstrip("/"): np.asarray(array) for key, array in arrays.items()}
        if memory is None:
            memory = np.zeros((len(next(iter(inputs.values()))), shapes["memory"][1]), np.float32)
        return session.run(["action", "next_memory"], {"memory": memory, **inputs})

    return compute_actions


@pytest.mark.parametrize("make_case", [make_pendulum_case, make_dict_case])
def test_controller_reproduces_evaluation_in_original_environment(make_case, tmp_path):
    env, axes, method, reset, step = make_case()
    suite = mbtl.Suite(
        "custom", env, axes, replace(UNTRAINED, steps=2048, rollout=512), budget=3, episodes=1, held_out=0
    )
    run = run_hidden(suite, tmp_path, method)
    assert mbtl.GENERALIST in run.assignment and (method == "multitask" or len(set(run.assignment)) > 1)
    tasks = run.tasks.with_contexts(np.repeat(run.tasks.contexts, 4, axis=0) * [1.1, 1])
    expected = mbtl.evaluate_run(run, tasks, episodes=1).returns

    contexts = {
        name: np.asarray(column, int if name in tasks.whole else np.float32)
        for name, column in tasks.columns().items()
    }
    key = jax.random.fold_in(KEY, EVALUATION_STREAM)

    @jax.jit
    def derive_keys(time):
        """Return the keys of episode 0 of each task at `time`; 0 is the reset."""
        return jax.vmap(
            lambda task: jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(key, task), 0), time)
        )(jnp.arange(len(tasks)))

    reset, step = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))
    for act in jax.vmap(mbtl.deploy(run)), load_onnx_actor(run, tmp_path / "controller.onnx"):
        (states, observations), memory, returns = reset(derive_keys(0), contexts), None, 0
        for time in range(1, HORIZON + 1):
            actions, memory = act(observations, memory)
            states, (observations, rewards, _) = step(derive_keys(time), states, actions, contexts)
            returns += np.ravel(rewards)
        np.testing.assert_allclose(returns, expected, rtol=1e-4, atol=1e-4)


class EchoPolicy(mbtl.Policy):
    """Outputs the estimate as its action."""

    def act(self, observation, memory):
        return observation[1], memory


def test_estimator_ignores_privileged_inactive_and_non_finite_data():
    """Two agent slots: slot 0 terminates every other step, and slot 1 is never active. One task diverges."""

    def make_observation(value, context):
        value = jnp.where(context["goal"] > 0.9, jnp.nan, value)
        observation = {"sensor": jnp.stack([value, 9.0]), "goal": jnp.full(2, context["goal"])}
        return mbtl.Agents(observation, jnp.array([True, False]))

    def step(key, time, action, context):
        terminated = jnp.array([time % 2 == 1, False])
        return time + 1, mbtl.Outcome(
            make_observation(context["goal"] * (time % 2 == 0), context), jnp.zeros(2), terminated
        )

    env = mbtl.Environment(
        lambda key, context: (0, make_observation(0.0, context)),
        step,
        mbtl.Box([-1], [1]),
        4,
        privileged_keys=("goal",),
    )
    goals = np.array([-0.5, 0.5, 1])
    result = context_estimator.fit_estimator(
        env, EchoPolicy((), env.actions), {"goal": goals}, goals[:, None], np.ones(3), KEY, 16_384
    )
    assert result.estimator.layout == Layout(((("sensor",), ()),))
    # An agent's first step has the error 0.5, and its second has none. Memory that survived would lower it.
    assert result.loss == pytest.approx(0.5**2 / 2, rel=0.1)
