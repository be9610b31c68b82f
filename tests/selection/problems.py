"""Small transfer problems. They share one shape, so that each selector compiles once for all tests."""

import jax
import numpy as np

N, K = 60, 12
GRID = np.indices((5, 4, 3)).reshape(3, -1).T.astype(float)
SCATTER = np.random.default_rng(0).uniform(0, 4, (N, 3))
KEY = jax.random.key(0)


def make_mountain(contexts=GRID, noise=0.3, seed=0):
    """Return a matrix with constant policy quality, whose returns decrease with L1 distance."""
    distance = np.abs(contexts[:, None] - contexts[None]).sum(axis=-1)
    return 100 - 3 * distance + noise * np.random.default_rng(seed).normal(size=distance.shape)


def make_uneven(contexts=GRID, noise=0.3, seed=0):
    """Return a matrix without Mountain structure: policy quality varies strongly between sources."""
    return make_mountain(contexts, noise, seed) + 12 * np.sin(contexts[:, :1] / 1.5) + 4 * contexts[:, 1:2]


def run_selector(selector, returns, contexts=GRID, rounds=K, budget=K, **options):
    """Alternate `ask` and `tell`, and return the picks, their infos and the final state."""
    state, picks, infos = selector.init(KEY, contexts, budget, **options), [], []
    for _ in range(rounds):
        task, state, info = selector.ask(state)
        state = selector.tell(state, task, returns[int(task)])
        picks.append(int(task))
        infos.append(info)
    return picks, infos, state


def ask_repeatedly(selector, state, count):
    """Ask `count` times without telling, and return the picks and the final state."""
    picks = []
    for _ in range(count):
        task, state, _ = selector.ask(state)
        picks.append(int(task))
    return picks, state
