"""Suites on gymnax's Acrobot and continuous MountainCar."""

from dataclasses import replace

from mbtl_jax.envs.base import POSITIVE_LIMITS
from mbtl_jax.envs.gymnax_adapter import from_gymnax
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO

_LINKS = ("link_length_1", "link_length_2", "link_mass_1", "link_mass_2")


def _make_link_axes(levels: int) -> list[Axis]:
    return [Axis(name, 0.5, 2.0, levels) for name in _LINKS]


def _make_mountaincar_axes(levels: int) -> list[Axis]:
    return [Axis("power", 0.001, 0.004, levels), Axis("gravity", 0.001, 0.004, levels)]


# gymnax stores a centre of mass independently of its link's length, and otherwise ignores link_length_2.
_CENTRES = {
    "link_com_pos_1": lambda params: params.link_length_1 / 2,
    "link_com_pos_2": lambda params: params.link_length_2 / 2,
}

acrobot = Suite(
    "acrobot",
    replace(
        from_gymnax("Acrobot-v1", derived=_CENTRES, reset_interval=8),
        limits=dict.fromkeys(_LINKS, POSITIVE_LIMITS),
    ),
    _make_link_axes(5),
    PPO(steps=500_000, epochs=2, minibatches=2, learning_rate=3e-3),
    quick={"axes": _make_link_axes(4), "steps": 100_000, "episodes": 2, "held_out": 2, "budget": 6},
)

mountaincar = Suite(
    "mountaincar",
    from_gymnax("MountainCarContinuous-v0", reset_interval=8),
    _make_mountaincar_axes(20),
    PPO(steps=500_000, epochs=2, minibatches=2, learning_rate=3e-3, initial_std=1.0),
    quick={"axes": _make_mountaincar_axes(15), "steps": 130_000, "episodes": 2, "held_out": 2, "budget": 6},
)
