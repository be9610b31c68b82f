"""Compile the programs of the full `reproduce` and of `run` for H100s, without a GPU.

    pip install jax-cuda13-plugin==$JAX jax-cuda13-pjrt==$JAX nvidia-cuda-nvcc  # your jax's version
    python benchmarks/accelerator/compile_all.py [SUITE]... [--cards 1 --cards 4] [--only PART]...
    python benchmarks/accelerator/compile_all.py --wall-time

The workflows run as they would on those GPUs, but each large program is only compiled, and returns zeros.
That shows no run time, and nothing is autotuned. The exit status is 1 if a program takes too long to compile,
does not fit, is far from the memory that `sizing` estimates, or exceeds its entry in `UPDATE_LIMITS`.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Annotated
from unittest.mock import patch

import hlo
import jax
import numpy as np
import typer
from jax.experimental import topologies
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

import mbtl_jax as mbtl
from mbtl_jax import compilation
from mbtl_jax.comparison import selector_trials
from mbtl_jax.comparison.published import PAPER_ROWS
from mbtl_jax.envs import parallel
from mbtl_jax.envs.walker import episode
from mbtl_jax.kernels import dispatch
from mbtl_jax.matrices.builder import build_matrix
from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.driver import execute_run
from mbtl_jax.selection.base import Selector
from mbtl_jax.selection.registry import SELECTORS
from mbtl_jax.training import batches, cross_evaluation, devices, distributions, programs, sizing
from mbtl_jax.training.ppo import kernel_checks, kernel_ppo
from mbtl_jax.workflows import reproduction

sys.path.append(str(Path(__file__).parents[1] / "speed"))
import cartpole_benchmarks

AVAILABLE_BYTES = 0.75 * 84_942_979_072  # JAX's default fraction of an H100's memory
MAX_COMPILE_SECONDS = 60  # of CPU time, for one program
MIN_CHECKED_BYTES = 0.1e9  # below which the estimate of `sizing` is not checked
# The launches and bytes of one update on one GPU, with the fused kernels. The walker's include its resets.
UPDATE_LIMITS = {"PPO benchmark: train x 1000": (60, 2.5e9), "walker matrix: train x 768": (np.inf, 6e9)}
FULLY_SUPPORTED_SUITES = ("cartpole", "walker")  # whose simulators must run inside the kernels
TABLE_HEADER = (
    "| program | GPUs | compilation, CPU s | GB per GPU | GB estimated | launches | GB moved | kernels |",
    "|---|--:|--:|--:|--:|--:|--:|---|",
)


class Part(StrEnum):
    kernels = "kernels"
    ppo = "ppo"
    simulator = "simulator"
    matrix = "matrix"
    compare = "compare"
    run = "run"


class KernelName(StrEnum):
    forward = "forward"
    update = "update"
    rollout = "rollout"
    episodes = "episodes"
    step = "step"


class Compiler:
    """A substitute for the GPUs, which compiles each program once and returns zeros as its results."""

    def __init__(self, device_count, prints_rows=True):
        config = Path(__file__).with_name("h100_sxm.txtpb").read_text()
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology=f"1x1x{device_count}"
        )
        self.gpus, self.prints_rows = topology.devices, prints_rows
        self.title, self.results, self.errors, self.reported_seconds = "", {}, [], 0
        self.locks, self.check_lock = defaultdict(Lock), Lock()

    def compile_program(self, name, function, static_arguments, arguments, gpus, estimated_bytes=None):
        """Compile the jitted `function` for `gpus` unless that is done, and return zeros as its result."""
        types = jax.eval_shape(lambda *arrays: arrays, *arguments)
        leaves, structure = jax.tree.flatten(types)
        key = function, static_arguments, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with self.locks[key]:
            if key not in self.results:
                # Arguments come from the host, so each GPU is given all of them.
                replicated = NamedSharding(Mesh(np.array(gpus), ("policies",)), PartitionSpec())
                types = jax.tree.map(lambda leaf: leaf.update(sharding=replicated), types)
                start = get_cpu_seconds() - self.reported_seconds  # Tracing may start a kernel's check.
                traced = function.trace(*static_arguments, *types)
                compiled = traced.lower().compile()
                if self.prints_rows:
                    kernel_names = dispatch.list_kernel_names(traced.jaxpr)
                    seconds = get_cpu_seconds() - self.reported_seconds - start
                    self.reported_seconds += seconds
                    self.report_program(name, len(gpus), seconds, compiled, kernel_names, estimated_bytes)
                    if not kernel_names:
                        traced.lower(lowering_platforms=("tpu",))
                self.results[key] = jax.tree.map(make_zeros, traced.out_info)
        return self.results[key]

    def report_program(self, name, device_count, seconds, compiled, kernel_names, estimated_bytes):
        """Print the program's row of the table, and add each limit that it exceeds to `errors`."""
        usage = compiled.memory_analysis()
        memory = usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes
        memory -= usage.alias_size_in_bytes
        loop = hlo.parse_program(compiled.as_text())
        if "train x" in name:  # One update, within the loop over the points of the learning curve.
            loop = loop.get_largest_inner_loop().get_largest_inner_loop()
        launch_count, moved_bytes = loop.compute_totals()
        name, estimate = f"{self.title}: {name}", f"{estimated_bytes / 1e9:.2f}" if estimated_bytes else ""
        print(
            f"| {name} | {device_count} | {seconds:.0f} | {memory / 1e9:.2f} | {estimate} | {launch_count} "
            f"| {moved_bytes / 1e9:.2f} | {', '.join(sorted(kernel_names))} |",
            flush=True,
        )

        if seconds > MAX_COMPILE_SECONDS:
            self.errors.append(
                f"{name} took {seconds:.0f} s to compile; the limit is {MAX_COMPILE_SECONDS} s"
            )
        if memory > (budget := devices.get_memory_budget()):
            self.errors.append(f"{name} needs {memory / 1e9:.1f} GB; the budget is {budget / 1e9:.1f} GB")
        # `sizing` estimates the plain path, to which a failed check falls back. Kernels may need less.
        is_checked = estimated_bytes and max(memory, estimated_bytes) > MIN_CHECKED_BYTES
        if is_checked and not 0.5 <= estimated_bytes / memory <= (np.inf if kernel_names else 2):
            self.errors.append(f"{name} needs {memory / 1e9:.2f} GB, but sizing estimates {estimate} GB")
        max_launches, max_bytes = UPDATE_LIMITS.get(name, (np.inf, np.inf))
        if dispatch.is_available() and (launch_count > max_launches or moved_bytes > max_bytes):
            self.errors.append(
                f"{name} has {launch_count} launches and moves {moved_bytes / 1e9:.1f} GB in an update; "
                f"the limits are {max_launches} and {max_bytes / 1e9:.1f} GB"
            )

    def run_program(self, function, axes, static_arguments, batch, *arguments):
        """Replace `programs.run_program` and `programs.precompile`."""
        name, count = function.__name__.strip("_"), len(jax.tree.leaves(batch)[0]) // len(self.gpus)
        env, estimated_bytes = static_arguments[0], None
        if function is batches._update_batch:
            name = "train"
            estimated_bytes = count * sizing.estimate_training_bytes(env, batch.algorithm, batch.task)
        elif function is cross_evaluation._evaluate_batch:
            name, (_, groups, env_count) = "evaluate", static_arguments
            policy_bytes = sizing.estimate_evaluation_bytes(env, batch, arguments[0], sum(groups), env_count)
            estimated_bytes = count * policy_bytes
        prefix = "multi-task " if isinstance(getattr(batch, "task", None), mbtl.Mixture) else ""
        jitted = programs.get_jitted_program(function, axes, static_arguments)
        return self.compile_program(
            f"{prefix}{name} x {count}",
            jitted,
            static_arguments,
            (batch, *arguments),
            self.gpus,
            estimated_bytes,
        )

    def run_trials(self, function, static, *arguments):
        """Replace a call of one of the programs of `selector_trials`."""
        name = function.__name__.strip("_") + (f" of `{static.name}`" if hasattr(static, "name") else "")
        return self.compile_program(name, get_jitted(function, 1), (static,), arguments, self.gpus[:1])

    def verify_kernel(self, name, kernel, reference, arguments, tolerance):
        """Replace `dispatch.verify_kernel`: a kernel passes its check if it compiles."""
        with self.check_lock if self.prints_rows else ExitStack():
            try:
                self.compile_program(f"check of {name}", get_jitted(kernel), (), arguments, self.gpus[:1])
            except dispatch.UnsupportedProgramError as error:
                print(f"The {name} kernel does not support {error}.", file=sys.stderr)
                return False
            if not self.prints_rows:  # The plain path's half of the check counts towards the wall time.
                with dispatch.kernels_enabled(False):
                    self.compile_program(
                        f"reference of {name}", get_jitted(reference), (), arguments, self.gpus[:1]
                    )
        return True

    @contextmanager
    def replace_devices(self):
        """Within this context the library sees `gpus` as its devices, and its programs come here."""
        replacements = [
            (jax, "default_backend", lambda: "gpu"),
            (jax, "device_count", lambda: len(self.gpus)),
            (dispatch, "has_supported_device", lambda: True),
            (dispatch, "verify_kernel", self.verify_kernel),
            (devices, "make_mesh", lambda: AbstractMesh((len(self.gpus),), ("policies",), (AxisType.Auto,))),
            (devices, "get_memory_budget", lambda: int(devices.MEMORY_FRACTION * AVAILABLE_BYTES)),
            (devices, "can_overlap_jobs", lambda: not self.prints_rows),  # A row times one program.
            (programs, "run_program", self.run_program),
            (programs, "precompile", self.run_program),
            (selector_trials, "_get_program", lambda function: partial(self.run_trials, function)),
            (compilation, "precompile", lambda function, *arguments: function(*arguments)),
        ]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield


def get_jitted(function, static_count=0):
    return compilation.get_jitted(function, tuple(range(static_count)), **compilation.get_compiler_options())


def make_zeros(leaf):
    """Return zeros that take no memory. A key, which only other programs read, remains an abstract type."""
    if devices.is_key(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)


def get_cpu_seconds():
    """Return the CPU seconds of this process and of its finished children, such as `ptxas`."""
    return sum(os.times()[:4])


def compile_kernel_checks(suite, kernel_names):
    """Compile the check of each of `kernel_names` for `suite`, and return the names of the unsupported."""
    env, axes = suite.env, suite.tasks.names
    feature_count = len(kernel_checks.infer_reset_types(env, axes).observation)
    shape, output_count = (
        kernel_ppo.get_network_shape(env.actions, feature_count),
        distributions.get_output_size(env.actions),
    )
    checks = {
        "forward": partial(kernel_checks.check_forward_kernel, shape, output_count),
        "update": partial(
            kernel_checks.check_update_kernel, env.actions, feature_count, suite.ppo.clip_value
        ),
        "rollout": partial(kernel_checks.check_rollout_kernel, env, axes),
        "episodes": partial(kernel_checks.check_episodes_kernel, env.evaluation or env, axes),
        **({"step": episode.check_step_kernel} if suite.name == "walker" else {}),
    }
    return [
        name for name, start_check in checks.items() if name in kernel_names and not start_check().result()
    ]


def compile_suite(compiler, suite, directory, parts, kernel_names, methods, generalists):
    """Compile the `parts` of `suite`. Only `matrix` and `run` depend on the number of GPUs."""
    tasks, mgp, has_one_gpu = suite.tasks, mbtl.selector("mgp"), len(compiler.gpus) == 1
    if Part.kernels in parts and has_one_gpu:
        compiler.title = suite.name
        unsupported_names = compile_kernel_checks(suite, kernel_names)
        if unsupported_names and suite.name in FULLY_SUPPORTED_SUITES:
            compiler.errors.append(f"{suite.name} is not supported by the kernels {unsupported_names}")
    if Part.ppo in parts and has_one_gpu and suite.name == "cartpole":
        compiler.title, (sampled_tasks, keys) = "PPO benchmark", cartpole_benchmarks.sample_tasks(1000)
        mbtl.train(suite.env, cartpole_benchmarks.PEER_SETTINGS, keys, sampled_tasks.columns())
    if Part.simulator in parts and has_one_gpu:
        compiler.title, keys = f"{suite.name} simulator", jax.random.split(jax.random.key(0), len(tasks))
        envs = jax.eval_shape(partial(parallel.reset, suite.env), keys, tasks.columns())
        actions = distributions.make_neutral_action(suite.env.actions, envs.active_mask.shape)
        arguments = keys, envs, actions, tasks.columns()
        compiler.compile_program(
            "one step", get_jitted(parallel.step, 1), (suite.env,), arguments, compiler.gpus
        )
    if Part.matrix in parts:
        compiler.title = f"{suite.name} matrix"
        build_matrix(suite, directory / "matrix.npz", multitask=generalists, generalists=generalists)
    if Part.compare in parts and has_one_gpu:
        compiler.title = f"{suite.name} compare"
        returns = np.zeros((suite.seeds, len(tasks), len(tasks)), np.float32)
        mbtl.compare_matrix(
            returns, tasks, budget=suite.budget, methods=[SELECTORS[name] for name in methods]
        )
    if Part.run in parts:
        compiler.title = f"{suite.name} run"
        execute_run(resolve_run_config(suite, directory / "run", method=mgp, budget=7, checked=False))
        if has_one_gpu:
            arguments = mgp.init(jax.random.key(0), tasks.coordinates, suite.budget), np.int32(-1), True
            compiler.compile_program("`mgp`", get_jitted(Selector._ask, 1), (mgp,), arguments, compiler.gpus)


def measure_wall_time(suite_names):
    """Print how long the full `reproduce` compiles, with its jobs and compilations running concurrently."""
    start, cpu_start, compiler = time.monotonic(), get_cpu_seconds(), Compiler(1, prints_rows=False)
    skip_report = patch.object(reproduction, "write_results_report")
    with compiler.replace_devices(), skip_report, TemporaryDirectory() as directory:
        mbtl.reproduce(directory, only=suite_names, profile="full")
    minutes, cpu_minutes = (time.monotonic() - start) / 60, (get_cpu_seconds() - cpu_start) / 60
    print(
        f"{len(compiler.results)} programs: {minutes:.1f} minutes on {devices.count_host_cores()} cores, "
        f"{cpu_minutes:.1f} CPU minutes"
    )


def main(
    suites: Annotated[list[str] | None, typer.Argument()] = None,
    device_counts: Annotated[list[int], typer.Option("--cards", help="The number of GPUs.")] = (1, 4),
    only: list[Part] = tuple(Part),
    kernel_names: Annotated[
        list[KernelName], typer.Option("--check", help="The kernels of the part `kernels`.")
    ] = tuple(KernelName),
    methods: Annotated[list[str] | None, typer.Option("--method")] = None,
    generalists: Annotated[bool, typer.Option(help="Include generalists and the multi-task policy.")] = True,
    kernels: bool = True,
    wall_time: Annotated[bool, typer.Option(help="Only time the whole of `reproduce`.")] = False,
):
    os.environ["MBTL_KERNELS"] = str(int(kernels))
    if wall_time:
        return measure_wall_time(suites or PAPER_ROWS)
    print(*TABLE_HEADER, sep="\n")
    errors, methods = [], methods or list(SELECTORS)
    for device_count in device_counts:
        compiler = Compiler(device_count)
        for suite in map(mbtl.suite, suites or PAPER_ROWS):
            with compiler.replace_devices(), TemporaryDirectory() as directory:
                compile_suite(compiler, suite, Path(directory), only, kernel_names, methods, generalists)
        errors += compiler.errors
    raise SystemExit("\n".join(errors) or 0)


if __name__ == "__main__":
    typer.run(main)
