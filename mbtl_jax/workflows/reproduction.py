"""`reproduce`: train the benchmarks, compare the methods, and write the paper's tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mbtl_jax import suites
from mbtl_jax.comparison.protocol import DEFAULT_METHODS, check_trials, precompile_selectors, resolve_methods
from mbtl_jax.comparison.published import PAPER_ROWS
from mbtl_jax.comparison.results import Row, load_row, save_row
from mbtl_jax.errors import make_unknown_name_error
from mbtl_jax.experiments.synthetic import BUDGET, METHODS, compare_row
from mbtl_jax.io import hosts, storage
from mbtl_jax.io.progress import ProgressCallback, ignore_progress, split_progress
from mbtl_jax.matrices import synthetic
from mbtl_jax.matrices.builder import build_matrix, read_matrix_metadata
from mbtl_jax.matrices.files import load_matrix
from mbtl_jax.report.labels import ABLATIONS
from mbtl_jax.report.matrices import write_results_report
from mbtl_jax.report.results import BENCHMARKS, Results
from mbtl_jax.selection.base import check_budget
from mbtl_jax.suites.settings import resolve_stored_settings
from mbtl_jax.training import devices
from mbtl_jax.workflows.analysis import compute_comparison_row

DEFAULT_TRIALS = 100
# Approximate costs in CartPole training steps, from the CPU times of the reduced profile.
_STEP_COSTS = {"traffic": 5, "crop": 5, "brax-walker2d": 20}
_EVALUATION_STEP_COST, _COMPARISON_COST = 1 / 12, 5e6


@dataclass(frozen=True)
class _RowJob:
    """The computation of one results row. It is skipped if `path` exists."""

    path: Path
    settings: dict[str, Any]  # stored with the row, and compared when the row is loaded
    compute_row: Callable[[ProgressCallback], Row]
    cost: float  # in CartPole training steps; weights the progress and orders overlapped jobs
    is_training: bool = False


@hosts.enable_distributed_io()
def reproduce(
    out: str | Path,
    *,
    only: Sequence[str] = (),
    profile: str | None = None,
    methods: Sequence[str] | None = None,
    trials: int | None = None,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> Results:
    """Train, cross-evaluate and compare, and write the tables, the figures and the report into `out`.

    Args:
        out: A new or empty directory, or that of a previous call. Completed work is reused, and the report
            contains every row in the directory.
        only: Names of suites and synthetic tables. Defaults to the paper's four benchmarks.
        profile: `full`, `reduced` or `quick`. Defaults to `full` on an accelerator, else `quick`. It does
            not affect the synthetic tables.
        methods: Defaults to the paper's methods and `adaptive`, plus the paper's ablations for suites.
        trials: Defaults to the paper's number of trials.
        seed: The seed of everything except the synthetic noise, which uses the paper's seeds.
        progress: Called with the name of a stage and its completed fraction.
        settings: Arguments of `Suite.with_settings`. Only `budget` affects the synthetic tables.

    Returns:
        The rows that `only` selects.
    """
    out = Path(out)
    requested = [only] if isinstance(only, str) else only or [BENCHMARKS]
    names = dict.fromkeys(
        name for entry in requested for name in (PAPER_ROWS if entry == BENCHMARKS else [entry])
    )
    check_trials(trials)
    jobs, profiles = [], set()
    for name in names:
        if name in synthetic.TABLES:
            jobs += _make_synthetic_jobs(out, name, methods, trials, seed, settings.get("budget"))
        elif name in suites.BUILT_IN:
            suite = suites.suite(name, profile, **settings)
            jobs.append(_make_suite_job(out, suite, methods, trials or DEFAULT_TRIALS, seed))
            profiles.add(suite.profile)
        else:
            valid_names = [*suites.BUILT_IN, BENCHMARKS, *synthetic.TABLES]
            raise make_unknown_name_error("suite or table", name, valid_names)

    # The lock is not held during computation, so several processes can add different rows to one directory.
    lock_directory = partial(storage.lock_output_directory, out / "reproduce.json", {}, wait=True)
    with lock_directory():
        rows = {job.path: load_row(job.path, job.settings) for job in jobs if storage.path_exists(job.path)}
    stage = ", ".join(names) + "".join(f" ({name})" for name in profiles)
    rows |= _run_row_jobs([job for job in jobs if job.path not in rows], progress, stage)
    with lock_directory():
        _write_combined_report(out)
    return Results([rows[job.path] for job in jobs])


def _run_row_jobs(jobs: Sequence[_RowJob], progress: ProgressCallback, stage: str) -> dict[Path, Row]:
    """Compute and save the rows of `jobs`, overlapping suites if the device allows. Return them by path."""
    rows: dict[Path, Row] = {}

    def run_sequentially(group: list[tuple[_RowJob, ProgressCallback]]) -> None:
        for job, callback in group:
            callback(stage, 0)
            rows[job.path] = job.compute_row(callback)
            save_row(job.path, rows[job.path], job.settings)

    queue = list(zip(jobs, split_progress(progress, stage, [job.cost for job in jobs]), strict=True))
    if devices.can_overlap_jobs():  # The longest suite compiles first, and runs while the others compile.
        queue.sort(key=lambda entry: -entry[0].cost)
    training_groups = [[(job, callback)] for job, callback in queue if job.is_training]
    synthetic_group = [(job, callback) for job, callback in queue if not job.is_training]
    with devices.divide_memory(len(training_groups)):
        devices.run_overlapped(
            [partial(run_sequentially, group) for group in (*training_groups, synthetic_group)]
        )
    return rows


def _write_combined_report(directory: Path) -> None:
    """Write the report of all rows in `directory`, including those of other calls."""
    names = [*suites.BUILT_IN, *synthetic.TABLES]
    row_paths = [path for name in names for path in storage.list_files(directory / "rows" / name, "*.json")]
    matrices = {path.stem: load_matrix(path) for path in storage.list_files(directory / "matrices", "*.npz")}
    write_results_report(directory, Results([load_row(path) for path in row_paths]), matrices)


def _make_suite_job(
    directory: Path, suite: suites.Suite, methods: Sequence[str] | None, trials: int, seed: int
) -> _RowJob:
    """Return the job that builds the matrix of `suite` and compares `methods` on it."""
    # `auto` is a default method only if the matrix has generalists. It is omitted from the stored settings,
    # so that a directory that was written without it can be resumed.
    all_defaults = [*DEFAULT_METHODS, *ABLATIONS]
    stored_defaults = [name for name in all_defaults if name != "auto"]
    stored_methods = list(resolve_methods(methods or stored_defaults, unavailable=()))
    check_budget(suite.budget, len(suite.tasks))
    matrix_path = directory / "matrices" / f"{suite.name}.npz"
    row_path = directory / "rows" / suite.name / "00.json"
    stored_metadata = storage.read_optional_json(row_path) or read_matrix_metadata(matrix_path)
    suite, settings = resolve_stored_settings(suite, stored_metadata)
    costs = [_estimate_matrix_cost(suite), _COMPARISON_COST]

    def compute_row(progress: ProgressCallback) -> Row:
        matrix_progress, comparison_progress = split_progress(progress, "", costs)
        if devices.can_overlap_jobs():
            precompile_selectors(suite.tasks, suite.seeds, suite.budget, stored_methods, trials)
        matrix = build_matrix(
            suite,
            matrix_path,
            seed=seed,
            progress=matrix_progress,
            multitask="multitask" in stored_methods,
            generalists=not methods or "auto" in stored_methods,
        )
        matrix_progress("", 1)
        row_methods = stored_methods if methods or matrix.generalists is None else all_defaults
        return compute_comparison_row(
            suite.name, matrix, comparison_progress, methods=row_methods, trials=trials, seed=seed
        )

    row_settings = {**settings, "methods": stored_methods, "trials": trials, "seed": seed}
    return _RowJob(row_path, row_settings, compute_row, sum(costs), is_training=True)


def _estimate_matrix_cost(suite: suites.Suite) -> float:
    """Return the approximate cost of building the matrix of `suite`, in CartPole training steps."""
    task_count = len(suite.tasks)
    training_steps = (task_count + 2 * suite.budget) * suite.ppo.steps
    evaluation_steps = task_count**2 * (suite.episodes + suite.held_out) * suite.env.horizon
    steps = training_steps + _EVALUATION_STEP_COST * evaluation_steps
    return suite.seeds * steps * _STEP_COSTS.get(suite.name, 1)


def _make_synthetic_jobs(
    directory: Path,
    table: str,
    methods: Sequence[str] | None,
    trials: int | None,
    seed: int,
    budget: int | None,
) -> list[_RowJob]:
    """Return one job per row of the synthetic `table`."""
    settings: dict[str, Any] = {
        "methods": list(resolve_methods(methods or METHODS, unavailable=("multitask", "auto"))),
        "trials": trials,
        "seed": seed,
        "budget": BUDGET if budget is None else budget,
    }

    def compute_row(name: str, progress: ProgressCallback) -> Row:
        return Row(table, name, compare_row(table, name, progress=partial(progress, table), **settings), {})

    row_directory = directory / "rows" / table
    return [
        _RowJob(row_directory / f"{index:02}.json", settings, partial(compute_row, name), _COMPARISON_COST)
        for index, name in enumerate(synthetic.get_table(table))
    ]
