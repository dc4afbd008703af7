"""Directs the package's log during a run: to the console, and at every level to a file in the store."""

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
MAX_RECORDS = 10_000
SAVE_EVERY = 5.0  # seconds
HANG_AFTER = 45.0  # seconds without a record. A healthy loop logs its state more often than this
FRAMES_PER_THREAD = 8


class DebugLog(logging.Handler):
    """Keeps the latest records of every level. Its own thread saves them, so it can explain a hang of any other."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(threadName)s %(name)s: %(message)s"))
        self.redact = Redactor({})
        self._lines: deque[str] = deque(maxlen=MAX_RECORDS)
        self._last_record_at = time.monotonic()
        self._saved_up_to = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.redact(self.format(record)) + "\n")
        self._last_record_at = time.monotonic()

    @contextlib.contextmanager
    def saved_in(self, journal: Journal) -> Iterator[None]:
        """Save the log to a sweep's store while the block runs, and once more at its end, with any error it raised."""
        path = f"{journal.store.name}/logs/{journal.claim.epoch:06d}.log"
        block_ended = threading.Event()

        def keep_saving() -> None:
            is_last_round = False
            while not is_last_round:
                is_last_round = block_ended.wait(SAVE_EVERY)
                if time.monotonic() - self._last_record_at > HANG_AFTER:
                    log.debug("Nothing has been logged for %g s. The threads are at:\n%s", HANG_AFTER, _thread_stacks())
                self._save_if_changed(journal, path)

        thread = threading.Thread(target=keep_saving, name="debug-log", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            log.debug("The run ends with an error.", exc_info=True)
            raise
        finally:
            block_ended.set()
            thread.join(SAVE_EVERY)

    def _save_if_changed(self, journal: Journal, path: str) -> None:
        last_record_at = self._last_record_at
        if last_record_at <= self._saved_up_to:
            return
        text = "".join(self._lines.copy())  # other threads append meanwhile
        with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
            journal.store.files.write(path, text.encode(errors="backslashreplace"))
            self._saved_up_to = last_record_at


def _thread_stacks() -> str:
    """Return the innermost frames of every thread of this process."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    blocks = []
    for ident, frame in sys._current_frames().items():
        stack = "".join(traceback.format_stack(frame, FRAMES_PER_THREAD))
        blocks.append(f"Thread {names.get(ident)}:\n{stack}")
    return "".join(blocks)


@contextlib.contextmanager
def capturing(console: logging.Handler, debug: DebugLog, redact: Redactor) -> Iterator[None]:
    """Send the package's records to `console` from level INFO up, and to `debug` at every level, during the block.

    The caller's own handlers get no more records than they were set up for, and no secrets.
    """
    package_logger = logging.getLogger("orchestrator")
    original_level = package_logger.level
    callers_threshold = package_logger.getEffectiveLevel()
    callers_handlers = [*package_logger.handlers, *logging.root.handlers]

    def remove_secrets(record: logging.LogRecord) -> bool:
        # Warnings and tracebacks may quote a user's error. Plain lines hold scores and paths, which must stay whole.
        hide = redact.data if record.levelno == logging.INFO else redact
        record.msg = hide(logging.Formatter().format(record))
        record.args = None
        record.exc_info = None
        record.exc_text = None
        return True

    def filter_for_caller(record: logging.LogRecord) -> bool:
        if not record.name.startswith("orchestrator."):
            return True
        if record.levelno < callers_threshold:
            return False
        return remove_secrets(record)

    console_queue = logging.handlers.QueueHandler(queue.SimpleQueue())  # a full pipe must not hold up the loop
    console_queue.setLevel(logging.INFO)
    console_queue.addFilter(remove_secrets)
    console_thread = logging.handlers.QueueListener(console_queue.queue, console)
    debug.redact = redact
    with contextlib.ExitStack() as undo:
        for handler in callers_handlers:
            handler.addFilter(filter_for_caller)
            undo.callback(handler.removeFilter, filter_for_caller)
        for handler in (console_queue, debug):
            package_logger.addHandler(handler)
            undo.callback(package_logger.removeHandler, handler)
        package_logger.setLevel(logging.DEBUG)
        undo.callback(package_logger.setLevel, original_level)
        console_thread.start()
        undo.callback(console_thread.stop)
        yield
