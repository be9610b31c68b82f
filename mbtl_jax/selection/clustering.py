"""M-MBTL: k-means on one new centroid, with the previous picks as fixed centroids. It reads no returns."""

import jax
import jax.numpy as jnp

from mbtl_jax.selection.base import Memory, Selector, apply_tie_order
from mbtl_jax.selection.history import History, compute_l1_distances
from mbtl_jax.selection.search import (
    add_fusion_barrier,
    compute_block_size,
    compute_distance_tolerance,
    mask_best_coverage,
    mask_maxima,
    mask_nearest_tasks,
    sample_targets,
)
from mbtl_jax.structure.slopes import matmul

MAX_EXHAUSTIVE_STARTS = 1024  # up to this many tasks, k-means starts from every task
SAMPLED_START_COUNT = 400
MAX_ITERATIONS = 300
MAX_TARGETS = 16_384  # with more tasks, k-means runs on a sample of this size


def _score_tasks(history: History, memory: Memory, key: jax.Array) -> jax.Array:
    # With only some sources allowed, the one nearest to the best centroid may cover few targets.
    return jax.lax.cond(
        history.allowed.all(),
        lambda: mask_nearest_tasks(history, _find_best_centroid(history, history.nearest, key)),
        lambda: mask_best_coverage(history, key, history.free),
    )


def _find_best_centroid(history: History, nearest: jax.Array, key: jax.Array) -> jax.Array:
    """Return [d] the k-means fixed point that most reduces `nearest` [N], the distances to a pick."""
    starts = targets = history.steps
    weights, task_count = history.weights, len(nearest)
    start_key, target_key = jax.random.split(key)
    if task_count > MAX_EXHAUSTIVE_STARTS:
        starts = starts[:, jax.random.choice(start_key, task_count, (SAMPLED_START_COUNT,), replace=False)]
    if task_count > MAX_TARGETS:
        sample = sample_targets(history, target_key, MAX_TARGETS)
        targets, nearest, weights = targets[:, sample], nearest[sample], jnp.ones(MAX_TARGETS, jnp.float32)
    # A task equidistant from a previous pick and the new centroid stays assigned to the previous pick.
    radius = nearest - compute_distance_tolerance(history)
    weighted_targets = jnp.concatenate([targets * weights[None], weights[None]])

    def update_centroids(centroids: jax.Array) -> jax.Array:
        members = (compute_l1_distances(targets, centroids) < radius[:, None]).astype(jnp.float32)
        totals = matmul(weighted_targets, members)
        return jnp.where(totals[-1:] > 0, totals[:-1] / totals[-1:], centroids)

    def run_kmeans(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the fixed points [b, d] from the starts `block` [d, b], and their distance reductions."""
        centroids, _, _ = jax.lax.while_loop(
            lambda carry: (carry[0] != carry[1]).any() & (carry[2] < MAX_ITERATIONS),
            lambda carry: (update_centroids(carry[0]), carry[0], carry[2] + 1),
            (block, block + 1, 0),
        )
        reduction = jnp.maximum(nearest[:, None] - compute_l1_distances(targets, centroids), 0)
        return centroids.T, matmul(weights, reduction)

    size = compute_block_size(starts.shape[1], len(weights))
    blocks = jnp.pad(starts, ((0, 0), (0, -starts.shape[1] % size)), mode="edge").reshape(
        len(starts), -1, size
    )
    centroids, reduction = jax.lax.map(run_kmeans, blocks.swapaxes(0, 1))
    return centroids.reshape(-1, len(starts))[jnp.argmax(mask_maxima(add_fusion_barrier(reduction).ravel()))]


CLUSTERING = apply_tie_order(Selector("m", _score_tasks, blind=lambda history: True))


def are_picks_deterministic(selector: Selector, task_count: int) -> bool:
    """Return whether the picks depend on neither key nor returns, for one tie order and no failed run."""
    return selector is CLUSTERING and task_count <= MAX_EXHAUSTIVE_STARTS
