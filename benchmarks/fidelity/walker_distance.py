"""Measure the fraction of the terrain that each policy of the quick profile covers on its training task.

    python benchmarks/fidelity/walker_distance.py

The policies are those of `mbtl matrix walker --profile quick`.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd

import mbtl_jax as mbtl
from mbtl_jax.envs.walker import WALKER, episode, terrain
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training import devices

SUITE = mbtl.suite("walker", "quick")
EPISODE_COUNT = 8


def compute_distance_fraction(state, context):
    """Return the hull's horizontal position: 0 at the start and 1 at the finish."""
    start_x = episode.START_POSE[0]
    return (state.motion.pose[0] - start_x) / (terrain.FINISH_X - start_x)


DISTANCE_ENV = replace(WALKER, score=compute_distance_fraction)


def print_distances(policies):
    """Evaluate `policies`, a batch of size 1 for each task, and print the table of distances."""
    table, key = pd.DataFrame(SUITE.tasks.columns()), jax.random.key(1)
    table["fraction"] = [
        mbtl.cross_evaluate(DISTANCE_ENV, policy, SUITE.tasks.columns([task]), key, EPISODE_COUNT).item()
        for task, policy in enumerate(policies)
    ]
    print(table.pivot(index="gravity", columns=["scale", "friction"], values="fraction").round(2).to_string())
    print(
        f"median {table.fraction.median():.2f}; {(table.fraction >= 0.25).sum()} of {len(table)} reach 0.25"
    )


if __name__ == "__main__":
    train = partial(Experiment(SUITE, seed=0).train_specialists, np.zeros(1, int))
    results = devices.run_parallel([partial(train, np.array([task])) for task in range(len(SUITE.tasks))])
    print_distances([result.policies for result in results])
