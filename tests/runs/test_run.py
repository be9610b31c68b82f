import csv
import errno
import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import toy_envs
from filelock import FileLock
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.cli import main
from mbtl_jax.report.summary import format_summary
from mbtl_jax.studies.portfolio import Pick
from mbtl_jax.suites.settings import describe_object

MGP = mbtl.selector("mgp")


class Killed(Exception):
    pass


run_mgp = partial(mbtl.run, method="mgp")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_mgp(toy_envs.suite, tmp_path_factory.mktemp("run"))


def test_run_serves_all_tasks_and_writes_report(run):
    assert len(set(run.sources)) == 8
    assert run.values(held_out=True)[-1] > -0.15 > run.values(held_out=True)[0]
    assert (run.rows != run.held_out).all()
    assert [pick.verdict is None for pick in run.picks] == [True] * 6 + [False] * 2
    table = list(csv.DictReader((run.folder / "assignment.csv").read_text().splitlines()))
    assert [int(row["source"]) for row in table] == run.sources[run.rows.argmax(axis=0)].tolist()
    assert all((run.folder / row["policy"]).exists() for row in table)
    page = (run.folder / "report.html").read_text()
    assert "axes fall away" in page and "http" not in page.split("base64")[0]


def test_batched_picks_equal_sequential_picks(run):
    returns = np.zeros((9, 9))
    returns[run.sources] = run.rows
    trace = mbtl.replay(MGP, jax.random.key(0), run.tasks.contexts, returns, 8)
    assert trace.sources.tolist() == run.sources.tolist()


def test_interrupted_run_resumes_without_retraining(run, tmp_path):
    def interrupt_run(portfolio_so_far):
        if len(portfolio_so_far.picks) == 7:
            raise Killed

    with pytest.raises(Killed):
        run_suite(toy_envs.suite, MGP, tmp_path, on_round=interrupt_run)
    assert len(mbtl.load_run(tmp_path).picks) == 7
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("policies/*")}
    resumed = run_suite(toy_envs.suite, MGP, tmp_path)
    np.testing.assert_array_equal(resumed.rows, run.rows)
    assert resumed.picks == run.picks
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in modification_times.items())


def test_each_program_compiles_once(tmp_path, caplog):
    suite = replace(toy_envs.suite, env=replace(toy_envs.goal_bandit_env))
    jax.config.update("jax_log_compiles", True)  # The context manager would not reach the worker threads.
    try:
        with caplog.at_level(logging.WARNING):
            run_suite(suite, replace(MGP, name="fresh"), tmp_path)
    finally:
        jax.config.update("jax_log_compiles", False)
    for name in ("_init_batch", "_update_batch", "_evaluate_batch", "_ask"):
        assert caplog.text.count(f"Finished XLA compilation of jit({name})") == 1, name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed = 0, not 1"),
        ({"steps": 2048}, "steps = 4096"),
        ({"axes": ["goal=0:1:9"]}, "other tasks"),
    ],
)
def test_changed_settings_are_rejected(run, change, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        run_mgp(toy_envs.suite, run.folder, method="mgp", checked=False, **change)


def test_foreign_or_locked_directory_is_not_modified(run, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(mbtl.InputError, match="holds other files"):
        run_suite(toy_envs.suite, MGP, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with FileLock(run.folder / ".lock"), pytest.raises(mbtl.InputError, match="another process"):
        run_suite(toy_envs.suite, MGP, run.folder)


def test_failed_policies_use_no_budget_and_serve_no_task(tmp_path):
    options = {"method": "random", "axes": ["goal=0:8:9"], "checked": False, "budget": 6, "retries": 1}
    result = run_mgp(toy_envs.suite, tmp_path, batch=2, **options)
    np.testing.assert_array_equal(result.failed, result.sources > 5)
    assert sorted(result.sources[~result.failed]) == list(range(6)) and set(result.assignment[6:]) == {-1}
    assert max(mbtl.Study(tmp_path).state.failure_counts.values()) == 2
    assert "<td>Tasks served</td><td>6 of 9</td>" in (tmp_path / "report.html").read_text()


def test_failure_limit_persists_across_calls(tmp_path):
    pick_counts = []
    for _ in range(2):
        with pytest.raises(mbtl.InputError, match="every policy of aim failed"):
            run_mgp(toy_envs.suite, tmp_path, axes=["goal=6:8:9"], budget=2, checked=False)
        pick_counts.append(len(mbtl.load_run(tmp_path).picks))
    assert pick_counts == [5, 5]


def test_deployed_run_uses_policy_of_nearest_task(run, tmp_path):
    act, observation = mbtl.deploy(shutil.copytree(run.folder, tmp_path / "moved")), np.ones((3, 2))
    for goal, task in [(0.0, 0), (0.6, 2), (0.7, 3), (50, 8)]:
        np.testing.assert_allclose(
            act({"goal": goal}, observation), run.policy(run.assignment[task])(observation), atol=1e-6
        )
    goals = np.linspace(0, 2, 21)[:, None]
    np.testing.assert_allclose(jax.vmap(act, (0, None))(goals, observation[0]), goals, atol=0.4)
    with pytest.raises(mbtl.InputError, match="goal"):
        act({"gaol": 1.0}, observation)


def test_deployed_specialist_receives_context_with_show_context(tmp_path):
    run = run_suite(toy_envs.suite.with_settings(show_context=True, budget=1), MGP, tmp_path)
    expected = run.policy(run.sources[0])(np.array([0.1, 0.2, 0.5]))
    np.testing.assert_allclose(mbtl.deploy(run)([1.5], np.array([0.1, 0.2])), expected, atol=1e-6)


def test_ties_go_to_nearest_source_and_costs_are_minimised():
    tasks, picks = mbtl.Tasks(np.arange(4.0)[:, None]), [Pick(0, "m"), Pick(3, "m")]
    rows = np.array([[5, 5, 5, np.nan], [6, 5, 5, 1]])
    assert mbtl.Portfolio(tasks, picks, rows).assignment.tolist() == [3, 0, 3, 3]
    costs = mbtl.Portfolio(tasks, picks, rows, weights=np.array([1, 0, 0, 3]), minimise=True, smoothed=False)
    assert costs.assignment.tolist() == [0, 0, 3, 3]
    assert costs.values().tolist() == [5, 2]


def test_edited_environment_is_rejected(run):
    edited = toy_envs.make_bandit_env(
        lambda action, task: -abs(action[0] - task["goal"]), toy_envs.goal_bandit_env.actions
    )
    with pytest.raises(mbtl.InputError, match="other environment"):
        run_suite(replace(toy_envs.suite, env=edited), MGP, run.folder)


def test_raising_budget_requires_extend(run, tmp_path):
    run_suite(toy_envs.suite.with_settings(budget=np.int64(3)), MGP, tmp_path, seed=np.int64(0))
    with pytest.raises(mbtl.InputError, match="budget = 3, not 8"):
        run_suite(toy_envs.suite, MGP, tmp_path)
    extended = run_suite(toy_envs.suite, MGP, tmp_path, extend=True)
    np.testing.assert_array_equal(extended.rows, run.rows)
    with pytest.raises(mbtl.InputError, match="budget = 8, not 3"):
        run_suite(toy_envs.suite.with_settings(budget=3), MGP, tmp_path, extend=True)


def test_default_method_is_auto_with_batch_by_hardware(tmp_path, monkeypatch):
    def describe_run(name):
        settings = mbtl.run(toy_envs.suite, tmp_path / name, budget=7, checked=False).metadata["settings"]
        events = [event["event"] for event in mbtl.Study(tmp_path / name).state.events]
        return settings["method"], settings["batch"], events[: events.index("trained")].count("ask")

    assert describe_run("cpu") == ("auto", 1, 1)
    monkeypatch.setattr("mbtl_jax.runs.config.is_cpu_backend", lambda: False)
    assert describe_run("accelerator") == ("auto", 2, 2) and describe_run("cpu") == ("auto", 1, 1)


def test_extension_keeps_stored_method(tmp_path):
    run_mgp(toy_envs.suite, tmp_path, method="random", budget=1, checked=False)
    longer = mbtl.run(toy_envs.suite, tmp_path, budget=2, extend=True, checked=False)
    assert [pick.strategy for pick in longer.picks] == ["random"] * 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:90])])
def test_missing_or_truncated_files_are_rebuilt(run, tmp_path, damage):
    directory, (first, second) = shutil.copytree(run.folder, tmp_path / "run"), run.sources[[0, 7]]
    damage(directory / f"policies/task-{first}.safetensors")
    damage(directory / f"arrays/{mbtl.Study(directory).state.completed[second]['row']}.npz")
    stamp = (directory / f"policies/task-{second}.safetensors").stat().st_mtime_ns
    repaired = run_suite(toy_envs.suite, MGP, directory)
    np.testing.assert_array_equal(repaired.rows, run.rows)
    assert repaired.policy(first)(np.ones(2)) == run.policy(first)(np.ones(2))
    assert (directory / f"policies/task-{second}.safetensors").stat().st_mtime_ns == stamp


def test_scoring_error_keeps_trained_policies(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mbtl_jax.suites.experiment.evaluate_chunk", lambda *_: 1 / 0)
        run_suite(toy_envs.suite, MGP, tmp_path)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("policies/*")}
    np.testing.assert_array_equal(run_suite(toy_envs.suite, MGP, tmp_path).rows, run.rows)
    assert len(modification_times) == 6 and all(
        path.stat().st_mtime_ns == stamp for path, stamp in modification_times.items()
    )


def test_run_without_results_accepts_other_settings(run, tmp_path):
    with pytest.raises(mbtl.InputError, match="tasks x episodes"):
        run_mgp(toy_envs.suite, tmp_path, episodes=2**28)
    assert not list(tmp_path.iterdir())
    with pytest.raises(KeyError):
        run_mgp(
            toy_envs.suite,
            tmp_path,
            method="random",
            axes=mbtl.Tasks(np.eye(8), list("abcdefgh")),
            checked=False,
        )
    assert run_mgp(toy_envs.suite, tmp_path, checked=False).picks == run.picks


def test_custom_selector_is_distinct_from_built_in_of_same_name(tmp_path):
    run_mgp(
        toy_envs.suite, tmp_path, method=replace(mbtl.selector("random"), name="m"), budget=1, checked=False
    )
    for method in None, "m", mbtl.selector("m"):
        with pytest.raises(mbtl.InputError, match="your own selector 'm'"):
            run_mgp(toy_envs.suite, tmp_path, method=method, budget=2, extend=True, checked=False)


def test_non_finite_held_out_score_counts_as_worst():
    tasks, rows = mbtl.Tasks(np.arange(4.0)[:, None]), np.array([[5, 5, 1, np.nan]])
    portfolio = mbtl.Portfolio(tasks, [Pick(0, "m")], rows, np.array([[4, np.nan, 4, np.nan]]))
    assert portfolio.values(held_out=True).tolist() == [3]
    assert "On 1 task(s) a held-out episode is non-finite" in format_summary(portfolio)
    assert "maximum over noise" in format_summary(replace(portfolio, held_out=None))
    assert "maximum over noise" not in format_summary(portfolio)


def test_file_system_without_locks_is_reported(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_no_locks)
    with pytest.raises(mbtl.InputError, match="cannot be locked"):
        run_suite(toy_envs.suite, MGP, tmp_path)


def test_run_and_study_share_options_and_picks(tmp_path):
    options = {"method": "random", "seed": 3, "weights": np.arange(9.0), "sources": [1, 3, 5, 7, 8]}
    run = run_mgp(toy_envs.suite, tmp_path / "run", budget=4, checked=False, **options)
    study = mbtl.run_study(toy_envs.suite.tasks, lambda context: 0, lambda policy, context: 0, 4, **options)
    assert run.sources.tolist() == study.sources.tolist() and set(run.sources) < {1, 3, 5, 7, 8}
    assert mbtl.Study(run.folder).status()["value"] == pytest.approx(
        np.average(run.get_served_scores()[-1], weights=np.arange(9))
    )
    assert len(run_mgp(toy_envs.suite, tmp_path / "short", min_gain=1.0, checked=False).picks) == 6


def test_picks_and_rows_are_exported(run):
    picks = json.loads((run.folder / "picks.json").read_text())["picks"]
    assert [pick["task"] for pick in picks] == run.sources.tolist()
    with np.load(run.folder / f"rows/task-{run.sources[2]}.npz") as rows:
        np.testing.assert_array_equal([rows["returns"], rows["held_out"]], [run.rows[2], run.held_out[2]])


def test_each_policy_has_learning_curve(run, tmp_path):
    points = []
    new_run = run_mgp(
        toy_envs.suite, tmp_path, budget=1, checked=False, on_metrics=lambda *point: points.append(point)
    )
    (curve,) = new_run.curves
    assert [(source, step, metrics["return"]) for source, step, metrics in points] == list(
        zip([new_run.sources[0]] * 64, curve["step"], curve["return"], strict=True)
    )
    assert len(run.curves) == 8 and all(each["return"][-1] > each["return"][0] for each in run.curves)
    assert (run.folder / "figures/Learning-curves.png").exists()


def test_summary_warns_of_small_training_gain(run, tmp_path):
    frozen = run_mgp(toy_envs.suite, tmp_path, learning_rate=1e-12, checked=False)
    assert "Little was learned" in format_summary(frozen) and "Little was learned" not in format_summary(run)
    np.testing.assert_allclose(frozen.untrained, frozen.rows, rtol=1e-6)
    worst = frozen.get_served_scores(held_out=True)[-1].argmin()
    assert f"on task {worst} (goal=" in format_summary(frozen)


@pytest.mark.parametrize("show_context", [False, True])
def test_extension_adds_tasks_and_episodes_without_retraining(tmp_path, show_context):
    suite, options = (
        toy_envs.suite.with_settings(budget=2, show_context=show_context),
        {"checked": False, "extend": True},
    )
    first = run_mgp(suite, tmp_path, checked=False)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("policies/*")}
    for _ in range(2):
        wider = run_mgp(suite, tmp_path, axes=["goal=-0.5:2:11"], **options)
    np.testing.assert_allclose(wider.tasks.contexts[9:, 0], [-0.5, -0.25])
    np.testing.assert_array_equal(wider.rows[:, :9], first.rows)
    np.testing.assert_array_equal(
        mbtl.deploy(wider)([1.0], np.ones(2)), mbtl.deploy(first)([1.0], np.ones(2))
    )
    longer = run_mgp(suite, tmp_path, axes=["goal=-0.5:2:11"], episodes=4, **options)
    np.testing.assert_allclose(longer.rows, (wider.rows + wider.held_out) / 2, rtol=1e-5)
    assert np.isfinite(longer.held_out).all() and all(
        path.stat().st_mtime_ns == at for path, at in modification_times.items()
    )
    with pytest.raises(mbtl.InputError, match=r"must include all earlier ones, and lack .*-0\.5"):
        run_mgp(suite, tmp_path, episodes=4, **options)


def test_new_setting_and_renamed_helper_keep_run_resumable(tmp_path):
    def make_suite(helper, algorithm):
        env = toy_envs.make_bandit_env(
            lambda action, task: jax.jit(helper)(action[0] - task["goal"]), toy_envs.goal_bandit_env.actions
        )
        return mbtl.Suite("aim", env, toy_envs.suite.axes, algorithm, budget=1)

    def compute_penalty(error):
        return -(error**2)

    def compute_renamed_penalty(error):
        return -(error**2)

    @dataclass(frozen=True)
    class Later(mbtl.PPO):
        new_setting: int = 0

    first, later = (
        run_suite(make_suite(compute_penalty, toy_envs.SMALL_PPO), "m", tmp_path),
        make_suite(compute_renamed_penalty, Later(**vars(toy_envs.SMALL_PPO), new_setting=5)),
    )
    np.testing.assert_array_equal(run_suite(later, "m", tmp_path).rows, first.rows)
    with pytest.raises(mbtl.InputError, match="new_setting"):
        run_suite(later.with_settings(new_setting=5), "m", tmp_path)


def test_detect_reads_run(run, capsys, tmp_path):
    assert main(["detect", str(run.folder), "--out", str(tmp_path)]) == 0
    assert "Mountain, by its 8 rows" in capsys.readouterr().out
    assert (
        mbtl.diagnose(run.folder).verdict.to_dict()
        == mbtl.detect(run.tasks.contexts, run.sources, run.rows).to_dict()
    )


class Squashing(nn.Module):
    activation: Callable = nn.tanh
    layer: ClassVar[str] = "first"

    @nn.compact
    def __call__(self, observation):
        return self.activation(nn.Dense(4, name=self.layer)(observation))


def test_policy_of_other_network_is_neither_loaded_nor_overwritten(tmp_path, monkeypatch):
    declared = toy_envs.suite.with_settings(network=Squashing(), budget=1, steps=64)
    run = run_suite(trained := declared.with_settings(network=Squashing(nn.relu)), "m", tmp_path)
    with pytest.raises(mbtl.InputError, match=r"network = Squashing.*relu.*, not .*tanh"):
        mbtl.deploy(tmp_path, suite=declared)
    assert mbtl.load_run(tmp_path, trained).policy(4)(np.ones(2)) == run.policy(4)(np.ones(2))
    stored = (tmp_path / "policies/task-4.safetensors").read_bytes()
    monkeypatch.setattr(Squashing, "layer", "renamed")
    with pytest.raises(mbtl.InputError, match="another structure"):
        run_suite(trained.with_settings(episodes=3), "m", tmp_path, extend=True)
    assert (tmp_path / "policies/task-4.safetensors").read_bytes() == stored


def test_function_settings_have_distinct_descriptions():
    described = [
        describe_object(each)
        for each in (optax.adam(0.1), optax.adam(0.2), nn.relu, nn.relu6, optax.adam(0.1))
    ]
    assert len(set(described)) == 4 and described[0] == described[-1]
