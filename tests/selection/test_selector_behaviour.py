"""The published selectors against the float64 reference, and the behaviour specific to each."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from selection import reference
from selection.problems import (
    GRID,
    KEY,
    SCATTER,
    K,
    N,
    ask_repeatedly,
    make_mountain,
    make_uneven,
    run_selector,
)

import mbtl_jax as mbtl
from mbtl_jax.selection import gaussian_process, search
from mbtl_jax.structure.slopes import Slopes

M, GP, MGP, RANDOM = map(mbtl.selector, ("m", "gp", "mgp", "random"))


@pytest.mark.parametrize("name", ["m", "gp", "mgp"])
@pytest.mark.parametrize("problem", [make_mountain, make_uneven])
@pytest.mark.parametrize("contexts", [GRID, SCATTER], ids=["grid", "scatter"])
def test_picks_match_reference(name, problem, contexts):
    selector, returns = mbtl.selector(name), problem(contexts)
    picks, infos, _ = run_selector(selector, returns, contexts)
    rounds = reference.select_tasks(name, contexts, returns, K, forced=picks)
    for pick, info, (strategy, scores, best) in zip(picks, infos, rounds, strict=True):
        assert selector.strategies[info.strategy] == strategy
        # Adam may stop a step apart in float32, which can swap two near-equal candidates.
        assert pick == best or (strategy == "gp" and scores[pick] == pytest.approx(scores[best], rel=0.02))


@pytest.mark.parametrize("count", [5, 17, 40, 50])
def test_gp_matches_reference_at_every_padded_size(count):
    points, raw = SCATTER[:50], np.zeros(4, np.float32)
    values = np.sin(points[:, 0]) / 2 + np.random.default_rng(0).normal(0.5, 0.05, 50)
    padded = points.T.astype(np.float32), values.astype(np.float32), np.int32(count)
    fitted = np.asarray(jax.jit(gaussian_process.fit_parameters)(raw, *padded), float)
    used = reference.compute_squared_distances(points[:count], points[:count]), values[:count]
    expected = reference.fit_gp(raw.astype(float), points[:count], values[:count])
    assert reference.compute_gp_loss(fitted, *used)[0] == pytest.approx(
        reference.compute_gp_loss(expected, *used)[0], abs=2e-3
    )
    np.testing.assert_allclose(
        jax.jit(gaussian_process.predict_values)(
            fitted.astype(np.float32), *padded, GRID.T.astype(np.float32)
        ),
        reference.predict_gp(fitted, points[:count], values[:count], GRID),
        atol=1e-3,
    )


def test_gp_gradient_matches_autodiff():
    squared = reference.compute_squared_distances(SCATTER[:16], SCATTER[:16]).astype(np.float32)
    loss = jax.value_and_grad(gaussian_process.compute_loss_and_gradient, has_aux=True)
    (_, analytic), automatic = jax.jit(loss)(
        jnp.array([0.2, 0.5, -1, -2]), squared, squared[0] / 9, np.int32(11)
    )
    np.testing.assert_allclose(analytic, automatic, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "problem", "early", "late"),
    [
        ("mgp", make_mountain, "m", "m"),
        ("mgp", make_uneven, "m", "gp"),
        ("m+random", make_mountain, "m", "m"),
        ("m+random", make_uneven, "m", "random"),
        ("gp+random", make_mountain, "gp", "gp"),
        ("gp+random", lambda: -make_mountain(), "gp", "random"),
    ],
)
def test_switch_follows_detected_structure(name, problem, early, late):
    selector = mbtl.selector(name)
    picks, infos, _ = run_selector(selector, problem())
    assert [selector.strategies[info.strategy] for info in infos] == [early] * 6 + [late] * 6
    assert [bool(info.detected) for info in infos] == [False] * 6 + [True] * 6
    expected_verdict = mbtl.detect(GRID, picks[:-1], problem()[picks[:-1]])
    chex.assert_trees_all_close(infos[-1].verdict, expected_verdict, rtol=1e-3)


def test_nested_custom_switch_traces_once():
    traces = []

    def score_by_index(history, memory, key):
        traces.append(1)
        return jnp.arange(N)

    inner = mbtl.switch(
        "inner",
        lambda history, verdict: history.told_count > 3,
        [RANDOM, mbtl.Selector("last", score_by_index)],
        warmup=0,
    )
    outer = mbtl.switch("outer", lambda history, verdict: history.told_count % 2, [RANDOM, inner], warmup=2)
    picks, infos, state = run_selector(outer, make_mountain(), rounds=8)
    assert outer.strategies == ("random", "random", "last")
    assert [int(info.strategy) for info in infos] == [0, 0, 0, 1, 0, 2, 0, 2]
    assert picks[5] == max(set(range(N)) - set(picks[:5]))
    run_selector(outer, make_uneven(), SCATTER, weights=np.arange(N), sources=np.arange(N) > 3, minimise=True)
    outer.claim(state, min(set(range(N)) - set(picks)))
    assert len(traces) == 1


def test_no_compilation_after_first_round(caplog):
    _, _, state = run_selector(MGP, make_uneven(), rounds=1)
    MGP.ready(state), MGP.gain(state), MGP.fail(state, 0)
    with jax.log_compiles():
        _, _, state = run_selector(MGP, make_uneven().astype(np.float16), SCATTER, rounds=K - 1)
        task, state, _ = MGP.ask(state)
        state = MGP.claim(MGP.release(MGP.fail(state, int(task)), np.int64(task)), task)
        MGP.ready(state), MGP.gain(MGP.tell(state, task, [1] * N))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("selector", [MGP, RANDOM], ids=["mgp", "random"])
def test_picks_are_invariant_to_budget(selector):
    assert run_selector(selector, make_uneven(), budget=K + 4)[0] == run_selector(selector, make_uneven())[0]


@pytest.mark.parametrize("told", [0, 3])
@pytest.mark.parametrize("selector", [M, GP, MGP], ids=["m", "gp", "mgp"])
def test_pending_picks_are_spread_out(selector, told):
    returns = make_mountain()
    told_picks, _, state = run_selector(selector, returns, rounds=told)
    picks, _ = ask_repeatedly(selector, state, 4)
    assert reference.compute_l1_distances(GRID[picks], GRID[picks])[np.triu_indices(4, 1)].min() >= 2
    sequential_picks = run_selector(selector, returns, rounds=told + 4)[0]
    assert returns[told_picks + picks].max(axis=0).mean() > returns[sequential_picks].max(axis=0).mean() - 1


@pytest.mark.parametrize("selector", [M, GP, MGP], ids=["m", "gp", "mgp"])
def test_picks_follow_target_weights(selector):
    weights, returns = (GRID[:, 0] >= 3).astype(float), make_mountain()
    weighted, baseline = (
        run_selector(selector, returns, rounds=6, weights=each)[0] for each in (weights, None)
    )
    assert returns[weighted].max(axis=0) @ weights > returns[baseline].max(axis=0) @ weights
    assert GRID[weighted, 0].min() >= 3


def test_clustering_with_source_mask_minimises_distance():
    allowed = GRID[:, 0] < 2
    picks, _, _ = run_selector(M, make_mountain(), sources=allowed)
    distance = reference.compute_l1_distances(GRID, GRID)
    for k in range(1, K):
        totals = np.minimum(distance, distance[picks[:k]].min(axis=0)).sum(axis=1)
        assert totals[picks[k]] == totals[allowed].min()


def test_clustering_replaces_failed_pick_with_neighbour():
    first, state, _ = M.ask(M.init(KEY, GRID, K))
    second, _, _ = M.ask(M.fail(state, first))
    assert np.abs(GRID[first] - GRID[second]).sum() == 1


def test_gp_selects_by_quality_from_partial_rows():
    returns = make_uneven()
    partial = np.where(np.random.default_rng(0).random((N, N)) < 0.7, np.nan, returns)
    full, sparse = (returns[run_selector(GP, matrix)[0]].max(axis=0).mean() for matrix in (returns, partial))
    assert full - sparse < (full - returns[run_selector(M, returns)[0]].max(axis=0).mean()) / 2


@pytest.mark.parametrize(
    "returns", [np.full((N, N), 500.0), np.where(np.eye(N), 1.0, np.nan)], ids=["saturated", "diagonal only"]
)
def test_gp_breaks_ties_by_coverage(returns):
    gp_distance, clustering_distance = (
        reference.compute_l1_distances(GRID[run_selector(each, returns)[0]], GRID).min(axis=0).mean()
        for each in (GP, M)
    )
    assert gp_distance < 1.1 * clustering_distance


def test_replay_and_detection_are_invariant_to_large_offset():
    selector = mbtl.Selector("lowest return", lambda history, memory, key: -history.best)
    baseline, shifted = (mbtl.replay(selector, KEY, GRID, make_mountain() + offset, K) for offset in (0, 1e9))
    assert shifted.sources.tolist() == baseline.sources.tolist()
    assert shifted.values[-1] == pytest.approx(1e9, rel=1e-6)
    diagnosis = mbtl.diagnose(mbtl.Matrix(make_mountain() + 1e9, mbtl.Tasks(GRID)))
    assert diagnosis.verdict.mountain and diagnosis.mountain_by_seed == (True,)
    np.testing.assert_allclose(
        diagnosis.parts.dissimilarity, mbtl.decompose(make_mountain()).dissimilarity, atol=1e-3
    )


def test_rows_without_offset_are_stored_exactly():
    state = M.tell(M.tell(M.init(KEY, GRID, K), 0, np.full(N, 487.31)), 1, make_mountain()[1])
    np.testing.assert_array_equal(
        state.history.rows[:2], np.float32([np.full(N, 487.31), make_mountain()[1]])
    )


def test_random_is_uniform_over_keys():
    start = RANDOM.init(KEY, GRID, K)
    picks = jax.vmap(lambda key: RANDOM.ask(start._replace(key=key))[0])(jax.random.split(KEY, 3000))
    assert ((np.bincount(picks, minlength=N) - 50) ** 2 / 50).sum() < 110  # chi-squared, p = 1e-4


def test_gain_is_mean_marginal_value_of_latest_rows():
    returns, weights = make_mountain(), np.arange(N) + 1.0
    assert np.isnan(M.gain(run_selector(M, returns, rounds=1)[2]))
    picks, _, state = run_selector(M, returns, rounds=5, weights=weights)
    without = [returns[[task for task in picks if task != excluded]].max(axis=0) for excluded in picks[2:]]
    expected = np.average(returns[picks].max(axis=0) - np.mean(without, axis=0), weights=weights)
    assert M.gain(state) == pytest.approx(expected, rel=1e-4)


def test_told_row_is_replaceable_and_survives_failure():
    returns = make_mountain()
    state = M.tell(M.tell(M.init(KEY, GRID, K), 5, returns[0]), 5, returns[5])
    state = M.release(M.tell(state, 5, np.full(N, np.nan)), 5)
    chex.assert_trees_all_equal(state.history, M.tell(M.init(KEY, GRID, K), 5, returns[5]).history)


def test_replay_of_costs_with_failed_rows():
    costs = 100 - make_mountain()
    costs[::2] = np.nan
    trace = mbtl.replay(RANDOM, KEY, GRID, costs, K, minimise=True)
    rows = np.nan_to_num(costs[trace.sources], nan=np.nanmax(costs))
    np.testing.assert_allclose(trace.values, np.minimum.accumulate(rows).mean(axis=1), rtol=1e-5)


def test_shortlist_contains_best_candidate():
    rng, count = np.random.default_rng(0), search.IMPROVEMENT_LIMITS.max_exact_tasks + 4
    history = RANDOM.init(KEY, rng.random((count, 2)), 1).history
    steps = np.asarray(history.steps)
    diagonal_returns, best = (
        rng.normal(size=count).astype(np.float32),
        -reference.compute_l1_distances(steps.T[:9], steps.T).min(axis=0),
    )
    gains = jax.jit(search.compute_improvement)(
        history, KEY, diagonal_returns, Slopes(jnp.ones(2), -jnp.ones(2)), best
    )
    distances = (np.abs(steps - point[:, None]).sum(axis=0) for point in steps.T)
    exact = np.array(
        [
            np.maximum(diagonal - row - best, 0).mean()
            for diagonal, row in zip(diagonal_returns, distances, strict=True)
        ]
    )
    assert gains.argmax() == exact.argmax()
    assert gains.max() == pytest.approx(exact.max(), rel=1e-4)


@pytest.mark.usefixtures("optimised")
def test_ask_memory_is_subquadratic_on_100_000_tasks():
    shapes = jax.eval_shape(lambda contexts: MGP.init(KEY, contexts, 50), jnp.zeros((100_000, 3)))
    assert jax.jit(MGP.ask).lower(shapes).compile().memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda state: mbtl.selector("best"), "unknown selector"),
        (lambda state: mbtl.selector("auto"), "unknown selector"),
        (lambda state: M.init(KEY, GRID, N + 1), "budget"),
        (lambda state: M.init(KEY, GRID, 0), "budget"),
        (lambda state: M.init(KEY, GRID[:, 0], K), "shape"),
        (lambda state: M.init(KEY, GRID * np.nan, K), "not finite"),
        (lambda state: M.init(KEY, GRID, K, weights=np.zeros(N)), "weights"),
        (lambda state: M.init(KEY, GRID, K, weights=np.ones(3)), "weights"),
        (lambda state: M.init(KEY, GRID, K, sources=np.arange(N)), "mask"),
        (lambda state: M.init(KEY, GRID, K, sources=np.zeros(N, bool)), "no task"),
        (lambda state: M.tell(state, 0, np.zeros(N + 1)), "shape"),
        (lambda state: M.tell(state, N, np.zeros(N)), "index"),
        (lambda state: M.fail(state, 1.5), "index"),
        (lambda state: M.claim(M.claim(state, 3), 3), "pending"),
        (lambda state: M.tell(ask_repeatedly(M, state, K)[1], 0, np.zeros(N)), "used up"),
        (lambda state: mbtl.replay(M, KEY, GRID, np.zeros((N, 3)), K), "returns"),
        (lambda state: mbtl.Selector("short", lambda *_: jnp.zeros(3)).ask(state), "60 scores"),
    ],
)
def test_invalid_input_error_names_cause(call, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        call(M.init(KEY, GRID, K))
