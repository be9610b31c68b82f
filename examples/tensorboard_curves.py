"""Follow a run's learning curves in TensorBoard while it trains.

python tensorboard_curves.py [DIRECTORY] [STEPS]
tensorboard --logdir DIRECTORY/tensorboard
"""

import sys
from pathlib import Path

from tensorboardX import SummaryWriter

import mbtl_jax as mbtl

directory = Path(sys.argv[1] if sys.argv[1:] else "runs/pendulum")
writers = {}


def log_metrics(source, step, metrics):
    if source not in writers:
        writers[source] = SummaryWriter(str(directory / "tensorboard" / f"task-{source}"))
    for name, value in metrics.items():
        writers[source].add_scalar(name, value, step)


steps = int(sys.argv[2]) if sys.argv[2:] else 130_000
mbtl.run(
    "pendulum",
    directory / "run",
    profile="quick",
    budget=2,
    steps=steps,
    method="random",
    on_metrics=log_metrics,
)
for writer in writers.values():
    writer.close()
