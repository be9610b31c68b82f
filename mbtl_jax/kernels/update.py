"""All gradient steps of one update in one kernel: forward, loss, backward, norm clipping and Adam.

A block trains one policy, with its weights on chip. Warpgroup 0 owns the actor and warpgroup 1 the critic,
and they exchange only the gradient's norm. The weights and Adam's moments are float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mbtl_jax.kernels import network, tiles
from mbtl_jax.kernels.launch import Kernel
from mbtl_jax.kernels.network import HalfWeights, NetworkShape
from mbtl_jax.kernels.scalarize import Program, evaluate_program, trace_program
from mbtl_jax.kernels.tiles import COLUMN, MATRIX, ROW, TILE, accumulate_product, sum_products, transpose_ref

SHARED_MEMORY_BYTES = 224 * 1024  # of the 227 KiB that a block can have; the rest is for reductions
# A sample's scaled gradient is clipped here, which leaves the backward pass a factor of 256 within float16.
# Such an outlier would have triggered the clipping of the global norm.
MAX_HEAD_GRADIENT = 256.0


class PackedState(NamedTuple):
    actor: Array  # [64, columns]
    critic: Array
    moments: Array  # [2, 2, 64, columns]: Adam's first and second moment, of the actor and of the critic


class AdamConstants(NamedTuple):
    b1: float
    b2: float
    eps: float


class Schedule(NamedTuple):
    """One value for each minibatch."""

    learning_rate: Array
    step_count: Array  # of Adam, with this step
    max_grad_norm: Array
    actor_loss_scale: Array  # brings a sample's gradient near 1, and so within the range of float16
    critic_loss_scale: Array


class _Buffers(NamedTuple):
    """Float16 tiles in shared memory, for the products that contract the samples."""

    inputs: Any
    head_gradient: Any
    first: Any
    second_gradient: Any
    shared: Any  # the second layer's activations, and then the first layer's gradient


def _can_hold_first_moments(shape: NetworkShape) -> bool:
    """Return whether Adam's first moments fit into shared memory beside the weights and the buffers."""
    input_columns, _, output_columns, _ = shape.column_counts
    buffer_columns = input_columns + output_columns + 3 * TILE
    row_bytes = sum(shape.column_counts) * (4 + 4 + 2) + 2 * buffer_columns
    return 2 * TILE * row_bytes <= SHARED_MEMORY_BYTES


def run_gradient_steps(
    shape: NetworkShape,
    output_count: int,
    adam: AdamConstants,
    compute_head_gradient: Callable[..., tuple[Array, Array]],
    state: PackedState,
    features: Array,
    targets: Array,
    coefficients: Array,
    schedule: Schedule,
) -> tuple[PackedState, Array]:
    """Run one gradient step for each minibatch, in the update kernel.

    Args:
        shape: The layout of both networks.
        output_count: The number of the actor's outputs. The rest of its head is `log_std`.
        adam: Adam's constants.
        compute_head_gradient: `(is_actor, head, targets, coefficients) -> (gradient, metrics)`, for one
            sample and one network. All-zero targets must give zeros. The metrics are summed over all samples.
        state: The weights and moments.
        features: [minibatches, features, size].
        targets: [minibatches, targets, size], all that the loss needs of a sample.
        coefficients: [coefficients] of the loss.
        schedule: The values that may differ between minibatches.

    Returns:
        The new state, and the summed metrics [2, metrics] of the actor and of the critic.
    """
    padded_size = tiles.round_up(features.shape[-1], TILE)
    inputs = jax.vmap(network.prepare_inputs)(features).astype(jnp.float16).swapaxes(1, 2)
    inputs = tiles.pad_axis(tiles.pad_axis(inputs, 1, padded_size), 2, shape.column_counts[0])
    head_type = jax.ShapeDtypeStruct((shape.head_size,), jnp.float32)
    program = trace_program(compute_head_gradient, True, head_type, targets[0, :, 0], coefficients)
    scalars = jnp.stack(
        [
            schedule.learning_rate / (1 - adam.b1**schedule.step_count),
            lax.rsqrt(1 - adam.b2**schedule.step_count),
            schedule.max_grad_norm,
            schedule.actor_loss_scale,
            schedule.critic_loss_scale,
            1 / schedule.actor_loss_scale,
            1 / schedule.critic_loss_scale,
        ],
        axis=1,
    )

    def allocate_matrices(sizes: tuple[int, ...], dtype: Any) -> list[Any]:
        return [tiles.allocate_tiles((2, TILE, size), dtype) for size in sizes]

    input_columns, _, output_columns, _ = sizes = shape.column_counts
    metrics_type = jax.ShapeDtypeStruct((2, program.out_shapes[1].size, TILE), jnp.float32)
    *packed, metrics = Kernel(
        "update",
        partial(_run_block, shape, output_count, adam, program),
        [*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in state), metrics_type],
        warpgroup_count=2,
        scratch_types={
            "weights": allocate_matrices(sizes, jnp.float32),
            "first_moments": allocate_matrices(sizes, jnp.float32) if _can_hold_first_moments(shape) else [],
            "half_weights": network.allocate_weights(shape, 2),
            "buffers": _Buffers(
                *allocate_matrices((input_columns, output_columns, TILE, TILE, TILE), jnp.float16)
            ),
            "squared_norms": plgpu.SMEM((2, 2, TILE), jnp.float32),
            "norm_barrier": plgpu.Barrier(num_arrivals=2),
        },
        compiler_options={"approx_math": True},
    )(*state, inputs, tiles.pad_axis(targets, 2, padded_size), coefficients, scalars)
    return PackedState(*packed), metrics.sum(axis=-1)


def _run_block(
    shape: NetworkShape,
    output_count: int,
    adam: AdamConstants,
    program: Program,
    *refs: Any,
    squared_norms: Any,
    norm_barrier: Any,
    **tile_refs: Any,
) -> None:
    """Train one policy: the body of the update kernel. `refs` are its operands and then its outputs."""
    *networks_in, moments_in, inputs, targets, coefficients, scalars = refs[:7]
    *networks_out, moments_out, metrics_out = refs[7:]
    warpgroup = lax.axis_index("warpgroup")
    tile_refs = jax.tree.map(lambda ref: ref.at[warpgroup], tile_refs, is_leaf=lambda ref: hasattr(ref, "at"))
    weights, half_weights, buffers = tile_refs["weights"], tile_refs["half_weights"], tile_refs["buffers"]
    slices, (batch_count, target_count, batch_size) = shape.column_slices, targets.shape
    # Where shared memory is too small for them, the first moments are updated in global memory.
    first_moments_out = [moments_out.at[0, warpgroup, :, columns] for columns in slices]
    first_moments = tile_refs["first_moments"] or first_moments_out

    def load_first_moment(index: int) -> Array:
        return (
            first_moments[index][...]
            if tile_refs["first_moments"]
            else tiles.load_array(first_moments[index])
        )

    def store_weights(index: int, matrix: Array) -> None:
        weights[index][...] = matrix
        if index < 3:
            half_weights[index][...] = matrix.astype(jnp.float16)

    def accumulate_tile(
        batch_index: Array, accumulators: Any, tile_index: Array, metrics: list[Array]
    ) -> list[Array]:
        rows = pl.ds(tile_index * TILE, TILE)
        features = tiles.load_array(inputs.at[batch_index, rows])
        # Loaded before the forward pass, which hides the latency.
        operands = [
            tiles.load_array(targets.at[batch_index, index, rows], ROW) for index in range(target_count)
        ]
        operands += [tiles.broadcast_to_rows(coefficients[index]) for index in range(coefficients.shape[0])]
        loss_scale = scalars[batch_index, 3 + warpgroup]

        first, second, outputs = network.apply_layers(half_weights, features)
        buffers.inputs[...], buffers.first[...], buffers.shared[...] = features, first, second
        head = tiles.split_columns(outputs + weights[3][...], shape.head_size)
        is_actor = tiles.broadcast_to_rows(warpgroup) == 0
        results = evaluate_program(program, [is_actor, *head, *operands], tiles.broadcast_to_rows)
        gradient = tiles.stack_columns(results[: len(head)], outputs.shape[1]) * loss_scale
        gradient = jnp.clip(gradient, -MAX_HEAD_GRADIENT, MAX_HEAD_GRADIENT).astype(jnp.float16)
        _accumulate_gradients(output_count, half_weights, buffers, accumulators, gradient)
        return [total + value for total, value in zip(metrics, results[len(head) :], strict=True)]

    def compute_gradients(batch_index: Array, metrics: list[Array], *accumulators: Any) -> tuple[Any, Any]:
        add_tile = partial(accumulate_tile, batch_index, accumulators)
        metrics = lax.fori_loop(0, batch_size // TILE, add_tile, metrics)
        gradients = [accumulator[...] for accumulator in accumulators]
        columns = tiles.make_iota(shape.column_counts[2], 1)
        is_parameter = (columns < output_count) | (columns == shape.column_counts[2] - 1)
        gradients[2] = jnp.where(is_parameter, gradients[2], 0)
        return gradients, metrics

    def compute_gradient_scale(batch_index: Array, gradients: list[Array]) -> Array:
        """Return the factor that removes the loss scale and clips the global norm."""
        inverse_scale = scalars[batch_index, 5 + warpgroup]
        *row_sums, bias_row_sums = [(gradient * gradient).sum(axis=1) for gradient in gradients]
        # With two slots, neither warpgroup overwrites a norm that the other has yet to read.
        slot = squared_norms.at[lax.rem(batch_index, 2)]
        slot[warpgroup] = sum(row_sums, bias_row_sums * (1 / TILE)) * (inverse_scale * inverse_scale)
        plgpu.barrier_arrive(norm_barrier)
        plgpu.barrier_wait(norm_barrier)
        squared_norm = (tiles.load_array(slot.at[0], COLUMN) + tiles.load_array(slot.at[1], COLUMN)).sum()
        return inverse_scale * jnp.minimum(scalars[batch_index, 2] * lax.rsqrt(squared_norm + 1e-30), 1)

    def run_gradient_step(batch_index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        second_moments, metrics = list(carry[0]), carry[1]
        step_size, variance_correction = scalars[batch_index, 0], scalars[batch_index, 1]
        plgpu.commit_smem()
        accumulator_types = [plgpu.ACC((TILE, size), jnp.float32) for size in shape.column_counts]
        gradients, metrics = pl.run_scoped(
            partial(compute_gradients, batch_index, metrics), *accumulator_types
        )
        scale = compute_gradient_scale(batch_index, gradients)
        for index, gradient in enumerate(gradients):
            gradient *= scale
            first = adam.b1 * load_first_moment(index) + (1 - adam.b1) * gradient
            second = adam.b2 * second_moments[index] + (1 - adam.b2) * gradient * gradient
            # An IEEE square root and division would cost about ten times as much as two approximate rsqrt.
            divisor = second * lax.rsqrt(second + 1e-30) * variance_correction + adam.eps
            first_moments[index][...], second_moments[index] = first, second
            store_weights(index, weights[index][...] - step_size * first * lax.rsqrt(divisor * divisor))
        return second_moments, metrics

    def load_network(ref: Any) -> None:
        for index, matrix in enumerate([tiles.load_array(ref.at[:, columns]) for columns in slices]):
            store_weights(index, matrix)

    def store_network(ref: Any) -> None:
        for columns, matrix in zip(slices, weights, strict=True):
            ref[:, columns] = matrix[...]

    initial_first, second_moments = (
        [tiles.load_array(moments_in.at[order, warpgroup, :, columns]) for columns in slices]
        for order in range(2)
    )
    for index, ref in enumerate(networks_in):
        pl.when(warpgroup == index)(partial(load_network, ref))
    for ref, moment in zip(first_moments, initial_first, strict=True):
        ref[...] = moment
    network.init_bias_selector(half_weights)
    metrics = [tiles.broadcast_to_rows(jnp.float32(0))] * metrics_out.shape[1]
    second_moments, metrics = lax.fori_loop(0, batch_count, run_gradient_step, (second_moments, metrics))
    for index, ref in enumerate(networks_out):
        pl.when(warpgroup == index)(partial(store_network, ref))
    for index, columns in enumerate(slices):
        first_moments_out[index][...] = load_first_moment(index)
        moments_out[1, warpgroup, :, columns] = second_moments[index]
    for index, total in enumerate(metrics):
        metrics_out[warpgroup, index] = total


def _accumulate_gradients(
    output_count: int,
    weights: HalfWeights,
    buffers: _Buffers,
    accumulators: Any,
    head_gradient: Array,
) -> None:
    """Add one tile's gradients to `accumulators`. `buffers` holds its inputs and activations."""
    input_total, hidden_total, output_total, bias_total = accumulators
    is_output = tiles.make_iota(head_gradient.shape[1], 1) < output_count  # `log_std` has only a bias.
    second_gradient = sum_products((jnp.where(is_output, head_gradient, 0), transpose_ref(weights.output)))
    second = buffers.shared[...]
    buffers.second_gradient[...] = second_gradient.astype(jnp.float16) * (1 - second * second)
    buffers.head_gradient[...] = head_gradient
    plgpu.commit_smem()
    accumulate_product(output_total, transpose_ref(buffers.shared), buffers.head_gradient)
    accumulate_product(output_total, transpose_ref(buffers.second_gradient), weights.bias_selector)
    accumulate_product(hidden_total, transpose_ref(buffers.second_gradient), buffers.first)
    ones = plgpu.layout_cast(jnp.ones((TILE, TILE), jnp.float16), MATRIX)
    accumulate_product(bias_total, ones, buffers.head_gradient)
    first_gradient = sum_products((buffers.second_gradient, weights.hidden))  # waits for the four above
    first = buffers.first[...]
    buffers.shared[...] = first_gradient.astype(jnp.float16) * (1 - first * first)
    plgpu.commit_smem()
    accumulate_product(input_total, transpose_ref(buffers.shared), buffers.inputs)
    plgpu.wgmma_wait(0)
