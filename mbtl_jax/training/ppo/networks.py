"""PPO's actor and critic networks, and the policy that holds a trained actor.

Networks map [features, ...] to [outputs, ...]: the batch is last, so that no short axis is innermost.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mbtl_jax.envs.observations import Layout
from mbtl_jax.errors import InputError
from mbtl_jax.training import devices, distributions
from mbtl_jax.training.normalization import Moments, standardize
from mbtl_jax.training.policy import Memory, Policy
from mbtl_jax.training.ppo.asymmetric import drop_keys

HIDDEN_GAIN = 2**0.5
ACTOR_GAIN = 0.01  # of the actor's last layer, so that the initial policy is nearly uniform
CPU_VECTOR_WIDTH = 8  # floats per SIMD register


def init_orthogonal(key: Array, shape: tuple[int, int], gain: float) -> Array:
    """Return a random matrix with orthogonal rows or columns of norm `gain`, by Gram-Schmidt.

    JAX's initializer calls LAPACK, whose batched calls can deadlock (see `devices.get_lapack_lock`).
    """

    def orthogonalize_rows(index: Array, rows: Array) -> Array:
        unit = rows[index] / jnp.linalg.norm(rows[index])
        projections = jnp.sum(rows * unit[None], axis=1, keepdims=True)
        return (rows - projections * unit[None]).at[index].set(unit)

    rows = jax.random.normal(key, sorted(shape), jnp.float32)
    rows = jax.lax.fori_loop(0, min(shape), orthogonalize_rows, rows)
    return gain * (rows if shape[0] <= shape[1] else rows.T)


def apply_affine(kernel: Array, bias: Array, x: Array) -> Array:
    """Return `kernel @ x + bias`."""
    # By default float32 would be multiplied as TF32 on a GPU, and as bfloat16 on a TPU.
    return jnp.matmul(kernel, x, precision="highest" if x.dtype == jnp.float32 else None) + bias


def _compute_affine_vjp(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array, Array]:
    kernel, x = residuals
    # Without the barrier XLA folds this transpose into the product, and calls a slower library for it.
    transposed = jax.lax.optimization_barrier(kernel.T)
    return cotangent @ x.T, cotangent @ jnp.ones((x.shape[1], 1), x.dtype), transposed @ cotangent


# `apply_affine` with a gradient that is faster on a CPU. It has no forward mode, so policies do not use it.
apply_cpu_affine = jax.custom_vjp(apply_affine)
apply_cpu_affine.defvjp(
    lambda kernel, bias, x: (apply_affine(kernel, bias, x), (kernel, x)), _compute_affine_vjp
)


def apply_mlp[T](layers: Sequence[Callable[[T], T]], activation: Callable[[T], T], x: T) -> T:
    """Apply the affine `layers` in order, with `activation` after all but the last.

    This is the default network's forward pass, for JAX arrays in either layout and for ONNX tensors.
    """
    for layer in layers[:-1]:
        x = activation(layer(x))
    return layers[-1](x)


def list_mlp_layers(weights: Any) -> list[tuple[Array, Array]]:
    """Return each layer's kernel [outputs, inputs] and bias [outputs, 1] from the `weights` of an `MLP`."""
    layers = (weights["params"][f"Dense_{index}"] for index in range(len(weights["params"])))
    return [(layer["kernel"], layer["bias"]) for layer in layers]


class Dense(nn.Module):
    """An affine layer on [inputs, batch]. `flax.linen.Dense` would put the short feature axis innermost."""

    outputs: int
    gain: float
    affine: Callable[[Array, Array, Array], Array] = apply_affine

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", init_orthogonal, (self.outputs, len(x)), self.gain)
        bias = self.param("bias", nn.initializers.zeros, (self.outputs, 1), jnp.float32)
        return self.affine(kernel.astype(x.dtype), bias.astype(x.dtype), x)


class MLP(nn.Module):
    """The default network: `depth` tanh layers of `width` units. Weights and outputs are float32."""

    width: int
    depth: int
    outputs: int
    output_gain: float = 1.0
    hidden_dtype: Any = jnp.float32
    affine: Callable[[Array, Array, Array], Array] = apply_affine

    @nn.compact
    def __call__(self, features: Array) -> Array:
        hidden_layers = [Dense(self.width, HIDDEN_GAIN, self.affine) for _ in range(self.depth)]
        head = Dense(self.outputs, self.output_gain, self.affine)
        outputs = apply_mlp(
            [*hidden_layers, lambda x: head(x.astype(jnp.float32))],
            lambda x: jnp.tanh(x).astype(self.hidden_dtype),
            features.reshape(len(features), -1),
        )
        return outputs.reshape(self.outputs, *features.shape[1:])


def make_small_batch_apply(network: nn.Module, weights: Any, batch_size: int) -> Callable[[Array], Any]:
    """Return `network.apply` bound to `weights`, for a loop that passes `batch_size` observations per call.

    On a CPU a matrix product is four times slower if its columns do not fill a SIMD register. So a float32
    `MLP` then computes with the batch first, on weights that are transposed once, outside the loop.
    """
    is_float32_mlp = isinstance(network, MLP) and network.hidden_dtype == jnp.float32
    if not (is_float32_mlp and devices.is_cpu_backend() and batch_size < CPU_VECTOR_WIDTH):
        return partial(network.apply, weights)

    def apply_first(bias: Array, kernel: Array, x: Array) -> Array:  # [inputs, batch] -> [batch, width]
        return bias + jnp.sum(x[:, :, None] * kernel[:, None], axis=0)

    def apply_hidden(bias: Array, kernel: Array, x: Array) -> Array:  # [batch, width] -> [batch, width]
        return x @ kernel + bias

    def apply_head(x: Array) -> Array:  # [batch, width] -> [outputs, batch]
        return jnp.sum(head_kernel[:, None] * x[None], axis=2) + head_bias

    *hidden_layers, (head_kernel, head_bias) = list_mlp_layers(weights)
    layers: list[Callable[[Array], Array]] = [
        partial(apply_hidden if index else apply_first, bias.T, kernel.T)
        for index, (kernel, bias) in enumerate(hidden_layers)
    ]

    def apply_network(features: Array) -> Array:
        outputs = apply_mlp([*layers, apply_head], jnp.tanh, features.reshape(len(features), -1))
        return outputs.reshape(-1, *features.shape[1:])

    return apply_network


class TorsoWithHead(nn.Module):
    """A custom `torso`, which takes structured observations with the batch first, and a linear head.

    Features past `layout.size` are an asymmetric critic's inputs. They bypass the torso, and join its output
    in a tanh layer of `fusion_width` units.
    """

    torso: nn.Module
    layout: Layout
    outputs: int
    output_gain: float
    fusion_width: int = 0

    @nn.compact
    def __call__(self, features: Array) -> Array:
        flat_features = features.reshape(len(features), -1)
        batch = flat_features[: self.layout.size].T
        hidden = self.torso(self.layout.unflatten(batch))
        if jnp.shape(hidden)[:1] != batch.shape[:1]:
            raise InputError(
                f"network must return an array with a leading axis of {len(batch)} observations, not shape"
                f" {list(jnp.shape(hidden))}"
            )
        hidden = hidden.reshape(len(batch), -1).T.astype(jnp.float32)
        if len(features) > self.layout.size:
            hidden = jnp.concatenate([hidden, flat_features[self.layout.size :]])
            hidden = jnp.tanh(Dense(self.fusion_width, HIDDEN_GAIN)(hidden))
        return Dense(self.outputs, self.output_gain)(hidden).reshape(self.outputs, *features.shape[1:])


class Networks(NamedTuple):
    actor: nn.Module
    critic: nn.Module  # has one output


def make_mlp_networks(width: int, depth: int, output_count: int, **options: Any) -> Networks:
    """Return the default actor and critic. `options` are further fields of `MLP`."""
    return Networks(MLP(width, depth, output_count, ACTOR_GAIN, **options), MLP(width, depth, 1, **options))


def make_networks_from_torso(torso: Any, layout: Layout, output_count: int, fusion_width: int) -> Networks:
    """Return an actor and a critic that each have a separate copy of `torso` and a linear head."""
    if not isinstance(torso, nn.Module):
        raise InputError(
            f"network must be a `flax.linen.Module`, not a {type(torso).__name__};"
            " `flax.nnx.bridge.to_linen` converts an NNX module"
        )
    actor = TorsoWithHead(torso, layout, output_count, ACTOR_GAIN)
    return Networks(actor, TorsoWithHead(torso, layout, 1, 1.0, fusion_width))


def init_network(network: nn.Module, key: Array, features: Array) -> Any:
    """Return the initial variables of `network`. Raise `InputError` if it has any other than "params"."""
    variables = network.init(key, features)
    if collections := [name for name in variables if name != "params" and jax.tree.leaves(variables[name])]:
        raise InputError(f"PPO trains parameters only, and this network also has {collections[0]!r}")
    return variables


class ActorPolicy(Policy):
    """An actor with the observation statistics it was trained with.

    It acts greedily, has no memory, and accepts observations with any leading axes. The entries in
    `privileged_keys` may be present in an observation or not: it never reads them.
    """

    statistics: Moments
    network: Any = struct.field(pytree_node=False)  # from [features, ...] to [outputs, ...]
    layout: Layout = struct.field(pytree_node=False)  # without the privileged entries
    privileged_keys: tuple[str, ...] = struct.field(pytree_node=False, default=(), kw_only=True)

    def __call__(self, observation: Any, memory: Memory = None) -> Array:
        return self.act(observation, None)[0]

    def act(self, observation: Any, memory: Memory) -> tuple[Array, Memory]:
        features = self.layout.flatten(drop_keys(observation, self.privileged_keys)).astype(jnp.float32)
        return self.act_in_parallel(features.T, None, self.layout)[0].T, None

    def compute_outputs(self, features: Array) -> Array:
        """Map unnormalized `features` [features, ...] to the actor's [outputs, ...]."""
        return self.network.apply(self.weights, standardize(self.statistics, features))

    def act_in_parallel(self, features: Array, memory: Memory, layout: Layout) -> tuple[Array, Memory]:
        if self.privileged_keys and layout != self.layout:
            return self.act(layout.unflatten(features.T), None)[0].T, None
        if layout != self.layout:
            raise InputError(f"a policy for observations of shape {self.layout} was given {layout}")
        mode = distributions.compute_mode(self.actions, self.compute_outputs(features))
        return distributions.to_action(self.actions, mode), None
