"""Crop planning: a model of CyclesGym's decision problem."""

from mbtl_jax.envs.crop.env import ENVIRONMENT, environment
from mbtl_jax.envs.crop.weather import Weather

__all__ = ["ENVIRONMENT", "Weather", "environment"]
