"""Eco-driving over inflow, green time and the fraction of controlled vehicles."""

from mbtl_jax.envs.traffic import ENVIRONMENT
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO


def _make_axes(levels: int) -> tuple[Axis, ...]:
    return (
        Axis("inflow", 50, 300, levels),
        Axis("green", 4, 24, levels),
        Axis("penetration", 0.1, 0.6, levels),
    )


traffic = Suite(
    "traffic",
    ENVIRONMENT,
    _make_axes(6),
    PPO(
        steps=500_000,
        envs=32,
        rollout=64,
        minibatches=2,
        learning_rate=3e-3,
        gae_lambda=0.96,
        initial_std=0.25,  # With more noise, policies converge to full throttle.
        entropy_weight=0.0,
        # The context's features are constant in training, so standardising them would prevent transfer.
        normalise_observations=False,
        slot_share=0.25,
        checkpoints=4,  # A greedy policy that was trained with few vehicles can stall and block the road.
    ),
    budget=50,
    episodes=5,
    held_out=5,
    reduced={"steps": 200_000, "episodes": 2, "held_out": 2},
    quick={
        "axes": _make_axes(4),
        "seeds": 1,
        "steps": 100_000,
        "envs": 8,
        "episodes": 2,
        "held_out": 2,
        "budget": 12,
    },
)
