"""Figures over the context space: source tasks, the serving policy of each task, and its score.

`make_layout` decides how the axes that vary are mapped to two-dimensional panels:

| axes | panels |
|---|---|
| 1 | none; the figures plot against that axis |
| 2 | one |
| 3, of which one has few levels | one slice per level of that axis |
| otherwise | projections on pairs of axes |
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from mbtl_jax.report import figures
from mbtl_jax.report.figures import (
    BLUE,
    DEFAULT_MARGINS,
    ORANGE,
    Margins,
    estimate_text_width,
    get_policy_color,
    make_panel_grid,
)
from mbtl_jax.report.summary import list_serving_policies
from mbtl_jax.runs.evaluation import Evaluation
from mbtl_jax.studies.portfolio import Portfolio
from mbtl_jax.tasks.sets import Tasks

MAX_PANEL_COUNT = 12
MAX_POINT_COUNT = 5000  # per scatter plot; more points are subsampled
MAX_CATEGORY_TICKS = 20
MIN_TASKS_PER_SLICE = 4
PROFILE_BIN_COUNT = 20
MAP_SIZES = ((4.5, 3.4), (2.7, 2.4), (2.2, 1.9))  # inches, of one, of up to three, and of more panels
COLORBAR_MARGIN = 1.35  # inches
# Whether a test context is interpolated -> (legend label, marker, colour in profiles)
_TEST_STYLES = {True: ("test, interpolation", "o", "#009E73"), False: ("test, extrapolation", "^", ORANGE)}

# Maps each value's group index [n] and the values [n] to one value per group.
Reducer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Panel(NamedTuple):
    """A two-dimensional view of the context space."""

    axes: tuple[int, int]  # the context axes along x and y
    task_mask: np.ndarray  # [N] bool: the tasks in the view
    test_mask: np.ndarray  # [M] bool: the test contexts in the view
    title: str = ""  # the fixed axis and its value, for a slice


@dataclass(frozen=True, eq=False)
class Layout:
    """The tasks and test contexts to draw, and the panels in which they are drawn."""

    tasks: Tasks
    test: Evaluation | None  # of M test contexts, on the axes of `tasks`
    axes: list[int]  # the context axes that vary, at most `MAX_PANEL_COUNT`
    panels: list[Panel]  # empty if only one axis varies
    is_truncated: bool  # whether more axes vary than `axes` lists

    @property
    def is_sliced(self) -> bool:
        """Whether each panel fixes a third axis at one level."""
        return any(panel.title for panel in self.panels)

    @property
    def is_projection(self) -> bool:
        """Whether a point of a panel can stand for several tasks."""
        return len(self.panels) > 1 and not self.is_sliced


def make_layout(tasks: Tasks, test: Evaluation | None = None, allow_slices: bool = True) -> Layout:
    """Choose the panels for `tasks` and for the test contexts of `test`. Constant axes are omitted."""
    test_contexts = tasks.contexts[:0] if test is None else test.tasks.contexts
    varying_axes = np.flatnonzero(np.ptp(np.concatenate([tasks.contexts, test_contexts]), axis=0)).tolist()
    axes = varying_axes[:MAX_PANEL_COUNT] or [0]
    pairs = list(combinations(axes, 2))
    if len(pairs) > MAX_PANEL_COUNT:  # Disjoint pairs still show every axis.
        pairs = [(axes[index], axes[(index + 1) % len(axes)]) for index in range(0, len(axes), 2)]
    slices = list(_iterate_slices(tasks, test_contexts, axes)) if allow_slices else []
    panels = slices or [
        Panel(pair, np.ones(len(tasks), bool), np.ones(len(test_contexts), bool)) for pair in pairs
    ]
    return Layout(tasks, test, axes, panels, is_truncated=len(varying_axes) > len(axes))


def plot_sources(tasks: Tasks, sources: np.ndarray) -> Figure:
    """Plot the tasks in grey, and mark each of `sources` [k] with the number of its round."""
    layout = make_layout(tasks, allow_slices=False)  # Most slices would contain no source.
    if not layout.panels:
        figure, (plot,) = make_panel_grid(1, (5.5, 2.4), _compute_margins(layout))
        rounds = np.flatnonzero(sources < len(tasks))
        contexts = tasks.contexts[:, layout.axes[0]]
        plot.scatter(contexts[sources[rounds]], rounds + 1, color=ORANGE)
        plot.update_datalim([(contexts.min(), 1), (contexts.max(), 1)])
        plot.set_ylabel("round")
        plot.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _format_axis(plot, "x", layout, layout.axes[0])
        return figure
    figure, plots = _make_map_figure(layout, _compute_margins(layout))
    for plot, panel in zip(plots, layout.panels, strict=True):
        _draw_cells(
            plot, tasks, panel, np.zeros(len(tasks)), _compute_means, cmap=ListedColormap(["#dddddd"])
        )
        _draw_source_labels(plot, tasks, panel, sources)
    return figure


def plot_assignment(layout: Layout, portfolio: Portfolio) -> Figure:
    """Plot the policy that serves each task, and mark each source task with the number of its round."""
    tasks, policy_indices = layout.tasks, portfolio.best_policy_indices[-1]
    colors = [get_policy_color(index) for index in range(len(portfolio.picks))]
    serving_indices = list_serving_policies(portfolio)
    names = figures.format_policy_legend(portfolio, serving_indices)
    if not layout.panels:
        return _plot_assignment_rows(layout, portfolio, dict(zip(serving_indices, names, strict=True)))
    margins = _compute_margins(layout)._replace(right=figures.compute_legend_margin(names))
    figure, plots = _make_map_figure(layout, margins)
    style = {"cmap": ListedColormap(colors), "norm": Normalize(-0.5, len(colors) - 0.5)}
    for plot, panel in zip(plots, layout.panels, strict=True):
        _draw_cells(
            plot, tasks, panel, np.where(policy_indices >= 0, policy_indices, np.nan), _compute_modes, **style
        )
        _draw_source_labels(plot, tasks, panel, portfolio.sources)
    figures.add_policy_legend(figure, serving_indices, names)
    return figure


def plot_score_map(layout: Layout, scores: np.ndarray, score_label: str) -> Figure:
    """Plot `scores` [N] as coloured cells, and the test returns as markers on the same colour scale."""
    margins = _compute_margins(layout)._replace(right=COLORBAR_MARGIN, footer=_get_footer_height(layout))
    figure, plots = _make_map_figure(layout, margins)
    artists, handles = [], {}
    for plot, panel in zip(plots, layout.panels, strict=True):
        plot.use_sticky_edges = layout.test is None  # Test markers need a margin around the mesh.
        artists.append(_draw_cells(plot, layout.tasks, panel, scores, _compute_means))
        for (label, marker, _), contexts, returns in _iterate_test_groups(layout, panel.test_mask):
            points, means = _reduce_by_point(contexts[:, panel.axes], returns, _compute_means)
            size = _get_marker_size(len(points), max_size=45)
            rows = _get_subsample(len(points))
            style = {"s": size, "marker": marker, "edgecolors": "black", "linewidths": 0.7, "zorder": 3}
            artists.append(plot.scatter(*points[rows].T, c=means[rows], clip_on=False, **style))
            handles[label] = Line2D([], [], color="black", marker=marker, fillstyle="none", linestyle="none")
    values = np.ma.concatenate([np.ma.masked_invalid(artist.get_array()).ravel() for artist in artists])
    if values.count():
        norm = Normalize(values.min(), values.max())  # The colour bar widens a range of zero.
        for artist in artists:
            artist.set_norm(norm)
        width, grid = figure.get_figwidth(), plots[0].get_gridspec()
        bounds = (grid.right + 0.2 / width, grid.bottom, 0.15 / width, grid.top - grid.bottom)
        figure.colorbar(artists[0], cax=figure.add_axes(bounds), label=score_label)
    if handles:
        figure.legend(list(handles.values()), list(handles), loc="lower center", ncols=2)
    return figure


def plot_score_profiles(layout: Layout, scores: np.ndarray, score_label: str) -> Figure:
    """Plot `scores` [N] and the test returns against each axis. Groups are shown as mean and range."""
    tasks, is_scored = layout.tasks, np.isfinite(scores)
    margins = _compute_margins(layout)._replace(left=DEFAULT_MARGINS.left, footer=_get_footer_height(layout))
    figure, plots = make_panel_grid(len(layout.axes), (2.3, 2.1) if layout.panels else (5.5, 2.6), margins)
    for plot, axis in zip(plots, layout.axes, strict=True):
        is_categorical = tasks.names[axis] in tasks.categories
        levels, groups = np.unique(tasks.contexts[is_scored, axis], return_inverse=True)
        if layout.panels and not is_categorical and len(levels) > 2 * PROFILE_BIN_COUNT:
            groups = groups * PROFILE_BIN_COUNT // len(levels)  # Each bin has equally many distinct values.
            levels = _compute_means(groups, tasks.contexts[is_scored, axis])
        low, high = np.full(len(levels), np.inf), np.full(len(levels), -np.inf)
        np.minimum.at(low, groups, scores[is_scored])
        np.maximum.at(high, groups, scores[is_scored])
        rows = _get_subsample(len(levels))
        plot.vlines(levels[rows], low[rows], high[rows], color=BLUE, alpha=0.3, linewidth=2)
        # Single tasks of a point set also differ on the other axes, so a line would show only noise.
        has_line = not is_categorical and (not layout.panels or 2 * len(levels) <= len(groups))
        size = _get_marker_size(len(levels), max_size=16)
        style = {"marker": "o", "markersize": size**0.5, "linewidth": 1}
        means = _compute_means(groups, scores[is_scored])
        plot.plot(levels[rows], means[rows], color=BLUE, linestyle="-" * has_line, label="tasks", **style)
        for (label, marker, color), contexts, returns in _iterate_test_groups(layout):
            rows, size = _get_subsample(len(returns)), _get_marker_size(len(returns), max_size=22)
            plot.scatter(
                contexts[rows, axis], returns[rows], size, color, marker=marker, label=label, zorder=3
            )
        _format_axis(plot, "x", layout, axis)
        if plot is not plots[0]:
            plot.sharey(plots[0])
        plot.set_ylabel(score_label)
        plot.set_xmargin(0.15 if is_categorical else 0.05)
    if layout.test is not None:
        figure.legend(*plots[0].get_legend_handles_labels(), loc="lower center", ncols=3)
    return figure


def _plot_assignment_rows(layout: Layout, portfolio: Portfolio, names: dict[int, str]) -> Figure:
    """Plot the assignment along a single axis, with one row per serving policy in `names`."""
    contexts = layout.tasks.contexts[:, layout.axes[0]]
    margins = _compute_margins(layout)._replace(left=0.3 + estimate_text_width(names.values()))
    figure, (plot,) = make_panel_grid(1, (5.5, 0.3 + 0.25 * min(len(names), 60)), margins)
    size = _get_marker_size(len(contexts), max_size=70)
    for row, index in enumerate(names):
        served = contexts[portfolio.best_policy_indices[-1] == index]
        served = served[_get_subsample(len(served))]
        plot.scatter(served, np.full(len(served), row), size, get_policy_color(index), marker="s")
        if not portfolio.general[index]:
            _draw_label(plot, (contexts[portfolio.picks[index].task], row), str(index + 1))
    plot.update_datalim([(contexts.min(), 0), (contexts.max(), 0)])
    plot.set_yticks(range(len(names)), list(names.values()))
    plot.set_ylim(len(names) - 0.4, -0.6)
    _format_axis(plot, "x", layout, layout.axes[0])
    return figure


def _iterate_test_groups(
    layout: Layout, test_mask: np.ndarray | bool = True
) -> Iterator[tuple[tuple[str, str, str], np.ndarray, np.ndarray]]:
    """Yield the style, the contexts and the finite returns of the interpolated and the extrapolated group."""
    if (test := layout.test) is None:
        return
    for is_interpolated, style in _TEST_STYLES.items():
        if (mask := test_mask & test.is_finite & (test.is_interpolated == is_interpolated)).any():
            yield style, test.tasks.contexts[mask], test.returns[mask]


def _iterate_slices(tasks: Tasks, test_contexts: np.ndarray, axes: list[int]) -> Iterator[Panel]:
    """Yield one panel per level of the axis with the fewest levels, or none if `tasks` cannot be sliced."""
    if len(axes) != 3:
        return
    slice_axis = min(reversed(axes), key=lambda axis: len(np.unique(tasks.contexts[:, axis])))
    levels, first_tasks, task_levels = np.unique(
        tasks.contexts[:, slice_axis], return_index=True, return_inverse=True
    )
    if not 1 < len(levels) <= min(MAX_PANEL_COUNT, len(tasks) // MIN_TASKS_PER_SLICE):
        return
    name = tasks.names[slice_axis]
    boundaries = _compute_cell_edges(levels, name in tasks.log)[1:-1]
    test_levels = np.searchsorted(boundaries, test_contexts[:, slice_axis])
    x_axis, y_axis = (axis for axis in axes if axis != slice_axis)
    for level, task in enumerate(first_tasks):
        value = tasks.context(int(task))[name]
        title = f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        yield Panel((x_axis, y_axis), task_levels == level, test_levels == level, title)


def _compute_margins(layout: Layout) -> Margins:
    """Return margins that fit the labels of the layout's categorical axes on either side."""
    label_lists = [layout.tasks.categories.get(layout.tasks.names[axis], ()) for axis in layout.axes]
    widths = [estimate_text_width(labels) for labels in label_lists]
    rotated_widths = [estimate_text_width(labels) for labels in label_lists if _are_labels_crowded(labels)]
    return Margins(left=0.4 + max(0.4, *widths), bottom=0.55 + 0.7 * max(rotated_widths, default=0))


def _are_labels_crowded(labels: Sequence[str]) -> bool:
    """Return True if `labels` must be rotated to fit below a panel."""
    return len(labels) * (estimate_text_width(labels) + 0.05) > min(MAP_SIZES[-1])


def _get_footer_height(layout: Layout) -> float:
    """Return the space, in inches, for the legend of the test contexts."""
    return 0 if layout.test is None else 0.3


def _make_map_figure(layout: Layout, margins: Margins) -> tuple[Figure, list[Any]]:
    """Return a figure with one labelled, empty plot per panel. Slices share their limits."""
    count = len(layout.panels)
    panel_size = MAP_SIZES[(count > 1) + (count > 3)]
    figure, plots = make_panel_grid(count, panel_size, margins, has_inner_ticks=not layout.is_sliced)
    for index, (plot, panel) in enumerate(zip(plots, layout.panels, strict=True)):
        plot.set_title(panel.title, fontsize=9)
        if layout.is_sliced:  # Only the outer plots get ticks, which take most of the rendering time.
            plot.xaxis.set_visible(index + plot.get_gridspec().ncols >= count)
            plot.yaxis.set_visible(plot.get_subplotspec().is_first_col())
            if index:
                plot.sharex(plots[0])
                plot.sharey(plots[0])
        for side, axis in zip("xy", panel.axes, strict=True):
            _format_axis(plot, side, layout, axis)
    return figure, plots


def _draw_cells(
    plot: Any, tasks: Tasks, panel: Panel, values: np.ndarray, reduce: Reducer, **style: Any
) -> Any:
    """Draw `values` [N] as a mesh if the panel's tasks lie on a grid, else as points. NaN is left blank.

    Returns:
        The artist, whose array holds the drawn values.
    """
    all_points = tasks.contexts[:, panel.axes]
    task_mask = panel.task_mask & np.isfinite(values)
    points, point_values = _reduce_by_point(all_points[task_mask], values[task_mask], reduce)
    levels = [np.unique(column) for column in all_points.T]
    # A grid may have holes, such as test contexts. A point set fills at most half of its levels' product.
    if 2 * len(_find_distinct_points(all_points)[0]) <= len(levels[0]) * len(levels[1]):
        rows, size = _get_subsample(len(points)), _get_marker_size(len(points), max_size=70)
        plot.update_datalim([all_points.min(axis=0), all_points.max(axis=0)])
        return plot.scatter(*points[rows].T, s=size, c=point_values[rows], marker="s", linewidths=0, **style)
    mesh = np.full((len(levels[1]), len(levels[0])), np.nan)
    mesh[np.searchsorted(levels[1], points[:, 1]), np.searchsorted(levels[0], points[:, 0])] = point_values
    edges = (
        _compute_cell_edges(axis_levels, tasks.names[axis] in tasks.log)
        for axis_levels, axis in zip(levels, panel.axes, strict=True)
    )
    return plot.pcolormesh(*edges, mesh, **style)


def _draw_source_labels(plot: Any, tasks: Tasks, panel: Panel, sources: np.ndarray) -> None:
    """Label the panel's source tasks with their rounds. A generalist has no context and gets no label."""
    rounds_by_point: dict[tuple[float, ...], list[str]] = {}
    for index, source in enumerate(sources):
        if source < len(tasks) and panel.task_mask[source]:
            rounds_by_point.setdefault(tuple(tasks.contexts[source, panel.axes]), []).append(str(index + 1))
    for point, rounds in rounds_by_point.items():
        _draw_label(plot, point, ",".join(rounds[:2]) + "+" * (len(rounds) > 2))


def _draw_label(plot: Any, point: tuple[float, ...], text: str) -> None:
    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "black", "linewidth": 0.6}
    plot.text(*point, text, ha="center", va="center", fontsize=7, bbox=box, zorder=4)


def _format_axis(plot: Any, side: str, layout: Layout, axis: int) -> None:
    """Set the label, the scale and the ticks of the "x" or "y" `side` of `plot` for a context axis."""
    tasks, plot_axis = layout.tasks, getattr(plot, f"{side}axis")
    name = tasks.names[axis]
    plot_axis.set_label_text(name)
    if categories := tasks.categories.get(name):
        indices = range(0, len(categories), math.ceil(len(categories) / MAX_CATEGORY_TICKS))
        is_crowded = side == "x" and _are_labels_crowded(categories)
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        plot_axis.set_ticks(indices, [categories[index] for index in indices], **style)
    elif name in tasks.log:
        plot.set(**{f"{side}scale": "log"})
        decades = np.ptp(np.log10(tasks.contexts[:, axis]))
        # Within about one decade, the locator falls back to linear steps.
        plot_axis.set_major_locator(LogLocator(subs=(1,) if decades > 1.5 else (1, 2, 5), numticks=8))
        # Matplotlib's default labels are mathtext, which `STYLE` disables.
        plot_axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        plot_axis.set_minor_locator(NullLocator())
    elif name in tasks.whole:
        plot_axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _compute_cell_edges(levels: np.ndarray, is_log: bool) -> np.ndarray:
    """Return [n + 1] the edges of cells around sorted `levels` [n]; geometric midpoints if `is_log`."""
    if is_log:
        return np.exp(_compute_cell_edges(np.log(levels), False))
    if len(levels) == 1:
        return levels[0] + np.array([-0.05, 0.05]) * (abs(levels[0]) or 1)
    midpoints = (levels[:-1] + levels[1:]) / 2
    return np.r_[2 * levels[0] - midpoints[0], midpoints, 2 * levels[-1] - midpoints[-1]]


def _reduce_by_point(
    points: np.ndarray, values: np.ndarray, reduce: Reducer
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `points` [n, 2], and the reduction of the `values` [n] of each."""
    distinct_points, groups = _find_distinct_points(points)
    return distinct_points, reduce(groups, values)


def _find_distinct_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct rows of `points` [n, 2], and [n] the index of each row among them."""
    # Sorting complex numbers is much faster than `np.unique(points, axis=0)`.
    distinct, indices = np.unique(points[:, 0] + 1j * points[:, 1], return_inverse=True)
    return np.column_stack([distinct.real, distinct.imag]), indices


def _compute_means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.bincount(groups)


def _compute_modes(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the most frequent value of each group; the smallest on a tie."""
    pairs, pair_indices = _find_distinct_points(np.column_stack([groups, values]))
    pairs = pairs[np.argsort(-np.bincount(pair_indices), kind="stable")]
    return pairs[np.unique(pairs[:, 0], return_index=True)[1], 1]


def _get_subsample(count: int) -> np.ndarray | slice:
    """Return an index of at most `MAX_POINT_COUNT` of `count` points. A stride would alias with a grid."""
    if count <= MAX_POINT_COUNT:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(count, MAX_POINT_COUNT, replace=False))


def _get_marker_size(count: int, max_size: float) -> float:
    """Return a marker area, in square points, that decreases with the number of markers."""
    return float(np.clip(100 * max_size / max(count, 1), 4, max_size))
