"""Watches for a store that takes no writes: first it warns, then it pauses the trials, and at last it ends the run."""

import logging

from orchestrator.core.errors import StoreDown
from orchestrator.core.formatting import format_duration
from orchestrator.driver.coordinator import Coordinator
from orchestrator.store.backends.protocol import LONGEST_OUTAGE, OUTAGE

log = logging.getLogger(__name__)
WARN_AFTER = 30.0  # seconds


class OutageMonitor:
    """Pauses the sweep during a long outage of its store, and lets it go on afterwards."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._has_warned = False

    def check(self) -> None:
        """Act on how long the store has been down. Raises StoreDown once that is too long to wait for."""
        coordinator = self._coordinator
        seconds_down = coordinator.journal.outage
        address = coordinator.journal.store.address
        if seconds_down > LONGEST_OUTAGE:
            raise StoreDown(f"{address} has been down for {format_duration(seconds_down)}.")
        if seconds_down > WARN_AFTER and not self._has_warned:
            self._has_warned = True
            pause_after = format_duration(OUTAGE)
            log.warning(f"{address} takes no writes. Trials go on, and pause after {pause_after} of this.")
        if seconds_down > OUTAGE:
            if not coordinator.holding:
                log.warning(f"{address} is still down. Trials pause, and go on when it is back.")
            coordinator.hold()
        elif seconds_down < WARN_AFTER and self._has_warned:
            self._has_warned = False
            coordinator.holding = False
            log.info(f"{address} is back.")
