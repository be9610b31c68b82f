"""Running means and variances, for the normalization of observations and rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

CLIP_BOUND = 10.0  # in standard deviations
MIN_RELATIVE_STD = 2.0**-22  # a smaller std / |mean| is within the last two bits of a float32


class Moments(NamedTuple):
    """Running statistics. The field names are keys of policy and train state files."""

    seen: Array  # [] the sample count
    mean: Array  # [features]
    variance: Array  # [features]


class Scaler(NamedTuple):
    """The constants of `clip((x - mean) * inverse_std, -bound, bound)`."""

    mean: Array  # [features]
    inverse_std: Array  # [features]
    bound: Array  # []


def init_moments(feature_count: int) -> Moments:
    """Return the moments of zero samples."""
    mean, variance = jnp.zeros(feature_count, jnp.float32), jnp.zeros(feature_count, jnp.float32)
    return Moments(jnp.float32(0), mean, variance)


def update_moments(moments: Moments, values: Array, weights: Array) -> Moments:
    """Add `values` [features, samples] with `weights` [samples] of 0 or 1, by Chan's pairwise update."""
    batch_count = jnp.sum(weights)
    normalized_weights = weights[None] / jnp.maximum(batch_count, 1)
    # Differences from a nearby origin are exact in float32, so a large mean adds no error to the variance.
    origin = jnp.where(moments.seen > 0, moments.mean, jnp.take(values, jnp.argmax(weights), axis=1))
    offsets = values - origin[:, None]
    shift = jnp.sum(offsets * normalized_weights, axis=1)
    variance = jnp.sum((offsets - shift[:, None]) ** 2 * normalized_weights, axis=1)
    total_count = moments.seen + batch_count
    fraction = batch_count / jnp.maximum(total_count, 1)
    variance = (1 - fraction) * moments.variance + fraction * variance + fraction * (1 - fraction) * shift**2
    return Moments(total_count, origin + fraction * shift, variance)


def compute_inverse_std(moments: Moments) -> Array:
    """Return [features] the reciprocal standard deviation, or 1 for a constant feature.

    A context feature is constant in training and differs on other tasks. Dividing that difference by a
    rounding error would saturate the network.
    """
    std = jnp.sqrt(moments.variance)
    return 1 / jnp.where(std > MIN_RELATIVE_STD * jnp.abs(moments.mean) + 1e-12, std, 1)


def make_scaler(moments: Moments) -> Scaler:
    """Return the scaler that standardizes by `moments`. For zero samples it is the identity."""
    inverse_std = compute_inverse_std(moments)
    return Scaler(moments.mean, inverse_std, jnp.where(moments.seen > 0, jnp.float32(CLIP_BOUND), jnp.inf))


def apply_scaler(scaler: Scaler, values: Array) -> Array:
    """Center, scale and clip `values` [features, ...]."""
    mean, inverse_std, bound = (array.reshape(-1, *[1] * (values.ndim - 1)) for array in scaler)
    return jnp.clip((values - mean) * inverse_std, -bound, bound)


def standardize(moments: Moments, values: Array) -> Array:
    """Center, scale and clip `values` [features, ...] by `moments`."""
    return apply_scaler(make_scaler(moments), values)
