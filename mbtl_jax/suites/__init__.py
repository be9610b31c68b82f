"""Suites, each an environment with its tasks and settings, and their lookup by name."""

from importlib import import_module
from pkgutil import resolve_name
from types import EllipsisType
from typing import Any

from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.suites.base import Suite
from mbtl_jax.training.devices import is_cpu_backend

# Imported on demand, so that using one suite loads no other simulator.
BUILT_IN = {
    "cartpole": "classic:cartpole",
    "pendulum": "classic:pendulum",
    "acrobot": "control:acrobot",
    "mountaincar": "control:mountaincar",
    "walker": "walker:walker",
    "traffic": "traffic:traffic",
    "crop": "crop:crop",
    "brax-walker2d": "brax:walker2d",
}
PROFILES = ("quick", "reduced", "full")


def resolve_profile(profile: str | None) -> str:
    """Validate and return `profile`. None means `full` on an accelerator and `quick` on a CPU."""
    if profile is not None and profile not in PROFILES:
        raise make_unknown_name_error("profile", profile, PROFILES)
    return profile or ("quick" if is_cpu_backend() else "full")


def suite(name: str | Suite, profile: str | EllipsisType | None = ..., **settings: Any) -> Suite:
    """Look up a suite, and apply a profile and overrides.

    Args:
        name: The name of a built-in suite, `module:attribute` for a custom one, or a `Suite`.
        profile: `full`, `reduced`, `quick`, or None to choose by the hardware. If omitted, the suite keeps
            its settings, and `matrix` may still choose a profile.
        settings: Overrides, as for `Suite.with_settings`. No profile replaces them, here or later.

    Returns:
        The suite.

    >>> len(suite("cartpole", "quick", axes=["length=0.5:1:2"]).tasks)
    50
    """
    result = name if isinstance(name, Suite) else load_suite(name)
    if profile is not ... and not (profile is None and "profile" in result.overrides):
        result = result.with_profile(resolve_profile(profile))
    return result.with_settings(**settings)


def load_suite(name: str) -> Suite:
    """Import the suite that `name` refers to: a built-in name, or `module:attribute`."""
    if name in BUILT_IN:
        return resolve_name(f"{__name__}.{BUILT_IN[name]}")
    module, _, attribute = name.partition(":")
    if not attribute.isidentifier() or not all(map(str.isidentifier, module.split("."))):
        raise make_unknown_name_error("suite", name, [*BUILT_IN, "or your own as module:attribute"])
    try:
        result = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot load suite {name!r}: {error}") from error
    if not isinstance(result, Suite):
        raise InputError(f"module {module!r} has no Suite named {attribute!r}")
    return result
