"""The adaptive selector: a small pretrained network scores each task from features of the told rows."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.selection.adaptive import network
from mbtl_jax.selection.adaptive.acquisition import predict_gains
from mbtl_jax.selection.adaptive.features import add_gain_features, compute_features
from mbtl_jax.selection.adaptive.linear import EPSILON, find_neighbour_pairs
from mbtl_jax.selection.base import Selector, apply_tie_order
from mbtl_jax.selection.history import History
from mbtl_jax.selection.search import SearchLimits, search_candidates

SEARCH_LIMITS = SearchLimits(max_exact_tasks=1024, sample_size=512, shortlist_size=256)
MAX_COVERAGE_SCORE = 100.0  # large, so that few coverage scores are within `TIE_TOLERANCE`
TIE_TOLERANCE = 2e-3  # closer scores are equal, so that rounding breaks no tie on a grid


class AdaptiveMemory(NamedTuple):
    """The selector's constant memory. The features are recomputed for each pick."""

    pairs: jax.Array  # [2, pairs] neighbouring targets
    weights: network.Weights  # traced, so that one compiled program serves all variants of an ablation


def _init_memory(history: History) -> AdaptiveMemory:
    return AdaptiveMemory(find_neighbour_pairs(history), network.load_weights())


def _are_rows_uninformative(history: History) -> jax.Array:
    """Return whether the rows are equal, or share too few targets, to compare the runs.

    The network would then pick neighbouring tasks, so coverage alone decides.
    """
    rows, best, told_count = history.rows, history.best, history.told_count
    entry_counts = (~jnp.isnan(rows)).sum(axis=0)
    is_constant, are_equal = ~(rows < best.max()).any(), ~(rows < best[None]).any()
    are_disjoint = jnp.where(entry_counts > 1, entry_counts, 0).sum() < entry_counts.sum() / 2
    return jnp.where(told_count > 1, are_equal | are_disjoint, (told_count == 1) & is_constant)


def _score_tasks(history: History, memory: AdaptiveMemory, key: jax.Array) -> jax.Array:
    # The returns on targets of weight 0 must not affect the scaling of the others.
    history = history._replace(rows=jnp.where(history.weights[None] > 0, history.rows, jnp.nan))
    features, inputs = compute_features(history, memory.pairs)
    free = history.free
    is_uninformative = _are_rows_uninformative(history)

    def score_gains(gains: jax.Array, candidate_mask: jax.Array) -> jax.Array:
        scores = network.score_tasks(
            memory.weights, *network.stack_inputs(add_gain_features(features, gains, free))
        )
        coverage = MAX_COVERAGE_SCORE * gains[1] / (gains[1].max() + EPSILON)
        scores = jnp.where(candidate_mask, jnp.where(is_uninformative, coverage, scores), -jnp.inf)
        return jnp.minimum(scores, scores.max() - TIE_TOLERANCE)

    return search_candidates(history, key, SEARCH_LIMITS, partial(predict_gains, inputs), score_gains)


ADAPTIVE = apply_tie_order(Selector("adaptive", _score_tasks, start=_init_memory))
