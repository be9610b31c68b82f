"""The JSON encoder, the comparison of stored settings, and the range of seeds."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.io import storage


def test_to_json_value_converts_arrays_and_delegates_other_types():
    values = [np.int64(3), np.arange(2), jnp.asarray(0.5), "text", None, np.float32]
    converted = [storage.to_json_value(value, lambda other: other.__name__) for value in values]
    assert repr(converted) == repr([3, [0, 1], 0.5, "text", None, "float32"])
    with pytest.raises(TypeError, match="set is not JSON-serializable"):
        storage.to_json_value({1})


def test_settings_mismatch_names_differing_entry():
    stored, requested = ({"tasks": {"log": [], "axes": [axis]}} for axis in ("mass", "length"))
    with pytest.raises(mbtl.InputError, match=r"stored axes=\['mass'\], requested axes=\['length'\]"):
        storage.check_settings_match(Path("run"), stored, requested)


def test_study_accepts_exactly_32_bit_seeds(tmp_path):
    tasks = mbtl.grid(mbtl.Axis("x", 0, 4, 5))
    assert mbtl.Study.create(tmp_path, tasks, 1, method="random", seed=2**32 - 1).ask().task in range(5)
    for seed in -1, 2**32:
        with pytest.raises(mbtl.InputError, match=f"seed must be between 0 and 4294967295, not {seed}"):
            mbtl.Study.create(tmp_path / "other", tasks, 1, method="random", seed=seed)
