"""The comparison protocol: every method runs on the same trials of the same matrices."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from mbtl_jax.comparison import baselines
from mbtl_jax.comparison.plan_replay import replay_auto
from mbtl_jax.comparison.results import Comparison
from mbtl_jax.comparison.selector_trials import TrialSettings, make_precompile_jobs, run_selector_trials
from mbtl_jax.comparison.summaries import MethodSample, summarise_method
from mbtl_jax.comparison.trials import (
    ScaledReturns,
    TrialResults,
    add_seed_axis,
)
from mbtl_jax.errors import InputError, check_seed, make_unknown_name_error
from mbtl_jax.io.progress import make_progress_counter
from mbtl_jax.matrices.files import count_stages
from mbtl_jax.selection.base import Selector, check_budget, make_source_mask
from mbtl_jax.selection.history import sort_by_context
from mbtl_jax.selection.registry import SELECTORS
from mbtl_jax.tasks.contexts import compute_grid_steps
from mbtl_jax.tasks.sets import Tasks
from mbtl_jax.training import devices

DEFAULT_METHODS = ("independent", "multitask", "random", "gp", "m", "mgp", "adaptive", "auto", "oracle")
BASELINES = ("independent", "multitask", "random", "auto", "oracle")
_REQUIRED_DATA = {
    "multitask": "the returns of a multi-task policy",
    "auto": "generalists for this budget, which `mbtl matrix --auto` trains",
}
METHODS = tuple(dict.fromkeys((*DEFAULT_METHODS, *SELECTORS)))
# Distances from the oracle's value: the paper's, and 0.001 for saturated returns.
DEFAULT_GAPS = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.05,
    0.1,
)
MAX_TRIALS = 10_000


def compare_matrix(
    returns: ArrayLike,
    tasks: Tasks | ArrayLike,
    *,
    budget: int,
    methods: Sequence[str | Selector] | None = None,
    trials: int | None = 100,
    seed: int = 0,
    held_out: ArrayLike | None = None,
    multitask: ArrayLike | None = None,
    multitask_held_out: ArrayLike | None = None,
    generalists: ArrayLike | None = None,
    generalists_held_out: ArrayLike | None = None,
    sources: ArrayLike | None = None,
    minimise: bool = False,
    gaps: Sequence[float] = DEFAULT_GAPS,
    progress: Callable[[float], None] | None = None,
) -> Comparison:
    """Compare selectors and baselines on the transfer matrices of one benchmark.

    Args:
        returns: [seeds, N, N] or [N, N], source by target. A non-finite return counts as the worst.
        tasks: The N tasks, or their contexts [N, d].
        budget: The number of training runs of each method.
        methods: Names in `METHODS`, or selectors. By default, those of `DEFAULT_METHODS` that have data.
        trials: The number of trials. Each samples every row from one of the seeds and breaks ties at random.
            With None, the trials are the seeds' unmixed matrices and ties are broken as in a run.
        seed: Seeds the trials and the selectors.
        held_out: The returns on held-out episodes, in the shape of `returns`.
        multitask: [seeds, N] the returns of a multi-task policy, for the method "multitask".
        multitask_held_out: [seeds, N] its returns on held-out episodes.
        generalists: [seeds, stages, N] the `generalists` of a `Matrix`, for the method "auto".
        generalists_held_out: [seeds, stages, N] their returns on held-out episodes.
        sources: [N] bool: the tasks that may be picked. All by default.
        minimise: Whether the returns are costs.
        gaps: For each gap, the rounds are counted until the value is that close to the oracle's.
        progress: Called with the fraction of the work that is done.

    Returns:
        The results of each method, on the scale that maps the range of `returns` to [0, 1].

    >>> x = np.arange(20.0)
    >>> result = compare_matrix(-abs(x[:, None] - x[None]), x[:, None], budget=1, methods=["oracle"])
    >>> round(result.methods["oracle"].mean, 3)
    0.737
    """
    tasks = tasks if isinstance(tasks, Tasks) else Tasks(tasks)
    task_count = len(tasks)
    allowed = check_sources(sources, budget, task_count)
    check_trials(trials)
    check_seed(seed)
    if not all(0 <= gap <= 1 for gap in gaps):
        raise InputError(f"a gap is a fraction of the returns' range, from 0 to 1, not {list(gaps)}")
    resolved = resolve_methods(methods, unavailable=list_unavailable_methods(multitask, generalists))
    selectors = {name: method for name, method in resolved.items() if isinstance(method, Selector)}
    advance_progress = make_progress_counter(
        lambda _, done: progress(done) if progress else None, "", len(selectors) + 1
    )

    def prepare_returns(name: str, values: ArrayLike | None, *shape: int) -> np.ndarray | None:
        """Return `values` as [seeds, *shape], negated if they are costs."""
        if values is None:
            return None
        array = add_seed_axis(name, values, shape)
        return np.negative(array, dtype=np.promote_types(array.dtype, np.float32)) if minimise else array

    # Random draws are assigned in context order, so that they do not depend on the order of the tasks.
    steps = compute_grid_steps(tasks.coordinates)
    order = np.asarray(sort_by_context(steps))
    seed_returns = prepare_returns("returns", returns, task_count, task_count)
    assert seed_returns is not None
    matrices = ScaledReturns(
        seed_returns,
        prepare_returns("held_out", held_out, task_count, task_count),
        tasks,
        order[allowed[order]],
    )
    rng, seed_count = np.random.default_rng(seed), matrices.seed_count
    unmixed_trials = np.repeat(np.arange(seed_count)[:, None], task_count, axis=1)
    sampled_trials = (
        unmixed_trials
        if trials is None
        else rng.integers(seed_count, size=(trials, task_count))[:, np.argsort(order)]
    )
    # Trials that mix the seeds are followed by the seeds' unmixed matrices, which give the intervals.
    are_seeds_mixed = trials is not None and seed_count > 1

    def make_sample(results: TrialResults) -> MethodSample:
        return (
            MethodSample(*results.split(len(sampled_trials), seed_count))
            if are_seeds_mixed
            else MethodSample.from_unmixed_trials(results, seed_count)
        )

    def evaluate_baselines() -> dict[str, MethodSample]:
        baseline_trials = (
            np.concatenate([sampled_trials, unmixed_trials]) if are_seeds_mixed else unmixed_trials
        )
        samples = {
            "independent": make_sample(baselines.evaluate_independent(matrices, baseline_trials)),
            "random": make_sample(baselines.evaluate_random(matrices, baseline_trials, budget, rng)),
            "oracle": make_sample(
                baselines.evaluate_oracle(
                    matrices, baseline_trials, budget, selection_trial_count=len(sampled_trials)
                )
            ),
        }
        if (multitask_returns := prepare_returns("multitask", multitask, task_count)) is not None:
            held_out_returns = prepare_returns("multitask_held_out", multitask_held_out, task_count)
            results = baselines.evaluate_multitask(matrices, multitask_returns, held_out_returns)
            samples["multitask"] = replace(
                MethodSample.from_unmixed_trials(results, len(multitask_returns)), paired=False
            )
        advance_progress(1)
        return samples

    selector_trials = (
        np.concatenate(
            [sampled_trials, unmixed_trials.repeat(count_trials_per_seed(len(sampled_trials), seed_count), 0)]
        )
        if are_seeds_mixed
        else sampled_trials
    )
    adaptive = SELECTORS["adaptive"]

    settings = TrialSettings(steps, allowed, int(budget), seed, random_ties=trials is not None)

    @cache
    def run_selector(selector: Selector) -> TrialResults:
        return run_selector_trials(selector, settings, matrices, selector_trials, advance_progress)

    def evaluate_other_selectors() -> dict[str, MethodSample]:
        return {
            name: make_sample(run_selector(selector))
            for name, selector in selectors.items()
            if selector is not adaptive
        }

    def evaluate_adaptive_and_auto() -> dict[str, MethodSample]:
        samples = {
            name: make_sample(run_selector(selector))
            for name, selector in selectors.items()
            if selector is adaptive
        }
        if resolved.get("auto") == "auto":
            shape = count_stages(generalists), task_count
            stages = prepare_returns("generalists", generalists, *shape)
            held_out_returns = prepare_returns("generalists_held_out", generalists_held_out, *shape)
            picks = run_selector(adaptive).picks
            assert stages is not None and picks is not None
            samples["auto"] = make_sample(
                replay_auto(matrices, tasks.neighbours, selector_trials, picks, stages, held_out_returns)
            )
        return samples

    # In parallel, since tracing and NumPy each use one core.
    jobs = [evaluate_baselines, evaluate_other_selectors, evaluate_adaptive_and_auto]
    references, *others = devices.run_parallel(jobs, len(jobs) if devices.can_overlap_jobs() else None)
    advance_progress(1)
    samples = references | others[0] | others[1]
    sign, diagonal = -1 if minimise else 1, matrices.mean_diagonal
    return Comparison(
        methods={
            name: summarise_method(name, selectors.get(name), samples[name], references, gaps)
            for name in resolved
        },
        budget=budget,
        trials=len(sampled_trials),
        seeds=seed_count,
        task_count=task_count,
        low=sign * matrices.low,
        high=sign * matrices.high,
        gap=references["oracle"].mean - references["random"].mean,
        failed=matrices.failed,
        missing=matrices.missing,
        source_count=len(matrices.sources),
        mean_diagonal=None if diagonal is None else sign * diagonal,
    )


def precompile_selectors(
    tasks: Tasks, seed_count: int, budget: int, methods: Sequence[str], trials: int
) -> list[Future[None]]:
    """Start compiling, in the background, what `compare_matrix` will run on a future matrix.

    Args:
        tasks: The tasks of the matrix.
        seed_count: Its number of training seeds.
        budget: The budget of the comparison.
        methods: The names of its methods.
        trials: Its number of trials.

    Returns:
        A future for each compilation.
    """
    selectors = [
        method for method in resolve_methods(methods, unavailable=()).values() if isinstance(method, Selector)
    ]
    trial_count = trials + (seed_count * count_trials_per_seed(trials, seed_count) if seed_count > 1 else 0)
    steps, allowed = compute_grid_steps(tasks.coordinates), make_source_mask(None, len(tasks))
    settings = TrialSettings(steps, allowed, budget, seed=0, random_ties=True)
    return devices.submit_background_jobs(*make_precompile_jobs(selectors, settings, seed_count, trial_count))


def count_trials_per_seed(trials: int, seed_count: int) -> int:
    """Return how often a selector runs on each seed's unmixed matrix, to average over tie-breaking."""
    return max(trials // (3 * seed_count), 1)


def check_sources(sources: ArrayLike | None, budget: int, task_count: int) -> np.ndarray:
    """Return the [task_count] mask of `sources`, or raise `InputError` if it allows fewer than `budget`."""
    check_budget(budget, task_count)
    allowed = make_source_mask(sources, task_count)
    if budget > allowed.sum():
        raise InputError(f"a budget of {budget} is more than the {allowed.sum()} sources that can be picked")
    return allowed


def check_trials(trials: int | None) -> None:
    """Raise `InputError` unless `trials` is None or from 1 to `MAX_TRIALS`."""
    if trials is not None and not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"trials must be from 1 to {MAX_TRIALS:,}, not {trials}")


def list_unavailable_methods(multitask: object, generalists: object) -> list[str]:
    """Return the names of the methods whose returns, `multitask` or `generalists`, are None."""
    return [name for name, rows in (("multitask", multitask), ("auto", generalists)) if rows is None]


def resolve_methods(
    methods: Sequence[str | Selector] | None, *, unavailable: Collection[str]
) -> dict[str, str | Selector]:
    """Validate a list of methods and look up the selectors among them.

    Args:
        methods: Names or selectors. None stands for the available ones of `DEFAULT_METHODS`.
        unavailable: The names of the methods that lack data.

    Returns:
        By name, a selector or, for a baseline, the name itself.
    """
    if methods is None:
        methods = [name for name in DEFAULT_METHODS if name not in unavailable]
    if isinstance(methods, str) or not methods:
        raise InputError(f"methods must be a list of names or selectors, not {methods!r}")
    resolved: dict[str, str | Selector] = {}
    for method in methods:
        name = method.name if isinstance(method, Selector) else method
        if name in resolved:
            raise InputError(f"method {name!r} is listed twice")
        if isinstance(method, str) and method not in METHODS:
            raise make_unknown_name_error("method", method, METHODS)
        if isinstance(method, str) and method in unavailable:
            raise InputError(f"method {method!r} needs {_REQUIRED_DATA[method]}, and there are none")
        resolved[name] = SELECTORS[method] if isinstance(method, str) and method not in BASELINES else method
    return resolved
