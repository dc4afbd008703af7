"""Trials that give no sign of life: a warning that shows where they are, and then limits.stall."""

import logging
import math
import time
from dataclasses import dataclass

from orchestrator.core.formatting import format_duration
from orchestrator.core.messages import Stacks
from orchestrator.driver import notifying
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.pool import Cluster, Pool, WorkerGroup

log = logging.getLogger(__name__)
WARN_AFTER = 600.0  # seconds, or half of limits.stall
STACKS_PATIENCE = 20.0
MOST_SHOWN = 3  # later stacks go only to the debug log, since some programs are always quiet


@dataclass
class _Asked:
    trial: str
    heard: float  # when the silence began
    answered: bool = False


class Silence:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._asked: dict[str, _Asked] = {}  # by the attempt's uid
        self._shown, self._notified = 0, set[str]()

    @property
    def limit(self) -> float:
        return self._coordinator.limits.stall or math.inf

    def check(self, busy: dict[str, WorkerGroup], cluster: Cluster, pool: Pool) -> None:
        self._asked = {uid: asked for uid, asked in self._asked.items() if uid in busy}
        for uid, group in busy.items():
            heard, asked = group.heard[0], self._asked.get(uid)
            limit = max(self.limit, 4 * group.pulse_every)  # it may have begun before an update lowered the limit
            silent, late = time.monotonic() - heard, time.monotonic() - heard > limit
            if group.state != "busy" or silent < min(WARN_AFTER, limit / 2):
                continue
            if not asked or (late and asked.heard != heard and asked.answered):  # once, and before it is ended
                self._asked[uid] = _Asked(group.trial, heard)
                cluster.ask_for_stacks(group.number, uid)
            elif late and (asked.answered or silent > limit + 2 * STACKS_PATIENCE):
                pool.close(group, f"it was silent for longer than limits.stall, {self.limit:g} s")

    def show(self, stacks: Stacks) -> None:
        if not (asked := self._asked.get(stacks.attempt_id)):
            return
        asked.answered, self._shown = True, self._shown + 1
        text = f"Trial {asked.trial} has been silent for {format_duration(silent := time.monotonic() - asked.heard)}."
        if asked.trial not in self._notified:  # once, since some programs are always quiet
            self._notified.add(asked.trial)
            notifying.stalled(self._coordinator.spec, asked.trial, round(silent, 1), text)
        text += " With limits.stall such a trial is restarted." * (self.limit == math.inf)
        if self._shown <= MOST_SHOWN:
            log.warning(f"{text} Its ranks are at:{stacks.text}")
        else:
            log.warning(f"{text} The debug log has its stacks.")
            log.debug("Its ranks are at:%s", stacks.text)
