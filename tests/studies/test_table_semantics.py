"""Each cell, row label and column name of a table must map to the correct task and axis."""

import json

import numpy as np
import pandas as pd
import pytest

import mbtl_jax as mbtl
from mbtl_jax.io.task_tables import TaskTable, read_row

TASKS = TaskTable.from_any(mbtl.grid(mbtl.Axis("a", 1, 3, 3)))
FRAME = pd.DataFrame({"mass": [1.0, 3.0, 2.0, 4.0], "length": [0.5, 0.1 + 0.2, 0.6, 0.8]}, index=[0, 2, 1, 3])
RECORDS = {"low": {"gravity": -2.0, "mass": 1}, "high": {"mass": 3, "gravity": -20.0}}


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("separator", " ,;\t|")
@pytest.mark.parametrize("columns", ["task return std", "std task return", "return std task", "task return"])
def test_empty_cell_does_not_shift_columns(write_file, separator, columns):
    frame = pd.DataFrame({"task": [0, 1, 2], "return": [5, np.nan, 7], "std": [np.nan, 0.2, 0.3]})
    path = write_file(frame[columns.split()].to_csv(sep=separator, index=False))
    np.testing.assert_array_equal(read_row(path, TASKS, 0), [5, np.nan, 7])


def test_aligned_columns_need_every_cell(write_file):
    text = "task   return   std\n   0      5.0   0.1\n   1      {}   0.2 \n   2      7.0   0.3\n"
    assert read_row(write_file(text.format("6.0")), TASKS, 0).tolist() == [5, 6, 7]
    with pytest.raises(mbtl.InputError, match=r"line 3: 2 cells for 3 columns.*nan"):
        read_row(write_file(text.format("   ")), TASKS, 0)


@pytest.mark.parametrize("separator", " ,;\t")
@pytest.mark.parametrize("missing", ["", "nan"])
@pytest.mark.parametrize("failed_index", range(3))
def test_square_file_keeps_empty_row(write_file, separator, missing, failed_index):
    returns = np.array([[9.5, 2, 1], [4, 8, 3], [5, 6, 7]])
    returns[failed_index] = np.nan
    options = {"sep": separator, "na_rep": missing, "index": False}
    text = pd.DataFrame(returns).to_csv(header=False, **options)
    for title in "", "Transfers\n\n", "# seed 1\n":
        matrix = mbtl.read_matrices(write_file(title + text), TASKS)["table"]
        np.testing.assert_array_equal(matrix.returns[0], returns)
    with pytest.raises(mbtl.InputError, match="line 1: 0 is '#DIV/0!'"):
        mbtl.read_matrices(write_file("#DIV/0!,2,1\n \n4,8,3\n5,6,7\n"), TASKS)
    for header in True, ["0.1", "0.5", "2"]:
        with pytest.raises(mbtl.InputError, match=r"4 rows and 3 columns.*header"):
            mbtl.read_matrices(write_file(pd.DataFrame(returns).to_csv(header=header, **options)), TASKS)


@pytest.mark.parametrize("save_options", [{}, {"index_label": "index"}, {"index_label": "Unnamed: 0"}])
def test_index_column_holds_ids(write_file, save_options):
    task_table = mbtl.read_tasks(write_file(FRAME.to_csv(**save_options)))
    row = read_row(write_file("task,return\n0,10\n1,20\n2,30\n3,40\n"), task_table, 0)
    assert row.tolist() == (10 * task_table.tasks.columns()["mass"]).tolist()


def test_unusable_index_column_is_not_id_column(write_file):
    assert list(mbtl.read_tasks(write_file(",mass\n0,1\n1,2\n0,3\n")).ids) == [0, 1, 2]
    assert mbtl.read_tasks(write_file(",task,mass\n1,a,1\n0,b,2\n")).ids == ["a", "b"]
    with pytest.raises(mbtl.InputError, match="index columns '' and 'index' differ"):
        mbtl.read_tasks(write_file(FRAME.reset_index().to_csv()))
    with pytest.raises(mbtl.InputError, match="column of ids 'task'"):
        read_row(write_file(",return\n0,1\n2,2\n1,3\n"), TASKS, 0)


def test_category_spellings_share_one_label(write_file):
    path = write_file("road,mass\nice,1\nIce,2\ncaf\u00e9,1\ncafe\u0301,2\n")
    task_table = mbtl.read_tasks(path, categories=["road"])
    assert task_table.tasks.categories == {"road": ("ice", "caf\u00e9")}
    row = read_row(write_file("road,mass,return\nCAFE\u0301,1,5\nICE,2,7\n"), task_table, 0)
    np.testing.assert_array_equal(row, [np.nan, 7, 5, np.nan])
    with pytest.raises(mbtl.InputError, match="line 3: differs from line 2 only in the spelling"):
        mbtl.read_tasks(write_file("genotype,mass\nAA,1\nAa,1\n"), categories=["genotype"])


def test_stored_categories_that_differ_in_case_stay_distinct(write_file, tmp_path):
    tasks = mbtl.grid(mbtl.Axis.categories("road", ["ice", "Ice"]))
    mbtl.Study.create(tmp_path / "study", tasks, 1, method="random")
    task_table = mbtl.Study(tmp_path / "study").task_table
    assert read_row(write_file("road,return\nIce,7\nice,5\n"), task_table, 0).tolist() == [5, 7]
    with pytest.raises(mbtl.InputError, match="road is 'ICE'"):
        read_row(write_file("road,return\nICE,7\n"), task_table, 0)


def test_data_frame_keeps_names_and_index(tmp_path):
    study = mbtl.Study.create(tmp_path, FRAME, 1, method="random")
    assert study.task_table.context(study.task_table.get_index(2)) == FRAME.loc[2].to_dict()
    assert mbtl.Tasks(FRAME).names == ("mass", "length")
    assert mbtl.Tasks(FRAME, ["length", "mass"]).context(1) == FRAME.loc[2].to_dict()
    assert mbtl.Tasks(FRAME, ["m", "l"]).context(0) == {"m": 1, "l": 0.5}
    assert TaskTable.from_any(pd.DataFrame(np.eye(2))).tasks.names == ("axis0", "axis1")
    roads = FRAME.assign(road=["ice", "sand"] * 2)
    assert mbtl.read_tasks(roads, categories=["road"]).context(1)["road"] == "sand"
    with pytest.raises(mbtl.InputError, match=r"must be numbers.*'ice'"):
        mbtl.Tasks(roads)
    with pytest.raises(mbtl.InputError, match="distinct names"):
        TaskTable.from_any(FRAME[["mass", "mass"]])


def test_records_by_id(write_file):
    for source in RECORDS, write_file(json.dumps(RECORDS), "contexts.json"):
        task_table = TaskTable.from_any(source)
        assert {task: task_table.context(index) for index, task in enumerate(task_table.ids)} == RECORDS
    assert mbtl.Tasks(RECORDS).context(1) == RECORDS["high"]


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_data_frame_json_is_not_transposed(write_file, orient):
    task_table = mbtl.read_tasks(write_file(FRAME.to_json(orient=orient), "contexts.json"))
    assert (task_table.ids, task_table.tasks.names) == ([0, 2, 1, 3], ("mass", "length"))
    with pytest.raises(mbtl.InputError, match="both levels of keys are integers"):
        mbtl.read_tasks(write_file(pd.DataFrame(np.eye(2)).to_json(orient=orient), "contexts.json"))


@pytest.mark.parametrize(
    ("header_lines", "separator", "names"),
    [
        ("mass, kg;length, m", ";", ("mass, kg", "length, m")),
        ("Sweep\nmass, kg\tlength, m", "\t", ("mass, kg", "length, m")),
        ("# made by sweep.py, 2026\n# mass, in kg\nmass,length", ",", ("mass", "length")),
        ("# first sweep\n# mass length", " ", ("mass", "length")),
        ("Sweep of poles\nmass length", " ", ("mass", "length")),
    ],
)
def test_punctuation_in_names_and_comments(write_file, header_lines, separator, names):
    contexts = [[0.5, 1.5], [1.5, 2.5], [2.5, 3.5]]
    decimal = "," if separator in ";\t" else "."
    rows = pd.DataFrame(contexts).to_csv(sep=separator, decimal=decimal, header=False, index=False)
    tasks = mbtl.read_tasks(write_file(f"{header_lines}\n{rows}")).tasks
    assert (tasks.names, tasks.contexts.tolist()) == (names, contexts)


def test_ids_with_combining_marks(write_file):
    ids = ["\u0939\u093f\u0928\u094d\u0926\u0940", "\u0e19\u0e49\u0e33", "\u0645\u06cc\u200c\u0631\u0648"]
    assert mbtl.read_tasks(write_file("task,mass\n" + "".join(f"{task},1\n" for task in ids))).ids == ids


def test_long_table_with_generalist_rows(write_file):
    path = write_file("source,source_a,target,return\n0,1,0,1\ngeneralist,,0,5\nGeneralist-2,,0,6\n1,2,0,2\n")
    for source, expected in {0: 1, 1: 2, "generalist": 5, "generalist-2": 6}.items():
        assert read_row(path, TASKS, TASKS.get_source_index(source))[0] == expected
    with pytest.raises(mbtl.InputError, match="no row has the source generalist-3"):
        read_row(path, TASKS, TASKS.get_source_index("generalist-3"))
    np.testing.assert_array_equal(mbtl.read_matrices(path, TASKS)["table"].returns[0, :, 0], [1, 2, np.nan])
