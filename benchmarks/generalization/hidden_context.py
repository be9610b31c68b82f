"""Compare the hidden context mode with domain randomization and the observed mode, at equal steps.

    python benchmarks/generalization/hidden_context.py OUTPUT_DIRECTORY

An interrupted benchmark continues from the runs and evaluations in OUTPUT_DIRECTORY.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from problems import SEEDS, SUITES, sample_test_tasks

import mbtl_jax as mbtl
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.report.document import Table

SUBSETS = ("interpolation", "extrapolation")


def load_or_measure(problem: str, seed: int, method: str, context_mode: str, directory: Path) -> list[float]:
    """Return the mean return of one run on each of `SUBSETS`."""
    name, suite = f"{problem}-{method}-{context_mode}-{seed}", SUITES[problem]
    if not (path := directory / f"{name}.json").exists():
        run = mbtl.run(
            suite, directory / name, method=method, context_mode=context_mode, seed=seed, checked=False
        )
        evaluation = mbtl.evaluate_run(run, sample_test_tasks(suite.tasks), seed=seed)
        path.write_text(json.dumps([getattr(evaluation, subset).mean for subset in SUBSETS]))
        print(name, evaluation, flush=True)
    return json.loads(path.read_text())


def format_mean(samples: np.ndarray) -> list[str]:
    """Return the mean over seeds and the half-width of its 95% interval."""
    estimate = estimate_mean(samples)
    return [f"{estimate.mean:.1f}", "n/a" if estimate.ci95 is None else f"{estimate.ci95:.1f}"]


def make_table(subset: str, returns: dict[str, np.ndarray]) -> Table:
    """Tabulate `returns`, for each problem [3, seeds]: domain randomization, hidden and observed."""
    rows, fractions = [], []
    for problem, (randomized, hidden, observed) in returns.items():
        fractions.append((hidden - randomized).mean() / (observed - randomized).mean())
        cells = [cell for samples in (randomized, hidden, observed) for cell in format_mean(samples)]
        rows.append([problem, *cells, f"{fractions[-1]:.1%}", f"{(hidden - randomized).min():.1f}"])
    header = [
        "problem",
        "randomized",
        "ci95",
        "hidden",
        "ci95",
        "observed",
        "ci95",
        "gap closed",
        "minimum gain",
    ]
    return Table(subset, header, rows, f"Mean fraction of the gap closed: {np.mean(fractions):.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--method", default="multitask", help="of the observed and the hidden runs")
    parser.add_argument("--problems", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    method, directory = arguments.method, arguments.output_directory
    settings = [("domain-randomization", "observed"), (method, "hidden"), (method, "observed")]
    returns = {
        problem: np.array(
            [
                [load_or_measure(problem, seed, *setting, directory) for seed in arguments.seeds]
                for setting in settings
            ]
        )
        for problem in arguments.problems
    }
    for index, subset in enumerate(SUBSETS):
        print(
            make_table(
                subset, {problem: array[..., index] for problem, array in returns.items()}
            ).to_markdown()
        )


if __name__ == "__main__":
    main()
