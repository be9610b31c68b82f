"""Environments that can be animated, because they map a state to a side view."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from mbtl_jax.envs.base import Context, Environment, State


class Sketch(NamedTuple):
    """A side view, as (forward, up) points in metres."""

    parts: Array  # [parts, points, 2], each drawn as its convex hull. The camera follows the first.
    radii: Array  # [parts], by which each hull is thickened
    ground: Array  # [points, 2], from left to right
    rays: Array  # [rays, 2 ends, 2]


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawableEnvironment(Environment):
    """A single-agent `Environment` that `animate` can render.

    Attributes:
        sketch: `(state, context) -> Sketch`.
        step_seconds: The simulated duration of one step.
    """

    sketch: Callable[[State, Context], Sketch]
    step_seconds: float
