"""The paper's experiment on synthetic matrices, with its budget, methods and numbers of trials."""

from collections.abc import Callable, Sequence

from mbtl_jax.comparison.protocol import compare_matrix, resolve_methods
from mbtl_jax.comparison.results import Comparison
from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.matrices.synthetic import get_table
from mbtl_jax.selection.base import Selector, check_budget

BUDGET = 50
METHODS = ("random", "gp", "m", "mgp", "adaptive", "oracle")


def compare_row(
    table: str,
    row: str,
    *,
    methods: Sequence[str | Selector] = METHODS,
    budget: int = BUDGET,
    trials: int | None = None,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Comparison:
    """Compare methods on one row of a synthetic table. Rows are independent, so each can be saved separately.

    Args:
        table: The name of the table, such as "synthetic-3d-noise5".
        row: The name of the row, such as "f=linear g=linear h=L1".
        methods: Names of methods, or selectors.
        budget: The number of rounds. The default is the paper's.
        trials: The number of noise samples. The default is the paper's.
        seed: Seeds the selectors. The matrices do not depend on it.
        progress: Called with the fraction of the work that is done.

    Returns:
        The results of each method.
    """
    if row not in get_table(table):
        raise make_unknown_name_error("row", row, get_table(table))
    problem = get_table(table)[row]
    # Validate before generating the matrices, which is slow for the 7-D table.
    resolve_methods(methods, unavailable=("multitask", "auto"))
    check_budget(budget, len(problem.tasks))
    if trials is not None and not 1 <= trials <= problem.trials:
        raise InputError(f"table {table} has from 1 to {problem.trials} trials, not {trials}")
    return compare_matrix(
        problem.generate_returns(trials),
        problem.tasks,
        budget=budget,
        methods=methods,
        trials=None,
        seed=seed,
        progress=progress,
    )
