"""Gymnasium's BipedalWalker on Box2D, with a context: the reference for tests and benchmarks."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from Box2D.b2 import fixtureDef, polygonShape
from gymnasium.envs.box2d import bipedal_walker

from mbtl_jax.envs.walker import episode
from mbtl_jax.envs.walker.contacts import NO_EDGE

CONTACT_FLAG_INDICES = np.array([8, 13])  # in the observation
SKIPPED_STEPS = 5  # Box2D starts with its joints separated, which generalized coordinates cannot represent.


@contextmanager
def open_box2d_walker(gravity=10.0, scale=30.0, friction=2.5):
    """Yield Gymnasium's environment, with its module's constants overridden as in the CARL benchmark."""
    copied_attributes = ("density", "friction", "categoryBits", "maskBits")
    hull = fixtureDef(
        shape=polygonShape(vertices=[(x / scale, y / scale) for x, y in bipedal_walker.HULL_POLY]),
        **{name: getattr(bipedal_walker.HULL_FD, name) for name in copied_attributes},
    )
    with mock.patch.multiple(bipedal_walker, SCALE=scale, FRICTION=friction, HULL_FD=hull):
        env = bipedal_walker.BipedalWalker()
        env.world.gravity = (0, -gravity)
        yield env


class StepErrors(NamedTuple):
    """Absolute differences from Box2D, with one row per step."""

    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    lidar: np.ndarray  # evaluated at Box2D's pose
    contact: np.ndarray  # compared with Box2D's contact list, since Gymnasium's flags are not exact


def compute_step_errors(context, step_count, policy=None):
    """Run Box2D, repeat each of its steps in JAX from Box2D's state, and return the differences.

    Args:
        context: The values of `gravity`, `scale` and `friction`.
        step_count: The number of steps, including the first `SKIPPED_STEPS` of each episode.
        policy: Maps an observation to an action. The default is Gymnasium's heuristic with noise.
    """
    rng = np.random.default_rng(0)
    records = []
    with open_box2d_walker(**context) as env:
        while len(records) < step_count:
            observation, _ = env.reset(seed=len(records))
            select_action = policy or _make_noisy_heuristic(rng)
            for step_index in range(300):
                action, lidar = np.float32(select_action(observation)), observation[14:]
                inputs = *get_pose_and_velocity(env), np.float32(env.terrain_y), action
                observation, reward, terminated, *_ = env.step(action)
                contact = [any(edge.contact.touching for edge in shin.contacts) for shin in env.legs[1::2]]
                records.append((*inputs, observation, reward, terminated, lidar, contact, step_index))
                if terminated:
                    break
    columns = map(np.array, zip(*records[:step_count], strict=True))
    poses, velocities, heights, actions, *expected, step_indices = columns
    actual = _replay_steps(poses, velocities, heights, actions, jax.tree.map(np.float32, context))
    step_mask = step_indices >= SKIPPED_STEPS
    return StepErrors(*(np.abs(np.float32(a) - b)[step_mask] for a, b in zip(actual, expected, strict=True)))


def get_pose_and_velocity(env):
    """Return the generalized coordinates [7] and their rates [7] of the Box2D environment `env`."""
    bodies = [env.hull, *env.legs]
    pose = [*env.hull.worldCenter, *(body.angle for body in bodies)]
    velocity = [*env.hull.linearVelocity, *(body.angularVelocity for body in bodies)]
    return np.float32(pose), np.float32(velocity)


@jax.jit
def _replay_steps(poses, velocities, heights, actions, context):
    """Take one step from each recorded state, and return the values that `StepErrors` compares."""

    def step(previous, inputs):
        *box2d_state, action = inputs
        state, observation = episode.init_state(*box2d_state, context)
        # As in Box2D, the solver's warm start and the contact sensors carry over from the previous step.
        motion = state.motion._replace(impulses=previous.motion.impulses)
        state, outcome = episode.step(
            None, state._replace(motion=motion, touch=previous.touch), action, context
        )
        return state, (*outcome, observation[14:], (state.touch.edges != NO_EDGE).reshape(2, 2).any(axis=0))

    initial_state, _ = episode.init_state(poses[0], velocities[0], heights[0], context)
    return jax.lax.scan(step, initial_state, (poses, velocities, heights, actions))[1]


def _make_noisy_heuristic(rng):
    """Return Gymnasium's heuristic controller with AR(1) action noise."""
    controller, noise = bipedal_walker.BipedalWalkerHeuristics(), np.zeros(4)

    def select_action(observation):
        noise[:] = 0.7 * noise + 0.3 * rng.normal(size=4)
        return np.clip(controller.step_heuristic(observation) + noise, -1, 1)

    return select_action
