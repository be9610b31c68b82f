"""A tanh network with two hidden layers of 64 units on the tensor cores, and its forward kernel.

Products take float16 and accumulate in float32. A packed network concatenates four float32 [64, columns]
matrices, so that each gradient is one wgmma accumulator:

    input   [hidden, features]  the first layer; the column after the features is its bias
    hidden  [hidden, hidden]    the second layer, as [out, in]
    output  [hidden, outputs]   the last layer; the last column is the second layer's bias
    bias    [64, outputs]       the last layer's bias and then `log_std`, the same in every row
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mbtl_jax.kernels import tiles
from mbtl_jax.kernels.launch import Kernel
from mbtl_jax.kernels.tiles import MATRIX, TILE, pad_axis, round_up, sum_products, transpose_ref

MAX_FEATURES, MAX_HEAD_SIZE = 63, 31  # limited by the shared memory of the update kernel
MAX_FEATURE_MAGNITUDE = 2.0**15
MAX_TILES_PER_BLOCK = 16  # The tiles of a block share one load of the weights.

type Layer = tuple[Array, Array]  # the kernel [outputs, inputs] and the bias [outputs, 1]


class NetworkShape(NamedTuple):
    """The sizes that determine the layout of a packed network."""

    feature_count: int
    head_size: int  # the actor's outputs and `log_std`; the critic is padded to the same size

    @property
    def column_counts(self) -> tuple[int, int, int, int]:
        """The padded widths of the input, hidden, output and bias matrices."""
        output_columns = round_up(self.head_size + 1)
        return round_up(self.feature_count + 1), TILE, output_columns, output_columns

    @property
    def column_slices(self) -> list[Any]:
        starts = np.cumsum([0, *self.column_counts[:-1]]).tolist()
        return [pl.ds(start, size) for start, size in zip(starts, self.column_counts, strict=True)]


class HalfWeights(NamedTuple):
    """Refs to the float16 matrices in shared memory."""

    input: Any
    hidden: Any
    output: Any
    bias_selector: Any  # 1 in its last column, so its product with `output` adds the second layer's bias


def pack_network(shape: NetworkShape, layers: Sequence[Layer], log_std: Array) -> Array:
    """Return the [64, columns] packed network."""
    (first, first_bias), (second, second_bias), (last, last_bias) = layers
    input_columns, _, output_columns, _ = shape.column_counts
    bias = pad_axis(jnp.concatenate([last_bias[:, 0], log_std]), 0, output_columns)
    matrices = [
        pad_axis(jnp.concatenate([first, first_bias], axis=1), 1, input_columns),
        second,
        pad_axis(last.T, 1, output_columns - 1),
        second_bias,
        jnp.broadcast_to(bias, (TILE, output_columns)),
    ]
    return jnp.concatenate(matrices, axis=1)


def unpack_network(shape: NetworkShape, packed: Array, output_count: int) -> tuple[list[Layer], Array]:
    """Invert `pack_network`."""
    first, second, last, bias = jnp.split(packed, np.cumsum(shape.column_counts)[:-1], axis=1)
    layers = [
        (first[:, : shape.feature_count], first[:, shape.feature_count, None]),
        (second, last[:, -1:]),
        (last[:, :output_count].T, bias[0, :output_count, None]),
    ]
    return layers, bias[0, output_count : shape.head_size]


def prepare_inputs(features: Array) -> Array:
    """Append a 1 to `features` [features, ...] for the bias, and scale each sample into float16's range.

    A sample that has to be scaled saturates the first layer with the same signs as before.
    """
    peak = reduce(jnp.maximum, list(jnp.abs(features)), jnp.float32(MAX_FEATURE_MAGNITUDE))
    scale = (MAX_FEATURE_MAGNITUDE / peak)[None]
    return jnp.concatenate([features * scale, scale])


def gather_inputs(shape: NetworkShape, ref: Any, stride: int, samples: Array) -> Array:
    """Return a float16 tile of `samples` from the flat `ref` of shape [features + 1, stride]."""
    columns = tiles.make_iota(samples.shape[1], 1)
    values = tiles.gather_elements(ref, jnp.minimum(columns, shape.feature_count) * stride + samples, MATRIX)
    return jnp.where(columns <= shape.feature_count, values, 0).astype(jnp.float16)


def allocate_weights(shape: NetworkShape, *leading_shape: int) -> HalfWeights:
    """Return the scratch types of the float16 weights of a `leading_shape` array of networks."""
    return HalfWeights(
        *(tiles.allocate_tiles((*leading_shape, TILE, size), jnp.float16) for size in shape.column_counts)
    )


def init_bias_selector(weights: HalfWeights) -> None:
    """Set the last column of `weights.bias_selector` to 1, and the others to 0."""
    column_count = weights.bias_selector.shape[1]
    is_last = tiles.make_iota(column_count, 1) == column_count - 1
    weights.bias_selector[...] = jnp.where(is_last, jnp.float32(1), jnp.float32(0)).astype(jnp.float16)


def load_weights(shape: NetworkShape, packed: Any, weights: HalfWeights) -> Array:
    """Copy the ref `packed` into `weights`, and return the tile of the last layer's bias."""
    *matrices, bias = (tiles.load_array(packed.at[:, columns]) for columns in shape.column_slices)
    for ref, matrix in zip(weights[:3], matrices, strict=True):
        ref[...] = matrix.astype(jnp.float16)
    init_bias_selector(weights)
    plgpu.commit_smem()
    return bias


def apply_layers(weights: HalfWeights, inputs: Array) -> tuple[Array, Array, Array]:
    """Return the activations of both hidden layers for a tile of `inputs`, and the outputs without bias."""
    first = tiles.apply_tanh(sum_products((inputs, transpose_ref(weights.input))))
    second_bias = weights.bias_selector, transpose_ref(weights.output)
    second = tiles.apply_tanh(sum_products((first, transpose_ref(weights.hidden)), second_bias))
    return first, second, sum_products((second, weights.output))


def scatter_outputs(ref: Any, stride: int, outputs: Array, output_count: int, first_sample: Any) -> None:
    """Store a tile of `outputs` in the flat `ref` of shape [output_count, stride]."""
    column_count = round_up(output_count, 8)
    samples, columns = first_sample + tiles.make_iota(column_count, 0), tiles.make_iota(column_count, 1)
    indices = jnp.where((columns < output_count) & (samples < stride), columns * stride + samples, -1)
    tiles.scatter_rows(ref, indices, MATRIX, [outputs[:, :column_count]])


def apply_network(shape: NetworkShape, output_count: int, packed: Array, features: Array) -> Array:
    """Apply a network in the forward kernel.

    Args:
        shape: The layout of `packed`.
        output_count: The size of the last layer.
        packed: The result of `pack_network`.
        features: [features, ...] inputs.

    Returns:
        [output_count, ...] float32 outputs.
    """
    inputs = prepare_inputs(features.reshape(len(features), -1)).astype(jnp.float16)
    sample_count = inputs.shape[1]
    block_count = pl.cdiv(sample_count, MAX_TILES_PER_BLOCK * TILE)
    tile_count = pl.cdiv(sample_count, block_count * TILE)

    def run_block(packed_ref: Any, inputs_ref: Any, outputs_ref: Any, *, weights: HalfWeights) -> None:
        bias = load_weights(shape, packed_ref, weights)

        @pl.loop(0, tile_count)
        def apply_to_tile(tile_index: Array) -> None:
            first_sample = (jax.lax.axis_index("block") * tile_count + tile_index) * TILE
            samples = jnp.minimum(first_sample + tiles.make_iota(shape.column_counts[0], 0), sample_count - 1)
            *_, outputs = apply_layers(weights, gather_inputs(shape, inputs_ref, sample_count, samples))
            scatter_outputs(outputs_ref, sample_count, outputs + bias, output_count, first_sample)

    (outputs,) = Kernel(
        "forward",
        run_block,
        [jax.ShapeDtypeStruct((output_count * sample_count,), jnp.float32)],
        block_count,
        scratch_types={"weights": allocate_weights(shape)},
        compiler_options={"unsafe_no_auto_barriers": True},  # Shared memory is written once.
    )(packed, inputs.ravel())
    return outputs.reshape(output_count, *features.shape[1:])
