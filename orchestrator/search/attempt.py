"""A trial's time in one slot, as the driver keeps it."""

import math
import uuid
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.core.messages import Action, Failed
from orchestrator.core.records import Exploit, Fork, StateChange
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.sharing.lineages import Trunk
from orchestrator.spec.trials import TrialSpec


@dataclass(eq=False)
class Attempt:
    """One run of a trial on a worker group, from a checkpoint or from nothing."""

    trial: Candidate
    spec: TrialSpec  # under PBT, with the member's present values
    source: tuple[str, str] | None  # the trial and the name of the checkpoint to continue from
    reports: int  # how many of its own reports stand
    change: Exploit | None = None
    trunk: Trunk | None = None  # where it can share steps
    # The rest is filled in while it runs.
    uid: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    started: float = 0.0
    retried: bool = False  # the trial had failed in an earlier run
    first_step: float = math.inf  # that an earlier attempt reported, where this one starts from nothing
    saves: bool = False
    saving: int = 0  # checkpoints that are not whole yet
    parts: Counter[str] = field(default_factory=Counter)  # how many ranks have stored each of those
    error: Failed | None = None
    ending: StateChange | None = None  # how it is to end, once it has been asked to stop
    notified: bool = False
    paused_at: float = 0.0  # when a scheduler told it to save and pause
    unsaved: bool = False  # it pauses without a checkpoint, since that would cost more than it saves
    draining: bool = False  # one of its nodes is about to go
    deadline: float = math.inf  # when to kill its group
    step: int = 0  # the latest that it has reported, or a built-in recipe has logged
    ran_on: str = ""  # as its fork points note it
    past: Fork | None = None  # of its own checkpoint that it goes on from
    told: frozenset[int] = frozenset()  # the forks that its workers know of
    judged_until: float = -1.0  # the progress up to which the reports that it takes over have been judged before
    ended_itself: bool = False  # its latest report is its last, which a built-in recipe makes otherwise

    def tell_forks(self) -> frozenset[int]:
        if self.trunk:
            self.told |= self.trunk.forks
        return self.told

    @property
    def id(self) -> str:
        return self.trial.record.id

    @property
    def action(self) -> Action:
        if not self.ending:
            return Action.CONTINUE
        if self.unsaved:
            return Action.STOP
        return Action.PAUSE if self.ending.state == "paused" or self.ending.reason == "trial_time" else Action.STOP
