"""Notices that Ray itself has died. Left alone, Ray would end this process within a minute, and say little."""

import socket
import threading
import time
from collections.abc import Callable

import ray

from orchestrator.core.errors import ClusterLost

EVERY = 0.5
GCS_PATIENCE = 30.0  # seconds. A GCS that is kept in Redis may come back, and Ray itself waits for 60


class Health:
    def __init__(self, embedded: bool, report: Callable[[ClusterLost], None]) -> None:
        self._embedded, self._report, self._over = embedded, report, threading.Event()
        context = ray.get_runtime_context()
        own = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        host, _, port = context.gcs_address.rpartition(":")
        self._raylet, self._gcs = (own["NodeManagerAddress"], own["NodeManagerPort"]), (host.strip("[]"), int(port))
        self.asked: float | None = None  # when the question to the GCS was put that it has not answered yet
        self.lost = False
        threading.Thread(target=self._watch, name="health", daemon=True).start()

    def _watch(self) -> None:
        while not self._over.wait(EVERY) and not self.check():
            pass

    def check(self) -> bool:
        """True once Ray is known to be dead."""
        waited = time.monotonic() - (self.asked or time.monotonic())
        if waited > GCS_PATIENCE or (self._embedded and _refuses(self._gcs)):
            self._lose("Ray's head process (the GCS) has died, or does not answer")
        elif _refuses(self._raylet):
            self._lose("Ray's process on this node (the raylet) has died")
        return self.lost

    def _lose(self, what: str) -> None:
        if self._embedded:
            advice = "Often the machine ran out of memory: see `dmesg`. The same command continues the sweep."
        else:
            advice = (
                "Its log in Ray's session folder says why. Start Ray again, and the same command continues the sweep."
            )
        if not self.lost:
            self.lost = True
            self._report(ClusterLost(f"{what}. {advice}"))

    def close(self) -> None:
        self._over.set()


def _refuses(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
