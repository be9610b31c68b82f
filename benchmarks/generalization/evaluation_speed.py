"""CPU time of `evaluate_run`, against `cross_evaluate` of one policy on the same tasks and episode count.

python benchmarks/generalization/evaluation_speed.py OUTPUT_DIRECTORY
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from problems import quadrotor

import mbtl_jax as mbtl

EPISODES = 32
REPEAT_COUNTS = {100: 9, 10_000: 1}  # by task count
CONTROLLERS = {
    "specialists": {"method": "random"},
    "generalist": {"method": "multitask"},
    "hidden": {"method": "multitask", "context_mode": "hidden"},
}


def measure_cpu_seconds(functions: list[Callable[[], object]], repeat_count: int) -> np.ndarray:
    """Return the median CPU time of each function over all threads, after one call that compiles it."""
    seconds = np.zeros((1 + repeat_count, len(functions)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.process_time()
        functions[index]()
        seconds[repeat, index] = time.process_time() - start
    return np.median(seconds[1:], axis=0)


def main() -> None:
    directory, names = Path(sys.argv[1]), sys.argv[2:] or CONTROLLERS
    low, high = quadrotor.tasks.contexts.min(axis=0), quadrotor.tasks.contexts.max(axis=0)
    for name in names:
        run = mbtl.run(quadrotor, directory / name, checked=False, **CONTROLLERS[name])
        env = quadrotor.env if name == "specialists" else mbtl.showing_context(quadrotor.env, run.tasks)
        policy = run.policy(run.assignment[0])[None]
        for task_count, repeat_count in REPEAT_COUNTS.items():
            tasks = run.tasks.with_contexts(np.random.default_rng(0).uniform(low, high, (task_count, 3)))
            functions = [
                partial(mbtl.cross_evaluate, env, policy, tasks.columns(), jax.random.key(0), EPISODES),
                partial(mbtl.evaluate_run, run, tasks, EPISODES),
            ]
            baseline, seconds = measure_cpu_seconds(functions, repeat_count)
            print(
                f"{name} ({len(set(run.assignment))} serving), {task_count} tasks: cross_evaluate"
                f" {baseline:.3f} s, evaluate_run {seconds:.3f} s, ratio {seconds / baseline:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
