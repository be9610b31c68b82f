"""Smoothed assignment and episode allocation, on problems with known expected returns."""

import jax
import numpy as np
import pytest
from scipy.stats import ttest_rel

import mbtl_jax as mbtl
from mbtl_jax.portfolio import episode_allocation
from mbtl_jax.portfolio.episode_allocation import Scores
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.studies.portfolio import Pick

GRID = mbtl.grid(mbtl.Axis("x", 0, 1, 16), mbtl.Axis("y", 0, 1, 16))
POINT_SET = mbtl.Tasks(np.random.default_rng(0).random((256, 2)))


def make_peaked_returns(tasks, seed=0):
    """Return [6, N]: each policy peaks at a random context, and the tasks' difficulties vary widely."""
    rng = np.random.default_rng(seed)
    distances = np.abs(rng.random((6, 1, tasks.contexts.shape[1])) - tasks.contexts[None]).sum(axis=2)
    return 3 * rng.normal(size=(1, len(tasks))) - distances


def compute_regret(true_returns, assignment):
    return (true_returns.max(axis=0) - true_returns[assignment, np.arange(true_returns.shape[1])]).mean()


def assign_with_numpy(tasks, rows):
    return np.nanargmax(smooth_returns(tasks.neighbours, rows).mean, axis=0)


def add_noise(true_returns, std, seed=1):
    return true_returns + std * np.random.default_rng(seed).normal(size=true_returns.shape)


@pytest.mark.parametrize("tasks", [GRID, POINT_SET])
def test_smoothing_halves_regret_of_argmax(tasks):
    true_returns = make_peaked_returns(tasks)
    rows = add_noise(true_returns, 0.3)
    argmax_regret = compute_regret(true_returns, rows.argmax(axis=0))
    assert compute_regret(true_returns, mbtl.assign(tasks.contexts, rows)) < 0.5 * argmax_regret


@pytest.mark.parametrize("tasks", [GRID, POINT_SET, mbtl.grid(mbtl.Axis("x", 0, 1, 40))])
@pytest.mark.parametrize("seed", range(5))
def test_noise_free_rows_have_no_regret(tasks, seed):
    continuous = make_peaked_returns(tasks, seed)
    for rows in continuous, continuous + (tasks.contexts[:, 0] > 0.6) * np.arange(6)[:, None]:
        assert compute_regret(rows, assign_with_numpy(tasks, rows)) == 0


def test_deterministic_crop_matrix_has_negligible_regret():
    matrix = mbtl.load_matrix("benchmarks/matrices/crop.npz")
    for seed, returns in enumerate(matrix.returns):
        rows = returns[np.random.default_rng(seed).choice(216, 12, replace=False)]
        assert compute_regret(rows, assign_with_numpy(matrix.tasks, rows)) < 1e-4 * rows.mean()


def test_smoothing_preserves_discontinuities_and_isolated_peaks():
    true_returns = np.stack([GRID.contexts[:, 0] < 0.5, np.full(256, 0.8), np.arange(256) == 200]).astype(
        float
    )
    true_returns[2] *= 2
    np.testing.assert_array_equal(
        assign_with_numpy(GRID, add_noise(true_returns, 0.04)), true_returns.argmax(axis=0)
    )


def test_missing_entries_are_filled_and_empty_row_is_never_assigned():
    true_returns = make_peaked_returns(GRID)
    rows = np.where(np.random.default_rng(2).random(true_returns.shape) < 0.4, true_returns, np.nan)
    argmax_regret = compute_regret(true_returns, np.nan_to_num(rows, nan=-99).argmax(axis=0))
    assert compute_regret(true_returns, mbtl.assign(GRID.contexts, rows)) < 0.1 * argmax_regret
    rows[3] = np.inf
    assert set(np.asarray(mbtl.assign(GRID.contexts, rows))) <= {0, 1, 2, 4, 5}
    assert set(np.asarray(mbtl.assign(GRID.contexts, rows * np.nan))) == {-1}


def test_assignment_is_invariant_to_units_order_sign_and_vmap():
    rows, order = add_noise(make_peaked_returns(GRID), 0.3), np.random.default_rng(3).permutation(256)
    assignment = np.asarray(mbtl.assign(GRID.contexts, rows))
    np.testing.assert_array_equal(mbtl.assign(GRID.contexts * [1e-3, 50] + 7, 1e9 + 40 * rows), assignment)
    np.testing.assert_array_equal(mbtl.assign(GRID.contexts[order], rows[:, order]), assignment[order])
    np.testing.assert_array_equal(mbtl.assign(GRID.contexts, -rows, minimise=True), assignment)
    np.testing.assert_array_equal(assign_with_numpy(GRID, rows), assignment)
    batched = jax.jit(jax.vmap(mbtl.assign, (None, 0)))(GRID.contexts, np.stack([rows, rows[::-1]]))
    np.testing.assert_array_equal(batched, [assignment, 5 - assignment])


def test_entry_with_more_episodes_is_smoothed_less():
    rows, episodes = add_noise(np.zeros((4, 256)), 1), np.ones((4, 256))
    rows[0, 100], episodes[:, 100] = 1.5, 1000
    assert smooth_returns(GRID.neighbours, rows).mean[0, 100] < 1.1
    assert smooth_returns(GRID.neighbours, rows, episodes).mean[0, 100] == pytest.approx(1.5, abs=0.02)


def test_neighbour_search_is_accurate_with_linear_memory():
    tasks = mbtl.Tasks(np.random.default_rng(0).random((3000, 3)))
    neighbours = tasks.neighbours
    distances = ((neighbours.steps[:300, None] - neighbours.steps[None]) ** 2).sum(axis=2)
    closest = distances.argsort(axis=1)[:, 1:7]
    assert (closest[:, :, None] == neighbours.index[:300, None]).any(axis=2).mean() > 0.95

    def count_largest_array_entries(task_count):
        program = jax.jit(mbtl.assign).lower(np.zeros((task_count, 3)), np.zeros((4, task_count))).as_text()
        shapes = {part.partition(">")[0] for part in program.split("tensor<")[1:] if "index" not in part[:20]}
        return max(np.prod([int(size) for size in shape.split("x")[:-1]]) for shape in shapes)

    assert count_largest_array_entries(200_000) <= 200 * 200_000


def test_transposed_rows_are_rejected():
    with pytest.raises(mbtl.InputError, match=r"shape \[k, 256\], not \[256, 6\]"):
        mbtl.assign(GRID.contexts, make_peaked_returns(GRID).T)


def test_portfolio_assigns_by_smoothed_rows_and_skips_failures():
    rows, picks = add_noise(make_peaked_returns(GRID), 0.3), [Pick(task, "m") for task in range(6)]
    assignment = mbtl.Portfolio(GRID, picks, rows).assignment
    np.testing.assert_array_equal(assignment, assign_with_numpy(GRID, rows))
    np.testing.assert_array_equal(
        mbtl.Portfolio(GRID, picks, rows, smoothed=False).assignment, rows.argmax(axis=0)
    )
    rows[0, 50] = np.nan
    rows[0] += 100
    assert mbtl.Portfolio(GRID, picks, rows).assignment[50] == 0
    assert mbtl.Portfolio(GRID, picks, rows, episodes=np.ones(rows.shape, int)).assignment[50] != 0


def measure_allocation_regrets(seed, episode_budget):
    """Return the regret of `allocate_episodes`, and of even allocations of its budget and of what it used."""
    true_returns, rng = make_peaked_returns(GRID, seed), np.random.default_rng(seed)

    def evaluate(entry_mask, episodes):
        shared_noise, entry_noise = rng.normal(size=(1, 256)), rng.normal(size=true_returns.shape)
        rows = true_returns + (3 * shared_noise + 0.1 * entry_noise) / episodes**0.5
        return np.where(entry_mask, rows, np.nan)

    screening = Scores(evaluate(True, 1), np.ones(true_returns.shape, int))
    total_budget = episode_budget * true_returns.size
    scores = episode_allocation.allocate_episodes(
        GRID.neighbours, screening, np.ones(256), lambda mask, _: evaluate(mask, 2), 2, total_budget
    )
    assert scores.episodes.sum() <= total_budget and scores.episodes.min() == 1
    assignments = (
        smooth_returns(GRID.neighbours, *scores).mean.argmax(axis=0),
        assign_with_numpy(GRID, evaluate(True, episode_budget)),
        assign_with_numpy(GRID, evaluate(True, scores.episodes.mean())),
    )
    return [compute_regret(true_returns, assignment) for assignment in assignments]


def test_episode_allocation_beats_even_allocation_of_full_budget():
    """A run without allocation spends the full budget on every entry, so that is the documented baseline."""
    regrets = [measure_allocation_regrets(seed, episode_budget=4) for seed in range(16)]
    allocated, even_full_budget, even_same_episodes = np.transpose(regrets)
    assert ttest_rel(allocated, even_full_budget, alternative="less").pvalue < 0.01
    # The allocation stops early, after about 2.5 episodes per entry. At that cost its advantage is larger.
    assert allocated.mean() < 0.6 * even_same_episodes.mean()


@pytest.mark.parametrize("sign", [1, -1])
def test_merged_scores_stay_within_observed_range(sign):
    scores = Scores(sign * np.array([[500.0], [490], [500]]), np.ones((3, 1), int))
    entry_mask, new_rows = np.array([[True], [True], [False]]), sign * np.array([[500.0], [500], [np.nan]])
    merged = episode_allocation.merge_scores(scores, scores.rows, entry_mask, new_rows, 1)
    assert (sign * merged.rows).ravel().tolist() == [500, 495, 500]


def test_merge_averages_episodes_and_shifts_unevaluated_entries():
    scores = Scores(np.array([[4.0], [2], [1]]), np.ones((3, 1), int))
    entry_mask, new_rows = np.array([[True], [True], [False]]), np.array([[12.0], [14], [np.nan]])
    merged = episode_allocation.merge_scores(scores, scores.rows, entry_mask, new_rows, 3)
    assert merged.rows.ravel().tolist() == [10, 11, 8.5] and merged.episodes.ravel().tolist() == [4, 4, 1]


@pytest.mark.parametrize("sign", [1, -1])
def test_portfolio_value_with_missing_entries_stays_within_observed_range(sign):
    rows = sign * np.array([[400, 400, 500, 500, 400, 400], [500, 500, np.nan, np.nan, 500, 500]])
    tasks, picks = mbtl.grid(mbtl.Axis("x", 0, 1, 6)), [Pick(0, "m", None), Pick(5, "m", None)]
    portfolio = mbtl.Portfolio(tasks, picks, rows, minimise=sign < 0)
    assert sign * portfolio.expected[1, 2] > 500
    assert sign * portfolio.values()[-1] == 500
