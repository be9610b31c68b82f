"""Conversion of the contents of format 1 files to the current format. `docs/files.md` lists the changes."""

import json
import math
from typing import Any

import numpy as np


def migrate_json(content: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return a manifest, a study event or a result row of `format_version` in the current format."""
    if format_version > 1:
        return content
    if "row" in content and "settings" in content:
        return _migrate_result_row(content["row"], content["settings"])
    return _correct_bfloat16(content)


def migrate_arrays(arrays: dict[str, np.ndarray], format_version: int) -> dict[str, np.ndarray]:
    """Return the `arrays` of an .npz file of `format_version` in the current format."""
    if format_version > 1 or "made" not in arrays:
        return arrays
    return {**arrays, "made": np.array(json.dumps(_correct_bfloat16(json.loads(str(arrays["made"])))))}


def migrate_observation_statistics(statistics: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `statistics` such that a policy of `format_version` normalizes its inputs as in training."""
    if format_version > 1:
        return statistics
    # Format 1 treated these features as constant, so the weights expect them unscaled.
    is_constant = np.sqrt(statistics["variance"]) <= 1e-4 * np.abs(statistics["mean"]) + 1e-8
    return {**statistics, "variance": np.where(is_constant, 0, statistics["variance"])}


def _correct_bfloat16(metadata: dict[str, Any]) -> dict[str, Any]:
    """Clear the setting `bfloat16` of a CPU result. Format 1 stored the request, which a CPU ignored."""
    if metadata.get("device") == "cpu" and "bfloat16" in metadata.get("settings", {}):
        return {**metadata, "settings": {**metadata["settings"], "bfloat16": False}}
    return metadata


def _migrate_result_row(row: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that a format 1 row of a result table lacks, and convert its intervals."""
    stored, has_mixed_seeds = row["comparison"], row["table"] == "benchmarks"
    methods = stored["methods"]
    independent = methods.get("independent")
    comparison = {
        **stored,
        "methods": {name: _migrate_intervals(result, has_mixed_seeds) for name, result in methods.items()},
        "missing": 0,
        "source_count": stored["task_count"],
        "mean_diagonal": independent
        and stored["low"] + independent["mean"] * (stored["high"] - stored["low"]),
    }
    settings = _correct_bfloat16({"settings": settings, "device": row["made"].get("device")})["settings"]
    row = {**row, "comparison": comparison, "made": _correct_bfloat16(row["made"])}
    return {"settings": settings, "row": row}


def _migrate_intervals(result: dict[str, Any], has_mixed_seeds: bool) -> dict[str, Any]:
    """Convert one method's intervals over trials to intervals over training seeds.

    If the trials mixed seeds, only the interval of the final value can be recovered. The others become None.
    """
    if result["name"] == "multitask":
        return {**result, "trial_ci95": None}
    result = {**result, "trial_ci95": result["ci95"]}
    if has_mixed_seeds and result["ci95"] is not None:
        result |= {"ci95": math.hypot(result["ci95"], result["across_seeds"]["ci95"]), "curve_ci95": None}
        for name in ("score", "held_out", "per_target", "curve_mean"):
            result[name] = result[name] and {**result[name], "ci95": None}
    return result


# The defaults of the built-in suites in format 1, where they differ from today's.
_FORMAT1_DEFAULTS: dict[str, dict[str, Any]] = {
    "cartpole": {"steps": 500_000, "learning_rate": 3e-3, "checkpoints": 1, "checkpoint_episodes": 4},
    "walker": {"epochs": 4},
    "crop": {"learning_rate": 3e-3},
    "brax-walker2d": {"reset_interval": 32},
}


def get_format1_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of a manifest's `settings` that were defaults of its suite in format 1."""
    stored = settings | settings.get("environment", {})
    defaults = _FORMAT1_DEFAULTS.get(settings.get("suite", ""), {})
    return {name: value for name, value in defaults.items() if stored.get(name) == value}
