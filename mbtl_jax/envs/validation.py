"""A check with random actions that finds errors in an environment before any training."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mbtl_jax import compilation
from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete
from mbtl_jax.errors import InputError
from mbtl_jax.tasks.sets import Tasks

EPISODE_COUNT = 16
MAX_STEPS = 1000


def check_environment(env: Environment, tasks: Tasks) -> None:
    """Run episodes with random actions, and raise `InputError` for the first error found.

    The errors are: `reset` and `step` disagree in shape or dtype; an observation or reward is not finite; an
    axis changes no observation, reward, termination or score between its minimum and its maximum.

    Args:
        env: The environment. Its `evaluation` environment is checked too.
        tasks: The tasks from which contexts are sampled.
    """
    axis_count = len(tasks.names)
    sampled_contexts = tasks.contexts[np.random.default_rng(0).integers(len(tasks), size=EPISODE_COUNT)]
    extremes = np.stack([tasks.contexts.min(axis=0), tasks.contexts.max(axis=0)])
    # [axes, 2, episodes, d]: the same episodes twice, differing in one axis only.
    contexts = np.where(
        np.eye(axis_count, dtype=bool)[:, None, None], extremes[None, :, None], sampled_contexts
    )
    columns = dict(zip(tasks.names, contexts.reshape(-1, axis_count).T.astype(np.float32), strict=True))
    for variant in filter(None, (env, env.evaluation)):
        try:
            is_finite, has_effect = map(np.asarray, _run_random_episodes(variant, axis_count, columns))
        except KeyError as error:
            if error.args[0] in variant.context(**columns):
                raise
            raise InputError(
                f"the environment reads {error}, which is neither an axis nor a default"
            ) from error
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
            cause = "an `if` or a shape in the environment depends on an axis or on the state"
            raise InputError(f"{cause}, which JAX cannot compile: {str(error).splitlines()[0]}") from error
        if not is_finite.all():
            context = {
                name: round(float(column[np.argmin(is_finite)]), 6) for name, column in columns.items()
            }
            raise InputError(f"random actions give a NaN or infinite observation or reward at {context}")
        for name, is_varying, is_effective in zip(
            tasks.names, extremes[0] < extremes[1], has_effect, strict=True
        ):
            if is_varying and not is_effective:
                raise InputError(
                    f"axis {name!r} changed no observation, reward or termination"
                    f" in {EPISODE_COUNT} episodes of random actions"
                )


@partial(compilation.jit, static_argnums=(0, 1))
def _run_random_episodes(env: Environment, axis_count: int, contexts: Context) -> tuple[Array, Array]:
    """Run each episode at both extremes of each axis.

    Each array of `contexts` has `axis_count * 2 * EPISODE_COUNT` rows.

    Returns:
        [rows] whether all outputs were finite, and [axis_count] whether the axis changed any output.
    """
    episode_indices = np.tile(np.arange(EPISODE_COUNT), 2 * axis_count)

    def run_step(
        time: Array, carry: tuple[parallel.EnvBatch, Array, Array, Array]
    ) -> tuple[parallel.EnvBatch, Array, Array, Array]:
        envs, is_running, is_finite, has_effect = carry
        action_key, step_key = jax.random.split(jax.random.fold_in(jax.random.key(1), time))
        actions = sample_random_actions(env.actions, action_key, (len(envs.active_mask), EPISODE_COUNT))[
            ..., episode_indices
        ]
        keys = jax.random.split(step_key, EPISODE_COUNT)[episode_indices]
        envs, reward, terminated = parallel.step(env, keys, envs, actions, contexts)
        # A score need only be defined at the end, as a mean over finished trips is.
        scores = [jnp.nan_to_num(parallel.compute_scores(env, envs, contexts))] if env.score else []
        outputs = jnp.vstack(
            [envs.observation.reshape(-1, len(episode_indices)), reward, terminated, *scores]
        )
        outputs = jnp.where(is_running[None], outputs, 0)
        pairs = outputs.reshape(len(outputs), axis_count, 2, EPISODE_COUNT)
        has_effect |= (pairs[:, :, 0] != pairs[:, :, 1]).any(axis=(0, 2))
        return (
            envs,
            is_running & ~parallel.is_episode_terminated(envs, terminated),
            is_finite & jnp.isfinite(outputs).all(axis=0),
            has_effect,
        )

    envs = parallel.reset(env, jax.random.split(jax.random.key(0), EPISODE_COUNT)[episode_indices], contexts)
    start = (
        envs,
        jnp.ones(len(episode_indices), bool),
        jnp.ones(len(episode_indices), bool),
        jnp.zeros(axis_count, bool),
    )
    return jax.lax.fori_loop(0, min(env.horizon, MAX_STEPS), run_step, start)[2:]


def sample_random_actions(space: ActionSpace, key: Array, shape: tuple[int, int]) -> Array:
    """Sample actions uniformly. An unbounded component of a `Box` is sampled from an interval of length 2.

    Args:
        space: The action space.
        key: A random key.
        shape: (slots, envs).

    Returns:
        [slots, envs] for `Discrete`, otherwise [components, slots, envs].
    """
    if isinstance(space, Discrete):
        return jax.random.randint(key, shape, 0, space.count, jnp.int32)
    if isinstance(space, Box):
        low, high = np.array([space.low, space.high], np.float32)[..., None, None]
        start = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
        stop = np.where(np.isfinite(high), high, start + 2)
        return jax.random.uniform(key, (len(low), *shape), jnp.float32, start, stop)
    counts = np.array(space.counts)[:, None, None]
    return jax.random.randint(key, (len(counts), *shape), 0, counts, jnp.int32)
