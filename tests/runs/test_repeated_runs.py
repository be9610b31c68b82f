"""Many runs in one process."""

import logging

import jax
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax import compilation
from mbtl_jax.suites.settings import resolve_stored_settings


def test_second_run_reuses_all_compiled_programs(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("mbtl_jax.workflows.training.write_portfolio_report", lambda *_: None)
    suite = toy_envs.suite.with_settings(budget=9)
    mbtl.run(suite, tmp_path / "first")
    jax.config.update("jax_log_compiles", True)  # The context manager would not reach the worker threads.
    try:
        with caplog.at_level(logging.WARNING):
            assert mbtl.run(suite, tmp_path / "second", seed=1, tasks=mbtl.grid(*suite.axes)).general.any()
    finally:
        jax.config.update("jax_log_compiles", False)
    assert [message for message in caplog.messages if "Compiling" in message] == []


def test_equal_settings_give_identical_environment():
    """Compiled programs are cached by the environment's identity."""
    integer_axes = [mbtl.Axis("goal", 0, 2, 3, whole=True)]
    assert (
        toy_envs.suite.with_settings(axes=integer_axes).env
        is toy_envs.suite.with_settings(axes=integer_axes).env
    )
    manifest = {"settings": {"suite": "brax-walker2d", "environment": {"reset_interval": 32}}}
    first, second = (resolve_stored_settings(toy_envs.suite, manifest)[0].env for _ in range(2))
    assert first is second and first.reset_interval == 32 != toy_envs.suite.env.reset_interval
    first, equal, other = (
        mbtl.showing_context(toy_envs.goal_bandit_env, mbtl.grid(mbtl.Axis("goal", 1, 2, 2, log=log)))
        for log in (False, False, True)
    )
    assert first is equal is not other


@pytest.mark.skipif(not compilation.MAPPINGS_PATH.exists(), reason="the limit is Linux's")
@pytest.mark.parametrize(("limit", "expected_count"), [(10, 1), (10**9, 0)])
def test_compiled_programs_are_released_near_mapping_limit(tmp_path, monkeypatch, limit, expected_count):
    calls = []
    (tmp_path / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(compilation, "MAPPING_LIMIT_PATH", tmp_path / "limit")
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    monkeypatch.setattr("mbtl_jax.workflows.training.build_matrix", lambda *_, **__: None)
    mbtl.matrix(toy_envs.suite, tmp_path / "matrix.npz", checked=False)
    assert len(calls) == expected_count
