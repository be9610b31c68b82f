"""Randomly generated transfer matrices for training the adaptive selector. Each samples its own parameters.

Most follow a latent model of training. A task has a latent position and a difficulty. A run converges near
its task's position, or to a local optimum. Performance falls with the distance to the target, and a response
function, which may saturate or drop steeply, maps it to a return.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

SEED_COUNT = 2
GRID_SHAPES = {
    36: [(6, 6), (3, 3, 4), (3, 3, 4), (2, 2, 3, 3), (36,), (4, 9)],
    64: [(8, 8), (4, 4, 4), (4, 4, 4), (2, 2, 4, 4), (2, 4, 8)],
    240: [(15, 16), (5, 6, 8), (5, 6, 8), (3, 4, 4, 5), (2, 2, 3, 4, 5)],
    720: [(8, 9, 10), (4, 5, 6, 6), (3, 3, 4, 4, 5)],
}


@dataclass
class Sampler:
    """The distributions from which problems are sampled."""

    rng: np.random.Generator

    def sample_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sample_bernoulli(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def sample_normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)


def standardise(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)).astype(np.float32)


def generate_problem(
    sampler: Sampler, task_count: int, linear_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return returns [seeds, N, N] and contexts [N, d]. `linear_fraction` of the problems are linear."""
    shape = GRID_SHAPES[task_count][sampler.rng.integers(len(GRID_SHAPES[task_count]))]
    points = np.indices(shape).reshape(len(shape), -1).T
    points = (
        sampler.rng.random(points.shape)
        if sampler.sample_bernoulli(0.12)
        else sampler.rng.permutation(points)
    )
    points = ((points - points.min(axis=0)) / np.ptp(points, axis=0)).astype(np.float32)
    return (
        generate_linear_returns if sampler.sample_bernoulli(linear_fraction) else generate_nonlinear_returns
    )(sampler, points), points


def generate_linear_returns(sampler: Sampler, points: np.ndarray) -> np.ndarray:
    """Return [seeds, N, N] in the paper's form: linear quality and difficulty, L1 distance, noise."""
    task_count, axis_count = points.shape
    slopes = np.exp(0.7 * sampler.sample_normal(axis_count) * sampler.sample_bernoulli(0.6))
    quality, difficulty = (
        points
        @ sampler.sample_normal(axis_count)
        * sampler.sample_log_uniform(0.2, 3)
        * sampler.sample_bernoulli(0.65)
        for _ in range(2)
    )
    distance = sum(slope * np.abs(x[:, None] - x[None]) for slope, x in zip(slopes, points.T, strict=True))
    seed_effect = (
        sampler.sample_log_uniform(0.02, 0.3)
        * sampler.sample_bernoulli(0.25)
        * sampler.sample_normal(SEED_COUNT, task_count, 1)
    )
    noise = (
        sampler.sample_log_uniform(0.03, 2)
        * sampler.sample_bernoulli(0.85)
        * sampler.sample_normal(SEED_COUNT, task_count, task_count)
    )
    return quality[:, None] + difficulty[None] - distance + seed_effect + noise


class LatentTasks:
    """The tasks' latent `position` [N, m] and `difficulty` [N]."""

    def __init__(self, sampler: Sampler, points: np.ndarray):
        self.sampler, axis_count = sampler, points.shape[1]
        # Physical parameters act through ratios, so an axis's low end is stretched.
        self.warped = standardise(np.log(points + np.exp(sampler.rng.uniform(-2.5, 1.5, axis_count))))
        self.relevance = np.exp(0.8 * sampler.sample_normal(axis_count))
        position = self.warped * self.relevance
        if sampler.sample_bernoulli(0.55):
            axis_scales = np.float32(
                [1, sampler.sample_log_uniform(0.15, 1), sampler.sample_log_uniform(0.03, 0.5)]
            )
            position = self.warped * self.relevance**0.5 @ sampler.sample_normal(axis_count, 3) * axis_scales
        position = position[:, np.argsort(-position.std(axis=0))] / np.sqrt(position.var(axis=0).sum())
        self.position = position + sampler.sample_log_uniform(0.02, 0.3) * self.sample_fields(
            position.shape[1]
        ) * position.std(axis=0)
        self.squared_radius = standardise((self.position**2).sum(axis=1))
        position_weight, field_weight, radius_weight = sampler.sample_normal(3)
        difficulty = position_weight * standardise(position[:, 0]) + 0.7 * field_weight * self.sample_field()
        difficulty = standardise(
            difficulty + 0.4 * abs(radius_weight) * self.squared_radius
        ) - sampler.rng.uniform(-0.5, 1)
        self.difficulty = standardise(np.logaddexp(0, sampler.sample_log_uniform(0.3, 3) * difficulty))

    def sample_field(self) -> np.ndarray:
        """Return [N] a random smooth function of the task, with variance 1."""
        sampler, axis_count = self.sampler, len(self.relevance)
        wave = np.sin(0.8 * self.warped @ sampler.sample_normal(axis_count) + 2 * sampler.sample_normal())
        plane = standardise(self.warped @ (self.relevance * sampler.sample_normal(axis_count)))
        return standardise(plane + sampler.sample_log_uniform(0.1, 1.2) * wave)

    def sample_fields(self, field_count: int) -> np.ndarray:
        return np.stack([self.sample_field() for _ in range(field_count)], axis=1)


def generate_nonlinear_returns(sampler: Sampler, points: np.ndarray) -> np.ndarray:
    """Return [seeds, N, N] from the latent model, with optional collapsed runs and evaluation noise."""
    tasks, seed_noise_scale = LatentTasks(sampler, points), sampler.sample_log_uniform(0.16, 1)
    task_count, difficulty = len(points), tasks.difficulty
    seed_std = (
        seed_noise_scale
        * sampler.sample_log_uniform(0.02, 0.5)
        * np.exp(sampler.rng.uniform(-0.1, 0.6) * difficulty)
    )
    seed_effect = 0.5 * sampler.sample_normal(SEED_COUNT, task_count) - sampler.sample_bernoulli(
        0.7
    ) * sampler.rng.exponential(size=(SEED_COUNT, task_count))
    difficulty_weight, field_weight, radius_weight = sampler.sample_normal(3)
    trend = (
        (0.8 * difficulty_weight - 0.4) * difficulty
        + 0.6 * field_weight * tasks.sample_field()
        - 0.3 * abs(radius_weight) * tasks.squared_radius
    )
    quality = (
        seed_std * seed_effect + sampler.sample_log_uniform(0.03, 0.6) * sampler.sample_bernoulli(0.8) * trend
    ).astype(np.float32)
    interaction = (
        seed_std[:, None]
        * sampler.sample_log_uniform(0.1, 0.8)
        * sampler.sample_normal(SEED_COUNT, task_count, 4)
        @ tasks.sample_fields(4).T
    )
    noise = sampler.sample_normal(SEED_COUNT, task_count, task_count)
    performance = (
        quality[..., None]
        + interaction
        - _sample_mismatch(tasks, seed_noise_scale)
        - sampler.sample_log_uniform(0.05, 1) * difficulty
    )
    success = _sample_response(
        sampler, performance + sampler.sample_log_uniform(0.01, 0.3) * sampler.sample_bernoulli(0.6) * noise
    )
    if sampler.sample_bernoulli(0.3):
        success += sampler.sample_log_uniform(0.05, 1) * _sample_overshoot_returns(tasks, seed_noise_scale)
    if sampler.sample_bernoulli(0.55):
        collapse_probability = expit(sampler.rng.uniform(-5, -1) + sampler.rng.uniform(0, 2.5) * difficulty)
        retained_fraction = sampler.rng.uniform(0, 0.8, (SEED_COUNT, task_count)) * sampler.sample_bernoulli(
            0.7
        )
        success *= np.where(
            sampler.rng.random((SEED_COUNT, task_count)) < collapse_probability, retained_fraction, 1
        )[..., None]
    if sampler.sample_bernoulli(0.12):
        return success
    success += sampler.sample_log_uniform(0.003, 0.3) * sampler.sample_bernoulli(0.75) * noise
    if sampler.sample_bernoulli(0.28):  # Difficult tasks have a smaller range of returns.
        return success * expit(
            sampler.sample_normal()
            - sampler.sample_log_uniform(0.5, 3)
            * (difficulty + sampler.sample_log_uniform(0.1, 1) * tasks.sample_field())
        )
    return_scale = np.exp(
        0.7
        * sampler.sample_log_uniform(0.05, 0.6)
        * (sampler.sample_normal() * difficulty + tasks.sample_field())
    )
    max_return = (
        sampler.sample_log_uniform(0.1, 1) * tasks.sample_field()
        + sampler.sample_log_uniform(0.01, 0.3) * sampler.sample_normal(task_count)
        - difficulty
    )
    return sampler.sample_log_uniform(0.1, 2) * sampler.sample_bernoulli(0.85) * max_return + return_scale * (
        success - 1
    )


def _sample_mismatch(tasks: LatentTasks, seed_noise_scale: float) -> np.ndarray:
    """Return [seeds, N, N] the latent distance from each run's policy to each target's optimal policy."""
    sampler, position, difficulty = tasks.sampler, tasks.position, tasks.difficulty
    (task_count, latent_size), axis_scales = position.shape, position.std(axis=0) + 0.15
    # An easy task constrains its policy less, so the policy varies more between seeds.
    policy_std = (
        seed_noise_scale
        * sampler.sample_log_uniform(0.06, 0.7)
        * np.exp(-sampler.rng.uniform(0, 0.5) * difficulty)
    )
    drift = 0.2 * sampler.sample_normal(latent_size) + sampler.sample_log_uniform(
        0.05, 0.8
    ) * tasks.sample_fields(latent_size)
    policy = sampler.rng.uniform(0.45, 1.15) * position
    policy = policy + axis_scales * (
        drift + policy_std[:, None] * sampler.sample_normal(SEED_COUNT, task_count, latent_size)
    )
    if sampler.sample_bernoulli(0.15):  # Training converges to one of a few prototype policies.
        prototypes = policy[0, : sampler.rng.integers(4, 20)]
        nearest = ((policy[:, :, None] - prototypes) ** 2).sum(axis=-1).argmin(axis=-1)
        policy = prototypes[nearest] + 0.2 * sampler.sample_bernoulli(0.5) * (policy - position)

    power, distance = 1 + sampler.sample_bernoulli(0.5), 0
    for axis, asymmetry in enumerate(np.clip(0.55 * sampler.sample_normal(latent_size), -1, 1)):
        offset = policy[:, :, None, axis] - position[:, axis]
        distance += (np.abs(offset) + asymmetry * offset) ** power
    trend = sampler.sample_log_uniform(0.05, 0.6) * (
        sampler.sample_normal() * tasks.sample_field() + (0.7 * sampler.sample_normal() - 0.5) * difficulty
    )
    policy_sensitivity = np.exp(
        trend
        + seed_noise_scale
        * sampler.sample_log_uniform(0.03, 0.4)
        * sampler.sample_normal(SEED_COUNT, task_count)
    )
    target_sensitivity = sampler.sample_log_uniform(0.08, 2.5) * np.exp(
        sampler.rng.uniform(0, 0.5) * difficulty
    )
    tolerance = sampler.sample_log_uniform(0.1, 1.5)
    mismatch = (
        np.sqrt(
            distance ** (2 / power) * (policy_sensitivity[..., None] * target_sensitivity) ** 2 + tolerance**2
        )
        - tolerance
    )
    if sampler.sample_bernoulli(0.4):  # The runs of one region converge to the same local optimum.
        region = (
            difficulty if sampler.sample_bernoulli(0.6) else tasks.sample_field()
        ) - sampler.rng.uniform(0, 1.3)
        is_local_optimum = (
            sampler.rng.random((SEED_COUNT, task_count, 1))
            < expit(sampler.sample_log_uniform(1, 8) * region)[:, None]
        )
        profile = (
            sampler.sample_log_uniform(0.1, 1)
            * mismatch.std()
            * (tasks.sample_field() + sampler.sample_normal() * difficulty)
        )
        mismatch = np.where(
            is_local_optimum, sampler.sample_log_uniform(0.5, 2) * mismatch.mean() + profile, mismatch
        )
    return mismatch


def _sample_overshoot_returns(tasks: LatentTasks, seed_noise_scale: float) -> np.ndarray:
    """Return [seeds, N, N] a term that rises with a policy's effort up to the target's limit, then drops."""
    sampler = tasks.sampler
    limit = np.exp(
        sampler.sample_log_uniform(0.2, 0.8)
        * standardise(sampler.sample_log_uniform(0.2, 2) * tasks.sample_field() - tasks.difficulty)
    )
    policy_std = (
        seed_noise_scale
        * sampler.sample_log_uniform(0.05, 0.5)
        * sampler.sample_normal(SEED_COUNT, len(limit), 1)
    )
    effort = limit[:, None] ** sampler.rng.uniform(0.6, 1) * np.exp(policy_std)
    return (
        (
            np.minimum(effort, limit)
            - sampler.sample_log_uniform(0.3, 3) * np.tanh(np.maximum(effort / limit - 1, 0))
        )
        / limit.std()
        / 3
    )


def _sample_response(sampler: Sampler, performance: np.ndarray) -> np.ndarray:
    """Map `performance` to about [0, 1] with a random linear, exponential, sigmoid or saturating function."""
    threshold, maximum = np.quantile(performance[0, :32], np.float32([sampler.rng.uniform(0.05, 0.8), 0.98]))
    margin = (performance - threshold) / performance.std()
    match sampler.rng.choice(4, p=[0.25, 0.25, 0.35, 0.15]):
        case 0:
            return margin / 4 + 0.6
        case 1:
            return np.exp(
                np.minimum(
                    (performance - maximum) / (performance.std() * sampler.sample_log_uniform(0.5, 2)), 0.5
                )
            )
        case 2:
            return expit(sampler.sample_log_uniform(1, 5) * margin) + sampler.sample_log_uniform(
                0.003, 0.1
            ) * np.maximum(margin, -1)
    return np.minimum(1.15 * expit(sampler.sample_log_uniform(1.5, 6) * margin), 1)
