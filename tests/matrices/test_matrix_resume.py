"""`matrix` after a kill at each of its writes. Training is replaced by rows that identify their policy."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from kills import record_kill_states

import mbtl_jax as mbtl
from mbtl_jax.io import storage
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training.batches import TrainResult


@pytest.fixture(autouse=True)
def trained_policies(monkeypatch):
    """Replace training and evaluation, and return the growing list of trained policies' identifiers."""
    identifiers = []

    def record_policies(policies):
        identifiers.extend(policies)
        return TrainResult(policies, None, None)

    def train_generalists(_, replicas, runs, on_metrics, start):
        return record_policies(1000 * len(runs) + 100 * runs.start + replicas)

    monkeypatch.setattr(Experiment, "compute_chunk_size", lambda *_: 2)
    monkeypatch.setattr(Experiment, "precompile_specialists", lambda *_: [])
    monkeypatch.setattr(Experiment, "precompile_generalists", lambda *_: [])
    monkeypatch.setattr(
        Experiment,
        "train_specialists",
        lambda _, replicas, tasks, on_metrics: record_policies(10 * replicas + tasks),
    )
    monkeypatch.setattr(Experiment, "train_generalists", train_generalists)
    monkeypatch.setattr(
        Experiment, "evaluate_policies", lambda _, policies: np.tile(policies[:, None, None], (1, 2, 3))
    )
    return identifiers


def build_matrix(directory, **options):
    settings = {"axes": ["goal=0:2:3"], "budget": 3, "seeds": 1, "profile": "full", "checked": False}
    return mbtl.matrix(toy_envs.suite, directory / "matrix.npz", **settings | options)


def assert_same_matrix(actual, expected):
    for name in ("returns", "held_out", "multitask", "generalists", "generalists_held_out"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert actual.made["settings"] == expected.made["settings"]


@pytest.mark.parametrize("options", [{}, {"auto": True}, {"seeds": 2, "extend": True}], ids=str)
def test_kill_after_every_write_resumes_and_extends(tmp_path, options):
    extension = {"seeds": 3, "auto": True, "extend": True}
    expected = build_matrix(tmp_path / "expected", **options)
    expected_extension = build_matrix(tmp_path / "expected-extension", **extension)
    if options:
        build_matrix(tmp_path / "run")
    for directory in record_kill_states(tmp_path / "run", lambda path: build_matrix(path, **options)):
        if (directory / "matrix.npz").exists():
            extended = Path(shutil.copytree(directory, directory.with_suffix(".extended")))
            assert_same_matrix(build_matrix(extended, **extension), expected_extension)
        assert_same_matrix(build_matrix(directory, **options), expected)
        assert list(directory.iterdir()) == [directory / "matrix.npz"]


def test_interrupted_extension_keeps_its_policies(tmp_path, trained_policies):
    build_matrix(tmp_path / "run")
    *_, directory = (
        path
        for path in record_kill_states(
            tmp_path / "run", lambda path: build_matrix(path, seeds=2, extend=True)
        )
        if len(mbtl.load_matrix(path / "matrix.npz").returns) == 1
    )
    trained_policies.clear()
    assert len(build_matrix(directory).returns) == 1
    build_matrix(directory, seeds=3, extend=True)
    assert set(trained_policies) == {20, 21, 22, 3002}


def test_interrupted_extension_resumes_with_fewer_seeds(tmp_path):
    build_matrix(tmp_path / "run")
    states = record_kill_states(tmp_path / "run", lambda path: build_matrix(path, seeds=3, extend=True))
    *_, directory = (path for path in states if len(mbtl.load_matrix(path / "matrix.npz").returns) == 1)
    assert build_matrix(directory, seeds=2, extend=True).returns[:, 1, 0].tolist() == [1, 11]


def test_parts_without_manifest_do_not_block_extension(tmp_path):
    build_matrix(tmp_path)
    storage.write_arrays(tmp_path / "matrix.npz.parts/0.npz", policies=[0], rows=np.zeros((1, 2, 3)))
    assert build_matrix(tmp_path, seeds=2, extend=True).returns[:, 1, 0].tolist() == [1, 11]


def test_auto_adds_generalists_to_finished_matrix(tmp_path, trained_policies):
    build_matrix(tmp_path)
    trained_policies.clear()
    assert build_matrix(tmp_path, auto=True).generalists[0, :, 0].tolist() == [1000, 1100, 1200]
    assert trained_policies == [1000, 1100, 1200]
    with pytest.raises(mbtl.InputError, match="seeds = 1, not 2"):
        build_matrix(tmp_path, auto=True, seeds=2)


def test_matrix_with_two_stages_keeps_them_and_replays_them(tmp_path):
    """As in format 2, each stage has a third of the budget."""
    matrix = build_matrix(tmp_path, auto=True)
    stages = {name: getattr(matrix, name)[:, :2] + 7 for name in ("generalists", "generalists_held_out")}
    mbtl.save_matrix(tmp_path / "matrix.npz", replace(matrix, **stages), replace=True)
    extended = build_matrix(tmp_path, auto=True, seeds=2, extend=True)
    assert extended.generalists[..., 0].tolist() == [[1007, 1107], [1001, 1101]]
    row = mbtl.compare({"old": extended}, methods=["auto"], trials=2)["old"]
    assert 1100 < row.low + (row.high - row.low) * row.methods["auto"].mean < 1108


def test_part_with_other_stage_count_is_trained_again(tmp_path):
    build_matrix(tmp_path)
    storage.write_json(
        tmp_path / "matrix.npz.parts/matrix.json", mbtl.load_matrix(tmp_path / "matrix.npz").made
    )
    storage.write_arrays(
        tmp_path / "matrix.npz.parts/old.npz", seeds=1, policies=[4, 5], rows=np.zeros((2, 2, 3))
    )
    assert build_matrix(tmp_path, auto=True).generalists[0, :, 0].tolist() == [1000, 1100, 1200]


def test_auto_with_budget_below_three_is_rejected(tmp_path):
    with pytest.raises(mbtl.InputError, match="budget=2"):
        build_matrix(tmp_path, auto=True, budget=2)


def test_reproduce_resumes_after_every_write(tmp_path, monkeypatch):
    monkeypatch.setattr("mbtl_jax.workflows.reproduction.write_results_report", lambda *_: None)
    monkeypatch.setattr("mbtl_jax.suites.load_suite", lambda _: toy_envs.suite)

    def run_reproduce(directory):
        settings = {"axes": ["goal=0:2:3"], "budget": 2, "seeds": 1, "trials": 2, "profile": "full"}
        return mbtl.reproduce(directory, only="cartpole", methods=["random"], **settings).text("markdown")

    expected = run_reproduce(tmp_path / "expected")
    for directory in record_kill_states(tmp_path / "run", run_reproduce):
        assert run_reproduce(directory) == expected
        assert [path.name for path in (directory / "matrices").iterdir()] == ["aim.npz"]
