"""What one sweep of a chain leaves to the next: its warm worker groups."""

import queue
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import ClusterLost
from orchestrator.core.messages import GroupClosed, GroupReady
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.pool import Cluster, Pool
from orchestrator.spec.sweep import Spec


@dataclass
class Handover:
    later: list[Spec] = field(default_factory=list)  # the sweeps after the one that runs
    events: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    _pool: Pool | None = None
    _code: list[CodeCopy] = field(default_factory=list)  # of each sweep so far

    def take_over(self, cluster: Cluster, code: CodeCopy) -> Pool:
        """Workers that may have imported another version of the user's files are not kept."""
        pool = self._pool = self._pool or Pool(cluster)
        if any(old.files.get(path, data) != data for old in self._code for path, data in code.files.items()):
            self.close("its code has been edited")
            self._code.clear()
        self._code.append(code)
        pool.begin_anew()
        return pool

    def leave(self) -> None:
        """At a sweep's end, once its own threads post nothing more."""
        assert self._pool
        for group in list(self._pool.groups.values()):
            if group.state == "busy" or not self.later:
                self._pool.close(group, "the sweep ended")
        for _ in range(self.events.qsize()):
            event = self.events.get()
            if isinstance(event, GroupReady):
                self._pool.ready(event)
            elif isinstance(event, GroupClosed | ClusterLost):
                self.events.put(event)

    def close(self, reason: str = "the sweep ended") -> None:
        for group in list(self._pool.groups.values()) if self._pool else ():
            self._pool.close(group, reason)  # type: ignore[union-attr]
