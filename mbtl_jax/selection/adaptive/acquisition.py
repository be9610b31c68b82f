"""The expected improvement and coverage of each candidate: the only cost that is quadratic in N."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mbtl_jax.selection.history import compute_l1_distances
from mbtl_jax.selection.search import average_gains


class AcquisitionInputs(NamedTuple):
    """The inputs of `predict_gains`. The first three are in the linear model's residual stds."""

    quality: jax.Array  # [N] the predicted policy quality of each source
    scaled_points: jax.Array  # [d, N] the axes multiplied by their slopes
    incumbent: jax.Array  # [N] the return that a new row must exceed on each target
    coverage_points: jax.Array  # [d, N] the coordinates in which coverage is measured
    nearest: jax.Array  # [N] the distance in those coordinates to the nearest run


def compute_gains(
    inputs: AcquisitionInputs, sources: jax.Array, targets: jax.Array | slice, weights: jax.Array
) -> jax.Array:
    """Average `predict_gains` over targets, without a shortlist.

    Args:
        inputs: The result of `compute_features`.
        sources: The indices of the candidates.
        targets: The indices of the targets, or a slice.
        weights: [targets] the weight of each.

    Returns:
        [2, sources] the mean expected improvement and the mean distance reduction.
    """
    return average_gains(partial(predict_gains, inputs), sources, targets, weights)


def predict_gains(
    inputs: AcquisitionInputs, sources: jax.Array, targets: jax.Array | slice
) -> list[jax.Array]:
    """Return the expected improvement and the distance reduction, each [sources, targets]."""
    target_inputs = jax.tree.map(lambda values: values[..., targets], inputs)
    predicted = inputs.quality[sources, None] - compute_l1_distances(
        inputs.scaled_points[:, sources], target_inputs.scaled_points
    )
    reduction = jnp.maximum(
        target_inputs.nearest[None]
        - compute_l1_distances(inputs.coverage_points[:, sources], target_inputs.coverage_points),
        0,
    )
    return [compute_expected_improvement(predicted - target_inputs.incumbent[None]), reduction]


def compute_expected_improvement(mean: jax.Array) -> jax.Array:
    """Approximate E max(`mean` + Z, 0) for a standard normal Z with one exp, to 3% for `mean` >= -2."""
    magnitude = jnp.abs(mean)
    # The floor avoids subnormal numbers, which are slow on a CPU.
    return jnp.maximum(mean, 0) + jnp.exp(jnp.maximum(-0.919 - magnitude * (1.23 + 0.35 * magnitude), -50))
