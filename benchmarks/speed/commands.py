"""Wall time and peak memory of whole commands from process start, at typical sizes and at ten times those.

    python benchmarks/speed/commands.py

The commands share a compilation cache that starts empty. Only the second command compiles nothing.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from mbtl_jax.matrices.synthetic import SyntheticProblem

SHORT_TRAINING = "--steps 50000 --episodes 1 --held-out 1 --no-check"
SMALL_GRID = f"{SHORT_TRAINING} --profile quick --no-multitask --axis masspole=0.1:0.1:1"
COMMANDS = {
    "run cartpole": "run cartpole",
    "run cartpole, warm cache": "run cartpole",
    "short run, N = 1,000, K = 12": f"run cartpole {SHORT_TRAINING}",
    "short run, N = 10,000, K = 12": f"run cartpole {SHORT_TRAINING} --axis length=0.1:1:100",
    "short run, N = 1,000, K = 120": f"run cartpole {SHORT_TRAINING} --budget 120",
    "short matrix, N = 25, 3 seeds": f"matrix cartpole {SMALL_GRID}",
    "short matrix, N = 25, 30 seeds": f"matrix cartpole {SMALL_GRID} --seeds 30",
    "compare, N = 216, 3 seeds, K = 12": "compare 6-3.npz --budget 12",
    "compare, N = 2,197, 3 seeds, K = 12": "compare 13-3.npz --budget 12",
    "compare, N = 216, 30 seeds, K = 12": "compare 6-30.npz --budget 12",
    "detect, N = 2,197, 3 seeds": "detect 13-3.npz",
}


class CommandResult(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def run_command(arguments, directory, **variables):
    """Run `mbtl *arguments` in `directory`, which holds its compilation cache, and return its cost."""
    env = os.environ | variables | {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    command, start = [sys.executable, "-m", "mbtl_jax", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, env=env, stdout=subprocess.PIPE, text=True)
    with process.stdout:
        output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`mbtl {' '.join(command[3:])}` exited with {os.waitstatus_to_exitcode(status)}")
    seconds = time.perf_counter() - start
    return CommandResult(output, seconds, usage.ru_utime + usage.ru_stime, get_peak_gigabytes(usage))


def get_peak_gigabytes(usage):
    """Return the peak memory in a `resource.struct_rusage`, which is in bytes on macOS and else in kB."""
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def write_matrices(directory):
    """Write the synthetic matrices that `COMMANDS` read, as LEVELS-SEEDS.npz."""
    for levels, seeds in (6, 3), (13, 3), (6, 30):
        problem = SyntheticProblem(levels, seeds, noise=5, quality=4, difficulty=3, left_slopes=(1, 1, -3))
        path = directory / f"{levels}-{seeds}.npz"
        np.savez(path, returns=problem.generate_returns(), contexts=problem.tasks.contexts)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        write_matrices(Path(directory))
        print("| command | seconds | peak memory, GB |\n|---|--:|--:|")
        for index, (title, command) in enumerate(COMMANDS.items()):
            result = run_command([*command.split(), "--out", f"out-{index}.npz"], Path(directory))
            print(f"| {title} | {result.seconds:.1f} | {result.peak_gigabytes:.1f} |", flush=True)
