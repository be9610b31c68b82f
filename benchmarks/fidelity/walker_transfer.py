"""Train walker policies in JAX, evaluate them unchanged in JAX and in Box2D, and compare the returns.

    python benchmarks/fidelity/walker_transfer.py

Requires the `test` extra. Each simulator uses its own reset, which samples the terrain.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mbtl_jax as mbtl

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from box2d_walker import CONTACT_FLAG_INDICES, compute_step_errors, open_box2d_walker

SUITE = mbtl.suite("walker")
DEFAULT_CONTEXT = (10, 30, 2.5)  # gravity, scale, friction
SOURCES = [DEFAULT_CONTEXT] * 3 + [(4, 30, 2.5), (16, 36, 2.5), (10, 42, 1), (6, 18, 4)]
TARGETS = [
    DEFAULT_CONTEXT,
    *[(gravity, 30, 2.5) for gravity in (2, 6, 16)],
    *[(10, scale, 2.5) for scale in (12, 24, 48)],
    (10, 30, 0.5),
    *SOURCES[3:],
]
EPISODE_COUNT, DEFAULT_CONTEXT_EPISODE_COUNT = 8, 50


def to_columns(contexts):
    """Convert a list of (gravity, scale, friction) to one array per axis."""
    return dict(zip(SUITE.env.defaults, np.transpose(contexts).astype(float), strict=True))


def evaluate_in_box2d(policy, context, episode_count):
    """Return the mean return of `policy` in Box2D."""
    select_action, total_reward = jax.jit(lambda observation: policy(observation)), 0.0
    with open_box2d_walker(*context) as env:
        for seed in range(episode_count):
            observation, _ = env.reset(seed=seed)
            for _ in range(SUITE.env.horizon):
                observation, reward, terminated, *_ = env.step(np.asarray(select_action(observation)))
                total_reward += float(reward)
                if terminated:
                    break
    return total_reward / episode_count


def evaluate_in_both_simulators(policies, contexts, episode_count):
    """Return the mean returns [policies, contexts] in JAX and in Box2D."""
    jax_returns = mbtl.cross_evaluate(
        SUITE.env, policies, to_columns(contexts), jax.random.key(1), episode_count
    )
    box2d_returns = [
        [evaluate_in_box2d(policies[index], context, episode_count) for context in contexts]
        for index in range(len(policies))
    ]
    return jax_returns, np.array(box2d_returns)


def print_comparison(policies):
    """Print the returns and the one-step errors of `policies`, which were trained on `SOURCES`."""
    jax_returns, box2d_returns = evaluate_in_both_simulators(
        policies[:3], [DEFAULT_CONTEXT], DEFAULT_CONTEXT_EPISODE_COUNT
    )
    print(f"Default context, 3 seeds, {DEFAULT_CONTEXT_EPISODE_COUNT} episodes each")
    print(f"  JAX {jax_returns[:, 0].round()}   Box2D {box2d_returns[:, 0].round()}")

    jax_returns, box2d_returns = evaluate_in_both_simulators(policies, TARGETS, EPISODE_COUNT)
    cells = np.vectorize("{:.0f} / {:.0f}".format)(jax_returns, box2d_returns)
    print(f"\nJAX / Box2D over {EPISODE_COUNT} episodes; rows are targets and columns are training contexts")
    print(pd.DataFrame(cells.T, list(map(str, TARGETS)), list(map(str, SOURCES))).to_string())
    print(f"correlation {np.corrcoef(jax_returns.ravel(), box2d_returns.ravel())[0, 1]:.3f}")
    correlations = [np.corrcoef(*rows)[0, 1] for rows in zip(jax_returns, box2d_returns, strict=True)]
    print("  by policy", np.round(correlations, 2))
    differences = jax_returns - box2d_returns
    print(f"JAX minus Box2D: mean {differences.mean():.0f}, mean absolute {np.abs(differences).mean():.0f}")

    errors = compute_step_errors(
        SUITE.env.context(), 2000, jax.jit(lambda observation: policies[0](observation))
    )
    continuous_errors = np.delete(errors.observation, CONTACT_FLAG_INDICES, axis=1)
    print("\nOne-step error along the first policy's Box2D trajectory; maximum over continuous observations")
    for percentile in (50, 90):
        print(
            f"  {percentile}th percentile: {np.percentile(continuous_errors, percentile, axis=0).max():.4f}"
        )


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), len(SOURCES))
    print_comparison(mbtl.train(SUITE.env, SUITE.ppo, keys, to_columns(SOURCES)))
