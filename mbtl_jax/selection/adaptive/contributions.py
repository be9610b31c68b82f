"""Each run's contribution to the portfolio, and a Gaussian process that predicts it for other tasks."""

import jax
import jax.numpy as jnp

from mbtl_jax.selection.adaptive.linear import EPSILON, subtract_mean
from mbtl_jax.selection.gaussian_process import compute_posterior
from mbtl_jax.selection.history import compute_column_max
from mbtl_jax.structure.rows import cast_returns, compute_nanmean
from mbtl_jax.structure.slopes import matmul

NEGLIGIBLE_RETURN = 1e-5  # a smaller fraction of the returns' range counts as zero
# The fixed hyperparameters of the Gaussian process.
SQUARED_LENGTH_SCALE, LINEAR_KERNEL_VARIANCE, NOISE_VARIANCE = 2.5, 0.3, 0.3


def compute_contributions(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Measure each run's win fraction and marginal value.

    The win fraction is the part of the targets on which the run is best or nearly best. The marginal value is
    the loss in value without the run. Neither depends on how poor a run is on targets that another serves.

    Args:
        rows: [K, N] returns scaled to [0, 1], with NaN where missing.
        weights: [N] the weight of each target.

    Returns:
        [2, K] the square roots of both measures, standardised over the told runs, and 0 for the others.
    """
    best = compute_column_max(rows)
    winner_mask = jnp.arange(len(rows))[:, None] == jnp.argmax(rows == best[None], axis=0)[None]
    margin = jnp.nan_to_num(cast_returns(best - compute_column_max(jnp.where(winner_mask, jnp.nan, rows))))
    shortfall = best[None] - rows
    temperature = margin.mean() + 0.05 * compute_nanmean(shortfall) + NEGLIGIBLE_RETURN
    # Missing entries are masked explicitly. With NaN, XLA's CPU code in a scan gave empty rows wins.
    observed_mask = ~jnp.isnan(rows)
    soft_wins = observed_mask * jnp.exp(-jnp.minimum(jnp.nan_to_num(shortfall / temperature), 30))
    win_fractions = soft_wins / (soft_wins.sum(axis=0, keepdims=True) + EPSILON)
    sums = jnp.stack([matmul(win_fractions, weights), matmul(winner_mask * margin[None], weights)])
    contributions = subtract_mean(jnp.sqrt(sums / observed_mask.sum(axis=1, dtype=jnp.float32)[None]), axis=1)
    return jnp.nan_to_num(
        contributions
        / (jnp.sqrt(compute_nanmean(contributions**2, axis=1))[:, None] + 10 * NEGLIGIBLE_RETURN)
    )


def predict_contributions(
    values: jax.Array, runs: jax.Array, rbf_points: jax.Array, linear_points: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Predict `values` at every task with a Gaussian process whose kernel is RBF plus linear.

    Args:
        values: [m, K] the observations.
        runs: [K] the task of each observation, or -1 for an unused slot.
        rbf_points: [any, N] the tasks' coordinates for the RBF kernel.
        linear_points: [any, N] their coordinates for the linear kernel.

    Returns:
        The posterior means [m, N] and the posterior variance [N].
    """
    used_mask = runs >= 0
    norms = (rbf_points**2).sum(axis=0)
    squared_distances = norms[runs, None] + norms[None] - 2 * matmul(rbf_points[:, runs].T, rbf_points)
    kernel = jnp.exp(
        -jnp.clip(squared_distances / (2 * SQUARED_LENGTH_SCALE), 0, 30)
    ) + LINEAR_KERNEL_VARIANCE * matmul(linear_points[:, runs].T, linear_points)
    kernel *= used_mask[:, None]
    means, explained = compute_posterior(kernel[:, runs] * used_mask[None], kernel, NOISE_VARIANCE, values)
    return means, 1 + LINEAR_KERNEL_VARIANCE * (linear_points**2).sum(axis=0) - explained
