"""Grids of tasks: validation, scaling and serialization."""

import json

import numpy as np
import pytest

import mbtl_jax as mbtl


@pytest.mark.parametrize(
    "text", ["a", "a=1:2", "a=1:2:x", "a=1:2:0", "a=1:1:3", "a=1:2:1", "a=0:2:3:log", "a=nan:1:2"]
)
def test_invalid_axis_is_rejected(text):
    with pytest.raises(mbtl.InputError, match="axis 'a"):
        mbtl.Axis.parse(text)


def test_oversized_grid_is_rejected_before_allocation():
    with pytest.raises(mbtl.InputError, match="limit"):
        mbtl.grid(*(mbtl.Axis(name, 0, 1, 1000) for name in "abcde"))


def test_scaling_spans_varying_axes_and_zeroes_constant_axis():
    tasks = mbtl.Tasks([[1, 5, 7], [10, 6, 7], [100, 9, 7]], "abc", log=["a"])
    np.testing.assert_allclose(
        tasks.scale_contexts(tasks.contexts), [[-1, -1, 0], [0, -0.5, 0], [1, 1, 0]], atol=1e-12
    )


def test_axis_override_replaces_or_appends_by_name():
    suite = mbtl.suite("cartpole", "quick", axes=["gravity=5:10:2", "masspole=0.1:0.1:1"], steps=1024)
    assert suite.tasks.names == ("masspole", "masscart", "length", "gravity")
    assert (len(suite.tasks), suite.ppo.steps, suite.budget, suite.profile) == (50, 1024, 6, "quick")


def test_serialization_round_trip_preserves_axis_kinds():
    tasks = mbtl.grid(*map(mbtl.Axis.parse, ["mass=1:9:3:log", "links=2:3:int", "road=ice,sand"]))
    assert mbtl.Tasks.from_dict(json.loads(json.dumps(tasks.to_dict()))).canonical is tasks.canonical
    assert mbtl.Tasks.from_arrays(tasks.to_arrays()).canonical is tasks.canonical
