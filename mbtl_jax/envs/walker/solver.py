"""A constraint solver that finds the impulses of all motors, joint limits and contacts simultaneously.

The method is ADMM (Boyd et al. 2011, "Distributed Optimization and Statistical Learning via the
Alternating Direction Method of Multipliers"). Each constraint is a row of a Jacobian, with a penalty weight
in units of inertia. An iteration has two steps. First each constraint independently projects its speed onto
the feasible values. Then a linear solve, whose matrix is inverted once, finds the velocity that best matches
the momentum and the projected speeds. Neither step is sequential over constraints, so an iteration is a few
vectorised kernels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mbtl_jax.envs.walker.arrays import materialize_arrays, sum_products, to_column

_OVER_RELAXATION = 1.65


class ConstraintBlock(NamedTuple):
    """A block of m constraints of one type, on n coordinates."""

    jacobian: Array  # [m, n, envs or 1] each constraint's speed per unit rate of each coordinate
    weights: Array  # [m, envs or 1] non-negative; they affect the rate of convergence, not the solution
    initial_speeds: Array  # [m, envs] the initial estimate of the speeds before projection


def solve_constraints(
    mass: Array,
    momentum: Array,
    blocks: Sequence[ConstraintBlock],
    project_speeds: Callable[..., Sequence[Array]],
    iterations: int,
) -> tuple[Array, list[Array]]:
    """Solve `mass @ velocity = momentum + jacobian.T @ impulses` subject to the constraints.

    Args:
        mass: [n, n, envs] mass matrix.
        momentum: [n, envs] momentum before the impulses.
        blocks: The constraints.
        project_speeds: Takes one array of unconstrained speeds per block and returns the feasible speeds.
        iterations: The number of ADMM iterations.

    Returns:
        The velocity [n, envs], and the impulses [m, envs] of each block.
    """
    jacobians, weights, initial_speeds = zip(*materialize_arrays(blocks), strict=True)
    penalty_matrices = (
        sum_products((jacobian * weight[:, None])[:, :, None], jacobian)
        for jacobian, weight in zip(jacobians, weights, strict=True)
    )
    inverse = _invert_matrices(sum(penalty_matrices, mass))
    momentum = materialize_arrays(momentum)

    def run_iteration(_: int, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        speeds = carry[0]
        projected = materialize_arrays(list(project_speeds(*speeds)))
        # Each constraint's momentum, weight * new, plus its impulse, weight * (new - old).
        block_momenta = materialize_arrays(
            [weight * (2 * new - old) for weight, new, old in zip(weights, projected, speeds, strict=True)]
        )
        total_momentum = materialize_arrays(sum(map(sum_products, jacobians, block_momenta), momentum))
        velocity = materialize_arrays(sum_products(inverse, total_momentum))
        residuals = [
            apply_jacobian(jacobian, velocity) - new
            for jacobian, new in zip(jacobians, projected, strict=True)
        ]
        speeds = [old + _OVER_RELAXATION * residual for old, residual in zip(speeds, residuals, strict=True)]
        return speeds, velocity

    speeds, velocity = jax.lax.fori_loop(0, iterations, run_iteration, (list(initial_speeds), momentum))
    projected = project_speeds(*speeds)
    return velocity, [
        weight * (new - old) for weight, new, old in zip(weights, projected, speeds, strict=True)
    ]


def apply_jacobian(jacobian: Array, velocity: Array) -> Array:
    """Return the constraint speeds [m, envs] for `jacobian` [m, n, envs] and `velocity` [n, envs]."""
    return sum_products([jacobian[:, i] for i in range(len(velocity))], velocity)


def _invert_matrices(matrix: Array) -> Array:
    """Invert symmetric positive definite matrices [n, n, envs] by applying the sweep operator per pivot."""
    for k, is_pivot in enumerate(np.eye(len(matrix))):
        matrix = materialize_arrays(matrix)
        pivot_row = matrix[k] * to_column(1 - is_pivot) - to_column(is_pivot)
        submatrix = matrix * to_column(np.outer(1 - is_pivot, 1 - is_pivot))
        matrix = submatrix - pivot_row[:, None] * (pivot_row / matrix[k, k])
    return materialize_arrays(-matrix)
