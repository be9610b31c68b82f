"""The stage runner and the timing of the accelerator's measurement script, without a GPU."""

import json
import runpy
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[2] / "benchmarks/accelerator/measure.py"
run_stages = runpy.run_path(str(SCRIPT_PATH))["run_stages"]


def make_stage(directory, name, code=""):
    return {name: ["-c", f"open({str(directory / 'log')!r}, 'a').write({name!r}); print({name!r}); {code}"]}


def test_measurement_resumes_after_timeout_and_failure(tmp_path):
    def run_measurement(code, seconds):
        groups = [make_stage(tmp_path, "a"), make_stage(tmp_path, "b", code), make_stage(tmp_path, "c")]
        return run_stages(groups, tmp_path, seconds)

    assert run_measurement("import time; time.sleep(60)", 2) == 3
    assert run_measurement("1 / 0", 60) == 1
    assert run_measurement("", 60) == 0
    assert (tmp_path / "log").read_text() == "abbcb"
    assert json.loads((tmp_path / "results.json").read_text())["c"]["text"] == "c\n"


def test_stages_of_one_group_run_concurrently(tmp_path):
    wait_for_both = f"\nwhile len(open({str(tmp_path / 'log')!r}).read()) < 2: pass"
    group = make_stage(tmp_path, "a", wait_for_both) | make_stage(tmp_path, "b", wait_for_both)
    assert run_stages([group], tmp_path, 20) == 0


@pytest.mark.parametrize(
    ("durations", "expected_seconds"), [([0.9, 0.1, 0.2, 0.3, 0.1], 0.2), ([1.5, 0.5], 1.0), ([3.0], 3.0)]
)
def test_workload_reports_median_call(monkeypatch, durations, expected_seconds):
    timing = runpy.run_path(str(SCRIPT_PATH.parents[1] / "speed/timing.py"))
    workload, remaining = timing["Workload"](None, lambda _: (0, 0), 10, has_run=True), list(durations)
    monkeypatch.setitem(workload.measure_call.__globals__, "time_call", lambda _: (None, remaining.pop(0)))
    result = workload.measure_call("kernels")
    assert (result.seconds, result.compile_seconds) == (expected_seconds, 10 - expected_seconds)
    assert not remaining
