"""Launching a kernel from JAX, with every enclosing `vmap` merged into one grid axis.

`plgpu.kernel` traces its body again for each `vmap` and for each pass of JAX's loop batching. For a simulator
of ten thousand operations that dominates compilation, so this primitive traces the body once, at lowering.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from mbtl_jax.kernels.dispatch import LAUNCH_PRIMITIVE


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Mosaic GPU kernel. Calling it with its operands returns the list of its outputs.

    Attributes:
        name: The name in profiles.
        body: `(*operand refs, *output refs, **scratch refs) -> None`. It can read the axis "block", and
            "warpgroup" if there are several.
        out_types: The shape and dtype of each output.
        block_count: The size of the axis "block".
        warpgroup_count: The size of the axis "warpgroup".
        scratch_types: Shared memory and barriers, by name.
        compiler_options: Fields of `plgpu.CompilerParams`.
    """

    name: str
    body: Callable[..., None]
    out_types: Sequence[jax.ShapeDtypeStruct]
    block_count: int = 1
    warpgroup_count: int = 1
    scratch_types: Mapping[str, Any] = field(default_factory=dict)
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, *operands: Array) -> list[Array]:
        outputs = _launch_p.bind(*(operand[None] for operand in operands), kernel=self, batch_size=1)
        return [output[0] for output in outputs]


def is_interpreted() -> bool:
    """Return whether kernels run in Pallas's interpreter, which is how they are tested on a CPU."""
    return jax.default_backend() == "cpu"


def _launch_kernel(*operands: Array, kernel: Kernel, batch_size: int) -> list[Array]:
    """Run `kernel`. The leading axis of each operand has `batch_size` entries, or one that all share."""

    def run_block(*refs: Any, **scratch: Any) -> None:
        batch_index = jax.lax.axis_index("batch")
        kernel.body(*(ref.at[batch_index if ref.shape[0] > 1 else 0] for ref in refs), **scratch)

    # The default semantics infer every value's layout, which compiles several times as slowly.
    semantics = plgpu.LoweringSemantics.Lane
    # Mosaic GPU cannot sum a `LANE` vector in a kernel that has the axis "warpgroup".
    has_warpgroup_axis = kernel.warpgroup_count > 1 or is_interpreted()
    return plgpu.kernel(
        run_block,
        out_type=[each.update(shape=(batch_size, *each.shape)) for each in kernel.out_types],
        scratch_types=kernel.scratch_types,
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics, **kernel.compiler_options),
        grid=(batch_size, kernel.block_count),
        grid_names=("batch", "block"),
        num_threads=kernel.warpgroup_count if has_warpgroup_axis else None,
        thread_name="warpgroup" if has_warpgroup_axis else None,
        kernel_name=kernel.name,
        interpret=plgpu.InterpretGPUParams() if is_interpreted() else None,
    )(*operands)


def _infer_outputs(*operands: Any, kernel: Kernel, batch_size: int) -> tuple[list[Any], Any]:
    """Return the abstract outputs and the effects of a launch."""
    outputs = [jax.core.ShapedArray((batch_size, *each.shape), each.dtype) for each in kernel.out_types]
    # The interpreter consists of ordered callbacks.
    callback = jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))
    return outputs, callback().effects if is_interpreted() else frozenset()


def _apply_batching_rule(
    operands: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel, batch_size: int
) -> tuple[list[Array], list[int]]:
    """Merge the mapped axis of a `vmap` into the launch's batch axis."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)

    def merge_axes(operand: Array, axis: int | None) -> Array:
        if axis is None and len(operand) == 1:
            return operand
        operand = operand[None] if axis is None else jnp.moveaxis(operand, axis, 0)
        return jax.lax.collapse(jnp.broadcast_to(operand, (size, batch_size, *operand.shape[2:])), 0, 2)

    outputs = _launch_p.bind(*map(merge_axes, operands, axes), kernel=kernel, batch_size=size * batch_size)
    return [output.reshape(size, batch_size, *output.shape[1:]) for output in outputs], [0] * len(outputs)


_launch_p = Primitive(LAUNCH_PRIMITIVE)
_launch_p.multiple_results = True
_launch_p.def_impl(jax.jit(_launch_kernel, static_argnames=("kernel", "batch_size")))
_launch_p.def_effectful_abstract_eval(_infer_outputs)
batching.primitive_batchers[_launch_p] = _apply_batching_rule
mlir.register_lowering(_launch_p, mlir.lower_fun(_launch_kernel))
