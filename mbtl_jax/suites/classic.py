"""Suites on gymnax's classic control problems."""

from dataclasses import replace

from mbtl_jax.envs.base import POSITIVE_LIMITS
from mbtl_jax.envs.gymnax_adapter import from_gymnax
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO


def _make_relative_axes(levels: int, low: float, high: float, **nominal: float) -> tuple[Axis, ...]:
    """Return one axis for each `nominal` value, from `low` to `high` times that value."""
    return tuple(Axis(name, low * value, high * value, levels) for name, value in nominal.items())


_CARTPOLE = {"masspole": 0.1, "masscart": 1.0, "length": 0.5}
_PENDULUM = {"g": 10.0, "m": 1.0, "l": 1.0}

cartpole = Suite(
    "cartpole",
    replace(from_gymnax("CartPole-v1", reset_interval=8), limits=dict.fromkeys(_CARTPOLE, POSITIVE_LIMITS)),
    _make_relative_axes(10, 0.2, 2.0, **_CARTPOLE),
    # More steps or a higher learning rate transfer worse. Checkpoints guard against a late collapse.
    PPO(steps=200_000, epochs=2, minibatches=2, learning_rate=1.5e-3, checkpoints=5, checkpoint_episodes=8),
    reduced={"episodes": 3, "held_out": 3},
    quick={
        "axes": _make_relative_axes(5, 0.2, 2.0, **_CARTPOLE),
        "steps": 130_000,
        "episodes": 4,
        "held_out": 4,
        "budget": 6,
    },
)

pendulum = Suite(
    "pendulum",
    replace(from_gymnax("Pendulum-v1", reset_interval=200), limits=dict.fromkeys("ml", POSITIVE_LIMITS)),
    _make_relative_axes(8, 0.2, 1.6, **_PENDULUM),
    PPO(steps=500_000, learning_rate=3e-3, discount=0.98, entropy_weight=0.0, initial_std=1.0),
    quick={
        "axes": _make_relative_axes(4, 0.2, 1.6, **_PENDULUM),
        "steps": 130_000,
        "episodes": 4,
        "held_out": 4,
        "budget": 6,
    },
)
