"""Variants that the plan `auto` does not use, evaluated on the small matrices at a budget of 12 runs.

    python benchmarks/selection/auto_ideas.py replayed
    python benchmarks/selection/auto_ideas.py blended DIRECTORY [PROBLEM]...    # after auto_scores.py

Each result is the gain in held-out score over plain `adaptive`. All variants assign by smoothed rows.
"""

import json
from pathlib import Path

import jax
import numpy as np
import typer
from auto_scores import BUDGET, MATRICES, SEEDS, SMALL_SUITES, compute_assignment_value, load_problem

import mbtl_jax as mbtl
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.driver import execute_run
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training.policy import stack_policies

SELECTOR, TRIAL_COUNT = mbtl.selector("adaptive"), 30
app = typer.Typer()
ask, tell = jax.jit(SELECTOR.ask), jax.jit(SELECTOR.tell)


def keep_first_seed(diagonal_returns):
    return [0]


def keep_two_seeds(diagonal_returns):
    return [0, 1]


def keep_better_seed(diagonal_returns):
    """Model stopping the worse seed after a third of its run. Using the final returns is an upper bound."""
    return [diagonal_returns[:2].argmax()]


# The pick count, the seeds kept given their source-task returns, and whether the selector gets smoothed rows.
VARIANTS = {
    "two seeds of each of 6 picks": (6, keep_two_seeds, False),
    "9 picks, each stopping the worse of two seeds early": (9, keep_better_seed, False),
    "the selector reads smoothed rows": (BUDGET, keep_first_seed, True),
}


def run_trial(matrix, trial_index, pick_count, select_seeds, smoothed):
    """Return the held-out value of one variant on one random assignment of seeds to sources."""
    tasks, rng = matrix.tasks, np.random.default_rng(trial_index)
    held_out_returns = matrix.returns if matrix.held_out is None else matrix.held_out
    seeds = rng.permuted(np.tile(np.arange(len(held_out_returns)), (len(tasks), 1)), axis=1)
    # Flipping axes changes which task wins a tie.
    contexts = tasks.coordinates * rng.choice([-1, 1], tasks.coordinates.shape[1])[None]
    state, trained = SELECTOR.init(jax.random.key(trial_index), contexts, BUDGET), []
    for _ in range(pick_count):
        task, state, _ = ask(state)
        seed_indices = select_seeds(matrix.returns[seeds[int(task)], task, task])
        trained += [(seeds[int(task), index], int(task)) for index in seed_indices]
        rows = matrix.returns[*np.transpose(trained)]
        expected = smooth_returns(tasks.neighbours, rows).mean
        state = tell(state, task, (expected if smoothed else rows)[-len(seed_indices) :].max(axis=0))
    return compute_assignment_value(held_out_returns[*np.transpose(trained)], expected.argmax(axis=0))


def compute_gains(name):
    """Return each variant's mean gain in score on the matrix `name`."""
    matrix = mbtl.load_matrix(MATRICES / f"{name}.npz")
    held_out_returns = matrix.returns if matrix.held_out is None else matrix.held_out
    row = mbtl.compare_matrix(
        matrix.returns, matrix.tasks, budget=BUDGET, methods=["random", "oracle"], held_out=held_out_returns
    )
    gap = (row.high - row.low) * (row.methods["oracle"].held_out.mean - row.methods["random"].held_out.mean)
    baseline, *variant_values = (
        np.array([run_trial(matrix, trial_index, *variant) for trial_index in range(TRIAL_COUNT)])
        for variant in [(BUDGET, keep_first_seed, False), *VARIANTS.values()]
    )
    return [np.mean(values - baseline) / gap for values in variant_values]


@app.command("replayed")
def replay_variants():
    """Print the gains of the variants that can be replayed on a stored matrix."""
    print("| |", " | ".join(SMALL_SUITES), "| mean |")
    print("|---|" + "--:|" * (len(SMALL_SUITES) + 1))
    gains_by_variant = np.transpose([compute_gains(name) for name in SMALL_SUITES])
    for variant, gains in zip(VARIANTS, gains_by_variant, strict=True):
        overall = estimate_mean(gains)
        cells = [variant, *(f"{gain:.2f}" for gain in gains), f"{overall.mean:.2f} ± {overall.ci95:.2f}"]
        print("|", " | ".join(cells), "|")


class AveragedPolicy(mbtl.Policy):
    """Takes the mean action of the two policies in its `weights` field."""

    def act_in_parallel(self, features, memory, layout):
        return sum(policy.act_in_parallel(features, None, layout)[0] for policy in self.weights) / 2, None


def compute_averaging_gain(run, experiment):
    """Return the gain in return from averaging the actions of each task's two best specialists."""
    policies, task_count = [run.policy(source) for source in run.sources], len(run.tasks)
    best_pairs = np.argsort(-run.expected, axis=0)[:2].T
    held_out = np.arange(experiment.suite.episodes + experiment.suite.held_out) >= experiment.suite.episodes

    def compute_mean_return(pairs):
        total = 0
        for pair in np.unique(pairs, axis=0):
            is_assigned = (pairs == pair[None]).all(axis=1)
            policy = AveragedPolicy(tuple(policies[index] for index in pair), experiment.env.actions)
            rows = experiment.evaluate_policies(
                stack_policies([policy]), is_assigned[:, None] & held_out[None]
            )
            total += rows[0, 1, is_assigned].sum()
        return total / task_count

    return compute_mean_return(np.sort(best_pairs)) - compute_mean_return(best_pairs[:, [0, 0]])


@app.command("blended")
def evaluate_action_averaging(directory: Path, problems: list[str]):
    """Print the gain in score from action averaging, for problems with continuous actions."""
    for name in problems:
        matrix, suite = load_problem(name, directory)
        experiment = Experiment(suite, matrix.made["settings"]["seed"])
        values = json.loads((directory / name / "replayed.json").read_text())
        options = {"method": "adaptive", "budget": BUDGET, "checked": False}
        runs = [
            execute_run(
                resolve_run_config(suite, directory / name / f"adaptive-{seed}", seed=seed, **options)
            )
            for seed in SEEDS
        ]
        gap = np.mean(values["oracle"]) - np.mean(values["random"])
        results = estimate_mean(np.array([compute_averaging_gain(run, experiment) for run in runs]) / gap)
        print(f"{name}: {results.mean:.2f} ± {results.ci95:.2f}")


if __name__ == "__main__":
    app()
