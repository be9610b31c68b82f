"""A study's directory of numbered, immutable events and the arrays that they name, and the state they imply.

There is no lock file, which a killed job could leave behind or a network file system could ignore. A writer
reads all n events, builds its event, and hard-links the complete file to the number n. Only one link can
succeed; every other writer reads the new event and builds its own again.
"""

import hashlib
import os
import re
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import hosts, storage
from mbtl_jax.studies.portfolio import Decision, Pick
from mbtl_jax.tasks.sources import Source, decode_source

Event = dict[str, Any]
SourceStatus = Literal["free", "pending", "told", "failed"]
EVENT_DIRECTORY, ARRAY_DIRECTORY = "events", "arrays"
_SUBDIRECTORIES = f"({EVENT_DIRECTORY}|{ARRAY_DIRECTORY})"
# The relative paths that a study can have before its first event is written.
_PARTIAL_STUDY_PATH = re.compile(
    rf"{_SUBDIRECTORIES}(/\.\w+{re.escape(storage.TEMPORARY_SUFFIX)})?|{ARRAY_DIRECTORY}/[0-9a-f]{{24}}\.npz"
)


@dataclass(frozen=True)
class EventLog:
    """The files of the study in `directory`."""

    directory: Path
    allows_other_files: bool = False  # A run's directory also holds its manifest and policies.

    def create_directories(self) -> None:
        """Create the subdirectories, or raise `InputError` if `directory` holds unrelated files."""

        def create_on_host() -> None:
            if self.directory.is_file():
                raise InputError(f"{self.directory} is a file, not a directory")
            paths = (path for pattern in ("*", "*/*") for path in self.directory.glob(pattern))
            names = (path.relative_to(self.directory).as_posix() for path in paths)
            # In this order, because another process may write the first event during the listing.
            is_usable = self.allows_other_files or all(map(_PARTIAL_STUDY_PATH.fullmatch, names))
            if not (is_usable or self.read_init_event()):
                raise InputError(f"{self.directory} holds other files; choose a new or empty directory")
            for name in (EVENT_DIRECTORY, ARRAY_DIRECTORY):
                (self.directory / name).mkdir(parents=True, exist_ok=True)
            _sync_directory(self.directory)

        hosts.call_on_primary_host(create_on_host)

    def get_event_path(self, index: int) -> Path:
        return self.directory / EVENT_DIRECTORY / f"{index:06}.json"

    def read_init_event(self) -> Event:
        """Return event 0, or `{}` if `directory` holds no study."""
        if not storage.path_exists(path := self.get_event_path(0)):
            return {}
        if (event := storage.read_json(path)).get("event") != "init":
            raise InputError(f"{path} is not the init event of a study")
        return event

    def read_events(self, start: int = 0, stop: int | None = None) -> list[Event]:
        """Return the events from index `start` up to `stop`, by default up to the end."""
        # A listing makes an NFS client query the server, whereas a lookup of the next name can hit its cache.
        stop = hosts.call_on_primary_host(self._count_events) if stop is None else stop
        return [storage.read_json(self.get_event_path(index)) for index in range(start, stop)]

    def append_event(self, index: int, event: Event) -> bool:
        """Write `event` at `index`. Return False if another writer has taken that index."""

        def link_event() -> bool:
            path = self.get_event_path(index)
            temporary_path = path.with_name(f".{uuid.uuid4().hex}{storage.TEMPORARY_SUFFIX}")
            try:
                storage.write_json(temporary_path, event)
                os.link(temporary_path, path)
            except FileExistsError:
                # NFS also reports this for a successful link whose request was retransmitted.
                if temporary_path.stat().st_nlink < 2:
                    return False
            finally:
                temporary_path.unlink(missing_ok=True)
            _sync_directory(path.parent)
            return True

        return hosts.call_on_primary_host(link_event)

    def store_arrays(self, **arrays: np.ndarray) -> str:
        """Write `arrays` and return their digest. They belong to the study once an event names it."""
        digest = compute_digest(**arrays)
        if not self.has_valid_arrays(digest):
            storage.write_arrays(self._get_array_path(digest), **arrays)
        hosts.call_on_primary_host(lambda: _sync_directory(self.directory / ARRAY_DIRECTORY))
        return digest

    def load_arrays(self, digest: str) -> dict[str, np.ndarray]:
        """Return the arrays stored under `digest`, or raise `InputError` if they are missing or damaged."""
        arrays = storage.read_arrays(path := self._get_array_path(digest))
        if compute_digest(**arrays) != digest:
            raise InputError(f"{path}: the content does not match the digest in the file name")
        return arrays

    def has_valid_arrays(self, digest: str) -> bool:
        return storage.is_readable(lambda: self.load_arrays(digest))

    def _get_array_path(self, digest: str) -> Path:
        return self.directory / ARRAY_DIRECTORY / f"{digest}.npz"

    def _count_events(self) -> int:
        directory = self.directory / EVENT_DIRECTORY
        names = os.listdir(directory) if directory.is_dir() else []
        return 1 + max((int(name[:-5]) for name in names if re.fullmatch(r"\d+\.json", name)), default=-1)


@dataclass
class StudyState:
    """The result of applying `events` in order."""

    events: list[Event] = field(default_factory=list)
    budget: int = 0
    tasks_digest: str = ""
    pending: dict[Source, Event] = field(default_factory=dict)  # the `ask` event of each
    completed: dict[Source, Event] = field(default_factory=dict)  # the `tell` or `fail` event, in their order
    picks: dict[Source, Pick] = field(default_factory=dict)
    unscored_policies: dict[Source, str | None] = field(default_factory=dict)  # the path, if it has one
    curve_digests: dict[Source, str] = field(default_factory=dict)
    row_tasks_digests: dict[Source, str] = field(default_factory=dict)  # `tasks_digest` when the row was told
    failure_counts: Counter[Source] = field(default_factory=Counter)
    decisions: list[Decision] = field(default_factory=list)
    assignment_digest: str | None = None  # of a finished run; any later event clears it

    def apply_event(self, event: Event) -> None:
        kind, source = event["event"], decode_source(event.get("task", -1))
        self.assignment_digest = event.get("leaders")
        match kind:
            case "init" | "budget" | "tasks":
                self.budget = event.get("budget", self.budget)
                self.tasks_digest = event.get("tasks", self.tasks_digest)
            case "plan":
                self.decisions.append(Decision(len(self.completed), event["reason"], event["verdict"]))
            case "ask":
                self.pending[source] = event
                self.picks[source] = Pick(event["task"], event["strategy"], event["verdict"])
            case "trained":
                self.unscored_policies[source] = event["policy"]
                if event.get("curve"):
                    self.curve_digests[source] = event["curve"]
            case "tell" | "fail" | "release":
                self.unscored_policies.pop(source, None)
                self.pending.pop(source, None)
                self.row_tasks_digests[source] = self.tasks_digest
                self.failure_counts[source] += kind == "fail"
                if self.get_status(source) == "failed":
                    del self.completed[source]
                if kind == "tell" or (kind == "fail" and not event["retry"]):
                    self.completed[source] = event
            case "rescore":
                for source, digest in list_told_rows(event):
                    self.completed[source] = self.completed[source] | {"row": digest}
                    self.row_tasks_digests[source] = self.tasks_digest
            case "assign":
                pass
            case _:
                raise InputError(f"unknown event {kind!r}")
        self.events.append(event)

    def get_status(self, source: Source) -> SourceStatus:
        if source in self.completed:
            return "told" if self.completed[source]["event"] == "tell" else "failed"
        return "pending" if source in self.pending else "free"

    def get_events_by_status(self, status: SourceStatus) -> dict[Source, Event]:
        """Return the `tell` or the `fail` event of each source that is "told" or "failed"."""
        return {
            source: event for source, event in self.completed.items() if self.get_status(source) == status
        }

    @property
    def used_budget(self) -> int:
        """The training runs that are pending or told. Failed and released ones do not count."""
        told_events = self.get_events_by_status("told").values()
        return len(self.pending) + sum(event.get("runs", 1) for event in told_events)

    @property
    def is_round_closed(self) -> bool:
        """Whether tasks are pending and another event has followed the last `ask`."""
        return bool(self.pending) and self.events[-1]["event"] != "ask"


def list_told_rows(event: Event) -> list[tuple[Source, str]]:
    """Return the source and the array digest of each row that `event` records."""
    entries = [event] if event["event"] == "tell" else event.get("rows", [])
    return [(decode_source(entry["task"]), entry["row"]) for entry in entries]


def compute_digest(**arrays: np.ndarray) -> str:
    """Return the file name, without suffix, under which `arrays` are stored."""
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:24]


def _sync_directory(directory: Path) -> None:
    """Make the new entries of `directory` survive a power failure. Windows cannot open a directory."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
