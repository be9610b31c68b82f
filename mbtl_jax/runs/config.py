"""`RunConfig`: the settings of one run, resolved once from the arguments, the suite and the stored run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.io import storage
from mbtl_jax.io.task_tables import TaskId, TaskTable
from mbtl_jax.portfolio.plans import Plan, has_contextual_generalist
from mbtl_jax.runs.holdout import remove_test_tasks, select_test_tasks
from mbtl_jax.runs.result import MANIFEST_FILE
from mbtl_jax.selection.base import Selector
from mbtl_jax.studies import initialization
from mbtl_jax.studies.event_log import EventLog
from mbtl_jax.studies.selector_state import Method, resolve_method
from mbtl_jax.suites import Suite
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.suites.settings import hash_contexts, prepare_suite, resolve_stored_settings
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.devices import is_cpu_backend

DEFAULT_METHOD = "auto"
CONTEXT_MODES = ("observed", "hidden")
ESTIMATOR_PERCENT = 5  # of the environment steps of a run in the hidden mode
DEFAULT_ESTIMATOR_STEPS = 2**16  # for an algorithm that does not declare `steps_per_update`
EXTENSIBLE_SETTINGS = ("budget", "episodes", "held_out")  # which `extend` may raise, besides adding tasks
MAX_ACCELERATOR_ROUNDS = 6  # of specialists under a plan
MAX_CONSECUTIVE_FAILURES = 5  # or the budget, if that is larger


@dataclass(frozen=True, eq=False)
class RunConfig:
    """Everything that `execute_run` needs. No field has a default left to resolve."""

    directory: Path
    suite: Suite  # with the profile, the stored settings and the overrides applied
    task_table: TaskTable
    method: Method
    context_mode: str
    test_table: TaskTable | None  # The test tasks. None of them is in `task_table`
    seed: int
    batch: int  # the minimum number of picks in a round
    retries: int
    min_gain: float | None
    extend: bool
    initial_tasks: Tasks  # before any extension; they set the scale of a policy's context input
    settings: Mapping[str, Any]  # as the manifest records them
    stored_manifest: Mapping[str, Any]  # empty for a new run

    def __post_init__(self) -> None:
        if self._reserved_update_count >= (update_count := self.suite.training.updates):
            raise InputError(
                "context_mode='hidden' moves updates from each policy to the context estimator, so the"
                f" algorithm must make at least 2; got updates={update_count}"
            )

    @cached_property
    def experiment(self) -> Experiment:
        """The experiment that trains the policies, without the updates reserved for the estimator."""
        suite, algorithm = self.suite, self.suite.training
        if self._reserved_update_count:
            update_count = algorithm.updates - self._reserved_update_count
            suite = suite.with_settings(algorithm=algorithm._with_update_count(update_count))
        has_added_tasks = len(self.initial_tasks) < len(suite.tasks)
        scale_tasks = self.initial_tasks if has_added_tasks else None
        return Experiment(suite, self.seed, scale_tasks, has_contextual_generalist(self.method.name))

    @property
    def estimator_step_count(self) -> int:
        """The environment steps of the hidden mode's context estimator."""
        if (steps_per_update := self.suite.training.steps_per_update) is None:
            return DEFAULT_ESTIMATOR_STEPS
        return self.suite.budget * self._reserved_update_count * steps_per_update

    @property
    def _reserved_update_count(self) -> int:
        """The updates deducted from each policy, so that both context modes use equal environment steps."""
        algorithm = self.suite.training
        is_estimate_used = self.context_mode == "hidden" and has_contextual_generalist(self.method.name)
        if not (is_estimate_used and algorithm.steps_per_update):
            return 0
        return math.ceil(algorithm.updates * ESTIMATOR_PERCENT / 100)

    @property
    def target_weights(self) -> np.ndarray:
        """[N] the weight of each target in the value."""
        table = self.task_table
        return np.ones(len(table.ids)) if table.weights is None else table.weights

    @property
    def generalist_weights(self) -> np.ndarray:
        """[N] `target_weights` on the allowed sources, or uniform on those if they all have weight 0."""
        if (allowed_mask := self.task_table.sources) is None:
            return self.target_weights
        return weights if (weights := self.target_weights * allowed_mask).any() else allowed_mask

    @property
    def screens_policies(self) -> bool:
        """Whether policies are screened first, and not scored on all episodes at once."""
        return isinstance(self.method, Plan) and self.method.trains_specialists

    @property
    def max_consecutive_failures(self) -> int:
        return max(self.suite.budget, MAX_CONSECUTIVE_FAILURES) * (1 + self.retries)

    @property
    def expected_stored_settings(self) -> Mapping[str, Any]:
        """What the manifest must hold: `settings`, except for the tasks and counts that `extend` raises."""
        if not self.extend:
            return self.settings
        settings, stored = self.settings, self.stored_manifest["settings"]
        return {
            **settings,
            **{name: stored.get(name) for name in ("tasks", "cut") if name in settings},
            **{name: min(settings[name], stored[name]) for name in EXTENSIBLE_SETTINGS},
        }


def resolve_run_config(
    suite: str | Suite,
    directory: str | Path,
    *,
    method: str | Selector | None = None,
    context_mode: str | None = None,
    test_tasks: Any = None,
    seed: int = 0,
    batch: int | None = None,
    tasks: TaskTable | Tasks | str | Path | None = None,
    weights: ArrayLike | None = None,
    sources: ArrayLike | Sequence[TaskId] | None = None,
    retries: int = 0,
    min_gain: float | None = None,
    extend: bool = False,
    profile: str = "full",
    checked: bool = True,
    **overrides: Any,
) -> RunConfig:
    """Validate the arguments of `mbtl.run` and combine them with the run in `directory`. Writes nothing."""
    directory, task_table = Path(directory), None if tasks is None else TaskTable.from_any(tasks)
    if task_table and "axes" in overrides:
        raise InputError("give the tasks either as `tasks` (--contexts) or by `axes` (--axis)")
    if context_mode not in (None, *CONTEXT_MODES):
        raise make_unknown_name_error("context_mode", context_mode, CONTEXT_MODES)
    if batch is not None and batch < 1:
        raise InputError(f"batch must be at least 1, not {batch}")
    if extend and not storage.path_exists(directory / MANIFEST_FILE):
        raise InputError(f"{directory} holds no run to extend")
    suite = prepare_suite(
        suite, profile, checked, overrides | ({"axes": task_table.tasks} if task_table else {})
    )
    task_table = initialization.override_task_options(
        task_table or TaskTable.from_any(suite.tasks), weights, sources
    )

    log = EventLog(directory)
    manifest = _read_stored_manifest(log)
    stored_settings, init_event = manifest.get("settings", {}), log.read_init_event() if manifest else {}
    test_table, test_settings = _resolve_test_tasks(task_table, test_tasks, manifest)
    if test_table:
        suite.env.check_axes(test_table.tasks.columns())
        task_table = remove_test_tasks(task_table, test_table.tasks)
        budget = suite.budget if "budget" in overrides else min(suite.budget, len(task_table.ids))
        suite = suite.with_settings(axes=task_table.tasks, budget=budget)
    if extend := extend and bool(manifest):
        stored_tasks = (
            initialization.load_task_table(log) if init_event else Tasks.from_dict(manifest["tasks"])
        )
        task_table = task_table.merge_with_previous(TaskTable.from_any(stored_tasks))
        suite = suite.with_settings(axes=task_table.tasks)
    resolved_method = resolve_method(
        method, stored_settings.get("method"), init_event.get("own_selector"), DEFAULT_METHOD
    )
    suite, settings = resolve_stored_settings(suite, manifest)
    initialization.validate_study_settings(task_table, suite.budget, resolved_method, seed)

    # An accelerator trains a batch in the time of one policy. A selector keeps its published sequence.
    is_batched = isinstance(resolved_method, Plan) and not is_cpu_backend()
    default_batch = math.ceil(suite.budget / MAX_ACCELERATOR_ROUNDS) if is_batched else 1
    batch = batch or stored_settings.get("batch", default_batch)
    del settings["seeds"]  # which only a matrix uses
    settings |= {"method": resolved_method.name, "seed": seed, "batch": batch} | test_settings
    stored_mode = stored_settings.get("context_mode", "observed")
    if "hidden" in (context_mode := context_mode or stored_mode, stored_mode):
        settings["context_mode"] = context_mode
    return RunConfig(
        directory=directory,
        suite=suite,
        task_table=task_table,
        method=resolved_method,
        context_mode=context_mode,
        test_table=test_table,
        seed=seed,
        batch=batch,
        retries=retries,
        min_gain=min_gain,
        extend=extend,
        initial_tasks=Tasks.from_dict(manifest.get("first_tasks", manifest["tasks"]))
        if manifest
        else suite.tasks,
        settings=settings,
        stored_manifest=manifest,
    )


def _resolve_test_tasks(
    table: TaskTable, request: Any, manifest: Mapping[str, Any]
) -> tuple[TaskTable | None, dict[str, Any]]:
    """Return the test tasks that `request` selects, or the stored ones, and the settings that record them."""
    stored = manifest.get("settings", {}).get("test_tasks")
    fraction = float(request) if isinstance(request, Real) else None
    # The same fraction of an extended suite would select tasks that the run has already trained on.
    if stored and (request is None or (fraction and fraction == stored["fraction"])):
        tasks, weights = Tasks.from_dict(manifest["test_tasks"]), stored["weights"]
        test_table = TaskTable(tasks, range(len(tasks)), None if weights is None else np.array(weights))
        # With other axes, the comparison with the manifest reports the difference.
        return test_table if tasks.names == table.tasks.names else None, {"test_tasks": stored}
    if request is None:
        return None, {}
    test_table = select_test_tasks(table, request)
    settings = {
        "fraction": fraction,
        "sha256": hash_contexts(test_table.tasks),
        "weights": test_table.weights,
    }
    return test_table, {"test_tasks": settings}


def _read_stored_manifest(log: EventLog) -> Mapping[str, Any]:
    """Return the manifest of `log.directory`, or `{}` if the run has no policy, row or `tell` event.

    The settings of such a run are overwritten, so that a corrected command can use the same directory.
    """
    manifest = storage.read_optional_json(log.directory / MANIFEST_FILE)
    has_results = manifest and (
        storage.list_files(log.directory, "*/task-*")
        or storage.list_files(log.directory, "policies/*.safetensors")
        or any(event["event"] == "tell" for event in log.read_events())
    )
    return manifest if has_results else {}
