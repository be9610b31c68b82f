"""A table in any common format is parsed correctly, or raises an error with the file, line and cause."""

import json

import numpy as np
import pandas as pd
import pytest

import mbtl_jax as mbtl
from mbtl_jax.io.task_tables import TaskTable, read_row

TASKS = "task,mass,length\n1,0.5,0.125\n2,0.5,30\n3,1500.5,0.125\n4,1500.5,30\n"
CONTEXTS = [[0.5, 0.125], [0.5, 30], [1500.5, 0.125], [1500.5, 30]]
RESULTS = "task,return\n3,499.875\n1,-12.5\n4,88\n"
BY_CONTEXT = "length,return,mass\n0.125,499.875,1500.5\n0.125,-12.5,0.5\n30,88,1500.5\n"
ROW = [-12.5, np.nan, 499.875, 88]


def convert_to_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


FORMAT_VARIANTS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": convert_to_decimal_commas,
    "tabs and decimal commas": lambda text: convert_to_decimal_commas(text).replace(";", "\t"),
    "spaces": lambda text: "# " + text.replace(",", " "),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "upper case": str.upper,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "title": lambda text: "Results of run 7\n" + text,
    "title with commas": lambda text: "Poles, long, short\n\n" + text,
    "padded": lambda text: text.replace(",", " , ").replace("\n", ",,\n"),
    "joined": lambda text: text + text.splitlines()[0],
    "all at once": lambda text: (
        "\ufeffPoles, 2;;\r\n;;\r\n" + convert_to_decimal_commas(text).title().replace("\n", "\r\n")
    ),
}


@pytest.fixture
def save_table(tmp_path):
    def write_content(content, name="table.csv"):
        path = tmp_path / name
        if isinstance(content, np.ndarray):
            np.save(path := path.with_suffix(".npy"), content)
        elif isinstance(content, list | dict):
            (path := path.with_suffix(".json")).write_text(json.dumps(content))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def task_table(save_table):
    return mbtl.read_tasks(save_table(TASKS, "tasks.csv"))


@pytest.mark.parametrize("reformat", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_csv_format_variants_parse_identically(save_table, task_table, reformat):
    tasks = mbtl.read_tasks(save_table(reformat(TASKS)), log=["Mass"])
    assert (tasks.ids, tasks.tasks.contexts.tolist()) == ([1, 2, 3, 4], CONTEXTS)
    assert [name.lower() for name in tasks.tasks.log] == ["mass"]
    for text in (RESULTS, BY_CONTEXT):
        np.testing.assert_array_equal(read_row(save_table(reformat(text)), task_table, 0), ROW)


@pytest.mark.parametrize(
    "content",
    [
        {"3": 499.875, "1": -12.5, "2": None, "4": 88},
        {"target": [3, 1, 4], "reward": [499.875, -12.5, 88]},
        [{"id": 3, "score": 499.875}, {"id": 1, "score": -12.5}, {"id": 4, "score": 88}, {"id": 2}],
        np.array([(3, 499.875), (1, -12.5), (4, 88)], dtype=[("task", int), ("return", float)]),
        "source,target,return\n1,3,499.875\n2,3,7\n1,1,-12.5\n1,4,88\n1,2,n/a\n",
        "# task,return\n3.000000e+00,4.99875e+02\n1.000000e+00,-1.25e+01\n4.000000e+00,8.8e+01\n",
        'task,return,note\n3,499.875,a;b;c;d\n1,-12.5,"two\nlines, and|bars|too"\n4,88,a;b;c;d\n',
        "Date,2026\ntask,return,steps\n3,499.875,5\n1,-12.5,75\n4,88,9\n",
        "mass,length,return\n1500,0.125,499.875\n0.5,0.12500001,-12.5\n1501,30,88\n",
    ],
)
def test_result_layouts_parse_identically(save_table, task_table, content):
    np.testing.assert_array_equal(read_row(save_table(content), task_table, 0), ROW)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task,return\n0,1\n", "line 2: no task has the id 0; ids run from 1 to 4"),
        ("task,return\n1,1\n\n2,1\n1,3\n", "line 5: the same target as on line 2"),
        ("task,return\n1,good\n", "line 2: return is 'good'"),
        ("task,return\n1,0,5\n2,0,7\n", "line 1: no header|line 2: 3 cells under 2 names"),
        ('task,return\n1,"1,234"\n', "line 2: .*thousands"),
        ("task;return\n1;1.234\n2;0,5\n", "line 2: .*thousands"),
        ("task,mass,length,return\n2,0.5,0.125,7\n", r"line 2: task 2 is at \[0.5, 30.0\]"),
        ("mass,length,return\n0.6,30,7\n", "line 2: no task has the context"),
        ("1,5\n2,6\n", "line 1: no header"),
        ("task,return,Return\n1,2,3\n", "line 1: 2 columns are named 'return'"),
        ("task,return,score\n1,2,3\n", "are ambiguous"),
        ("task,cost\n1,2\n", "no column named 'return'"),
        ("source,task,return\n2,1,5\n", "no row has the source 1"),
        ("task,return\n", "no rows"),
        ("", "empty"),
        (b"task,return\n1,2\n\xe9,3\n", "in UTF-8"),
        ("task;return\n1;987\n2;1.234\n3;12.500\n", "line 3: .*thousands"),
        ("task,return,note\n1,12,5\n2,13,75\n", "line 2: .*decimal comma"),
        ('task,return,note\n1,1.5,"slow\n2,2.5,ok\n3,3.5,ok\n', "line 2: a quote opens"),
        ("task,return\n1,1.5\n# 2,2.5\n", "line 3: no task has the id"),
        (np.array([{}, {}], dtype=object), "not a readable .npy"),
        (np.ones((4, 2)), "shape"),
        ({"task": [1, 2], "return": [1]}, "different lengths"),
    ],
)
def test_invalid_results_report_file_and_cause(save_table, task_table, content, message):
    with pytest.raises(mbtl.InputError, match=rf"table\.\w+[,:] .*({message})"):
        read_row(save_table(content), task_table, 0)


def test_rows_without_ids_require_explicit_order(save_table, task_table):
    index_id_table, column, array = (
        TaskTable.from_any(task_table.tasks),
        save_table("return\n4\n3\n2\n1\n"),
        save_table([4, 3, 2, 1]),
    )
    for path, tasks in (column, index_id_table), (column, task_table), (array, task_table):
        with pytest.raises(mbtl.InputError, match="no column identifies the task"):
            read_row(path, tasks, 0)
        assert read_row(path, tasks, 0, in_order=True).tolist() == [4, 3, 2, 1]
    assert read_row(array, index_id_table, 0).tolist() == [4, 3, 2, 1]
    with pytest.raises(mbtl.InputError, match="3 returns without ids, for 4 tasks"):
        read_row(save_table(np.ones(3)), index_id_table, 0)
    with pytest.raises(mbtl.InputError, match="more than one task"):
        read_row(save_table("axis0,return\n1,5\n"), TaskTable.from_any([[1], [1], [2]]), 0)


@pytest.mark.parametrize("seed", range(5))
def test_pandas_csv_round_trip_is_exact(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.lognormal(0, 3, (40, 2)), columns=["pole mass", "length"])
    style = {"sep": ";", "decimal": ","} if seed % 2 else {}
    frame.to_csv(tmp_path / "tasks.csv", **style)
    tasks = mbtl.read_tasks(tmp_path / "tasks.csv", log=["Pole_Mass", "length"])
    np.testing.assert_array_equal(tasks.tasks.contexts, frame)
    frame["return"] = rng.normal(0, 1e4, 40)
    frame.sample(frac=1, random_state=seed).to_csv(tmp_path / "row.csv", **style)
    np.testing.assert_array_equal(read_row(tmp_path / "row.csv", tasks, 0), frame["return"])


def test_task_formats_with_weights_and_sources(save_table):
    for content in (np.array(CONTEXTS), CONTEXTS, [{"m": m, "l": length} for m, length in CONTEXTS]):
        tasks = mbtl.read_tasks(save_table(content), columns=["m", "l"], log=["l"]).tasks
        assert (tasks.contexts.tolist(), tasks.names, tasks.log) == (CONTEXTS, ("m", "l"), ("l",))
    path = save_table("name,x,share,ok,note\nMain St,1,2,yes,a\nDock,2,0.5,FALSE,b\n")
    sites = mbtl.read_tasks(path, columns=["x"], weights="share", sources="ok")
    assert (sites.ids, sites.weights.tolist(), sites.sources.tolist()) == (
        ["Main St", "Dock"],
        [2, 0.5],
        [1, 0],
    )
    assert sites.get_index("main st") == 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,x\n1,1\n01,2\n", {}, "line 3: the same id as on line 2"),
        ("id,x\n$(ls),1\n", {}, "line 2: .* cannot be an id"),
        ("name,x\na,1\nb,2\nTotal,3\n", {}, "line 4: 'Total' looks like a summary"),
        ("x,y\n1,2\n3,\n", {}, "line 3: y is ''"),
        ("x,y\nkg,m\n1,2\n", {}, "line 2: x is 'kg'"),
        ("x\n1\n0\n", {"log": ["x"]}, "line 3: .* must be positive"),
        ("x,w\n1,-1\n", {"weights": "w"}, "line 2: a weight cannot be negative"),
        ("x,ok\n1,maybe\n", {"sources": "ok"}, "line 2: ok is 'maybe'"),
    ],
)
def test_invalid_tasks_report_line_and_cause(save_table, text, options, message):
    with pytest.raises(mbtl.InputError, match=message):
        mbtl.read_tasks(save_table(text), **options)


def test_explicit_separator_and_decimal_override_detection(save_table, task_table):
    path = save_table("task;return\n1;987\n2;1.234\n")
    assert read_row(path, task_table, 0, decimal=".")[:2].tolist() == [987, 1.234]
    with pytest.raises(mbtl.InputError, match="thousands"):
        read_row(path, task_table, 0, decimal=",")
    assert read_row(save_table("task:return\n1:1,5\n"), task_table, 0, separator=":")[0] == 1.5
    assert read_row(save_table("task,return,note\n1,12,5\n"), task_table, 0, decimal=".")[0] == 12


@pytest.mark.parametrize("index", ["", "Unnamed: 0", "index", ",Unnamed: 0.1"])
def test_data_frame_index_is_not_axis(save_table, index):
    rows = "".join(f"{f'{row},' * (1 + index.count(','))}{row / 2},5\n" for row in range(3))
    assert mbtl.read_tasks(save_table(f"{index},mass,len\n{rows}")).tasks.names == ("mass", "len")
    assert mbtl.read_tasks(save_table("index,len\n1.33,5\n1.5,5\n")).tasks.names == ("index", "len")


def test_pipe_in_comment_column_is_not_separator(save_table):
    path = save_table("task,mass,note\n" + "".join(f"{task},{task + 1}.0,ppo|seed0\n" for task in range(3)))
    assert mbtl.read_tasks(path, columns=["mass"]).tasks.contexts.ravel().tolist() == [1, 2, 3]


def test_ids_keep_original_spelling(save_table, tmp_path):
    study = mbtl.Study.create(
        tmp_path / "study", save_table("id,m\n007,1\n010,2\n1.0,3\n12,4\n"), 4, method="random"
    )
    assert {job.task for job in iter(study.ask, None)} == {"007", "010", "1.0", 12}
    study.tell("007", save_table("task,return\n7,1\n10,2\n1,3\n"))  # as a spreadsheet saves them
    assert study.portfolio().rows[0, :3].tolist() == [1, 2, 3]
    assert (study.folder / "tasks.csv").read_text().splitlines()[1] == "007,1.0"
