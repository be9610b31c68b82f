"""The built-in selectors, by name."""

import jax
import jax.numpy as jnp

from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.selection.adaptive import ADAPTIVE
from mbtl_jax.selection.base import Selector
from mbtl_jax.selection.bayesian import BAYESIAN
from mbtl_jax.selection.clustering import CLUSTERING
from mbtl_jax.selection.switch import switch

RANDOM = Selector(
    "random",
    lambda history, memory, key: jax.random.uniform(key, history.status.shape, jnp.float32)[history.rank],
    blind=lambda history: True,
)

# The paper's switches: M/GP-MBTL and its two ablations. `first=1` is the branch for a criterion that holds.
_SWITCHES = (
    switch("mgp", lambda history, verdict: verdict.mountain, [BAYESIAN, CLUSTERING], first=1),
    switch("m+random", lambda history, verdict: verdict.mountain, [RANDOM, CLUSTERING], first=1),
    switch("gp+random", lambda history, verdict: verdict.falling_slopes, [RANDOM, BAYESIAN], first=1),
)
SELECTORS = {
    entry.name: entry for entry in (CLUSTERING, BAYESIAN, _SWITCHES[0], ADAPTIVE, RANDOM, *_SWITCHES[1:])
}


def selector(name: str) -> Selector:
    """Look up a built-in selector.

    Args:
        name: "m", "gp", "mgp", "adaptive" or "random", or the ablation "m+random" or "gp+random".

    Returns:
        The selector of that name.

    >>> selector("mgp").strategies
    ('gp', 'm')
    """
    if name not in SELECTORS:
        raise make_unknown_name_error("selector", name, SELECTORS)
    return SELECTORS[name]


def is_custom_selector(candidate: Selector) -> bool:
    """Return whether `candidate` is not a built-in selector, even if it has the name of one."""
    return SELECTORS.get(candidate.name) != candidate


def resolve_selector(method: str | Selector, stored_name: str | None, was_custom: bool | None) -> Selector:
    """Return the selector that `method` denotes, checked against that of the run or study being resumed.

    Args:
        method: A selector, or the name of a built-in one.
        stored_name: The name of the stored method, or None for a new run or study.
        was_custom: Whether the stored selector was a custom one, or None if that is not recorded.

    Returns:
        The selector. `InputError` is raised if it has `stored_name` but cannot be the stored selector.
    """
    if isinstance(method, str) and method == stored_name and (was_custom or method not in SELECTORS):
        raise InputError(
            f"the stored method is your own selector {stored_name!r}; pass that Selector again as the method"
        )
    resolved = method if isinstance(method, Selector) else selector(method)
    if resolved.name == stored_name and was_custom not in (None, is_custom_selector(resolved)):
        origin = "your own" if was_custom else "the built-in"
        raise InputError(
            f"the stored method is {origin} selector {stored_name!r}, but method is another of that name"
        )
    return resolved
