"""The contextual-environment interface: two pure functions, and the metadata that training needs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs.spaces import ActionSpace, Box
from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.tasks.sets import Tasks

POSITIVE_LIMITS = (1e-6, math.inf)  # for a parameter such as a mass or a length
MAX_HORIZON = 10**8
Context = Mapping[str, Any]  # parameter name -> scalar; traced where it is an axis
State = Any  # any pytree of arrays


class Agents(NamedTuple):
    """The observation of an environment whose agent slots share one policy."""

    observation: Any  # each array with a leading axis of slots
    active: Array  # [slots] bool; an inactive slot's action, reward and observation are ignored


Observation = Any  # an array of any shape or a dict of arrays, or `Agents`


class Outcome(NamedTuple):
    """The result of one step.

    With `Agents`, `reward` and `terminated` have shape [slots] and refer to the agents that acted. An agent's
    `terminated` ends only its own trajectory, and the episode continues to the horizon.
    """

    observation: Observation  # after the step, never after a reset
    reward: Array
    terminated: Array  # a terminal state was reached; False at the time limit, which is a truncation


@dataclass(frozen=True, eq=False)
class Environment:
    """A family of tasks, defined by functions of one episode.

    Training and evaluation add batching, the time limit and resets.

    Attributes:
        reset: `(key, context) -> (state, observation)`.
        step: `(key, state, action, context) -> (state, Outcome)`. It never resets. With `Agents`, the
            action has a leading axis of slots.
        actions: The action space of one agent.
        horizon: The time limit, in steps.
        defaults: The parameters that can be axes, with the values that they have when they are not.
        reset_interval: Training samples a new initial state once in this many steps, which saves most of the
            cost of resets. Episodes that begin in the same interval share an initial state, so set it near
            the length of a short episode.
        score: `(final state, context) -> scalar`, to evaluate policies by this instead of the return.
        evaluation: The environment in which policies are evaluated, if it is not the training environment.
        limits: The inclusive (minimum, maximum) of each parameter that is bounded.
        version: A number to increment whenever the behaviour changes. Stored results record it.
        whole: The integer parameters. `reset` and `step` receive them as int32.
        privileged_keys: The top-level keys of a dict observation that only a critic may read.
    """

    reset: Callable[[Array, Context], tuple[State, Observation]]
    step: Callable[[Array, State, Array, Context], tuple[State, Outcome]]
    actions: ActionSpace
    horizon: int
    defaults: Mapping[str, float] = field(default_factory=dict)
    reset_interval: int = 1
    score: Callable[[State, Context], Array] | None = None
    evaluation: "Environment | None" = None
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    version: int = 1
    whole: tuple[str, ...] = ()
    privileged_keys: tuple[str, ...] = field(default=(), kw_only=True)
    # Set by the wrappers: the tasks that scale an observed context, and a getter of the sampled task.
    _context_scale: Tasks | None = field(default=None, kw_only=True, repr=False)
    _get_drawn_axes: Callable[[State], Context] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.actions, ActionSpace):
            raise InputError(f"actions must be mbtl's Discrete, MultiDiscrete or Box, not {self.actions!r}")
        for name, steps in {"horizon": self.horizon, "reset_interval": self.reset_interval}.items():
            if not isinstance(steps, Integral) or not 1 <= steps <= MAX_HORIZON:
                raise InputError(
                    f"{name} must be an integer number of steps from 1 to {MAX_HORIZON:,}, not {steps!r}:"
                    " evaluation must finish even if an episode never terminates"
                )
        keys = self.privileged_keys
        if not isinstance(keys, tuple | list) or not all(isinstance(key, str) for key in keys):
            raise InputError(f"privileged_keys must be a tuple of observation keys, not {keys!r}")
        object.__setattr__(self, "privileged_keys", tuple(keys))
        if isinstance(self.actions, Box) and self.actions.bounds:
            bounds = self.actions.bounds.override_defaults(self.defaults)
            object.__setattr__(self, "actions", replace(self.actions, bounds=bounds))

    def context(self, **values: Any) -> Context:
        """Build the complete context that `reset` and `step` take.

        Args:
            **values: Parameter values that override `defaults`.

        Returns:
            Every parameter by name. Overridden integer parameters are rounded to int32.
        """
        integers = {name: jnp.round(values[name]).astype(jnp.int32) for name in self.whole if name in values}
        return {**self.defaults, **values, **integers}

    def get_episode_context(self, state: State, context: Context) -> Context:
        """Look up the context of a running episode. Under a `Mixture`, each episode has its own.

        Args:
            state: The environment state of the episode.
            context: The context that the algorithm was given.

        Returns:
            The complete context.
        """
        return self.context(**(self._get_drawn_axes(state) if self._get_drawn_axes else context))

    def check_axis_names(self, axes: Iterable[str]) -> None:
        """Raise `InputError` if the environment has `defaults` and one of `axes` is not among them."""
        for name in axes:
            if self.defaults and name not in self.defaults:
                raise make_unknown_name_error("axis", name, self.defaults)

    def check_axes(self, columns: Mapping[str, Any]) -> None:
        """Raise `InputError` for an unknown axis in `columns`, or a value outside its limits or its type."""
        self.check_axis_names(columns)
        for name, values in columns.items():
            low, high = self.limits.get(name, (-math.inf, math.inf))
            for value in (np.min(values), np.max(values)):
                if not np.float32(low) <= np.float32(value) <= np.float32(high):
                    raise InputError(f"axis {name!r} must lie between {low:g} and {high:g}, not {value:g}")
            if name in self.whole:
                for value in np.extract(
                    (np.abs(values - np.round(values)) > 1e-6) | (np.abs(values) >= 2**24), values
                ):
                    # Contexts are passed as float32, which does not represent larger integers exactly.
                    raise InputError(f"axis {name!r} must be an integer below 2^24, not {value:.10g}")
