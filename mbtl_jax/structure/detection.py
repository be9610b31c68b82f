"""The two criteria for Mountain structure (Zhou, Cho and Wu, 2026)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mbtl_jax import compilation
from mbtl_jax.structure.rows import (
    cast_returns,
    check_rows,
    compute_nanmean,
    normalize_min_max,
    subtract_offset,
)
from mbtl_jax.structure.slopes import compute_row_gram, estimate_diagonal, fit_slopes
from mbtl_jax.tasks.contexts import compute_grid_steps

# A decrease along a full axis of less than this fraction of the returns' range is rounding error.
MIN_SLOPE = 1e-5


class Verdict(NamedTuple):
    """The result of Mountain detection and its evidence, in the units of the returns."""

    mountain: jax.Array  # [] bool: both criteria hold
    even_quality: jax.Array  # [] bool, criterion 1: quality_spread < transfer_spread
    falling_slopes: jax.Array  # [] bool, criterion 2: more than half of the varying axes are `falling`
    quality_spread: jax.Array  # [] std over sources of the centred return on the source task
    transfer_spread: jax.Array  # [] mean over sources of the std of their centred row
    left: jax.Array  # [d] slope per grid step where the source coordinate is below the target's
    right: jax.Array  # [d] slope where it is above
    falling: jax.Array  # [d] bool: left > 0 and right < 0
    varying: jax.Array  # [d] bool: the axis is not constant

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as Python scalars and lists, for JSON and for reports."""
        return {name: value.tolist() for name, value in self._asdict().items()}


def make_empty_verdict(axis_count: int) -> Verdict:
    """Return the placeholder for a round without detection: every field is False or zero."""
    false, zero, slopes, mask = (
        jnp.array(False),
        jnp.float32(0),
        jnp.zeros(axis_count, jnp.float32),
        jnp.zeros(axis_count, bool),
    )
    return Verdict(false, false, false, zero, zero, slopes, slopes, mask, mask)


def detect(contexts: ArrayLike, sources: ArrayLike, rows: ArrayLike) -> Verdict:
    """Test rows of a transfer matrix for Mountain structure.

    Args:
        contexts: [N, d] the contexts of all tasks.
        sources: [k] the source task of each row, or -1 to ignore the row. `arange(N)` for a full matrix.
        rows: [k, N] the returns. NaN entries are ignored.

    Returns:
        Whether each of the two criteria holds, with the spreads and slopes that decided it.

    >>> x = jnp.arange(9.0)
    >>> bool(detect(x[:, None], jnp.arange(9), -abs(x[:, None] - x[None])).mountain)
    True
    """
    steps = compute_grid_steps(contexts)
    check_rows(sources, rows, steps.shape[1])
    return _detect(steps, jnp.asarray(sources), subtract_offset(rows)[0])


@compilation.jit
def _detect(steps: jax.Array, sources: jax.Array, rows: jax.Array) -> Verdict:
    rows = jnp.where(sources[:, None] >= 0, cast_returns(rows), jnp.nan)
    return compute_verdict(
        steps, sources, rows, jax.lax.map(lambda pair: compute_row_gram(steps, *pair), (sources, rows))
    )


def compute_verdict(steps: jax.Array, sources: jax.Array, rows: jax.Array, grams: jax.Array) -> Verdict:
    """Return `detect`'s verdict from grid steps [d, N] and each row's `compute_row_gram` in `grams`."""
    scaled, span = normalize_min_max(rows)
    centred = scaled - compute_nanmean(scaled, axis=0)[None]
    slopes = fit_slopes(steps, sources, centred, grams)
    quality_spread = _compute_nanstd(estimate_diagonal(steps, sources, centred, slopes))
    transfer_spread = compute_nanmean(_compute_nanstd(centred))
    extent = steps.max(axis=1)
    varying = extent > 0
    falling = (slopes.left * extent > MIN_SLOPE) & (slopes.right * extent < -MIN_SLOPE)
    even_quality, falling_slopes = quality_spread < transfer_spread, 2 * falling.sum() > varying.sum()
    return Verdict(
        even_quality & falling_slopes,
        even_quality,
        falling_slopes,
        quality_spread * span,
        transfer_spread * span,
        slopes.left * span,
        slopes.right * span,
        falling,
        varying,
    )


def _compute_nanstd(values: jax.Array) -> jax.Array:
    """Return the population standard deviation along the last axis, ignoring NaN."""
    return jnp.sqrt(compute_nanmean((values - compute_nanmean(values, axis=-1)[..., None]) ** 2, axis=-1))
