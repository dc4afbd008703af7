"""The mailbox's own logic, on a plain event loop."""

import asyncio
import functools
from unittest import mock

import pytest
import ray

from orchestrator.cluster.mailbox import Mailbox
from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import (
    Action,
    Answer,
    AttemptEnded,
    Cancelled,
    GroupClosed,
    GroupReady,
    Notice,
    Posted,
    Reported,
)
from orchestrator.core.records import Report

READY = GroupReady(0, "cpu", "cpu", False)
QUESTION = Posted("t.1", [Reported(Report("t", 1, 1, {"loss": 1}, 0), waits=True)])


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 60)))


@pytest.fixture
def box(monkeypatch):
    monkeypatch.setattr(ray, "kill", mock.Mock())
    return Mailbox()


def worker(error=None):
    return mock.Mock(__ray_ready__=mock.Mock(remote=mock.AsyncMock(side_effect=error)))


async def waiting(call):
    """Starts a call, and checks that it does not return yet."""
    task = asyncio.ensure_future(call)
    for _ in range(5):
        await asyncio.sleep(0)
    assert not task.done()
    return task


async def joined(box, *workers):
    return await asyncio.gather(*(box.join(0, rank, len(workers), x, rank) for rank, x in enumerate(workers)))


@on_a_loop
async def test_ranks_meet_in_order_and_are_ready_together(box):
    second = await waiting(box.join(0, 1, 2, worker(), "b"))
    assert await box.join(0, 0, 2, worker(), "a") == await second == ["a", "b"]
    events = await waiting(box.receive())
    takes = [await waiting(box.take(0, 0, READY))]
    assert not events.done()
    takes.append(await waiting(box.take(0, 0, READY)))
    assert await events == [READY]
    await box.assign(0, assignment := Assignment("t"))
    assert await asyncio.gather(*takes) == [assignment] * 2


@on_a_loop
async def test_an_assignment_waits_for_a_late_rank_and_is_given_once(box):
    await box.assign(0, first := Assignment("a"))
    assert await box.take(0, 0) is first
    ended = Posted("a.1", [AttemptEnded()])
    following = await waiting(box.take(0, 1, ended))
    assert await box.receive() == [ended]
    await box.assign(0, second := Assignment("b"))
    assert await following is second


@on_a_loop
async def test_each_question_gets_its_own_answer_from_its_own_group(box):
    for action in (Action.CONTINUE, Action.STOP):
        asked = await waiting(box.post(0, QUESTION))
        await box.answer(1, Answer(Action.PAUSE))
        await box.answer(0, Answer(action))
        assert await asked == Answer(action)


@on_a_loop
async def test_a_notice_is_heard_once_even_by_a_late_listener(box):
    await box.notify(0, Notice("t.1", Action.PAUSE))
    known = await box.listen(0, None)
    assert known == Notice("t.1", Action.PAUSE)
    listening = await waiting(box.listen(0, known))
    await box.notify(0, Notice("t.1", Action.STOP))
    assert await listening == Notice("t.1", Action.STOP)


@on_a_loop
async def test_forks_and_a_stop_do_not_undo_each_other(box):
    for notice in (
        Notice("t.1", forks=frozenset([5])),
        Notice("t.1", Action.STOP),
        Notice("t.1", forks=frozenset([9])),
    ):
        await box.notify(0, notice)
    assert await box.listen(0, None) == Notice("t.1", Action.STOP, frozenset([5, 9]))
    await box.notify(0, Notice("t.2", Action.PAUSE))
    assert await box.listen(0, None) == Notice("t.2", Action.PAUSE)


@on_a_loop
async def test_closing_frees_all_who_wait_and_is_the_groups_last_event(box):
    await joined(box, member := worker())
    await box.register_run(0, controller := mock.Mock(), None)
    calls = [await waiting(call) for call in (box.post(0, QUESTION), box.take(0, 0), box.listen(0, None))]
    await box.close(closed := GroupClosed(0, "first cause"))
    await box.close(GroupClosed(0, "second cause"))
    await box.post(0, Posted("t.1", [Cancelled("too late")]))
    assert await asyncio.gather(*calls) == [None] * 3 and await box.receive() == [QUESTION, closed]
    ray.kill.assert_called_once_with(member)
    controller.abort.remote.assert_called_once()


@on_a_loop
async def test_a_group_that_was_closed_before_it_started_is_aborted(box):
    await box.close(GroupClosed(0, "not needed"))
    await box.register_run(0, controller := mock.Mock(), None)
    controller.abort.remote.assert_called_once()
    assert await box.join(0, 0, 1, worker(), "a") is None


@on_a_loop
async def test_a_group_that_waits_for_room_stops_waiting_when_it_is_closed(box):
    with mock.patch.object(ray.util, "remove_placement_group") as remove:
        await box.register_run(0, controller := mock.Mock(), "placement")
        await box.register_run(0, controller, None)
        await box.close(GroupClosed(0, "other work needed its resources"))
    remove.assert_called_once_with("placement")
    ray.kill.assert_called_once_with(controller)


@pytest.mark.parametrize("error", [None, ray.exceptions.ActorDiedError()], ids=["alive", "dead"])
@on_a_loop
async def test_a_broken_collective_is_a_loss_only_if_a_rank_has_died(box, error):
    await joined(box, worker(), worker(error))
    await box.post(0, Posted("t.1", [AttemptEnded(group_broken=True)]))
    assert (await box.receive())[0].messages[0].lost == (error and "a worker process died")


@on_a_loop
async def test_tune_collects_each_result_once_and_in_order(box):
    await box.publish([("a.1", [1, 2]), ("b.1", [9]), ("a.1", [3])])
    assert await box.collect("a.1") == [1, 2, 3]
    later = await waiting(box.collect("a.1"))
    await box.publish([("a.1", [4])])
    assert (await later, await box.collect("b.1")) == ([4], [9])


@on_a_loop
async def test_only_an_idle_group_is_given_its_grace_before_it_is_killed(box):
    await joined(box, worker())
    await waiting(box.take(0, 0, Posted("t.1", [AttemptEnded()]), grace=1000))
    (await waiting(box.close(GroupClosed(0, "not needed")))).cancel()
    ray.kill.assert_not_called()
    await box.assign(0, Assignment("next"))
    await box.close(GroupClosed(0, "stalled"))
    ray.kill.assert_called_once()
