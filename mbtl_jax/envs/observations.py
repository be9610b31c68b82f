"""Conversion between structured observations (images, dicts) and the flat vectors that training stores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from mbtl_jax.errors import InputError


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The key path and the shape of each array of one observation, in the order of the flat features."""

    parts: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]  # the key path of a non-dict is empty

    @classmethod
    def from_observation(cls, observation: Any, batch_axes: int = 0) -> "Layout":
        """Return the layout of `observation`, ignoring the first `batch_axes` axes of each array."""
        arrays = _get_arrays_by_path(observation)
        for keys, array in arrays.items():
            if not isinstance(array, Array | np.ndarray) or not all(isinstance(key, str) for key in keys):
                raise InputError(
                    f"an observation must be an array or a dict of arrays, not {type(array).__name__}"
                )
        return cls(tuple((keys, array.shape[batch_axes:]) for keys, array in sorted(arrays.items())))

    @classmethod
    def from_size(cls, features: int) -> "Layout":
        """Return the layout of a vector of length `features`."""
        return cls((((), (features,)),))

    @property
    def is_vector(self) -> bool:
        """Whether an observation is a single 1-D array."""
        return self == Layout.from_size(self.size)

    @property
    def size(self) -> int:
        """The number of flat features."""
        return sum(math.prod(shape) for _, shape in self.parts)

    def flatten(self, observation: Any) -> Array:
        """Return [..., features] for an `observation` whose arrays have the same leading batch axes."""
        arrays = {keys: jnp.asarray(array) for keys, array in _get_arrays_by_path(observation).items()}
        if arrays.keys() != dict(self.parts).keys() or any(
            arrays[keys].shape[arrays[keys].ndim - len(shape) :] != shape for keys, shape in self.parts
        ):
            actual = Layout(tuple((keys, array.shape) for keys, array in arrays.items()))
            raise InputError(f"a policy for observations of shape {self} was given {actual}")
        if self.is_vector:
            return arrays[()]
        batch_shapes = {
            keys: arrays[keys].shape[: arrays[keys].ndim - len(shape)] for keys, shape in self.parts
        }
        flat = [arrays[keys].reshape(*batch, -1) for keys, batch in batch_shapes.items()]
        return jnp.concatenate(flat, axis=-1, dtype=jnp.float32)

    def unflatten(self, features: Array) -> Any:
        """Invert `flatten` for `features` [..., features]. The arrays keep the dtype of `features`."""
        ends = np.cumsum([math.prod(shape) for _, shape in self.parts])
        segments = zip(self.parts, jnp.split(features, ends[:-1], axis=-1), strict=True)
        arrays = {
            keys: segment.reshape((*features.shape[:-1], *shape)) for (keys, shape), segment in segments
        }
        return arrays[()] if () in arrays else unflatten_dict(arrays)

    def __str__(self) -> str:
        return ", ".join(f"{'/'.join(keys)} {list(shape)}".strip() for keys, shape in self.parts)


def _get_arrays_by_path(observation: Any) -> dict[tuple[str, ...], Any]:
    return flatten_dict(dict(observation)) if isinstance(observation, Mapping) else {(): observation}
