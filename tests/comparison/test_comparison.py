import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from selection import reference
from selection.problems import GRID, K, N, make_mountain, make_uneven, run_selector

import mbtl_jax as mbtl
from mbtl_jax.comparison import protocol
from mbtl_jax.comparison.protocol import compare_matrix
from mbtl_jax.comparison.published import get_published_estimate
from mbtl_jax.comparison.results import aggregate_scores
from mbtl_jax.experiments.synthetic import METHODS, compare_row
from mbtl_jax.matrices import synthetic
from mbtl_jax.training import devices

RETURNS = np.stack([make_uneven(noise=2, seed=seed) for seed in range(3)])
LOW, SPAN = RETURNS.min(), np.ptp(RETURNS)
FAST_METHODS = ["independent", "random", "m", "oracle"]


def compare_methods(returns=RETURNS, methods=FAST_METHODS, **options):
    return compare_matrix(returns, GRID, **{"budget": K, "methods": methods, "trials": 8, **options})


def test_selector_statistics_follow_from_picks():
    held_out, fractions = RETURNS + np.random.default_rng(9).normal(size=RETURNS.shape), []
    multitask = np.full((2, N), LOW + 0.85 * SPAN)
    result = compare_methods(
        methods=None, trials=None, held_out=held_out, multitask=multitask, progress=fractions.append
    )
    assert list(result.methods) == [
        "independent",
        "multitask",
        "random",
        "gp",
        "m",
        "mgp",
        "adaptive",
        "oracle",
    ]
    assert (result.low, result.high) == (LOW, RETURNS.max())
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    mgp, oracle, random = (result.methods[name] for name in ("mgp", "oracle", "random"))
    assert mgp.picks[0].tolist() == run_selector(mbtl.selector("mgp"), RETURNS[0])[0]
    verdicts = [
        reference.is_mountain(GRID, mgp.picks[0, :k], RETURNS[0, mgp.picks[0, :k]]) for k in range(6, K)
    ]
    assert mgp.structure[0].tolist() == [-1] * 6 + verdicts
    rows, held_out_returns = (
        np.take_along_axis(entry, mgp.picks[:, :, None], 1) for entry in (RETURNS, held_out)
    )
    curve = (np.maximum.accumulate(rows, axis=1).mean(axis=(0, 2)) - LOW) / SPAN
    np.testing.assert_allclose(
        [*mgp.curve, mgp.mean, mgp.curve_mean.mean], [*curve, curve[-1], curve.mean()], 1e-6
    )
    assigned = np.take_along_axis(held_out_returns, rows.argmax(axis=1)[:, None], 1)
    assert mgp.held_out.mean == pytest.approx((assigned.mean() - LOW) / SPAN)
    scaled = (rows.max(axis=1) - RETURNS.min(axis=(0, 1))) / np.ptp(RETURNS, axis=(0, 1))
    assert mgp.per_target.mean == pytest.approx(scaled.mean())
    assert mgp.score.mean == pytest.approx((mgp.mean - random.mean) / (oracle.mean - random.mean))
    assert mgp.rounds_to_oracle[0.1] == 1 + (curve < oracle.mean - 0.1).sum()
    assert mgp.rounds_to_independent == 1 + (curve < result.methods["independent"].mean).sum()
    assert mgp.rounds_to_multitask == (1 + (curve < 0.85).sum() if curve[-1] >= 0.85 else None)
    assert result.methods["multitask"].mean == pytest.approx(0.85)


def test_random_equals_mean_over_all_sequences():
    returns, held_out = np.random.default_rng(0).random((2, 6, 6))
    result = compare_matrix(returns, np.arange(6)[:, None], budget=3, methods=["random"], held_out=held_out)
    sequences = np.array(list(permutations(range(6), 3)))
    rows, low, span = returns[sequences], returns.min(), np.ptp(returns)
    random = result.methods["random"]
    np.testing.assert_allclose(random.curve, (np.maximum.accumulate(rows, 1).mean(axis=(0, 2)) - low) / span)
    assigned = np.take_along_axis(held_out[sequences], rows.argmax(axis=1)[:, None], 1)
    assert random.held_out.mean == pytest.approx((assigned.mean() - low) / span)


def test_oracle_is_one_greedy_sequence():
    picks = []
    for _ in range(K):
        picks.append(max(range(N), key=lambda task: RETURNS[:, [*picks, task]].max(axis=1).mean()))
    assert compare_methods(methods=["oracle"], trials=None).methods["oracle"].picks.tolist() == [picks] * 3


def test_trials_mix_seeds_by_row():
    result = compare_methods(np.arange(3.0)[:, None, None] * np.ones((N, N)), ["independent"], trials=400)
    independent = result.methods["independent"]
    assert independent.seed_values.tolist() == [0, 0.5, 1]
    assert independent.values.std() == pytest.approx(np.sqrt(1 / 6 / N), rel=0.15)


def simulate_estimates(rng, noise_kind, seed_count, **options):
    """Compare methods on `seed_count` simulated training seeds, and return (mean, ci95) by statistic."""
    source_count, budget = (30, 12) if noise_kind == "collapse" else (8, 2)
    x = np.linspace(0, 1, source_count + 2)
    expected = 0.8 - 0.4 * np.abs(x[:, None] - x[None]) + 0.1 * (x[:, None] > 0.6)
    training_noise = {
        "per run": 0.03 * rng.normal(size=(seed_count, len(x), 1)),
        "per seed": 0.03 * rng.normal(size=(seed_count, 1, 1)),
        "collapse": -0.3 * (rng.random((seed_count, len(x), 1)) < 0.15),
    }[noise_kind]
    returns, held_out = expected + training_noise + 0.01 * rng.normal(size=(2, seed_count, len(x), len(x)))
    # Two rows that cannot be picked fix the joint and per-target scales for any number of seeds.
    returns[:, 0], returns[:, -1] = -0.1, 1.2 + 0.3 * x
    methods = ["independent", "random", "oracle", *["gp"] * (budget == 2)]
    result = compare_matrix(
        returns,
        x[:, None],
        budget=budget,
        methods=methods,
        held_out=held_out,
        sources=(x > 0) & (x < 1),
        **options,
    )
    estimates = {("independent", "score"): aggregate_scores([result])["independent"]}
    for name, method in result.methods.items():
        estimates |= {(name, field): getattr(method, field) for field in ("held_out", "per_target")}
        estimates[name, "value"] = method
        if name != "independent":
            estimates[name, "curve_mean"] = method.curve_mean
        if name == "gp":
            estimates[name, "score"] = method.score
    return {key: (value.mean, value.ci95) if value else (np.nan, np.nan) for key, value in estimates.items()}


@pytest.mark.parametrize("noise_kind", ["per run", "per seed", "collapse"])
def test_three_seed_intervals_cover_population_value(noise_kind):
    rng = np.random.default_rng(0)
    population = simulate_estimates(rng, noise_kind, 1000, trials=None)
    repeats = [simulate_estimates(rng, noise_kind, 3, trials=12, seed=seed) for seed in range(150)]
    for (name, field), (expected, _) in population.items():
        means, widths = np.array([repeat[name, field] for repeat in repeats]).T
        means, widths = means[np.isfinite(means)], widths[np.isfinite(means)]
        if noise_kind == "collapse" and (name == "oracle" or field == "score"):
            # The oracle picks sources that collapsed in none of the three seeds that also score it, so it
            # is biased upwards, and so is the denominator of a score. Their intervals exclude that bias.
            assert means.mean() - expected > 3 * means.std() / np.sqrt(len(means)), (name, field)
            expected = means.mean()
        assert (np.abs(means - expected) > widths).mean() <= 0.1, (name, field)


def test_trial_interval_is_narrower_than_seed_interval():
    result = compare_methods(methods=["independent"], trials=100).methods["independent"]
    assert result.trial_ci95 == pytest.approx(1.984 * result.values.std(ddof=1) / 10, rel=1e-3)
    assert result.ci95 > 3 * result.trial_ci95


def test_results_are_invariant_to_task_order_with_random_ties():
    order, methods = np.random.default_rng(1).permutation(N), ["independent", "random", "mgp", "oracle"]
    original = compare_methods(methods=methods)
    shuffled = compare_matrix(
        RETURNS[:, order][:, :, order], GRID[order], budget=K, methods=methods, trials=8
    )
    for name in methods:
        np.testing.assert_allclose(shuffled.methods[name].values, original.methods[name].values, rtol=1e-6)
    np.testing.assert_array_equal(order[shuffled.methods["mgp"].picks], original.methods["mgp"].picks)
    assert len(np.unique(original.methods["mgp"].picks[:, :6], axis=0)) > 4


def test_source_mask_excludes_missing_rows():
    allowed = np.arange(N) % 4 == 0
    result = compare_methods(np.where(allowed[:, None], RETURNS, np.nan), budget=15, sources=allowed)
    best = (RETURNS[:, allowed].max(axis=1).mean(axis=1) - result.low) / (result.high - result.low)
    for name in "random", "m", "oracle":
        np.testing.assert_allclose(result.methods[name].seed_values, best, rtol=1e-6)
    assert result.mean_diagonal == pytest.approx(RETURNS[:, allowed, allowed].mean())
    assert (result.failed, result.missing, result.source_count) == (0, 0, 15)
    with pytest.raises(mbtl.InputError, match="more than the 15 sources"):
        compare_methods(budget=16, sources=allowed)


def test_minimise_equals_negated_returns():
    costs, returns = (
        compare_methods(-RETURNS, minimise=True, held_out=-RETURNS),
        compare_methods(held_out=RETURNS),
    )
    assert [entry.held_out for entry in costs.methods.values()] == [
        entry.held_out for entry in returns.methods.values()
    ]
    assert (costs.low, costs.mean_diagonal) == (-returns.low, -returns.mean_diagonal)


def test_missing_returns_count_as_worst():
    sparse = RETURNS.copy()
    sparse[0, ::3], sparse[1, 5, 7], sparse[2, 1, 1] = np.nan, np.inf, -np.inf
    finite = np.isfinite(sparse)
    result, filled = (
        compare_methods(sparse, held_out=sparse),
        compare_methods(np.where(finite, sparse, sparse[finite].min())),
    )
    assert (result.failed, result.missing) == (N // 3, 2)
    for name in "independent", "random", "oracle":
        assert result.methods[name].mean == pytest.approx(filled.methods[name].mean)
    for method in result.methods.values():
        assert method.held_out.mean == pytest.approx(method.mean)
        assert 0 < method.per_target.mean < 1


def test_saturated_matrix_has_no_scores():
    result = compare_methods(np.full((2, N, N), 500))
    for method in result.methods.values():
        assert [method.mean, method.per_target.mean] == pytest.approx([1, 1])
        assert method.score is None
    assert aggregate_scores([result]) == dict.fromkeys(FAST_METHODS)


def test_evaluation_noise_gap_gives_no_score():
    returns, held_out_returns = np.random.default_rng(0).normal(size=(2, 20, N, N))
    assert (
        compare_methods(returns, ["oracle"], trials=None, held_out=held_out_returns).methods["oracle"].score
        is None
    )


def test_one_seed_gives_no_interval():
    for method in compare_methods(RETURNS[0]).methods.values():
        assert method.ci95 is method.score.ci95 is method.across_seeds.ci95 is None
        assert method.seed_values == pytest.approx([method.mean])


def test_float16_does_not_overflow():
    half = ((RETURNS - LOW) / SPAN * 120_000 - 60_000).astype(np.float16)
    for narrow, wide in zip(
        compare_methods(half).methods.values(),
        compare_methods(half.astype(float)).methods.values(),
        strict=True,
    ):
        assert narrow.mean == pytest.approx(wide.mean)


def test_custom_selector_picks_are_equal_under_vmap(monkeypatch):
    custom = mbtl.Selector("custom", lambda history, memory, key: jax.random.normal(key, (N,)) - history.best)
    unbatched = compare_methods(methods=[custom]).methods["custom"]
    assert len(np.unique(unbatched.picks, axis=0)) == 8
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("mbtl_jax.comparison.selector_trials.ACCELERATOR_BATCH_ENTRIES", 3 * 1024 * N)
    np.testing.assert_array_equal(compare_methods(methods=[custom]).methods["custom"].picks, unbatched.picks)


def test_aggregate_averages_scored_rows():
    rows = [
        compare_methods(),
        compare_methods(np.stack([make_mountain(seed=seed) for seed in range(3)]), FAST_METHODS[1:]),
    ]
    scores = [row.methods["m"].score for row in rows]
    result = aggregate_scores([*rows, compare_methods(np.ones((N, N)))])
    assert result["m"].mean == pytest.approx((scores[0].mean + scores[1].mean) / 2)
    assert result["m"].ci95 == pytest.approx(np.hypot(scores[0].ci95, scores[1].ci95) / 2)
    assert (result["random"].mean, result["oracle"].mean) == pytest.approx((0, 1))
    assert result["independent"] is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"returns": RETURNS[:, :5]}, "shape"),
        ({"returns": RETURNS * np.nan}, "no finite"),
        ({"returns": RETURNS.astype(str)}, "numbers"),
        ({"held_out": RETURNS[:2]}, "2 seeds"),
        ({"multitask": np.ones(3)}, "multitask must"),
        ({"budget": N + 1}, "budget"),
        ({"trials": 0}, "trials"),
        ({"seed": -1}, "seed"),
        ({"methods": ["best"]}, "unknown method"),
        ({"methods": ["m", "m"]}, "twice"),
        ({"methods": ["multitask"]}, "multi-task"),
    ],
)
def test_invalid_input_error_names_cause(options, cause):
    with pytest.raises(mbtl.InputError, match=cause):
        compare_methods(**options)


def test_every_synthetic_row_has_published_figures():
    assert [len(rows) for rows in synthetic.TABLES.values()] == [8, 8, 8, 12, 4]
    for table, rows in synthetic.TABLES.items():
        assert all(
            get_published_estimate(table, row, method) for row in rows for method in {*METHODS} - {"adaptive"}
        )
    assert get_published_estimate("benchmarks", "pendulum", "m") is None


@pytest.mark.parametrize("row", synthetic.get_table("synthetic-3d-noise0"))
def test_noise_free_rows_match_published(row):
    result = compare_row("synthetic-3d-noise0", row, methods=["random", "m", "oracle"], trials=1)
    for name, tolerance in ("random", 0.001), ("m", 0.007), ("oracle", 0.0002):
        assert result.methods[name].mean == pytest.approx(
            get_published_estimate("synthetic-3d-noise0", row, name).mean, abs=tolerance
        )


def test_noisy_row_baselines_match_published():
    table, row = "synthetic-3d-noise30", "f=linear g=linear h=non-distance"
    result = compare_row(table, row, methods=["random", "oracle"])
    assert result.methods["random"].mean == pytest.approx(
        get_published_estimate(table, row, "random").mean, abs=0.001
    )
    assert result.methods["oracle"].mean == pytest.approx(
        get_published_estimate(table, row, "oracle").mean, abs=0.0002
    )


def test_gp_and_mgp_match_published_row():
    table, row = "synthetic-3d-noise5", "f=constant g=constant h=non-distance"
    problem = synthetic.get_table(table)[row]
    returns = problem.generate_returns()
    result = compare_matrix(returns[:20], problem.tasks, budget=50, methods=["gp", "mgp"], trials=None)
    # The paper scales by the range of all 100 matrices, which is wider than that of the first 20.
    low, span = float(returns.min()), float(np.ptp(returns))
    factor = (result.high - result.low) / span
    for name, method in result.methods.items():
        published = get_published_estimate(table, row, name)
        # The 95% interval of a difference of two means. The clustering selector is 0.04 lower on this row.
        tolerance = np.hypot(published.ci95, factor * method.ci95)
        assert (result.low - low) / span + factor * method.mean == pytest.approx(
            published.mean, abs=tolerance
        )


def test_picks_do_not_depend_on_other_methods():
    names = ["gp", "m", "mgp", "m+random", "gp+random", "adaptive"]
    joint = compare_methods(methods=names).methods
    for name in names:
        single = compare_methods(methods=[name]).methods[name]
        for field in ("picks", "strategy", "structure", "values"):
            np.testing.assert_array_equal(getattr(joint[name], field), getattr(single, field))
    assert all(set(joint[name].strategy.ravel()) == {0, 1} for name in ("mgp", "m+random"))


def test_switch_reuses_programs_of_its_branches():
    traces = []

    def score_tasks(history, memory, key):
        traces.append(1)
        return history.nearest

    branches = [mbtl.Selector(name, score_tasks) for name in "ab"]
    switch = mbtl.switch("ab", lambda history, verdict: history.told_count % 2, branches)
    compare_methods(methods=[*branches, switch])
    assert len(traces) == len(branches)


def test_nested_switch_in_trials_matches_compiled_switch():
    def make_counter(name, sign):
        """Return a selector whose picks depend on how many times it has been chosen."""
        return mbtl.Selector(
            name,
            lambda history, count, key: sign * jnp.cos(count * jnp.arange(N)),
            start=lambda history: jnp.float32(0),
            learn=lambda history, count: count + 1.5,
        )

    a, b, c = make_counter("a", 1), make_counter("b", -1), make_counter("c", 2)
    inner = mbtl.switch("inner", lambda history, verdict: history.best.argmax() % 2, [b, c], warmup=3)
    outer = mbtl.switch("outer", lambda history, verdict: history.told_count % 3 > 0, [a, inner], warmup=2)
    # Replacing a function hides the switch from the trials, so it runs as one compiled `ask`.
    compiled = replace(outer, name="compiled", blind=lambda history: False)
    result = compare_methods(methods=[outer, compiled]).methods
    assert set(result["outer"].strategy.ravel()) == {0, 1, 2}
    for field in ("picks", "strategy", "structure"):
        np.testing.assert_array_equal(getattr(result["outer"], field), getattr(result["compiled"], field))


def test_error_in_one_method_cancels_others(monkeypatch):
    started, run_trials, outcomes = threading.Event(), protocol.run_selector_trials, []

    def repeat_trials(*args):
        started.set()
        try:
            for _ in range(200):
                run_trials(*args)
        except CancelledError:
            outcomes.append("cancelled")

    monkeypatch.setattr(devices, "get_thread_count", lambda: 3)
    monkeypatch.setattr(protocol, "run_selector_trials", repeat_trials)
    monkeypatch.setattr(protocol.baselines, "evaluate_oracle", lambda *_, **__: started.wait(30) / 0)
    with pytest.raises(ZeroDivisionError):
        mbtl.compare_matrix(np.eye(4), np.arange(4.0)[:, None], budget=2, methods=["m"])
    assert outcomes == ["cancelled"]
