"""The PPO benchmark in rejax. It needs gymnax 0.0.9, so it runs in a separate virtual environment.

Reads {"contexts", "steps", "backend"} as JSON on standard input, and prints the fields of a `Timing` as JSON.
"""

import json
import sys
import time

import cartpole
import jax
import jax.numpy as jnp
import rejax

request = json.load(sys.stdin)
if jax.default_backend() != request["backend"]:
    raise SystemExit(f"rejax runs on the back end {jax.default_backend()}, expected {request['backend']}")
contexts = jnp.array(request["contexts"])
keys = jax.random.split(jax.random.key(0), len(contexts))
algorithm = rejax.PPO.create(
    env="CartPole-v1",
    total_timesteps=request["steps"],
    eval_freq=request["steps"],
    skip_initial_evaluation=True,
    num_envs=cartpole.ENV_COUNT,
    num_steps=cartpole.ROLLOUT_LENGTH,
    num_epochs=cartpole.EPOCH_COUNT,
    num_minibatches=cartpole.MINIBATCH_COUNT,
    learning_rate=cartpole.LEARNING_RATE,
    max_grad_norm=0.5,
    agent_kwargs={"activation": "tanh"},
).replace(eval_callback=lambda *_: ())


def train_policy(key, context):
    return algorithm.replace(env_params=cartpole.make_env_params(context)).train(key)[0].actor_ts.params


def score_policy(weights, context, key):
    def select_action(observation):
        return algorithm.actor.apply(weights, observation[None], method="_action_dist").mode()[0]

    return cartpole.compute_mean_return(select_action, context, key)


compile_start = time.perf_counter()
compiled = jax.jit(jax.vmap(train_policy)).lower(keys, contexts).compile()
run_start = time.perf_counter()
weights = jax.block_until_ready(compiled(keys, contexts))
timing = {"seconds": time.perf_counter() - run_start, "compile_seconds": run_start - compile_start}
mean, error = cartpole.compute_mean_and_error(jax.jit(jax.vmap(score_policy))(weights, contexts, keys))
print(json.dumps(timing | {"quality": mean, "standard_error": error}))
