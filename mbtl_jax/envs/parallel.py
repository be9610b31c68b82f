"""Batches of episodes, in the array layout that training and evaluation share.

The environment index is the last axis of observations, actions and rewards, so that no short axis (such as
CartPole's 4 features) is innermost. A single agent is one slot that is always active.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mbtl_jax.envs.base import Agents, Context, Environment, Observation, State
from mbtl_jax.envs.observations import Layout
from mbtl_jax.errors import InputError


class EnvBatch(NamedTuple):
    """The states and the flattened observations of a batch of episodes."""

    state: State  # every leaf [envs, ...]
    observation: Array  # [features, slots, envs] float32; 0 in inactive slots
    active: Array | None  # [slots, envs]; None for a single agent
    layout: Layout  # of one observation

    @property
    def active_mask(self) -> Array:
        """[slots, envs] bool: `active`, or all True for a single agent."""
        return jnp.ones(self.observation.shape[-2:], bool) if self.active is None else self.active


def reset(env: Environment, keys: Array, context: Context) -> EnvBatch:
    """Start one episode per key.

    Args:
        env: The environment.
        keys: [envs] random keys.
        context: The axes, each a scalar or of shape [envs].

    Returns:
        The initial states and observations.
    """
    with jax.default_matmul_precision("highest"):  # Accelerators otherwise multiply in TF32 or bfloat16.
        reset_batch = jax.vmap(
            lambda key, values: env.reset(key, env.context(**values)), (0, _get_batch_axes(context))
        )
        return _make_batch(*_unpack(reset_batch(keys, context), 2, "reset must return (state, observation)"))


def step(
    env: Environment, keys: Array, envs: EnvBatch, actions: Array, context: Context
) -> tuple[EnvBatch, Array, Array]:
    """Advance every episode by one step, without resetting any.

    Args:
        env: The environment.
        keys: [envs] random keys.
        envs: The current batch.
        actions: [..., slots, envs].
        context: The axes, each a scalar or of shape [envs].

    Returns:
        The next batch, and `reward` and `terminated`, each [slots, envs]. A slot that is inactive before or
        after the step counts as terminated.
    """
    actions = actions.T if envs.active is not None else actions[..., 0, :].T
    with jax.default_matmul_precision("highest"):
        step_batch = jax.vmap(
            lambda key, state, action, values: env.step(key, state, action, env.context(**values)),
            (0, 0, 0, _get_batch_axes(context)),
        )
        result = step_batch(keys, envs.state, actions, context)
    message = "step must return (state, Outcome(observation, reward, terminated))"
    state, outcome = _unpack(result, 2, message)
    observation, reward, terminated = _unpack(outcome, 3, message)
    next_envs = _match_dtypes(envs, _make_batch(state, observation))
    expected = (len(keys),) if envs.active is None else envs.active.T.shape
    for name, value in {"reward": reward, "terminated": terminated}.items():
        if value.shape != expected:
            raise InputError(f"step's {name} has shape {list(value.shape[1:])}, not {list(expected[1:])}")
    reward, terminated = (value.reshape(len(keys), -1).T for value in (reward, terminated))
    reward = jnp.where(envs.active_mask, reward.astype(jnp.float32), 0)
    return next_envs, reward, terminated.astype(bool) | ~(envs.active_mask & next_envs.active_mask)


def is_episode_terminated(envs: EnvBatch, terminated: Array) -> Array:
    """Reduce `terminated` [slots, envs] to [envs]. An episode with `Agents` ends only at the horizon."""
    return terminated[0] if envs.active is None else jnp.zeros_like(terminated[0])


def compute_scores(env: Environment, envs: EnvBatch, context: Context) -> Array:
    """Return [envs] float32, `env.score` of each state. `env` must have a score function."""
    score = env.score
    assert score is not None
    score_batch = jax.vmap(
        lambda state, values: score(state, env.context(**values)), (0, _get_batch_axes(context))
    )
    return score_batch(envs.state, context).astype(jnp.float32)


def select_envs(mask: Array, on_true: EnvBatch, on_false: EnvBatch) -> EnvBatch:
    """Return the episodes of `on_true` where `mask` [envs] is True, and those of `on_false` elsewhere."""
    state = jax.vmap(lambda flag, a, b: jax.tree.map(lambda x, y: jax.lax.select(flag, x, y), a, b))(
        mask, on_true.state, on_false.state
    )
    other_fields = jax.tree.map(lambda a, b: jnp.where(mask, a, b), on_true[1:], on_false[1:])
    return EnvBatch(state, *other_fields)


def move_state_axis(envs: EnvBatch, source: int, destination: int) -> EnvBatch:
    """Move an axis of every leaf of the state. Kernels need the environment index last in the state too."""
    return envs._replace(state=jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), envs.state))


def _unpack(result: Any, length: int, message: str) -> Any:
    """Return `result` if it is a tuple or list of this `length`, or raise `InputError(message)`."""
    if not isinstance(result, tuple | list) or len(result) != length:
        raise InputError(message)
    return result


def _get_batch_axes(context: Context) -> dict[str, int | None]:
    """Return the `in_axes` of `context` for `vmap`: 0 for an array, None for a scalar."""
    return {name: 0 if jnp.ndim(value) else None for name, value in context.items()}


def _make_batch(state: State, observation: Observation) -> EnvBatch:
    """Convert the outputs of a vmapped `reset` or `step` to the layout of `EnvBatch`."""
    # Weak types would change from the first step to the second, and everything would compile twice.
    state = jax.tree.map(
        lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf,
        state,
    )
    if isinstance(observation, Agents):
        layout = Layout.from_observation(observation.observation, 2)
        active = observation.active.T.astype(bool)
        features = layout.flatten(observation.observation).T.astype(jnp.float32)
        return EnvBatch(state, jnp.where(active, features, 0), active, layout)
    layout = Layout.from_observation(observation, 1)
    return EnvBatch(state, layout.flatten(observation).T[:, None].astype(jnp.float32), None, layout)


def _match_dtypes(previous: EnvBatch, current: EnvBatch) -> EnvBatch:
    """Cast `current` to the dtypes of `previous`, since with x64 on, `step` may widen those of `reset`.

    Any other difference in structure, shape or kind of dtype raises `InputError`.
    """
    if previous.layout != current.layout:
        raise InputError(
            f"reset and step disagree on the observation: {previous.layout} and then {current.layout}"
        )
    if len({jax.tree.structure(previous), jax.tree.structure(current)}) > 1:
        raise InputError("reset and step return states or observations of different structure")

    def cast_leaf(path: Any, old: Array, new: Array) -> Array:
        if old.dtype == new.dtype and old.shape == new.shape:
            return new
        if old.shape != new.shape or old.dtype.kind != new.dtype.kind:
            name = jax.tree_util.keystr(path).lstrip(".")
            raise InputError(
                f"reset and step disagree on {name}:"
                f" {_describe_leaf(path, old)} after reset, {_describe_leaf(path, new)} after step"
            )
        return new.astype(old.dtype)

    return jax.tree.map_with_path(cast_leaf, previous, current)


def _describe_leaf(path: Any, leaf: Array) -> str:
    """Format the dtype and the unbatched shape of the `EnvBatch` leaf at `path`."""
    unbatched = leaf[0] if path[0].name == "state" else leaf[..., 0].T.squeeze()
    return f"{unbatched.dtype}{list(unbatched.shape)}"
