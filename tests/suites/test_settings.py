"""Overrides take precedence over profiles and defaults."""

from dataclasses import replace

import numpy as np
import pytest

import mbtl_jax as mbtl
from mbtl_jax.suites.settings import describe_suite

LENGTHS = mbtl.Axis("length", 0.3, 0.6, 2)


def apply_default_profile(suite):
    return mbtl.suite(suite, None)


@pytest.mark.parametrize("steps", [60_000, mbtl.suite("cartpole").ppo.steps])
def test_override_survives_quick_profile(steps):
    suite = apply_default_profile(mbtl.suite("cartpole", axes=[LENGTHS], steps=steps))
    assert (suite.ppo.steps, suite.axes[2], len(suite.tasks), suite.budget) == (steps, LENGTHS, 50, 6)


def test_replaced_fields_task_sets_and_explicit_profile_survive_quick_profile():
    cartpole, tasks = mbtl.suite("cartpole"), mbtl.Tasks(np.ones((7, 1)), ["length"])
    suite = apply_default_profile(replace(cartpole, ppo=mbtl.PPO(steps=9000), budget=2, axes=[LENGTHS]))
    assert (suite.ppo.steps, suite.budget, len(suite.tasks), suite.episodes) == (9000, 2, 2, 4)
    assert apply_default_profile(cartpole.with_settings(axes=tasks)).tasks is tasks
    assert len(apply_default_profile(mbtl.suite("cartpole", "full")).tasks) == 1000


def test_new_declaration_has_no_overrides():
    derived = replace(mbtl.suite("cartpole", steps=9000), quick={"steps": 1000})
    assert apply_default_profile(derived).ppo.steps == 1000


def test_matrix_uses_overrides(tmp_path):
    axes = [LENGTHS, "masspole=.1:.1:1", "masscart=1:1:1"]
    suite = mbtl.suite("cartpole", axes=axes, steps=512, width=4, depth=1, checkpoints=1)
    matrix = mbtl.matrix(suite, tmp_path / "small.npz", multitask=False, checked=False)
    assert (len(matrix.tasks), matrix.made["settings"]["steps"], matrix.made["settings"]["bfloat16"]) == (
        2,
        512,
        False,
    )


def test_reduced_profile_keeps_grid_and_records_cuts():
    walker = mbtl.suite("walker", "reduced", checkpoints=20, episodes=4, held_out=4)
    assert (len(walker.tasks), walker.seeds, describe_suite(walker)["cut"]) == (512, 3, {"steps": 5_000_000})
    matrix = mbtl.Matrix(np.eye(2), mbtl.grid(LENGTHS), made={"settings": describe_suite(walker)})
    text = mbtl.compare({"walker": matrix}, budget=1, methods=["oracle"]).text("markdown")
    assert "cut steps from 5,000,000 to 1,500,000" in text
    assert describe_suite(mbtl.suite("crop", "reduced")) == describe_suite(mbtl.suite("crop"))
