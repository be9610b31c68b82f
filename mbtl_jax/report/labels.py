"""Display names and descriptions of methods, policies, contexts and structure verdicts."""

from collections.abc import Mapping
from typing import Any

from mbtl_jax.report.document import format_number
from mbtl_jax.studies.portfolio import Pick, Portfolio
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.tasks.sources import Generalist, decode_source

ABLATIONS = ("m+random", "gp+random")
DOMAIN_RANDOMIZATION = "domain-randomization"
SELECTION_BIAS_WARNING = (
    "No episodes were held out: with noisy scores the value is a maximum over noise, and is optimistic."
)

# Method -> (label, colour). The colours are from the colour-blind-safe Okabe-Ito palette.
_METHOD_STYLES = {
    "independent": ("Independent", "#56B4E9"),
    "multitask": ("Multi-task", "#CC79A7"),
    "random": ("Random", "#999999"),
    "gp": ("GP-MBTL", "#0072B2"),
    "m": ("M-MBTL", "#009E73"),
    "mgp": ("M/GP-MBTL", "#D55E00"),
    "adaptive": ("Adaptive", "#E69F00"),
    "auto": ("Auto*", "#7B3294"),
    "generalist": ("Generalist", None),
    DOMAIN_RANDOMIZATION: ("Domain randomization", None),
    "oracle": ("Myopic Oracle", "#000000"),
    "m+random": ("M + random", None),
    "gp+random": ("GP + random", None),
}
_STRATEGY_DESCRIPTIONS = {
    "m": "Clustering: minimises the total distance from the tasks to their nearest source.",
    "gp": "GP: the largest predicted gain (before three rows exist: the centre, then the worst-served task).",
    "adaptive": "Adaptive: the highest score of the selector's network, given all previous rows.",
    "generalist": "Generalist: trained on all tasks.",
    DOMAIN_RANDOMIZATION: "Domain randomization: trained on all tasks, with no context input.",
    "random": "Sampled at random.",
    "you": "Selected by the user.",
}


def get_method_label(method: str) -> str:
    """Return the display name of `method`. A custom method keeps its name."""
    return _METHOD_STYLES.get(method, (method, None))[0]


def get_method_color(method: str) -> str | None:
    """Return the colour of `method`, or None to use Matplotlib's colour cycle."""
    return _METHOD_STYLES.get(method, (method, None))[1]


def is_domain_randomization(portfolio: Portfolio) -> bool:
    """Return True if the portfolio's all-task policies have no context input."""
    return portfolio.metadata.get("settings", {}).get("method") == DOMAIN_RANDOMIZATION


def get_strategy(portfolio: Portfolio, pick: Pick) -> str:
    """Return the strategy of `pick`. A study records domain randomization as a generalist."""
    return DOMAIN_RANDOMIZATION if is_domain_randomization(portfolio) else pick.strategy


def format_policy_name(portfolio: Portfolio, source: int) -> str:
    """Return "task ID" for a specialist, else the name of the all-task policy, such as "generalist-2"."""
    name = str(portfolio.get_task_id(source))
    if not isinstance(decode_source(source), Generalist):
        return f"task {name}"
    return name.replace("generalist", DOMAIN_RANDOMIZATION) if is_domain_randomization(portfolio) else name


def format_context(tasks: Tasks, source: int) -> str:
    """Return the context of the task at index `source` as "name=value ...", or "all tasks"."""
    if isinstance(decode_source(source), Generalist):
        return "all tasks"
    return " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in tasks.context(source).items()
    )


def format_criteria(verdict: Mapping[str, Any]) -> str:
    """Describe both Mountain criteria of `verdict`, the dictionary form of a `Verdict`."""
    uniformity, relation = ("uniform", "<") if verdict["even_quality"] else ("not uniform", ">=")
    quality_spread, transfer_spread = (
        format_number(verdict[f"{name}_spread"]) for name in ("quality", "transfer")
    )
    majority = "more than half" if verdict["falling_slopes"] else "not more than half"
    return (
        f"Policy quality is {uniformity} (spread {quality_spread} {relation} {transfer_spread} in transfer);"
        f" {sum(verdict['falling'])} of {sum(verdict['varying'])} axes fall away on both sides, {majority}."
    )


def format_verdict(verdict: Mapping[str, Any]) -> str:
    """Return the detected structure, followed by both criteria."""
    return f"{'Mountain' if verdict['mountain'] else 'not Mountain'}. {format_criteria(verdict)}"


def format_pick_reason(portfolio: Portfolio, pick: Pick) -> str:
    """Describe the rule that selected `pick`, and the criteria if structure detection ran."""
    strategy = get_strategy(portfolio, pick)
    rule = _STRATEGY_DESCRIPTIONS.get(strategy, f"Selected by {strategy}.")
    return rule if pick.verdict is None else f"{rule} {format_criteria(pick.verdict)}"
