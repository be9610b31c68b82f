"""The hidden context mode: a context estimator in front of a run's policies, and its files."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mbtl_jax.deployment.context_estimator import EstimatingPolicy, fit_estimator, init_estimator
from mbtl_jax.deployment.policy_groups import (
    PolicyGroup,
    apply_policy,
    apply_selected_policy,
    load_deployment,
)
from mbtl_jax.deployment.routing import Router
from mbtl_jax.envs.observations import Layout
from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.io.progress import ProgressCallback, ignore_progress
from mbtl_jax.runs.config import RunConfig
from mbtl_jax.runs.result import Run
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.policy import Memory, Policy, stack_policies
from mbtl_jax.training.policy_files import is_valid_policy_file, load_state, save_state

WEIGHTS_FILE, METADATA_FILE = "estimator.safetensors", "estimator.json"
ESTIMATOR_STREAM = 2**31 - 3  # folded into the key of the run's seed


class RoutingPolicy(Policy):
    """A run's policies behind a router. Its observation is the pair (observation, scaled context).

    `weights` holds the stacked policies of each group.
    """

    router: Router = struct.field(pytree_node=False)  # over the scaled coordinates of the tasks
    has_context_inputs: tuple[bool, ...] = struct.field(pytree_node=False)  # of each group

    def initial_memory(self) -> Memory:
        return [batch[0].initial_memory() for batch in self.weights]

    def act(self, observation: Any, memory: Memory) -> tuple[Array, Memory]:
        observation, scaled_context = observation

        def apply_member(group_index: int, policy: Policy, memory: Memory) -> tuple[Any, Memory]:
            context_input = scaled_context if self.has_context_inputs[group_index] else None
            return apply_policy(policy, observation, context_input, memory)

        policy_index: Any = 0
        if np.ptp(self.router.policy_indices):
            policy_index = self.router.compute_policy_index(jnp, list(scaled_context[:, None]), np.float32)[0]
        return apply_selected_policy(self.weights, policy_index, memory, apply_member)


def is_context_hidden(portfolio: Any) -> TypeGuard[Run]:
    """Return whether `portfolio` is a run with `context_mode="hidden"`."""
    return isinstance(portfolio, Run) and portfolio.context_mode == "hidden"


def train_run_estimator(config: RunConfig, run: Run, progress: ProgressCallback = ignore_progress) -> None:
    """Fit and store the estimator for the policies that serve in `run`, unless it is stored already.

    `run` is the result of `config`. The caller must hold the lock of its directory.
    """
    policy, groups = _load_routing_policy(run)
    if _read_current_metadata(run, policy) is not None:
        return
    is_estimate_used = len(groups) > 1 or len(groups[0].policies) > 1 or groups[0].context_scale is not None
    report_fraction = partial(progress, f"{config.suite.name}: training the context estimator")
    report_fraction(0)
    result = fit_estimator(
        config.suite.env,
        policy,
        run.tasks.columns(),
        _scale_tasks(run),
        config.generalist_weights,
        jax.random.fold_in(jax.random.key(config.seed), ESTIMATOR_STREAM),
        config.estimator_step_count if is_estimate_used else 0,
        report_fraction,
    )
    report_fraction(1)
    # The metadata is written last, so that it never describes other weights.
    storage.remove_file(run.folder / METADATA_FILE)
    save_state(run.folder / WEIGHTS_FILE, result.estimator)
    metadata = {
        "steps": result.step_count,
        "loss": result.loss,
        "layout": result.estimator.layout.parts,
        "policies_sha256": _hash_policies(run, policy),
    }
    storage.write_json(run.folder / METADATA_FILE, metadata)


def load_hidden_controller(run: Run) -> tuple[EstimatingPolicy, list[PolicyGroup]]:
    """Return the controller of a run in the hidden mode as one recurrent policy, and its policy groups."""
    policy, groups = _load_routing_policy(run)
    if (metadata := _read_current_metadata(run, policy)) is None:
        raise InputError(
            f"{run.folder} has no context estimator for its current policies; repeat the `mbtl run` command"
            " to finish the run"
        )
    layout = Layout(tuple((tuple(keys), tuple(shape)) for keys, shape in metadata["layout"]))
    template = jax.eval_shape(
        lambda targets: init_estimator(jax.random.key(0), layout, policy.actions, targets), _scale_tasks(run)
    )
    return EstimatingPolicy(policy, policy.actions, load_state(run.folder / WEIGHTS_FILE, template)), groups


def _load_routing_policy(run: Run) -> tuple[RoutingPolicy, list[PolicyGroup]]:
    router, groups = load_deployment(run)
    # Scaling keeps distances in grid steps, so this router selects what `router` does for the same context.
    served_tasks = Tasks(run.context_scale_tasks.scale_contexts(router.contexts)).canonical
    policy = RoutingPolicy(
        tuple(stack_policies(group.policies) for group in groups),
        groups[0].policies[0].actions,
        _get_router(served_tasks, tuple(router.policy_indices.tolist())),
        tuple(group.context_scale is not None for group in groups),
    )
    return policy, _drop_unknown_bounds(groups, run.tasks.names)


@lru_cache(maxsize=16)
def _get_router(tasks: Tasks, policy_indices: tuple[int, ...]) -> Router:
    """Return one object for equal arguments, because compiled programs are cached by its identity."""
    return Router.create(tasks, np.array(policy_indices))


def _drop_unknown_bounds(groups: Sequence[PolicyGroup], axes: Sequence[str]) -> list[PolicyGroup]:
    """Return `groups` without the action bounds that depend on `axes`, which the controller cannot read."""
    return [
        group._replace(action_bounds=None)
        if group.action_bounds and group.action_bounds.defaults.keys() & axes
        else group
        for group in groups
    ]


def _scale_tasks(run: Run) -> np.ndarray:
    """Return [N, coordinates] the run's tasks, scaled as its policies read them."""
    return run.context_scale_tasks.scale_contexts(run.tasks.contexts).astype(np.float32)


def _read_current_metadata(run: Run, policy: RoutingPolicy) -> dict[str, Any] | None:
    """Return the estimator's metadata, or None if a file is missing, damaged, or fitted to other policies."""
    read_metadata = partial(storage.read_json, run.folder / METADATA_FILE)
    if not (storage.is_readable(read_metadata) and is_valid_policy_file(run.folder / WEIGHTS_FILE)):
        return None
    metadata = read_metadata()
    return metadata if metadata.get("policies_sha256") == _hash_policies(run, policy) else None


def _hash_policies(run: Run, policy: RoutingPolicy) -> str:
    """Return a hash of the assignment and of the weights of the policies that serve."""
    arrays = [run.assignment.astype("<i8"), *map(np.asarray, jax.tree.leaves(policy))]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
