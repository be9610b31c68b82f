"""The least-squares fit  value ~ b + left . min(D, 0) + right . max(D, 0),  where D = source - target.

Points are [d, n] arrays in grid steps. Sums run over one axis at a time, so no array has k x N x d entries.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.structure.rows import compute_nanmean, get_diagonal_entries

# Accelerators default to TF32 or bfloat16, which is too coarse for the selectors' linear algebra.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Slopes(NamedTuple):
    """Change in value per grid step. Values decrease on both sides where left > 0 and right < 0."""

    left: jax.Array  # [d] where the source coordinate is below the target's
    right: jax.Array  # [d] where it is above

    def predict_transfer(self, sources: jax.Array, targets: jax.Array) -> jax.Array:
        """Return [k, n] the change in value from each of `sources` [d, k] to each of `targets` [d, n]."""
        # Equal to signed . D + absolute . |D|, whose first term splits into a row and a column.
        signed, absolute = (self.right + self.left)[:, None] / 2, (self.right - self.left) / 2
        change = (signed * sources).sum(axis=0)[:, None] - (signed * targets).sum(axis=0)[None]
        for axis in range(len(sources)):
            change += absolute[axis] * jnp.abs(sources[axis][:, None] - targets[axis][None])
        return change


def compute_row_gram(steps: jax.Array, source: jax.Array, row: jax.Array) -> jax.Array:
    """Return [2d + 1, 2d + 1] the term of `row` [N] in the fit's Gram matrix. Later rows do not change it."""
    offsets = (steps[:, source, None] - steps) / _compute_extent(steps)[:, None]
    features = jnp.concatenate([jnp.minimum(offsets, 0), jnp.maximum(offsets, 0), jnp.ones_like(row)[None]])
    features = jnp.where(jnp.isnan(row)[None], 0, features)
    return matmul(features, features.T)


def fit_slopes(steps: jax.Array, sources: jax.Array, values: jax.Array, grams: jax.Array) -> Slopes:
    """Fit the slopes by least squares.

    Args:
        steps: [d, N] the contexts in grid steps.
        sources: [k] the source task of each row.
        values: [k, N] the values to fit. NaN entries are ignored.
        grams: [k, 2d + 1, 2d + 1] `compute_row_gram` of each row.

    Returns:
        The slopes, in units of `values` per grid step.
    """
    extent = _compute_extent(steps)
    # The intercept absorbs the mean. Subtracting it first leaves float32's precision to the slopes.
    centred = jnp.where(jnp.isnan(values), 0, values - compute_nanmean(values))
    source_steps = steps[:, sources]
    source_moments = (source_steps * centred.sum(axis=1)[None]).sum(axis=1)
    signed = source_moments - (steps * centred.sum(axis=0)[None]).sum(axis=1)
    absolute = jnp.stack(
        [(jnp.abs(x[:, None] - y[None]) * centred).sum() for x, y in zip(source_steps, steps, strict=True)]
    )
    moments = jnp.concatenate([(signed - absolute) / 2 / extent, (signed + absolute) / 2 / extent])
    inverse = jnp.linalg.pinv(grams.sum(axis=0), rtol=1e-6, hermitian=True)
    left, right = (inverse[:-1, :-1] * moments[None]).sum(axis=1).reshape(2, -1)
    return Slopes(left / extent, right / extent)


def fill_missing(steps: jax.Array, sources: jax.Array, values: jax.Array, slopes: Slopes) -> jax.Array:
    """Return `values` [k, N] with each NaN estimated from the rest of its row and `slopes`."""
    transfer = slopes.predict_transfer(steps[:, sources], steps)
    return jnp.where(
        jnp.isnan(values), compute_nanmean(values - transfer, axis=1)[:, None] + transfer, values
    )


def estimate_diagonal(steps: jax.Array, sources: jax.Array, values: jax.Array, slopes: Slopes) -> jax.Array:
    """Return [k] each row's value at its source, estimated where it is missing. NaN for an empty row."""
    diagonal = get_diagonal_entries(values, sources)
    return jax.lax.cond(
        (jnp.isnan(diagonal) & (sources >= 0)).any(),
        lambda: get_diagonal_entries(fill_missing(steps, sources, values, slopes), sources),
        lambda: diagonal,
    )


def _compute_extent(steps: jax.Array) -> jax.Array:
    """Return [d] each axis's length, or 1 if constant. Dividing by it keeps the fit well conditioned."""
    extent = steps.max(axis=1)
    return jnp.where(extent > 0, extent, 1)
