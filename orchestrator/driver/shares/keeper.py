"""Applies the division of a shared cluster to one sweep's running attempts."""

import time
from collections.abc import Mapping

from orchestrator.driver.capacity import Capacity
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.pool import WorkerGroup
from orchestrator.driver.shares.membership import Demand, Membership
from orchestrator.driver.shares.notices import ShareNotices

# Regular reviews get at most this part of the loop's time. On a thousand GPUs, one takes tens of milliseconds.
MAX_SHARE_OF_LOOP = 0.1


class ShareKeeper:
    """Keeps a sweep within its share: idle groups are closed, and trials in the way are asked to pause.

    Attributes:
        demand: The trials that could start, as the dispatcher last forecast them.
    """

    def __init__(self, membership: Membership, coordinator: Coordinator) -> None:
        self.demand: Demand = []
        self.notices = ShareNotices(membership)
        self._membership = membership
        self._coordinator = coordinator
        self._next_review_at = 0.0

    @property
    def owes_groups(self) -> bool:
        """Whether others wait for this sweep to give a group back."""
        return bool(self._membership.groups_to_give_back)

    def review_if_due(self, busy: Mapping[str, WorkerGroup], capacity: Capacity) -> None:
        """Review the shares, unless the last review took long and has only just been made."""
        now = time.monotonic()
        if now < self._next_review_at:
            return
        cpu_seconds_before = time.thread_time()
        self.review(busy, capacity)
        self._next_review_at = now + (time.thread_time() - cpu_seconds_before) / MAX_SHARE_OF_LOOP

    def review(self, busy: Mapping[str, WorkerGroup], capacity: Capacity) -> None:
        """Bring the division up to date, and act on it. `busy` gives each running attempt's group, by its uid."""
        coordinator = self._coordinator
        spec = coordinator.spec
        self._membership.introduce(sweep=spec.settings.name, priority=spec.cells[0].first.resources.priority)
        attempts = {group: coordinator.attempts[uid] for uid, group in busy.items()}
        self._membership.review(
            self.demand, capacity, can_pause=lambda group: coordinator.can_give_way(attempts[group])
        )
        wanted_groups = set(filter(self._membership.may_pause, self._membership.groups_to_give_back))
        for group, attempt in attempts.items():
            coordinator.give_way(attempt, is_wanted=group in wanted_groups)
        self.notices.update()
