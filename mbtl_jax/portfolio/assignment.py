"""Assignment of a policy to each target task, shared by studies, replays and comparisons.

Higher returns are better, and NaN is a missing return. Only `assign` imports JAX, when it is called, so that
a study can be read without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.tasks.contexts import compute_grid_steps
from mbtl_jax.tasks.neighbours import find_neighbours

if TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike


def assign(
    contexts: ArrayLike, rows: ArrayLike, *, episodes: ArrayLike | None = None, minimise: bool = False
) -> jax.Array:
    """Assign each task the policy with the best smoothed return. Compatible with `jax.jit` and `jax.vmap`.

    The maximum of a noisy column has a selection bias, so each row is first smoothed over neighbouring tasks
    in proportion to its estimated noise. Noise-free rows are unchanged, and a dominated row is never
    assigned.

    Args:
        contexts: [N, d] the tasks.
        rows: [K, N] each policy's return on each task. NaN is a missing entry, which is estimated from its
            neighbours. A return of -inf, or a cost of +inf, is a failure and is never assigned.
        episodes: [K, N] each entry's episode count, if the counts differ. It is 0 for a missing entry: NaN
            with a positive count is a failure.
        minimise: Whether `rows` contains costs.

    Returns:
        [N] int32 row indices; -1 for a task without an eligible row.

    >>> x = np.linspace(0, 1, 6)
    >>> assign(x[:, None], [-x, [-1, -0.8, np.nan, np.nan, -0.2, 0]]).tolist()
    [0, 0, 0, 1, 1, 1]
    """
    import jax.numpy as jnp

    from mbtl_jax.structure.rows import split_float32

    steps = compute_grid_steps(contexts)
    shape, task_count = np.shape(rows), steps.shape[1]
    if len(shape) != 2 or shape[1] != task_count or 0 in shape:
        raise InputError(f"rows for {task_count} tasks must have shape [k, {task_count}], not {list(shape)}")
    if episodes is not None and np.shape(episodes) != shape:
        raise InputError(
            f"episodes must have the shape of rows, {list(shape)}, not {list(np.shape(episodes))}"
        )
    returns, rounding_errors = split_float32(rows)
    episode_counts = jnp.asarray(jnp.isfinite(returns) if episodes is None else episodes, jnp.float32)
    return _get_jitted_assign()(steps, returns, rounding_errors, episode_counts, minimise)


@cache
def _get_jitted_assign() -> Callable[..., jax.Array]:
    from mbtl_jax import compilation

    return compilation.jit(_assign)


def _assign(
    steps: jax.Array, rows: jax.Array, rounding_errors: jax.Array, episodes: jax.Array, minimise: bool
) -> jax.Array:
    """Return `assign` for validated float32 `rows`, whose exact values are `rows + rounding_errors`."""
    import jax.numpy as jnp

    sign = jnp.where(minimise, -1, 1).astype(jnp.float32)
    rows, rounding_errors = sign * rows, sign * rounding_errors
    # Relative to the best return, float32 keeps the differences that decide the assignment.
    best_return = jnp.nan_to_num(rows.max(where=jnp.isfinite(rows), initial=-jnp.inf), neginf=0)
    estimates = smooth_returns(find_neighbours(steps), rows - best_return + rounding_errors, episodes).mean
    return jnp.nanargmax(estimates, axis=0).astype(jnp.int32)


def compute_best_policy_indices(
    rows: np.ndarray, sources: Iterable[int], scaled_contexts: np.ndarray
) -> np.ndarray:
    """Return the best policy for each target after each round, without smoothing.

    A tie goes to the nearest source: where returns saturate, it is the most likely to stay at the maximum.

    Args:
        rows: [k, N] the policies' returns, in training order.
        sources: Each policy's training task. An index of N or more denotes a generalist.
        scaled_contexts: [N, d] the tasks, in the units in which distances are measured.

    Returns:
        [k, N] entry [i, y] is the best of rows 0 to i on target y; -1 if none of them has a return there.
    """
    task_count = len(scaled_contexts)
    indices_by_round, best_indices = np.empty(rows.shape, int), np.full(task_count, -1)
    best_returns, best_distances = np.full(task_count, -np.inf), np.full(task_count, np.inf)
    for index, (source, row) in enumerate(zip(sources, rows, strict=True)):
        distances = compute_source_distances(scaled_contexts, source)
        is_better = (row > best_returns) | ((row == best_returns) & (distances < best_distances))
        best_returns[is_better], best_distances[is_better] = row[is_better], distances[is_better]
        best_indices[is_better] = index
        indices_by_round[index] = best_indices
    return indices_by_round


def compute_source_distances(scaled_contexts: np.ndarray, source: int) -> np.ndarray:
    """Return [N] the L1 distance from task `source` to each of `scaled_contexts` [N, d].

    A `source` of N or more denotes a generalist. It is trained on every task, so its distances are 0.
    """
    if source >= len(scaled_contexts):
        return np.zeros(len(scaled_contexts))
    return np.abs(scaled_contexts - scaled_contexts[source]).sum(axis=1)


def gather_assigned_entries(rows: np.ndarray, policy_indices: np.ndarray) -> np.ndarray:
    """Return each target's entry under its assigned policy.

    Args:
        rows: [K, N] one value per policy and target, such as the held-out returns.
        policy_indices: [k, N] as from `compute_best_policy_indices`, possibly for other rows.

    Returns:
        [k, N] `rows[policy_indices[i, y], y]`; NaN where the index is -1.
    """
    return np.where(policy_indices >= 0, np.take_along_axis(rows, policy_indices, axis=0), np.nan)
