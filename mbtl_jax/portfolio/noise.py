"""The noise model of smoothing: a variogram that splits differences between tasks into noise and drift.

The semivariance (half the squared difference) of a policy's returns on two tasks is the noise variance, or
nugget, plus a drift that grows with their offset. A least-squares fit separates the two. The contenders (see
`dominance`) share one fit. Any other policy is fitted separately, relative to them, and does not affect them.

Arrays are from NumPy or JAX: T sampled targets, M neighbours, K policies, and G separate fits.
"""

from typing import Any, NamedTuple

import numpy as np

from mbtl_jax.arrays import MIN_DENOMINATOR, compute_mean, compute_quantile, einsum, fori_loop
from mbtl_jax.tasks.neighbours import Neighbours

SAMPLED_TARGETS = 1024
MIN_TARGETS = 8  # fewer cannot separate noise from drift
PRECISION_ITERATIONS, MIN_PRECISION = 4, 1e-5
NOISE_SHRINKAGE = 2.0  # times the squared relative standard error of the noise estimate
LOW_VARIANCE_QUANTILE = 0.6  # noise must also be detected in this smoothest fraction of the targets
MAX_NOISE_RATIO = 6.0  # of a typical entry, so that its measured score always has some weight
MIN_AXIS_SCALE = 0.3  # so that returns are never assumed constant along an axis
WEIGHT_EXPONENT = 4  # a neighbour's weight falls with this power of its distance
TREND_RIDGE = 0.1  # in squared grid steps
CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom


class NoiseModel(NamedTuple):
    """The interpolation weights and noise levels that smoothing uses."""

    weights: Any  # [N, M] a convex average of each target's neighbours
    trend_weights: Any  # [N, M] a local linear fit, which has less bias at the edge of the task set
    noise_ratio: Any  # [N, K] one episode's noise variance over the drift variance from the neighbours
    precision: Any  # [1, K] each policy's weight in a target's difficulty; 0 unless it is a contender


def fit_noise_model(neighbours: Neighbours, scores: Any, counts: Any, contenders: Any) -> NoiseModel:
    """Fit the variogram, and derive the neighbour weights and each entry's noise-to-drift ratio.

    Args:
        neighbours: The targets' neighbours.
        scores: [N, K] the returns, scaled to order 1.
        counts: [N, K] episode counts; 0 for a missing entry.
        contenders: [1, K] bool.

    Returns:
        The fitted model.
    """
    xp, observed = scores.__array_namespace__(), counts > 0
    sample = slice(None, None, -(-len(scores) // SAMPLED_TARGETS))
    index = neighbours.index[sample]
    paired = observed[sample, None] & observed[index] & neighbours.mask[sample, :, None]  # [T, M, K]
    differences = scores[sample, None] - scores[index]
    semivariances, valid, precision = _compute_semivariances(differences, paired, contenders)
    distances = xp.sqrt((neighbours.offsets**2).sum(axis=2, keepdims=True) + MIN_DENOMINATOR)
    pair_weights = valid / xp.maximum(distances[sample], 1) ** 2

    # Drift that is additive over the axes detects the most noise, but also counts discontinuities as noise.
    # It needs enough residuals for `_compute_noise_bound`. Otherwise drift is linear in the distance.
    complete = observed & (
        neighbours.compute_weighted_sum(neighbours.mask.astype(xp.float32), ~observed) == 0
    )
    is_compared = (complete & contenders).sum(axis=1) >= xp.minimum(contenders.sum(), 2)
    is_checkable = is_compared.sum() >= MIN_TARGETS
    linear_terms = xp.where(is_checkable, xp.abs(neighbours.offsets), neighbours.offsets**2 / distances)
    quadratic_terms = xp.where(is_checkable, neighbours.offsets**2, 0)

    pooled_weights = pair_weights * precision[None]
    pooled_noise, slopes = _fit_pooled_variogram(
        xp.concatenate([linear_terms[sample], quadratic_terms[sample]], axis=2),
        compute_mean(semivariances * precision[None], pooled_weights, axis=2),
        pooled_weights.sum(axis=2, keepdims=True),
    )
    linear_slopes, quadratic_slopes = xp.split(slopes[None], 2, axis=2)
    scale = xp.maximum((linear_slopes + quadratic_slopes).max(), 1e-12)
    linear_drift = (linear_terms * (linear_slopes / scale + 1e-3)).sum(axis=2)  # [N, M]
    quadratic_drift = (quadratic_terms * quadratic_slopes / scale).sum(axis=2)
    weights = _compute_weights(neighbours, (linear_slopes + quadratic_slopes) / scale + MIN_AXIS_SCALE)
    trend_weights = _compute_trend_weights(neighbours, weights)

    # A policy's separate fit is added to the pooled fit with the weight 1 - precision.
    terms = (linear_drift + quadratic_drift)[sample, :, None]
    policy_noise, policy_scale = _fit_line(terms, semivariances, pair_weights)
    has_targets = valid.any(axis=1).sum(axis=0, keepdims=True) >= MIN_TARGETS
    noise = (1 - precision) * policy_noise.T * has_targets + contenders * pooled_noise
    noise = xp.minimum(
        noise, _compute_noise_bound(neighbours, weights, trend_weights, scores, complete, precision)
    )
    noise = xp.where((pooled_noise > 0) | (~contenders & (contenders.sum() == 1)), noise, 0)
    # Opposite neighbours cancel part of a trend, which is what the quadratic terms measure.
    drift = xp.maximum((weights * (linear_drift + quadratic_drift / 2)).sum(axis=1, keepdims=True), 0.05)
    drift = drift * ((1 - precision) * policy_scale.T + contenders * scale)
    ratio = noise / xp.maximum(drift, noise / MAX_NOISE_RATIO + MIN_DENOMINATOR)

    # That is the ratio of a typical entry, which has the harmonic mean of the episode counts.
    inverse_counts = 1 / xp.maximum(counts, 1)
    pooled = compute_mean(inverse_counts.ravel(), (observed & contenders).ravel(), axis=0)[None]
    inverse_count = xp.where(contenders, pooled, compute_mean(inverse_counts, observed, axis=0))
    return NoiseModel(weights, trend_weights, ratio / xp.maximum(inverse_count, MIN_DENOMINATOR), precision)


def _compute_contrasts(values: Any, weights: Any) -> tuple[Any, Any]:
    """Return `values` [..., K] minus the other policies' mean with `weights`, and where that mean exists."""
    xp = values.__array_namespace__()
    other_weights = weights.sum(axis=-1, keepdims=True) - weights
    other_sums = (weights * values).sum(axis=-1, keepdims=True) - weights * values
    return values - other_sums / xp.maximum(other_weights, MIN_DENOMINATOR), other_weights > 0


def _compute_semivariances(differences: Any, paired: Any, contenders: Any) -> tuple[Any, Any, Any]:
    """Return half the squared `differences` [T, M, K] net of difficulty, their mask, and `precision` [1, K].

    A contender with more than the median variance gets less weight in the next iteration's difficulty.
    """
    xp = differences.__array_namespace__()

    def update_precision(_: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        contrasts, has_others = _compute_contrasts(differences, paired * state[2][None])
        valid = paired & has_others
        semivariances = xp.where(valid, contrasts, 0) ** 2 / 2
        flat_valid = valid.reshape(-1, valid.shape[2])
        # A row's raw differences also bound its variance. With two contenders the contrasts are equal.
        squares = (array.reshape(flat_valid.shape) for array in (semivariances, differences**2 / 2))
        variances = xp.minimum(*(compute_mean(array, flat_valid, axis=0) for array in squares))
        median = compute_quantile(variances.T, (contenders & flat_valid.any(axis=0, keepdims=True)).T, 0.5)
        excess = xp.clip(variances / xp.maximum(median, 1e-12), 1, 1 / MIN_PRECISION)
        return semivariances, valid, xp.where(contenders, 1 / excess, 0)

    state = differences, paired, contenders.astype(xp.float32)
    return fori_loop(xp, PRECISION_ITERATIONS, update_precision, state)


def _compute_noise_bound(
    neighbours: Neighbours, weights: Any, trend_weights: Any, scores: Any, complete: Any, precision: Any
) -> Any:
    """Return [1, K] an upper bound on the noise, from the residuals of a local linear fit.

    Only the `complete` [N, K] entries count, whose neighbours are all measured. The median is robust to
    discontinuities. Noise gives neighbouring residuals opposite signs, and curvature gives them equal signs.
    """
    xp, contenders = scores.__array_namespace__(), precision > 0
    residuals = scores - neighbours.compute_weighted_sum(trend_weights, scores)
    residuals, has_others = _compute_contrasts(residuals, complete * precision)
    valid = complete & has_others
    residuals = xp.where(valid, residuals, 0)
    signs = xp.sign(residuals * neighbours.compute_weighted_sum(weights, residuals))
    variances = residuals**2 / (2 + 2 * (trend_weights**2).sum(axis=1, keepdims=True))

    def compute_bound(variances: Any, signs: Any, mask: Any) -> Any:
        median = compute_quantile(variances, mask, 0.5)
        # A median below 1e-12 is float32 rounding error.
        is_noise = (compute_mean(signs, mask, axis=0) < 0) & (median > 1e-12)
        bound = xp.where(is_noise, median / CHI_SQUARED_MEDIAN, 0)
        return xp.where(mask.sum(axis=0, keepdims=True) >= MIN_TARGETS, bound, xp.inf)

    columns = (array.reshape(-1, 1) for array in (variances * precision, signs, valid & contenders))
    pooled = compute_bound(*columns)
    per_policy = xp.where(pooled > 0, compute_bound(variances, signs, valid), 0)
    return xp.where(contenders, pooled / xp.maximum(precision, MIN_PRECISION), per_policy)


def _fit_pooled_variogram(terms: Any, semivariances: Any, weights: Any) -> tuple[Any, Any]:
    """Return `_fit_line` for G = 1. The noise is 0 unless it is also found on the smoothest targets."""
    xp = terms.__array_namespace__()
    compared = (weights > 0).any(axis=1, keepdims=True)
    roughness = compute_mean(semivariances, weights > 0, axis=1)
    is_smooth = roughness <= compute_quantile(roughness, compared, LOW_VARIANCE_QUANTILE)
    noise, slopes = _fit_line(terms, semivariances, xp.concatenate([weights, weights * is_smooth], axis=2))
    return noise[:1] * ((noise[1:] > 0) & (compared.sum() >= MIN_TARGETS)), slopes[:1]


def _fit_line(terms: Any, values: Any, weights: Any) -> tuple[Any, Any]:
    """Regress `values` [T, M, G or 1] on `terms` [T, M, P] with `weights` [T, M, G].

    Returns the intercept [G, 1], shrunk by its standard error, and the slopes [G, P]. None is negative.
    """
    xp, size = terms.__array_namespace__(), terms.shape[2] + 1
    terms = xp.concatenate([xp.ones_like(terms[..., :1]), terms], axis=2)
    weights = weights / xp.maximum(weights.sum(axis=(0, 1), keepdims=True), MIN_DENOMINATOR)
    gram = einsum("tmg,tmpq->gpq", weights, terms[..., None] * terms[:, :, None])
    moments = einsum("tmg,tmp->gp", weights * values, terms)
    # The larger ridge on the intercept attributes to drift what could be either.
    ridge = np.diag(np.array([1e-4, *[1e-5] * (size - 1)], np.float32))[None] * (gram + 1e-6)

    def drop_negative_terms(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        mask = (state[0] > 0)[:, :, None] & (state[0] > 0)[:, None]
        inverse = mask * xp.linalg.inv(mask * gram + ridge)
        return xp.maximum((inverse * moments[:, None]).sum(axis=2), 0), inverse

    fit, inverse = fori_loop(xp, 3, drop_negative_terms, (xp.ones_like(moments), gram))
    residuals = values - einsum("tmp,gp->tmg", terms, fit)
    influences = (weights * einsum("tmp,gp->tmg", terms, inverse[:, 0]) * residuals).sum(axis=1)
    relative_variance = (influences**2).sum(axis=0)[:, None] / xp.maximum(fit[:, :1] ** 2, MIN_DENOMINATOR)
    return fit[:, :1] / (1 + NOISE_SHRINKAGE * relative_variance), fit[:, 1:]


def _compute_weights(neighbours: Neighbours, axis_scales: Any) -> Any:
    """Return [N, M] inverse-distance weights, with each axis scaled by `axis_scales` [1, 1, d]."""
    xp = axis_scales.__array_namespace__()
    distances = xp.maximum(xp.sqrt(((neighbours.offsets * axis_scales) ** 2).sum(axis=2)), 0.05)
    closest = xp.where(neighbours.mask, distances, distances.max()).min(axis=1, keepdims=True)
    weights = xp.where(neighbours.mask, (closest / distances) ** WEIGHT_EXPONENT, 0)
    return weights / xp.maximum(weights.sum(axis=1, keepdims=True), MIN_DENOMINATOR)


def _compute_trend_weights(neighbours: Neighbours, weights: Any) -> Any:
    """Return [N, M] the weights of a ridge regression on the offsets, evaluated at offset 0."""
    xp, axis_count = weights.__array_namespace__(), neighbours.offsets.shape[2]
    if axis_count < neighbours.steps.shape[1]:  # The offsets are distances, without a direction.
        return weights
    centroids = (weights[..., None] * neighbours.offsets).sum(axis=1, keepdims=True)
    centred = neighbours.offsets - centroids
    weighted = weights[..., None] * centred
    covariances = einsum("nmp,nmq->npq", weighted, centred)
    ridge = TREND_RIDGE * np.eye(axis_count, dtype=np.float32)[None]
    directions = xp.linalg.solve(covariances + ridge, centroids.mT).mT
    return weights - (weighted * directions).sum(axis=2)
