"""Retrain the adaptive selector's network without one feature group at a time, and score each variant.

python benchmarks/selection/adaptive_ablation.py DIRECTORY  # stores the procedural problems' matrices
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
import typer
from adaptive_procedural import DEVELOPMENT_PROBLEMS, build_procedural_matrix
from adaptive_scores import SPLITS, Split, list_budgets, load_small_matrix, print_header, print_row
from adaptive_training import collect_dataset, train_network

from mbtl_jax.comparison import baselines
from mbtl_jax.comparison.trials import ScaledReturns, score_picks
from mbtl_jax.experiments.synthetic import BUDGET
from mbtl_jax.matrices import synthetic
from mbtl_jax.matrices.files import Matrix
from mbtl_jax.selection.adaptive import ADAPTIVE, network
from mbtl_jax.selection.adaptive.network import Weights
from mbtl_jax.selection.base import SelectorState
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.devices import run_parallel

# A name excludes both the task feature and the problem feature of that name.
EXCLUDED_FEATURES = {
    "all features": [],
    "all features, second seed": [],
    "no contributions": ["win_fraction", "marginal_value"],
    "no linear model": [
        "improvement",
        "improvement_gap",
        "quality",
        "slopes",
        "seed_variance_fraction",
        "residual_correlation",
    ],
    "no novelty": ["gp_variance", "distance", "coverage_gap"],
    "no radii": ["isotropic_radius", "weighted_radius"],
    "no regret or spread": ["regret", "regret_std", "spread", "row_variance_fraction"],
}


@jax.jit
def select_sources(state: SelectorState, returns: jax.Array) -> jax.Array:
    def run_round(state: SelectorState, _: None) -> tuple[SelectorState, jax.Array]:
        task, state, _info = ADAPTIVE.ask(state)
        return ADAPTIVE.tell(state, task, returns[task]), task

    return jax.lax.scan(run_round, state, length=len(state.history.sources))[1]


def score_variants(
    variants: Sequence[Weights],
    returns: np.ndarray,
    contexts: np.ndarray,
    trials: np.ndarray,
    trial_count: int,
    scored_budgets: Sequence[int],
) -> np.ndarray:
    """Return [variants] the mean score over `scored_budgets`, on the first `trial_count` of `trials`.

    The oracle is computed on all `trials` [trials, N], which give each source's seed index.
    """
    task_count, budget, rng = len(contexts), max(scored_budgets), np.random.default_rng(0)
    matrices = ScaledReturns(returns, None, Tasks(contexts))
    sequences = np.empty((len(variants), trial_count, budget), int)
    for trial in range(trial_count):
        state = ADAPTIVE.with_random_ties(ADAPTIVE.init(jax.random.key(trial), contexts, budget))
        matrix = returns[trials[trial], np.arange(task_count)]
        for index, weights in enumerate(variants):
            memory = state.memory._replace(weights=weights)
            sequences[index, trial] = select_sources(state._replace(memory=memory), matrix)
    random = np.asarray(baselines.evaluate_random(matrices, trials[:trial_count], budget, rng).curves)
    oracle = np.asarray(baselines.evaluate_oracle(matrices, trials, budget).curves)
    curves = np.array([score_picks(matrices, trials[:trial_count], sources).curves for sources in sequences])
    scores = (curves - random).mean(axis=1) / (oracle.mean(axis=0) - random.mean(axis=0))
    return scores[:, np.array(scored_budgets) - 1].mean(axis=1)


def score_on_matrix(variants: Sequence[Weights], matrix: Matrix, trial_count: int) -> np.ndarray:
    task_count = len(matrix.tasks)
    trials = np.random.default_rng(0).integers(len(matrix.returns), size=(100, task_count))
    return score_variants(
        variants, matrix.returns, matrix.tasks.coordinates, trials, trial_count, list_budgets(task_count)
    )


def score_on_synthetic(
    variants: Sequence[Weights], problem: synthetic.SyntheticProblem, trial_count: int
) -> np.ndarray:
    contexts = problem.tasks.contexts
    trials = np.repeat(np.arange(problem.trials)[:, None], len(contexts), axis=1)
    return score_variants(variants, problem.generate_returns(), contexts, trials, trial_count, [BUDGET])


def main(directory: Path, problems: int = 20_000, steps: int = 8_000) -> None:
    datasets = collect_dataset(network.load_weights(), problems, seed=100)
    variants = run_parallel(
        [
            partial(train_network, datasets, steps, *variant)
            for variant in enumerate(EXCLUDED_FEATURES.values())
        ]
    )
    # CartPole is excluded, because its returns are saturated.
    columns = {
        name: score_on_matrix(variants, load_small_matrix(name), 50) for name in SPLITS[Split.development][1:]
    }
    # The median, because scores are unstable where Oracle - Random is near 0.
    columns["procedural"] = np.median(
        [
            score_on_matrix(variants, build_procedural_matrix(index, directory), 20)
            for index in DEVELOPMENT_PROBLEMS
        ],
        axis=0,
    )
    for noise in 5, 30:
        rows = synthetic.get_table(f"synthetic-3d-noise{noise}").values()
        columns[f"noise {noise}"] = np.mean([score_on_synthetic(variants, row, 5) for row in rows], axis=0)
    print_header("variant", *columns)
    for variant, row in zip(EXCLUDED_FEATURES, np.transpose(list(columns.values())), strict=True):
        print_row(variant, *(f"{score:.2f}" for score in row))


if __name__ == "__main__":
    typer.run(main)
