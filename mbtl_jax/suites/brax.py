"""Brax's Walker2d, with gravity, friction, mass and actuator strength as multiples of the model's own."""

from mbtl_jax.envs.brax_adapter import from_brax
from mbtl_jax.envs.robots import AXES
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO

# Brax's step is 8 ms. Noise resampled that often averages out, so PPO learns only to stand or to lunge.
ACTION_REPEAT = 8

walker2d = Suite(
    "brax-walker2d",
    from_brax("walker2d", action_repeat=ACTION_REPEAT),
    [Axis(name, 0.5, 1.4, 4) for name in AXES],
    PPO(
        steps=1_000_000, envs=32, epochs=8, discount=0.98, entropy_weight=0.0, initial_std=0.6, checkpoints=10
    ),
    episodes=4,
    held_out=4,
    quick={
        "axes": [Axis(name, 0.8, 1.4, 2) for name in AXES],
        "steps": 250_000,
        "checkpoints": 4,
        "seeds": 1,
        "episodes": 2,
        "held_out": 2,
        "budget": 4,
    },
)
