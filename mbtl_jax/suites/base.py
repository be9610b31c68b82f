"""`Suite`: an environment with its tasks, its training algorithm and its budget."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from mbtl_jax.envs.base import Environment
from mbtl_jax.errors import InputError, make_unknown_name_error
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.tasks.sets import Tasks, grid
from mbtl_jax.training.algorithm import Algorithm
from mbtl_jax.training.evaluation import check_episode_count
from mbtl_jax.training.ppo.algorithm import PPO

SUITE_SETTINGS = ("budget", "seeds", "episodes", "held_out", "show_context")
_AXIS_PREFIX = "axis "  # Each axis of a grid is a separate setting, under this prefix.


@dataclass(frozen=True, eq=False, repr=False)
class Suite:
    """The definition of a problem for `run` and `matrix`.

    A setting that `mbtl.suite`, `with_settings` or `dataclasses.replace` changes is an override, which no
    profile replaces. A copy with other `quick` or `reduced` settings is a new declaration without overrides.

    Attributes:
        name: The label in tables and files.
        env: The environment.
        axes: The axes of a grid of tasks, or any `Tasks`.
        ppo: The settings of the built-in algorithm.
        budget: K, the number of training runs.
        seeds: The number of policies for each task of a matrix.
        episodes: The validation episodes for each matrix entry, which selectors observe.
        held_out: Further episodes for each entry that influence no choice; 0 if episodes are deterministic.
        show_context: Whether specialists observe their scaled context.
        quick: The settings that differ in the quick profile, by name.
        profile: The profile that has been applied.
        algorithm: A custom algorithm, which replaces `ppo`.
        reduced: The settings that differ in the reduced profile, which keeps the full grid.
        declared_settings: The settings at declaration. Filled automatically.
        overrides: The names of the overridden settings. Filled automatically.
    """

    name: str
    env: Environment
    axes: Sequence[Axis] | Tasks
    ppo: PPO = field(default_factory=PPO)
    budget: int = 12
    seeds: int = 3
    episodes: int = 10
    held_out: int = 10
    show_context: bool = False
    quick: Mapping[str, Any] = field(default_factory=dict)
    profile: str = "full"
    _: KW_ONLY
    algorithm: Algorithm | None = None
    reduced: Mapping[str, Any] = field(default_factory=dict)
    declared_settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    overrides: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        """Validate the settings, and add those that differ from `declared_settings` to `overrides`."""
        for name, minimum in {"budget": 1, "seeds": 1, "episodes": 1, "held_out": 0}.items():
            if not isinstance(value := getattr(self, name), Integral) or value < minimum:
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value}")
        if not isinstance(self.training, Algorithm):
            raise InputError(f"a suite trains with a `mbtl.Algorithm`, not a {type(self.training).__name__}")
        if isinstance(self.algorithm, PPO):
            vars(self).update(ppo=self.algorithm, algorithm=None)
        vars(self).update(env=_add_integer_axes(self.env, self.tasks))
        self.env.check_axes(self.tasks.columns())
        check_episode_count(len(self.tasks), self.episodes + self.held_out)

        declared, settings = self.declared_settings, self._get_flat_settings()
        if declared.get("profiles") != (profiles := (self.quick, self.reduced)):
            vars(self).update(declared_settings=settings | {"profiles": profiles}, overrides=frozenset())
        else:  # `dataclasses.replace` does not report the fields that it sets, so a comparison finds them.
            names = (settings.keys() | declared.keys()) - self.overrides - {"profiles"}
            changed_names = {
                name for name in names if not _are_settings_equal(settings.get(name), declared.get(name))
            }
            vars(self).update(overrides=self.overrides | changed_names)

    def __repr__(self) -> str:
        names = "budget", "seeds", "episodes", "held_out", "show_context", "profile"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        algorithm = repr(self.ppo) if self.algorithm is None else f"{type(self.algorithm).__name__}(...)"
        return f"Suite({self.name!r}, {self.tasks!r}, {algorithm}, {settings})"

    @cached_property
    def tasks(self) -> Tasks:
        return self.axes if isinstance(self.axes, Tasks) else grid(*self.axes)

    @property
    def training(self) -> Algorithm:
        """The algorithm that trains each policy: `algorithm` if there is one, and otherwise `ppo`."""
        return self.algorithm or self.ppo

    @property
    def cut(self) -> dict[str, Any]:
        """The declared value of each setting that the reduced profile has lowered."""
        if self.profile != "reduced":
            return {}
        settings, declared = self._get_flat_settings(), self.declared_settings
        names = sorted(_flatten_settings(self.reduced).keys() & settings.keys() & declared.keys())
        return {name: declared[name] for name in names if declared[name] != settings[name]}

    def with_settings(self, **settings: Any) -> "Suite":
        """Return a copy with overrides.

        Args:
            settings: `budget`, `seeds`, `episodes`, `held_out`, `show_context`, `ppo`, `algorithm`, any field
                of the algorithm, or `axes`. An `Axis` replaces the one of its name, and `Tasks` replace all.

        Returns:
            The copy.
        """
        suite = self
        for name in {"ppo", "algorithm"} & settings.keys():
            suite = replace(suite, algorithm=settings.pop(name))  # `__post_init__` moves a PPO to `ppo`.
            suite = replace(suite, overrides=suite.overrides.union(get_algorithm_settings(suite.training)))
        known_names = ("axes", *SUITE_SETTINGS, "ppo", "algorithm", *get_algorithm_settings(suite.training))
        for name in settings.keys() - known_names:
            raise make_unknown_name_error("setting", name, known_names)
        return suite._replace_settings(_flatten_settings(settings))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Suite":
        """Return a copy in which each of `defaults` becomes an override, unless it already has one."""
        return self._replace_settings(
            {name: defaults[name] for name in defaults if name not in self.overrides}
        )

    def with_profile(self, profile: str) -> "Suite":
        """Return a copy with the settings of `profile`. Only a suite in the full profile changes."""
        if self.profile != "full" or profile == "full" or (profile == "reduced" and not self.reduced):
            return replace(self, overrides=self.overrides | {"profile"})
        defaults = _flatten_settings(getattr(self, profile))
        known_names = {"axes", *self.declared_settings, *self._get_flat_settings()}
        for name in defaults.keys() - known_names:
            if not name.startswith(_AXIS_PREFIX):
                raise make_unknown_name_error(
                    "setting", name, [*SUITE_SETTINGS, *get_algorithm_settings(self.training)]
                )
        # A set of `Tasks` cannot be combined with single axes, so either override excludes the other.
        overrides_axis = any(name.startswith(_AXIS_PREFIX) for name in self.overrides)
        if "axes" in self.overrides or ("axes" in defaults and overrides_axis):
            defaults = {
                name: value for name, value in defaults.items() if not isinstance(value, Axis | Tasks)
            }
        return replace(self.with_defaults(defaults), profile=profile)

    def _get_flat_settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("axes", *SUITE_SETTINGS, "profile")}
        return get_algorithm_settings(self.training) | _flatten_settings(settings)

    def _replace_settings(self, changes: Mapping[str, Any]) -> "Suite":
        """Return a copy with `changes`, a result of `_flatten_settings`, as overrides."""
        axes = [axis for name, axis in changes.items() if name.startswith(_AXIS_PREFIX)]
        names = (get_algorithm_settings(self.training).keys() & changes.keys()) - {"axes", *SUITE_SETTINGS}
        training: Any = replace(self.training, **{name: changes[name] for name in names})  # type: ignore[type-var]
        return replace(
            self,
            axes=changes.get("axes", self._merge_axes(axes) if axes else self.axes),
            overrides=self.overrides.union(changes),
            **{"algorithm" if self.algorithm else "ppo": training},
            **{name: changes[name] for name in SUITE_SETTINGS if name in changes},
        )

    def _merge_axes(self, new_axes: Sequence[Axis]) -> Sequence[Axis]:
        """Return `axes` with each of `new_axes` replacing the axis of its name, or appended."""
        if isinstance(self.axes, Tasks):
            raise InputError(f"the tasks of {self.name} are not a grid, so single axes cannot be replaced")
        axes = {axis.name: axis for axis in self.axes}
        for axis in new_axes:
            if not self.env.defaults and axis.name not in axes:
                raise make_unknown_name_error("axis", axis.name, axes)
            axes[axis.name] = axis
        return tuple(axes.values())


def get_algorithm_settings(algorithm: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `algorithm` by name."""
    if not is_dataclass(algorithm):
        raise InputError(f"an algorithm must be a dataclass, and {type(algorithm).__name__} is not")
    return {setting.name: getattr(algorithm, setting.name) for setting in fields(algorithm)}


@lru_cache(maxsize=64)
def derive_environment(env: Environment, **changes: Any) -> Environment:
    """Return `env` with `changes`, as the same object each time: compiled programs are cached by identity."""
    return replace(env, **changes)


def _add_integer_axes(env: Environment, tasks: Tasks) -> Environment:
    """Return `env` with the integer axes of `tasks` marked, except those whose default is a float."""
    names = [
        name
        for name in tasks.whole
        if name not in env.whole and not isinstance(env.defaults.get(name), float)
    ]
    if not names:
        return env
    evaluation = env.evaluation and _add_integer_axes(env.evaluation, tasks)
    return derive_environment(env, whole=(*env.whole, *names), evaluation=evaluation)


def _flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with `ppo` split into its fields, and a list of `axes` into one entry for each."""
    flat = dict(settings)
    if "ppo" in flat:
        flat = get_algorithm_settings(flat.pop("ppo")) | flat
    if not isinstance(flat.get("axes"), Tasks):
        axes = (Axis.parse(axis) if isinstance(axis, str) else axis for axis in flat.pop("axes", ()))
        flat |= {_AXIS_PREFIX + axis.name: axis for axis in axes}
    return flat


def _are_settings_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)  # A custom algorithm's setting can be an array.
