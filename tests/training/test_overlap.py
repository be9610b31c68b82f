"""Concurrent jobs and background compilation, and their combined progress."""

import logging
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Barrier, Event

import jax
import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.comparison import selector_trials
from mbtl_jax.comparison.protocol import precompile_selectors
from mbtl_jax.io.progress import estimate_seconds_left, split_progress
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training import devices

PPO = mbtl.PPO(steps=32, envs=4, rollout=8, epochs=1, minibatches=1, width=8, depth=1)


@pytest.fixture
def enable_job_overlap(monkeypatch):
    monkeypatch.setattr(devices, "can_overlap_jobs", lambda: True)


def make_suite():
    return mbtl.Suite(
        "toy",
        replace(toy_envs.goal_bandit_env),
        (mbtl.Axis("goal", 0.5, 1.5, 4),),
        PPO,
        budget=3,
        seeds=1,
        episodes=1,
    )


@pytest.mark.usefixtures("enable_job_overlap")
def test_overlapped_matrix_equals_sequential_matrix_and_compiles_each_program_once(
    tmp_path, caplog, monkeypatch
):
    suite = make_suite()
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        overlapped = mbtl.matrix(suite, tmp_path / "a.npz", auto=True, checked=False)
    counts = [
        caplog.text.count(f"Finished XLA compilation of jit({name})")
        for name in ("_init_batch", "_update_batch", "_evaluate_batch")
    ]
    assert counts == [2, 2, 2]
    monkeypatch.setattr(devices, "can_overlap_jobs", lambda: False)
    sequential = mbtl.matrix(suite, tmp_path / "b.npz", auto=True, checked=False)
    for name in ("returns", "multitask", "generalists"):
        np.testing.assert_array_equal(getattr(overlapped, name), getattr(sequential, name))


@pytest.mark.usefixtures("enable_job_overlap")
def test_precompiled_programs_are_not_recompiled(caplog):
    experiment, indices = Experiment(make_suite(), 0), np.arange(2)
    tasks = experiment.suite.tasks
    for future in [*experiment.precompile_specialists(2), *precompile_selectors(tasks, 2, 2, ["m"], 3)]:
        future.result()
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        experiment.evaluate_policies(experiment.train_specialists(indices * 0, indices).policies)
        mbtl.compare_matrix(
            np.random.default_rng(0).random((2, 4, 4)), tasks, budget=2, methods=["m"], trials=3
        )
        jax.jit(lambda: 1)()
    assert "compilation of jit(<lambda>)" in caplog.text
    assert not any(
        f"compilation of jit({name})" in caplog.text
        for name in ("_init_batch", "_update_batch", "_evaluate_batch", selector_trials._ask_trials.__name__)
    )


@pytest.mark.usefixtures("enable_job_overlap")
def test_error_in_one_job_cancels_nested_jobs():
    barrier, stopped = Barrier(2, timeout=10), Event()

    def raise_error():
        barrier.wait()
        raise KeyError

    def loop_until_cancelled():
        barrier.wait()
        try:
            for _ in range(500):
                devices.raise_if_cancelled()
                Event().wait(0.01)
        except CancelledError:
            stopped.set()

    with pytest.raises(KeyError):
        devices.run_overlapped([raise_error, lambda: devices.run_overlapped([loop_until_cancelled, int])])
    assert stopped.wait(2)
    devices.raise_if_cancelled()


def test_remaining_time_ignores_compilation_and_resumed_work():
    startup = [(0, 0), (0.1, 0.5), (100, 0.501)]
    assert estimate_seconds_left(startup) is None
    stalled = [(0, 0), (30, 0.3), *((60 + second, 0.3 + 1e-4 * second) for second in range(9))]
    assert estimate_seconds_left(stalled) is None
    samples = startup + [(100 + second, 0.501 + 0.01 * second) for second in range(1, 11)]
    assert estimate_seconds_left(samples) == pytest.approx(39.9)


def test_split_progress_reports_weighted_fraction():
    reports = []
    first, second = split_progress(lambda *report: reports.append(report), "all", [3, 1])
    second("b", 1), first("a", 0.5), first("a", 1)
    assert reports == [("all", 0.25), ("all", 0.625), ("all", 1)]
