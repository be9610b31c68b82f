"""Helpers for arrays whose last axis indexes parallel environments, written `envs` in shapes.

`vmap` puts the batch axis first, which leaves XLA to vectorise over axes of length 2 to 12. With the batch
axis last, each small matrix operation is one kernel over contiguous memory, on both CPU and GPU.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata


def make_unbatched_function(batched_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of [envs, ...] arrays as a function of one environment.

    Args:
        batched_function: Takes and returns pytrees whose leaves have a leading `envs` axis.

    Returns:
        A function without that axis. Under any nesting of `vmap`, it calls `batched_function` with all
        mapped axes flattened into `envs`.
    """
    call_batched = custom_vmap(batched_function)

    @call_batched.def_vmap
    def merge_batch_axes(axis_size: int, is_mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        def flatten_leaf(leaf: Array, is_leaf_mapped: bool) -> Array:
            return jax.lax.collapse(leaf if is_leaf_mapped else jax.lax.broadcast(leaf, [axis_size]), 0, 2)

        results = call_batched(*jax.tree.map(flatten_leaf, args, tuple(is_mapped)))
        results = jax.tree.map(lambda leaf: leaf.reshape(axis_size, -1, *leaf.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    def call_unbatched(*args: Any) -> Any:
        results = call_batched(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], args))
        return jax.tree.map(lambda leaf: leaf[0], results)

    return call_unbatched


def compile_as_single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function` so that XLA's CPU compiler emits it as one kernel.

    Dispatching its many small kernels separately would take as long as running them. `function` may contain
    loops and gathers. That emitter does not support scatters, matrix products or large reductions.
    """
    jitted_function = jax.jit(function)

    def call_function(*args: Any) -> Any:
        if jax.default_backend() != "cpu":
            return jitted_function(*args)
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return jitted_function(*args)

    return call_function


def materialize_arrays[Tree](tree: Tree) -> Tree:
    """Return `tree` unchanged, behind a fusion barrier on the CPU.

    Without the barrier, XLA's CPU compiler recomputes an element for each of its uses.
    """
    if jax.default_backend() != "cpu":
        return tree
    # That compiler removes optimization barriers before fusion, but does not fuse across a call.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(jax.lax.optimization_barrier)(tree)


def concatenate_rows(*blocks: Array) -> Array:
    """Concatenate `blocks` along axis 0 as a separate copy, since a fused concatenation is not vectorised."""
    return materialize_arrays(jnp.concatenate(materialize_arrays(blocks)))


def transpose_leaves(tree: Any) -> Any:
    """Transpose each leaf of `tree` from [envs, n] to [n, envs], or back."""
    return materialize_arrays(jax.tree.map(jnp.transpose, materialize_arrays(tree)))


def to_column(values: Any) -> Array:
    """Convert a constant [...] to float32 [..., 1], which broadcasts over `envs`."""
    return jnp.asarray(values, jnp.float32)[..., None]


def sum_products(vectors: Array | list[Array], weights: Array) -> Array:
    """Return the sum over i of `vectors[i] * weights[i]`.

    Unlike a dot product, the unrolled sum is fused with adjacent operations and never runs at TF32.
    """
    first, *rest = (vectors[i] * weights[i] for i in range(len(vectors)))
    return sum(rest, first)


def compute_sin_cos(angle: Array) -> tuple[Array, Array]:
    """Return the sine and cosine of `angle`, from Taylor series of the half angle.

    For `jnp.sin` and `jnp.cos`, XLA's CPU compiler calls the C library once per element.
    """
    half_angle = (angle - np.float32(2 * math.pi) * jnp.round(angle / (2 * math.pi))) / 2
    square = half_angle**2
    sin = cos = jnp.ones_like(half_angle)
    for n in range(12, 0, -2):
        sin, cos = 1 - sin * square * (1 / (n * (n + 1))), 1 - cos * square * (1 / (n * (n - 1)))
    sin *= half_angle
    return 2 * sin * cos, 1 - 2 * sin**2
