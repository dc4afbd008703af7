"""The driver's loop, without Ray."""

import threading

import pytest

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.core.messages import Action, AttemptEnded, CanSave, GroupClosed, Saving
from orchestrator.core.records import Checkpoint
from orchestrator.driver import preparation
from orchestrator.driver.events import Requested
from orchestrator.driver.policies import stops
from orchestrator.store.cache import SharedCache
from orchestrator.store.journal import Journal
from orchestrator.store.ledger_writer import LedgerWriter
from tests.support.scripted import PATIENCE, driving

THREE = {"params.x": [0, 1, 2]}


@pytest.fixture
def stall(monkeypatch):
    """Makes a function hang until the test ends. Gives an event that is set when it has been called."""
    over = threading.Event()

    def install(owner, name, unless=lambda *_: False):
        entered, real = threading.Event(), getattr(owner, name)

        def hang(*arguments, **options):
            if unless(*arguments):
                return real(*arguments, **options)
            entered.set()
            return over.wait()

        monkeypatch.setattr(owner, name, hang)
        return entered

    yield install
    over.set()


def test_trials_follow_each_other_on_warm_groups(tmp_path):
    with driving(tmp_path, space=THREE) as cluster:
        first, second = cluster.take(), cluster.take()
        cluster.complete(second, 1)
        third = cluster.take()
        assert cluster.groups[third.attempt_id] == cluster.groups[second.attempt_id] != cluster.groups[first.attempt_id]
        cluster.complete(first, 2)
        cluster.complete(third, 3)
        assert cluster.states() == ["completed"] * 3 and cluster.closed.qsize() == 2


def test_a_waiting_worker_gets_the_schedulers_verdict(tmp_path):
    with driving(tmp_path, space={"params.x": [0, 1]}, scheduler={"name": "asha", "reduction": 2}) as cluster:
        good, bad = cluster.take(), cluster.take()
        assert (cluster.ask(good, 1, 0.1), cluster.ask(bad, 1, 0.9)) == (Action.CONTINUE, Action.STOP)
        cluster.post(bad, AttemptEnded(stopped=True))
        cluster.post(good, AttemptEnded())
        assert cluster.states() == ["completed", "pruned"]


def test_a_lost_group_is_replaced_and_its_late_messages_count_for_nothing(tmp_path):
    with driving(tmp_path) as cluster:
        lost = cluster.take()
        cluster.driver.events.put(GroupClosed(cluster.groups[lost.attempt_id], "its node was lost"))
        again = cluster.take()
        assert (again.id, again.start_count) == (lost.id, 2) and cluster.groups[again.attempt_id] != cluster.groups[
            lost.attempt_id
        ]
        cluster.complete(lost, -1)
        cluster.complete(again, 5)
        assert cluster.states() == ["completed"]
        assert [x.metrics for x in cluster.driver.journal.history.trials[lost.id].reports] == [{"loss": 5}]


def test_an_interrupt_pauses_what_runs_and_starts_nothing(tmp_path):
    with driving(tmp_path, space=THREE, limits={"concurrency": 1}) as cluster:
        running = cluster.take()
        cluster.signals.append(2)
        assert cluster.notices.get(timeout=PATIENCE) == (running.attempt_id, Action.PAUSE)
        cluster.post(running, AttemptEnded(stopped=True))
        assert cluster.states() == ["paused"] and cluster.assigned.empty()


def test_a_trial_that_ignores_a_stop_loses_its_group(tmp_path, monkeypatch):
    monkeypatch.setattr(stops, "GRACE", 0)
    with driving(tmp_path) as cluster:
        cluster.driver.events.put(Requested([cluster.take().id]))
        assert cluster.states() == ["cancelled"] and cluster.closed.get() == "it did not stop in time"


def test_a_spent_budget_stops_a_trial_that_never_reports_and_the_sweep_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(stops, "GRACE", 0)
    with driving(tmp_path, space=THREE, limits={"concurrency": 1, "device_hours": "0.3s"}) as cluster:
        cluster.take()
        assert cluster.states() == ["pruned"] and cluster.assigned.empty()
        assert cluster.driver.planner.ended_by == "limits.device_hours"


def test_groups_that_cannot_start_end_the_sweep_with_their_error(tmp_path):
    with driving(tmp_path, start_error="no module named x") as cluster:
        assert "running" not in cluster.states() and "no module named x" in cluster.driver.coordinator.failure


def test_a_trial_that_can_never_fit_is_refused(tmp_path):
    with driving(tmp_path, resources={"cpus": 3}) as cluster, pytest.raises(SpecError, match="can never fit"):
        cluster.states()


def test_an_error_off_the_loop_ends_it_and_pauses_the_trials(tmp_path, monkeypatch):
    def fail(_):
        raise StoreError("the store is gone")

    with driving(tmp_path) as cluster:
        running = cluster.take()
        monkeypatch.setattr("orchestrator.store.requests.Requests.names", fail)
        with pytest.raises(StoreError, match="is gone"):
            cluster.states()
        assert cluster.driver.journal.history.trials[running.id].state == "paused"


def test_a_hub_that_hangs_does_not_hold_up_an_interrupt(tmp_path, stall):
    asked = stall(preparation, "_fetch_commit")
    (tmp_path / "train.csv").write_text("text,label\ngood,1\nbad,0\n")
    keys = {"recipe": "classify", "function": None, "objective": None, "model": {"name": "some/model"}}
    with driving(tmp_path, data={"train": str(tmp_path / "train.csv")}, **keys) as cluster:
        assert asked.wait(PATIENCE)
        cluster.signals.append(2)
        assert "running" not in cluster.states() and cluster.assigned.empty()


def test_an_upload_that_hangs_holds_up_no_verdict(tmp_path, stall):
    uploading = stall(SharedCache, "publish", unless=lambda _, key, files: "slow.py" not in files)
    for name in ("quick", "slow"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(f"def main(params, trial): return {len(name)}")
    space = {"function": [f"{tmp_path}/{name}/{name}.py:main" for name in ("quick", "slow")]}
    with driving(tmp_path, nodes=[{"CPU": 1}] * 2, function=None, space=space, scheduler="median") as cluster:
        running = cluster.take()
        assert running.environment.uploads and uploading.wait(PATIENCE)
        assert cluster.ask(running, 1, 0.5) == Action.CONTINUE


def test_a_store_that_hangs_holds_up_no_verdict_and_no_next_trial(tmp_path, stall):
    with driving(tmp_path, space=THREE, scheduler="median", limits={"concurrency": 1}) as cluster:
        running = cluster.take()
        assert stall(LedgerWriter, "commit").wait(PATIENCE)
        assert cluster.ask(running, 1, 0.5) == Action.CONTINUE
        cluster.post(running, AttemptEnded())
        assert cluster.take().task.params == {"params.x": 1}


def saved(cluster, assignment, step):
    cluster.post(
        assignment, Saving(), Checkpoint(f"step-{step}.{assignment.start_count}.1", step, 0, True, assignment.id)
    )


def test_a_drain_moves_a_trial_and_uses_no_retry(tmp_path):
    with driving(tmp_path, limits={"retries": 0}) as cluster:
        running = cluster.take()
        cluster.post(running, CanSave())
        cluster.draining["node-0"] = 120
        assert cluster.notices.get(timeout=PATIENCE) == (running.attempt_id, Action.PAUSE)
        assert cluster.ask(running, 6, 0.5) == Action.CONTINUE  # this call cannot save, and a later one can
        saved(cluster, running, 7)
        cluster.post(running, AttemptEnded(stopped=True))
        moved = cluster.take()
        assert (moved.resume.source[1], cluster.groups[moved.attempt_id]) == ("step-7.1.1", 1)
        cluster.draining["node-1"] = None
        cluster.notices.get(timeout=PATIENCE)
        cluster.driver.events.put(GroupClosed(1, "its node was lost"))  # before it could save
        cluster.complete(cluster.take(), 1)
        assert cluster.states() == ["completed"]


def test_a_long_outage_pauses_trials_that_can_save_until_the_store_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "outage", 0)
    with driving(tmp_path, space=THREE) as cluster:
        saving, other = cluster.take(), cluster.take()
        cluster.post(saving, CanSave())
        Journal.outage = 600
        assert cluster.ask(other, 1, 1) == Action.CONTINUE and cluster.notices.empty()
        Journal.outage = 700
        assert cluster.notices.get(timeout=PATIENCE) == (saving.attempt_id, Action.PAUSE)
        saved(cluster, saving, 3)
        cluster.post(saving, AttemptEnded(stopped=True))
        assert cluster.ask(other, 2, 1) == Action.CONTINUE and cluster.assigned.empty()
        Journal.outage = 0
        assert cluster.take().resume.source == (saving.id, "step-3.1.1")
        Journal.outage = 9999
        with pytest.raises(StoreError, match="has been down"):
            cluster.states()


def test_a_silent_trial_is_shown_and_then_loses_its_workers(tmp_path, caplog):
    with driving(tmp_path, limits={"stall": 0.3, "retries": 1}) as cluster:
        assert cluster.states() == ["failed"] and cluster.assigned.qsize() == 2
        assert "limits.stall" in cluster.driver.journal.history.members[0].error
    assert caplog.text.count("has been silent") == 2 and "its stack" in caplog.text


def test_a_trial_that_waits_for_the_store_outlives_its_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(stops, "GRACE", 0)
    monkeypatch.setattr(Journal, "outage", 100)
    with driving(tmp_path, limits={"trial_time": 0.1}) as cluster:
        running = cluster.take()
        cluster.notices.get(timeout=PATIENCE)
        assert cluster.driver.coordinator.overdue() == []
        cluster.complete(running, 1)
        assert cluster.states() == ["completed"]


@pytest.mark.parametrize(("step", "warned"), [(1, False), (3, True)])
def test_a_trial_that_resumes_behind_our_back_gets_a_warning(tmp_path, step, warned):
    with driving(tmp_path) as cluster:
        cluster.ask(cluster.take(), 1, 0.1)
        cluster.driver.events.put(GroupClosed(0, "its node was lost"))
        cluster.ask(again := cluster.take(), step, 0.5)
        assert bool(cluster.driver.journal.history.trials[again.id].warnings) == warned
