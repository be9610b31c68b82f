"""Training many policies in chunks of one shape, so that each program compiles once."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.wrappers import Mixture
from mbtl_jax.errors import InputError
from mbtl_jax.training import devices, programs, sizing
from mbtl_jax.training.algorithm import (
    Algorithm,
    Metrics,
    TrainState,
    extract_policy,
    init_train_state,
    run_updates,
)
from mbtl_jax.training.policy import Policy

Curves = dict[str, np.ndarray]  # each metric [..., points], with their coordinates "update" and "step"
# Receives the newest points of the curves, and the fraction of all updates that they cover.
MetricsCallback = Callable[[Curves, float], None]

CALL_COUNT, POINTS_PER_CALL = 10, 10  # Progress and metrics are reported between compiled calls.


class TrainResult(NamedTuple):
    """The result of training a batch. Every leaf has a leading axis of policies."""

    policies: Policy
    states: TrainState  # the final train states, to save or to warm-start from
    curves: Curves

    def __repr__(self) -> str:
        states = "None" if self.states is None else f"{type(self.states).__name__}(...)"
        return f"TrainResult(policies={self.policies!r}, states={states}, curves={list(self.curves)})"


class TrainBatch(NamedTuple):
    """The per-policy inputs of training. Every leaf has a leading axis of policies."""

    algorithm: Algorithm
    key: Array
    task: Context | Mixture
    start: TrainState

    @classmethod
    def create(
        cls,
        env: Environment,
        algorithm: Algorithm,
        keys: Array,
        task: Context | Mixture,
        start: TrainState = None,
    ) -> "TrainBatch":
        """Validate the arguments of `train`, and broadcast them to one entry per key."""
        policy_count = len(keys)

        def broadcast_values(name: str, values: Any, *shape: int) -> np.ndarray:
            batch_shape = (policy_count, *shape)
            if np.shape(values) not in (shape, batch_shape):
                raise InputError(
                    f"{name} must have shape {[*shape]} or {[*batch_shape]}, not {list(np.shape(values))}"
                )
            return np.broadcast_to(np.asarray(values, np.float32), batch_shape)

        if isinstance(task, Mixture):
            task_count = np.shape(task.weights)[-1]
            weights = broadcast_values("a mixture's weights", task.weights, task_count)
            if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any(axis=1).all()):
                raise InputError("a mixture's weights must be finite, non-negative and not all zero")
            contexts = {
                name: broadcast_values(f"axis {name!r}", column, task_count)
                for name, column in task.contexts.items()
            }
            task = Mixture(contexts, weights)
            env.check_axes(contexts)
        else:
            task = to_context_columns(env, task, policy_count)
        if any(np.shape(leaf)[:1] != (policy_count,) for leaf in jax.tree.leaves(start)):
            raise InputError(
                f"start must hold a train state for each of the {policy_count} keys, as `learn` returns them"
            )
        return cls(jax.tree.map(partial(broadcast_values, "a coefficient"), algorithm), keys, task, start)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the context axes."""
        return tuple(self.task.contexts if isinstance(self.task, Mixture) else self.task)


def train(
    env: Environment,
    algorithm: Algorithm,
    keys: Array,
    contexts: Context | Mixture,
    *,
    start: TrainState = None,
    chunk: int | None = None,
) -> Policy:
    """Train one policy per key, on all cores or devices.

    Args:
        env: The environment.
        algorithm: The learning algorithm, such as a `PPO`. Each `float` field may be an array [policies].
        keys: [policies] random keys.
        contexts: The task of each policy, axis name -> [policies]; or a `Mixture` of tasks, whose fields may
            have a leading axis of policies.
        start: Train states to warm-start from, as `learn` returns them.
        chunk: Policies per device in each compiled call. The default depends on the hardware.

    Returns:
        A batch of policies. One whose training went non-finite is marked `failed` and affects no other.
    """
    batch = TrainBatch.create(env, algorithm, keys, contexts, start)
    return _train_in_chunks(env, batch, chunk, keep_states=False).policies


def learn(
    env: Environment,
    algorithm: Algorithm,
    keys: Array,
    contexts: Context | Mixture,
    *,
    start: TrainState = None,
    chunk: int | None = None,
) -> TrainResult:
    """Train one policy per key as `train` does, and also return train states and learning curves.

    Args:
        env: The environment.
        algorithm: The learning algorithm.
        keys: [policies] random keys.
        contexts: The task of each policy, axis name -> [policies]; or a `Mixture` of tasks.
        start: Train states to warm-start from.
        chunk: Policies per device in each compiled call.

    Returns:
        `policies`, their final train `states`, and `curves`: metric name -> [policies, points].
    """
    batch = TrainBatch.create(env, algorithm, keys, contexts, start)
    return _train_in_chunks(env, batch, chunk, keep_states=True)


def _train_in_chunks(
    env: Environment, batch: TrainBatch, policies_per_device: int | None, keep_states: bool
) -> TrainResult:
    policy_count = len(batch.key)
    chunk_size = (
        policies_per_device * jax.device_count()
        if policies_per_device
        else sizing.compute_training_chunk_size(env, batch.algorithm, batch.task, policy_count)
    )
    jobs = [
        partial(train_chunk, env, take_rows(batch, indices), keep_states=keep_states)
        for indices in make_chunk_indices(policy_count, chunk_size)
    ]
    return concatenate_chunks(devices.run_parallel(jobs), policy_count)


def train_chunk(
    env: Environment, batch: TrainBatch, on_metrics: MetricsCallback | None = None, keep_states: bool = False
) -> TrainResult:
    """Train one chunk, whose length is a multiple of the device count.

    Args:
        env: The environment.
        batch: The chunk's inputs.
        on_metrics: Called after each of the up to `CALL_COUNT` compiled calls.
        keep_states: Whether to copy the final train states to the host. Otherwise `states` is None.
    """
    return continue_chunk(
        env, init_chunk(env, batch), range(batch.algorithm.updates), on_metrics, keep_states
    )


def init_chunk(env: Environment, batch: TrainBatch) -> TrainBatch:
    """Return `batch` with the train states before the first update as its `start`."""
    return batch._replace(start=programs.run_program(_init_batch, batch.axes, (env,), batch)[0])


def continue_chunk(
    env: Environment,
    batch: TrainBatch,
    updates: range,
    on_metrics: MetricsCallback | None = None,
    keep_states: bool = False,
) -> TrainResult:
    """Apply `updates` to the train states `batch.start`, with curves relative to `updates.start`."""
    algorithm, states, segments = batch.algorithm, batch.start, []
    all_edges = np.linspace(0, len(updates), CALL_COUNT * POINTS_PER_CALL + 1).astype(np.int32)
    call_edges = sliding_window_view(all_edges, POINTS_PER_CALL + 1)[::POINTS_PER_CALL]
    # Without any update, one call still extracts the policies.
    for bin_edges in [edges for edges in call_edges if edges[0] < edges[-1]] or call_edges[:1]:
        states, policies, metrics = programs.run_program(
            _update_batch, batch.axes, (env,), batch._replace(start=states), updates.start + bin_edges
        )
        points = devices.fetch_to_host(metrics)
        points["update"] = np.tile(bin_edges[1:], (len(batch.key), 1)).astype(np.int64)
        if algorithm.steps_per_update:
            points["step"] = points["update"] * algorithm.steps_per_update
        segments.append({name: values[:, np.diff(bin_edges) > 0] for name, values in points.items()})
        if on_metrics and updates:
            on_metrics(segments[-1], (bin_edges[-1] - bin_edges[0]) / len(updates))
    curves = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *segments) if updates else {}
    return TrainResult(*devices.fetch_to_host((policies, states if keep_states else None)), curves)


def precompile_init(env: Environment, batch: TrainBatch) -> None:
    """Compile the program with which `train_chunk` initializes the train states."""
    programs.precompile(_init_batch, batch.axes, (env,), batch)


def precompile_updates(env: Environment, batch: TrainBatch) -> None:
    """Compile the program with which `train_chunk` runs the updates."""
    states = devices.add_result_sharding(infer_init_types(env, batch)[0])
    bin_edges = np.zeros(POINTS_PER_CALL + 1, np.int32)
    programs.precompile(_update_batch, batch.axes, (env,), batch._replace(start=states), bin_edges)


def infer_init_types(env: Environment, batch: TrainBatch) -> tuple[TrainState, Policy]:
    """Return the shapes and dtypes of the chunk's train states and policies."""
    types = programs.get_jitted_program(_init_batch, batch.axes, (env,)).eval_shape(env, batch)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), types)


def init_chunk_policies(env: Environment, batch: TrainBatch) -> Policy:
    """Return the chunk's policies before their first update."""
    return devices.fetch_to_host(programs.run_program(_init_batch, batch.axes, (env,), batch)[1])


def _init_batch(env: Environment, batch: TrainBatch) -> tuple[TrainState, Policy]:
    def init_entry(entry: TrainBatch) -> tuple[TrainState, Policy]:
        state = init_train_state(env, entry.algorithm, entry.key, entry.task, entry.start)
        return state, extract_policy(env, entry.algorithm, state, entry.task)

    return devices.map_over_devices(init_entry, batch)


def _update_batch(
    env: Environment, batch: TrainBatch, bin_edges: Array
) -> tuple[TrainState, Policy, Metrics]:
    def update_entry(entry: TrainBatch, bin_edges: Array) -> tuple[TrainState, Policy, Metrics]:
        state, metrics = run_updates(env, entry.algorithm, entry.start, entry.task, bin_edges)
        return state, extract_policy(env, entry.algorithm, state, entry.task), metrics

    return devices.map_over_devices(update_entry, batch, bin_edges)


def to_context_columns(
    env: Environment, contexts: Mapping[str, Any], row_count: int | None = None
) -> dict[str, np.ndarray]:
    """Return `contexts` as float32 columns of equal length, validated against the axes of `env`."""
    columns = {name: np.asarray(column, np.float32) for name, column in contexts.items()}
    for name, column in columns.items():
        row_count = column.size if row_count is None else row_count
        if column.shape != (row_count,):
            raise InputError(f"axis {name!r} must have shape [{row_count}], not {list(column.shape)}")
    env.check_axes(columns)
    return columns


def make_chunk_indices(row_count: int, chunk_size: int) -> np.ndarray:
    """Return [chunks, chunk_size] the indices below `row_count`, padded by repeating the last index."""
    padded_count = math.ceil(row_count / chunk_size) * chunk_size
    return np.minimum(np.arange(padded_count), row_count - 1).reshape(-1, chunk_size)


def take_rows(tree: Any, indices: Any) -> Any:
    """Index the leading axis of every leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def concatenate_chunks(chunks: list[Any], row_count: int) -> Any:
    """Concatenate the leaves of `chunks`, and drop the padding that `make_chunk_indices` added."""

    def concatenate_leaves(*leaves: Any) -> Any:
        return (np if isinstance(leaves[0], np.ndarray) else jnp).concatenate(leaves)[:row_count]

    return jax.tree.map(concatenate_leaves, *chunks)
