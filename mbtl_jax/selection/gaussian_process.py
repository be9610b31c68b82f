"""An exact Gaussian process with a constant mean and an RBF kernel, on arrays padded to K points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from mbtl_jax.structure.slopes import matmul

NOISE_FLOOR = 1e-4
LEARNING_RATE, MAX_STEPS, LOSS_TOLERANCE = 0.1, 500, 1e-5


class _FitState(NamedTuple):
    raw_parameters: jax.Array  # [4] mean, then length scale, output scale and noise before their softplus
    first_moment: jax.Array  # [4]
    second_moment: jax.Array  # [4]
    step: jax.Array
    loss: jax.Array
    is_running: jax.Array


def fit_parameters(
    raw_parameters: jax.Array, points: jax.Array, values: jax.Array, point_count: jax.Array
) -> jax.Array:
    """Maximise the marginal likelihood with Adam.

    Args:
        raw_parameters: [4] the initial mean, and length scale, output scale and noise before softplus.
        points: [d, K] the inputs.
        values: [K] the observations.
        point_count: [] the number of leading points in use. With 0 the parameters do not change.

    Returns:
        [4] the fitted raw parameters.
    """
    # The cost is cubic in the padded size, so there is one loop for each of a few sizes. All but one run
    # zero iterations, which unlike `lax.switch` also skips the work under `vmap`.
    previous_size, size = 0, 16
    while previous_size < len(values):
        size = len(values) if 4 * size > 3 * len(values) else size
        raw_parameters = _minimise_loss(
            raw_parameters,
            points[:, :size],
            values[:size],
            point_count,
            (previous_size < point_count) & (point_count <= size),
        )
        previous_size, size = size, 2 * size
    return raw_parameters


def predict_values(
    raw_parameters: jax.Array,
    points: jax.Array,
    values: jax.Array,
    point_count: jax.Array,
    queries: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Predict the observations at `queries` [d, N]. The other arguments are those of `fit_parameters`.

    Returns:
        The mean [N] and the standard deviation [N], which includes the noise.
    """
    used_mask = jnp.arange(len(values)) < point_count
    _, output_scale, noise = _constrain_parameters(raw_parameters)
    kernel = _compute_kernel(
        raw_parameters, _compute_squared_distances(points, points), used_mask[:, None] & used_mask[None]
    )
    cross = _compute_kernel(raw_parameters, _compute_squared_distances(points, queries), used_mask[:, None])
    mean, explained = compute_posterior(
        kernel, cross, noise, jnp.where(used_mask, values - raw_parameters[0], 0)[None]
    )
    return raw_parameters[0] + mean[0], jnp.sqrt(jnp.maximum(output_scale - explained, 0) + noise)


def compute_posterior(
    kernel: jax.Array, cross: jax.Array, noise: jax.Array | float, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Condition m zero-mean processes with the same kernel on their observations.

    Args:
        kernel: [K, K] the covariance of the points, 0 for an unused point.
        cross: [K, N] their covariance with the queries, 0 for an unused point.
        noise: The variance of the observation noise.
        values: [m, K] the observations.

    Returns:
        The posterior means [m, N], and the reduction [N] of the prior variance.
    """
    inverse_factor, _ = _invert_cholesky(kernel, noise)
    projected = matmul(inverse_factor, cross)
    return matmul(matmul(values, inverse_factor.T), projected), (projected**2).sum(axis=0)


def _minimise_loss(
    raw_parameters: jax.Array,
    points: jax.Array,
    values: jax.Array,
    point_count: jax.Array,
    should_run: jax.Array,
) -> jax.Array:
    """Run Adam until the loss converges or for `MAX_STEPS` steps; for no step unless `should_run`."""
    squared_distances = _compute_squared_distances(points, points)

    def take_step(state: _FitState) -> _FitState:
        loss, gradient = compute_loss_and_gradient(
            state.raw_parameters, squared_distances, values, point_count
        )
        # `optax.adam` rounds this update differently in the last bit. The convergence test and the warm
        # start amplify that, and it changed the picks of 28 of 100 seeded trials.
        step = state.step + 1
        first_moment = 0.9 * state.first_moment + 0.1 * gradient
        second_moment = 0.999 * state.second_moment + 0.001 * gradient**2
        updated = state.raw_parameters - LEARNING_RATE * first_moment / (1 - 0.9**step) / (
            jnp.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
        )
        # If float32 cannot factor the covariance, reset the parameters to 0 so that no NaN persists.
        is_finite = jnp.isfinite(updated).all()
        is_running = is_finite & (step < MAX_STEPS) & (jnp.abs(loss - state.loss) >= LOSS_TOLERANCE)
        return _FitState(
            jnp.where(is_finite, updated, 0), first_moment, second_moment, step, loss, is_running
        )

    zeros = jnp.zeros_like(raw_parameters)
    initial = _FitState(raw_parameters, zeros, zeros, jnp.float32(0), jnp.float32(jnp.inf), should_run)
    return jax.lax.while_loop(lambda state: state.is_running, take_step, initial).raw_parameters


def compute_loss_and_gradient(
    raw_parameters: jax.Array, squared_distances: jax.Array, values: jax.Array, point_count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the negative log marginal likelihood per point, less a constant, and its exact gradient."""
    used_mask = jnp.arange(len(values)) < point_count
    length_scale, output_scale, noise = _constrain_parameters(raw_parameters)
    kernel = _compute_kernel(raw_parameters, squared_distances, used_mask[:, None] & used_mask[None])
    inverse_factor, diagonal = _invert_cholesky(kernel, noise)
    # Without the barrier XLA folds the transpose into a product that it runs on another thread.
    inverse = matmul(jax.lax.optimization_barrier(inverse_factor.T), inverse_factor)
    residuals = jnp.where(used_mask, values - raw_parameters[0], 0)
    alpha = matmul(inverse, residuals)
    quadratic_terms = alpha * residuals
    loss = (quadratic_terms / 2 + jnp.where(used_mask, jnp.log(diagonal), 0)).sum()
    # Each derivative is tr((inverse - alpha alpha') dC) / 2, and kernel = C - noise I saves one such sum.
    length_gradient = (
        matmul((inverse - alpha[:, None] * alpha[None]).ravel(), (kernel * squared_distances).ravel())
        / length_scale**3
    )
    noise_gradients = jnp.where(used_mask, jnp.diagonal(inverse) - alpha**2, 0)
    scale_gradient = (
        jnp.where(used_mask, 1 - quadratic_terms, 0) - noise * noise_gradients
    ).sum() / output_scale
    constrained_gradient = jnp.stack([length_gradient, scale_gradient, noise_gradients.sum()]) / 2
    gradient = jnp.concatenate(
        [-alpha.sum(keepdims=True), constrained_gradient * jax.nn.sigmoid(raw_parameters[1:])]
    )
    return loss / point_count.astype(loss.dtype), gradient / point_count.astype(loss.dtype)


def _constrain_parameters(raw_parameters: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the length scale, the output scale and the noise variance, all positive."""
    length_scale, output_scale, noise = jax.nn.softplus(raw_parameters[1:])
    return length_scale, output_scale, noise + NOISE_FLOOR


def _compute_squared_distances(points: jax.Array, others: jax.Array) -> jax.Array:
    first, *rest = ((x[:, None] - y[None]) ** 2 for x, y in zip(points, others, strict=True))
    return sum(rest, first)


def _compute_kernel(
    raw_parameters: jax.Array, squared_distances: jax.Array, used_mask: jax.Array
) -> jax.Array:
    length_scale, output_scale, _ = _constrain_parameters(raw_parameters)
    return jnp.where(used_mask, output_scale * jnp.exp(squared_distances * (-0.5 / length_scale**2)), 0)


def _invert_cholesky(kernel: jax.Array, noise: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """Return the inverse of the Cholesky factor of `kernel + noise * I`, and the factor's diagonal."""
    size = len(kernel)
    covariance = kernel + noise * jnp.eye(size, dtype=kernel.dtype)
    factor = jax.lax.linalg.cholesky(covariance.T, symmetrize_input=False)
    # From 1024 entries on OpenBLAS solves on several threads, whose spinning makes a small fit 5 to 100
    # times slower on a busy machine. So small matrices are inverted a few columns at a time.
    block_count = -(-size // (1023 // size)) if size < 128 else 1
    columns = (
        jnp.eye(size, size + -size % block_count, dtype=kernel.dtype)
        .reshape(size, block_count, -1)
        .swapaxes(0, 1)
    )
    solved = solve_triangular(jnp.broadcast_to(factor, (block_count, size, size)), columns, lower=True)
    return solved.swapaxes(0, 1).reshape(size, -1)[:, :size], jnp.diagonal(factor)
