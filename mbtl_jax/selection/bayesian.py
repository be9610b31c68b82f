"""GP-MBTL: a GP predicts each source's return on itself, and linear slopes predict its transfer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.selection import gaussian_process
from mbtl_jax.selection.base import Selector, apply_tie_order
from mbtl_jax.selection.history import History, compute_column_max
from mbtl_jax.selection.search import compute_improvement, mask_best_coverage, mask_maxima, mask_nearest_tasks
from mbtl_jax.structure.rows import get_diagonal_entries, normalize_min_max
from mbtl_jax.structure.slopes import Slopes, fill_missing, fit_slopes

EXPLORATION_ROWS = 3  # told rows from which the model makes the picks
MIN_GAIN = 1e-6  # a smaller fraction of the returns' range counts as zero


class TransferModel(NamedTuple):
    """The model fitted to the told rows, after scaling them to [0, 1]."""

    raw_parameters: jax.Array  # [4] the GP's hyperparameters; each fit starts from the last
    slopes: Slopes
    diagonal_returns: jax.Array  # [K] each told source's return on itself, padded with 0
    best: jax.Array  # [N] each target's best return, told or estimated


def _init_model(history: History) -> TransferModel:
    zero_slopes = jnp.zeros(len(history.steps), jnp.float32)
    diagonal_returns = jnp.zeros(len(history.sources), jnp.float32)
    return TransferModel(
        jnp.zeros(4, jnp.float32),
        Slopes(zero_slopes, zero_slopes),
        diagonal_returns,
        jnp.zeros_like(history.weights),
    )


def _fit_model(history: History, model: TransferModel) -> TransferModel:
    """Fit the slopes and the GP to the told rows, starting from the hyperparameters of `model`."""
    steps, sources = history.steps, history.sources
    rows, _ = normalize_min_max(history.rows)
    slopes = fit_slopes(steps, sources, rows, history.grams)
    rows = jax.lax.cond(
        history.has_missing_entries, lambda: fill_missing(steps, sources, rows, slopes), lambda: rows
    )
    diagonal_returns = jnp.where(sources >= 0, get_diagonal_entries(rows, sources), 0)
    raw_parameters = gaussian_process.fit_parameters(
        model.raw_parameters, steps[:, sources], diagonal_returns, history.told_count
    )
    return TransferModel(raw_parameters, slopes, diagonal_returns, compute_column_max(rows))


def _score_tasks(history: History, model: TransferModel, key: jax.Array) -> jax.Array:
    scores = jax.lax.cond(
        history.told_count < EXPLORATION_ROWS,
        lambda: _score_exploration(history, model),
        lambda: _score_improvement(history, model, key),
    )
    # Ties are broken by coverage: the task order would yield one neighbour after another.
    scores = jnp.where(history.free & (scores > MIN_GAIN), scores, 0)
    tied_mask = history.free & mask_maxima(scores)
    return jax.lax.cond(
        tied_mask.sum() > 1, lambda: mask_best_coverage(history, key, tied_mask), lambda: scores
    )


def _score_exploration(history: History, model: TransferModel) -> jax.Array:
    """Score the centre first, then the lowest best return, or with a pending run the farthest task."""
    target_mask = history.weights[None] > 0
    low = jnp.where(target_mask, history.steps, jnp.inf).min(axis=1)
    high = jnp.where(target_mask, history.steps, -jnp.inf).max(axis=1)
    priority = jnp.where(history.pending_count > 0, history.nearest, model.best.max() - model.best)
    return jnp.where(
        history.run_count == 0, mask_nearest_tasks(history, (low + high) / 2), priority * history.weights
    )


def _score_improvement(history: History, model: TransferModel, key: jax.Array) -> jax.Array:
    """Score each source by its predicted improvement, at the GP's upper confidence bound."""
    steps, pending = history.steps, history.pending
    mean, std = gaussian_process.predict_values(
        model.raw_parameters, steps[:, history.sources], model.diagonal_returns, history.told_count, steps
    )
    upper_bound = mean + jnp.sqrt(jnp.log1p(history.run_count.astype(jnp.float32))) * std

    def predict_best_with_pending() -> jax.Array:
        """Assume that each pending run yields its predicted row, which moves the next pick elsewhere."""
        predicted_rows = upper_bound[pending][:, None] + model.slopes.predict_transfer(
            steps[:, pending], steps
        )
        return jnp.maximum(model.best, jnp.where(pending[:, None] >= 0, predicted_rows, -jnp.inf).max(axis=0))

    best = jax.lax.cond(history.pending_count > 0, predict_best_with_pending, lambda: model.best)
    return compute_improvement(history, key, upper_bound, model.slopes, best)


BAYESIAN = apply_tie_order(Selector("gp", _score_tasks, start=_init_model, learn=_fit_model))
