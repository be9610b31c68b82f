"""Loading the policies that serve in a run or a study, and applying the one that a router selects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mbtl_jax.deployment.routing import Router
from mbtl_jax.envs.action_bounds import ActionBounds, rescale_action
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import Box, get_action_shape
from mbtl_jax.envs.wrappers import append_context
from mbtl_jax.errors import InputError
from mbtl_jax.runs.result import Run, is_run_directory, load_run
from mbtl_jax.studies.policy_paths import select_policy_path
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.studies.study import Study
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, decode_source
from mbtl_jax.training.policy import Memory, Policy
from mbtl_jax.training.policy_files import load_policy
from mbtl_jax.training.ppo.asymmetric import drop_keys
from mbtl_jax.training.ppo.networks import ActorPolicy

PortfolioSource = Portfolio | Study | str | Path
PolicyLoader = Callable[[str], Any]

# The parameters that determine the action bounds in gymnax's registered environments.
_BOUND_PARAMETERS = {"max_torque", "max_force", "min_action", "max_action"}


class PolicyGroup(NamedTuple):
    """Policies with one structure and one interface, which stack into a batch."""

    policies: list[Any]
    first_index: int  # the router's index of `policies[0]`; the others follow
    context_scale: Tasks | None  # scales the context input; None if the policies have none
    action_bounds: ActionBounds | None  # None if every task has the bounds of the policies' space

    @property
    def observation_layout(self) -> Layout:
        """The observation of `ActorPolicy`s without their context input."""
        layout = self.policies[0].layout
        if self.context_scale is None:
            return layout
        if layout.is_vector:
            return Layout.from_size(layout.size - len(self.context_scale.coordinate_axes))
        return Layout(tuple((keys[1:], shape) for keys, shape in layout.parts if keys != ("context",)))

    def rescale_action(self, xp: Any, action: Any, columns: Mapping[str, Any]) -> Any:
        """Map `action` [..., components] to the bounds of the context `columns`, as scoring did."""
        if self.action_bounds is None:
            return action
        space = self.policies[0].actions
        low, high = np.array([space.low, space.high], np.float32)
        return rescale_action(action, low, high, *self.action_bounds.evaluate(xp, columns))


def resolve_source(source: PortfolioSource, suite: str | Suite | None) -> PortfolioSource:
    """Return the `Run` with its `suite` if `source` refers to a run, and otherwise `source` itself."""
    if isinstance(source, Portfolio) and (suite is None or not isinstance(source, Run)):
        return source
    directory = source.folder if isinstance(source, Run | Study) else source
    return load_run(directory, suite) if is_run_directory(directory) else source


def load_deployment(
    source: PortfolioSource, load: PolicyLoader | None = None
) -> tuple[Router, list[PolicyGroup]]:
    """Load the policies that serve any task, and build the router that indexes them.

    `source` is a result of `resolve_source`, and `load` is the argument of `deploy`.
    """
    portfolio, get_policy = _open_portfolio(source, load or load_policy)
    tasks, assignment = portfolio.tasks, portfolio.assignment
    policies = {index: get_policy(index) for index in np.unique(assignment[assignment >= 0]).tolist()}
    if not policies:
        raise InputError("there is no trained policy to deploy")
    sources_by_key: dict[Any, list[int]] = {}
    scales = {index: _get_context_scale(portfolio, index, policies) for index in policies}
    for index, policy in policies.items():
        sources_by_key.setdefault(_make_group_key(policy, scales[index]), []).append(index)
    groups, policy_indices, first_index = [], np.full(len(tasks), -1), 0
    for sources in sources_by_key.values():
        members = [policies[index] for index in sources]
        bounds = _get_action_bounds(members[0])
        task_bounds = bounds if bounds and bounds.depends_on_axes(tasks.names) else None
        groups.append(PolicyGroup(members, first_index, scales[sources[0]], task_bounds))
        for policy_index, index in enumerate(sources, first_index):
            policy_indices[assignment == index] = policy_index
        first_index += len(sources)
    return Router.create(tasks, policy_indices), groups


def has_common_interface(groups: Sequence[PolicyGroup]) -> bool:
    """Return whether all groups are known to take the same observation and to give the same action type."""
    policies = [group.policies[0] for group in groups]
    if not all(isinstance(policy, Policy) for policy in policies):
        return False
    if len({(type(policy.actions), get_action_shape(policy.actions)) for policy in policies}) > 1:
        return False
    if all(isinstance(policy, ActorPolicy) for policy in policies):
        return len({group.observation_layout for group in groups}) == 1
    # Other classes declare no layout, so their groups may differ only in the context input.
    return len({group.context_scale is None for group in groups}) == len(groups)


def apply_policy(policy: Policy, observation: Any, scaled_context: Any, memory: Memory) -> tuple[Any, Memory]:
    """Return the action of `policy` and its next memory.

    Args:
        policy: One policy.
        observation: Without the context.
        scaled_context: [coordinates], or None if the policy has no context input.
        memory: None at the start of an episode.
    """
    if scaled_context is not None:
        observation = _add_context(policy, observation, scaled_context)
    memory = policy.initial_memory() if memory is None else memory
    return (policy(observation), None) if memory is None else policy(observation, memory)


def apply_selected_policy(
    batches: Sequence[Policy],
    policy_index: Any,
    memories: Sequence[Memory],
    apply: Callable[[int, Policy, Memory], tuple[Any, Memory]],
) -> tuple[Any, list[Memory]]:
    """Apply the policy at a traced `policy_index`.

    Args:
        batches: The stacked policies of each group.
        policy_index: The router's index. -1 gives NaN, or -1 for discrete actions.
        memories: One per group, since groups may have memories of different shapes.
        apply: Maps a group's index, one of its policies and its memory to the action and the next memory.

    Returns:
        The action, and the next memory of each group.
    """
    action: Any = jnp.nan if isinstance(batches[0].actions, Box) else -1
    next_memories, first_index = [], 0
    for group_index, (batch, memory) in enumerate(zip(batches, memories, strict=True)):
        # A static index keeps the weights unbatched under `vmap`, so that layers stay matrix products.
        batch_index = 0 if len(batch) == 1 else jnp.clip(policy_index - first_index, 0, len(batch) - 1)
        candidate, memory = apply(group_index, batch[batch_index], memory)
        action = jnp.where(policy_index >= first_index, candidate, action)
        next_memories.append(memory)
        first_index += len(batch)
    return action, next_memories


def _add_context(policy: Policy, observation: Any, scaled_context: Any) -> Any:
    """Add the context to `observation`, which may have leading axes for an `ActorPolicy`."""
    add: Callable[..., Any] = partial(append_context, privileged_keys=policy._context_input.privileged_keys)
    if isinstance(policy, ActorPolicy):
        observation = drop_keys(observation, policy.privileged_keys)
        array = jax.tree.leaves(observation)[-1]  # The observation's key sorts after the context's.
        if policy.layout.is_vector and array.shape[-1:] == (policy.layout.size,):
            return observation  # A generalist whose file does not record that it has no context input.
        for _ in range(array.ndim - len(policy.layout.parts[-1][1])):
            add = jax.vmap(add, (0, None))
    return add(observation, scaled_context)


def _make_group_key(policy: Any, scale: Tasks | None) -> Any:
    """Return a key that is equal for policies that can share a group."""
    if not isinstance(policy, Policy):
        return None
    leaves, structure = jax.tree.flatten(policy)
    scale_key = scale and (scale.names, scale.log, np.array(scale.centre_and_radius).tobytes())
    return structure, tuple(map(np.shape, leaves)), scale_key, repr(_get_action_bounds(policy))


def _get_action_bounds(policy: Any) -> ActionBounds | None:
    return policy.actions.bounds if isinstance(policy, Policy) and isinstance(policy.actions, Box) else None


def _get_context_scale(portfolio: Portfolio, source: int, policies: Mapping[int, Any]) -> Tasks | None:
    """Return the tasks that scale the context input of the policy of `source`, or None if it has none."""
    policy, tasks = policies[source], portfolio.tasks
    if isinstance(portfolio, Run):
        return portfolio.context_scale_tasks if portfolio.has_context_input(source) else None
    if not isinstance(policy, Policy):
        return None
    if policy._context_input.is_recorded:
        scale = policy._context_input.scale
        if scale and not all(
            name in tasks.names
            and tasks.categories.get(name, scale.categories.get(name)) == scale.categories.get(name)
            for name in scale.names
        ):
            raise InputError(
                f"the policy of task {portfolio.get_task_id(source)} reads the axes {list(scale.names)} with"
                f" the categories {scale.categories}, but the study has the axes {list(tasks.names)} with"
                f" {tasks.categories}"
            )
        return scale
    # Without a record, a generalist reads the context unless its layout is too small to contain it.
    if not isinstance(decode_source(source), Generalist):
        return None
    if not isinstance(policy, ActorPolicy):
        return tasks
    if not policy.layout.is_vector:
        return tasks if ("context",) in dict(policy.layout.parts) else None
    specialists = [policies[code] for code in policies if not isinstance(decode_source(code), Generalist)]
    layouts = [getattr(specialist, "layout", None) for specialist in specialists]
    return None if policy.layout in layouts or policy.layout.size <= len(tasks.coordinate_axes) else tasks


def _open_portfolio(source: PortfolioSource, load: PolicyLoader) -> tuple[Portfolio, Callable[[int], Any]]:
    """Return the portfolio, and a function from a source index to its policy."""
    if isinstance(source, Run):
        return source, partial(_load_run_policy, source)
    stored: Mapping[int, Any]
    if isinstance(source, Portfolio):
        portfolio, directory = source, getattr(source, "working_directory", Path())
        stored = {
            index: select_policy_path(str(policy), [directory / policy])
            if isinstance(policy, str | Path)
            else policy
            for index, policy in getattr(source, "policies", {}).items()
        }
    else:
        study = Study(source.folder if isinstance(source, Study) else source)
        portfolio, stored = study.portfolio(), study.resolve_policy_paths()

    def get_policy(index: int) -> Any:
        if (policy := stored.get(index)) is None:
            raise InputError(
                f"task {portfolio.get_task_id(index)} has no policy path; record one with"
                " `Study.tell(task, row, policy=PATH)` or `mbtl study tell --policy PATH`"
            )
        return load(policy) if isinstance(policy, str) else policy

    return portfolio, get_policy


def _load_run_policy(run: Run, source: int) -> Policy:
    """Load a policy, and take the action bounds from the suite if its file predates their record."""
    policy = run.policy(source)
    if policy._context_input.is_recorded or not isinstance(policy.actions, Box):
        return policy
    parameters = run.metadata["settings"].get("environment", {}).get("defaults", {})
    if run.suite is None and not _BOUND_PARAMETERS.intersection(run.tasks.names, parameters):
        return policy
    bounds = getattr((run.suite or run.experiment.suite).env.actions, "bounds", None)
    return policy.replace(actions=replace(policy.actions, bounds=bounds))
