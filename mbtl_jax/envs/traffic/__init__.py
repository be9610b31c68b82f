"""Eco-driving at a signal: a model of IntersectionZoo's decision problem (Jayawardana et al. 2025)."""

from mbtl_jax.envs.traffic.env import AGENT_COUNT, ENVIRONMENT, Measures, measures

__all__ = ["AGENT_COUNT", "ENVIRONMENT", "Measures", "measures"]
