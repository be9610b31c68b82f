"""Atomic, versioned files, and output directories that are locked and bound to one set of settings.

In a multi-host run only process 0 may use the disk. The five file system primitives below and the directory
lock are the only functions here that depend on `hosts` for that.
"""

import errno
import io
import json
import os
import platform
import reprlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mbtl_jax.errors import InputError
from mbtl_jax.io import hosts, migrations

FORMAT_VERSION = 3  # written into every file that is read back
TEMPORARY_SUFFIX = ".unfinished"
_LOCK_FILE = ".lock"


def write_file(path: Path, content: bytes | str) -> None:
    """Replace `path` atomically. After a kill or a full disk, it has either the old or the new content."""
    hosts.call_on_primary_host(lambda: _write_atomically(path, content))


def read_file(path: Path) -> bytes:
    """Return the content of `path`."""
    return hosts.call_on_primary_host(path.read_bytes)


def path_exists(path: Path) -> bool:
    """Return whether `path` exists."""
    return hosts.call_on_primary_host(path.exists)


def remove_file(path: Path) -> None:
    """Delete `path` if it exists."""
    hosts.call_on_primary_host(lambda: path.unlink(missing_ok=True))


def list_files(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted paths in `directory` that match the glob `pattern`."""
    return list(map(Path, hosts.call_on_primary_host(lambda: sorted(map(str, directory.glob(pattern))))))


def _write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` to a temporary file, flush it to the disk, and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def to_json_value(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """Convert a value to a type that JSON supports. Serves as the `default` of `json.dumps`.

    Args:
        value: NumPy and JAX arrays and scalars become lists and numbers. JSON's scalars are unchanged.
        fallback: Converts a value of any other type. Without it, such a value raises `TypeError`.

    Returns:
        A JSON-serializable value.
    """
    if hasattr(type(value), "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | Real):
        return value
    if fallback is None:
        raise TypeError(f"a value of type {type(value).__name__} is not JSON-serializable")
    return fallback(value)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` and the format version to a JSON file, atomically."""
    text = json.dumps({"format": FORMAT_VERSION, **content}, indent=1, default=to_json_value)
    write_file(path, text + "\n")


def write_arrays(path: Path, **arrays: Any) -> None:
    """Write `arrays` and the format version to a compressed .npz file, atomically."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, format=FORMAT_VERSION, **arrays)
    write_file(path, buffer.getvalue())


@contextmanager
def wrap_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Convert any exception in this context to an `InputError` that names the file.

    Args:
        path: The file that is being read.
        kind: The expected type of file, for the message about a corrupt one.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except Exception as error:  # Each parser raises its own exception types for a corrupt file.
        raise InputError(f"{path}: not a readable {kind}") from error


def is_readable(read: Callable[[], Any]) -> bool:
    """Test whether a file can be read.

    Args:
        read: Reads the file under `wrap_read_errors`.

    Returns:
        False if the file is missing or corrupt. Other I/O errors, such as a denied permission, propagate.
    """
    try:
        read()
    except InputError as error:
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
            raise
        return False
    return True


def check_format_version(stored: Any) -> int:
    """Return the `stored` format version as an int. Raise `InputError` if it exceeds `FORMAT_VERSION`."""
    if int(stored) > FORMAT_VERSION:
        raise InputError(
            f"format {int(stored)} is newer than this release reads ({FORMAT_VERSION}); upgrade mbtl_jax"
        )
    return int(stored)


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a file from `write_json`, migrated to the current format."""
    with wrap_read_errors(path, "JSON file of mbtl_jax"):
        content = json.loads(read_file(path))
        return migrations.migrate_json(content, check_format_version(content.pop("format")))


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return `read_json(path)`, or `{}` if the file does not exist."""
    return read_json(path) if path_exists(path) else {}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file, migrated to the current format. Nothing is unpickled."""
    with wrap_read_errors(path, ".npz file of non-pickled arrays"):
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(read_file(path)), allow_pickle=False))
        return migrations.migrate_arrays(arrays, check_format_version(arrays.pop("format", FORMAT_VERSION)))


def get_provenance() -> dict[str, Any]:
    """Return the library versions and the device kind, to be stored with a result."""
    import jax  # Imported locally, so that reading and writing files does not wait for it.

    libraries = {name: version(name) for name in ("mbtl_jax", "jax", "flax", "optax", "gymnax", "brax")}
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "device": jax.devices()[0].device_kind,
    }


def check_settings_match(path: Path, stored: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise `InputError` for the first setting that differs, so that incompatible results are not mixed.

    Args:
        path: The file or directory of the stored results, for the message.
        stored: Their settings, as read from JSON.
        expected: The requested settings. Keys that only `stored` has are ignored.
    """
    for name, value in json.loads(json.dumps(expected, default=to_json_value)).items():
        if stored.get(name) != value:
            difference = _describe_difference(name, stored.get(name, "not recorded"), value)
            raise InputError(
                f"{path} holds results made with {difference}; use the stored settings or another --out"
            )


def _describe_difference(name: str, stored: Any, requested: Any) -> str:
    """Describe two values of the setting `name`. Of two dicts, show the first entry that differs."""
    if not isinstance(requested, dict | list):
        return f"{name} = {stored}, not {requested}"
    label = ""
    if isinstance(stored, dict) and isinstance(requested, dict):
        key = next(key for key in requested | stored if stored.get(key, ...) != requested.get(key, ...))
        label, stored, requested = f"{key}=", stored.get(key), requested.get(key)
    return f"other {name} (stored {label}{reprlib.repr(stored)}, requested {label}{reprlib.repr(requested)})"


@contextmanager
def lock_output_directory(
    manifest: Path,
    settings: Mapping[str, Any],
    *,
    overwrite_manifest: bool = False,
    wait: bool = False,
    **content: Any,
) -> Iterator[None]:
    """Lock an output directory for this context, and write or verify its manifest.

    The directory must be new, be empty, or have a manifest with the same `settings`.

    Args:
        manifest: The path of the manifest, a JSON file in the directory.
        settings: The settings that determine the results.
        overwrite_manifest: Replace an existing manifest. For a directory that has no results yet.
        wait: Block while another process has the lock, instead of raising `InputError`.
        **content: Further entries of a new manifest.
    """
    with ExitStack() as stack:
        hosts.call_on_primary_host(lambda: _create_and_lock_directory(manifest, wait, stack))
        if path_exists(manifest) and not overwrite_manifest:
            check_settings_match(manifest.parent, read_json(manifest)["settings"], settings)
        else:
            write_json(manifest, {"settings": settings, **get_provenance(), **content})
        yield


def _create_and_lock_directory(manifest: Path, wait: bool, stack: ExitStack) -> None:
    """Create the directory of `manifest`, reject unrelated files in it, and push its lock onto `stack`."""
    directory = manifest.parent
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    if not manifest.exists() and any(
        not path.name.endswith((_LOCK_FILE, TEMPORARY_SUFFIX)) for path in directory.iterdir()
    ):
        raise InputError(f"{directory} holds other files; choose a new or empty directory")
    stack.enter_context(lock_directory(directory, wait))


def lock_directory(directory: Path, wait: bool = False) -> AbstractContextManager[Any]:
    """Acquire an exclusive inter-process lock on a directory.

    Args:
        directory: The directory to lock.
        wait: Block while another process has the lock, instead of raising `InputError`.

    Returns:
        A context manager that releases the lock on exit.
    """
    try:
        # A soft lock is a marker file that outlives a killed job, and blocks its restart on another host.
        return FileLock(directory / _LOCK_FILE, fallback_to_soft=False).acquire(blocking=wait)
    except Timeout:
        raise InputError(f"another process has locked {directory}") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        cause = "its file system has no locks, as on NFS without its lock service or Lustre without flock"
        raise InputError(f"{directory} cannot be locked: {cause}; choose another file system") from error
