"""The interface of all learning algorithms, and the loop that trains one policy with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.wrappers import Mixture, bind_task
from mbtl_jax.errors import InputError
from mbtl_jax.training.mixtures import bind_update, init_on_task
from mbtl_jax.training.policy import ContextInput, Policy

TrainState = Any  # a pytree of arrays whose shapes never change
Metrics = dict[str, Array]  # scalars; NaN where an update has no value


class Algorithm(ABC):
    """Trains one policy on one task, as three pure functions. The library batches and shards them.

    A subclass is a frozen dataclass with a field `updates`. Its fields are its settings, which results
    record. It is a pytree: fields annotated `float` are traced, so that they can be vmapped and changed
    without recompilation, and all other fields are static.

    Attributes:
        updates: The number of `update` calls that train one policy.
        steps_per_update: Environment steps per update, if known. Learning curves then count steps.
    """

    updates: int
    steps_per_update: int | None = None

    @abstractmethod
    def init(self, env: Environment, key: Array, context: Context) -> TrainState:
        """Return the initial train state. `context` maps each axis to a scalar."""

    @abstractmethod
    def update(
        self, env: Environment, state: TrainState, context: Context, number: Array
    ) -> tuple[TrainState, Metrics]:
        """Run one update.

        Args:
            env: The environment.
            state: The train state before the update.
            context: The task, axis name -> scalar.
            number: The index of this update, from 0 to `updates - 1`.

        Returns:
            The next train state, and scalar metrics by name. The metric "return" is the learning curve.
        """

    @abstractmethod
    def policy(self, env: Environment, state: TrainState) -> Policy:
        """Return the policy to save if training ends at `state`."""

    def restart(self, env: Environment, state: TrainState, key: Array, context: Context) -> TrainState:
        """Return the initial train state of a warm start from `state`, the result of an earlier training."""
        return state

    def scaled(self, factor: int) -> Self:
        """Return this algorithm with `factor` times the training budget, as used for a generalist."""
        return replace(self, updates=self.updates * factor)  # type: ignore[type-var]

    def _with_update_count(self, update_count: int) -> Self:
        """Return this algorithm with `updates == update_count`."""
        return replace(self, updates=update_count)  # type: ignore[type-var]

    def _discard_checkpoint(self, state: TrainState) -> TrainState:
        """Return `state` such that `policy` no longer returns a policy of an earlier update."""
        return state

    def _specialize(self, env: Environment, task: Context | Mixture, state: TrainState) -> "Specialization":
        """Return an equivalent algorithm that is faster on this hardware, and `state` in its layout."""
        return Specialization(self, state, lambda state: state)

    def __init_subclass__(cls) -> None:
        def flatten_algorithm(algorithm: Any) -> tuple[list[Any], tuple[Any, ...]]:
            if not is_dataclass(algorithm):
                raise InputError(f"an algorithm must be a dataclass, and {cls.__name__} is not one")
            traced_names = _list_traced_fields(cls)
            static_items = tuple(
                (field.name, getattr(algorithm, field.name))
                for field in fields(algorithm)
                if field.name not in traced_names
            )
            return [getattr(algorithm, name) for name in traced_names], static_items

        def unflatten_algorithm(static_items: tuple[Any, ...], leaves: Any) -> Any:
            # Skip `__init__` and its validation: JAX unflattens with arbitrary objects as leaves.
            algorithm = object.__new__(cls)
            vars(algorithm).update([*static_items, *zip(_list_traced_fields(cls), leaves, strict=True)])
            return algorithm

        jax.tree_util.register_pytree_node(cls, flatten_algorithm, unflatten_algorithm)


class Specialization(NamedTuple):
    """A hardware-specific replacement for an algorithm and its train state."""

    algorithm: Algorithm
    state: TrainState
    restore_state: Callable[[TrainState], TrainState]  # to the layout of the original algorithm


def _list_traced_fields(algorithm_class: Any) -> list[str]:
    return [field.name for field in fields(algorithm_class) if field.type in (float, "float")]


def train_policy(
    env: Environment,
    algorithm: Algorithm,
    key: Array,
    context: Context | Mixture,
    *,
    start: TrainState = None,
) -> Policy:
    """Train one policy. This is a pure function that works under `jax.jit` and `jax.vmap`.

    Args:
        env: The environment.
        algorithm: The learning algorithm, such as a `PPO`.
        key: A random key.
        context: The task, axis name -> scalar; or a `Mixture` of tasks.
        start: A train state to warm-start from.

    Returns:
        The trained policy.
    """
    # With x64 enabled, a float64 coefficient would promote every array that it multiplies.
    algorithm = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), algorithm)
    if not isinstance(context, Mixture):
        env.check_axis_names(context)
    state = init_train_state(env, algorithm, key, context, start)
    state, _ = run_updates(env, algorithm, state, context, jnp.array([0, algorithm.updates]))
    return extract_policy(env, algorithm, state, context)


def init_train_state(
    env: Environment, algorithm: Algorithm, key: Array, task: Context | Mixture, start: TrainState
) -> TrainState:
    """Return the train state before the first update, warm-started from `start` unless that is None."""
    state = init_on_task(env, algorithm, key, task, start)
    # Weak types would become strong in the first update, and so compile every program twice.
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)) if jax.typeof(leaf).weak_type else leaf, state
    )


def run_updates(
    env: Environment, algorithm: Algorithm, state: TrainState, task: Context | Mixture, bin_edges: Array
) -> tuple[TrainState, Metrics]:
    """Run the updates with indices in [`bin_edges[0]`, `bin_edges[-1]`).

    Returns:
        The final train state, and each metric [bins] as the mean of its non-NaN values in each bin.
    """
    algorithm, state, restore_state = algorithm._specialize(env, task, state)
    bound_update = bind_update(env, algorithm, task, state)
    bin_edges = bin_edges.astype(jnp.int32)

    @jax.jit  # `eval_shape` below and the loop then share one trace.
    def run_update(state: TrainState, update_index: Array) -> tuple[TrainState, Metrics]:
        state, metrics = bound_update(state, update_index)
        if not isinstance(metrics, dict) or any(map(jnp.ndim, metrics.values())):
            raise InputError("an algorithm's update must return (state, a dict of scalar metrics)")
        return state, {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}

    metric_names = list(run_update.eval_shape(state, bin_edges[0])[1])

    def accumulate_update(update_index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, totals, counts = carry
        state, metrics = run_update(state, update_index)
        values = jnp.array([metrics[name] for name in metric_names], jnp.float32)
        return state, totals + jnp.where(jnp.isnan(values), 0, values), counts + ~jnp.isnan(values)

    def run_bin(state: TrainState, bounds: tuple[Array, Array]) -> tuple[TrainState, Metrics]:
        zeros = jnp.zeros(len(metric_names), jnp.float32)
        state, totals, counts = jax.lax.fori_loop(*bounds, accumulate_update, (state, zeros, zeros))
        return state, dict(zip(metric_names, totals / counts, strict=True))

    state, metrics = jax.lax.scan(run_bin, state, (bin_edges[:-1], bin_edges[1:]))
    return restore_state(state), metrics


def extract_policy(
    env: Environment, algorithm: Algorithm, state: TrainState, task: Context | Mixture
) -> Policy:
    """Return the policy of `state`, with a record of whether `env` appends the context to observations."""
    policy = algorithm.policy(bind_task(env, task)[0], state)
    if not isinstance(policy, Policy):
        raise InputError(f"an algorithm's policy must be a `mbtl.Policy`, not a {type(policy).__name__}")
    scale = env._context_scale
    return policy.replace(_context_input=ContextInput(True, scale, env.privileged_keys if scale else ()))
