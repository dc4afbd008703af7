"""Routes workers' messages to the ledger and the planner, and applies what the policies decide about them.

An attempt is one stay of a trial on a worker group, and its `ending` is the state change that it has been asked to end
with. Its `trunk` is set if other trials can start from its checkpoints. `branching` explains the terms for that.
"""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable

from orchestrator.core import messages, records
from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Action, Answer, AttemptEnded, GroupReady, Message, Reported
from orchestrator.core.records import Checkpoint, Report, Retraction, StateChange, Verdict, Warned
from orchestrator.core.scoring.objective import constraints_of, has_finite_values, reported_metrics
from orchestrator.core.scoring.standing import constrained_value, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver import unused_seed
from orchestrator.driver.assignments import FileTransfer
from orchestrator.driver.attempt_start import AttemptStarter
from orchestrator.driver.branching import Branching
from orchestrator.driver.checkpoint_removal import CheckpointRemover
from orchestrator.driver.checkpoints import CheckpointHandler
from orchestrator.driver.evaluations import EvaluationKeeper
from orchestrator.driver.labels import Labels
from orchestrator.driver.micro_batches import MicroBatchLimits
from orchestrator.driver.pauses import PauseTimer
from orchestrator.driver.policies import attempt_end, giving_up, reports, stops
from orchestrator.driver.program_profiles import ProgramProfiles, restart_note
from orchestrator.driver.read_intake import used_record
from orchestrator.driver.score_keeping import ScoreKeeper
from orchestrator.driver.trial_warnings import TrialWarnings
from orchestrator.search.attempt import Attempt
from orchestrator.search.candidate import Candidate
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
NO_FORKS: frozenset[int] = frozenset()


class Coordinator:
    """Follows the running attempts of one run. It knows nothing of worker groups, so tests can play the workers.

    Attributes:
        attempts: The attempts that are running, by uid.
        begin_listeners: Functions that are called with each attempt that begins.
        halted: No more trials start in this run.
        holding: No trial starts for now, since the store is down.
        failure: Why the sweep gave up, if it has.
        trial_seconds: The length of all attempts that have ended.
    """

    def __init__(self, journal: Journal, planner: Planner) -> None:
        self.journal = journal
        self.attempts: dict[str, Attempt] = {}
        self.begin_listeners: list[Callable[[Attempt], None]] = []
        self.halted = False
        self.holding = False
        self.failure: str | None = None
        self.trial_seconds = 0.0
        self.warnings = TrialWarnings(journal)
        self._objectives = reported_metrics(planner.objectives)
        self._retries_used: Counter[str] = Counter()  # by the trial's id
        self._failures = giving_up.FailureCounter()
        self._profiles = ProgramProfiles()
        self._micro_batches = MicroBatchLimits(journal.history.trials.values())
        self._remover = CheckpointRemover(journal)
        self._announced_on_target: Candidate | None = None
        self._scores = ScoreKeeper(journal)
        self._labels = Labels(journal.history)
        self._evaluations = EvaluationKeeper(journal, self.warnings)
        self._disowned: set[str] = set()  # the uids of running evaluations that an update has no use for
        self._use_planner(planner)
        for replicates in planner.groups.values():
            self._give_up_if_seed_is_unused(replicates)
        self._stop_if_series_is_unclear()

    def _use_planner(self, planner: Planner) -> None:
        """Set up all that depends on the spec, which an update can replace."""
        self.planner = planner
        self.spec = planner.spec
        self.limits = planner.settings.limits
        self._sharing = planner.sharing
        self._profiles.recall(planner.trials.values(), planner.history)
        self._retention = Retention(planner)
        self._scores.use_planner(planner, self._retention)
        self._pause_timer = PauseTimer(planner)
        self._branching = Branching(planner, self._retention)
        self._checkpoints = CheckpointHandler(self.journal, self._remover, planner, self._retention, self._branching)
        self._starter = AttemptStarter(
            self.journal, self._remover, planner, self._branching, self._micro_batches, self._profiles
        )

    def replan(self, planner: Planner) -> int:
        """Go on under an edited spec. Pause the running trials that it has no use for, and return their number."""
        # The trials that must train all their steps themselves still must under the new planner.
        planner.sharing.alone = self._sharing.alone
        self._use_planner(planner)
        unwanted = [attempt for attempt in self.attempts.values() if not planner.adopt(attempt)]
        self._disowned = {attempt.uid for attempt in unwanted if attempt.evaluation}
        for attempt in unwanted:
            if not attempt.ending:
                _request_ending(attempt, StateChange(id=attempt.id, state="paused", reason="interrupt"))
                # Even a trial that cannot save gets this long, since a kill would cost its warm workers.
                attempt.deadline = time.monotonic() + stops.GRACE_TO_SAVE
        self.drop_checkpoints(*planner.trials.values())
        self._pause_for_target()
        return len(unwanted)

    def begin(
        self,
        attempt: Attempt,
        slot: int,
        group: GroupReady,
        files_for: Callable[[TrialSpec], FileTransfer] = lambda trial: FileTransfer(),
    ) -> Assignment:
        """Record that an attempt starts on a group, and return what its workers are told.

        `files_for` gives the files to send along. It is asked last, since starting can change a trial's PBT values.
        """
        attempt.started = time.monotonic()
        if attempt.evaluation:
            self.attempts[attempt.uid] = attempt
            assignment = self._evaluations.begin(attempt, self.spec, files_for(attempt.spec))
        else:
            assignment = self._begin_training(attempt, slot, group, files_for)
        self._labels.add(attempt, assignment)
        for listener in self.begin_listeners:
            listener(attempt)
        return assignment

    def _begin_training(
        self, attempt: Attempt, slot: int, group: GroupReady, files_for: Callable[[TrialSpec], FileTransfer]
    ) -> Assignment:
        start = self._starter.prepare(attempt, group)
        self.journal.emit(self._starter.start_record(attempt, start, slot, now=time.time()))
        self.attempts[attempt.uid] = attempt
        self.warnings.store_deferred(attempt.id)
        attempt.step = attempt.trial.record.step
        self._sharing.refresh()
        self._profiles.update(attempt, self._scores.begin(attempt))
        if start.micro_batch:
            self.journal.emit(start.micro_batch)
        return self._starter.assignment(attempt, start, files_for(attempt.spec))

    # Messages

    def handle(self, attempt: Attempt, message: Message) -> Answer | None:
        """Take in one message of an attempt. Return the answer if the worker waits for one."""
        if not attempt.evaluation:
            return self._handle_training(attempt, message)
        if isinstance(message, AttemptEnded):
            self._on_end_of_evaluation(attempt, message)
            return None
        return self._evaluations.handle(attempt, message)

    def _on_end_of_evaluation(self, attempt: Attempt, message: AttemptEnded) -> None:
        """Record an evaluation's result or have it run again, and end the sweep if too many have failed."""
        del self.attempts[attempt.uid]
        self.trial_seconds += message.seconds
        if attempt.uid in self._disowned:
            self._evaluations.forget(attempt)
            return
        has_result = self._evaluations.end(attempt, message, self.limits.retries)
        self.planner.settle_evaluation(attempt, again=not has_result)
        self.drop_checkpoints(attempt.trial)
        halting_error = attempt.error.text if attempt.error and attempt.error.halts else None
        reason = halting_error or self._evaluations.reason_to_give_up(self.limits)
        if reason:
            self.give_up(reason)
        self._pause_for_target()

    @property
    def _training(self) -> list[Attempt]:
        """The running attempts that are no evaluations."""
        return [attempt for attempt in self.attempts.values() if not attempt.evaluation]

    def _handle_training(self, attempt: Attempt, message: Message) -> Answer | None:
        match message:
            case Reported():
                answer = self._on_report(attempt, message)
                return answer if message.waits else None
            case messages.SyncRequest():
                self._sharing.refresh()
                return Answer(action=Action.CONTINUE, forks=attempt.tell_forks())
            case records.Log() | records.LogBatch():
                self._on_log(attempt, message)
            case AttemptEnded():
                self._on_end(attempt, message)
            case Checkpoint():
                self._on_checkpoint_part(attempt, message)
            case messages.ForkPoint():
                self._warn_of_missed_fork(attempt, self._branching.expect_fork_point(attempt, message))
            case records.Measured():
                self._on_measured(attempt, message)
            case Retraction():
                self._on_retraction(attempt, message)
            case messages.ReadsSeen():
                self.journal.emit(used_record(attempt.id, attempt.spec, message.reads, self.journal.history.reads))
            case records.Artifact() | records.Attribution() | records.Params():
                self.journal.emit(message)
            case records.Unsaved() | messages.FinalSave() | records.ScoredAtLast() | records.SeriesRead():
                self._scores.handle(attempt, message)
            case _:
                self._take_note(attempt, message)
        return None

    def _take_note(self, attempt: Attempt, message: Message) -> None:
        """Take in a message that needs no answer and is not a result: a warning, or a fact about the attempt."""
        match message:
            case Warned():
                self._warn(attempt, message)
            case messages.RunWarning():
                self.warnings.warn_once(message.text)
            case messages.ProfileUpdate():
                self._profiles.update(attempt, message.profile)
            case messages.WroteOutside():
                self._warn(attempt, self._profiles.note_write(attempt, message.path))
            case messages.Cancelled():
                attempt.ending = StateChange(id=attempt.id, state="cancelled", reason="request", error=message.text)
                attempt.notified = True  # the trial has ended itself, so it needs no notice to stop
            case messages.Pruned():
                attempt.ending = StateChange(id=attempt.id, state="pruned", reason="request")
                attempt.notified = True
            case messages.CanSave():
                attempt.saves = True
            case messages.CanPauseAtOnce():
                attempt.pauses_at_once = True
            case messages.Saving():
                attempt.saving += 1
            case messages.Failed() if attempt.error is None:  # the first is the cause, and the others follow from it
                attempt.error = message

    def _warn(self, attempt: Attempt, warning: Warned | None) -> None:
        if warning:
            self.warnings.add(attempt.trial.record, warning)

    def _warn_of_missed_fork(self, attempt: Attempt, step: int | None) -> None:
        """Warn that the attempt did not save at `step`, where another trial was to start. None means no miss."""
        if step is not None:
            self.warnings.warn_once(attempt.spec.recipe.missed_fork_warning.format(step=step))

    def _advance(self, attempt: Attempt, step: int) -> None:
        """Note that training has reached a step, for the trials that wait to branch off."""
        attempt.step = max(attempt.step, step)
        if attempt.trunk:
            self._warn_of_missed_fork(attempt, self._sharing.advance(attempt.trunk, step))

    def _on_log(self, attempt: Attempt, logged: records.Log | records.LogBatch) -> None:
        self.journal.emit(logged)
        step_metric = attempt.spec.recipe.step_metric
        if not step_metric:
            return
        logs = logged.logs if isinstance(logged, records.LogBatch) else [(logged.step, logged.metrics, logged.time)]
        for step, metrics, _ in logs:
            if step_metric in metrics:
                self._advance(attempt, step)

    def _on_measured(self, attempt: Attempt, measured: records.Measured) -> None:
        self.journal.emit(measured)
        attempt.step = measured.step
        if attempt.trunk:
            self._sharing.measured(attempt.trunk)

    def _on_checkpoint_part(self, attempt: Attempt, checkpoint: Checkpoint) -> None:
        """Take in one rank's part of a checkpoint, and record the checkpoint once it is whole."""
        is_whole = self._checkpoints.add_part(attempt, checkpoint)
        if not is_whole or self._scores.holds_back(attempt, checkpoint):
            return
        self._pause_timer.note_saved(attempt)
        attempt.deadline = stops.deadline_after_checkpoint(attempt.deadline, time.monotonic())
        self._checkpoints.record(attempt, checkpoint)
        self.drop_checkpoints(attempt.trial)

    def _on_retraction(self, attempt: Attempt, retraction: Retraction) -> None:
        """Take back the trial's reports, with the checkpoints and the scheduler's conclusions that rest on them.

        A worker asks for this if its reports were misread, or if its program has started again from nothing.
        """
        if attempt.trial.record.changes and not retraction.restarted:  # after a restart, it starts over
            error = "The trial's reports were misread, so it cannot go on under the values that pbt gave it."
            self.stop(attempt, StateChange(id=attempt.id, state="failed", error=error))
        self._remover.drop_void(attempt.trial.record, kept_reports=None)
        if retraction.restarted:
            self.journal.emit(restart_note(attempt.trial.record))
        self.journal.emit(retraction)
        self._scores.forget_reports(attempt)
        if self.planner.has(attempt.trial):
            self.planner.scheduler(attempt.trial).reconsider()
        attempt.step = 0
        if attempt.trunk:
            attempt.trunk.exact = False  # its later checkpoints are not offered to other trials
            self._sharing.changed(attempt.trial)

    # Reports

    def _on_report(self, attempt: Attempt, message: Reported) -> Answer:
        """Judge and record a report, and return the worker's answer."""
        record = attempt.trial.record
        recipe = attempt.spec.recipe
        if self._profiles.must_start_over(attempt):
            attempt.unsaved = True
            self.stop(attempt, StateChange(id=attempt.id, state="paused", reason="lost"))
            return Answer(action=Action.STOP)
        if reports.repeats_last_report(message, record.reports):
            return Answer(action=Action.CONTINUE)
        if message.returned:
            self._scores.note_returned(attempt, message.report)
        self._warn(attempt, reports.self_resume_warning(message, record.reports, attempt.first_step))
        attempt.saves |= message.report.saves
        attempt.resumes = message.resumes
        # The message says whether this one call can save. A scheduler is told whether the trial can pause at all.
        report = dataclasses.replace(message.report, saves=self._profiles.can_pause(attempt))

        fatal_ending = reports.fatal_ending(
            report, record.reports, self._objectives, must_have_objective=not recipe.reports_objective_later
        )
        if fatal_ending:
            attempt.ending = fatal_ending
        is_scored = has_finite_values(report.metrics, self._objectives)
        verdict = self._apply_scheduler(attempt, message, report) if is_scored else None

        if not self._scores.wants_weights(attempt, message, report):
            report.weights = None  # this declines the worker's offer to save them
        can_pause = report.saves
        report.saves = attempt.saves  # the ledger says whether its code has offered a way to save
        self.journal.emit(report)
        if verdict:
            self.journal.emit(verdict)

        self._pause_for_target()
        if not message.last and not message.inherited:
            self._pause_if_over_budget(attempt, just_reported=True)
            self._give_way_at_report(attempt, message)
        self._advance(attempt, report.step)
        attempt.ended_itself = message.last
        reply = reports.reply_to(
            message, report, ending=attempt.ending, action=attempt.action, is_scored=is_scored, can_pause=can_pause
        )
        return self._answer(attempt, reply)

    def _apply_scheduler(self, attempt: Attempt, message: Reported, report: Report) -> Verdict | None:
        """Let the scheduler judge a report that has finite objectives.

        If the scheduler prunes or pauses the trial, set `attempt.ending` and return the Verdict for the caller to
        record. Otherwise return None.
        """
        if reports.was_judged_before(message, attempt.judged_until) or not self.planner.has(attempt.trial):
            return None
        action = self.planner.judge(attempt.trial, report)
        if not reports.verdict_applies(action, message, attempt.ending):
            return None
        if action is Action.PAUSE:
            ending = StateChange(id=attempt.id, state="paused", reason="scheduler")
        else:
            ending = StateChange(id=attempt.id, state="pruned", verdict=prune_verdict(self.spec.settings))
        attempt.ending = ending
        self._pause_timer.note_verdict(attempt)
        return Verdict(id=attempt.id, state=ending.state, settings=ending.verdict)

    def _answer(self, attempt: Attempt, reply: reports.Reply) -> Answer:
        """Return the worker's answer: the reply, with where to save checkpoints for other trials to start from.

        This also notes on the attempt which ending and fork steps its workers have now been told.
        """
        if reply.delivers_ending:
            attempt.notified = True
        trunk = attempt.trunk
        return Answer(
            action=reply.action,
            save_weights=reply.save_weights,
            save_state=reply.has_reusable_state and trunk is not None and self._sharing.is_awaited(trunk),
            forks=attempt.tell_forks() if reply.tells_forks else NO_FORKS,
        )

    # The end of an attempt

    def _on_end(self, attempt: Attempt, message: AttemptEnded) -> None:
        """Record the state in which an attempt leaves its trial, and hand the trial back to the planner."""
        del self.attempts[attempt.uid]
        decision = attempt_end.decide(self._describe_end(attempt, message))
        self._apply_decision(attempt, decision)
        change = decision.change
        self._scores.record_final_weights(attempt, has_completed=change.state == "completed")
        scheduler = self.spec.settings.scheduler
        if change.state == "completed" and scheduler.kind.mutates:
            self._warn(attempt, self._profiles.unchanged_values_warning(attempt, scheduler.name))
        seconds = message.seconds or time.monotonic() - attempt.started
        self.trial_seconds += seconds
        # The step is stored only if training went beyond the step in the trial's record. 0 says that it did not.
        unrecorded_step = attempt.step if attempt.step > attempt.trial.record.step else 0
        self.journal.emit(dataclasses.replace(change, seconds=seconds, time=time.time(), step=unrecorded_step))
        self._scores.note_end(attempt)
        self._stop_if_series_is_unclear([attempt.trial.record])
        self._discard_broken_checkpoints(attempt, message)
        if change.state == "paused" and self._profiles.must_start_over(attempt):
            self._remover.drop_void(attempt.trial.record, kept_reports=None)

        if not self.planner.has(attempt.trial):  # an update has left it out
            self.planner.budget.charge(attempt.trial.record)
            return
        self.planner.settle(attempt.trial, again=attempt_end.is_requeued(change, self.halted))
        self.drop_checkpoints(attempt.trial)
        self._give_up_if_failing(attempt, message, change)
        self._give_up_if_nothing_can_be_evaluated(attempt.trial.record)
        self._give_up_if_constraint_is_never_given(attempt.trial.record)
        self._give_up_if_seed_is_unused(self.planner.groups[attempt.trial.spec.group])
        self._pause_for_target()

    def _stop_if_series_is_unclear(self, ended: list[TrialRecord] | None = None) -> None:
        """Start no more trials if the user must pick a series. Those that run may end, since their series are kept."""
        reason = self._scores.reason_to_stop(ended)
        if reason and not self.failure:
            self.failure = reason
            self.halted = True
            if self.attempts:
                log.warning("A series must be picked, so no more trials start. The running ones end, and are kept.")

    def _describe_end(self, attempt: Attempt, message: AttemptEnded) -> attempt_end.EndedAttempt:
        """Collect the facts from which the policy decides how an attempt ended."""
        return attempt_end.EndedAttempt(
            record=attempt.trial.record,
            message=message,
            objectives=self._objectives,
            requested=attempt.ending,
            error=attempt.error,
            step=attempt.step,
            fork_point=attempt.trunk.borrowed if attempt.trunk else None,
            was_draining=attempt.draining,
            sweep_halted=self.halted,
            retries_used=self._retries_used[attempt.id],
            max_retries=self.limits.retries,
        )

    def _apply_decision(self, attempt: Attempt, decision: attempt_end.Decision) -> None:
        """Do all that a decision asks for, except recording its state change."""
        if decision.uses_retry:
            self._retries_used[attempt.id] += 1
        if decision.smaller_micro_batch:
            lowered = self._micro_batches.lower(attempt, decision.smaller_micro_batch)
            self.journal.emit(lowered)
            log.warning(
                f"Trial {attempt.id} ran out of device memory. It goes on with a micro batch of {lowered.size}, "
                "where later trials of its shape start too."
            )
        if decision.stop_sharing:
            self._sharing.alone.add(attempt.id)
            self.warnings.defer(decision.stop_sharing)
            self.warnings.show(decision.stop_sharing)
        if decision.give_up is not None:
            self.give_up(decision.give_up)
        if decision.warning:
            log.warning(decision.warning)
        if decision.debug_note:
            log.debug(decision.debug_note)

    def _discard_broken_checkpoints(self, attempt: Attempt, message: AttemptEnded) -> None:
        """Delete the checkpoints that an ended attempt left unfinished, and the one that it could not start from."""
        error = attempt.error
        # Even a clean attempt may find half-written ones, since a kill can lose the record of an earlier start.
        if message.group_broken or error or attempt.saves:
            self.journal.discard_unfinished(attempt.id)
        if error and error.lost_checkpoint and attempt.source:
            warning = self._checkpoints.drop_damaged(attempt.id, attempt.source, error.text)
            self.warnings.defer(warning)
            log.warning(warning.text)

    def _give_up_if_failing(self, attempt: Attempt, message: AttemptEnded, change: StateChange) -> None:
        """Count how an attempt ended, and end the sweep if too many have failed."""
        self._failures.count(
            change.state,
            is_retry=attempt.retried,
            completed_trials=self.journal.history.counts["completed"],
            lacked_objective=giving_up.failed_for_lack_of_objective(attempt.error, message),
        )
        if change.state != "failed":
            return
        all_reports = (report for trial in self.planner.trials.values() for report in trial.record.reports)
        reason = self._failures.reason_to_give_up(self.limits, self._objectives, all_reports)
        if reason:
            self.give_up(reason)

    def _give_up_if_nothing_can_be_evaluated(self, ended: TrialRecord) -> None:
        if self.spec.evaluations and ended.state == "completed" and not ended.could_save:
            records = [trial.record for trial in self.planner.trials.values()]
            reason = giving_up.reason_for_lack_of_weights(records, self.limits)
            if reason:
                self.give_up(reason)

    def _give_up_if_constraint_is_never_given(self, ended: TrialRecord) -> None:
        if ended.state != "completed":
            return
        for metric, _ in constraints_of(self.planner.objectives):
            is_evaluated = metric.partition("/")[0] in self.spec.evaluations
            if is_evaluated or constrained_value(score_trial(ended, self.planner.objectives), metric) is not None:
                continue
            records = [trial.record for trial in self.planner.trials.values()]
            reason = giving_up.reason_for_lack_of_constraint(records, metric, self.limits)
            if reason:
                self.give_up(reason)

    def _give_up_if_seed_is_unused(self, replicates: list[Candidate]) -> None:
        reason = unused_seed.reason_to_give_up(replicates, self.planner.objectives, self.journal.history.reads)
        if reason:
            self.give_up(reason)

    def drop_checkpoints(self, *changed: Candidate) -> None:
        """Drop the checkpoints that are no longer needed, now that these trials have saved or changed state.

        Without any, every trial is looked at. The end of a run needs that, since a large sweep drops some with a delay.
        """
        self._checkpoints.drop_surplus(changed or self.planner.trials.values(), running=self.attempts.values())

    # Stops

    def stop(self, attempt: Attempt, ending: StateChange, wait_for_save: bool = True) -> None:
        """Ask an attempt to end with the state change `ending`, and set the deadline at which its workers are killed.

        An earlier request may take priority over `ending`, and an earlier deadline is never put off. An attempt that
        will save a checkpoint gets a longer grace period. With `wait_for_save=False` it may still save, but it gets
        only the short one.
        """
        if stops.overrides(ending, attempt.ending):
            _request_ending(attempt, ending)
        will_save = (
            wait_for_save
            and not attempt.evaluation
            and self._profiles.can_pause(attempt)
            and attempt.action is Action.PAUSE
        )
        attempt.deadline = min(attempt.deadline, time.monotonic() + stops.grace_period(will_save))

    def pause_for_drain(self, attempt: Attempt, node_seconds_left: float | None) -> None:
        """Ask an attempt to save and leave a node that is about to go, so that it can continue elsewhere."""
        attempt.draining = True
        if stops.drain_overrides(attempt.ending):
            _request_ending(attempt, StateChange(id=attempt.id, state="paused", reason="drain"))
            attempt.deadline = time.monotonic() + stops.drain_grace_period(node_seconds_left)

    def can_give_way(self, attempt: Attempt) -> bool:
        """Tell whether an attempt is known to be able to pause before its end, without losing any work."""
        saves_all_work = attempt.pauses_at_once or attempt.pauses_at_reports
        return saves_all_work and not attempt.evaluation and self._profiles.can_pause(attempt)

    def give_way(self, attempt: Attempt, is_wanted: bool) -> None:
        """Say whether other work waits for an attempt's group. If so, the attempt pauses when that loses nothing.

        It has no deadline. One that can save only at its reports is told in the answer to the next.
        """
        attempt.should_give_way = is_wanted
        if is_wanted and attempt.pauses_at_once and not attempt.ending and self.can_give_way(attempt):
            _request_ending(attempt, StateChange(id=attempt.id, state="paused", reason="share"))

    def _give_way_at_report(self, attempt: Attempt, message: Reported) -> None:
        """Pause an attempt at this report if its group is wanted, and if the report can save all its work."""
        if not (message.waits and message.report.saves and message.saves_all_work):
            return
        attempt.pauses_at_reports = True
        if attempt.should_give_way and not attempt.ending and self.can_give_way(attempt):
            attempt.ending = StateChange(id=attempt.id, state="paused", reason="share")

    def hold(self) -> None:
        """Start no trials while the store is down, and ask the running ones to pause, without a deadline.

        A trial that cannot save runs on, since stopping it would lose its work. The caller ends the hold by clearing
        `holding`.
        """
        self.holding = True
        for attempt in self._training:
            if not attempt.ending and self._profiles.can_pause(attempt):
                attempt.ending = StateChange(id=attempt.id, state="paused", reason="outage")

    def halt(self, why: str = "") -> None:
        """Start no more trials, and pause all running ones. The first halt logs `why`."""
        if why and not self.halted:
            log.info(why)
        self.halted = True
        for attempt in self.attempts.values():
            self.stop(attempt, StateChange(id=attempt.id, state="paused", reason="interrupt"))

    def give_up(self, why: str) -> None:
        """Halt the sweep as failed. Of several reasons, the first is the one that the user is given."""
        log.debug("Giving up: %s", why)
        if not self.failure:
            self.failure = why
        self.halt()

    def cancel(self, trial_id: str) -> None:
        """Cancel a trial at the user's request, unless it has ended or is not part of the sweep."""
        ending = StateChange(id=trial_id, state="cancelled", reason="request", time=time.time())
        for attempt in self._training:
            if attempt.id == trial_id:
                self.stop(attempt, ending)
                return
        trial = self.planner.trials.get(trial_id)
        if trial and trial.record.state in ("pending", "paused", "failed"):
            self.journal.emit(ending)
            self.planner.withdraw(trial)
            self.drop_checkpoints(trial)

    def overdue(self) -> list[Attempt]:
        """Apply limits.trial_time and the budget, and return the attempts whose groups must be killed."""
        now = time.monotonic()
        for attempt in self._training:
            self._pause_if_over_budget(attempt)
            seconds_used = attempt.trial.record.clock + now - attempt.started
            out_of_time = stops.time_limit_ending(attempt.id, attempt.ending, seconds_used, self.limits.trial_time)
            if out_of_time:
                self.stop(attempt, out_of_time, wait_for_save=False)
            if attempt.ending:
                attempt.deadline = stops.deadline_during_outage(attempt.deadline, now, self.journal.outage)
        return [
            attempt
            for attempt in self.attempts.values()
            if stops.is_overdue(attempt.deadline, now, is_saving=attempt.saving > 0)
        ]

    def _pause_if_over_budget(self, attempt: Attempt, just_reported: bool = False) -> None:
        if not attempt.ending and not self.planner.budget.lets_go_on(attempt.trial, just_reported):
            self.stop(attempt, StateChange(id=attempt.id, state="paused", reason="budget"))

    def _pause_for_target(self) -> None:
        """Pause the trials of all other configurations while one stands at the target. They go on if it drops out."""
        on_target = self.planner.on_target
        if not on_target:
            return
        if on_target is not self._announced_on_target:
            self._announced_on_target = on_target
            log.info(f"Trial {on_target.record.id} has reached the target.")
        for attempt in self._training:
            if self.planner.is_held_back(attempt.trial):
                self.stop(attempt, StateChange(id=attempt.id, state="paused", reason="interrupt"))


def _request_ending(attempt: Attempt, ending: StateChange) -> None:
    """Set how an attempt is to end. The driver's loop then sends its workers a notice."""
    attempt.ending = ending
    attempt.notified = False
