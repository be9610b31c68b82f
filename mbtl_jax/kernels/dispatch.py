"""The conditions under which a kernel replaces the plain path, which is the same computation in XLA.

The device must be supported, and the kernel must have matched the plain path on it.
"""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial, wraps
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs

from mbtl_jax import compilation

LAUNCH_PRIMITIVE = "launch_kernel"
kernels_enabled = jax.make_user_context(True)  # `with kernels_enabled(False):` traces the plain path
logger = logging.getLogger(__name__)


class UnsupportedProgramError(Exception):
    """A function cannot run inside a kernel. That is expected, and selects the plain path silently."""


def is_available() -> bool:
    """Return whether the current trace may use kernels."""
    is_enabled = kernels_enabled.value and os.environ.get("MBTL_KERNELS") != "0"
    return is_enabled and not jax.config.read("jax_enable_x64") and has_supported_device()


def has_supported_device() -> bool:
    """Return whether the default device has the `wgmma` instructions of compute capability 9.0."""
    device = jax.config.jax_default_device or jax.local_devices()[0]
    return getattr(device, "compute_capability", None) == "9.0"


def cache_check[**P](check: Callable[P, bool]) -> Callable[P, Future[bool]]:
    """Run `check` once for each set of arguments, in a thread that is outside the caller's trace.

    Args:
        check: A function of hashable arguments that returns whether a kernel may be used.

    Returns:
        A function with the same arguments that returns a cached future of that result.
    """
    start_check: Any = lru_cache(maxsize=64)(partial(_start_thread, check))
    lock = Lock()

    @wraps(check)
    def get_future(*args: P.args, **kwargs: P.kwargs) -> Future[bool]:
        with lock:
            return start_check(*args, **kwargs)

    get_future.cache_clear = start_check.cache_clear  # type: ignore[attr-defined]
    return get_future


def verify_kernel(
    name: str,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    tolerance: float,
) -> bool:
    """Run a kernel and the plain path on the default device, and log how they compare.

    Args:
        name: The kernel's name in log messages.
        kernel: A jittable function that launches the kernel.
        reference: The same function on the plain path.
        args: The arguments of both.
        tolerance: The largest `compute_relative_error` of any result array.

    Returns:
        False if the kernel is unsupported, raises an exception or exceeds `tolerance`, and otherwise True.
    """
    try:
        lowered = jax.jit(kernel, compiler_options=compilation.get_compiler_options()).lower(*args)
        expected = _start_thread(
            _call_without_kernels, reference, *args
        )  # Both sides compile at the same time.
        actual = jax.device_get(lowered.compile()(*args))
    except UnsupportedProgramError as error:
        logger.info("The %s kernel does not support %s.", name, error)
        return False
    except Exception as error:  # Mosaic GPU is experimental, and requires more of the driver than XLA does.
        logger.warning("Using plain JAX instead of the %s kernel, which failed: %s", name, error)
        return False
    errors = jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected.result()))
    relative_error = np.max(errors)
    logger.info("The %s kernel has a relative error of %.1e.", name, relative_error)
    if not relative_error <= tolerance:
        message = "Using plain JAX instead of the %s kernel, whose relative error %.2g exceeds %g."
        logger.warning(message, name, relative_error, tolerance)
    return bool(relative_error <= tolerance)


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return `|actual - expected| / |expected|` in the Euclidean norm, or NaN if either has a NaN."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-6))


def list_kernel_names(jaxpr: Any) -> set[str]:
    """Return the names of the kernels that `jaxpr` launches."""
    launches = {each.params["kernel"].name for each in jaxpr.eqns if each.primitive.name == LAUNCH_PRIMITIVE}
    return launches.union(*map(list_kernel_names, subjaxprs(jaxpr)))


def _call_without_kernels(function: Callable[..., Any], *args: Any) -> Any:
    """Compile and run `function` on the plain path, and return its results as NumPy arrays."""
    with kernels_enabled(False):
        return jax.device_get(jax.jit(function, compiler_options=compilation.get_compiler_options())(*args))


def _start_thread[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future
