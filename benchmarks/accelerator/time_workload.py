"""Time one workload with the fused kernels, on the plain path, or in the peer's code.

    python benchmarks/accelerator/time_workload.py WORKLOAD VARIANT [--profile]

Many of these processes can run at once. They compile concurrently under a shared file lock, and time their
calls under the exclusive lock, so nothing else uses the device or the host then. A CPU runs small sizes, as a
smoke test.
"""

import fcntl
import logging
import sys
from collections import Counter
from enum import StrEnum
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import jax
import numpy as np
import typer

import mbtl_jax as mbtl
from mbtl_jax.kernels import dispatch
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training import devices

sys.path.append(str(Path(__file__).parents[1] / "speed"))
import cartpole_benchmarks
from timing import Workload, time_call, warm_up_workload

LOCK_PATH = Path(gettempdir(), "mbtl_jax-timing.lock")
IS_CPU = devices.is_cpu_backend()
POLICY_COUNT, STEP_COUNT = (2, 2048) if IS_CPU else (1000, 500_000)
SUITE_UPDATE_COUNTS = {"walker": 200, "traffic": 20, "crop": 65}


class Variant(StrEnum):
    kernels = "kernels"
    plain = "plain"
    peer = "peer"


def prepare_workloads(name, variant):
    """Compile the benchmark or the suite `name`, and return its `Workload`s by title."""
    uses_peer = variant == Variant.peer
    if name == "ppo":
        workload = cartpole_benchmarks.prepare_training(POLICY_COUNT, STEP_COUNT, uses_peer)
        return {f"PPO, {POLICY_COUNT} policies x {STEP_COUNT:,} steps": workload}
    if name == "evaluation":
        with dispatch.kernels_enabled(True):  # so that all variants score the same policies
            policies = cartpole_benchmarks.train_evaluated_policies(POLICY_COUNT)
        workload = cartpole_benchmarks.prepare_evaluation(policies, 10, uses_peer)
        return {f"cross-evaluation, {POLICY_COUNT} x 1000 x 10 episodes": workload}
    if uses_peer:
        raise typer.BadParameter(f"the variant 'peer' exists for 'ppo' and 'evaluation', not for {name!r}")
    return prepare_suite_workloads(name)


def prepare_suite_workloads(name):
    """Return one chunk of the suite's matrix with fewer updates, its scoring, and the multi-task policies."""
    suite = mbtl.suite(name, "quick" if IS_CPU else "full")
    update_count = 1 if IS_CPU else SUITE_UPDATE_COUNTS[name]
    step_count = update_count * suite.ppo.steps_per_update
    experiment = Experiment(suite.with_settings(steps=step_count, checkpoints=1), 0)
    policy_count = experiment.compute_chunk_size(suite.seeds * len(suite.tasks))
    experiment.precompile_specialists(policy_count)
    experiment.precompile_generalists(suite.seeds)
    train = partial(experiment.train_specialists, *np.divmod(np.arange(policy_count), len(suite.tasks)))
    train_multitask = partial(experiment.train_generalists, np.arange(suite.seeds), range(suite.budget))
    result, setup_seconds = time_call(train)
    score = partial(experiment.evaluate_policies, result.policies)
    return {
        f"{name}, {policy_count} policies x {update_count} updates": Workload(
            train, compute_final_return, setup_seconds, has_run=True
        ),
        f"{name}, scoring those policies": warm_up_workload(score, lambda scores: (np.mean(scores), 0)),
        f"{name}, {suite.seeds} multi-task policies x {update_count} updates": warm_up_workload(
            train_multitask, compute_final_return
        ),
    }


def compute_final_return(result):
    """Return the mean training return over the last fifth of the learning curves, with no standard error."""
    returns = result.curves["return"]
    return np.nanmean(returns[:, -max(returns.shape[1] // 5, 1) :]), 0


def profile_call(run):
    """Return a line with the device time of `run()`, and the launches that take the most of it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level, options.enable_hlo_proto = 0, 0, False
    with TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            jax.block_until_ready(run())
        planes = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb")))).planes
    seconds = Counter()
    for line in (line for plane in planes for line in plane.lines if line.name.startswith("Stream")):
        for event in line.events:
            seconds[event.name] += event.duration_ns / 1e9
    largest = ", ".join(f"{name[:40]} {each:.3f}" for name, each in seconds.most_common(12))
    return f"device seconds {seconds.total():.3f}: {largest}"


def main(name: str, variant: Variant, profile: bool = False):
    dispatch.logger.addHandler(logging.StreamHandler(sys.stdout))
    dispatch.logger.setLevel(logging.INFO)
    with LOCK_PATH.open("w") as lock, dispatch.kernels_enabled(variant == Variant.kernels):
        fcntl.flock(lock, fcntl.LOCK_SH)
        workloads, seconds = time_call(prepare_workloads, name, variant)
        print(f"Compilation and first calls: {seconds:.0f} s", flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for title, workload in workloads.items():
            timing = workload.measure_call(variant)
            interval = f" ± {1.96 * timing.standard_error:.1f}" if timing.standard_error else ""
            print(
                f"- {title}: {timing.seconds:.3f} s, mean return {timing.quality:.5g}{interval}", flush=True
            )
            if profile:
                print(f"  {profile_call(workload.run)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
