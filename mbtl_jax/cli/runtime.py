"""Process-wide JAX setup for the command line: the persistent compilation cache and `--distributed`."""

import io
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from mbtl_jax.cli import display
from mbtl_jax.errors import InputError

_CORRUPT_ENTRY_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable_compilation_cache() -> None:
    """Cache every compiled program on disk, so that a repeated command compiles nothing."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _get_default_cache_directory())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _install_corrupt_entry_handler()


def _get_default_cache_directory() -> str:
    return str(user_cache_path("mbtl_jax"))


def _install_corrupt_entry_handler() -> None:
    """Delete a cache entry when JAX warns that it is unreadable, so that JAX stores the recompiled program.

    JAX writes entries non-atomically and never overwrites one. An entry truncated by a kill or a full disk
    would otherwise cause a compilation in every later command.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *details: Any) -> None:
        if not (match := _CORRUPT_ENTRY_WARNING.match(str(message))):
            return show_warning(message, *details)
        # The warning names the function but not the entry, so all entries of that function are deleted.
        with suppress(OSError):
            for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{match[1]}-*-cache"):
                entry.unlink(missing_ok=True)

    warnings.showwarning = handle_warning  # type: ignore[assignment]


def initialize_distributed() -> None:
    """Connect to the other processes of a SLURM job, an Open MPI job or a TPU pod."""
    import jax

    # Only process 0 writes the cache, and the default directory is local to each host. On the next run only
    # process 0 would skip compilation, and the others would block on its autotuning (openxla/xla#28959).
    if os.environ.get("JAX_COMPILATION_CACHE_DIR") == _get_default_cache_directory():
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(local_device_ids=get_local_gpu_ids(os.environ))
    except ValueError as error:
        raise InputError(f"--distributed detected no SLURM, Open MPI or TPU cluster: {error}") from error
    device_counts = list(Counter(device.process_index for device in jax.devices()).values())
    if len(set(device_counts)) > 1:
        raise InputError(
            f"--distributed needs the same number of devices in each process, not {device_counts};"
            " request them with --gpus-per-task or --gpus-per-node"
        )
    if jax.process_index() > 0:  # Only process 0 prints.
        sys.stdout, display.stderr_console.quiet = io.StringIO(), True


def get_local_gpu_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Return this process's ordinals among its visible GPUs, or None to use JAX's default.

    JAX's default, the local rank, is invalid if SLURM binds GPUs to tasks or if tasks outnumber GPUs.
    """
    node_gpu_count = visible_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if "CUDA_VISIBLE_DEVICES" in environment:
        visible_count = len(re.findall("[^,]+", environment["CUDA_VISIBLE_DEVICES"]))
    if not visible_count or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # First, as in JAX: mpirun may run inside a SLURM job.
        local_rank = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
        gpu_count = visible_count // int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    elif "SLURM_STEP_TASKS_PER_NODE" in environment:
        local_rank = int(environment["SLURM_LOCALID"])
        gpu_count = _get_slurm_gpus_per_task(environment, max(node_gpu_count, visible_count))
    else:
        return None
    gpu_count = min(max(gpu_count, 1), visible_count)
    # A task with bound GPUs sees exactly one group. If tasks outnumber the groups, the ranks wrap around.
    first_ordinal = local_rank % (visible_count // gpu_count) * gpu_count
    return list(range(first_ordinal, first_ordinal + gpu_count))


def _get_slurm_gpus_per_task(environment: Mapping[str, str], node_gpu_count: int) -> int:
    if request := environment.get("SLURM_GPUS_PER_TASK"):  # "2", or "volta:3,kepler:1"
        return sum(int(item.rpartition(":")[2]) for item in request.split(","))
    # "2(x3),1" is three nodes with 2 tasks and one with 1. The maximum applies to all nodes, because
    # JAX's multihost_utils reshapes the devices to [process count, local device count].
    nodes = environment["SLURM_STEP_TASKS_PER_NODE"].split(",")
    return node_gpu_count // max(int(item.partition("(")[0]) for item in nodes)
