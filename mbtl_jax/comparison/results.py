"""The results of a comparison, and their JSON files. Values are scaled to the matrices' joint range.

The class and field names are part of the file format.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.intervals import Estimate
from mbtl_jax.io import storage


@dataclass(frozen=True, eq=False)
class MethodResult:
    """One method on one benchmark, over T trials of K rounds."""

    name: str
    mean: float  # V_K
    ci95: float | None  # for the expected V_K over training seeds; None with one seed
    trial_ci95: float | None  # the paper's interval, over trials, which ignores the sampling of seeds
    score: Estimate | None  # (method - Random) / (Oracle - Random); None if that gap is within noise
    values: np.ndarray  # [T] V_K in each trial
    seed_values: np.ndarray  # [seeds] V_K on each seed's unmixed matrix, averaged over ties
    across_seeds: Estimate  # their mean, with its t-interval
    held_out: Estimate | None  # policies assigned on the returns and scored on the held-out episodes
    per_target: Estimate  # with each target scaled by its range
    # The rest is None or empty for Independent and Multi-task, which have no rounds.
    curve: np.ndarray | None  # [K] V_1 .. V_K
    curve_ci95: np.ndarray | None  # [K]
    curve_mean: Estimate | None  # the mean of V_k over k
    rounds_to_oracle: dict[float, int | None]  # by gap: until V_k >= the oracle's V_K - gap, if ever
    rounds_to_independent: int | None
    rounds_to_multitask: int | None
    picks: np.ndarray | None  # [T, K]; None for Random, which is in closed form
    # For selectors only.
    strategies: tuple[str, ...]
    strategy: np.ndarray | None  # [T, K] index into `strategies` of the strategy that made each pick
    structure: np.ndarray | None  # [T, K] 1 for Mountain, 0 for none, -1 where detection did not run


@dataclass(frozen=True, eq=False)
class Comparison:
    """The results of all methods on one benchmark."""

    methods: dict[str, MethodResult]  # in the requested order
    budget: int
    trials: int
    seeds: int
    task_count: int
    low: float  # the return that scales to 0; for costs, the highest
    high: float  # the return that scales to 1
    gap: float  # Oracle - Random
    failed: int  # rows, over all seeds, with no finite return
    missing: int  # other non-finite entries, including held-out ones; all count as the worst return
    source_count: int  # the number of tasks that could be picked
    mean_diagonal: float | None  # over the finite entries, in the units of the returns


def aggregate_scores(comparisons: Iterable[Comparison]) -> dict[str, Estimate | None]:
    """Average each method's score over the comparisons that have scores.

    Args:
        comparisons: One comparison for each benchmark.

    Returns:
        The mean score by method. It is None for a method that is missing from a scored comparison, so that
        all means cover the same benchmarks. The interval treats the benchmarks as fixed and their errors as
        independent.
    """
    rows = list(comparisons)
    scores = [{name: result.score for name, result in row.methods.items() if result.score} for row in rows]
    scored_rows = [row for row in scores if row]

    def compute_mean_score(name: str) -> Estimate | None:
        if not scored_rows or any(name not in row for row in scored_rows):
            return None
        widths = [width for row in scored_rows if (width := row[name].ci95) is not None]
        ci95 = float(np.linalg.norm(widths)) / len(scored_rows) if len(widths) == len(scored_rows) else None
        return Estimate(float(np.mean([row[name].mean for row in scored_rows])), ci95)

    return {name: compute_mean_score(name) for row in rows for name in row.methods}


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a results table. Each has its own file, so that an interrupted table can resume."""

    table: str
    name: str
    comparison: Comparison
    made: Mapping[str, Any]  # the matrices' metadata; empty for synthetic and imported ones


_RECORD_TYPES: dict[str, Any] = {
    record_type.__name__: record_type for record_type in (Row, Comparison, MethodResult, Estimate)
}


def save_row(path: Path, row: Row, settings: Mapping[str, Any]) -> None:
    """Write `row` to `path` as JSON, with the `settings` that produced it."""
    storage.write_file(
        path,
        json.dumps(
            {"format": storage.FORMAT_VERSION, "settings": settings, "row": row}, default=_encode_tagged
        ),
    )


def load_row(path: Path, settings: Mapping[str, Any] | None = None) -> Row:
    """Read a file of `save_row`.

    Args:
        path: The file.
        settings: The expected settings. If the stored ones differ, `InputError` is raised.

    Returns:
        The stored row.
    """
    stored = storage.read_json(path)
    storage.check_settings_match(path, stored["settings"], settings or {})
    with storage.wrap_read_errors(path, "row of a table"):
        return json.loads(json.dumps(stored["row"]), object_hook=_decode_tagged)


def _encode_tagged(value: Any) -> Any:
    """Convert `value` to JSON types, tagging dataclasses and arrays for `_decode_tagged`."""
    if is_dataclass(value):
        return {"record": type(value).__name__, **vars(value)}
    content = storage.to_json_value(value)
    return {"array": content} if isinstance(value, np.ndarray) else content


def _decode_tagged(content: dict[str, Any]) -> Any:
    """Restore the dataclass or array that `content` encodes. Other dictionaries are returned unchanged."""
    if content.keys() == {"array"}:
        return np.array(content["array"])
    if "rounds_to_oracle" in content:  # JSON keys are strings.
        content["rounds_to_oracle"] = {
            float(key): value for key, value in content["rounds_to_oracle"].items()
        }
    return (
        _RECORD_TYPES[content.pop("record")](**content) if isinstance(content.get("record"), str) else content
    )
