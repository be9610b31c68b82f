"""The network that maps features to scores, and its stored weights."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jax
import jax.numpy as jnp
from safetensors.numpy import load

from mbtl_jax.selection.adaptive.features import Features
from mbtl_jax.structure.slopes import matmul

MAX_INPUT = 5.0  # features are of order 1, and an outlier must not dominate the score
WEIGHTS_PATH = files("mbtl_jax.selection.adaptive") / "weights.safetensors"
# The order of the network's inputs. The stored weights depend on it.
TASK_FEATURES = (
    "coverage_gap",
    "distance",
    "gp_variance",
    "improvement",
    "improvement_gap",
    "isotropic_radius",
    "quality",
    "regret",
    "win_fraction",
    "weighted_radius",
    "spread",
    "marginal_value",
)
PROBLEM_FEATURES = (
    "inverse_axis_count",
    "inverse_row_count",
    "inverse_sqrt_run_count",
    "improvement",
    "row_variance_fraction",
    "seed_variance_fraction",
    "residual_correlation",
    "pending_fraction",
    "quality",
    "regret",
    "slopes",
    "spread",
    "regret_std",
    "trained_fraction",
)


class Weights(NamedTuple):
    """The parameters for c task features, p problem features and width h. The fields are the file's keys."""

    problem: jax.Array  # [p, h]
    problem_bias: jax.Array  # [h]
    steering: jax.Array  # [h, 3h + c] from the problem to both layers' biases and both read-outs
    steering_bias: jax.Array  # [3h + c]
    first: jax.Array  # [c, h]
    second: jax.Array  # [h, h]


@cache
def load_weights() -> Weights:
    """Return the weights from `benchmarks/selection/adaptive_training.py`, as NumPy arrays."""
    return Weights(**load(WEIGHTS_PATH.read_bytes()))  # type: ignore[arg-type]


def stack_inputs(features: Features) -> tuple[jax.Array, jax.Array]:
    """Return the task inputs [N, c] and the problem inputs [p]. A NaN feature becomes 0."""

    def stack_values(values: dict[str, jax.Array], names: tuple[str, ...]) -> jax.Array:
        return jnp.clip(
            jnp.nan_to_num(jnp.stack([values[name] for name in names], -1)), -MAX_INPUT, MAX_INPUT
        )

    return stack_values(features.tasks, TASK_FEATURES), stack_values(features.problem, PROBLEM_FEATURES)


def score_tasks(weights: Weights, tasks: jax.Array, problem: jax.Array) -> jax.Array:
    """Score each task with a two-layer network that is conditioned on the problem.

    Args:
        weights: The network's parameters.
        tasks: [N, c] the inputs of each task.
        problem: [p] the inputs of the problem, which determine the biases and the read-outs.

    Returns:
        [N] the scores.
    """
    width = len(weights.second)
    embedding = jax.nn.relu(matmul(problem, weights.problem) + weights.problem_bias)
    steering = matmul(embedding, weights.steering) + weights.steering_bias
    first_bias, second_bias, hidden_readout, input_readout = jnp.split(
        steering, [width, 2 * width, 3 * width]
    )
    hidden = jax.nn.relu(matmul(tasks, weights.first) + first_bias[None])
    hidden = jax.nn.relu(matmul(hidden, weights.second) + second_bias[None])
    return matmul(hidden, hidden_readout) + matmul(tasks, input_readout)
