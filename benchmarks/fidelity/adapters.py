"""Train each environment of gymnax and Brax for a few steps, and compare Brax's steps with the adapter's.

    python benchmarks/fidelity/adapters.py [gymnax] [brax]

The tests make the same comparison for gymnax. gymnax's MNIST bandit is skipped, since it downloads its data.
The exit status is 1 if an environment neither works nor is rejected with an `InputError`.
"""

import sys

import gymnax
import jax
import numpy as np

import mbtl_jax as mbtl
from mbtl_jax.envs.brax_adapter import brax_envs

KEY = jax.random.key(0)
SMALL_PPO = mbtl.PPO(steps=32, envs=2, rollout=8, epochs=1, minibatches=1, width=8, depth=1)


def can_train(env):
    """Return whether training succeeds with every parameter of `env` as a context axis."""
    contexts = {name: [value] for name, value in env.defaults.items()}
    return not mbtl.train(env, SMALL_PPO, KEY[None], contexts).failed.any()


def check_gymnax_env(name):
    """Return the status line of gymnax's environment `name`."""
    return "trains" if can_train(mbtl.from_gymnax(name)) else "FAILS"


def check_brax_env(name):
    """Return the status line of Brax's environment `name`, with the largest relative observation error."""
    backend = "generalized" if name == "swimmer" else "spring"
    env, original = mbtl.from_brax(name, backend=backend), brax_envs.get_environment(name, backend=backend)

    def compare_step(state, action):
        _, outcome = env.step(KEY, state, action, env.defaults)
        state = original.step(state, action)
        return state, abs(outcome.observation - state.obs).max() / abs(state.obs).max()

    actions = np.random.default_rng(0).uniform(-1, 1, (5, original.action_size)).astype(np.float32)
    error = jax.jit(lambda: jax.lax.scan(compare_step, original.reset(KEY), actions)[1].max())()
    status = "trains" if error < 1e-3 and can_train(env) else "FAILS"
    return f"{status}; a step differs by {error:.0e} on {backend}"


if __name__ == "__main__":
    libraries = {
        "gymnax": (
            check_gymnax_env,
            [name for name in gymnax.registered_envs if not name.startswith("MNIST")],
        ),
        "brax": (check_brax_env, brax_envs._envs),
    }
    has_failure = False
    for check_env, names in map(libraries.get, sys.argv[1:] or libraries):
        for name in names:
            try:
                status = check_env(name)
            except mbtl.InputError as error:
                status = f"rejected: {error}"
            print(f"{name:28} {status}", flush=True)
            has_failure |= "FAILS" in status
    raise SystemExit(has_failure)
