"""`compare` and `diagnose`: analysis of stored transfer matrices."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.comparison.protocol import (
    DEFAULT_GAPS,
    check_sources,
    compare_matrix,
    list_unavailable_methods,
    resolve_methods,
)
from mbtl_jax.comparison.results import Row
from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.io.progress import ProgressCallback, ignore_progress, split_progress
from mbtl_jax.matrices.files import Matrix, count_stages, list_stage_runs
from mbtl_jax.matrices.importers import read_matrices
from mbtl_jax.report.document import write_report
from mbtl_jax.report.matrices import Diagnosis, write_results_report
from mbtl_jax.report.results import BENCHMARKS, Results
from mbtl_jax.runs.result import is_run_directory, load_run
from mbtl_jax.selection.base import Selector
from mbtl_jax.studies.event_log import EventLog
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.studies.study import Study


def compare(
    matrices: str | Path | Sequence[str | Path] | Mapping[str, Matrix],
    *,
    budget: int | None = None,
    methods: Sequence[str | Selector] | None = None,
    trials: int = 100,
    seed: int = 0,
    gaps: Sequence[float] | None = None,
    scored_only: bool = False,
    minimise: bool = False,
    out: str | Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Results:
    """Compare selection methods by replaying them on transfer matrices.

    Args:
        matrices: Files, whose stems name the rows, or matrices by name, as returned by `read_matrices`.
        budget: K. Defaults to the budget stored in each matrix.
        methods: Method names or selectors. Defaults to the paper's methods and `adaptive`.
        trials: The number of resampled matrices. Each row of one comes from a random training seed.
        seed: The seed of the trials.
        gaps: For each gap, count the rounds until a method is within it of the oracle's scaled value.
        scored_only: Exclude sources without any return. Otherwise an empty row is a failed policy, unless
            the matrix's `sources` exclude it, as they do for a long-format table.
        minimise: Whether the entries are costs.
        out: An output directory for the tables in every format, the figures and the report.
        progress: Called with the name of a stage and its completed fraction.

    Returns:
        The results table, with one row per matrix.
    """
    by_name = matrices if isinstance(matrices, Mapping) else read_matrices(matrices)
    if scored_only:
        by_name = {name: replace(matrix, sources=matrix.scored_mask) for name, matrix in by_name.items()}
    for name, matrix in by_name.items():  # Validate all matrices before the first, slow, comparison.
        if name == "aggregate":
            raise InputError("the row name 'aggregate' is reserved; rename the matrix")
        if budget is None and matrix.budget is None:
            raise InputError(f"{name} does not record a budget; specify budget (--budget)")
        check_sources(matrix.sources, _resolve_budget(matrix, budget), len(matrix.tasks))
        generalists = _get_generalist_rows(matrix, budget).get("generalists")
        resolve_methods(methods, unavailable=list_unavailable_methods(matrix.multitask, generalists))

    def compute_results() -> Results:
        compute_row = partial(
            compute_comparison_row,
            budget=budget,
            methods=methods,
            trials=trials,
            seed=seed,
            gaps=gaps or DEFAULT_GAPS,
            minimise=minimise,
        )
        costs = [len(matrix.tasks) * _resolve_budget(matrix, budget) for matrix in by_name.values()]
        callbacks = split_progress(progress, f"{', '.join(by_name)}: comparing methods", costs)
        jobs = zip(by_name.items(), callbacks, strict=True)
        return Results([compute_row(name, matrix, callback) for (name, matrix), callback in jobs])

    if out is None:
        return compute_results()
    settings = {
        "matrices": {name: compute_digest(matrix) for name, matrix in by_name.items()},
        "methods": methods and list(resolve_methods(methods, unavailable=())),
        "budget": budget,
        "trials": trials,
        "seed": seed,
        **_encode_flags(minimise=minimise, scored_only=scored_only),
    }
    with storage.lock_output_directory(Path(out) / "compare.json", settings):
        results = compute_results()
        write_results_report(Path(out), results, by_name)
    return results


def compute_comparison_row(
    name: str, matrix: Matrix, progress: ProgressCallback, budget: int | None = None, **options: Any
) -> Row:
    """Return the results row of one matrix. `options` are passed to `compare_matrix`."""
    comparison = compare_matrix(
        matrix.returns,
        matrix.tasks,
        budget=_resolve_budget(matrix, budget),
        sources=matrix.sources,
        held_out=matrix.held_out,
        multitask=matrix.multitask,
        multitask_held_out=matrix.multitask_held_out,
        **_get_generalist_rows(matrix, budget),
        progress=partial(progress, f"{name}: comparing methods"),
        **options,
    )
    return Row(BENCHMARKS, name, comparison, matrix.made)


def diagnose(
    matrix: str | Path | Matrix | Portfolio | Study,
    *,
    name: str | None = None,
    minimise: bool = False,
    out: str | Path | None = None,
) -> Diagnosis:
    """Decompose a transfer matrix and test it for Mountain structure.

    Args:
        matrix: A matrix or its file. For a run, a study or the directory of either, its rows are used.
        name: The name in titles. Defaults to the stem of the path.
        minimise: Whether the matrix's entries are costs. They are then negated before the analysis.
        out: An output directory for the heatmaps and the report.

    Returns:
        The decomposition as `.parts`, and the structure as `.verdict`.
    """
    if isinstance(matrix, str | Path):
        name = name or Path(matrix).resolve().stem
        matrix = load_optional_portfolio(matrix) or next(iter(read_matrices(matrix).values()))
    matrix = matrix.portfolio() if isinstance(matrix, Study) else matrix
    if isinstance(matrix, Portfolio):
        diagnosis = Diagnosis.from_portfolio(name or "portfolio", matrix)
    else:
        diagnosis = Diagnosis.from_matrix(name or "matrix", matrix, minimise)
    if out is not None:
        settings = {"matrix": {"sha256": compute_digest(matrix)}, **_encode_flags(minimise=minimise)}
        with storage.lock_output_directory(Path(out) / "detect.json", settings):
            write_report(Path(out), f"The structure of {diagnosis.name}", diagnosis.make_blocks())
    return diagnosis


def load_optional_portfolio(path: str | Path) -> Portfolio | None:
    """Return the portfolio of the run or study at `path`, or None if `path` is neither."""
    if not Path(path).is_dir():
        return None
    if is_run_directory(path):
        return load_run(path)
    return Study(path).portfolio() if EventLog(Path(path)).read_init_event() else None


def compute_digest(matrix: Matrix | Portfolio) -> str:
    """Return the SHA-256 hex digest of the scores and the task coordinates."""
    scores = matrix.returns if isinstance(matrix, Matrix) else matrix.rows
    digest = hashlib.sha256(np.ascontiguousarray(scores).data)
    digest.update(matrix.tasks.coordinates.tobytes())
    return digest.hexdigest()


def _encode_flags(**flags: bool) -> dict[str, bool | None]:
    """Map False to None, so that a disabled flag matches a manifest that does not have the key."""
    return {name: value or None for name, value in flags.items()}


def _resolve_budget(matrix: Matrix, budget: int | None) -> int:
    return (matrix.budget or 0) if budget is None else budget


def _get_generalist_rows(matrix: Matrix, budget: int | None) -> dict[str, Any]:
    """Return the generalist arguments of `compare_matrix`, or {} if `budget` has other stages."""
    list_runs = partial(list_stage_runs, stored_stage_count=count_stages(matrix.generalists))
    if not matrix.budget or list_runs(max(_resolve_budget(matrix, budget), 1)) != list_runs(matrix.budget):
        return {}
    return {"generalists": matrix.generalists, "generalists_held_out": matrix.generalists_held_out}
