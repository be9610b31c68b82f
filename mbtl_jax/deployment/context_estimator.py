"""A recurrent estimator of the context from observations and actions, and its training.

The context is constant within an episode, so every transition is evidence about the same quantity. An encoder
maps the latest transitions to values v_t and positive weights w_t, the memory accumulates V = sum(w_t v_t)
and W = sum(w_t), and a decoder maps V / (1 + W) and 1 / sqrt(1 + W) to the estimate. These are the posterior
mean and standard deviation of a Gaussian filter whose measurements are learned.

The functions that take `xp` run in `jax.numpy` and in an ONNX graph, on arrays [batch, n].
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from mbtl_jax import compilation
from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.observations import Layout
from mbtl_jax.envs.spaces import ActionSpace, Box, Discrete
from mbtl_jax.errors import InputError
from mbtl_jax.training import distributions, evaluation, normalization, programs
from mbtl_jax.training.policy import Memory, Policy
from mbtl_jax.training.ppo.networks import apply_mlp
from mbtl_jax.training.rollout import step_with_reset

WIDTH, FEATURE_COUNT = 64, 32  # units per hidden layer; entries of v_t and of w_t
WINDOW_LENGTH = 4  # transitions in the encoder's input, so that it can relate an action to a delayed effect
MAX_LOG_WEIGHT = 4.0  # bounds |log w_t|, so that no single transition outweighs a whole episode

ROUND_COUNT = 4  # of collecting data with the current estimator in the loop, and fitting it
MAX_SEQUENCE_LENGTH = 1000  # steps
MAX_DATASET_SIZE = 2**26  # floats
BATCH_SIZE = 16  # sequences
UPDATE_COUNT, WARMUP_COUNT = 250, 20  # gradient steps per round; of the learning rate's warm-up
LEARNING_RATE = 5e-3

Layers = list[tuple[Array, Array]]  # each layer's kernel [inputs, outputs] and bias [1, outputs]


class EstimatorNetworks(NamedTuple):
    encoder: Layers
    decoder: Layers


class ContextEstimator(struct.PyTreeNode):
    """The estimator's parameters.

    Its memory is a vector that starts at zero. It holds V, W, a flag that is 1 after the first step, the
    previous observation, the `WINDOW_LENGTH - 1` previous transitions, and the previous action. A transition
    is an action and the change of the observation that followed it.
    """

    networks: EstimatorNetworks
    input_mean: Array  # [1, inputs]
    input_inverse_std: Array  # [1, inputs]
    estimate_bounds: Array  # [2, 1, coordinates] the range of the training tasks
    layout: Layout = struct.field(pytree_node=False)  # of the part of the observation that it reads
    actions: ActionSpace = struct.field(pytree_node=False)

    @property
    def memory_size(self) -> int:
        """The length of the memory vector."""
        return 2 * FEATURE_COUNT + 1 + WINDOW_LENGTH * self._transition_size

    @property
    def _transition_size(self) -> int:
        return self.layout.size + distributions.get_output_size(self.actions)

    def select_entries(self, observation: Any) -> Any:
        """Return `observation` without the top-level entries that `layout` lacks: the privileged ones."""
        if not isinstance(observation, Mapping):
            return observation
        top_level_keys = {keys[0] for keys, _ in self.layout.parts if keys}
        return {key: value for key, value in observation.items() if key in top_level_keys}

    def build_inputs(self, xp: Any, features: Any, memory: Any) -> Any:
        """Return the encoder's inputs: the flag, the observation, and the transitions, oldest first."""
        flag_index = 2 * FEATURE_COUNT
        history_index = flag_index + 1 + self.layout.size
        has_previous = memory[:, flag_index : flag_index + 1]
        change = has_previous * (features - memory[:, flag_index + 1 : history_index])
        return xp.concat(
            [has_previous, features, memory[:, history_index : self.memory_size], change], axis=1
        )

    def encode_inputs(self, xp: Any, inputs: Any) -> Any:
        """Return [batch, 2 * FEATURE_COUNT] the increments of V and W."""
        bound = normalization.CLIP_BOUND
        inputs = xp.clip((inputs - self.input_mean) * self.input_inverse_std, -bound, bound)
        outputs = _apply_layers(xp, self.networks.encoder, inputs)
        values, logits = outputs[:, 0:FEATURE_COUNT], outputs[:, FEATURE_COUNT : 2 * FEATURE_COUNT]
        weights = xp.exp(MAX_LOG_WEIGHT * xp.tanh(logits / MAX_LOG_WEIGHT))
        return xp.concat([weights * values, weights], axis=1)

    def decode_sums(self, xp: Any, sums: Any) -> Any:
        """Return the unclipped estimate [batch, coordinates] from V and W [batch, 2 * FEATURE_COUNT]."""
        variance = xp.divide(1.0, 1.0 + sums[:, FEATURE_COUNT : 2 * FEATURE_COUNT])
        posterior = xp.concat([sums[:, 0:FEATURE_COUNT] * variance, xp.sqrt(variance)], axis=1)
        return _apply_layers(xp, self.networks.decoder, posterior)

    def estimate_context(self, xp: Any, features: Any, memory: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Process one observation.

        Args:
            xp: The array namespace.
            features: [batch, features] the flattened observation.
            memory: [batch, memory_size].

        Returns:
            The estimate [batch, coordinates], and a function from the action [batch, components] that was
            then taken to the next memory.
        """
        inputs = self.build_inputs(xp, features, memory)
        sums = memory[:, 0 : 2 * FEATURE_COUNT] + self.encode_inputs(xp, inputs)

        def make_next_memory(action: Any) -> Any:
            window_index, size = 1 + self.layout.size, self._transition_size
            transitions = inputs[:, window_index + size : window_index + WINDOW_LENGTH * size]
            flag = xp.maximum(inputs[:, 0:1], 1.0)
            return xp.concat(
                [sums, flag, features, transitions, _encode_action(xp, self.actions, action)], axis=1
            )

        return xp.clip(self.decode_sums(xp, sums), *self.estimate_bounds), make_next_memory


class EstimatingPolicy(Policy):
    """A policy that needs the context, behind a `ContextEstimator`.

    `weights` is that policy; its observation is the pair (observation, estimate). The memory is the pair of
    the estimator's memory and that policy's.
    """

    estimator: ContextEstimator

    def initial_memory(self) -> Memory:
        return jnp.zeros(self.estimator.memory_size, jnp.float32), self.weights.initial_memory()

    def act(self, observation: Any, memory: Memory) -> tuple[Array, Memory]:
        observation = self.estimator.select_entries(observation)
        features = self.estimator.layout.flatten(observation).astype(jnp.float32)
        estimate, make_next_memory = self.estimator.estimate_context(jnp, features[None], memory[0][None])
        action, policy_memory = self.weights.act((observation, estimate[0]), memory[1])
        return action, (make_next_memory(action.reshape(1, -1))[0], policy_memory)


def _apply_layers(xp: Any, layers: Layers, x: Any) -> Any:
    def apply_layer(kernel: Array, bias: Array, x: Any) -> Any:
        return xp.matmul(x, kernel) + bias

    with jax.default_matmul_precision("highest"):  # An accelerator would otherwise disagree with ONNX.
        return apply_mlp([partial(apply_layer, *layer) for layer in layers], partial(xp.maximum, 0.0), x)


def _encode_action(xp: Any, space: ActionSpace, action: Any) -> Any:
    """Return a continuous `action` [batch, components] unchanged, and a discrete one as one-hot vectors."""
    if isinstance(space, Box):
        return action
    counts = (space.count,) if isinstance(space, Discrete) else space.counts
    is_selected = (
        xp.equal(action[:, index : index + 1], np.arange(count)[None]) for index, count in enumerate(counts)
    )
    return xp.concat([xp.where(mask, np.float32(1), np.float32(0)) for mask in is_selected], axis=1)


def init_estimator(key: Array, layout: Layout, actions: ActionSpace, targets: Array) -> ContextEstimator:
    """Return an untrained estimator of contexts whose scaled coordinates are `targets` [N, coordinates]."""

    def init_layers(key: Array, sizes: list[int], output_gain: float) -> Layers:
        shapes, layers = list(pairwise(sizes)), []
        for index, shape in enumerate(shapes):
            std = (output_gain if index == len(shapes) - 1 else 1) / math.sqrt(shape[0])
            kernel = std * jax.random.normal(jax.random.fold_in(key, index), shape, jnp.float32)
            layers.append((kernel, jnp.zeros((1, shape[1]), jnp.float32)))
        return layers

    input_count = 1 + layout.size + WINDOW_LENGTH * (layout.size + distributions.get_output_size(actions))
    encoder_key, decoder_key = jax.random.split(key)
    networks = EstimatorNetworks(
        init_layers(encoder_key, [input_count, WIDTH, WIDTH, 2 * FEATURE_COUNT], 1.0),
        init_layers(decoder_key, [2 * FEATURE_COUNT, WIDTH, targets.shape[1]], 0.1),
    )
    zeros = jnp.zeros((1, input_count), jnp.float32)
    bounds = jnp.stack([targets.min(axis=0), targets.max(axis=0)])[:, None]
    return ContextEstimator(networks, zeros, zeros + 1, bounds, layout, actions)


class Sequences(NamedTuple):
    """Training data. A sequence follows one agent slot on one task, through one or more episodes."""

    inputs: Any  # [sequences, steps, inputs]; 0 where not valid
    is_valid: Any  # [sequences, steps]: the agent is active, and its inputs are finite
    targets: Any  # [sequences, coordinates]


class FitResult(NamedTuple):
    """The result of `fit_estimator`."""

    estimator: ContextEstimator
    step_count: int  # environment steps that were used
    loss: float | None  # mean squared error over the last round's gradient steps; None if untrained


def fit_estimator(
    env: Environment,
    policy: Policy,
    contexts: Context,
    targets: np.ndarray,
    weights: np.ndarray,
    key: Array,
    max_step_count: int,
    on_round: Callable[[float], None] = lambda fraction: None,
) -> FitResult:
    """Fit an estimator by squared error, on episodes in which `policy` acts on the estimates.

    Data from a policy that knows the true context would teach the estimator to read it from the actions,
    which fails in the closed loop. So each round collects with the current estimator, as DAgger does.

    Args:
        env: The environment, without a context input.
        policy: Its observation is the pair (observation, estimate).
        contexts: The tasks, each axis [N].
        targets: [N, coordinates] what to estimate on each task.
        weights: [N] the relative frequency of each task.
        key: The random key.
        max_step_count: The limit of environment steps. Below `ROUND_COUNT`, the estimator stays untrained.
        on_round: Called with the completed fraction after each round.

    Returns:
        The estimator, the steps that it used, and its final loss.
    """
    contexts = {name: np.asarray(column, np.float32) for name, column in contexts.items()}
    targets = np.asarray(targets, np.float32)
    envs = jax.eval_shape(partial(parallel.reset, env), key[None], dict.fromkeys(contexts, 1.0))
    privileged_keys = set(env.privileged_keys)
    layout = Layout(
        tuple(part for part in envs.layout.parts if not privileged_keys.intersection(part[0][:1]))
    )
    estimator = compilation.jit(init_estimator, (1, 2))(key, layout, env.actions, targets)

    if max_step_count < ROUND_COUNT:
        return FitResult(jax.device_get(estimator), 0, None)

    slot_count, input_count = envs.observation.shape[1], estimator.input_mean.size
    max_step_count = min(max_step_count, MAX_DATASET_SIZE // (slot_count * input_count))
    round_step_count = max(max_step_count // ROUND_COUNT, 1)
    length = min(env.horizon, MAX_SEQUENCE_LENGTH, round_step_count)
    env_count = round_step_count // length
    step_count, round_size = ROUND_COUNT * env_count * length, slot_count * env_count

    # The dataset has its final shape from the start, so that the gradient steps compile once.
    shape = ROUND_COUNT * round_size, length
    dataset = Sequences(
        np.zeros((*shape, input_count), np.float32),
        np.zeros(shape, bool),
        np.zeros((shape[0], targets.shape[1]), np.float32),
    )
    optimizer_state = compilation.jit(_init_optimizer_state)(estimator.networks)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    for round_index in range(ROUND_COUNT):
        collect_key, update_key = jax.random.split(jax.random.fold_in(key, round_index))
        task_indices = rng.choice(len(targets), env_count, p=weights / weights.sum())
        rows = slice(round_index * round_size, (round_index + 1) * round_size)
        dataset.inputs[rows], dataset.is_valid[rows] = programs.run_program(
            _collect_sequences,
            tuple(contexts),
            (env, length),
            EstimatingPolicy(policy, env.actions, estimator),
            {name: column[task_indices] for name, column in contexts.items()},
            collect_key,
        )
        dataset.targets[rows] = np.tile(targets[task_indices], (slot_count, 1))
        if not dataset.is_valid.any():
            raise InputError("the context estimator has no data: no active agent had a finite observation")
        if round_index == 0:
            estimator = _fit_input_scale(estimator, dataset.inputs[dataset.is_valid])
        estimator, optimizer_state, loss = compilation.jit(_run_updates)(
            estimator, optimizer_state, dataset, update_key
        )
        loss.block_until_ready()
        on_round((round_index + 1) / ROUND_COUNT)
    return FitResult(jax.device_get(estimator), step_count, float(loss))


def _fit_input_scale(estimator: ContextEstimator, inputs: np.ndarray) -> ContextEstimator:
    """Return `estimator` with the mean and the standard deviation of `inputs` [samples, inputs]."""
    mean, std = (
        inputs.mean(axis=0, keepdims=True, dtype=float),
        inputs.std(axis=0, keepdims=True, dtype=float),
    )
    inverse_std = 1 / np.where(std > normalization.MIN_RELATIVE_STD * np.abs(mean) + 1e-12, std, 1)
    return estimator.replace(
        input_mean=jnp.asarray(mean, jnp.float32), input_inverse_std=jnp.asarray(inverse_std, jnp.float32)
    )


def _collect_sequences(
    env: Environment, length: int, policy: EstimatingPolicy, context: Context, key: Array
) -> tuple[Array, Array]:
    """Run `length` steps on each task of `context`, and return `Sequences.inputs` and `is_valid`."""
    env_count, estimator = evaluation.count_tasks(context), policy.estimator

    def run_step(carry: tuple[Any, ...], key: Array) -> tuple[tuple[Any, ...], tuple[Array, Array]]:
        envs, time, memory, starts = carry
        reset_keys, step_keys = jax.random.split(key, (2, env_count))
        # Resets can cost more than steps, so start states are drawn again only after one was used.
        starts = jax.lax.cond(
            (time == 0).any(), lambda: parallel.reset(env, reset_keys, context), lambda: starts
        )
        observation = envs.layout.unflatten(envs.observation.reshape(envs.layout.size, -1).T)
        features = estimator.layout.flatten(estimator.select_entries(observation))
        inputs = estimator.build_inputs(jnp, features, memory[0])
        is_valid = envs.active_mask.ravel() & jnp.isfinite(inputs).all(axis=1)
        actions, memory = evaluation.compute_actions(policy, envs, memory, jnp.ones(env_count, bool))
        result = step_with_reset(env, step_keys, envs, time, actions, context, starts)
        memory = evaluation.reset_memory(policy, memory, result.terminated | result.truncated)
        return (result.envs, result.time, memory, starts), (jnp.where(is_valid[:, None], inputs, 0), is_valid)

    reset_key, scan_key = jax.random.split(key)
    envs = parallel.reset(env, jax.random.split(reset_key, env_count), context)
    carry = envs, jnp.zeros(env_count, jnp.int32), evaluation.init_memory(policy, envs), envs
    inputs, is_valid = jax.lax.scan(run_step, carry, jax.random.split(scan_key, length))[1]
    return inputs.swapaxes(0, 1), is_valid.T


def _make_optimizer() -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, LEARNING_RATE, WARMUP_COUNT, ROUND_COUNT * UPDATE_COUNT
    )
    return optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule)))


def _init_optimizer_state(networks: EstimatorNetworks) -> optax.OptState:
    return _make_optimizer().init(networks)


def compute_loss(estimator: ContextEstimator, batch: Sequences) -> Array:
    """Return the mean squared error of the estimates over the valid steps of `batch`."""
    inputs, is_valid = batch.inputs.swapaxes(0, 1), batch.is_valid.T  # [steps, sequences, ...]
    increments = estimator.encode_inputs(jnp, inputs.reshape(is_valid.size, -1)).reshape(*is_valid.shape, -1)

    def accumulate_sums(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        has_previous, increment = step
        return (has_previous * sums + increment,) * 2

    sums = jax.lax.scan(accumulate_sums, jnp.zeros_like(increments[0]), (inputs[..., :1], increments))[1]
    estimates = estimator.decode_sums(jnp, sums.reshape(is_valid.size, -1)).reshape(*is_valid.shape, -1)
    return jnp.mean((estimates - batch.targets[None]) ** 2, where=is_valid[..., None])


def _run_updates(
    estimator: ContextEstimator, optimizer_state: Any, dataset: Sequences, key: Array
) -> tuple[ContextEstimator, optax.OptState, Array]:
    """Take `UPDATE_COUNT` gradient steps on `dataset`. Also return their mean loss."""
    optimizer = _make_optimizer()

    def run_update(carry: tuple[Any, Any], indices: Array) -> tuple[tuple[Any, Any], Array]:
        (networks, optimizer_state), batch = carry, jax.tree.map(lambda array: array[indices], dataset)
        loss, gradient = jax.value_and_grad(
            lambda networks: compute_loss(estimator.replace(networks=networks), batch)
        )(networks)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(networks, updates), optimizer_state), loss

    has_data = dataset.is_valid.any(axis=1).astype(jnp.float32)
    indices = jax.random.choice(key, len(has_data), (UPDATE_COUNT, BATCH_SIZE), p=has_data)
    (networks, optimizer_state), losses = jax.lax.scan(
        run_update, (estimator.networks, optimizer_state), indices
    )
    return estimator.replace(networks=networks), optimizer_state, losses.mean()
