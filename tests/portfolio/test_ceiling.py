"""`auto` stops early only after a test on new episodes."""

import numpy as np
import pytest
import toy_envs
from run_helpers import run_suite

import mbtl_jax as mbtl
from mbtl_jax.portfolio import ceiling
from mbtl_jax.runs.schedule import Schedule
from mbtl_jax.suites.experiment import Experiment


def measure_stop_rate(miss_rates, weights, run_count=200, test_count=12):
    """Return the fraction of simulated runs in which any of `test_count` tests confirms the ceiling."""
    rng = np.random.default_rng(0)

    def evaluate(counts, draw):
        return 1 - rng.binomial(counts, miss_rates) / np.maximum(counts, 1)

    def run_test():
        options = {"episodes_per_draw": 4, "test_count": test_count, "rng": rng}
        return ceiling.confirm_ceiling(1.0, weights, evaluate, **options)

    return np.mean([any(run_test() for _ in range(test_count)) for _ in range(run_count)])


def test_false_stop_rate_is_within_error_rate():
    assert measure_stop_rate(ceiling.MAX_MISS_RATE, np.ones(1000)) <= ceiling.ERROR_RATE


def test_ceiling_is_confirmed_on_tasks_that_have_weight():
    miss_rates = np.array([0, 0, 0.5])
    assert measure_stop_rate(miss_rates, np.array([1.0, 2, 0]), run_count=1) == 1
    assert measure_stop_rate(miss_rates, np.ones(3), run_count=1) == 0


@pytest.mark.parametrize(("success_rate", "policy_count"), [(1.0, 2), (0.95, 3)])
def test_auto_stops_only_if_new_episodes_reach_ceiling(tmp_path, monkeypatch, success_rate, policy_count):
    """Every screening episode succeeds by chance. Later draws show the true `success_rate`."""

    def simulate_rows(_, policies, episode_mask, draw=0, thread_count=None):
        successes = np.random.default_rng(draw).random(episode_mask.shape) < (success_rate if draw else 1)
        successes &= thread_count is not None  # Only untrained policies are evaluated without it.
        means = np.ma.array(successes, mask=~episode_mask).mean(axis=1).filled(np.nan)
        return np.tile(means, (len(policies), 2, 1))

    monkeypatch.setattr(Experiment, "evaluate_policies", simulate_rows)
    monkeypatch.setattr(Experiment, "precompile_specialists", lambda *_: [])
    monkeypatch.setattr(Schedule, "_compatibility_error", "this test trains specialists only")
    monkeypatch.setattr(mbtl.Study, "ready", lambda _: False)
    run = run_suite(toy_envs.suite.with_settings(budget=3), "auto", tmp_path)
    assert len(run.sources) == policy_count
    assert ("99% confidence" in run.decisions[-1].reason) == (policy_count == 2)
