"""Masked reductions and a loop that accept NumPy or JAX arrays. NumPy inputs do not import JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

MIN_DENOMINATOR = 1e-20


def compute_mean(values: Any, weights: Any, axis: int) -> Any:
    """Compute a weighted mean.

    Args:
        values: The array to reduce. Entries of weight 0 are ignored, even if they are NaN.
        weights: Non-negative weights or a boolean mask, broadcastable to `values`.
        axis: The axis to reduce.

    Returns:
        The mean, with `axis` kept at length 1. It is 0 where all weights are 0.
    """
    xp = values.__array_namespace__()
    total = xp.maximum(weights.sum(axis=axis, keepdims=True, dtype=xp.float32), MIN_DENOMINATOR)
    return xp.where(weights > 0, weights * values, 0).sum(axis=axis, keepdims=True) / total


def compute_quantile(values: Any, mask: Any, quantile: float) -> Any:
    """Compute a masked quantile along axis 0, rounding its rank down.

    Args:
        values: The array to reduce.
        mask: True for the entries of `values` to include.
        quantile: A fraction between 0 and 1.

    Returns:
        The quantile, with axis 0 kept at length 1. It is inf where `mask` selects no entry.
    """
    xp = values.__array_namespace__()
    last_rank = xp.maximum(mask.sum(axis=0, keepdims=True, dtype=xp.float32) - 1, 0)
    sorted_values = xp.sort(xp.where(mask, values, xp.inf), axis=0)
    return xp.take_along_axis(sorted_values, (quantile * last_rank).astype(xp.int32), axis=0)


def fori_loop[T](xp: Any, count: Any, step: Callable[[Any, T], T], state: T) -> T:
    """Run `jax.lax.fori_loop` from 0, or the equivalent Python loop for NumPy.

    Args:
        xp: The array namespace, `numpy` or `jax.numpy`.
        count: The number of iterations.
        step: Maps (iteration, state) to the next state. Under JAX it is compiled once.
        state: The initial state.

    Returns:
        The final state.
    """
    if xp is np:
        for iteration in range(count):
            state = step(iteration, state)
        return state
    import jax

    return jax.lax.fori_loop(0, count, step, state)


def einsum(subscripts: str, *operands: Any) -> Any:
    """Return `einsum` in full precision. By default an accelerator would round the operands to TF32."""
    xp = operands[0].__array_namespace__()
    return xp.einsum(subscripts, *operands, **({"optimize": True} if xp is np else {"precision": "highest"}))


def compute_running_max(rows: Any) -> Any:
    """Return [k, N] the cumulative maximum of `rows` [k, N] along axis 0, ignoring NaN and -inf.

    An entry is NaN until its column has a value.
    """
    xp = rows.__array_namespace__()
    maxima = xp.maximum.accumulate(xp.where(xp.isnan(rows), -xp.inf, rows), axis=0)
    return xp.where(maxima > -xp.inf, maxima, xp.nan)


def compute_weighted_row_means(rows: Any, weights: Any = None, fill_value: Any = float("nan")) -> Any:
    """Return [k] the mean of each of `rows` [k, N] with `weights` [N].

    NaN entries count as `fill_value`. If that is NaN too, the mean is over the other entries.
    """
    xp = rows.__array_namespace__()
    rows = xp.where(xp.isnan(rows), fill_value, rows)
    weights = xp.where(xp.isnan(rows), 0, 1 if weights is None else weights[None])
    total = weights.sum(axis=1)
    return xp.where(weights > 0, weights * rows, 0).sum(axis=1) / xp.where(total > 0, total, xp.nan)
