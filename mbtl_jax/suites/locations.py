"""The import locations of the custom suites that this user has run, kept in the user's state directory.

A run's directory can come from anyone, so no module that it names is ever imported.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from mbtl_jax.io import storage
from mbtl_jax.suites import Suite, load_suite


def save_suite_location(run_identity: str, name: str) -> None:
    """Record that the run `run_identity` used the suite `name`, of the form `module:attribute`."""
    module = name.partition(":")[0]
    if file := getattr(sys.modules.get(module), "__file__", None):
        path = Path(file).resolve()
        import_root = path.parents[module.count(".") + (path.stem == "__init__")]
        with suppress(OSError):  # Without a writable state directory, the user passes the suite again.
            storage.write_file(
                _get_record_path(run_identity), json.dumps({"suite": name, "path": str(import_root)})
            )


def load_recorded_suite(run_identity: str) -> Suite | None:
    """Import the suite that `save_suite_location` recorded for `run_identity`, if any."""
    if not (path := _get_record_path(run_identity)).is_file():
        return None
    record = json.loads(path.read_text(encoding="utf-8"))
    if record["path"] not in sys.path:
        sys.path.append(record["path"])
    return load_suite(record["suite"])


def _get_record_path(run_identity: str) -> Path:
    return user_state_path("mbtl_jax") / "suites" / f"{run_identity}.json"
