"""Train with the plan `auto`, and compare it with M/GP and a multi-task policy at equal training steps.

    python benchmarks/selection/auto_scores.py DIRECTORY [PROBLEM]...

A problem is one of the small matrices, or the number of a procedural problem. DIRECTORY stores every run
and result, so the same command resumes. The score is (plan - Random) / |Oracle - Random| on the matrix's
held-out episodes; both baselines assign by argmax, and the oracle is greedy on each seed's matrix.
"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from adaptive_procedural import build_procedural_matrix, make_procedural_suite

import mbtl_jax as mbtl
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.driver import execute_run
from mbtl_jax.suites.base import get_algorithm_settings
from mbtl_jax.suites.experiment import Experiment

MATRICES = Path(__file__).parents[1] / "matrices" / "extra"
SMALL_SUITES = ("pendulum", "acrobot", "mountaincar", "crop", "traffic", "walker")
DEVELOPMENT_PROBLEMS = (*SMALL_SUITES, "2000", "2001", "2002")
TEST_PROBLEMS = ("3000", "3001", "3002", "3003", "3004", "3005")  # not used in the design of the plan
BUDGET, SEEDS, TRIAL_COUNT, EVALUATED_FRACTION = 12, range(100, 105), 10, 0.3
HEADLINE = ("mgp", "adaptive, smoothed", "multitask", "auto", "auto, half the steps")


def load_problem(name, directory):
    """Return the problem's matrix, and its suite with the settings stored in that matrix."""
    if name.isdecimal():
        return build_procedural_matrix(int(name), directory), make_procedural_suite(int(name))
    matrix, suite = mbtl.load_matrix(MATRICES / f"{name}.npz"), mbtl.suite(name)
    stored_settings = matrix.made["settings"]
    settings = {
        key: stored_settings[key]
        for key in (*get_algorithm_settings(suite.ppo), "episodes", "held_out")
        if key in stored_settings
    }
    return matrix, suite.with_settings(axes=matrix.tasks, **settings)


def compute_assignment_value(held_out, assignment):
    return float(held_out[assignment, np.arange(len(assignment))].mean())


def evaluate_selectors(matrix):
    """Return each selector's held-out value per seed of `matrix`, averaged over random tie-breaking."""
    values_by_method, rng, contexts = {}, np.random.default_rng(0), matrix.tasks.coordinates
    for seed, returns in enumerate(matrix.returns):
        held_out_returns = returns if matrix.held_out is None else matrix.held_out[seed]
        methods = ["random", "oracle", "mgp", "adaptive"]
        row = mbtl.compare_matrix(
            returns,
            matrix.tasks,
            budget=BUDGET,
            methods=methods,
            trials=TRIAL_COUNT,
            seed=seed,
            held_out=held_out_returns,
        )
        values = {name: row.low + (row.high - row.low) * row.methods[name].held_out.mean for name in methods}
        for name, method, evaluated_fraction in [
            ("mgp, smoothed", "mgp", 1),
            ("mgp, smoothed, 30% scored", "mgp", EVALUATED_FRACTION),
            ("adaptive, smoothed", "adaptive", 1),
        ]:
            trials = []
            for picks in row.methods[method].picks:
                rows = np.where(rng.random(returns[picks].shape) < evaluated_fraction, returns[picks], np.nan)
                trials.append(
                    compute_assignment_value(held_out_returns[picks], np.asarray(mbtl.assign(contexts, rows)))
                )
            values[name] = np.mean(trials)
        for name, mean in values.items():
            values_by_method.setdefault(name, []).append(float(mean))
    return values_by_method


def evaluate_plan(matrix, suite, method, budget, seed, directory):
    """Return a run's held-out value, and that of its policies with even episodes, smoothed or by argmax."""
    config = resolve_run_config(suite, directory, method=method, seed=seed, budget=budget, checked=False)
    run = execute_run(config)
    experiment = Experiment(suite, matrix.made["settings"]["seed"])
    rows = np.concatenate(
        [
            (experiment.for_generalists if is_generalist else experiment).evaluate_policies(
                run.policy(source)[None]
            )
            for source, is_generalist in zip(run.sources, run.general, strict=True)
        ]
    )
    returns, held_out_returns = rows[:, 0], rows[:, -1]
    assert run.episodes.sum() <= budget * len(suite.tasks) * suite.episodes
    return {
        "": compute_assignment_value(held_out_returns, run.best_policy_indices[-1]),
        ", even episodes": compute_assignment_value(
            held_out_returns, np.asarray(mbtl.assign(suite.tasks.coordinates, returns))
        ),
        ", even episodes, best entry": compute_assignment_value(held_out_returns, returns.argmax(axis=0)),
    }


def load_or_compute(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def compute_scores(name, directory):
    """Return each method's score per seed."""
    matrix, suite = load_problem(name, directory)
    values = load_or_compute(directory / name / "replayed.json", lambda: evaluate_selectors(matrix))
    plans = {
        "auto": ("auto", BUDGET),
        "multitask": ("multitask", BUDGET),
        HEADLINE[-1]: ("auto", BUDGET // 2),
    }
    for title, (method, budget) in plans.items():
        for seed in SEEDS:
            run_directory = directory / name / f"{method}-{budget}-{seed}"
            variants = load_or_compute(
                run_directory.with_suffix(".json"),
                partial(evaluate_plan, matrix, suite, method, budget, seed, run_directory),
            )
            for variant, mean in variants.items():
                if title == "auto" or not variant:
                    values.setdefault(title + variant, []).append(mean)
    low, high = np.mean(values.pop("random")), np.mean(values.pop("oracle"))
    return {method: (np.array(means) - low) / abs(high - low) for method, means in values.items()}


def print_table(names, directory):
    results = {name: compute_scores(name, directory) for name in names}
    print("| |", " | ".join(results), "| mean | median |\n|---|" + "--:|" * (len(results) + 2))
    for method in dict.fromkeys([*HEADLINE, *next(iter(results.values()))]):
        estimates = [estimate_mean(row[method]) for row in results.values()]
        cells = [
            f"{estimate.mean:.2f}" + f" ± {estimate.ci95:.2f}" * (method in HEADLINE)
            for estimate in estimates
        ]
        means = [estimate.mean for estimate in estimates]
        print("|", method, "|", " | ".join(cells), f"| {np.mean(means):.2f} | {np.median(means):.2f} |")
    counts = [
        np.mean(
            [np.sum(~mbtl.load_run(directory / name / f"auto-{BUDGET}-{seed}").general) for seed in SEEDS]
        )
        for name in names
    ]
    print("| specialists of auto |", " | ".join(f"{count:.1f}" for count in counts), "| | |\n")


def main(directory: Path, problems: Annotated[list[str] | None, typer.Argument()] = None):
    for names in [problems] if problems else [DEVELOPMENT_PROBLEMS, TEST_PROBLEMS]:
        print_table(names, directory)


if __name__ == "__main__":
    typer.run(main)
