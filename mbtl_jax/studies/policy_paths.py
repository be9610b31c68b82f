"""The policy paths in a study's events. A relative one refers to the working directory of its writer."""

import glob
import os
from pathlib import Path

from mbtl_jax.errors import InputError
from mbtl_jax.studies.event_log import Event

POLICY_FIELDS = ("policy", "working_directory", "study_directory")


def make_policy_record(policy: str | Path | None, study_directory: Path) -> Event:
    """Return the event fields that locate `policy`. It is stored as given, since it need not be a path."""
    record = {"policy": None if policy is None else str(policy)}
    # The paths in a run are relative to its directory.
    if not policy or os.path.isabs(policy) or (study_directory / "run.json").exists():
        return record
    return record | {"working_directory": os.getcwd(), "study_directory": str(study_directory.resolve())}


def resolve_policy_path(record: Event, study_directory: Path) -> str | None:
    """Return the path under which this process finds the policy of `record`."""
    policy, study_directory = record["policy"], study_directory.resolve()
    if not policy or os.path.isabs(policy):
        return policy
    if "working_directory" not in record:
        return _search_policy_path(policy, study_directory)
    original = Path(record["working_directory"], policy)
    # The path of the file if it was moved with the study.
    moved = Path(os.path.normpath(study_directory / os.path.relpath(original, record["study_directory"])))
    candidates = [moved, original] if moved.is_relative_to(study_directory) else [original, moved]
    return select_policy_path(policy, [*candidates, study_directory / policy])


def select_policy_path(policy: str, candidates: list[Path]) -> str:
    """Return the first existing candidate, and never an unrelated file `policy` of the working directory.

    The result is `policy` itself where that names the same file, or no file at all, as a URL does.
    """
    path = next(filter(is_existing_policy, candidates), None)
    if path is None:
        return str(candidates[0]) if is_existing_policy(policy) else policy
    return policy if _is_same_path(path, policy) else str(path)


def is_same_policy(previous: Event, record: Event, study_directory: Path) -> bool:
    """Return whether two records name one policy."""
    if not (previous["policy"] and record["policy"]) or (
        "working_directory" not in previous and not os.path.isabs(previous["policy"])
    ):
        return previous["policy"] == record["policy"]
    return _is_same_path(*(str(resolve_policy_path(each, study_directory)) for each in (previous, record)))


def _search_policy_path(policy: str, study_directory: Path) -> str:
    """Resolve the path of an event that has no working directory, if only one file can be meant."""
    candidates = (Path(directory, policy) for directory in (".", study_directory, study_directory.parent))
    paths = sorted({path.resolve() for path in candidates if is_existing_policy(path)})
    if len(paths) > 1:
        raise InputError(
            f"the policy path {policy!r} can mean {paths[0]} or {paths[1]}; tell the same result and policy"
            " again from the directory that the path is relative to"
        )
    return select_policy_path(policy, paths) if paths else policy


def _is_same_path(first: str | Path, second: str | Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def is_existing_policy(path: str | Path) -> bool:
    """Return whether `path` exists, with or without a suffix: Stable-Baselines3 saves "0" as "0.zip"."""
    return os.path.exists(path) or bool(glob.glob(glob.escape(str(path)) + ".*"))
