import gc
import os
from pathlib import Path

import jax
import pytest

from mbtl_jax import compilation

# Most of the tests' time is compilation, so they and their subprocesses disable optimisations.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
os.environ["XLA_FLAGS"] = " ".join(
    ["--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true", os.environ.get("XLA_FLAGS", "")]
)
gc.set_threshold(50_000)  # Tracing allocates many objects, and JAX's caches make each collection long.
# With fewer threads Pallas's interpreter deadlocks on a kernel of two warpgroups.
with pytest.MonkeyPatch.context() as _patch:
    _patch.setenv("PJRT_NPROC", "8")
    jax.devices()


@pytest.fixture
def optimised():
    """For a test that spends its time in compiled code."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="module")
def _skip_rasterization(request):
    """Most modules write reports only as a side effect. They build every figure, but do not rasterize it."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("report", "cli", "tasks"):
            patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """The tests compile thousands of different programs, most of them outside `run` and `matrix`."""
    yield
    compilation.release_programs_near_limit()


@pytest.fixture(autouse=True, scope="session")
def _shared_compilation_cache(tmp_path_factory):
    """Tests and the processes that they start share compiled programs, by default in a new directory."""
    # Under xdist, each worker's directory is inside that of the session.
    session = tmp_path_factory.getbasetemp()
    shared = session.parent if "PYTEST_XDIST_WORKER" in os.environ else session
    cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(shared / "compiled")
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", cache)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield
