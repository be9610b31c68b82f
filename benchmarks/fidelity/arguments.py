"""Command-line parsing shared by the fidelity benchmarks."""

import argparse

import numpy as np

import mbtl_jax as mbtl


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help prints `description` with its line breaks."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parse_suite_arguments(
    parser: argparse.ArgumentParser, suite_name: str
) -> tuple[argparse.Namespace, mbtl.Suite, np.ndarray]:
    """Add `--profile` and `--sample` to `parser`, and parse the command line.

    Args:
        parser: A parser with the script's other options.
        suite_name: The built-in suite to load.

    Returns:
        The options, the suite at the requested profile, and the indices of the sampled tasks.
    """
    parser.add_argument("--profile", default="quick", help="the suite's profile (default: quick)")
    parser.add_argument("--sample", type=int, help="number of tasks to sample, with seed 0 (default: all)")
    options = parser.parse_args()
    if options.sample is not None and options.sample < 1:
        parser.error(f"--sample must be at least 1, got {options.sample}")
    suite = mbtl.suite(suite_name, options.profile)
    return options, suite, np.random.RandomState(0).permutation(len(suite.tasks))[: options.sample]
