"""Score the adaptive selector on real matrices and the synthetic tables, and time it.

python benchmarks/selection/adaptive_scores.py real development     # or: test
python benchmarks/selection/adaptive_scores.py procedural DIRECTORY  # stores their matrices
python benchmarks/selection/adaptive_scores.py tables synthetic-3d-noise5 synthetic-3d-noise30
python benchmarks/selection/adaptive_scores.py rounds 512 3125 100000
"""

import time
from collections import defaultdict
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import typer
from adaptive_procedural import TEST_PROBLEMS, build_procedural_matrix

import mbtl_jax as mbtl
from mbtl_jax.comparison.protocol import compare_matrix
from mbtl_jax.comparison.results import Comparison
from mbtl_jax.comparison.trials import ScaledReturns
from mbtl_jax.experiments.synthetic import BUDGET, compare_row
from mbtl_jax.intervals import Estimate, estimate_mean
from mbtl_jax.matrices import synthetic
from mbtl_jax.matrices.files import Matrix, load_matrix
from mbtl_jax.selection.adaptive import ADAPTIVE
from mbtl_jax.selection.adaptive.acquisition import compute_expected_improvement
from mbtl_jax.selection.history import History


class Split(StrEnum):
    development = "development"
    test = "test"


SPLITS = {
    Split.development: ("cartpole", "pendulum", "acrobot", "traffic"),
    Split.test: ("walker", "crop", "brax-walker2d", "mountaincar"),
}
METHODS = ("gp", "m", "mgp", "adaptive")

app = typer.Typer()


def load_small_matrix(name: str) -> Matrix:
    return load_matrix(Path(__file__).parents[1] / "matrices" / "extra" / f"{name}.npz")


def list_budgets(task_count: int) -> list[int]:
    """Return those of the budgets 6, 12 and 50 that are at most a quarter of `task_count`."""
    return [budget for budget in (6, 12, 50) if 4 * budget <= task_count]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


def format_estimate(score: Estimate | None) -> str:
    if score is None:
        return "gap within noise"
    return f"{score.mean:.2f}" + ("" if score.ci95 is None else f" ± {score.ci95:.2f}")


def compare_methods(matrix: Matrix, budget: int) -> Comparison:
    return compare_matrix(
        matrix.returns, matrix.tasks, budget=budget, methods=METHODS, held_out=matrix.held_out
    )


def summarize_comparisons(results: list[Comparison]) -> list[str]:
    """Return table cells: the number of `results` with scores, each method's mean, and adaptive - M/GP."""
    score_rows = [[result.methods[method].score for method in METHODS] for result in results]
    scores = np.array(
        [[score.mean for score in row_scores if score] for row_scores in score_rows if all(row_scores)]
    )
    advantage = estimate_mean(scores[:, METHODS.index("adaptive")] - scores[:, METHODS.index("mgp")])
    return [
        f"mean of {len(scores)}",
        *(f"{mean:.2f}" for mean in scores.mean(axis=0)),
        format_estimate(advantage),
    ]


@app.command("real")
def score_real_matrices(split: Split) -> None:
    """Score the small matrices by the protocol of `mbtl compare`, at each K of 6, 12 and 50 up to N / 4."""
    print_header("matrix", "N", "K", "Oracle - Random", *METHODS)
    results = []
    for name in SPLITS[split]:
        matrix = load_small_matrix(name)
        for budget in list_budgets(len(matrix.tasks)):
            results.append(result := compare_methods(matrix, budget))
            scores = (format_estimate(result.methods[method].score) for method in METHODS)
            print_row(name, len(matrix.tasks), budget, f"{result.gap:.4f}", *scores)
    label, *means, advantage = summarize_comparisons(results)
    print_row(label, "", "", "", *means)
    print(f"\nlead over mgp: {advantage}")


@app.command("procedural")
def score_procedural_problems(directory: Path) -> None:
    """Score the 40 procedural test problems, with an interval across problems."""
    matrices = [build_procedural_matrix(problem_index, directory) for problem_index in TEST_PROBLEMS]
    print_header("K", "procedural", *METHODS, "lead over mgp", "mgp below Random", "adaptive below Random")
    for budget in list_budgets(len(matrices[0].tasks)):
        results = [compare_methods(matrix, budget) for matrix in matrices]
        below_random_counts = [
            sum(bool(score and score.ci95 is not None and score.mean < -score.ci95) for score in scores)
            for scores in ([result.methods[method].score for result in results] for method in METHODS[-2:])
        ]
        print_row(budget, *summarize_comparisons(results), *below_random_counts)


def make_informed_selector(problem: synthetic.SyntheticProblem) -> mbtl.Selector:
    """Return a selector that maximizes expected improvement given the noise-free matrix and noise level."""
    scaled = ScaledReturns(problem.generate_returns(), None, problem.tasks)
    true_returns = scaled.scale_returns(replace(problem, noise=0).generate_returns(1)[0])
    noise = np.float32(problem.noise / (scaled.high - scaled.low))

    def score_tasks(history: History, memory: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
        means, std = memory
        return compute_expected_improvement((means - jnp.maximum(history.best, 0)[None]) / std).sum(axis=1)

    return mbtl.Selector(
        "informed", score_tasks, start=lambda history: (jnp.asarray(true_returns), jnp.asarray(noise))
    )


@app.command("tables")
def score_synthetic_tables(names: list[str], ceiling: bool = False) -> None:
    """Print the aggregate scores of synthetic tables. `--ceiling` adds a selector that has the true model."""
    print_header("table", "method", "aggregate", "each row")
    for table in names:
        scores = defaultdict(list)
        for row, problem in synthetic.get_table(table).items():
            methods = [ADAPTIVE, make_informed_selector(problem)] if ceiling else [ADAPTIVE]
            result = compare_row(table, row, methods=methods, trials=None if problem.noise else 1)
            for name, method in result.methods.items():
                if method.score:
                    scores[name].append(method.score.mean)
        for name, row_scores in scores.items():
            print_row(
                table, name, f"{np.mean(row_scores):.3f}", " ".join(f"{score:.2f}" for score in row_scores)
            )


@app.command("rounds")
def time_rounds(task_counts: list[int], axes: int = 3, budget: int = BUDGET) -> None:
    """Print milliseconds per round without compilation: CPU time on a CPU, wall time on an accelerator."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    print_header("N", "rows", *METHODS[-2:], "ratio")
    for task_count in task_counts:
        rng = np.random.default_rng(0)
        contexts = rng.random((task_count, axes))
        # M/GP clusters on a Mountain and fits its GP otherwise, at different costs.
        for structure, trend in ("Mountain", 0), ("uneven", 3):
            means = []
            for selector in map(mbtl.selector, METHODS[-2:]):
                state, seconds = selector.init(jax.random.key(0), contexts, budget), []
                for _ in range(budget):
                    start = clock()
                    task, state, _info = jax.block_until_ready(selector.ask(state))
                    ask_seconds = clock() - start
                    source = contexts[int(task)]
                    row = (
                        trend * source.sum()
                        - np.abs(contexts - source).sum(axis=1)
                        + 0.2 * rng.normal(size=task_count)
                    )
                    start = clock()
                    state = jax.block_until_ready(selector.tell(state, task, row))
                    seconds.append(ask_seconds + clock() - start)
                means.append(1e3 * np.mean(seconds[1:]))
            print_row(task_count, structure, *(f"{mean:.1f}" for mean in means), f"{means[1] / means[0]:.1f}")


if __name__ == "__main__":
    app()
