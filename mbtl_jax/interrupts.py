"""Redelivery of a `KeyboardInterrupt` that arrives where Python cannot propagate exceptions."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

RETRY_SECONDS = 0.05


@contextmanager
def preserve_interrupts() -> Iterator[None]:
    """Re-raise a `KeyboardInterrupt` that Python dropped in a finalizer or a garbage collector callback.

    JAX registers such a callback, and Python only passes its exceptions to `sys.unraisablehook`.
    """
    if threading.current_thread() is not threading.main_thread():  # Only it handles signals.
        yield
        return
    previous_hook, timers = sys.unraisablehook, list[threading.Timer]()

    def send_interrupt() -> None:
        timers.clear()
        if hasattr(signal, "pthread_kill"):  # Unlike `interrupt_main`, this also ends a blocking call.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            _thread.interrupt_main()

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if not issubclass(unraisable.exc_type, KeyboardInterrupt):
            previous_hook(unraisable)
        elif not timers:  # Delayed, since an interrupt inside this hook would be dropped too.
            timers.append(timer := threading.Timer(RETRY_SECONDS, send_interrupt))
            timer.start()

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for timer in list(timers):
            timer.cancel()
            raise KeyboardInterrupt
