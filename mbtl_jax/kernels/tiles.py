"""Register layouts, tensor core products and per-thread memory access inside a kernel.

In an activation tile each row is a sample, and each column a hidden unit. Where Pallas's interpreter lacks an
operation, the function here substitutes an equivalent.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from mbtl_jax.kernels.launch import is_interpreted

TILE = 64  # rows of one wgmma, and the width of the hidden layers
LANES = 128  # threads of a warpgroup
CONTRACTION = 16  # columns that one float16 wgmma contracts; narrower dimensions are padded to a multiple
MATRIX = plgpu.Layout.WGMMA  # [TILE, columns]
ROW, COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)  # one value for each row, and for each column
LANE = plgpu.Layout.WG_STRIDED((LANES,), 1)  # one value for each thread


def round_up(size: int, multiple: int = CONTRACTION) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def pad_axis(array: Array, axis: int, size: int) -> Array:
    """Append zeros to `axis` of `array` until it has `size` entries."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths)


def allocate_tiles(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return shared memory for wgmma operands. A 32-byte swizzle admits every multiple of `CONTRACTION`."""
    tiling = plgpu.TilingTransform((8, 32 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(32)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=() if is_interpreted() else (tiling, swizzle))


def load_array(ref: Any, layout: Any = MATRIX) -> Array:
    """Load all of an untiled `ref`, from global or shared memory."""
    return plgpu.load(ref, layout=layout, optimized=False)


def transpose_ref(ref: Any) -> Any:
    """Return a transposed view of the matrix `ref`."""
    return ref.transpose((1, 0))


def make_iota(column_count: int, axis: int) -> Array:
    """Return [TILE, column_count] row indices for `axis` 0, and column indices for `axis` 1."""
    return plgpu.broadcasted_iota(jnp.int32, (TILE, column_count), axis, layout=MATRIX)


def broadcast_to_rows(scalar: Any) -> Array:
    """Return `scalar` as a vector in the layout `ROW`."""
    return plgpu.layout_cast(jax.lax.full((TILE,), scalar), ROW)


def broadcast_to_lanes(scalar: Any) -> Array:
    """Return `scalar` as a vector in the layout `LANE`."""
    return plgpu.layout_cast(jax.lax.full((LANES,), scalar), LANE)


def get_lane_indices() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=LANE)


def split_columns(tile: Array, count: int) -> list[Array]:
    """Return the first `count` columns of `tile`, each in the layout `ROW`."""
    columns = make_iota(tile.shape[1], 1)
    return [jnp.where(columns == index, tile, 0).sum(axis=1) for index in range(count)]


def stack_columns(vectors: Sequence[Array], column_count: int) -> Array:
    """Invert `split_columns`. The remaining columns are zero."""
    columns = make_iota(column_count, 1)
    tile = plgpu.layout_cast(jnp.zeros((TILE, column_count), jnp.float32), MATRIX)
    for index, vector in enumerate(vectors):
        tile = jnp.where(columns == index, jax.lax.broadcast_in_dim(vector, tile.shape, (0,)), tile)
    return tile


def accumulate_product(accumulator: Any, left: Any, right: Any) -> None:
    """Start `accumulator += left @ right`. `left` is an array or a ref, and `right` is in shared memory."""
    if not is_interpreted() or not isinstance(left, Array) or hasattr(jax.typeof(left), "inner_aval"):
        return plgpu.wgmma(accumulator, left, right)

    def multiply_from_memory(buffers: Any) -> None:
        buffer = buffers.at[jax.lax.axis_index("warpgroup")]
        buffer[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, buffer, right)
        plgpu.wgmma_wait(0)

    pl.run_scoped(multiply_from_memory, plgpu.SMEM((2, *left.shape), left.dtype), collective_axes="warpgroup")


def sum_products(*pairs: tuple[Any, Any]) -> Array:
    """Return the float32 sum of `left @ right` over `pairs`."""

    def accumulate_pairs(accumulator: Any) -> Array:
        for left, right in pairs:
            accumulate_product(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate_pairs, plgpu.ACC((TILE, pairs[0][1].shape[1]), jnp.float32))


def apply_tanh(tile: Array) -> Array:
    """Return the approximate tanh of `tile`, as float16. `approx_math` would affect simulators too."""
    if is_interpreted():
        return jnp.tanh(tile).astype(jnp.float16)
    result_type = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=MATRIX)
    inline = plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result_type)
    return inline(lambda _, values: values.tanh(approx=True))(tile).astype(jnp.float16)


def synchronize_warpgroup() -> None:
    """Wait until all threads of the warpgroup have reached this point."""
    if not is_interpreted():
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def gather_elements(ref: Any, indices: Array, layout: Any, offset: int = 0) -> Array:
    """Return `ref[indices + offset]` for a one-dimensional `ref`. All of those must be in bounds."""
    if is_interpreted():
        return ref[...].at[indices + offset].get(mode="fill")
    result_type = plgpu.ShapeDtypeStruct(indices.shape, ref.dtype, layout=layout)
    is_signed = True if jnp.issubdtype(ref.dtype, jnp.integer) else None

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result_type)
    def load_elements(_: Any, memory: Any, indices: Any) -> Any:
        def load_element(index: Any, _: Any) -> Any:
            return memref.load(memory, [_add_offset(index, offset)])

        return indices.foreach(load_element, create_array=True, is_signed=is_signed)

    return load_elements(ref, indices)


def scatter_rows(ref: Any, indices: Array, layout: Any, rows: Sequence[Array], stride: int = 0) -> None:
    """Store `rows[i]` at `ref[indices + i * stride]`, except where `indices` is negative."""
    if is_interpreted():
        addresses = [jnp.where(indices < 0, ref.shape[0], indices + i * stride) for i in range(len(rows))]
        ref[...] = ref[...].at[jnp.stack(addresses)].set(jnp.stack(rows), mode="drop")
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, [layout] * len(rows)))
    def store_elements(_: Any, memory: Any, indices: Any, rows: list[Any]) -> None:
        for index, *values in zip(*map(_list_elements, (indices, *rows)), strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, index, mgpu.c(0, index.type))):
                for row_index, value in enumerate(values):
                    memref.store(value, memory, [_add_offset(index, row_index * stride)])

    store_elements(ref, indices, list(rows))


def _add_offset(index: Any, offset: int) -> Any:
    # Added in 64 bits, a constant becomes the immediate operand of the load or store.
    index_type = ir.IndexType.get()
    return arith.addi(arith.index_cast(index_type, index), mgpu.c(offset, index_type))


def _list_elements(array: Any) -> list[Any]:
    """Return the MLIR scalars that one thread holds of `array`."""
    elements = []
    array.foreach(lambda element, _: elements.append(element))
    return elements
