"""Stored action-bound expressions must agree with the function that they were traced from."""

import json
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

from mbtl_jax.deployment.onnx_graph import Graph
from mbtl_jax.envs.action_bounds import ActionBounds, trace_action_bounds

DEFAULTS = {"force": 1.0, "gear": 1, "is_boosted": False, "unused": 0.0}


def compute_bounds(context):
    force, gear, is_boosted, _ = (DEFAULTS | context).values()
    smooth = [jnp.exp(-force), jnp.log(force), jnp.sin(force), jnp.cos(force), jnp.tanh(force), force**1.5]
    piecewise = [jnp.clip(force, 0.5, 2), abs(1 - force), jnp.round(force), jnp.square(force) / gear]
    comparisons = [force < 1, force <= 1, force > 1, force >= 1, gear == 2, gear != 2]
    others = [jnp.where(is_boosted, 2, force), jnp.array([force, 5, 7])[gear], jnp.array([0, force])[1]]
    return -1.0 * jnp.asarray(gear), jnp.array(smooth + piecewise + comparisons + others)


def test_expressions_match_function_in_jax_and_onnx():
    columns = {"force": [0.3, 1, 2.7], "gear": [2, 1, 2], "is_boosted": [False, True, False]}
    expected = jax.jit(jax.vmap(compute_bounds))(
        {name: np.array(values) for name, values in columns.items()}
    )[1]
    stored = json.dumps(asdict(trace_action_bounds(compute_bounds, DEFAULTS, expected.shape[1:])))
    bounds = ActionBounds(**json.loads(stored))
    assert bounds.defaults.keys() == columns.keys()

    inputs, graph = {name: np.float32(values)[:, None] for name, values in columns.items()}, Graph()
    high = bounds.evaluate(graph, {name: graph.add_input(name, (1,)) for name in inputs})[1]
    graph.add_output("high", high, expected.shape[1:])
    session = onnxruntime.InferenceSession(graph.serialize_model({}))
    for actual in jax.jit(lambda inputs: bounds.evaluate(jnp, inputs))(inputs)[1], *session.run(None, inputs):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
