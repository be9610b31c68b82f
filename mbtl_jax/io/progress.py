"""Progress callbacks, and the estimate of the remaining time."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from threading import Lock

ProgressCallback = Callable[[str, float], None]  # takes a stage's name and its completed fraction
# The remaining time is estimated only from this many samples, and from this much relative progress.
MIN_SAMPLES, MIN_RELATIVE_GAIN = 5, 0.2


def ignore_progress(stage: str, fraction: float) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


def make_progress_counter(
    progress: ProgressCallback, stage: str, total: float, completed: float = 0
) -> Callable[[float], None]:
    """Create a thread-safe counter of completed work, and report its initial value.

    Args:
        progress: Receives `stage` and the completed fraction after each increment.
        stage: The name of the stage.
        total: The amount of work in the stage, in any unit.
        completed: The amount that is already complete.

    Returns:
        A function that adds an amount to the counter.
    """
    lock = Lock()

    def add_work(amount: float) -> None:
        nonlocal completed
        with lock:
            completed += amount
            progress(stage, min(completed / total, 1))

    add_work(0)
    return add_work


def split_progress(progress: ProgressCallback, stage: str, costs: Sequence[float]) -> list[ProgressCallback]:
    """Divide one stage into parts that report their progress independently.

    Args:
        progress: Receives `stage` and the mean of the parts' fractions, weighted by `costs`.
        stage: The name of the stage.
        costs: The relative amount of work in each part.

    Returns:
        A thread-safe callback for each part.
    """
    fractions, lock = [0.0] * len(costs), Lock()

    def report_part(index: int, _: str, fraction: float) -> None:
        with lock:
            fractions[index] = fraction
            progress(stage, min(math.sumprod(fractions, costs) / math.fsum(costs), 1))

    return [partial(report_part, index) for index in range(len(costs))]


def estimate_seconds_left(samples: Sequence[tuple[float, float]]) -> float | None:
    """Extrapolate the remaining time of a stage linearly.

    Only the second half of the elapsed time is used, since a stage begins with compilation and with the work
    that an earlier call saved.

    Args:
        samples: Pairs of (time in seconds, completed fraction), in chronological order.

    Returns:
        The remaining seconds, or None if the samples are too few or show too little progress.
    """
    (first_time, _), (last_time, last_fraction) = samples[0], samples[-1]
    start = bisect_left(samples, (first_time + last_time) / 2, key=itemgetter(0))
    start_time, start_fraction = samples[start]
    # A step that reports nothing, such as a compilation, leaves too little progress for a rate.
    min_gain = MIN_RELATIVE_GAIN * min(last_fraction, 1 - last_fraction)
    if len(samples) - start < MIN_SAMPLES or last_fraction - start_fraction <= min_gain:
        return None
    return (1 - last_fraction) * (last_time - start_time) / (last_fraction - start_fraction)
