"""The selector interface. A selector only scores the tasks; this module tracks statuses and budget."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mbtl_jax import compilation
from mbtl_jax.errors import InputError
from mbtl_jax.selection.history import (
    History,
    Status,
    estimate_next_gain,
    has_capacity,
    init_history,
    record_row,
    set_status,
    shuffle_tie_order,
)
from mbtl_jax.structure.detection import Verdict, make_empty_verdict
from mbtl_jax.structure.rows import split_float32
from mbtl_jax.tasks.contexts import compute_grid_steps

MAX_BUDGET = 2_000  # the cost of the GP's fit is cubic in the budget
MAX_ENTRIES = 200_000_000  # budget x N: the rows alone then take 0.8 GB

Memory = Any  # a pytree of arrays whose shapes never change


class SelectorState(NamedTuple):
    """The state that a selector's methods take and return."""

    history: History
    memory: Memory  # the selector's private state
    key: jax.Array  # never changes: each pick folds `ask_count` into it
    ask_count: jax.Array  # [] the number of picks so far


class PickInfo(NamedTuple):
    """The strategy that made a pick, and the structure detected for it."""

    strategy: jax.Array  # [] index into the selector's `strategies`
    detected: jax.Array  # [] bool: detection ran for this pick
    verdict: Verdict  # all False and zero unless `detected`


@dataclass(frozen=True, repr=False)
class Selector:
    """A rule for picking tasks. Every method is pure and works under `jit`, `vmap` and `scan`.

    Outside a JAX transformation, a task that does not exist or does not fit the budget raises `InputError`.
    Inside one the state is returned unchanged. Task -1 never changes the state.

    Attributes:
        name: The name in results and in stored studies.
        score: `score(history, memory, key)` returns [N] scores. The free task with the highest score is
            picked, and ties go to the first in `history.order`.
        start: `start(history)` returns the initial memory.
        learn: `learn(history, memory)` returns the updated memory, before each pick.
        blind: `blind(history)` is true if the next scores do not depend on any return.
        explain: `explain(memory)` returns the `PickInfo` of a pick.
        parts: The names that `PickInfo.strategy` indexes, if there are several.

    >>> farthest = Selector("farthest", lambda history, memory, key: history.nearest)
    >>> state = farthest.init(jax.random.key(0), np.arange(5.0)[:, None], budget=2)
    >>> first, state, _ = farthest.ask(state)
    >>> second, state, _ = farthest.ask(state)
    >>> int(first), int(second)
    (0, 4)
    """

    name: str
    score: Callable[[History, Memory, jax.Array], jax.Array]
    _: KW_ONLY
    start: Callable[[History], Memory] = lambda history: ()
    learn: Callable[[History, Memory], Memory] = lambda history, memory: memory
    blind: Callable[[History], jax.Array | bool] = lambda history: False
    explain: Callable[[Memory], PickInfo] | None = None
    parts: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Selector({self.name!r})"

    @property
    def strategies(self) -> tuple[str, ...]:
        """The names that `PickInfo.strategy` indexes."""
        return self.parts or (self.name,)

    def init(
        self,
        key: jax.Array,
        contexts: ArrayLike,
        budget: int,
        *,
        weights: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        minimise: bool = False,
    ) -> SelectorState:
        """Create the state before any run.

        Args:
            key: The PRNG key from which all picks derive theirs.
            contexts: [N, d] the contexts of the tasks.
            budget: The maximum number of told and pending tasks.
            weights: [N] the non-negative weight of each target. Uniform by default.
            sources: [N] bool: the tasks that may be picked. All by default.
            minimise: Whether the rows are costs.

        Returns:
            The initial state.
        """
        steps = compute_grid_steps(contexts)
        task_count = steps.shape[1]
        check_budget(budget, task_count)
        return self._init(
            key,
            steps,
            _validate_weights(weights, task_count),
            make_source_mask(sources, task_count),
            minimise,
            int(budget),
        )

    def ask(self, state: SelectorState) -> tuple[jax.Array, SelectorState, PickInfo]:
        """Pick a free task and mark it as pending.

        Args:
            state: The current state.

        Returns:
            The task, the next state and the pick's `PickInfo`. The task is -1 if none is free or the budget
            is used up.
        """
        return self._ask(state, np.int32(-1), True)

    def claim(self, state: SelectorState, task: ArrayLike) -> SelectorState:
        """Repeat a logged `ask` without scoring the tasks.

        Args:
            state: The current state.
            task: The free task that the `ask` returned.

        Returns:
            The state that the `ask` returned.
        """
        task = _validate_task(state, task, needs_capacity=True)
        history = state.history
        if _is_concrete(task, history.status, history.allowed) and task >= 0:
            if not np.asarray(history.allowed)[task]:
                raise InputError(f"task {task} is not one of the allowed sources")
            if status := Status(np.asarray(history.status)[task]):
                raise InputError(f"task {task} is {status.name.lower()}, not free")
        return self._ask(state, task, False)[1]

    def tell(self, state: SelectorState, task: ArrayLike, row: ArrayLike) -> SelectorState:
        """Record the returns of the policy trained on `task`.

        Args:
            state: The current state.
            task: The source task, which need not be pending. A second row for it replaces the first.
            row: [N] the return on each target. A non-finite entry counts as not evaluated, and a row with
                no finite entry as a failed run.

        Returns:
            The next state.
        """
        task_count = len(state.history.status)
        if np.shape(row) != (task_count,):
            raise InputError(
                f"a row for {task_count} tasks must have shape [{task_count}], not {list(np.shape(row))}"
            )
        row, residue = split_float32(row)
        task = _validate_task(state, task, needs_capacity=_is_concrete(row) and bool(np.isfinite(row).any()))
        return state._replace(history=_record_row(state.history, task, row, residue))

    def fail(self, state: SelectorState, task: ArrayLike, *, retry: bool = False) -> SelectorState:
        """Record that the run on `task` failed, which frees its slot of the budget.

        Args:
            state: The current state.
            task: The source task of the run.
            retry: Whether the task may be picked again. By default it is skipped.

        Returns:
            The next state.
        """
        status = _cast_value(Status.FAILED.value * (1 - retry), np.int8)
        return state._replace(history=_set_status(state.history, _validate_task(state, task), status))

    def release(self, state: SelectorState, task: ArrayLike) -> SelectorState:
        """Return the state in which the pending or failed `task` is free again."""
        return self.fail(state, task, retry=True)

    @partial(compilation.jit, static_argnums=0)
    def ready(self, state: SelectorState) -> jax.Array:
        """Return whether the next pick is independent of the pending runs' returns, if none of them fails."""
        return (state.history.pending_count == 0) | self.blind(state.history)

    @partial(compilation.jit, static_argnums=0)
    def gain(self, state: SelectorState) -> jax.Array:
        """Estimate how much one more run would improve the value.

        Args:
            state: The current state.

        Returns:
            The mean marginal value of the last three rows, in the rows' units. NaN before the second row.
        """
        return estimate_next_gain(state.history)

    def with_random_ties(self, state: SelectorState) -> SelectorState:
        """Return the initial `state` with ties broken in a random order, drawn from its key."""
        history = shuffle_tie_order(state.history, state.key)
        return state._replace(history=history, memory=self.start(history))

    def info(self, history: History, memory: Memory) -> PickInfo:
        """Return the `PickInfo` of a pick made with `memory`."""
        if self.explain is None:
            return PickInfo(jnp.int32(0), jnp.array(False), make_empty_verdict(len(history.steps)))
        return self.explain(memory)

    def scores(self, history: History, memory: Memory, key: jax.Array) -> jax.Array:
        """Return [N] the result of `score` as finite float32, with NaN as the lowest value."""
        scores = jnp.asarray(self.score(history, memory, key), jnp.float32)
        if scores.shape != history.status.shape:
            raise InputError(
                f"selector {self.name!r} must return {len(history.status)} scores, not {list(scores.shape)}"
            )
        return jnp.nan_to_num(scores, nan=jnp.finfo(jnp.float32).min)

    @partial(compilation.jit, static_argnums=(0, 6))
    def _init(
        self,
        key: jax.Array,
        steps: jax.Array,
        weights: jax.Array,
        allowed: jax.Array,
        minimise: Any,
        budget: int,
    ) -> SelectorState:
        history = init_history(steps, weights, allowed, minimise, budget)
        return SelectorState(history, self.start(history), key, jnp.int32(0))

    @partial(compilation.jit, static_argnums=0)
    def _ask(
        self, state: SelectorState, task: jax.Array, should_search: Any
    ) -> tuple[jax.Array, SelectorState, PickInfo]:
        """Implement `ask` and `claim` in one program, so that rebuilding a state compiles nothing more."""
        history = state.history
        memory = self.learn(history, state.memory)

        def search_task() -> jax.Array:
            scores = self.scores(history, memory, jax.random.fold_in(state.key, state.ask_count))
            return history.order[jnp.argmax(jnp.where(history.free, scores, -jnp.inf)[history.order])]

        task = jax.lax.cond(should_search, search_task, lambda: task)
        is_granted = history.free[task] & has_capacity(history, task)
        task = jnp.where(is_granted, task, -1)
        memory = jax.tree.map(partial(jnp.where, is_granted), memory, state.memory)
        next_state = SelectorState(
            set_status(history, task, Status.PENDING.value), memory, state.key, state.ask_count + is_granted
        )
        return task, next_state, self.info(history, memory)


_record_row, _set_status = compilation.jit(record_row), compilation.jit(set_status)


def apply_tie_order(selector: Selector) -> Selector:
    """Return `selector` operating on tasks that are renumbered in `history.order`.

    Its samples and its rounding errors then do not depend on the order in which the tasks were listed.
    """

    def score_tasks(history: History, memory: Memory, key: jax.Array) -> jax.Array:
        return selector.score(_reorder_tasks(history), memory, key)[history.rank]

    return replace(
        selector,
        score=score_tasks,
        start=lambda history: selector.start(_reorder_tasks(history)),
        learn=lambda history, memory: selector.learn(_reorder_tasks(history), memory),
    )


def _reorder_tasks(history: History) -> History:
    """Return `history` with task `history.order[i]` renumbered as task i."""
    order, rank = history.order, history.rank
    pending, sources = (jnp.where(runs >= 0, rank[runs], -1) for runs in (history.pending, history.sources))
    identity = jnp.arange(len(order), dtype=jnp.int32)

    def reorder_values(values: jax.Array) -> jax.Array:
        return values.at[..., order].get(mode="promise_in_bounds")

    return history._replace(
        **{
            name: reorder_values(getattr(history, name)) for name in ("steps", "weights", "allowed", "status")
        },
        # A grid is already sorted, and gathering its rows would take a tenth of a round.
        rows=jax.lax.cond((order == identity).all(), lambda rows: rows, reorder_values, history.rows),
        pending=pending,
        sources=sources,
        order=identity,
        rank=identity,
    )


def check_budget(budget: int, task_count: int) -> None:
    """Raise `InputError` unless `budget` is an integer from 1 to `task_count`, within the size limits."""
    if not isinstance(budget, int | np.integer) or not 1 <= budget <= task_count:
        raise InputError(f"the budget must be an integer from 1 to the {task_count} tasks, not {budget}")
    limit = min(MAX_BUDGET, MAX_ENTRIES // task_count)
    if budget > limit:
        raise InputError(
            f"a budget of {budget:,} is more than the limit of {limit:,} for {task_count:,} tasks"
        )


def _is_concrete(*values: object) -> bool:
    """Return whether none of `values` is a tracer."""
    return not any(isinstance(value, jax.core.Tracer) for value in values)


def _cast_value(value: Any, dtype: type) -> Any:
    """Cast `value` to `dtype`, so that the caller's choice of type causes no recompilation."""
    return np.asarray(value, dtype) if _is_concrete(value) else value.astype(dtype)


def _validate_task(state: SelectorState, task: Any, needs_capacity: bool = False) -> Any:
    """Return `task` as int32. If concrete it must be in range, and with `needs_capacity` fit the budget."""
    history, task_count = state.history, len(state.history.status)
    if _is_concrete(task) and (
        np.ndim(task) or np.asarray(task).dtype.kind not in "iu" or not -1 <= int(task) < task_count
    ):
        raise InputError(f"a task is an index from 0 to {task_count - 1}, not {task}")
    if needs_capacity and _is_concrete(task, history.sources, history.pending) and int(task) >= 0:
        runs = np.concatenate([history.sources, history.pending])
        if int(task) not in runs and (runs >= 0).sum() == len(history.sources):
            raise InputError(
                f"the budget of {len(history.sources)} runs is used up, so task {task} cannot be added"
            )
    return _cast_value(task, np.int32)


def _validate_weights(weights: Any, task_count: int) -> Any:
    """Return `weights` as [task_count] float32, or ones for None."""
    weights = np.ones(task_count) if weights is None else weights
    if np.shape(weights) != (task_count,):
        raise InputError(f"weights must have shape [{task_count}], not {list(np.shape(weights))}")
    weights = _cast_value(weights, np.float32)
    if _is_concrete(weights) and not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise InputError("weights must be finite, non-negative and not all zero")
    return weights


def make_source_mask(sources: Any, task_count: int) -> Any:
    """Validate and return `sources`, the [task_count] mask of tasks that may be picked. None allows all."""
    mask = (
        np.ones(task_count, bool)
        if sources is None
        else np.asarray(sources)
        if _is_concrete(sources)
        else sources
    )
    if mask.shape != (task_count,) or mask.dtype != bool:
        raise InputError(
            f"sources must be a mask of {task_count} booleans, not {mask.dtype} {list(mask.shape)}"
        )
    if _is_concrete(mask) and not mask.any():
        raise InputError("sources allows no task: the mask is all False")
    return mask
