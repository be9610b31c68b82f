"""PPO's data collection: sample actions for one rollout, sum episode returns, and estimate advantages."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.training import distributions
from mbtl_jax.training.ppo.settings import PPOSettings
from mbtl_jax.training.rollout import draw_start_states, scan_steps, step_with_reset


class Episodes(NamedTuple):
    """The episodes in progress. The field names are keys of train state files."""

    envs: parallel.EnvBatch
    time: Array  # [envs] the step counter of the time limit
    discounted: Array  # [slots, envs] the discounted sum of rewards so far, for reward normalization
    starts: parallel.EnvBatch  # with a leading axis: the start states for each reset interval of a rollout
    earned: Array  # [slots, envs] the undiscounted sum of rewards before this rollout
    whole: Array  # [slots, envs] bool: False for a first episode whose step counter started above 0


class Rollout(NamedTuple):
    """The transitions of one rollout."""

    observation: Array  # [steps, features, slots, envs], unnormalized
    next_observation: Array  # the same shape, before any reset
    outputs: Array  # [steps, outputs, slots, envs] of the actor
    sample: Array  # [steps, components, slots, envs]
    reward: Array  # [steps, slots, envs], like all below
    discounted: Array
    active: Array  # whether the slot was active
    terminated: Array
    truncated: Array  # at the time limit, and not terminated


class Randomness(NamedTuple):
    """All random inputs of one rollout."""

    starts: parallel.EnvBatch  # with a leading axis of reset intervals
    noise: Array  # [steps, outputs, slots, envs]
    keys: Array  # [steps, envs]


class StepConstants(NamedTuple):
    """The traced values that are the same in every step of a rollout."""

    context: Context
    log_std: Array  # [outputs]
    discount: Array | float


def init_episodes(env: Environment, ppo: PPOSettings, key: Array, context: Context) -> Episodes:
    """Start one episode in each of `ppo.envs` environments."""
    starts = draw_start_states(env, key, context, ppo.envs, ppo.rollout)
    envs = jax.tree.map(lambda leaf: leaf[0], starts)
    # Staggered step counters keep episodes of fixed length from all being in the same phase.
    time = jnp.asarray(np.arange(ppo.envs) * env.horizon // ppo.envs, jnp.int32)
    zeros = jnp.zeros(envs.active_mask.shape, jnp.float32)
    return Episodes(envs, time, zeros, starts, zeros, jnp.broadcast_to(time[None] == 0, zeros.shape))


def draw_randomness(
    env: Environment, ppo: PPOSettings, key: Array, episodes: Episodes, context: Context, update_index: Array
) -> Randomness:
    """Draw all random numbers of a rollout at once, which keeps them out of its sequential loop."""
    start_key, noise_key, step_key = jax.random.split(key, 3)

    def draw_starts() -> parallel.EnvBatch:
        return draw_start_states(env, start_key, context, ppo.envs, ppo.rollout)

    updates_per_draw = env.reset_interval // ppo.rollout
    if updates_per_draw > 1:
        starts = jax.lax.cond(update_index % updates_per_draw == 0, draw_starts, lambda: episodes.starts)
    else:
        starts = draw_starts()
    shape = (ppo.rollout, distributions.get_output_size(env.actions), *episodes.discounted.shape)
    noise = distributions.draw_noise(env.actions, noise_key, shape)
    return Randomness(starts, noise, jax.random.split(step_key, (ppo.rollout, ppo.envs)))


def step_episodes(
    env: Environment, constants: StepConstants, episodes: Episodes, outputs: Array, randomness: Randomness
) -> tuple[Episodes, Rollout]:
    """Sample actions from the actor's `outputs`, and step with auto-reset. `randomness` is for one step."""
    perturbed = distributions.add_noise(env.actions, outputs, constants.log_std, randomness.noise)
    sample = distributions.compute_mode(env.actions, perturbed)
    actions, envs = distributions.to_action(env.actions, sample), episodes.envs
    next_envs, time, next_observation, reward, terminated, truncated = step_with_reset(
        env, randomness.keys, envs, episodes.time, actions, constants.context, randomness.starts
    )
    discounted = constants.discount * episodes.discounted + reward
    episodes = episodes._replace(
        envs=next_envs, time=time, discounted=jnp.where(terminated | truncated, 0, discounted)
    )
    vectors = envs.observation, next_observation, outputs, sample
    return episodes, Rollout(*vectors, reward, discounted, envs.active_mask, terminated, truncated)


def collect_steps(
    env: Environment,
    apply_actor: Callable[[Array], Array],
    constants: StepConstants,
    episodes: Episodes,
    randomness: Randomness,
) -> tuple[Episodes, Rollout]:
    """Take one step for each row of `randomness`. `apply_actor` maps unnormalized observations to outputs."""

    def step_actor(
        episodes: Episodes, starts: parallel.EnvBatch, inputs: tuple[Array, Array]
    ) -> tuple[Episodes, Rollout]:
        outputs = apply_actor(episodes.envs.observation)
        return step_episodes(env, constants, episodes, outputs, Randomness(starts, *inputs))

    return scan_steps(env, step_actor, episodes, randomness.starts, (randomness.noise, randomness.keys))


def accumulate_returns(episodes: Episodes, steps: Rollout) -> tuple[Episodes, Array]:
    """Add the rewards of `steps` to the episodes' returns, outside the sequential loop.

    Returns:
        The updated `episodes`, and the mean return of the episodes that ended in `steps`, or NaN if none did.
        An episode that a staggered step counter truncated early is excluded.
    """
    is_end = steps.active & (steps.terminated | steps.truncated)
    step_index = jnp.arange(len(is_end))[:, None, None]
    is_completed = step_index <= jnp.where(is_end, step_index, -1).max(axis=0, keepdims=True)
    has_end = is_end.any(axis=0)
    total = jnp.where(has_end, episodes.earned, 0) + jnp.where(is_completed, steps.reward, 0).sum(axis=0)
    is_counted = episodes.whole | ~steps.truncated.any(axis=0)
    mean = jnp.where(is_counted, total, 0).sum() / (is_end & is_counted[None]).sum(dtype=jnp.float32)
    pending = jnp.where(has_end, 0, episodes.earned) + jnp.where(is_completed, 0, steps.reward).sum(axis=0)
    return episodes._replace(earned=pending, whole=episodes.whole | has_end), mean


def compute_advantages(
    ppo: PPOSettings, horizon: int, compute_values: Callable[[Array], Array], steps: Rollout
) -> tuple[Array, Array]:
    """Compute the generalized advantage estimate (Schulman et al. 2016).

    Args:
        ppo: Provides `discount` and `gae_lambda`.
        horizon: The environment's time limit.
        compute_values: The critic, from unnormalized observations [features, ...] to values [...].
        steps: The rollout.

    Returns:
        The advantages and the value targets, both [steps, slots, envs].
    """
    step_count = len(steps.reward)
    # A truncated episode bootstraps from its final observation. An environment is truncated at most once in
    # `horizon` steps, so the critic evaluates only one extra observation for each block of that length.
    block_size = min(horizon, step_count)
    final = jnp.where(steps.truncated[:, None], steps.next_observation, 0)
    final = jnp.pad(final, [(0, -step_count % block_size), (0, 0), (0, 0), (0, 0)])
    final = final.reshape(-1, block_size, *final.shape[1:]).sum(axis=1)
    last = jnp.where(steps.terminated[-1:, None], 0, steps.next_observation[-1:])
    values = compute_values(jnp.concatenate([steps.observation, last, final]).swapaxes(0, 1))

    final_values = jnp.repeat(values[step_count + 1 :], block_size, axis=0)[:step_count]
    next_values = jnp.where(steps.truncated, final_values, values[1 : step_count + 1])
    td_errors = (
        steps.reward + ppo.discount * jnp.where(steps.terminated, 0, next_values) - values[:step_count]
    )
    decay = jnp.where(steps.terminated | steps.truncated, 0, jnp.float32(ppo.discount * ppo.gae_lambda))

    def compose_steps(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    _, advantages = jax.lax.associative_scan(compose_steps, (decay, td_errors), reverse=True)
    return advantages, advantages + values[:step_count]
