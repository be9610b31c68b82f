"""The fraction of the argmax assignment's regret that smoothing removes, for `assign` and for a plain GP.

    python benchmarks/selection/assignment_scores.py

Each trial takes 12 random rows. With added noise, the original rows are the reference. With a matrix's
evaluation noise, its held-out returns are. The smoother's constants were chosen on other matrices than these.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

import mbtl_jax as mbtl
from mbtl_jax.matrices import synthetic
from mbtl_jax.portfolio.smoothing import smooth_returns

MATRICES = Path(__file__).parents[1] / "matrices"
ROW_COUNT, TRIAL_COUNT = 12, 12
NOISE_LEVELS = (0.3, 1.0)  # times the standard deviation of the rows about each target's mean


def make_gaussian_process(tasks):
    """Return a smoother with the kernel exp(-distance / length), tuned by leave-one-out error on all rows."""
    steps = tasks.neighbours.steps.astype(float)
    distances = np.linalg.norm(steps[:, None] - steps[None], axis=2)
    spectra = [np.linalg.eigh(np.exp(-distances / length)) for length in (1, 2, 4)]

    def smooth_rows(rows):
        effects = rows - rows.mean(axis=0)
        centred, fits = effects - effects.mean(axis=1, keepdims=True), []
        for values, vectors in spectra:
            for noise in (1e-4, 0.01, 0.03, 0.1, 0.3, 1, 3, 10):
                coefficients = (centred @ vectors / (values + noise)) @ vectors.T
                error = np.mean((coefficients / (vectors**2 @ (1 / (values + noise)))) ** 2)
                fits.append((error, effects - noise * coefficients))
        return min(fits, key=lambda fit: fit[0])[1]

    return smooth_rows


def load_matrices():
    matrices = {path.stem: mbtl.load_matrix(path) for path in sorted(MATRICES.glob("*.npz"))}
    table = list(synthetic.get_table("synthetic-3d-noise0").values())
    matrices["synthetic"] = mbtl.Matrix(
        np.concatenate([row.generate_returns(1) for row in table]), table[0].tasks
    )
    return matrices


def measure_recovery(matrix):
    """Return the recovered fraction of the argmax's regret, by noise level and method."""
    rng, regrets = np.random.default_rng(0), defaultdict(float)
    methods = {
        "argmax": lambda rows: rows,
        "assign": lambda rows: smooth_returns(matrix.tasks.neighbours, rows).mean,
        "GP": make_gaussian_process(matrix.tasks),
    }
    for trial in range(TRIAL_COUNT):
        row_indices = trial % len(matrix.returns), rng.choice(len(matrix.tasks), ROW_COUNT, replace=False)
        rows = matrix.returns[row_indices].astype(float)
        noise = (rows - rows.mean(axis=0)).std() * rng.normal(size=rows.shape)
        problems = {f"added {level:g}": (rows + level * noise, rows) for level in NOISE_LEVELS}
        if matrix.held_out is not None:
            problems["evaluation"] = rows, matrix.held_out[row_indices]
        for level, (measured, true_returns) in problems.items():
            for method, estimate in methods.items():
                assigned_returns = np.take_along_axis(
                    true_returns, np.nanargmax(estimate(measured), axis=0)[None], axis=0
                )
                regrets[level, method] += (true_returns.max(axis=0) - assigned_returns).mean()
    return {
        (level, method): 1 - regret / regrets[level, "argmax"]
        for (level, method), regret in regrets.items()
        if method != "argmax"
    }


def main():
    results = {name: measure_recovery(matrix) for name, matrix in load_matrices().items()}
    print("| noise | method |", " | ".join(results), "| mean |\n|---|---|" + "--:|" * (len(results) + 1))
    for key in next(iter(results.values())):
        values = [result.get(key, np.nan) for result in results.values()]
        cells = ["" if np.isnan(value) else f"{value:.2f}" for value in (*values, np.nanmean(values))]
        print("|", " | ".join([*key, *cells]), "|")


if __name__ == "__main__":
    main()
