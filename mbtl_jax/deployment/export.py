"""`export`: the controller of a run or a study as one ONNX graph."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mbtl_jax.deployment.context_estimator import EstimatingPolicy
from mbtl_jax.deployment.hidden_context import is_context_hidden, load_hidden_controller
from mbtl_jax.deployment.onnx_graph import Graph
from mbtl_jax.deployment.policy_groups import (
    PolicyGroup,
    PortfolioSource,
    has_common_interface,
    load_deployment,
    resolve_source,
)
from mbtl_jax.deployment.routing import Router
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete, get_action_shape
from mbtl_jax.errors import InputError
from mbtl_jax.io import storage
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training import distributions, normalization
from mbtl_jax.training.policy import stack_policies
from mbtl_jax.training.ppo.networks import MLP, apply_mlp, list_mlp_layers


def export(run: PortfolioSource, path: str | Path, *, suite: str | Suite | None = None) -> Path:
    """Write the controller of `deploy(run)` to a new ONNX file. The policies must have PPO's default network.

    The inputs are `context` [batch, d] in the units of the axes, with a category as its index, and
    `observation` [batch, ...], or one input `observation/KEY` for each array of a dict. The output is
    `action`. For a run with `context_mode="hidden"`, the input `memory` replaces `context`: it is zero at the
    start of an episode, and then the previous step's output `next_memory`.

    Args:
        run: A run, a study, the directory of either, or the result of `run_study`.
        path: The file to create.
        suite: As for `deploy`.

    Returns:
        `path`.
    """
    path, run, graph = Path(path), resolve_source(run, suite), Graph()
    if path.exists():
        raise InputError(f"{path} exists; choose another output file")
    if is_context_hidden(run):
        metadata = _add_hidden_controller(graph, *load_hidden_controller(run))
    else:
        metadata = _add_observing_controller(graph, *load_deployment(run))
    storage.write_file(path, graph.serialize_model(metadata))
    return path


def _check_exportable(groups: Sequence[PolicyGroup]) -> None:
    if not all(isinstance(getattr(group.policies[0], "network", None), MLP) for group in groups):
        raise InputError("only policies with PPO's default network can be exported; `deploy` accepts any")
    if not has_common_interface(groups):
        interfaces = {f"{group.observation_layout} -> {group.policies[0].actions}" for group in groups}
        raise InputError(f"one ONNX file needs one observation and action shape, not {sorted(interfaces)}")


def _add_observing_controller(graph: Graph, router: Router, groups: Sequence[PolicyGroup]) -> dict[str, str]:
    """Add the graph from context and observation to action, and return the model's metadata."""
    _check_exportable(groups)
    names, dtype = router.tasks.names, np.float64 if router.requires_float64 else np.float32
    context = graph.add_input("context", (len(names),), dtype)
    observation = _add_observation_inputs(graph, groups[0].observation_layout)
    values = [context[:, axis : axis + 1] for axis in range(len(names))]
    columns = dict(zip(names, map(graph.to_float32, values), strict=True))

    def compute_group_action(group: PolicyGroup, batch_index: Any) -> Any:
        scaled_context = group.context_scale and _scale_context(graph, group.context_scale, columns)
        action = _apply_group(graph, group, batch_index, observation, scaled_context)
        return group.rescale_action(graph, action, columns)

    policy_index = router.compute_policy_index(graph, values, dtype)
    action = _select_action(graph, groups, policy_index, compute_group_action)
    _add_action_output(graph, groups[0].policies[0].actions, action)
    return {"axes": json.dumps(names), "categories": json.dumps(router.tasks.categories)}


def _add_hidden_controller(
    graph: Graph, controller: EstimatingPolicy, groups: Sequence[PolicyGroup]
) -> dict[str, str]:
    """Add the graph from observation and memory to action and memory, and return the model's metadata."""
    _check_exportable(groups)
    estimator, router = controller.estimator, controller.weights.router
    observation = _add_observation_inputs(graph, estimator.layout)
    memory = graph.add_input("memory", (estimator.memory_size,))
    estimate, make_next_memory = estimator.estimate_context(graph, observation, memory)
    values = [estimate[:, axis : axis + 1] for axis in range(len(router.tasks.names))]

    def compute_group_action(group: PolicyGroup, batch_index: Any) -> Any:
        return _apply_group(graph, group, batch_index, observation, group.context_scale and estimate)

    policy_index = router.compute_policy_index(graph, values, np.float32)
    action = _select_action(graph, groups, policy_index, compute_group_action)
    # These bounds read no axis, so the column only supplies the batch size.
    _add_action_output(graph, controller.actions, groups[0].rescale_action(graph, action, {"": values[0]}))
    graph.add_output("next_memory", make_next_memory(action), (estimator.memory_size,))
    return {"context_mode": "hidden"}


def _add_observation_inputs(graph: Graph, layout: Layout) -> Any:
    """Declare an input for each array of the observation, and return them as [batch, features]."""
    inputs = (graph.add_input("/".join(("observation", *keys)), shape) for keys, shape in layout.parts)
    return graph.concat([graph.Flatten(tensor, axis=1) for tensor in inputs], axis=1)


def _add_action_output(graph: Graph, space: ActionSpace, action: Any) -> None:
    action = graph.Squeeze(action, [1]) if isinstance(space, Discrete) else action
    graph.add_output(
        "action", action, get_action_shape(space), np.float32 if isinstance(space, Box) else np.int64
    )


def _select_action(
    graph: Graph,
    groups: Sequence[PolicyGroup],
    policy_index: Any,
    compute_group_action: Callable[[PolicyGroup, Any], Any],
) -> Any:
    """Return [batch, components] the action of the policy at `policy_index` [batch, 1].

    `compute_group_action` takes a group, and the index [batch] of each row's policy within it.
    """
    action: Any = np.nan if isinstance(groups[0].policies[0].actions, Box) else -1  # for an invalid context
    for group in groups:
        batch_index = graph.clip(policy_index - group.first_index, 0, len(group.policies) - 1)
        candidate = compute_group_action(group, graph.Squeeze(batch_index, [1]))
        action = graph.where(graph.greater_equal(policy_index, group.first_index), candidate, action)
    return action


def _apply_group(
    graph: Graph, group: PolicyGroup, batch_index: Any, observation: Any, scaled_context: Any
) -> Any:
    """Return [batch, components] the action in the policies' space. `scaled_context` may be None."""
    features = observation
    if scaled_context is not None:
        # A dict is flattened in the order of its keys, and "context" sorts before "observation".
        is_vector = group.policies[0].layout.is_vector
        features = graph.concat(
            [features, scaled_context] if is_vector else [scaled_context, features], axis=1
        )
    outputs = _compute_outputs(graph, stack_policies(group.policies), batch_index, features)
    return _compute_action(graph, group.policies[0].actions, outputs)


def _scale_context(graph: Graph, tasks: Tasks, columns: Mapping[str, Any]) -> Any:
    """Return [batch, coordinates] as `tasks.scale_contexts` does."""
    coordinates = []
    for axis, category in tasks.coordinate_axes:
        column = columns[tasks.names[axis]]
        if category is not None:
            column = graph.to_float32(graph.equal(column, float(category)))
        coordinates.append(graph.log(column) if tasks.names[axis] in tasks.log else column)
    centre, radius = np.array(tasks.centre_and_radius, np.float32)
    return (graph.concat(coordinates, axis=1) - centre) / radius


def _compute_outputs(graph: Graph, policies: Any, batch_index: Any, features: Any) -> Any:
    """Return [batch, outputs] of the actor `policies[batch_index]` of each row."""

    def select_rows(arrays: Any) -> Any:
        return graph.take(np.asarray(arrays, np.float32), batch_index)

    def apply_layer(kernel: Any, bias: Any, x: Any) -> Any:
        return graph.matmul(select_rows(kernel), x) + select_rows(bias)

    statistics = policies.statistics
    bound = select_rows(np.where(statistics.seen > 0, normalization.CLIP_BOUND, np.inf)[:, None])
    inverse_std = select_rows(normalization.compute_inverse_std(statistics))
    inputs = graph.clip((features - select_rows(statistics.mean)) * inverse_std, graph.negative(bound), bound)
    layers = [partial(apply_layer, *layer) for layer in list_mlp_layers(policies.weights)]
    return graph.Squeeze(apply_mlp(layers, graph.tanh, graph.Unsqueeze(inputs, [2])), [2])


def _compute_action(graph: Graph, space: ActionSpace, outputs: Any) -> Any:
    """Return the greedy action [batch, components]."""
    if isinstance(space, Box):
        centre, radius = distributions.compute_box_scale(space)
        return graph.clip(outputs * radius + centre, *np.array([space.low, space.high], np.float32))
    counts = (space.count,) if isinstance(space, Discrete) else space.counts
    ends = np.cumsum(counts)
    logits = (outputs[:, end - count : end] for count, end in zip(counts, ends, strict=True))
    return graph.concat([graph.argmax(component, axis=1, keepdims=True) for component in logits], axis=1)
