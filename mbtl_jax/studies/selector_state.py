"""A study's method, and its selector's state as rebuilt from the events. Only this part imports JAX."""

from collections.abc import Callable
from dataclasses import asdict

import jax
import numpy as np

from mbtl_jax import compilation
from mbtl_jax.errors import make_unknown_name_error
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.portfolio.plans import PLANS, Plan
from mbtl_jax.selection.base import Selector
from mbtl_jax.selection.registry import SELECTORS, is_custom_selector, resolve_selector
from mbtl_jax.selection.switch import WARMUP_ROWS
from mbtl_jax.structure.detection import compute_verdict
from mbtl_jax.studies.event_log import Event, StudyState, list_told_rows
from mbtl_jax.studies.portfolio import Pick
from mbtl_jax.tasks.sources import Generalist, decode_source

type Method = Selector | Plan

# Replaying a pick refits the GP, so a full replay costs as much as the study did. A built-in selector carries
# only the starting point of the next fit between picks, and the last few fits give an equally good one.
MAX_EXACT_REPLAY_PICKS, REFITTED_PICK_COUNT = 64, 4

_compute_verdict = compilation.jit(compute_verdict)


def resolve_method(
    method: str | Selector | None, stored_name: str | None, was_custom: bool | None, default: str = "adaptive"
) -> Method:
    """Return the selector or plan that `method` names, else the stored one, else `default`.

    Args:
        method: What the caller passed.
        stored_name: The method of the run or study that is continued, if any.
        was_custom: Whether that was a user's selector, or None if the log does not say.
        default: The method of a new run or study.
    """
    method = (stored_name or default) if method is None else method
    if isinstance(method, str) and not (was_custom and method == stored_name):
        if method in PLANS:
            return PLANS[method]
        if method not in SELECTORS and method != stored_name:
            raise make_unknown_name_error("selector or plan", method, [*SELECTORS, *PLANS])
    return resolve_selector(method, stored_name, was_custom)


def get_selector(method: Method) -> Selector:
    """Return the selector that picks the specialists of `method`."""
    return SELECTORS[method.selector_name] if isinstance(method, Plan) else method


class SelectorStateCache:
    """The state of `selector` after the first events of a log, with room for `capacity` rows."""

    def __init__(self, selector: Selector, task_table: TaskTable, capacity: int, seed: int, minimise: bool):
        self.selector, self.task_table, self.capacity = selector, task_table, capacity
        self._event_count = 0
        self._state = selector.init(
            jax.random.key(seed),
            task_table.tasks.coordinates,
            capacity,
            weights=task_table.weights,
            sources=task_table.sources,
            minimise=minimise,
        )

    def apply_events(self, state: StudyState, load_returns: Callable[[int, str], np.ndarray]) -> None:
        """Apply the new events of `state`. `load_returns(task, digest)` returns a told row [N].

        Logged picks are claimed and not recomputed, as other hardware could break a near tie differently.
        """
        selector, start, allowed_mask = self.selector, self._event_count, self.task_table.sources
        new_events = list(enumerate(state.events[start:], start))
        ask_indices = [index for index, event in new_events if event["event"] == "ask"]
        skips_refits = len(ask_indices) > MAX_EXACT_REPLAY_PICKS and not is_custom_selector(selector)
        first_refit_index = ask_indices[-REFITTED_PICK_COUNT] if skips_refits else 0
        for index, event in new_events:
            task = decode_source(event.get("task", -1))
            if isinstance(task, Generalist):
                pass  # A selector observes only specialists.
            elif event["event"] == "ask":
                needs_refit = index >= first_refit_index or state.pending.get(task) == event
                # Adding tasks can remove an earlier pick from the allowed sources.
                if needs_refit and (allowed_mask is None or allowed_mask[task]):
                    self._state = selector.claim(self._state, task)
                else:
                    self._state = self._state._replace(ask_count=self._state.ask_count + 1)
            elif event["event"] in ("fail", "release"):
                self._state = selector.fail(self._state, task, retry=event.get("retry", True))
            for source, digest in list_told_rows(event):
                if not isinstance(source, Generalist):
                    self._state = selector.tell(self._state, source, load_returns(source, digest))
            self._event_count = index + 1

    def propose_pick(self, min_gain: float | None = None) -> Event | None:
        """Return the fields of the next `Pick`, or None if no task is free or the gain is below `min_gain`.

        The state changes only when the pick is applied as an event. The structure verdict is included even
        if the selector does not use it, because the report shows it.
        """
        if min_gain is not None and self._has_scored_all_targets() and self.estimate_gain() < min_gain:
            return None
        task, _, info = self.selector.ask(self._state)
        verdict = info.verdict.to_dict() if info.detected else self.detect_structure(WARMUP_ROWS)
        pick = Pick(int(task), self.selector.strategies[int(info.strategy)], verdict)
        return None if pick.task < 0 else asdict(pick)

    def detect_structure(self, min_row_count: int) -> Event | None:
        """Return the verdict on the told rows as a dict, or None with fewer than `min_row_count` rows."""
        history = self._state.history
        if np.count_nonzero(np.asarray(history.sources) >= 0) < min_row_count:
            return None
        return _compute_verdict(history.steps, history.sources, history.rows, history.grams).to_dict()

    def is_ready(self) -> bool:
        """Return whether the next pick is independent of the pending results."""
        return bool(self.selector.ready(self._state))

    def estimate_gain(self) -> float:
        return float(self.selector.gain(self._state))

    def precompile_selector(self) -> None:
        """Compile every operation of the selector, and discard the results."""
        self.selector.tell(self._state, -1, np.zeros(len(self.task_table.ids)))
        self.selector.fail(self._state, -1)
        self.propose_pick()
        self.estimate_gain()

    def _has_scored_all_targets(self) -> bool:
        """Return whether every target with a positive weight has at least one score."""
        history = self._state.history
        rows, weights = np.asarray(history.rows), np.asarray(history.weights)
        return bool((~np.isnan(rows).all(axis=0) | (weights == 0)).all())
