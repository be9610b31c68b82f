"""The decomposition J[x, y] = f(x) + g(y) + h(x, y) + C of a transfer matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mbtl_jax.errors import InputError
from mbtl_jax.structure.rows import (
    cast_returns,
    check_rows,
    compute_nanmean,
    get_diagonal_entries,
    subtract_offset,
)


class Decomposition(NamedTuple):
    """The four components of k rows of a transfer matrix, in the units of the returns."""

    policy_quality: jax.Array  # [k] f
    task_difficulty: jax.Array  # [N] g
    dissimilarity: jax.Array  # [k, N] h, zero where the target is the source
    constant: jax.Array  # [] C


def decompose(returns: ArrayLike, sources: ArrayLike | None = None) -> Decomposition:
    """Decompose returns into policy quality, task difficulty, dissimilarity and a constant.

    Args:
        returns: A transfer matrix [N, N], or k of its rows [k, N]. Means ignore NaN entries.
        sources: [k] the source task of each row, or -1 for an unused row. Not needed for a full matrix.

    Returns:
        The four components. A row without its diagonal entry has NaN for f and h.

    >>> result = decompose([[4.0, 1.0], [2.0, 3.0]])
    >>> result.task_difficulty.tolist(), result.policy_quality.tolist(), result.dissimilarity.tolist()
    ([0.5, -0.5], [1.0, 1.0], [[0.0, -2.0], [-2.0, 0.0]])
    """
    shape = np.shape(returns)
    if len(shape) != 2 or (sources is None and shape[0] != shape[1]):
        raise InputError(f"returns must have shape [N, N], or [k, N] with k sources, not {list(shape)}")
    sources = np.arange(shape[0]) if sources is None else sources
    check_rows(sources, returns, shape[1])
    return _decompose(*subtract_offset(returns), jnp.asarray(sources))


@jax.jit
def _decompose(returns: jax.Array, offset: jax.Array, sources: jax.Array) -> Decomposition:
    rows = jnp.where(sources[:, None] >= 0, cast_returns(returns), jnp.nan)
    constant, column_means = compute_nanmean(rows), compute_nanmean(rows, axis=0)
    centred = rows - column_means[None]
    quality = get_diagonal_entries(centred, sources)
    return Decomposition(quality, column_means - constant, centred - quality[:, None], constant + offset)
