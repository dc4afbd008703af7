"""Handles SIGINT, SIGTERM and SIGHUP for the driver, and output streams that have closed."""

import contextlib
import os
import select
import signal
import stat
import threading
from collections.abc import Iterator
from types import FrameType

from orchestrator.search.samplers.custom import interrupt_sampler

STDOUT = 1
STDERR = 2


@contextlib.contextmanager
def restoring_handlers() -> Iterator[tuple[signal.Signals, ...]]:
    """Put the handlers of the driver's signals back after the block, and yield those signals.

    Off the main thread there are none, since Python lets no other thread set a handler.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    original_handlers = {number: signal.getsignal(number) for number in signals}
    try:
        yield signals
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def recording_signals(received: list[int]) -> Iterator[None]:
    """Append each signal that arrives during the block to `received`, in place of its usual effect.

    The driver pauses the sweep at the first, and ends it at once at a second SIGINT or SIGTERM.
    """

    def record(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP and received:  # a terminal that closes sends several
            return
        received.append(number)
        if len(received) > 1:
            interrupt_sampler(frame)  # raises inside a user's sampler, which may be blocking the loop

    with restoring_handlers() as signals:
        for number in signals:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, record)
        yield


def mute_closed_streams() -> list[int]:
    """Make it harmless to write to a standard output or error that nobody reads any more.

    Return the descriptors of those that were pipes. A terminal is left out, since one that closes says so with SIGHUP,
    unless the user has disowned the sweep to keep it running.
    """
    poll = select.poll()
    for descriptor in (STDOUT, STDERR):
        poll.register(descriptor, 0)  # errors and hang-ups are reported without being asked for
    closed = [descriptor for descriptor, events in poll.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    closed_pipes = [descriptor for descriptor in closed if not stat.S_ISCHR(os.fstat(descriptor).st_mode)]
    for descriptor in closed:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), descriptor)
    return closed_pipes
