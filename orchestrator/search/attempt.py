"""Defines what the driver keeps about one trial's time in one slot."""

import math
import uuid
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.core.evaluation import EvaluationTask
from orchestrator.core.messages import Action, Failed
from orchestrator.core.records import Exploit, Fork, Report, StateChange
from orchestrator.search.candidate import Candidate
from orchestrator.search.sharing.lineages import Trunk
from orchestrator.spec.trials import TrialSpec


@dataclass(eq=False)
class Attempt:
    """One run of a trial on a worker group, from a checkpoint or from nothing."""

    trial: Candidate
    spec: TrialSpec  # under PBT, this holds the member's present values
    source: tuple[str, str] | None  # the trial id and the name of the checkpoint to continue from
    reports: int  # how many of the trial's own reports stay valid
    change: Exploit | None = None  # the new values that PBT gives it at this start
    void_reports: list[Report] = field(default_factory=list)  # those after the valid ones
    trunk: Trunk | None = None  # set if other trials may start from its checkpoints, to share its first steps
    evaluation: EvaluationTask | None = None  # is set if `spec` only evaluates the weights in `source`

    # The driver fills in the rest while the attempt runs.
    uid: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    started: float = 0.0
    retried: bool = False  # the trial had failed in an earlier run
    first_step: float = math.inf  # the first step that an earlier attempt reported, if this one starts from nothing
    saves: bool = False  # its code has offered a way to save
    resumes: bool = True  # false while its code has reported without asking for its checkpoint
    saving: int = 0  # the number of checkpoints that are not whole yet
    parts: Counter[str] = field(default_factory=Counter)  # how many ranks have stored each of those checkpoints
    error: Failed | None = None
    ending: StateChange | None = None  # how it is to end, once it has been asked to stop
    notified: bool = False  # its workers have been told to stop
    paused_at: float = 0.0  # the time at which a scheduler told it to save and pause
    unsaved: bool = False  # it pauses without a checkpoint, since writing one would cost more than it saves
    pauses_at_once: bool = False  # its code can save all its work between reports
    pauses_at_reports: bool = False  # it has made a report at which it could have done so
    should_give_way: bool = False  # other work waits for its group
    draining: bool = False  # one of its nodes is about to go
    deadline: float = math.inf  # the time at which to kill its group
    step: int = 0  # the latest step that it has reported, or that a built-in recipe has logged
    ran_on: str = ""  # its device and precision, as its fork points note them
    past: Fork | None = None  # if it resumes from its own checkpoint: that checkpoint's data for step sharing
    told: frozenset[int] = frozenset()  # the fork steps that have been sent to its workers
    judged_until: float = -1.0  # the progress up to which the reports that it takes over have been judged before
    held_weights: str | None = None  # a checkpoint that gives the score if better reports turn out to have no weights
    ended_itself: bool = False  # its latest report is its last, which a built-in recipe makes in another way

    @property
    def id(self) -> str:
        """The id of its trial."""
        return self.trial.record.id

    @property
    def placed_as(self) -> TrialSpec:
        """The trial whose kind of worker group it runs on. An evaluation takes that of the trial which it is for."""
        return self.trial.spec if self.evaluation else self.spec

    def renewed(self) -> "Attempt":
        """Return another attempt at the same evaluation."""
        return Attempt(trial=self.trial, spec=self.spec, source=self.source, reports=0, evaluation=self.evaluation)

    @property
    def action(self) -> Action:
        """What its workers should do now: go on, save and pause, or stop without saving."""
        if not self.ending:
            return Action.CONTINUE
        if self.unsaved:
            return Action.STOP
        may_continue_later = self.ending.state == "paused" or self.ending.reason == "trial_time"
        return Action.PAUSE if may_continue_later else Action.STOP

    def tell_forks(self) -> frozenset[int]:
        """Return all the fork steps to send to its workers, and note that they have been sent.

        A fork step is one at which the attempt must save, so that another trial can start from there.
        """
        if self.trunk:
            self.told |= self.trunk.forks
        return self.told
