"""The driver owns SIGINT and SIGTERM. The first pauses the sweep, and the second ends it at once."""

import signal
import threading
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self.number: int | None = None
        self._main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in SIGNALS}

    def _note(self, number: int, _: Any) -> None:
        self.count += 1
        self.number = self.number or number

    def install(self) -> None:
        """Again after ray.init, which installs its own."""
        for number in SIGNALS if self._main else ():
            signal.signal(number, self._note)

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items() if self._main else ():
            signal.signal(number, handler or signal.SIG_DFL)
