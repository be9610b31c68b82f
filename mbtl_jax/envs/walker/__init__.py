"""Gymnasium's BipedalWalker in JAX, with gravity, scale and friction as its context.

Read `robot`, `terrain`, `contacts`, `dynamics` (which calls `solver`), `sensors` and `episode` in that order.
"""

from mbtl_jax.envs.walker.episode import WALKER

__all__ = ["WALKER"]
