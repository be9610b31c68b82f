"""The scalarizer against JAX's own evaluation of the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mbtl_jax.kernels import lanes
from mbtl_jax.kernels.dispatch import UnsupportedProgramError
from mbtl_jax.kernels.scalarize import evaluate_program, trace_program


def evaluate_elements(function, *arrays):
    operands = [jnp.asarray(value) for array in arrays for value in array.flat]
    return evaluate_program(trace_program(function, *arrays), operands, jnp.asarray)


def run_loop(x, y):
    def step(index, carry):
        return carry[1] * (x - y), jnp.maximum(carry[0], y) + index

    first, second = jax.lax.fori_loop(0, 3, step, (jnp.zeros_like(x), x))
    return jnp.concatenate([first, second, x - y])  # which the loop's body has computed too


FUNCTIONS = {
    "arithmetic": lambda x, y: (x - y) * (y - x) + x / y - y / x + x / 3,
    "identities": lambda x, y: (
        (np.float32([0, 1, 2]) - x) * np.float32([1, 0, 3]) + y - np.float32([0, 0, 1])
    ),
    "broadcasts": lambda x, y: jnp.where(x[:, None] > y[::2], x[:, None] ** 2, 1) + x[:, None] ** -3,
    "movement": lambda x, y: jnp.pad(
        jnp.stack([x[::-1], y]).T.reshape(2, 3), [(1, 0), (0, 2)], constant_values=5
    ),
    "unstack": lambda x, y: sum(2 * x) * jnp.split(y, [1])[1],
    "reductions": lambda x, y: jnp.outer(x, y).max(axis=0) + jnp.outer(y, x).sum(axis=1) + (x > y).any(),
    "rounding": lambda x, y: jnp.floor(3 * x) + jnp.ceil(3 * y) + (5 * x).astype(jnp.int32) + jnp.arange(3),
    "remainder": lambda x, y: (5 * x) % y + jnp.int32(9 * x) % 4,
    "argmax": lambda x, y: jnp.stack([x, y, -x, x]).argmax(axis=0) + jnp.isfinite(x / (x > y)),
    "gradient": jax.grad(lambda x, y: (jax.nn.log_softmax(x) * y).sum()),
    "loop": run_loop,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elements_match_arrays(name):
    for x, y in np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32):
        expected = jnp.ravel(FUNCTIONS[name](jnp.asarray(x), jnp.asarray(y)))
        np.testing.assert_allclose(evaluate_elements(FUNCTIONS[name], x, y), expected, rtol=1e-5, atol=1e-6)


def test_sparse_constants_and_repeated_operations_are_eliminated():
    weights, x = np.float32([2, 0, 1]), np.ones(3, np.float32)
    program = trace_program(lambda x: sum(weights * x) + sum(x * weights), x)
    jaxpr = jax.make_jaxpr(lambda *operands: evaluate_program(program, operands, jnp.asarray))(*x)
    names = [equation.primitive.name for equation in jaxpr.eqns]
    assert [name for name in names if name in ("add", "mul")] == ["mul", "add", "add"]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "sort"),
        (lambda x: x + jax.random.uniform(jax.random.key(0)), "random|key"),
        (lambda x: jax.lax.scan(lambda total, each: (total + each, None), 0.0, x)[0], "scan"),
        (lambda x: x[jnp.int32(x)], "indexed"),
        (lambda x: jnp.tile(x, 30) + 1, "tile|too large"),
    ],
)
def test_unsupported_program_error_names_cause(function, cause):
    with pytest.raises(UnsupportedProgramError, match=cause):
        evaluate_elements(function, np.ones(3, np.float32))


def test_heap_arrays_are_selected_indexed_and_returned_under_nested_vmap():
    def read_table(tables, others, index, use_other):
        selected = jnp.where(use_other, others, tables)
        return selected, selected[jnp.clip(index, 0, 99), jnp.arange(len(index))] + selected[7], ~use_other

    rng, env_count = np.random.default_rng(0), 130
    tables, others = rng.normal(size=(2, 100, env_count)).astype(np.float32)
    indices, use_other = rng.integers(-5, 105, (2, env_count), np.int32), rng.random((2, env_count)) < 0.5

    def map_twice(function):
        inner = jax.vmap(function, (None, None, 0, None))
        return jax.jit(jax.vmap(inner, (None, None, None, 0)))(tables, others, indices, use_other)

    actual = map_twice(lambda *args: lanes.map_envs(read_table, *args))
    jax.tree.map(np.testing.assert_array_equal, actual, map_twice(read_table))
