from pathlib import Path

import mbtl_jax as mbtl


def test_default_study_method_has_upgrade_step(tmp_path):
    """Release 0.1.0 used `mgp`, so any other default changes the picks of an unchanged program."""
    method = mbtl.Study.create(tmp_path, mbtl.grid(mbtl.Axis("x", 0, 1, 4)), 1).settings["method"]
    lines = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()
    steps = [line for line in lines if line.startswith(f"| A new study uses `{method}`")]
    assert len(steps) == 1 and "--method mgp" in steps[0]
