"""The driver has data prepared before it takes an accelerator. The tests play the tasks and the workers."""

import os
import queue

import pytest

from orchestrator.core.data_task import DataOutcome
from orchestrator.core.errors import TrialError
from orchestrator.core.messages import AttemptEnded, Failed, Reported
from orchestrator.core.records import Report
from orchestrator.data.faults import TableError
from orchestrator.driver import dispatcher
from orchestrator.store.backends.factory import open_files
from orchestrator.store.cache import SharedCache
from orchestrator.training.forked_pool import ProcessDied
from orchestrator.worker.data_task import is_fault_of_data
from tests.support.scripted import PATIENCE, driving


@pytest.fixture
def drive(tmp_path):
    """Runs `gpt` on one GPU. The files a.txt and b.txt exist."""
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 1000)

    def drive(**keys):
        base = {"recipe": "gpt", "function": None, "objective": None, "data.tokenizer": "char"}
        if "data.train" not in keys.get("space", {}):
            base["data.train"] = str(tmp_path / "a.txt")
        return driving(tmp_path / "store", nodes=[{"CPU": 2, "GPU": 1}], prepares_data=True, **base | keys)

    return drive


@pytest.fixture
def both(tmp_path):
    return [str(tmp_path / "a.txt"), str(tmp_path / "b.txt")]


def file_of(assignment):
    return os.path.basename(assignment.task.config["data"]["train"])


def next_task(cluster):
    return file_of(cluster.data_tasks.get(timeout=PATIENCE).assignment)


def complete_next(cluster):
    assignment = cluster.take()
    cluster.post(assignment, Reported(Report(assignment.id, 1, 1, {"eval/loss": 1}, 0), last=True), AttemptEnded())
    return file_of(assignment)


def assert_no_group_starts(cluster):
    with pytest.raises(queue.Empty):
        cluster.started.get(timeout=0.5)


def test_all_cells_have_their_data_before_the_first_group(drive, both):
    with drive(space={"data.train": both, "model.depth": [1, 2]}) as cluster:
        for name in ("a.txt", "b.txt"):
            assert next_task(cluster) == name
            assert_no_group_starts(cluster)
            cluster.data_outcomes.put(DataOutcome())
        assert sorted(complete_next(cluster) for _ in range(4)) == ["a.txt", "a.txt", "b.txt", "b.txt"]
        assert cluster.states() == ["completed"] * 4 and cluster.data_tasks.empty()


def test_a_trial_on_the_cpu_prepares_its_own(drive):
    with drive(resources={"accelerator": "cpu"}) as cluster:
        complete_next(cluster)
        assert cluster.states() == ["completed"] and cluster.data_tasks.empty()


def test_a_rerun_needs_no_task_while_the_entries_exist(drive, tmp_path):
    cache = SharedCache(open_files(str(tmp_path / "store")))
    for depth, needs_task in enumerate([True, False, True], start=1):
        with drive(model={"depth": depth}) as cluster:
            if needs_task:
                next_task(cluster)
                cache.entry("tokens", lambda folder: None)
                cluster.data_outcomes.put(DataOutcome(entries=["tokens"]))
            complete_next(cluster)
            assert cluster.states()[-1] == "completed" and cluster.data_tasks.empty()
        if not needs_task:
            cache.files.delete(".cache/tokens")


def test_faulty_data_fails_its_trials_without_a_group(drive):
    with drive(space={"optimizer.lr": [0.1, 0.2]}) as cluster:
        cluster.data_outcomes.put(DataOutcome(fault=Failed("a.txt:3: a bad row.")))
        assert cluster.states() == ["failed"] * 2
        assert {trial.error for trial in cluster.driver.journal.history.trials.values()} == {"a.txt:3: a bad row."}
        assert cluster.started.empty() and cluster.data_tasks.qsize() == 1


def test_faulty_data_leaves_the_other_trials_alone(drive, both):
    with drive(space={"data.train": both}) as cluster:
        cluster.data_outcomes.put(DataOutcome(fault=Failed("A bad row.")))
        cluster.data_outcomes.put(DataOutcome())
        assert complete_next(cluster) == "b.txt"
        assert cluster.states() == ["failed", "completed"]


def test_the_trial_takes_over_from_a_task_that_cannot_run(drive, caplog):
    with drive() as cluster:
        cluster.data_outcomes.put(DataOutcome(obstacle="No module named torch"))
        complete_next(cluster)
        assert cluster.states() == ["completed"]
    assert "so the trial prepares it. No module named torch" in caplog.text


def test_trials_with_new_data_do_not_hold_up_the_others(drive, both, monkeypatch):
    monkeypatch.setattr(dispatcher, "SET_ASIDE_AFTER", 0)
    space = {"data.train": {"choice": both}, "optimizer.lr": {"uniform": [0.1, 0.2]}}
    with drive(space=space, search={"sampler": "random", "trials": 12}) as cluster:
        first = next_task(cluster)
        cluster.data_outcomes.put(DataOutcome())
        assert complete_next(cluster) == first
        second = next_task(cluster)
        trials = cluster.driver.journal.history.trials
        order = [first]

        def expected(name):
            return sum(trial.config["data"]["train"].endswith(name) for trial in list(trials.values()))

        while len(trials) < 12 or len(order) < expected(first):
            if not cluster.assigned.empty():
                order.append(complete_next(cluster))
        cluster.data_outcomes.put(DataOutcome())
        order += [complete_next(cluster) for _ in range(expected(second))]
        assert order == [first] * expected(first) + [second] * expected(second)
        assert order != [os.path.basename(trial.config["data"]["train"]) for trial in trials.values()]
        assert cluster.states() == ["completed"] * 12


def test_limits_time_does_not_wait_for_the_task(drive):
    with drive(limits={"time": 1}) as cluster:
        assert cluster.states() == ["pending"] and cluster.started.empty()
        cluster.data_outcomes.put(DataOutcome())


def test_only_errors_that_any_node_would_meet_are_faults_of_the_data():
    offline = TrialError("The tokenizer cannot be loaded.")
    offline.__context__ = ConnectionError()
    errors = [TableError("A bad row."), TrialError("None is left."), offline, ProcessDied(), ImportError()]
    assert [is_fault_of_data(error) for error in errors] == [True, True, False, False, False]
