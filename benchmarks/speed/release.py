"""Time three whole commands against an earlier release, each from an empty compilation cache.

    git worktree add ../release 6120250
    python benchmarks/speed/release.py ../release

Both versions run in this Python environment. They compare the same methods, on the arrays that both can read.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from commands import run_command

MATRIX_PATHS = sorted((Path(__file__).parents[1] / "matrices").glob("*.npz"))
ARRAY_KEYS = ("returns", "contexts", "held_out", "multitask", "multitask_held_out", "budget")
METHODS = "independent,multitask,random,gp,m,mgp,adaptive,oracle"
COMMANDS = (
    "run cartpole --budget 12 --out run",
    "matrix walker --profile quick --epochs 4 --steps 300000 --no-multitask --out matrix.npz",
    f"compare {' '.join(path.name for path in MATRIX_PATHS)} --methods {METHODS}",
)


def time_command(command, **variables):
    """Return the seconds of `command` in a new directory that holds copies of the matrices."""
    with TemporaryDirectory() as directory:
        for path in MATRIX_PATHS:
            with np.load(path) as stored:
                np.savez(
                    Path(directory, path.name), **{key: stored[key] for key in ARRAY_KEYS if key in stored}
                )
        return run_command(command.split(), Path(directory), **variables).seconds


if __name__ == "__main__":
    print("| command | this checkout, s | the release, s | time ratio |\n|---|--:|--:|--:|")
    for command in COMMANDS:
        seconds = time_command(command)
        release_seconds = time_command(command, PYTHONPATH=str(Path(sys.argv[1]).resolve()))
        ratio = release_seconds / seconds
        print(f"| `{command}` | {seconds:.1f} | {release_seconds:.1f} | {ratio:.1f} |", flush=True)
