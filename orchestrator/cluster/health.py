"""Notices that Ray itself has died. Left alone, Ray would end this process within a minute, and say little."""

import socket
import threading
import time
from collections.abc import Callable

import ray

from orchestrator.core.errors import ClusterLost

CHECK_INTERVAL = 0.5
GCS_TIMEOUT = 30.0  # seconds. A GCS that is kept in Redis may come back, and Ray itself waits for 60
CONNECT_TIMEOUT = 2.0
EMBEDDED_ADVICE = "Often the machine ran out of memory: see `dmesg`. The same command continues the sweep."
EXTERNAL_ADVICE = "Its log in Ray's session folder says why. Start Ray again, and the same command continues the sweep."


class HealthMonitor:
    """Watches Ray's head process (the GCS) and this node's raylet from a thread, and reports the first death.

    Attributes:
        gcs_call_started: When a call to the GCS began that has not returned yet, by `time.monotonic`, or else None.
            The code that makes the call sets this, so that a GCS which hangs is noticed.
        lost: Whether Ray is known to be dead.
    """

    def __init__(self, embedded: bool, report: Callable[[ClusterLost], None]) -> None:
        self.gcs_call_started: float | None = None
        self.lost = False
        self._embedded = embedded
        self._report = report
        self._closed = threading.Event()
        context = ray.get_runtime_context()
        this_node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        self._raylet_address = (this_node["NodeManagerAddress"], this_node["NodeManagerPort"])
        gcs_host, _, gcs_port = context.gcs_address.rpartition(":")
        self._gcs_address = (gcs_host.strip("[]"), int(gcs_port))
        threading.Thread(target=self._watch, name="health", daemon=True).start()

    def check_lost(self) -> bool:
        """Probe Ray's processes now, and tell whether Ray is known to be dead. The first death found is reported.

        A refused connection to the GCS counts only on an embedded cluster, since another cluster's GCS may come back.
        """
        call_started = self.gcs_call_started
        gcs_is_silent = call_started is not None and time.monotonic() - call_started > GCS_TIMEOUT
        if gcs_is_silent or (self._embedded and _refuses_connections(self._gcs_address)):
            self._report_loss("Ray's head process (the GCS) has died, or does not answer")
        elif _refuses_connections(self._raylet_address):
            self._report_loss("Ray's process on this node (the raylet) has died")
        return self.lost

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(CHECK_INTERVAL):
            if self.check_lost():
                return

    def _report_loss(self, problem: str) -> None:
        if self.lost:
            return
        self.lost = True
        advice = EMBEDDED_ADVICE if self._embedded else EXTERNAL_ADVICE
        self._report(ClusterLost(f"{problem}. {advice}"))


def _refuses_connections(address: tuple[str, int]) -> bool:
    """Tell whether nothing listens at an address. A timeout does not count, since the process may only be busy."""
    try:
        socket.create_connection(address, timeout=CONNECT_TIMEOUT).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
