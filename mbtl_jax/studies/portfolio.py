"""The result of a run or a study: its picks, their rows, and the policy that serves each task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from mbtl_jax.arrays import compute_weighted_row_means
from mbtl_jax.io.task_tables import format_source_id
from mbtl_jax.portfolio.assignment import compute_best_policy_indices, gather_assigned_entries
from mbtl_jax.portfolio.plans import has_contextual_generalist
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, decode_source


@dataclass(frozen=True)
class Pick:
    """One selected source and the strategy that selected it, as JSON-serializable data."""

    task: int  # as in `Portfolio.sources`
    strategy: str
    verdict: Mapping[str, Any] | None = None  # the fields of `Verdict`, if detection ran

    @property
    def structure(self) -> str:
        """The verdict as a label for reports."""
        if self.verdict is None:
            return "not tested"
        return "Mountain" if self.verdict["mountain"] else "not Mountain"


@dataclass(frozen=True)
class Decision:
    """One step of a plan, with its reason."""

    policy_count: int  # completed before the step
    reason: str
    verdict: Mapping[str, Any] | None = None  # on the specialists' rows so far, if there are at least two


@dataclass(frozen=True, eq=False, repr=False)
class Portfolio:
    """k trained policies, each scored on N tasks. The row of a failed policy is all NaN."""

    tasks: Tasks
    picks: Sequence[Pick]
    rows: np.ndarray  # [k, N] validation scores in the user's units
    held_out: np.ndarray | None = None  # [k, N] scores on episodes that influenced no choice
    weights: np.ndarray | None = None  # [N] the weight of each target
    minimise: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)  # settings, library versions and device
    ids: Sequence[int | str] | None = None  # [N] the user's task ids, if they are not the indices
    curves: Sequence[Mapping[str, np.ndarray]] = ()  # each policy's metrics by "update" and "step", if known
    untrained: np.ndarray | None = None  # [k, N] scores before training, on a sample of the targets
    episodes: np.ndarray | None = None  # [k, N] the episode count of each entry of `rows`, if known
    decisions: Sequence[Decision] = ()
    smoothed: bool = True  # whether tasks are assigned as by `assign`, and not by the largest entry
    stored_policy_indices: np.ndarray | None = None  # the `best_policy_indices` of a finished run

    def __repr__(self) -> str:
        value = np.nan if self.failed.all() else self.values()[-1]
        return f"{type(self).__name__}({len(self.picks)} policies, {self.tasks!r}, value={value:.5g})"

    def _repr_html_(self) -> str:
        """Return the summary tables, which a notebook displays."""
        from mbtl_jax.report.summary import format_html_summary  # Deferred: `report` imports this module.

        return format_html_summary(self)

    def get_fields(self) -> dict[str, Any]:
        """Return the constructor arguments of `Portfolio`, to build a subclass from."""
        return {each.name: getattr(self, each.name) for each in fields(Portfolio)}

    def get_task_id(self, task: int) -> int | str:
        """Return the user's id for an entry of `sources` or a task index."""
        return format_source_id(self.ids, task)

    @property
    def sources(self) -> np.ndarray:
        """[k] the task index of each policy, or `GENERALIST + stage` for a generalist."""
        return np.array([pick.task for pick in self.picks], dtype=int)

    @property
    def general(self) -> np.ndarray:
        """[k] bool: the generalists."""
        return np.array([isinstance(decode_source(pick.task), Generalist) for pick in self.picks], bool)

    @property
    def failed(self) -> np.ndarray:
        """[k] bool: the policies with no score."""
        return np.isnan(self.rows).all(axis=1)

    @cached_property
    def expected(self) -> np.ndarray:
        """[k, N] the smoothed estimate of each score, on the tasks where any policy has a score."""
        rows = self.rows.astype(np.float64)
        if not self.smoothed or self.failed.all():
            return rows
        sign = -1 if self.minimise else 1
        estimates = sign * smooth_returns(self.tasks.neighbours, sign * rows, self.episodes).mean
        return np.where(np.isnan(rows).all(axis=0, keepdims=True), np.nan, estimates)

    @cached_property
    def scores(self) -> np.ndarray:
        """[k, N] `rows` with each gap filled from `expected`, clipped to the range of `rows`."""
        if not np.isnan(self.rows[~self.failed]).any():
            return self.rows
        estimates = self.expected.clip(np.nanmin(self.rows), np.nanmax(self.rows))
        return np.where(np.isnan(self.rows), estimates, self.rows).astype(self.rows.dtype)

    @cached_property
    def best_policy_indices(self) -> np.ndarray:
        """[k, N] in row i, the best of the first i + 1 policies for each task; -1 if none has a score."""
        if self.stored_policy_indices is not None:
            return self.stored_policy_indices
        if not has_contextual_generalist(self.metadata.get("settings", {}).get("method", "")):
            # Under domain randomization the last stage serves: a choice for each task would read the context.
            latest = np.maximum.accumulate(np.where(self.failed, 0, np.arange(len(self.picks))))
            return np.where(np.isnan(self.rows[latest]), -1, latest[:, None])
        rows = -self.expected if self.minimise else self.expected
        return compute_best_policy_indices(rows, self.sources, self.tasks.scale_contexts(self.tasks.contexts))

    @property
    def assignment(self) -> np.ndarray:
        """[N] the source of the policy that serves each task; -1 if no policy has a score there."""
        if not self.picks:
            return np.full(len(self.tasks), -1)
        return np.append(self.sources, -1)[self.best_policy_indices[-1]]

    @property
    def non_finite_mask(self) -> np.ndarray:
        """[N] bool: the tasks whose policy has a finite validation score but no finite held-out score."""
        if self.held_out is None or not self.picks:
            return np.zeros(len(self.tasks), bool)
        return (self._scored_mask & ~np.isfinite(self.get_served_scores(held_out=True)))[-1]

    def get_served_scores(self, held_out: bool = False) -> np.ndarray:
        """Return [k, N] the `scores`, or `held_out` scores, at `best_policy_indices`; NaN at -1."""
        rows = self.held_out if held_out else self.scores
        if rows is None:
            return np.full(self.rows.shape, np.nan)
        return gather_assigned_entries(rows, self.best_policy_indices)

    def values(self, held_out: bool = False) -> np.ndarray:
        """Return the value after each policy.

        Args:
            held_out: Whether to use the held-out scores. A non-finite one counts as the worst of all scores.

        Returns:
            [k] the weighted mean score of the serving policies, over the tasks that have one.
        """
        served = self.get_served_scores(held_out).astype(np.float64)
        if held_out and self.held_out is not None and not self.failed.all():
            scores = np.ma.masked_invalid([self.rows, self.held_out])
            served[self._scored_mask & ~np.isfinite(served)] = scores.max() if self.minimise else scores.min()
        return compute_weighted_row_means(served, self.weights)

    @property
    def _scored_mask(self) -> np.ndarray:
        """[k, N] bool: where the serving policy has a measured score, and not only an estimate."""
        return np.isfinite(gather_assigned_entries(self.rows, self.best_policy_indices))
