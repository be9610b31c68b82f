"""A simulator and a trainer without JAX: Gymnasium's CartPole, and random search in NumPy.

python gymnasium_study.py OUT       # stop it at any time; the same command continues
"""

import sys
import uuid
from pathlib import Path

import gymnasium
import numpy as np

import mbtl_jax as mbtl

OUT = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/gymnasium")
HORIZON = 200


def compute_mean_return(weights, context, seeds):
    env = gymnasium.make("CartPole-v1").unwrapped
    env.length, env.force_mag = context["length"], context["force"]
    env.polemass_length = env.masspole * env.length  # Gymnasium computes this once, from the old length.
    steps = 0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for _ in range(HORIZON):
            observation, _, terminated, _, _ = env.step(int(weights @ observation > 0))
            steps += 1
            if terminated:
                break
    return steps / len(seeds)


def train(context):
    """Keep the best of some random linear policies. Returning its path puts that in the report."""
    candidates = np.random.default_rng(0).normal(size=(60, 4))
    path = OUT / f"policy-{uuid.uuid4().hex[:8]}.npy"
    np.save(path, max(candidates, key=lambda weights: compute_mean_return(weights, context, seeds=[0, 1])))
    return path


def evaluate(policy, context):
    return compute_mean_return(np.load(policy), context, seeds=[2, 3])


if __name__ == "__main__":
    tasks = mbtl.grid(mbtl.Axis("length", 0.05, 3.2, 7, log=True), mbtl.Axis("force", 1, 27, 4, log=True))
    result = mbtl.run_study(tasks, train, evaluate, budget=4, folder=OUT)
    print("trained tasks:", result.sources)
    print("mean return after each:", result.values().round(1))
    print("report:", OUT / "report.html")
