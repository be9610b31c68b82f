"""Searches over candidates and targets, in time and memory that grow linearly with a large N."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.selection.history import History, compute_l1_distances
from mbtl_jax.structure.slopes import Slopes, matmul


class SearchLimits(NamedTuple):
    """The sizes of `search_candidates`."""

    max_exact_tasks: int  # up to this N, every candidate is evaluated on every target
    sample_size: int  # above it, every candidate is evaluated on this many sampled targets,
    shortlist_size: int  # and this many of the best candidates on all targets


IMPROVEMENT_LIMITS = SearchLimits(max_exact_tasks=4096, sample_size=1024, shortlist_size=1024)


def compute_block_size(item_count: int, target_count: int) -> int:
    """Return how many of `item_count` items to process at once if each spans `target_count` targets."""
    # A CPU is fastest on blocks that stay in its cache, an accelerator on few launches.
    block_entries = 2**18 if jax.default_backend() == "cpu" else 2**24
    block_count = -(-item_count // max(block_entries // target_count, 64))
    return -(-item_count // block_count)


def add_fusion_barrier(sums: jax.Array) -> jax.Array:
    """Return `sums` over pairs of tasks, and keep their computation in a separate kernel.

    XLA's GPU compiler would fuse them with the following argmax into one block, and never finish.
    """
    return jax.lax.optimization_barrier(sums)


def compute_distance_tolerance(history: History) -> jax.Array:
    """Return the difference below which distances are equal, so that rounding breaks no tie on a grid."""
    return 2e-6 * (history.steps.max(axis=1).sum() + 1)


def mask_nearest_tasks(history: History, point: jax.Array) -> jax.Array:
    """Return [N] 1 for the free tasks nearest to `point` [d], else 0. Halves round to the even level."""
    tolerance = compute_distance_tolerance(history)
    shifted = point + 4 * tolerance * jnp.sign((jnp.round(point * 1024) / 1024).round() - point)
    distance = jnp.where(history.free, compute_l1_distances(shifted[:, None], history.steps)[0], jnp.inf)
    return (distance <= distance.min() + tolerance).astype(jnp.float32)


def sample_targets(history: History, key: jax.Array, size: int) -> jax.Array:
    """Return [size] target indices, sampled with replacement in proportion to their weights."""
    return jax.random.choice(key, len(history.weights), (size,), p=history.weights)


def search_candidates(
    history: History,
    key: jax.Array,
    limits: SearchLimits,
    predict_gains: Callable[[jax.Array, jax.Array | slice], list[jax.Array]],
    score_gains: Callable[[jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """Score every task by its mean gains over the targets, through a shortlist if N is large.

    Args:
        history: Supplies the target weights and the free tasks.
        key: Samples the targets.
        limits: The sizes of the search.
        predict_gains: `predict_gains(sources, targets)` returns m arrays [sources, targets], one for each
            kind of gain.
        score_gains: `score_gains(gains, candidate_mask)` maps the mean gains [m, N] to scores [N]. It must
            rank tasks outside `candidate_mask` [N] last.

    Returns:
        [N] the scores. The candidates are the free tasks, and for a large N only those on the shortlist.
    """
    free, task_indices = history.free, jnp.arange(len(history.weights))
    if len(task_indices) <= limits.max_exact_tasks:
        return score_gains(average_gains(predict_gains, task_indices, slice(None), history.weights), free)
    sample = sample_targets(history, key, limits.sample_size)
    gains = average_gains(predict_gains, task_indices, sample, jnp.ones(limits.sample_size, jnp.float32))
    _, shortlist = jax.lax.top_k(score_gains(gains, free), limits.shortlist_size)
    exact_gains = average_gains(predict_gains, shortlist, slice(None), history.weights)
    # A score may compare a task with all others, so the others are corrected for the sample's bias too.
    gains *= (exact_gains.sum(axis=1) / (gains[:, shortlist].sum(axis=1) + 1e-12))[:, None]
    shortlist_mask = jnp.zeros_like(free).at[shortlist].set(True)
    return score_gains(gains.at[:, shortlist].set(exact_gains), free & shortlist_mask)


def average_gains(
    predict_gains: Callable[[jax.Array, jax.Array | slice], list[jax.Array]],
    sources: jax.Array,
    targets: jax.Array | slice,
    weights: jax.Array,
) -> jax.Array:
    """Return [m, sources] the weighted means over `targets` of `predict_gains`, computed in blocks."""

    def average_block(block: jax.Array) -> jax.Array:
        sums = [matmul(gains, weights) for gains in predict_gains(block, targets)]
        return jnp.stack(sums, axis=1) / len(weights)

    size = compute_block_size(len(sources), len(weights))
    blocks = jnp.pad(sources, (0, -len(sources) % size)).reshape(-1, size)
    return add_fusion_barrier(jax.lax.map(average_block, blocks)).reshape(blocks.size, -1)[: len(sources)].T


def compute_improvement(
    history: History, key: jax.Array, diagonal_returns: jax.Array, slopes: Slopes, best: jax.Array
) -> jax.Array:
    """Predict how much training each source would improve the value.

    Args:
        history: Supplies the contexts, the target weights and the free tasks.
        key: Samples targets if N is large.
        diagonal_returns: [N] the predicted return of each source on itself.
        slopes: The change in return from a source to a target.
        best: [N] the best return so far of each target.

    Returns:
        [N] for each source x, the weighted mean over y of
        max(diagonal_returns[x] + transfer(x, y) - best[y], 0). It is 0 if x is not a candidate.
    """
    steps = history.steps

    def predict_gains(sources: jax.Array, targets: jax.Array | slice) -> list[jax.Array]:
        predicted = diagonal_returns[sources][:, None] + slopes.predict_transfer(
            steps[:, sources], steps[:, targets]
        )
        return [jnp.maximum(predicted - best[targets][None], 0)]

    def score_gains(gains: jax.Array, candidate_mask: jax.Array) -> jax.Array:
        return jnp.where(candidate_mask, gains[0], -1)

    return jnp.maximum(search_candidates(history, key, IMPROVEMENT_LIMITS, predict_gains, score_gains), 0)


def mask_best_coverage(history: History, key: jax.Array, candidate_mask: jax.Array) -> jax.Array:
    """Return [N] 1 for the best free tasks of `candidate_mask` [N], else 0.

    The best are those that most reduce the targets' mean distance to the nearest told or pending task.
    """
    history, nearest = history._replace(allowed=history.allowed & candidate_mask), history.nearest
    ones = jnp.ones(len(history.steps), jnp.float32)
    reduction = compute_improvement(history, key, jnp.zeros_like(nearest), Slopes(ones, -ones), -nearest)
    return (history.free & mask_maxima(jnp.where(history.free, reduction, 0))).astype(jnp.float32)


def mask_maxima(values: jax.Array) -> jax.Array:
    """Return the mask of the largest of the non-negative `values`, to a relative tolerance of 1e-5."""
    return values >= values.max() * (1 - 1e-5)
