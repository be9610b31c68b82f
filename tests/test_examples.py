"""The examples that need no other package, run as a user would."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import mbtl_jax as mbtl

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_script


def test_custom_environment_example(run_example, tmp_path):
    names = run_example("own_environment.py", tmp_path)
    assert len(names["run"].sources) == 4
    assert abs(names["state"][0]) < 0.75


def test_tutorial_with_default_compiler_options(tmp_path):
    """The other tests disable compiler optimisations, so this one runs in a process like a user's."""
    page = (EXAMPLES.parent / "docs/tutorial.md").read_text(encoding="utf-8")
    checks = """
assert not jax.config.read("jax_disable_most_optimizations")
assert (len(run.tasks), len(run.test.tasks)) == (20, 5)
assert run.values(held_out=True)[-1] > np.nanmean(run.untrained) / 2
assert abs(state[0]) < 0.75
np.testing.assert_allclose(actions[0], act(context, jnp.array([1.5, 0.0])), atol=1e-4)
"""
    script = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)) + checks
    env = {
        name: os.environ[name] for name in os.environ.keys() - {"JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"}
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)


def test_custom_selector_example(run_example, capsys):
    run_example("own_selector.py")
    table = capsys.readouterr().out
    assert all(name in table for name in ("worst-served", "lenient", "M/GP-MBTL"))


def test_gymnasium_study(run_example, tmp_path):
    result = run_example("gymnasium_study.py", tmp_path)["result"]
    assert [path.exists() for path in result.policies.values()] == [True] * 4
    assert result.values()[-1] > result.values()[0]


def test_slurm_script_as_local_processes(tmp_path):
    study = mbtl.Study.create(tmp_path / "a study", mbtl.grid(mbtl.Axis("x", 0, 1, 4)), 2, method="random")
    trainer = 'mkdir crashed 2>/dev/null && exit 7; printf "task,return\\n$2,1\\n" > "$3.csv"'
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = ["bash", EXAMPLES / "slurm_study.sh", study.folder, "sh", "-c", trainer, "trainer"]
    jobs = [subprocess.Popen(command, cwd=tmp_path, env=env | {"SLURM_ARRAY_TASK_ID": i}) for i in "12"]
    assert [job.wait() for job in jobs] == [0, 0]
    assert (study.status()["finished"], study.status()["covered"]) == (True, 2)
    assert any("status 7" in path.read_text() for path in study.folder.glob("events/*.json"))


def test_evolution_strategy(run_example, tmp_path):
    names = run_example("evolution_strategy.py", tmp_path)
    # A policy that forgets the cue can do no better than stay in the middle, which costs the distance itself.
    assert names["run"].values(held_out=True)[-1] > -0.3
    assert names["matrix"].returns.diagonal(axis1=1, axis2=2).mean() > -0.3
    assert names["matrix"].multitask.mean() > -0.5
    assert names["action"][0] == pytest.approx(-0.8, abs=0.3)


@pytest.mark.usefixtures("optimised")
def test_minatar_convolution(run_example, tmp_path):
    run = run_example("minatar_convolution.py", tmp_path, 30_000)["run"]
    assert run.policy(run.sources[0]).weights["params"]["torso"]["Conv_0"]["kernel"].shape == (3, 3, 6, 8)
    assert run.rows[0, run.sources[0]] > 2 * run.untrained[0, run.sources[0]]


def test_playground_generalization(run_example, tmp_path, capsys, monkeypatch):
    """Compiling MJX takes most of the time, so the runs are too short to compare their returns."""
    monkeypatch.setattr("mbtl_jax.deployment.context_estimator.UPDATE_COUNT", 10)
    monkeypatch.setattr("mbtl_jax.suites.settings.check_environment", lambda *_: None)
    evaluations = run_example("playground_generalization.py", tmp_path, 1024)["evaluations"]
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["observed", "hidden", "randomized"]
    for row, (name, evaluation) in zip(rows, evaluations.items(), strict=True):
        assert (evaluation.interpolation.task_count, evaluation.extrapolation.task_count) == (6, 2)
        assert float(row[1]) == pytest.approx(evaluation.returns[evaluation.is_interpolated].mean(), rel=1e-4)
        run = mbtl.load_run(tmp_path / name)
        assert (run.context_mode == "hidden") == (name == "hidden")
        assert run.has_context_input(mbtl.GENERALIST) == (name != "randomized")
    assert evaluations["observed"].mean > 0


def test_tensorboard_curves(run_example, tmp_path):
    run_example("tensorboard_curves.py", tmp_path, 1024)
    assert [b"value_loss" in log.read_bytes() for log in tmp_path.glob("tensorboard/*/*")] == [True] * 2


@pytest.mark.parametrize(
    "name", ["evolution_strategy.py", "minatar_convolution.py", "playground_generalization.py"]
)
def test_research_examples_are_short_and_use_public_names(name):
    text = (EXAMPLES / name).read_text()
    assert len(text.splitlines()) < 80 and "mbtl_jax." not in text
    assert set(re.findall(r"\bmbtl\.(\w+)", text)) <= set(mbtl.__all__)
