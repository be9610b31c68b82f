"""A SIGINT during a garbage collector callback must still interrupt the program."""

import gc
import signal
import time

import pytest

import mbtl_jax as mbtl
from mbtl_jax import cli


@pytest.fixture(autouse=True)
def _use_default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_in_gc_callback(seconds):
    def send_interrupt(*_):
        gc.callbacks.remove(send_interrupt)
        signal.raise_signal(signal.SIGINT)

    gc.callbacks.append(send_interrupt)
    gc.collect(0)
    time.sleep(seconds)


@pytest.mark.parametrize("seconds", [0, 10], ids=["before_return", "before_blocking_call"])
def test_command_exits_with_130(monkeypatch, seconds):
    statuses, start = [], time.monotonic()
    monkeypatch.setattr("os._exit", statuses.append)
    monkeypatch.setattr(mbtl, "check", lambda _: interrupt_in_gc_callback(seconds))
    cli.main(["check", "cartpole"])
    assert statuses == [130] and time.monotonic() - start < 10


@pytest.mark.parametrize(
    ("function", "first_call"), [("run", "resolve_run_config"), ("matrix", "prepare_suite")]
)
def test_library_call_raises_keyboard_interrupt(monkeypatch, function, first_call):
    monkeypatch.setattr(
        f"mbtl_jax.workflows.training.{first_call}", lambda *_, **__: interrupt_in_gc_callback(10)
    )
    with pytest.raises(KeyboardInterrupt):
        getattr(mbtl, function)("cartpole", "unused.npz")


def test_run_study_raises_keyboard_interrupt():
    tasks = mbtl.grid(mbtl.Axis("x", 0, 4, 5))
    with pytest.raises(KeyboardInterrupt):
        mbtl.run_study(tasks, lambda _: interrupt_in_gc_callback(2), lambda *_: 1, 2, method="random")
