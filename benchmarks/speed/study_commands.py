"""Time the `mbtl study` commands on 1000 tasks, from process start.

    python benchmarks/speed/study_commands.py [BUDGET...]

The timed `ask` and `tell` are the last round of a study with the default selector, on a matrix without
Mountain structure. The compilation cache starts empty, and `init` fills it.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from commands import run_command

import mbtl_jax as mbtl

AXIS_OPTIONS = [f"--axis={name}=0:9:10" for name in "xyz"]


def run_study_command(directory, name, *arguments):
    """Run `mbtl study NAME`, print its CPU and wall seconds, and return its output."""
    result = run_command(["study", name, "study", *arguments], directory)
    print(f"  {name:<7} {result.cpu_seconds:5.2f} s CPU  {result.seconds:5.2f} s wall", flush=True)
    return result.output


def time_study(directory, budget):
    run_study_command(directory, "init", "--budget", budget, *AXIS_OPTIONS)
    study, rng = mbtl.Study(directory / "study"), np.random.default_rng(0)
    contexts = study.task_table.tasks.contexts
    quality = 10 * np.sin(contexts / 2).sum(axis=1) + rng.normal(size=len(contexts))

    def generate_row(task):
        return quality[task] - np.abs(contexts - contexts[task]).sum(axis=1) + rng.normal(size=len(contexts))

    for _ in range(budget - 1):
        task = study.ask().task
        study.tell(task, generate_row(task))
    task = int(run_study_command(directory, "ask"))
    np.save(directory / "row.npy", generate_row(task))
    run_study_command(directory, "tell", task, "row.npy")
    run_study_command(directory, "status")


if __name__ == "__main__":
    for budget in map(int, sys.argv[1:] or [12, 50]):
        print(f"budget {budget}")
        with TemporaryDirectory() as directory:
            time_study(Path(directory), budget)
