"""Evaluating a JAX function of small arrays one element at a time, so that a kernel holds it in registers.

The function is written for one sample or one environment. Each array becomes a NumPy array of indices into a
list of values, so reshaping and slicing cost the kernel nothing. Each value is a vector over the samples or
environments that run in parallel.

An array of more than `MAX_REGISTER_SIZE` elements, such as a terrain, stays in a read-only heap and is passed
as a pointer. The function may index it, select between two such arrays, and return it unchanged.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from mbtl_jax.kernels.dispatch import UnsupportedProgramError, kernels_enabled

MAX_REGISTER_SIZE = 64
MAX_VALUE_COUNT = 30_000  # The walker has about 8,000. Compilation time grows with this count.
DTYPES = (np.float32, np.int32, np.bool_)

type Indices = np.ndarray
type Operand = Array | Callable[[], Array]  # a vector, or a function that loads it at its first use


class Program(NamedTuple):
    """A traced function of one sample or one environment."""

    jaxpr: Any
    out_shapes: Any  # a pytree of `jax.ShapeDtypeStruct`


class _HeapElement(NamedTuple):
    pointer: int  # the index of an int32 value
    offset: int


def trace_program(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` without its dead code, which includes the key of a deterministic step."""
    # Without the caller's shardings, so that the program is the one that was checked on one device.
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), args)
    with kernels_enabled(False), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, out_shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    return Program(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], out_shapes)


def is_in_heap(shape: Sequence[int]) -> bool:
    """Return whether an array of `shape` is too large for registers."""
    return math.prod(shape) > MAX_REGISTER_SIZE


def list_word_dtypes(tree: Any) -> list[np.dtype]:
    """Return the dtype of each word of `tree`. A word is an element, or the pointer to a heap array."""
    dtypes = []
    for leaf in jax.tree.leaves(tree):
        if leaf.dtype not in DTYPES or (is_in_heap(leaf.shape) and leaf.dtype != np.float32):
            raise UnsupportedProgramError(f"an array of type {leaf.dtype}{list(leaf.shape)}")
        dtypes += [np.dtype(np.int32)] if is_in_heap(leaf.shape) else [leaf.dtype] * leaf.size
    return dtypes


def evaluate_program(
    program: Program,
    operands: Iterable[Operand],
    broadcast: Callable[[Any], Array],
    read_heap: Callable[[Array, int], Array] | None = None,
) -> list[Array]:
    """Evaluate `program` one element at a time.

    Args:
        program: The traced function.
        operands: The words of its arguments, in the order of `list_word_dtypes`.
        broadcast: Converts a constant to a vector.
        read_heap: `(pointers, offset) -> heap[pointers + offset]`.

    Returns:
        The words of its results, in the order of `list_word_dtypes`.

    Raises:
        UnsupportedProgramError: A primitive or a dtype of `program` cannot be scalarized.
    """
    scope = _Scope(broadcast, read_heap)
    remaining = iter(operands)
    arguments = [scope.add_argument(remaining, variable.aval.shape) for variable in program.jaxpr.invars]
    return [
        vector
        for result in scope.evaluate_jaxpr(program.jaxpr, arguments)
        for vector in scope.list_words(result)
    ]


def _broadcast_in_dim(x: Indices, shape: Any, broadcast_dimensions: Any, **_: Any) -> list[Indices]:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return [np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)]


def _slice_array(x: Indices, start_indices: Any, limit_indices: Any, strides: Any) -> list[Indices]:
    return [x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]]


def _pad_array(x: Indices, fill: Indices, padding_config: Any) -> list[Indices]:
    if any(min(low, high) < 0 or interior for low, high, interior in padding_config):
        raise UnsupportedProgramError("negative or interior padding")
    return [np.pad(x, [widths[:2] for widths in padding_config], constant_values=fill)]


def _reshape_array(x: Indices, new_sizes: Any, dimensions: Any, **_: Any) -> list[Indices]:
    return [(x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)]


def _reduce_axes(combine: Callable[[Array, Array], Array], x: Array, axes: Any, **_: Any) -> Array:
    result_shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return reduce(combine, list(jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *result_shape)))


def _compute_argmax(x: Array, axes: Any, index_dtype: Any) -> Array:
    maximum, *others = jnp.moveaxis(x, axes[0], 0)
    best_index = jnp.zeros(maximum.shape, index_dtype)
    for index, candidate in enumerate(others, 1):
        best_index = jnp.where(candidate > maximum, index, best_index)
        maximum = jnp.maximum(maximum, candidate)
    return best_index


def _compute_floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _compute_remainder(x: Array, y: Array) -> Array:
    quotient = lax.div(x, y)
    return x - y * (
        jnp.sign(quotient) * _compute_floor(jnp.abs(quotient)) if x.dtype == np.float32 else quotient
    )


def _compute_integer_power(x: Array, y: int) -> Array:
    power = reduce(jnp.multiply, [x] * abs(y), jnp.ones_like(x))
    return power if y >= 0 else 1 / power


_DATA_MOVEMENT: dict[str, Callable[..., Sequence[Indices]]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *parts, dimension: [np.concatenate(parts, dimension)],
    "pad": _pad_array,
    "reshape": _reshape_array,
    "rev": lambda x, dimensions: [np.flip(x, dimensions)],
    "slice": _slice_array,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: [x.squeeze(dimensions)],
    "stack": lambda *parts, axis: [np.stack(parts, axis)],
    "transpose": lambda x, permutation: [x.transpose(permutation)],
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    **dict.fromkeys(("copy", "optimization_barrier", "stop_gradient"), lambda *operands: operands),
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}
# Mosaic GPU lacks these, or has them only across threads.
_DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "add_any": jnp.add,
    "argmax": _compute_argmax,
    "ceil": lambda x: -_compute_floor(-x),
    "floor": _compute_floor,
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "rem": _compute_remainder,
    "reduce_and": partial(_reduce_axes, jnp.logical_and),
    "reduce_max": partial(_reduce_axes, jnp.maximum),
    "reduce_min": partial(_reduce_axes, jnp.minimum),
    "reduce_or": partial(_reduce_axes, jnp.logical_or),
    "reduce_sum": partial(_reduce_axes, jnp.add),
}
_ELEMENTWISE = {
    *("abs", "add", "clamp", "div", "max", "min", "mul", "neg", "round", "sign", "square", "sub"),
    *("atan2", "cos", "erf", "exp", "log", "logistic", "rsqrt", "sin", "sqrt", "tanh"),
    *("and", "convert_element_type", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n", "xor"),
}


class _Scope:
    """The values computed so far. Repeated operations, and products with 0 or 1, are eliminated."""

    def __init__(self, broadcast: Callable[[Any], Array], read_heap: Callable[[Array, int], Array] | None):
        self.broadcast, self.read_heap = broadcast, read_heap
        self.values: list[Any] = []  # operands, NumPy scalars and heap elements
        self.cache: dict[Any, int] = {}

    def add_value(self, value: Any) -> int:
        if len(self.values) >= MAX_VALUE_COUNT:
            raise UnsupportedProgramError(f"more than {MAX_VALUE_COUNT} scalar operations")
        self.values.append(value)
        return len(self.values) - 1

    def add_cached(self, key: Any, compute: Callable[[], Any]) -> int:
        """Return the index of the value for `key`, which `compute` creates at its first use."""
        if key not in self.cache:
            self.cache[key] = self.add_value(compute())
        return self.cache[key]

    def add_constant(self, value: np.generic) -> int:
        return self.add_cached((value.dtype, value.item()), lambda: value)

    def add_constants(self, array: Any, dtype: Any) -> Indices:
        array = np.asarray(array, dtype)
        return np.array([self.add_constant(value) for value in array.flat], int).reshape(array.shape)

    def add_heap_element(self, pointer: int, offset: int) -> int:
        return self.add_cached(("heap", pointer, offset), lambda: _HeapElement(pointer, offset))

    def add_argument(self, operands: Iterator[Operand], shape: Sequence[int]) -> Indices:
        if is_in_heap(shape):
            pointer = self.add_value(next(operands))
            indices = [self.add_heap_element(pointer, offset) for offset in range(math.prod(shape))]
        else:
            indices = [self.add_value(next(operands)) for _ in range(math.prod(shape))]
        return np.array(indices, int).reshape(shape)

    def is_constant(self, index: int, expected: float | None = None) -> bool:
        return isinstance(self.values[index], np.generic) and expected in (None, self.values[index])

    def get_vector(self, index: int) -> Array:
        """Return the value `index` as a vector. A constant or a deferred load is materialized once."""
        value = self.values[index]
        if isinstance(value, Array):
            return value

        def materialize_value() -> Array:
            if isinstance(value, _HeapElement):
                assert self.read_heap is not None
                return self.read_heap(self.get_vector(value.pointer), value.offset)
            return self.broadcast(value) if isinstance(value, np.generic) else value()

        return self.values[self.add_cached(("vector", index), materialize_value)]

    def get_pointer(self, array: Indices) -> int:
        """Return the pointer to `array`, which must be a whole heap array in its original order."""
        elements = [self.values[index] for index in array.flat]
        is_heap_array = all(isinstance(each, _HeapElement) for each in elements)
        if not is_heap_array or elements != [(elements[0].pointer, i) for i in range(len(elements))]:
            raise UnsupportedProgramError("a computed array that is indexed, or too large for registers")
        return elements[0].pointer

    def list_words(self, array: Indices) -> list[Array]:
        indices = [self.get_pointer(array)] if is_in_heap(array.shape) else array.flat
        return [self.get_vector(index) for index in indices]

    def evaluate_jaxpr(self, jaxpr: Any, arguments: Sequence[Indices]) -> list[Indices]:
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            if isinstance(array, jax.core.Tracer):
                raise UnsupportedProgramError("a traced array that the function closes over")
            variables[variable] = self.add_constants(array, variable.aval.dtype)

        def read_atom(atom: Any) -> Indices:
            dtype = atom.aval.dtype
            return self.add_constants(atom.val, dtype) if isinstance(atom, Literal) else variables[atom]

        for equation in jaxpr.eqns:
            results = self.apply_equation(equation, [read_atom(atom) for atom in equation.invars])
            variables.update(zip(equation.outvars, map(np.asarray, results), strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def apply_equation(self, equation: Any, operands: list[Indices]) -> Sequence[Indices]:
        """Return the results of one jaxpr equation, or raise `UnsupportedProgramError`."""
        name, params = equation.primitive.name, equation.params
        in_types = [atom.aval for atom in equation.invars]
        if any(each.aval.dtype not in DTYPES for each in equation.outvars):
            raise UnsupportedProgramError(f"{name} with a result of type {equation.outvars[0].aval.dtype}")
        if name in _DATA_MOVEMENT:
            return _DATA_MOVEMENT[name](*operands, **params)
        if name in _CALLS:
            return self.evaluate_jaxpr(params[_CALLS[name]], operands)
        if name in _DECOMPOSITIONS:
            return self.evaluate_jaxpr(
                jax.make_jaxpr(partial(_DECOMPOSITIONS[name], **params))(*in_types), operands
            )
        if name in _ELEMENTWISE and (name != "select_n" or in_types[0].dtype == bool):
            return [
                np.vectorize(partial(self.apply_elementwise, equation.primitive, params), [int])(*operands)
            ]
        if name == "iota":
            return [self.add_constants(np.indices(params["shape"])[params["dimension"]], params["dtype"])]
        if name == "gather":
            return [self.apply_gather(*operands, **params).reshape(equation.outvars[0].aval.shape)]
        if name == "scan" and not _has_scanned_arrays(equation):
            return self.apply_loop(params["jaxpr"], params["length"], operands)
        raise UnsupportedProgramError(f"the primitive {name}")

    def apply_elementwise(self, primitive: Any, params: dict[str, Any], *operands: int) -> int:
        """Return the index of `primitive` applied to the values `operands`, after constant folding."""
        name, first, last = primitive.name, operands[0], operands[-1]
        if name == "convert_element_type" and self.is_constant(first):
            return self.add_constant(self.values[first].astype(params["new_dtype"]))
        if name in ("add", "mul"):
            for operand, other_operand in (first, last), (last, first):
                if self.is_constant(operand, 0):
                    return other_operand if name == "add" else operand
                if name == "mul" and self.is_constant(operand, 1):
                    return other_operand
            operands = tuple(sorted(operands))
        if name == "sub" and self.is_constant(last, 0):
            return first
        if name == "div" and isinstance(self.values[last], np.float32) and self.values[last]:
            # XLA does the same, and a division is about ten instructions.
            reciprocal = self.add_constant(1 / self.values[last])
            return self.add_cached(
                (name, *operands), lambda: self.get_vector(first) * self.get_vector(reciprocal)
            )
        if name == "select_n":
            cases = [self.values[index] for index in operands[1:]]
            if self.is_constant(first):
                return operands[1 + int(self.values[first])]
            if all(isinstance(each, _HeapElement) for each in cases) and cases[0].offset == cases[1].offset:
                pointer = self.apply_elementwise(primitive, params, first, *(each.pointer for each in cases))
                return self.add_heap_element(pointer, cases[0].offset)

        def compute_vector() -> Array:
            vectors = [self.get_vector(index) for index in operands]
            if name == "convert_element_type":
                return self.convert_vector(vectors[0], params["new_dtype"])
            return primitive.bind(*vectors, **params)

        return self.add_cached((name, *operands, *params.items()), compute_vector)

    def convert_vector(self, vector: Array, dtype: np.dtype) -> Array:
        """Convert `vector` to `dtype`. Mosaic GPU has no conversion to or from bool."""
        if vector.dtype == dtype:
            return vector
        if dtype == np.bool_:
            return vector != 0
        if vector.dtype == np.bool_:
            return lax.select(vector, self.broadcast(dtype.type(1)), self.broadcast(dtype.type(0)))
        return vector.astype(dtype)

    def apply_gather(
        self, array: Indices, starts: Indices, dimension_numbers: Any, slice_sizes: Any, mode: Any, **_: Any
    ) -> Indices:
        """Read single elements of a heap array. Indices are clamped, so no read leaves the array."""
        indexed_axes = dimension_numbers.start_index_map
        is_pointwise = set(slice_sizes) == {1} and array.size == math.prod(np.take(array.shape, indexed_axes))
        if not is_pointwise or mode == lax.GatherScatterMode.FILL_OR_DROP:
            raise UnsupportedProgramError("a gather of slices, or with a fill value")
        base = self.get_pointer(array)

        def locate_element(start: Indices) -> int:
            pointer = self.get_vector(base)
            for axis, index in zip(indexed_axes, start, strict=True):
                if array.shape[axis] > 1:
                    clamped = jnp.clip(self.get_vector(index), 0, array.shape[axis] - 1)
                    pointer += clamped * math.prod(array.shape[axis + 1 :])
            return self.add_heap_element(self.add_value(pointer), 0)

        return np.array([locate_element(start) for start in starts.reshape(-1, len(indexed_axes))])

    def apply_loop(self, body: Any, length: int, operands: list[Indices]) -> list[Indices]:
        """Run a `fori_loop` with constant bounds."""
        constant_count = len(operands) - len(body.outvars)
        constants, initial_carry = operands[:constant_count], operands[constant_count:]
        outer_cache = self.cache

        def add_carry(vectors: list[Array]) -> list[Indices]:
            remaining = iter(vectors)
            return [self.add_argument(remaining, each.shape) for each in initial_carry]

        def list_carry(arrays: list[Indices]) -> list[Array]:
            return [vector for each in arrays for vector in self.list_words(each)]

        def run_iteration(_: Array, vectors: list[Array]) -> list[Array]:
            self.cache = dict(outer_cache)  # Values from the body are invalid after it.
            return list_carry(self.evaluate_jaxpr(body, [*constants, *add_carry(vectors)]))

        for array in constants:  # Load them once, and not in every iteration.
            if not is_in_heap(array.shape):
                self.list_words(array)
        final_carry = lax.fori_loop(0, length, run_iteration, list_carry(initial_carry))
        self.cache = outer_cache
        return add_carry(final_carry)


def _has_scanned_arrays(equation: Any) -> bool:
    """Return whether an operand or a result of a scan has a leading axis of iterations."""
    body = equation.params["jaxpr"]
    pairs = zip([*equation.invars, *equation.outvars], [*body.invars, *body.outvars], strict=True)
    return any(outer.aval.shape != inner.aval.shape for outer, inner in pairs)
