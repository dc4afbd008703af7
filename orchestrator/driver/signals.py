"""The driver's hold on SIGINT and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from orchestrator.search.custom_samplers import interrupt_sampler


@contextlib.contextmanager
def restoring_handlers() -> Iterator[tuple[signal.Signals, ...]]:
    """Gives the signals whose handlers it puts back: none off the main thread, where Python lets no one set them."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield numbers
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def noting_signals(received: list[int]) -> Iterator[None]:
    """The first SIGINT or SIGTERM pauses the sweep, and the second ends it at once."""

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) > 1:
            interrupt_sampler(frame)

    with restoring_handlers() as numbers:
        for number in numbers:
            signal.signal(number, note)
        yield
