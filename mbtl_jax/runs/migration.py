"""Building the event log of a format 1 run, which stored only `picks.json` and one row file for each pick."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.io import hosts, storage
from mbtl_jax.io.task_tables import TaskTable
from mbtl_jax.studies.event_log import ARRAY_DIRECTORY, EVENT_DIRECTORY, Event, EventLog
from mbtl_jax.tasks.sets import Tasks


def migrate_format1_run(directory: Path, manifest: Mapping[str, Any]) -> None:
    """Add an event log to the run in `directory`. The events are moved in last, so a kill changes nothing."""

    def install_log() -> None:
        temporary_directory = directory / f".log{storage.TEMPORARY_SUFFIX}"
        for stale_directory in (temporary_directory, directory / ARRAY_DIRECTORY):
            shutil.rmtree(stale_directory, ignore_errors=True)
        write_format1_log(directory, manifest, EventLog(temporary_directory), skips_damaged_rows=True)
        for name in (ARRAY_DIRECTORY, EVENT_DIRECTORY):
            (temporary_directory / name).rename(directory / name)
        temporary_directory.rmdir()

    hosts.call_on_primary_host(install_log)


def write_format1_log(
    directory: Path, manifest: Mapping[str, Any], log: EventLog, skips_damaged_rows: bool = False
) -> None:
    """Write the events of the run in `directory` into the empty `log`.

    With `skips_damaged_rows`, a policy whose row file is damaged counts as trained but not scored.
    """
    log.create_directories()
    time = (directory / "run.json").stat().st_mtime
    for index, event in enumerate(_iterate_events(directory, manifest, log, skips_damaged_rows)):
        log.append_event(index, {**event, "time": time})


def _iterate_events(
    directory: Path, manifest: Mapping[str, Any], log: EventLog, skips_damaged_rows: bool
) -> Iterator[Event]:
    settings, task_table = manifest["settings"], TaskTable.from_any(Tasks.from_dict(manifest["tasks"]))
    yield {
        "event": "init",
        "settings": {"seed": settings["seed"], "minimise": False, "method": settings["method"]},
        "budget": settings["budget"],
        "tasks": log.store_arrays(**task_table.to_arrays()),
        "made": {name: manifest[name] for name in ("versions", "device")},
    }
    for pick in storage.read_optional_json(directory / "picks.json").get("picks", []):
        task = pick["task"]
        policy_path, row_path = f"policies/task-{task}.safetensors", directory / f"rows/task-{task}.npz"
        yield {"event": "ask", **pick, "worker": None}
        yield {"event": "trained", "task": task, "policy": policy_path}
        read_rows = partial(storage.read_arrays, row_path)
        if not (storage.is_readable(read_rows) if skips_damaged_rows else row_path.exists()):
            continue
        rows = {name: row.astype("<f8") for name, row in read_rows().items()}
        if np.isnan(rows["returns"]).all():
            yield {"event": "fail", "task": task, "retry": False, "reason": "no return was finite"}
        else:
            note = {name: settings[name] for name in ("episodes", "held_out")}
            digest = log.store_arrays(**rows)
            yield {"event": "tell", "task": task, "row": digest, "policy": policy_path, "note": note}
