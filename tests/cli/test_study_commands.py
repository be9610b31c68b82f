"""The `mbtl study` commands."""

import csv
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from mbtl_jax.cli import main

INIT_COMMAND = (
    "init s --contexts sites.csv --budget 3 --method m --log Flow --weights weight --sources ok --minimise"
)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Create a study of five tasks. Return a function that runs `mbtl study ...` and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    Path("sites.csv").write_text(
        "name;flow;weight;ok\na;1;1;no\nb;2;1;yes\nc;4;1;yes\nd;8;1;yes\ne;16;4;yes\n"
    )
    Path("costs.csv").write_text("flow,cost\n16,1\n1,6\n")

    def run_study_command(command, exit_status=0):
        assert main(["study", *command.split()]) == exit_status
        captured = capsys.readouterr()
        return captured.err if exit_status else captured.out

    assert run_study_command(INIT_COMMAND) == ""
    return run_study_command


def test_study_commands_from_init_to_report(run_command):
    assert run_command("ask s --context --worker 1") == "d\t8.0\n"
    assert json.loads(run_command("ask s --json --worker 1")) == {"task": "d", "context": {"flow": 8.0}}
    second_task, third_task = run_command("ask s --count 5").split()
    assert "3 pending of a budget of 3" in run_command("ask s", exit_status=3)
    response = json.loads(run_command("tell s d costs.csv --policy d.zip --json"))
    assert response == {"task": "d", "outcome": "recorded", "targets": 2}
    assert run_command(f"fail s {second_task} --reason memory") == ""
    assert run_command("release s --older-than 0") == f"{third_task}\n"
    run_command("budget s 4")
    run_command(INIT_COMMAND)
    status = json.loads(run_command("status s --json --gain"))
    assert (status["budget"], status["left"], status["value"], status["gain"]) == (4, 2, 2.0, None)
    status_text = run_command("status s")
    assert "Mean cost 2, on 2 of 5 tasks" in status_text and "maximum over noise" in status_text
    Path("all.csv").write_text("flow,cost\n16,1\n1,6\n2,6\n4,6\n8,6\n")
    run_command(f"tell s {third_task} all.csv")
    assert "below --min-gain 0.1" in run_command("ask s --min-gain 0.1", exit_status=3)
    assert "Clustering" in Path(run_command("report s").strip()).read_text(encoding="utf-8")
    assert main(["detect", "s", "--out", "diagnosis"]) == 0
    assert "by its 2 rows" in Path("diagnosis/report.html").read_text(encoding="utf-8")
    first_row, *_ = csv.DictReader(Path("s/assignment.csv").read_text().splitlines())
    assert (first_row["task"], first_row["source"], first_row["policy"]) == ("a", "d", "d.zip")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tell s z costs.csv", "no task has the id 'z'"),
        ("tell s b absent.csv", "absent.csv: No such file"),
        ("ask absent", "no study"),
        ("release s", "specify the ids of the tasks"),
        ("budget s 9", "from 1 to the 5 tasks"),
        ("init t --budget 2", "--contexts or --axis"),
        ("init t --budget 2 --axis x=0:1:3 --method best", "unknown selector"),
    ],
)
def test_invalid_input_prints_one_line(run_command, command, message):
    (line,) = run_command(command, exit_status=2).splitlines()
    assert message in line
    assert not Path("t").exists()


def test_commands_without_selection_do_not_import_jax(run_command):
    commands = ["tell s b costs.csv", "status s", "fail s c", "release s c"]
    script = (
        "import sys; from mbtl_jax.cli import main;"
        f"assert not any(main(['study', *command.split()]) for command in {commands});"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_truncated_cache_entry_is_rewritten(tmp_path):
    def run_process(command):
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
        arguments = [sys.executable, "-m", "mbtl_jax", "study", *command.split()]
        return subprocess.run(arguments, env=environment, cwd=tmp_path, capture_output=True, check=True)

    run_process("init t --axis x=0:1:5 --budget 2 --method random")
    (entry,) = (tmp_path / "cache").glob("jit__ask-*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert b"Error reading" not in run_process("ask t").stderr
    assert entry.stat().st_size > 100
