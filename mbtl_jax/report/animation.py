"""Animation of one episode as a GIF: `animate` for any policy, `watch` for the policies of a run."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull

from mbtl_jax.envs import parallel
from mbtl_jax.envs.base import Context, Environment
from mbtl_jax.envs.sketch import DrawableEnvironment, Sketch
from mbtl_jax.errors import InputError
from mbtl_jax.io.task_tables import TaskId, TaskTable
from mbtl_jax.runs.result import load_run
from mbtl_jax.suites import Suite
from mbtl_jax.training.evaluation import compute_actions, init_memory
from mbtl_jax.training.policy import Policy

WIDTH, HEIGHT = 640, 320  # pixels
FRAME_SECONDS = 0.04

_BACKGROUND_COLOR, _GROUND_COLOR, _LINE_COLOR, _RAY_COLOR = "#eef3fa", "#7fa66b", "#22303c", "#e8a9a0"
_PART_COLORS = ("#5b6fd6", "#e39a3b", "#f0bd74", "#b4567a", "#d48fa9", "#4aa3a2", "#8ccac9")
_UNIT_CIRCLE = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(24) * math.tau / 24])


class Episode(NamedTuple):
    """Statistics of the animated episode."""

    steps: int
    score: float  # the sum of the rewards
    distance: float  # forward displacement in metres


def watch(
    folder: str | Path,
    task: TaskId,
    *,
    source: TaskId | None = None,
    out: str | Path | None = None,
    suite: str | Suite | None = None,
    seed: int = 0,
) -> tuple[Path, Episode]:
    """Write a GIF of one episode of a run's policy on `task`.

    The policy gets the true context, even in a run with `context_mode="hidden"`.

    Args:
        folder: The directory of a run.
        task: The id of the target task.
        source: The id of the policy's source task. Defaults to the policy that is assigned to `task`.
        out: The output file, which must not exist. Defaults to a file in the run's `animations` directory.
        suite: The run's suite. Not needed if it is built in, or if this user ran it by name.
        seed: The seed of the episode.

    Returns:
        The path of the GIF, and the statistics of the episode.
    """
    run = load_run(folder, suite)
    table = TaskTable(run.tasks, run.ids or range(len(run.tasks)))
    task_index = table.get_index(task)
    if out is not None and Path(out).exists():
        raise InputError(f"{out} exists; specify another output file")
    source_index = int(run.assignment[task_index]) if source is None else table.get_source_index(source)
    if source_index < 0:
        raise InputError(f"no policy has a score on task {task}; specify a policy with source (--source)")
    name = f"policy-{run.get_task_id(source_index)}-on-task-{run.get_task_id(task_index)}-seed-{seed}.gif"
    path = Path(out or run.folder / "animations" / name)
    context = dict(zip(run.tasks.names, run.tasks.contexts[task_index].tolist(), strict=True))
    policy = run.policy(source_index)
    return path, animate(run.get_experiment(source_index).env, policy, context, path, seed=seed)


def animate(
    env: Environment, policy: Policy, context: Mapping[str, float], path: str | Path, *, seed: int = 0
) -> Episode:
    """Write a real-time GIF of one episode in which `policy` acts greedily.

    Args:
        env: The walker, a Brax robot, or any other `DrawableEnvironment`.
        policy: One policy, without a batch axis.
        context: Values by axis name. Other axes keep their defaults.
        path: The output file.
        seed: The seed of the episode.

    Returns:
        The statistics of the episode.
    """
    env = env.evaluation or env
    if not isinstance(env, DrawableEnvironment):
        raise InputError("env cannot be drawn: it must be a DrawableEnvironment, like the walker or Brax's")
    env.check_axes(context)
    if Path(path).suffix.lower() != ".gif":
        raise InputError(f"the output path must be a .gif file, not {str(path)!r}")
    if policy.failed:
        raise InputError("the policy failed in training (policy.failed is set), so it cannot be animated")

    sketches, returns = _record_episode(env, policy, context, seed)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    stride = max(round(FRAME_SECONDS / env.step_seconds), 1)
    context_label = "   ".join(f"{name} {value:g}" for name, value in context.items())
    frames = _render_frames(sketches, returns, stride, env.step_seconds, context_label)
    frame_milliseconds = round(1000 * stride * env.step_seconds)
    next(frames).save(path, save_all=True, append_images=frames, duration=frame_milliseconds, loop=0)
    start_x, end_x = np.mean(sketches.parts[[0, -1], 0, :, 0], axis=-1)
    return Episode(len(returns), float(returns[-1]), float(end_x - start_x))


def _record_episode(
    env: DrawableEnvironment, policy: Policy, context: Context, seed: int
) -> tuple[Sketch, np.ndarray]:
    """Return the sketch and the cumulative reward of each step, up to termination or a non-finite state."""

    def step(carry: tuple[parallel.EnvBatch, Any], key: jax.Array) -> tuple[Any, Any]:
        envs, memory = carry
        actions, memory = compute_actions(policy, envs, memory, np.ones(1, bool))
        envs, reward, terminated = parallel.step(env, key, envs, actions, context)
        state = jax.tree.map(lambda leaf: leaf[0], envs.state)
        return (envs, memory), (env.sketch(state, env.context(**context)), reward[0, 0], terminated[0, 0])

    def run_episode(keys: jax.Array) -> Any:
        envs = parallel.reset(env, keys[0], context)
        return jax.lax.scan(step, (envs, init_memory(policy, envs)), keys[1:])[1]

    keys = jax.random.split(jax.random.key(seed), (env.horizon + 1, 1))
    sketches, rewards, terminated = jax.device_get(jax.jit(run_episode)(keys))
    is_finite = np.isfinite(sketches.parts).all(axis=(1, 2, 3))
    step_mask = np.logical_and.accumulate(is_finite & np.r_[True, ~terminated[:-1]])
    if not step_mask.any():
        raise InputError(f"the state is not finite after the first step in context {dict(context)}")
    return jax.tree.map(lambda leaf: leaf[step_mask], sketches), np.cumsum(rewards[step_mask])


def _render_frames(
    sketches: Sketch, returns: np.ndarray, stride: int, step_seconds: float, context_label: str
) -> Iterator[Image.Image]:
    """Yield one captioned frame per `stride` steps, ending with the last step."""
    # The scale is fixed by the robot's initial size. The camera tracks part 0 in x and the ground in y.
    robot_size = np.ptp(sketches.parts[0].reshape(-1, 2), axis=0) + 2 * sketches.radii[0].max()
    scale = min(0.45 * WIDTH / robot_size[0], 0.45 * HEIGHT / robot_size[1])
    for step in reversed(range(len(returns) - 1, -1, -stride)):
        sketch = Sketch(*(leaf[step] for leaf in sketches))
        x = float(sketch.parts[0, :, 0].mean())
        ground_height = np.interp(x + np.linspace(-3, 3, 25), *sketch.ground.T).mean()
        image = _draw_sketch(sketch, x - 0.35 * WIDTH / scale, ground_height + 0.78 * HEIGHT / scale, scale)
        caption = f"{context_label}\n{(step + 1) * step_seconds:.1f} s   return {returns[step]:.0f}"
        ImageDraw.Draw(image).text((10, 8), caption.strip(), _LINE_COLOR, font_size=14)
        yield image


def _draw_sketch(sketch: Sketch, left: float, top: float, scale: float) -> Image.Image:
    """Draw one frame. `left` and `top` are the viewport's corner in metres; `scale` is pixels per metre."""
    image = Image.new("P", (WIDTH, HEIGHT), _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)

    def to_pixels(points: Any) -> list[float]:
        return ((np.asarray(points) - [left, top]) * [scale, -scale]).ravel().tolist()

    def sample_ground(x: np.ndarray) -> np.ndarray:
        return np.stack([x, np.interp(x, *sketch.ground.T)], axis=1)

    right = left + WIDTH / scale
    surface = to_pixels(sample_ground(np.linspace(left, right, WIDTH // 4)))
    canvas.polygon([*surface, WIDTH, HEIGHT, 0, HEIGHT], _GROUND_COLOR)
    # One tick per metre makes motion visible on flat ground.
    for tick in sample_ground(np.arange(math.ceil(left), right)):
        x, y = to_pixels(tick)
        canvas.line([x, y, x, y + 8], _LINE_COLOR)
        canvas.text((x, y + 10), f"{tick[0]:.0f}", _LINE_COLOR, anchor="ma")
    for ray in sketch.rays:
        canvas.line(to_pixels(ray), _RAY_COLOR)
    for index in reversed(range(len(sketch.parts))):
        radius = max(float(sketch.radii[index]), 0.5 / scale)
        points = (np.asarray(sketch.parts[index])[:, None] + radius * _UNIT_CIRCLE).reshape(-1, 2)
        outline = points[ConvexHull(points).vertices]
        canvas.polygon(to_pixels(outline), _PART_COLORS[index % len(_PART_COLORS)], _LINE_COLOR)
    return image
