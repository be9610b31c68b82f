"""The axes of a grid of tasks."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from mbtl_jax.errors import InputError

_SYNTAX = "NAME=LO:HI:COUNT or NAME=A,B,C, optionally followed by :log, :int or :categories"


@dataclass(frozen=True)
class Axis:
    """One dimension of a grid of tasks.

    The constructor makes an evenly spaced axis. `Axis.integers`, `Axis.listed` and `Axis.categories` make the
    other kinds.

    Attributes:
        name: The name of the environment's parameter.
        low: The first level.
        high: The last level.
        count: The number of levels.
        log: Whether the levels are spaced, and distances are measured, on a logarithmic scale.
        values: The levels, if they are not evenly spaced.
        whole: Whether the levels are integers.
        labels: The labels of a categorical axis, whose levels are their indices.
    """

    name: str
    low: float
    high: float
    count: int
    log: bool = False
    _: KW_ONLY
    values: tuple[float, ...] = ()
    whole: bool = False
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        actual = f"not low={self.low}, high={self.high}, count={self.count}"
        if not all(map(math.isfinite, (self.low, self.high, *self.values))) or self.count < 1:
            raise InputError(f"axis {self.name!r} needs finite levels and count >= 1, {actual}")
        if len({*self.values}) < len(self.values) or len({*self.labels}) < len(self.labels):
            raise InputError(f"axis {self.name!r} has a duplicate level: {list(self.values or self.labels)}")
        if (self.low == self.high) != (self.count == 1):
            raise InputError(f"axis {self.name!r} needs low == high exactly when count is 1, {actual}")
        if self.log and min(self.low, self.high) <= 0:
            raise InputError(f"logarithmic axis {self.name!r} needs positive levels, {actual}")

    @classmethod
    def listed(cls, name: str, values: Sequence[float], log: bool = False, whole: bool = False) -> "Axis":
        """Create an axis from explicit levels.

        Args:
            name: The name of the environment's parameter.
            values: The levels, in any order and at any spacing.
            log: Whether distances are measured on a logarithmic scale.
            whole: Whether the levels are integers.

        Returns:
            The axis.
        """
        levels = tuple(map(float, values))
        low, high = min(levels, default=0), max(levels, default=0)
        return cls(name, low, high, len(levels), log, values=levels, whole=whole)

    @classmethod
    def integers(
        cls, name: str, low: float, high: float, count: int | None = None, log: bool = False
    ) -> "Axis":
        """Create an integer axis.

        Args:
            name: The name of the environment's parameter.
            low: The first level.
            high: The last level.
            count: If given, this many evenly spaced levels are rounded. By default every integer is a level.
            log: Whether spacing and distances are on a logarithmic scale.

        Returns:
            The axis.
        """
        if low % 1 or high % 1:
            raise InputError(f"axis {name!r} needs integers for low and high, not {low:g} and {high:g}")
        if count is None:
            return cls(name, low, high, int(abs(high - low)) + 1, log, whole=True)
        return cls.listed(name, cls(name, low, high, count, log).levels.round().tolist(), log, whole=True)

    @classmethod
    def categories(cls, name: str, labels: Sequence[str]) -> "Axis":
        """Create an axis of unordered categories.

        Args:
            name: The name of the environment's parameter.
            labels: The categories. The environment receives the index of a label.

        Returns:
            The axis.
        """
        return cls(name, 0, len(labels) - 1, len(labels), whole=True, labels=tuple(map(str, labels)))

    @classmethod
    def parse(cls, text: str) -> "Axis":
        """Parse the syntax of the option `--axis`.

        Args:
            text: `NAME=LO:HI:COUNT` or `NAME=A,B,C`, followed by any of `:log`, `:int` and `:categories`.

        Returns:
            The axis.

        >>> Axis.parse("length=0.1:10:3:log").levels.tolist(), Axis.parse("road=ice,sand").labels
        ([0.1, 1.0, 10.0], ('ice', 'sand'))
        """
        name, _, spec = (part.strip() for part in text.partition("="))
        parts = [part.strip() for part in spec.split(":")]
        flags = {part for part in parts[1:] if part in ("log", "int", "categories")}
        parts, log = parts[: len(parts) - len(flags)], "log" in flags
        items = [item.strip() for item in parts[0].split(",")]
        if (
            len(parts) == 1
            and all(items)
            and ("categories" in flags or all(item[0].isalpha() for item in items))
        ):
            return cls.categories(name, items)
        try:
            numbers = [float(item) for item in (items if len(parts) == 1 else parts)]
        except ValueError:
            numbers = []
        if numbers and len(parts) == 1:
            return cls.listed(name, numbers, log, "int" in flags)
        if len(numbers) == 3 and numbers[2].is_integer():
            make_axis = cls.integers if "int" in flags else cls
            return make_axis(name, numbers[0], numbers[1], int(numbers[2]), log)
        if len(numbers) == 2 and flags == {"int"}:
            return cls.integers(name, numbers[0], numbers[1])
        raise InputError(f"axis {text!r} must have the form {_SYNTAX}")

    @property
    def levels(self) -> np.ndarray:
        """[count] the values of this axis, as float64."""
        if self.values:
            return np.array(self.values)
        if self.whole:
            return np.linspace(self.low, self.high, self.count).round()
        if self.log:
            return np.geomspace(self.low, self.high, self.count)
        return np.linspace(self.low, self.high, self.count)
