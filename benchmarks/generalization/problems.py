"""Three problems on which a policy that observes the context clearly beats domain randomization.

The problems, their test contexts and `SEEDS` were fixed before the hidden mode was designed. The design used
other seeds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mbtl_jax as mbtl

SEEDS = (101, 102, 103, 104, 105)
TEST_TASK_COUNT = 64  # of each kind
EXTRAPOLATION_MARGIN = 0.125  # of an axis's training range, on each side

MAX_DELAY = 8  # steps
QUADROTOR_TIME_STEP, GRAVITY = 0.05, 9.81


class HeaterState(NamedTuple):
    temperature: jax.Array  # above the ambient temperature
    setpoint: jax.Array
    commands: jax.Array  # [MAX_DELAY + 1], newest first


def observe_heater(key, state):
    measured = state.temperature + 0.02 * jax.random.normal(key)
    return jnp.stack([measured - state.setpoint, state.setpoint])


def reset_heater(key, context):
    start_key, sensor_key = jax.random.split(key)
    temperature, setpoint = jax.random.uniform(start_key, (2,), minval=1.0, maxval=3.0)
    state = HeaterState(temperature, setpoint, jnp.zeros(MAX_DELAY + 1))
    return state, observe_heater(sensor_key, state)


def step_heater(key, state, action, context):
    """Apply the command of `delay` steps ago. The setpoint jumps every 50 steps on average."""
    jump_key, sensor_key = jax.random.split(key)
    commands = jnp.concatenate([action, state.commands[:-1]])
    heating = context["power"] * commands[context["delay"]]
    temperature = state.temperature + heating - context["loss"] * state.temperature
    jump, level = jax.random.uniform(jump_key, (2,))
    next_state = HeaterState(temperature, jnp.where(jump < 0.02, 1 + 2 * level, state.setpoint), commands)
    reward = -jnp.abs(temperature - state.setpoint)
    return next_state, mbtl.Outcome(observe_heater(sensor_key, next_state), reward, jnp.array(False))


def reset_quadrotor(key, context):
    scale = jnp.array([1.0, 1.0, 0.2, 0.5, 0.5, 0.2])  # x, z, pitch, and their rates
    state = scale * jax.random.uniform(key, (6,), minval=-1.0, maxval=1.0)
    return state, state


def step_quadrotor(key, state, action, context):
    """Fly a planar quadrotor in a gusty wind. The actions are thrust and torque; the goal is the origin."""
    position, velocity = state[:3], state[3:]
    thrust, pitch = GRAVITY * (1.25 + 1.25 * action[0]), position[2]
    wind = jnp.array([context["wind"], 0.0]) + jax.random.normal(key, (2,))
    force = thrust * jnp.stack([-jnp.sin(pitch), jnp.cos(pitch)]) + 0.5 * (wind - velocity[:2])
    linear = force / context["mass"] - jnp.array([0.0, GRAVITY])
    angular = 20 * (action[1] + context["imbalance"]) - 10 * pitch - 5 * velocity[2]
    velocity = velocity + QUADROTOR_TIME_STEP * jnp.append(linear, angular)
    position = jnp.clip(position + QUADROTOR_TIME_STEP * velocity, -4, 4)
    state = jnp.concatenate([position, velocity])
    return state, mbtl.Outcome(state, jnp.exp(-2 * jnp.linalg.norm(position[:2])), jnp.array(False))


heater = mbtl.Suite(
    "heater",
    mbtl.Environment(reset_heater, step_heater, mbtl.Box([0.0], [1.0]), horizon=100, whole=("delay",)),
    [
        mbtl.Axis("power", 0.4, 1.6, 4, log=True),
        mbtl.Axis("loss", 0.03, 0.12, 4, log=True),
        mbtl.Axis("delay", 0, 6, 4, whole=True),
    ],
    mbtl.PPO(steps=130_000, learning_rate=3e-3, discount=0.95, entropy_weight=0.0),
    budget=6,
    episodes=4,
    held_out=4,
)

quadrotor = mbtl.Suite(
    "quadrotor",
    mbtl.Environment(reset_quadrotor, step_quadrotor, mbtl.Box([-1.0, -1.0], [1.0, 1.0]), horizon=100),
    [
        mbtl.Axis("mass", 0.5, 1.7, 4),
        mbtl.Axis("wind", -4.0, 4.0, 4),
        mbtl.Axis("imbalance", -0.3, 0.3, 4),
    ],
    mbtl.PPO(steps=130_000, learning_rate=3e-3, discount=0.97, entropy_weight=0.0),
    budget=6,
    episodes=4,
    held_out=4,
)

SUITES = {"pendulum": mbtl.suite("pendulum", "quick"), "heater": heater, "quadrotor": quadrotor}


def sample_test_tasks(tasks: mbtl.Tasks) -> mbtl.Tasks:
    """Return `TEST_TASK_COUNT` contexts inside the range of `tasks`, and then as many outside it.

    Both are uniform in the scaled coordinates. The second kind lies within `EXTRAPOLATION_MARGIN` of the
    range, and is never below half of the lower end of an axis that is not negative.
    """
    rng, (centre, radius) = np.random.default_rng(0), tasks.centre_and_radius
    low, high = tasks.contexts.min(axis=0), tasks.contexts.max(axis=0)
    scaled = rng.uniform(-1, 1, (20 * TEST_TASK_COUNT, len(tasks.names))) * (1 + 2 * EXTRAPOLATION_MARGIN)
    contexts = centre[None] + radius[None] * scaled
    contexts = np.where(np.isin(tasks.names, tasks.log), np.exp(contexts), contexts)
    contexts = np.where(np.isin(tasks.names, tasks.whole), np.round(contexts), contexts)
    contexts = contexts[((contexts >= low / 2) | (low < 0)).all(axis=1)]
    is_inside = ((low <= contexts) & (contexts <= high)).all(axis=1)
    kinds = [contexts[is_inside][:TEST_TASK_COUNT], contexts[~is_inside][:TEST_TASK_COUNT]]
    return tasks.with_contexts(np.concatenate(kinds))
