"""The figures that the method's authors published.

`published.csv` holds the results tables of Zhou, Cho and Wu, "Structure Detection for Contextual
Reinforcement Learning" (AAAI 2026, arXiv:2601.08120).
"""

import csv
from functools import cache
from importlib.resources import files

from mbtl_jax.intervals import Estimate

PAPER_ROWS = {
    "cartpole": "CartPole",
    "walker": "BipedalWalker",
    "traffic": "IntersectionZoo",
    "crop": "CyclesGym",
}


def get_published_estimate(table: str, row: str, method: str) -> Estimate | None:
    """Look up one figure of the paper's results tables.

    Args:
        table: "benchmarks", or the name of a synthetic table.
        row: The row's name in the paper. In "benchmarks", the name of a suite also works.
        method: The name of the method.

    Returns:
        The published mean and interval, or None if the paper has no such figure.

    >>> get_published_estimate("benchmarks", "cartpole", "mgp")
    Estimate(mean=0.9898, ci95=0.0017)
    """
    return _load_estimates().get((table, PAPER_ROWS.get(row, row), method))


@cache
def _load_estimates() -> dict[tuple[str, str, str], Estimate]:
    """Return the contents of `published.csv` by table, row and method."""
    lines = files("mbtl_jax.comparison").joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return {
        (table, row, method): Estimate(float(mean), float(ci95))
        for table, row, method, mean, ci95 in csv.reader(lines[1:])
    }
