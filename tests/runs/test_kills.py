"""Every state that a kill can leave continues to the result of an uninterrupted command."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import toy_envs
from kills import record_kill_states
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.tasks.sources import Generalist

SUITE = toy_envs.suite.with_settings(budget=5)


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.fixture(autouse=True)
def training_calls(monkeypatch, results):
    """The chunks trained so far. Equal requests share one result, which keeps these tests fast."""
    calls = []

    def cache_method(name, get_key):
        method = getattr(Experiment, name)

        def call_cached(experiment, *arguments, **options):
            key = name, experiment.is_for_generalists, str(get_key(*arguments, **options))
            calls.extend([key] * name.startswith("train"))
            if (key := (*key, experiment.suite.tasks.canonical, experiment.suite.budget)) not in results:
                results[key] = method(experiment, *arguments, **options)
            return results[key]

        monkeypatch.setattr(Experiment, name, call_cached)

    cache_method("train_specialists", lambda replicas, tasks, on_metrics: (replicas, tasks))
    cache_method("train_generalists", lambda replicas, runs, on_metrics, **_: (replicas, runs))
    cache_method("infer_generalist_state", lambda: None)
    monkeypatch.setattr(Experiment, "policy_template", None)  # PPO's files describe themselves.
    monkeypatch.setattr(Experiment, "precompile_specialists", lambda *_: [])
    monkeypatch.setattr("mbtl_jax.runs.driver.write_picks_and_rows", lambda *_, **__: None)
    monkeypatch.setattr("os.fsync", lambda _: None)
    # Part of each row is screened, as with more than 512 tasks.
    monkeypatch.setattr("mbtl_jax.portfolio.episode_allocation.MIN_SCREENED_TARGETS", 5)
    return calls


def select_distinct_states(directories):
    """Keep one of the states that differ only in arrays that no event names yet."""

    def describe_state(directory):
        paths = sorted(str(path.relative_to(directory)) for path in directory.glob("[!a]*/*"))
        return *paths, (directory / "run.json").read_text()

    return {describe_state(directory): directory for directory in directories}.values()


def assert_same_run(actual, expected):
    for name in ("sources", "rows", "held_out", "episodes", "best_policy_indices"):
        np.testing.assert_array_equal(
            getattr(actual, name), getattr(expected, name), f"{actual.folder}: {name}"
        )
    assert (actual.decisions, actual.metadata) == (expected.decisions, expected.metadata), actual.folder


@pytest.mark.parametrize(("method", "budget"), [("auto", 5), ("multitask", 5)])
def test_run_resumes_after_every_write(tmp_path, training_calls, method, budget):
    def run_command(directory):
        return run_suite(SUITE.with_settings(budget=budget), method, directory, batch=2)

    states = record_kill_states(tmp_path / "run", run_command)
    expected = mbtl.load_run(tmp_path / "run")
    for directory in select_distinct_states(states):
        saved_count = len(list(directory.glob("policies/*")))
        training_calls.clear()
        assert_same_run(run_command(directory), expected)
        assert len(training_calls) == len(expected.sources) - saved_count, directory


def test_run_extension_resumes_after_every_write(tmp_path):
    run_suite(SUITE.with_settings(budget=1), "auto", tmp_path / "run")

    def extend_run(directory):
        return run_suite(SUITE.with_settings(budget=2, axes=["goal=-0.5:2:11"]), None, directory, extend=True)

    states = record_kill_states(tmp_path / "run", extend_run)
    expected = mbtl.load_run(tmp_path / "run")
    for directory in select_distinct_states(states):
        assert_same_run(extend_run(directory), expected)


@pytest.mark.parametrize("stores_runs", [True, False])
def test_unscored_stage_is_charged_its_trained_runs(tmp_path, monkeypatch, stores_runs):
    """The stage has 2 runs, which format 2 did not store, and the resumed plan has stages of 1."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mbtl_jax.runs.schedule.compute_stage_runs", lambda _: 2)
        patch.setattr(mbtl.Study, "tell", Mock(side_effect=KeyboardInterrupt))
        run_suite(SUITE, "auto", tmp_path, budget=5 if stores_runs else 6)
    if not stores_runs:
        path = max(tmp_path.glob("events/*"))
        path.write_text(path.read_text().replace('"runs"', '"unused"'))
    run_suite(SUITE, "auto", tmp_path, budget=5 if stores_runs else 6)
    assert mbtl.Study(tmp_path).state.completed[Generalist()]["runs"] == 2


def test_failure_count_resets_after_success_across_kills(tmp_path, monkeypatch):
    # Tasks above 5 fail. With a limit of 3 failures in a row, the order F F S F F S must reach its end.
    monkeypatch.setattr("mbtl_jax.runs.config.MAX_CONSECUTIVE_FAILURES", 3)
    order = np.array([6, 7, 0, 8, 5, 1, 2, 3, 4])
    selector = mbtl.Selector("fixed", lambda history, memory, key: -np.argsort(order).astype(np.float32))
    suite = replace(SUITE, axes=[mbtl.Axis("goal", 0, 9, 9)], budget=2)
    states = record_kill_states(tmp_path / "run", lambda directory: run_suite(suite, selector, directory))
    for directory in select_distinct_states(states):
        assert run_suite(suite, selector, directory).sources.tolist() == order[:6].tolist(), directory


def test_run_study_resumes_after_every_write(tmp_path, monkeypatch):
    monkeypatch.setattr("mbtl_jax.workflows.studies.report_study", lambda _: None)
    trained = []

    def train_policy(context):
        trained.append(context["goal"])
        return Path(str(context["goal"]))

    def run_command(directory):
        evaluate = lambda policy, context: -abs(float(Path(policy).name) - context["goal"])  # noqa: E731
        return mbtl.run_study(SUITE.tasks, train_policy, evaluate, 3, method="mgp", folder=directory)

    states = record_kill_states(tmp_path / "study", run_command)
    expected = mbtl.Study(tmp_path / "study").portfolio()
    for directory in states:
        saved_count = sum('"trained"' in path.read_text() for path in directory.glob("events/*"))
        trained.clear()
        np.testing.assert_array_equal(run_command(directory).rows, expected.rows)
        assert len(trained) == 3 - saved_count
