"""Watches for trials that give no sign of life: it shows where they are, and then applies limits.stall."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.core.formatting import format_duration
from orchestrator.core.messages import Stacks
from orchestrator.driver import notifying
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.pool import Pool, WorkerGroup

log = logging.getLogger(__name__)
WARN_AFTER = 600.0  # seconds, or half of limits.stall if that is less
STACKS_PATIENCE = 20.0  # seconds for the cluster to fetch a group's stack traces
MIN_MISSED_PULSES = 4  # a pulse is the sign of life that a worker sends at intervals while its trial is active
MAX_STACKS_SHOWN = 3  # later ones go only to the debug log, since some programs are always quiet


@dataclass
class _StackRequest:
    """The cluster has been asked for the stack traces of a silent attempt."""

    trial_id: str
    silent_since: float
    answered: bool = False


class StallMonitor:
    """Asks for the stack traces of silent attempts, and closes their groups once limits.stall has passed."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._requests: dict[str, _StackRequest] = {}  # by the attempt's uid
        self._stacks_received = 0
        self._notified_trials: set[str] = set()

    @property
    def _stall_limit(self) -> float:
        return self._coordinator.limits.stall or math.inf

    def check(self, busy: Mapping[str, WorkerGroup], pool: Pool) -> None:
        """Look at the group of each running attempt, given by the attempt's uid."""
        self._requests = {uid: request for uid, request in self._requests.items() if uid in busy}
        for uid, group in busy.items():
            if group.state == "busy":
                self._check_group(uid, group, pool)

    def _check_group(self, uid: str, group: WorkerGroup, pool: Pool) -> None:
        """Ask for the stack traces of an attempt that has been silent for long, and close its group at the limit.

        The group is closed only once the stacks have arrived, or have been awaited for too long. If the stacks are from
        an earlier silence that the attempt recovered from, they are asked for again first.
        """
        # The attempt may have begun, with slower pulses, before an update lowered the limit.
        limit = max(self._stall_limit, MIN_MISSED_PULSES * group.pulse_every)
        silent_seconds = time.monotonic() - group.last_active
        if silent_seconds < min(WARN_AFTER, limit / 2):
            return
        request = self._requests.get(uid)
        if request is None:
            self._request_stacks(uid, group, pool)
            return
        if silent_seconds <= limit:
            return
        stacks_are_outdated = request.answered and request.silent_since != group.last_active
        if stacks_are_outdated:
            self._request_stacks(uid, group, pool)
        elif request.answered or silent_seconds > limit + 2 * STACKS_PATIENCE:
            pool.close(group, f"it was silent for longer than limits.stall, {self._stall_limit:g} s")

    def _request_stacks(self, uid: str, group: WorkerGroup, pool: Pool) -> None:
        self._requests[uid] = _StackRequest(trial_id=group.trial_id, silent_since=group.last_active)
        pool.cluster.ask_for_stacks(group.number, uid)

    def show_stacks(self, stacks: Stacks) -> None:
        """Warn of a silent trial with the stack traces that have arrived, and run the user's `notify` command."""
        request = self._requests.get(stacks.attempt_id)
        if not request:
            return
        request.answered = True
        self._stacks_received += 1
        silent_seconds = time.monotonic() - request.silent_since
        attempt = self._coordinator.attempts.get(stacks.attempt_id)
        subject = f"The evaluation {attempt.evaluation.name} of trial" if attempt and attempt.evaluation else "Trial"
        text = f"{subject} {request.trial_id} has been silent for {format_duration(silent_seconds)}."
        if request.trial_id not in self._notified_trials:  # only once, since some programs are always quiet
            self._notified_trials.add(request.trial_id)
            notifying.notify_of_stall(self._coordinator.spec, request.trial_id, round(silent_seconds, 1), text)
        if self._stall_limit == math.inf:
            text += " With limits.stall such a trial is restarted."
        if self._stacks_received <= MAX_STACKS_SHOWN:
            log.warning(f"{text} Its ranks are at:{stacks.text}")
        else:
            log.warning(f"{text} The debug log has its stacks.")
            log.debug("Its ranks are at:%s", stacks.text)
