"""Runs whatever may block on other threads, and posts its result to the driver's queue."""

import queue
import threading
from collections.abc import Callable

from orchestrator.driver.events import Event


class BackgroundTasks:
    """The threads of one sweep. An exception in one of them is posted as an event, which the loop then raises."""

    def __init__(self, events: queue.SimpleQueue[Event]) -> None:
        self._events = events
        self._closed = threading.Event()
        self._post_lock = threading.Lock()

    def run(self, work: Callable[[], Event], repeat_every: float | None = None) -> None:
        """Call `work` on a new thread and post what it returns: once, or every so many seconds until `close`."""

        def work_and_post() -> None:
            try:
                self._post(work())
                while repeat_every is not None and not self._closed.wait(repeat_every):
                    self._post(work())
            except Exception as error:
                self._post(error)

        threading.Thread(target=work_and_post, name="driver-io", daemon=True).start()

    def close(self) -> None:
        """Make sure that nothing more is posted, since the queue may go on to the next sweep of a chain."""
        with self._post_lock:
            self._closed.set()

    def _post(self, event: Event) -> None:
        with self._post_lock:
            if not self._closed.is_set():
                self._events.put(event)
