"""A selector and a detector of your own, compared with the published ones.

python own_selector.py                  # on a synthetic matrix
python own_selector.py cartpole.npz     # on matrix files that record their budget
"""

import sys

import jax.numpy as jnp
import numpy as np

import mbtl_jax as mbtl


def score_by_shortfall(history, memory, key):
    """Score each task by how badly it is served and how far it lies from the picks so far."""
    known = jnp.isfinite(history.best)
    shortfall = jnp.where(known, history.best.max() - history.best, 0.0)
    return (shortfall + 1e-6) * history.nearest


def has_even_quality(history, verdict):
    """Cluster whenever all sources train equally well, whatever the slopes say."""
    return verdict.even_quality


greedy = mbtl.Selector("worst-served", score_by_shortfall)
lenient = mbtl.switch("lenient", has_even_quality, [mbtl.selector("gp"), mbtl.selector("m")], first=1)


def make_synthetic_matrix():
    """Returns fall with distance, and policies train better at one end of the first axis."""
    tasks = mbtl.grid(mbtl.Axis("x", 0, 7, 8), mbtl.Axis("y", 0, 7, 8))
    distance = np.abs(tasks.contexts[:, None] - tasks.contexts[None]).sum(axis=-1)
    noise = np.random.default_rng(0).normal(size=(3, *distance.shape))
    return mbtl.Matrix(100 - 3 * distance + 5 * tasks.contexts[:, :1] + noise, tasks, budget=10)


if __name__ == "__main__":
    matrices = sys.argv[1:] or {"synthetic": make_synthetic_matrix()}
    results = mbtl.compare(matrices, methods=["random", "mgp", greedy, lenient, "oracle"], trials=20)
    print(results.text("markdown"))
