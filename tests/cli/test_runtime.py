"""Process setup: GPU assignment under `srun` and `mpirun`, the compilation cache, and directory locks."""

import errno
from types import SimpleNamespace

import pytest
from platformdirs import user_cache_path

import mbtl_jax as mbtl
from mbtl_jax.cli import runtime
from mbtl_jax.io import storage

# Options of srun: SLURM_STEP_TASKS_PER_NODE, CUDA_VISIBLE_DEVICES, SLURM_GPUS_ON_NODE, SLURM_GPUS_PER_TASK,
# and the expected ordinals for each SLURM_LOCALID of one node.
LAYOUTS = {
    "--ntasks-per-node 1": ("1(x2)", "0,1,2,3", "4", None, [[0, 1, 2, 3]]),
    "--ntasks-per-node 2": ("2(x2)", "0,1,2,3", "4", None, [[0, 1], [2, 3]]),
    "--ntasks-per-node 4": ("4(x16)", "4,5,6,7", "4", None, [[0], [1], [2], [3]]),
    "--gpus-per-task 1": ("4(x2)", "3", "4", "1", [[0]] * 4),
    "--gpus-per-task 2": ("2", "0,1", None, "2", [[0, 1]] * 2),
    "--gpus-per-task h100:2, uneven": ("3,1", "0,1", "2", "h100:2", [[0, 1]]),
    "--gpus-per-task 2 --gpu-bind none": ("2", "0,1,2,3", "4", "2", [[0, 1], [2, 3]]),
    "--gpu-bind per_task:2": ("2", "0,1", "4", None, [[0, 1]] * 2),
    "--gpu-bind closest": ("4", "0,1", "4", None, [[0], [1], [0], [1]]),
    "uneven, node with 3 tasks": ("3,1", "0,1,2,3", "4", None, [[0], [1], [2]]),
    "uneven, node with 1 task": ("2(x3),1", "0,1,2,3", "4", None, [[0, 1]]),
    "more tasks than GPUs": ("8", "0,1,2,3", "4", None, [[0], [1], [2], [3]] * 2),
    "no CUDA_VISIBLE_DEVICES": ("2", None, "4", None, [[0, 1], [2, 3]]),
    "GPUs hidden": ("2", "", "4", None, [None] * 2),
    "no GPUs": ("2", None, None, None, [None] * 2),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_slurm_gpu_assignment(layout):
    *values, expected = layout
    names = "SLURM_STEP_TASKS_PER_NODE", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK"
    step = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    ranks = range(len(expected))
    assert [runtime.get_local_gpu_ids(step | {"SLURM_LOCALID": str(rank)}) for rank in ranks] == expected
    assert runtime.get_local_gpu_ids(step | {"SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "1"}) is None


@pytest.mark.parametrize("expected", [[[0, 1], [2, 3]], [[0], [1], [2], [3], [0]]])
def test_open_mpi_gpu_assignment_ignores_enclosing_slurm_job(expected):
    job = {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "SLURM_GPUS_PER_TASK": "4"}
    job |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "OMPI_COMM_WORLD_LOCAL_SIZE": str(len(expected))}
    ranks = range(len(expected))
    assert [
        runtime.get_local_gpu_ids(job | {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank)}) for rank in ranks
    ] == expected


def test_unequal_device_counts_are_rejected(monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: None)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr("jax.devices", lambda: [SimpleNamespace(process_index=index) for index in (0, 0, 1)])
    with pytest.raises(mbtl.InputError, match=r"same number of devices.*\[2, 1\]"):
        runtime.initialize_distributed()


def test_distributed_disables_only_default_compilation_cache(monkeypatch):
    config_updates = []
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: None)
    monkeypatch.setattr("jax.config.update", lambda *update: config_updates.append(update))
    runtime.initialize_distributed()
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(user_cache_path("mbtl_jax")))
    runtime.initialize_distributed()
    assert config_updates == [("jax_enable_compilation_cache", False)]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_flock_is_rejected(tmp_path, monkeypatch, code):
    def fail_flock(*_):
        raise OSError(code, "flock is unavailable")

    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", fail_flock)
        with pytest.raises(mbtl.InputError, match="cannot be locked"), storage.lock_directory(tmp_path):
            pass
    with storage.lock_output_directory(tmp_path / "run.json", {}):
        assert (tmp_path / "run.json").exists()
