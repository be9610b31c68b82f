"""What the peers share: gymnax's CartPole, scored by a plain `vmap`. It runs on gymnax 0.0.9 and 1.x."""

import gymnax
import jax
import jax.numpy as jnp

ENV, DEFAULT_PARAMS = gymnax.make("CartPole-v1")
# PureJaxRL's defaults.
ENV_COUNT, ROLLOUT_LENGTH, EPOCH_COUNT, MINIBATCH_COUNT, LEARNING_RATE = 4, 128, 4, 4, 2.5e-4


def make_env_params(context):
    masspole, masscart, length = context
    return DEFAULT_PARAMS.replace(
        masspole=masspole,
        masscart=masscart,
        length=length,
        total_mass=masspole + masscart,
        polemass_length=masspole * length,
    )


def compute_mean_return(select_action, context, key, episode_count=10):
    """Return the mean return of the policy `select_action(observation)` on one task."""
    params = make_env_params(context)

    def run_episode(key):
        def step(carry, _):
            observation, state, is_running, total = carry
            observation, state, reward, done, _ = ENV.step_env(key, state, select_action(observation), params)
            return (observation, state, is_running & ~done, total + jnp.where(is_running, reward, 0)), None

        start = *ENV.reset_env(key, params), True, 0.0
        return jax.lax.scan(step, start, length=DEFAULT_PARAMS.max_steps_in_episode)[0][3]

    return jax.vmap(run_episode)(jax.random.split(key, episode_count)).mean()


def compute_mean_and_error(returns):
    """Return the mean of `returns`, and its standard error."""
    return float(returns.mean()), float(returns.std() / max(len(returns) - 1, 1) ** 0.5)
