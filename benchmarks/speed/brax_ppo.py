"""Time our PPO and Brax's on walker2d, at the default context and for equal steps.

    python benchmarks/speed/brax_ppo.py --seeds 1

Brax's PPO gets the suite's batch sizes, action repeat, mean learning rate and discount. It keeps its own
networks, squashed actions and loss. Both are scored on their final policy, with greedy actions.
"""

import argparse
import time
from dataclasses import replace

import jax
import numpy as np

import mbtl_jax as mbtl
from mbtl_jax.envs.brax_adapter import brax_envs
from mbtl_jax.suites.brax import ACTION_REPEAT

EPISODE_COUNT = 32


def put_replicated(tree, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ["i"]), jax.P("i"))
    return jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * len(devices)), sharding), tree)


jax.device_put_replicated = put_replicated  # Brax's trainer still calls it, and JAX has removed it.


def train_with_mbtl(env, ppo, seed):
    """Return the mean return of the policy that our PPO trains."""
    context = {"gravity": [1.0]}
    policy = mbtl.train(env, ppo, jax.random.key(seed)[None], context)
    return mbtl.cross_evaluate(env, policy, context, jax.random.key(1000), EPISODE_COUNT).item()


def train_with_brax(env, ppo, seed):
    """Return the mean return of the policy that Brax's PPO trains."""
    from brax.training.agents.ppo import train as brax_ppo  # after the adapter, which silences the import

    *_, metrics = brax_ppo.train(
        brax_envs.get_environment("walker2d", backend="spring"),
        num_timesteps=ppo.updates * ppo.envs * ppo.rollout * ACTION_REPEAT,
        episode_length=env.horizon * ACTION_REPEAT,
        action_repeat=ACTION_REPEAT,
        num_envs=ppo.envs,
        unroll_length=ppo.rollout,
        num_minibatches=ppo.minibatches,
        batch_size=ppo.envs // ppo.minibatches,
        num_updates_per_batch=ppo.epochs,
        learning_rate=ppo.learning_rate / 2,  # the mean of ours, which decays linearly to zero
        discounting=ppo.discount,
        gae_lambda=ppo.gae_lambda,
        max_grad_norm=ppo.max_grad_norm,
        normalize_observations=True,
        num_eval_envs=EPISODE_COUNT,
        deterministic_eval=True,
        seed=seed,
    )
    return float(metrics["eval/episode_reward"])


if __name__ == "__main__":
    suite = mbtl.suite("brax-walker2d")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=suite.ppo.steps)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    ppo = replace(suite.ppo, steps=arguments.steps, checkpoints=1)
    print(f"{ppo.steps:,} steps. Standing still for a whole episode returns 1000.")
    for name, train in {"mbtl_jax": train_with_mbtl, "brax": train_with_brax}.items():
        start = time.process_time()
        returns = [train(suite.env, ppo, seed) for seed in range(arguments.seeds)]
        print(f"{name:9} returns {np.round(returns)}   {time.process_time() - start:.0f} CPU s", flush=True)
