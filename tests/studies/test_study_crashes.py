"""Concurrent writers, kills, a full disk and NFS retransmissions."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from studies import concurrent_workers

import mbtl_jax as mbtl

TASKS = mbtl.grid(mbtl.Axis("x", 0, 1, 100))


@pytest.fixture
def study(tmp_path):
    return mbtl.Study.create(tmp_path / "study", TASKS, 80, method="random")


def test_concurrent_workers_survive_kills(study, tmp_path):
    cache = {
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }
    options = {"env": os.environ | cache, "check": True, "stdout": subprocess.PIPE}
    warm_up = "import sys, mbtl_jax; mbtl_jax.Study(sys.argv[1]).precompile_selector()"
    subprocess.run([sys.executable, "-c", warm_up, study.folder], **options)
    process = subprocess.run(
        [sys.executable, concurrent_workers.__file__, study.folder, tmp_path / "journal"], **options
    )
    assert set(map(int, process.stdout.split())) == {0, -signal.SIGKILL}

    entries = [line.split() for line in (tmp_path / "journal").read_text().splitlines()]
    asked, told = (
        [int(task) for kind, task in entries if kind == expected_kind] for expected_kind in ("asked", "told")
    )
    study = mbtl.Study(study.folder)
    portfolio, abandoned = study.portfolio(), [run["task"] for run in study.status()["pending"]]
    assert len(asked) == len(set(asked))
    assert set(told) <= set(portfolio.sources)
    np.testing.assert_array_equal(
        portfolio.rows, [concurrent_workers.make_row(task, 100) for task in portfolio.sources]
    )
    assert len(portfolio.sources) + len(abandoned) == 80
    assert study.release_older(0) == abandoned
    assert len(list(iter(study.ask, None))) == len(abandoned)


def test_conflicting_writer_retries_with_new_state(study, monkeypatch):
    competitor, link, competing_calls = mbtl.Study(study.folder), os.link, []

    def link_after_competitor(temporary_path, path):
        if competing_calls:
            competing_calls.pop()()
        link(temporary_path, path)

    monkeypatch.setattr(os, "link", link_after_competitor)
    competing_calls.append(competitor.ask)
    task = study.ask().task
    assert [run["task"] == task for run in study.status()["pending"]] == [False, True]
    competing_calls.append(lambda: competitor.tell(task, np.ones(100)))
    with pytest.raises(mbtl.InputError, match="another result"):
        study.tell(task, np.zeros(100))


def test_retransmitted_nfs_link_counts_once(study, monkeypatch):
    link = os.link
    monkeypatch.setattr(
        os, "link", lambda temporary_path, path: (link(temporary_path, path), link(temporary_path, path))
    )
    assert [study.ask().task] == [run["task"] for run in study.status()["pending"]]


@pytest.mark.parametrize("call", ["fsync", "link", "replace"])
def test_full_disk_at_any_step_keeps_study_consistent(study, monkeypatch, call):
    original = getattr(os, call)
    for step in itertools.count():
        task, calls, before = study.ask().task, itertools.count(), study.portfolio().rows

        def raise_disk_full(*arguments, calls=calls, step=step):
            if next(calls) >= step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, raise_disk_full)
            try:
                study.tell(task, concurrent_workers.make_row(task, 100))
                break
            except OSError:
                pass
        np.testing.assert_array_equal(mbtl.Study(study.folder).portfolio().rows[: len(before)], before)
        assert study.tell(task, concurrent_workers.make_row(task, 100)) in ("recorded", "unchanged")
    assert step > 0
    assert not list(study.folder.rglob("*.unfinished"))
