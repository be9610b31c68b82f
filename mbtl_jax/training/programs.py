"""Compiling and running programs that contain an environment, and analysis of the environment's StableHLO."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax import Array

from mbtl_jax import compilation
from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.kernels import dispatch
from mbtl_jax.training import devices, distributions

_DETERMINISTIC_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}
_LOWERING_LOCK = Lock()
_calls_lapack: dict[Any, bool] = {}
_kernel_names = ContextVar[set[str] | None]("kernel_names", default=None)


def run_program(
    function: Callable[..., Any], axes: tuple[str, ...], static_args: tuple[Any, ...], *args: Any
) -> Any:
    """Compile and run `function(*static_args, *args)`, and block until its result is ready.

    Args:
        function: The function to compile.
        axes: The names of the context axes.
        static_args: Hashable arguments, of which the first is the environment.
        *args: Pytrees of arrays.
    """
    devices.raise_if_cancelled()
    program = get_jitted_program(function, axes, static_args)
    cache_key = function, static_args, jax.tree.structure(args)
    if devices.get_thread_count() > 1 and cache_key not in _calls_lapack:
        with _LOWERING_LOCK:  # The call below finds this lowering in JAX's cache, and so do other threads.
            _calls_lapack[cache_key] = "lapack_" in program.lower(*static_args, *args).as_text()
    if (kernel_names := _kernel_names.get()) is not None and dispatch.is_available():
        kernel_names.update(dispatch.list_kernel_names(program.trace(*static_args, *args).jaxpr))
    with devices.get_lapack_lock(_calls_lapack.get(cache_key, False)):
        return jax.block_until_ready(program(*static_args, *args))


def precompile(
    function: Callable[..., Any], axes: tuple[str, ...], static_args: tuple[Any, ...], *args: Any
) -> None:
    """Compile the program that `run_program` will run. `args` may be `jax.ShapeDtypeStruct`s."""
    compilation.precompile(get_jitted_program(function, axes, static_args), *static_args, *args)


@contextmanager
def record_kernels() -> Iterator[set[str]]:
    """Collect the names of the GPU kernels in the programs that are run within the context."""
    token = _kernel_names.set(names := set[str]())
    try:
        yield names
    finally:
        _kernel_names.reset(token)


def get_jitted_program(
    function: Callable[..., Any], axes: tuple[str, ...], static_args: tuple[Any, ...]
) -> Any:
    """Return the cached `jax.jit` of `function`, with the compiler options that its environment needs."""
    options = compilation.get_compiler_options()
    # A GPU's scatter-add sums floats in a nondeterministic order, so the seed would not determine the result.
    if jax.default_backend() == "gpu" and _has_scatter_add(static_args[0], axes):
        options = options | _DETERMINISTIC_OPTIONS
    return compilation.get_jitted(function, tuple(range(len(static_args))), **options)


def _has_scatter_add(env: Environment, axes: tuple[str, ...]) -> bool:
    pattern = r'"stablehlo.scatter".*unique_indices = false.*\n.*\n.*stablehlo.add.*tensor<f\d+>'
    return bool(re.search(pattern, _lower_first_step(env, axes)))


def compute_fingerprint(env: Environment, axes: tuple[str, ...], with_names: bool = False) -> str:
    """Return a hash of what `env` computes. It may also change with JAX's version or backend.

    Args:
        env: The environment, with its `evaluation` environment.
        axes: The names of the context axes.
        with_names: Whether to include the names of helper functions and state fields, as format 1 did.
    """
    texts = (_lower_first_step(variant, axes) for variant in (env, env.evaluation) if variant)
    return hashlib.sha256("".join(texts if with_names else map(_strip_names, texts)).encode()).hexdigest()


def _strip_names(text: str) -> str:
    """Replace the names of private functions in StableHLO `text` by indices, and remove result names."""
    indices = {name: index for index, name in enumerate(re.findall(r"func private @([^\s(]+)\(", text))}
    text = re.sub(r"@([^\s(]+)\(", lambda call: f"@{indices.get(call[1], call[1])}(", text)
    return re.sub(r'jax\.result_info = "[^"]*"', "", text)


@lru_cache(maxsize=8)
def _lower_first_step(env: Environment, axes: tuple[str, ...]) -> str:
    """Return the StableHLO text of one reset, one step and the score of `env`."""

    # The name of this function is part of the text, and so of every stored fingerprint.
    def first_step(keys: Array, context: Context) -> Any:
        envs = parallel.reset(env, keys, context)
        actions = distributions.make_neutral_action(env.actions, envs.active_mask.shape)
        result = parallel.step(env, keys, envs, actions, context)
        return result, env.score and parallel.compute_scores(env, envs, context)

    example_args = jax.random.split(jax.random.key(0), 1), dict.fromkeys(axes, np.float32(1))
    with dispatch.kernels_enabled(False):  # A kernel's text holds the paths of its source files.
        return jax.jit(first_step).lower(*example_args).as_text()
