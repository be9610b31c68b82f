"""Run selectors on batches of trials, with compiled programs that the selectors share.

Compilation is most of the time of a comparison, so a trial is not compiled as one program. The host loops
over the rounds and calls one program for each step: detection, a selector's `ask`, and recording the row.
A switch calls the `ask` programs of its branches, so `gp`, `m` and `mgp` together compile GP-MBTL and M-MBTL
once each. No program depends on the list of methods, so neither do the picks of any method.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mbtl_jax import compilation
from mbtl_jax.comparison.trials import ScaledReturns, TrialResults, score_picks
from mbtl_jax.selection.base import Memory, Selector, SelectorState
from mbtl_jax.selection.clustering import are_picks_deterministic
from mbtl_jax.selection.history import History, init_history, record_row, shuffle_tie_order
from mbtl_jax.selection.switch import Switch, detect_after_warmup, find_switch
from mbtl_jax.structure.detection import Verdict
from mbtl_jax.training import devices

# A CPU batch amortises the dispatch of each step, and its rows (trials x K x N) should fit in the cache.
CPU_BATCH_ENTRIES = 2**18
MAX_CPU_BATCH_SIZE = 16
ACCELERATOR_BATCH_ENTRIES = 2**28
MAX_THREADS = 8

_RECORDED_FIELDS = ("status", "sources", "rows", "grams")  # the fields of `History` that a round changes
_TRIAL_FIELDS = (*_RECORDED_FIELDS, "order", "rank")


class TrialSettings(NamedTuple):
    """What all trials of a comparison have in common."""

    steps: jax.Array  # [d, N] contexts in grid steps
    allowed: np.ndarray  # [N] bool: the tasks that may be picked
    budget: int
    seed: int
    random_ties: bool  # whether each trial shuffles the tie-breaking order


class _Batch(NamedTuple):
    """The histories and keys of B trials. Slicing and copying a field has a cost in every program."""

    common: History  # the initial history, for the fields that all trials share
    fields: dict[str, jax.Array]  # [B, ...] each of `_TRIAL_FIELDS`
    keys: jax.Array  # [B]


def run_selector_trials(
    selector: Selector,
    settings: TrialSettings,
    matrices: ScaledReturns,
    trials: np.ndarray,
    advance_progress: Callable[[float], None],
) -> TrialResults:
    """Run `selector` for `settings.budget` rounds in each trial, and score its picks.

    Args:
        selector: The selector to run.
        settings: The contexts, budget and seed.
        matrices: The returns of all training seeds.
        trials: [T, N] the training seed of each row in each trial.
        advance_progress: Called with the fraction of the trials that each finished batch adds.

    Returns:
        The results of the T trials, with the picks, strategies and detected structure.
    """
    batch_size = _compute_batch_size(settings, len(trials))
    are_trials_equal = are_picks_deterministic(selector, matrices.task_count) and not (
        matrices.failed or settings.random_ties
    )
    run_count = 1 if are_trials_equal else len(trials)
    returns = matrices.device_returns

    def run_batch(start: int) -> np.ndarray:
        """Return [trials, 3, K] the pick, strategy and structure of each round."""
        trial_indices = start + np.arange(batch_size, dtype=np.int32)
        active = trial_indices < run_count  # The last batch is padded.
        row_seeds = jax.device_put(trials[np.minimum(trial_indices, run_count - 1)].astype(np.int32))
        batch = _get_program(_init_trials)(*_make_init_arguments(settings, trial_indices))
        memory, rounds = _init_memory(selector, batch), []
        for round_index in np.arange(settings.budget, dtype=np.int32):
            devices.raise_if_cancelled()
            picks, memory = _ask_selector(selector, batch, memory, round_index, active)
            recorded = _get_program(_record_rows)(None, batch, picks[:, 0], returns, row_seeds)
            batch = batch._replace(fields=batch.fields | recorded)
            rounds.append(picks)
        advance_progress(active.sum().item() / run_count)
        return np.stack(rounds, axis=-1)[active]

    jobs = [partial(run_batch, start) for start in range(0, run_count, batch_size)]
    results = devices.run_parallel(jobs, min(devices.get_thread_count(), MAX_THREADS))
    picks, strategy, structure = np.concatenate(results * (len(trials) // run_count)).swapaxes(0, 1)
    return score_picks(matrices, trials, picks, strategy=strategy, structure=structure)


def make_precompile_jobs(
    selectors: list[Selector], settings: TrialSettings, seed_count: int, trial_count: int
) -> list[Callable[[], None]]:
    """Return jobs that compile the programs of `run_selector_trials`, each program in one job.

    Args:
        selectors: The selectors that will run.
        settings: The contexts, budget and seed.
        seed_count: The number of training seeds in the future matrices.
        trial_count: The number of trials that each selector will run.

    Returns:
        Functions without arguments, which may run in parallel.
    """
    batch_size, task_count = _compute_batch_size(settings, trial_count), len(settings.allowed)
    indices, active = np.zeros(batch_size, np.int32), np.ones(batch_size, bool)
    static, *init_arguments = _make_init_arguments(settings, indices)
    batch = jax.eval_shape(partial(_init_trials, static), *init_arguments)
    returns = jax.ShapeDtypeStruct((seed_count, task_count, task_count), np.float32)
    row_seeds = jax.ShapeDtypeStruct((batch_size, task_count), np.int32)

    def list_calls(selector: Selector) -> Iterator[tuple[Any, ...]]:
        if switch := find_switch(selector):
            arguments = batch, switch.warmup, active
            yield _detect_structure, None, *arguments
            detection = jax.eval_shape(partial(_detect_structure, None), *arguments)
            yield _choose_branches, switch, batch, *detection
            for branch in switch.branches:
                yield from list_calls(branch)
        else:
            yield _start_trials, selector, batch
            memory = jax.eval_shape(partial(_start_trials, selector), batch)
            yield _ask_trials, selector, batch, memory, np.int32(0), active

    calls = [call for selector in selectors for call in list_calls(selector)]
    if calls:
        calls += [
            (_init_trials, static, *init_arguments),
            (_record_rows, None, batch, indices, returns, row_seeds),
        ]
    distinct_calls = {call[:2]: call for call in calls}.values()
    return [
        partial(compilation.precompile, _get_program(function), *arguments)
        for function, *arguments in distinct_calls
    ]


def _compute_batch_size(settings: TrialSettings, trial_count: int) -> int:
    """Return the number of trials in one call. On a CPU it does not depend on `trial_count`."""
    task_count = len(settings.allowed)
    if devices.is_cpu_backend():
        return min(max(CPU_BATCH_ENTRIES // (settings.budget * task_count), 1), MAX_CPU_BATCH_SIZE)
    max_size = max(ACCELERATOR_BATCH_ENTRIES // (max(settings.budget, 1024) * task_count), 1)
    batch_count = -(-trial_count // max_size)
    return -(-trial_count // batch_count)


def _make_init_arguments(settings: TrialSettings, trial_indices: np.ndarray) -> tuple[Any, ...]:
    """Return the arguments of `_init_trials`."""
    static = settings.budget, settings.random_ties
    allowed = None if settings.allowed.all() else settings.allowed
    return static, settings.steps, allowed, np.uint32(settings.seed), trial_indices


def _init_memory(selector: Selector, batch: _Batch) -> Memory:
    """Return the initial memory of `selector` in each trial. That of a switch is a list, by branch."""
    if switch := find_switch(selector):
        return [_init_memory(branch, batch) for branch in switch.branches]
    return _get_program(_start_trials)(selector, batch)


def _ask_selector(
    selector: Selector, batch: _Batch, memory: Memory, round_index: np.int32, active: np.ndarray
) -> tuple[np.ndarray, Memory]:
    """Make one pick in each `active` [B] trial.

    Returns:
        [B, 3] the task, strategy and structure of each pick (-1 in inactive trials), and the new memory.
    """
    switch = find_switch(selector)
    if switch is None:
        picks, memory = _get_program(_ask_trials)(selector, batch, memory, round_index, active)
        return np.asarray(picks), memory
    detection = _get_program(_detect_structure)(None, batch, switch.warmup, active)
    branch_indices, structure = np.asarray(_get_program(_choose_branches)(switch, batch, *detection))
    picks, memory = np.full((len(active), 3), -1, np.int32), list(memory)
    for index, branch in enumerate(switch.branches):
        if (mask := active & (branch_indices == index)).any():
            branch_picks, memory[index] = _ask_selector(branch, batch, memory[index], round_index, mask)
            picks[mask] = branch_picks[mask]
            picks[mask, 1] += switch.get_strategy_offset(index)
            picks[mask, 2] = structure[mask]
    return picks, memory


def _get_program(function: Callable[..., Any]) -> Any:
    """Return the jitted form of one of the functions below, whose first argument is static."""
    return compilation.get_jitted(function, 0, **compilation.get_compiler_options())


def _init_trials(
    static: tuple[int, bool],
    steps: jax.Array,
    allowed: jax.Array | None,
    seed: jax.Array,
    trial_indices: jax.Array,
) -> _Batch:
    """Return the trials before their first round.

    `static` is the budget and whether ties are random. `allowed` is None if every task is allowed.
    """
    budget, random_ties = static
    weights = jnp.ones(steps.shape[1], jnp.float32)
    common = init_history(steps, weights, allowed, jnp.array(False), budget)  # type: ignore[arg-type]

    def init_trial(trial_index: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        key = jax.random.fold_in(jax.random.key(seed), trial_index)
        history = shuffle_tie_order(common, key) if random_ties else common
        return {name: getattr(history, name) for name in _TRIAL_FIELDS}, key

    return _Batch(common, *jax.vmap(init_trial)(trial_indices))


def _start_trials(selector: Selector, batch: _Batch) -> Memory:
    """Return the initial memory of a selector that is not a switch."""
    return _map_trials(selector.start, batch)


def _ask_trials(
    selector: Selector, batch: _Batch, memory: Memory, round_index: jax.Array, active: jax.Array
) -> tuple[jax.Array, Memory]:
    """Return the result of `_ask_selector` for a selector that is not a switch."""

    def ask_trial(
        history: History, key: jax.Array, memory: Memory, is_active: jax.Array
    ) -> tuple[jax.Array, Memory]:
        def make_pick() -> tuple[jax.Array, Memory]:
            # XLA does not propagate constants into a conditional, so they are created again in it.
            inner = _inline_constants(history._replace(allowed=batch.common.allowed))
            state = SelectorState(inner, memory, key, round_index)
            task, state, info = selector.ask(state)
            structure = _encode_structure(info.detected, info.verdict)
            return jnp.stack([task, info.strategy, structure]).astype(jnp.int32), state.memory

        def skip_pick() -> tuple[jax.Array, Memory]:
            # `learn` may promote the dtypes of the initial memory, and both branches need the same dtypes.
            promoted = jax.tree.map(
                lambda old, new: old if old.dtype == new.dtype else old.astype(new.dtype),
                memory,
                jax.eval_shape(make_pick)[1],
            )
            return jnp.full(3, -1, jnp.int32), promoted

        return jax.lax.cond(is_active, make_pick, skip_pick)

    return _map_trials(ask_trial, batch, batch.keys, memory, active)


def _detect_structure(
    _: None, batch: _Batch, warmup: jax.Array, active: jax.Array
) -> tuple[jax.Array, Verdict]:
    """Return `detect_after_warmup` of each trial. An inactive trial never finishes its warm-up."""
    return _map_trials(detect_after_warmup, batch, jnp.where(active, warmup, jnp.iinfo(jnp.int32).max))


def _choose_branches(switch: Switch, batch: _Batch, detected: jax.Array, verdict: Verdict) -> jax.Array:
    """Return [2, B] the branch index and the encoded structure of each trial."""
    branch_indices = _map_trials(switch.choose_branch, batch, detected, verdict)
    return jnp.stack([branch_indices, _encode_structure(detected, verdict)])


def _record_rows(
    _: None, batch: _Batch, tasks: jax.Array, returns: jax.Array, row_seeds: jax.Array
) -> dict[str, jax.Array]:
    """Return `_RECORDED_FIELDS` with the row of each of `tasks` [B], from its seed in `row_seeds` [B, N]."""

    def record_trial(history: History, task: jax.Array, seeds: jax.Array) -> dict[str, jax.Array]:
        row = returns[seeds[task], task]
        history = record_row(history, task, row, jnp.zeros_like(row))
        return {name: getattr(history, name) for name in _RECORDED_FIELDS}

    return _map_trials(record_trial, batch, tasks, row_seeds)


def _inline_constants(history: History) -> History:
    """Return `history` with constants for what a trial never has: pending tasks, costs and an offset.

    XLA then drops the code for those cases, and for a source mask if `history.allowed` is None.
    """
    return history._replace(
        allowed=jnp.ones(len(history.status), bool) if history.allowed is None else history.allowed,
        pending=jnp.full(len(history.pending), -1, jnp.int32),
        sign=jnp.float32(1),
        offset=jnp.float32(0),
    )


def _encode_structure(detected: jax.Array, verdict: Verdict) -> jax.Array:
    """Return 1 for a Mountain, 0 for no Mountain and -1 where detection did not run."""
    return jnp.where(detected, verdict.mountain.astype(jnp.int32), -1)


def _map_trials(function: Callable[..., Any], batch: _Batch, *arguments: Any) -> Any:
    """Return `function(history, *entries)` for each trial, with its entries of `arguments` [B, ...]."""

    def call_trial(fields: dict[str, jax.Array], entries: tuple[Any, ...]) -> Any:
        return function(_inline_constants(batch.common._replace(**fields)), *entries)

    # Under `vmap` every trial pays for every branch and for the longest loop. That suits an accelerator; a
    # CPU is faster on one trial at a time.
    if devices.is_cpu_backend():
        return jax.lax.map(lambda trial: call_trial(*trial), (batch.fields, arguments))
    return jax.vmap(call_trial)(batch.fields, arguments)
