"""Executing a `RunConfig`: open the directory, run the study loop, and write the final assignment."""

import logging
import shutil
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

from mbtl_jax.io import hosts, storage
from mbtl_jax.io.progress import ProgressCallback, ignore_progress, make_progress_counter
from mbtl_jax.portfolio.plans import Plan
from mbtl_jax.runs.config import RunConfig
from mbtl_jax.runs.migration import migrate_format1_run
from mbtl_jax.runs.result import MANIFEST_FILE, TEST_FILE, Run, load_run, write_picks_and_rows
from mbtl_jax.runs.schedule import Schedule
from mbtl_jax.runs.screening import run_final_evaluation
from mbtl_jax.runs.trainer import OnMetrics, SuiteTrainer
from mbtl_jax.studies import initialization
from mbtl_jax.studies.event_log import ARRAY_DIRECTORY, EVENT_DIRECTORY, EventLog, StudyState
from mbtl_jax.studies.loop import Failure, FailureTracker, run_study_loop
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.studies.study import Study
from mbtl_jax.tasks.sources import decode_source
from mbtl_jax.training import programs

logger = logging.getLogger(__name__)


@hosts.enable_distributed_io()
def execute_run(
    config: RunConfig,
    progress: ProgressCallback = ignore_progress,
    on_round: Callable[[Portfolio], None] | None = None,
    on_metrics: OnMetrics | None = None,
    on_finish: Callable[[Run], None] | None = None,
) -> Run:
    """Spend the budget of `config`, continuing from what its directory holds.

    `on_finish` receives the result while the directory is still locked. The other callbacks are `run`'s.
    """
    directory, suite = config.directory, config.suite
    task_sets = {"tasks": suite.tasks, "test_tasks": config.test_table.tasks if config.test_table else None}
    directory_lock = storage.lock_output_directory(
        directory / MANIFEST_FILE,
        config.expected_stored_settings,
        overwrite_manifest=not config.stored_manifest,
        wait=False,
        **{name: tasks.to_dict() for name, tasks in task_sets.items() if tasks},
    )
    with directory_lock, programs.record_kernels() as kernel_names:
        storage.remove_file(directory / TEST_FILE)  # It would not describe the policies that follow.
        study = _open_study(config)
        if not config.stored_manifest and (config.screens_policies or not isinstance(config.method, Plan)):
            config.experiment.precompile_specialists(1)
        state, stage = study.state, f"{suite.name}: training {suite.budget} policies"
        advance_progress = make_progress_counter(
            progress, stage, suite.budget, state.used_budget - len(state.pending)
        )
        trainer = SuiteTrainer(
            config.experiment, config.generalist_weights, directory, advance_progress, on_metrics
        )
        tracker = FailureTracker(
            config.max_consecutive_failures, config.retries, _list_trailing_failures(state)
        )
        reported_count = len(state.completed)

        def report_result() -> None:
            nonlocal reported_count
            _store_kernel_names(directory, kernel_names)
            # Neither a rescored policy nor a failure that will be retried adds a row.
            if reported_count < (reported_count := len(state.completed)):
                write_picks_and_rows(directory, portfolio := study.build_portfolio({}), reported_count - 1)
                if on_round:
                    on_round(portfolio)

        rounds = Schedule(config, study, trainer, tracker).iterate_rounds()
        run_study_loop(study, rounds, trainer, tracker, report_result)
        if tracker.is_limit_reached:
            logger.warning(
                "The run stops before its budget after %d consecutive failures.", len(tracker.failures)
            )
        if config.screens_policies and state.get_events_by_status("told") and not state.assignment_digest:
            run_final_evaluation(config, study, trainer)
        advance_progress(suite.budget)
        study.save_assignment()
        _store_kernel_names(directory, kernel_names)
        write_picks_and_rows(directory, run := load_run(directory, suite))
        if on_finish and not run.failed.all():
            on_finish(run)
    return run


def _open_study(config: RunConfig) -> Study:
    """Create, migrate or extend the study in the locked directory, so that it matches `config`."""
    directory, manifest, method = config.directory, config.stored_manifest, config.method
    log = EventLog(directory, allows_other_files=True)
    if not manifest:
        hosts.call_on_primary_host(lambda: _remove_study_files(directory))
    elif not log.read_init_event():
        migrate_format1_run(directory, manifest)
    initialization.write_init_event(
        log,
        config.task_table,
        config.suite.budget,
        method,
        config.seed,
        minimise=False,
        extend=config.extend,
    )
    if config.expected_stored_settings != config.settings:
        stored_settings = {name: value for name, value in manifest["settings"].items() if name != "cut"}
        changes = {
            "settings": {**stored_settings, **config.settings},
            "tasks": config.suite.tasks.to_dict(),
            "first_tasks": config.initial_tasks.to_dict(),
        }
        storage.write_json(directory / MANIFEST_FILE, {**manifest, **changes})
    study = Study(directory, None if isinstance(method, Plan) else method)
    study.set_budget(config.suite.budget)
    return study


def _remove_study_files(directory: Path) -> None:
    for name in (EVENT_DIRECTORY, ARRAY_DIRECTORY):
        shutil.rmtree(directory / name, ignore_errors=True)
    (directory / initialization.TASKS_FILE).unlink(missing_ok=True)


def _list_trailing_failures(state: StudyState) -> list[Failure]:
    """Return the failures at the end of the log, so that a repeated command does not pass the limit."""
    outcomes = (event for event in reversed(state.events) if event["event"] in ("tell", "fail", "release"))
    failure_events = takewhile(lambda event: event["event"] == "fail", outcomes)
    return [Failure(decode_source(event["task"])) for event in failure_events]


def _store_kernel_names(directory: Path, names: set[str]) -> None:
    """Add the GPU kernels `names` to those in the manifest."""
    if not names:
        return
    manifest = storage.read_json(directory / MANIFEST_FILE)
    if not names <= (stored_names := set(manifest.get("kernels", ()))):
        storage.write_json(directory / MANIFEST_FILE, manifest | {"kernels": sorted(names | stored_names)})
