"""The BipedalWalker benchmark: gravity, scale and friction, each from 0.2 to 1.6 times its default."""

from dataclasses import replace
from functools import partial

from mbtl_jax.envs.walker import WALKER, episode
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.training.ppo.algorithm import PPO

# With a fall penalty of 100, many policies converge to a static split stance, so training uses 5.
# Every reported return comes from the original task.
_TRAINING_ENV = replace(WALKER, step=partial(episode.step, fall_reward=-5.0), evaluation=WALKER)

walker = Suite(
    "walker",
    _TRAINING_ENV,
    (Axis("gravity", 2, 16, 8), Axis("scale", 6, 48, 8), Axis("friction", 0.5, 4, 8)),
    PPO(steps=5_000_000, envs=32, epochs=2, entropy_weight=0.0, checkpoints=20, checkpoint_episodes=16),
    episodes=4,
    held_out=4,
    reduced={"steps": 1_500_000, "checkpoints": 6, "episodes": 2, "held_out": 2},
    quick={
        "axes": (Axis("gravity", 2, 16, 3), Axis("scale", 24, 36, 3), Axis("friction", 0.5, 4, 3)),
        "steps": 1_500_000,
        "checkpoints": 6,
        "seeds": 1,
        "episodes": 2,
        "held_out": 2,
        "budget": 6,
    },
)
