"""Construction of a suite's transfer matrix: train every task and seed, and cross-evaluate the policies.

Each finished chunk of policies is saved as a part file in `FILE.npz.parts`, so an interrupted build resumes.
With S seeds and N tasks, the policies have these indices, which the part files store:

    seed * N + task                the specialists
    S * N + seed                   the multi-task policies
    S * (N + 1 + stage) + seed     the generalist's stages, for the plan `auto`
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mbtl_jax.errors import InputError
from mbtl_jax.io import hosts, storage
from mbtl_jax.io.progress import ProgressCallback, ignore_progress, make_progress_counter
from mbtl_jax.matrices.files import Matrix, count_stages, list_stage_runs, load_matrix, save_matrix
from mbtl_jax.portfolio.plans import MIN_SPLIT_BUDGET
from mbtl_jax.selection.base import check_budget
from mbtl_jax.suites import Suite
from mbtl_jax.suites.experiment import Experiment
from mbtl_jax.suites.settings import resolve_stored_settings
from mbtl_jax.training import batches, devices, programs

MAX_ENTRIES = 500_000_000  # seeds x N x N: 4 GB with the held-out copy
_MANIFEST_NAME = "matrix.json"


class _Part(NamedTuple):
    """The evaluated rows of some policies."""

    policy_indices: np.ndarray  # [P]
    rows: np.ndarray  # [P, groups, N]; the groups are the validation episodes and any held-out episodes
    kernel_names: list[str]  # the fused kernels that were used


@hosts.enable_distributed_io()
def build_matrix(
    suite: Suite,
    path: Path,
    *,
    seed: int = 0,
    multitask: bool = True,
    generalists: bool = False,
    extend: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Matrix:
    """Load the matrix in `path`, or train and evaluate its missing policies and then write it there.

    Args:
        suite: The environment, tasks and settings. They must match those of any work stored at `path`.
        path: The matrix file.
        seed: The root seed of training and evaluation.
        multitask: Whether to train a multi-task policy per training seed.
        generalists: Whether to train the generalists of the plan `auto`, which requires a budget of at least
            3. They are added to a stored matrix that lacks them.
        extend: Whether a stored matrix may be extended to `suite.seeds` seeds.
        progress: Receives a description of the stage and the completed fraction.

    Returns:
        The complete matrix.
    """
    task_count = len(suite.tasks)
    check_budget(suite.budget, task_count)
    if suite.seeds * task_count**2 > MAX_ENTRIES:
        shape = [suite.seeds, task_count, task_count]
        raise InputError(f"a matrix of shape {shape} exceeds the limit of {MAX_ENTRIES:,} entries")
    stored = load_matrix(path) if storage.path_exists(path) else None
    suite, settings = resolve_stored_settings(suite, stored.made if stored else read_matrix_metadata(path))
    settings |= {"seed": seed, "multitask": multitask}
    generalists &= suite.budget >= MIN_SPLIT_BUDGET
    seed_count, parts_directory = suite.seeds, _get_parts_directory(path)
    if stored:
        stored_seed_count = len(stored.returns)
        expected = settings | {"seeds": min(stored_seed_count, seed_count)} if extend else settings
        storage.check_settings_match(path, stored.made.get("settings", {}), expected)
        _remove_merged_parts(parts_directory, stored)
        needs_generalists = generalists and stored.generalists is None
        if stored_seed_count == seed_count and not needs_generalists:
            return stored
        generalists |= stored.generalists is not None

    experiment, manifest_path = Experiment(suite, seed), parts_directory / _MANIFEST_NAME
    is_new = not storage.list_files(parts_directory, "*.npz")
    # An interrupted extension may have had another seed count: `_load_parts` renumbers its policies.
    required = {name: value for name, value in settings.items() if name != "seeds" or is_new or not stored}
    with storage.lock_output_directory(manifest_path, required, overwrite_manifest=is_new):
        stored_stage_count = count_stages(stored.generalists if stored else None)
        stage_runs = list_stage_runs(suite.budget, stored_stage_count) if generalists else []
        run_counts = np.repeat([1] * task_count + [suite.budget * multitask, *stage_runs], seed_count)
        rows = np.empty((len(run_counts), 2 if suite.held_out else 1, task_count), np.float32)
        missing_mask, kernel_names = run_counts > 0, set()
        parts = _split_into_parts(stored, seed_count) if stored else []
        for part in parts + _load_parts(parts_directory, seed_count, task_count):
            # A generalist's part ends with the last stage, unless it was written with other stage sizes.
            last_stage = part.policy_indices.max(initial=0) // seed_count - task_count
            if last_stage <= 0 or last_stage == len(stage_runs):
                rows[part.policy_indices], missing_mask[part.policy_indices] = part.rows, False
                kernel_names.update(part.kernel_names)

        description = f"{suite.name} ({suite.profile}): training {np.count_nonzero(run_counts)} policies"
        kernel_names |= _train_missing_policies(
            experiment, parts_directory, run_counts, missing_mask, rows, partial(progress, description)
        )
        metadata = storage.read_json(manifest_path)
        metadata["kernels"] = sorted(kernel_names)
        metadata["settings"]["seeds"] = seed_count
        matrix = _assemble_matrix(suite, rows, multitask, metadata)
        save_matrix(path, matrix, replace=bool(stored))
    hosts.call_on_primary_host(lambda: shutil.rmtree(parts_directory))
    return matrix


def read_matrix_metadata(path: Path) -> Mapping[str, Any]:
    """Return the metadata of the complete or partial matrix at `path`, or `{}` if no policy is saved."""
    if storage.path_exists(path):
        return load_matrix(path).made
    parts_directory = _get_parts_directory(path)
    if not storage.list_files(parts_directory, "*.npz"):
        return {}
    return storage.read_optional_json(parts_directory / _MANIFEST_NAME)


def _train_missing_policies(
    experiment: Experiment,
    parts_directory: Path,
    run_counts: np.ndarray,
    missing_mask: np.ndarray,
    rows: np.ndarray,
    report_progress: Callable[[float], None],
) -> set[str]:
    """Train and evaluate the policies of `missing_mask`, and save a part file after each chunk.

    Args:
        experiment: The suite and root seed.
        parts_directory: The directory of the part files.
        run_counts: [policies] each policy's training steps, as a multiple of a specialist's.
        missing_mask: [policies] bool.
        rows: [policies, groups, N], filled in place.
        report_progress: Receives the completed fraction.

    Returns:
        The names of the fused kernels that were used.
    """
    seed_count, task_count = experiment.suite.seeds, len(experiment.suite.tasks)
    specialist_count, is_cpu = seed_count * task_count, devices.is_cpu_backend()
    specialist_chunk_size = experiment.compute_chunk_size(specialist_count)
    generalist_chunk_size = devices.compute_chunk_size(seed_count, 1 if is_cpu else seed_count)
    # On an accelerator a chunk of a few generalists takes about as long as a chunk of specialists.
    is_specialist = np.arange(len(run_counts)) < specialist_count
    chunk_sizes = np.where(is_specialist, specialist_chunk_size, generalist_chunk_size)
    costs = run_counts if is_cpu else (run_counts > 0) / chunk_sizes
    add_progress = make_progress_counter(
        lambda _, fraction: report_progress(fraction), "", costs.sum(), costs[~missing_mask].sum()
    )

    def train_chunk(indices: np.ndarray, stage_runs: Sequence[int]) -> set[str]:
        """Train specialists if `stage_runs` is empty, and otherwise generalists from their first stage on."""
        replicas = (indices - specialist_count) % seed_count  # if they are generalists
        indices = np.concatenate([indices + stage * seed_count for stage in range(len(stage_runs) or 1)])
        cost = costs[np.unique(indices)].sum()  # A padded chunk repeats its last policy.

        def report_training(_: object, fraction: float) -> None:
            add_progress(fraction * cost / (len(stage_runs) or 2))

        with programs.record_kernels() as kernel_names:
            if stage_runs:
                rows[indices] = train_generalist_rows(experiment, replicas, stage_runs, report_training)
            else:
                replicas, tasks = np.divmod(indices, task_count)
                result = experiment.train_specialists(replicas, tasks, report_training)
                rows[indices] = experiment.evaluate_policies(result.policies)
                add_progress(cost / 2)
        _save_part(parts_directory, seed_count, _Part(indices, rows[indices], sorted(kernel_names)))
        return kernel_names

    def make_jobs(
        start: int, count: int, chunk_size: int, stage_runs: Sequence[int] = ()
    ) -> list[Callable[[], set[str]]]:
        indices = start + np.flatnonzero(missing_mask[start : start + count])
        chunks = batches.make_chunk_indices(len(indices), chunk_size)
        return [partial(train_chunk, indices[chunk], stage_runs) for chunk in chunks]

    specialist_jobs = make_jobs(0, specialist_count, specialist_chunk_size)
    compilations = experiment.precompile_specialists(specialist_chunk_size) if specialist_jobs else []
    multitask_runs, *stage_runs = run_counts[specialist_count::seed_count].tolist()
    generalist_jobs = make_jobs(specialist_count, seed_count, generalist_chunk_size, [multitask_runs])
    generalist_jobs += make_jobs(specialist_count + seed_count, seed_count, generalist_chunk_size, stage_runs)
    if generalist_jobs and devices.can_overlap_jobs():
        compilations += experiment.precompile_generalists(generalist_chunk_size)

    def train_specialists() -> set[str]:
        """Run the chunks sequentially, since each may fill its memory limit on the device."""
        return set().union(*(job() for job in specialist_jobs))

    try:
        if devices.can_overlap_jobs():
            kernel_names = devices.run_overlapped([train_specialists, *generalist_jobs])
        else:
            kernel_names = devices.run_parallel([*generalist_jobs, *specialist_jobs])
    finally:
        for compilation in compilations:
            compilation.cancel()
    add_progress(costs.sum())
    return set().union(*kernel_names)


def train_generalist_rows(
    experiment: Experiment,
    replicas: np.ndarray,
    stage_runs: Sequence[int],
    on_metrics: batches.MetricsCallback | None = None,
) -> np.ndarray:
    """Train generalists in stages, each continuing the previous one, and evaluate them after each stage.

    Args:
        experiment: The suite and root seed.
        replicas: [R] each generalist's training seed index.
        stage_runs: The training steps of each stage, as a multiple of a specialist's.
        on_metrics: Receives the training metrics.

    Returns:
        [stages x R, groups, N] the returns, ordered by stage and then by replica.
    """
    rows, states = [], None
    for bounds in pairwise(accumulate(stage_runs, initial=0)):
        policies, states, _ = experiment.train_generalists(replicas, range(*bounds), on_metrics, start=states)
        rows.append(experiment.for_generalists.evaluate_policies(policies))
    return np.concatenate(rows)


def _get_parts_directory(path: Path) -> Path:
    return path.with_name(path.name + ".parts")


def _save_part(directory: Path, seed_count: int, part: _Part) -> None:
    """Write `part`, whose policy indices are those of a matrix with `seed_count` seeds."""
    storage.write_arrays(
        directory / f"{seed_count}-{part.policy_indices[0]}.npz",
        seeds=seed_count,
        policies=part.policy_indices,
        rows=part.rows,
        kernels=np.array(part.kernel_names, str),
    )


def _load_parts(directory: Path, seed_count: int, task_count: int) -> list[_Part]:
    """Read the part files, with their policies renumbered for `seed_count` seeds. Later seeds are omitted."""
    parts = []
    for arrays in map(storage.read_arrays, storage.list_files(directory, "*.npz")):
        stored_count = (
            arrays.get("seeds") or storage.read_json(directory / _MANIFEST_NAME)["settings"]["seeds"]
        )
        # `kinds` is negative for specialists, 0 for multi-task policies, and 1 + stage for generalists.
        kinds, replicas = np.divmod(arrays["policies"] - stored_count * task_count, stored_count)
        indices = np.where(kinds < 0, arrays["policies"], seed_count * (task_count + kinds) + replicas)
        mask = np.where(kinds < 0, indices // task_count, replicas) < seed_count
        kernel_names = arrays["kernels"].tolist() if "kernels" in arrays else []
        parts.append(_Part(indices[mask], arrays["rows"][mask], kernel_names))
    return parts


def _remove_merged_parts(directory: Path, matrix: Matrix) -> None:
    """Delete `directory` if `matrix` contains all of its policies, as after a kill during the cleanup.

    The parts of an unfinished extension are kept.
    """

    def remove_if_merged() -> None:
        seed_count = len(matrix.returns) + 1  # With the extra seed, an extension's policies are loaded too.
        merged = np.concatenate([part.policy_indices for part in _split_into_parts(matrix, seed_count)])
        # A running extension holds the lock. It is released before the deletion, since NFS keeps open files.
        with suppress(InputError):
            with storage.lock_directory(directory):
                has_manifest = (directory / _MANIFEST_NAME).exists()
                parts = _load_parts(directory, seed_count, len(matrix.tasks)) if has_manifest else []
            if all(np.isin(part.policy_indices, merged).all() for part in parts):
                shutil.rmtree(directory)

    if storage.path_exists(directory):
        hosts.call_on_primary_host(remove_if_merged)


def _split_into_parts(matrix: Matrix, seed_count: int) -> list[_Part]:
    """Return a part for each kind of policy in `matrix`, with the policy indices for `seed_count` seeds."""
    task_count, seeds = len(matrix.tasks), np.arange(len(matrix.returns))[:, None]
    tasks, stages = np.arange(task_count)[None], np.arange(count_stages(matrix.generalists))[None]
    parts = []
    for indices, *arrays in (
        (seeds * task_count + tasks, matrix.returns, matrix.held_out),
        (seed_count * task_count + seeds, matrix.multitask, matrix.multitask_held_out),
        (seed_count * (task_count + 1 + stages) + seeds, matrix.generalists, matrix.generalists_held_out),
    ):
        if groups := [array for array in arrays if array is not None]:
            rows = np.stack(groups, axis=-2).reshape(indices.size, -1, task_count)
            parts.append(_Part(indices.ravel(), rows, list(matrix.made.get("kernels", ()))))
    return parts


def _assemble_matrix(
    suite: Suite, rows: np.ndarray, has_multitask: bool, metadata: dict[str, object]
) -> Matrix:
    """Return the `Matrix` of `rows` [policies, groups, N]."""
    task_count, seed_count = len(suite.tasks), suite.seeds
    specialists, multitask, generalists = np.split(
        rows.swapaxes(0, 1), [seed_count * task_count, seed_count * (task_count + 1)], axis=1
    )
    if np.isnan(specialists).all():
        raise InputError(f"every policy of {suite.name} failed: the simulation or the loss became non-finite")
    specialists = specialists.reshape(-1, seed_count, task_count, task_count)
    # Without held-out episodes there is one group, so `zip` omits the second name.
    arrays: dict[str, Any] = dict(zip(("returns", "held_out"), specialists, strict=False))
    if has_multitask:
        arrays |= zip(("multitask", "multitask_held_out"), multitask, strict=False)
    if generalists.size:
        generalists = generalists.reshape(len(generalists), -1, seed_count, task_count).swapaxes(1, 2)
        arrays |= zip(("generalists", "generalists_held_out"), generalists, strict=False)
    return Matrix(tasks=suite.tasks, budget=suite.budget, made=metadata, **arrays)
