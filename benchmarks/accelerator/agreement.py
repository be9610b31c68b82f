"""Check that the simulators, selection, training and evaluation give the CPU's results on this accelerator.

python benchmarks/accelerator/agreement.py
"""

import fcntl
import json
import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
from time_workload import LOCK_PATH

import mbtl_jax as mbtl
from mbtl_jax.comparison.published import PAPER_ROWS
from mbtl_jax.envs import parallel
from mbtl_jax.matrices.synthetic import SyntheticProblem
from mbtl_jax.training import distributions

KEY = jax.random.key(0)
# The largest difference, as a fraction of the CPU's largest value. Training amplifies rounding errors.
TOLERANCES = {"simulator": 2e-3, "selection": 2e-3, "evaluation": 0.01, "training": 0.05}


def compute_mean_observation(suite):
    """Return the mean observation of eight tasks after five steps under the neutral action."""
    env, keys = suite.env, jax.random.split(KEY, 8)
    contexts = suite.tasks.columns(np.linspace(0, len(suite.tasks) - 1, 8).astype(int))

    def run_steps(contexts):
        envs = parallel.reset(env, keys, contexts)
        actions = distributions.make_neutral_action(env.actions, envs.active_mask.shape)
        envs = jax.lax.fori_loop(
            0, 5, lambda _, envs: parallel.step(env, keys, envs, actions, contexts)[0], envs
        )
        return envs.observation.mean(axis=(1, 2))

    return jax.jit(run_steps)(contexts)


def compute_results():
    """Return the values of each check on the default back end. A name begins with its key in `TOLERANCES`."""
    results = {f"simulator {name}": compute_mean_observation(mbtl.suite(name)) for name in PAPER_ROWS}
    problem = SyntheticProblem(8, 1, noise=5, quality=4, difficulty=3, left_slopes=(1, 1, -3))
    returns = problem.generate_returns()[0]
    results["selection mgp"] = mbtl.replay(
        mbtl.selector("mgp"), KEY, problem.tasks.contexts, returns, 12
    ).values
    suite = mbtl.suite("cartpole")
    contexts, ppo = suite.tasks.columns(np.arange(0, 1000, 67)), replace(suite.ppo, checkpoints=1)
    policies = mbtl.train(suite.env, ppo, jax.random.split(KEY, 15), contexts)
    results["training cartpole"] = (
        mbtl.cross_evaluate(suite.env, policies, contexts, KEY, 8).diagonal().mean()
    )
    # Both back ends score the same random weights, so that only the evaluation can differ.
    rng = np.random.default_rng(0)
    policies = jax.tree.map(lambda leaf: rng.uniform(0.1, 1, leaf.shape).astype(np.float32), policies)
    policies = policies.replace(weights=jax.tree.map(lambda leaf: leaf - 0.55, policies.weights))
    results["evaluation cartpole"] = mbtl.cross_evaluate(suite.env, policies, contexts, KEY, 8).mean(axis=1)
    return {name: np.ravel(values).tolist() for name, values in results.items()}


def compare_with_cpu():
    """Print each check's difference from a CPU process, and return the names of those beyond tolerance."""
    command, env = [sys.executable, __file__, "--json"], os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        actual, expected = compute_results(), json.loads(process.communicate()[0])
    print("| check | difference from the CPU | tolerance |\n|---|--:|--:|")
    failed_names = []
    for name, values in actual.items():
        difference = np.abs(np.subtract(values, expected[name])).max() / np.abs(expected[name]).max()
        tolerance = TOLERANCES[name.split()[0]]
        print(f"| {name} | {difference:.1e} | {tolerance:g} |")
        if not difference <= tolerance:
            failed_names.append(name)
    return failed_names


if __name__ == "__main__":
    if "--json" in sys.argv:
        print(json.dumps(compute_results()))
        raise SystemExit
    with LOCK_PATH.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # `time_workload.py` times nothing while this is held.
        if failed_names := compare_with_cpu():
            raise SystemExit(
                f"The difference from the CPU exceeds its tolerance in: {', '.join(failed_names)}"
            )
