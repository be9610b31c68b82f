"""Run all measurements on an accelerator in order of priority, resuming over as many calls as it takes.

    python benchmarks/accelerator/measure.py --minutes 9 [--out DIRECTORY] [--only PREFIX]... [--rejax PYTHON]

The first stages run concurrently: agreement with the CPU, and each workload with and without the fused
kernels. Then come the full `reproduce` from an empty compilation cache, and the remaining benchmarks. The
script stops at the time limit, and the same command resumes from `DIRECTORY`, which holds `results.json`,
`results.md` and the files of `reproduce`. The exit status is 0 once every stage is done, 3 while some are
pending, and 1 if one failed.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import typer

from mbtl_jax.io import storage

SCRIPT_DIRECTORY = Path(__file__).parent
PENDING_EXIT_STATUS = 3
BENCHMARK_NAMES = ("physics", "selection", "quality", "matrix", "ppo")


def list_stage_groups(output_directory, rejax, profile):
    """Return groups of stages that run at once. A stage is a name and the arguments of a Python process."""
    variants = [
        *((name, variant) for name in ("ppo", "evaluation") for variant in ("kernels", "plain", "peer")),
        *((suite, variant) for suite in ("walker", "traffic", "crop") for variant in ("kernels", "plain")),
    ]
    workloads = {
        f"timing: {workload}, {variant}": [
            SCRIPT_DIRECTORY / "time_workload.py",
            workload,
            variant,
            *["--profile"] * (profile and variant == "kernels"),
        ]
        for workload, variant in variants
    }
    table = ["-m", "mbtl_jax", "reproduce", "--format", "markdown", "--out", output_directory / "table"]
    speed = [SCRIPT_DIRECTORY.parent / "speed", *(["--rejax", rejax] if rejax else ["--no-rejax"])]
    return [
        {"agreement": [SCRIPT_DIRECTORY / "agreement.py"], **workloads},
        {"table": table},
        *({f"benchmark: {name}": [*speed, name]} for name in BENCHMARK_NAMES),
    ]


def run_stages(groups, output_directory, seconds):
    """Run the unfinished stages of `groups` for at most `seconds`, and return the exit status."""
    deadline, results_path, lock = time.monotonic() + seconds, output_directory / "results.json", Lock()
    results = {name: {"status": "pending", "seconds": 0, "timeouts": 0} for group in groups for name in group}
    results |= storage.read_optional_json(results_path)

    def run_stage(name, arguments, is_first_group):
        result, start = results[name], time.monotonic()
        command = [sys.executable, *map(str, arguments)]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=deadline - start)
            text = process.stdout + process.stderr[-2000:] * bool(process.returncode)
            outcome = {"status": "failed" if process.returncode else "done", "text": text}
        except subprocess.TimeoutExpired as error:
            text = (error.stdout or b"") + (error.stderr or b"")[-2000:]
            outcome = {"text": text.decode(errors="replace"), "timeouts": result["timeouts"] + is_first_group}
        with lock:
            result |= outcome | {"seconds": result["seconds"] + time.monotonic() - start}
            storage.write_json(results_path, results)
            storage.write_file(output_directory / "results.md", format_results(results))

    pending = [{name: group[name] for name in group if results[name]["status"] != "done"} for group in groups]
    # A group that a whole call could not finish goes last, so that it does not starve the others.
    pending = sorted(
        filter(None, pending), key=lambda group: min(results[name]["timeouts"] for name in group)
    )
    for index, group in enumerate(pending):
        if time.monotonic() >= deadline:
            break
        print(*group, sep="; ", flush=True)
        with ThreadPoolExecutor(len(group)) as pool:
            list(pool.map(run_stage, group, group.values(), [index == 0] * len(group)))
    print(json.dumps({name: result["status"] for name, result in results.items()}, indent=1))
    statuses = {result["status"] for result in results.values()}
    return 1 if "failed" in statuses else PENDING_EXIT_STATUS if "pending" in statuses else 0


def format_results(results):
    sections = (
        f"## {name}: {result['status']}, {result['seconds']:.0f} s in total\n\n{result.get('text', '')}"
        for name, result in results.items()
        if result["seconds"]
    )
    return "\n".join(sections)


def main(
    minutes: float = 60,
    out: Path = SCRIPT_DIRECTORY / "measured",
    only: list[str] | None = None,
    rejax: str = "",
    profile: bool = False,
):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # The peers use one device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    groups = [
        {name: arguments for name, arguments in group.items() if name.startswith(tuple(only or [""]))}
        for group in list_stage_groups(out, rejax, profile)
    ]
    # Only `reproduce` uses a persistent compilation cache, which starts empty.
    with TemporaryDirectory() as cache_home:
        os.environ["XDG_CACHE_HOME"] = cache_home
        raise SystemExit(run_stages(groups, out, 60 * minutes))


if __name__ == "__main__":
    typer.run(main)
