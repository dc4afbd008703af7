"""Passes the warm worker groups from one sweep of a chain to the next."""

import queue

from orchestrator.core.errors import ClusterLost
from orchestrator.core.messages import GroupClosed, GroupReady
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.events import Event
from orchestrator.driver.pool import Cluster, Pool
from orchestrator.driver.shares.membership import Membership
from orchestrator.spec.sweep import Spec


class Handover:
    """What all sweeps of a chain share.

    Attributes:
        later: The specs of the sweeps after the one that is running.
        events: The queue to which the cluster posts. Each sweep's driver reads it in turn.
        membership: The chain's place among the cluster's sweeps, if the cluster may have others.
    """

    def __init__(self) -> None:
        self.later: list[Spec] = []
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.membership: Membership | None = None
        self._pool: Pool | None = None
        self._later_code: list[tuple[Spec, CodeCopy]] = []
        self._earlier_code: list[CodeCopy] = []  # of each sweep that the present workers have served

    def copy_code_ahead(self, spec: Spec) -> None:
        """Copy a later sweep's code now, so that it can be edited while the sweeps before it run."""
        self._later_code.append((spec, CodeCopy.of(spec)))

    def code_for(self, spec: Spec) -> CodeCopy:
        """Return the copy of the code that a sweep is to run: the one that was made ahead, or else a new one."""
        return next((code for later, code in self._later_code if later is spec), None) or CodeCopy.of(spec)

    def take_over(self, cluster: Cluster, code: CodeCopy) -> Pool:
        """Return the pool for the next sweep, without workers that may have imported another version of its code.

        `code` is that sweep's copy of the user's files. If it differs from an earlier sweep's, all groups are closed.
        """
        if self._pool is None:
            self._pool = Pool(cluster)
        if any(code.conflicts_with(earlier) for earlier in self._earlier_code):
            self.close("its code has been edited")
            self._earlier_code.clear()
        self._earlier_code.append(code)
        self._pool.reset_for_next_sweep()
        return self._pool

    def leave(self) -> None:
        """End a sweep's use of the pool and the queue. Call this once the sweep's own threads post nothing more.

        Busy groups are closed. Idle and starting ones are kept if another sweep follows.
        """
        assert self._pool
        for group in list(self._pool.groups.values()):
            if group.state == "busy" or not self.later:
                self._pool.close(group, "the sweep ended")
        # Of the events that wait, the next sweep must only learn what became of the groups and the cluster.
        for _ in range(self.events.qsize()):
            event = self.events.get()
            if isinstance(event, GroupReady):
                self._pool.on_ready(event)
            elif isinstance(event, GroupClosed | ClusterLost):
                self.events.put(event)

    def close(self, reason: str = "the sweep ended") -> None:
        """Close every group."""
        if self._pool is None:
            return
        for group in list(self._pool.groups.values()):
            self._pool.close(group, reason)
