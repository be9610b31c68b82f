"""The behaviour specific to the adaptive selector. `test_selector_contract.py` covers the rest."""

from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from scipy.optimize import lsq_linear
from scipy.spatial.distance import cdist
from scipy.stats import norm, zscore
from selection import reference
from selection.problems import GRID, KEY, K, N, ask_repeatedly, make_mountain, make_uneven, run_selector

import mbtl_jax as mbtl
from mbtl_jax.comparison.protocol import compare_matrix
from mbtl_jax.selection.adaptive import SEARCH_LIMITS, contributions
from mbtl_jax.selection.adaptive.acquisition import compute_expected_improvement
from mbtl_jax.selection.adaptive.features import compute_features
from mbtl_jax.selection.adaptive.linear import fit_linear_model

ADAPTIVE = mbtl.selector("adaptive")
OFFSETS = np.abs(GRID[:, None] - GRID[None])
EXTENT = np.ptp(GRID, axis=0)
SOURCES = np.random.default_rng(0).permutation(N)[:K]
FIT, SCORES = jax.jit(fit_linear_model), jax.jit(ADAPTIVE.scores)


def sample_noise(std):
    return std * np.random.default_rng(1).normal(size=(N, N))


def fit_returns(returns):
    state = ADAPTIVE.init(KEY, GRID, K)
    for task in SOURCES:
        state = ADAPTIVE.tell(state, task, returns[task])
    return FIT(state.history, state.memory.pairs)


def compute_value(returns, picks):
    return returns[picks].max(axis=0).mean()


def make_niche_matrix():
    """Return a matrix in which any policy solves most tasks, and only a neighbour's solves the others."""
    return np.where((GRID[None, :, 0] == 4) & (OFFSETS.sum(axis=-1) > 1), 0, 1.0)


def test_expected_improvement_matches_normal_distribution():
    mean = np.linspace(-2, 6, 81)
    np.testing.assert_allclose(
        compute_expected_improvement(mean), mean * norm.cdf(mean) + norm.pdf(mean), rtol=0.03
    )


@pytest.mark.parametrize("true_slopes", [(3, 1, 0.5), (3, -1, 2)], ids=["falling", "one rising"])
def test_slopes_match_bounded_least_squares(true_slopes):
    returns = (
        5 * np.sin(GRID[:, :1]) + 20 * np.cos(GRID[:, 1])[None] - OFFSETS @ true_slopes + sample_noise(0.5)
    )
    levels = np.hstack([np.repeat(np.eye(K), N, axis=0), np.tile(np.eye(N), (K, 1))])
    design = np.hstack([-OFFSETS[SOURCES].reshape(-1, 3) / EXTENT, levels])
    bounds = np.r_[np.zeros(3), np.full(K + N, -np.inf)], np.inf
    expected = lsq_linear(design, returns[SOURCES].ravel(), bounds, method="bvls").x[:3]
    slopes = fit_returns(returns).slopes
    np.testing.assert_allclose(slopes / slopes.sum(), expected / expected.sum(), atol=0.005)


@pytest.mark.parametrize("missing", [0, 0.5])
def test_quality_is_separated_from_difficulty(missing):
    quality = 2 * GRID[:, 0] - 3 * GRID[:, 2]
    returns = quality[:, None] + 30 * np.sin(GRID[:, 1])[None] + make_mountain()
    missing_mask = np.random.default_rng(2).random((N, N)) < missing
    assert np.corrcoef(fit_returns(np.where(missing_mask, np.nan, returns)).quality, quality)[0, 1] > 0.98


def test_residual_correlation_detects_structure_not_noise():
    assert fit_returns(make_mountain(noise=0)).residual_correlation < 0.01
    assert fit_returns(make_mountain(noise=10)).residual_correlation < 0.1
    assert (
        fit_returns(-((GRID.sum(axis=1)[:, None] - GRID.sum(axis=1)[None]) ** 2)).residual_correlation > 0.5
    )


def test_seed_variance_detects_row_offsets():
    assert fit_returns(make_mountain(noise=3)).seed_variance < 0.05
    assert fit_returns(make_mountain(noise=3) + sample_noise(10)[:, :1]).seed_variance > 0.5


def test_marginal_value_matches_leave_one_out():
    rows, weights = np.random.default_rng(0).random((2, K, N), np.float32)
    weights = weights[0]
    marginal_values = np.sqrt(
        [(rows.max(axis=0) - np.delete(rows, k, 0).max(axis=0)) @ weights for k in range(K)]
    )
    np.testing.assert_allclose(
        contributions.compute_contributions(rows, weights)[1], zscore(marginal_values), atol=0.02
    )


def test_contribution_gp_matches_reference_and_ignores_empty_slots():
    values, points = np.random.default_rng(0).normal(size=(1, K)), zscore(GRID)
    runs = np.where(np.arange(K) % 4, SOURCES, -1)
    kernel = (
        np.exp(-cdist(points, points, "sqeuclidean") / (2 * contributions.SQUARED_LENGTH_SCALE))
        + contributions.LINEAR_KERNEL_VARIANCE * points @ points.T
    )
    sources = runs[runs >= 0]
    gain = np.linalg.solve(
        kernel[sources][:, sources] + contributions.NOISE_VARIANCE * np.eye(len(sources)), kernel[sources]
    )
    mean, variance = contributions.predict_contributions(values, runs, points.T, points.T)
    np.testing.assert_allclose(mean, values[:, runs >= 0] @ gain, atol=1e-4)
    np.testing.assert_allclose(variance, np.diag(kernel - kernel[:, sources] @ gain), atol=1e-4)


@pytest.mark.parametrize("told", [0, 1, 5])
def test_scores_are_invariant_to_budget_and_axis_order(told):
    def compute_scores(contexts, budget):
        state = ADAPTIVE.init(KEY, contexts, budget)
        for task in SOURCES[:told]:
            state = ADAPTIVE.tell(state, task, make_uneven()[task])
        return SCORES(state.history, state.memory, KEY)

    np.testing.assert_allclose(compute_scores(-GRID[:, ::-1], 2 * K), compute_scores(GRID, K), atol=0.02)


def test_adaptive_selects_by_quality_not_difficulty():
    returns = -4 * GRID[:, :1] - 20 * GRID[None, :, 0] + sample_noise(1)
    # A fifth of the tasks have the highest quality. One of the eight later picks may explore.
    assert (GRID[run_selector(ADAPTIVE, returns)[0][4:], 0] == 0).sum() >= 7


def test_adaptive_covers_high_regret_tasks():
    adaptive_value, clustering_value = (
        compute_value(make_niche_matrix(), run_selector(each, make_niche_matrix(), rounds=8)[0])
        for each in (ADAPTIVE, mbtl.selector("m"))
    )
    assert adaptive_value == 1 > clustering_value


@pytest.mark.parametrize("told", [0, 3])
def test_pending_picks_are_spread_out(told):
    told_picks, _, state = run_selector(ADAPTIVE, make_mountain(), rounds=told)
    picks, _ = ask_repeatedly(ADAPTIVE, state, 4)
    assert reference.compute_l1_distances(GRID[picks], GRID[picks])[np.triu_indices(4, 1)].min() >= 2
    assert (
        compute_value(make_mountain(), told_picks + picks)
        > compute_value(make_mountain(), run_selector(ADAPTIVE, make_mountain(), rounds=told + 4)[0]) - 0.5
    )


def test_stored_weights_match_features():
    """If a feature's definition or position changes, the selector still runs but its score drops."""
    pendulum = Path(__file__).parents[2] / "benchmarks/matrices/extra/pendulum.npz"
    with np.load(pendulum) as matrix:
        result = compare_matrix(
            matrix["returns"], matrix["contexts"], budget=K, methods=["adaptive"], trials=40
        )
    assert result.methods["adaptive"].score.mean > 0.35


@pytest.mark.parametrize(
    "returns",
    [
        np.full((N, N), -200.0),
        np.tile(GRID[:, 0], (N, 1)),
        np.where(np.eye(N), make_uneven(), np.nan),
    ],
    ids=["constant", "equal rows", "diagonal only"],
)
def test_uninformative_rows_give_spread_picks(returns):
    adaptive_value, clustering_value = (
        compute_value(make_mountain(noise=0), run_selector(each, returns)[0])
        for each in (ADAPTIVE, mbtl.selector("m"))
    )
    assert adaptive_value > clustering_value - 0.3


def test_zero_weight_targets_change_no_pick():
    target_mask = GRID[:, 0] >= 2
    noisy = np.where(target_mask[None], make_uneven(), sample_noise(1000))
    assert (
        run_selector(ADAPTIVE, noisy, weights=target_mask)[0]
        == run_selector(ADAPTIVE, make_uneven(), weights=target_mask)[0]
    )


@pytest.mark.usefixtures("optimised")
def test_features_are_equal_inside_scan():
    state = ADAPTIVE.init(KEY, GRID[:36], 9)
    for task in 3, 20:
        state = ADAPTIVE.tell(state, task, make_uneven()[task, :36])
    features = jax.jit(lambda history: compute_features(history, state.memory.pairs)[0])
    scanned = jax.lax.map(features, jax.tree.map(lambda x: np.stack([x, x]), state.history))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], scanned), features(state.history), atol=1e-3)


def test_picks_follow_target_weights():
    picks, _, _ = run_selector(ADAPTIVE, make_mountain(), rounds=6, weights=GRID[:, 0] >= 3)
    assert GRID[picks, 0].min() >= 3


def test_search_memory_is_subquadratic():
    count, budget = 8 * SEARCH_LIMITS.max_exact_tasks, 6
    contexts = np.random.default_rng(0).random((count, 2))
    state = ADAPTIVE.init(KEY, contexts, budget, sources=contexts[:, 1] > 0.02)
    ask = jax.jit(ADAPTIVE.ask).lower(state).compile()
    assert ask.memory_analysis().temp_size_in_bytes < count**2 / 4
    picks = []
    for _ in range(budget):
        task, state, _ = ask(state)
        picks.append(contexts[task])
        state = ADAPTIVE.tell(state, task, -np.abs(contexts - contexts[task]).sum(axis=1))
    np.testing.assert_allclose(picks[0], 0.5, atol=0.03)
    # Six random sources leave a mean distance of 0.29.
    assert reference.compute_l1_distances(np.array(picks), contexts).min(axis=0).mean() < 0.23
