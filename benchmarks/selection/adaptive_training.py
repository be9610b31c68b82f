"""Fit the adaptive selector's network, and write its weights into the package.

python benchmarks/selection/adaptive_training.py

The network selects tasks on generated problems, where the true gain of every free task is always known.
It is trained to maximize the expected gain of its picks. Data collection and training alternate, so that the
training states follow the distribution that its own picks induce.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from adaptive_problems import Sampler, generate_problem
from safetensors.numpy import save_file

from mbtl_jax.comparison import baselines
from mbtl_jax.comparison.trials import ScaledReturns
from mbtl_jax.selection.adaptive import network
from mbtl_jax.selection.adaptive.acquisition import compute_gains
from mbtl_jax.selection.adaptive.features import Features, add_gain_features, compute_features
from mbtl_jax.selection.adaptive.linear import find_neighbour_pairs
from mbtl_jax.selection.history import History, Status, init_history
from mbtl_jax.tasks.contexts import compute_grid_steps
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training.devices import run_parallel

WIDTH = 32
AXIS_COUNT = 5  # problems with fewer axes are padded with constant ones, so that each size compiles once
ITERATIONS = ((2_000, 1_500), (8_000, 4_000), (60_000, 30_000))  # problem count, gradient steps
TASKS_PER_BATCH = 8_000
ENTROPY_WEIGHT = 0.06
SPARSITY_WEIGHT = 1e-4


class ProblemSize(NamedTuple):
    """A class of training problems with equal array shapes."""

    task_count: int
    budget: int
    linear_fraction: float  # of these problems, which are linear
    problem_fraction: float  # of all problems, which have this size
    step_fraction: float  # of the gradient steps, which use this size


PROBLEM_SIZES = (
    ProblemSize(36, 9, 0.1, 0.32, 0.2),
    ProblemSize(64, 14, 0.1, 0.62, 0.45),
    ProblemSize(240, 50, 0.2, 0.05, 0.25),
    ProblemSize(720, 50, 0.85, 0.01, 0.1),
)


class Problem(NamedTuple):
    """A generated matrix and the conditions under which selection is simulated on it."""

    returns: np.ndarray  # [seeds, N, N] from 0 to 1; selection uses the first seed
    observed_returns: np.ndarray  # [N, N] the first seed, with NaN where not evaluated
    steps: np.ndarray  # [AXIS_COUNT, N]
    weights: np.ndarray  # [N]
    oracle_gaps: np.ndarray  # [K] the oracle's value minus Random's
    batch_size: np.ndarray  # [] runs whose rows arrive together
    temperature: np.ndarray  # [] of the softmax from which picks are sampled


class Dataset(NamedTuple):
    """Selector states and their training targets, along the first axis."""

    tasks: np.ndarray  # [states, N, c] the network's inputs
    problem: np.ndarray  # [states, p]
    advantage: np.ndarray  # [states, N] a task's gain minus the mean over free tasks; NaN if not free


def sample_problem(sampler: Sampler, size: ProblemSize) -> Problem:
    """Sample a problem. Some have missing entries, weighted targets or batched runs."""
    rng, task_count = sampler.rng, size.task_count
    returns, points = generate_problem(sampler, task_count, size.linear_fraction)
    returns = ((returns - returns.min()) / (np.ptp(returns) + 1e-9)).astype(np.float32)
    is_missing = rng.random((task_count, task_count)) < rng.uniform(0, 0.8) * sampler.sample_bernoulli(0.06)
    projection = points @ sampler.sample_normal(points.shape[1])
    weights = (
        np.exp(projection)
        if sampler.sample_bernoulli(0.5)
        else projection >= np.quantile(projection, rng.uniform(0.3, 0.8))
    )
    weights = np.float32(weights if sampler.sample_bernoulli(0.08) else np.ones(task_count))
    return Problem(
        returns,
        np.where(is_missing, np.nan, returns[0]),
        compute_grid_steps(np.pad(points, ((0, 0), (0, AXIS_COUNT - points.shape[1])))),
        weights,
        compute_oracle_gaps(returns[0], weights, points, size.budget),
        np.int32(rng.choice([2, 3, 4, 6, 12]) if sampler.sample_bernoulli(0.12) else 1),
        np.float32(rng.choice([0.15, 0.5, 1])),
    )


def compute_all_features(history: History, pairs: jax.Array) -> Features:
    features, acquisition_inputs = compute_features(history, pairs)
    gains = compute_gains(acquisition_inputs, jnp.arange(len(history.weights)), slice(None), history.weights)
    return add_gain_features(features, gains, history.free)


def compute_oracle_gaps(
    returns: np.ndarray, weights: np.ndarray, points: np.ndarray, budget: int
) -> np.ndarray:
    """Return [K] the oracle's value minus Random's after each round, the denominator of a score."""
    weighted = ScaledReturns(returns * weights / weights.mean(), None, Tasks(points))
    trial = np.zeros((1, len(returns)), int)
    gaps = (
        baselines.evaluate_oracle(weighted, trial, budget).curves
        - baselines.evaluate_random(weighted, trial, budget, None).curves
    )
    return np.float32(np.maximum(gaps[0] * (weighted.high - weighted.low), 0) + 1e-3)


@partial(jax.jit, static_argnums=3)
def simulate_selection(weights: network.Weights, problem: Problem, seed: int, budget: int) -> Dataset:
    """Run `budget` rounds of selection with the network, and return each round's inputs and advantages."""
    task_count, key, slots = len(problem.weights), jax.random.key(seed), jnp.arange(budget)
    start = init_history(problem.steps, problem.weights, jnp.ones(task_count, bool), jnp.array(False), budget)
    pairs, gaps = find_neighbour_pairs(start), problem.oracle_gaps

    def select_task(picks: jax.Array, round_index: jax.Array) -> tuple[jax.Array, Dataset]:
        is_told = slots < round_index - round_index % problem.batch_size
        is_taken = (jnp.arange(task_count)[:, None] == picks).any(axis=1)
        history = start._replace(
            status=is_taken * jnp.int8(Status.TOLD.value),
            sources=jnp.where(is_told, picks, -1),
            pending=jnp.where(is_told, -1, picks),
            rows=jnp.where(is_told[:, None], problem.observed_returns[picks], jnp.nan),
        )
        tasks, problem_inputs = network.stack_inputs(compute_all_features(history, pairs))
        best = jnp.where(picks[:, None] >= 0, problem.returns[0, picks], 0).max(axis=0)
        gain = jnp.where(
            is_taken, jnp.nan, (jnp.maximum(problem.returns - best, 0) * start.weights).mean((0, 2))
        )
        # Gains shrink with the round, so the square root restores the weight of late rounds.
        advantage = jnp.clip(
            (gain - jnp.nanmean(gain)) / gaps[round_index] * jnp.sqrt(round_index + 2), -6, 6
        )
        noise = problem.temperature * jax.random.gumbel(jax.random.fold_in(key, round_index), (task_count,))
        scores = network.score_tasks(weights, tasks, problem_inputs) + noise
        task = jnp.argmax(jnp.where(is_taken, -jnp.inf, scores))
        return picks.at[round_index].set(task), Dataset(tasks.astype(jnp.float16), problem_inputs, advantage)

    return jax.lax.scan(select_task, jnp.full(budget, -1), slots)[1]


def collect_dataset(weights: network.Weights, problem_count: int, seed: int) -> list[Dataset]:
    """Simulate selection on `problem_count` problems, and return a dataset for each problem size."""

    def simulate_problem(size: ProblemSize, problem_index: int) -> Dataset:
        sampler = Sampler(np.random.default_rng([seed, size.task_count, problem_index]))
        return jax.device_get(
            simulate_selection(
                weights, sample_problem(sampler, size), sampler.rng.integers(2**31), size.budget
            )
        )

    def collect_size(size: ProblemSize) -> Dataset:
        indices = range(round(problem_count * size.problem_fraction))
        episodes = run_parallel([partial(simulate_problem, size, index) for index in indices])
        return Dataset(*map(np.concatenate, zip(*episodes, strict=True)))

    return [collect_size(size) for size in PROBLEM_SIZES]


def init_weights(rng: np.random.Generator) -> network.Weights:
    task_size, problem_size = map(len, (network.TASK_FEATURES, network.PROBLEM_FEATURES))

    def sample_matrix(rows: int, columns: int) -> np.ndarray:
        return np.float32(rng.normal(size=(rows, columns)) / np.sqrt(rows))

    # The output weights start small, so that the initial scores are nearly equal.
    scales = np.float32(np.repeat([0.5, 0.02], [2 * WIDTH, WIDTH + task_size]))
    return network.Weights(
        problem=sample_matrix(problem_size, WIDTH),
        problem_bias=np.zeros(WIDTH, np.float32),
        steering=scales * sample_matrix(WIDTH, len(scales)),
        steering_bias=np.float32(0.05 * rng.normal(size=len(scales))),
        first=sample_matrix(task_size, WIDTH),
        second=sample_matrix(WIDTH, WIDTH),
    )


def compute_loss(weights: network.Weights, batch: Dataset) -> jax.Array:
    """Return minus the entropy-regularized advantage of a softmax pick, plus a group lasso penalty."""
    scores = jax.vmap(network.score_tasks, (None, 0, 0))(
        weights, batch.tasks.astype(jnp.float32), batch.problem
    )
    log_probabilities = jnp.maximum(
        jax.nn.log_softmax(jnp.where(jnp.isnan(batch.advantage), -1e4, scores)), -40
    )
    regularized_advantage = jnp.nan_to_num(batch.advantage) - ENTROPY_WEIGHT * log_probabilities
    reward = (jnp.exp(log_probabilities) * regularized_advantage).sum(axis=1).mean()
    direct = (weights.steering[:, 3 * WIDTH :] ** 2).sum(axis=0)
    squared_norms = jnp.concatenate(
        [(weights.first**2).sum(axis=1) + direct, (weights.problem**2).sum(axis=1)]
    )
    return SPARSITY_WEIGHT * jnp.sqrt(squared_norms + 1e-8).sum() - reward


def train_network(
    datasets: Sequence[Dataset], steps: int, seed: int = 0, excluded_features: Sequence[str] = ()
) -> network.Weights:
    """Train new weights for `steps` steps. Those of `excluded_features` are masked to 0."""
    rng = np.random.default_rng(seed)
    task_mask, problem_mask = (
        np.float32([name not in excluded_features for name in values])
        for values in (network.TASK_FEATURES, network.PROBLEM_FEATURES)
    )
    output_mask = np.concatenate([np.ones(3 * WIDTH, np.float32), task_mask])
    mask = network.Weights(problem_mask[:, None], 1, output_mask, output_mask, task_mask[:, None], 1)
    learning_rate = optax.join_schedules(
        [optax.linear_schedule(0, 4e-3, 50), optax.linear_schedule(4e-3, 0, steps)], [50]
    )
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(learning_rate, weight_decay=0.03))

    @jax.jit
    def update_weights(weights: network.Weights, state: optax.OptState, batch: Dataset) -> tuple:
        updates, state = optimiser.update(jax.grad(compute_loss)(weights, batch), state, weights)
        return jax.tree.map(jnp.multiply, optax.apply_updates(weights, updates), mask), state

    weights = init_weights(rng)
    state = optimiser.init(weights)
    for size in rng.choice(len(datasets), steps, p=[size.step_fraction for size in PROBLEM_SIZES]):
        state_count, task_count = datasets[size].advantage.shape
        indices = rng.integers(state_count, size=TASKS_PER_BATCH // task_count)
        weights, state = update_weights(
            weights, state, Dataset(*(values[indices] for values in datasets[size]))
        )
    return jax.device_get(weights)


def main() -> None:
    weights = init_weights(np.random.default_rng(0))
    for seed, (problem_count, steps) in enumerate(ITERATIONS):
        weights = train_network(collect_dataset(weights, problem_count, seed), steps)
        print(f"fitted to {problem_count:,} problems", flush=True)
    save_file(weights._asdict(), str(network.WEIGHTS_PATH))


if __name__ == "__main__":
    main()
