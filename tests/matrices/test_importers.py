"""Reading matrices from square arrays and long-format tables."""

import json

import numpy as np
import pandas as pd
import pytest

import mbtl_jax as mbtl
from mbtl_jax.cli import main

TASKS = mbtl.grid(mbtl.Axis("a", 0, 3, 4), mbtl.Axis("b", 0, 2, 3))
RETURNS = np.random.default_rng(0).normal(size=(3, 12, 12))
SEED_FILES = [f"seeds/poles_trial{seed}.npy" for seed in range(3)]


@pytest.fixture
def long_table(tmp_path, monkeypatch):
    """Write `RETURNS` in every format to the working directory, and return the shuffled long table."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seeds").mkdir()
    for seed, returns in enumerate(RETURNS):
        np.save(f"seeds/poles_trial{seed}.npy", returns)
    mbtl.save_matrix("native.npz", mbtl.Matrix(RETURNS, TASKS))
    pd.DataFrame(TASKS.columns()).to_csv("tasks.csv", index=False)
    seed, source, target = np.indices(RETURNS.shape).reshape(3, -1)
    frame = pd.DataFrame({"Target": target, "source": source, "seed": 5 * seed, "return": RETURNS.ravel()})
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv("long.csv", index=False, sep=";", decimal=",")
    return frame


def test_compare_result_is_independent_of_file_format(long_table, capsys):
    def run_compare(*arguments):
        assert main(["compare", *arguments, "--budget", "3", "--methods", "oracle", "--json"]) == 0
        record = json.loads(capsys.readouterr().out)[0]
        return record["row"], record["mean"]

    _, mean = run_compare("native.npz")
    assert run_compare(*SEED_FILES, "--grid", "4,3") == ("poles", mean)
    assert run_compare("seeds", "--contexts", "tasks.csv") == ("seeds", mean)
    assert run_compare("long.csv", "--grid", "4,3") == ("long", mean)


def test_detect_reads_imported_matrices(long_table, capsys):
    assert main(["detect", *SEED_FILES, "--grid", "4,3", "--out", "report"]) == 0
    assert "Mountain" in capsys.readouterr().out
    assert main(["detect", "native.npz", "long.csv", "--grid", "4,3"]) == 2
    assert main(["detect", "long.csv", "--grid", "4x3"]) == 2


def test_long_table_with_context_columns_and_missing_entry(long_table):
    for role in ("source", "Target"):
        for name, values in TASKS.columns(long_table.pop(role)).items():
            long_table[f"{role} {name}"] = values
    long_table.drop(index=1).to_csv("contexts.csv", index=False)
    matrix, expected = mbtl.read_matrices("contexts.csv")["contexts"], RETURNS.copy()
    expected[0, 0, 1] = np.nan
    np.testing.assert_array_equal(matrix.returns, expected)
    np.testing.assert_array_equal(matrix.tasks.contexts, TASKS.contexts)


def test_arrays_with_different_names_are_separate_matrices(long_table):
    np.save("seeds/walker.npy", RETURNS)
    matrices = mbtl.read_matrices([*SEED_FILES[:2], "seeds/walker.npy"], TASKS)
    assert {name: len(matrix.returns) for name, matrix in matrices.items()} == {"poles": 2, "walker": 3}


def test_invalid_input_errors_name_cause(long_table):
    long_table.assign(source=long_table.source + 1).to_csv("shifted.csv", index=False)
    long_table.drop(columns="seed").to_csv("unseeded.csv", index=False)
    for files, tasks, message in [
        ("long.csv", None, "contains no contexts"),
        (SEED_FILES, None, "contains no contexts"),
        (SEED_FILES, TASKS.contexts[:8], r"trial0.npy: returns for 8 contexts"),
        (SEED_FILES * 2, TASKS, "given twice"),
        ("shifted.csv", TASKS, r"shifted.csv, line \d+: no task has the id 12"),
        ("unseeded.csv", TASKS, r"line \d+: the same source, target and seed as on line"),
    ]:
        with pytest.raises(mbtl.InputError, match=message):
            mbtl.read_matrices(files, tasks)


@pytest.mark.parametrize(
    ("stems", "expected_names"),
    [
        ("lr0.001 lr0.003", None),
        ("gamma_0.1 gamma_0.2", None),
        ("lr_1e-1 lr_1e-2", None),
        ("width_64 width_128", None),
        ("layers1 layers2", None),
        ("run+1 run-1", None),
        ("pole_0 pole_1", ["pole"]),
        ("walker0 walker1 s5_seed0 s5_seed1 poleSeed3 poleSeed9", ["walker", "s5", "pole"]),
        ("run1_seed0 run1_seed1 run2_seed0 run2_seed1", ["run1", "run2"]),
        ("lr0.001_seed42 lr0.001_seed7 lr0.003_seed7", ["lr0.001", "lr0.003_seed7"]),
    ],
)
def test_files_are_grouped_only_by_seed_number(long_table, stems, expected_names):
    for stem in stems.split():
        np.save(f"{stem}.npy", RETURNS[0])
    matrices = mbtl.read_matrices([f"{stem}.npy" for stem in stems.split()], TASKS)
    assert list(matrices) == (expected_names or stems.split())


def test_directory_with_different_hyperparameters_is_rejected(long_table):
    np.save("seeds/lr0.001.npy", RETURNS[0])
    with pytest.raises(mbtl.InputError, match="differ in a setting"):
        mbtl.read_matrices("seeds", TASKS)


def test_square_file_matches_contexts_by_id(long_table):
    shuffled_tasks = pd.DataFrame(TASKS.columns()).rename_axis("id").sample(frac=1, random_state=0)
    shuffled_tasks.to_csv("shuffled.csv")
    shuffled_tasks.rename(index="site{}".format).to_csv("named.csv")
    np.testing.assert_array_equal(
        mbtl.read_matrices(SEED_FILES, "shuffled.csv")["poles"].tasks.contexts, TASKS.contexts
    )
    with pytest.raises(mbtl.InputError, match="--in-order"):
        mbtl.read_matrices(SEED_FILES, "named.csv")
    np.testing.assert_array_equal(
        mbtl.read_matrices(SEED_FILES, "named.csv", in_order=True)["poles"].tasks.contexts, shuffled_tasks
    )


def test_square_csv_files_without_header(long_table):
    expected = np.where(np.eye(12), np.nan, RETURNS)
    for seed, returns in enumerate(expected):
        np.savetxt(f"pole_{seed}.csv", returns, delimiter=",; "[seed])
    matrices = mbtl.read_matrices([f"pole_{seed}.csv" for seed in range(3)], TASKS)
    np.testing.assert_array_equal(matrices["pole"].returns, expected)


def test_named_cost_column_matches_negated_returns(long_table, capsys):
    long_table.assign(area=-long_table.pop("return"), hits=1).to_csv("costs.csv", index=False)
    outputs = []
    for files in "native.npz", "costs.csv --grid 4,3 --column area --minimise":
        assert main(f"compare {files} --budget 3 --methods oracle --json".split()) == 0
        mean = json.loads(capsys.readouterr().out)[0]["mean"]
        assert main(f"detect {files}".split()) == 0
        outputs.append((mean, capsys.readouterr().out.splitlines()[-1].partition(":")[2]))
    assert outputs[0] == outputs[1]


def test_compare_reports_missing_sources_and_entries(long_table):
    long_table[long_table.source.isin([0, 5, 9]) & (long_table.index != 1)].to_csv("few.csv", index=False)
    results = mbtl.compare(mbtl.read_matrices("few.csv", TASKS), budget=3, methods=["oracle"])
    assert set(results["few"].methods["oracle"].picks.ravel()) == {0, 5, 9}
    text = results.text("markdown")
    assert "only 3 of 12 tasks" in text and "1 missing or non-finite" in text and "maximum over noise" in text
    assert f"| {RETURNS[:, [0, 5, 9], [0, 5, 9]].mean():.5g} |" in text

    empty = {"empty": mbtl.Matrix(mbtl.read_matrices("few.csv", TASKS)["few"].returns, TASKS)}
    assert "27 empty row(s) count as failed" in mbtl.compare(empty, budget=3, methods=["oracle"]).text(
        "latex"
    )
    assert mbtl.compare(empty, budget=3, methods=["oracle"], scored_only=True)["empty"].source_count == 3
