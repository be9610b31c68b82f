"""The summary of a run or a study: short tables for the terminal, the report and notebooks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mbtl_jax.arrays import compute_weighted_row_means
from mbtl_jax.intervals import estimate_mean
from mbtl_jax.portfolio.assignment import gather_assigned_entries
from mbtl_jax.report import labels
from mbtl_jax.report.document import Table, format_number, render_html_fragment
from mbtl_jax.runs.evaluation import Evaluation
from mbtl_jax.studies.portfolio import Portfolio

MIN_RELATIVE_GAIN = 0.05  # fraction of the score range; a smaller gain over untrained policies is reported
WORST_TASK_COUNT = 5


def format_summary(portfolio: Portfolio) -> str:
    """Return the summary table as plain text."""
    return make_summary_table(portfolio).to_text()


def format_html_summary(portfolio: Portfolio) -> str:
    """Return the summary and the serving policies as an HTML fragment, for a notebook."""
    tables = [make_summary_table(portfolio), make_serving_table(portfolio)]
    return render_html_fragment([table for table in tables if table.rows])


def make_summary_table(portfolio: Portfolio) -> Table:
    """Return a two-column table of the main results, with any warnings as its note."""
    rows = list(_iterate_setup_rows(portfolio))
    if portfolio.failed.all():
        return Table("Summary", ["", ""], rows, "No policy has a score yet.")
    rows += [*_iterate_value_rows(portfolio), *_iterate_test_rows(portfolio)]
    for task_id, context, score in make_worst_task_table(portfolio).rows[:1]:
        rows.append(("Worst task", f"{score} on task {task_id} ({context})"))
    return Table("Summary", ["", ""], rows, " ".join(_iterate_warnings(portfolio)))


def make_serving_table(portfolio: Portfolio) -> Table:
    """Return one row per policy that serves a task, with its task count and its mean score on those tasks."""
    rows = []
    for index in list_serving_policies(portfolio):
        source, task_mask = portfolio.picks[index].task, portfolio.best_policy_indices[-1] == index
        scores = get_reported_scores(portfolio)[None, task_mask].astype(np.float64)
        weights = None if portfolio.weights is None else portfolio.weights[task_mask]
        rows.append(
            [
                f"{index + 1}: {labels.format_policy_name(portfolio, source)}",
                labels.format_context(portfolio.tasks, source),
                str(task_mask.sum()),
                format_number(compute_weighted_row_means(scores, weights)[0]),
            ]
        )
    header = ["Policy", "Trained on", "Tasks served", f"Mean {get_score_label(portfolio)}"]
    return Table("Serving policies", header, rows)


def make_worst_task_table(portfolio: Portfolio) -> Table:
    """Return the `WORST_TASK_COUNT` tasks with the worst scores, among those with a positive weight."""
    scores = get_reported_scores(portfolio)
    has_weight = True if portfolio.weights is None else portfolio.weights > 0
    candidates = np.flatnonzero(np.isfinite(scores) & has_weight)
    order = np.argsort(-scores[candidates] if portfolio.minimise else scores[candidates], kind="stable")
    rows = [
        [
            str(portfolio.get_task_id(task)),
            labels.format_context(portfolio.tasks, task),
            format_number(scores[task]),
        ]
        for task in candidates[order[:WORST_TASK_COUNT]]
    ]
    return Table("Worst tasks", ["Task", "Context", get_score_label(portfolio).capitalize()], rows)


def list_serving_policies(portfolio: Portfolio) -> list[int]:
    """Return the indices into `portfolio.picks` of the policies that serve at least one task."""
    return [int(index) for index in np.unique(portfolio.best_policy_indices[-1:]) if index >= 0]


def get_reported_scores(portfolio: Portfolio) -> np.ndarray:
    """Return [N] each task's score under its serving policy, on held-out episodes if there are any."""
    return portfolio.get_served_scores(held_out=portfolio.held_out is not None)[-1]


def get_score_label(portfolio: Portfolio) -> str:
    """Return the name of the quantity in `get_reported_scores`, such as "held-out return"."""
    return "held-out " * (portfolio.held_out is not None) + ("cost" if portfolio.minimise else "return")


def get_test_evaluation(portfolio: Portfolio) -> Evaluation | None:
    """Return the evaluation on test contexts. Only a `Run` can have one."""
    return getattr(portfolio, "test", None)


def is_context_hidden(portfolio: Portfolio) -> bool:
    """Return True for a `Run` whose controller does not observe the context."""
    return getattr(portfolio, "context_mode", None) == "hidden"


def _iterate_setup_rows(portfolio: Portfolio) -> Iterator[tuple[str, str]]:
    if method := portfolio.metadata.get("settings", {}).get("method"):
        yield "Method", labels.get_method_label(method).rstrip("*")
    if labels.is_domain_randomization(portfolio):
        yield "Context", "not an input of the policy"
    elif is_context_hidden(portfolio):
        yield "Context", "hidden, estimated from observations and actions"
    served_count, task_count = int((portfolio.assignment >= 0).sum()), len(portfolio.tasks)
    yield "Tasks served", f"{served_count} of {task_count}"
    yield "Serving policies", str(len(list_serving_policies(portfolio)))
    if failed_count := int(portfolio.failed.sum()):
        yield "Failed policies", str(failed_count)


def _iterate_value_rows(portfolio: Portfolio) -> Iterator[tuple[str, str]]:
    label = "Mean cost" if portfolio.minimise else "Mean return"
    untrained_scores = _get_untrained_scores(portfolio)
    if sample_size := int(np.isfinite(untrained_scores).sum()):
        sample = f" ({sample_size} sampled tasks)" * (sample_size < len(portfolio.tasks))
        yield f"{label}, untrained{sample}", format_number(np.nanmean(untrained_scores))
    yield f"{label}, validation episodes", format_number(portfolio.values()[-1])
    if portfolio.held_out is not None:
        value = portfolio.values(held_out=True)[-1]
        yield f"{label}, held-out episodes", _format_estimate(value, _estimate_held_out_ci95(portfolio))


def _iterate_test_rows(portfolio: Portfolio) -> Iterator[tuple[str, str]]:
    if (test := get_test_evaluation(portfolio)) is None:
        return
    yield f"Mean return, test contexts ({len(test.tasks)})", _format_estimate(test.mean, test.ci95)
    for name, subset in {"interpolation": test.interpolation, "extrapolation": test.extrapolation}.items():
        if subset is not None:
            yield f"  {name} ({subset.task_count})", _format_estimate(subset.mean, subset.ci95)


def _iterate_warnings(portfolio: Portfolio) -> Iterator[str]:
    if is_context_hidden(portfolio) and not labels.is_domain_randomization(portfolio):
        yield (
            "Only the scores on test contexts use the estimated context. The others use the true context;"
            " `mbtl evaluate` scores the deployed controller."
        )
    if portfolio.held_out is None:
        yield labels.SELECTION_BIAS_WARNING
    if task_count := int(portfolio.non_finite_mask.sum()):
        yield f"On {task_count} task(s) a held-out episode is non-finite, which counts as the worst score."
    if (test := get_test_evaluation(portfolio)) and (task_count := int(np.sum(~test.is_finite))):
        yield f"On {task_count} test context(s) an episode is non-finite, which counts as the lowest return."
    if _is_gain_negligible(portfolio):
        yield "Little was learned: check the learning curves, the reward and the learning rate."


def _format_estimate(mean: float, ci95: float | None) -> str:
    return format_number(mean) + ("" if ci95 is None else f" ± {ci95:.2g} (95%)")


def _estimate_held_out_ci95(portfolio: Portfolio) -> float | None:
    """Return the half-width of the 95% interval, over episodes, of the held-out value of fixed policies.

    The variance of a task's held-out score minus its validation score is the sum of both variances. With v
    validation and h held-out episodes, the fraction v / (v + h) of it belongs to the held-out score.
    """
    differences = portfolio.get_served_scores(held_out=True)[-1] - portfolio.get_served_scores()[-1]
    differences = differences.astype(np.float64)
    weights = np.where(np.isfinite(differences), 1 if portfolio.weights is None else portfolio.weights, 0)
    if (task_count := np.count_nonzero(weights)) < 2:
        return None
    settings = portfolio.metadata.get("settings", {})
    variance_fraction: Any = 1
    if "episodes" in settings:
        episode_counts = settings["episodes"]
        if portfolio.episodes is not None:
            episode_counts = gather_assigned_entries(portfolio.episodes, portfolio.best_policy_indices)[-1]
        variance_fraction = episode_counts / (episode_counts + settings["held_out"])
    standard_error = np.sqrt(np.nansum(variance_fraction * (weights * differences) ** 2)) / weights.sum()
    return float(stdtrit(task_count - 1, 0.975) * standard_error)


def _get_untrained_scores(portfolio: Portfolio) -> np.ndarray:
    """Return [N] the score of each task's serving policy before training; NaN where either score is missing.

    Comparing a policy with itself keeps the maximum over several policies from counting as learning.
    """
    if portfolio.untrained is None:
        return np.full(len(portfolio.tasks), np.nan)
    scores = gather_assigned_entries(portfolio.untrained, portfolio.best_policy_indices)[-1]
    return np.where(np.isfinite(scores) & np.isfinite(portfolio.get_served_scores()[-1]), scores, np.nan)


def _is_gain_negligible(portfolio: Portfolio) -> bool:
    """Return True if the mean gain from training is within its interval or below `MIN_RELATIVE_GAIN`."""
    untrained_scores = _get_untrained_scores(portfolio)
    if portfolio.untrained is None or not (task_mask := np.isfinite(untrained_scores)).any():
        return False
    gains = (portfolio.get_served_scores()[-1] - untrained_scores)[task_mask]
    all_scores = np.ma.masked_invalid([portfolio.rows[:, task_mask], portfolio.untrained[:, task_mask]])
    gain, min_gain = estimate_mean(gains), MIN_RELATIVE_GAIN * np.ptp(all_scores.compressed())
    # A wide interval over a few tasks is no evidence of noise if every task's gain is large.
    return bool(gains.min() <= min_gain and gain.mean <= max(gain.ci95 or 0, min_gain))
