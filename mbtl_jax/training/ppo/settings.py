"""PPO's hyperparameters. The command line builds its flags from them, so this module imports no JAX."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np

from mbtl_jax.errors import InputError

StaticFloat = Annotated[float, "static"]  # a float that determines a shape, and so is not traced


def _make_field(default: Any, help_text: str, low: float = 0, high: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (low, high)})


@dataclass(frozen=True)
class PPOSettings:
    """PPO's hyperparameters, with their help texts and valid ranges. Fields annotated `float` are traced."""

    steps: int = _make_field(500_000, "Environment steps per policy, rounded down to full rollouts.", 1)
    envs: int = _make_field(16, "Parallel environments per policy.", 1)
    rollout: int = _make_field(32, "Steps per environment between updates.", 1)
    epochs: int = _make_field(4, "Passes over each rollout.", 1)
    minibatches: int = _make_field(4, "Gradient steps per epoch.", 1)
    learning_rate: float = _make_field(1e-3, "Adam's initial learning rate.")
    anneal: bool = _make_field(True, "Decay the learning rate linearly to zero.")
    discount: float = _make_field(0.99, "Discount factor (gamma).", 0, 1)
    gae_lambda: float = _make_field(0.95, "Decay of the generalized advantage estimate (lambda).", 0, 1)
    clip: float = _make_field(0.2, "Clipping range of the probability ratio (epsilon).")
    entropy_weight: float = _make_field(0.01, "Coefficient of the entropy bonus.")
    value_weight: float = _make_field(0.5, "Coefficient of the value loss.")
    max_grad_norm: float = _make_field(0.5, "Maximum global norm of a gradient.")
    width: int = _make_field(64, "Units per hidden layer.", 1)
    depth: int = _make_field(2, "Hidden layers of the actor, and of the critic.", 1)
    initial_std: float = _make_field(
        0.5, "Initial standard deviation of continuous actions, in half-ranges of the box.", 1e-6
    )
    normalise_observations: bool = _make_field(True, "Standardize observations by running statistics.")
    normalise_rewards: bool = _make_field(True, "Divide rewards by the return's running standard deviation.")
    bfloat16: bool | None = _make_field(
        None, "Train the hidden layers in bfloat16. By default, only on an accelerator."
    )
    slot_share: StaticFloat = _make_field(  # noqa: RUF009
        1.0, "Fraction of a rollout's agent slots to train on, active slots first.", 0.001, 1
    )
    checkpoints: int = _make_field(1, "Evaluations of each policy during training; the best is kept.", 1)
    checkpoint_episodes: int = _make_field(4, "Episodes per checkpoint evaluation.", 1)
    clip_value: bool = _make_field(False, "Clip the value loss too, as PureJaxRL and rejax do.")
    critic_sees_context: bool = _make_field(
        False, "Give each episode's context to the critic, but not to the actor (asymmetric actor-critic)."
    )

    def __post_init__(self) -> None:
        for setting in fields(PPOSettings):
            value, (low, high) = getattr(self, setting.name), setting.metadata["range"]
            if setting.type is int and not isinstance(value, Integral):
                raise InputError(f"{setting.name} must be an integer, not {value!r}")
            for element in _list_concrete_values(value):
                if not (isinstance(element, Real) and low <= element <= high and math.isfinite(element)):
                    bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                    raise InputError(f"{setting.name} must be {bounds}, not {element}")
            object.__setattr__(self, setting.name, int(value) if setting.type is int else value)
        if not self.updates:
            raise InputError(
                f"steps ({self.steps}) must cover one rollout of envs x rollout = {self.steps_per_update}"
            )

    @property
    def steps_per_update(self) -> int:
        return self.envs * self.rollout

    @property
    def updates(self) -> int:
        return self.steps // self.steps_per_update


def _list_concrete_values(value: Any) -> list[Any]:
    """Return the elements of a scalar or an array, or an empty list for None or a tracer."""
    try:
        return [] if value is None else np.asarray(value).ravel().tolist()
    except TypeError:
        return []
