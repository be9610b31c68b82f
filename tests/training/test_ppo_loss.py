"""PPO's loss and advantages against values derived from the formulas of Schulman et al. (2016, 2017)."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.training.ppo import algorithm, networks, rollout

KEY = jax.random.key(0)
BINARY, INTERVAL = mbtl.Discrete(2), mbtl.Box([-1], [3])
POLICY_LOSS_ONLY = mbtl.PPO(clip=0.2, value_weight=0.0, entropy_weight=0.0, epochs=1, minibatches=1)
make_minibatches = jax.jit(algorithm.make_minibatches)


def make_constant_parameters(outputs, value=0.0, log_std=0.0):
    """Return parameters of 8-unit networks that output `outputs` and `value` for any observation."""

    def make_weights(biases):
        hidden = {"kernel": np.zeros((8, 2)), "bias": np.zeros((8, 1))}
        head = {"kernel": np.zeros((len(biases), 8)), "bias": np.array(biases)[:, None]}
        return {"params": {"Dense_0": hidden, "Dense_1": head}}

    return algorithm.Parameters(make_weights(outputs), make_weights([value]), np.full(len(outputs), log_std))


@partial(jax.jit, static_argnums=0)
def compute_total_loss(space, ppo, parameters, minibatch):
    actor_critic = networks.make_mlp_networks(8, 1, len(parameters.log_std))
    return algorithm.compute_loss(ppo, space, actor_critic, parameters, minibatch)[0]


def make_samples(old_probability, advantage, target=0.0, weight=1.0):
    """Return samples of the action 0."""
    columns = np.float32(np.broadcast_arrays([0.0], np.log(old_probability), advantage, target, weight))
    return algorithm.Samples(np.zeros((2, columns.shape[1])), columns[:1], *columns[1:])


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_loss", "expected_gradient"),
    [
        (1.1, 2.0, -2.2, -1.1),
        (1.5, 2.0, -2.4, 0.0),  # clipped: the ratio has moved in the direction of the advantage
        (0.6, 2.0, -1.2, -0.6),  # not clipped: it has moved against the advantage
        (0.6, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 1.5),
    ],
)
def test_ratio_is_clipped_only_if_loss_increases(ratio, advantage, expected_loss, expected_gradient):
    # Action 0 has probability 1/2, so the derivative of its log-probability by its logit is 1/2.
    loss, gradient = jax.value_and_grad(compute_total_loss, 2)(
        BINARY, POLICY_LOSS_ONLY, make_constant_parameters([0.0, 0.0]), make_samples(0.5 / ratio, advantage)
    )
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert gradient.actor["params"]["Dense_1"]["bias"][0, 0] == pytest.approx(expected_gradient, abs=1e-5)


def test_entropy_bonus_lowers_loss():
    ppo = replace(POLICY_LOSS_ONLY, entropy_weight=0.1)
    loss = compute_total_loss(
        BINARY, ppo, make_constant_parameters([math.log(3), 0.0]), make_samples(0.75, 0.0)
    )
    assert loss == pytest.approx(-0.1 * 0.562335, abs=1e-6)  # the entropy of (3/4, 1/4), in nats
    parameters = make_constant_parameters([0.0], log_std=math.log(2))
    loss = compute_total_loss(INTERVAL, ppo, parameters, make_samples(0.2, 0.0))
    assert loss == pytest.approx(-0.1 * 2.112086, abs=1e-6)  # ln(2 sqrt(2 pi e))


@pytest.mark.parametrize(("target", "expected"), [(3.0, 0.5 * 1.8**2), (0.0, 0.5 * 2.0**2)])
def test_clipped_value_loss_takes_larger_error(target, expected):
    # The value was 1 during the rollout and is now 2. The single advantage is standardized to 0.
    ppo = replace(POLICY_LOSS_ONLY, value_weight=1.0, clip_value=True)
    minibatch = jax.tree.map(
        lambda leaf: leaf[0], make_minibatches(ppo, KEY, make_samples(0.5, target - 1, target))
    )
    loss = compute_total_loss(BINARY, ppo, make_constant_parameters([0.0, 0.0], 2.0), minibatch)
    assert loss == pytest.approx(expected, abs=1e-5)


def test_value_loss_is_half_weighted_squared_error():
    minibatch = make_samples(0.5, 0.0, target=[4.0, -1.0, 100.0], weight=[0.5, 0.5, 0.0])
    ppo, parameters = replace(POLICY_LOSS_ONLY, value_weight=0.25), make_constant_parameters([0.0, 0.0], 1.0)
    assert compute_total_loss(BINARY, ppo, parameters, minibatch) == pytest.approx(0.25 * (9 / 2 + 4 / 2) / 2)


def test_advantages_are_standardized_over_active_slots():
    samples = make_samples(0.5, [1.0, 3.0, 50.0], weight=[1.0, 1.0, 0.0])
    minibatches = jax.device_get(make_minibatches(POLICY_LOSS_ONLY, KEY, samples))
    np.testing.assert_allclose(minibatches.advantage[0, :2], [-1, 1], atol=1e-6)
    np.testing.assert_allclose(minibatches.weight[0], [0.5, 0.5, 0])


@jax.jit
def compute_advantages(steps):
    """The critic's value is the observation."""
    return rollout.compute_advantages(mbtl.PPO(discount=0.5, gae_lambda=0.5), 3, lambda x: x[0], steps)


@pytest.mark.parametrize(
    ("end_flag", "expected"),
    [(None, [1.5, 2.0, 4.0]), ("terminated", [1.0, 0.0, 4.0]), ("truncated", [2.0, 4.0, 4.0])],
)
def test_advantages_and_targets_of_three_steps(end_flag, expected):
    # The values are 1, 2, 2 and then 6. If the episode ends in the second step, its final value is 8.
    values, next_values, rewards = np.reshape(
        [[1.0, 2, 2], [2, 8 if end_flag else 2, 6], [1, 2, 3]], (3, 3, 1, 1)
    )
    flags = [np.reshape([False, end_flag == name, False], (3, 1, 1)) for name in ("terminated", "truncated")]
    steps = rollout.Rollout(values[:, None], next_values[:, None], None, None, rewards, None, None, *flags)
    advantage, target = jax.device_get(compute_advantages(steps))
    np.testing.assert_allclose(advantage.ravel(), expected)
    np.testing.assert_allclose(target.ravel(), np.add(expected, [1, 2, 2]))
