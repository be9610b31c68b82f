"""`matrix` with real training: its contents, resumption, and agreement across devices and processes."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.io import hosts
from mbtl_jax.suites.experiment import Experiment

# A sharded program rounds differently in the last bit. At the toy suite's own budget (8) and learning rate
# (0.02), the multi-task policy's training is chaotic and amplifies that to 0.01 in return. Here it is stable.
SETTINGS = {"profile": "full", "budget": 2, "learning_rate": 0.01}
TOLERANCE = 1e-4
SUITE_ARGUMENTS = ["toy_envs:suite", "--profile", "full", "--learning-rate", "0.01", "--no-check"]
MATRIX_ARGUMENTS = ["matrix", *SUITE_ARGUMENTS, "--budget", "2", "--out", "matrix.npz"]
MATRIX_COMMAND = [sys.executable, "-m", "mbtl_jax", *MATRIX_ARGUMENTS]


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    return mbtl.matrix(toy_envs.suite, tmp_path_factory.mktemp("matrix") / "matrix.npz", **SETTINGS)


def test_matrix_layout_and_metadata(matrix):
    goals = matrix.tasks.contexts[:, 0]
    assert matrix.returns.shape == matrix.held_out.shape == (2, 9, 9)
    assert np.abs(goals[matrix.returns.argmax(axis=2)] - goals).max() <= 0.25
    assert (matrix.returns[0] != matrix.returns[1]).all()
    assert matrix.multitask.min() > -0.2  # Only a policy that observes the goal can reach every goal.
    assert (matrix.budget, matrix.made["settings"]["steps"], matrix.made["device"]) == (2, 4096, "cpu")


def test_killed_matrix_resumes_to_identical_result(matrix, tmp_path):
    # The subprocess also shows that the result depends only on the seed.
    path = tmp_path / "matrix.npz"
    with subprocess.Popen(MATRIX_COMMAND, cwd=tmp_path) as process:
        while not list(tmp_path.glob("*.parts/*.npz")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not path.exists()
    with pytest.raises(mbtl.InputError, match=r"seed\D+0\D+1"):
        mbtl.matrix(toy_envs.suite, path, seed=1, **SETTINGS)
    resumed = mbtl.matrix(toy_envs.suite, path, **SETTINGS)
    np.testing.assert_array_equal(resumed.returns, matrix.returns)
    np.testing.assert_array_equal(mbtl.load_matrix(path).multitask_held_out, matrix.multitask_held_out)
    assert list(tmp_path.iterdir()) == [path]


def test_four_devices_match_one_device(matrix, tmp_path):
    subprocess.run(MATRIX_COMMAND, cwd=tmp_path, env={**os.environ, "JAX_NUM_CPU_DEVICES": "4"}, check=True)
    sharded = mbtl.load_matrix(tmp_path / "matrix.npz")
    np.testing.assert_allclose(sharded.returns, matrix.returns, atol=TOLERANCE)
    np.testing.assert_allclose(sharded.multitask, matrix.multitask, atol=TOLERANCE)


def run_in_two_processes(command, directory):
    """Run `command` as two SLURM tasks on loopback, in separate directories like hosts without a shared disk.

    Returns:
        The working directories of the two processes.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    job |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    processes = []
    for rank in "01":
        (directory / rank).mkdir()
        env = {**os.environ, **job, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        processes.append(subprocess.Popen(command, env=env, cwd=directory / rank))
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory / "0", directory / "1"


def test_two_processes_match_one_process_and_only_primary_writes(matrix, tmp_path):
    # Both commands share one pair of processes, which stay connected after the first.
    matrix_arguments = [*MATRIX_ARGUMENTS, "--no-multitask", "--distributed"]
    run_arguments = [
        "run",
        *SUITE_ARGUMENTS,
        "--method",
        "m",
        "--budget",
        "4",
        "--batch",
        "2",
        "--out",
        "run",
    ]
    script = f"from mbtl_jax.cli import main; assert main({matrix_arguments}) == main({run_arguments}) == 0"
    # A generalist's next stage starts from a train state on the host, which has keys and may have NaN.
    script += """
import jax, numpy as np
from mbtl_jax.training import devices
state = devices.shard_like_results((jax.random.split(jax.random.key(0)), np.float32([1, np.nan])))
keys, values = devices.fetch_to_host(state)
assert (keys == jax.random.split(jax.random.key(0))).all() and str(values) == "[ 1. nan]"
"""
    primary_directory, secondary_directory = run_in_two_processes([sys.executable, "-c", script], tmp_path)
    assert not list(secondary_directory.iterdir())

    distributed = mbtl.load_matrix(primary_directory / "matrix.npz")
    np.testing.assert_allclose(distributed.returns, matrix.returns, atol=TOLERANCE)

    run, experiment = mbtl.load_run(primary_directory / "run"), Experiment(toy_envs.suite, 0)
    np.testing.assert_allclose(run.rows, matrix.returns[0, run.sources], atol=TOLERANCE)
    for source, row in zip(run.sources, run.rows, strict=True):
        np.testing.assert_allclose(
            experiment.evaluate_policies(run.policy(source)[None])[0, 0], row, atol=1e-5
        )


def test_existing_file_is_not_overwritten(tmp_path):
    path = tmp_path / "imported.npz"
    np.savez(path, returns=np.eye(2), contexts=[[0], [1]])
    with pytest.raises(mbtl.InputError, match=r"imported\.npz.*suite"):
        mbtl.matrix(toy_envs.suite, path, checked=False)
    np.testing.assert_array_equal(mbtl.load_matrix(path).returns, [np.eye(2)])


def test_matrix_above_entry_limit_is_rejected(tmp_path):
    with pytest.raises(mbtl.InputError, match="exceeds the limit"):
        mbtl.matrix(toy_envs.suite, tmp_path / "huge.npz", axes=["goal=0:1:50000"], checked=False)


def test_primary_host_error_propagates_to_other_processes(monkeypatch):
    messages = []
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr(hosts, "_broadcast_bytes", lambda message: messages.append(message) or messages[0])
    with hosts.enable_distributed_io(), pytest.raises(MemoryError):
        hosts.call_on_primary_host(lambda: bytearray(2**60))
    monkeypatch.setattr("jax.process_index", lambda: 1)
    with hosts.enable_distributed_io(), pytest.raises(RuntimeError, match="failed with MemoryError"):
        hosts.call_on_primary_host(lambda: None)
