"""PPO and scoring with GPU kernels in place of their loops. The loss and the steps are the plain path's."""

from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import ActionSpace, Box
from mbtl_jax.kernels import network, tiles, update
from mbtl_jax.kernels.network import NetworkShape
from mbtl_jax.kernels.scan import PolicyLoop, scan_policy
from mbtl_jax.training import distributions, evaluation, normalization
from mbtl_jax.training.algorithm import Metrics, Specialization
from mbtl_jax.training.evaluation import EpisodeQueue, EpisodeState
from mbtl_jax.training.ppo import rollout
from mbtl_jax.training.ppo.algorithm import ADAM_CONSTANTS, PPO, Parameters, PPOState, Samples, compute_loss
from mbtl_jax.training.ppo.networks import ActorPolicy, Networks

_LOSS_COEFFICIENTS = ("clip", "entropy_weight", "value_weight")
_TYPICAL_HEAD_GRADIENT = 4.0  # The loss scales reduce a larger gradient to this size.


@dataclass(frozen=True)
class PackedMLP:
    """The default network, on the packed weights that `pack_weights` makes."""

    shape: NetworkShape
    output_count: int

    def apply(self, packed: Array, features: Array) -> Array:
        return network.apply_network(self.shape, self.output_count, packed, features)

    def pack_weights(self, weights: Any, log_std: Array | None = None) -> Array:
        """Convert the Flax `weights` of an `MLP`, and an actor's `log_std`, to the packed layout."""
        layers = [weights["params"][f"Dense_{index}"] for index in range(3)]
        log_std = jnp.zeros(0) if log_std is None else log_std[: self.shape.head_size - self.output_count]
        return network.pack_network(self.shape, [(each["kernel"], each["bias"]) for each in layers], log_std)

    def unpack_weights(self, packed: Array) -> Any:
        """Return the Flax weights in `packed`."""
        layers, _ = network.unpack_network(self.shape, packed, self.output_count)
        return {
            "params": {f"Dense_{i}": {"kernel": each[0], "bias": each[1]} for i, each in enumerate(layers)}
        }

    def get_log_std(self, packed: Array) -> Array:
        return network.unpack_network(self.shape, packed, self.output_count)[1]


class _PackedOptimizerState(NamedTuple):
    step_count: Array
    moments: Array  # as in `update.PackedState`


def get_network_shape(space: ActionSpace, feature_count: int) -> NetworkShape:
    """Return the packed layout for training. A continuous action adds a `log_std` to the head."""
    return NetworkShape(
        feature_count, distributions.get_output_size(space) * (2 if isinstance(space, Box) else 1)
    )


def make_packed_networks(space: ActionSpace, feature_count: int) -> tuple[PackedMLP, PackedMLP]:
    """Return the actor and the critic."""
    shape = get_network_shape(space, feature_count)
    return PackedMLP(shape, distributions.get_output_size(space)), PackedMLP(shape, 1)


def pack_policy(policy: ActorPolicy) -> ActorPolicy:
    """Return `policy` with its network as the forward kernel."""
    actor = PackedMLP(
        NetworkShape(len(policy.statistics.mean), policy.network.outputs), policy.network.outputs
    )
    return policy.replace(network=actor, weights=actor.pack_weights(policy.weights))


def pack_ppo(ppo: PPO, space: ActionSpace, state: PPOState, kernel_names: frozenset[str]) -> Specialization:
    """Return the `KernelPPO` with the settings of `ppo`, and `state` packed for it."""
    feature_count = len(state.observations.mean)
    actor, critic = make_packed_networks(space, feature_count)
    clip_state, adam = state.optimiser  # type: ignore[misc]
    unravel = ravel_pytree(state.parameters)[1]

    def pack_parameters(parameters: Parameters) -> Parameters:
        packed_actor = actor.pack_weights(parameters.actor, parameters.log_std)
        return parameters._replace(actor=packed_actor, critic=critic.pack_weights(parameters.critic))

    def unpack_parameters(template: Parameters, packed_actor: Array, packed_critic: Array) -> Parameters:
        log_std = actor.get_log_std(packed_actor) if isinstance(space, Box) else template.log_std
        return Parameters(actor.unpack_weights(packed_actor), critic.unpack_weights(packed_critic), log_std)

    def restore_state(packed: PPOState) -> PPOState:
        step_count, packed_moments = packed.optimiser  # type: ignore[misc]
        mu, nu = (
            ravel_pytree(unpack_parameters(template, *pair))[0]
            for template, pair in zip(adam_moments, packed_moments, strict=True)
        )
        return packed._replace(
            parameters=unpack_parameters(state.parameters, *packed.parameters[:2]),
            optimiser=(clip_state, adam._replace(count=step_count, mu=mu, nu=nu)),
            best=packed.best and packed.best._replace(weights=actor.unpack_weights(packed.best.weights)),
        )

    adam_moments = [unravel(adam.mu), unravel(adam.nu)]
    packed = state._replace(
        parameters=pack_parameters(state.parameters),
        optimiser=_PackedOptimizerState(
            adam.count, jnp.array([pack_parameters(each)[:2] for each in adam_moments])
        ),
        best=state.best and state.best._replace(weights=actor.pack_weights(state.best.weights)),
    )
    settings = {field.name: getattr(ppo, field.name) for field in fields(ppo)}
    kernel_ppo = KernelPPO(**settings, feature_count=feature_count, kernel_names=kernel_names)
    return Specialization(kernel_ppo, packed, restore_state)


@dataclass(frozen=True)
class KernelPPO(PPO):
    """PPO on the packed state that `pack_ppo` makes. Stored train states keep the plain layout."""

    feature_count: int = 0
    kernel_names: frozenset[str] = frozenset()  # the kernels that passed their check

    def make_networks(self, env: Environment, layout: Layout, training: bool = True) -> Networks:
        return Networks(*make_packed_networks(env.actions, self.feature_count))  # type: ignore[arg-type]

    def _run_rollout(
        self,
        env: Environment,
        state: PPOState,
        constants: rollout.StepConstants,
        randomness: rollout.Randomness,
    ) -> tuple[rollout.Episodes, rollout.Rollout]:
        if "rollout" not in self.kernel_names:
            return super()._run_rollout(env, state, constants, randomness)
        policy = self.policy(env, state._replace(best=None))
        return collect_in_kernel(env, policy, constants, state.episodes, randomness)

    def _score_policy(self, env: Environment, policy: ActorPolicy, key: Array, context: Context) -> Array:
        runner = run_queue_in_kernel if "episodes" in self.kernel_names else None
        task, episodes = evaluation.add_task_axis(context), self.checkpoint_episodes
        return evaluation.compute_episode_scores(
            env, policy, task, key, episodes, episodes, runner=runner
        ).mean()

    def _update_minibatches(
        self, env: Environment, state: PPOState, batches: Samples, number: Array
    ) -> tuple[PPOState, Metrics]:
        actor, _ = make_packed_networks(env.actions, self.feature_count)
        (step_count, adam_moments), batch_count = state.optimiser, len(batches.weight)  # type: ignore[misc]
        schedule = update.Schedule(
            self._compute_learning_rates(number, batch_count),
            step_count + 1 + jnp.arange(batch_count, dtype=jnp.float32),
            jnp.full(batch_count, self.max_grad_norm, jnp.float32),
            *self._compute_loss_scales(env.actions, state.parameters.log_std, batches),
        )
        packed, totals = update.run_gradient_steps(
            actor.shape,
            actor.output_count,
            update.AdamConstants(**ADAM_CONSTANTS),
            partial(_compute_head_gradient, env.actions, self.clip_value),
            update.PackedState(*state.parameters[:2], adam_moments),
            batches.observation,
            jnp.concatenate([jnp.stack(batches[2:], axis=1), batches.sample], axis=1),  # type: ignore[arg-type]
            jnp.array([getattr(self, name) for name in _LOSS_COEFFICIENTS], jnp.float32),
            schedule,
        )
        log_std = (
            actor.get_log_std(packed.actor) if isinstance(env.actions, Box) else state.parameters.log_std
        )
        (policy_loss, entropy), (value_loss, _) = totals / batch_count
        state = state._replace(
            parameters=Parameters(packed.actor, packed.critic, log_std),
            optimiser=_PackedOptimizerState(step_count + batch_count, packed.moments),
        )
        return state, {"entropy": entropy, "policy_loss": policy_loss, "value_loss": value_loss}

    def _compute_loss_scales(
        self, space: ActionSpace, log_std: Array, batches: Samples
    ) -> tuple[Array, Array]:
        """Return the actor's and the critic's factor [minibatches] that keep gradients within float16."""
        assert batches.value is not None
        sample_count = 1 / jnp.maximum(batches.weight.max(axis=1), 1 / batches.weight.shape[1])
        actor_bound = jnp.exp(-log_std.min()) if isinstance(space, Box) else 1
        critic_bound = self.value_weight * (jnp.abs(batches.target) + jnp.abs(batches.value)).max(axis=1)
        actor_scale, critic_scale = (
            sample_count / jnp.maximum(bound / _TYPICAL_HEAD_GRADIENT, 1)
            for bound in (actor_bound, critic_bound)
        )
        return actor_scale, critic_scale


def _compute_head_gradient(
    space: ActionSpace, clip_value: bool, is_actor: Array, head: Array, targets: Array, coefficients: Array
) -> tuple[Array, Array]:
    """Return the gradient of one sample's `loss` with respect to one network's `head`, and two loss terms."""
    ppo: Any = SimpleNamespace(
        clip_value=clip_value, **dict(zip(_LOSS_COEFFICIENTS, coefficients, strict=True))
    )
    identity: Any = SimpleNamespace(apply=lambda outputs, _: outputs[:, None])
    output_count, scalar_count = distributions.get_output_size(space), len(Samples._fields) - 2
    sample = Samples(jnp.zeros(0), targets[scalar_count:, None], *targets[:scalar_count, None])
    parameters = Parameters(head[:output_count], head[:1], head[output_count:])
    gradient, terms = jax.grad(compute_loss, argnums=3, has_aux=True)(
        ppo, space, Networks(identity, identity), parameters, sample
    )
    actor_gradient = jnp.concatenate([gradient.actor, gradient.log_std])
    return (
        jnp.where(is_actor, actor_gradient, tiles.pad_axis(gradient.critic, 0, len(head))),
        jnp.stack([jnp.where(is_actor, terms["policy_loss"], terms["value_loss"]), terms["entropy"]]),
    )


def collect_in_kernel(
    env: Environment,
    policy: ActorPolicy,
    constants: rollout.StepConstants,
    episodes: rollout.Episodes,
    randomness: rollout.Randomness,
) -> tuple[rollout.Episodes, rollout.Rollout]:
    """Compute `rollout.collect_steps` in one kernel, for a packed `policy`."""

    def step(carry: Any, outputs: Array, shared: Any, starts: Any, noise: Array) -> tuple[Any, Any]:
        shared = jax.tree.map(lambda leaf: leaf[..., 0], shared)
        inputs = rollout.Randomness(parallel.move_state_axis(starts, -1, 0), noise, _make_unused_keys())
        carry, record = rollout.step_episodes(env, shared, _move_state_axis(carry, -1, 0), outputs, inputs)
        return _move_state_axis(carry, 0, -1), record

    carry = _move_state_axis(episodes._replace(starts=None, earned=None, whole=None), 0, -1)  # type: ignore[arg-type]
    inputs = [
        (_add_broadcast_axes(constants), 1),
        (parallel.move_state_axis(randomness.starts, 1, -1), env.reset_interval),
        (randomness.noise, 1),
    ]
    carry, records = _scan_policy(policy, step, carry, inputs, len(randomness.noise))
    envs = parallel.move_state_axis(carry.envs, -1, 0)
    return episodes._replace(envs=envs, time=carry.time, discounted=carry.discounted), records


def run_queue_in_kernel(env: Environment, policy: ActorPolicy, queue: EpisodeQueue, env_count: int) -> Array:
    """Compute `evaluation.run_queue` for a packed `policy`, with one kernel for each `env_count` episodes."""

    def step(carry: EpisodeState, outputs: Array, *contexts: Context) -> tuple[EpisodeState, None]:
        actions = distributions.to_action(env.actions, distributions.compute_mode(env.actions, outputs))
        context = contexts[0] if contexts else {}
        state = _move_state_axis(carry, -1, 0)
        state, _ = evaluation.step_episodes(env, _make_unused_keys(), context, state, actions)
        return _move_state_axis(state, 0, -1), None

    def run_episodes(indices: Array) -> Array:
        zeros, context = jnp.zeros_like(indices), queue.get_context(indices)
        state = EpisodeState(queue.reset_envs(env, indices), zeros, zeros * 0.0, indices < queue.length)
        inputs = [({name: values[None] for name, values in context.items()}, 1)] if context else []
        loop_options = {"finish": lambda state: state.score, "is_running": lambda state: state.running}
        return _scan_policy(
            policy, step, _move_state_axis(state, 0, -1), inputs, env.horizon, **loop_options
        )[0]

    capacity = len(queue.tasks)
    env_count = min(tiles.round_up(env_count, tiles.LANES), capacity)
    indices = jnp.arange(tiles.round_up(capacity, env_count)).reshape(-1, env_count)
    return jnp.where(policy.failed, jnp.nan, jax.lax.map(run_episodes, indices).ravel()[:capacity])


def _scan_policy(
    policy: ActorPolicy,
    step: Any,
    carry: Any,
    inputs: list[tuple[Any, int]],
    length: int,
    **loop_options: Any,
) -> tuple[Any, Any]:
    """Call `scan_policy` with a packed `policy`, which observes `carry.envs`."""
    loop = PolicyLoop(
        lambda carry, scaler, *_: normalization.apply_scaler(scaler, carry.envs.observation),
        lambda carry, outputs, _, *inputs: step(carry, outputs[:, None], *inputs),
        **loop_options,
    )
    inputs = [(_add_broadcast_axes(normalization.make_scaler(policy.statistics)), 1), *inputs]
    actor = policy.network
    return scan_policy(loop, actor.shape, actor.output_count, policy.weights, carry, inputs, length)


def _add_broadcast_axes(tree: Any) -> Any:
    """Return `tree` as an input of `scan_policy` that all steps and environments share."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None, ..., None], tree)


def _move_state_axis(episodes: Any, source: int, destination: int) -> Any:
    return episodes._replace(envs=parallel.move_state_axis(episodes.envs, source, destination))


def _make_unused_keys() -> Array:
    """Return placeholder keys. A step that reads its key cannot be scalarized, and so is never run here."""
    return jax.random.key(0)[None]
