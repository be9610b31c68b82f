"""A custom algorithm and policy: an evolution strategy that trains a recurrent network.

python evolution_strategy.py [OUTPUT_DIRECTORY]
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

import mbtl_jax as mbtl


def reset(key, context):
    """The cue, -1 or 1, is observed only in the first step, and the reward comes only in the last."""
    cue = jax.random.rademacher(key, (), jnp.float32)
    return (cue, 0), cue[None]


def step(key, state, action, context):
    cue, time = state
    reward = jnp.where(time == 3, -abs(action[0] - cue * context["distance"]), 0)
    return (cue, time + 1), mbtl.Outcome(jnp.zeros(1), reward, False)


class RecurrentPolicy(mbtl.Policy):
    def initial_memory(self):
        return jnp.zeros(len(self.weights))

    def act(self, observation, memory):
        memory = jnp.tanh(memory + self.weights @ jnp.concatenate([memory, observation]))
        return 2 * memory[:1], memory


@dataclass(frozen=True)
class EvolutionStrategy(mbtl.Algorithm):
    updates: int = 200
    pair_count: int = 16
    noise_std: float = 0.05
    learning_rate: float = 0.01

    def init(self, env, key, context):
        _, observation = env.reset(key, env.context(**context))
        return key, jnp.zeros((4, 4 + len(observation)))

    def update(self, env, state, context, number):
        key, weights = state
        key, noise_key, episode_key = jax.random.split(key, 3)
        directions = jax.random.normal(noise_key, (self.pair_count, *weights.shape))
        directions = jnp.concatenate([directions, -directions])

        def score_direction(direction):
            candidate = RecurrentPolicy(weights + self.noise_std * direction, env.actions)
            return mbtl.score_policy(env, candidate, episode_key, context, episodes=4)

        scores = jax.vmap(score_direction)(directions)
        gradient = jnp.tensordot(jax.nn.standardize(scores), directions, 1) / len(scores)
        return (key, weights + self.learning_rate * gradient), {"return": scores.mean()}

    def policy(self, env, state):
        return RecurrentPolicy(state[1], env.actions)


env = mbtl.Environment(reset, step, mbtl.Box([-2], [2]), horizon=4)
suite = mbtl.Suite("cue", env, [mbtl.Axis("distance", 0.6, 1.4, 5)], algorithm=EvolutionStrategy(), budget=3)

if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if sys.argv[1:] else "runs/cue")
    run = mbtl.run(suite, output_directory / "run")
    matrix = mbtl.matrix(suite, output_directory / "matrix.npz", seeds=1)
    act, memory = mbtl.deploy(run), None
    for observation in [-1.0, 0.0, 0.0, 0.0]:
        action, memory = act({"distance": 0.8}, [observation], memory)
    print(f"Held-out return {run.values(held_out=True)[-1]:.2f}; action after the cue -1: {action[0]:.2f}")
