"""PPO as it is commonly written in JAX, after the recipe of PureJaxRL: one policy's loop, to be vmapped."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from peers import cartpole
from peers.cartpole import ENV, ENV_COUNT, EPOCH_COUNT, LEARNING_RATE, MINIBATCH_COUNT, ROLLOUT_LENGTH


class MLP(nn.Module):
    output_count: int
    output_gain: float

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
        return nn.Dense(self.output_count, kernel_init=nn.initializers.orthogonal(self.output_gain))(x)


ACTOR, CRITIC = MLP(2, 0.01), MLP(1, 1.0)


class TrainState(NamedTuple):
    key: jax.Array
    weights: tuple[Any, Any]  # of the actor and of the critic
    optimizer_state: optax.OptState
    observation: jax.Array
    env_state: Any


def make_optimizer(total_updates):
    schedule = optax.linear_schedule(LEARNING_RATE, 0, total_updates * EPOCH_COUNT * MINIBATCH_COUNT)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule, eps=1e-5))


def init_train_states(keys, contexts, total_updates):
    """Return one `TrainState` for each context. A CPU does so in sequence, as a batched QR can deadlock."""

    def init_state(arguments):
        key, context = arguments
        key, actor_key, critic_key, env_key = jax.random.split(key, 4)
        env_keys, params = jax.random.split(env_key, ENV_COUNT), cartpole.make_env_params(context)
        observation, env_state = jax.vmap(ENV.reset, (0, None))(env_keys, params)
        weights = ACTOR.init(actor_key, observation), CRITIC.init(critic_key, observation)
        return TrainState(key, weights, make_optimizer(total_updates).init(weights), observation, env_state)

    batch_size = None if jax.default_backend() == "cpu" else len(keys)
    return jax.lax.map(init_state, (keys, contexts), batch_size=batch_size)


def run_updates(state, context, update_count, total_updates):
    """Run the next `update_count` of one policy's `total_updates`."""

    def run_update(_, state):
        return _run_update(state, cartpole.make_env_params(context), total_updates)

    return jax.lax.fori_loop(0, update_count, run_update, state)


def score_policy(weights, context, key, episode_count=10):
    def select_action(observation):
        return ACTOR.apply(weights[0], observation).argmax()

    return cartpole.compute_mean_return(select_action, context, key, episode_count)


def _evaluate_actions(weights, observation, action):
    """Return the log-probability of each action, the policy's entropy and the critic's value."""
    log_probs = jax.nn.log_softmax(ACTOR.apply(weights[0], observation))
    entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=-1)
    log_prob = jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]
    return log_prob, entropy, CRITIC.apply(weights[1], observation)[:, 0]


def _compute_loss(weights, observation, action, old_log_prob, old_value, advantage, target):
    log_prob, entropy, value = _evaluate_actions(weights, observation, action)
    ratio = jnp.exp(log_prob - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    clipped_value = old_value + (value - old_value).clip(-0.2, 0.2)
    value_error = jnp.maximum((value - target) ** 2, (clipped_value - target) ** 2)
    return (0.25 * value_error - surrogate - 0.01 * entropy).mean()


def _run_update(state, params, total_updates):
    key, weights, optimizer_state, observation, env_state = state
    key, rollout_key, shuffle_key = jax.random.split(key, 3)

    def step(carry, key):
        observation, env_state = carry
        action_key, env_key = jax.random.split(key)
        action = jax.random.categorical(action_key, ACTOR.apply(weights[0], observation))
        log_prob, _, value = _evaluate_actions(weights, observation, action)
        next_observation, env_state, reward, terminated, truncated, _ = jax.vmap(ENV.step, (0, 0, 0, None))(
            jax.random.split(env_key, ENV_COUNT), env_state, action, params
        )
        transition = observation, action, log_prob, value, reward, terminated | truncated
        return (next_observation, env_state), transition

    step_keys = jax.random.split(rollout_key, ROLLOUT_LENGTH)
    (observation, env_state), trajectory = jax.lax.scan(step, (observation, env_state), step_keys)

    def compute_advantage(carry, transition):
        (advantage, next_value), (value, reward, done) = carry, transition
        advantage = reward - value + 0.99 * ~done * (next_value + 0.95 * advantage)
        return (advantage, value), advantage

    bootstrap = jnp.zeros(ENV_COUNT), CRITIC.apply(weights[1], observation)[:, 0]
    _, advantages = jax.lax.scan(compute_advantage, bootstrap, trajectory[3:], reverse=True, unroll=16)
    samples = [x.reshape(-1, *x.shape[2:]) for x in (*trajectory[:4], advantages, advantages + trajectory[3])]

    def update_minibatch(carry, minibatch):
        weights, optimizer_state = carry
        gradient = jax.grad(_compute_loss)(weights, *minibatch)
        updates, optimizer_state = make_optimizer(total_updates).update(gradient, optimizer_state)
        return (optax.apply_updates(weights, updates), optimizer_state), None

    def run_epoch(carry, key):
        order = jax.random.permutation(key, ENV_COUNT * ROLLOUT_LENGTH).reshape(MINIBATCH_COUNT, -1)
        return jax.lax.scan(update_minibatch, carry, [x[order] for x in samples])

    epoch_keys = jax.random.split(shuffle_key, EPOCH_COUNT)
    (weights, optimizer_state), _ = jax.lax.scan(run_epoch, (weights, optimizer_state), epoch_keys)
    return TrainState(key, weights, optimizer_state, observation, env_state)
