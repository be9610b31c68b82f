"""Parallel execution: sharding over devices, and threads over a CPU's cores."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Event, Lock
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mbtl_jax.kernels.dispatch import kernels_enabled

MAX_CHUNK = 1024  # policies per device in one call; a killed process loses the chunk in progress
MEMORY_FRACTION = 0.4  # of JAX's memory limit, which is 75% of a GPU: so 30% of the GPU
_LAPACK_LOCK = Lock()
_memory_divisor = ContextVar("memory_divisor", default=1)
_cancel_events = ContextVar[tuple[Event, ...]](
    "cancel_events", default=()
)  # of each enclosing `run_parallel`


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def get_thread_count() -> int:
    """Return the number of concurrent compiled calls. XLA parallelizes one small program poorly on a CPU."""
    return count_host_cores() if is_cpu_backend() and jax.device_count() == 1 else 1


def count_host_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_overlap_jobs() -> bool:
    """Return whether jobs should share an accelerator, so that one runs while another compiles or launches.

    Several processes must issue their calls in the same order, which threads would not.
    """
    return not is_cpu_backend() and jax.process_count() == 1


def get_memory_budget() -> int:
    """Return the bytes of one accelerator's memory that a chunk may use."""
    stats = jax.local_devices()[0].memory_stats() or {}  # Some allocators report no statistics.
    return int(MEMORY_FRACTION * stats.get("bytes_limit", 2**33)) // _memory_divisor.get()


@contextmanager
def divide_memory(job_count: int) -> Iterator[None]:
    """Within the context, divide `get_memory_budget` among `job_count` jobs of `run_overlapped`."""
    token = _memory_divisor.set(max(job_count, 1) if can_overlap_jobs() else 1)
    try:
        yield
    finally:
        _memory_divisor.reset(token)


def compute_chunk_size(policy_count: int, max_per_device: int) -> int:
    """Return the policies per call that split `policy_count` evenly over threads, devices and calls."""
    worker_count = get_thread_count() * jax.device_count()
    round_count = math.ceil(policy_count / (worker_count * max(1, min(max_per_device, MAX_CHUNK))))
    return math.ceil(policy_count / (worker_count * round_count)) * jax.device_count()


def make_mesh() -> Mesh:
    """Return a mesh of all devices, with the single axis "policies"."""
    return Mesh(np.array(jax.devices()), ("policies",))


def map_over_devices(function: Callable[..., Any], batch: Any, *shared_args: Any) -> Any:
    """Map `function(entry, *shared_args)` over the leading axis of `batch`, sharded over all devices.

    Call it inside `jax.jit`. The length of `batch` must be a multiple of the device count.
    """
    mapped = jax.vmap(function, (0, *[None] * len(shared_args)))
    if jax.device_count() > 1:
        sharded, replicated = PartitionSpec("policies"), PartitionSpec()
        specs = (sharded, *[replicated] * len(shared_args))
        mapped = jax.shard_map(mapped, mesh=make_mesh(), in_specs=specs, out_specs=sharded, check_vma=False)
    return mapped(batch, *shared_args)


def add_result_sharding[T](types: T) -> T:
    """Give the `jax.ShapeDtypeStruct`s in `types` the sharding that results of `map_over_devices` have."""
    if jax.device_count() == 1:
        return types
    sharding = NamedSharding(make_mesh(), PartitionSpec("policies"))
    return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), types)


def shard_like_results[T](batch: T) -> T:
    """Copy `batch` to the devices with that sharding, so that a program compiled for results accepts it."""
    if jax.device_count() == 1:
        return batch
    sharding = NamedSharding(make_mesh(), PartitionSpec("policies"))

    # Across processes, `jax.device_put` rejects keys and NaN.
    def shard_leaf(leaf: Any) -> jax.Array:
        if is_key(leaf):
            return jax.random.wrap_key_data(shard_leaf(jax.random.key_data(leaf)), dtype=leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(shard_leaf, batch)


def fetch_to_host[T](result: T) -> T:
    """Copy a `result` of `map_over_devices` to the host memory of every process."""
    if jax.process_count() == 1:
        return jax.device_get(result)

    def gather_leaf(leaf: Any) -> Any:
        if is_key(leaf):
            return jax.random.wrap_key_data(gather_leaf(jax.random.key_data(leaf)), dtype=leaf.dtype)
        return process_allgather(leaf, tiled=True)

    return jax.tree.map(gather_leaf, result)


def is_key(leaf: Any) -> bool:
    """Return whether `leaf` is an array of typed PRNG keys."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", np.float32), jax.dtypes.prng_key)


def get_lapack_lock(calls_lapack: bool) -> AbstractContextManager[Any]:
    """Return the lock that serializes programs that call LAPACK, or a no-op for any other program.

    In jaxlib a batched LAPACK call blocks one thread of the CPU pool while the other threads compute its
    parts. If every core makes such a call at once, the pool deadlocks.
    """
    return _LAPACK_LOCK if calls_lapack else nullcontext()


def run_parallel[T](jobs: Sequence[Callable[[], T]], thread_count: int | None = None) -> list[T]:
    """Run `jobs` on a thread pool, and return their results in order. XLA releases the GIL while it runs.

    After an error or an interrupt, each running job ends at its next `raise_if_cancelled`.
    """
    thread_count = min(thread_count or get_thread_count(), len(jobs))
    if thread_count <= 1:
        return [job() for job in jobs]
    pool, cancel_event = ThreadPoolExecutor(thread_count), Event()
    token = _cancel_events.set((*_cancel_events.get(), cancel_event))
    try:
        futures = [_submit_job(pool, job) for job in jobs]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    except Exception:  # The other jobs must release their locks before a retry. Ctrl-C does not wait.
        cancel_event.set()
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        cancel_event.set()
        _cancel_events.reset(token)
        pool.shutdown(wait=False, cancel_futures=True)


def run_overlapped[T](jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Return the results of `jobs` in order. They run concurrently if `can_overlap_jobs`, else serially."""
    return run_parallel(jobs, len(jobs) if can_overlap_jobs() else 1)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if an enclosing `run_parallel` has failed or was interrupted."""
    if any(event.is_set() for event in _cancel_events.get()):
        raise CancelledError


def submit_background_jobs(*jobs: Callable[[], Any]) -> list[Future[Any]]:
    """Queue optional `jobs`, such as precompilation, if there are spare cores. Their errors are ignored."""
    has_spare_cores = get_thread_count() > 1 or can_overlap_jobs()
    return [_submit_job(_get_background_pool(), job) for job in jobs if has_spare_cores]


@cache
def _get_background_pool() -> ThreadPoolExecutor:
    # One extra thread: a compilation may block on a kernel's check, and would then leave its core idle.
    return ThreadPoolExecutor(count_host_cores() + 1)


def _submit_job[T](pool: ThreadPoolExecutor, job: Callable[[], T]) -> Future[T]:
    """Submit `job` with the caller's context variables and thread-local JAX options."""
    is_x64_enabled, are_kernels_enabled = jax.config.read("jax_enable_x64"), kernels_enabled.value

    def run_job() -> T:
        with jax.enable_x64(is_x64_enabled), kernels_enabled(are_kernels_enabled):
            return job()

    return pool.submit(copy_context().run, run_job)
