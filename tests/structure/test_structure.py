import jax
import numpy as np
import pytest
from selection import reference
from selection.problems import GRID, SCATTER, N, make_mountain, make_uneven

import mbtl_jax as mbtl
from mbtl_jax.tasks.contexts import compute_grid_steps

SOURCES = np.random.default_rng(0).permutation(N)[:11]


@pytest.mark.parametrize("contexts", [GRID * [0.1, 7, 1e-6] + 3, np.exp(GRID), SCATTER])
def test_grid_steps_match_reference_with_and_without_jit(contexts):
    np.testing.assert_allclose(compute_grid_steps(contexts).T, reference.compute_steps(contexts), atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(compute_grid_steps)(contexts - contexts[0]), compute_grid_steps(contexts), atol=1e-5
    )


def test_grid_steps_of_point_set_ignore_constant_axis():
    np.testing.assert_allclose(
        compute_grid_steps(SCATTER * [1, 0, 1]).max(axis=1), [N**0.5 - 1, 0, N**0.5 - 1], rtol=1e-5
    )


@pytest.mark.parametrize("sources", [None, SOURCES])
def test_components_sum_to_rows(sources):
    tasks = np.arange(N) if sources is None else sources
    rows = make_uneven()[tasks]
    f, g, h, constant = mbtl.decompose(rows, sources)
    np.testing.assert_allclose(f[:, None] + g[None] + h + constant, rows, rtol=1e-5)
    np.testing.assert_allclose(g, rows.mean(axis=0) - rows.mean(), atol=1e-4)
    assert not np.asarray(h)[np.arange(len(tasks)), tasks].any()


def test_failed_row_affects_only_its_components():
    returns = make_uneven()
    returns[4] = np.nan
    components = mbtl.decompose(returns)
    assert np.flatnonzero(np.isnan(components.policy_quality)).tolist() == [4]
    assert np.isfinite(components.task_difficulty).all()


@pytest.mark.parametrize("contexts", [GRID, SCATTER])
@pytest.mark.parametrize("problem", [make_mountain, make_uneven])
def test_verdict_matches_reference(contexts, problem):
    rows, steps = problem(contexts)[SOURCES], reference.compute_steps(contexts)
    verdict = mbtl.detect(contexts, SOURCES, rows)
    actual = verdict.quality_spread, verdict.transfer_spread, verdict.left, verdict.right
    np.testing.assert_allclose(
        np.hstack(actual), np.hstack(reference.compute_criteria(steps, SOURCES, rows)), atol=1e-3
    )
    assert verdict.mountain == reference.is_mountain(steps, SOURCES, rows) == (problem is make_mountain)


def test_slopes_ignore_missing_entries():
    rows = make_mountain()[SOURCES]
    rows[np.random.default_rng(0).random(rows.shape) < 0.3] = np.nan
    rows[np.arange(len(SOURCES)), SOURCES] = np.nan
    rows[0] = np.nan
    verdict = mbtl.detect(GRID, SOURCES, rows)
    expected = reference.fit_slopes(GRID, SOURCES, rows - np.nanmean(rows, axis=0))
    np.testing.assert_allclose([verdict.left, verdict.right], expected, atol=1e-3)
    assert verdict.mountain


def test_detect_ignores_unused_rows():
    rows, sources = make_mountain()[SOURCES], SOURCES.copy()
    rows[3], sources[3] = 1e6, -1
    assert mbtl.detect(GRID, sources, rows).mountain


def test_detect_rejects_valley():
    verdict = mbtl.detect(GRID, SOURCES, -make_mountain()[SOURCES])
    assert verdict.even_quality
    assert not verdict.falling.any()
    assert not verdict.mountain


def test_detect_ignores_constant_axes():
    line = np.column_stack([np.arange(N), np.ones(N), np.zeros(N)])
    verdict = mbtl.detect(line, SOURCES, make_mountain(line)[SOURCES])
    assert verdict.varying.tolist() == [True, False, False]
    assert verdict.mountain


@pytest.mark.parametrize("value", [500.0, np.nan])
def test_detect_rejects_constant_and_empty_rows(value):
    verdict = mbtl.detect(GRID, SOURCES, np.full((len(SOURCES), N), value))
    assert not verdict.mountain
    assert not verdict.left.any()


def test_detect_under_vmap():
    verdicts = jax.vmap(lambda rows: mbtl.detect(GRID, SOURCES, rows))(
        np.stack([make_mountain(), make_uneven()])[:, SOURCES]
    )
    assert verdicts.mountain.tolist() == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda: mbtl.decompose(np.zeros((3, 4))),
        lambda: mbtl.decompose(np.zeros((2, 4)), [0, 4]),
        lambda: mbtl.detect(GRID, [0], np.zeros((1, N + 1))),
        lambda: mbtl.detect(GRID, [0, 1], np.zeros((1, N))),
        lambda: mbtl.detect(GRID, [0.5], np.zeros((1, N))),
    ],
)
def test_invalid_shapes_and_sources_raise(call):
    with pytest.raises(mbtl.InputError):
        call()
