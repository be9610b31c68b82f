"""On a CPU the kernels run in Pallas's interpreter, one at a time."""

import pytest

from mbtl_jax.envs.walker import episode
from mbtl_jax.kernels import dispatch
from mbtl_jax.training import devices
from mbtl_jax.training.ppo import kernel_checks


@pytest.fixture(autouse=True)
def _isolate_checks(monkeypatch):
    monkeypatch.setattr(devices, "get_thread_count", lambda: 1)
    yield
    episode.check_step_kernel.cache_clear()
    for name in ("forward", "update", "rollout", "episodes"):
        getattr(kernel_checks, f"check_{name}_kernel").cache_clear()


@pytest.fixture
def failing_checks(monkeypatch):
    """Simulate a supported GPU, on which the kernels named in the returned set fail their check."""
    names = set()
    monkeypatch.setattr(dispatch, "has_supported_device", lambda: True)
    monkeypatch.setattr(dispatch, "verify_kernel", lambda name, *_: name not in names)
    return names
