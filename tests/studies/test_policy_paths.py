"""A relative policy path names the same file from every working directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mbtl_jax as mbtl

TASKS = mbtl.grid(mbtl.Axis("mass", 1, 2, 2))


@pytest.fixture(autouse=True)
def _enter_first_project(tmp_path, monkeypatch):
    """Two directories hold different files `policies/0.zip`."""
    for name in ("first", "second"):
        (tmp_path / name / "policies").mkdir(parents=True)
        (tmp_path / name / "policies/0.zip").write_text(name)
    monkeypatch.chdir(tmp_path / "first")


def create_study(policy="policies/0.zip"):
    study = mbtl.Study.create(Path.cwd() / "study", TASKS, 1, method="random")
    study.tell(0, [1, 2], policy=policy)
    return study


def read_deployed_policy(source):
    return mbtl.deploy(source, load=lambda path: Path(path).with_suffix(".zip").read_text)([1])


@pytest.mark.parametrize("policy", ["policies/0.zip", "policies/0"])
def test_relative_path_ignores_working_directory(policy, monkeypatch):
    study = create_study(policy)
    monkeypatch.chdir("../second")
    assert read_deployed_policy(study) == "first"
    Path("../first/policies/0.zip").unlink()
    with pytest.raises(FileNotFoundError):
        read_deployed_policy(study)


def test_relative_path_follows_moved_project(tmp_path, monkeypatch):
    create_study()
    monkeypatch.chdir("../second")
    assert read_deployed_policy(shutil.move(tmp_path / "first", tmp_path / "moved") / "study") == "first"


def test_same_text_from_other_directory_is_other_policy(monkeypatch):
    study = create_study()
    monkeypatch.chdir("..")  # There is no such file here, so the text can only mean the earlier policy.
    study.tell(0, {0: 3}, policy="policies/0.zip", replace=True)
    assert (read_deployed_policy(study), study.portfolio().rows.tolist()) == ("first", [[3, 2]])
    monkeypatch.chdir("second")
    study.tell(0, {0: 4}, policy="policies/0.zip", replace=True)
    np.testing.assert_array_equal(study.portfolio().rows, [[4, np.nan]])
    assert read_deployed_policy(study) == "second"


def test_event_without_working_directory_is_rejected_if_ambiguous(monkeypatch):
    directory = create_study().folder
    path = max(directory.glob("events/*.json"))
    event = json.loads(path.read_text())
    path.write_text(json.dumps({name: value for name, value in event.items() if "directory" not in name}))
    monkeypatch.chdir("..")
    assert read_deployed_policy(directory) == "first"
    monkeypatch.chdir("second")
    with pytest.raises(mbtl.InputError, match="can mean"):
        read_deployed_policy(directory)
    monkeypatch.chdir("../first")
    create_study()
    monkeypatch.chdir("../second")
    assert read_deployed_policy(directory) == "first"


def test_run_study_keeps_policy_after_change_of_directory(tmp_path, monkeypatch):
    def run_study(**options):
        def evaluate_policy(path, context):
            return float(Path(path).read_text() == "first")

        options |= {"folder": tmp_path / "study", "method": "random"}
        return mbtl.run_study(TASKS, lambda context: "policies/0.zip", evaluate_policy, 1, **options)

    monkeypatch.setattr("mbtl_jax.workflows.studies.report_study", lambda study: None)  # Figures take long.
    result = run_study()
    monkeypatch.chdir("../second")
    assert read_deployed_policy(result) == "first"
    assert run_study(rescore=True).rows.tolist() == [[1, 1]]
