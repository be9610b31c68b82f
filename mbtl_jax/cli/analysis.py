"""The commands that print result tables: `compare`, `detect` and `reproduce`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mbtl_jax as mbtl
from mbtl_jax.cli import display, options
from mbtl_jax.cli.options import OutputFormat
from mbtl_jax.errors import InputError

if TYPE_CHECKING:
    from mbtl_jax.report.results import Results

MatrixFiles = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="An .npz, a long-format CSV, or one square .npy or CSV per seed (or a directory of .npy).",
    ),
]


@options.expand_option_groups
def compare_methods(
    files: MatrixFiles,
    *,
    budget: Annotated[int | None, typer.Option(help="K. Default: the budget stored in each file.")] = None,
    methods: options.Methods = None,
    trials: Annotated[
        int, typer.Option(help="Number of resampled matrices; each row comes from a random training seed.")
    ] = 100,
    seed: options.Seed = 0,
    gap: Annotated[
        list[float] | None,
        typer.Option(help="Count the rounds until a method is within this gap of the oracle's value."),
    ] = None,
    scored_only: Annotated[
        bool,
        typer.Option(
            "--scored-only", help="Exclude sources without scores, which otherwise count as failed."
        ),
    ] = False,
    minimise: options.Minimise = False,
    out: Annotated[Path | None, typer.Option(help="Output directory for tables, figures and report.")] = None,
    output_options: options.OutputOptions,
    file_options: options.MatrixFileOptions,
) -> None:
    """Compare selection methods on transfer matrices and print the results table."""
    matrices = file_options.read_matrices(files)
    with display.show_progress() as progress:
        results = mbtl.compare(
            matrices,
            budget=budget,
            methods=options.parse_methods(methods),
            trials=trials,
            seed=seed,
            gaps=gap,
            scored_only=scored_only,
            minimise=minimise,
            out=out,
            progress=progress,
        )
    _print_results(results, output_options.get_format(), out)


@options.expand_option_groups
def detect_structure(
    files: MatrixFiles,
    *,
    out: Annotated[
        Path | None, typer.Option(help="Output directory for heatmaps and report. Default: runs/detect-*.")
    ] = None,
    minimise: options.Minimise = False,
    file_options: options.MatrixFileOptions,
) -> None:
    """Decompose a matrix, or the rows of a run or a study, and test for Mountain structure."""
    from mbtl_jax.workflows.analysis import compute_digest, load_optional_portfolio

    portfolio = load_optional_portfolio(files[0]) if len(files) == 1 else None
    matrices: Any = {files[0].resolve().name: portfolio} if portfolio else file_options.read_matrices(files)
    if len(matrices) > 1:
        raise InputError(f"detect takes one matrix, but the files contain {len(matrices)}: {list(matrices)}")
    ((name, matrix),) = matrices.items()
    out = out or Path("runs", f"detect-{name}-{compute_digest(matrix)[:8]}" + "-costs" * minimise)
    diagnosis = mbtl.diagnose(matrix, name=name, minimise=minimise, out=out)
    display.print_tables(diagnosis.make_tables())
    print(diagnosis.format_summary())
    _print_report_path(out)


@options.add_suite_options()
@options.expand_option_groups
def reproduce_tables(
    *,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A suite, or a table such as synthetic-3d-noise5. Default: the paper's four benchmarks.",
        ),
    ] = None,
    profile: options.Profile = None,
    out: Annotated[
        Path | None, typer.Option(help="Output directory. Default: runs/reproduce-PROFILE.")
    ] = None,
    methods: options.Methods = None,
    trials: Annotated[int | None, typer.Option(help="Number of trials. Default: as in the paper.")] = None,
    seed: options.Seed = 0,
    output_options: options.OutputOptions,
    **settings: Any,
) -> None:
    """Reproduce the paper's tables: train, cross-evaluate and compare."""
    from mbtl_jax.suites import resolve_profile

    profile = resolve_profile(profile)
    out = out or Path("runs", f"reproduce-{profile}")
    with display.show_progress() as progress:
        results = mbtl.reproduce(
            out,
            only=only or (),
            profile=profile,
            methods=options.parse_methods(methods),
            trials=trials,
            seed=seed,
            progress=progress,
            **settings,
        )
    _print_results(results, output_options.get_format(), out)


def _print_results(results: "Results", output_format: OutputFormat, output_directory: Path | None) -> None:
    if output_format is OutputFormat.terminal:
        display.print_tables(results.make_tables(include_details=False))
    else:
        print(results.text(output_format), end="")
    if output_format in (OutputFormat.csv, OutputFormat.json):  # Records have no field for caveats.
        for caveat in results.list_caveats():
            display.print_message(caveat)
    if output_directory:
        _print_report_path(output_directory)


def _print_report_path(output_directory: Path) -> None:
    from mbtl_jax.report.document import REPORT_FILE

    display.print_message(f"Report: {output_directory / REPORT_FILE}")
