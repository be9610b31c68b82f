"""Action spaces."""

import math
from dataclasses import dataclass, field

import numpy as np

from mbtl_jax.envs.action_bounds import ActionBounds
from mbtl_jax.errors import InputError

INFINITY_THRESHOLD = 1e18  # a bound of at least this magnitude, such as the largest float32, is infinite


@dataclass(frozen=True)
class Discrete:
    """One integer in [0, count)."""

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", _parse_count(self.count))


@dataclass(frozen=True)
class MultiDiscrete:
    """A vector of integers, the i-th in [0, counts[i])."""

    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", tuple(map(_parse_count, self.counts)))
        if not self.counts:
            raise InputError("a MultiDiscrete needs at least one count")


@dataclass(frozen=True)
class Box:
    """A real vector between `low` and `high`. The environment only receives actions within the bounds."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    # Set by an adapter whose `step` rescales actions to each task's bounds. Policies carry it to deployment.
    bounds: ActionBounds | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        # Spaces are static arguments of compiled functions, so lists and arrays must become hashable.
        low, high = (tuple(map(_parse_bound, np.ravel(bounds))) for bounds in (self.low, self.high))
        if not low or len(low) != len(high) or not np.less(low, high).all():
            raise InputError(f"a Box needs each low below its high, not {list(low)} and {list(high)}")
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)


ActionSpace = Discrete | MultiDiscrete | Box


def get_action_shape(space: ActionSpace) -> tuple[int, ...]:
    """Return the shape of one action of `space`."""
    return np.shape(
        space.low if isinstance(space, Box) else space.counts if isinstance(space, MultiDiscrete) else 0
    )


def _parse_count(count: int) -> int:
    """Return `count` as an int, or raise `InputError` unless it is a positive integer."""
    if np.ndim(count) or not (count >= 1 and float(count).is_integer()):
        raise InputError(f"a discrete action needs an integer number of choices, at least 1, not {count}")
    return int(count)


def _parse_bound(bound: float) -> float:
    """Return `bound` as a float, which is infinite from `INFINITY_THRESHOLD` on."""
    return math.copysign(math.inf, bound) if abs(float(bound)) >= INFINITY_THRESHOLD else float(bound)
