"""The asymmetric actor-critic: only the critic reads privileged keys and, if requested, the context."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from toy_envs import SMALL_PPO

import mbtl_jax as mbtl
from mbtl_jax.kernels import dispatch
from mbtl_jax.training.algorithm import extract_policy, init_train_state, run_updates

KEY = jax.random.key(0)
PPO = replace(SMALL_PPO, normalise_rewards=False)
MIXTURE = mbtl.Mixture({"offset": np.float32([-2, 0, 2]) * 1e-3}, np.ones(3, np.float32))
CUES = np.float32([[-0.5], [0.5]])


def make_env(make_observation, **options):
    """Return one-step episodes whose best action is the cue, and whose reward has two hidden terms.

    The terms are a random `bonus` with variance 1, and `1000 * context["offset"]`. A critic that reads
    neither has a value loss of at least half their variance.
    """

    def reset(key, context):
        cue, bonus = jax.random.normal(key, (2,)) * jnp.array([0.5, 1.0])
        return (cue, bonus), make_observation(cue[None], bonus)

    def step(key, state, action, context):
        cue, bonus = state
        reward = bonus * context["noise"] + 1000 * context["offset"] - (action[0] - cue) ** 2
        return state, mbtl.Outcome(make_observation(cue[None], bonus), reward, True)

    return mbtl.Environment(reset, step, mbtl.Box([-2], [2]), 1, **options)


# "bonus" sorts before "cue", so the actor's features are not a prefix of the environment's.
PRIVILEGED_ENV = make_env(
    lambda cue, bonus: {"bonus": bonus, "cue": cue},
    defaults={"noise": 1.0, "offset": 0.0},
    privileged_keys=("bonus",),
)
CONTEXT_ENV = make_env(lambda cue, bonus: cue, defaults={"noise": 0.0, "offset": 0.0})


class Torso(nn.Module):
    @nn.compact
    def __call__(self, observation):
        assert observation.keys() == {"cue"}
        return nn.tanh(nn.Dense(8)(observation["cue"]))


def train_policy(env, ppo, task):
    """Return the policy and the mean value loss of the last 8 updates."""

    def run_training(key):
        bin_edges = jnp.array([0, ppo.updates - 8, ppo.updates])
        state, metrics = run_updates(env, ppo, init_train_state(env, ppo, key, task, None), task, bin_edges)
        return extract_policy(env, ppo, state, task), metrics["value_loss"][-1]

    return jax.device_get(jax.jit(run_training)(KEY))


@pytest.mark.parametrize("settings", [{"checkpoints": 2}, {"network": Torso()}], ids=["default", "custom"])
def test_privileged_key_reaches_only_critic(settings, tmp_path):
    trained, value_loss = train_policy(PRIVILEGED_ENV, replace(PPO, **settings), {})
    assert value_loss < 0.1  # Without the bonus it is at least 0.5.
    mbtl.save_policy(tmp_path / "policy", trained)
    policy = mbtl.load_policy(tmp_path / "policy", like=trained if "network" in settings else None)
    act = jax.jit(policy.__call__)
    actions = act({"cue": CUES})
    np.testing.assert_allclose(actions, CUES, atol=0.2)
    for bonus in 100.0, np.nan:
        np.testing.assert_array_equal(act({"cue": CUES, "bonus": np.full(2, bonus)}), actions)
    with pytest.raises(mbtl.InputError, match="was given"):
        policy({"cue": CUES, "other": np.zeros(2)})
    assert -0.05 < mbtl.cross_evaluate(PRIVILEGED_ENV, policy[None], {"noise": [0.0]}, KEY, 16)[0, 0] <= 0


def test_context_reaches_only_critic():
    # The offsets are 1e-3, so the critic can use them only if they are standardized.
    ppo = replace(PPO, normalise_observations=False)
    symmetric, symmetric_loss = train_policy(CONTEXT_ENV, ppo, MIXTURE)
    policy, value_loss = train_policy(CONTEXT_ENV, replace(ppo, critic_sees_context=True), MIXTURE)
    assert value_loss < 0.1 and symmetric_loss > 1  # The return's variance is 8/3.
    assert jax.tree.structure(policy) == jax.tree.structure(symmetric)
    assert jax.tree.map(np.shape, policy) == jax.tree.map(np.shape, symmetric)
    np.testing.assert_allclose(jax.jit(policy.__call__)(CUES), CUES, atol=0.2)


def test_agents_get_critic_inputs_per_slot():
    def make_observation(cue, bonus):
        return mbtl.Agents({"bonus": jnp.arange(3.0), "cue": jnp.tile(cue, (3, 1))}, jnp.arange(3) < 2)

    env, ppo = make_env(make_observation, privileged_keys=("bonus",)), replace(PPO, critic_sees_context=True)
    features = jax.jit(partial(ppo.init, env))(KEY, {"offset": 7.0}).episodes.envs.observation
    np.testing.assert_array_equal(np.asarray(features)[1:, :, 0], [[7, 7, 0], [0, 1, 0]])


def test_run_deploys_and_exports_without_privileged_key(tmp_path):
    axes, ppo = [mbtl.Axis("noise", 0, 1, 3)], replace(PPO, steps=512, critic_sees_context=True)
    suite = mbtl.Suite(
        "privileged", PRIVILEGED_ENV, axes, ppo, budget=1, episodes=1, held_out=0, show_context=True
    )
    run = mbtl.run(suite, tmp_path / "run", method="random")
    act = mbtl.deploy(run)
    action = act({"noise": 0.5}, {"cue": CUES[1]})
    np.testing.assert_array_equal(act({"noise": 0.5}, {"cue": CUES[1], "bonus": np.float32(9)}), action)
    session = onnxruntime.InferenceSession(mbtl.export(run, tmp_path / "run.onnx"))
    (exported,) = session.run(None, {"context": np.float32([[0.5]]), "observation/cue": CUES[1:]})
    np.testing.assert_allclose(exported[0], action, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "critic_sees_context", "expected"),
    [(CONTEXT_ENV, False, True), (CONTEXT_ENV, True, False), (PRIVILEGED_ENV, False, False)],
    ids=["symmetric", "context", "privileged"],
)
def test_training_kernels_require_symmetric_critic(env, critic_sees_context, expected, monkeypatch):
    from mbtl_jax.training.ppo import kernel_selection

    ppo, context = mbtl.PPO(bfloat16=True, critic_sees_context=critic_sees_context), {"offset": 0.0}
    state = jax.eval_shape(partial(ppo.init, env), KEY, context)
    monkeypatch.setattr(dispatch, "is_available", lambda: True)
    monkeypatch.setattr(kernel_selection, "specialize_ppo", lambda *_: "kernels")
    assert (ppo._specialize(env, context, state) == "kernels") == expected


@pytest.mark.parametrize(
    ("env", "keys"),
    [(PRIVILEGED_ENV, ("bonsu",)), (PRIVILEGED_ENV, ("bonus", "cue")), (CONTEXT_ENV, ("cue",))],
)
def test_invalid_privileged_keys_are_rejected(env, keys):
    with pytest.raises(mbtl.InputError, match="privileged_keys must be some but not all"):
        jax.eval_shape(partial(PPO.init, replace(env, privileged_keys=keys)), KEY, {})
