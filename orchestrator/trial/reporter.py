"""Sends a trial's reports to the driver, and carries out the answers on all ranks alike.

Other trials may start from this trial's checkpoints. Such a trial is a branch, this one is then its parent, and a fork
step is a step at which the driver wants a checkpoint for a branch.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Action, Cancelled, CanPauseAtOnce, CanSave, Reported
from orchestrator.core.records import Log, Metrics, Report
from orchestrator.core.scoring.objective import has_finite_values
from orchestrator.trial.channel import Channel
from orchestrator.trial.forks import Forks
from orchestrator.trial.metrics import describe_result, metrics_from_result, to_metrics
from orchestrator.trial.position import Position
from orchestrator.trial.ranks import ANSWER, HEARTBEAT, REPORT
from orchestrator.trial.resume_check import Verdict
from orchestrator.trial.resume_guard import Ability, ResumeGuard
from orchestrator.trial.saver import CheckpointSaver, Save


class TrialStopped(BaseException):
    """Unwinds the function when its trial is stopped or paused. `except Exception` lets it through."""


class _StateWanted(enum.IntEnum):
    """Says for whom a checkpoint to resume from is wanted."""

    NO = 0
    FOR_ITSELF = 1
    FOR_OTHER_TRIALS = 2


class _Instruction(NamedTuple):
    """What all ranks do after a report. The fields are integers, since that is what ranks can exchange cheaply."""

    action: int = Action.CONTINUE
    save_weights: int = False
    save_state: int = _StateWanted.NO


class _Evaluation(NamedTuple):
    """What the code has given to one call of `report`, apart from the ways to save."""

    metrics: Metrics  # empty on all ranks but rank 0
    step: int | None
    progress: float | None


class Reporter:
    """Carries out `report`, `heartbeat`, `log` and `cancel` for one attempt.

    Attributes:
        stopped: Whether the trial has been told to stop or pause. From then on each report raises TrialStopped.
        reported_names: The names of all metrics that this attempt has reported.
        before_report: A hook that is called at the start of each report.
        on_report: A hook that is called for each report that is sent, with whether it offers weights.
        resume_guard: Checks the reports of code that may be unable to resume. It is None for code that is known to.
        heartbeats: How many heartbeats have shown that the trial is alive.
        heartbeats_show_life: A recipe turns this off if it makes heartbeats for a program that may hang.
    """

    def __init__(
        self, assignment: Assignment, channel: Channel, position: Position, forks: Forks, saver: CheckpointSaver
    ) -> None:
        self.stopped = False
        self.reported_names: set[str] = set()
        self.before_report: Callable[[], None] = lambda: None
        self.on_report: Callable[[bool], None] = lambda offers_weights: None
        self.resume_guard: ResumeGuard | None = None
        self.heartbeats = 0
        self.heartbeats_show_life = True
        self._assignment = assignment
        self._objectives = assignment.judging.objectives
        self._channel = channel
        self._position = position
        self._forks = forks
        self._saver = saver
        self._has_offered_to_save = False
        self._can_pause_at_heartbeats = False
        self._undecided: _Evaluation | None = None  # the next report will show whether this one counts
        # A branch that forks at reports runs the user's code, which might ignore the parent's checkpoint.
        self._must_prove_resume = bool(assignment.resume.parent) and assignment.fork_plan.mode == "reports"

    def report(
        self,
        metrics: Mapping[str, object],
        step: int | None,
        *,
        save: Save | None,
        export: Save | None,
        progress: float | None,
        due: bool | None,
        last: bool,
    ) -> None:
        """Send rank 0's report, then save and stop on every rank as the driver answers. See `Trial.report`."""
        self._raise_if_stopped()
        self.before_report()
        self._channel.verify_inputs()
        self._channel.inputs.release_data()
        evaluation = _Evaluation(
            metrics=to_metrics(metrics, self._objectives) if self._channel.is_rank_zero else {},
            step=None if step is None else _whole_step(step),
            progress=progress,
        )
        if self._belongs_on_curve(evaluation):
            self._report(evaluation, save=save, export=export, due=due, last=last)

    def _belongs_on_curve(self, evaluation: _Evaluation) -> bool:
        """Wait for all ranks, and tell whether to make a report. One that is repeated after a resume is left out."""
        if not self.resume_guard:
            self._channel.ranks.agree(REPORT)
            return True
        verdict = self.resume_guard.judge(evaluation.metrics, evaluation.step)
        undecided = self._undecided
        self._undecided = evaluation if verdict is Verdict.UNDECIDED else None
        if verdict is Verdict.RESTARTED and undecided:
            self._report(undecided, save=None, export=None, due=None, last=False)
        return verdict in (Verdict.NEW, Verdict.RESTARTED)

    @property
    def _ability(self) -> Ability:
        """How the code could go on after an interruption, as of its latest report."""
        return self.resume_guard.ability if self.resume_guard else Ability.CHECKPOINT

    def _report(
        self, evaluation: _Evaluation, *, save: Save | None, export: Save | None, due: bool | None, last: bool
    ) -> None:
        """Make a report that belongs on the curve."""
        step = self._position.step + 1 if evaluation.step is None else evaluation.step
        self._position.step = step
        self._position.reports += 1
        self._check_that_branch_resumed()
        offers_to_save = save is not None
        if self._ability is Ability.NONE:  # what it saves is good only as weights
            export = export or save
            save = None

        state_name = self._saver.new_name(step)
        weights_name = f"{state_name}-weights" if export else state_name
        instruction = _Instruction()
        fork_steps: list[int] = []
        if self._channel.is_rank_zero:
            if self.resume_guard:
                self.resume_guard.add(evaluation.metrics, evaluation.step)
            report = Report(
                id=self._assignment.id,
                step=step,
                progress=step if evaluation.progress is None else float(evaluation.progress),
                metrics=evaluation.metrics,
                time=time.time(),
                saves=offers_to_save,
                weights=weights_name if save or export else None,
            )
            instruction, fork_steps = self._send(report, due=due, last=last)
        # Only rank 0 has heard the driver, so every rank takes rank 0's instruction.
        instruction = _Instruction(*self._channel.ranks.agree(ANSWER, instruction)[0])

        if export and instruction.save_weights:
            self._saver.save_weights(weights_name, export, step)
        state_holds_the_weights = instruction.save_weights and not export
        if save and (instruction.save_state or state_holds_the_weights):
            is_for_others = instruction.save_state == _StateWanted.FOR_OTHER_TRIALS
            self._saver.save_state(state_name, save, step, forks=fork_steps if is_for_others else None, at_report=True)
        self.obey(instruction.action)

    def _send(self, report: Report, due: bool | None, last: bool) -> tuple[_Instruction, list[int]]:
        """Send a report from rank 0.

        Return what all ranks are to do, and the fork steps that a save here would serve.
        """
        self.reported_names.update(report.metrics)
        self.on_report(report.weights is not None)
        resumes = self._ability is Ability.CHECKPOINT
        needs_answer = (
            self._assignment.judging.every_report
            or report.weights is not None
            or not has_finite_values(report.metrics, self._objectives)  # the driver may end the trial for that
            or self._channel.link.notice() != Action.CONTINUE
        )
        if not needs_answer:
            self._channel.tell(Reported(report=report, last=last, resumes=resumes))
            return _Instruction(), []

        message = Reported(
            report=report,
            waits=True,
            last=last,
            resumes=resumes,
            repeats_weights=not self._saver.has_new_weights,
            saves_all_work=self._saver.saves_all_work,
        )
        answer = self._channel.ask(message)
        self._forks.asked |= answer.forks
        fork_steps = self._forks.due(report.step, at_report=True) if report.saves and resumes else []
        if fork_steps or (answer.save_state and resumes):
            save_state = _StateWanted.FOR_OTHER_TRIALS
        elif answer.action == Action.PAUSE or (answer.action == Action.CONTINUE and self._saver.is_due(due)):
            save_state = _StateWanted.FOR_ITSELF
        else:
            save_state = _StateWanted.NO
        return _Instruction(action=answer.action, save_weights=answer.save_weights, save_state=save_state), fork_steps

    def heartbeat(self, step: int, *, save: Save | None, due: bool | None) -> None:
        """Save on every rank if rank 0 finds that due, and stop if the driver has asked. See `Trial.heartbeat`."""
        self._raise_if_stopped()
        if self.heartbeats_show_life:
            self.heartbeats += 1
        fork_steps: list[int] = []
        rank_zero_decision: list[int] = []
        if self._channel.is_rank_zero:
            if save and not self._has_offered_to_save:
                self._has_offered_to_save = True
                self._channel.tell(CanSave())
            fork_steps = self._forks.due(step, at_report=False)
            action = self._action_at_heartbeat(offers_to_save=save is not None)
            is_wanted = action == Action.PAUSE or (action == Action.CONTINUE and self._saver.is_due(due))
            is_useful = not self.resume_guard or self.resume_guard.is_state_useful()
            rank_zero_decision = [action, bool(fork_steps) or (is_wanted and is_useful), bool(fork_steps)]
        agreed_action, wants_state, is_fork = self._channel.ranks.agree(HEARTBEAT, rank_zero_decision)[0]
        if save and wants_state:
            step = _whole_step(step)
            self._saver.save_state(self._saver.new_name(step), save, step, forks=fork_steps if is_fork else None)
        self.obey(agreed_action)

    def _action_at_heartbeat(self, offers_to_save: bool) -> Action:
        """On rank 0, return what the driver has asked for. A pause waits for a heartbeat that saves, if some do."""
        can_resume = not self.resume_guard or self.resume_guard.resumes_from_checkpoints()
        keeps_all_work = offers_to_save and self._saver.saves_all_work and can_resume
        if keeps_all_work and not self._can_pause_at_heartbeats:
            self._can_pause_at_heartbeats = True
            self._channel.tell(CanPauseAtOnce())
        action = self._channel.link.notice()
        if action == Action.PAUSE and self._can_pause_at_heartbeats and not keeps_all_work:
            return Action.CONTINUE
        return action

    def offer_fork(self, step: int, save: Save) -> None:
        """Save for the trials that branch off at this step, if there are any.

        Every rank of the trainer calls this before an evaluation. Between evaluations, `heartbeat` does the same.
        """
        can_be_forked = bool(self._assignment.fork_plan.mode)
        if not can_be_forked:
            return
        fork_steps = self._forks.due(step, at_report=False) if self._channel.is_rank_zero else []
        is_fork = self._channel.ranks.agree(HEARTBEAT, [bool(fork_steps)])[0][0]
        if is_fork:
            self._saver.save_state(self._saver.new_name(step), save, step, forks=fork_steps)

    def log(self, metrics: Mapping[str, object], step: int | None) -> None:
        """Send rank 0's metrics without waiting. See `Trial.log`."""
        self._channel.require_open()
        if not self._channel.is_rank_zero:
            return
        values = to_metrics(metrics)
        if step is None:
            logged_steps = self._position.logged_steps
            next_steps = [logged_steps.get(name, -1) + 1 for name in values]
            step = max([self._position.step, *next_steps])
            logged_steps.update(dict.fromkeys(values, step))
        self.send_log(values, _whole_step(step))

    def send_log(self, metrics: Metrics, step: int) -> None:
        """Send metrics that need no checking, from rank 0."""
        if metrics:
            self._forks.logs += 1
        self._channel.tell(Log(step, metrics, time.time(), self._assignment.id))

    def cancel(self, reason: str) -> None:
        """Tell the driver that the trial has ended itself, and raise TrialStopped."""
        self._channel.tell_from_rank_zero(Cancelled(reason))
        self.obey(Action.STOP)

    def report_result(self, result: object) -> str | None:
        """Close the attempt, and send what the recipe returned as its last report.

        If the value cannot be read as metrics, return a description of it, for the error of a trial without a score.

        Otherwise return None. Nothing is sent by other ranks than rank 0, or after a stop. Raises InputChanged if an
        input file has changed.
        """
        self._channel.close()
        self._channel.inputs.check()
        # After reports, a list with one number is a history of one epoch, and not a result.
        is_history = self._position.reports > 0 and isinstance(result, list) and len(self._objectives) == 1
        if not self._channel.is_rank_zero or self.stopped or is_history:
            return None
        metrics = metrics_from_result(result, self._objectives)
        if metrics is None and not self._objectives and not self._position.reports:
            metrics = {}  # evaluations give the score, and the weights for them need a report to go with
        if metrics is None:
            return describe_result(result)
        step = self._position.step + 1
        report = Report(id=self._assignment.id, step=step, progress=step, metrics=metrics, time=time.time())
        resumes = self._ability is Ability.CHECKPOINT
        self._channel.link.tell(Reported(report=report, returned=True, resumes=resumes))
        return None

    def obey(self, action: int) -> None:
        """Set `stopped` and raise TrialStopped, unless the action is to continue."""
        self.stopped = action != Action.CONTINUE
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        self._channel.require_open()
        if self.stopped:
            raise TrialStopped

    def _check_that_branch_resumed(self) -> None:
        """At a branch's first report, raise TrialError if its function has ignored the parent's checkpoint.

        The driver then has the trial trained from the start.
        """
        if not self._must_prove_resume:
            return
        self._must_prove_resume = False
        if not self._channel.is_rank_zero or self._saver.recipe_describes_forks:
            return
        if not self._saver.was_resume_folder_read:
            raise TrialError("The function did not read trial.checkpoint.")
        step = self._position.step
        fork_step = self._assignment.resume.step
        if step <= fork_step:
            raise TrialError(f"The function reported step {step}, although its checkpoint is of step {fork_step}.")


def _whole_step(step: Any) -> int:
    """Return a step from the user's code as an int. It may be a float, a tensor or a NumPy scalar."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if step == int(step) and 0 <= int(step) < 2**63:
            return int(step)
    raise TrialError(f"A step must be a whole number from 0 up, not {step!r}.")
