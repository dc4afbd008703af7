"""Feeds a recorder while an attempt runs."""

import os
import threading
from collections.abc import Callable, Collection, Iterable

from orchestrator.core.reads import Read
from orchestrator.trial import overlay
from orchestrator.trial.dependencies import contents
from orchestrator.trial.dependencies.recorder import ReadRecorder
from orchestrator.trial.reads import Access, Reads, Seen

HASH_EVERY = 0.25  # seconds


class Recording:
    """Hashes files on a thread of its own, while they are still in memory, so that a report need not wait for that."""

    def __init__(
        self,
        new_recorder: Callable[[], ReadRecorder],
        reads: Reads,
        named: Iterable[Access],
        param_names: Collection[str] | None,
    ) -> None:
        """Start the thread. `named` are the events for the paths that the trial's settings name.

        `param_names` are the top keys of its params. That is None for a recipe that only calls the user's code, and
        names its shared folders itself.
        """
        self.param_names = param_names
        self.recorder = new_recorder()
        self.reads = reads
        self._new_recorder = new_recorder
        self._named = list(named)
        self._taken = 0  # how many of the trial's accesses the recorder has been given
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self.recorder.take_in(self._named)
        self._thread = threading.Thread(target=self._hash_until_the_end, name="sweep-reads", daemon=True)
        self._thread.start()

    def news(self) -> list[Read]:
        """Return the reads since the last call."""
        self._take_in()
        return self.recorder.news()

    def finish(self) -> list[Read]:
        """End the thread, and return the last reads."""
        self._has_ended.set()
        self._thread.join()
        self._take_in()
        return self.recorder.news(is_last=True)

    def inputs_of(self, action: Callable[[], object]) -> list[Read]:
        """Run a function, and return what it has read and not written itself."""
        recorder = self._new_recorder()
        recorder.variables = dict(os.environ)  # the trial may have set some for it
        with self.reads.collecting() as seen:
            action()
        return inputs_among(recorder, seen)

    def inputs_so_far(self, with_named: bool) -> list[tuple[str, str, str]]:
        """Return the kind, the name and the content of all that the trial has run and read, in a fixed order.

        That includes the code that counts in the trial's id. A module's content is that of its syntax.
        """
        self.reads.catch_up()
        seen = [*self.reads.seen, *(self._named if with_named else ())]
        facts = {
            (read.kind, read.name, read.detail if read.kind == "module" else read.content)
            for read in inputs_among(self._new_recorder(), seen)
        }
        for access in seen:
            if isinstance(access, Access) and access.kind == overlay.RAN:
                syntax = contents.syntax_digest(self.recorder.source(access.subject) or b"", remember=True)
                facts.add(("module", self.recorder.place.name(access.subject), syntax))
        return sorted(facts)

    def _hash_until_the_end(self) -> None:
        while not self._has_ended.wait(HASH_EVERY):
            self._take_in()

    def _take_in(self) -> None:
        with self._lock:
            self.reads.catch_up()
            self.reads.credit_busy_children()
            accesses = self.reads.seen[self._taken :]
            self.recorder.take_in(accesses)
            self._taken += len(accesses)  # last, so that an error on the thread comes again where it fails the trial


def inputs_among(recorder: ReadRecorder, accesses: Iterable[Seen]) -> list[Read]:
    """Return the reads that a new recorder makes of some accesses, without anything that was written meanwhile."""
    recorder.take_in(accesses)
    reads = recorder.news(is_last=True)
    written = {read.name for read in reads if read.kind in ("output", "made")}
    inputs = []
    for read in reads:
        if read.kind in ("module", "file", "listing", "object", "variable") and read.name not in written:
            lists_outputs = read.kind == "listing" and any(name.startswith(f"{read.name}/") for name in written)
            if not lists_outputs:
                inputs.append(read)
    return inputs
