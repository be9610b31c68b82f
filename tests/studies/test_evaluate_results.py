"""What `run_study` makes of the value that `evaluate` returns."""

import numpy as np
import pytest

import mbtl_jax as mbtl

TASKS = mbtl.grid(mbtl.Axis("x", 0, 4, 5))


@pytest.mark.parametrize("score", [(1.0, 0.1), np.ones(3), {"mean": 1.0}], ids=repr)
def test_non_numeric_score_stops_at_first_policy(tmp_path, score):
    trained = []

    def run_study(evaluate):
        return mbtl.run_study(
            TASKS, lambda context: trained.append(context), evaluate, 2, method="random", folder=tmp_path
        )

    with pytest.raises(mbtl.InputError, match="evaluate must return one number"):
        run_study(lambda _, context: None if context["x"] == 0 else score)
    assert len(trained) == 1
    assert len(run_study(lambda *_: 1.0).sources) == len(trained) == 2


@pytest.mark.parametrize("score", [np.ones(1, np.float32), [[1]], True, "1.0"], ids=repr)
def test_single_number_is_accepted_in_any_shape(score):
    assert mbtl.run_study(TASKS, dict, lambda *_: score, 2, method="random").values().tolist() == [1, 1]
