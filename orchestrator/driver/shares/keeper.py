"""Applies the division of a shared cluster to one sweep's running attempts."""

from collections.abc import Mapping

from orchestrator.driver.capacity import Capacity
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.pool import WorkerGroup
from orchestrator.driver.shares.membership import Demand, Membership
from orchestrator.driver.shares.notices import ShareNotices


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

    @property
    def owes_groups(self) -> bool:
        """Whether others wait for this sweep to give a group back."""
        return bool(self._membership.groups_to_give_back)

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
