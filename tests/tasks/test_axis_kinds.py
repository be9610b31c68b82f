"""Integer, listed and categorical axes."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import toy_envs
from scipy.spatial.distance import pdist

import mbtl_jax as mbtl

ROADS = mbtl.Axis.categories("road", ["ice", "sand", "=tar"])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n=2:5:int", [2, 3, 4, 5]),
        ("n=1:100:4:log:int", [1, 5, 22, 100]),
        ("mass=0.1, 3, 0.5", [0.1, 3.0, 0.5]),
        ("road=ice,sand", ["ice", "sand"]),
        ("gear=1,2:categories", ["1", "2"]),
    ],
)
def test_parse_supports_each_axis_kind(text, values):
    tasks = mbtl.grid(mbtl.Axis.parse(text))
    assert repr([tasks.context(task)[tasks.names[0]] for task in range(len(tasks))]) == repr(values)


@pytest.mark.parametrize(
    "text", ["n=1:2:5:int", "n=0.5,1:int", "n=1,1", "n=1,,2", "n=0.1,O.2", "n=", "n=1:2:2.5"]
)
def test_ambiguous_axis_is_rejected(text):
    with pytest.raises(mbtl.InputError, match="axis 'n"):
        mbtl.grid(mbtl.Axis.parse(text))


def test_integers_beyond_float32_precision_are_rejected():
    with pytest.raises(mbtl.InputError, match="below 2"):
        replace(toy_envs.suite, axes=[mbtl.Axis.integers("date", 20240101, 20240105)])


def test_categories_are_equidistant():
    assert len(set(pdist(mbtl.grid(ROADS).coordinates, "cityblock"))) == 1


def test_environment_receives_category_index_and_outputs_show_label(tmp_path):
    def compute_reward(action, task):
        return -((action[0] - jnp.array([2.0, 0, 1])[task["road"]]) ** 2) - task["gear"] % 2

    suite = replace(
        toy_envs.suite,
        env=toy_envs.make_bandit_env(compute_reward, toy_envs.goal_bandit_env.actions),
        axes=[ROADS, mbtl.Axis.integers("gear", 1, 2)],
    )
    run = mbtl.run(suite, tmp_path, budget=3, method="m")
    act = mbtl.deploy(tmp_path)
    actions = [act({"road": road, "gear": 1}, np.ones(2))[0] for road in ROADS.labels]
    np.testing.assert_allclose(actions, [2, 0, 1], atol=0.3)
    table = pd.read_csv(tmp_path / "assignment.csv", dtype=str)
    assert table[["road", "gear"]].values.tolist()[-2:] == [["'=tar", "1"], ["'=tar", "2"]]
    assert mbtl.diagnose(run).axes == ("road=ice", "road=sand", "road==tar", "gear")


def test_matrix_and_study_files_preserve_axis_kinds(tmp_path):
    (tmp_path / "tasks.csv").write_text("road,gear\nsand,1\nice,1\nsand,2\n")
    tasks = mbtl.read_tasks(tmp_path / "tasks.csv", categories=["Road"], whole=["gear"])
    mbtl.save_matrix(tmp_path / "matrix.npz", mbtl.Matrix(np.eye(3), tasks.tasks))
    assert mbtl.load_matrix(tmp_path / "matrix.npz").tasks.context(1) == {"road": "ice", "gear": 1}
    mbtl.Study.create(tmp_path / "study", tasks, 1, method="random")
    (tmp_path / "row.csv").write_text("gear,road,return\n1,ice,5\n2,sand,7\n")
    (study := mbtl.Study(tmp_path / "study")).tell(0, tmp_path / "row.csv")
    np.testing.assert_array_equal(study.portfolio().rows, [[np.nan, 5, 7]])
