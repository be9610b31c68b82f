"""Procedural control problems with random dynamics, rewards and task axes, and their PPO transfer matrices.

The agent regulates a tilt angle, and may also be rewarded for forward speed. A problem is determined by its
index, and its matrix takes about 12 core-seconds.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mbtl_jax as mbtl
from mbtl_jax.matrices.builder import build_matrix
from mbtl_jax.matrices.files import Matrix

DEVELOPMENT_PROBLEMS, TEST_PROBLEMS = range(40), range(1000, 1040)
# In these, an extra axis rotates the action by unrelated angles, so that adjacent tasks need conflicting
# policies. That should favour specialists over a policy that observes the context.
ROTATED_PROBLEMS, ROTATION_COUNT, GOLDEN_ANGLE = (3004, 3005), 8, np.pi * (3 - np.sqrt(5))
# Each parameter's minimum, maximum, probability of being nonzero, and sampling weight as a task axis.
# The names are stored in the matrix files as axis names.
PARAMETERS = {
    "mass": (0.2, 4, 1, 3),
    "strength": (0.5, 6, 1, 3),
    "lag": (0.15, 1, 1, 1),  # actuator response per step
    "tick": (0.05, 0.25, 1, 1),  # time step
    "width": (0.4, 3, 0.5, 1),  # tilt at which the episode terminates
    "spring": (0.2, 5, 0.3, 1),
    "topple": (0.3, 5, 0.55, 3),  # gravity torque
    "drag": (0.05, 2, 0.7, 1),
    "drift": (0.1, 1.5, 0.4, 3),
    "coupling": (0.1, 1.5, 0.4, 1),
    "lean": (0.3, 3, 0.4, 1),  # forward acceleration from tilt
    "gusts": (0.1, 1.5, 0.5, 1),  # process noise
    "wobble": (0.1, 2, 0.4, 1),  # process noise per unit of speed
    "goal": (0.1, 1.2, 0.35, 1),
    "aim": (0.5, 20, 0.7, 1),  # sharpness of the tilt reward
    "haste": (0.1, 1.5, 0.5, 1),  # weight of the speed reward
    "limit": (0.5, 3, 1, 0.3),  # target speed
    "effort": (0.02, 1, 0.6, 1),  # action penalty
    "spread": (0.1, 2, 1, 0.3),  # range of the initial tilt
    "fog": (0.03, 0.5, 0.3, 1),  # observation noise
}


def reset(key: jax.Array, parameters: dict) -> tuple[jax.Array, jax.Array]:
    max_initial_tilt = jnp.where(
        parameters["width"] > 0,
        jnp.minimum(parameters["spread"], parameters["width"] / 2),
        parameters["spread"],
    )
    state = jnp.zeros(5).at[0].set(jax.random.uniform(key, minval=-1, maxval=1) * max_initial_tilt)
    return state, state[:3]


def step(
    key: jax.Array, state: jax.Array, action: jax.Array, parameters: dict
) -> tuple[jax.Array, mbtl.Outcome]:
    (tilt, tilt_rate, speed), noise = state[:3], jax.random.normal(key, (3,))
    force = state[3:] + parameters["lag"] * (parameters["strength"] * action - state[3:])
    tilt_acceleration = (
        (force[0] + parameters["coupling"] * force[1] + parameters["drift"]) / parameters["mass"]
        + parameters["topple"] * jnp.sin(tilt)
        - parameters["spring"] * tilt
        - parameters["drag"] * tilt_rate
        + (parameters["gusts"] + parameters["wobble"] * jnp.abs(speed)) * noise[0]
    )
    forward_acceleration = (
        force[1] / parameters["mass"]
        + parameters["lean"] * jnp.sin(tilt)
        - (0.2 + parameters["drag"]) * speed
    )
    tilt_rate = jnp.clip(tilt_rate + parameters["tick"] * tilt_acceleration, -6, 6)
    speed = jnp.clip(speed + parameters["tick"] * forward_acceleration, -4, 4)
    tilt += parameters["tick"] * tilt_rate
    terminated = (parameters["width"] > 0) & (jnp.abs(tilt) > parameters["width"])
    tilt = jnp.clip(tilt, -4, 4)
    reward = (
        jnp.exp(-parameters["aim"] * (tilt - parameters["goal"]) ** 2)
        - 0.1 * jnp.abs(tilt - parameters["goal"])
        + parameters["haste"] * (parameters["limit"] - jnp.abs(speed - parameters["limit"]))
        - parameters["effort"] * (action**2).mean()
    )
    observation = jnp.stack(
        [tilt + parameters["fog"] * noise[1], tilt_rate + parameters["fog"] * noise[2], speed]
    )
    state = jnp.concatenate([jnp.stack([tilt, tilt_rate, speed]), force])
    return state, mbtl.Outcome(observation, reward - 2 * terminated, terminated)


def step_rotated(
    key: jax.Array, state: jax.Array, action: jax.Array, parameters: dict
) -> tuple[jax.Array, mbtl.Outcome]:
    cosine, sine = (function(GOLDEN_ANGLE * parameters["rotation"]) for function in (jnp.cos, jnp.sin))
    return step(key, state, jnp.array([[cosine, -sine], [sine, cosine]]) @ action, parameters)


ENVIRONMENT, ROTATED_ENVIRONMENT = (
    mbtl.Environment(reset, function, actions=mbtl.Box([-1, -1], [1, 1]), horizon=60)
    for function in (step, step_rotated)
)
SETTINGS = mbtl.PPO(steps=40_000, epochs=2, minibatches=2, learning_rate=3e-3, discount=0.96)


def sample_tasks(rng: np.random.Generator) -> mbtl.Tasks:
    """Return 64 tasks. Every parameter is an axis, mostly constant, so that all problems compile once."""
    present = [name for name, specification in PARAMETERS.items() if rng.random() < specification[2]]
    shape = [(8, 8), (4, 4, 4), (4, 4, 4), (4, 4, 2, 2)][rng.integers(4)]
    axis_weights = np.array([PARAMETERS[name][3] for name in present])
    levels = dict(
        zip(
            rng.choice(present, len(shape), replace=False, p=axis_weights / axis_weights.sum()),
            shape,
            strict=True,
        )
    )
    columns = []
    for name, (low, high, _, _) in PARAMETERS.items():
        fractions = rng.uniform([0, 0.65], [0.35, 1]) if name in levels else rng.uniform(0.15, 0.85, 1)
        bounds = low * (high / low) ** fractions * (name in present)
        columns.append(np.linspace(bounds[0], bounds[-1], levels.get(name, 1)))
    return mbtl.Tasks(
        np.stack(np.meshgrid(*columns, indexing="ij"), -1).reshape(-1, len(PARAMETERS)), list(PARAMETERS)
    )


def make_procedural_suite(problem_index: int) -> mbtl.Suite:
    tasks = sample_tasks(np.random.default_rng(problem_index))
    if problem_index not in ROTATED_PROBLEMS:
        return mbtl.Suite("problem", ENVIRONMENT, tasks, SETTINGS, episodes=2, held_out=2)
    # Every eighth task, under each rotation.
    contexts = [
        [*context, rotation]
        for context in tasks.contexts[::ROTATION_COUNT]
        for rotation in range(ROTATION_COUNT)
    ]
    tasks = mbtl.Tasks(np.array(contexts), [*PARAMETERS, "rotation"])
    return mbtl.Suite("problem", ROTATED_ENVIRONMENT, tasks, SETTINGS, episodes=2, held_out=2)


def build_procedural_matrix(problem_index: int, directory: Path) -> Matrix:
    """Load the matrix of problem `problem_index` from `directory`, or train it and store it there."""
    return build_matrix(
        make_procedural_suite(problem_index),
        directory / f"problem-{problem_index}.npz",
        seed=problem_index,
        multitask=False,
    )
