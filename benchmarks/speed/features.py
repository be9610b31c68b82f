"""Time studies, imported tables and deployment at two sizes, through the command line and through Python.

    python benchmarks/speed/features.py

Each of the four columns has a separate directory and compilation cache, which start empty. A command is timed
from process start. The Python calls share one process, so the first of them includes the imports.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from commands import run_command

import mbtl_jax as mbtl

SIZES = {"small": (300, 6), "large": (30_000, 11)}  # scattered tasks, and levels on each axis of the matrix
BUDGET, TOLD_ROW_COUNT = 20, 12
RUN_SETTINGS = {"budget": 3, "steps": 20_000, "episodes": 2, "held_out": 1}
RUN_COMMAND = "run cartpole --contexts tasks.csv --weights weight --out run --steps 20000 --held-out 1"


def read_task_table():
    return mbtl.read_tasks("tasks.csv", weights="weight")


def run_cartpole(**overrides):
    return mbtl.run("cartpole", "run", tasks=read_task_table(), **RUN_SETTINGS | overrides)


def list_operations(level_count):
    """Return each operation's command and Python call, by title. Each uses the files of those before it."""
    grid = mbtl.grid(*(mbtl.Axis(name, 0, level_count - 1, level_count) for name in "xyz"))
    return {
        "create a study": (
            f"study init study --contexts tasks.csv --weights weight --budget {BUDGET}",
            lambda: mbtl.Study.create("study", read_task_table(), BUDGET),
        ),
        "tell from a long table": (
            f"study tell study {TOLD_ROW_COUNT} rows.csv",
            lambda: mbtl.Study("study").tell(TOLD_ROW_COUNT, "rows.csv"),
        ),
        "ask": ("study ask study", lambda: mbtl.Study("study").ask()),
        "report a study": ("study report study", lambda: mbtl.report_study("study")),
        "detect in a study": (
            "detect study --out detected",
            lambda: mbtl.diagnose("study", out="detected"),
        ),
        "compare on a long table": (
            f"compare matrix.csv --grid {level_count},{level_count},{level_count} --budget 12",
            lambda: mbtl.compare(mbtl.read_matrices("matrix.csv", grid), budget=12),
        ),
        "short run on a task file": (f"{RUN_COMMAND} --budget 3 --episodes 2", run_cartpole),
        "extend the run": (
            f"{RUN_COMMAND} --budget 4 --episodes 3 --extend",
            lambda: run_cartpole(budget=4, episodes=3, extend=True),
        ),
        "export the run": ("export run --out run.onnx", lambda: mbtl.export("run", "run.onnx")),
        "deploy the run, and act": (None, lambda: mbtl.deploy("run")([0.1, 1, 0.5], np.zeros(4)).item()),
        "`assign`": (
            None,
            lambda: mbtl.assign(read_task_table().tasks.contexts, np.load("rows.npy")).sum().item(),
        ),
    }


def to_long_table(returns):
    source, target = np.indices(returns.shape).reshape(2, -1)
    return pd.DataFrame({"source": source, "target": target, "return": returns.ravel().round(4)})


def write_inputs(task_count, level_count):
    """Write the task file, a study's rows and a whole matrix into the working directory."""

    def generate_returns(sources, targets):
        distance = np.abs(sources[:, None] - targets[None]).sum(axis=2)
        return rng.normal(size=(len(sources), 1)) - distance + rng.normal(0, 0.2, distance.shape)

    rng = np.random.default_rng(0)
    contexts, grid = rng.uniform(0.1, 1, (task_count, 3)), np.indices([level_count] * 3).reshape(3, -1).T
    table = pd.DataFrame(contexts, columns=["masspole", "masscart", "length"])
    table.assign(weight=rng.random(task_count)).to_csv("tasks.csv", index=False)
    np.save("rows.npy", rows := generate_returns(contexts[: TOLD_ROW_COUNT + 1], contexts))
    to_long_table(rows).to_csv("rows.csv", index=False)
    to_long_table(generate_returns(grid, grid)).to_csv("matrix.csv", index=False)


def time_operations(size, interface):
    """Yield each operation's title and formatted seconds, which are empty if `interface` lacks it."""
    task_count, level_count = SIZES[size]
    write_inputs(task_count, level_count)
    for index, (title, (command, call)) in enumerate(list_operations(level_count).items()):
        if index == 1:
            for task, row in enumerate(np.load("rows.npy")[:TOLD_ROW_COUNT]):
                mbtl.Study("study").tell(task, row)
        start = time.perf_counter()
        if interface == "Python":
            call()
        elif command:
            run_command(command.split(), Path.cwd())
        yield title, f"{time.perf_counter() - start:.1f}" if command or interface == "Python" else ""


def measure_column(size, interface):
    """Return `time_operations` as a dictionary, from a new process in a new directory."""
    with TemporaryDirectory() as directory:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
        command = [sys.executable, Path(__file__).resolve(), size, interface]
        return json.loads(subprocess.check_output(command, cwd=directory, env=env))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(dict(time_operations(*sys.argv[1:]))))
        raise SystemExit
    columns = {
        f"{interface}, {size}": measure_column(size, interface)
        for interface in ("command", "Python")
        for size in SIZES
    }
    print(f"| seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for title, cells in pd.DataFrame(columns).iterrows():
        print(f"| {title} | {' | '.join(cells)} |")
