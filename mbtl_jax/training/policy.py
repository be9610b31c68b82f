"""The interface of all policies."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete
from mbtl_jax.errors import InputError
from mbtl_jax.tasks.sets import Tasks

Memory = Any  # the recurrent state of a policy within an episode: a pytree of arrays, or None


@dataclass(frozen=True)
class ContextInput:
    """Records whether a policy was trained with the context in its observation.

    Two records are equal if they scale every context in the same way.

    Attributes:
        is_recorded: False for a policy that was constructed directly, or loaded from a file without a record.
        scale: The tasks that are scaled to span [-1, 1], or None if the policy has no context input.
        privileged_keys: The observation's entries that stay at the top level when the context is added.
    """

    is_recorded: bool = False
    scale: Tasks | None = field(default=None, compare=False)
    privileged_keys: tuple[str, ...] = ()
    _scale_key: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        key: tuple[Any, ...] | None = None
        if (tasks := self.scale) is not None:
            key = tasks.names, tasks.log, tuple(tasks.categories.items())
            key += (np.array(tasks.centre_and_radius).tobytes(),)
        object.__setattr__(self, "_scale_key", key)


class Policy(struct.PyTreeNode, repr=False):
    """A pytree that maps observations to actions.

    A batch of policies has a leading axis on every leaf, and `policies[i]` is one policy. A subclass defines
    `act`, and `initial_memory` if it is recurrent.

    Attributes:
        weights: Any pytree of arrays.
        actions: The action space.
    """

    weights: Any
    actions: ActionSpace = struct.field(pytree_node=False)
    _scalar: Any = struct.field(default=np.float32(0), kw_only=True, repr=False)  # has the batch shape
    _context_input: ContextInput = struct.field(False, default=ContextInput(), kw_only=True, repr=False)
    # `actions.bounds` as JSON. The equality of a `Box` ignores its bounds, so without this field `jax.jit`
    # would reuse the trace of a policy with other bounds, and return those.
    _bounds_key: str | None = struct.field(False, default=None, kw_only=True, repr=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**{"repr": False} | kwargs)  # A generated `__repr__` prints every weight.

    def __repr__(self) -> str:
        weight_count = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(self.weights))
        batch_shape = getattr(self._scalar, "shape", ())
        return f"{type(self).__name__}({weight_count} weights, {batch_shape=}, actions={self.actions!r})"

    def __post_init__(self) -> None:
        bounds = getattr(self.actions, "bounds", None)
        object.__setattr__(self, "_bounds_key", bounds and json.dumps(vars(bounds), sort_keys=True))

    def initial_memory(self) -> Memory:
        """Return the memory at the start of an episode, or None if the policy is not recurrent."""
        return None

    def act(self, observation: Any, memory: Memory) -> tuple[Array, Memory]:
        """Return the deterministic action for one observation, and the next memory."""
        raise NotImplementedError

    def __call__(self, observation: Any, memory: Memory = None) -> Any:
        """Return the clipped action for one observation; for a recurrent policy, `(action, next memory)`."""
        if memory is None and self.initial_memory() is not None:
            raise InputError("this policy is recurrent: pass `memory`, starting from `initial_memory()`")
        action, next_memory = self.act(observation, memory)
        action = clip_action(self.actions, action)
        return action if memory is None else (action, next_memory)

    def act_in_parallel(self, features: Array, memory: Memory, layout: Layout) -> tuple[Array, Memory]:
        """Apply the policy to many agents.

        Args:
            features: [features, agents] flattened observations.
            memory: Each leaf has a leading axis of agents.
            layout: The layout with which the observations were flattened.

        Returns:
            The clipped actions [..., agents], and the next memory.
        """

        def act_on_features(features: Array, memory: Memory) -> tuple[Array, Memory]:
            action, memory = self.act(layout.unflatten(features), memory)
            return clip_action(self.actions, action), memory

        actions, memory = jax.vmap(act_on_features)(features.T, memory)
        return actions.T, memory

    def __getitem__(self, index: Any) -> Self:
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __len__(self) -> int:
        if not jnp.ndim(self._scalar):
            raise InputError("this is one policy, not a batch; `policy[None]` is a batch of one")
        return len(self._scalar)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        # Python's default iteration stops at an IndexError, but JAX clamps an index that is out of range.
        return (self[index] for index in range(len(self)))

    @property
    def failed(self) -> Array:
        """Whether any leaf is non-finite; one flag per policy of a batch."""
        batch_shape = jnp.shape(self._scalar)
        leaves = jax.tree.leaves(self)
        is_finite = [jnp.isfinite(leaf).reshape(*batch_shape, -1).all(axis=-1) for leaf in leaves]
        return ~jnp.stack(is_finite).all(axis=0)


def clip_action(space: ActionSpace, action: Any) -> Array:
    """Clip one `action` to `space` and cast it to the space's dtype. Raise `InputError` on a wrong shape."""
    low: np.ndarray
    high: np.ndarray
    if isinstance(space, Box):
        low, high = np.array([space.low, space.high], np.float32)
    else:
        counts = np.array(space.count if isinstance(space, Discrete) else space.counts, np.int32)
        low, high = np.zeros_like(counts), counts - 1
    if jnp.shape(action) != np.shape(low):
        raise InputError(
            f"an action in {space} has shape {list(np.shape(low))}, not {list(jnp.shape(action))}"
        )
    return jnp.clip(action, low, high).astype(low.dtype)


def stack_policies(policies: Iterable[Policy]) -> Policy:
    """Stack policies of one architecture into a batch.

    The batch keeps a context input record or action bounds only if all policies agree on them. They disagree
    when a run is continued from files that predate those records.
    """
    policies = list(policies)
    if len({policy._context_input for policy in policies}) > 1:
        policies = [policy.replace(_context_input=ContextInput()) for policy in policies]
    if len({policy._bounds_key for policy in policies}) > 1:
        policies = [policy.replace(actions=replace(policy.actions, bounds=None)) for policy in policies]  # type: ignore[arg-type]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *policies)
