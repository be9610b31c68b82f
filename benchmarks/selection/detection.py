"""The accuracy of structure detection on each row of a synthetic table.

python benchmarks/selection/detection.py [--table synthetic-3d-noise5] [--trials 100]
"""

from dataclasses import replace

import numpy as np
import typer

import mbtl_jax as mbtl
from mbtl_jax.experiments.synthetic import BUDGET
from mbtl_jax.matrices import synthetic


def main(table: str = "synthetic-3d-noise5", trials: int | None = None) -> None:
    """Detect on the K rows that M/GP-MBTL picked, on K rows drawn at random, and on the noise-free matrix."""
    print(
        "| row | Mountain | accuracy on M/GP's rows | on random rows | full noise-free matrix: left slopes |"
    )
    print("|---|---|---|---|---|")
    for name, problem in synthetic.get_table(table).items():
        tasks, matrices, rng = problem.tasks, problem.generate_returns(trials), np.random.default_rng(0)
        comparison = mbtl.compare_matrix(matrices, tasks, budget=BUDGET, methods=["mgp"], trials=None)
        random_picks = [rng.choice(len(tasks), BUDGET, replace=False) for _ in matrices]
        rates = []
        for picks in comparison.methods["mgp"].picks, random_picks:
            pairs = zip(picks, matrices, strict=True)
            verdicts = [mbtl.detect(tasks.contexts, sources, matrix[sources]) for sources, matrix in pairs]
            rates.append(f"{np.mean([verdict.mountain == problem.is_mountain for verdict in verdicts]):.0%}")
        full_verdict = mbtl.detect(
            tasks.contexts, np.arange(len(tasks)), replace(problem, noise=0).generate_returns(1)[0]
        )
        slopes = ", ".join(f"{slope:.2f}" for slope in full_verdict.left)
        outcome = "correct" if full_verdict.mountain == problem.is_mountain else "incorrect"
        cells = [name, "yes" if problem.is_mountain else "no", *rates, f"{outcome}: {slopes}"]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    typer.run(main)
