"""Benchmarks of training and cross-evaluation on CartPole, against the peers.

An accelerator runs the full sizes, and a CPU smaller ones. rejax is installed into a virtual environment in
the user's cache directory, unless `--rejax` names a Python interpreter that has it.
"""

import json
import os
import subprocess
import sys
import venv
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from peers import cartpole, plain_ppo
from platformdirs import user_cache_path
from timing import OUR_NAME, Benchmark, Timing, compile_workload, time_call, warm_up_workload

import mbtl_jax as mbtl
from mbtl_jax.training import batches, devices, sizing
from mbtl_jax.training.algorithm import run_updates

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # rejax's process needs the GPU too.
IS_CPU = devices.is_cpu_backend()
if jax.device_count() > 1:
    raise SystemExit(f"The peers use 1 device, but JAX has {jax.device_count()}: set CUDA_VISIBLE_DEVICES=0.")
SUITE = mbtl.suite("cartpole")
KEY = jax.random.key(1)
PEER_SETTINGS = mbtl.PPO(
    envs=cartpole.ENV_COUNT,
    rollout=cartpole.ROLLOUT_LENGTH,
    epochs=cartpole.EPOCH_COUNT,
    minibatches=cartpole.MINIBATCH_COUNT,
    learning_rate=cartpole.LEARNING_RATE,
    normalise_observations=False,
    normalise_rewards=False,
    clip_value=True,
)
PEER_NAME = "plain `vmap`"
PEER_CHUNK_SIZE = 5 if IS_CPU else 100  # policies that the peer evaluates at once
SCORING_INTERVAL = 20  # updates of 512 steps between the scorings of `benchmark_time_to_target`


def sample_tasks(count):
    """Return `count` seeded tasks of the full grid, and a training key for each."""
    contexts = SUITE.tasks.contexts[np.random.default_rng(0).permutation(len(SUITE.tasks))[:count]]
    return mbtl.Tasks(contexts, SUITE.tasks.names), jax.random.split(jax.random.key(0), count)


def score_diagonal(score_policy, tasks, policies):
    """Return the mean return of each policy on its training task, and the standard error of that mean.

    All implementations are scored by the peers' evaluation, and so on the same episodes.
    """
    keys = jax.random.split(jax.random.key(0), len(tasks))
    return cartpole.compute_mean_and_error(jax.jit(jax.vmap(score_policy))(policies, tasks.contexts, keys))


def train_with_peer(keys, contexts, update_count):
    """Return the weights of one policy for each context, trained by `plain_ppo`."""
    states = plain_ppo.init_train_states(keys, contexts, update_count)
    train = partial(plain_ppo.run_updates, update_count=update_count, total_updates=update_count)
    return jax.vmap(train)(states, contexts).weights


def cross_evaluate_with_peer(score_policy, policies, contexts, episode_count):
    """Return [policies, tasks] mean returns, computed by nested `vmap`s over chunks of policies."""

    def compute_row(policy):
        keys = jax.random.split(KEY, len(contexts))
        return jax.vmap(partial(score_policy, policy, episode_count=episode_count))(contexts, keys)

    return jax.lax.map(compute_row, policies, batch_size=PEER_CHUNK_SIZE)


def score_in_peer_network(policy, context, key, episode_count):
    """Return the mean return of one of our policies, with its weights in the peer's network."""
    layers = policy.weights["params"].values()
    mean, std = policy.statistics.mean, policy.statistics.variance**0.5
    weights = {
        f"Dense_{index}": {"kernel": layer["kernel"].T, "bias": layer["bias"][:, 0]}
        for index, layer in enumerate(layers)
    }

    def select_action(observation):
        return plain_ppo.ACTOR.apply({"params": weights}, ((observation - mean) / std).clip(-10, 10)).argmax()

    return cartpole.compute_mean_return(select_action, context, key, episode_count)


def prepare_training(policy_count, step_count, uses_peer):
    """Return the `Workload` that trains `policy_count` policies at `PEER_SETTINGS`."""
    tasks, keys = sample_tasks(policy_count)
    ppo = replace(PEER_SETTINGS, steps=step_count)
    if uses_peer:
        train = partial(train_with_peer, update_count=ppo.updates)
        compute_quality = partial(score_diagonal, plain_ppo.score_policy, tasks)
        return compile_workload(train, (keys, tasks.contexts), compute_quality)
    train = partial(mbtl.train, SUITE.env, ppo, keys, tasks.columns())
    return warm_up_workload(train, partial(score_diagonal, cartpole.compute_mean_return, tasks))


def train_evaluated_policies(policy_count):
    """Return the policies that all implementations of cross-evaluation score."""
    tasks, keys = sample_tasks(policy_count)
    return mbtl.train(SUITE.env, replace(SUITE.ppo, steps=130_000), keys, tasks.columns())


def prepare_evaluation(policies, episode_count, uses_peer):
    """Return the `Workload` that scores `policies` on every task of the full grid."""

    def compute_quality(matrix):
        return float(matrix.mean()), 0

    if uses_peer:
        evaluate = partial(cross_evaluate_with_peer, score_in_peer_network, episode_count=episode_count)
        return compile_workload(evaluate, (policies, SUITE.tasks.contexts), compute_quality)
    evaluate = partial(mbtl.cross_evaluate, SUITE.env, policies, SUITE.tasks.columns(), KEY, episode_count)
    return warm_up_workload(evaluate, compute_quality)


def measure_implementations(prepare):
    """Return our timing and the plain peer's, for a function `uses_peer -> Workload`."""
    return [prepare(False).measure_call(OUR_NAME), prepare(True).measure_call(PEER_NAME)]


def benchmark_training(
    rejax_python=None, policy_count=32 if IS_CPU else 1000, step_count=250_000 if IS_CPU else 500_000
):
    """Time PPO at equal settings. rejax is included if `rejax_python` is an interpreter that has it."""
    timings = measure_implementations(partial(prepare_training, policy_count, step_count))
    if rejax_python and jax.default_backend() != "tpu":  # A TPU admits one process only.
        ppo = replace(PEER_SETTINGS, steps=step_count)
        request = {
            "contexts": sample_tasks(policy_count)[0].contexts.tolist(),
            "steps": ppo.updates * ppo.steps_per_update,
            "backend": jax.default_backend(),
        }
        command = [rejax_python, Path(__file__).parent / "peers" / "rejax_ppo.py"]
        response = subprocess.check_output(command, input=json.dumps(request), text=True)
        timings.append(Timing("rejax 0.1.3", **json.loads(response)))
    return Benchmark(f"PPO, {policy_count} policies x {step_count // 1000}k steps", timings)


def benchmark_evaluation(policy_count=10 if IS_CPU else 1000, episode_count=10):
    policies = train_evaluated_policies(policy_count)
    timings = measure_implementations(partial(prepare_evaluation, policies, episode_count))
    title = f"cross-evaluation, {policy_count} x {len(SUITE.tasks)} x {episode_count} episodes"
    return Benchmark(title, timings, tolerance=2)


def benchmark_matrix():
    """Time one seed of the default profile's matrix: train on every task, and score each policy on all."""
    suite = mbtl.suite("cartpole", None)
    tasks, episode_count = suite.tasks, suite.episodes + suite.held_out
    ppo, keys = replace(PEER_SETTINGS, steps=suite.ppo.steps), jax.random.split(KEY, len(tasks))

    def build_matrix():
        policies = mbtl.train(suite.env, ppo, keys, tasks.columns())
        return mbtl.cross_evaluate(suite.env, policies, tasks.columns(), KEY, episode_count)

    def build_matrix_with_peer(keys, contexts):
        weights = train_with_peer(keys, contexts, ppo.updates)
        return cross_evaluate_with_peer(plain_ppo.score_policy, weights, contexts, episode_count)

    def compute_quality(matrix):
        return float(np.trace(matrix) / len(tasks)), 0

    timings = [
        warm_up_workload(build_matrix, compute_quality).measure_call(OUR_NAME),
        compile_workload(build_matrix_with_peer, (keys, tasks.contexts), compute_quality).measure_call(
            PEER_NAME
        ),
    ]
    return Benchmark(f"whole matrix, {suite.profile} profile, one seed", timings, tolerance=25)


def benchmark_time_to_target(policy_count=32 if IS_CPU else 1000, target=495):
    """Train under each implementation's defaults until the mean diagonal is `target`, or for 500k steps."""
    tasks, keys = sample_tasks(policy_count)
    init_peer_states = jax.jit(partial(plain_ppo.init_train_states, total_updates=PEER_SETTINGS.updates))
    run_peer_updates = jax.jit(
        jax.vmap(
            partial(plain_ppo.run_updates, update_count=SCORING_INTERVAL, total_updates=PEER_SETTINGS.updates)
        )
    )
    timings = [
        _train_to_target(OUR_NAME, target, *_prepare_incremental_training(tasks, keys)),
        _train_to_target(
            PEER_NAME,
            target,
            init_peer_states(keys, tasks.contexts),
            lambda states, _: run_peer_updates(states, tasks.contexts),
            lambda states: score_diagonal(plain_ppo.score_policy, tasks, states.weights)[0],
        ),
    ]
    title = f"time to a mean diagonal of {target}, {policy_count} tasks"
    return Benchmark(title, timings, tolerance=max(timings[1].quality - target, 0))


def _train_to_target(implementation, target, states, run_interval, compute_quality):
    """Time `run_interval(states, first_update)` until `compute_quality(states)`, untimed, is `target`."""
    _, first_call_seconds = time_call(run_interval, states, 0)
    interval_seconds = []
    for first_update in range(0, PEER_SETTINGS.updates, SCORING_INTERVAL):
        states, seconds = time_call(run_interval, states, first_update)
        interval_seconds.append(seconds)
        if (quality := compute_quality(states)) >= target:
            break
    name = implementation if quality >= target else f"{implementation}, target not reached"
    return Timing(name, sum(interval_seconds), first_call_seconds - interval_seconds[0], quality)


def _prepare_incremental_training(tasks, keys):
    """Return our `states`, `run_interval` and `compute_quality` for `_train_to_target`, in chunks."""
    ppo = replace(SUITE.ppo, checkpoints=1)
    contexts = {name: column.astype(np.float32) for name, column in tasks.columns().items()}
    chunk_size = sizing.compute_training_chunk_size(SUITE.env, ppo, contexts, len(tasks))
    chunks = batches.make_chunk_indices(len(tasks), chunk_size)
    chunk_contexts = [{name: column[indices] for name, column in contexts.items()} for indices in chunks]

    @jax.jit
    @partial(jax.vmap, in_axes=(0, 0, None))
    def update_chunk(state, context, first_update):
        return run_updates(SUITE.env, ppo, state, context, first_update + np.array([0, SCORING_INTERVAL]))[0]

    def run_interval(states, first_update):
        def run_chunk(state, context):
            return jax.block_until_ready(update_chunk(state, context, first_update))

        pairs = zip(states, chunk_contexts, strict=True)
        return devices.run_parallel([partial(run_chunk, *pair) for pair in pairs])

    def compute_quality(states):
        policy_chunks = [jax.vmap(partial(ppo.policy, SUITE.env))(state) for state in states]
        policies = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(tasks)], *policy_chunks)
        return score_diagonal(cartpole.compute_mean_return, tasks, policies)[0]

    init_chunk = jax.jit(jax.vmap(partial(ppo.init, SUITE.env)))
    states = [init_chunk(keys[indices], each) for indices, each in zip(chunks, chunk_contexts, strict=True)]
    return states, run_interval, compute_quality


def install_rejax():
    """Install rejax with this process's version of jax, and return the path of its interpreter."""
    directory = user_cache_path("mbtl_jax-benchmarks") / f"rejax-jax{jax.__version__}"
    python = directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    venv.create(directory, with_pip=True)
    extra = {"cpu": "", "gpu": "[cuda13]", "tpu": "[tpu]"}[jax.default_backend()]
    packages = ["rejax==0.1.3", "gymnax==0.0.9", "six", f"jax{extra}=={jax.__version__}"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
    return python
