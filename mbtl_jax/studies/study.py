"""`Study`: the ask-and-tell interface to an event log that any number of processes share."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.errors import InputError
from mbtl_jax.io import hosts, storage
from mbtl_jax.io.task_tables import TaskId, TaskTable
from mbtl_jax.studies import initialization
from mbtl_jax.studies.event_log import Event, EventLog, SourceStatus, StudyState, compute_digest
from mbtl_jax.studies.policy_paths import (
    POLICY_FIELDS,
    is_existing_policy,
    is_same_policy,
    make_policy_record,
    resolve_policy_path,
)
from mbtl_jax.studies.portfolio import Pick, Portfolio
from mbtl_jax.studies.rows import (
    ROW_NAMES,
    PolicyRows,
    Row,
    encode_failures,
    fill_episode_counts,
    fill_from_previous,
    parse_rows,
)
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, Source, decode_source, encode_source

if TYPE_CHECKING:
    from mbtl_jax.selection.base import Selector
    from mbtl_jax.studies.selector_state import SelectorStateCache

_METRIC_PREFIX = "metric "  # keeps a metric's name from colliding with a reserved key of the array file
_THREAD_LOCK = RLock()  # at module level, so that a `Study` can be pickled


class Job(NamedTuple):
    """A task to train: its id and its context."""

    task: TaskId
    context: dict[str, Any]


class Study:
    """An existing study. Tasks are named by their ids, which count from 0 unless their file gave others.

    Args:
        folder: The directory of the study.
        selector: The custom `Selector` that the study was created with, if any.

    >>> import tempfile, mbtl_jax as mbtl
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     study = Study.create(directory, mbtl.grid(mbtl.Axis("mass", 1, 5, 5)), budget=2, method="m")
    ...     job = study.ask()
    ...     job, study.tell(job.task, [1, 2, 3, 2, 1]), Study(directory).status()["value"]
    (Job(task=2, context={'mass': 3.0}), 'recorded', 1.8)
    """

    def __init__(self, folder: str | Path, selector: "Selector | None" = None):
        self.folder = Path(folder)
        self._log, self._state, self._selector = EventLog(self.folder), StudyState(), selector
        self._selector_cache: SelectorStateCache | None = None
        # Both caches are keyed by digest, so their entries never become stale.
        self._task_tables: dict[str, TaskTable] = {}
        self._arrays: dict[str, dict[str, np.ndarray]] = {}
        if not (init_event := self._log.read_init_event()):
            raise InputError(f"{folder} holds no study; create one with `mbtl study init`")
        self.settings: Event = init_event["settings"]
        self.identity = hashlib.sha256(json.dumps(init_event).encode()).hexdigest()[:24]
        self._load_task_table(self.read_state().tasks_digest)
        if selector is not None:
            storage.check_settings_match(self.folder, self.settings, {"method": selector.name})

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r}, method={self.settings['method']!r}, {self.task_table.tasks!r})"

    @classmethod
    def create(
        cls,
        folder: str | Path,
        tasks: TaskTable | Tasks | str | Path,
        budget: int,
        *,
        method: "str | Selector | None" = None,
        seed: int = 0,
        weights: ArrayLike | None = None,
        sources: ArrayLike | Sequence[TaskId] | None = None,
        minimise: bool = False,
        extend: bool = False,
    ) -> "Study":
        """Create a study in a new or empty directory, or open it if the same study exists there.

        Args:
            folder: The directory of the study.
            tasks: The tasks, a file of them, or the result of `read_tasks`.
            budget: The maximum number of told and pending tasks. A value other than the initial one becomes
                the study's budget.
            method: A selector or its name. By default the stored one, and `adaptive` for a new study.
            seed: The seed of the selector.
            weights: [N] the weight of each target in the value.
            sources: The ids of the tasks that may be trained, or a mask [N] of them.
            minimise: Whether results are costs.
            extend: Whether `tasks` may add to the stored tasks. Those keep their ids and indices, and the new
                ones follow them.

        Returns:
            The study.
        """
        from mbtl_jax.portfolio.plans import Plan
        from mbtl_jax.studies.selector_state import resolve_method

        log = EventLog(Path(folder))
        task_table = initialization.override_task_options(TaskTable.from_any(tasks), weights, sources)
        if (init_event := log.read_init_event()) and extend:
            task_table = task_table.merge_with_previous(initialization.load_task_table(log))
        stored_name = init_event.get("settings", {}).get("method")
        selector = resolve_method(method, stored_name, init_event.get("own_selector"))
        if isinstance(selector, Plan):
            raise InputError(
                f"method {selector.name!r} trains a generalist, which only `run` can;"
                " a study takes a selector, and can be told a generalist's row"
            )
        initialization.validate_axis_names(task_table.tasks.names)
        initialization.validate_study_settings(task_table, budget, selector, seed)
        initialization.write_init_event(
            log, task_table, budget, selector, seed, minimise=minimise, extend=extend
        )
        study = cls(folder, None if isinstance(method, str) else method)
        if budget != study.state.events[0]["budget"]:
            study.set_budget(budget)
        return study

    # Reading. Nothing in this section writes a file or imports JAX.

    @property
    def state(self) -> StudyState:
        """The state after the last event that this object has read or written. It is updated in place."""
        return self._state

    def read_state(self) -> StudyState:
        """Apply the events that other processes have appended, and return `state`."""
        with _THREAD_LOCK:
            self._apply_new_events()
            return self._state

    @property
    def task_table(self) -> TaskTable:
        """The tasks and their ids as of `state`."""
        return self._load_task_table(self._state.tasks_digest)

    def get_source_id(self, source: Source) -> TaskId:
        """Return the id by which `tell` and `fail` name `source`."""
        return self.task_table.get_source_id(encode_source(source))

    def get_policy_paths(self) -> dict[int, str | None]:
        """Return each policy's path as it was recorded, keyed like `Portfolio.sources`."""
        return {code: event["policy"] for code, event in self._list_policy_events().items()}

    def resolve_policy_paths(self) -> dict[int, str | None]:
        """Return `get_policy_paths()` with each path valid in the current working directory."""
        events = self._list_policy_events()
        return {code: resolve_policy_path(event, self.folder) for code, event in events.items()}

    def load_rows(self, source: Source, digest: str | None = None) -> PolicyRows:
        """Return the rows told for `source`, or those under `digest`. Targets added since then are NaN."""
        try:
            rows = self._load_arrays(digest or self._state.completed[source]["row"])
        except InputError as error:
            remedy = (
                f"to repair the row of task {self.get_source_id(source)}, tell it again, or repeat the run"
            )
            raise InputError(f"{error}; {remedy}") from error
        task_count = len(self.task_table.ids)
        return {name: np.append(row, np.full(task_count - len(row), np.nan)) for name, row in rows.items()}

    def has_valid_rows(self, source: Source, digest: str | None = None) -> bool:
        """Return whether `load_rows` can read the file."""
        return storage.is_readable(lambda: self.load_rows(source, digest))

    def get_incomplete_rows(self) -> dict[Source, int]:
        """Return the sources that were told before tasks were added, each with its number of targets."""
        target_counts = {
            source: len(self._load_task_table(self._state.row_tasks_digests[source]).ids)
            for source in self._state.get_events_by_status("told")
        }
        return {source: count for source, count in target_counts.items() if count < len(self.task_table.ids)}

    def portfolio(self) -> Portfolio:
        """Return the told and failed policies in the order of their completion, with tasks as indices."""
        self.read_state()
        return self.build_portfolio({})

    def build_portfolio(self, replacement_rows: Mapping[Source, PolicyRows]) -> Portfolio:
        """Return the portfolio of `state` as it would be after `record_final_rows(replacement_rows)`."""
        with _THREAD_LOCK:
            state, table = self._state, self.task_table
            told_rows = {source: self.load_rows(source) for source in state.get_events_by_status("told")}
            told_rows |= {
                source: self._encode_rows(source, rows) for source, rows in replacement_rows.items()
            }
            missing_row = np.full(len(table.ids), np.nan)

            def stack_rows(name: str) -> np.ndarray:
                rows = [told_rows.get(source, {}).get(name, missing_row) for source in state.completed]
                return np.array(rows).reshape(-1, len(table.ids))

            # A held-out value is comparable between rounds only if every policy has held-out scores.
            has_held_out = bool(told_rows) and all("held_out" in rows for rows in told_rows.values())
            has_untrained = any("untrained" in rows for rows in told_rows.values())
            stored_assignment = (
                {} if replacement_rows else self._load_optional_arrays(state.assignment_digest)
            )
            return Portfolio(
                table.tasks,
                [state.picks.get(source) or _make_unasked_pick(source) for source in state.completed],
                stack_rows("returns"),
                held_out=stack_rows("held_out") if has_held_out else None,
                weights=table.weights,
                minimise=self.settings["minimise"],
                metadata={"settings": {**self.settings, "budget": state.budget}, **state.events[0]["made"]},
                ids=table.ids,
                curves=[self._load_curve(source) for source in state.completed],
                untrained=stack_rows("untrained") if has_untrained else None,
                episodes=fill_episode_counts(stack_rows("episodes"), stack_rows("returns")),
                decisions=list(state.decisions),
                smoothed=state.events[0].get("smoothed", False),
                stored_policy_indices=stored_assignment.get("leaders"),
            )

    def count_free_tasks(self) -> int:
        """Return the number of allowed sources that are not pending, told or failed in `state`."""
        state, table = self._state, self.task_table
        free_mask = np.ones(len(table.ids), bool) if table.sources is None else table.sources.copy()
        free_mask[[task for task in (*state.pending, *state.completed) if isinstance(task, int)]] = False
        return int(free_mask.sum())

    def status(self) -> dict[str, Any]:
        """Return the settings, the remaining budget, the value, and the told, pending and failed tasks."""
        with _THREAD_LOCK:
            portfolio, state, table = self.portfolio(), self._state, self.task_table

            def describe_events(events: Mapping[Source, Event], detail: str) -> list[dict[str, Any]]:
                return [
                    {
                        "task": self.get_source_id(source),
                        "context": {} if isinstance(source, Generalist) else table.context(source),
                        "time": event["time"],
                        detail: event[detail],
                    }
                    for source, event in events.items()
                ]

            remaining_count = min(state.budget - state.used_budget, self.count_free_tasks())
            return {
                **self.settings,
                "tasks": len(table.ids),
                "budget": state.budget,
                "left": remaining_count,
                "finished": not remaining_count and not state.pending,
                "covered": int((portfolio.assignment >= 0).sum()),
                "value": None if portfolio.failed.all() else float(portfolio.values()[-1]),
                "told": describe_events(state.get_events_by_status("told"), "policy"),
                "pending": describe_events(state.pending, "worker"),
                "failed": describe_events(state.get_events_by_status("failed"), "reason"),
            }

    # Selection.

    def ask(self, *, worker: str | None = None, min_gain: float | None = None) -> Job | None:
        """Pick the next task to train and mark it as pending.

        Args:
            worker: The caller's name. A worker with a pending task gets that task again, so a restarted job
                resumes it.
            min_gain: Pick nothing if `gain()` is below this and every weighted target has a score.

        Returns:
            The task, or None if the budget is in use, no task is free, or `min_gain` applies.
        """
        task = None

        def make_event(state: StudyState) -> Event | None:
            nonlocal task
            worker_events = (
                event for event in state.pending.values() if worker and event["worker"] == worker
            )
            task = next((event["task"] for event in worker_events), None)
            if task is not None or state.used_budget >= state.budget:
                return None
            cache = self._sync_selector_cache()
            if not (pick := hosts.call_on_primary_host(lambda: cache.propose_pick(min_gain))):
                return None
            task = pick["task"]
            return {"event": "ask", **pick, "worker": worker}

        self._commit_event(make_event)
        return None if task is None else Job(self.task_table.ids[task], self.task_table.context(task))

    def ready(self) -> bool:
        """Return whether the next pick is independent of the pending results, provided that none fails."""
        self.read_state()
        return hosts.call_on_primary_host(self._sync_selector_cache().is_ready)

    def gain(self) -> float:
        """Return the estimated increase in value from one more policy; NaN before the second result."""
        self.read_state()
        return self._sync_selector_cache().estimate_gain()

    def precompile_selector(self) -> None:
        """Compile the selector, so that later processes find it in JAX's persistent cache."""
        self._sync_selector_cache().precompile_selector()

    # Recording.

    def tell(
        self,
        task: TaskId,
        row: Row,
        *,
        policy: str | Path | None = None,
        replace: bool = False,
        discard: bool = False,
        held_out: Row | None = None,
        untrained: Row | None = None,
        episodes: Row | None = None,
        screened: Row | None = None,
        runs: int | None = None,
        note: Mapping[str, Any] | None = None,
    ) -> str:
        """Record the returns of the policy that was trained on `task`, whether or not `ask` picked it.

        Args:
            task: A task id, or "generalist", "generalist-2" and so on for a policy without a source task. A
                generalist serves targets like any other policy, but the selector does not observe it.
            row: [N] returns in task order, a mapping from id to return, or a file. A return of -inf (a cost
                of +inf) excludes the policy from that target. Any other missing or non-finite entry means
                "not evaluated", and a row with no finite entry records a failure.
            policy: The path of the policy.
            replace: Allow a row that differs from the stored one. Stored scores fill the gaps of `row`,
                unless they belong to another `policy`.
            discard: Like `replace`, but drop the stored scores.
            held_out: The returns on episodes that influence no choice.
            untrained: The returns of the policy before training.
            episodes: The number of episodes behind each entry of `row`.
            screened: The returns before any further episodes were allocated.
            runs: The part of the budget that a generalist uses, by default 0.
            note: JSON data to store in the event.

        Returns:
            "recorded", "unchanged", "replaced", "repaired" or "failed".
        """
        source = self._parse_source(task)
        if runs is not None and (not isinstance(source, Generalist) or runs < 0):
            raise InputError(f"runs applies only to a generalist and must be at least 0; got runs={runs}")
        arguments = dict(zip(ROW_NAMES, (row, held_out, untrained, episodes, screened), strict=True))
        rows = parse_rows(arguments, self.task_table, source, self.settings["minimise"])
        if not np.isfinite(rows["returns"]).any():
            self.fail(task, reason="no return was finite")
            return "failed"
        outcome = ""

        def make_event(state: StudyState) -> Event | None:
            nonlocal outcome
            previous = state.get_events_by_status("told").get(source, {})
            record = self._make_told_policy_record(source, policy, previous)
            cost = (
                previous.get("runs", int(not isinstance(source, Generalist))) if runs is None else int(runs)
            )
            reserved_cost = previous.get("runs", 1) if previous else source in state.pending
            if cost > reserved_cost and state.used_budget + cost - reserved_cost > state.budget:
                raise InputError(
                    f"the budget of {state.budget} has no capacity for task {task}, which is not pending;"
                    " raise the budget, or release a task"
                )
            outcome, arrays = "recorded", encode_failures(rows)
            if previous:
                has_same_policy = is_same_policy(previous, record, self.folder)
                keeps_scores = not discard and (has_same_policy or previous["policy"] is None)
                outcome, arrays = self._merge_with_stored_rows(source, rows, keeps_scores)
                if outcome == "replaced" and not (replace or discard):
                    raise InputError(
                        f"task {task} has another result already; --replace corrects or completes it"
                    )
                # Equal scores still record that the added targets, or more episodes, were evaluated.
                has_new_targets = (discard or replace) and state.row_tasks_digests[
                    source
                ] != state.tasks_digest
                has_new_path = not has_same_policy or not record.items() <= previous.items()
                has_new_details = note not in (None, previous.get("note")) or cost != reserved_cost
                if outcome == "unchanged" and not (has_new_targets or has_new_path or has_new_details):
                    return None
            event = {"event": "tell", "task": encode_source(source), "row": self._log.store_arrays(**arrays)}
            event |= record | ({"note": note} if note else {})
            return event | ({"runs": cost} if isinstance(source, Generalist) else {})

        self._commit_event(make_event)
        return outcome

    def fail(self, task: TaskId, *, retries: int = 0, reason: str = "") -> bool:
        """Record that the training on `task` failed, which frees its part of the budget.

        Args:
            task: The task id.
            retries: How many failures of this task still allow it to be picked again.
            reason: Text to store in the event.

        Returns:
            Whether the task is now skipped.
        """
        source = self._parse_source(task)

        def make_event(state: StudyState) -> Event | None:
            if self._require_untold(source) == "failed":
                return None
            retry = state.failure_counts[source] < retries
            return {"event": "fail", "task": encode_source(source), "retry": retry, "reason": reason}

        self._commit_event(make_event)
        return self._state.get_status(source) == "failed"

    def release(self, task: TaskId) -> bool:
        """Make the pending or failed `task` free again. Return False if it was already free."""
        source = self._parse_source(task)

        def make_event(state: StudyState) -> Event | None:
            is_free = self._require_untold(source) == "free" and source not in state.unscored_policies
            return None if is_free else {"event": "release", "task": encode_source(source)}

        return self._commit_event(make_event) is not None

    def release_older(self, hours: float) -> list[TaskId]:
        """Release the tasks that have been pending for at least `hours`, and return their ids."""
        deadline = time.time() - 3600 * hours

        def make_event(state: StudyState) -> Event | None:
            stale_tasks = (event["task"] for event in state.pending.values() if event["time"] <= deadline)
            return next(({"event": "release", "task": task} for task in stale_tasks), None)

        events = iter(lambda: self._commit_event(make_event), None)
        return [self.task_table.ids[event["task"]] for event in events]

    def set_budget(self, budget: int) -> None:
        """Change the budget to `budget`, which must cover the told and pending tasks."""
        from mbtl_jax.selection.base import check_budget

        check_budget(budget, len(self.task_table.ids))

        def make_event(state: StudyState) -> Event | None:
            if budget < state.used_budget:
                raise InputError(f"{state.used_budget} runs are told or pending, more than budget={budget}")
            return None if budget == state.budget else {"event": "budget", "budget": int(budget)}

        self._commit_event(make_event)

    def record_policy(
        self,
        source: Source,
        path: str | Path | None,
        curve: Mapping[str, ArrayLike] | None = None,
        runs: int = 1,
    ) -> None:
        """Record that the policy of `source` is trained and saved at `path`, but not yet scored.

        `curve` maps each training metric, "step" or "update" among them, to an array of one common length.
        `runs` is the part of the budget that a generalist will use.
        """
        event = {"event": "trained", "task": encode_source(source), **make_policy_record(path, self.folder)}
        if isinstance(source, Generalist):
            event["runs"] = runs
        if curve:
            arrays = {_METRIC_PREFIX + name: np.asarray(values) for name, values in curve.items()}
            event["curve"] = self._log.store_arrays(**arrays)
        self._commit_event(lambda _: event)

    def record_decision(self, reason: str) -> None:
        """Record a plan's `reason` with the current structure verdict, unless it repeats the last one."""
        if reason not in [decision.reason for decision in self._state.decisions[-1:]]:
            cache = self._sync_selector_cache()
            verdict = hosts.call_on_primary_host(lambda: cache.detect_structure(min_row_count=2))
            self._commit_event(lambda _: {"event": "plan", "reason": reason, "verdict": verdict})

    def record_final_rows(self, rows_by_source: Mapping[Source, PolicyRows]) -> None:
        """Replace the rows of several told policies in one event."""
        entries = [
            {"task": encode_source(source), "row": self._log.store_arrays(**self._encode_rows(source, rows))}
            for source, rows in rows_by_source.items()
        ]
        self._commit_event(lambda _: {"event": "rescore", "rows": entries})

    def save_assignment(self) -> None:
        """Store the current assignment, so that it is identical on every machine until the next event."""
        if not self._load_optional_arrays(self.read_state().assignment_digest):
            digest = self._log.store_arrays(leaders=self.portfolio().best_policy_indices.astype(np.int16))
            self._commit_event(lambda _: {"event": "assign", "leaders": digest})

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_selector_cache": None}

    def _commit_event(self, make_event: Callable[[StudyState], Event | None]) -> Event | None:
        """Append `make_event(state)` unless it is None. Retry if another writer takes the index first."""
        with _THREAD_LOCK:
            while event := make_event(self.read_state()):
                if self._log.append_event(index := len(self._state.events), {**event, "time": time.time()}):
                    self._apply_new_events(stop=index + 1)
                    break
            return event

    def _apply_new_events(self, stop: int | None = None) -> None:
        for event in self._log.read_events(len(self._state.events), stop):
            with storage.wrap_read_errors(
                self._log.get_event_path(len(self._state.events)), "event of a study"
            ):
                self._state.apply_event(event)

    def _sync_selector_cache(self) -> "SelectorStateCache":
        """Return the selector's state after all events of `state`."""
        from mbtl_jax.studies.selector_state import SelectorStateCache, get_selector, resolve_method

        def load_returns(task: int, digest: str) -> np.ndarray:
            # A damaged row that was told again is available only as its replacement.
            return self.load_rows(task, digest if self.has_valid_rows(task, digest) else None)["returns"]

        with _THREAD_LOCK:
            events, cache, settings = self._state.events, self._selector_cache, self.settings
            capacity = max(event.get("budget", 0) for event in events)
            if cache is None or (cache.capacity, cache.task_table) != (capacity, self.task_table):
                method = resolve_method(self._selector, settings["method"], events[0].get("own_selector"))
                cache = self._selector_cache = SelectorStateCache(
                    get_selector(method), self.task_table, capacity, settings["seed"], settings["minimise"]
                )
            cache.apply_events(self._state, load_returns)
            return cache

    def _parse_source(self, task: TaskId) -> Source:
        return decode_source(self.task_table.get_source_index(task))

    def _require_untold(self, source: Source) -> SourceStatus:
        """Return the status of `source`, or raise `InputError` if it is "told"."""
        if (status := self._state.get_status(source)) == "told":
            task = self.get_source_id(source)
            raise InputError(f"task {task} has a result already, which can only be replaced by another")
        return status

    def _list_policy_events(self) -> dict[int, Event]:
        """Return the last `trained` or `tell` event of each source that has a policy."""
        with _THREAD_LOCK:
            state = self.read_state()
            last_events = {event["task"]: event for event in state.events if "policy" in event}
            codes = map(encode_source, [*state.get_events_by_status("told"), *state.unscored_policies])
            return {code: last_events[code] for code in codes}

    def _make_told_policy_record(self, source: Source, policy: str | Path | None, previous: Event) -> Event:
        """Return the event fields for `policy`, or those of the recorded policy if `policy` refers to it."""
        # The same text, told from a directory that has no such file, still refers to the recorded policy.
        is_repeated = policy and str(policy) == previous.get("policy") and not is_existing_policy(policy)
        if not (is_repeated or (policy is None and (previous or source in self._state.unscored_policies))):
            return make_policy_record(policy, self.folder)
        events = (
            event for event in reversed(self._state.events) if event.get("task") == encode_source(source)
        )
        event = previous or next(event for event in events if "policy" in event)
        return {name: event[name] for name in POLICY_FIELDS if name in event}

    def _merge_with_stored_rows(
        self, source: Source, rows: PolicyRows, keeps_scores: bool
    ) -> tuple[str, PolicyRows]:
        """Return the outcome of telling `rows` for a source that is already told, and the arrays to store."""
        stored_digest = self._state.completed[source]["row"]
        stored_rows = self.load_rows(source) if self._log.has_valid_arrays(stored_digest) else {}
        arrays = encode_failures(fill_from_previous(rows, stored_rows if keeps_scores else {}))
        if compute_digest(**arrays) not in (stored_digest, compute_digest(**stored_rows)):
            return "replaced", arrays
        return "unchanged" if stored_rows else "repaired", arrays

    def _encode_rows(self, source: Source, rows: PolicyRows) -> PolicyRows:
        return encode_failures(parse_rows(rows, self.task_table, source, self.settings["minimise"]))

    def _load_task_table(self, digest: str) -> TaskTable:
        if digest not in self._task_tables:
            self._task_tables[digest] = initialization.load_task_table(self._log, digest)
        return self._task_tables[digest]

    def _load_arrays(self, digest: str) -> dict[str, np.ndarray]:
        if digest not in self._arrays:
            self._arrays[digest] = self._log.load_arrays(digest)
        return self._arrays[digest]

    def _load_optional_arrays(self, digest: str | None) -> dict[str, np.ndarray]:
        """Return `{}` for a missing or damaged curve or assignment, which the study can do without."""
        if digest is None or not storage.is_readable(lambda: self._load_arrays(digest)):
            return {}
        return self._arrays[digest]

    def _load_curve(self, source: Source) -> dict[str, np.ndarray]:
        arrays = self._load_optional_arrays(self._state.curve_digests.get(source))
        return {name.removeprefix(_METRIC_PREFIX): values for name, values in arrays.items()}


def _make_unasked_pick(source: Source) -> Pick:
    """Return the `Pick` of a policy that no selector picked."""
    return Pick(encode_source(source), "generalist" if isinstance(source, Generalist) else "you")
