"""The driver's hold on SIGINT, SIGTERM and SIGHUP."""

import contextlib
import os
import select
import signal
import stat
import threading
from collections.abc import Iterator
from types import FrameType

from orchestrator.search.samplers.custom import interrupt_sampler


@contextlib.contextmanager
def restoring_handlers() -> Iterator[tuple[signal.Signals, ...]]:
    """Gives the signals whose handlers it puts back: none off the main thread, where Python lets no one set them."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main else ()
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield numbers
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def noting_signals(received: list[int]) -> Iterator[None]:
    """The first signal pauses the sweep, and a second SIGINT or SIGTERM ends it at once."""

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGHUP and received:  # a terminal that closes sends several
            return
        received.append(number)
        if len(received) > 1:
            interrupt_sampler(frame)

    with restoring_handlers() as numbers:
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, note)
        yield


def mute_closed_streams() -> list[int]:
    """Makes it harmless to write to a standard output or error that nobody reads any more. Gives those that were pipes.

    A terminal that closes says so with SIGHUP, unless the user has disowned the sweep to keep it running.
    """
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    closed = [descriptor for descriptor, events in poll.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    pipes = [descriptor for descriptor in closed if not stat.S_ISCHR(os.fstat(descriptor).st_mode)]
    for descriptor in closed:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
    return pipes
