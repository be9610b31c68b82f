"""Run a selector on a known transfer matrix, revealing only the rows that it picks."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mbtl_jax import compilation
from mbtl_jax.arrays import compute_running_max, compute_weighted_row_means
from mbtl_jax.errors import InputError
from mbtl_jax.selection.base import PickInfo, Selector, SelectorState
from mbtl_jax.structure.rows import cast_returns, subtract_offset


class Trace(NamedTuple):
    """The result of K rounds of selection."""

    sources: jax.Array  # [K] the picks; -1 once no task is free
    values: jax.Array  # [K] V_k: the weighted mean over targets of the best return after each round
    infos: PickInfo  # each field with a leading [K]


def replay(
    selector: Selector, key: jax.Array, contexts: ArrayLike, returns: ArrayLike, budget: int, **options: Any
) -> Trace:
    """Run `budget` rounds of `ask` and `tell` on a known matrix.

    Args:
        selector: The selector to run.
        key: Its PRNG key.
        contexts: [N, d] the contexts of the tasks.
        returns: [N, N] the transfer matrix. A row of NaN is a failed run, and consumes its round.
        budget: The number of rounds.
        **options: The keyword arguments of `Selector.init`.

    Returns:
        The picks, values and `PickInfo` of every round. A target that has no return yet counts as the worst
        entry of the matrix.

    >>> from mbtl_jax import selector
    >>> x = np.arange(9.0)
    >>> trace = replay(selector("m"), jax.random.key(0), x[:, None], -abs(x[:, None] - x[None]), 3)
    >>> trace.sources.tolist()
    [4, 1, 7]
    """
    state = selector.init(key, contexts, budget, **options)
    task_count = len(state.history.status)
    if np.shape(returns) != (task_count, task_count):
        raise InputError(
            f"returns must have shape [{task_count}, {task_count}], not {list(np.shape(returns))}"
        )
    return _replay(selector, state, *subtract_offset(returns))


@partial(compilation.jit, static_argnums=0)
def _replay(selector: Selector, state: SelectorState, returns: jax.Array, offset: jax.Array) -> Trace:
    def run_round(state: SelectorState, _: None) -> tuple[SelectorState, tuple[jax.Array, PickInfo]]:
        task, state, info = selector.ask(state)
        return selector.tell(state, task, returns[task]), (task, info)

    _, (sources, infos) = jax.lax.scan(run_round, state, length=len(state.history.sources))
    sign, weights = state.history.sign, state.history.weights
    rows = jnp.where(sources[:, None] >= 0, sign * cast_returns(returns[sources]), jnp.nan)
    values = compute_weighted_row_means(
        compute_running_max(rows), weights, fill_value=jnp.nanmin(sign * cast_returns(returns))
    )
    return Trace(sources, sign * values + offset, infos)
