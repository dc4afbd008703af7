"""The driver's decisions, asked for directly: without a journal, a planner or a cluster."""

import math

import pytest

from orchestrator.core.messages import Action, AttemptEnded, Failed, Reported
from orchestrator.core.records import Checkpoint, Report, StateChange, Verdict
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.policies import attempt_end, giving_up, reports, stops
from orchestrator.spec.settings import Limits

OBJECTIVES = ("loss",)


def paused(reason):
    return StateChange("t", "paused", reason)


PRUNED = StateChange("t", "pruned")
DIVERGED = StateChange("t", "diverged", error="loss was nan")
CANCELLED = StateChange("t", "cancelled", "request")
OUT_OF_TIME = StateChange("t", "cancelled", "trial_time")


def report(step=1, metrics=None, **fields):
    metrics = {"loss": 1.0} if metrics is None else metrics
    return Report(id="t", step=step, progress=step, metrics=metrics, time=0.0, **fields)


def record(**fields):
    definition = {"id": "t", "group": "g", "lineage": None, "seed": 0, "place": 0}
    return TrialRecord(**definition, params={}, written={}, config={}, inputs={}, **{"reports": [report()], **fields})


# How an attempt ended

RETURNED = AttemptEnded()
STOPPED = AttemptEnded(stopped=True)
LOST = AttemptEnded(lost="its node died")
OUT_OF_MEMORY = Failed("no memory", smaller_micro_batch=4)
FORK_POINT = Checkpoint(name="step-5", step=5, reports=1, resumable=True, id="donor")


def decide(message=RETURNED, **facts):
    facts = {"record": record(), "max_retries": 2, **facts}
    return attempt_end.decide(attempt_end.EndedAttempt(message=message, objectives=OBJECTIVES, **facts))


@pytest.mark.parametrize(
    ("facts", "state", "reason"),
    [
        ({}, "completed", None),
        ({"record": record(reports=[])}, "failed", None),
        ({"requested": PRUNED, "message": STOPPED}, "pruned", None),
        ({"requested": paused("interrupt"), "message": STOPPED}, "paused", "interrupt"),
        ({"requested": paused("interrupt")}, "completed", None),  # it ended before it heard
        ({"requested": DIVERGED}, "diverged", None),
        ({"requested": DIVERGED, "error": Failed("later")}, "diverged", None),
        ({"requested": PRUNED, "error": Failed("while saving")}, "failed", None),
        ({"error": Failed("nan", diverged=True)}, "diverged", None),
        ({"error": Failed("gone", lost_checkpoint=True)}, "paused", "lost"),
        ({"error": Failed("twice", leftover=True)}, "paused", "lost"),
        ({"message": LOST, "was_draining": True}, "paused", "drain"),
        ({"message": LOST, "sweep_halted": True}, "paused", "interrupt"),
        ({"message": LOST, "requested": OUT_OF_TIME}, "cancelled", "trial_time"),
        ({"message": LOST, "requested": paused("budget")}, "paused", "budget"),
        ({"error": OUT_OF_MEMORY, "requested": PRUNED}, "pruned", None),
    ],
)
def test_endings_that_ask_for_nothing_else(facts, state, reason):
    decision = decide(**facts)
    assert (decision.change.state, decision.change.reason) == (state, reason)
    assert not (decision.uses_retry or decision.smaller_micro_batch or decision.stop_sharing or decision.give_up)


@pytest.mark.parametrize("facts", [{"message": LOST}, {"error": Failed("A file was edited.", void=True)}])
@pytest.mark.parametrize(("retries_used", "state"), [(0, "paused"), (1, "paused"), (2, "failed")])
def test_a_loss_is_retried_up_to_the_limit(facts, retries_used, state):
    decision = decide(retries_used=retries_used, **facts)
    assert decision.uses_retry
    assert decision.change.state == state
    assert bool(decision.warning) == (state == "paused")


def test_the_last_loss_says_how_many_there_were():
    assert decide(LOST, retries_used=2).change.error == "The trial lost its workers 3 times: its node died."


@pytest.mark.parametrize(
    ("verdict", "requested", "state", "reason"),
    [
        ("pruned", PRUNED, "pruned", None),
        ("pruned", CANCELLED, "cancelled", "request"),
        ("paused", paused("scheduler"), "paused", "lost"),  # its checkpoint was never stored
    ],
)
def test_a_schedulers_verdict_outlives_the_workers_only_with_its_checkpoint(verdict, requested, state, reason):
    change = decide(LOST, record=record(judged=Verdict("t", verdict, None)), requested=requested).change
    assert (change.state, change.reason) == (state, reason)


@pytest.mark.parametrize("requested", [None, paused("interrupt")])
def test_running_out_of_memory_lowers_the_micro_batch_and_uses_no_retry(requested):
    assert decide(error=OUT_OF_MEMORY, requested=requested) == attempt_end.Decision(
        paused("lost"), smaller_micro_batch=4
    )


def test_an_error_that_every_trial_would_meet_ends_the_sweep_and_spares_the_trial():
    decision = decide(error=Failed("The disk is full.", halts=True))
    assert decision == attempt_end.Decision(paused("interrupt"), give_up="The disk is full.")


@pytest.mark.parametrize(("step", "state"), [(0, "failed"), (5, "paused"), (6, "failed")])
def test_a_branch_that_fails_at_its_fork_point_is_trained_alone(step, state):
    decision = decide(error=Failed("bad state"), fork_point=FORK_POINT, step=step)
    assert decision.change.state == state
    assert (decision.stop_sharing is not None) == (state == "paused")


@pytest.mark.parametrize(
    ("change", "halted", "requeued"),
    [
        (paused("lost"), False, True),
        (paused("budget"), False, True),
        (paused("scheduler"), False, False),
        (paused("interrupt"), False, True),
        (paused("interrupt"), True, False),
        (PRUNED, False, False),
    ],
)
def test_who_goes_back_to_the_queue(change, halted, requeued):
    assert attempt_end.is_requeued(change, halted) == requeued


# Giving up


def counted(states, is_retry=False, completed_trials=0, lacked_objective=False):
    counter = giving_up.FailureCounter()
    for state in states:
        counter.count(state, is_retry=is_retry, completed_trials=completed_trials, lacked_objective=lacked_objective)
    return counter


@pytest.mark.parametrize(
    ("states", "options", "streak"),
    [
        (["failed", "failed"], {}, 2),
        (["failed", "paused", "failed"], {}, 2),
        (["failed", "pruned", "failed"], {}, 1),
        (["failed", "failed"], {"is_retry": True}, 2),
        (["failed", "failed"], {"is_retry": True, "completed_trials": 1}, 0),
    ],
)
def test_the_streak_of_failures(states, options, streak):
    assert counted(states, **options).streak == streak


@pytest.mark.parametrize(
    ("counter", "limits", "all_reports", "said"),
    [
        (counted(["failed"] * 4), Limits(), [], None),
        (counted(["failed"] * 5), Limits(), [], "after 5 failed trials"),
        (counted(["failed"], lacked_objective=True), Limits(), [], None),
        (counted(["failed"] * 2, lacked_objective=True), Limits(), [], "no trial has given loss"),
        (counted(["failed"] * 2, lacked_objective=True), Limits(), [report()], None),
        (counted(["failed"] * 2, lacked_objective=True), Limits(failures=5), [], None),
        (counted(["failed"] * 2, lacked_objective=True, is_retry=True), Limits(), [], None),
    ],
)
def test_when_to_give_up(counter, limits, all_reports, said):
    reason = counter.reason_to_give_up(limits, OBJECTIVES, all_reports)
    assert said in reason if said else reason is None


@pytest.mark.parametrize(
    ("error", "message", "lacked"),
    [
        (None, RETURNED, True),
        (None, LOST, False),
        (Failed("no loss", unscored=True), RETURNED, True),
        (Failed("a bug"), RETURNED, False),
    ],
)
def test_which_failures_lacked_the_objective(error, message, lacked):
    assert giving_up.failed_for_lack_of_objective(error, message) == lacked


# Reports


@pytest.mark.parametrize(
    ("metrics", "earlier", "must_have_objective", "state"),
    [
        ({"loss": 1.0, "other": math.nan}, [], True, None),
        ({"loss": math.nan}, [], True, "diverged"),
        ({"loss": -math.inf}, [], False, "diverged"),
        ({"los": 1.0}, [], True, "failed"),
        ({"los": 1.0}, [], False, None),
        ({"los": 1.0}, [report()], True, None),
    ],
)
def test_reports_that_end_a_trial(metrics, earlier, must_have_objective, state):
    ending = reports.fatal_ending(report(2, metrics), earlier, OBJECTIVES, must_have_objective)
    assert (ending and ending.state) == state


@pytest.mark.parametrize(("returned", "loss", "repeats"), [(True, 1.0, True), (True, 2.0, False), (False, 1.0, False)])
def test_a_return_value_may_repeat_the_last_report(returned, loss, repeats):
    message = Reported(report(2, {"loss": loss}), returned=returned)
    assert reports.repeats_last_report(message, [report(1, {"loss": 1.0, "accuracy": 0.5})]) == repeats


@pytest.mark.parametrize(
    ("verdict", "flags", "ending", "applies"),
    [
        (Action.STOP, {"waits": True}, None, True),
        (Action.PAUSE, {"waits": True}, paused("interrupt"), True),
        (Action.STOP, {"waits": True}, CANCELLED, False),
        (Action.STOP, {"waits": True, "last": True}, None, False),
        (Action.STOP, {}, None, False),
        (Action.CONTINUE, {"waits": True}, None, False),
    ],
)
def test_when_a_schedulers_verdict_applies(verdict, flags, ending, applies):
    assert reports.verdict_applies(verdict, Reported(report(), **flags), ending) == applies


@pytest.mark.parametrize(
    ("ending", "can_pause", "this_call_saves", "action"),
    [
        (paused("drain"), True, True, Action.PAUSE),
        (paused("drain"), True, False, Action.CONTINUE),  # a later call can save
        (paused("drain"), False, False, Action.PAUSE),
        (paused("scheduler"), True, False, Action.PAUSE),
    ],
)
def test_an_external_pause_waits_for_a_call_that_can_save(ending, can_pause, this_call_saves, action):
    message = Reported(report(saves=this_call_saves), waits=True)
    reply = reports.reply_to(message, report(saves=can_pause), ending=ending, action=Action.PAUSE, is_scored=True)
    assert reply.action == action
    assert reply.delivers_ending == (action == Action.PAUSE)


@pytest.mark.parametrize(
    ("ending", "is_scored", "flags", "reusable"),
    [
        (PRUNED, True, {}, True),
        (None, True, {}, False),
        (DIVERGED, False, {}, False),
        (PRUNED, True, {"last": True}, False),
        (PRUNED, True, {"inherited": True}, False),
    ],
)
def test_only_a_sound_state_is_offered_to_other_trials(ending, is_scored, flags, reusable):
    message = Reported(report(), waits=True, **flags)
    reply = reports.reply_to(message, report(weights="w"), ending=ending, action=Action.STOP, is_scored=is_scored)
    assert reply.save_weights
    assert reply.has_reusable_state == reusable


# Stops


@pytest.mark.parametrize(
    ("new", "current", "overrides"),
    [
        (paused("interrupt"), None, True),
        (paused("interrupt"), paused("drain"), True),
        (paused("budget"), paused("outage"), True),
        (paused("interrupt"), paused("scheduler"), False),
        (OUT_OF_TIME, paused("interrupt"), False),
        (CANCELLED, paused("scheduler"), True),
        (CANCELLED, PRUNED, False),
    ],
)
def test_which_request_to_stop_holds(new, current, overrides):
    assert stops.overrides(new, current) == overrides


@pytest.mark.parametrize(("current", "overrides"), [(None, True), (paused("outage"), True), (PRUNED, False)])
def test_a_drain_replaces_only_a_pause_for_an_outage(current, overrides):
    assert stops.drain_overrides(current) == overrides


@pytest.mark.parametrize(("node_seconds", "grace"), [(None, stops.GRACE_ON_DRAIN), (120, 120), (1, stops.GRACE)])
def test_a_draining_trial_has_its_nodes_time(node_seconds, grace):
    assert stops.drain_grace_period(node_seconds) == grace


def test_saving_and_outages_put_the_kill_off():
    assert stops.grace_period(will_save=True) > stops.grace_period(will_save=False)
    assert stops.is_overdue(deadline=100, now=101, is_saving=False)
    assert not stops.is_overdue(deadline=100, now=101, is_saving=True)
    assert stops.deadline_after_checkpoint(deadline=100, now=200) == 200 + stops.GRACE
    assert stops.deadline_during_outage(deadline=100, now=200, outage_seconds=1) == 100
    assert stops.deadline_during_outage(deadline=100, now=200, outage_seconds=60) == 200 + stops.GRACE_TO_SAVE


@pytest.mark.parametrize(
    ("current", "seconds", "limit", "cancelled"),
    [(None, 11, 10, True), (None, 10, 10, False), (None, 11, None, False), (OUT_OF_TIME, 11, 10, False)],
)
def test_the_time_limit_cancels_once(current, seconds, limit, cancelled):
    assert (stops.time_limit_ending("t", current, seconds, limit) is not None) == cancelled
