"""Small environments with known optimal policies."""

import jax
import jax.numpy as jnp

import mbtl_jax as mbtl
from mbtl_jax.training.ppo import rollout

SMALL_PPO = mbtl.PPO(
    steps=4096, envs=8, rollout=8, epochs=2, minibatches=2, width=8, depth=1, learning_rate=0.02
)


def make_bandit_env(reward, actions, horizon=4, terminates=False):
    """Return an environment that pays `reward(action, context)`. It observes noise and the step count."""

    def compute_observation(key, time):
        return jnp.array([jax.random.normal(key), time])

    def step(key, time, action, context):
        terminated = terminates & (time + 1 >= horizon)
        return time + 1, mbtl.Outcome(compute_observation(key, time + 1), reward(action, context), terminated)

    return mbtl.Environment(lambda key, context: (0, compute_observation(key, 0)), step, actions, horizon)


def _compute_goal_reward(action, context):
    # A goal above 5 simulates a task whose physics diverges.
    return jnp.where(context["goal"] > 5, jnp.nan, -((action[0] - context["goal"]) ** 2))


goal_bandit_env = make_bandit_env(_compute_goal_reward, mbtl.Box([-1], [3]))
suite = mbtl.Suite(
    "aim", goal_bandit_env, [mbtl.Axis("goal", 0, 2, 9)], SMALL_PPO, budget=8, seeds=2, episodes=2, held_out=2
)


def make_image_observation(row):
    """Return a nested dict observation whose 3 x 2 image has only this `row` lit."""
    return {
        "speed": jnp.float32(0),
        "camera": {"image": 255 * jnp.eye(3, dtype=jnp.uint8)[row][:, None].repeat(2, 1)},
    }


def _reset_image_bandit(key, context):
    row = jax.random.randint(key, (), 0, 3)
    return row, make_image_observation(row)


def _step_image_bandit(key, row, action, context):
    """Reward the action that equals the lit row, and sample the next image."""
    next_row, observation = _reset_image_bandit(key, context)
    return next_row, mbtl.Outcome(observation, action == row, False)


image_bandit_env = mbtl.Environment(_reset_image_bandit, _step_image_bandit, mbtl.Discrete(3), horizon=4)


def collect_random_steps(env, ppo, key, episodes, context, update):
    """Return the episodes and the records after one rollout of an actor whose outputs are 0."""
    randomness = rollout.draw_randomness(env, ppo, key, episodes, context, update)
    outputs, log_std = jnp.zeros(randomness.noise.shape[1:]), jnp.zeros(randomness.noise.shape[1])
    constants = rollout.StepConstants(context, log_std, ppo.discount)
    return rollout.collect_steps(env, lambda _: outputs, constants, episodes, randomness)
