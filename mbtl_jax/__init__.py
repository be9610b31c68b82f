"""Contextual reinforcement learning in JAX: pick the tasks to train, train them, transfer zero-shot.

The names in `__init__.pyi` load on first use, so that importing the package imports neither JAX nor a
simulator.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
