"""Steps per second of the walker's physics, of Box2D and of Brax's fastest back end.

    taskset -c 0 python benchmarks/speed/walker_speed.py

Needs the `test` extra. A step includes contacts, sensors and reward. Actions are random. On a CPU the clock
is CPU time, so pin the process to one core; on an accelerator it is wall time, and the batch size is 65,536.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_computation

import mbtl_jax as mbtl

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

# Without the suite's action repeat, so that a step is one of Brax's.
ROBOTS = {"walker": mbtl.suite("walker").env, "brax-walker2d": mbtl.from_brax("walker2d")}
CPU_BATCH_SIZES = {"walker": (32, 128, 512), "brax-walker2d": (128,)}
STEP_COUNT = 100  # about the length of an episode under random actions


def measure_box2d_rate(episode_count=60):
    """Return Box2D's steps per second. Resets are not timed, as in `measure_jax_rate`."""
    from box2d_walker import open_box2d_walker  # The JAX simulators can be timed without Box2D.

    def run_episode(actions):
        return next((count for count, action in enumerate(actions, 1) if env.step(action)[2]), len(actions))

    rng, total_steps, total_seconds = np.random.default_rng(0), 0, 0.0
    with open_box2d_walker() as env:
        for seed in range(episode_count):
            env.reset(seed=seed)
            step_count, seconds = time_computation(run_episode, rng.uniform(-1, 1, (STEP_COUNT, 4)))
            total_steps, total_seconds = total_steps + step_count, total_seconds + seconds
    return total_steps / total_seconds


def measure_jax_rate(env, batch_size, repeat_count=5):
    """Return the steps per second of `env`, and the seconds to compile. Each episode has a traced context."""
    keys = jax.random.split(jax.random.key(0), batch_size)
    context = {name: jnp.full(batch_size, value, jnp.float32) for name, value in env.defaults.items()}
    actions = jax.random.uniform(jax.random.key(1), (STEP_COUNT, batch_size, len(env.actions.low)), minval=-1)
    state, _ = jax.jit(jax.vmap(env.reset))(keys, context)

    def run_steps(state, actions, context):
        # Every outcome is returned, so that the compiler can eliminate no part of a step.
        step = jax.vmap(env.step)
        return jax.lax.scan(lambda state, action: step(keys, state, action, context), state, actions)

    arguments = state, actions, context
    compiled, compile_seconds = time_computation(lambda: jax.jit(run_steps).lower(*arguments).compile())
    seconds = np.median([time_computation(compiled, *arguments)[1] for _ in range(repeat_count)])
    return batch_size * STEP_COUNT / seconds, compile_seconds


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    box2d_rate = measure_box2d_rate()
    print(f"{'Box2D':14} batch {1:6} {box2d_rate:13,.0f} steps/s")
    for name, env in ROBOTS.items():
        for batch_size in CPU_BATCH_SIZES[name] if jax.default_backend() == "cpu" else (65_536,):
            rate, compile_seconds = measure_jax_rate(env, batch_size)
            print(
                f"{name:14} batch {batch_size:6} {rate:13,.0f} steps/s {rate / box2d_rate:8.1f} x Box2D"
                f"   compiles in {compile_seconds:.1f} s"
            )
