"""`Run` and the layout of its directory: a study, plus a manifest and the built-in trainer's policies."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mbtl_jax import suites
from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.io.task_tables import format_source_id
from mbtl_jax.portfolio.plans import has_contextual_generalist
from mbtl_jax.runs.evaluation import Evaluation, load_evaluation
from mbtl_jax.runs.migration import write_format1_log
from mbtl_jax.studies.event_log import EventLog
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.studies.study import Study
from mbtl_jax.suites import Suite
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.suites.locations import load_recorded_suite
from mbtl_jax.suites.settings import describe_suite, restore_trained_suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, Source, decode_source, encode_source
from mbtl_jax.training.policy import Policy
from mbtl_jax.training.policy_files import load_policy

MANIFEST_FILE, TEST_FILE = "run.json", "test.npz"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Run(Portfolio):
    """A `Portfolio` whose policies are stored in the directory `folder`."""

    folder: Path
    context_scale_tasks: Tasks  # before any extension; they set the scale of a policy's context input
    identity: str  # a hash of the init event
    suite: Suite | None = None  # if the caller passed it
    test: Evaluation | None = None  # on the test contexts, if the run has any and has finished

    @property
    def context_mode(self) -> str:
        """Whether the deployed controller reads the context, "observed", or estimates it, "hidden"."""
        return self.metadata["settings"].get("context_mode", "observed")

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, folder={str(self.folder)!r})"

    def policy(self, source: int) -> Policy:
        """Load one policy.

        Args:
            source: An entry of `sources`.

        Returns:
            The policy, which acts greedily when called with an observation.
        """
        if source not in self.sources:
            raise InputError(f"task {source} was not trained; the sources are {self.sources.tolist()}")
        settings = self.metadata["settings"]
        has_custom_code = settings.get("algorithm") or settings.get("network")
        template = self.get_experiment(source).policy_template if has_custom_code else None
        return load_policy(self.folder / get_policy_path(decode_source(source)), template)

    def has_context_input(self, source: int) -> bool:
        """Return whether the policy of `source`, an entry of `sources`, observes the context."""
        settings = self.metadata["settings"]
        if isinstance(decode_source(source), Generalist):
            return has_contextual_generalist(settings["method"])
        return settings["show_context"]

    def get_experiment(self, source: int) -> Experiment:
        """Return the experiment that trained the policy of `source`, an entry of `sources`."""
        return self.experiment.for_source(decode_source(source))

    @cached_property
    def experiment(self) -> Experiment:
        """The run's suite on the run's tasks. A custom suite must be `suite`, or have a recorded location."""
        settings = self.metadata["settings"]
        suite = self.suite or load_recorded_suite(self.identity)
        is_known = suite is not None
        if not is_known and settings["suite"] not in suites.BUILT_IN:
            raise InputError(f"suite {settings['suite']!r} is not built in; pass it as module:attribute")
        suite = suites.suite(
            suite or settings["suite"], axes=self.tasks, show_context=settings["show_context"]
        )
        # A manifest has a program fingerprint only if the environment is not the built-in one.
        has_fingerprint = "program" in settings.get("environment", {})
        if not is_known and has_fingerprint and "program" not in describe_suite(suite)["environment"]:
            raise InputError(
                f"the environment of {self.folder} differs from the built-in {settings['suite']!r};"
                " pass the run's suite as `suite` (--suite module:attribute)"
            )
        suite = restore_trained_suite(suite, settings, self.folder)
        return Experiment(
            suite, settings["seed"], self.context_scale_tasks, has_contextual_generalist(settings["method"])
        )


def get_policy_path(source: Source) -> str:
    """Return the path of a policy file, relative to the run's directory."""
    return f"policies/{_format_file_stem(source)}.safetensors"


def get_state_path(source: Source) -> str:
    """Return the relative path of a generalist's train state, from which its next stage starts."""
    return f"states/{_format_file_stem(source)}.safetensors"


def is_run_directory(directory: str | Path) -> bool:
    return storage.path_exists(Path(directory) / MANIFEST_FILE)


def load_run(folder: str | Path, suite: str | Suite | None = None) -> Run:
    """Read a finished or unfinished run, without changing its files.

    Args:
        folder: The directory of the run.
        suite: The run's suite or its name. Needed to load policies with a custom network or algorithm.

    Returns:
        The policies that the run has completed.
    """
    directory = Path(folder)
    manifest = storage.read_json(directory / MANIFEST_FILE)
    if EventLog(directory).read_init_event():
        study = Study(directory)
        portfolio, identity = study.portfolio(), study.identity
    else:
        with TemporaryDirectory() as log_directory:
            write_format1_log(directory, manifest, EventLog(Path(log_directory)))
            portfolio, identity = Study(log_directory).portfolio(), ""
    initial_tasks = Tasks.from_dict(manifest.pop("first_tasks", manifest.pop("tasks")))
    manifest.pop("test_tasks", None)
    # A plan has no held-out scores before its final evaluation.
    held_out = portfolio.rows if portfolio.failed.all() else portfolio.held_out
    has_held_out = manifest["settings"]["held_out"] and held_out is not None
    fields: dict[str, Any] = portfolio.get_fields() | {
        "rows": portfolio.rows.astype(np.float32),
        "held_out": np.asarray(held_out, np.float32) if has_held_out else None,
        "metadata": manifest,
    }
    return Run(
        **fields,
        folder=directory,
        context_scale_tasks=initial_tasks,
        identity=identity,
        suite=None if suite is None else suites.suite(suite),
        test=load_evaluation(directory / TEST_FILE) if storage.path_exists(directory / TEST_FILE) else None,
    )


def write_picks_and_rows(directory: Path, portfolio: Portfolio, first_index: int = 0) -> None:
    """Write `picks.json`, and the row files of the policies from `first_index` on, for other programs."""
    storage.write_json(directory / "picks.json", {"picks": [asdict(pick) for pick in portfolio.picks]})
    tables = {"returns": portfolio.rows, "held_out": portfolio.held_out}
    for index, pick in enumerate(portfolio.picks[first_index:], first_index):
        rows = {name: table[index].astype(np.float32) for name, table in tables.items() if table is not None}
        storage.write_arrays(directory / f"rows/{_format_file_stem(decode_source(pick.task))}.npz", **rows)


def _format_file_stem(source: Source) -> str:
    return (
        str(format_source_id(None, encode_source(source)))
        if isinstance(source, Generalist)
        else f"task-{source}"
    )
