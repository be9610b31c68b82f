"""Time the selectors against plain NumPy, and time live rounds on many tasks.

python benchmarks/speed/selection_speed.py replay            # one trial at N = 512, K = 50
python benchmarks/speed/selection_speed.py rounds 100000     # ask and tell, without a stored matrix
"""

import resource
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import typer
from commands import get_peak_gigabytes
from timing import OUR_NAME, TABLE_HEADER, Benchmark, Timing, time_computation

import mbtl_jax as mbtl
from mbtl_jax.experiments.synthetic import BUDGET
from mbtl_jax.matrices import synthetic
from mbtl_jax.report.labels import get_method_label

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "selection"))
import reference

IS_CPU = jax.default_backend() == "cpu"
# CPU seconds for one trial of the authors' released code, quoted from a run on another machine.
QUOTED_SECONDS = {"m": 4, "gp": 9, "mgp": 7}

app = typer.Typer()


def compile_trials(name: str, contexts: np.ndarray, matrices: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Compile the V_K of selector `name` on each of `matrices`: in sequence on a CPU, and else batched."""

    def compute_value(returns: jax.Array) -> jax.Array:
        return mbtl.replay(mbtl.selector(name), jax.random.key(0), contexts, returns, BUDGET).values[-1]

    compute_values = partial(jax.lax.map, compute_value) if IS_CPU else jax.vmap(compute_value)
    return jax.jit(compute_values).lower(matrices).compile()


def run_reference_trial(name: str, contexts: np.ndarray, returns: np.ndarray) -> tuple[float, float]:
    """Return the V_K of the NumPy reference of selector `name`, and its seconds."""
    rounds, seconds = time_computation(reference.select_tasks, name, contexts, returns, BUDGET)
    return returns[[each[-1] for each in rounds]].max(axis=0).mean(), seconds


def benchmark_selectors(trial_count: int = 3 if IS_CPU else 100, peer_count: int = 2) -> Iterator[Benchmark]:
    """Replay the 8 problems of the noise-5 table. NumPy runs one trial of the first `peer_count`."""
    problems = list(synthetic.get_table("synthetic-3d-noise5").values())
    contexts = problems[0].tasks.contexts
    matrices = jax.device_put(np.concatenate([problem.generate_returns(trial_count) for problem in problems]))
    peer_trials = slice(0, peer_count * trial_count, trial_count)
    for name, quoted_seconds in QUOTED_SECONDS.items():
        compiled, compile_seconds = time_computation(compile_trials, name, contexts, matrices)
        values, seconds = time_computation(compiled, matrices)
        peer_value, peer_seconds = np.mean(
            [run_reference_trial(name, contexts, each) for each in np.asarray(matrices[peer_trials])], axis=0
        )
        timings = [
            Timing(OUR_NAME, seconds / len(matrices), compile_seconds, float(values[peer_trials].mean())),
            Timing("plain NumPy", peer_seconds, quality=peer_value),
            Timing("the authors' code (quoted)", quoted_seconds),
        ]
        yield Benchmark(f"{get_method_label(name)}, one trial at N = 512, K = 50", timings, tolerance=1)


@app.command("replay")
def print_replay_times() -> None:
    """Print the selectors' rows of the table in docs/speed.md."""
    print(*TABLE_HEADER, *(row for each in benchmark_selectors() for row in each.format_rows()), sep="\n")


@app.command("rounds")
def print_round_times(tasks: int, axes: int = 3, budget: int = BUDGET) -> None:
    """Time live rounds on scattered tasks. Each row is generated only when its task is selected."""
    rng = np.random.default_rng(0)
    contexts = rng.random((tasks, axes))
    print("| selector | N | K | median round, s | slowest after the first, s | peak memory so far, GB |")
    print("|---|---|---|---|---|---|")
    for name in QUOTED_SECONDS:
        selector, round_seconds = mbtl.selector(name), []
        state = selector.init(jax.random.key(0), contexts, budget)
        for _ in range(budget):
            (task, state, _), ask_seconds = time_computation(selector.ask, state)
            source = contexts[int(task)]
            row = source.sum() - np.abs(contexts - source).sum(axis=1) + 0.05 * rng.normal(size=tasks)
            state, tell_seconds = time_computation(selector.tell, state, task, row)
            round_seconds.append(ask_seconds + tell_seconds)
        gigabytes = get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF))
        median, slowest = np.median(round_seconds), max(round_seconds[1:])
        print(f"| {name} | {tasks} | {budget} | {median:.3f} | {slowest:.3f} | {gigabytes:.1f} |")


if __name__ == "__main__":
    app()
