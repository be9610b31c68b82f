"""Compare PPO with the best fixed rotation, in each context of the crop suite.

    python benchmarks/fidelity/crop_policies.py [--profile quick|full] [--sample N] [--seeds S]

An exhaustive search evaluates every rotation of one to three years, with every sowing week for each crop.
Like PPO, it selects on the training years and is scored on the evaluation years. The rotation that is best on
the evaluation years is reported too.
"""

from collections import Counter
from itertools import product

import jax
import numpy as np
from arguments import make_parser, parse_suite_arguments

import mbtl_jax as mbtl
from mbtl_jax.envs.crop.env import EVALUATION_YEARS, TRAINING_YEARS
from mbtl_jax.envs.crop.field import SOYBEAN, WEEK_COUNT, init_soil, simulate_years
from mbtl_jax.envs.crop.weather import generate_site_weather

type Rotation = tuple[tuple[int, int], ...]  # (species, sowing week) for each year of a cycle


def list_rotations() -> list[Rotation]:
    """Return the rotations of up to three years, except those that repeat a shorter one."""
    rotations = {
        tuple((species, weeks[species]) for species in sequence)
        for period in (1, 2, 3)
        for sequence in product(range(2), repeat=period)
        for weeks in product(range(WEEK_COUNT), repeat=2)
        if period == 1 or len(set(sequence)) == 2
    }
    return sorted(rotations, key=lambda rotation: (len(rotation), rotation))


def compute_revenues(rotations: list[Rotation], contexts: dict[str, np.ndarray], years: slice) -> np.ndarray:
    """Return [tasks, rotations] the total revenue over `years`."""
    weather = generate_site_weather().select_years(years)
    plans = np.array([np.resize(rotation, (len(weather.rain), 2)) for rotation in rotations], np.int32)

    def evaluate_plans(context: dict[str, jax.Array]) -> jax.Array:
        task_weather = weather.scale_series(**context)
        results = jax.vmap(lambda plan: simulate_years(init_soil(), task_weather, *plan.T)[1])(plans)
        return results.revenue.sum(1)

    return np.asarray(jax.lax.map(evaluate_plans, contexts))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="number of policies to train per task")
    options, suite, tasks = parse_suite_arguments(parser, "crop")
    contexts = suite.tasks.columns(tasks)

    rotations = list_rotations()
    training_revenues = compute_revenues(rotations, contexts, TRAINING_YEARS)
    evaluation_revenues = compute_revenues(rotations, contexts, EVALUATION_YEARS)
    best_indices = training_revenues.argmax(1)
    best_rotations = [rotations[index] for index in best_indices]
    print(
        f"{len(tasks)} contexts have {len(set(best_rotations))} distinct best rotations of {len(rotations)}"
    )
    sequences = Counter("".join("MS"[species] for species, _ in rotation) for rotation in best_rotations)
    print("crop sequences:", dict(sequences))
    soybean_weeks = Counter(
        week for rotation in best_rotations for species, week in set(rotation) if species == SOYBEAN
    )
    print("soybean sowing weeks:", sorted(soybean_weeks.items()))
    for name, revenues in {"training": training_revenues, "evaluation": evaluation_revenues}.items():
        fractions = revenues / revenues.max(1, keepdims=True)
        single = fractions[:, fractions.mean(0).argmax()]
        print(
            f"{name} years: one rotation for all contexts: mean {single.mean():.1%}, worst {single.min():.1%}"
        )

    keys = jax.random.split(jax.random.key(0), len(tasks) * options.seeds)
    policies = mbtl.train(suite.env, suite.ppo, keys, suite.tasks.columns(np.tile(tasks, options.seeds)))
    matrices = mbtl.cross_evaluate(suite.env, policies, contexts, keys[0], episodes=1)
    ppo_revenues = np.diagonal(matrices.reshape(options.seeds, len(tasks), -1), axis1=1, axis2=2)
    for name, reference in {
        "training": evaluation_revenues[np.arange(len(tasks)), best_indices],
        "evaluation": evaluation_revenues.max(1),
    }.items():
        ratios = ppo_revenues / reference
        print(
            f"PPO / best rotation on the {name} years: mean {ratios.mean():.1%}, worst {ratios.min():.1%},"
            f" total revenue {ppo_revenues.mean() / reference.mean():.1%}"
        )


if __name__ == "__main__":
    main()
