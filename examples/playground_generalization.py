"""Observed, hidden and domain-randomized contexts on MuJoCo Playground, compared on the same test episodes.

python playground_generalization.py [DIRECTORY] [STEPS]     # needs the extra `playground`
"""

import sys
from pathlib import Path

import mbtl_jax as mbtl

directory = Path(sys.argv[1] if sys.argv[1:] else "runs/playground")
steps = int(sys.argv[2]) if sys.argv[2:] else 20_000

# Each axis multiplies the model's own value. Every run gets the environment steps of 4 specialists.
suite = mbtl.Suite(
    "swingup",
    mbtl.from_playground("PendulumSwingup", horizon=200, action_repeat=4),
    [mbtl.Axis("gravity", 0.25, 1, 4), mbtl.Axis("strength", 4, 32, 4, log=True)],
    mbtl.PPO(steps=steps, envs=16, rollout=32, discount=0.95, learning_rate=3e-3),
    budget=4,
    episodes=2,
    held_out=0,
)
# None of these contexts is trained on. Those with strength 48 are outside the training range.
test_tasks = mbtl.grid(mbtl.Axis.listed("gravity", [0.4, 0.9]), mbtl.Axis.listed("strength", [6, 12, 24, 48]))

variants = {
    "observed": {"method": "multitask"},
    "hidden": {"method": "multitask", "context_mode": "hidden"},
    "randomized": {"method": "domain-randomization"},
}
evaluations = {
    name: mbtl.run(suite, directory / name, test_tasks=test_tasks, **options).test
    for name, options in variants.items()
}

print(f"{'context':<12}{'interpolation':>18}{'extrapolation':>18}{'minus randomized':>20}")
for name, evaluation in evaluations.items():
    difference = (evaluation - evaluations["randomized"]).overall  # paired, on common episodes
    print(f"{name:<12}{evaluation.interpolation!s:>18}{evaluation.extrapolation!s:>18}{difference!s:>20}")
