"""The exception for invalid input, and the checks that several packages share."""

from collections.abc import Iterable

MAX_SEED = 2**32 - 1  # Without x64, `jax.random.key` keeps only the low 32 bits of a seed.


class InputError(ValueError):
    """An argument or a file is invalid. The message is one line that names the cause."""


def check_seed(seed: int) -> None:
    """Raise `InputError` unless `seed` is between 0 and `MAX_SEED`."""
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed must be between 0 and {MAX_SEED}, not {seed}")


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Build the error for a name that is not one of `choices`.

    Args:
        kind: What the name refers to, such as "axis" or "suite".
        name: The invalid name.
        choices: The valid names.

    Returns:
        The error, for the caller to raise.
    """
    return InputError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")
