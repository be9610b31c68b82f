"""Policies and runs that need no training, for the deployment tests."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.envs import parallel
from mbtl_jax.envs.observations import Layout
from mbtl_jax.training import distributions
from mbtl_jax.training.normalization import Moments
from mbtl_jax.training.ppo import networks
from mbtl_jax.training.ppo.networks import ActorPolicy

KEY = jax.random.key(0)
ROADS = mbtl.Axis.categories("road", ["ice", "sand", "tar"])


def make_constant_policy(value, width=1, space=toy_envs.goal_bandit_env.actions, feature_count=2):
    """Return a PPO policy whose network outputs `value`. In the default space its action is 1 + 2 * value."""
    output_count = distributions.get_output_size(space)
    layers = {
        "Dense_0": {"kernel": np.zeros((width, feature_count)), "bias": np.zeros((width, 1))},
        "Dense_1": {"kernel": np.zeros((output_count, width)), "bias": np.full((output_count, 1), value)},
    }
    statistics = Moments(np.zeros(()), np.zeros(feature_count), np.zeros(feature_count))
    weights, statistics = jax.tree.map(np.float32, ({"params": layers}, statistics))
    network = networks.make_mlp_networks(width, 1, output_count).actor
    return ActorPolicy(weights, space, statistics, network, Layout.from_size(feature_count))


@dataclass(frozen=True)
class UntrainedPPO(mbtl.PPO):
    """Compiles no training. Its policies have arbitrary weights and statistics that depend on the key."""

    def init(self, env, key, context):
        return 1 + (jax.random.key_data(key)[0] % 97) / 97

    def update(self, env, state, context, number):
        return state, {"return": 0.0}

    def policy(self, env, state):
        context = env.defaults or dict.fromkeys(["speed", "road", "goal", "constant"], 1.0)
        layout = jax.eval_shape(lambda: parallel.reset(env, KEY[None], context)).layout
        policy, rng = make_constant_policy(0, 4, env.actions, layout.size), np.random.default_rng(0)
        weights = jax.tree.map(lambda leaf: state * rng.normal(0, 0.3, leaf.shape), policy.weights)
        mean, variance = np.float32([rng.normal(0, 0.3, layout.size), rng.uniform(0.5, 2, layout.size)])
        statistics = Moments(np.float32(1), state * mean, state * variance)
        return policy.replace(weights=weights, statistics=statistics, layout=layout)


UNTRAINED = UntrainedPPO(steps=2, envs=1, rollout=2, minibatches=1, width=4, depth=1)


def assign_policies_in_turn(run):
    """Return `run` with its policies assigned to the tasks in turn, so that each of them serves."""
    policy_indices = np.arange(len(run.tasks)) % len(run.picks)
    return replace(run, stored_policy_indices=np.tile(policy_indices, (len(run.picks), 1)))
