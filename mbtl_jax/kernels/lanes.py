"""Evaluation of a function of one environment in every thread (lane) of a kernel.

The environments are the last axis of every array, and the function sees that axis with size 1. All arrays of
a pytree are passed as one int32 array of words, [words, envs]. Those too large for registers share one heap.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mbtl_jax.kernels import scalarize, tiles
from mbtl_jax.kernels.launch import Kernel
from mbtl_jax.kernels.scalarize import Operand, Program, is_in_heap, list_word_dtypes
from mbtl_jax.kernels.tiles import LANE, LANES

# Each kernel that uses this module inserts its own barriers around shared memory.
COMPILER_OPTIONS = {"unsafe_no_auto_barriers": True}


def get_env_types(tree: Any, leading_axes: int = 0) -> Any:
    """Return the types of one environment's part of `tree`, without its `leading_axes`."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*leaf.shape[leading_axes:-1], 1), leaf.dtype), tree
    )


def pack_words(trees: Sequence[Any]) -> tuple[list[Array], Array]:
    """Return [steps, words, envs] for each of `trees`, whose leaves are [steps, ..., envs], and the heap."""
    heap: list[Array] = []

    def pack_leaf(leaf: Array) -> Array:
        step_count, *shape, env_count = leaf.shape
        rows = leaf.reshape(step_count, -1, env_count)
        if is_in_heap(shape):
            start = sum(map(len, heap))
            heap.append(rows.swapaxes(1, 2).ravel())
            return start + rows.shape[1] * jnp.arange(step_count * env_count).reshape(
                step_count, 1, env_count
            )
        return _to_word(rows)

    words = [jnp.concatenate([pack_leaf(leaf) for leaf in jax.tree.leaves(tree)], axis=1) for tree in trees]
    return words, jnp.concatenate(heap or [jnp.zeros(1, jnp.float32)])


def unpack_words(words: Array, env_types: Any, heap: Array) -> Any:
    """Return the pytree in `words` [..., words, envs], with leaves [..., *shape, envs]."""
    leaves, structure = jax.tree.flatten(env_types)
    sizes = [len(list_word_dtypes(leaf)) for leaf in leaves]
    parts = jnp.split(words, np.cumsum(sizes)[:-1], axis=-2)

    def unpack_leaf(rows: Array, leaf: Any) -> Array:
        if is_in_heap(leaf.shape):
            read_array = jnp.vectorize(
                lambda start: lax.dynamic_slice_in_dim(heap, start, leaf.size), signature="()->(n)"
            )
            rows = read_array(rows[..., 0, :]).swapaxes(-1, -2)
        else:
            rows = _from_word(rows, leaf.dtype)
        return rows.reshape(*words.shape[:-2], *leaf.shape[:-1], words.shape[-1])

    return jax.tree.unflatten(structure, map(unpack_leaf, parts, leaves))


def get_env_indices() -> Array:
    """Return each thread's environment index. In the last block some exceed the number of environments."""
    return lax.axis_index("block") * LANES + tiles.get_lane_indices()


def load_words(ref: Any, shape: Sequence[int], env_types: Any, step: Any = 0) -> list[Callable[[], Array]]:
    """Return deferred loads from the flat `ref` of `shape` [steps, words, envs].

    The step and the environment are clamped, so an axis of size 1 is broadcast.
    """
    step_count, word_count, env_count = shape
    indices = jnp.minimum(get_env_indices(), env_count - 1)
    if step_count > 1:
        indices += jnp.minimum(step, step_count - 1) * (word_count * env_count)

    def load_word(word_index: int, dtype: np.dtype) -> Array:
        return _from_word(tiles.gather_elements(ref, indices, LANE, word_index * env_count), dtype)

    return [partial(load_word, index, dtype) for index, dtype in enumerate(list_word_dtypes(env_types))]


def store_words(ref: Any, env_count: int, vectors: Sequence[Array], step: Any = 0) -> None:
    """Store `vectors` in the flat `ref` of shape [steps, words, env_count]."""
    env_indices = get_env_indices()
    indices = jnp.where(env_indices < env_count, env_indices + step * (len(vectors) * env_count), -1)
    tiles.scatter_rows(ref, indices, LANE, [_to_word(vector) for vector in vectors], env_count)


def evaluate_in_lanes(program: Program, heap: Any, *operands: Sequence[Operand]) -> list[Array]:
    """Return the result words of `program` in each thread. `operands` holds the words of each argument."""

    def read_heap(pointers: Array, offset: int) -> Array:
        return tiles.gather_elements(heap, pointers, LANE, offset)

    words = [word for each in operands for word in each]
    return scalarize.evaluate_program(program, words, tiles.broadcast_to_lanes, read_heap)


def map_envs(function: Callable[..., Any], *args: Any) -> Any:
    """Compute `function(*args)` in one kernel, with a thread for each environment.

    Args:
        function: A function that treats the entries of the last axis independently.
        *args: Pytrees with leaves [..., envs].

    Returns:
        The result of `function`, with leaves [..., envs].
    """
    env_types, env_count = get_env_types(args), jax.tree.leaves(args)[0].shape[-1]
    program = scalarize.trace_program(function, *env_types)
    (words,), heap = pack_words([jax.tree.map(lambda leaf: leaf[None], args)])
    words_shape = words.shape

    def run_block(words_ref: Any, heap_ref: Any, results_ref: Any) -> None:
        operands = load_words(words_ref, words_shape, env_types)
        store_words(results_ref, env_count, evaluate_in_lanes(program, heap_ref, operands))

    out_type = jax.ShapeDtypeStruct((len(list_word_dtypes(program.out_shapes)) * env_count,), jnp.int32)
    kernel = Kernel("step", run_block, [out_type], -(-env_count // LANES), compiler_options=COMPILER_OPTIONS)
    (results,) = kernel(words.ravel(), heap)
    return unpack_words(results.reshape(-1, env_count), program.out_shapes, heap)


def _to_word(values: Array) -> Array:
    if values.dtype == np.bool_:
        return jnp.where(values, jnp.int32(1), jnp.int32(0))
    return values if values.dtype == np.int32 else lax.bitcast_convert_type(values, np.int32)


def _from_word(words: Array, dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return words != 0
    return words if dtype == np.int32 else lax.bitcast_convert_type(words, dtype)
