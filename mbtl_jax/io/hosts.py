"""File access in a multi-host run: every process runs the same code, and only process 0 uses the disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from mbtl_jax.errors import InputError

# Not the same as "JAX is distributed": outside `enable_distributed_io`, a process may use files on its own.
_is_distributed = ContextVar("is_distributed", default=False)


@contextmanager
def enable_distributed_io() -> Iterator[None]:
    """Make `call_on_primary_host` a collective operation, if `jax.distributed` has several processes.

    Inside this context, all processes must make the same sequence of calls to it.
    """
    import jax  # Imported locally in this module, so that a single process can use files without JAX.

    token = _is_distributed.set(jax.process_count() > 1)
    try:
        yield
    finally:
        _is_distributed.reset(token)


def call_on_primary_host[T](function: Callable[[], T]) -> T:
    """Call `function` in process 0, and broadcast its result or its exception to all processes.

    Outside `enable_distributed_io`, this is an ordinary call.

    Args:
        function: Takes no arguments, and returns a value that msgpack can serialize.

    Returns:
        The result of `function`, in every process.
    """
    if not _is_distributed.get():
        return function()
    import jax
    from flax.serialization import msgpack_restore, msgpack_serialize

    message: dict[str, Any] = {}
    if jax.process_index() == 0:
        token = _is_distributed.set(False)  # Nested calls must not broadcast.
        try:
            message["result"] = msgpack_serialize({"value": function()})
        except InputError as error:
            message["input_error"] = str(error)
        except OSError as error:
            message["os_error"] = [error.errno, error.strerror, error.filename and str(error.filename)]
        except Exception as error:  # Without a broadcast, the other processes would block indefinitely.
            _broadcast_bytes(msgpack_serialize({"exception": repr(error)}))
            raise
        finally:
            _is_distributed.reset(token)
    message = msgpack_restore(_broadcast_bytes(msgpack_serialize(message)))
    if "input_error" in message:
        raise InputError(message["input_error"])
    if "os_error" in message:
        raise OSError(*message["os_error"])
    if "exception" in message:
        raise RuntimeError(f"the first process failed with {message['exception']}")
    return msgpack_restore(message["result"])["value"]


def _broadcast_bytes(message: bytes) -> bytes:
    """Return the `message` of process 0 in every process."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    length = int(broadcast_one_to_all(np.int32(len(message))))
    padded_length = max(4096, 1 << length.bit_length())  # A power of two, since each length is compiled.
    words = np.frombuffer(message.ljust(padded_length, b"\0"), np.uint32)
    return broadcast_one_to_all(words).tobytes()[:length]
