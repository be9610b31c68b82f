"""A JAX environment of your own: a cart that must stop at the origin, for any mass and slope.

mbtl run own_environment:suite      # from this directory
python own_environment.py OUT       # the same from Python, then the deployed controller
"""

import sys

import jax
import jax.numpy as jnp

import mbtl_jax as mbtl

DT = 0.1


def reset(key, context):
    state = jnp.array([jax.random.uniform(key, minval=-2.0, maxval=2.0), 0.0])  # position, speed
    return state, state


def step(key, state, action, context):
    speed = 0.95 * state[1] + DT * (action[0] / context["mass"] - context["slope"])
    state = jnp.array([state[0] + DT * speed, speed])
    return state, mbtl.Outcome(state, reward=-jnp.abs(state[0]), terminated=jnp.array(False))


env = mbtl.Environment(reset, step, actions=mbtl.Box([-5.0], [5.0]), horizon=50)
axes = [mbtl.Axis("mass", 0.25, 2.0, 5, log=True), mbtl.Axis("slope", -2.0, 2.0, 5)]
suite = mbtl.Suite("parking", env, axes, mbtl.PPO(steps=50_000, learning_rate=3e-3, discount=0.95), budget=4)

if __name__ == "__main__":
    run = mbtl.run(suite, sys.argv[1] if len(sys.argv) > 1 else "runs/parking")
    print("trained tasks:", run.sources)
    print("mean return after each:", run.values(held_out=True).round(1))

    act = mbtl.deploy(run)
    context, state = {"mass": 0.9, "slope": 0.3}, jnp.array([1.5, 0.0])  # between the tasks
    for _ in range(env.horizon):
        state, _ = step(None, state, act(context, state), context)
    print(f"from 1.5, the cart stops at {state[0]:.2f}")
