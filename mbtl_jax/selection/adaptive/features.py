"""The inputs of the adaptive selector's network, normalised to mean the same on any problem.

No feature depends on the units, on the order or direction of the axes, or on the order of the runs.
The stored weights are fitted to these exact definitions. After changing a feature, here or in another
module of this package, run `benchmarks/selection/adaptive_training.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.selection.adaptive.acquisition import AcquisitionInputs, compute_expected_improvement
from mbtl_jax.selection.adaptive.contributions import (
    NEGLIGIBLE_RETURN,
    compute_contributions,
    predict_contributions,
)
from mbtl_jax.selection.adaptive.linear import EPSILON, LinearModel, fit_linear_model, scale_axes
from mbtl_jax.selection.history import History, compute_column_max, compute_l1_distances
from mbtl_jax.structure.rows import cast_returns, compute_nanmean, normalize_min_max

MAX_DISTANCE = 4.0  # the distance to the nearest run if there is none, in stds of the contexts


class Features(NamedTuple):
    """Features by name. `network.TASK_FEATURES` and `network.PROBLEM_FEATURES` list the names."""

    tasks: dict[str, jax.Array]  # [N] each
    problem: dict[str, jax.Array]  # [] each, and bounded however large N and K are


def compute_features(history: History, pairs: jax.Array) -> tuple[Features, AcquisitionInputs]:
    """Compute the features that need no sum over pairs of tasks.

    Args:
        history: The runs so far.
        pairs: The result of `find_neighbour_pairs`.

    Returns:
        Those features, and the inputs of the sums that `add_gain_features` takes.
    """
    # The told tasks fill the slots from the front, so the sorted pending tasks fit at the back.
    runs = jnp.where(history.sources >= 0, history.sources, jnp.sort(history.pending))
    told_count, run_count = history.told_count.astype(jnp.float32), history.run_count.astype(jnp.float32)
    rows, _ = normalize_min_max(history.rows)
    model, weights = fit_linear_model(history, pairs), history.weights
    best, mean = _fill_with_mean(compute_column_max(rows)), _fill_with_mean(compute_nanmean(rows, axis=0))
    regret, advantage = jnp.where(told_count > 0, 1 - best, 0), rows - mean[None]

    # Two metrics on the tasks: with equal axes, and with each axis weighted by its slope.
    points = scale_axes(history)
    axis_count = jnp.maximum(points.any(axis=1).sum(dtype=jnp.float32), 1)
    relevance = model.slopes + 0.1 * model.slopes.sum() / axis_count + 1e-3
    isotropic, slope_weighted = (
        _standardise_points(points, weights),
        _standardise_points(points * relevance[:, None], weights),
    )
    (win_fraction, marginal_value), variance = predict_contributions(
        compute_contributions(rows, weights), runs, jnp.concatenate([isotropic, slope_weighted]), isotropic
    )
    coverage_points = slope_weighted / jnp.sqrt(axis_count)
    nearest = jnp.where(
        runs[:, None] >= 0, compute_l1_distances(coverage_points[:, runs], coverage_points), MAX_DISTANCE
    ).min(axis=0)

    tasks = {
        "win_fraction": win_fraction,
        "marginal_value": marginal_value,
        "gp_variance": variance / variance.mean(),
        "quality": (model.quality - model.quality.mean()) / (model.quality.std() + 1e-4),
        "regret": _compute_log_ratio(regret),
        "spread": _compute_log_ratio(best - mean),
        "distance": nearest / (nearest.mean() + NEGLIGIBLE_RETURN),
        "isotropic_radius": jnp.sqrt((isotropic**2).sum(axis=0) + 1e-4),
        "weighted_radius": jnp.sqrt((slope_weighted**2).sum(axis=0) + 1e-4),
    }
    problem = {
        "inverse_axis_count": 2 / axis_count,
        "inverse_row_count": 2 / (told_count + 1),
        "inverse_sqrt_run_count": 3 / jnp.sqrt(run_count + 3),
        "trained_fraction": 4 * run_count / (len(weights) + run_count),
        "pending_fraction": (run_count - told_count) / (run_count + 1),
        "regret": _compute_log_magnitude(regret.mean()),
        "regret_std": _compute_log_magnitude(regret.std()),
        "spread": _compute_log_magnitude((best - mean).mean()),
        "row_variance_fraction": compute_nanmean(compute_nanmean(advantage, axis=1) ** 2)
        / (compute_nanmean(advantage**2) + NEGLIGIBLE_RETURN**2),
        "slopes": _compute_log_magnitude(model.slopes.sum(), 0.05),
        "quality": _compute_log_magnitude(model.quality.std(), 0.02),
        "seed_variance_fraction": _compute_log_magnitude(model.seed_variance),
        "residual_correlation": 2 * model.residual_correlation,
    }
    scaled_points = points * model.slopes[:, None]
    inputs = AcquisitionInputs(
        model.quality,
        scaled_points,
        _compute_incumbent(model, scaled_points, history.pending),
        coverage_points,
        nearest,
    )
    return Features(tasks, problem), inputs


def add_gain_features(features: Features, gains: jax.Array, free_mask: jax.Array) -> Features:
    """Return `features` plus those of `gains` [2, N], relative to the best task in `free_mask` [N]."""
    max_gains = jnp.where(free_mask[None], gains, 0).max(axis=1, keepdims=True) + EPSILON
    margin = jnp.maximum(max_gains - gains.mean(axis=1, keepdims=True), 0) + 1e-3 * max_gains
    # The logarithm stretches the small differences among the best tasks, which decide a pick.
    improvement_gap, coverage_gap = jnp.log(0.02 + jnp.maximum(max_gains - gains, 0) / margin)
    tasks = {
        "improvement": gains[0] / max_gains[0, 0],
        "improvement_gap": improvement_gap,
        "coverage_gap": coverage_gap,
    }
    return Features(
        features.tasks | tasks, features.problem | {"improvement": jnp.log(max_gains[0, 0] + 1e-4) / 3 + 1}
    )


def _compute_incumbent(model: LinearModel, scaled_points: jax.Array, pending: jax.Array) -> jax.Array:
    """Return [N] the model's incumbent plus the expected improvement from the `pending` runs."""
    margin = (
        model.quality[pending, None]
        - compute_l1_distances(scaled_points[:, pending], scaled_points)
        - model.incumbent[None]
    )
    return model.incumbent + compute_expected_improvement(
        jnp.where(pending[:, None] >= 0, margin, -100).max(axis=0)
    )


def _fill_with_mean(values: jax.Array) -> jax.Array:
    """Replace each non-finite entry, a target without a return, by the mean of the others."""
    values = cast_returns(values)
    return jnp.where(jnp.isnan(values), jnp.nan_to_num(compute_nanmean(values)), values)


def _standardise_points(points: jax.Array, weights: jax.Array) -> jax.Array:
    """Return `points` [m, N] less their weighted mean, scaled to a total variance of 1."""
    centre = (points * weights[None]).mean(axis=1, keepdims=True)
    return (points - centre) / jnp.sqrt(points.var(axis=1).sum() + NEGLIGIBLE_RETURN**2)


def _compute_log_ratio(values: jax.Array) -> jax.Array:
    """Return the logarithm of `values` relative to their mean, bounded below."""
    return jnp.log(jnp.maximum(values, 0) / (jnp.abs(values.mean()) + NEGLIGIBLE_RETURN) + 0.1)


def _compute_log_magnitude(value: jax.Array, floor: float = 1e-3) -> jax.Array:
    """Map a non-negative `value` to order 1 on a logarithmic scale."""
    return jnp.log(value + floor) / 2 + 1
