"""Files in formats 1 and 2, which every later release must open completely. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.comparison.results import load_row
from mbtl_jax.io import storage
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training.normalization import compute_inverse_std

STORED = Path(__file__).parent / "format-1"


def test_format1_run_opens():
    run = mbtl.load_run(STORED / "run")
    assert run.sources.tolist() == [4, 1, 6, 0, 2, 3, 5]
    assert run.assignment.tolist() == [5, 5, 4, 4, 5, 5, 5, 0]
    assert (run.values()[-1], run.values(held_out=True)[-1]) == (82.5625, 76.5)
    assert (run.picks[-1].strategy, run.picks[-1].structure) == ("gp", "not Mountain")
    assert run.tasks.names == ("masspole", "masscart", "length")


def test_format1_policy_reproduces_stored_row():
    run = mbtl.load_run(STORED / "run")
    trainer = Experiment(mbtl.suite("cartpole", axes=run.tasks, episodes=2, held_out=2), seed=0)
    np.testing.assert_allclose(
        trainer.evaluate_policies(run.policy(4)[None])[0], [run.rows[0], run.held_out[0]], atol=1
    )


def test_format1_matrix_opens():
    matrix = mbtl.load_matrix(STORED / "reproduction/matrices/cartpole.npz")
    parts = matrix.returns, matrix.held_out, matrix.multitask, matrix.multitask_held_out
    assert [part.sum() for part in parts] == [4995.5, 4800, 3530, 3742]
    assert (matrix.returns.shape, matrix.budget, matrix.made["settings"]["steps"]) == ((2, 8, 8), 7, 4096)


def test_format1_table_row_opens():
    results = mbtl.Results([load_row(STORED / "reproduction/rows/cartpole/00.json")])
    assert results["cartpole"].methods["mgp"].rounds_to_oracle[0.05] == 2
    mgp = results["cartpole"].methods["mgp"]
    assert (mgp.mean, mgp.trial_ci95) == pytest.approx((0.5335, 0.1434), abs=1e-4)
    assert mgp.ci95 > mgp.across_seeds.ci95 and mgp.held_out.ci95 is None
    assert "0.5335 ±0.1434" in results.text("markdown")


def test_format1_policy_keeps_observation_scaling(tmp_path, monkeypatch):
    policy = mbtl.load_run(STORED / "run").policy(4)
    nearly_constant = policy.replace(statistics=policy.statistics._replace(mean=np.full(4, 1e6, np.float32)))
    mbtl.save_policy(tmp_path / "new", nearly_constant)
    monkeypatch.setattr(storage, "FORMAT_VERSION", 1)
    mbtl.save_policy(tmp_path / "old", nearly_constant)
    monkeypatch.undo()
    assert compute_inverse_std(mbtl.load_policy(tmp_path / "old").statistics).tolist() == [1] * 4
    np.testing.assert_array_equal(
        mbtl.load_policy(tmp_path / "new").statistics.variance, policy.statistics.variance
    )


TINY = {"steps": 4096, "width": 4, "depth": 1, "episodes": 2, "held_out": 2}
TINY["axes"] = ["masspole=.1:.1:1", "masscart=1:1:1", "length=.2:1:8"]


def test_format1_run_continues_with_format1_defaults(tmp_path):
    directory = shutil.copytree(STORED / "run", tmp_path / "run")
    with pytest.raises(mbtl.InputError, match=r"learning_rate = 0\.003"):
        mbtl.run("cartpole", directory, budget=7, checked=False, learning_rate=1.5e-3, **TINY)
    run = mbtl.run(mbtl.suite("cartpole", **TINY), directory, budget=8, extend=True, checked=False)
    assert run.sources.tolist() == [4, 1, 6, 0, 2, 3, 5, 7]
    assert [run.metadata["settings"][name] for name in ("learning_rate", "checkpoints", "bfloat16")] == [
        3e-3,
        1,
        False,
    ]


def test_format1_reproduction_is_reused_on_accelerator(tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / "reproduction", tmp_path / "all")
    monkeypatch.setattr("mbtl_jax.training.devices.is_cpu_backend", lambda: False)
    options = {"profile": "full", "budget": 7, "seeds": 2, **TINY}
    assert (
        mbtl.matrix("cartpole", directory / "matrices/cartpole.npz", checked=False, **options).returns.sum()
        == 4995.5
    )
    results = mbtl.reproduce(
        directory, only="cartpole", methods=["multitask", "random", "mgp", "oracle"], trials=3, **options
    )
    assert results["cartpole"].methods["mgp"].mean == pytest.approx(0.5335, abs=1e-4)


def test_full_disk_keeps_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    storage.write_file(tmp_path / "result", "old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        storage.write_file(tmp_path / "result", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_format2_run_opens_and_continues(tmp_path):
    directory = shutil.copytree(STORED.with_name("format-2") / "run", tmp_path / "run")
    run, expected = mbtl.load_run(directory), pd.read_csv(directory / "assignment.csv")
    assert run.general.tolist() == [False, True, False] and len(run.decisions) == 4
    assert [str(run.get_task_id(source)) for source in run.assignment] == expected["source"].astype(
        str
    ).tolist()
    np.testing.assert_allclose(run.get_served_scores(held_out=True)[-1], expected["held_out"])
    policy_files = {path: path.read_bytes() for path in directory.glob("policies/*")}

    np.testing.assert_array_equal(run_suite("cartpole", None, directory, budget=3, **TINY).rows, run.rows)
    extended = run_suite("cartpole", None, directory, budget=4, extend=True, **TINY)
    assert extended.sources[:3].tolist() == run.sources.tolist() and len(extended.sources) == 4
    assert np.isfinite(extended.get_served_scores(held_out=True)).all()
    assert all(path.read_bytes() == content for path, content in policy_files.items())


@pytest.mark.parametrize("last_event", ["ask", "trained"])
def test_interrupted_format2_run_keeps_within_budget(tmp_path, last_event):
    """The kill follows the pick of the last specialist, or the training of the generalist."""
    directory = shutil.copytree(STORED.with_name("format-2") / "run", tmp_path / "run")
    events = mbtl.Study(directory).state.events
    indices = [index for index, event in enumerate(events) if event["event"] == last_event]
    for path in sorted(directory.glob("events/*"))[indices[1] + 1 :]:
        path.unlink()
    generalist = (directory / "policies/generalist.safetensors").read_bytes()
    run = run_suite("cartpole", None, directory, budget=3, **TINY)
    assert run.general.tolist() == [False, True, last_event == "trained"]
    assert (directory / "policies/generalist.safetensors").read_bytes() == generalist


def test_format2_study_opens_and_continues(tmp_path):
    study = mbtl.Study(shutil.copytree(STORED.with_name("format-2") / "study", tmp_path / "study"))
    status = study.status()
    tasks = [[each["task"] for each in status[kind]] for kind in ("told", "failed", "pending")]
    assert tasks == [[1, "generalist"], [0], [2]]
    assert (status["left"], status["value"], study.resolve_policy_paths()[1]) == (1, 3.5, "one.zip")
    assert study.tell(2, [0, 0, 9, 0]) == "recorded" and study.ask().task == 3
