"""The input of every selector: the tasks, their statuses, and the rows told so far."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.structure.rows import cast_returns, is_rounding_significant
from mbtl_jax.structure.slopes import compute_row_gram

# `estimate_next_gain` averages over this many of the latest rows.
GAIN_ROW_COUNT = 3


class Status(IntEnum):
    """The status of a task as a training source."""

    FREE = 0
    PENDING = 1
    TOLD = 2
    FAILED = 3


class History(NamedTuple):
    """The record of at most K runs on N tasks with d axes. Higher is better: costs are stored negated."""

    steps: jax.Array  # [d, N] contexts in grid steps
    weights: jax.Array  # [N] the weight of each target, with mean 1
    allowed: jax.Array  # [N] bool: the tasks that may be picked
    sign: jax.Array  # [] -1 when minimising, else 1
    status: jax.Array  # [N] int8, a Status
    pending: jax.Array  # [K] the pending tasks, unordered, padded with -1
    sources: jax.Array  # [K] the told tasks in the order told, padded with -1
    rows: jax.Array  # [K, N] their returns; NaN where not evaluated and in unused rows
    grams: jax.Array  # [K, 2d + 1, 2d + 1] each row's term in the Gram matrix of the slope fit
    order: jax.Array  # [N] the tie-breaking order; by default sorted by context, first axis first
    rank: jax.Array  # [N] each task's index in `order`
    offset: jax.Array  # [] subtracted from `rows` if float32 would lose their differences; otherwise 0

    @property
    def free(self) -> jax.Array:
        """[N] bool: the tasks that are available for the next pick."""
        return self.allowed & (self.status == Status.FREE.value)

    @property
    def told_count(self) -> jax.Array:
        """[] the number of told rows."""
        return (self.sources >= 0).sum(dtype=jnp.int32)

    @property
    def pending_count(self) -> jax.Array:
        """[] the number of tasks that were picked and have no row yet."""
        return (self.pending >= 0).sum(dtype=jnp.int32)

    @property
    def run_count(self) -> jax.Array:
        """[] the used budget: told and pending tasks. Failed and released runs do not count."""
        return self.told_count + self.pending_count

    @property
    def has_missing_entries(self) -> jax.Array:
        """[] whether a told row has a NaN. The last element of a row's gram counts its observed entries."""
        return ((self.sources >= 0) & (self.grams[:, -1, -1] < len(self.status))).any()

    @property
    def best(self) -> jax.Array:
        """[N] the best told return of each target, or -inf."""
        return compute_column_max(self.rows)

    @property
    def nearest(self) -> jax.Array:
        """[N] the L1 distance to the nearest told or pending task, or an upper bound if there is none."""
        picks = jnp.concatenate([self.sources, self.pending])
        upper_bound = self.steps.max(axis=1).sum() + 1
        return jnp.where(
            picks[:, None] >= 0, compute_l1_distances(self.steps[:, picks], self.steps), upper_bound
        ).min(axis=0)


def compute_column_max(rows: jax.Array) -> jax.Array:
    """Return [N] the maximum of each column of `rows` [k, N], ignoring NaN; -inf for an empty column."""
    return jnp.where(jnp.isnan(rows), -jnp.inf, rows).max(axis=0)


def compute_l1_distances(points: jax.Array, others: jax.Array) -> jax.Array:
    """Return [k, n] the L1 distances between `points` [d, k] and `others` [d, n]."""
    first, *rest = (jnp.abs(x[:, None] - y[None]) for x, y in zip(points, others, strict=True))
    return sum(rest, first)


def init_history(
    steps: jax.Array, weights: jax.Array, allowed: jax.Array, minimise: jax.Array, budget: int
) -> History:
    """Return the history before any run.

    Args:
        steps: [d, N] the contexts in grid steps.
        weights: [N] the weight of each target, on any scale.
        allowed: [N] bool: the tasks that may be picked.
        minimise: [] bool: whether the rows will be costs.
        budget: The maximum number K of told and pending tasks.
    """
    axis_count, task_count = steps.shape
    no_tasks = jnp.full(budget, -1, jnp.int32)
    order = sort_by_context(steps)
    return History(
        steps=steps,
        weights=weights / weights[order].mean(),
        allowed=allowed,
        sign=jnp.where(minimise, -1, 1).astype(jnp.float32),
        status=jnp.zeros(task_count, jnp.int8),
        pending=no_tasks,
        sources=no_tasks,
        rows=jnp.full((budget, task_count), jnp.nan, jnp.float32),
        grams=jnp.zeros((budget, 2 * axis_count + 1, 2 * axis_count + 1), jnp.float32),
        order=order,
        rank=_invert_permutation(order),
        offset=jnp.float32(0),
    )


def sort_by_context(steps: jax.Array) -> jax.Array:
    """Return [N] the task indices in lexicographic order of `steps` [d, N], whatever their input order."""
    return jnp.lexsort(steps[::-1]).astype(jnp.int32)


def shuffle_tie_order(history: History, key: jax.Array) -> History:
    """Return `history` with a random tie-breaking order, given the `key` of the selector's state."""
    # No pick has this index, so the permutation is independent of the picks' keys.
    order = jax.random.permutation(jax.random.fold_in(key, 2**31 - 1), history.order)
    return history._replace(order=order, rank=_invert_permutation(order))


def _invert_permutation(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


def has_capacity(history: History, task: jax.Array) -> jax.Array:
    """Return whether `task` is a valid index that holds a slot of the budget or can take a free one."""
    holds_slot = (history.sources == task).any() | (history.pending == task).any()
    return (
        (task >= 0) & (task < len(history.status)) & (holds_slot | (history.run_count < len(history.sources)))
    )


def set_status(history: History, task: jax.Array, status: jax.Array | int) -> History:
    """Set the status of `task`. A told task keeps its status, and an invalid index changes nothing."""
    task_mask = (jnp.arange(len(history.status)) == task) & (history.status != Status.TOLD.value)
    pending = jnp.where(history.pending == task, -1, history.pending)
    slot_mask = (
        (jnp.arange(len(pending)) == jnp.argmin(pending)) & task_mask.any() & (status == Status.PENDING.value)
    )
    return history._replace(
        status=jnp.where(task_mask, status, history.status).astype(jnp.int8),
        pending=jnp.where(slot_mask, task, pending),
    )


def record_row(history: History, task: jax.Array, row: jax.Array, residue: jax.Array) -> History:
    """Store the row of `task`, replacing its previous row if it has one.

    Args:
        history: The history to update.
        task: [] the source task. Without capacity for it, the row is not stored.
        row: [N] float32 returns. A row with no finite entry marks the task as failed.
        residue: [N] the error of rounding the row to float32, from `split_float32`.

    Returns:
        The updated history.
    """
    row, residue = history.sign * cast_returns(row), history.sign * residue
    is_empty = jnp.isnan(row).all()
    should_store = has_capacity(history, task) & ~is_empty
    history = _update_offset(history, row, jnp.where(should_store, residue, 0))
    row = row - history.offset + residue
    gram = compute_row_gram(history.steps[:, history.order], history.rank[task], row[history.order])
    previous_mask = history.sources == task
    slot = jnp.where(previous_mask.any(), jnp.argmax(previous_mask), history.told_count)
    slot = jnp.where(should_store, slot, len(history.sources))
    history = history._replace(
        sources=history.sources.at[slot].set(task, mode="drop"),
        rows=history.rows.at[slot].set(row, mode="drop"),
        grams=history.grams.at[slot].set(gram, mode="drop"),
    )
    return set_status(
        history, jnp.where(should_store | is_empty, task, -1), jnp.where(is_empty, Status.FAILED, Status.TOLD)
    )


def _update_offset(history: History, row: jax.Array, residue: jax.Array) -> History:
    """Subtract an offset from the stored rows if `row` is the first whose rounding is significant."""
    error = jnp.abs(residue).max()

    def compute_shift() -> jax.Array:
        high = jnp.fmax(jnp.nanmax(history.rows), jnp.nanmax(row))
        low = jnp.fmin(jnp.nanmin(history.rows), jnp.nanmin(row))
        return jnp.where(is_rounding_significant(error, high - low), high, 0)

    shift = jax.lax.cond((history.offset == 0) & (error > 0), compute_shift, lambda: jnp.float32(0))
    return history._replace(rows=history.rows - shift, offset=history.offset + shift)


def estimate_next_gain(history: History) -> jax.Array:
    """Return the mean loss in value from removing one of the latest rows. NaN before the second row."""
    best = history.best
    slots = history.told_count - 1 - jnp.arange(GAIN_ROW_COUNT)

    def compute_loss_without(slot: jax.Array) -> jax.Array:
        other_best = compute_column_max(
            jnp.where(jnp.arange(len(history.rows))[:, None] == slot, jnp.nan, history.rows)
        )
        weights = jnp.where(other_best > -jnp.inf, history.weights, 0)
        return jnp.where(weights > 0, weights * (best - other_best), 0).sum() / weights.sum()

    return jnp.nanmean(jnp.where(slots >= 1, jax.lax.map(compute_loss_without, slots), jnp.nan))
