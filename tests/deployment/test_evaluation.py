"""`evaluate_run` and `mbtl evaluate` against returns that are computed from `deploy`."""

import csv
import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from deployment.untrained import ROADS, UNTRAINED, assign_policies_in_turn
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.cli import main

OBSERVATION, NOISE_STD, EPISODES = np.float32([0.3, 1]), 0.1, 8


def compute_mean_reward(action, goal, road):
    return road - (action - goal) ** 2


def step(key, state, action, context):
    """Add noise to the reward. With a goal above 50, about half of the episodes are not finite."""
    noise = NOISE_STD * jax.random.normal(key)
    reward = compute_mean_reward(action[0], context["goal"], context["road"]) + noise
    reward = jnp.where((context["goal"] > 50) & (noise > 0), jnp.nan, reward)
    return state, mbtl.Outcome(jnp.asarray(OBSERVATION), reward, False)


ENV = mbtl.Environment(
    lambda key, context: (0, jnp.asarray(OBSERVATION)),
    step,
    mbtl.Box([-1], [3]),
    1,
    limits={"goal": (0, 100)},
)
SUITE = mbtl.Suite(
    "target", ENV, [mbtl.Axis("goal", 1, 2, 3), ROADS], UNTRAINED, budget=2, episodes=1, held_out=0
)
# Another axis order, category order and range than the run's. The second axis is the fastest.
TEST_TASKS = mbtl.grid(
    mbtl.Axis.categories("road", ["tar", "ice"]), mbtl.Axis.listed("goal", [0.5, 1.2, 2, 6])
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of two specialists that both serve, and a run of a generalist that reads the context."""
    specialists, generalist = (
        run_suite(SUITE, method, tmp_path_factory.mktemp(method)) for method in ("random", "multitask")
    )
    return {"specialists": assign_policies_in_turn(specialists), "generalist": generalist}


def compute_expected_returns(run, tasks):
    act, contexts = mbtl.deploy(run), map(tasks.context, range(len(tasks)))
    return np.array(
        [
            compute_mean_reward(
                act(context, OBSERVATION)[0], context["goal"], ROADS.labels.index(context["road"])
            )
            for context in contexts
        ]
    )


@pytest.mark.parametrize("name", ["specialists", "generalist"])
def test_returns_match_deployed_controller(name, runs):
    evaluation = mbtl.evaluate_run(runs[name], TEST_TASKS, 4096)
    expected = compute_expected_returns(runs[name], TEST_TASKS)
    np.testing.assert_allclose(evaluation.returns, expected, atol=4 * NOISE_STD / 4096**0.5)
    assert evaluation.ci95 == pytest.approx(1.96 * NOISE_STD / (4096 * len(TEST_TASKS)) ** 0.5, rel=0.05)


def test_interpolation_and_extrapolation_are_reported_separately(runs):
    evaluation = mbtl.evaluate_run(runs["generalist"], TEST_TASKS, EPISODES)
    assert evaluation.is_interpolated.tolist() == [False, True, True, False] * 2
    assert evaluation.interpolation.task_count == evaluation.extrapolation.task_count == 4
    assert evaluation.interpolation.mean == pytest.approx(evaluation.returns[[1, 2, 5, 6]].mean())
    assert evaluation.extrapolation.mean == pytest.approx(evaluation.returns[[0, 3, 4, 7]].mean())
    assert evaluation.mean == pytest.approx(evaluation.returns.mean())
    assert "extrapolation" in repr(evaluation) and len(repr(evaluation)) < 160


def test_default_tasks_get_new_episodes(runs):
    run = runs["generalist"]
    evaluation = mbtl.evaluate_run(run, episodes=1)
    assert evaluation.extrapolation is None and evaluation.ci95 is None
    assert (evaluation.returns != run.rows[-1]).all()
    np.testing.assert_allclose(evaluation.returns, run.rows[-1], atol=6 * NOISE_STD)


def test_interval_covers_true_mean_in_95_percent_of_seeds(runs):
    run = runs["generalist"]
    true_mean = compute_expected_returns(run, TEST_TASKS).mean()
    evaluations = [mbtl.evaluate_run(run, TEST_TASKS, EPISODES, seed=seed) for seed in range(200)]
    assert 0.91 <= np.mean([abs(each.mean - true_mean) <= each.ci95 for each in evaluations]) <= 0.99


def test_paired_difference_cancels_common_noise(runs):
    first, second = (mbtl.evaluate_run(run, TEST_TASKS, EPISODES) for run in runs.values())
    expected = np.subtract(*(compute_expected_returns(run, TEST_TASKS) for run in runs.values()))
    np.testing.assert_allclose((first - second).returns, expected, atol=1e-4)
    assert (first - second).ci95 < 1e-3 * first.ci95
    with pytest.raises(mbtl.InputError, match="differ: seed"):
        first - replace(second, seed=1)


def test_non_finite_episode_counts_as_lowest_return(runs):
    tasks = TEST_TASKS.with_contexts(np.vstack([TEST_TASKS.contexts[:-1], [0, 60]]))
    evaluation = mbtl.evaluate_run(runs["generalist"], tasks, EPISODES)
    assert np.isnan(evaluation.returns).tolist() == [False] * 7 + [True]
    assert evaluation.mean < -(57**2) / 8 + 2  # No action is nearer to the goal than 57.
    assert "non-finite on 1" in repr(evaluation)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tasks": mbtl.grid(mbtl.Axis("goal", 0, 1, 2))}, "must have the run's axes"),
        ({"tasks": mbtl.Tasks([[1, 0]], ["goal", "road"], categories={"road": ["mud"]})}, "mud"),
        ({"tasks": mbtl.Tasks([[1, 3]], ["goal", "road"])}, "indices from 0 to 2"),
        ({"tasks": mbtl.Tasks([[101, 0]], ["goal", "road"])}, "between 0 and 100"),
        ({"episodes": 0}, "episodes must be"),
        ({"run": "missing"}, "missing is not a run"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message, runs):
    with pytest.raises(mbtl.InputError, match=message):
        mbtl.evaluate_run(**{"run": runs["generalist"]} | arguments)


def test_command_compares_runs_on_weighted_file(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "evaluated_suite.py").write_text(f"import sys\nsuite = sys.modules[{__name__!r}].SUITE")
    (tmp_path / "tasks.csv").write_text("id,goal,road,weight\nnear,1.5,tar,3\nfar,4,ice,1\n")
    directories = [str(run.folder) for run in runs.values()]
    command = ["evaluate", *directories, "--suite", "evaluated_suite:suite", "--episodes", "2"]
    file_options = ["--contexts", str(tmp_path / "tasks.csv"), "--categories", "road", "--weights", "weight"]
    assert main([*command, *file_options, "--json", "--out", str(tmp_path / "returns.csv")]) == 0
    means = {(row["run"], row["tasks"]): row["mean"] for row in json.loads(capsys.readouterr().out)}
    rows = list(csv.DictReader((tmp_path / "returns.csv").read_text().splitlines()))
    assert [(row["task"], row["interpolated"]) for row in rows] == [("near", "yes"), ("far", "no")] * 2
    first, second = np.reshape([float(row["return"]) for row in rows], (2, 2)) @ [0.75, 0.25]
    assert means[directories[0], "overall"] == pytest.approx(first)
    assert means[f"{directories[1]} - {directories[0]}", "overall"] == pytest.approx(second - first)

    assert main([*command, "--axis", "goal=1.5,4", "--axis", "road=tar"]) == 0
    assert "extrapolation" in capsys.readouterr().out
    assert main([*command, *file_options, "--axis", "goal=1,2"]) == 2
