"""A loop over a policy and a simulator in one kernel: a whole rollout, or whole episodes.

A block runs 128 environments of one policy. Each thread holds one environment in its registers, and exchanges
features and outputs with the tensor cores through shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mbtl_jax.kernels import lanes, network, tiles
from mbtl_jax.kernels.launch import Kernel
from mbtl_jax.kernels.network import NetworkShape
from mbtl_jax.kernels.scalarize import Program, list_word_dtypes, trace_program
from mbtl_jax.kernels.tiles import LANE, LANES, TILE

EXIT_INTERVAL = 25  # steps between tests of whether any environment of a block is still running
_STRIDE = LANES + 4  # of the rows in shared memory; the padding avoids bank conflicts


class PolicyLoop(NamedTuple):
    """The functions of a loop. They take and return arrays [..., envs].

    Attributes:
        observe: `(carry, *inputs) -> features`.
        step: `(carry, outputs, *inputs) -> (carry, record)`, where `outputs` is [output_count, envs].
        finish: `carry -> result`.
        is_running: `carry -> bool`. If given, the loop may run past its length until all of a block's
            environments have stopped, and `step` must record nothing.
    """

    observe: Callable[..., Array]
    step: Callable[..., tuple[Any, Any]]
    finish: Callable[[Any], Any] = lambda carry: carry
    is_running: Callable[[Any], Array] | None = None


class _Programs(NamedTuple):
    observe: Program
    step: Program
    finish: Program
    is_running: Program


def scan_policy(
    loop: PolicyLoop,
    shape: NetworkShape,
    output_count: int,
    actor: Array,
    carry: Any,
    inputs: Sequence[tuple[Any, int]],
    length: int,
) -> tuple[Any, Any]:
    """Run `loop` for `length` steps in one kernel.

    Args:
        loop: The functions of one environment.
        shape: The layout of `actor`.
        output_count: The number of outputs of `actor`.
        actor: The packed network.
        carry: A pytree with leaves [..., envs].
        inputs: Pairs of a pytree with leaves [steps, ..., envs] and the period of those steps. An axis of
            steps or environments with size 1 is broadcast.
        length: The number of steps.

    Returns:
        The result of `loop.finish`, and the records with leaves [length, ..., envs], or None without any.
    """
    env_count = jax.tree.leaves(carry)[0].shape[-1]
    trees, periods = [tree for tree, _ in inputs], [period for _, period in inputs]
    carry_types, input_types = lanes.get_env_types(carry), lanes.get_env_types(trees, 1)
    outputs_type = jax.ShapeDtypeStruct((output_count, 1), jnp.float32)
    programs = _Programs(
        trace_program(lambda *args: network.prepare_inputs(loop.observe(*args)), carry_types, *input_types),
        trace_program(loop.step, carry_types, outputs_type, *input_types),
        trace_program(loop.finish, carry_types),
        trace_program(lambda carry: jnp.int32(loop.is_running(carry) if loop.is_running else 1), carry_types),
    )
    result_types, record_types = programs.finish.out_shapes, programs.step.out_shapes[1]
    result_size, record_size = len(list_word_dtypes(result_types)), len(list_word_dtypes(record_types))
    words, heap = lanes.pack_words([jax.tree.map(lambda leaf: leaf[None], carry), *trees])
    carry_shape, *input_shapes = [each.shape for each in words]

    def run_block(actor_ref: Any, heap_ref: Any, carry_ref: Any, *refs: Any, **scratch: Any) -> None:
        *input_refs, result_ref, record_ref = refs
        bias = network.load_weights(shape, actor_ref, scratch["weights"])

        def run_step(time: Array, carry: list[Array]) -> list[Array]:
            steps = [lax.div(time, period) for period in periods]
            loads = list(map(lanes.load_words, input_refs, input_shapes, input_types, steps))
            features = lanes.evaluate_in_lanes(programs.observe, heap_ref, carry, *loads)
            outputs = _apply_actor(shape, output_count, env_count, bias, features, **scratch)
            values = lanes.evaluate_in_lanes(programs.step, heap_ref, carry, outputs, *loads)
            if record_size:
                lanes.store_words(record_ref, env_count, values[len(carry) :], time)
            return values[: len(carry)]

        def should_continue(state: tuple[Array, list[Array]]) -> Array:
            (is_running,) = lanes.evaluate_in_lanes(programs.is_running, heap_ref, state[1])
            return (is_running.sum() > 0) & (state[0] < length)

        def run_interval(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            end = state[0] + min(EXIT_INTERVAL, length)
            return end, lax.fori_loop(state[0], end, run_step, state[1])

        carry = [load() for load in lanes.load_words(carry_ref, carry_shape, carry_types)]
        if loop.is_running:
            _, carry = lax.while_loop(should_continue, run_interval, (jnp.int32(0), carry))
        else:
            carry = lax.fori_loop(0, length, run_step, carry)
        lanes.store_words(result_ref, env_count, lanes.evaluate_in_lanes(programs.finish, heap_ref, carry))

    sizes = result_size * env_count, max(length * record_size * env_count, 1)
    result, records = Kernel(
        "episodes" if loop.is_running else "rollout",
        run_block,
        [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes],
        -(-env_count // LANES),
        scratch_types={
            "weights": network.allocate_weights(shape),
            "features_buffer": plgpu.SMEM(((shape.feature_count + 1) * _STRIDE,), jnp.float32),
            "outputs_buffer": plgpu.SMEM((output_count * _STRIDE,), jnp.float32),
        },
        compiler_options=lanes.COMPILER_OPTIONS,
    )(actor, heap, *(each.ravel() for each in words))
    result = lanes.unpack_words(result.reshape(-1, env_count), result_types, heap)
    if not record_size:
        return result, None
    return result, lanes.unpack_words(records.reshape(length, -1, env_count), record_types, heap)


def _apply_actor(
    shape: NetworkShape,
    output_count: int,
    env_count: int,
    bias: Array,
    features: Sequence[Array],
    *,
    weights: network.HalfWeights,
    features_buffer: Any,
    outputs_buffer: Any,
) -> list[Array]:
    """Return each thread's outputs. Each barrier also separates the other buffer's reads from its writes."""
    lane_indices = tiles.get_lane_indices()
    tiles.scatter_rows(features_buffer, lane_indices, LANE, features, _STRIDE)
    tiles.synchronize_warpgroup()
    for first_lane in range(0, min(env_count, LANES), TILE):
        samples = first_lane + tiles.make_iota(shape.column_counts[0], 0)
        inputs = network.gather_inputs(shape, features_buffer, _STRIDE, samples)
        outputs = network.apply_layers(weights, inputs)[-1] + bias
        network.scatter_outputs(outputs_buffer, _STRIDE, outputs, output_count, first_lane)
    tiles.synchronize_warpgroup()
    # Threads past the last environment repeat it, so they stop running when it does.
    sources = jnp.minimum(lane_indices, env_count - 1)
    return [
        tiles.gather_elements(outputs_buffer, sources, LANE, index * _STRIDE) for index in range(output_count)
    ]
