"""Sixteen processes on one study, half of which SIGKILL themselves in the middle of a write.

    python concurrent_workers.py STUDY JOURNAL

Each logs its completed `ask` and `tell` calls in JOURNAL. They are forked, so JAX is imported once.
"""

import os
import signal
import stat
import sys
from multiprocessing import get_context

import numpy as np

import mbtl_jax.studies.selector_state  # noqa: F401
from mbtl_jax import Study

PROCESS_COUNT = 16


def make_row(task, count):
    return np.random.default_rng(task).normal(size=count)


def schedule_kill(sync_count):
    """Kill this process in fsync call `sync_count`, after truncating the file if it is not a directory."""
    flush = os.fsync

    def sync_or_kill(handle):
        nonlocal sync_count
        sync_count -= 1
        if not sync_count:
            if stat.S_ISREG((file := os.fstat(handle)).st_mode):
                os.ftruncate(handle, file.st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        flush(handle)

    os.fsync = sync_or_kill


def run_worker(index, directory, journal, start):
    study = Study(directory)
    study.gain()
    if index % 2:
        schedule_kill(1 + index // 2)
    start.wait()
    with open(journal, "a", buffering=1) as journal_file:
        for job in iter(study.ask, None):
            journal_file.write(f"asked {job.task}\n")
            study.tell(job.task, make_row(job.task, len(study.task_table.ids)))
            journal_file.write(f"told {job.task}\n")


if __name__ == "__main__":
    forking = get_context("fork")
    start = forking.Barrier(PROCESS_COUNT, timeout=600)
    processes = [
        forking.Process(target=run_worker, args=(index, *sys.argv[1:], start))
        for index in range(PROCESS_COUNT)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        print(process.exitcode)
