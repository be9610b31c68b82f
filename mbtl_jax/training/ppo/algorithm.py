"""PPO as an `Algorithm`: each update collects a rollout, splits it into minibatches and descends the loss."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import ActionSpace
from mbtl_jax.envs.wrappers import Mixture
from mbtl_jax.errors import InputError
from mbtl_jax.kernels import dispatch
from mbtl_jax.training import devices, distributions, normalization
from mbtl_jax.training.algorithm import Algorithm, Metrics, Specialization
from mbtl_jax.training.evaluation import score_policy
from mbtl_jax.training.normalization import Moments, init_moments, standardize, update_moments
from mbtl_jax.training.ppo import networks, rollout
from mbtl_jax.training.ppo.asymmetric import add_critic_inputs, get_actor_layout
from mbtl_jax.training.ppo.networks import ActorPolicy, Networks
from mbtl_jax.training.ppo.settings import PPOSettings

ADAM_CONSTANTS: dict[str, Any] = {"b1": 0.9, "b2": 0.999, "eps": 1e-5}


class Parameters(NamedTuple):
    actor: Any
    critic: Any
    log_std: Array  # [outputs]; unused by discrete actions


class Checkpoint(NamedTuple):
    weights: Any  # the actor's
    statistics: Moments
    score: Array  # NaN before the first evaluation


class PPOState(NamedTuple):
    """PPO's train state. The field names are keys of train state files."""

    key: Array  # constant: each update folds its index into it
    parameters: Parameters
    optimiser: optax.OptState
    observations: Moments  # of the actor's features
    returns: Moments  # of the discounted return, for reward normalization
    episodes: rollout.Episodes
    best: Checkpoint | None  # None if `checkpoints` is 1
    critic_inputs: Moments | None = None  # of the features that only an asymmetric critic reads

    def __repr__(self) -> str:
        return f"PPOState({', '.join(self._fields)}; batch_shape={getattr(self.key, 'shape', ())})"


class Samples(NamedTuple):
    """The inputs of the loss."""

    observation: Array  # [features, samples], standardized; the actor's features come first
    sample: Array  # [components, samples]
    log_prob: Array  # [samples], like all below
    advantage: Array
    target: Array
    weight: Array  # 1 for an active slot, else 0; in a minibatch, normalized to sum to 1
    value: Array | None = None  # the critic's during the rollout; set in a minibatch


@dataclass(frozen=True)
class PPO(PPOSettings, Algorithm):  # type: ignore[misc, override]
    """Proximal policy optimization (Schulman et al. 2017). `mbtl run --help` describes the settings.

    Attributes:
        network: A Flax module from a batch of observations to a batch of features. The actor and the critic
            each get a copy of it and a linear head. By default they are tanh MLPs of `width` x `depth`.
    """

    network: Any = None

    @property
    def uses_bfloat16(self) -> bool:
        """Whether the default network's hidden layers train in bfloat16. On a CPU that is slower."""
        return not devices.is_cpu_backend() if self.bfloat16 is None else self.bfloat16

    def init(self, env: Environment, key: Array, context: Context) -> PPOState:
        key, actor_key, critic_key, episode_key = jax.random.split(key, 4)
        rollout_env = add_critic_inputs(env, context, self.critic_sees_context)
        episodes = rollout.init_episodes(rollout_env, self, episode_key, context)
        features, actor_feature_count = episodes.envs.observation, get_actor_layout(episodes.envs.layout).size
        actor, critic = self.make_networks(env, episodes.envs.layout)
        log_std = jnp.full(distributions.get_output_size(env.actions), jnp.log(self.initial_std), jnp.float32)
        parameters = Parameters(
            networks.init_network(actor, actor_key, features[:actor_feature_count]),
            networks.init_network(critic, critic_key, features),
            log_std,
        )
        statistics = init_moments(actor_feature_count)
        critic_input_count = len(features) - actor_feature_count
        critic_inputs = init_moments(critic_input_count) if critic_input_count else None
        best = (
            Checkpoint(parameters.actor, statistics, jnp.float32(jnp.nan)) if self.checkpoints > 1 else None
        )
        optimizer_state = self._make_optimizer().init(parameters)
        return PPOState(
            key, parameters, optimizer_state, statistics, init_moments(1), episodes, best, critic_inputs
        )

    def restart(self, env: Environment, state: PPOState, key: Array, context: Context) -> PPOState:
        """Keep the parameters, optimizer state and statistics. Reset the episodes and the checkpoint."""
        initial = self.init(env, key, context)
        actual, expected = (
            [leaf.shape for leaf in jax.tree.leaves(each.parameters)] for each in (state, initial)
        )
        if actual != expected:
            raise InputError(
                f"start has parameters of the shapes {actual}, not {expected}; a warm start needs the same"
                " observations, actions, network and critic_sees_context"
            )
        reused_fields = ("parameters", "optimiser", "observations", "returns", "critic_inputs")
        return initial._replace(**{name: getattr(state, name) for name in reused_fields})

    def update(
        self, env: Environment, state: PPOState, context: Context, number: Array
    ) -> tuple[PPOState, Metrics]:
        collect_key, shuffle_key = jax.random.split(jax.random.fold_in(state.key, number + 1))
        rollout_env = add_critic_inputs(env, context, self.critic_sees_context)
        state, samples, episode_return = self._collect_samples(
            rollout_env, state, context, collect_key, number
        )
        minibatches = make_minibatches(self, shuffle_key, samples)
        state, losses = self._update_minibatches(env, state, minibatches, number)
        if state.best is not None:
            remaining, interval = self.updates - 1 - number, max(self.updates // self.checkpoints, 1)
            is_due = (remaining % interval == 0) & (remaining < interval * self.checkpoints)
            best = jax.lax.cond(
                is_due, lambda: self._select_checkpoint(env, state, context), lambda: state.best
            )
            state = state._replace(best=best)
        return state, {"return": episode_return, **losses}

    def policy(self, env: Environment, state: PPOState) -> ActorPolicy:
        """Return the best checkpoint, or the latest actor if no checkpoint has been evaluated."""
        weights, statistics = state.parameters.actor, state.observations
        if (best := state.best) is not None:
            weights, statistics = _select_tree(
                jnp.isnan(best.score), (weights, statistics), (best.weights, best.statistics)
            )
        layout = state.episodes.envs.layout
        actor = self.make_networks(env, layout, training=False).actor
        return ActorPolicy(
            weights,
            env.actions,
            statistics,
            actor,
            get_actor_layout(layout),
            privileged_keys=env.privileged_keys,
        )

    def scaled(self, factor: int) -> Self:
        """Return PPO with the environment and gradient steps of `factor` policies, in as many updates."""
        scaled_fields = ("steps", "envs", "minibatches", "checkpoint_episodes")
        return replace(self, **{name: getattr(self, name) * factor for name in scaled_fields})

    def _with_update_count(self, update_count: int) -> Self:
        return replace(self, steps=update_count * self.steps_per_update)

    def _discard_checkpoint(self, state: PPOState) -> PPOState:
        if self.checkpoints == 1 or state.best is None:
            return state
        return state._replace(best=state.best._replace(score=state.best.score * jnp.nan))

    def make_networks(self, env: Environment, layout: Layout, training: bool = True) -> Networks:
        """Return the actor and the critic. Without `training` they are float32 and support forward mode."""
        output_count = distributions.get_output_size(env.actions)
        if self.network is not None:
            return networks.make_networks_from_torso(
                self.network, get_actor_layout(layout), output_count, self.width
            )
        training_options = {
            "hidden_dtype": jnp.bfloat16 if self.uses_bfloat16 else jnp.float32,
            "affine": networks.apply_cpu_affine if devices.is_cpu_backend() else networks.apply_affine,
        }
        options = training_options if training else {}
        return networks.make_mlp_networks(self.width, self.depth, output_count, **options)

    def _collect_samples(
        self, env: Environment, state: PPOState, context: Context, key: Array, update_index: Array
    ) -> tuple[PPOState, Samples, Array]:
        """Run one rollout. Return the next state, the samples, and the finished episodes' mean return."""
        critic = self.make_networks(env, state.episodes.envs.layout).critic
        parameters, returns = state.parameters, state.returns

        def compute_values(features: Array) -> Array:
            return critic.apply(parameters.critic, _standardize_features(state, features))[0]

        randomness = rollout.draw_randomness(env, self, key, state.episodes, context, update_index)
        constants = rollout.StepConstants(context, parameters.log_std, self.discount)
        episodes, steps = self._run_rollout(env, state, constants, randomness)
        episodes = episodes._replace(starts=randomness.starts)
        episodes, episode_return = rollout.accumulate_returns(episodes, steps)
        features, outputs, sample = (
            array.swapaxes(0, 1).reshape(array.shape[1], -1)
            for array in (steps.observation, steps.outputs, steps.sample)
        )
        weight = steps.active.ravel().astype(jnp.float32)
        observations, critic_inputs = state.observations, state.critic_inputs
        if self.normalise_observations:
            observations = update_moments(observations, features[: len(observations.mean)], weight)
        if critic_inputs is not None:  # Always standardized: a context is in arbitrary physical units.
            critic_inputs = update_moments(critic_inputs, features[len(observations.mean) :], weight)
        if self.normalise_rewards:
            returns = update_moments(returns, steps.discounted.reshape(1, -1), weight)
            steps = steps._replace(reward=steps.reward * normalization.compute_inverse_std(returns)[0])

        advantage, target = rollout.compute_advantages(self, env.horizon, compute_values, steps)
        log_prob, _ = distributions.compute_log_prob_and_entropy(
            env.actions, outputs, parameters.log_std, sample
        )
        next_state = state._replace(
            observations=observations, critic_inputs=critic_inputs, returns=returns, episodes=episodes
        )
        # Train on the updated statistics, because those are saved with the updated weights.
        features = _standardize_features(next_state, features)
        samples = Samples(features, sample, log_prob, advantage.ravel(), target.ravel(), weight)
        return next_state, samples, episode_return

    def _run_rollout(
        self,
        env: Environment,
        state: PPOState,
        constants: rollout.StepConstants,
        randomness: rollout.Randomness,
    ) -> tuple[rollout.Episodes, rollout.Rollout]:
        actor = self.make_networks(env, state.episodes.envs.layout).actor
        agent_count = state.episodes.discounted.size
        apply_network = networks.make_small_batch_apply(actor, state.parameters.actor, agent_count)
        scaler = normalization.make_scaler(state.observations)

        def apply_actor(features: Array) -> Array:
            return apply_network(normalization.apply_scaler(scaler, features[: len(scaler.mean)]))

        return rollout.collect_steps(env, apply_actor, constants, state.episodes, randomness)

    def _update_minibatches(
        self, env: Environment, state: PPOState, minibatches: Samples, update_index: Array
    ) -> tuple[PPOState, Metrics]:
        """Take one gradient step per minibatch. Return the next state and the mean loss terms."""
        actor_critic = self.make_networks(env, state.episodes.envs.layout)
        learning_rates = self._compute_learning_rates(update_index, len(minibatches.weight))

        def apply_gradient(carry: tuple[Any, Any], inputs: tuple[Samples, Array]) -> tuple[Any, Metrics]:
            (parameters, optimizer_state), (minibatch, learning_rate) = carry, inputs
            gradient, loss_terms = jax.grad(compute_loss, argnums=3, has_aux=True)(
                self, env.actions, actor_critic, parameters, minibatch, len(state.observations.mean)
            )
            direction, optimizer_state = self._make_optimizer().update(gradient, optimizer_state)
            parameters = jax.tree.map(lambda leaf, step: leaf - learning_rate * step, parameters, direction)
            return (parameters, optimizer_state), loss_terms

        (parameters, optimizer_state), loss_terms = jax.lax.scan(
            apply_gradient, (state.parameters, state.optimiser), (minibatches, learning_rates)
        )
        state = state._replace(parameters=parameters, optimiser=optimizer_state)
        return state, jax.tree.map(jnp.mean, loss_terms)

    def _compute_learning_rates(self, update_index: Array, minibatch_count: int) -> Array:
        """Return [minibatch_count] the learning rate of each gradient step of one update."""
        offsets = jnp.arange(minibatch_count, dtype=jnp.float32) / minibatch_count
        progress = (update_index + offsets) / self.updates
        return (self.learning_rate * jnp.maximum(1 - self.anneal * progress, 0)).astype(jnp.float32)

    def _make_optimizer(self) -> optax.GradientTransformation:
        # On one flat vector, clipping and Adam take a few kernels in total instead of a few per layer.
        return optax.flatten(
            optax.chain(optax.clip_by_global_norm(self.max_grad_norm), optax.scale_by_adam(**ADAM_CONSTANTS))
        )

    def _select_checkpoint(self, env: Environment, state: PPOState, context: Context) -> Checkpoint:
        """Evaluate the latest actor, and return the better of it and `state.best`."""
        assert state.best is not None
        latest = self.policy(env, state._replace(best=None))
        # All checkpoints use the same episodes. These derive from the training key, not the evaluation key.
        score = self._score_policy(env, latest, jax.random.fold_in(state.key, 0), context)
        score = jnp.where(jnp.isnan(score), -jnp.inf, score)
        # A failed actor replaces the checkpoint, so that the failure is reported.
        is_selected = ~(score < state.best.score) | latest.failed
        return _select_tree(is_selected, Checkpoint(latest.weights, latest.statistics, score), state.best)

    def _score_policy(self, env: Environment, policy: ActorPolicy, key: Array, context: Context) -> Array:
        return score_policy(env, policy, key, context, self.checkpoint_episodes)

    def _specialize(self, env: Environment, task: Context | Mixture, state: PPOState) -> Specialization:
        fallback = super()._specialize(env, task, state)
        # A subclass may override what the kernels compute, and they give both networks the same features.
        is_default = type(self) is PPO and self.network is None and state.critic_inputs is None
        if not (dispatch.is_available() and is_default and self.uses_bfloat16):
            return fallback
        from mbtl_jax.training.ppo import kernel_selection  # Importing Mosaic GPU takes a second.

        return kernel_selection.specialize_ppo(env, task, self, state) or fallback


def make_minibatches(ppo: PPOSettings, key: Array, samples: Samples) -> Samples:
    """Return the minibatches of all epochs on a leading axis, with advantages standardized within each."""
    indices = _draw_minibatch_indices(ppo, key, samples.weight)
    # One gather serves all fields. An index past the end selects the padding row, whose weight is 0.
    packed = jnp.pad(jnp.vstack(samples[:-1]).T, [(0, 1), (0, 0)])
    gathered = jnp.take(packed, indices, axis=0, mode="clip").swapaxes(1, 2)
    feature_count, component_count = len(samples.observation), len(samples.sample)
    observation, sample, scalars = jnp.split(
        gathered, [feature_count, feature_count + component_count], axis=1
    )
    log_prob, advantage, target, weight = scalars.swapaxes(0, 1)
    value = target - advantage
    weight /= jnp.maximum(weight.sum(axis=1, keepdims=True), 1)
    advantage -= jnp.sum(weight * advantage, axis=1, keepdims=True)
    advantage /= jnp.sqrt(jnp.sum(weight * advantage**2, axis=1, keepdims=True)) + 1e-8
    return Samples(observation, sample, log_prob, advantage, target, weight, value)


def _draw_minibatch_indices(ppo: PPOSettings, key: Array, active: Array) -> Array:
    """Return [epochs x minibatches, size] sample indices. Each sample is in one minibatch per epoch."""
    rotation_key, offset_key = jax.random.split(key)
    sample_count = len(active)
    size = math.ceil(sample_count * ppo.slot_share / ppo.minibatches)
    # View the samples as [minibatches, size] and rotate each column at random. A shuffle would need a sort.
    rotation = jax.random.randint(rotation_key, (ppo.epochs, 1, size), 0, ppo.minibatches, jnp.int32)
    rows = (rotation + jnp.arange(ppo.minibatches)[None, :, None]) % ppo.minibatches
    indices = rows.reshape(-1, size) * size + jnp.arange(size)[None]
    if ppo.slot_share == 1:
        return indices
    # If more slots are active than fit, the random offset drops each with equal probability.
    offset = jax.random.randint(offset_key, (), 0, sample_count)
    (rolled,) = jnp.nonzero(jnp.roll(active, -offset), size=size * ppo.minibatches, fill_value=sample_count)
    return jnp.where(rolled < sample_count, (rolled + offset) % sample_count, sample_count)[indices]


def compute_loss(
    ppo: PPOSettings,
    space: ActionSpace,
    actor_critic: Networks,
    parameters: Parameters,
    minibatch: Samples,
    actor_feature_count: int | None = None,
) -> tuple[Array, Metrics]:
    """Return the clipped PPO loss of `minibatch`, and its terms "policy_loss", "value_loss" and "entropy".

    The actor reads the first `actor_feature_count` features, by default all.
    """
    outputs: Any = actor_critic.actor.apply(parameters.actor, minibatch.observation[:actor_feature_count])
    values: Any = actor_critic.critic.apply(parameters.critic, minibatch.observation)
    log_prob, entropy = distributions.compute_log_prob_and_entropy(
        space, outputs, parameters.log_std, minibatch.sample
    )
    ratio = jnp.exp(jnp.where(minibatch.weight > 0, log_prob - minibatch.log_prob, 0))
    clipped_ratio = jnp.clip(ratio, 1 - ppo.clip, 1 + ppo.clip)
    squared_error = (values[0] - minibatch.target) ** 2
    if ppo.clip_value:
        assert minibatch.value is not None
        clipped_values = jnp.clip(values[0], minibatch.value - ppo.clip, minibatch.value + ppo.clip)
        squared_error = jnp.maximum(squared_error, (clipped_values - minibatch.target) ** 2)
    sample_terms = {
        "policy_loss": -jnp.minimum(ratio * minibatch.advantage, clipped_ratio * minibatch.advantage),
        "value_loss": 0.5 * squared_error,
        "entropy": entropy,
    }
    terms = {name: jnp.sum(minibatch.weight * term) for name, term in sample_terms.items()}
    loss = (
        terms["policy_loss"] + ppo.value_weight * terms["value_loss"] - ppo.entropy_weight * terms["entropy"]
    )
    return loss, terms


def _standardize_features(state: PPOState, features: Array) -> Array:
    """Standardize the critic's `features` [features, ...] by the statistics in `state`."""
    if state.critic_inputs is None:
        return standardize(state.observations, features)
    actor_features, critic_inputs = jnp.split(features, [len(state.observations.mean)])
    return jnp.concatenate(
        [standardize(state.observations, actor_features), standardize(state.critic_inputs, critic_inputs)]
    )


def _select_tree(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)
