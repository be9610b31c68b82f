"""The states in which a kill can leave a command's output directory."""

import os
import shutil
import threading

import pytest


def record_kill_states(directory, command):
    """Run `command(directory)` once, and return a copy of `directory` from after each change to its files.

    Files are written to a temporary name and then renamed or linked, so these are all states that SIGKILL
    can leave, apart from temporary files. Consecutive equal states are returned once.
    """
    copies, states, lock = [], [None], threading.RLock()

    def copy_after(operation):
        def call_and_copy(*arguments, **keywords):
            with lock:
                operation(*arguments, **keywords)
                paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
                state = {path: path.read_bytes() for path in paths}
                if state != states[-1]:
                    states.append(state)
                    copies.append(directory.with_name(f"{directory.name}-kill-{len(copies)}"))
                    shutil.copytree(directory, copies[-1], ignore=shutil.ignore_patterns(".*"))

        return call_and_copy

    directory.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, copy_after(getattr(os, name)))
        command(directory)
    assert len(copies) > 1
    return copies
