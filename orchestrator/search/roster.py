"""Keeps the list of a sweep's trials, and knows which of them are queued or running."""

import math
from collections import deque
from collections.abc import Iterable

from orchestrator.search.candidate import Candidate
from orchestrator.spec.sweep import Spec


class Roster:
    """The trials that lie inside the spec, whether they were stored before or have been added since.

    Attributes:
        trials: All trials, by id.
        groups: The replicates of each configuration, by group id. The first is the one that the search sees.
        ready: The queue of trials that want a slot, in the order in which they should get one.
        active: The number of trials that are queued or running.
    """

    def __init__(self, spec: Spec) -> None:
        self.trials: dict[str, Candidate] = {}
        self.groups: dict[str, list[Candidate]] = {}
        self.ready: deque[Candidate] = deque()
        self.active = 0
        self._reserved_ids: set[str] = set()
        self._trial_limit = spec.settings.limits.trials or math.inf
        self._trials_per_configuration = spec.replicates.certain_count

    def __contains__(self, trial: Candidate) -> bool:
        return self.trials.get(trial.record.id) is trial

    def reserve(self, trial_ids: Iterable[str]) -> None:
        """Count stored trials that are about to be added against `limits.trials`, so that no new one takes a place."""
        self._reserved_ids.update(trial_ids)

    def add(self, trial: Candidate) -> None:
        """Add a trial, without queueing it."""
        self._reserved_ids.discard(trial.spec.id)
        self.trials[trial.spec.id] = trial
        self.groups.setdefault(trial.spec.group, []).append(trial)

    def enqueue(self, trial: Candidate) -> None:
        """Put a trial at the back of the queue."""
        self.activate(trial)
        self.ready.append(trial)

    def activate(self, trial: Candidate) -> None:
        """Count a trial as queued or running, unless it is counted already."""
        if not trial.active:
            trial.active = True
            self.active += 1

    def deactivate(self, trial: Candidate) -> None:
        """Stop counting a trial as queued or running."""
        if trial.active:
            trial.active = False
            self.active -= 1

    def room(self) -> float:
        """Return how many trials `limits.trials` leaves for new configurations. Repeats that are owed come first."""
        promised_trials = self._trials_per_configuration * len(self.groups)
        return self._trial_limit - max(len(self.trials), promised_trials)

    def is_at_limit(self) -> bool:
        """Tell whether `limits.trials` allows no further trial, not even a repeat that is owed."""
        return len(self.trials) + len(self._reserved_ids) >= self._trial_limit
