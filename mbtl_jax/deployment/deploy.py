"""`deploy`: a finished run or study as one function that computes actions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mbtl_jax.deployment.context_estimator import EstimatingPolicy
from mbtl_jax.deployment.hidden_context import is_context_hidden, load_hidden_controller
from mbtl_jax.deployment.policy_groups import (
    PolicyGroup,
    PolicyLoader,
    PortfolioSource,
    apply_policy,
    apply_selected_policy,
    has_common_interface,
    load_deployment,
    resolve_source,
)
from mbtl_jax.deployment.routing import Router
from mbtl_jax.errors import InputError
from mbtl_jax.suites import Suite
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.policy import Memory, Policy, stack_policies


def deploy(
    run: PortfolioSource, *, suite: str | Suite | None = None, load: PolicyLoader | None = None
) -> Any:
    """Return the controller of a run or a study.

    Args:
        run: A run, a study, the directory of either, or the result of `run_study`.
        suite: The suite of a run whose policies have a custom network or class.
        load: For a study, converts a policy's path to a function from observation to action. By default
            `load_policy`.

    Returns:
        A function `act(context, observation)`. `context` is [d] in the units of the axes, or a mapping from
        axis name to value. The policy of the nearest task serves it, and the action is in the original
        environment's units at that context. With `mbtl.Policy`s, `act` is compiled and can be vmapped, and an
        invalid context gives NaN, or -1 for discrete actions. If the policies are recurrent, call
        `action, memory = act(context, observation, memory)`, and start each episode with `memory=None`.

        For a run with `context_mode="hidden"`, the function takes no context:
        `action, memory = act(observation, memory)`.
    """
    if is_context_hidden(run := resolve_source(run, suite)):
        return _make_hidden_actor(*load_hidden_controller(run))
    router, groups = load_deployment(run, load)
    return (_make_compiled_actor if has_common_interface(groups) else _make_python_actor)(router, groups)


def _make_python_actor(router: Router, groups: list[PolicyGroup]) -> Callable[..., Any]:
    """Return an `act` that routes on the host, for policies that are arbitrary callables."""
    members = [(group, policy) for group in groups for policy in group.policies]

    def act(context: Any, *arguments: Any, **options: Any) -> Any:
        vector = np.asarray(_parse_context(router, context))
        if (policy_index := _get_policy_index(router, vector)) < 0:
            raise InputError(
                f"no policy serves the context {vector.tolist()}: values must be finite, positive on a"
                " logarithmic axis, and a label's index on a categorical axis"
            )
        group, policy = members[policy_index]
        if not isinstance(policy, Policy):
            return policy(*arguments, **options)
        action, memory = _apply_in_context(group, policy, router.tasks, vector, *arguments, **options)
        return action if memory is None else (action, memory)

    return act


def _make_compiled_actor(router: Router, groups: list[PolicyGroup]) -> Callable[..., Any]:
    batches = [jax.device_put(stack_policies(group.policies)) for group in groups]

    @jax.jit
    def compute_action(vector: Any, policy_index: Any, observation: Any, memory: Memory) -> Any:
        def apply_member(group_index: int, policy: Policy, memory: Memory) -> tuple[Any, Memory]:
            return _apply_in_context(groups[group_index], policy, router.tasks, vector, observation, memory)

        policy_index = _get_policy_index(router, vector) if policy_index is None else policy_index
        memories = [memory] * len(groups) if memory is None or len(groups) == 1 else memory
        action, memories = apply_selected_policy(batches, policy_index, memories, apply_member)
        if all(group_memory is None for group_memory in memories):
            return action
        return action, memories if len(groups) > 1 else memories[0]

    def act(context: Any, observation: Any, memory: Memory = None) -> Any:
        vector = _parse_context(router, context)
        # `jit` would round a float64 context to float32, so such a context is routed on the host.
        is_on_host = isinstance(vector, np.ndarray) and vector.dtype == np.float64
        policy_index = _get_policy_index(router, vector) if is_on_host else None
        return compute_action(vector, policy_index, observation, memory)

    return act


def _make_hidden_actor(controller: EstimatingPolicy, groups: list[PolicyGroup]) -> Callable[..., Any]:
    """Return an `act` whose memory is the estimator's vector, or a pair if the policies are recurrent too."""
    controller, memory_shape = jax.device_put(controller), (controller.estimator.memory_size,)
    initial_memory = controller.initial_memory()
    has_recurrent_policies = bool(jax.tree.leaves(initial_memory[1]))

    @jax.jit
    def compute_action(observation: Any, memory: Memory) -> tuple[Any, Memory]:
        if not has_recurrent_policies:
            memory = memory, initial_memory[1]
        if getattr(memory[0], "shape", None) != memory_shape:
            raise InputError(
                "with context_mode='hidden', call `action, memory = act(observation, memory)` without a"
                " context; memory must be None or the result of the previous call"
            )
        action, memory = controller.act(observation, memory)
        action = groups[0].rescale_action(jnp, action, {"": jnp.zeros(1)})  # These bounds read no axis.
        return action, memory if has_recurrent_policies else memory[0]

    def act(observation: Any, memory: Memory = None) -> tuple[Any, Memory]:
        if memory is None:
            memory = initial_memory if has_recurrent_policies else initial_memory[0]
        return compute_action(_convert_observation(observation), memory)

    return act


def _get_policy_index(router: Router, vector: Any) -> Any:
    """Return the policy index of the NumPy or JAX context `vector` [d]."""
    xp = vector.__array_namespace__()
    return router.compute_policy_index(xp, list(vector[:, None]), vector.dtype)[0]


def _apply_in_context(
    group: PolicyGroup, policy: Policy, tasks: Tasks, vector: Any, observation: Any, memory: Memory = None
) -> tuple[Any, Memory]:
    """Return the action in the environment's units at the context `vector` [d], and the next memory."""
    # Training and scoring give the environment its context in float32.
    columns = dict(zip(tasks.names, jnp.asarray(vector, jnp.float32)[:, None], strict=True))
    scaled_context = None
    if (scale := group.context_scale) is not None:
        scaled_context = scale.scale_contexts(jnp.concatenate([columns[name] for name in scale.names]))
    action, memory = apply_policy(policy, _convert_observation(observation), scaled_context, memory)
    return group.rescale_action(jnp, action, columns), memory


def _convert_observation(observation: Any) -> Any:
    """Return `observation` with JAX arrays as its leaves. A list or a tuple counts as one array."""
    return jax.tree.map(jnp.asarray, observation, is_leaf=lambda part: isinstance(part, list | tuple))


def _parse_context(router: Router, context: Any) -> Any:
    """Return `context` as a floating-point vector [d]: a JAX array if it holds any, else a NumPy array."""
    names, context = router.tasks.names, router.tasks.encode_categories(context)
    if isinstance(context, Mapping):
        if set(context) != set(names):
            raise InputError(f"the context must have the axes {list(names)}, not {list(context)}")
        context = [context[name] for name in names]
    xp: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(context)) else np
    if (vector := xp.asarray(context)).shape != (len(names),):
        raise InputError(f"the context must hold one value for each of {list(names)}")
    if vector.dtype != np.float32:
        vector = vector.astype(float)
    if vector.dtype == np.float32 and router.requires_float64:
        raise InputError(
            "the context is float32, which cannot distinguish these tasks; pass Python numbers or a float64"
            " NumPy array, or enable `jax_enable_x64` to trace it"
        )
    return vector
