"""Turns what workers say into ledger records and answers."""

import dataclasses
import functools
import logging
import math
import time
from collections import Counter

from orchestrator.core import messages, records
from orchestrator.core.assignment import Assignment, AttemptOptions, ForkPlan, Resume
from orchestrator.core.error_text import error_summary
from orchestrator.core.messages import Action, Answer, AttemptEnded, GroupReady, Message, Reported
from orchestrator.core.records import Checkpoint, Retraction, Start, StateChange, Verdict, Warned
from orchestrator.core.trial_record import TrialRecord, describe_device
from orchestrator.driver import outcomes
from orchestrator.driver.assignments import assignment_for
from orchestrator.driver.branching import Branching
from orchestrator.driver.micro_batches import MicroBatches
from orchestrator.driver.pauses import Pauses
from orchestrator.driver.program_profiles import ProgramProfiles
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
# Seconds that a trial has to reach a report or a heartbeat once it is asked to stop.
GRACE = 5.0
GRACE_TO_SAVE = 60.0  # when it is known to save, so that waiting keeps its work
GRACE_WHILE_SAVING = 1800.0
GRACE_ON_DRAIN = 600.0  # where Ray knows of no deadline for the node
FROM_OUTSIDE = ("interrupt", "drain", "outage", "budget")  # pauses that have nothing to do with the trial
NO_FORKS = frozenset[int]()
LONGEST_PULSE = 30.0
MOST_WARNINGS = 20  # that are stored for one trial
MOST_UNSCORED = 2  # trials that never give the objective, while none has. One alone may be an odd point


class Coordinator:
    def __init__(self, journal: Journal, planner: Planner) -> None:
        self.journal, self.metrics = journal, tuple(objective.metric for objective in planner.objectives)
        self._follow(planner)
        self.attempts: dict[str, Attempt] = {}  # those that run, by the attempt's uid
        self.halted = False  # no more trials start
        self.holding = False  # none starts for now
        self.failure: str | None = None  # why the sweep gave up
        self.trial_seconds = 0.0
        self._losses: Counter[str] = Counter()
        self._failures = self._unscored = 0
        self._owed: dict[str, Warned] = {}  # to a trial's next attempt, whose start clears its warnings
        self._habits, self._topics = ProgramProfiles(), dict[str, str]()
        self._micro_batches = MicroBatches(journal.history.trials.values())
        self.warn_once = functools.cache(log.warning)

    def _follow(self, planner: Planner) -> None:
        self.planner, self.spec, self.limits = planner, planner.spec, planner.settings.limits
        self.retention, self._pauses = Retention(planner), Pauses(planner)
        self.sharing, self._branching = planner.sharing, Branching(planner, self.retention)

    def replan(self, planner: Planner) -> int:
        """Go on under an edited spec. Gives how many running trials it has no use for, and those pause."""
        planner.sharing.alone = self.sharing.alone
        self._follow(planner)
        unwanted = [attempt for attempt in self.attempts.values() if not planner.adopt(attempt)]
        for attempt in (x for x in unwanted if not x.ending):
            attempt.ending, attempt.notified = StateChange(attempt.id, "paused", "interrupt"), False
            attempt.deadline = time.monotonic() + GRACE_TO_SAVE  # also without a save, since a kill costs its workers
        self.drop_checkpoints(*planner.trials.values())
        self._check_target()
        return len(unwanted)

    def begin(self, attempt: Attempt, slot: int, group: GroupReady) -> Assignment:
        record, trial, settings = attempt.trial.record, attempt.spec, self.spec.settings
        attempt.started, attempt.saves, attempt.retried = time.monotonic(), record.saves, record.state == "failed"
        if attempt.source and attempt.source[1] not in self.journal.history.trials[attempt.source[0]].checkpoints:
            self.planner.without_donor(attempt)  # its checkpoint was dropped while this one waited for a group
            trial = attempt.spec
        device = group.description, trial.recipe.memory_model.precision(trial.config, group.device, group.has_bf16)
        limit = self._micro_batches.limit(attempt, ran_on := describe_device(*device))
        origin, inheritance = self._branching.begin(attempt, f"{ran_on} by {limit.size}" if limit else ran_on)
        anew = origin or not attempt.source
        for name in [x.name for x in record.checkpoints.values() if x.reports > attempt.reports or anew]:
            self.journal.drop(record.id, name)
        if record.reports and not attempt.source:
            attempt.first_step = record.reports[0].step
        if record.starts:
            self.journal.discard_unfinished(record.id)
        source = attempt.source and self.journal.history.trials[attempt.source[0]].checkpoints[attempt.source[1]]
        began = (record.id, time.time(), attempt.reports, bool(source))
        self.journal.emit(Start(*began, attempt.change, slot, *device, trial.recipe.revision, origin))
        self.attempts[attempt.uid] = attempt
        if owed := self._owed.pop(record.id, None):
            self.journal.emit(owed)
        attempt.step, reports = record.step, inheritance.donor.reports if inheritance else record.reports
        self.sharing.refresh()
        if limit:
            self.journal.emit(limit)
        assignment = assignment_for(trial, self.spec, self.journal.history.pins)
        assignment.id, assignment.attempt_id, assignment.start_count = record.id, attempt.uid, record.starts
        assignment.resume = Resume(
            source=attempt.source,
            checkpoint=source or None,
            parent=inheritance,
            step=attempt.change["step"] if attempt.change else reports[-1].step if reports else 0,
            reports=len(reports),
            logged_steps=source.logged if source else {},
            reader_state=source.reader_state if source else {},
        )
        assignment.fork_plan = ForkPlan(
            at=("steps" if trial.recipe.forks_at_any_step else "reports") if attempt.trunk else "",
            steps=attempt.tell_forks(),
        )
        assignment.options = AttemptOptions(
            program_profile=dict(self._habits.of(attempt)),
            max_micro_batch_size=limit.size if limit else 0,
            pulse_every=min((self.limits.stall or math.inf) / 10, LONGEST_PULSE),
        )
        assignment.judging.every_report = settings.scheduler.kind.judges and not attempt.trial.repeat
        assignment.storage.store, assignment.storage.sweep = self.journal.store.location, self.journal.store.name
        return assignment

    def handle(self, attempt: Attempt, message: Message) -> Answer | None:
        """Gives the answer, where the worker waits for one."""
        match message:
            case Reported():
                answer = self._report(attempt, message)
                return answer if message.waits else None
            case messages.SyncRequest():
                self.sharing.refresh()
                return Answer(Action.CONTINUE, forks=attempt.tell_forks())
            case records.Log():
                self.journal.emit(message)
                if attempt.spec.recipe.step_metric in message.metrics:
                    self._advance(attempt, message.step)
            case records.Measured():
                self.journal.emit(message)
                attempt.step = message.step
                if attempt.trunk:
                    self.sharing.measured(attempt.trunk)
            case messages.ForkPoint():
                self._warn_of_miss(attempt, self._branching.saving(attempt, message))
            case records.Artifact() | records.Imported() | records.Attribution() | records.Params():
                self.journal.emit(message)
            case Warned():
                self.warn_once(self._topics.setdefault(topic := message.topic or message.text, message.text))
                if topic not in (known := attempt.trial.record.warnings) and len(known) < MOST_WARNINGS:
                    self.journal.emit(message)
            case Retraction():
                self._retract(attempt, message)
            case messages.ProfileUpdate() if clash := self._habits.learn(attempt, message.profile):
                self.handle(attempt, clash)
            case messages.WroteOutside() if clash := self._habits.wrote(attempt, message.path):
                self.handle(attempt, clash)
            case messages.RunWarning():
                self.warn_once(message.text)
            case messages.Cancelled():
                attempt.ending, attempt.notified = StateChange(attempt.id, "cancelled", "request", message.text), True
            case messages.CanSave():
                attempt.saves = True
            case messages.Saving():
                attempt.saving += 1
            case Checkpoint():
                self._saved(attempt, message)
            case messages.Failed():
                attempt.error = attempt.error or message  # the first is the cause, and the others follow from it
            case AttemptEnded():
                self._end(attempt, message)
        return None

    def _advance(self, attempt: Attempt, step: int) -> None:
        attempt.step = max(attempt.step, step)
        if attempt.trunk:
            self._warn_of_miss(attempt, self.sharing.advance(attempt.trunk, step))

    def _warn_of_miss(self, attempt: Attempt, step: int | None) -> None:
        if step is not None:
            self.warn_once(attempt.spec.recipe.missed_fork_warning.format(step=step))

    def _report(self, attempt: Attempt, message: Reported) -> Answer:
        record, metrics = attempt.trial.record, message.report.metrics
        if outcomes.repeats_the_last(message, record.reports):
            return Answer(Action.CONTINUE)
        if not record.reports and not message.returned and message.report.step > attempt.first_step:
            text = (
                f"Trial {record.id} had no checkpoint, yet went on at step {message.report.step}, perhaps from its "
                "own files. Its score leaves out the earlier steps. Have it save where the sweep takes checkpoints."
            )
            self.handle(attempt, Warned(record.id, text, "resumed by itself"))
        attempt.saves |= message.report.saves
        report = dataclasses.replace(message.report, saves=self._habits.can_pause(attempt))
        recipe = attempt.spec.recipe
        scored = all(math.isfinite(metrics.get(metric, math.nan)) for metric in self.metrics)
        attempt.ending = (
            outcomes.ending_at(report, record.reports, self.metrics, not recipe.reports_objective_later)
            or attempt.ending
        )
        passed = message.inherited and report.progress <= attempt.judged_until
        unjudged = not scored or passed or not self.planner.has(attempt.trial)
        verdict = Action.CONTINUE if unjudged else self.planner.judge(attempt.trial, report)
        # A pause from outside gives way, or the trial would pass this rung unjudged.
        open_ended = not attempt.ending or attempt.ending.reason in FROM_OUTSIDE
        if judged := verdict and message.waits and open_ended and not message.last:
            pruned = StateChange(record.id, "pruned", verdict=prune_verdict(self.spec.settings))
            attempt.ending = StateChange(record.id, "paused", "scheduler") if verdict is Action.PAUSE else pruned
            self._pauses.begin(attempt)
        more_to_come = recipe.knows_run_length and not (attempt.ending or message.last)
        if report.weights and not self.retention.wants_weights(record, report, more_to_come):
            report.weights = None
        self.journal.emit(report)
        if judged and attempt.ending:
            self.journal.emit(Verdict(record.id, attempt.ending.state, attempt.ending.verdict))
        self._check_target()
        if not (message.last or message.inherited):
            self._mind_the_budget(attempt, reported=True)
        self._advance(attempt, report.step)
        attempt.ended_itself = message.last
        if attempt.ending and attempt.ending.reason in FROM_OUTSIDE and report.saves and not message.report.saves:
            return Answer(Action.CONTINUE, bool(report.weights))  # it pauses at its next call that can save
        attempt.notified |= bool(attempt.ending and message.waits)
        sound = attempt.ending and scored and not (message.last or message.inherited)
        awaited = bool(sound and attempt.trunk and self.sharing.is_awaited(attempt.trunk))
        return Answer(
            attempt.action, bool(report.weights), awaited, attempt.tell_forks() if message.waits else NO_FORKS
        )

    def _mind_the_budget(self, attempt: Attempt, reported: bool = False) -> None:
        if not attempt.ending and not self.planner.budget.lets_go_on(attempt.trial, reported):
            self.stop(attempt, StateChange(attempt.id, "paused", "budget"))

    def _retract(self, attempt: Attempt, retraction: Retraction) -> None:
        if attempt.trial.record.changes:
            error = "The trial started again from nothing, so it cannot go on under the values that pbt gave it."
            self.stop(attempt, StateChange(attempt.id, "failed", error=error))
        self.journal.emit(retraction)
        for name in list(attempt.trial.record.checkpoints):
            self.journal.drop(attempt.id, name)
        if self.planner.has(attempt.trial):
            self.planner.scheduler(attempt.trial).reconsider()
        attempt.step = 0
        if attempt.trunk:
            attempt.trunk.exact = False
            self.sharing.changed(attempt.trial)

    def _saved(self, attempt: Attempt, checkpoint: Checkpoint) -> None:
        attempt.parts[checkpoint.name] += 1
        if attempt.parts[checkpoint.name] < attempt.spec.resources.workers:
            return
        del attempt.parts[checkpoint.name]
        attempt.saving -= 1
        self._pauses.saved(attempt)
        attempt.deadline = max(attempt.deadline, time.monotonic() + GRACE)
        if attempt.change and checkpoint.reports == attempt.reports:
            # PBT's new values count only after the next report. A checkpoint before that would resume with the old.
            self.journal.discard(checkpoint.id, checkpoint.name)
        else:
            self._branching.name(attempt, checkpoint)
            self.journal.emit(checkpoint)
            self.sharing.add_point(checkpoint)
        self.drop_checkpoints(attempt.trial)

    def _end(self, attempt: Attempt, ended: AttemptEnded) -> None:
        del self.attempts[attempt.uid]
        change, seconds = self._outcome(attempt, ended), ended.seconds or time.monotonic() - attempt.started
        self.trial_seconds += seconds
        step = attempt.step if attempt.step > attempt.trial.record.step else 0
        self.journal.emit(dataclasses.replace(change, seconds=seconds, time=time.time(), step=step))
        if ended.group_broken or attempt.error or attempt.saves:  # a kill may have lost an earlier attempt's start
            self.journal.discard_unfinished(attempt.id)
        if attempt.error and attempt.error.lost_checkpoint and attempt.source:
            self._forget(attempt.id, attempt.source, attempt.error.text)
        if not self.planner.has(attempt.trial):
            self.planner.budget.charge(attempt.trial.record)
            return
        wanted_back = change.reason == "interrupt" and not self.halted  # one update paused it, and the next undid that
        self.planner.settle(attempt.trial, again=wanted_back or change.reason in ("lost", "drain", "outage", "budget"))
        self.drop_checkpoints(attempt.trial)
        if change.state == "failed":
            # A rerun tries all the old failures first, which would put them in a row.
            self._failures += not (attempt.retried and self.journal.history.counts["completed"])
            self._unscored += not attempt.retried and (attempt.error.unscored if attempt.error else not ended.lost)
            if self._failures >= self.limits.failures:
                self.give_up(f"Giving up after {self._failures} failed trials in a row.")
            elif self._unscored >= MOST_UNSCORED and self._is_hopeless():
                self.give_up(
                    f"Giving up, since no trial has given {self.metrics[0]}. To try more, set limits.failures."
                )
        elif change.state != "paused":
            self._failures = 0
        self._check_target()

    def _forget(self, trial: str, source: tuple[str, str], lack: str) -> None:
        if source[1] in self.journal.history.trials[source[0]].checkpoints:
            self.journal.drop(*source)
        earlier = self.journal.history.trials[trial].resume_point
        then = f"goes back to step {earlier.step}" if earlier else "starts again from nothing"
        then = "goes without it" if self.journal.history.trials[trial].origin and source[0] != trial else then
        self._owed[trial] = Warned(trial, f"The checkpoint {lack}, so trial {trial} {then}.", f"lost {source[1]}")
        log.warning(self._owed[trial].text)

    def _is_hopeless(self) -> bool:
        reports = (report for trial in self.planner.trials.values() for report in trial.record.reports)
        asked = "failures" in self.limits.model_fields_set
        return not asked and not any(all(metric in report.metrics for metric in self.metrics) for report in reports)

    def _outcome(self, attempt: Attempt, ended: AttemptEnded) -> StateChange:
        record, asked, error = attempt.trial.record, attempt.ending, attempt.error
        if ended.lost and record.ending and asked and asked.reason != "request":
            return record.ending
        if asked and (
            asked.state in ("diverged", "failed") or (ended.lost and asked.reason not in (None, "scheduler"))
        ):
            return asked
        if error and error.lost_checkpoint:
            return StateChange(record.id, "paused", "lost")
        if error and error.smaller_micro_batch and asked and asked.state != "paused":
            return asked
        if error and error.smaller_micro_batch:
            self.journal.emit(lowered := self._micro_batches.lower(attempt, error.smaller_micro_batch))
            log.warning(
                f"Trial {record.id} ran out of device memory. It goes on with a micro batch of {lowered.size}, "
                "where later trials of its shape start too."
            )
            return StateChange(record.id, "paused", "lost")
        if ended.lost and attempt.draining:
            return StateChange(record.id, "paused", "drain")
        if ended.lost and self.halted:
            return StateChange(record.id, "paused", "interrupt")
        if ended.lost:
            return self._retry(
                record,
                f"Trial {record.id} lost its workers ({ended.lost}). It continues on a new group.",
                f"The trial lost its workers {self._losses[record.id] + 1} times: {ended.lost}.",
            )
        if error and error.void:
            return self._retry(record, f"{error.text} Trial {record.id} repeats its unsaved work.", error.text)
        if error and error.leftover:
            log.debug("Trial %s failed on a used worker, and is tried on a new one.", record.id)
            return StateChange(record.id, "paused", "lost")
        if error and error.halts:
            self.give_up(error.text)
            return StateChange(record.id, "paused", "interrupt")
        if error and not error.diverged and attempt.trunk and (point := attempt.trunk.borrowed):
            if 0 < attempt.step <= point.step:  # the cache may be to blame
                return self._go_alone(record, point, error.text)
        if error:
            return StateChange(record.id, "diverged" if error.diverged else "failed", error=error.text)
        if asked and ended.stopped:
            return asked
        if not any(all(metric in report.metrics for metric in self.metrics) for report in record.reports):
            return StateChange(
                record.id, "failed", error=outcomes.never_reported(self.metrics, record.reports, ended.returned)
            )
        return StateChange(record.id, "completed")

    def _go_alone(self, record: TrialRecord, point: Checkpoint, error: str) -> StateChange:
        self.sharing.alone.add(record.id)
        text = (
            f"Trial {record.id} could not go on from step {point.step} of trial {point.id}, so it is trained from "
            f"the start: {error_summary(error)}"
        )
        self._owed[record.id] = Warned(record.id, text, "unshared")
        self.warn_once(self._topics.setdefault("unshared", text))
        return StateChange(record.id, "paused", "lost")

    def _retry(self, record: TrialRecord, warning: str, error: str) -> StateChange:
        self._losses[record.id] += 1
        if self._losses[record.id] > self.limits.retries:
            return StateChange(record.id, "failed", error=error)
        log.warning(warning)
        return StateChange(record.id, "paused", "lost")

    def drop_checkpoints(self, *changed: Candidate) -> None:
        """Those that are no longer needed, now that these trials have saved or changed state."""
        borrowed = {x.source for x in self.attempts.values() if x.source and x.source[0] != x.id}
        for record, name in list(self.retention.surplus(filter(self.planner.has, changed))):
            if (record.id, name) in borrowed:
                self.retention.holders[record.id] = self.planner.trials[record.id]
            else:
                self.journal.drop(record.id, name)

    def stop(self, attempt: Attempt, ending: StateChange, patient: bool = True) -> None:
        asked = attempt.ending
        if not asked or asked.reason in ("drain", "outage") or (ending.reason == "request" and asked.state == "paused"):
            attempt.ending, attempt.notified = ending, False
        worth_waiting = patient and self._habits.can_pause(attempt) and attempt.action is Action.PAUSE
        attempt.deadline = min(attempt.deadline, time.monotonic() + (GRACE_TO_SAVE if worth_waiting else GRACE))

    def move(self, attempt: Attempt, seconds: float | None) -> None:
        """Its node goes in so many seconds. Until then the trial may take its time, since a kill would gain nothing."""
        attempt.draining = True
        if not attempt.ending or attempt.ending.reason == "outage":
            attempt.ending, attempt.notified = StateChange(attempt.id, "paused", "drain"), False
            attempt.deadline = time.monotonic() + max(GRACE_ON_DRAIN if seconds is None else seconds, GRACE)

    def hold(self) -> None:
        """While the store is down. A trial that cannot save runs on, since stopping it would lose more."""
        self.holding = True
        for attempt in self.attempts.values():
            if not attempt.ending and self._habits.can_pause(attempt):
                attempt.ending = StateChange(attempt.id, "paused", "outage")

    def halt(self, why: str = "", spare: Candidate | None = None) -> None:
        """Start no more trials, and pause those that run."""
        if why and not self.halted:
            log.info(why)
        self.halted = True
        for attempt in self.attempts.values():
            if attempt.trial is not spare:
                self.stop(attempt, StateChange(attempt.id, "paused", "interrupt"))

    def give_up(self, why: str) -> None:
        log.debug("Giving up: %s", why)
        self.failure = self.failure or why
        self.halt()

    def _check_target(self) -> None:
        if (trial := self.planner.on_target) and not self.halted:
            self.halt(f"Trial {trial.record.id} has reached the target.", spare=trial)

    def cancel(self, name: str) -> None:
        trial, ending = self.planner.trials.get(name), StateChange(name, "cancelled", "request", time=time.time())
        if attempt := next((x for x in self.attempts.values() if x.id == name), None):
            self.stop(attempt, ending)
        elif trial and trial.record.state in ("pending", "paused", "failed"):
            self.journal.emit(ending)
            self.planner.withdraw(trial)
            self.drop_checkpoints(trial)

    def overdue(self) -> list[Attempt]:
        """Applies limits.trial_time and the budget, and gives the attempts whose groups must be killed."""
        now, limit = time.monotonic(), self.limits.trial_time
        for attempt in self.attempts.values():
            self._mind_the_budget(attempt)
            told = attempt.ending and attempt.ending.reason == "trial_time"
            if limit and not told and attempt.trial.record.clock + now - attempt.started > limit:
                error = f"The trial ran past limits.trial_time, {limit:g} s."
                self.stop(attempt, StateChange(attempt.id, "cancelled", "trial_time", error, limit), patient=False)
            if attempt.ending and self.journal.outage > 2 * GRACE:  # it may be waiting with files that S3 lacks
                attempt.deadline = max(attempt.deadline, now + GRACE_TO_SAVE)
        return [x for x in self.attempts.values() if now > x.deadline + (GRACE_WHILE_SAVING if x.saving > 0 else 0)]
