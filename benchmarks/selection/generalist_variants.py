"""Variants in which the generalist and the specialists use each other's work. `auto` uses none of them.

    python benchmarks/selection/generalist_variants.py DIRECTORY [PROBLEM]...

The baseline is four specialists and a generalist with the other eight runs, in four stages. Each result is a
variant's gain in held-out score over that baseline, at equal training steps. DIRECTORY stores the results.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from auto_scores import BUDGET, compute_assignment_value, evaluate_selectors, load_or_compute, load_problem

import mbtl_jax as mbtl
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.training import batches, normalization
from mbtl_jax.training.policy import stack_policies
from mbtl_jax.training.rollout import collect_rollout, init_rollout

PROBLEMS = ("pendulum", "acrobot", "mountaincar", "crop", "2000", "2001", "2002")
SPECIALIST_COUNT, STAGE_COUNT, STAGE_RUNS, SEED_COUNT = 4, 4, 2, 3
DISTILLATION_STEP_COUNT, DISTILLATION_BATCH_SIZE, MAX_ROLLOUT_LENGTH = 1500, 256, 100
SCALE_AXIS = "reward_scale"


def scale_rewards(env):
    """Return `env` with an extra axis that multiplies the rewards."""

    def drop_scale(context):
        return {name: value for name, value in context.items() if name != SCALE_AXIS}

    def reset(key, context):
        return env.reset(key, drop_scale(context))

    def step(key, state, action, context):
        state, outcome = env.step(key, state, action, drop_scale(context))
        return state, outcome._replace(reward=outcome.reward * context[SCALE_AXIS])

    return replace(env, reset=reset, step=step, defaults=env.defaults and {**env.defaults, SCALE_AXIS: 1.0})


@partial(jax.jit, static_argnums=(0, 1))
def distill_specialists(env, ppo, state, teachers, contexts, key):
    """Fit the actor of `state` to the outputs of `teachers` [N], each along a rollout on its own target.

    These rollouts are not charged to the budget, so the result is an upper bound on the gain.
    """
    rollout_key, batch_key = jax.random.split(key)
    feature_count = teachers.layout.size

    def collect_samples(teacher, context, key):
        def act(key, observation, memory):
            return teacher.act(observation[:feature_count], memory)

        start = init_rollout(env, key, context, 2)
        steps = collect_rollout(env, act, start, key, context, min(env.horizon, MAX_ROLLOUT_LENGTH))[1]
        features = steps.observation.reshape(-1, steps.observation.shape[-1])
        return features, teacher.compute_outputs(features.T[:feature_count]).T

    samples = jax.vmap(collect_samples)(teachers, contexts, jax.random.split(rollout_key, len(teachers)))
    features, targets = (array.reshape(-1, array.shape[-1]).T for array in samples)
    statistics = state.observations
    if ppo.normalise_observations:
        statistics = normalization.update_moments(statistics, features, jnp.ones(features.shape[1]))
    features, optimizer = normalization.standardize(statistics, features), optax.adam(3e-3)
    actor = ppo.make_networks(env, state.episodes.envs.layout).actor

    def compute_loss(weights, indices):
        return jnp.mean((actor.apply(weights, features[:, indices]) - targets[:, indices]) ** 2)

    def apply_gradient(carry, indices):
        weights, optimizer_state = carry
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(weights, indices), optimizer_state)
        return (optax.apply_updates(weights, updates), optimizer_state), None

    indices = jax.random.randint(
        batch_key, (DISTILLATION_STEP_COUNT, DISTILLATION_BATCH_SIZE), 0, features.shape[1]
    )
    weights = state.parameters.actor
    (weights, _), _ = jax.lax.scan(apply_gradient, (weights, optimizer.init(weights)), indices)
    return state._replace(parameters=state.parameters._replace(actor=weights), observations=statistics)


def evaluate_variants(experiment, scaled_env, matrix, seed):
    """Return the held-out value of the baseline and of each variant, for one training seed."""
    suite, generalists, task_count = experiment.suite, experiment.for_generalists, len(matrix.tasks)
    contexts, key, replica = suite.tasks.columns(), jax.random.key(seed), np.array([seed])
    returns = matrix.returns[seed % len(matrix.returns)]
    tasks = np.asarray(
        mbtl.replay(
            mbtl.selector("adaptive"), key, suite.tasks.coordinates, returns, SPECIALIST_COUNT
        ).sources
    )
    specialists = [experiment.train_specialists(replica, task[None]).policies for task in tasks]
    specialist_rows = np.concatenate([experiment.evaluate_policies(policy) for policy in specialists])

    def estimate_returns(rows):
        return smooth_returns(suite.tasks.neighbours, rows[:, 0]).mean

    def compute_value(rows):
        return compute_assignment_value(rows[:, -1], np.nanargmax(estimate_returns(rows), axis=0))

    def compute_lag(rows):
        """Return [N] by how much the last of `rows` trails the best specialist."""
        estimates = estimate_returns(rows)
        return np.nanmax(estimates[:SPECIALIST_COUNT], axis=0) - estimates[-1]

    def make_batch(algorithm, start=None, scales=1.0, weights=1.0):
        ones = np.ones(task_count)
        mixture = mbtl.Mixture(contexts | {SCALE_AXIS: ones * scales}, ones * weights)
        return batches.TrainBatch.create(scaled_env, algorithm, key[None], mixture, start)

    def train_stages(state, scales=1.0, samples_by_lag=False):
        rows, weights = specialist_rows, 1.0
        edges = ppo.updates * STAGE_RUNS * np.arange(STAGE_COUNT + 1) // BUDGET
        for bounds in pairwise(edges):
            batch = make_batch(ppo, state, scales, weights)
            policies, state, _ = batches.continue_chunk(scaled_env, batch, range(*bounds), keep_states=True)
            rows = np.concatenate([rows, generalists.evaluate_policies(policies)])
            if samples_by_lag and (lag := compute_lag(rows).clip(0)).any():
                weights = 1 + lag / lag.mean()  # half uniform, half in proportion to the lag
        return state, rows

    ppo = suite.training.scaled(BUDGET)
    initial_state = batches.init_chunk(scaled_env, make_batch(ppo)).start
    state, baseline_rows = train_stages(initial_state)
    estimates = estimate_returns(specialist_rows)
    untrained = experiment.evaluate_policies(experiment.init_policies(replica, tasks[:1]))[0, 0]
    return_ranges = np.abs(np.nanmax(estimates, axis=0) - untrained)
    scales = 1 / (return_ranges / return_ranges.mean()).clip(0.1)
    scaled_state = batches.init_chunk(scaled_env, make_batch(ppo, scales=scales)).start

    teachers = stack_policies(policy[0] for policy in specialists)[np.nanargmax(estimates, axis=0)]
    distilled = distill_specialists(
        generalists.env, ppo, batches.take_rows(initial_state, 0), teachers, contexts, key
    )

    # The last two specialists are replaced by copies of the generalist, tuned where it lags most.
    tuned_rows = np.delete(baseline_rows, [SPECIALIST_COUNT - 2, SPECIALIST_COUNT - 1], axis=0)
    for _ in range(2):
        estimates = estimate_returns(tuned_rows)
        lag = np.nanmax(estimates[:2], axis=0) - np.nanmax(estimates[2:], axis=0)
        batch = make_batch(suite.training, state, weights=np.arange(task_count) == lag.argmax())
        policies = batches.train_chunk(scaled_env, batch).policies
        tuned_rows = np.concatenate([tuned_rows, generalists.evaluate_policies(policies)])

    rows_by_variant = {
        "baseline": baseline_rows,
        "distill the specialists into the generalist": train_stages(batches.take_rows(distilled, None))[1],
        "start two specialists from the generalist": tuned_rows,
        "sample the generalist's tasks by its lag": train_stages(initial_state, samples_by_lag=True)[1],
        "normalize the generalist's returns per task": train_stages(scaled_state, scales)[1],
    }
    return {name: compute_value(rows) for name, rows in rows_by_variant.items()}


def compute_gains(name, directory):
    """Return each variant's gain in score [seeds] on the problem `name`."""
    matrix, suite = load_problem(name, directory)
    experiment = Experiment(suite, matrix.made["settings"]["seed"])
    scaled_env = scale_rewards(experiment.for_generalists.env)
    references = load_or_compute(directory / name / "replayed.json", partial(evaluate_selectors, matrix))
    results = [
        load_or_compute(
            directory / name / f"variants-{seed}.json",
            partial(evaluate_variants, experiment, scaled_env, matrix, seed),
        )
        for seed in range(SEED_COUNT)
    ]
    gap = abs(np.mean(references["oracle"]) - np.mean(references["random"]))
    return {
        variant: np.array([values[variant] - values["baseline"] for values in results]) / gap
        for variant in results[0]
        if variant != "baseline"
    }


def main(directory: Path, problems: Annotated[list[str] | None, typer.Argument()] = None):
    results = {name: compute_gains(name, directory) for name in problems or PROBLEMS}
    print("| |", " | ".join(results), "| mean |\n|---|" + "--:|" * (len(results) + 1))
    for variant in next(iter(results.values())):
        gains = np.array([row[variant].mean() for row in results.values()])
        overall, cells = estimate_mean(gains), (f"{gain:.2f}" for gain in gains)
        print("|", variant, "|", " | ".join(cells), f"| {overall.mean:.2f} ± {overall.ci95:.2f} |")


if __name__ == "__main__":
    typer.run(main)
