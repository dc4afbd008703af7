"""Where the package's log goes during a run: to the console, and at every level to a file in the store."""

import contextlib
import logging
import logging.handlers
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator

from orchestrator.core.errors import StoreError
from orchestrator.core.redaction import Redactor
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
LINES = 10_000
SAVE_EVERY = 5.0  # seconds
STALL = 45.0  # a loop that turns logs its state more often than this


class DebugLog(logging.Handler):
    """Keeps the latest lines. A thread of its own saves them, so it can explain a hang of any other."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(threadName)s %(name)s: %(message)s"))
        self.redact, self._lines = Redactor({}), deque[str](maxlen=LINES)
        self._latest, self._saved = time.monotonic(), 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.redact(self.format(record)) + "\n")
        self._latest = time.monotonic()

    @contextlib.contextmanager
    def saved_in(self, journal: Journal) -> Iterator[None]:
        over, name = threading.Event(), f"{journal.store.name}/logs/{journal.claim.epoch:06d}.log"

        def keep_saving() -> None:
            ending = False
            while not ending:
                ending = over.wait(SAVE_EVERY)
                if time.monotonic() - self._latest > STALL:
                    log.debug("Nothing has been logged for %g s. The threads are at:\n%s", STALL, _stacks())
                if (latest := self._latest) > self._saved:
                    with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
                        journal.store.files.write(name, "".join(self._lines.copy()).encode(errors="backslashreplace"))
                        self._saved = latest

        thread = threading.Thread(target=keep_saving, name="debug-log", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            log.debug("The run ends with an error.", exc_info=True)
            raise
        finally:
            over.set()
            thread.join(SAVE_EVERY)


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames().items()
    return "".join(f"Thread {names.get(key)}:\n{''.join(traceback.format_stack(frame, 8))}" for key, frame in frames)


@contextlib.contextmanager
def capturing(console: logging.Handler, debug: DebugLog, redact: Redactor) -> Iterator[None]:
    """The caller's own handlers get no more than they were set up for."""
    package = logging.getLogger("orchestrator")
    level, threshold, theirs = package.level, package.getEffectiveLevel(), [*package.handlers, *logging.root.handlers]

    def cleaned(record: logging.LogRecord) -> bool:
        """Warnings and tracebacks may quote a user's error. Plain lines hold paths that the user needs whole."""
        if record.levelno != logging.INFO:
            record.msg, record.args = redact(logging.Formatter().format(record)), None
            record.exc_info = record.exc_text = None
        return True

    def wanted(record: logging.LogRecord) -> bool:
        return not record.name.startswith("orchestrator.") or (record.levelno >= threshold and cleaned(record))

    shown = logging.handlers.QueueHandler(queue.SimpleQueue())  # a full pipe must not hold up the loop
    shown.setLevel(logging.INFO)
    shown.addFilter(cleaned)
    debug.redact = redact
    listener = logging.handlers.QueueListener(shown.queue, console)
    with contextlib.ExitStack() as stack:
        for handler in theirs:
            handler.addFilter(wanted)
            stack.callback(handler.removeFilter, wanted)
        for handler in (shown, debug):
            package.addHandler(handler)
            stack.callback(package.removeHandler, handler)
        package.setLevel(logging.DEBUG)
        stack.callback(package.setLevel, level)
        listener.start()
        stack.callback(listener.stop)
        yield
