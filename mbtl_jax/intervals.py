"""Means with 95% confidence intervals."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """A mean and its confidence interval."""

    mean: float
    ci95: float | None  # half the width of the 95% interval; None if there is only one sample


def estimate_mean(samples: np.ndarray) -> Estimate:
    """Estimate a mean with Student's t-interval.

    Args:
        samples: [n] independent samples.

    Returns:
        The sample mean and the half-width of its 95% interval.
    """
    return Estimate(float(samples.mean()), float(compute_half_width(samples)) if len(samples) > 1 else None)


def compute_half_width(samples: np.ndarray) -> np.ndarray:
    """Compute the half-width of the 95% t-interval of a mean.

    Args:
        samples: [n, ...] independent samples, with n >= 2.

    Returns:
        [...] the half-width for the mean over the first axis.
    """
    sample_count = len(samples)
    return stdtrit(sample_count - 1, 0.975) * samples.std(axis=0, ddof=1) / np.sqrt(sample_count)


def compute_resampled_half_width(trial_values: np.ndarray, seed_values: np.ndarray) -> np.ndarray:
    """Compute the 95% half-width for the mean of trials that resample the rows of a few training seeds.

    More trials add no information about training, so the variance between seeds gives most of the width.
    The second term is the Monte Carlo error of the trials.

    Args:
        trial_values: [trials, ...] a statistic in each trial.
        seed_values: [seeds, ...] the same statistic on each seed's unmixed matrix.

    Returns:
        [...] the two half-widths, added in quadrature.
    """
    return np.hypot(compute_half_width(seed_values), compute_half_width(trial_values))
