"""The real driver beside another tenant, which the test plays."""

import logging

import pytest

from orchestrator.core.messages import Action, AttemptEnded, CanPauseAtOnce, CanSave, Reported, Saving
from orchestrator.core.records import Checkpoint, Report
from orchestrator.driver.shares import membership
from orchestrator.driver.shares.tenants import HeldGroup, Occupancy, Release, Tenant, Want
from tests.support.scripted import PATIENCE, driving
from tests.support.servers import wait_for

CPU = (("CPU", 1.0),)
NEWCOMER = Tenant(key="new", sweep="new", job="7", wants=(Want(gang=(CPU,), count=9),), is_new=True)
MANY = {"params.x": list(range(9))}


class ScriptedBoard:
    key = "ours"
    ray_job = "01000000"

    def __init__(self, *sweeps):
        self.sweeps = sweeps
        self.waiting_work = ()
        self.published = None
        self.exchanges = 0

    def exchange(self, tenant):
        self.published = tenant
        self.exchanges += 1
        return Occupancy(nodes={"node": {"CPU": 2}}, sweeps=self.sweeps, waiting_work=self.waiting_work)

    def let_the_driver_look(self):
        seen = self.exchanges
        wait_for(lambda: self.exchanges > seen + 2, "two exchanges")


@pytest.fixture(autouse=True)
def quick_exchanges(monkeypatch):
    monkeypatch.setattr("orchestrator.driver.loop.EXCHANGE_EVERY", 0.08)


def report(cluster, assignment, step, saves_all_work):
    made = Report(assignment.id, step, step, {"loss": 1}, 0, saves=True)
    cluster.post(assignment, Reported(made, waits=True, saves_all_work=saves_all_work))
    return cluster.answers.get(timeout=PATIENCE).action


def test_whichever_trial_ends_first_gives_its_group_back(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    board = ScriptedBoard()
    with driving(tmp_path, board=board, space=MANY) as cluster:
        first, second = cluster.take(), cluster.take()
        cluster.complete(second, 1)
        second = cluster.take()  # alone, it keeps its workers
        cluster.post(second, CanSave())
        board.sweeps = [NEWCOMER]
        board.let_the_driver_look()
        assert cluster.closed.empty() and cluster.notices.empty()
        cluster.complete(first, 1)
        assert cluster.closed.get(timeout=PATIENCE) == "other work needed its resources"
        cluster.complete(second, 1)
        assert cluster.groups[cluster.take().attempt_id] == cluster.groups[second.attempt_id]
        board.let_the_driver_look()
        assert cluster.started.qsize() == 2
        board.sweeps = []
        assert cluster.groups[cluster.take().attempt_id] == 2
    assert caplog.text.count("Making room for the sweep new (job 7, priority 1).") == 1


def test_a_trial_that_saves_at_any_step_pauses_at_once_and_goes_on_later(tmp_path):
    board = ScriptedBoard()
    with driving(tmp_path, board=board, space={"params.x": [0, 1]}, limits={"retries": 0}) as cluster:
        saving, other = cluster.take(), cluster.take()
        cluster.post(saving, CanSave(), CanPauseAtOnce())
        board.let_the_driver_look()
        board.sweeps = [NEWCOMER]
        assert cluster.notices.get(timeout=PATIENCE) == (saving.attempt_id, Action.PAUSE)
        cluster.post(saving, Saving(), Checkpoint("step-7.1.1", 7, 0, True, saving.id), AttemptEnded(stopped=True))
        cluster.closed.get(timeout=PATIENCE)
        cluster.complete(other, 1)
        resumed = cluster.take()
        assert resumed.resume.source == (saving.id, "step-7.1.1")
        cluster.complete(resumed, 1)
        assert cluster.states() == ["completed", "completed"]


def test_a_trial_pauses_only_at_a_report_that_saves_all_its_work(tmp_path):
    board = ScriptedBoard()
    with driving(tmp_path, board=board, space=MANY) as cluster:
        saving, _ = cluster.take(), cluster.take()
        assert report(cluster, saving, 1, saves_all_work=True) == Action.CONTINUE
        board.sweeps = [NEWCOMER]
        board.let_the_driver_look()
        assert report(cluster, saving, 2, saves_all_work=False) == Action.CONTINUE
        assert cluster.notices.empty()
        assert report(cluster, saving, 3, saves_all_work=True) == Action.PAUSE


def test_a_sweep_that_waits_says_for_what_and_who_holds_it(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    groups = [HeldGroup(number=number, bundle=CPU, nodes=("node",), release=Release.AT_TRIAL_END) for number in (0, 1)]
    holder = Tenant(key="old", sweep="old", job="job-1", groups=tuple(groups), wants=NEWCOMER.wants)
    with driving(tmp_path, board=ScriptedBoard(holder), space=MANY):
        wait_for(lambda: "Waiting" in caplog.text, "the notice")
    assert (
        "Waiting for 1 worker with 1 CPU. Of the cluster's 2 CPU, the sweep old (job job-1, priority 1) holds 2 CPU. "
        "At resources.priority 1, this sweep's share will be 1 CPU."
    ) in caplog.messages


def test_room_that_other_work_never_takes_is_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "UNCLAIMED_AFTER", 0.3)
    monkeypatch.setattr(membership, "RETAKE_AFTER", 0)
    board = ScriptedBoard()
    board.waiting_work = (Want(gang=(CPU,), count=1),)
    with driving(tmp_path, board=board, space=MANY) as cluster:
        cluster.take()
        assert cluster.started.qsize() == 1
        assert cluster.groups[cluster.take().attempt_id] == 1


def test_room_is_not_taken_again_in_the_moment_before_ray_shows_who_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "RETAKE_AFTER", 3600)
    board = ScriptedBoard()
    board.waiting_work = (Want(gang=(CPU,), count=1),)
    with driving(tmp_path, board=board, space=MANY) as cluster:
        cluster.take()
        board.waiting_work = ()
        board.let_the_driver_look()
        assert cluster.started.qsize() == 1
        monkeypatch.setattr(membership, "RETAKE_AFTER", 0)
        assert cluster.groups[cluster.take().attempt_id] == 1


def test_an_update_changes_the_priority_and_no_trial(tmp_path):
    board = ScriptedBoard()
    with driving(tmp_path, board=board, space={"params.x": [0]}) as cluster:
        running = cluster.take()
        cluster.update(resources={"priority": 3})
        wait_for(lambda: board.published.priority == 3, "the new priority")
        cluster.complete(running, 1)
        assert cluster.states() == ["completed"]
