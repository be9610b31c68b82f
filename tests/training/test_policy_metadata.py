"""A policy's action bounds and context scale are part of its pytree structure, compared by value."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.envs.action_bounds import trace_action_bounds
from mbtl_jax.training.policy import ContextInput, stack_policies


def make_policy(max_mass=3.0, bound_factor=2.0):
    def compute_bounds(context):
        return -bound_factor * context["power"], bound_factor * context["power"]

    space = mbtl.Box([-2], [2], bounds=trace_action_bounds(compute_bounds, {"power": 2 / bound_factor}, (1,)))
    scale = mbtl.grid(mbtl.Axis("mass", 1, max_mass, 5), mbtl.Axis.categories("road", ["ice", "sand", "tar"]))
    return mbtl.Policy(np.zeros(1, np.float32), space, _context_input=ContextInput(True, scale))


@pytest.mark.parametrize("change", [{"max_mass": 9.0}, {"bound_factor": 4.0}], ids=["scale", "bounds"])
def test_jit_returns_metadata_of_its_argument(change):
    copy_policy = jax.jit(lambda policy: policy)
    for policy in make_policy(), make_policy(**change):
        copy = copy_policy(policy)
        assert copy.actions.bounds == policy.actions.bounds
        assert copy._context_input.scale.contexts.max() == policy._context_input.scale.contexts.max()


def test_rebuilt_and_loaded_policies_share_one_trace(tmp_path):
    traces, policy = [], make_policy()
    count_traces = jax.jit(traces.append)
    mbtl.save_policy(tmp_path / "policy", policy)
    for equal_policy in policy, make_policy(), mbtl.load_policy(tmp_path / "policy", like=policy):
        count_traces(equal_policy)
    assert len(traces) == 1


def test_stack_keeps_only_common_metadata():
    policy = make_policy()
    common = stack_policies([policy, make_policy()])
    assert common._context_input == policy._context_input and common.actions.bounds == policy.actions.bounds
    without_metadata = mbtl.Policy(policy.weights, replace(policy.actions, bounds=None))
    mixed = stack_policies([policy, without_metadata])
    assert len(mixed) == 2 and not mixed._context_input.is_recorded and mixed.actions.bounds is None
