"""Distances between tasks, and the nearest-neighbour search. For NumPy or JAX arrays; imports no JAX."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mbtl_jax.arrays import fori_loop

MAX_EXACT_SEARCH_TASKS = 1024  # with more tasks, the search is approximate
CURVE_COUNT, CURVE_WINDOW = 4, 24  # it then examines this many tasks in both directions on each Z-order curve
CURVE_BITS = 12  # the resolution of each coordinate on those curves
MAX_NEIGHBOURS = 32
MAX_AXES = 12  # with more, the axes share one offset, so that memory does not grow with their number
CATEGORY_STEPS = 2.1  # between categories: above 2, so that many categories displace no numeric neighbour


class Neighbours(NamedTuple):
    """The M nearest candidates of each of N tasks."""

    steps: Any  # [N, d] the tasks, in grid steps
    index: Any  # [N, M] task indices, nearest first
    mask: Any  # [N, M] bool: the candidates that count as neighbours
    offsets: Any  # [N, M, d] to each candidate; with more than `MAX_AXES` axes, [N, M, 1] the distance

    def compute_weighted_sum(self, weights: Any, values: Any) -> Any:
        """Return [N, K]: for each task, its neighbours' `values` [N, K] summed with `weights` [N, M]."""
        xp = values.__array_namespace__()

        def add_neighbour(rank: Any, total: Any) -> Any:
            # NumPy's `take` is several times faster than its indexing.
            return total + weights[:, rank, None] * xp.take(values, self.index[:, rank], axis=0, mode="clip")

        dtype = xp.result_type(weights, values)
        return fori_loop(xp, self.index.shape[1], add_neighbour, xp.zeros(values.shape, dtype))


def scale_to_unit_box(points: np.ndarray) -> np.ndarray:
    """Return `points` [N, d] as float32, scaled to [0, 1] first: in float32, 1e9 + 1 equals 1e9 + 2."""
    extent = np.ptp(points, axis=0)
    return ((points - points.min(axis=0)) / np.where(extent > 0, extent, 1)).astype(np.float32)


def convert_to_grid_steps(contexts: Any) -> Any:
    """Return [d, N] as `compute_grid_steps` does, for valid `contexts` [N, d] that float32 resolves."""
    xp, count = contexts.__array_namespace__(), len(contexts)
    shifted = (contexts - contexts.min(axis=0, keepdims=True)).T.astype(xp.float32)
    extent = shifted.max(axis=1, keepdims=True)
    unit_points = shifted / xp.where(extent > 0, extent, 1)
    # The tolerance merges levels that differ only by rounding, as 0.1 + 0.2 and 0.3 do.
    levels = 1 + (xp.diff(xp.sort(unit_points, axis=1), axis=1) > 3e-7).sum(axis=1, dtype=xp.float32)
    levels_per_axis = count ** (1 / xp.maximum((levels > 1).sum(dtype=xp.float32), 1))
    with np.errstate(over="ignore"):
        steps = unit_points * (xp.where(levels.prod() == count, levels, levels_per_axis) - 1)[:, None]
    # Near-integer steps are rounded, so that the ties on a grid break the same way in any units.
    return xp.where(xp.abs(steps - steps.round()) < 1e-3, steps.round(), steps)


def find_neighbours(steps: Any, categorical: Sequence[int] = ()) -> Neighbours:
    """Find the tasks within about two grid steps of each task, in O(N log N) time.

    Args:
        steps: [d, N] the tasks, in grid steps.
        categorical: The indices of the axes on which any two different values are equally far apart.

    Returns:
        The neighbours of each task.
    """
    xp, (axes, count) = steps.__array_namespace__(), steps.shape

    def iterate_offsets(indices: Any) -> Iterator[Any]:
        for axis, values in enumerate(steps):
            offsets = values[indices] - values[:, None]
            yield (offsets != 0).astype(xp.float32) * CATEGORY_STEPS if axis in categorical else offsets

    task_indices = xp.arange(count, dtype=xp.int32)
    candidates = (
        xp.broadcast_to(task_indices[None], (count, count))
        if count <= MAX_EXACT_SEARCH_TASKS
        else _find_curve_candidates(steps)
    )
    squared_distances = sum(offsets**2 for offsets in iterate_offsets(candidates))
    is_duplicate = xp.diff(candidates, axis=1, prepend=-1) == 0
    squared_distances = xp.where(
        is_duplicate | (candidates == task_indices[:, None]), xp.inf, squared_distances
    )
    order = xp.argsort(squared_distances, axis=1, stable=True)[
        :, : min(_count_neighbours(axes), MAX_NEIGHBOURS) + 1
    ]
    squared_distances = xp.take_along_axis(squared_distances, order, axis=1)
    # Candidates tied with the first excluded one are excluded too, so that the task order has no effect.
    varying_axis_count = (steps.max(axis=1) > 0).sum()
    limit = xp.take(
        squared_distances, xp.minimum(_count_neighbours(varying_axis_count), order.shape[1] - 1), axis=1
    )[:, None]
    mask = ((squared_distances < limit * 0.999) | (squared_distances <= squared_distances[:, :1] * 1.001)) & (
        squared_distances < xp.inf
    )
    index = xp.take_along_axis(candidates, order, axis=1)
    offsets = (
        list(iterate_offsets(index)) if axes <= MAX_AXES else [xp.sqrt(xp.where(mask, squared_distances, 0))]
    )
    return Neighbours(steps.T, index, mask, xp.stack(offsets, axis=2))


def _count_neighbours(axes: Any) -> Any:
    """Return the neighbourhood size for this many `axes`: on a grid, about the tasks within two steps."""
    return 2 * axes**2 + 4 * axes


def _find_curve_candidates(steps: Any) -> Any:
    """Return [N, candidates] sorted indices of the tasks near each task on shifted Z-order curves."""
    xp, (axes, count) = steps.__array_namespace__(), steps.shape
    unit_points, candidates = steps / xp.maximum(steps.max(), 1), []
    for shift in np.random.default_rng(0).random((CURVE_COUNT, axes, 1), np.float32):
        cells = ((unit_points + shift) * 2 ** (CURVE_BITS - 1)).astype(xp.int32)
        digits = [
            (axis >> bit) & 1 for bit in range(CURVE_BITS) for axis in cells
        ]  # the least significant first
        words = [digits[start : start + 30] for start in range(0, len(digits), 30)]
        order = xp.lexsort([sum(digit << position for position, digit in enumerate(word)) for word in words])
        window = xp.argsort(order)[:, None] + np.arange(-CURVE_WINDOW, CURVE_WINDOW + 1)[None]
        candidates.append(order.astype(xp.int32)[xp.clip(window, 0, count - 1)])
    return xp.sort(xp.concatenate(candidates, axis=1), axis=1)
