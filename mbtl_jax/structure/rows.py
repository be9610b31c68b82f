"""Operations on the observed rows of a transfer matrix, in which NaN marks a missing entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mbtl_jax.errors import InputError


def cast_returns(values: ArrayLike) -> jax.Array:
    """Return `values` as float32, with NaN in every non-finite entry."""
    returns = jnp.asarray(values, jnp.float32)
    return jnp.where(jnp.isfinite(returns), returns, jnp.nan)


def is_rounding_significant(error: Any, value_range: Any) -> Any:
    """Return whether a rounding `error` distorts returns that span `value_range`.

    If the returns are all equal so far, only an `error` above 1e-3 counts.
    """
    return (error > value_range / 4096) & ((value_range > 0) | (error > 1e-3))


def split_float32(values: Any) -> tuple[Any, Any]:
    """Return `values` rounded to float32, and the rounding residue. NumPy arrays stay on the host."""
    xp: Any = jnp if isinstance(values, jax.Array) else np
    values = xp.asarray(values, None if xp is jnp else np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
        residue = xp.where(xp.isfinite(rounded), values - rounded.astype(values.dtype), 0)
        return rounded, residue.astype(np.float32)


def subtract_offset(values: Any) -> tuple[Any, Any]:
    """Return `values - offset` in at most 32 bits, and `offset`.

    The offset is the maximum of `values` if float32 would lose their differences, and 0 otherwise.
    """
    dtype = getattr(values, "dtype", np.dtype(float))
    if dtype.itemsize <= 4 and dtype.kind not in "iu":
        return values, np.float32(0)
    return _subtract_offset(*split_float32(values))


@jax.jit
def _subtract_offset(rounded: jax.Array, residue: jax.Array) -> tuple[jax.Array, jax.Array]:
    rounded = cast_returns(rounded)
    high, low = jnp.nanmax(rounded), jnp.nanmin(rounded)
    offset = jnp.where(is_rounding_significant(jnp.abs(residue).max(), high - low), high, 0)
    return rounded - offset + residue, offset


def compute_nanmean(values: jax.Array, axis: int | None = None) -> jax.Array:
    """Return the mean along `axis` of the entries that are not NaN, or NaN if there are none."""
    observed_mask = ~jnp.isnan(values)
    return jnp.where(observed_mask, values, 0).sum(axis) / observed_mask.sum(axis, dtype=values.dtype)


def normalize_min_max(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `rows` scaled to [0, 1] by their range, and that range (1 if all entries are equal)."""
    observed_mask = ~jnp.isnan(rows)
    low, high = jnp.where(observed_mask, rows, jnp.inf).min(), jnp.where(observed_mask, rows, -jnp.inf).max()
    span = jnp.where(high > low, high - low, 1)
    return (rows - low) / span, span


def get_diagonal_entries(rows: jax.Array, sources: jax.Array) -> jax.Array:
    """Return [k] the entry of each of `rows` [k, N] at its source in `sources` [k]."""
    return rows[jnp.arange(len(rows)), sources]


def check_rows(sources: ArrayLike, rows: ArrayLike, task_count: int) -> None:
    """Raise `InputError` unless `rows` is [k, task_count] and `sources` [k] holds task indices or -1."""
    shape = np.shape(rows)
    if len(shape) != 2 or shape[1] != task_count or 0 in shape:
        raise InputError(f"rows for {task_count} tasks must have shape [k, {task_count}], not {list(shape)}")
    if np.shape(sources) != shape[:1]:
        raise InputError(f"{shape[0]} rows need {shape[0]} sources, not shape {list(np.shape(sources))}")
    if not isinstance(sources, jax.core.Tracer):
        indices = np.asarray(sources)
        if indices.dtype.kind not in "iu" or indices.min() < -1 or indices.max() >= task_count:
            raise InputError(
                f"sources must be task indices from 0 to {task_count - 1}, or -1 for an unused row"
            )
