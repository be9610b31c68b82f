"""Matplotlib figures of matrices, method comparisons and training, and their rendering as PNG."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from mbtl_jax.report.labels import ABLATIONS, format_policy_name, get_method_color, get_method_label
from mbtl_jax.studies.portfolio import Portfolio

if TYPE_CHECKING:  # The report of a study does not import JAX.
    from mbtl_jax.comparison.results import Comparison
    from mbtl_jax.structure.decomposition import Decomposition

MAX_HEATMAP_SIZE = 1024  # entries along one side; larger matrices are subsampled
MAX_METRIC_COUNT = 6
MAX_COLUMN_COUNT = 4
CHARACTER_WIDTH = 0.075  # inches, at the font size of `STYLE`
MAX_LEGEND_ENTRIES = 20
COMPONENT_TITLES = ("f: policy quality", "g: task difficulty", "h: task dissimilarity")
ORANGE, BLUE, GRAY = "#D55E00", "#0072B2", "#666666"
STYLE: Any = {
    "text.parse_math": False,  # Axis names may contain "$".
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "axes.titley": 1,  # A fixed position is faster than the automatic one.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
# Key of a learning curve's x values -> axis label, in order of preference
_TIME_LABELS = {"step": "training steps", "update": "updates"}


class Margins(NamedTuple):
    """The space around a grid of panels, in inches."""

    left: float = 0.95
    right: float = 0.25
    bottom: float = 0.55
    top: float = 0.3
    footer: float = 0  # below `bottom`, for a legend


DEFAULT_MARGINS = Margins()


def render_png[**P](plot: Callable[P, Figure], /, *args: P.args, **kwargs: P.kwargs) -> bytes:
    """Call `plot` with the report's `STYLE` active, and return its figure as PNG data."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        plot(*args, **kwargs).savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def make_panel_grid(
    count: int,
    panel_size: tuple[float, float],
    margins: Margins = DEFAULT_MARGINS,
    has_inner_ticks: bool = True,
) -> tuple[Figure, list[Any]]:
    """Return a figure with `count` panels of `panel_size` inches, in row-major order.

    The layout is fixed, because Matplotlib's layout engines would double the rendering time. Without
    `has_inner_ticks`, no space is reserved for labels between the panels.
    """
    row_count = math.ceil(count / MAX_COLUMN_COUNT)
    column_count = math.ceil(count / row_count)
    x_gap, y_gap = (margins.left, margins.bottom + margins.top) if has_inner_ticks else (0.15, margins.top)
    bottom = margins.bottom + margins.footer
    width = margins.left + column_count * (panel_size[0] + x_gap) - x_gap + margins.right
    height = bottom + row_count * (panel_size[1] + y_gap) - y_gap + margins.top
    figure = Figure(figsize=(width, height))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=margins.left / width,
        right=1 - margins.right / width,
        bottom=bottom / height,
        top=1 - margins.top / height,
        wspace=x_gap / panel_size[0],
        hspace=y_gap / panel_size[1],
    )
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def estimate_text_width(texts: Iterable[str]) -> float:
    """Return the approximate width of the longest of `texts`, in inches."""
    return CHARACTER_WIDTH * max(map(len, texts), default=0)


def format_policy_legend(portfolio: Portfolio, indices: Iterable[int]) -> list[str]:
    """Return "ROUND: NAME" for the policies at `indices` of `portfolio.picks`."""
    return [f"{index + 1}: {format_policy_name(portfolio, portfolio.picks[index].task)}" for index in indices]


def compute_legend_margin(names: Sequence[str]) -> float:
    """Return the right margin, in inches, that `add_policy_legend` needs for `names`."""
    return DEFAULT_MARGINS.right + (0.4 + estimate_text_width(names)) * (len(names) <= MAX_LEGEND_ENTRIES)


def add_policy_legend(figure: Figure, indices: Sequence[int], names: Sequence[str]) -> None:
    """List the policies at `indices` in the right margin, unless they exceed `MAX_LEGEND_ENTRIES`."""
    if len(indices) <= MAX_LEGEND_ENTRIES:
        handles = [Patch(color=get_policy_color(index)) for index in indices]
        figure.legend(handles, names, loc="upper right", fontsize=8, labelspacing=0.2)


def get_policy_color(index: int) -> str:
    """Return the colour of the policy of round `index + 1`, which is the same in all figures."""
    if index < 20:  # The ten dark colours of tab20, then the ten light ones.
        return to_hex(matplotlib.colormaps["tab20"](2 * index % 20 + index // 10))
    return to_hex(tuple(hsv_to_rgb((index * 0.618 % 1, 0.6, 0.8))))  # Golden-ratio steps never repeat a hue.


def plot_decomposition(returns: np.ndarray, parts: "Decomposition") -> Figure:
    """Plot heatmaps of J [sources, N] and of its components f, g and h, which share one colour scale."""
    rows, columns = (slice(None, None, math.ceil(size / MAX_HEATMAP_SIZE)) for size in returns.shape)
    components = [
        np.asarray(parts.policy_quality)[rows, None],
        np.asarray(parts.task_difficulty)[None, columns],
        np.asarray(parts.dissimilarity)[rows, columns],
    ]
    limit = max(np.abs(np.nan_to_num(component)).max() for component in components) or 1
    figure = Figure(figsize=(12, 3.1), layout="constrained")
    return_panel, *component_panels = figure.subplots(1, 4, sharex=True, sharey=True)
    source_count, target_count = returns.shape
    is_square = source_count == target_count
    style: Any = {
        "extent": (-0.5, target_count - 0.5, source_count - 0.5, -0.5),
        "aspect": target_count / source_count,
        "interpolation": "antialiased" if is_square else "nearest",
    }
    figure.colorbar(return_panel.imshow(returns[rows, columns], **style), ax=return_panel, shrink=0.85)
    return_panel.set(title="J: return", xlabel="target task", ylabel="source task" if is_square else "policy")
    for panel, title, component in zip(component_panels, COMPONENT_TITLES, components, strict=True):
        image = panel.imshow(component, cmap="RdBu", vmin=-limit, vmax=limit, **style)
        panel.set(title=title, xlabel="target task")
    figure.colorbar(image, ax=component_panels, shrink=0.85)
    return figure


def plot_comparison(comparison: "Comparison") -> Figure:
    """Plot each method's value against K, and the fraction of trials that detect Mountain in each round."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    value_panel, structure_panel = figure.subplots(1, 2, width_ratios=[3, 2])
    budgets = np.arange(1, comparison.budget + 1)
    for method, result in comparison.methods.items():
        if method in ABLATIONS and "mgp" in comparison.methods:
            continue
        style = {"label": get_method_label(method), "color": get_method_color(method)}
        if result.curve is None:
            value_panel.axhline(result.mean, linestyle="--", linewidth=1, **style)
            continue
        (line,) = value_panel.plot(budgets, result.curve, marker=".", markersize=4, **style)
        if result.curve_ci95 is not None:
            low, high = result.curve - result.curve_ci95, result.curve + result.curve_ci95
            value_panel.fill_between(budgets, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        if result.structure is not None and (is_tested := (result.structure >= 0).any(axis=0)).any():
            mountain_fractions = (result.structure == 1).mean(axis=0)
            structure_panel.plot(budgets[is_tested], mountain_fractions[is_tested], marker=".", **style)
    value_panel.set(title="Value against budget", xlabel="policies trained (K)", ylabel="scaled mean return")
    value_panel.legend(ncols=2)
    structure_panel.set(title="Detected structure", xlabel="round", ylabel="trials that detect Mountain")
    structure_panel.set(ylim=(-0.04, 1.04), xlim=value_panel.get_xlim())
    structure_panel.yaxis.set_major_formatter(PercentFormatter(1))
    if not structure_panel.lines:
        message = "detection ran in no round"
        structure_panel.text(0.5, 0.5, message, ha="center", transform=structure_panel.transAxes, color=GRAY)
    for panel in (value_panel, structure_panel):
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_value(portfolio: Portfolio) -> Figure:
    """Plot the value after each policy against the cumulative training steps, failed policies included.

    Without step counts, as with an external trainer, the x axis counts updates or else policies.
    """
    figure, (panel,) = make_panel_grid(1, (5.5, 2.6))
    if time_key := _find_time_key(portfolio.curves):
        costs, label = [curve[time_key][-1] for curve in portfolio.curves], _TIME_LABELS[time_key]
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        costs, label = [1] * len(portfolio.picks), "policies"
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    total_costs = np.cumsum(costs)
    panel.plot(total_costs, portfolio.values(), "o-", color=ORANGE, label="validation episodes")
    if portfolio.held_out is not None:
        panel.plot(total_costs, portfolio.values(held_out=True), ".-", color=BLUE, label="held-out episodes")
    panel.set(xlabel=f"total {label}", ylabel="mean cost" if portfolio.minimise else "mean return")
    panel.set_xlim(0, 1.04 * total_costs[-1])
    panel.legend()
    return figure


def plot_criteria(verdicts: Mapping[int, Mapping[str, Any]]) -> Figure:
    """Plot the statistic and the threshold of both Mountain criteria, from `verdicts` by round."""
    figure, (quality_panel, slope_panel) = make_panel_grid(2, (3.8, 2.4))
    quality_panel.sharex(slope_panel)
    rounds = list(verdicts)
    quality_spreads = [verdict["quality_spread"] for verdict in verdicts.values()]
    transfer_spreads = [verdict["transfer_spread"] for verdict in verdicts.values()]
    quality_panel.plot(rounds, quality_spreads, "o-", color=ORANGE, label="spread of policy quality")
    quality_panel.plot(rounds, transfer_spreads, "k_--", label="upper threshold: spread of transfer")
    quality_panel.set(title="Criterion 1: uniform policy quality", xlabel="round")
    quality_panel.legend()

    axis_count = sum(verdicts[rounds[0]]["varying"])
    falling_counts = [sum(verdict["falling"]) for verdict in verdicts.values()]
    slope_panel.bar(rounds, falling_counts, color=ORANGE, label="axes that fall on both sides")
    slope_panel.axhline(axis_count / 2, color="k", linestyle="--", label="lower threshold: half of the axes")
    slope_panel.set(title="Criterion 2: falling slopes", xlabel="round", ylim=(0, 1.35 * axis_count or 1))
    slope_panel.legend(loc="upper left")
    for axis in (slope_panel.xaxis, slope_panel.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_learning_curves(portfolio: Portfolio) -> Figure:
    """Plot one panel per training metric, the return first, with one line per policy."""
    curves = {index: curve for index, curve in enumerate(portfolio.curves) if curve}
    time_key = _find_time_key(list(curves.values())) or "update"
    curves = _join_warm_started_curves(portfolio, curves, time_key)
    metrics = dict.fromkeys(name for curve in curves.values() for name in curve if name not in _TIME_LABELS)
    names = sorted(metrics, key=lambda name: name != "return")[:MAX_METRIC_COUNT]
    legend = format_policy_legend(portfolio, curves)
    margins = Margins(left=0.7, right=compute_legend_margin(legend))
    figure, panels = make_panel_grid(max(len(names), 1), (2.4, 2.2), margins)
    for panel, name in zip(panels, names, strict=False):
        for index, curve in curves.items():
            if name in curve and time_key in curve:
                is_finite = np.isfinite(curve[name])
                x, y = curve[time_key][is_finite], curve[name][is_finite]
                panel.plot(x, y, linewidth=1, color=get_policy_color(index))
        panel.set(title=name.replace("_", " "), xlabel=_TIME_LABELS[time_key])
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_policy_legend(figure, list(curves), legend)
    return figure


def _find_time_key(curves: Sequence[Mapping[str, np.ndarray]]) -> str | None:
    """Return the first key of `_TIME_LABELS` that all `curves` have, or None."""
    return next((key for key in _TIME_LABELS if curves and all(key in curve for curve in curves)), None)


def _join_warm_started_curves(
    portfolio: Portfolio, curves: Mapping[int, Mapping[str, np.ndarray]], time_key: str
) -> dict[int, Mapping[str, np.ndarray]]:
    """Shift each generalist's curve to the end of the previous generalist's, from which it was warm-started.

    The parent's last finite value of each metric is prepended, so that the two lines are connected.
    """
    joined = dict(curves)
    stages = [
        index for index in np.flatnonzero(portfolio.general).tolist() if time_key in curves.get(index, {})
    ]
    for parent_index, index in itertools.pairwise(stages):
        parent, curve = joined[parent_index], curves[index]
        start_time = parent[time_key][-1]
        joined[index] = {
            **{name: np.r_[_get_last_finite(parent.get(name, [])), values] for name, values in curve.items()},
            time_key: np.r_[start_time, start_time + curve[time_key]],
        }
    return joined


def _get_last_finite(values: Any) -> float:
    """Return the last finite element of `values`, or NaN if there is none."""
    return next((value for value in reversed(values) if np.isfinite(value)), np.nan)
