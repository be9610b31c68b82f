"""Selectors, which choose the tasks to train. They operate on arrays and do not depend on RL code."""
