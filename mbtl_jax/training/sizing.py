"""Choosing the number of policies and parallel environments per compiled call, from memory estimates."""

import math
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.wrappers import Mixture, bind_task
from mbtl_jax.kernels.dispatch import kernels_enabled
from mbtl_jax.training import devices, distributions
from mbtl_jax.training.algorithm import Algorithm, train_policy
from mbtl_jax.training.evaluation import check_episode_count, compute_episode_scores, count_tasks
from mbtl_jax.training.policy import Policy
from mbtl_jax.training.ppo.algorithm import PPO
from mbtl_jax.training.ppo.networks import MLP, ActorPolicy

CPU_AGENT_COUNT = 64  # per core: enough to amortize a step's overhead, and few enough to fit its cache
ACCELERATOR_ENV_COUNT = 2**17  # parallel environments that saturate an accelerator


def compute_training_chunk_size(
    env: Environment, algorithm: Algorithm, tasks: Context | Mixture, policy_count: int
) -> int:
    """Return the policies per call when training `policy_count` of them. `tasks` has a leading axis."""
    if not devices.is_cpu_backend():
        max_per_device = devices.get_memory_budget() // estimate_training_bytes(env, algorithm, tasks)
    elif isinstance(algorithm, PPO) and algorithm.network is None:
        slot_count = infer_env_types(env, tasks).observation.shape[1]
        max_per_device = CPU_AGENT_COUNT // (algorithm.envs * slot_count)
    else:
        max_per_device = 1
    return devices.compute_chunk_size(policy_count, max_per_device)


def compute_evaluation_chunk_size(
    env: Environment, policies: Policy, contexts: Context, episodes: int
) -> int:
    """Return the policies per call when evaluating `policies` for `episodes` on each of `contexts`."""
    if devices.is_cpu_backend():
        return devices.compute_chunk_size(len(policies), 1)
    _, policy_bytes = _estimate_minimal_evaluation(env, policies, contexts, episodes)
    return devices.compute_chunk_size(len(policies), devices.get_memory_budget() // policy_bytes)


def compute_evaluation_env_count(env: Environment, policies: Policy, contexts: Context, episodes: int) -> int:
    """Return the parallel environments per policy of the chunk `policies`, within the memory budget."""
    policies_per_device = len(policies) // jax.device_count()
    env_count = compute_env_count(check_episode_count(count_tasks(contexts), episodes), policies_per_device)
    if devices.is_cpu_backend():
        return env_count
    min_env_count, policy_bytes = _estimate_minimal_evaluation(env, policies, contexts, episodes)
    max_env_count = min_env_count * devices.get_memory_budget() // (policies_per_device * policy_bytes)
    return max(min(env_count, max_env_count), 1)


def compute_env_count(episode_count: int, policies_per_device: int) -> int:
    """Return the parallel environments per policy, such that each runs about eight of `episode_count`."""
    target = 2 ** (episode_count // 8).bit_length() // 2
    if devices.is_cpu_backend():
        return min(episode_count, max(16, min(target, 256)))
    target = max(32, min(target, 2048), ACCELERATOR_ENV_COUNT // policies_per_device)
    # Episodes of equal length run in passes. Divide them evenly, so that the last pass is not nearly empty.
    return math.ceil(episode_count / max(round(episode_count / target), 1))


def _estimate_minimal_evaluation(
    env: Environment, policies: Policy, contexts: Context, episodes: int
) -> tuple[int, int]:
    """Return one policy's parallel environments in a chunk of `MAX_CHUNK`, and the bytes that they take."""
    env_count = compute_env_count(count_tasks(contexts) * episodes, devices.MAX_CHUNK)
    return env_count, estimate_evaluation_bytes(env, policies, contexts, episodes, env_count)


def estimate_training_bytes(env: Environment, algorithm: Algorithm, tasks: Context | Mixture) -> int:
    """Estimate the device memory of training one policy.

    For PPO's default network this is a formula, which a benchmark checks against the compiler's memory
    analysis. Anything else is compiled once more to get that analysis.
    """
    if not isinstance(algorithm, PPO) or algorithm.network is not None:
        unbatched = jax.tree.map(lambda _: np.float32(1), algorithm)
        args = unbatched, jax.random.key(0), _infer_entry_types(tasks)
        return _measure_program_bytes(_train_policy, (env,), *args)
    ppo, env_types = algorithm, infer_env_types(env, tasks)
    feature_count, slot_count, _ = env_types.observation.shape
    sample_count = ppo.envs * ppo.rollout * slot_count
    # Live throughout: three copies of the train state (input, loop carry and output).
    weight_count = ppo.width * (feature_count + (ppo.depth - 1) * ppo.width)
    env_floats = ppo.envs * _count_elements(env_types) * (1 + math.ceil(ppo.rollout / env.reset_interval))
    state_floats = 3 * (7 * weight_count + env_floats)
    # Temporaries: the critic's pass over the rollout, or a gradient step with all minibatches in memory.
    critic_floats = sample_count * (2 * feature_count + ppo.width)
    floats_per_sample = 2 * ppo.epochs * (feature_count + 8) + 3 * ppo.depth * ppo.width / ppo.minibatches
    return 4 * int(state_floats + max(critic_floats, sample_count * ppo.slot_share * floats_per_sample))


def estimate_evaluation_bytes(
    env: Environment, policies: Policy, contexts: Context, episodes: int, env_count: int
) -> int:
    """Estimate the device memory of evaluating one of `policies` in `env_count` parallel environments."""
    if not (isinstance(policies, ActorPolicy) and isinstance(policies.network, MLP)):
        args = _infer_entry_types(policies), contexts, jax.random.key(0)
        return _measure_program_bytes(_score_policy, (env, episodes, env_count), *args)
    env_types, width = infer_env_types(env, contexts), policies.network.width
    floats_per_env = 3 * _count_elements(env_types) + 2 * env_types.observation.shape[1] * width
    queue_floats = 3 * count_tasks(contexts) * episodes
    return 4 * (queue_floats + env_count * max(floats_per_env, _count_scanned_elements(env)))


@partial(jax.jit, static_argnums=0)
def _train_policy(env: Environment, *args: Any) -> Policy:
    return train_policy(env, *args)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _score_policy(
    env: Environment, episodes: int, env_count: int, policy: Policy, contexts: Context, key: jax.Array
) -> jax.Array:
    return compute_episode_scores(env, policy, contexts, key, episodes, env_count)


def _measure_program_bytes(program: Any, static_args: tuple[Any, ...], *args: Any) -> int:
    """Return the compiler's memory figure for `program`. JAX caches the compilation for equal shapes."""
    usage: Any = program.lower(*static_args, *args).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.argument_size_in_bytes + 2 * usage.output_size_in_bytes


def _infer_entry_types(batch: Any) -> Any:
    """Return the shapes and dtypes of one entry of `batch`, with float32 in place of float64."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], np.float32 if leaf.dtype == float else leaf.dtype),
        batch,
    )


def infer_env_types(env: Environment, tasks: Context | Mixture) -> Any:
    """Return the shapes and dtypes of an `EnvBatch` of one environment."""

    def reset_env(task: Context | Mixture) -> parallel.EnvBatch:
        bound_env, context = bind_task(env, task)
        return parallel.reset(bound_env, jax.random.split(jax.random.key(0), 1), context)

    return jax.eval_shape(reset_env, _infer_entry_types(tasks))


@cache
def _count_scanned_elements(env: Environment) -> int:
    """Count the elements that a step scans over, such as a year of weather, which are not in its state."""

    def step_env(keys: jax.Array) -> Any:
        envs = parallel.reset(env, keys, {})
        actions = distributions.make_neutral_action(env.actions, envs.active_mask.shape)
        return parallel.step(env, keys, envs, actions, {})

    with kernels_enabled(False):  # Otherwise tracing would start the check of a kernel.
        equations = jax.make_jaxpr(step_env)(jax.random.split(jax.random.key(0), 1)).eqns
    scans: list[Any] = [equation for equation in equations if equation.primitive.name == "scan"]
    shapes = [(operand.aval.shape, scan.params["length"]) for scan in scans for operand in scan.invars]
    return sum(math.prod(shape) for shape, length in shapes if shape[:1] == (length,))


def _count_elements(envs: parallel.EnvBatch) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(envs))
