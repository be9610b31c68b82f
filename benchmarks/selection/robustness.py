"""The loss in portfolio value from failed runs, partial rows and batched picks.

    python benchmarks/selection/robustness.py FILE... [--budget K] [--method mgp] [--trials 100]

Each trial draws every row from one of the matrix's seeds, and runs once as a baseline and once under each
condition. Values are on the scale that takes the matrix's range to [0, 1]. Prints a Markdown table of the
baseline value and each condition's loss, with 95% intervals over training seeds.
"""

import argparse
from functools import partial

import jax
import numpy as np

import mbtl_jax as mbtl
from mbtl_jax.comparison.protocol import count_trials_per_seed
from mbtl_jax.comparison.trials import ScaledReturns
from mbtl_jax.intervals import compute_resampled_half_width
from mbtl_jax.report.document import Table
from mbtl_jax.studies.portfolio import Pick

FAILURE_RATE, MISSING_FRACTION, BATCH_SIZE = 0.2, 0.7, 4


def run_selection(
    selector, state, get_row, budget, *, is_failing=lambda task: False, batch_size=1, max_attempts=None
):
    """Return the successful sources in order. `max_attempts` limits the runs, including failed ones."""
    sources, remaining_attempts = [], max_attempts or np.inf
    while len(sources) < budget and remaining_attempts > 0:
        tasks = []
        for _ in range(min(batch_size, budget - len(sources))):
            task, state, _ = selector.ask(state)
            tasks.append(int(task))
        if tasks[0] < 0:
            break
        for task in tasks:
            remaining_attempts -= 1
            if is_failing(task):
                state = selector.fail(state, task)
            else:
                state = selector.tell(state, task, get_row(task))
                sources.append(task)
    return sources


def run_trial(selector, matrices, tasks, budget, trial, seed=None):
    """Return the value under each condition. With a `seed`, all rows come from that seed's matrix."""
    rng, task_count = np.random.default_rng(trial), len(tasks)
    seeds = rng.integers(matrices.seed_count, size=task_count)
    failure_mask = rng.random(task_count) < FAILURE_RATE
    seeds = seeds if seed is None else np.full(task_count, seed)
    initial_state = selector.with_random_ties(selector.init(jax.random.key(trial), tasks.coordinates, budget))

    def get_row(task):
        return matrices.scale_returns(matrices.returns[seeds[task], task])

    def get_partial_row(task):
        return np.where(
            np.random.default_rng([trial, task]).random(task_count) < MISSING_FRACTION, np.nan, get_row(task)
        )

    def read_rows(sources):
        return matrices.read_returns(seeds[sources], np.array(sources))

    def compute_value(**condition):
        sources = run_selection(selector, initial_state, get_row, budget, **condition)
        return read_rows(sources).max(axis=0).mean() if sources else 0.0

    sources = run_selection(selector, initial_state, get_partial_row, budget)
    portfolio = mbtl.Portfolio(
        tasks, [Pick(task, "") for task in sources], np.array([get_partial_row(task) for task in sources])
    )
    # A target that no policy was evaluated on gets the nearest source's.
    scaled_contexts = tasks.scale_contexts(tasks.contexts)
    nearest = np.abs(scaled_contexts[sources][:, None] - scaled_contexts[None]).sum(axis=-1).argmin(axis=0)
    assignment = np.where(portfolio.best_policy_indices[-1] >= 0, portfolio.best_policy_indices[-1], nearest)
    return {
        "Baseline value": compute_value(),
        "20% fail, replaced": compute_value(is_failing=failure_mask.__getitem__),
        "20% fail, not replaced": compute_value(is_failing=failure_mask.__getitem__, max_attempts=budget),
        "70% missing, picks only": read_rows(sources).max(axis=0).mean(),
        "70% missing, picks and assignment": read_rows(sources)[assignment, np.arange(task_count)].mean(),
        "4 at a time": compute_value(batch_size=BATCH_SIZE),
    }


def compute_losses(trials):
    """Return [trials, conditions] the baseline value, followed by each condition's loss relative to it."""
    values = np.array([list(trial.values()) for trial in trials], float)
    return np.column_stack([values[:, 0], values[:, :1] - values[:, 1:]])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--budget", type=int, help="by default the budget stored in each file")
    parser.add_argument("--method", default="mgp")
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    selector, lines = mbtl.selector(arguments.method), []
    for name, matrix in mbtl.read_matrices(arguments.files).items():
        tasks, budget = matrix.tasks, arguments.budget or matrix.budget
        matrices = ScaledReturns(matrix.returns, None, tasks)
        run = partial(run_trial, selector, matrices, tasks, budget)
        trials = [run(trial) for trial in range(arguments.trials)]
        repeats = range(count_trials_per_seed(arguments.trials, matrices.seed_count))
        seed_means = np.array(
            [
                compute_losses([run(trial, seed) for trial in repeats]).mean(axis=0)
                for seed in range(matrices.seed_count)
            ]
        )
        cells = [f"{mean:.4f}" for mean in compute_losses(trials).mean(axis=0)]
        if matrices.seed_count > 1:
            widths = compute_resampled_half_width(compute_losses(trials), seed_means)
            cells = [f"{cell} ± {width:.4f}" for cell, width in zip(cells, widths, strict=True)]
        lines.append([name, *map(str, (len(tasks), matrices.seed_count, budget)), *cells])
    title = f"Loss in value of {arguments.method}, over {arguments.trials} trials"
    print(Table(title, ["Matrix", "N", "Seeds", "K", *trials[0]], lines).to_markdown())


if __name__ == "__main__":
    main()
