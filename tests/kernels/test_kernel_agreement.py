"""Each kernel against the plain path, by the checks that a GPU runs before it uses one."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.kernels import dispatch, network
from mbtl_jax.training import distributions
from mbtl_jax.training.ppo import kernel_checks, kernel_ppo
from mbtl_jax.training.ppo.networks import MLP


@pytest.fixture(autouse=True)
def _tighten_tolerances(monkeypatch):
    monkeypatch.setattr(kernel_checks, "TOLERANCES", dict.fromkeys(kernel_checks.TOLERANCES, 2e-3))


@pytest.mark.parametrize(
    ("space", "feature_count", "clip_value"),
    # With 40 features, Adam's first moments no longer fit in shared memory.
    [(mbtl.Discrete(2), 4, True), (mbtl.Box((-1,) * 4, (1,) * 4), 40, False)],
    ids=["discrete", "continuous"],
)
def test_network_kernels_match_plain_path(space, feature_count, clip_value):
    shape = kernel_ppo.get_network_shape(space, feature_count)
    assert kernel_checks.check_forward_kernel(shape, distributions.get_output_size(space)).result()
    assert kernel_checks.check_update_kernel(space, feature_count, clip_value).result()


@pytest.mark.parametrize("kernel", ["rollout", "episodes"])
def test_cartpole_kernels_match_plain_path(kernel):
    suite = mbtl.suite("cartpole")
    assert getattr(kernel_checks, f"check_{kernel}_kernel")(suite.env, suite.tasks.names).result()


WALKER_CHECK = """
from mbtl_jax import compilation
from mbtl_jax.envs.walker import episode

# XLA's CPU fusion duplicates the scalarized program for each of its results.
compilation.get_compiler_options = lambda: {"xla_disable_hlo_passes": "fusion"}
episode.KERNEL_TOLERANCE = 1e-5
assert episode.check_step_kernel().result()
"""


def test_walker_step_kernel_matches_plain_path():
    # In a subprocess, since the tests' `XLA_FLAGS` make this program compile several times as slowly.
    variables = {"XLA_FLAGS": "", "PJRT_NPROC": "8", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    subprocess.run([sys.executable, "-c", WALKER_CHECK], env=os.environ | variables, check=True)


@pytest.mark.parametrize("name", ["traffic", "crop", "acrobot"])
def test_unsupported_simulator_is_rejected_without_warning(name, caplog):
    suite = mbtl.suite(name)
    assert not kernel_checks.check_episodes_kernel(suite.env, suite.tasks.names).result()
    assert not caplog.text


def test_features_beyond_float16_match_plain_path():
    rng, mlp = np.random.default_rng(0), MLP(64, 2, 2)
    features = (rng.normal(size=(3, 64)) * np.logspace(0, 12, 64)).astype(np.float32)
    weights = mlp.init(jax.random.key(0), features)
    packed = kernel_ppo.PackedMLP(network.NetworkShape(3, 2), 2)
    actual = jax.jit(packed.apply)(packed.pack_weights(weights), features)
    assert dispatch.compute_relative_error(actual, mlp.apply(weights, features)) < 0.02


def test_large_value_errors_and_small_std_match_plain_path():
    space, ppo = mbtl.Box((-1,), (1,)), replace(mbtl.PPO(), bfloat16=False, learning_rate=1e-6)
    parameters, moments, offsets = kernel_checks.draw_update_inputs(space, 3)
    run_update = {
        uses_kernel: jax.jit(partial(kernel_checks.compute_update, ppo, space, uses_kernel))
        for uses_kernel in (False, True)
    }
    # With zero output weights the actor's mean is exact in float16, however small its standard deviation.
    actor = jax.tree.map(np.zeros_like, parameters.actor)
    cases = [
        (parameters, offsets._replace(target=1e7 * offsets.target)),
        (
            parameters._replace(actor=actor, log_std=np.float32([-12])),
            offsets._replace(sample=6e-6 * offsets.sample),
        ),
    ]
    for parameters, offsets in cases:
        first_moments = [run_update[each](parameters, 0 * moments, offsets)[2] for each in (True, False)]
        assert dispatch.compute_relative_error(*first_moments) < 0.01
