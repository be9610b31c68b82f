"""The content of the report's figures, read from their Matplotlib artists."""

from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex

import mbtl_jax as mbtl
from mbtl_jax.report import context_maps, figures
from mbtl_jax.report.document import Image, write_report
from mbtl_jax.runs.evaluation import Evaluation
from mbtl_jax.studies.portfolio import Pick


def make_grid(*axes):
    return mbtl.grid(*map(mbtl.Axis.parse, axes))


def make_portfolio(tasks, policy_indices):
    """Return a portfolio in which policy `policy_indices[n]` serves task n."""
    rows = (np.arange(max(policy_indices) + 1)[:, None] == np.array(policy_indices)[None]).astype(float)
    return mbtl.Portfolio(tasks, [Pick(int(row.argmax()), "m") for row in rows], rows, smoothed=False)


def make_evaluation(tasks, contexts, returns, is_interpolated):
    returns = np.array(returns, float)
    test_tasks = tasks.with_contexts(contexts)
    return Evaluation(test_tasks, returns[:, None], np.array(is_interpolated), np.isfinite(returns), seed=0)


def get_cell_value(plot, x, y):
    """Return the value that the mesh of `plot` shows at the context (x, y)."""
    mesh = plot.collections[0]
    corners = mesh.get_coordinates()
    return mesh.get_array()[
        np.searchsorted(corners[:, 0, 1], y) - 1, np.searchsorted(corners[0, :, 0], x) - 1
    ]


@pytest.fixture
def staged_portfolio():
    """One specialist, one failed specialist, and a generalist in two stages."""
    sources, step_counts = [0, 1, mbtl.GENERALIST, mbtl.GENERALIST + 1], [10, 10, 30, 40]
    curves = [
        {"step": np.array([count // 2, count]), "update": np.array([1, 2]), "return": np.array([0.0, count])}
        for count in step_counts
    ]
    rows = np.array([[1.0, 1], [np.nan, np.nan], [2, 2], [3, 3]])
    picks = [Pick(source, "m") for source in sources]
    return mbtl.Portfolio(make_grid("x=0:1:2"), picks, rows, curves=curves, smoothed=False)


def test_value_is_plotted_against_cumulative_steps(staged_portfolio):
    (plot,) = figures.plot_value(staged_portfolio).axes
    assert plot.lines[0].get_xydata().tolist() == [[10, 1], [20, 1], [50, 2], [90, 3]]
    assert plot.get_xlabel() == "total training steps"


def test_value_is_plotted_against_policies_without_step_counts(staged_portfolio):
    (plot,) = figures.plot_value(replace(staged_portfolio, curves=[{}, *staged_portfolio.curves[1:]])).axes
    assert (plot.lines[0].get_xdata().tolist(), plot.get_xlabel()) == ([1, 2, 3, 4], "total policies")


def test_warm_started_curve_continues_parent(staged_portfolio):
    specialist, _, parent, child = figures.plot_learning_curves(staged_portfolio).axes[0].lines
    assert specialist.get_xdata().tolist() == [5, 10]
    assert parent.get_xydata().tolist() == [[15, 0], [30, 30]]
    assert child.get_xydata().tolist() == [[30, 30], [50, 0], [70, 40]]


def test_assignment_on_one_axis_has_one_row_per_serving_policy():
    tasks = make_grid("constant=1:1:1", "x=0:3:4")
    (plot,) = context_maps.plot_assignment(
        context_maps.make_layout(tasks), make_portfolio(tasks, [0, 0, 2, 0])
    ).axes
    assert [label.get_text() for label in plot.get_yticklabels()] == ["1: task 0", "3: task 2"]
    assert [points.get_offsets()[:, 0].tolist() for points in plot.collections] == [[0, 1, 3], [2]]


def test_assignment_on_logarithmic_and_categorical_grid_matches_legend():
    tasks = make_grid("mass=1:100:3:log", "terrain=flat,rough")
    policy_indices = [0, 1, 1, 1, 0, 2]
    figure = context_maps.plot_assignment(
        context_maps.make_layout(tasks), make_portfolio(tasks, policy_indices)
    )
    (plot,), legend_colors = (
        figure.axes,
        [to_hex(patch.get_facecolor()) for patch in figure.legends[0].get_patches()],
    )
    colors = [
        to_hex(plot.collections[0].to_rgba(get_cell_value(plot, *context))) for context in tasks.contexts
    ]
    assert colors == [legend_colors[index] for index in policy_indices] and len(set(colors)) == 3
    assert get_cell_value(plot, 4, 0) == 1  # 4 is nearer to 10 than to 1 on a logarithmic axis.
    assert [label.get_text() for label in plot.get_yticklabels()] == ["flat", "rough"]


def test_three_axes_are_sliced_with_test_contexts_in_nearest_slice():
    tasks = make_grid("x=0:2:3", "z=0:1:2", "y=0:2:3")
    test = make_evaluation(tasks, [[1, 0.9, 2], [5, 0.1, 0], [0, 0, 0]], [7, -5, np.nan], [True, False, True])
    scores = np.arange(18.0)
    plots = context_maps.plot_score_map(context_maps.make_layout(tasks, test), scores, "return").axes[:2]
    assert [plot.get_title() for plot in plots] == ["z = 0", "z = 1"]
    assert [get_cell_value(plots[int(z)], x, y) for x, z, y in tasks.contexts] == scores.tolist()
    markers = [
        [(points.get_offsets().tolist(), points.get_array().tolist()) for points in plot.collections[1:]]
        for plot in plots
    ]
    assert markers == [[([[5, 0]], [-5])], [([[1, 2]], [7])]]
    assert {points.get_clim() for plot in plots for points in plot.collections} == {(-5, 17)}


def test_projection_shows_mean_score_and_most_frequent_policy():
    tasks = make_grid(*(f"{name}=0:1:2" for name in "wxyz"))
    layout = context_maps.make_layout(tasks)
    plot = context_maps.plot_score_map(layout, np.arange(16.0), "return").axes[0]
    assert layout.is_projection and get_cell_value(plot, 0, 1) == np.mean([4, 5, 6, 7])
    plot = context_maps.plot_assignment(layout, make_portfolio(tasks, [0, 3, 3, 1] + [2] * 12)).axes[0]
    assert get_cell_value(plot, 0, 0) == 3


@pytest.mark.parametrize("axis_count", [2, 3, 5, 7, 13])
def test_point_set_panels_cover_every_listed_axis(axis_count):
    layout = context_maps.make_layout(mbtl.Tasks(np.random.default_rng(0).uniform(size=(50, axis_count))))
    assert {axis for panel in layout.panels for axis in panel.axes} == set(range(min(axis_count, 12)))
    assert len(layout.panels) <= 12 and layout.is_truncated == (axis_count > 12)


def test_point_set_is_scattered_without_unscored_tasks():
    tasks = mbtl.Tasks([[0, 3], [1, 1], [2, 0], [3, 2]])
    figure = context_maps.plot_score_map(
        context_maps.make_layout(tasks), np.array([4, np.nan, 6, 7]), "return"
    )
    (points,) = figure.axes[0].collections
    assert (points.get_offsets().tolist(), points.get_array().tolist()) == (
        [[0, 3], [2, 0], [3, 2]],
        [4, 6, 7],
    )


def test_profile_shows_mean_range_and_test_returns():
    tasks = make_grid("x=0:1:2", "y=0:2:3")
    layout = context_maps.make_layout(
        tasks, make_evaluation(tasks, [[0.5, 1], [3, 1]], [8, 9], [True, False])
    )
    plot = context_maps.plot_score_profiles(layout, np.array([1.0, 2, 6, 4, np.nan, 8]), "return").axes[0]
    ranges, interpolated, extrapolated = plot.collections
    assert plot.lines[0].get_xydata().tolist() == [[0, 3], [1, 6]]
    assert [segment[:, 1].tolist() for segment in ranges.get_segments()] == [[1, 6], [4, 8]]
    assert (interpolated.get_offsets().tolist(), extrapolated.get_offsets().tolist()) == (
        [[0.5, 8]],
        [[3, 9]],
    )


def test_equal_scores_have_one_color_in_all_panels():
    layout = context_maps.make_layout(make_grid(*(f"{name}=0:1:2" for name in "xyz")))
    plots = context_maps.plot_score_map(layout, np.full(8, 500.0), "return").axes[:-1]
    assert len(plots) == 2 and len({plot.collections[0].to_rgba(500.0) for plot in plots}) == 1


@pytest.mark.parametrize("axis_count", [1, 4])
def test_logarithmic_tick_labels_are_not_mathtext(axis_count):
    tasks = mbtl.grid(
        *(mbtl.Axis(f"x{index}", 0.01, 0.02 * 30**index, 2, log=True) for index in range(axis_count))
    )
    with matplotlib.rc_context(figures.STYLE):
        figure = context_maps.plot_sources(tasks, np.array([0, 1]))
        figure.draw_without_rendering()
    labels = [text.get_text() for plot in figure.axes for text in plot.xaxis.get_ticklabels(which="both")]
    assert "0.01" in labels and not any("$" in label for label in labels)


def test_images_with_similar_titles_get_separate_files(tmp_path):
    write_report(tmp_path, "title", [Image("run+1", b"a"), Image("run-1", b"b"), Image("Run 1", b"c")])
    contents = {path.name: path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert contents == {"run-1.png": b"a", "run-1-2.png": b"b", "Run-1-3.png": b"c"}
