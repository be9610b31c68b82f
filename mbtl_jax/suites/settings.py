"""Resolving a suite's settings for a run or a matrix, and describing them as JSON for its manifest.

In rising precedence: the suite's declaration, the defaults of stored work, the profile, and the overrides.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from types import FunctionType
from typing import Any

from mbtl_jax import compilation, suites
from mbtl_jax.envs.base import Environment
from mbtl_jax.envs.validation import check_environment
from mbtl_jax.io import migrations, storage
from mbtl_jax.selection.base import check_budget
from mbtl_jax.suites.base import SUITE_SETTINGS, Suite, derive_environment, get_algorithm_settings
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.programs import compute_fingerprint


def prepare_suite(
    name: str | Suite, profile: str | None, checked: bool, overrides: Mapping[str, Any]
) -> Suite:
    """Return the suite `name` with `profile` and `overrides` applied, validated for training.

    With `checked`, a custom environment or custom axes must also pass `check_environment`.
    """
    compilation.release_programs_near_limit()
    suite = suites.suite(name, profile, **overrides)
    if "budget" not in overrides:  # A default budget must not be the reason to reject a small task set.
        suite = suite.with_settings(budget=min(suite.budget, len(suite.tasks)))
    check_budget(suite.budget, len(suite.tasks))
    if checked and (name not in suites.BUILT_IN or "axes" in overrides):
        check_environment(suite.env, suite.tasks)
    return suite


def describe_suite(suite: Suite) -> dict[str, Any]:
    """Return every setting of `suite` that affects results, as JSON data."""
    tasks, env = suite.tasks, suite.env
    real_defaults = {name: value for name, value in env.defaults.items() if name not in env.whole}
    environment = {"horizon": env.horizon, "reset_interval": env.reset_interval, "defaults": real_defaults}
    # A change to a built-in environment raises its version. An edit to a custom one usually does not.
    if suite.name not in suites.BUILT_IN or not _is_same_simulator(env, suites.load_suite(suite.name).env):
        environment["program"] = compute_fingerprint(env, tasks.names)
    training = {
        name: storage.to_json_value(value, describe_object)
        for name, value in get_algorithm_settings(suite.training).items()
    }
    if suite.algorithm is None:
        training["bfloat16"] = suite.ppo.uses_bfloat16
    else:  # Nested, because the names of a custom algorithm's settings could collide with the others.
        training = {"algorithm": {"name": type(suite.algorithm).__name__, "settings": training}}
    return {
        "suite": suite.name,
        "suite_version": env.version,
        "environment": environment,
        "tasks": {"axes": tasks.names, "log": tasks.log, **tasks.axis_kinds, "sha256": hash_contexts(tasks)},
        "profile": suite.profile,
        **({"cut": suite.cut} if suite.cut else {}),
        **{name: getattr(suite, name) for name in SUITE_SETTINGS},
        **training,
    }


def resolve_stored_settings(suite: Suite, manifest: Mapping[str, Any]) -> tuple[Suite, dict[str, Any]]:
    """Return `suite` with the defaults of the work in `manifest`, and the settings that `manifest` must hold.

    A setting that is newer than the stored work takes its field's default, and need not be stored.
    """
    if not (stored := manifest.get("settings", {})):
        return suite, describe_suite(suite)
    stored_names = _get_stored_algorithm_settings(suite, stored).keys()
    new_defaults = {
        setting.name: setting.default
        for setting in fields(suite.training)  # type: ignore[arg-type]
        if setting.name not in stored_names and setting.default is not MISSING
    }
    defaults = new_defaults | migrations.get_format1_defaults(stored)
    if reset_interval := defaults.pop("reset_interval", None):
        suite = replace(suite, env=derive_environment(suite.env, reset_interval=reset_interval))
    suite = suite.with_defaults(defaults)
    if suite.algorithm is None and suite.ppo.bfloat16 is None and "bfloat16" in stored:
        suite = suite.with_settings(bfloat16=stored["bfloat16"])  # None would depend on the current hardware.

    settings, current_values = describe_suite(suite), get_algorithm_settings(suite.training)
    for name, default in new_defaults.items():
        if current_values[name] == default:
            del _get_stored_algorithm_settings(suite, settings)[name]
    # Format 1 included the names of helper functions in the fingerprint.
    stored_program = stored.get("environment", {}).get("program")
    if stored_program not in (None, settings["environment"].get("program")) and stored_program == (
        compute_fingerprint(suite.env, suite.tasks.names, with_names=True)
    ):
        settings["environment"]["program"] = stored_program
    if stored.get("algorithm") and not suite.algorithm:
        settings = {"algorithm": None, **settings}
    return suite, settings


def restore_trained_suite(suite: Suite, stored: Mapping[str, Any], directory: Path) -> Suite:
    """Return `suite` with the `stored` numeric and string settings. Its algorithm and network must match."""
    stored_values = _get_stored_algorithm_settings(suite, stored)
    scalar_settings = {
        name: stored_values[name]
        for name, value in get_algorithm_settings(suite.training).items()
        if name in stored_values and isinstance(value, str | Real)
    }
    suite = suite.with_settings(algorithm=replace(suite.training, **scalar_settings))  # type: ignore[type-var]
    settings = resolve_stored_settings(suite, {"settings": stored})[1]
    storage.check_settings_match(
        directory, stored, {name: settings.get(name) for name in ("algorithm", "network")}
    )
    return suite


def describe_object(value: Any, depth: int = 8) -> str:
    """Return text that distinguishes networks, optimisers and functions by name and by arguments."""
    value, parts = getattr(value, "__wrapped__", value), list[Any]()
    if isinstance(value, tuple | list):
        name, parts = type(value).__name__, list(value)
    elif isinstance(value, partial):
        name, parts = "partial", [value.func, *value.args, *value.keywords.items()]
    elif isinstance(value, FunctionType):
        name, parts = value.__name__, [cell.cell_contents for cell in value.__closure__ or ()]
    elif is_dataclass(value) and not isinstance(value, type):
        name = type(value).__name__
        parts = [item for item in get_algorithm_settings(value).items() if item[0] != "parent"]
    else:
        return re.sub(r" at 0x[0-9a-f]+", "", " ".join(repr(value).split()))
    return f"{name}({', '.join(describe_object(part, depth - 1) for part in parts if depth)})"


def _get_stored_algorithm_settings(suite: Suite, settings: Any) -> Any:
    """Return the part of `settings`, a result of `describe_suite`, that holds the algorithm's settings."""
    return settings.get("algorithm", {}).get("settings", {}) if suite.algorithm else settings


def _is_same_simulator(env: Environment, other: Environment) -> bool:
    """Return whether two environments are equal apart from `reset_interval`."""
    return {**vars(env), "reset_interval": 0} == {**vars(other), "reset_interval": 0}


def hash_contexts(tasks: Tasks) -> str:
    """Return the SHA-256 of the contexts of `tasks`."""
    # In float32, as the environment receives them: the last bits of a float64 grid differ between machines.
    return hashlib.sha256(tasks.contexts.astype("<f4").tobytes()).hexdigest()
