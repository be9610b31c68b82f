"""Compare each trained policy with uncontrolled driving, in its training context of the traffic suite.

    python benchmarks/fidelity/traffic_policies.py [--profile quick|full] [--sample N] [--episodes E]

Both are evaluated on the same arrivals, in episodes that were not used for training.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from arguments import make_parser, parse_suite_arguments

import mbtl_jax as mbtl
from mbtl_jax.envs.base import Context
from mbtl_jax.envs.traffic import AGENT_COUNT, ENVIRONMENT, Measures, measures
from mbtl_jax.envs.traffic.road import is_in_zone

# The last two count the steps of agents, and the steps of controlled vehicles in the zone.
COLUMNS = [*Measures._fields, "agent_steps", "controlled_steps"]


def run_episode(policy: mbtl.Policy | None, context: Context, key: jax.Array) -> jax.Array:
    """Return the `COLUMNS` of one episode. A `policy` of None is uncontrolled driving."""

    def step(carry, _):
        state, agents = carry
        max_action = jnp.full((AGENT_COUNT, 1), ENVIRONMENT.actions.high[0])
        action = max_action if policy is None else policy(agents.observation)
        is_controlled = is_in_zone(state.road.position) * state.road.driver.controlled
        state, outcome = ENVIRONMENT.step(key, state, action, context)
        return (state, outcome.observation), (agents.active.sum(), is_controlled.sum())

    (state, _), counts = jax.lax.scan(step, ENVIRONMENT.reset(key, context), length=ENVIRONMENT.horizon)
    return jnp.array([*measures(state), *map(jnp.sum, counts)])


@jax.jit
def run_episodes(policies: mbtl.Policy | None, contexts: Context, keys: jax.Array) -> jax.Array:
    """Return [tasks, episodes, COLUMNS] for one policy and context per task, and `keys` [tasks, episodes]."""
    return jax.lax.map(
        lambda task: jax.vmap(partial(run_episode, *task[:2]))(task[2]), (policies, contexts, keys)
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=16, help="number of evaluation episodes per task")
    options, suite, tasks = parse_suite_arguments(parser, "traffic")
    contexts = suite.tasks.columns(tasks)
    policies = mbtl.train(suite.env, suite.ppo, jax.random.split(jax.random.key(0), len(tasks)), contexts)
    keys = jax.random.split(jax.random.key(1), (len(tasks), options.episodes))
    uncontrolled = np.asarray(run_episodes(None, contexts, keys))
    trained = np.asarray(run_episodes(policies, contexts, keys))

    means = pd.DataFrame(
        {"uncontrolled": uncontrolled.mean((0, 1)), "trained": trained.mean((0, 1))}, COLUMNS
    ).T
    means["agent_fraction"] = means.pop("agent_steps") / means.pop("controlled_steps")
    print(means.round(3), "\n")
    episode_gains = (trained - uncontrolled)[..., 0]
    gain, margin = episode_gains.mean(1), 2 * episode_gains.std(1, ddof=1) / np.sqrt(options.episodes)
    print(f"of {len(tasks)} contexts, the policy scores higher in {(gain > 0).sum()}")
    print(f"beyond 2 standard errors: higher in {(gain > margin).sum()}, lower in {(gain < -margin).sum()}")
    print(f"gain: mean {gain.mean():.3f}, quartiles {np.quantile(gain, [0, 0.25, 0.5, 0.75, 1]).round(3)}")
    for name, levels in contexts.items():
        gain_by_level = pd.Series(gain, dtype=float).groupby(levels.round(2)).mean()
        print(f"mean gain by {name}:", gain_by_level.round(2).to_dict())


if __name__ == "__main__":
    main()
