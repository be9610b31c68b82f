"""SD-MBTL: before each pick, a detector chooses which of several selectors makes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mbtl_jax.errors import InputError
from mbtl_jax.selection.base import Memory, PickInfo, Selector
from mbtl_jax.selection.history import History
from mbtl_jax.structure.detection import Verdict, compute_verdict, make_empty_verdict

WARMUP_ROWS = 6  # told rows before the first structure detection

Detector = Callable[[History, Verdict], jax.Array]


class SwitchMemory(NamedTuple):
    """The memory of a switch."""

    branch_index: jax.Array  # [] the branch that makes the next pick
    info: PickInfo
    branch_memories: tuple[Memory, ...]


@dataclass(frozen=True, eq=False)
class Switch:
    """The definition of a switch. `switch` documents the fields, and calls `branches` `selectors`."""

    name: str
    detector: Detector
    branches: tuple[Selector, ...]
    first: int
    warmup: int

    def to_selector(self) -> Selector:
        """Return the selector whose functions are the methods of this switch."""
        return Selector(
            self.name,
            self._score_tasks,
            start=self._init_memory,
            learn=self._update_memory,
            blind=self._is_blind,
            explain=self._get_info,
            parts=tuple(strategy for branch in self.branches for strategy in branch.strategies),
        )

    def choose_branch(self, history: History, detected: jax.Array, verdict: Verdict) -> jax.Array:
        """Return the index of the branch that makes the next pick, given `detect_after_warmup`'s result."""
        index = jnp.asarray(self.detector(history, verdict))
        if index.shape or index.dtype.kind not in "biu":
            raise InputError(
                f"the detector of {self.name!r} must return one index, not {index.dtype} {index.shape}"
            )
        return jnp.where(detected, index.astype(jnp.int32), self.first).clip(0, len(self.branches) - 1)

    def get_strategy_offset(self, branch_index: int) -> int:
        """Return the index of the branch's first strategy in the `strategies` of the switch."""
        return sum(len(branch.strategies) for branch in self.branches[:branch_index])

    def _init_memory(self, history: History) -> SwitchMemory:
        info = PickInfo(jnp.int32(0), jnp.array(False), make_empty_verdict(len(history.steps)))
        memories = tuple(branch.start(history) for branch in self.branches)
        return SwitchMemory(jnp.int32(self.first), info, memories)

    def _update_memory(self, history: History, memory: SwitchMemory) -> SwitchMemory:
        """Choose the branch, and update the memory of that branch only."""
        detected, verdict = detect_after_warmup(history, self.warmup)
        branch_index = self.choose_branch(history, detected, verdict)

        def update_branch(index: int) -> SwitchMemory:
            branch, memories = self.branches[index], list(memory.branch_memories)
            memories[index] = branch.learn(history, memories[index])
            strategy = self.get_strategy_offset(index) + branch.info(history, memories[index]).strategy
            return SwitchMemory(branch_index, PickInfo(strategy, detected, verdict), tuple(memories))

        return jax.lax.switch(branch_index, [partial(update_branch, i) for i in range(len(self.branches))])

    def _score_tasks(self, history: History, memory: SwitchMemory, key: jax.Array) -> jax.Array:
        scorers = [
            partial(branch.scores, history, branch_memory, key)
            for branch, branch_memory in zip(self.branches, memory.branch_memories, strict=True)
        ]
        return jax.lax.switch(memory.branch_index, scorers)

    def _is_blind(self, history: History) -> jax.Array:
        return (history.run_count < self.warmup) & self.branches[self.first].blind(history)

    def _get_info(self, memory: SwitchMemory) -> PickInfo:
        return memory.info


def switch(
    name: str, detector: Detector, selectors: Sequence[Selector], *, first: int = 0, warmup: int = WARMUP_ROWS
) -> Selector:
    """Combine `selectors` into one that delegates each pick to the selector that `detector` chooses.

    In each round only the chosen selector updates its memory.

    Args:
        name: The name of the new selector.
        detector: `detector(history, verdict)` returns an index into `selectors`, or a boolean for 0 and 1.
            `verdict` holds the published Mountain criteria, which the detector may use or ignore.
        selectors: The selectors to choose from. They may be switches.
        first: The index of the selector that picks until `warmup` rows are told.
        warmup: The number of told rows from which the detector decides.

    Returns:
        A selector whose `strategies` are those of `selectors`, concatenated.

    >>> from mbtl_jax import selector
    >>> selectors = [selector("gp"), selector("m")]
    >>> switch("custom", lambda history, verdict: verdict.even_quality, selectors).strategies
    ('gp', 'm')
    """
    selectors = tuple(selectors)
    if not 0 <= first < len(selectors):
        raise InputError(f"first must index one of the {len(selectors)} selectors, got {first}")
    return Switch(name, detector, selectors, first, warmup).to_selector()


def find_switch(selector: Selector) -> Switch | None:
    """Return the definition of `selector` if it is an unmodified result of `switch`, otherwise None."""
    owner = getattr(selector.score, "__self__", None)
    return owner if isinstance(owner, Switch) and selector == owner.to_selector() else None


def detect_after_warmup(history: History, warmup: ArrayLike) -> tuple[jax.Array, Verdict]:
    """Return whether `history` has at least `warmup` told rows, and their verdict (empty if it has not)."""
    detected = history.told_count >= warmup
    verdict = jax.lax.cond(
        detected,
        lambda: compute_verdict(history.steps, history.sources, history.rows, history.grams),
        lambda: make_empty_verdict(len(history.steps)),
    )
    return detected, verdict
