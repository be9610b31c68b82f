"""The terrain: heights at evenly spaced points, joined by straight edges."""

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.walker.robot import Vector
from mbtl_jax.kernels import dispatch

POINT_COUNT = 200
SPACING = 14 / 30  # m
BASE_HEIGHT = 10 / 3  # m
START_PAD_POINTS = 20  # the first points, which are at `BASE_HEIGHT`
FINISH_X = 190 * SPACING  # m
_GPU_UNROLL = 6

type _Carry = tuple[Array, Array, Array]


def generate_heights(key: Array, scale: Array) -> Array:
    """Sample a terrain. Its slope is a damped random walk, biased toward `BASE_HEIGHT`, with flat edges.

    Args:
        key: The random key.
        scale: The context's `scale`, which divides the slope's noise.

    Returns:
        [POINT_COUNT] heights.
    """

    def generate_point(carry: _Carry, uniform: Array) -> tuple[_Carry, Array]:
        height, rise, points_until_flat = carry
        is_flat = points_until_flat == 0
        rise = jnp.where(
            is_flat, rise, 0.8 * rise + 0.01 * jnp.sign(BASE_HEIGHT - height) + (2 * uniform - 1) / scale
        )
        height = jnp.where(is_flat, height, height + rise)
        # A flat edge needs no noise, so its sample sets the distance to the next one: 5 to 9 points.
        points_until_flat = jnp.where(is_flat, 4 + jnp.floor(5 * uniform), points_until_flat - 1)
        return (height, rise, points_until_flat), height

    start_pad = jnp.full(START_PAD_POINTS, BASE_HEIGHT, jnp.float32)
    uniforms = jax.random.uniform(key, [POINT_COUNT - START_PAD_POINTS], jnp.float32)
    # When a rollout is one GPU kernel, this loop's kernel launches would otherwise dominate an update.
    unroll = _GPU_UNROLL if dispatch.is_available() else 1
    initial_carry = start_pad[0], jnp.float32(0), jnp.float32(0)
    _, heights = jax.lax.scan(generate_point, initial_carry, uniforms, unroll=unroll)
    return jnp.concatenate([start_pad, heights])


def get_edge_index(x: Array) -> Array:
    """Return the index of the edge at horizontal position `x`, which is also that of its left point."""
    return jnp.floor(x / SPACING).astype(jnp.int32)


def get_heights(heights: Array, index: Array) -> Array:
    """Gather from `heights` [envs, POINT_COUNT] at `index` [..., envs], clipped to the valid range."""
    env_indices = jnp.arange(len(heights), dtype=jnp.int32)
    return heights.at[env_indices, jnp.clip(index, 0, POINT_COUNT - 1)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def compute_clearance(heights: Array, point: Vector) -> tuple[Array, Vector]:
    """Return the signed distance from each `point` [..., envs] to the edge below it, and its unit normal."""
    index = get_edge_index(point.x)
    left_height = get_heights(heights, index)
    slope = (get_heights(heights, index + 1) - left_height) / SPACING
    normal_y = jax.lax.rsqrt(1 + slope**2)
    vertical_gap = point.y - left_height - slope * (point.x - index.astype(jnp.float32) * SPACING)
    return vertical_gap * normal_y, Vector(-slope * normal_y, normal_y)
