"""Saving and loading a policy or a train state as one safetensors file. Code is never stored."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict

from mbtl_jax.envs.action_bounds import ActionBounds
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import Box, Discrete, MultiDiscrete
from mbtl_jax.errors import InputError
from mbtl_jax.io import hosts, migrations, storage
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training import distributions
from mbtl_jax.training.algorithm import TrainState
from mbtl_jax.training.devices import is_key
from mbtl_jax.training.normalization import Moments
from mbtl_jax.training.policy import ContextInput, Policy
from mbtl_jax.training.ppo.networks import MLP, ActorPolicy, make_mlp_networks

_SPACE_CLASSES: dict[str, Any] = {space.__name__: space for space in (Box, Discrete, MultiDiscrete)}


def save_policy(path: str | Path, policy: Policy) -> None:
    """Write a policy's arrays and action space, and for PPO's default network also its architecture.

    Args:
        path: The file to write, atomically.
        policy: One policy or a batch.
    """
    space, context_input = policy.actions, policy._context_input
    arguments = {field.name: getattr(space, field.name) for field in fields(space) if field.compare}
    metadata: dict[str, Any] = {"space": type(space).__name__, "actions": arguments}
    if isinstance(space, Box) and space.bounds:
        metadata["action_bounds"] = asdict(space.bounds)
    if context_input.is_recorded:
        scale = context_input.scale
        metadata["context_scale"] = scale and _select_extreme_tasks(scale).to_dict()
    if context_input.privileged_keys:
        metadata["privileged_keys"] = context_input.privileged_keys
    if isinstance(policy, ActorPolicy) and isinstance(mlp := policy.network, MLP):
        metadata |= {"width": mlp.width, "depth": mlp.depth, "layout": policy.layout.parts}
        if policy.privileged_keys:
            metadata["privileged_keys"] = policy.privileged_keys
    _write_tree(Path(path), policy, metadata)


def load_policy(path: str | Path, like: Policy | None = None) -> Policy:
    """Read a policy that `save_policy` wrote.

    Args:
        path: The file.
        like: A policy of the same class and architecture. Only a custom network or policy class needs it.

    Returns:
        The policy, with NumPy arrays as its leaves.
    """
    with storage.wrap_read_errors(Path(path), "policy file"):
        metadata, tensors = _read_tensors(Path(path))
        storage.check_format_version(metadata["format"])
        if "width" in metadata:
            policy = _build_mlp_policy(metadata, unflatten_dict(tensors, sep="/"))
            return _restore_interface(policy, metadata)
        if like is None:
            raise InputError("this policy has a custom network or class; pass its suite, or `like`")
        if (space := _parse_action_space(metadata)) != like.actions:
            raise InputError(f"this policy acts in {space}, not in {like.actions}")
        return _restore_interface(_fill_template(like, tensors, metadata), metadata)


def is_valid_policy_file(path: Path) -> bool:
    """Return whether `path` exists and parses as a policy file, of any policy class."""

    def parse_file() -> None:
        with storage.wrap_read_errors(path, "policy file"):
            _read_tensors(path)

    return storage.is_readable(parse_file)


def save_state(path: str | Path, state: TrainState) -> None:
    """Write a train state.

    Args:
        path: The file to write, atomically.
        state: One train state or a batch.
    """
    _write_tree(Path(path), state, {})


def load_state(path: str | Path, like: TrainState) -> TrainState:
    """Read a train state that `save_state` wrote.

    Args:
        path: The file.
        like: Any train state of the same algorithm, such as the result of its `init` or of `jax.eval_shape`.

    Returns:
        The pytree structure of `like`, with the stored arrays as its leaves.
    """
    with storage.wrap_read_errors(Path(path), "train state file"):
        metadata, tensors = _read_tensors(Path(path))
        storage.check_format_version(metadata["format"])
        return _fill_template(like, tensors, metadata)


def _write_tree(path: Path, tree: Any, metadata: dict[str, Any]) -> None:
    """Write the leaves of `tree` to a safetensors file, with `metadata` and the format as its header."""
    leaves = _flatten_with_names(tree)
    tensors = {
        name: np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")
        for name, leaf in leaves.items()
    }
    if key_impls := {name: str(jax.random.key_impl(leaf)) for name, leaf in leaves.items() if is_key(leaf)}:
        metadata = metadata | {"key_impls": key_impls}
    header = {"mbtl_jax": json.dumps({"format": storage.FORMAT_VERSION, **metadata})}
    storage.write_file(path, safetensors.numpy.save(tensors, header))


def _read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the file's metadata and its arrays by name."""

    def read_file() -> dict[str, Any]:
        path.open("rb").close()  # Raises an OSError with its errno, which safetensors omits.
        with safetensors.safe_open(path, "numpy") as file:
            return {"metadata": file.metadata()["mbtl_jax"], "tensors": safetensors.numpy.load_file(path)}

    contents = hosts.call_on_primary_host(read_file)
    return json.loads(contents["metadata"]), contents["tensors"]


def _parse_action_space(metadata: dict[str, Any]) -> Any:
    return _SPACE_CLASSES[metadata["space"]](**metadata["actions"])


def _select_extreme_tasks(tasks: Tasks) -> Tasks:
    """Return a subset of `tasks` with the same bounding box, which scales a context in the same way."""
    indices = np.union1d(tasks.coordinates.argmin(axis=0), tasks.coordinates.argmax(axis=0))
    return tasks.with_contexts(tasks.contexts[indices])


def _restore_interface(policy: Policy, metadata: dict[str, Any]) -> Policy:
    """Attach the action bounds and the context input that the file records."""
    if "action_bounds" in metadata and isinstance(policy.actions, Box):
        bounds = ActionBounds(**metadata["action_bounds"])
        policy = policy.replace(actions=replace(policy.actions, bounds=bounds))
    context_input = ContextInput("context_scale" in metadata)
    if scale := metadata.get("context_scale"):
        context_input = ContextInput(True, Tasks.from_dict(scale), tuple(metadata.get("privileged_keys", ())))
    return policy.replace(_context_input=context_input)


def _build_mlp_policy(metadata: dict[str, Any], tree: dict[str, Any]) -> ActorPolicy:
    space = _parse_action_space(metadata)
    statistics = Moments(**migrations.migrate_observation_statistics(tree["statistics"], metadata["format"]))
    parts = metadata.get("layout") or [((), statistics.mean.shape[-1:])]
    layout = Layout(tuple((tuple(keys), tuple(shape)) for keys, shape in parts))
    actor = make_mlp_networks(
        metadata["width"], metadata["depth"], distributions.get_output_size(space)
    ).actor
    batch_zeros = np.zeros(np.shape(statistics.seen), np.float32)
    privileged_keys = tuple(metadata.get("privileged_keys", ()))
    return ActorPolicy(
        tree["weights"],
        space,
        statistics,
        actor,
        layout,
        privileged_keys=privileged_keys,
        _scalar=batch_zeros,
    )


def _fill_template(template: Any, tensors: dict[str, Any], metadata: dict[str, Any]) -> Any:
    """Return the pytree structure of `template` with `tensors` as its leaves."""
    leaves = _flatten_with_names(template)
    if unmatched_names := sorted(leaves.keys() ^ tensors.keys()):
        raise InputError(
            f"it was saved from a pytree of another structure: only one of the two has {unmatched_names[0]}"
        )
    key_impls = metadata.get("key_impls", {})
    stored_leaves = [
        jax.random.wrap_key_data(tensors[name], dtype=key_impls.get(name, leaf.dtype))
        if is_key(leaf)
        else tensors[name]
        for name, leaf in leaves.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), stored_leaves)


def _flatten_with_names(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` by their paths, such as "statistics/mean"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
