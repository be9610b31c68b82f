"""A linear model of the told rows, and statistics of its residuals.

    J[x, y] = difficulty(y) + quality(x) - slopes . |x - y| + seed_effect(x) + noise

Axes run from -1/2 to 1/2. The fit uses standardised returns: less their target's mean, with variance 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from mbtl_jax.selection.history import History, compute_column_max, compute_l1_distances
from mbtl_jax.selection.search import compute_block_size
from mbtl_jax.structure.rows import compute_nanmean, normalize_min_max
from mbtl_jax.structure.slopes import matmul

MAX_PAIR_COUNT = 512  # targets whose residuals are compared with a neighbour's
RIDGE = 0.0025  # determines the slope of an axis on which the rows carry no information
SWEEP_COUNT = 20  # of coordinate descent on the slopes
RESIDUAL_VARIANCE_FLOOR = 0.02  # smaller residuals, relative to the returns, count as uncorrelated
EPSILON = 1e-12

# The fit of quality averages over these variances of a run's seed effect and of the trend along an axis.
_SEED_VARIANCES, _TREND_VARIANCES = np.array(
    np.meshgrid([3e-4, 0.003, 0.03, 0.3], [0.01, 0.1, 1]), np.float32
).reshape(2, -1)


class LinearModel(NamedTuple):
    """The fitted model. The first three fields are in units of the residual standard deviation."""

    slopes: jax.Array  # [d] the non-negative loss in return along the full length of each axis
    quality: jax.Array  # [N] the predicted policy quality of each source, up to a constant
    incumbent: jax.Array  # [N] each target's best return, less its difficulty
    seed_variance: jax.Array  # [] 0 to 1: the fraction of the residual variance that is constant in a row
    residual_correlation: jax.Array  # [] the correlation of neighbouring targets' residuals


def scale_axes(history: History) -> jax.Array:
    """Return [d, N] the contexts with each axis scaled to [-1/2, 1/2], or 0 if it is constant."""
    extent = history.steps.max(axis=1, keepdims=True)
    return (history.steps - extent / 2) / jnp.where(extent > 0, extent, 1)


def find_neighbour_pairs(history: History) -> jax.Array:
    """Return [2, at most MAX_PAIR_COUNT] a fixed sample of targets, and the task nearest to each."""
    task_count = len(history.weights)
    order = jnp.asarray(np.random.default_rng(0).permutation(task_count), jnp.int32)
    shuffled = history.steps[:, order]

    def find_nearest(index: jax.Array) -> jax.Array:
        # Of equally near tasks the next in the shuffled order is taken, so that no axis is favoured.
        cyclic_offset = (jnp.arange(task_count) - index) % task_count
        distance = jnp.where(
            cyclic_offset > 0, compute_l1_distances(shuffled[:, index, None], shuffled)[0], jnp.inf
        )
        return order[jnp.argmin(jnp.where(distance <= distance.min() + 1e-3, cyclic_offset, task_count))]

    return jnp.stack(
        [order[:MAX_PAIR_COUNT], jax.lax.map(find_nearest, jnp.arange(min(MAX_PAIR_COUNT, task_count)))]
    )


def fit_linear_model(history: History, pairs: jax.Array) -> LinearModel:
    """Fit the told rows of `history`, ignoring NaN. `pairs` is the result of `find_neighbour_pairs`."""
    points, sources = scale_axes(history), history.sources
    rows, _ = normalize_min_max(history.rows)
    # A target with a single return gives no comparison between rows.
    comparable_mask = ~jnp.isnan(rows) & ((~jnp.isnan(rows)).sum(axis=0, keepdims=True) > 1)
    entry_counts = comparable_mask.sum(axis=1, dtype=jnp.float32)
    degrees_of_freedom = jnp.maximum(
        entry_counts.sum() - comparable_mask.any(axis=0).sum(dtype=jnp.float32), 1
    )
    advantage = subtract_mean(jnp.where(comparable_mask, rows, jnp.nan), axis=0)
    standardised = advantage / jnp.sqrt(jnp.nansum(advantage**2) / degrees_of_freedom + EPSILON)

    slopes = _fit_slopes(points, sources, standardised)
    scaled = points * slopes[:, None]
    transfer_loss = jnp.where(comparable_mask, compute_l1_distances(scaled[:, sources], scaled), jnp.nan)
    unexplained = standardised + subtract_mean(transfer_loss, axis=0)
    row_means = compute_nanmean(unexplained, axis=1)
    residuals = unexplained - row_means[:, None]
    variance = jnp.nansum(residuals**2) / degrees_of_freedom + 1e-4
    quality, seed_variance = _fit_quality(points, sources, row_means, variance / jnp.maximum(entry_counts, 1))

    noise = jnp.sqrt(variance + seed_variance)
    predicted = quality[sources, None] - compute_l1_distances(scaled[:, sources], scaled)
    # A new row must exceed the observed returns, including their seed effects.
    observed_best = compute_column_max(standardised) + compute_nanmean(
        jnp.where(comparable_mask, predicted, jnp.nan), axis=0
    )
    predicted_best = jnp.where(sources[:, None] >= 0, predicted, predicted.min()).max(axis=0)
    return LinearModel(
        slopes=slopes / noise,
        quality=quality / noise,
        incumbent=jnp.where(comparable_mask.any(axis=0), observed_best, predicted_best) / noise,
        seed_variance=seed_variance / noise**2,
        residual_correlation=jnp.nan_to_num(
            compute_nanmean(residuals[:, pairs[0]] * residuals[:, pairs[1]])
            / (compute_nanmean(residuals**2) + RESIDUAL_VARIANCE_FLOOR)
        ),
    )


def subtract_mean(values: jax.Array, axis: int) -> jax.Array:
    """Return `values` less their mean along `axis`, ignoring NaN."""
    return values - jnp.expand_dims(compute_nanmean(values, axis), axis)


def _fit_slopes(points: jax.Array, sources: jax.Array, standardised: jax.Array) -> jax.Array:
    """Return [d] the non-negative least-squares slopes, with an intercept for each row and each target."""
    missing_mask = jnp.isnan(standardised)
    mean_distances = jnp.stack(
        [
            compute_nanmean(jnp.where(missing_mask, jnp.nan, jnp.abs(x[sources, None] - x[None])), 0)
            for x in points
        ]
    )

    def compute_moments(source: jax.Array, row: jax.Array) -> jax.Array:
        columns = jnp.concatenate([jnp.abs(points[:, source, None] - points) - mean_distances, -row[None]])
        columns = jnp.nan_to_num(subtract_mean(jnp.where(jnp.isnan(row)[None], jnp.nan, columns), axis=1))
        return matmul(columns[:-1], columns.T)

    # A block of rows at a time, so that a large budget never allocates K x N x d entries.
    size = compute_block_size(len(sources), points.size)
    sums = jax.lax.map(lambda pair: compute_moments(*pair), (sources, standardised), batch_size=size).sum(
        axis=0
    )
    sums /= jnp.maximum((~missing_mask).sum(axis=1, dtype=jnp.float32).max(), 1)
    gram, moment_vector = sums[:, :-1] + RIDGE * jnp.eye(len(points), dtype=jnp.float32), sums[:, -1]

    def update_coordinate(step: jax.Array, slopes: jax.Array) -> jax.Array:
        axis = step % len(slopes)
        change = (moment_vector[axis] - (gram[axis] * slopes).sum()) / gram[axis, axis]
        return slopes.at[axis].set(jnp.maximum(slopes[axis] + change, 0))

    return jax.lax.fori_loop(0, SWEEP_COUNT * len(points), update_coordinate, jnp.zeros_like(moment_vector))


def _fit_quality(
    points: jax.Array, sources: jax.Array, row_means: jax.Array, error_variances: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Fit a Bayesian linear regression of `row_means` [K], with `error_variances` [K], on the contexts.

    Returns:
        The quality [N] of each source, and the variance of the seed effects.
    """
    observed_mask = ~jnp.isnan(row_means)
    design = jnp.nan_to_num(
        subtract_mean(jnp.where(observed_mask[None], points[:, sources], jnp.nan), axis=1)
    )
    row_means = jnp.nan_to_num(subtract_mean(row_means, axis=0))

    def compute_trend_posterior(
        seed_variance: jax.Array, trend_variance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the posterior mean of the coefficients, and the log marginal likelihood."""
        precisions, prior = (
            observed_mask / (seed_variance + error_variances),
            jnp.eye(len(points), dtype=jnp.float32) / trend_variance,
        )
        factor = jnp.linalg.cholesky(matmul(design * precisions[None], design.T) + prior)
        moment_vector = matmul(design, precisions * row_means)
        mean = cho_solve((factor, True), moment_vector)
        deviance = (
            matmul(precisions, row_means**2)
            - matmul(moment_vector, mean)
            + (observed_mask * jnp.log(seed_variance + error_variances)).sum()
        )
        # The last term marginalises the unknown intercept.
        log_determinant = jnp.log(jnp.diagonal(factor) ** 2 * trend_variance).sum() + jnp.log(
            precisions.sum() + EPSILON
        )
        return mean, -(deviance + log_determinant) / 2

    # Sequential: batched LAPACK calls that overlap can deadlock a CPU.
    means, log_evidence = jax.lax.map(
        lambda pair: compute_trend_posterior(*pair), (_SEED_VARIANCES, _TREND_VARIANCES)
    )
    probabilities = jax.nn.softmax(log_evidence)
    return matmul(matmul(probabilities, means), points), matmul(probabilities, _SEED_VARIANCES)
