"""Selection of the kernels that train and score a policy: those that support it and pass their check."""

import jax.numpy as jnp
import numpy as np

from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.wrappers import Mixture
from mbtl_jax.kernels import network
from mbtl_jax.kernels.network import NetworkShape
from mbtl_jax.kernels.tiles import TILE
from mbtl_jax.training import distributions, evaluation
from mbtl_jax.training.algorithm import Specialization
from mbtl_jax.training.policy import Policy
from mbtl_jax.training.ppo import kernel_checks, kernel_ppo
from mbtl_jax.training.ppo.algorithm import PPO, PPOState
from mbtl_jax.training.ppo.networks import MLP, ActorPolicy


def specialize_ppo(
    env: Environment, task: Context | Mixture, ppo: PPO, state: PPOState
) -> Specialization | None:
    """Select the kernels that train the default network.

    Args:
        env: The training environment.
        task: The context or the mixture of one policy.
        ppo: The algorithm, with the default network.
        state: One policy's train state, in the plain layout.

    Returns:
        A `KernelPPO` with the packed `state`, or None if training must take the plain path.
    """
    shape = kernel_ppo.get_network_shape(env.actions, len(state.observations.mean))
    # The checks use float32 contexts, as a mixture and `train` do. `train_policy` does not convert dtypes.
    is_float32 = isinstance(task, Mixture) or all(
        jnp.result_type(value) == np.float32 for value in task.values()
    )
    if not (is_float32 and _is_network_supported(ppo.width, ppo.depth, shape)):
        return None
    axes = tuple(task.contexts if isinstance(task, Mixture) else task)
    checks = {
        "forward": kernel_checks.check_forward_kernel(shape, distributions.get_output_size(env.actions)),
        "update": kernel_checks.check_update_kernel(env.actions, shape.feature_count, ppo.clip_value),
        "rollout": kernel_checks.check_rollout_kernel(env, axes),
    }
    if ppo.checkpoints > 1:
        checks["episodes"] = kernel_checks.check_episodes_kernel(env, axes)
    kernel_names = frozenset(name for name, check in checks.items() if check.result())
    if not {"forward", "update"} <= kernel_names:
        return None
    return kernel_ppo.pack_ppo(ppo, env.actions, state, kernel_names)


def specialize_policy(
    env: Environment, axes: tuple[str, ...], policy: Policy
) -> tuple[Policy, evaluation.QueueRunner | None]:
    """Select the kernel that scores a policy: `episodes` if possible, else `forward`, else none.

    Args:
        env: The evaluation environment.
        axes: The names of the context's axes.
        policy: One policy, without a batch axis.

    Returns:
        The policy, packed if a kernel applies it, and the function that runs its episodes. That function is
        None if the simulator runs in XLA.
    """
    if type(policy) is not ActorPolicy or not isinstance(mlp := policy.network, MLP):
        return policy, None
    shape = NetworkShape(len(policy.statistics.mean), mlp.outputs)
    if not _is_network_supported(mlp.width, mlp.depth, shape):
        return policy, None
    # On a mismatch the plain path raises the error that names it.
    layout = kernel_checks.infer_reset_types(env, axes).layout
    is_compatible = policy.actions == env.actions and policy.layout == layout
    if is_compatible and kernel_checks.check_episodes_kernel(env, axes).result():
        return kernel_ppo.pack_policy(policy), kernel_ppo.run_queue_in_kernel
    if kernel_checks.check_forward_kernel(shape, mlp.outputs).result():
        return kernel_ppo.pack_policy(policy), None
    return policy, None


def _is_network_supported(width: int, depth: int, shape: NetworkShape) -> bool:
    is_small = shape.feature_count <= network.MAX_FEATURES and shape.head_size <= network.MAX_HEAD_SIZE
    return (width, depth) == (TILE, 2) and is_small
