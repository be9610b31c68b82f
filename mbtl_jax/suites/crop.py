"""Crop planning over multiples of a site's sunlight, temperature and rain."""

from mbtl_jax.envs.crop import ENVIRONMENT
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO


def _make_axes(levels: int) -> tuple[Axis, ...]:
    return (
        Axis("sunlight", 0.5, 3, levels),
        Axis("temperature", 0.75, 2, levels),
        Axis("rain", 0.5, 3, levels),
    )


crop = Suite(
    "crop",
    ENVIRONMENT,
    _make_axes(6),
    # An action affects one or two years, so a low discount keeps later weather out of the advantages.
    PPO(
        steps=20_000,
        envs=16,
        rollout=19,
        minibatches=2,
        learning_rate=1e-3,
        discount=0.9,
        gae_lambda=0.6,
        normalise_observations=False,
    ),
    budget=50,
    episodes=1,
    held_out=0,
    quick={"axes": _make_axes(4), "budget": 12},
)
