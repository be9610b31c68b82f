"""Evaluation of a run's deployed controller on any tasks, with new episodes."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path

import jax
import numpy as np
from jax import Array

from mbtl_jax.deployment.hidden_context import is_context_hidden, load_hidden_controller
from mbtl_jax.deployment.policy_groups import load_deployment, resolve_source
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.wrappers import showing_context
from mbtl_jax.errors import InputError, check_seed
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.kernels import dispatch
from mbtl_jax.runs.evaluation import Evaluation
from mbtl_jax.runs.holdout import align_contexts, load_tasks_like
from mbtl_jax.runs.result import Run
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training import devices, programs, sizing
from mbtl_jax.training.batches import to_context_columns
from mbtl_jax.training.evaluation import check_episode_count, compute_episode_scores
from mbtl_jax.training.policy import Policy, stack_policies

# Folded into the seed's key. A run uses the lowest stream numbers, so it has seen none of these episodes.
EVALUATION_STREAM = 2**31 - 2
RANGE_TOLERANCE = 1e-6  # fraction of an axis's range by which rounding may move a context outside it


def evaluate_run(
    run: Run | str | Path,
    tasks: Tasks | TaskTable | str | Path | None = None,
    episodes: int = 32,
    *,
    seed: int = 0,
    suite: str | Suite | None = None,
) -> Evaluation:
    """Score the controller of `deploy(run)` on `tasks`, on episodes that the run has never seen.

    A policy that reads the context gets it scaled as in training, whatever the range of `tasks`. The episodes
    depend only on `seed` and on the task's index, so runs that are evaluated with the same arguments can be
    compared in pairs: `evaluate_run(a, tasks) - evaluate_run(b, tasks)`.

    Args:
        run: A run, or its directory.
        tasks: Tasks on the run's axes, in any order of axes and categories; a file of them; or the result of
            `read_tasks`, whose weights then apply. By default the run's own tasks.
        episodes: Episodes per task.
        seed: The seed of the episodes.
        suite: The run's suite, if it is neither built in nor known from an earlier `run` on this machine.

    Returns:
        The return of each task, and the means with their 95% intervals.
    """
    check_seed(seed)
    if not isinstance(episodes, Integral) or episodes < 1:
        raise InputError(f"episodes must be an integer of at least 1, not {episodes!r}")
    run = _resolve_run(run, suite)
    if tasks is None:
        table = TaskTable(run.tasks, range(len(run.tasks)), run.weights)
    else:
        table = load_tasks_like(tasks, run.tasks)
    check_episode_count(len(table.tasks), episodes)
    contexts = align_contexts(table.tasks, run.tasks)
    suite_env = run.experiment.suite.env
    env, columns = suite_env.evaluation or suite_env, dict(zip(run.tasks.names, contexts.T, strict=True))
    suite_env.check_axes(columns)  # before the cast to float32, which could round a value into its limits

    policies: list[tuple[Environment, Policy]]
    if is_context_hidden(run):
        policies, policy_indices = [(env, load_hidden_controller(run)[0])], np.zeros(len(contexts), int)
    else:
        router, groups = load_deployment(run)
        policies = [
            (showing_context(env, group.context_scale) if group.context_scale else env, policy)
            for group in groups
            for policy in group.policies
        ]
        policy_indices = router.route_contexts(contexts)
    key = jax.random.fold_in(jax.random.key(seed), EVALUATION_STREAM)
    scores = _score_assigned_tasks(
        policies, policy_indices, to_context_columns(env, columns), key, int(episodes)
    )
    is_finite = np.isfinite(scores)
    lowest_score = scores[is_finite].min() if is_finite.any() else np.nan
    return Evaluation(
        table.tasks,
        np.where(is_finite, scores, lowest_score),
        _mask_interpolated(contexts, run.tasks),
        is_finite.all(axis=1),
        seed,
        table.weights,
    )


def _resolve_run(source: Run | str | Path, suite: str | Suite | None) -> Run:
    if not isinstance(run := resolve_source(source, suite), Run):
        description = source if isinstance(source, str | Path) else f"a {type(source).__name__}"
        raise InputError(f"{description} is not a run; only the result of `mbtl run` records an environment")
    return run


def _mask_interpolated(contexts: np.ndarray, run_tasks: Tasks) -> np.ndarray:
    """Return [N] bool: every number is within the range of `run_tasks`, and every category is used."""
    is_interpolated = np.ones(len(contexts), bool)
    for name, values, levels in zip(run_tasks.names, contexts.T, run_tasks.contexts.T, strict=True):
        if name in run_tasks.categories:
            is_interpolated &= np.isin(values, levels)
        else:
            tolerance = RANGE_TOLERANCE * (np.ptp(levels) or abs(levels[0]))
            is_interpolated &= (levels.min() - tolerance <= values) & (values <= levels.max() + tolerance)
    return is_interpolated


def _score_assigned_tasks(
    policies: Sequence[tuple[Environment, Policy]],
    policy_indices: np.ndarray,
    contexts: Mapping[str, np.ndarray],
    key: Array,
    episodes: int,
) -> np.ndarray:
    """Return [N, episodes] the scores of the policy `policy_indices[i]` on each task i.

    Each policy runs only the episodes of its own tasks, so the total work is that of one policy on all tasks.
    """
    used_indices, task_counts = np.unique(policy_indices, return_counts=True)
    jobs, task_masks = [], []
    for policy_index, task_count in zip(used_indices, task_counts, strict=True):
        env, policy = policies[policy_index]
        # Sizing for the mean load keeps the last pass of each policy short, and compiles only one program.
        mean_load = {name: column[:: len(used_indices)] for name, column in contexts.items()}
        batch = stack_policies([policy] * jax.device_count())
        env_count = sizing.compute_evaluation_env_count(env, batch, mean_load, episodes)
        part_count = np.clip(task_count * episodes // (2 * env_count), 1, devices.get_thread_count())
        is_assigned = policy_indices == policy_index
        for part in range(part_count):
            task_masks.append(is_assigned & (np.cumsum(is_assigned) % part_count == part))
            arguments = (env, episodes, env_count), policy, contexts, key, task_masks[-1]
            jobs.append(partial(programs.run_program, _score_masked_tasks, tuple(contexts), *arguments))
    scores = np.full((len(policy_indices), episodes), np.nan)
    for task_mask, part_scores in zip(task_masks, devices.run_parallel(jobs), strict=True):
        scores[task_mask] = np.asarray(part_scores)[task_mask]
    return scores


def _score_masked_tasks(
    env: Environment,
    episodes: int,
    env_count: int,
    policy: Policy,
    contexts: Context,
    key: Array,
    task_mask: Array,
) -> Array:
    runner = None
    if dispatch.is_available():
        from mbtl_jax.training.ppo import kernel_selection  # Importing Mosaic GPU takes a second.

        policy, runner = kernel_selection.specialize_policy(env, tuple(contexts), policy)
    episode_mask = task_mask[:, None].repeat(episodes, axis=1)
    return compute_episode_scores(env, policy, contexts, key, episodes, env_count, episode_mask, runner)
