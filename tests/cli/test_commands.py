"""The commands other than `mbtl study`: error messages, output formats and imports."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from rich.text import Text

import mbtl_jax as mbtl
from mbtl_jax.cli import main

CONTEXTS = np.arange(12.0)[:, None]
MOUNTAIN_RETURNS = -abs(CONTEXTS - CONTEXTS.T) + np.random.default_rng(0).normal(0, 0.05, (2, 12, 12))
# The comparisons share these sizes, so that each method compiles once.
SIZE_OPTIONS = "--budget 3 --trials 20"


@pytest.fixture(autouse=True)
def matrix_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("hill.npz", returns=MOUNTAIN_RETURNS.astype(np.float16), contexts=CONTEXTS)
    np.savez("wide.npz", returns=MOUNTAIN_RETURNS[:, :5], contexts=CONTEXTS)
    np.savez("nan.npz", returns=MOUNTAIN_RETURNS * np.nan, contexts=CONTEXTS)
    np.savez("no_contexts.npz", returns=MOUNTAIN_RETURNS)
    np.savez("pickled.npz", returns=np.array([{}]), contexts=CONTEXTS)
    np.savez("future.npz", returns=MOUNTAIN_RETURNS, contexts=CONTEXTS, format=99)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "hill.npz").read_bytes()[:300])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare wide.npz --budget 2", "wide.npz: returns for 12 contexts must have shape"),
        ("compare hill.npz --budget 13", "from 1 to the 12 tasks, not 13"),
        ("compare hill.npz", "does not record a budget"),
        ("compare hill.npz --budget 2 --methods m,best", "unknown method 'best'"),
        ("compare hill.npz --budget 2 --methods multitask", "multi-task"),
        ("compare hill.npz hill.npz --budget 2", "hill.npz is given twice"),
        ("compare hill.npz --budget two", "--budget"),
        ("compare hill.npz --log x", "--log: options that name columns require a --contexts file"),
        ("detect nan.npz", "nan.npz: every return is NaN"),
        ("detect no_contexts.npz", "no array named 'contexts'"),
        ("detect pickled.npz", "pickled.npz: not a readable"),
        ("detect truncated.npz", "truncated.npz: not a readable"),
        ("detect future.npz", "newer than this release"),
        ("detect absent.npz", "absent.npz: No such file"),
        ("run cartpol", "unknown suite 'cartpol'"),
        ("run absent:suite", "No module named 'absent'"),
        ("run toy_envs:goal_bandit_env", "no Suite named 'goal_bandit_env'"),
        ("run cartpole --budget 1001", "from 1 to the 1000 tasks"),
        ("run cartpole --axis mass=1:2:3", "'mass'"),
        ("run cartpole --axis length=1:2", "NAME=LO:HI:COUNT"),
        ("run cartpole --axis length=-1:2:3", "'length' must lie between"),
        ("run cartpole --discount 1.5", "discount must be between 0 and 1"),
        ("run cartpole --steps 10", "one rollout"),
        ("run cartpole --out hill.npz", "is a file"),
        ("run cartpole --whole n --weights w", "--weights, --whole: options that name columns"),
        ("matrix cartpole --profile slow", "unknown profile"),
        ("matrix cartpole --out m.csv", ".npz"),
        ("reproduce --only synthetic", "unknown suite or table"),
        ("watch . --task 0", "run.json"),
        ("train", "No such command"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_files(command, message, capsys, tmp_path):
    initial_paths = set(tmp_path.iterdir())
    assert main(command.split()) != 0
    stdout, stderr = capsys.readouterr()
    assert (stdout, len(stderr.splitlines())) == ("", 1)
    assert message in stderr
    assert set(tmp_path.iterdir()) == initial_paths


def test_help_does_not_import_jax_and_cartpole_does_not_import_brax():
    script = (
        "import sys; from mbtl_jax.cli import main; main(['--help']); main(['run', '--help'])\n"
        "import mbtl_jax; assert mbtl_jax.__version__[0].isdigit() and 'jax' not in sys.modules\n"
        "import mbtl_jax as mbtl; mbtl.suite('cartpole')\n"
        "[getattr(mbtl, name) for name in mbtl.__all__ if name not in ('from_brax', 'from_playground')]\n"
        "assert not {'brax', 'mujoco'} & sys.modules.keys()"
    )
    assert "--learning-rate" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_json_output_contains_only_records(capsys):
    assert main(f"compare hill.npz {SIZE_OPTIONS} --methods random,m,oracle --json".split()) == 0
    records = json.loads(capsys.readouterr().out)
    assert [list(record) for record in records] == [["table", "row", "method", "mean", "ci95", "score"]] * 6
    assert [record["row"] for record in records] == ["hill"] * 3 + ["aggregate"] * 3
    random_mean, m_mean, oracle_mean = (record["mean"] for record in records[:3])
    expected_score = (m_mean - random_mean) / (oracle_mean - random_mean)
    assert records[4]["mean"] == records[1]["score"] == pytest.approx(expected_score)


def test_score_is_null_for_constant_matrix():
    matrix = mbtl.Matrix(np.full((2, 12, 12), 500.0), mbtl.Tasks(CONTEXTS))
    records = mbtl.compare({"flat": matrix}, budget=3, trials=20, methods=["random", "oracle"]).records()
    assert [record["score"] for record in records] == [None] * 4


def test_narrow_terminal_does_not_wrap_cells(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(f"compare hill.npz {SIZE_OPTIONS} --methods independent,random,m,oracle".split()) == 0
    stdout = Text.from_ansi(capsys.readouterr().out).plain
    assert "Myopic Oracle" in stdout and "1.0000 ±0.0000" in stdout
    assert max(map(len, stdout.splitlines())) <= 50


def test_detect_prints_verdict_and_writes_heatmaps(capsys, tmp_path):
    assert main(["detect", "hill.npz", "--out", "out"]) == 0
    assert "hill: Mountain." in capsys.readouterr().out
    assert (tmp_path / "out/figures/hill-heatmaps.png").read_bytes().startswith(b"\x89PNG")


def test_user_text_is_escaped_in_every_format(tmp_path):
    name = "=<b>50%_a&b|$x^$[red]"
    matrix = mbtl.Matrix(MOUNTAIN_RETURNS, mbtl.Tasks(CONTEXTS, [name]))
    results = mbtl.compare({name: matrix}, budget=3, methods=["m", "oracle"], trials=20, out="out")
    page, markdown, latex, csv_text = (
        (tmp_path / "out" / file_name).read_text("utf-8")
        for file_name in ("report.html", "results.md", "results.tex", "results.csv")
    )
    for html in (page, results._repr_html_()):
        assert "=&lt;b&gt;50%_a&amp;b" in html and "<b>" not in html
    assert r"| =\<b\>50%\_a\&b\|\$x^\$\[red\] |" in markdown
    assert r"=\textless{}b\textgreater{}50\%\_a\&b\textbar{}\$x\textasciicircum{}\${[}red] &" in latex
    assert list(csv.reader(io.StringIO(csv_text)))[1][1] == "'" + name


def test_reproduce_merges_separate_calls_and_reuses_completed_rows(capsys, tmp_path, monkeypatch):
    # The figures take most of the time of three reports, and the previous test renders them.
    monkeypatch.setattr("mbtl_jax.report.figures.render_png", lambda *_: b"")
    cartpole_options = (
        "--only cartpole --axis masspole=.1:.1:1 --axis masscart=1:1:1"
        " --axis length=.2:1:4 --steps 512 --budget 2 --width 8 --depth 1 --seeds 2"
        " --methods independent,multitask,m"
    )
    cartpole_command = f"reproduce --out all {cartpole_options}".split()
    assert main(cartpole_command) == 0
    first_stdout = capsys.readouterr().out
    assert all(text in first_stdout for text in ("0.9346", "held-out", "rounds needed", "quick, cpu"))

    synthetic_command = "reproduce --out all --only synthetic-3d-noise0 --trials 1 --methods oracle --json"
    assert main(synthetic_command.split()) == 0
    assert json.loads(capsys.readouterr().out)[0]["mean"] == pytest.approx(0.7250, abs=0.0002)
    records = json.loads((tmp_path / "all/results.json").read_text())
    assert {record["table"] for record in records} == {"benchmarks", "synthetic-3d-noise0"}

    assert main([*cartpole_command, "--seed", "1"]) != 0
    assert "seed = 0, not 1" in capsys.readouterr().err
    row_path = tmp_path / "all/rows/cartpole/00.json"
    modification_time = row_path.stat().st_mtime_ns
    assert main(cartpole_command) == 0
    assert capsys.readouterr().out == first_stdout
    assert row_path.stat().st_mtime_ns == modification_time


def test_compare_warns_if_budget_ends_before_detection(capsys):
    command = "compare hill.npz --budget 6 --methods mgp --trials 3 --gap 0.3 --format"
    assert main([*command.split(), "json"]) == 0
    assert "too small for structure detection" in capsys.readouterr().err
    assert main([*command.split(), "markdown"]) == 0
    assert "| Oracle - 0.3 |" in capsys.readouterr().out
