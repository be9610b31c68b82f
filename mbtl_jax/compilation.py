"""XLA compiler options and a `jax.jit` wrapper that applies them. Compilation dominates a short command."""

import gc
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

MAPPINGS_PATH, MAPPING_LIMIT_PATH = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def get_compiler_options() -> dict[str, Any]:
    """Return the XLA options for the default backend; none if `jax_disable_most_optimizations` is set."""
    if jax.default_backend() not in ("cpu", "gpu") or jax.config.read("jax_disable_most_optimizations"):
        return {}
    if jax.default_backend() == "gpu":
        return {
            # The autotuner compiles each of our many small fusions twice. Matrix products stay tuned.
            "xla_gpu_experimental_enable_fusion_autotuner": False,
            # This pass's tiling search is a third of compile time, and only helps long innermost reductions.
            "xla_disable_hlo_passes": "triton-softmax-rewriter",
        }
    # LLVM's level 3 takes 50% longer to compile, and makes none of our programs faster.
    return {"xla_backend_optimization_level": 2}


def jit[T](function: Callable[..., T], static_argnums: int | tuple[int, ...] = ()) -> Callable[..., T]:
    """Wrap `function` in `jax.jit` with `get_compiler_options()`.

    Inside another `jax.jit` the options are omitted, because JAX accepts them only at the top level.
    """

    @wraps(function)
    def call_jitted(*args: Any, **kwargs: Any) -> T:
        compiler_options = {} if is_under_jit() else get_compiler_options()
        return get_jitted(function, static_argnums, **compiler_options)(*args, **kwargs)

    return call_jitted


@cache
def get_jitted(function: Callable[..., Any], static_argnums: int | tuple[int, ...], **options: Any) -> Any:
    """Return the cached `jax.jit` of `function` with these compiler `options`, so that it compiles once."""
    return jax.jit(function, static_argnums=static_argnums, compiler_options=options or None)


def precompile(jitted: Any, *arguments: Any) -> None:
    """Fill JAX's caches for a later call of `jitted` on arrays of the same types as `arguments`."""
    jitted.lower(*arguments).compile()


def release_programs_near_limit() -> None:
    """Clear JAX's caches if the process has used half of the memory mappings that Linux allows it.

    Each compiled CPU program holds hundreds, so a sweep over environments or network sizes would abort.
    """
    if not (MAPPINGS_PATH.exists() and MAPPING_LIMIT_PATH.exists()):
        return
    if 2 * MAPPINGS_PATH.read_bytes().count(b"\n") > int(MAPPING_LIMIT_PATH.read_text()):
        jax.clear_caches()
        gc.collect()


def is_under_jit() -> bool:
    """Return True inside a `jax.jit` trace, where `jnp.arange(1)` returns a `Tracer`."""
    return isinstance(jnp.arange(1), jax.core.Tracer)
