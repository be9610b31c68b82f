import itertools
import json
import pickle
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import mbtl_jax as mbtl

# One shape for all tests, so that each selector compiles once.
TASKS = mbtl.grid(mbtl.Axis("x", 0, 5, 6), mbtl.Axis("y", 0, 4, 5))
N, K = len(TASKS), 10
RETURNS = (
    50 - np.abs(TASKS.contexts[:, None] - TASKS.contexts[None]).sum(-1) + 4 * np.sin(TASKS.contexts[:, :1])
)
FIRST_FREE = mbtl.Selector("first", lambda history, memory, key: history.weights)


@pytest.fixture
def study(tmp_path):
    return mbtl.Study.create(tmp_path, TASKS, K, method="m")


def list_tasks(study, kind):
    return [run["task"] for run in study.status()[kind]]


def test_reopened_study_picks_like_selector(tmp_path):
    """Random asks, tells out of order, partial and unasked rows, failures and releases."""
    rng, selector = np.random.default_rng(1), mbtl.selector("mgp")
    options = {"weights": 1 + rng.random(N), "sources": np.arange(N) % 7 > 0, "minimise": True}
    mbtl.Study.create(tmp_path, TASKS, K, method="mgp", seed=3, **options).tell(7, -RETURNS[7])
    state = selector.tell(selector.init(jax.random.key(3), TASKS.contexts, K, **options), 7, -RETURNS[7])
    pending, outcomes = [], itertools.cycle(["tell", "fail", "tell", "tell", "release"])
    while not (study := mbtl.Study(tmp_path)).status()["finished"]:
        if not pending or (rng.random() < 0.55 and study.status()["left"]):
            task, state, _ = selector.ask(state)
            assert study.ask().task == int(task)
            pending.append(int(task))
            continue
        task, outcome = pending.pop(rng.integers(len(pending))), next(outcomes)
        if outcome == "fail":
            state, _ = selector.fail(state, task), study.fail(task)
        elif outcome == "release":
            state, _ = selector.release(state, task), study.release(task)
        else:
            row = np.where(rng.random(N) < 0.3, np.nan, -RETURNS[task])
            state, _ = selector.tell(state, task, row), study.tell(task, row)
    assert list_tasks(study, "told") == state.history.sources.tolist()
    assert list_tasks(study, "failed")
    assert study.gain() == float(selector.gain(state))
    assert any(pick.verdict for pick in study.portfolio().picks)


@pytest.mark.parametrize("method", ["m", "random"])
def test_skipped_refits_keep_pending_tasks_and_keys(tmp_path, monkeypatch, method):
    monkeypatch.setattr("mbtl_jax.studies.selector_state.MAX_EXACT_REPLAY_PICKS", 5)
    study = mbtl.Study.create(tmp_path / "kept", TASKS, K, method=method)
    study.ask()
    study.fail(study.ask().task)
    for _ in range(7):
        study.tell(task := study.ask().task, RETURNS[task])
    reopened = mbtl.Study(shutil.copytree(study.folder, tmp_path / "reopened"))
    assert list(iter(reopened.ask, None)) == list(iter(study.ask, None)) != []


def test_repeated_tell_is_idempotent_and_conflict_is_rejected(study):
    task = study.ask().task
    assert study.tell(task, {0: 1.0, 2: 0.0}, policy="a.zip") == "recorded"
    assert study.tell(task, pd.Series({2: -0.0, 1: np.inf, 0: 1})) == "unchanged"
    for invalid_call in (
        lambda: study.tell(task, RETURNS[0]),
        lambda: study.fail(task),
        lambda: study.release(task),
    ):
        with pytest.raises(mbtl.InputError, match="already"):
            invalid_call()
    assert study.status()["covered"] == 2
    assert study.tell(task, RETURNS[0], replace=True) == "replaced"
    np.testing.assert_array_equal(mbtl.Study(study.folder).portfolio().rows, RETURNS[:1])


def test_failed_task_is_retried_then_skipped_until_released(study):
    task = study.ask().task
    assert not study.fail(task, retries=1)
    assert study.ask().task == task
    assert study.fail(task, retries=1)
    other = study.ask().task
    assert other != task
    assert study.tell(other, np.full(N, np.nan)) == "failed"
    assert (study.status()["left"], study.status()["value"]) == (K, None)
    assert (study.release(task), study.release(task)) == (True, False)
    assert study.ask().task == task


def test_worker_keeps_pending_task_until_released(study):
    first, second = study.ask(worker="a"), study.ask(worker="b")
    assert first == pickle.loads(pickle.dumps(study)).ask(worker="a") != second
    assert study.release_older(1) == []
    assert study.release_older(0) == [first.task, second.task]
    assert study.tell(first.task, RETURNS[first.task]) == "recorded"


def test_budget_limits_asks_and_tells(tmp_path):
    study = mbtl.Study.create(tmp_path, TASKS, 2, method=FIRST_FREE)
    assert [job.task for job in iter(study.ask, None)] == [0, 1]
    with pytest.raises(mbtl.InputError, match="no capacity for task 5"):
        study.tell(5, RETURNS[5])
    with pytest.raises(mbtl.InputError, match="2 runs are told or pending"):
        study.set_budget(1)
    mbtl.Study(tmp_path).set_budget(3)
    assert [job.task for job in iter(study.ask, None)] == [2]
    assert mbtl.Study.create(tmp_path, TASKS, 2, method=FIRST_FREE).status()["budget"] == 3


def test_create_rejects_other_settings(study):
    for changes, message in [
        ({"method": "random"}, "method = m"),
        ({"minimise": True}, "minimise"),
        ({"sources": [1, 2]}, "other sources"),
        ({"tasks": mbtl.Tasks(2 * TASKS.contexts, TASKS.names)}, "other contexts"),
        ({"folder": study.folder / "events"}, "holds other files"),
        ({"budget": N + 1}, "budget"),
    ]:
        with pytest.raises(mbtl.InputError, match=message):
            mbtl.Study.create(
                **{"folder": study.folder, "tasks": TASKS, "budget": K, "method": "m", **changes}
            )
    with pytest.raises(mbtl.InputError, match="holds no study"):
        mbtl.Study(study.folder / "nothing")


def test_format1_study_opens(tmp_path):
    study = mbtl.Study(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "study"))
    assert [list_tasks(study, kind) for kind in ("told", "failed", "pending")] == [["a", "c"], ["d"], ["e"]]
    assert (study.status()["budget"], study.status()["value"]) == (
        4,
        pytest.approx((5 + 4 + 3 + 2 + 4 * 1) / 8),
    )
    assert study.ask() == ("b", {"mass": 2.0})


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps({"format": 99}), "upgrade"), ("{", "not a readable"), (None, "No such file")],
)
def test_damaged_or_newer_event_is_reported(study, content, message):
    study.release(study.ask().task)
    path = study.folder / "events" / "000001.json"
    path.write_text(content) if content else path.unlink()
    with pytest.raises(mbtl.InputError, match=f"000001.json: .*{message}"):
        mbtl.Study(study.folder)


def get_task_index(context):
    return int(5 * context["x"] + context["y"])


def run_grid_study(
    train_policy=get_task_index,
    evaluate_policy=lambda policy, context: RETURNS[policy, get_task_index(context)],
    **options,
):
    return mbtl.run_study(TASKS, train_policy, evaluate_policy, **{"budget": K, "method": "m", **options})


def test_run_study_matches_replay():
    trace = mbtl.replay(mbtl.selector("m"), jax.random.key(0), TASKS.contexts, RETURNS, K)
    result = run_grid_study()
    assert result.sources.tolist() == trace.sources.tolist() == list(result.policies.values())
    np.testing.assert_allclose(result.values(), trace.values, rtol=1e-5)
    assert 2 <= len(run_grid_study(min_gain=1.0).picks) < K


@pytest.mark.parametrize("batch", [1, 3])
def test_interrupted_run_study_resumes(tmp_path, batch):
    trained = []

    def train_policy(context, stop=False):
        if stop and len(trained) >= 4:
            raise KeyboardInterrupt
        trained.append(get_task_index(context))
        return str(get_task_index(context))

    def evaluate_policy(policy, context):
        return RETURNS[int(policy), get_task_index(context)]

    with pytest.raises(KeyboardInterrupt):
        run_grid_study(
            lambda context: train_policy(context, stop=True), evaluate_policy, folder=tmp_path, batch=batch
        )
    told = list_tasks(mbtl.Study(tmp_path), "told")
    result = run_grid_study(train_policy, evaluate_policy, folder=tmp_path)
    assert all(trained.count(task) == 1 for task in told)
    assert result.policies == {task: str(task) for task in result.sources}
    assert len(result.policies) == K
    assert batch > 1 or trained == run_grid_study().sources.tolist()
    assert (tmp_path / "report.html").exists()


def test_run_study_continues_after_trainer_errors(caplog):
    calls = []

    def train_policy(context):
        calls.append(get_task_index(context))
        return 1 / 0 if calls[-1] == 1 else calls[-1]

    def evaluate_policy(policy, context):
        return {0: None, 1: "diverged"}.get(get_task_index(context), 1.0)

    result = run_grid_study(
        train_policy, evaluate_policy, method=FIRST_FREE, retries=1, known={0: RETURNS[0]}
    )
    assert calls == [1, 1, *range(2, K + 1)]
    assert result.failed.tolist() == [False, True] + [False] * (K - 1)
    assert np.isnan(result.rows[2]).sum() == 2
    assert "ZeroDivisionError" in caplog.text


def test_programming_error_stops_study_without_failing_tasks(tmp_path):
    with pytest.raises(KeyError, match=r"1 run\(s\) in a row"):
        run_grid_study(evaluate_policy=lambda policy, context: context["z"], folder=tmp_path)
    assert list_tasks(mbtl.Study(tmp_path), "failed") == []


def test_batch_trains_concurrently():
    barrier = threading.Barrier(5, timeout=120)
    result = run_grid_study(lambda context: (barrier.wait(), get_task_index(context))[1], batch=5)
    assert len(set(result.sources)) == K and not result.failed.any()


def test_default_method_is_adaptive_or_stored_method(tmp_path):
    assert mbtl.Study.create(tmp_path / "new", TASKS, K).settings["method"] == "adaptive"
    mbtl.Study.create(tmp_path / "old", TASKS, K, method="mgp")
    assert mbtl.Study.create(tmp_path / "old", TASKS, K + 1).settings["method"] == "mgp"


def test_unknown_or_missing_method_is_reported(tmp_path):
    with pytest.raises(mbtl.InputError, match="unknown selector"):
        mbtl.Study.create(tmp_path, TASKS, K, method="")
    mbtl.Study.create(tmp_path, TASKS, K, method=mbtl.Selector("mine", lambda history, *_: history.nearest))
    with pytest.raises(mbtl.InputError, match="your own selector 'mine'"):
        mbtl.Study.create(tmp_path, TASKS, K)


def test_replace_keeps_stored_scores_of_same_policy(study):
    study.tell(3, {0: 1.0, 1: 2.0}, policy="a.zip")
    assert study.tell(3, {1: 5.0, 2: 3.0}, replace=True) == "replaced"
    assert study.tell(3, {0: 1.0}) == "unchanged"
    np.testing.assert_array_equal(study.portfolio().rows[0, :4], [1, 5, 3, np.nan])
    for options in {"policy": "b.zip", "replace": True}, {"discard": True}:
        study.tell(3, {1: 2.0, 2: 2.0}, replace=True)
        study.tell(3, {0: 7.0}, **options)
        assert study.status()["covered"] == 1


@pytest.mark.parametrize("file", ["events/party.txt", "events/1.json", "events/000000.json", "report.html"])
def test_foreign_directory_is_not_modified(tmp_path, file):
    (tmp_path / "events").mkdir()
    (tmp_path / file).write_text('{"format": 1}')
    before = set(tmp_path.rglob("*"))
    for call in (
        lambda: mbtl.Study.create(tmp_path, TASKS, K, method="m"),
        lambda: mbtl.report_study(tmp_path),
    ):
        with pytest.raises(mbtl.InputError):
            call()
    assert set(tmp_path.rglob("*")) == before


def test_min_gain_is_ignored_while_target_has_no_score():
    def evaluate_nearby_targets(policy, context):
        return (
            1.0
            if np.abs(TASKS.contexts[policy] - TASKS.contexts[get_task_index(context)]).sum() <= 2
            else None
        )

    result = run_grid_study(evaluate_policy=evaluate_nearby_targets, min_gain=0.5)
    assert (result.assignment >= 0).all() and len(result.picks) < K


@pytest.mark.parametrize("kind", [int, str], ids=["objects", "paths"])
@pytest.mark.parametrize(("fault", "unscored_count"), [(NameError, 1), (OSError, 5), (KeyboardInterrupt, 1)])
def test_scoring_error_causes_no_retraining(tmp_path, monkeypatch, kind, fault, unscored_count):
    trained = []

    def train_policy(context):
        trained.append(get_task_index(context))
        return kind(trained[-1])

    def evaluate_policy(policy, context, should_raise=False):
        if should_raise and len(trained) > 2:
            raise fault
        return RETURNS[int(policy), get_task_index(context)]

    with pytest.raises(fault):
        run_grid_study(
            train_policy, lambda *arguments: evaluate_policy(*arguments, should_raise=True), folder=tmp_path
        )
    assert len(trained) == 2 + unscored_count
    if kind is str:  # as in a new process
        monkeypatch.setattr("mbtl_jax.workflows.studies._interrupted_policies", {})
    result = run_grid_study(train_policy, evaluate_policy, folder=tmp_path)
    assert trained == result.sources.tolist() and len(trained) == K
    assert result.policies == {task: kind(task) for task in trained}


def test_error_holds_policies_without_directory():
    with pytest.raises(KeyError) as caught:
        run_grid_study(evaluate_policy=lambda policy, context: context["z"])
    assert len(caught.value.policies) == 1


def test_unsaved_policy_of_previous_call_raises(tmp_path):
    first = run_grid_study(folder=tmp_path, budget=2).sources[0]
    with pytest.raises(mbtl.InputError, match="stores only paths"):
        run_grid_study(folder=tmp_path).policies[first]


def test_custom_selector_is_distinct_from_built_in_of_same_name(tmp_path):
    custom_selector = mbtl.Selector("m", FIRST_FREE.score)
    mbtl.Study.create(tmp_path, TASKS, K, method=custom_selector)
    for call in mbtl.Study(tmp_path).ask, lambda: mbtl.Study.create(tmp_path, TASKS, K):
        with pytest.raises(mbtl.InputError, match="your own selector 'm'"):
            call()
    assert mbtl.Study(tmp_path, custom_selector).ask().task == 0


@pytest.mark.parametrize(("row", "outcome"), [(RETURNS[3], "repaired"), (RETURNS[4], "replaced")])
def test_damaged_row_is_repaired_by_tell(study, row, outcome):
    before = set(study.folder.glob("arrays/*"))
    study.tell(3, RETURNS[3])
    (file,) = set(study.folder.glob("arrays/*")) - before
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(mbtl.InputError, match="row of task 3, tell it again"):
        mbtl.Study(study.folder).ask()
    assert study.tell(3, row, replace=outcome == "replaced") == outcome
    assert mbtl.Study(study.folder).ask()
    np.testing.assert_array_equal(study.portfolio().rows, [row])


def test_axis_names_are_disambiguated_and_escaped_in_csv(tmp_path):
    tasks = mbtl.Tasks(TASKS.contexts, ["source", "@SUM(1)"])
    study = mbtl.Study.create(tmp_path, tasks, K, method="m")
    listed = pd.read_csv(tmp_path / "tasks.csv")
    assert list(listed) == ["task", "source", "'@SUM(1)"]
    listed.drop(columns="task").assign(score=RETURNS[3]).to_csv(tmp_path / "row.csv", index=False)
    study.tell(3, tmp_path / "row.csv")
    table = pd.read_csv(mbtl.report_study(study).with_name("assignment.csv"))
    assert set(table["source"]) == {3}
    np.testing.assert_allclose(table[["axis_source", "return"]].T, [TASKS.contexts[:, 0], RETURNS[3]])


def test_extension_scores_only_new_tasks(tmp_path):
    trained, scored = [], []

    def train_policy(context):
        trained.append(context["x"])
        return context["x"]

    def run_line_study(levels, bonus=0, **options):
        def evaluate_policy(policy, context):
            scored.append(context["x"])
            return bonus - abs(policy - context["x"])

        tasks = mbtl.grid(mbtl.Axis("x", 0, 0.6, levels))
        return mbtl.run_study(tasks, train_policy, evaluate_policy, 2, folder=tmp_path, method="m", **options)

    first = run_line_study(4)
    with pytest.raises(mbtl.InputError, match="other contexts"):
        run_line_study(7)
    more = run_line_study(7, extend=True, policies=first.policies)
    np.testing.assert_allclose(scored[8:], [0.1, 0.3, 0.5] * 2)
    np.testing.assert_allclose(more.rows, -abs(np.array(trained)[:, None] - more.tasks.contexts.T))
    assert len((tmp_path / "tasks.csv").read_text().splitlines()) == 8
    np.testing.assert_allclose(
        run_line_study(7, 1, extend=True, rescore=True, policies=more.policies).rows, more.rows + 1
    )
    assert len(trained) == 2


def test_study_deploys_arbitrary_policies(tmp_path):
    result = run_grid_study(
        lambda context: str(get_task_index(context)),
        lambda path, task: RETURNS[int(path), get_task_index(task)],
        folder=tmp_path,
    )
    for source in result, tmp_path:
        act = mbtl.deploy(source, load=lambda path: lambda observation: (int(path), observation))
        assert act({"x": 4.2, "y": 0.9}, "seen") == (result.assignment[21], "seen")


def test_study_stores_held_out_rows(study):
    study.tell(3, RETURNS[3], held_out=RETURNS[3] - 1)
    portfolio = study.portfolio()
    assert portfolio.values(held_out=True) == pytest.approx(portfolio.values() - 1)


def test_unscored_policy_is_scored_by_next_call(tmp_path):
    trained = []

    def train_policy(context, limit=N):
        if len(trained) == limit:
            raise KeyboardInterrupt
        trained.append(get_task_index(context))
        return str(trained[-1])

    with pytest.raises(KeyboardInterrupt):
        run_grid_study(
            lambda context: train_policy(context, limit=2), lambda policy, context: [][0], folder=tmp_path
        )
    result = run_grid_study(
        train_policy, lambda policy, context: RETURNS[int(policy), get_task_index(context)], folder=tmp_path
    )
    assert len(trained) == K and not result.failed.any()


def test_extension_accepts_new_sources_and_simulator_errors(tmp_path):
    def run_line_study(levels, budget, **options):
        tasks = mbtl.grid(mbtl.Axis("x", 0, levels - 1, levels))
        evaluate_policy = lambda policy, context: 1 / int(context["x"] < 4)  # noqa: E731
        return mbtl.run_study(
            tasks,
            str,
            evaluate_policy,
            budget,
            folder=tmp_path,
            method="random",
            known={0: {0: 1}},
            **options,
        )

    run_line_study(4, 2, sources=[1])
    with pytest.raises(mbtl.InputError, match="earlier tasks have sources"):
        run_line_study(5, 3, extend=True)
    assert run_line_study(5, 3, extend=True, sources=[4]).sources.tolist() == [0, 1, 4]
    assert list(mbtl.Study(tmp_path).get_incomplete_rows()) == [0]


@pytest.mark.parametrize("should_raise", [False, True])
def test_policy_serves_unscored_target_but_not_failed_target(should_raise):
    def evaluate_policy(policy, context):
        if policy["x"] + policy["y"] == 0 and context == {"x": 3, "y": 2}:
            return 1 / 0 if should_raise else None
        return -policy["x"] - policy["y"]

    result = mbtl.run_study(TASKS, dict, evaluate_policy, 2, method=FIRST_FREE)
    assert np.flatnonzero(result.assignment).tolist() == [17] * should_raise
