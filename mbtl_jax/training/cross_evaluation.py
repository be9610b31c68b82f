"""Evaluating many policies on many tasks."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax import compilation
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.errors import InputError
from mbtl_jax.kernels import dispatch
from mbtl_jax.training import devices, programs, sizing
from mbtl_jax.training.batches import concatenate_chunks, make_chunk_indices, to_context_columns
from mbtl_jax.training.evaluation import check_episode_count, compute_episode_scores, count_tasks
from mbtl_jax.training.policy import Policy

MIN_EPISODES_PER_ENV = 2  # With fewer sequential episodes per environment, another thread gains nothing.


def cross_evaluate(
    env: Environment,
    policies: Policy,
    contexts: Context,
    key: Array,
    episodes: int,
    *,
    chunk: int | None = None,
) -> Any:
    """Compute the mean score of every policy, acting greedily, on every task.

    Called directly it uses all cores or devices. Under `jax.jit` or `jax.vmap` it is traced into the caller's
    program.

    Args:
        env: The environment. If it has an `evaluation` environment, that one is used.
        policies: A batch of policies.
        contexts: The tasks, axis name -> [tasks].
        key: A random key. All policies are evaluated on the same episodes of a task.
        episodes: Episodes per policy and task.
        chunk: Policies per device in each compiled call. The default depends on the hardware.

    Returns:
        [policies, tasks] scores; a NumPy array unless traced. A failed policy's row is NaN, as is an entry
        with a non-finite episode.
    """
    env, policy_count = env.evaluation or env, len(policies)
    leaves = jax.tree.leaves([policies, dict(contexts), key])
    if compilation.is_under_jit() or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return _cross_evaluate_traced(env, policies, contexts, key, episodes, chunk)
    contexts = to_context_columns(env, contexts)
    chunk_size = (
        chunk * jax.device_count()
        if chunk
        else sizing.compute_evaluation_chunk_size(env, policies, contexts, episodes)
    )
    thread_count = max(devices.get_thread_count() // policy_count, 1)
    jobs = [
        partial(evaluate_chunk, env, policies[indices], contexts, key, (episodes,), thread_count=thread_count)
        for indices in make_chunk_indices(policy_count, chunk_size)
    ]
    return concatenate_chunks(devices.run_parallel(jobs), policy_count)[:, 0]


def _cross_evaluate_traced(
    env: Environment, policies: Policy, contexts: Context, key: Array, episodes: int, chunk_size: int | None
) -> Array:
    contexts = {name: jnp.asarray(column, jnp.float32) for name, column in contexts.items()}
    env.check_axis_names(contexts)
    shapes = {column.shape for column in contexts.values()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise InputError(f"every axis must have the same shape [tasks], not {sorted(map(list, shapes))}")
    chunk_size = chunk_size or (1 if devices.is_cpu_backend() else min(len(policies), devices.MAX_CHUNK))
    env_count = sizing.compute_env_count(check_episode_count(count_tasks(contexts), episodes), chunk_size)
    evaluate_policy = partial(
        _evaluate_policy, env, (episodes,), env_count, contexts=contexts, key=key, episode_mask=None
    )
    return jax.lax.map(evaluate_policy, policies, batch_size=chunk_size)[:, 0]


def evaluate_chunk(
    env: Environment,
    policies: Policy,
    contexts: Context,
    key: Array,
    group_sizes: tuple[int, ...],
    episode_mask: np.ndarray | None = None,
    thread_count: int = 1,
) -> np.ndarray:
    """Compute mean scores over disjoint groups of episodes, such as validation and held-out episodes.

    Args:
        env: The environment to evaluate in.
        policies: A batch whose length is a multiple of the device count.
        contexts: The tasks, axis name -> [tasks].
        key: A random key.
        group_sizes: The number of episodes per task in each group.
        episode_mask: [tasks, sum(group_sizes)] the episodes to run. By default, all.
        thread_count: The maximum number of threads among which the tasks are partitioned.

    Returns:
        [policies, groups, tasks] mean scores; NaN where the mask leaves a group empty.
    """
    contexts, episodes = to_context_columns(env, contexts), sum(group_sizes)
    env_count = sizing.compute_evaluation_env_count(env, policies, contexts, episodes)
    if episode_mask is None:
        episode_mask = np.ones((count_tasks(contexts), episodes), bool)
    job_count = np.clip(episode_mask.sum() // (MIN_EPISODES_PER_ENV * env_count), 1, thread_count)
    job_indices = np.cumsum(episode_mask.any(axis=1)) % job_count  # [tasks]
    static_args = env, group_sizes, env_count
    evaluate_masked = partial(
        programs.run_program, _evaluate_batch, tuple(contexts), static_args, policies, contexts, key
    )
    jobs = [
        partial(evaluate_masked, episode_mask & (job_indices == index)[:, None]) for index in range(job_count)
    ]
    scores = np.array(devices.fetch_to_host(devices.run_parallel(jobs)))  # [jobs, policies, groups, tasks]
    return np.take_along_axis(scores, job_indices[None, None, None], axis=0)[0]


def precompile_evaluation(
    env: Environment, policies: Policy, contexts: Context, key: Array, group_sizes: tuple[int, ...]
) -> None:
    """Compile the program that `evaluate_chunk` runs for these arguments."""
    contexts, episodes = to_context_columns(env, contexts), sum(group_sizes)
    static_args = env, group_sizes, sizing.compute_evaluation_env_count(env, policies, contexts, episodes)
    episode_mask = np.ones((count_tasks(contexts), episodes), bool)
    programs.precompile(_evaluate_batch, tuple(contexts), static_args, policies, contexts, key, episode_mask)


def _evaluate_batch(
    env: Environment, group_sizes: tuple[int, ...], env_count: int, policies: Policy, *shared_args: Any
) -> Array:
    evaluate_policy = partial(_evaluate_policy, env, group_sizes, env_count)
    return devices.map_over_devices(evaluate_policy, policies, *shared_args)


def _evaluate_policy(
    env: Environment,
    group_sizes: tuple[int, ...],
    env_count: int,
    policy: Policy,
    contexts: Context,
    key: Array,
    episode_mask: Array | None,
) -> Array:
    """Return [groups, tasks] the mean scores of one policy."""
    runner = None
    if dispatch.is_available():
        from mbtl_jax.training.ppo import kernel_selection  # Importing Mosaic GPU takes a second.

        policy, runner = kernel_selection.specialize_policy(env, tuple(contexts), policy)
    scores = compute_episode_scores(
        env, policy, contexts, key, sum(group_sizes), env_count, episode_mask, runner
    )
    mask = jnp.ones(scores.shape, bool) if episode_mask is None else episode_mask
    groups = (jnp.split(array, np.cumsum(group_sizes)[:-1], axis=1) for array in (scores, mask))
    return jnp.stack([group.mean(axis=1, where=mask) for group, mask in zip(*groups, strict=True)])
