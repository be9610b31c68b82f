"""The command line: argument parsing and display. A command imports JAX only when it runs."""

import os
import sys

import typer

from mbtl_jax.cli import analysis, evaluation, runtime, study, training
from mbtl_jax.errors import InputError
from mbtl_jax.interrupts import preserve_interrupts

EXIT_OS_ERROR = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130  # Typer's exit status for KeyboardInterrupt

app = typer.Typer(
    help="Select source tasks, train their policies in batches, and transfer the policies zero-shot.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(training.train_portfolio)
app.command("evaluate")(evaluation.evaluate_runs)
app.command("matrix")(training.build_matrix)
app.command("compare")(analysis.compare_methods)
app.command("detect")(analysis.detect_structure)
app.command("reproduce")(analysis.reproduce_tables)
app.command("check")(training.check_suite)
app.command("watch")(training.animate_policy)
app.command("export")(training.export_controller)
app.add_typer(study.app, name="study")


def main(arguments: list[str] | None = None) -> int:
    """Run one command. Invalid input and file errors are printed as one line on standard error.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    runtime.enable_compilation_cache()
    # By default JAX preallocates 75% of the GPU's memory, which leaves too little for a second command.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with preserve_interrupts():
            exit_status = app(arguments or ["--help"], prog_name="mbtl", standalone_mode=False)
    except KeyboardInterrupt:
        exit_status = EXIT_INTERRUPTED
    except typer.TyperException as error:
        _print_error(error.format_message())
        return EXIT_INVALID_INPUT
    except InputError as error:
        _print_error(str(error))
        return EXIT_INVALID_INPUT
    except OSError as error:
        _print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return EXIT_OS_ERROR
    if exit_status == EXIT_INTERRUPTED:
        _print_error("interrupted; repeat the command to resume")
        os._exit(exit_status)  # Completed work is already on disk, so the worker threads are not joined.
    return exit_status or 0


def _print_error(message: str) -> None:
    print("mbtl:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
