"""Progress display: the remaining time of each stage, and progress bars for notebooks."""

import html
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Lock
from typing import Any

from mbtl_jax.io.progress import ProgressCallback, estimate_seconds_left, ignore_progress

REFRESH_INTERVAL_SECONDS = 0.5  # Jupyter drops output that exceeds its message rate limit.


class ProgressTracker:
    """The progress history of each stage, from which the remaining time is estimated."""

    def __init__(self) -> None:
        self._samples: dict[str, list[tuple[float, float]]] = {}  # (seconds, completed fraction)

    def record_progress(self, stage: str, fraction: float) -> None:
        """Record that `fraction` of `stage` is complete."""
        self._samples.setdefault(stage, []).append((time.monotonic(), fraction))

    def get_fractions(self) -> dict[str, float]:
        """Return the latest completed fraction of each stage."""
        return {stage: samples[-1][1] for stage, samples in self._samples.items()}

    def format_remaining_time(self, stage: str) -> str:
        """Return text such as "0:01:30 left", or "" if there is no estimate."""
        seconds = estimate_seconds_left(self._samples[stage])
        return f"{timedelta(seconds=math.ceil(seconds))} left" if seconds else ""

    def format_status(self, stage: str) -> str:
        """Return text such as "cartpole: 40%, 0:01:30 left"."""
        status = f"{stage}: {self.get_fractions()[stage]:.0%}"
        return ", ".join(filter(None, [status, self.format_remaining_time(stage)]))


@contextmanager
def resolve_progress(progress: ProgressCallback | None) -> Iterator[ProgressCallback]:
    """Yield `progress`. If it is None, yield progress bars in a notebook and a no-op callback elsewhere."""
    if progress is not None or not _is_notebook():
        yield ignore_progress if progress is None else progress
        return
    from IPython.display import display

    display_output: Any = display  # IPython's functions are untyped.
    tracker, lock, last_refresh_time = ProgressTracker(), Lock(), -math.inf
    # Created on the calling thread, which ties the output to the running cell. Worker threads only update it.
    handle = display_output(_make_mime_bundle(tracker), raw=True, display_id=True)

    def update_progress(stage: str, fraction: float) -> None:
        nonlocal last_refresh_time
        with lock:
            tracker.record_progress(stage, fraction)
            if time.monotonic() - last_refresh_time >= REFRESH_INTERVAL_SECONDS:
                last_refresh_time = time.monotonic()
                handle.update(_make_mime_bundle(tracker), raw=True)

    try:
        yield update_progress
    finally:
        with lock:
            handle.update(_make_mime_bundle(tracker), raw=True)


def _is_notebook() -> bool:
    """Return True inside an IPython kernel (Jupyter, Colab, VS Code), without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def _make_mime_bundle(tracker: ProgressTracker) -> dict[str, str]:
    """Return one progress bar per stage as HTML, with a plain-text fallback. No widget extension is used."""
    fractions = tracker.get_fractions()
    statuses = {stage: tracker.format_status(stage) for stage in fractions}
    bars = (
        f'<div><progress value="{fraction:.3f}" max="1"></progress> {html.escape(statuses[stage])}</div>'
        for stage, fraction in fractions.items()
    )
    return {"text/html": "".join(bars), "text/plain": "\n".join(statuses.values())}
