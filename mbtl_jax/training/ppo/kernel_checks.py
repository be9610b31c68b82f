"""The checks that compare each PPO kernel with the plain path on the device, and their random inputs.

Each `check_*` function runs once for each set of arguments, in its own thread, and returns a future of
whether the kernel may be used.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment, Outcome
from mbtl_jax.envs.spaces import ActionSpace, Box
from mbtl_jax.kernels import dispatch, network, scalarize
from mbtl_jax.kernels.network import NetworkShape
from mbtl_jax.kernels.tiles import LANES, TILE
from mbtl_jax.training import distributions, evaluation, normalization, sizing
from mbtl_jax.training.ppo import kernel_ppo, networks, rollout
from mbtl_jax.training.ppo.algorithm import PPO, Parameters, PPOState, Samples
from mbtl_jax.training.ppo.networks import MLP, ActorPolicy

# The largest relative error of any array. Float16 rounds at 5e-4, and episodes amplify that.
TOLERANCES = {"forward": 5e-3, "update": 1e-2, "rollout": 1e-2, "episodes": 5e-2}
MAX_STATE_WORDS = 128  # of an environment in the scan kernel, where a thread has 255 registers
_ENV_COUNT, _STEP_COUNT, _HORIZON = LANES + 5, 6, 30  # of the checks


@dispatch.cache_check
def check_forward_kernel(shape: NetworkShape, output_count: int) -> bool:
    """Compare the forward kernel with `MLP`, on samples that fill more than one block."""
    rng, mlp = np.random.default_rng(0), MLP(TILE, 2, output_count)
    packed = kernel_ppo.PackedMLP(shape, output_count)
    features = _draw_normal(rng, 1, shape.feature_count, (network.MAX_TILES_PER_BLOCK + 2) * TILE + 1)

    def apply_kernel(weights: Any, features: Array) -> Array:
        return packed.apply(packed.pack_weights(weights), features)

    args = _draw_weights(rng, shape.feature_count, output_count), features
    return _verify_batch("forward", apply_kernel, mlp.apply, args)


@dispatch.cache_check
def check_update_kernel(space: ActionSpace, feature_count: int, clip_value: bool) -> bool:
    """Compare the update kernel with PPO's float32 gradient steps, on three minibatches."""
    ppo = PPO(clip_value=clip_value, bfloat16=False, learning_rate=1e-4)
    run_update = partial(compute_update, ppo, space)
    args = draw_update_inputs(space, feature_count)
    return _verify_batch("update", partial(run_update, True), partial(run_update, False), args)


@dispatch.cache_check
def check_rollout_kernel(env: Environment, axes: tuple[str, ...]) -> bool:
    """Compare the rollout kernel with `rollout.collect_steps`, for a context with the given `axes`."""
    if not _is_state_supported(env, axes):
        return False
    # Episodes restart within the rollout, from more than one set of starts.
    short_env = replace(env, horizon=_STEP_COUNT - 2, reset_interval=_STEP_COUNT // 2)
    rng, output_count = np.random.default_rng(0), distributions.get_output_size(env.actions)
    constants = rollout.StepConstants(
        _get_example_context(env, axes), _draw_normal(rng, 0.2, output_count), 0.9
    )

    def collect_rollout(
        uses_kernel: bool, policy: ActorPolicy, constants: Any, noise: Array, key: Array
    ) -> Any:
        keys, zeros = jax.random.split(key, (_STEP_COUNT, _ENV_COUNT)), jnp.zeros((1, _ENV_COUNT))
        starts = jax.vmap(lambda keys: parallel.reset(env, keys, constants.context))(keys[:2])
        envs, time = jax.tree.map(lambda leaf: leaf[1], starts), jnp.arange(_ENV_COUNT) % short_env.horizon
        args = (
            constants,
            rollout.Episodes(envs, time, zeros, starts, zeros, zeros),
            rollout.Randomness(starts, noise, keys),
        )
        if uses_kernel:
            episodes, records = kernel_ppo.collect_in_kernel(short_env, kernel_ppo.pack_policy(policy), *args)
        else:
            episodes, records = rollout.collect_steps(short_env, policy.compute_outputs, *args)
        return episodes.envs, episodes.time, episodes.discounted, records

    # With small outputs the noise decides each action, so rounding flips none.
    noise = _draw_normal(rng, 0.4, _STEP_COUNT, output_count, 1, _ENV_COUNT)
    args = _draw_policy(env, axes, output_std=1e-3), constants, noise, jax.random.key(0)
    return _verify_batch("rollout", partial(collect_rollout, True), partial(collect_rollout, False), args)


@dispatch.cache_check
def check_episodes_kernel(env: Environment, axes: tuple[str, ...]) -> bool:
    """Compare the episodes kernel with the plain path's scores, for a context with the given `axes`."""
    if not _is_state_supported(env, axes):
        return False

    def step(key: Array, state: Any, action: Array, context: Context) -> tuple[Any, Outcome]:
        state, (observation, reward, terminated) = env.step(key, state, action, context)
        # A constant reward would hide wrong actions.
        return state, Outcome(observation, reward + 0.1 * jnp.sum(action), terminated)

    short_env = replace(env, step=step, horizon=min(env.horizon, _HORIZON))

    def score_episodes(uses_kernel: bool, policy: ActorPolicy, contexts: Context, key: Array) -> Array:
        runner = kernel_ppo.run_queue_in_kernel if uses_kernel else None
        policy = kernel_ppo.pack_policy(policy) if uses_kernel else policy
        return evaluation.compute_episode_scores(
            short_env, policy, contexts, key, _ENV_COUNT, _ENV_COUNT, runner=runner
        )

    contexts = {name: value[None] for name, value in _get_example_context(env, axes).items()}
    args = _draw_policy(env, axes), contexts, jax.random.key(0)
    return dispatch.verify_kernel(
        "episodes",
        partial(score_episodes, True),
        partial(score_episodes, False),
        args,
        TOLERANCES["episodes"],
    )


def draw_update_inputs(space: ActionSpace, feature_count: int) -> tuple[Parameters, Array, Samples]:
    """Return parameters, Adam's flat moments and minibatches for `compute_update`."""
    rng, output_count, size = np.random.default_rng(0), distributions.get_output_size(space), (3, TILE + 9)
    actor, critic = (_draw_weights(rng, feature_count, count) for count in (output_count, 1))
    parameters = Parameters(actor, critic, _draw_normal(rng, 0.2, output_count))
    adam_moments = _draw_normal(rng, 1e-3, 2, sum(leaf.size for leaf in jax.tree.leaves(parameters)))
    adam_moments[1] = adam_moments[1] ** 2 + 1e-7

    def draw_choice(*values: float) -> Any:
        return rng.choice(np.float32(values), size)

    # Offsets from the networks' outputs. They avoid the clip thresholds, where rounding picks the branch.
    weight = draw_choice(0, 1, 1) / size[1]
    offsets = (
        draw_choice(-0.7, 0, 0.7),
        _draw_normal(rng, 1, *size),
        draw_choice(-3, 3),
        weight,
        draw_choice(-1, 0, 1),
    )
    features, noise = (
        _draw_normal(rng, 1, size[0], count, size[1]) for count in (feature_count, output_count)
    )
    return parameters, adam_moments, Samples(features, noise, *offsets)


def compute_update(
    ppo: PPO,
    space: ActionSpace,
    uses_kernel: bool,
    parameters: Parameters,
    adam_moments: Array,
    offsets: Samples,
) -> Any:
    """Return the change of the parameters, Adam's state and the metrics after the minibatches `offsets`."""
    actor, critic = networks.make_mlp_networks(TILE, 2, distributions.get_output_size(space))

    def make_minibatch(offsets: Samples) -> Samples:
        outputs: Any = actor.apply(parameters.actor, offsets.observation)
        value = critic.apply(parameters.critic, offsets.observation)[0]
        sample = distributions.compute_mode(space, outputs + offsets.sample)
        log_prob, _ = distributions.compute_log_prob_and_entropy(space, outputs, parameters.log_std, sample)
        sums = {name: getattr(offsets, name) + value for name in ("target", "value")}
        return offsets._replace(sample=sample, log_prob=log_prob + offsets.log_prob, **sums)

    clip_state, adam = ppo._make_optimizer().init(parameters)  # type: ignore[misc]
    optimizer_state = clip_state, adam._replace(count=jnp.int32(7), mu=adam_moments[0], nu=adam_moments[1])
    env: Any = SimpleNamespace(actions=space)
    episodes: Any = SimpleNamespace(envs=SimpleNamespace(layout=None))
    statistics = normalization.init_moments(offsets.observation.shape[1])
    state = PPOState(jax.random.key(0), parameters, optimizer_state, statistics, statistics, episodes, None)
    specialization = (
        kernel_ppo.pack_ppo(ppo, space, state, frozenset()) if uses_kernel else (ppo, state, lambda s: s)
    )
    algorithm: Any = specialization[0]
    state, metrics = algorithm._update_minibatches(
        env, specialization[1], jax.vmap(make_minibatch)(offsets), 0
    )
    state = specialization[2](state)
    change = jax.tree.map(jnp.subtract, state.parameters, parameters)
    # Discrete actions have no `log_std`, and its gradient in training is 0.
    trained = slice(None if isinstance(space, Box) else -len(parameters.log_std))
    count, mu, nu = state.optimiser[1]
    return ravel_pytree(change)[0][trained], count, mu[trained], nu[trained], metrics


def _verify_batch(name: str, kernel: Any, reference: Any, args: tuple[Any, ...]) -> bool:
    """Verify a kernel under `vmap`, as in training: two networks `args[0]` share the other arguments."""
    batch = jax.tree.map(lambda leaf: np.stack([leaf, np.float32(0.8) * leaf]), args[0])
    kernel, reference = (jax.vmap(each, (0, *[None] * len(args[1:]))) for each in (kernel, reference))
    return dispatch.verify_kernel(name, kernel, reference, (batch, *args[1:]), TOLERANCES[name])


def _is_state_supported(env: Environment, axes: tuple[str, ...]) -> bool:
    """Return whether `env` has one agent, and a state that fits in the registers of a thread."""
    envs = infer_reset_types(env, axes)
    try:
        word_count = len(scalarize.list_word_dtypes(envs))
    except dispatch.UnsupportedProgramError as error:
        dispatch.logger.info("The rollout and episodes kernels do not support %s.", error)
        return False
    return envs.active is None and word_count <= MAX_STATE_WORDS


def _get_example_context(env: Environment, axes: tuple[str, ...]) -> dict[str, Any]:
    return {name: np.float32(env.defaults.get(name, 1)) for name in axes}


def infer_reset_types(env: Environment, axes: tuple[str, ...]) -> parallel.EnvBatch:
    """Return `sizing.infer_env_types` for a float32 context with the given `axes`."""
    return sizing.infer_env_types(env, dict.fromkeys(axes, np.zeros(1, np.float32)))


def _draw_normal(rng: np.random.Generator, std: float, *shape: int) -> Any:
    return rng.normal(0, std, shape).astype(np.float32)


def _draw_weights(
    rng: np.random.Generator, feature_count: int, output_count: int, output_std: float = 0.1
) -> Any:
    layers = (TILE, feature_count, feature_count**-0.5), (TILE, TILE, 0.15), (output_count, TILE, output_std)
    return {
        "params": {
            f"Dense_{index}": {
                "kernel": _draw_normal(rng, std, rows, columns),
                "bias": _draw_normal(rng, std, rows, 1),
            }
            for index, (rows, columns, std) in enumerate(layers)
        }
    }


def _draw_policy(env: Environment, axes: tuple[str, ...], output_std: float = 0.1) -> ActorPolicy:
    rng, envs = np.random.default_rng(0), infer_reset_types(env, axes)
    feature_count, output_count = len(envs.observation), distributions.get_output_size(env.actions)
    mean, log_variance = _draw_normal(rng, 0.1, 2, feature_count)
    statistics = normalization.Moments(np.float32(1), mean, np.exp(log_variance))  # type: ignore[arg-type]
    weights = _draw_weights(rng, feature_count, output_count, output_std)
    return ActorPolicy(weights, env.actions, statistics, MLP(TILE, 2, output_count), envs.layout)
