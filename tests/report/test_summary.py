"""The summary table of a run or a study, and its views in a notebook."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import toy_envs

import mbtl_jax as mbtl
from mbtl_jax.report.progress import resolve_progress
from mbtl_jax.report.summary import format_summary, make_serving_table, make_summary_table
from mbtl_jax.runs.evaluation import Evaluation
from mbtl_jax.studies.portfolio import Pick

TASKS = mbtl.grid(mbtl.Axis("x", 0, 1, 3))
ROWS = np.array([[9.0, 5, 1], [2, 2, 2], [np.nan] * 3, [1, 4, 8]])
PORTFOLIO = mbtl.Portfolio(TASKS, [Pick(task, "m") for task in (0, 1, 1, 2)], ROWS, smoothed=False)


def get_summary_rows(portfolio):
    return dict(make_summary_table(portfolio).rows)


def make_run(portfolio, test=None, **settings):
    fields = portfolio.get_fields() | {"metadata": {"settings": settings}}
    return mbtl.Run(**fields, folder=Path("run"), context_scale_tasks=TASKS, identity="", test=test)


def test_summary_counts_only_serving_policies():
    rows = get_summary_rows(PORTFOLIO)
    assert (rows["Serving policies"], rows["Failed policies"], rows["Tasks served"]) == ("2", "1", "3 of 3")
    assert rows["Worst task"] == "5 on task 1 (x=0.5)"


def test_serving_table_uses_task_weights():
    table = make_serving_table(replace(PORTFOLIO, weights=np.array([3.0, 1, 0])))
    assert table.rows == [["1: task 0", "x=0", "2", "8"], ["4: task 2", "x=1", "1", "n/a"]]


@pytest.mark.parametrize("policy_count", [0, 1])
def test_summary_without_scores(policy_count):
    portfolio = mbtl.Portfolio(TASKS, [Pick(0, "m")] * policy_count, np.full((policy_count, 3), np.nan))
    assert get_summary_rows(portfolio)["Serving policies"] == "0"
    assert "No policy has a score" in portfolio._repr_html_()
    assert "value=nan" in repr(portfolio)


def test_summary_separates_interpolation_and_extrapolation():
    episode_returns = np.array([[10.0, 10], [20, 20], [3, 3]])
    test = Evaluation(TASKS, episode_returns, np.array([True, True, False]), np.array([True, True, False]), 0)
    table = make_summary_table(make_run(PORTFOLIO, test))
    means = {label: value.split()[0] for label, value in table.rows}
    assert means["Mean return, test contexts (3)"] == "11"
    assert (means["  interpolation (2)"], means["  extrapolation (1)"]) == ("15", "3")
    assert "On 1 test context(s)" in table.note


def test_summary_names_hidden_context_mode():
    assert "hidden" in get_summary_rows(make_run(PORTFOLIO, context_mode="hidden"))["Context"]
    assert "Context" not in get_summary_rows(make_run(PORTFOLIO))


def test_good_untrained_policy_does_not_hide_gain_of_other_policies():
    untrained = np.array([[0.0, 0, 0], [9, 5, 8], [np.nan] * 3, [0, 0, 0]])
    assert "Little was learned" not in format_summary(replace(PORTFOLIO, untrained=untrained))
    assert "Little was learned" in format_summary(replace(PORTFOLIO, untrained=ROWS))


def test_large_unequal_gains_on_few_tasks_are_not_noise():
    rows = np.array([[20.0, 93, 46]])
    portfolio = mbtl.Portfolio(TASKS, [Pick(1, "m")], rows, untrained=np.full((1, 3), 3.0))
    summary_rows = get_summary_rows(portfolio)
    assert (summary_rows["Mean return, untrained"], summary_rows["Mean return, validation episodes"]) == (
        "3",
        "53",
    )
    assert "Little was learned" not in format_summary(portfolio)


def test_held_out_interval_covers_true_value():
    rng, tasks, is_covered = np.random.default_rng(0), mbtl.Tasks(np.arange(20.0)[:, None]), []
    metadata = {"settings": {"episodes": 1, "held_out": 4}}
    for _ in range(300):
        rows, held_out = rng.normal(size=(2, 1, 20)) * [[[1]], [[0.5]]]
        text = format_summary(mbtl.Portfolio(tasks, [Pick(0, "m")], rows, held_out, metadata=metadata))
        is_covered.append(abs(held_out.mean()) <= float(text.partition("± ")[2].split()[0]))
    assert 0.9 <= np.mean(is_covered) <= 0.99


def test_html_view_escapes_user_text():
    tasks = mbtl.Tasks([[0], [1], [0]], ["<i>"], categories={"<i>": ["<u>", "a&b"]})
    html = make_run(replace(PORTFOLIO, tasks=tasks, ids=["<b>", "<s>", "c"]), method="<script>")._repr_html_()
    assert all(f"&lt;{tag}&gt;" in html for tag in ("i", "u", "b", "s", "script")) and "a&amp;b" in html
    assert set(re.findall(r"<([^/ >]+)", html)) == {"h4", "div", "table", "tr", "th", "td", "p"}


@pytest.fixture
def notebook_outputs(monkeypatch):
    """Simulate an IPython kernel. Return the list of the MIME bundles that it displays."""
    outputs = []

    def display_bundle(bundle, **_):
        outputs.append(bundle)
        return SimpleNamespace(update=display_bundle)

    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell, version_info=(9, 0))
    )
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display_bundle))
    return outputs


def test_notebook_progress_is_escaped_and_rate_limited(notebook_outputs):
    with resolve_progress(None) as progress:
        for step in range(101):
            progress("<b>", step / 100)
    assert len(notebook_outputs) < 20
    assert notebook_outputs[-1]["text/html"].endswith(
        'value="1.000" max="1"></progress> &lt;b&gt;: 100%</div>'
    )


def test_explicit_progress_callback_disables_notebook_progress(notebook_outputs):
    with resolve_progress(print) as progress:
        assert progress is print
    assert not notebook_outputs


def test_domain_randomization_run_with_test_contexts_in_notebook(notebook_outputs, tmp_path):
    test_tasks = mbtl.Tasks([[0.6], [2.5]], ["goal"])
    run = mbtl.run(
        toy_envs.suite,
        tmp_path,
        method="domain-randomization",
        test_tasks=test_tasks,
        budget=1,
        checked=False,
    )
    assert "100%" in notebook_outputs[-1]["text/plain"]
    for html in (run._repr_html_(), (tmp_path / "report.html").read_text("utf-8")):
        assert "<td>Domain randomization</td>" in html and "<td>1: domain-randomization</td>" in html
        assert "extrapolation (1)" in html and "generalist" not in html.lower()
