"""Options that several commands share. Each is declared once, alone or as a field of an option group."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mbtl_jax as mbtl
from mbtl_jax.cli import runtime
from mbtl_jax.errors import InputError
from mbtl_jax.training.ppo.settings import PPOSettings, StaticFloat

if TYPE_CHECKING:
    from mbtl_jax.io.task_tables import TaskTable
    from mbtl_jax.matrices.files import Matrix

Command = Callable[..., None]


def add_working_directory_to_path(suite: str | None) -> str | None:
    """Make a `module:attribute` suite importable from the working directory, as `python -m` would."""
    if suite and ":" in suite:
        sys.path.append(os.getcwd())
    return suite


SuiteName = Annotated[
    str,
    typer.Argument(
        metavar="SUITE",
        help="cartpole, pendulum, acrobot, mountaincar, walker, brax-walker2d, traffic, crop, or a custom"
        " suite as module:attribute.",
        callback=add_working_directory_to_path,
    ),
]
RunSuite = Annotated[
    str | None,
    typer.Option(
        help="The run's custom suite as module:attribute. Not needed if this user trained the run.",
        callback=add_working_directory_to_path,
    ),
]
Seed = Annotated[int, typer.Option(help="Random seed.")]
Profile = Annotated[
    str | None, typer.Option(help="quick, reduced or full. Default: full on an accelerator, else quick.")
]
Check = Annotated[
    bool, typer.Option("--check/--no-check", help="Validate a custom environment or custom axes first.")
]
Methods = Annotated[
    str | None,
    typer.Option(
        help="Comma-separated: independent, multitask, random, gp, m, mgp, adaptive, auto, oracle,"
        " m+random, gp+random."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Minimise = Annotated[
    bool, typer.Option("--minimise", "--minimize", help="Scores are costs: lower is better.")
]
ScoreColumn = Annotated[
    str | None, typer.Option(help="Name of the column of scores, if it is not detected automatically.")
]
Retries = Annotated[int, typer.Option(min=0, help="Number of times a failed task may be selected again.")]
MinGain = Annotated[
    float | None, typer.Option(help="Select no further task if the estimated gain in value is below this.")
]
BUDGET_HELP = "K, the number of policies to train."
AXIS_SYNTAX = "NAME=LO:HI:COUNT or NAME=A,B,C, with the suffix :log if logarithmic or :int if integer."
GridAxes = Annotated[
    list[str] | None, typer.Option(help=f"One axis of a task grid, instead of --contexts: {AXIS_SYNTAX}")
]


class OutputFormat(StrEnum):
    """The values of `--format`."""

    terminal = "terminal"
    markdown = "markdown"
    latex = "latex"
    csv = "csv"
    json = "json"


@dataclass(frozen=True)
class OptionGroup:
    """Base class of option groups. `expand_option_groups` turns each field into one option."""


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """The format in which results are printed."""

    format: Annotated[
        OutputFormat, typer.Option(help="Output format; --json is short for --format json.")
    ] = OutputFormat.terminal
    json: Json = False

    def get_format(self) -> OutputFormat:
        """Return the selected format. `--json` overrides `--format`."""
        return OutputFormat.json if self.json else self.format


def _make_file_option(help_text: str, *flags: str, metavar: str | None = None) -> Any:
    """Return a Typer option in the help panel of input files."""
    return typer.Option(*flags, help=help_text, metavar=metavar, rich_help_panel="Input files")


@dataclass(frozen=True)
class CsvOptions(OptionGroup):
    """The dialect of CSV input files."""

    separator: Annotated[
        str | None, _make_file_option("CSV delimiter, if it is ambiguous: a character, tab or space.")
    ] = None
    decimal: Annotated[str | None, _make_file_option("CSV decimal mark, if it is ambiguous: . or ,")] = None

    def get_dialect(self) -> dict[str, Any]:
        """Return the dialect as keyword arguments of the file readers."""
        return {"separator": self.separator, "decimal": self.decimal}


@dataclass(frozen=True)
class ContextFileOptions(CsvOptions):
    """A file of contexts and the types of its axes."""

    contexts: Annotated[Path | None, _make_file_option("File with one task per row: CSV, NPY or JSON.")] = (
        None
    )
    columns: Annotated[
        str | None, _make_file_option("Columns of --contexts that are axes, comma-separated. Default: all.")
    ] = None
    log: Annotated[list[str] | None, _make_file_option("A logarithmic axis.", metavar="COLUMN")] = None
    categories: Annotated[list[str] | None, _make_file_option("A categorical axis.", metavar="COLUMN")] = None

    def read_tasks(self) -> "TaskTable | None":
        """Read the `--contexts` file, or return None if there is none."""
        column_options = self._get_column_options()
        if self.contexts is not None:
            return mbtl.read_tasks(self.contexts, **column_options, **self.get_dialect())
        if flags := [f"--{name}" for name, value in column_options.items() if value]:
            raise InputError(f"{', '.join(flags)}: options that name columns require a --contexts file")
        return None

    def _get_column_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `mbtl.read_tasks` that name columns."""
        return {
            "columns": _split_names([self.columns]) if self.columns else None,
            "log": _split_names(self.log),
            "categories": _split_names(self.categories),
        }


@dataclass(frozen=True)
class WeightedFileOptions(ContextFileOptions):
    """A file of contexts with an optional column of task weights."""

    weights: Annotated[
        str | None, _make_file_option("Weight of each task in the mean score.", metavar="COLUMN")
    ] = None

    def _get_column_options(self) -> dict[str, Any]:
        return super()._get_column_options() | {"weights": self.weights}


@dataclass(frozen=True)
class TaskFileOptions(WeightedFileOptions):
    """A file of tasks to train on, with optional integer axes and candidate sources."""

    whole: Annotated[list[str] | None, _make_file_option("An integer axis.", metavar="COLUMN")] = None
    sources: Annotated[
        str | None, _make_file_option("Whether each task may be trained on: yes or no.", metavar="COLUMN")
    ] = None

    def _get_column_options(self) -> dict[str, Any]:
        return super()._get_column_options() | {"whole": _split_names(self.whole), "sources": self.sources}


@dataclass(frozen=True)
class MatrixFileOptions(ContextFileOptions):
    """How to read transfer matrices that were written by other programs."""

    grid: Annotated[
        str | None,
        _make_file_option("Levels per axis, for files without contexts; last axis fastest.", metavar="8,8,8"),
    ] = None
    column: ScoreColumn = None
    in_order: Annotated[
        bool, _make_file_option("Ignore the ids of square files and use the task order.", "--in-order")
    ] = False

    def read_matrices(self, files: Sequence[Path]) -> dict[str, "Matrix"]:
        """Read `files` and return the matrices by name."""
        tasks: Any = self.read_tasks()
        if self.grid:
            if tasks:
                raise InputError("--grid and --contexts are mutually exclusive")
            sizes = self.grid.split(",")
            if not all(size.strip().isdecimal() for size in sizes):
                raise InputError(
                    f"--grid takes the number of levels per axis, as in 8,8,8, not {self.grid!r}"
                )
            axes = (
                mbtl.Axis(f"axis{index}", 0, size - 1, size) for index, size in enumerate(map(int, sizes))
            )
            tasks = mbtl.grid(*axes)
        return mbtl.read_matrices(
            files, tasks, column=self.column, in_order=self.in_order, **self.get_dialect()
        )


def expand_option_groups(command: Command) -> Command:
    """Replace each parameter of `command` that is annotated with an `OptionGroup` by that group's options.

    The command receives an instance of the group, built from the parsed values.
    """
    groups: dict[str, type[OptionGroup]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    def call_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    return _set_signature(wraps(command)(call_command), parameters)


# Help panel -> setting name -> (type, help text)
_SUITE_OPTIONS: dict[str, dict[str, tuple[Any, str]]] = {
    "Suite (defaults depend on the suite)": {
        "axis": (list[str], f"Replace or add an axis: {AXIS_SYNTAX}"),
        "budget": (int, BUDGET_HELP),
        "seeds": (int, "Training seeds per task."),
        "episodes": (int, "Validation episodes per task, used for selection and assignment."),
        "held_out": (int, "Held-out episodes per task, used only for reporting."),
        "show_context": (bool, "Include the context in the observations of single-task policies."),
    },
    "PPO (defaults depend on the suite)": {
        setting.name: (float if setting.type is StaticFloat else setting.type, setting.metadata["help"])
        for setting in fields(PPOSettings)
    },
    "Hardware": {
        "distributed": (bool, "Run as one process of a SLURM job, an Open MPI job or a TPU pod."),
        "kernels": (bool, "Use the fused GPU kernels on an H100 or H200. Default: enabled."),
    },
}


def add_suite_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds one option per suite setting, except for `excluded_names`.

    The command's `**settings` receives the settings that the user set. The decorator itself applies the
    hardware options.
    """
    suite_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[value_type | None, typer.Option(help=help_text, rich_help_panel=panel)],
        )
        for panel, settings in _SUITE_OPTIONS.items()
        for name, (value_type, help_text) in settings.items()
        if name not in excluded_names
    ]

    def wrap_command(command: Command) -> Command:
        def call_command(**arguments: Any) -> None:
            settings = {parameter.name: arguments.pop(parameter.name) for parameter in suite_parameters}
            if settings.pop("distributed"):
                runtime.initialize_distributed()
            if settings.pop("kernels") is False:
                os.environ["MBTL_KERNELS"] = "0"
            settings["axes"] = settings.pop("axis") or None
            command(**arguments, **{name: value for name, value in settings.items() if value is not None})

        *parameters, _ = inspect.signature(command).parameters.values()  # The last is `**settings`.
        return _set_signature(wraps(command)(call_command), [*parameters, *suite_parameters])

    return wrap_command


def _set_signature(function: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Set the signature and the annotations that Typer reads. Typer passes all arguments by keyword."""
    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return function


def parse_methods(methods: str | None) -> list[str] | None:
    """Split the value of `--methods` into lowercase names."""
    return None if methods is None else _split_names([methods.lower()])


def _split_names(values: Sequence[str] | None) -> list[str]:
    """Flatten the values of a repeatable, comma-separated option."""
    return [name.strip() for value in values or () for name in value.split(",")]
