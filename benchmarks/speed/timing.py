"""Timing of one implementation of a benchmark, with compilation measured separately."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

OUR_NAME = "mbtl_jax"
MAX_CALL_COUNT, MIN_TOTAL_SECONDS = 5, 2.0  # A call is repeated until either is reached.
TABLE_HEADER = [
    "| benchmark | implementation | run time, s | compilation, s | time ratio | quality |",
    "|---|---|--:|--:|--:|--:|",
]


class Timing(NamedTuple):
    implementation: str
    seconds: float
    compile_seconds: float | None = None
    quality: float | None = None  # in the benchmark's own metric, where higher is better
    standard_error: float = 0  # of `quality`

    def format_quality(self):
        if self.quality is None:
            return ""
        interval = f" ± {1.96 * self.standard_error:.1f}" if self.standard_error else ""
        return f"{self.quality:.1f}{interval}"


class Benchmark(NamedTuple):
    title: str
    timings: list[Timing]  # ours first, and then the peers'
    tolerance: float = 0  # by which our quality may be below a peer's, beyond the 95% interval

    def matches_quality(self, peer):
        """Return whether our quality is at least that of the timing `peer`, or that was not measured."""
        our_timing = self.timings[0]
        margin = self.tolerance + 1.96 * math.hypot(our_timing.standard_error, peer.standard_error)
        return peer.quality is None or our_timing.quality >= peer.quality - margin

    def format_rows(self):
        """Yield one Markdown row under `TABLE_HEADER` for each implementation."""
        for timing in self.timings:
            cells = (
                self.title if timing is self.timings[0] else "",
                timing.implementation,
                f"{timing.seconds:.3g}",
                "" if timing.compile_seconds is None else f"{timing.compile_seconds:.1f}",
                f"{timing.seconds / self.timings[0].seconds:.1f}",
                timing.format_quality() + ("" if self.matches_quality(timing) else ", ABOVE OURS"),
            )
            yield f"| {' | '.join(cells)} |"


class Workload(NamedTuple):
    """A call whose programs are already compiled."""

    run: Callable[[], Any]
    compute_quality: Callable[[Any], tuple[float, float]]  # of the result of `run`, with its standard error
    setup_seconds: float
    has_run: bool  # whether `setup_seconds` includes one call of `run`

    def measure_call(self, implementation):
        """Return the `Timing` of the median call of `run`. Only a short call is repeated."""
        durations = []
        while len(durations) < MAX_CALL_COUNT and sum(durations) < MIN_TOTAL_SECONDS:
            result, seconds = time_call(self.run)
            durations.append(seconds)
        seconds = statistics.median(durations)
        compile_seconds = max(self.setup_seconds - seconds, 0) if self.has_run else self.setup_seconds
        return Timing(implementation, seconds, compile_seconds, *self.compute_quality(result))


def warm_up_workload(run, compute_quality):
    """Return the `Workload` of `run` after one call, which compiles its programs."""
    return Workload(run, compute_quality, time_call(run)[1], has_run=True)


def compile_workload(function, arguments, compute_quality):
    """Return the `Workload` of the jittable `function(*arguments)`, compiled without being run."""
    compiled, seconds = time_call(lambda: jax.jit(function).lower(*arguments).compile())
    return Workload(partial(compiled, *arguments), compute_quality, seconds, has_run=False)


def time_call(function, *arguments, clock=time.perf_counter):
    """Return `function(*arguments)`, and the seconds on `clock` until its arrays are ready."""
    start = clock()
    result = jax.block_until_ready(function(*arguments))
    return result, clock() - start


def time_computation(function, *arguments):
    """Like `time_call`, in CPU seconds on a CPU and in wall seconds on an accelerator."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    return time_call(function, *arguments, clock=clock)
