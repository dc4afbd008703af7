"""The last trials of a sweep with a proxy borrow the cores of its idle slots."""

import pytest
import torch

from orchestrator.core.messages import GroupReady
from orchestrator.driver import dispatcher
from orchestrator.driver.capacity import Shape
from orchestrator.driver.idle_cores import share_out
from orchestrator.driver.pool import WorkerGroup
from orchestrator.training.borrowed_threads import BorrowedThreads
from tests.support.scripted import PATIENCE, ScriptedCluster, driving


def group(node="a", device="cpu", workers=1, cpus=1.0, borrows=True):
    shape = Shape(workers=workers, device=device, bundle=(("CPU", cpus),))
    hardware = GroupReady(0, device, device, False, (node,))
    return WorkerGroup(number=0, shape=shape, slot=0, hardware=hardware, may_borrow_cores=borrows)


def test_idle_slots_are_shared_evenly_within_each_node():
    first, second, far = group(), group(), group("b")
    idle = [group(), group(), group(), group("c")]
    assert share_out([first, second, far], idle) == {first: [idle[0], idle[2]], second: [idle[1]], far: []}


@pytest.mark.parametrize("other", [{"device": "gpu"}, {"workers": 2}])
def test_only_single_workers_on_cpus_borrow_and_lend(other):
    borrower = group()
    assert share_out([group(**other), group(borrows=False)], [group()]) == {}
    assert share_out([borrower], [group(**other), group(cpus=0.5)]) == {borrower: []}


def test_the_driver_lends_an_idle_slot_keeps_it_and_takes_it_back(tmp_path, monkeypatch):
    def start_on_one_node(cluster, number, shape, keep_off):
        cluster.driver.events.put(GroupReady(number, "cpu", "cpu", False, ("node",)))

    monkeypatch.setattr(ScriptedCluster, "start_group", start_on_one_node)
    monkeypatch.setattr(dispatcher, "LINGER", 0)
    with driving(tmp_path, space={"params.x": [0, 1]}) as cluster:
        long, short = cluster.take(), cluster.take()
        assert not long.options.may_borrow_cores
        cluster.driver._dispatcher.busy[long.attempt_id].may_borrow_cores = True
        cluster.complete(short, 1)
        assert cluster.loans.get(timeout=PATIENCE) == (long.attempt_id, 1)
        cluster.update(space={"params.x": [0, 1, 2]})
        added = cluster.take()
        assert cluster.groups[added.attempt_id] == cluster.groups[short.attempt_id]
        assert cluster.loans.get(timeout=PATIENCE) == (long.attempt_id, 0)


def threads_by_step(lent_by_step, seconds_with_loan):
    """Return the threads that each step gets beside the worker's own. A step without them takes a quarter second."""
    own = torch.get_num_threads()
    state = {"now": 0.0, "lent": 0}
    threads = BorrowedThreads(lambda: state["lent"], clock=lambda: state["now"])
    borrowed = []
    for state["lent"] in lent_by_step:
        with threads.step(tokens=100):
            borrowed.append(torch.get_num_threads() - own)
            state["now"] += seconds_with_loan if borrowed[-1] else 0.25
    threads.give_back()
    assert torch.get_num_threads() == own
    return borrowed


def test_a_trial_times_itself_and_then_follows_the_loan():
    assert threads_by_step([1, 1, 1, 1, 2, 0, 1], seconds_with_loan=0.125) == [0, 0, 0, 1, 2, 0, 1]


def test_a_loan_that_slows_the_steps_is_tried_ever_more_rarely():
    borrowed = threads_by_step([1] * 24, seconds_with_loan=1.0)
    assert [step for step, count in enumerate(borrowed) if count] == [3, 6, 11, 20]
