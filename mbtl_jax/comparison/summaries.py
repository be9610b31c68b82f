"""The statistics of a method's trials, each with an interval over training seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mbtl_jax.comparison.results import MethodResult
from mbtl_jax.comparison.trials import TrialResults
from mbtl_jax.intervals import (
    Estimate,
    compute_half_width,
    compute_resampled_half_width,
    estimate_mean,
)
from mbtl_jax.selection.base import Selector

MIN_ORACLE_GAP = 1e-4  # the tables' last digit: a smaller gap between Oracle and Random counts as 0


@dataclass(frozen=True)
class MethodSample:
    """A method's results in the trials, and on each training seed's unmixed matrix."""

    trials: TrialResults
    seeds: TrialResults | None  # `trials` itself if those are unmixed; None if there is one seed
    paired: bool = True  # whether these are the same trials as the other methods'

    @classmethod
    def from_unmixed_trials(cls, results: TrialResults, seed_count: int) -> "MethodSample":
        """Return the sample whose trials are the unmixed matrices of `seed_count` seeds."""
        return cls(results, results if seed_count > 1 else None)

    @property
    def mean(self) -> float:
        return float(self.trials.values.mean())


def summarise_method(
    name: str,
    selector: Selector | None,
    sample: MethodSample,
    references: Mapping[str, MethodSample],
    gaps: Sequence[float],
) -> MethodResult:
    """Compute every statistic of one method.

    Args:
        name: The method's name.
        selector: Its selector, or None for a baseline.
        sample: Its results.
        references: The baselines' results by name, including "random" and "oracle".
        gaps: The distances from the oracle's value at which to count rounds.

    Returns:
        The method's entry in the comparison.
    """
    trials = sample.trials
    curve = None if trials.curves is None else trials.curves.mean(axis=0)

    def count_rounds_to(reference: str, gap: float = 0.0) -> int | None:
        """Return the first round whose mean value is within `gap` of the baseline `reference`, or None."""
        if curve is None or reference not in references:
            return None
        reached = np.flatnonzero(curve >= references[reference].mean - gap - 1e-7)
        return int(reached[0]) + 1 if len(reached) else None

    value = _estimate_statistic(_get_values, sample)
    seed_values = sample.seeds.values if sample.seeds else np.array([value.mean])
    return MethodResult(
        name=name,
        mean=value.mean,
        ci95=value.ci95,
        trial_ci95=estimate_mean(trials.values).ci95 if sample.seeds and sample.paired else None,
        score=_estimate_score(sample, references["random"], references["oracle"]),
        values=trials.values,
        seed_values=seed_values,
        across_seeds=estimate_mean(seed_values),
        held_out=None
        if trials.held_out is None
        else _estimate_statistic(lambda results: results.held_out, sample),
        per_target=_estimate_statistic(lambda results: results.per_target, sample),
        curve=curve,
        curve_ci95=None if curve is None else _compute_interval(lambda results: results.curves, sample),
        curve_mean=None
        if curve is None
        else _estimate_statistic(lambda results: results.curves.mean(axis=1), sample),
        rounds_to_oracle={} if curve is None else {gap: count_rounds_to("oracle", gap) for gap in gaps},
        rounds_to_independent=count_rounds_to("independent"),
        rounds_to_multitask=count_rounds_to("multitask"),
        picks=trials.picks,
        strategies=selector.strategies if selector else (),
        strategy=trials.strategy,
        structure=trials.structure,
    )


def _get_values(results: TrialResults) -> np.ndarray:
    return results.values


def _estimate_statistic(statistic: Callable[..., np.ndarray], *samples: MethodSample) -> Estimate:
    """Return the mean over trials of `statistic`, a function of the `TrialResults` of paired `samples`."""
    width = _compute_interval(statistic, *samples)
    mean = statistic(*(sample.trials for sample in samples)).mean()
    return Estimate(float(mean), None if width is None else float(width))


def _compute_interval(statistic: Callable[..., np.ndarray], *samples: MethodSample) -> np.ndarray | None:
    """Return the 95% half-width for `_estimate_statistic`, or None with one seed or one trial."""
    first = samples[0]
    if first.seeds is None or len(first.trials.values) < 2:
        return None
    trials = statistic(*(sample.trials for sample in samples))
    if first.seeds is first.trials:
        return compute_half_width(trials)
    return compute_resampled_half_width(trials, statistic(*(sample.seeds for sample in samples)))


def _estimate_score(sample: MethodSample, random: MethodSample, oracle: MethodSample) -> Estimate | None:
    """Return (method - Random) / (Oracle - Random), or None if the denominator is within its noise."""
    gaps = [_estimate_statistic(lambda low, high: high.values - low.values, random, oracle)]
    # A gap that vanishes on held-out episodes is the oracle's selection bias.
    if random.trials.held_out is not None:
        gaps.append(_estimate_statistic(lambda low, high: high.held_out - low.held_out, random, oracle))
    if any(gap.mean <= max(gap.ci95 or 0, MIN_ORACLE_GAP) for gap in gaps):
        return None
    score = (sample.mean - random.mean) / gaps[0].mean

    def interpolate_baselines(low: TrialResults, high: TrialResults) -> np.ndarray:
        return low.values + score * (high.values - low.values)

    # The delta method for a ratio of means. On shared trials, variation common to all three cancels.
    if sample.paired:
        widths = [
            _compute_interval(
                lambda method, *baselines: method.values - interpolate_baselines(*baselines),
                sample,
                random,
                oracle,
            )
        ]
    else:
        widths = [
            _compute_interval(_get_values, sample),
            _compute_interval(interpolate_baselines, random, oracle),
        ]
    defined_widths = [float(width) for width in widths if width is not None]
    return Estimate(
        score,
        float(np.linalg.norm(defined_widths)) / gaps[0].mean if len(defined_widths) == len(widths) else None,
    )
