"""Domain randomization, and test contexts that are held out of a run."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import onnxruntime
import pytest
import toy_envs
from deployment.untrained import UNTRAINED
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.holdout import remove_test_tasks

SUITE = toy_envs.suite.with_settings(budget=3)
TEST_TASKS = mbtl.Tasks([[0.50001], [0.6], [2.0]], ["goal"])  # rounded, off the grid, at its edge


@pytest.fixture
def run_without_report(monkeypatch):
    monkeypatch.setattr("mbtl_jax.workflows.training.write_portfolio_report", lambda *_: None)
    return partial(mbtl.run, checked=False)


def test_domain_randomization_trains_one_policy_without_context_input(tmp_path):
    run_suite(SUITE.with_settings(show_context=True), "domain-randomization", tmp_path / "run")
    run = mbtl.load_run(tmp_path / "run", SUITE)
    assert run.general.tolist() == [True] and run.curves[0]["step"][-1] == 3 * SUITE.ppo.steps
    goals, observation = np.float32([[0], [2]]), np.float32([0.3, 1])
    actions = jax.vmap(mbtl.deploy(run), (0, None))(goals, observation)
    np.testing.assert_array_equal(actions, [run.policy(mbtl.GENERALIST)(observation)] * 2)
    # Without the goal, the best action is the mean goal, and its cost is the goals' variance.
    assert actions[0, 0] == pytest.approx(1, abs=0.2)
    assert mbtl.evaluate_run(run).mean == pytest.approx(-4 * run.tasks.contexts.var(), abs=0.2)
    session = onnxruntime.InferenceSession(mbtl.export(run, tmp_path / "controller.onnx"))
    (exported,) = session.run(None, {"context": goals, "observation": np.tile(observation, (2, 1))})
    np.testing.assert_allclose(exported, actions, atol=1e-5)


def test_test_contexts_influence_no_choice(tmp_path, run_without_report):
    run = run_without_report(SUITE, tmp_path / "split", test_tasks=TEST_TASKS)
    assert run.tasks.contexts[:, 0].tolist() == [0, 0.25, 0.75, 1, 1.25, 1.5, 1.75]
    expected = run_suite(SUITE, None, tmp_path / "subset", tasks=run.tasks)
    np.testing.assert_array_equal([run.rows, run.held_out], [expected.rows, expected.held_out])
    assert run.test.is_interpolated.tolist() == [True, True, False]
    np.testing.assert_array_equal(run.test.returns, mbtl.evaluate_run(expected, TEST_TASKS).returns)
    assert repr(mbtl.load_run(run.folder).test) == repr(run.test)


def test_extension_keeps_stored_test_contexts(tmp_path, run_without_report):
    first = run_without_report(
        SUITE, tmp_path, method="random", test_tasks=0.25, budget=1, weights=range(1, 10)
    )
    np.testing.assert_array_equal(first.test.weights, 1 + 4 * first.test.tasks.contexts[:, 0])
    for test_tasks in (0.25, None):
        config = resolve_run_config(
            SUITE,
            tmp_path,
            axes=["goal=0:2:17"],
            test_tasks=test_tasks,
            extend=True,
            weights=np.ones(17),
            checked=False,
        )
        np.testing.assert_array_equal(config.test_table.weights, first.test.weights)
        np.testing.assert_array_equal(config.test_table.tasks.contexts, first.test.tasks.contexts)
        assert (
            len(config.suite.tasks) == 15
            and not np.isin(config.test_table.tasks.contexts, config.suite.tasks.contexts).any()
        )
    with pytest.raises(mbtl.InputError, match="tasks"):
        run_without_report(SUITE, tmp_path, test_tasks=0.5, budget=1)
    assert mbtl.load_run(tmp_path).test.mean == first.test.mean


def test_holdout_keeps_ids_weights_and_sources_of_remaining_tasks(tmp_path):
    tasks = {name: {"goal": goal} for name, goal in zip("abcd", (0, 0.5, 1, 1.5), strict=True)}
    options = {"tasks": tasks, "weights": [1, 2, 3, 4], "sources": ["a", "b", "d"], "checked": False}
    config = resolve_run_config(toy_envs.suite, tmp_path, test_tasks=TEST_TASKS, **options)
    table = config.task_table
    assert (table.ids, table.weights.tolist(), table.sources.tolist()) == (
        list("acd"),
        [1, 3, 4],
        [True, False, True],
    )
    assert config.suite.budget == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_tasks": 20}, "fraction between 0 and 1"),
        ({"test_tasks": 0.01}, "at least one"),
        ({"test_tasks": SUITE.tasks}, "none is left"),
        ({"test_tasks": mbtl.Tasks([[1.0]], ["mass"])}, "axes"),
        ({"context_mode": "secret"}, "unknown context_mode"),
    ],
)
def test_invalid_options_are_rejected_before_writing(tmp_path, options, message):
    with pytest.raises(mbtl.InputError, match=message):
        mbtl.run(SUITE, tmp_path, checked=False, **options)
    assert not list(tmp_path.iterdir())


def test_test_context_file_matches_axes_in_any_letter_case(tmp_path):
    (path := tmp_path / "test.csv").write_text("Test contexts\n\nTask;GOAL\na;0,5\n;\nb;0,6\n")
    config = resolve_run_config(SUITE, tmp_path / "run", test_tasks=path, checked=False)
    assert (config.test_table.tasks.contexts.tolist(), len(config.suite.tasks)) == ([[0.5], [0.6]], 8)


def test_extended_domain_randomization_deploys_only_its_last_stage(tmp_path):
    suite = SUITE.with_settings(algorithm=UNTRAINED)
    run_suite(suite, "domain-randomization", tmp_path, budget=1)
    study = mbtl.Study(tmp_path)
    study.set_budget(2)
    # The second stage is better on some tasks only, so a choice for each task would read the context.
    row = study.portfolio().rows[0] + np.linspace(-100, 100, len(suite.tasks))
    study.tell("generalist-2", row, runs=1)
    run = mbtl.load_run(tmp_path)
    assert run.best_policy_indices.tolist() == [[0] * 9, [1] * 9]


def test_stored_test_contexts_on_other_axes_give_input_error(tmp_path):
    suite = SUITE.with_settings(algorithm=UNTRAINED, budget=1)
    run_suite(suite, "domain-randomization", tmp_path, test_tasks=0.25)
    other_tasks = mbtl.grid(mbtl.Axis("goal", 0, 2, 3), mbtl.Axis("wind", 0, 1, 2))
    with pytest.raises(mbtl.InputError, match="holds results made with other"):
        run_suite(suite, None, tmp_path, tasks=other_tasks)


def test_modified_built_in_environment_is_not_replaced_by_the_original(tmp_path):
    cartpole = mbtl.suite("cartpole", axes=["length=0.4:0.6:2"], algorithm=UNTRAINED, budget=1, held_out=0)
    suite = replace(cartpole, env=replace(cartpole.env, horizon=2))
    run_suite(suite, "domain-randomization", tmp_path)
    assert mbtl.load_run(tmp_path, suite).experiment.suite.env.horizon == 2
    with pytest.raises(mbtl.InputError, match="differs from the built-in"):
        mbtl.evaluate_run(tmp_path)


@pytest.mark.parametrize(
    ("contexts", "test_context", "expected"),
    [
        ([1, 4 / 3, 2], 1.333, [1, 2]),
        ([1, 4 / 3, 2], 1.34, [1, 4 / 3, 2]),
        ([0, 1, 1.00001, 1], 1, [0, 1.00001]),
        ([1000, 1000.5, 1001], 1000.4, [1000, 1000.5, 1001]),
        ([-1, 1e-17, 1], 0, [-1, 1]),
    ],
)
def test_only_matching_tasks_are_held_out(contexts, test_context, expected):
    table = TaskTable.from_any(mbtl.Tasks(np.array(contexts)[:, None]))
    assert remove_test_tasks(table, mbtl.Tasks([[test_context]])).tasks.contexts[:, 0].tolist() == expected
