"""Action distributions: categorical for discrete spaces, diagonal Gaussian for boxes.

The actor's outputs (logits or means), noise and samples have their components on the first axis. A sample is
float32 with one row per component: a category index, or a real for which -1 and 1 are the box's bounds.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete, MultiDiscrete


def get_output_size(space: ActionSpace) -> int:
    """Return the number of actor outputs: one mean per component of a box, or one logit per category."""
    return len(space.low) if isinstance(space, Box) else sum(_get_category_counts(space))


def draw_noise(space: ActionSpace, key: Array, shape: tuple[int, ...]) -> Array:
    """Draw standard normal noise for a box, and Gumbel noise for a discrete space."""
    return (jax.random.normal if isinstance(space, Box) else jax.random.gumbel)(key, shape, jnp.float32)


def add_noise(space: ActionSpace, outputs: Array, log_std: Array, noise: Array) -> Array:
    """Perturb `outputs` with `noise` from `draw_noise`, so that `compute_mode` of the result is a sample."""
    return outputs + (_as_column(jnp.exp(log_std), outputs) * noise if isinstance(space, Box) else noise)


def compute_mode(space: ActionSpace, outputs: Array) -> Array:
    """Return the most probable sample."""
    if isinstance(space, Box):
        return outputs
    return jnp.stack([_compute_argmax(logits) for logits in _split_logits(space, outputs)])


def to_action(space: ActionSpace, sample: Array) -> Array:
    """Convert `sample` to the environment's action: int32 indices, or reals scaled and clipped to the box."""
    if isinstance(space, Discrete):
        return sample[0].astype(jnp.int32)
    if isinstance(space, MultiDiscrete):
        return sample.astype(jnp.int32)
    low, high = np.array([space.low, space.high], np.float32)
    center, radius = compute_box_scale(space)
    scaled = _as_column(center, sample) + _as_column(radius, sample) * sample
    return jnp.clip(scaled, _as_column(low, sample), _as_column(high, sample))


def make_neutral_action(space: ActionSpace, batch_shape: tuple[int, ...]) -> Array:
    """Return the actions [..., *batch_shape] for all-zero outputs: the center of a box, or category 0."""
    outputs = jnp.zeros((get_output_size(space), *batch_shape), jnp.float32)
    return to_action(space, compute_mode(space, outputs))


def compute_box_scale(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and half-range of each component; 0 and 1 for one with an infinite bound."""
    low, high = np.array([space.low, space.high], np.float32)
    is_bounded = np.isfinite(low) & np.isfinite(high)
    low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
    return (high + low) / 2, (high - low) / 2


def compute_log_prob_and_entropy(
    space: ActionSpace, outputs: Array, log_std: Array, sample: Array
) -> tuple[Array, Array]:
    """Return the log-probability of `sample` and the distribution's entropy, both summed over components."""
    if isinstance(space, Box):
        z_score = (sample - outputs) * _as_column(jnp.exp(-log_std), outputs)
        log_normalizer = jnp.sum(log_std + 0.5 * math.log(2 * math.pi))
        return -0.5 * jnp.sum(z_score**2, axis=0) - log_normalizer, log_normalizer + 0.5 * len(log_std)
    log_prob = entropy = jnp.float32(0)
    for logits, index in zip(_split_logits(space, outputs), sample, strict=True):
        log_probs = jax.nn.log_softmax(logits, axis=0)
        # A mask, because the gradient of a gather is a scatter, which is slow on every backend.
        one_hot = _as_column(np.arange(len(logits), dtype=np.float32), logits) == index[None]
        log_prob += jnp.sum(jnp.where(one_hot, log_probs, 0), axis=0)
        entropy -= jnp.sum(jnp.exp(log_probs) * log_probs, axis=0)
    return log_prob, entropy


def _get_category_counts(space: Discrete | MultiDiscrete) -> tuple[int, ...]:
    return (space.count,) if isinstance(space, Discrete) else space.counts


def _split_logits(space: Discrete | MultiDiscrete, outputs: Array) -> list[Array]:
    return jnp.split(outputs, np.cumsum(_get_category_counts(space))[:-1])


def _compute_argmax(logits: Array) -> Array:
    # A comparison fuses with the simulator's step, whereas a reduction is a separate kernel.
    index = logits[1] > logits[0] if len(logits) == 2 else jnp.argmax(logits, axis=0)
    return index.astype(jnp.float32)


def _as_column(values: Array | np.ndarray, reference: Array) -> Array | np.ndarray:
    """Reshape `values` [components] to broadcast against `reference` [components, ...]."""
    return values.reshape(-1, *[1] * (reference.ndim - 1))
