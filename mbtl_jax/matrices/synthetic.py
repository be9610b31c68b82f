"""The paper's synthetic benchmarks: transfer matrices with a known structure.

For source x and target y, with D = x - y and Z standard normal:

    J[x, y] = 500 + quality sum(x) + difficulty sum(y) - left_slopes . min(D, 0) - 3 sum(max(D, 0)) + noise Z
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mbtl_jax.errors import make_unknown_name_error
from mbtl_jax.matrices.files import make_block_slices
from mbtl_jax.tasks.axes import Axis
from mbtl_jax.tasks.sets import Tasks, grid

RIGHT_SLOPE = 3


@dataclass(frozen=True)
class SyntheticProblem:
    """One row of a published synthetic table, on an integer grid with one axis per left slope."""

    levels: int  # grid points per axis
    trials: int  # the published number of noise samples
    noise: float  # the standard deviation of the noise
    quality: float  # the slope of the policy quality f
    difficulty: float  # the slope of the task difficulty g
    left_slopes: tuple[int, ...]  # the slopes of the dissimilarity h where the source is below the target

    @property
    def is_mountain(self) -> bool:
        """Whether the true structure is Mountain: f is constant and h is a distance."""
        return self.quality == 0 and all(slope == -RIGHT_SLOPE for slope in self.left_slopes)

    @property
    def tasks(self) -> Tasks:
        """The grid of tasks, with axes named x1, x2, ..."""
        names = [f"x{axis + 1}" for axis in range(len(self.left_slopes))]
        return grid(*(Axis(name, 0, self.levels - 1, self.levels) for name in names))

    def generate_returns(self, trials: int | None = None) -> np.ndarray:
        """Generate the matrices with the authors' noise: trial t draws from `RandomState(t)`.

        Args:
            trials: The number of matrices. Defaults to `self.trials`.

        Returns:
            [trials, N, N] float32, source by target.
        """
        points = self.tasks.contexts.astype(int)
        returns = np.empty((self.trials if trials is None else trials, len(points), len(points)), np.float32)
        generators = [np.random.RandomState(trial) for trial in range(len(returns))]
        x, y = np.arange(self.levels)[:, None], np.arange(self.levels)[None]
        common_term = self.quality * x + self.difficulty * y - RIGHT_SLOPE * np.maximum(x - y, 0)
        # Each axis adds a [levels, N] term that depends only on the source's level and on the target.
        axis_terms = [
            (common_term - slope * np.minimum(x - y, 0))[:, points[:, axis]]
            for axis, slope in enumerate(self.left_slopes)
        ]
        for block in make_block_slices(len(points)):
            terms = [term[levels] for term, levels in zip(axis_terms, points[block].T, strict=True)]
            mean = 500 + np.sum(terms, axis=0)
            for matrix, generator in zip(returns, generators, strict=True):
                matrix[block] = mean + self.noise * generator.normal(size=mean.shape) if self.noise else mean
        return returns


def _make_table(
    levels: int,
    trials: int,
    noise: float,
    trends: Sequence[tuple[float, float]],
    dissimilarities: dict[str, tuple[int, ...]],
) -> dict[str, SyntheticProblem]:
    """Return a problem for each (quality, difficulty) in `trends` and each named tuple of left slopes."""

    def format_trend(slope: float) -> str:
        return "linear" if slope else "constant"

    return {
        f"f={format_trend(quality)} g={format_trend(difficulty)} h={name}": SyntheticProblem(
            levels, trials, noise, quality, difficulty, left_slopes
        )
        for quality, difficulty in trends
        for name, left_slopes in dissimilarities.items()
    }


TABLES = {
    **{
        f"synthetic-3d-noise{noise}": _make_table(
            8, 100, noise, [(0, 3), (0, 0), (4, 3), (4, 0)], {"non-distance": (1, 1, -3), "L1": (-3,) * 3}
        )
        for noise in (0, 5, 30)
    },
    "synthetic-5d-noise5": _make_table(
        5,
        5,
        5,
        [(2, 2), (2, 0), (0, 2), (0, 0)],
        {"L1": (-3,) * 5, "non-distance-1": (1, 1, 1, 1, -3), "non-distance-2": (1, 1, 1, -3, -3)},
    ),
    "synthetic-7d-noise5": _make_table(
        4, 5, 5, [(0, 0), (0, 2)], {"L1": (-3,) * 7, "non-distance": (1, 1, 1, 1, 1, -3, -3)}
    ),
}


def get_table(name: str) -> dict[str, SyntheticProblem]:
    """Return the problems of the table `name` by their published row names, or raise `InputError`."""
    if name not in TABLES:
        raise make_unknown_name_error("table", name, TABLES)
    return TABLES[name]
