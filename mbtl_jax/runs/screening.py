"""Evaluation under a plan: a few episodes screen each policy, and the rest go where the best is uncertain."""

import math
from functools import partial

import numpy as np

from mbtl_jax.portfolio import ceiling, episode_allocation
from mbtl_jax.portfolio.assignment import compute_best_policy_indices
from mbtl_jax.portfolio.episode_allocation import Scores
from mbtl_jax.portfolio.smoothing import smooth_returns
from mbtl_jax.runs.config import RunConfig
from mbtl_jax.runs.trainer import SuiteTrainer
from mbtl_jax.studies.study import Study
from mbtl_jax.tasks.sources import Source, encode_source
from mbtl_jax.training import devices


def get_screening_counts(config: RunConfig, covers_all_targets: bool) -> np.ndarray:
    """Return [N] the number of screening episodes on each target."""
    suite = config.suite
    return episode_allocation.allocate_screening_episodes(
        len(suite.tasks), suite.episodes, config.seed, covers_all_targets
    )


def load_screened_scores(config: RunConfig, study: Study) -> tuple[list[Source], Scores]:
    """Return the told sources, and their scores and episode counts before any final evaluation."""
    sources = list(study.state.get_events_by_status("told"))
    stored_rows = [study.load_rows(source) for source in sources]
    rows = np.reshape(
        [each.get("screened", each["returns"]) for each in stored_rows], (-1, len(config.suite.tasks))
    )
    complete_counts, sampled_counts = get_screening_counts(config, True), get_screening_counts(config, False)
    covers_all_targets = np.isfinite(rows[:, sampled_counts == 0]).any(axis=1, keepdims=True)
    return sources, Scores(rows, np.where(covers_all_targets, complete_counts[None], sampled_counts[None]))


def confirm_ceiling(
    config: RunConfig, trainer: SuiteTrainer, sources: list[Source], scores: Scores, highest_score: float
) -> bool:
    """Return whether the policies that would serve now reach `highest_score` on new episodes."""
    suite, tasks = config.suite, config.suite.tasks
    estimates = smooth_returns(tasks.neighbours, *scores).mean
    codes = list(map(encode_source, sources))
    best_indices = compute_best_policy_indices(estimates, codes, tasks.scale_contexts(tasks.contexts))[-1]
    policies = {index: trainer.load_policy(sources[index]) for index in set(best_indices) - {-1}}
    # No draw is shared with another test or with the final evaluation.
    first_draw = episode_allocation.PASS_COUNT + 1 + len(sources) * ceiling.TEST_EPISODES

    def evaluate_targets(counts: np.ndarray, draw: int) -> np.ndarray:
        means = np.full(len(tasks), np.nan)
        episode_mask = np.arange(suite.episodes + suite.held_out)[None] < counts[:, None]
        for index, policy in policies.items():
            served_mask = best_indices == index
            policy_mask = episode_mask & served_mask[:, None]
            rows = trainer.evaluate_episodes(sources[index], policy, policy_mask, first_draw + draw)
            means[served_mask] = rows[0, served_mask]
        return means

    return ceiling.confirm_ceiling(
        highest_score,
        config.target_weights,
        evaluate_targets,
        episodes_per_draw=suite.episodes,
        test_count=suite.budget,
        rng=np.random.default_rng([config.seed, len(sources)]),
    )


def run_final_evaluation(config: RunConfig, study: Study, trainer: SuiteTrainer) -> None:
    """Spend the remaining validation episodes, then score the serving policies on held-out episodes."""
    suite, (sources, scores) = config.suite, load_screened_scores(config, study)
    policies = [trainer.load_policy(source) for source in sources]
    episode_indices, episodes_per_pass = (
        np.arange(suite.episodes + suite.held_out),
        math.ceil(suite.episodes / 2),
    )

    def evaluate_entries(entry_mask: np.ndarray, episode_mask: np.ndarray, draw: int) -> np.ndarray:
        """Return [k, groups, N] the scores at `entry_mask` [k, N] on the episodes in `episode_mask`."""
        jobs = [
            partial(
                trainer.evaluate_episodes, source, policy, target_mask[:, None] & episode_mask[None], draw
            )
            for source, policy, target_mask in zip(sources, policies, entry_mask, strict=True)
        ]
        return np.array(devices.run_parallel(jobs))

    scores = episode_allocation.allocate_episodes(
        suite.tasks.neighbours,
        scores,
        config.target_weights,
        lambda entry_mask, draw: evaluate_entries(entry_mask, episode_indices < episodes_per_pass, draw + 1)[
            :, 0
        ],
        episodes_per_pass,
        study.state.used_budget * len(suite.tasks) * suite.episodes,
    )
    final_rows = {}
    for source, returns, counts in zip(sources, *scores, strict=True):
        final_rows[source] = study.load_rows(source) | {"returns": returns, "episodes": counts}
        final_rows[source].pop("held_out", None)
    if suite.held_out:
        # The value is reported after every round, so each policy is scored wherever it has ever served.
        best_indices = study.build_portfolio(final_rows).best_policy_indices
        round_indices = map(list(study.state.completed).index, sources)
        served_mask = np.array([(best_indices == index).any(axis=0) for index in round_indices])
        held_out = evaluate_entries(served_mask, episode_indices >= suite.episodes, draw=0)[:, 1]
        for source, row in zip(sources, held_out, strict=True):
            final_rows[source]["held_out"] = row
    study.record_final_rows(final_rows)
