"""The source of a policy: the index of the task that it was trained on, or a generalist.

Files and public results hold every source as one integer. `encode_source` and `decode_source` convert at
those two boundaries.
"""

from dataclasses import dataclass

from mbtl_jax.tasks.sets import GENERALIST


@dataclass(frozen=True, order=True)
class Generalist:
    """A policy that is trained on all tasks. In a run, stage s continues the training of stage s - 1."""

    stage: int = 0


type Source = int | Generalist


def encode_source(source: Source) -> int:
    """Return a task index unchanged, and `GENERALIST + stage` for a generalist."""
    return GENERALIST + source.stage if isinstance(source, Generalist) else source


def decode_source(code: int) -> Source:
    """Return the source that `encode_source` maps to `code`."""
    return Generalist(int(code) - GENERALIST) if code >= GENERALIST else int(code)
