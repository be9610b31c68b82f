"""Under a mixture, the context that a custom algorithm reads is that of its episodes."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.suites.experiment import Experiment

KEY, ACTION = jax.random.key(0), np.zeros(1)
MIXTURE = mbtl.Mixture({"mass": np.array([5.0, 7.0, 9.0])}, np.array([1, 0, 3]))
# The reward reveals the episode's mass.
ENV = mbtl.Environment(
    lambda key, context: (jnp.zeros(1), jnp.zeros(1)),
    lambda key, state, action, context: (state, mbtl.Outcome(state, context["mass"], True)),
    mbtl.Box([-1], [1]),
    horizon=1,
)


class ConstantPolicy(mbtl.Policy):
    def act(self, observation, memory):
        return jnp.zeros(1), memory


@dataclass(frozen=True)
class Recorder(mbtl.Algorithm):
    """Its weights [updates, 2] are the mass that each update read, and the mass that its episode had."""

    updates: int = 200

    def init(self, env, key, context):
        return {"key": key, "masses": jnp.zeros((self.updates, 2))}

    def update(self, env, state, context, number):
        masses = self.record_update(env, state, env.context(**context), jax.random.key(number))
        return state | {"masses": state["masses"].at[number].set(jnp.array(masses))}, {"return": 0.0}

    def record_update(self, env, state, context, key):
        env_state = state["episode"] if "episode" in state else env.reset(key, context)[0]
        return self.read_mass(env, env_state, context), env.step(key, env_state, ACTION, context)[1].reward

    def read_mass(self, env, env_state, context):
        return context["mass"]

    def policy(self, env, state):
        return ConstantPolicy(state["masses"], env.actions)


class RecorderWithFallback(Recorder):
    def read_mass(self, env, env_state, context):
        return context.get("mass", 1.0)


class PersistentRecorder(Recorder):
    def init(self, env, key, context):
        return super().init(env, key, context) | {"episode": env.reset(key, env.context(**context))[0]}


class EpisodeRecorder(PersistentRecorder):
    def read_mass(self, env, env_state, context):
        return env.get_episode_context(env_state, context)["mass"]


class InitRecorder(Recorder):
    def init(self, env, key, context):
        return super().init(env, key, context) | {"gain": 1 / context["mass"]}


class ScoreRecorder(Recorder):
    def record_update(self, env, state, context, key):
        return 0.0, mbtl.score_policy(env, self.policy(env, state), key, context, episodes=2)


def record_masses(algorithm, env=ENV, task=MIXTURE):
    train = jax.vmap(lambda key: mbtl.train_policy(env, algorithm, key, task).weights)
    return np.moveaxis(np.asarray(jax.jit(train)(jax.random.split(KEY))), -1, 0)


@pytest.mark.parametrize(
    ("algorithm", "defaults"), [(Recorder(), {}), (Recorder(), {"mass": 1.0}), (RecorderWithFallback(), {})]
)
def test_update_reads_context_of_its_episodes(algorithm, defaults):
    read, actual = record_masses(algorithm, replace(ENV, defaults=defaults))
    np.testing.assert_array_equal(read, actual)
    assert set(actual.flat) == {5, 9} and actual.mean() == pytest.approx(8, abs=0.3)
    assert (actual[0] != actual[1]).any()


@pytest.mark.parametrize("task", [MIXTURE, {"mass": 5.0}], ids=["mixture", "single task"])
def test_episode_context_is_that_of_continuing_episode(task):
    read, actual = record_masses(EpisodeRecorder(updates=2), task=task)
    np.testing.assert_array_equal(read, actual)


def test_algorithm_that_only_forwards_context_draws_task_per_episode():
    assert set(record_masses(ScoreRecorder())[1].flat) == {5, 7, 9}  # 7 is the mean of two different tasks.


@pytest.mark.parametrize(
    ("algorithm", "cause"), [(InitRecorder(), "in `init`"), (PersistentRecorder(), "continues episodes")]
)
def test_context_that_outlasts_update_is_rejected(algorithm, cause):
    with pytest.raises(mbtl.InputError, match=f"reads the axis 'mass'.*{cause}.*get_episode_context"):
        record_masses(algorithm, replace(ENV, defaults={"mass": 1.0}))


def test_rejection_precedes_training_of_generalist():
    """The plan `auto` makes this call, and trains only specialists if it raises."""
    suite = mbtl.Suite("mass", ENV, [mbtl.Axis("mass", 5, 9, 3)], algorithm=PersistentRecorder())
    with pytest.raises(mbtl.InputError, match="continues episodes"):
        Experiment(suite, seed=0).infer_generalist_state()
