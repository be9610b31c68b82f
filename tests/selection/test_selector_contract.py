"""The contract of every selector, built-in or custom."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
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
from mbtl_jax import Status
from mbtl_jax.selection.registry import SELECTORS

FARTHEST = mbtl.Selector("farthest", lambda history, memory, key: history.nearest)
EMPTY = np.full(N, np.nan)


@pytest.fixture(params=[*SELECTORS.values(), FARTHEST], ids=lambda selector: selector.name)
def selector(request):
    return request.param


def drop_entries(returns, fraction):
    return np.where(np.random.default_rng(1).random(returns.shape) < fraction, np.nan, returns)


@pytest.mark.parametrize(
    ("contexts", "returns"),
    [
        (GRID, make_uneven()),
        (SCATTER, make_uneven(SCATTER)),
        (np.exp(GRID), make_mountain()),
        (GRID * [1, 1, 0], make_mountain()),
        (GRID * 0, make_uneven()),
        (GRID, np.full((N, N), 500.0)),
        (GRID, drop_entries(make_uneven(), 0.7)),
        (GRID, np.where(np.eye(N), np.inf, make_uneven())),
    ],
    ids=["grid", "scatter", "log-spaced", "duplicates", "one-point", "saturated", "partial", "infinite"],
)
def test_picks_are_distinct_and_state_is_finite(selector, contexts, returns):
    picks, infos, state = run_selector(selector, returns, contexts)
    assert len(set(picks) & set(range(N))) == K
    assert np.flatnonzero(state.history.status == Status.TOLD).tolist() == sorted(picks)
    assert all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves((infos, state.memory, selector.gain(state)))
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(state, selector.init(KEY, contexts, K))


def test_picks_are_invariant_to_units(selector):
    rounds = 9  # Later, the gains are so close that the rounding of the GP's fit can swap two.
    picks, _, state = run_selector(selector, make_uneven(), GRID, rounds)
    other, _, rescaled = run_selector(
        selector, make_uneven() * 1e-9 + 1e-7, GRID * [1e-8, 0.1, 3] + [0, -5, 1e9], rounds
    )
    assert other == picks
    assert selector.gain(rescaled) == pytest.approx(float(selector.gain(state)) * 1e-9, rel=1e-2, abs=1e-13)


@pytest.mark.parametrize(
    "returns", [make_mountain(noise=0), np.full((N, N), 500.0)], ids=["exact", "saturated"]
)
def test_picks_are_invariant_to_task_order(selector, returns):
    order = np.random.default_rng(2).permutation(N)
    shuffled, _, _ = run_selector(selector, returns[order][:, order], GRID[order])
    assert order[shuffled].tolist() == run_selector(selector, returns)[0]


def test_picks_are_invariant_to_large_offset(selector):
    picks = run_selector(selector, make_uneven())[0]
    assert (
        run_selector(selector, make_uneven() + 1e9)[0]
        == run_selector(selector, -1e9 - make_uneven(), minimise=True)[0]
        == picks
    )


def test_minimise_equals_negated_returns(selector):
    assert (
        run_selector(selector, -make_uneven(), minimise=True)[0] == run_selector(selector, make_uneven())[0]
    )


# Each case compiles a batched program. `mgp` runs the code of `gp`, `m` and the switch.
@pytest.mark.parametrize("selector", [SELECTORS[name] for name in ("mgp", "adaptive", "random")], ids=repr)
def test_replay_under_vmap_matches_ask_tell_loop(selector):
    matrices = np.stack([make_mountain(), make_uneven()])
    traces = jax.vmap(lambda returns: mbtl.replay(selector, KEY, GRID, returns, K))(matrices)
    for i, returns in enumerate(matrices):
        picks, infos, _ = run_selector(selector, returns)
        assert traces.sources[i].tolist() == picks
        assert traces.infos.strategy[i].tolist() == [info.strategy for info in infos]
        np.testing.assert_allclose(traces.values[i], np.maximum.accumulate(returns[picks]).mean(1), rtol=1e-5)


def test_ask_returns_minus_one_when_budget_is_used_up(selector):
    picks, state = ask_repeatedly(selector, selector.init(KEY, GRID, K), K)
    task, after, _ = selector.ask(state)
    assert len(set(picks)) == K
    assert task == -1
    chex.assert_trees_all_equal(after._replace(key=0), state._replace(key=0))
    chex.assert_trees_all_equal(selector.tell(state, task, make_uneven()[0]).history, state.history)


def test_picks_respect_source_mask(selector):
    allowed = np.arange(N) % 7 == 0
    picks, _, _ = run_selector(selector, make_uneven(), sources=allowed)
    assert sorted(picks[:9]) == np.flatnonzero(allowed).tolist()
    assert picks[9:] == [-1] * 3


def test_batching_ready_picks_changes_no_pick(selector):
    returns, state, picks, sizes = make_uneven(), selector.init(KEY, GRID, K), [], []
    while len(picks) < K:
        batch = []
        while len(picks + batch) < K and selector.ready(state):
            task, state, _ = selector.ask(state)
            batch.append(int(task))
        for task in batch:
            state = selector.tell(state, task, returns[task])
        picks += batch
        sizes.append(len(batch))
    assert picks == run_selector(selector, returns)[0]
    assert sizes[0] == {"m": K, "random": K, "mgp": 6, "m+random": 6}.get(selector.name, 1)


def test_next_pick_is_invariant_to_tell_order(selector):
    returns = make_uneven()
    picks, pending = ask_repeatedly(selector, selector.init(KEY, GRID, K), 7)
    next_picks = []
    for order in picks, picks[::-1]:
        state = pending
        for task in order:
            state = selector.tell(state, task, returns[task])
        next_picks.append(int(selector.ask(state)[0]))
    assert next_picks[0] == next_picks[1] not in picks


def test_failed_task_is_skipped_until_retried_or_released(selector):
    source_mask = np.arange(N) == 17
    task, state, _ = selector.ask(selector.init(KEY, GRID, K, sources=source_mask))
    failed = selector.fail(state, task)
    assert failed.history.status[17] == Status.FAILED
    assert selector.ask(failed)[0] == -1
    for freed in (
        selector.fail(state, task, retry=True),
        selector.release(state, task),
        selector.release(failed, task),
    ):
        assert selector.ask(freed)[0] == 17


def test_empty_row_marks_failure_and_frees_slot(selector):
    _, _, state = run_selector(selector, make_uneven(), rounds=K - 1)
    task, state, _ = selector.ask(state)
    told = selector.tell(state, task, EMPTY)
    chex.assert_trees_all_equal(told.history, selector.fail(state, task).history)
    assert selector.ask(told)[0] not in (-1, task)


def test_rows_told_without_ask_use_budget(selector):
    returns, state = make_uneven(), selector.init(KEY, GRID, K)
    for task in range(0, N, 8):
        state = selector.tell(state, task, returns[task])
    picks, _ = ask_repeatedly(selector, state, 5)
    assert picks[4] == -1
    assert all(task % 8 for task in picks[:4])


def test_claim_rebuilds_state(selector):
    returns = make_uneven()
    picks, _, state = run_selector(selector, returns, rounds=9)
    rebuilt = selector.init(KEY, GRID, K)
    for task in picks:
        rebuilt = selector.tell(selector.claim(rebuilt, task), task, returns[task])
    chex.assert_trees_all_equal(rebuilt._replace(key=0), state._replace(key=0))


def test_dtypes_are_stable_with_x64_and_strict_rank_promotion(selector):
    def run_round(contexts, row):
        state = selector.init(KEY, contexts, K)
        task, asked, _ = selector.ask(state)
        return state, selector.tell(asked, task, row), selector.gain(state)

    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        before, after, _ = jax.eval_shape(run_round, jnp.asarray(GRID), jnp.zeros(N))
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
    assert all(leaf.dtype != np.float64 for leaf in jax.tree.leaves(after))
