"""The `jax.jit` wrapper that applies compiler options."""

import jax
import numpy as np
import pytest

from mbtl_jax import compilation


@pytest.mark.usefixtures("optimised")
def test_jit_with_options_nests_in_other_transformations():
    double, x = compilation.jit(lambda x: 2 * x), np.float32([1, 2])
    assert compilation.get_compiler_options()
    nested = jax.jit(double)(x), jax.jit(lambda: double(x))(), jax.vmap(double)(x)
    np.testing.assert_array_equal([double(x), *nested], [[2, 4]] * 4)


def test_options_are_empty_if_optimizations_are_disabled():
    assert jax.config.read("jax_disable_most_optimizations") and not compilation.get_compiler_options()
