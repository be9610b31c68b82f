"""Routing of a context to a policy index, with one implementation for NumPy, JAX and ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mbtl_jax.tasks.neighbours import convert_to_grid_steps, scale_to_unit_box
from mbtl_jax.tasks.sets import Tasks

# Distances within this fraction of the minimum are tied. Otherwise rounding, which differs between
# backends, would decide at the midpoint between two tasks.
TIE_TOLERANCE = 1e-4
MAX_DISTANCE_COUNT = 2**16  # context-task pairs that `route_contexts` holds at once, to fit the CPU cache


@dataclass(frozen=True, eq=False)
class Router:
    """Routes a context to the policy of the nearest served task, by L1 distance in grid steps."""

    tasks: Tasks
    contexts: np.ndarray  # [M, d] of the served tasks, sorted so that a tie goes to the smallest context
    policy_indices: np.ndarray  # [M]
    axis_scales: np.ndarray  # [d] grid steps per unit, per unit of the logarithm, or between two categories

    @classmethod
    def create(cls, tasks: Tasks, policy_indices: np.ndarray) -> "Router":
        """Build the router for `policy_indices` [N], which are -1 for the tasks without a policy."""
        served = np.flatnonzero(policy_indices >= 0)
        served = served[np.lexsort(tasks.contexts[served].T[::-1])]
        return cls(tasks, tasks.contexts[served], policy_indices[served], _compute_axis_scales(tasks))

    @cached_property
    def requires_float64(self) -> bool:
        """Whether float32 merges two tasks that have different policies."""
        with np.errstate(over="ignore"):
            rounded = self.contexts.astype(np.float32)
        _, first_indices, inverse = np.unique(rounded, axis=0, return_index=True, return_inverse=True)
        representative_indices = first_indices[inverse.ravel()]
        # Contexts such as 0.1 + 0.2 and 0.3 are one task in any precision.
        is_distinct = ~np.isclose(
            self.contexts[representative_indices], self.contexts, rtol=1e-12, atol=0
        ).all(axis=1)
        has_other_policy = self.policy_indices[representative_indices] != self.policy_indices
        return bool((is_distinct & has_other_policy).any() or np.isinf(rounded).any())

    def route_contexts(self, contexts: np.ndarray) -> np.ndarray:
        """Return the policy index [N] of each of the valid `contexts` [N, d], in float64."""
        if not np.ptp(self.policy_indices):
            return np.full(len(contexts), self.policy_indices[0])
        chunk_size = max(MAX_DISTANCE_COUNT // len(self.contexts), 1)
        chunks = np.split(contexts, range(chunk_size, len(contexts), chunk_size))
        return np.concatenate(
            [self.compute_policy_index(np, list(chunk.T[:, :, None]), np.float64)[:, 0] for chunk in chunks]
        )

    def compute_policy_index(self, xp: Any, columns: Sequence[Any], dtype: Any) -> Any:
        """Return the policy index [..., 1] of each context, or -1 for an invalid context.

        Args:
            xp: The array namespace: NumPy, `jax.numpy` or an ONNX graph.
            columns: For each axis, the values [..., 1] of type `dtype`, in the user's units.
            dtype: The precision of the contexts, to which the tasks are rounded.
        """
        to_scalar, distances, is_valid = np.dtype(dtype).type, None, None
        axes = zip(self.tasks.names, columns, self.contexts.T, self.axis_scales.astype(dtype), strict=True)
        for name, value, levels, scale in axes:
            levels = levels.astype(dtype).reshape(*[1] * (value.ndim - 1), -1)
            if name in self.tasks.categories:
                last_index = to_scalar(len(self.tasks.categories[name]) - 1)
                is_in_domain = xp.equal(value, xp.round(xp.clip(value, to_scalar(0), last_index)))
                distance = xp.where(xp.equal(value, levels), to_scalar(0), scale)
            else:
                infimum = to_scalar(0 if name in self.tasks.log else -np.inf)
                is_in_domain = xp.logical_and(xp.greater(value, infimum), xp.less(value, to_scalar(np.inf)))
                # Clipping changes all distances equally, and keeps a large value from hiding other axes.
                value = xp.clip(value, levels.min(), levels.max())
                # The difference comes before the scaling, so that a large offset costs no precision.
                distance = (
                    xp.abs(xp.log(value / levels) if name in self.tasks.log else value - levels) * scale
                )
            distances = distance if distances is None else distances + distance
            is_valid = is_in_domain if is_valid is None else xp.logical_and(is_valid, is_in_domain)
        limit = xp.min(distances, axis=-1, keepdims=True) * to_scalar(1 + TIE_TOLERANCE)
        task_index = xp.argmax(xp.where(xp.less_equal(distances, limit), 1.0, 0.0), axis=-1, keepdims=True)
        return xp.where(is_valid, xp.take(self.policy_indices, task_index), -1)


def _compute_axis_scales(tasks: Tasks) -> np.ndarray:
    """Return [d] the factors that convert differences on each axis to grid steps, as selectors do."""
    coordinates = tasks.coordinates
    ranges = np.ptp(coordinates, axis=0)
    step_counts = convert_to_grid_steps(scale_to_unit_box(coordinates)).max(axis=1)
    scales = np.zeros(len(tasks.names))
    for (axis, category), steps, extent in zip(tasks.coordinate_axes, step_counts, ranges, strict=True):
        if extent > 0:  # Two categories differ in two one-hot coordinates.
            scales[axis] = float(steps) / extent * (1 if category is None else 2)
    return scales
