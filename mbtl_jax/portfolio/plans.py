"""Plans: rules that split a budget between specialists, each trained on one task, and a generalist.

A plan is a pure function of the rows so far, so a live run and a replay on a matrix share it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mbtl_jax.portfolio.ceiling import ERROR_RATE, MAX_MISS_RATE, find_ceiling
from mbtl_jax.portfolio.gains import estimate_gains

MAX_STAGE_COUNT = 12
MIN_SPLIT_BUDGET = 3  # one specialist and two generalist stages, which the estimates of the gains need


class PlanInputs(NamedTuple):
    """The k policies so far, in training order, and the limits on the next ones. Higher scores are better."""

    rows: np.ndarray  # [k, N]; NaN where not scored
    runs: np.ndarray  # [k] the training steps of each policy, in units of one specialist's
    generalist_mask: np.ndarray  # [k] bool
    weights: np.ndarray  # [N]
    sample_weights: np.ndarray  # [N] 0 outside the targets on which every policy was scored
    stage_runs: int  # of the generalist
    batch: int  # the specialists in a stage
    free_task_count: int  # the tasks on which a specialist can still be trained
    generalist_error: str = ""  # why no generalist can be trained
    min_gain: float | None = None
    untrained_score: float = np.nan  # the mean score before training, if known
    confirm_ceiling: Callable[[float], bool] = lambda _: False  # tests a candidate score on new episodes


class PlanStep(NamedTuple):
    """What to train in the next round. The plan ends if that is nothing."""

    reason: str
    specialist_count: int = 0
    generalist_runs: int = 0


@dataclass(frozen=True)
class Plan:
    """A method of `run` that can train generalists."""

    name: str
    select_step: Callable[[PlanInputs, int], PlanStep]  # from the policies so far and the budget
    trains_specialists: bool  # If so, policies are screened, and the other episodes are allocated.
    generalist_observes_context: bool = True
    selector_name: str = "adaptive"  # picks the specialists


_BUDGET_SPENT = PlanStep("The budget is spent.")


def compute_stage_runs(budget: int) -> int:
    """Return the training steps of one stage of the plan `auto`, in units of one specialist's."""
    return math.ceil(budget / MAX_STAGE_COUNT)


def select_auto_step(inputs: PlanInputs, budget: int) -> PlanStep:
    """Give the next stage to the kind of policy with the larger estimated gain in value per run."""
    if (remaining_runs := budget - int(inputs.runs.sum())) <= 0:
        return _BUDGET_SPENT
    ceiling = find_ceiling(inputs.rows, inputs.weights, inputs.untrained_score)
    if ceiling is not None and inputs.confirm_ceiling(ceiling):
        finding = f"The tasks are served at {ceiling:.5g}, where several policies tie and none goes higher"
        bound = f"With {1 - ERROR_RATE:.0%} confidence, under {MAX_MISS_RATE:.0%} of new episodes miss it"
        return _make_stop_step(f"{finding}. {bound}", remaining_runs)

    # The next stage of each kind; 0 if that kind cannot be trained.
    specialist_count = min(inputs.batch, inputs.free_task_count, remaining_runs)
    generalist_runs = 0 if inputs.generalist_error else min(inputs.stage_runs, remaining_runs)
    if not (specialist_count or generalist_runs):
        return _make_stop_step(f"No allowed task is free, and {inputs.generalist_error}", remaining_runs)
    has_choice, mask = specialist_count and generalist_runs, inputs.generalist_mask
    needs_specialists, needs_generalist = mask.all(), mask.sum() < 2
    if has_choice and budget < MIN_SPLIT_BUDGET:
        return PlanStep("Specialists get the budget, because it is too small to split.", specialist_count)
    if has_choice and (needs_specialists or needs_generalist):
        max_count = max(remaining_runs - 2 * generalist_runs, 1) if needs_specialists else 0
        specialist_count = min(specialist_count, max_count)
        generalist_runs = min(generalist_runs, remaining_runs - specialist_count) if needs_generalist else 0
        reason = "One stage of specialists and two of the generalist come first."
        return PlanStep(reason, specialist_count, generalist_runs)

    gains = estimate_gains(inputs.rows, inputs.runs, mask, inputs.sample_weights, remaining_runs)
    if not has_choice:
        is_generalist, cause = not specialist_count, inputs.generalist_error or "no allowed task is free"
    elif gains.generalist == gains.specialist:
        is_generalist, cause = gains.generalist_margin >= 0, "the gains are equal and this kind scores higher"
    else:
        is_generalist = gains.generalist > gains.specialist
        cause = f"the estimated gain per run is {max(gains[:2]):.3g}, against {min(gains[:2]):.3g}"
    gain = gains.generalist if is_generalist else gains.specialist
    if inputs.min_gain is not None and gain < inputs.min_gain:
        return _make_stop_step(f"The estimated gain per run, {gain:.3g}, is below min_gain", remaining_runs)
    if is_generalist:
        return PlanStep(f"The generalist continues, because {cause}.", 0, generalist_runs)
    return PlanStep(f"Specialists continue, because {cause}.", specialist_count)


def select_generalist_step(inputs: PlanInputs, budget: int) -> PlanStep:
    """Give all of `budget` to one generalist."""
    if inputs.generalist_error:
        return PlanStep(f"There is no policy, because {inputs.generalist_error}.")
    if (runs := budget - int(inputs.runs.sum())) <= 0:
        return _BUDGET_SPENT
    return PlanStep(f"One policy trains on all tasks for the steps of {runs} run(s).", 0, runs)


PLANS = {
    plan.name: plan
    for plan in (
        Plan("auto", select_auto_step, trains_specialists=True),
        Plan("multitask", select_generalist_step, trains_specialists=False),
        Plan(
            "domain-randomization",
            select_generalist_step,
            trains_specialists=False,
            generalist_observes_context=False,
        ),
    )
}


def has_contextual_generalist(method_name: str) -> bool:
    """Return whether a generalist in a run of the method `method_name` has the context as an input."""
    return method_name not in PLANS or PLANS[method_name].generalist_observes_context


def _make_stop_step(cause: str, remaining_runs: int) -> PlanStep:
    return PlanStep(f"{cause}, so the other {remaining_runs} run(s) are not spent.")
