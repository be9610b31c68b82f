"""The rule of the plan `auto`, on simulated rows."""

import numpy as np
import pytest

from mbtl_jax.portfolio import plans
from mbtl_jax.portfolio.gains import estimate_gains

X = np.linspace(0, 1, 60)
SOURCES = np.arange(100) * 0.618 % 1  # a sequence that covers [0, 1] evenly


def make_inputs(rows, runs, generalist_mask, budget, **options):
    stage_runs, weights = plans.compute_stage_runs(budget), np.ones(len(X))
    defaults = {"stage_runs": stage_runs, "batch": stage_runs, "free_task_count": len(SOURCES)}
    arrays = np.reshape(rows, (-1, len(X))), np.array(runs, int), np.array(generalist_mask, bool)
    return plans.PlanInputs(*arrays, weights, weights, **defaults | options)


def simulate_plan(learning_curve, budgets, task_count=100, **options):
    """Return the runs of the specialists and of the generalist, and the last reason, after each of `budgets`.

    A specialist scores minus the distance, and the generalist `learning_curve(its runs)` on every target.
    """
    rows, runs, generalist_mask, specialist_count, generalist_runs = [], [], [], 0, 0
    for budget in budgets:
        while True:
            free_task_count = task_count - specialist_count
            inputs = make_inputs(
                rows, runs, generalist_mask, budget, free_task_count=free_task_count, **options
            )
            step = plans.select_auto_step(inputs, budget)
            if not (step.specialist_count or step.generalist_runs):
                break
            for source in SOURCES[specialist_count:][: step.specialist_count]:
                rows.append(-abs(X - source)), runs.append(1), generalist_mask.append(False)
            specialist_count += step.specialist_count
            if step.generalist_runs:
                generalist_runs += step.generalist_runs
                rows.append(0 * X + learning_curve(generalist_runs))
                runs.append(step.generalist_runs), generalist_mask.append(True)
    return specialist_count, generalist_runs, step.reason


def test_gains_equal_documented_formulas():
    rows = np.array([[0, 8, 0, 0], [1, 1, 1, 1], [0, 0, 9, 0], [2, 2, 2, 2], [7, 7, 7, 7], [4, 4, 4, 4.0]])
    mask, weights = np.array([0, 1, 0, 1, 1, 1], bool), np.array([1, 1, 2, 0.0])
    gains = estimate_gains(rows, np.array([1, 2, 1, 2, 2, 2]), mask, weights, remaining_runs=8)
    # Without one specialist, the value falls by 1/4 or 1. Doubling the generalist's runs added 2.
    assert gains.specialist == pytest.approx((1 / 4 + 1) / 2 * 2 * np.log(1 + 8 / 2) / 8)
    assert gains.generalist == pytest.approx((2 + 1 + 2 * 0) / 4 / 8)


@pytest.mark.parametrize("budgets", [[3], [5], [12], [13], [50], [5, 12], [12, 13, 40]], ids=str)
def test_better_kind_gets_all_runs_after_the_first_stages(budgets):
    stage_runs = plans.compute_stage_runs(budgets[0])
    for learning_curve in (lambda runs: 1 - 1 / runs, lambda _: 1):
        assert simulate_plan(learning_curve, budgets)[:2] == (stage_runs, budgets[-1] - stage_runs)
    assert simulate_plan(lambda _: -5, budgets)[:2] == (budgets[-1] - 2 * stage_runs, 2 * stage_runs)


def test_worse_generalist_continues_while_its_extrapolated_score_is_higher():
    assert simulate_plan(lambda runs: 0.5 - 3 / runs, [12])[1] == 11
    assert 2 < simulate_plan(lambda runs: -1 - 3 / runs, [12])[1] < 6


def test_random_limits_are_respected_and_budget_is_spent():
    rng = np.random.default_rng(0)
    for _ in range(100):
        budget, task_count, batch = rng.integers(1, 40, 3).tolist()
        count, runs, _ = simulate_plan(lambda _: rng.normal(-0.1, 0.1), [budget], task_count, batch=batch)
        assert count + runs == budget and 1 <= count <= task_count
        assert runs >= 2 or budget < plans.MIN_SPLIT_BUDGET


def test_unavailable_kind_leaves_budget_to_the_other():
    assert simulate_plan(lambda _: -5, [12], task_count=3)[:2] == (3, 9)
    assert simulate_plan(lambda _: 1, [12], generalist_error="it diverged")[:2] == (12, 0)
    assert "it diverged" in simulate_plan(lambda _: 1, [12], 3, generalist_error="it diverged")[2]


def test_min_gain_stops_only_when_both_gains_are_below_it():
    for learning_curve, kind in (lambda runs: 1 - 1 / runs, 1), (lambda _: -5, 0):
        *runs, reason = simulate_plan(learning_curve, [12], min_gain=0.03)
        assert runs[kind] > 2 and sum(runs) < 12 and "below min_gain" in reason


def test_failed_entries_count_as_worst():
    rows = [0 * X, np.where(X < 0.5, 1, np.nan), np.where(X < 0.5, 1, -np.inf)]
    gains = estimate_gains(np.array(rows) - [[0], [-1], [-1]], np.ones(3), np.arange(3) > 0, X * 0 + 1, 1)
    assert gains == (0, 0, 1)


def test_ceiling_stop_requires_training_gain():
    def is_stopped(rows, untrained_score, is_confirmed=True):
        options = {"untrained_score": untrained_score, "confirm_ceiling": lambda _: is_confirmed}
        inputs = make_inputs(rows, [1] * len(rows), [False] * len(rows), 12, **options)
        return "confidence" in plans.select_auto_step(inputs, 12).reason

    top, left = 0 * X + 500, np.where(X < 0.8, 500, 200)
    assert is_stopped([top, left], 20)
    assert not is_stopped([top, left], 20, is_confirmed=False)
    assert not any([is_stopped([top], 20), is_stopped([left, left], 20), is_stopped([top, top], 500)])
