"""Run every benchmark against its peers, and write the table and the plot into docs/speed.md.

    python benchmarks/speed [BENCHMARK]... [--rejax PYTHON | --no-rejax]

Needs the `test` extra and an otherwise idle machine. The CPU and the accelerator have separate tables, and a
run replaces only that of its back end. The exit status is 1 if our quality is below a peer's in any
benchmark.
"""

import argparse
import re
from importlib.util import find_spec
from pathlib import Path

import cartpole_benchmarks
import jax
import selection_speed
import walker_speed
from matplotlib.figure import Figure
from timing import OUR_NAME, TABLE_HEADER, Benchmark, Timing

from mbtl_jax.training import devices

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
IS_CPU = devices.is_cpu_backend()
SECTION_NAME = "cpu" if IS_CPU else "accelerator"
PLOT_POLICY_COUNTS, PLOT_STEP_COUNT = ((1, 4, 16, 64), 50_000) if IS_CPU else ((1, 10, 100, 1000), 500_000)


def benchmark_physics():
    batch_size, timings = 128 if IS_CPU else 65_536, []
    for name, implementation in {"walker": OUR_NAME, "brax-walker2d": "Brax's walker2d (spring)"}.items():
        rate, compile_seconds = walker_speed.measure_jax_rate(walker_speed.ROBOTS[name], batch_size)
        timings.append(Timing(implementation, 1e6 / rate, compile_seconds))
    if find_spec("Box2D"):
        timings.append(Timing("Box2D", 1e6 / walker_speed.measure_box2d_rate()))
    return Benchmark(f"walker physics, 10^6 steps, batch {batch_size}", timings)


def plot_training_times(path):
    """Time PPO for each of `PLOT_POLICY_COUNTS`, and save the plot at `path`."""
    benchmarks = [
        cartpole_benchmarks.benchmark_training(None, count, PLOT_STEP_COUNT) for count in PLOT_POLICY_COUNTS
    ]
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for timings in zip(*(benchmark.timings for benchmark in benchmarks), strict=True):
        label = timings[0].implementation.replace("`", "")
        axes.loglog(PLOT_POLICY_COUNTS, [timing.seconds for timing in timings], "o-", label=label)
    title = f"PPO on CartPole, {PLOT_STEP_COUNT:,} steps each"
    axes.set(xlabel="policies", ylabel="seconds, without compilation", title=title)
    axes.set_xticks(PLOT_POLICY_COUNTS, map(str, PLOT_POLICY_COUNTS))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def update_docs(table_lines):
    """Replace this back end's section of docs/speed.md with `table_lines` and a new plot."""
    plot_name = f"speed-{SECTION_NAME}.png"
    plot_training_times(DOCS_DIRECTORY / plot_name)
    section = "\n".join([*table_lines, "", f"![Time against the number of policies]({plot_name})"])
    page = DOCS_DIRECTORY / "speed.md"
    pattern = re.compile(rf"(?<=<!-- {SECTION_NAME} -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda _: section, page.read_text("utf-8")), "utf-8")


def main():
    def benchmark_training():
        rejax_python = None if options.no_rejax else options.rejax or cartpole_benchmarks.install_rejax()
        return [cartpole_benchmarks.benchmark_training(rejax_python)]

    runners = {
        "ppo": benchmark_training,
        "evaluation": lambda: [cartpole_benchmarks.benchmark_evaluation()],
        "matrix": lambda: [cartpole_benchmarks.benchmark_matrix()],
        "quality": lambda: [cartpole_benchmarks.benchmark_time_to_target()],
        "physics": lambda: [benchmark_physics()],
        "selection": selection_speed.benchmark_selectors,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(runners), help="run only these, and keep the docs")
    parser.add_argument("--rejax", metavar="PYTHON", help="an interpreter with rejax; by default installed")
    parser.add_argument("--no-rejax", action="store_true")
    options = parser.parse_args()

    hardware = f"{devices.get_thread_count()} CPU cores" if IS_CPU else jax.devices()[0].device_kind
    lines, matches_quality = [f"Measured on {hardware} with jax {jax.__version__}.", "", *TABLE_HEADER], True
    print(*lines, sep="\n")
    for name in options.names or runners:
        for benchmark in runners[name]():
            print(*benchmark.format_rows(), sep="\n", flush=True)
            lines += benchmark.format_rows()
            matches_quality &= all(map(benchmark.matches_quality, benchmark.timings[1:]))
    if not options.names:
        update_docs(lines)
    raise SystemExit(not matches_quality)


if __name__ == "__main__":
    main()
