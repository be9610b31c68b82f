"""Public objects have a short `repr`, whatever their size."""

from pathlib import Path

import jax
import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.comparison.results import Row
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.studies.portfolio import Pick

MAX_LENGTH = 1000
TASK_COUNT = 900  # NumPy abbreviates only arrays of more than 1000 entries.
IDS = [f"site-{index}" for index in range(TASK_COUNT)]
TASKS = mbtl.Tasks(np.arange(TASK_COUNT)[:, None], ["goal"], categories={"goal": IDS})
ROWS = np.random.default_rng(0).uniform(size=(1, TASK_COUNT))
PORTFOLIO = mbtl.Portfolio(TASKS, [Pick(0, "m")], ROWS, ids=IDS, curves=[{"return": ROWS[0]}], smoothed=False)


class CustomPolicy(mbtl.Policy):
    bias: np.ndarray


OBJECTS = {
    "Tasks": lambda _: mbtl.Tasks(ROWS),
    "TaskTable": lambda _: TaskTable(TASKS, IDS, ROWS[0]),
    "Suite": lambda _: toy_envs.suite.with_settings(axes=TASKS),
    "Matrix": lambda _: mbtl.Matrix(ROWS.reshape(30, 30), mbtl.Tasks(ROWS.T[:30])),
    "Portfolio": lambda _: PORTFOLIO,
    "Run": lambda _: mbtl.Run(
        **PORTFOLIO.get_fields(), folder=Path(), context_scale_tasks=TASKS, identity=""
    ),
    "Study": lambda directory: mbtl.Study.create(directory, mbtl.Tasks(ROWS.T), budget=1, method="random"),
    "CustomPolicy": lambda _: CustomPolicy(ROWS, mbtl.Discrete(2), bias=ROWS),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_repr_is_short(name, tmp_path):
    text = repr(OBJECTS[name](tmp_path))
    assert text.startswith(f"{name}(") and len(text) < MAX_LENGTH


def test_tasks_repr_shows_range_of_each_axis():
    tasks = mbtl.grid(*map(mbtl.Axis.parse, ["mass=0.1:10:3:log", "terrain=flat,rough"]))
    assert repr(tasks) == "Tasks(N=6, mass=0.1..10 (log), terrain=['flat', 'rough'])"


def test_results_repr_is_short():
    tasks = mbtl.Tasks(np.arange(12.0)[:, None])
    comparison = mbtl.compare_matrix(
        ROWS[0, :288].reshape(2, 12, 12), tasks, budget=3, methods=["oracle"], trials=20
    )
    results = mbtl.Results([Row("benchmarks", "uniform", comparison, {})])
    assert repr(results) == "Results(rows=['uniform'], methods=['oracle'])"


def test_train_result_repr_is_short():
    keys = jax.random.split(jax.random.key(0), 1)
    result = mbtl.learn(toy_envs.goal_bandit_env, toy_envs.SMALL_PPO, keys, {"goal": np.ones(1)})
    assert max(len(repr(value)) for value in (result, result.policies, result.states)) < MAX_LENGTH // 4
