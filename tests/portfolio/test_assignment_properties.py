"""Invariants of the smoothed assignment, checked on random rows."""

import tracemalloc

import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.studies.portfolio import Pick
from mbtl_jax.tasks.neighbours import find_neighbours

LINE = mbtl.grid(mbtl.Axis("x", 0, 1, 20))
GRID = mbtl.grid(mbtl.Axis("x", 0, 1, 16), mbtl.Axis("y", 0, 1, 16))
TASK_SETS = (LINE, GRID, mbtl.Tasks(np.random.default_rng(0).random((60, 3))))


def generate_problems(missing_fractions=(0, 0.4)):
    """Yield a generator, tasks, rows [4, N] with unequal noise, and their episode counts."""
    for seed in range(18):
        rng, tasks = np.random.default_rng(seed), TASK_SETS[seed % 3]
        distances = np.abs(rng.random((4, 1, len(tasks.names))) - tasks.contexts[None]).sum(axis=2)
        noise = rng.choice([0.01, 0.3, 1], (4, 1)) * rng.normal(size=distances.shape)
        is_missing = rng.random(distances.shape) < rng.choice(missing_fractions)
        is_missing[0] = False
        rows = np.where(is_missing, np.nan, rng.normal(size=len(tasks)) - distances + noise)
        yield rng, tasks, rows, rng.integers(1, 6, rows.shape) * ~is_missing


def assign_rows(tasks, rows, episodes=None):
    return np.nanargmax(smooth_returns(tasks.neighbours, np.array(rows, float), episodes).mean, axis=0)


def test_dominated_row_does_not_change_assignment():
    for rng, tasks, rows, episodes in generate_problems():
        extra = rows[rng.integers(4)] - rng.exponential(rng.choice([1e-3, 100]), len(tasks))
        extra[rng.random(len(tasks)) < 0.5] = np.nan
        actual = assign_rows(tasks, [*rows, extra], np.vstack([episodes, np.isfinite(extra)]))
        np.testing.assert_array_equal(actual, assign_rows(tasks, rows, episodes))


def test_low_noisy_row_does_not_change_choice_between_others():
    for rng, tasks, rows, episodes in generate_problems(missing_fractions=[0]):
        extra = rng.uniform(-1000, -500, len(tasks))
        extra[rng.integers(len(tasks))] = 10  # The best entry of one target, so no row dominates this one.
        extra[extra < -900] = np.nan
        estimates = smooth_returns(
            tasks.neighbours, np.vstack([rows, extra]), np.vstack([episodes, extra > -900])
        ).mean
        np.testing.assert_array_equal(estimates[:4].argmax(axis=0), assign_rows(tasks, rows, episodes))


@pytest.mark.parametrize("noisy_row", [[0, -1000], [101, -1000], [1200, -1000]], ids=str)
def test_locally_dominated_row_is_not_assigned_where_missing(noisy_row):
    rows = np.array([[100, 100] * 10, [np.nan, 50] * 10, noisy_row * 10])
    rows[1, -1] = 200
    assert 1 not in assign_rows(LINE, rows)[:12]


def test_noisy_contender_does_not_smooth_noise_free_rows():
    rng, x = np.random.default_rng(0), GRID.contexts[:, 0]
    exact = np.stack([-np.abs(x - GRID.contexts[:, 1]), 0 * x - 0.08])
    noisy_row = np.where(x > 0.8, 2, -rng.uniform(2, 30, len(x)))
    np.testing.assert_array_equal(
        assign_rows(GRID, [*exact, noisy_row])[x < 0.7], exact.argmax(axis=0)[x < 0.7]
    )


def test_assignment_is_invariant_to_row_order_and_units():
    for rng, tasks, rows, episodes in generate_problems():
        expected, order = assign_rows(tasks, rows, episodes), rng.permutation(4)
        np.testing.assert_array_equal(order[assign_rows(tasks, rows[order], episodes[order])], expected)
        for scale, offset in (1e-9, 0), (1e9, -1e12):
            np.testing.assert_array_equal(assign_rows(tasks, scale * rows + offset, episodes), expected)
        # Only the ratios of the episode counts matter: the rows themselves show how noisy an episode is.
        np.testing.assert_array_equal(assign_rows(tasks, rows, 100 * episodes), expected)


def test_moderate_noise_on_smooth_rows_has_lower_regret_than_argmax():
    rng, tasks = np.random.default_rng(0), mbtl.grid(*(mbtl.Axis(name, 0, 1, 6) for name in "xyz"))
    true_returns = -np.abs(rng.random((12, 1, 3)) - tasks.contexts[None]).sum(axis=2)
    rows = true_returns + 0.12 * rng.normal(size=true_returns.shape)
    regrets = true_returns.max(axis=0) - true_returns
    smoothed_regret, argmax_regret = (
        regrets[assignment, range(216)].mean()
        for assignment in (assign_rows(tasks, rows), rows.argmax(axis=0))
    )
    assert smoothed_regret < 0.56 * argmax_regret


@pytest.mark.parametrize("sign", [1, -1])
def test_worst_infinity_is_failure_not_missing_entry(tmp_path, sign):
    rows = sign * np.repeat([[10.0], [5], [4], [3], [2], [1]], 256, axis=1)
    rows[0, 2], rows[0, 3] = -sign * np.inf, np.nan
    minimise, expected = sign < 0, [0, 0, 1, 0]
    assert mbtl.assign(GRID.contexts, rows, minimise=minimise)[:4].tolist() == expected
    picks = [Pick(task, "m") for task in range(6)]
    assert mbtl.Portfolio(GRID, picks, rows, minimise=minimise).assignment[:4].tolist() == expected

    study = mbtl.Study.create(tmp_path, GRID, 2, method="random", minimise=minimise)
    study.tell(0, rows[0])
    assert study.tell(0, rows[0]) == "unchanged" and study.status()["covered"] == 254
    study.tell(1, rows[1])
    assert study.portfolio().assignment[:4].tolist() == expected
    assert study.status()["value"] == pytest.approx(sign * (10 - 5 / 256))
    study.tell(0, {0: -sign * np.inf, 2: sign * 10}, replace=True)
    assert study.portfolio().assignment[:4].tolist() == [1, 0, 0, 0]


def test_nan_with_episodes_is_failure():
    rows = np.repeat([[10.0], [5], [4], [3], [2], [1]], 256, axis=1)
    rows[0, 2] = np.nan
    assert mbtl.assign(GRID.contexts, rows, episodes=np.ones(rows.shape))[:4].tolist() == [0, 0, 1, 0]


def test_run_study_keeps_worst_infinity_in_row_with_exception():
    def evaluate(policy, context):
        return {2: -np.inf}.get(context["x"], 10 / context["x"]) if policy == 0 else 1

    tasks = mbtl.grid(mbtl.Axis("x", 0, 4, 5))
    result = mbtl.run_study(tasks, lambda context: context["x"], evaluate, 2, method="random", sources=[0, 4])
    assert result.assignment.tolist() == [4, 0, 4, 0, 0]


@pytest.mark.parametrize("one_hot", [False, True])
def test_memory_does_not_grow_with_category_count(one_hot):
    def measure_peak_bytes(category_count):
        labels = [f"game{index}" for index in range(category_count)]
        tasks = mbtl.grid(mbtl.Axis.categories("game", labels), mbtl.Axis("x", 0, 1, 240 // category_count))
        rows, steps = np.random.default_rng(0).normal(size=(3, 240)), tasks.coordinates.T.astype(np.float32)
        tracemalloc.start()
        try:
            smooth_returns(find_neighbours(steps) if one_hot else tasks.neighbours, rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(80) < 1.5 * measure_peak_bytes(4)


def test_many_categories_keep_numeric_neighbours():
    tasks = mbtl.grid(
        mbtl.Axis.categories("game", [f"game{index}" for index in range(50)]), mbtl.Axis("x", 0, 1, 3)
    )
    assert tasks.neighbours.index[76][tasks.neighbours.mask[76]].tolist() == [75, 77]
