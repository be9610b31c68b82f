import shutil
from dataclasses import dataclass, replace
from threading import Barrier

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import optax
import pytest
import toy_envs
from deployment.untrained import UNTRAINED
from flax.training.train_state import TrainState
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.cli import main
from mbtl_jax.runs.trainer import SuiteJob, SuiteTrainer
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.tasks.sources import Generalist
from mbtl_jax.training import devices

SUITE = toy_envs.suite.with_settings(budget=5, steps=80 * toy_envs.SMALL_PPO.steps_per_update)
LINE = mbtl.grid(mbtl.Axis("x", 0, 1, 30))
FIRST, LAST = mbtl.GENERALIST, mbtl.GENERALIST + 3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return mbtl.run(SUITE, tmp_path_factory.mktemp("run"), method="auto", checked=False)


def test_auto_gives_better_generalist_all_but_one_run(run):
    assert run.sources[1:].tolist() == [FIRST + stage for stage in range(4)]
    assert [curve["step"][-1] for curve in run.curves] == [SUITE.ppo.steps] * 5
    assert run.values(held_out=True)[-1] > -0.02 > run.values(held_out=True)[0]
    text = (run.folder / "report.html").read_text()
    assert "The plan" in text and "The generalist continues, because the estimated gain per run is" in text
    assert "generalist-4,policies/generalist-4.safetensors" in (run.folder / "assignment.csv").read_text()
    assert [event["event"] for event in mbtl.Study(run.folder).state.events].count("tell") == len(run.picks)


def test_stages_are_parts_of_one_uninterrupted_training(run):
    result = run.experiment.train_generalists(np.zeros(1, int), range(4))
    for actual, expected in zip(*map(jax.tree.leaves, (run.policy(LAST), result.policies[0])), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_stage_policy_is_last_actor_despite_checkpoints():
    experiment = Experiment(SUITE.with_settings(checkpoints=8), 0)  # due after updates 10, 20 and so on
    policies, states, _ = experiment.train_generalists(np.zeros(1, int), range(1))
    jax.tree.map(np.testing.assert_array_equal, policies.weights, states.parameters.actor)


@dataclass(frozen=True)
class ScheduledAlgorithm(mbtl.Algorithm):
    """Its train state holds the update count as static data, like a Flax `TrainState` with a schedule."""

    updates: int = 10

    def init(self, env, key, context):
        optimizer = optax.sgd(optax.linear_schedule(1, 0, self.updates))
        return TrainState.create(apply_fn=None, params={"weight": np.float32(0)}, tx=optimizer)

    def update(self, env, state, context, number):
        return state.apply_gradients(grads={"weight": np.float32(-1)}), {}

    def policy(self, env, state):
        return mbtl.Policy(state.params, env.actions)


def test_stored_train_state_keeps_schedule_of_entire_budget(tmp_path):
    experiment = Experiment(SUITE.with_settings(algorithm=ScheduledAlgorithm()), 0)
    trainer = SuiteTrainer(experiment, np.ones(9), tmp_path, lambda _: None)
    job = SuiteJob(Generalist(1), previous_stage=SuiteJob(Generalist()))
    list(trainer.train_policies([job.previous_stage, job]))
    assert trainer.load_policy(job.source).weights["weight"] == pytest.approx(sum(1 - np.arange(20) / 50))


def test_too_few_updates_for_stages_leave_budget_to_specialists(tmp_path):
    run = run_suite(SUITE.with_settings(algorithm=replace(UNTRAINED, steps=8)), "auto", tmp_path)
    assert run.general.tolist() == [False] * 5 and "4 update(s) are too few" in run.decisions[0].reason


def test_first_stages_of_both_kinds_train_concurrently(tmp_path, monkeypatch):
    barrier = Barrier(2, timeout=20)

    def wait_for_other_kind(*_, **__):
        barrier.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(devices, "get_thread_count", lambda: 1)
    monkeypatch.setattr(devices, "can_overlap_jobs", lambda: True)
    monkeypatch.setattr(Experiment, "precompile_specialists", lambda *_: [])
    monkeypatch.setattr(Experiment, "train_specialists", wait_for_other_kind)
    monkeypatch.setattr(Experiment, "train_generalists", wait_for_other_kind)
    with pytest.raises(KeyboardInterrupt):
        run_suite(SUITE, "auto", tmp_path)


@pytest.mark.parametrize(
    ("options", "policy_count", "reason"),
    [({"sources": [3]}, 5, "no allowed task is free"), ({"min_gain": 100}, 3, "is below min_gain")],
)
def test_sources_and_min_gain_apply_to_the_plan(tmp_path, options, policy_count, reason):
    run = run_suite(SUITE, "auto", tmp_path, **options)
    assert run.general.tolist() == [False] + [True] * (policy_count - 1) and reason in run.decisions[1].reason


def test_final_evaluation_allocates_episodes_and_uses_standard_held_out_episodes(run):
    assert run.episodes.min() == 1 and run.episodes.max() > 2 and run.episodes.sum() <= 5 * 9 * SUITE.episodes
    expected = run.experiment.for_generalists.evaluate_policies(run.policy(LAST)[None])[0, 1]
    scored = np.isfinite(run.held_out[-1])
    assert scored.any() and not scored.all() and np.isfinite(run.get_served_scores(held_out=True)).all()
    np.testing.assert_allclose(run.held_out[-1, scored], expected[scored], rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "call_count"), [("tell", 3), ("record_final_rows", 0), ("save_assignment", 0)]
)
def test_interrupted_plan_reaches_same_result(run, tmp_path, monkeypatch, method, call_count):
    original, calls = getattr(mbtl.Study, method), iter(range(call_count))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def call_or_interrupt(*arguments, **options):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        patch.setattr(mbtl.Study, method, call_or_interrupt)
        run_suite(SUITE, "auto", tmp_path)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("policies/*")}
    resumed = run_suite(SUITE, None, tmp_path)
    np.testing.assert_array_equal([resumed.rows, resumed.held_out], [run.rows, run.held_out])
    assert resumed.decisions == run.decisions
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in modification_times.items())
    events = len(mbtl.Study(tmp_path).state.events)
    run_suite(SUITE, None, tmp_path)
    assert len(mbtl.Study(tmp_path).state.events) == events


def test_missing_generalists_are_retrained(run, tmp_path):
    directory = shutil.copytree(run.folder, tmp_path / "run")
    (directory / "policies/generalist-2.safetensors").unlink()
    shutil.rmtree(directory / "states")
    np.testing.assert_array_equal(run_suite(SUITE, None, directory).rows, run.rows)


def test_extended_plan_keeps_policies(run, tmp_path):
    directory = shutil.copytree(run.folder, tmp_path / "run")
    extended = run_suite(SUITE.with_settings(budget=6, axes=["goal=-0.5:2:11"]), None, directory, extend=True)
    assert extended.sources[:5].tolist() == run.sources.tolist() and extended.sources[5] == LAST + 1
    assert np.isfinite(extended.rows).all() and np.isfinite(extended.get_served_scores(held_out=True)).all()


def test_stored_run_keeps_assignment(run, monkeypatch):
    monkeypatch.setattr("mbtl_jax.studies.portfolio.compute_best_policy_indices", None)
    np.testing.assert_array_equal(mbtl.load_run(run.folder).assignment, run.assignment)


def test_specialists_and_generalists_deploy_and_export_in_one_controller(run, tmp_path):
    mixed = replace(run, stored_policy_indices=np.tile(np.arange(9) % 5, (5, 1)))
    goals, observation = run.tasks.contexts.astype(np.float32), np.float32([0.3, 1])
    expected = [
        run.policy(source)(np.append(observation, goal - 1) if source >= FIRST else observation)
        for source, goal in zip(mixed.assignment, goals, strict=True)
    ]
    np.testing.assert_allclose(
        jax.vmap(mbtl.deploy(mixed), (0, None))(goals, observation), expected, atol=1e-5
    )
    session = onnxruntime.InferenceSession(mbtl.export(mixed, tmp_path / "all.onnx"))
    (actions,) = session.run(None, {"context": goals, "observation": np.tile(observation, (9, 1))})
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_multitask_trains_on_allowed_sources(tmp_path):
    def get_held_out_scores(name, **options):
        run = mbtl.run(SUITE, tmp_path / name, method="multitask", checked=False, **options)
        assert set(run.assignment) == {FIRST} and run.curves[0]["step"][-1] == 5 * SUITE.ppo.steps
        return run.get_served_scores(held_out=True)[-1]

    assert get_held_out_scores("all")[-1] > -0.2 > get_held_out_scores("least", sources=[0])[-1]


class ImagesOnly(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.Dense(4)(observation["camera"]["image"].reshape(len(observation["speed"]), -1))


def test_network_without_context_input_trains_only_specialists(tmp_path):
    ppo = replace(toy_envs.SMALL_PPO, steps=64, network=ImagesOnly())
    run = run_suite(
        mbtl.Suite("look", toy_envs.image_bandit_env, toy_envs.suite.axes, ppo, budget=3), "auto", tmp_path
    )
    assert len(run.picks) == 3 and not run.general.any()
    assert "cannot train a policy that sees the context" in run.decisions[0].reason


def test_study_accepts_generalist_row(tmp_path, capsys):
    study, x = mbtl.Study.create(tmp_path / "study", LINE, 3, method="m"), LINE.contexts[:, 0]
    job = study.ask()
    study.tell(job.task, -abs(x - job.context["x"]), policy="special")
    np.save(tmp_path / "row.npy", np.full(30, -0.25))
    assert (
        main(
            [
                "study",
                "tell",
                str(study.folder),
                "generalist",
                str(tmp_path / "row.npy"),
                "--policy",
                "general",
            ]
        )
        == 0
    )
    assert main(["study", "status", str(study.folder)]) == main(["study", "report", str(study.folder)]) == 0
    assert "generalist all tasks" in capsys.readouterr().out
    assert study.status()["left"] == 2 and study.portfolio().assignment[[0, 15]].tolist() == [FIRST, job.task]
    act = mbtl.deploy(study, load=lambda path: lambda: path)
    assert [act([0.0]), act([0.5])] == ["general", "special"]
    with pytest.raises(mbtl.InputError, match="no capacity"):
        study.tell("generalist-2", -x, runs=3)
    study.tell("generalist-2", -x, runs=1)
    assert study.ask() and not study.ask()
    with pytest.raises(mbtl.InputError, match="only `run` can"):
        mbtl.Study.create(tmp_path / "other", LINE, 3, method="auto")


def test_matrix_generalists_match_run_and_replay_plan(run, tmp_path):
    matrix = mbtl.matrix(
        SUITE, tmp_path / "aim.npz", multitask=False, auto=True, checked=False, profile="full"
    )
    evaluate = run.experiment.for_generalists.evaluate_policies
    rows = np.concatenate([evaluate(run.policy(source)[None]) for source in run.sources[1:]])
    stored = mbtl.load_matrix(tmp_path / "aim.npz")
    np.testing.assert_allclose(stored.generalists[0, :4], rows[:, 0], atol=2e-3)
    np.testing.assert_allclose(stored.generalists_held_out[0, :4], rows[:, 1], atol=2e-3)
    best = replace(matrix, generalists=matrix.generalists * 0 + np.arange(1, 6)[None, :, None])
    results = mbtl.compare({"aim": best}, methods=["adaptive", "auto"], trials=2)
    auto, adaptive, row = results["aim"].methods["auto"], results["aim"].methods["adaptive"], results["aim"]
    np.testing.assert_allclose(auto.curve[0], adaptive.curve[0], atol=1e-3)
    np.testing.assert_allclose(row.low + (row.high - row.low) * auto.curve[1:], [1, 2, 3, 4], atol=1e-4)
    assert "Auto trains a policy that sees the context" in results.text("markdown")
    with pytest.raises(mbtl.InputError, match="generalists for this budget"):
        mbtl.compare({"aim": matrix}, methods=["auto"], budget=4)


def test_finished_matrix_accepts_more_seeds_and_generalists(tmp_path):
    def build_matrix(name, **options):
        return mbtl.matrix(SUITE, tmp_path / name, checked=False, profile="full", **options)

    expected, first = build_matrix("whole.npz", auto=True), build_matrix("grown.npz", seeds=1)
    with pytest.raises(mbtl.InputError, match="seeds = 1, not 2"):
        build_matrix("grown.npz")
    # The offset shows that the first seed is not trained again.
    mbtl.save_matrix(tmp_path / "grown.npz", replace(first, returns=first.returns + 7), replace=True)
    build_matrix("grown.npz", seeds=1, auto=True, extend=True)
    build_matrix("grown.npz", extend=True)
    extended = mbtl.load_matrix(tmp_path / "grown.npz")
    np.testing.assert_allclose(extended.returns - [[[7]], [[0]]], expected.returns, atol=2e-3)
    for name in ("held_out", "multitask", "multitask_held_out", "generalists", "generalists_held_out"):
        np.testing.assert_allclose(getattr(extended, name), getattr(expected, name), atol=2e-3)
    with pytest.raises(mbtl.InputError, match="seeds = 2, not 1"):
        build_matrix("grown.npz", seeds=1, extend=True)
