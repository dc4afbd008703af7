"""Records the files that an attempt reads, and tells them from those that it writes.

An "event path" is a path as an auditor writes it, which also says whether the program gave it as a relative one. Any
other path here is absolute and normal.
"""

import contextlib
import functools
import os
import time
from collections.abc import Mapping

from orchestrator.core.reads import ABSENT, UNKNOWN, Kind, Read
from orchestrator.core.redaction import Redactor
from orchestrator.store.digests import Digests
from orchestrator.trial.dependencies import contents, relevance
from orchestrator.trial.dependencies.places import Place

CLOCK_TICK_NS = 10**7  # the kernel dates files by a clock that lags by up to this


class FileRecorder:
    """Keeps what is known of each file of one attempt, and the reads that wait to be sent.

    Attributes:
        stamps: The stamp of each file that was read, at that time.
        outputs: The files that the attempt has written.
    """

    def __init__(self, place: Place, secrets: Mapping[str, str]) -> None:
        """The attempt begins now. `secrets` are those that must not be recorded, as a Redactor takes them."""
        self.place = place
        self.stamps: dict[str, str] = {}
        self.outputs: set[str] = set()
        self._secrets = secrets
        self._began_ns = time.time_ns() - CLOCK_TICK_NS
        self._updatable: set[str] = set()  # opened for reading and writing
        self._missing: set[str] = set()  # looked for in vain
        self._unsent: list[Read] = []
        # Whether these count depends on what follows, so they wait for `news`.
        self._unsettled_outputs: list[tuple[Kind, str]] = []
        self._unsettled_missing: list[str] = []  # event paths
        self._unsettled_found: list[str] = []  # event paths

    def add(self, read: Read) -> None:
        """Have a read sent with the next `news`."""
        self._unsent.append(read)

    def add_path(self, kind: Kind, event_path: str, content: str, detail: str = "") -> None:
        """Have a read of a path sent with the next `news`."""
        name = self.place.name(os.path.normpath(event_path))
        given = self.place.given(event_path)
        self.add(Read(kind=kind, name=name, content=content, detail=detail, given=given))

    def note_updatable(self, path: str) -> None:
        """Note that a file was opened for writing too, so that a change to it is the attempt's own."""
        self._updatable.add(path)

    def note_missing(self, event_path: str) -> None:
        """Note a path that was looked for in vain."""
        path = os.path.normpath(event_path)
        if path not in self._missing:
            self._missing.add(path)
            self._unsettled_missing.append(event_path)

    def note_found(self, event_path: str) -> None:
        """Note a path that was found to exist."""
        self._unsettled_found.append(event_path)

    def note_read(self, event_path: str, stamp: str, by_size: bool = False) -> None:
        """Record a file that had this stamp when it was read. With `by_size` it is not hashed."""
        path = os.path.normpath(event_path)
        if relevance.is_credential_file(path, contents.size_in(stamp)):
            return
        self.stamps[path] = stamp
        content = contents.size_and_time(stamp) if by_size else _content_at(path, stamp)
        is_new = self.is_from_this_attempt(stamp)
        if is_new and not os.path.exists(path):  # a scratch file
            self.outputs.add(path)
            return
        self.add_path("file", event_path, content, contents.short_stamp(stamp))
        if is_new:
            self.note_change(path, stamp)

    def note_output(self, path: str) -> None:
        """Note a file that the attempt writes or removes."""
        if path not in self.outputs:
            self.outputs.add(path)
            self._unsettled_outputs.append(("output", path))

    def note_made(self, path: str) -> None:
        """Note a folder or a file that comes into being during the attempt."""
        if path not in self.outputs:
            self._unsettled_outputs.append(("made", path))

    def note_change(self, path: str, stamp: str) -> None:
        """Record that something unseen has written a file. That is an output if it was evidently the attempt."""
        if path in self._updatable or relevance.is_log(path):
            self.note_output(path)
        else:
            self.add(Read(kind="changed", name=self.place.name(path), detail=contents.short_stamp(stamp)))

    def is_from_this_attempt(self, stamp: str) -> bool:
        """Tell whether a file with this stamp was last written since the attempt began."""
        return self._began_ns <= contents.change_time_in(stamp) <= time.time_ns()

    def find_unseen_writes(self) -> None:
        """Record the files that have changed or appeared, although Python was not seen to write them."""
        for path, stamp in self.stamps.items():
            last_stamp = contents.present_stamp(path)
            if last_stamp != stamp and path not in self.outputs:
                was_only_touched = _content_at(path, last_stamp) == _content_at(path, stamp) != UNKNOWN
                if not was_only_touched:
                    self.note_change(path, last_stamp)
        for path in self._missing:
            if path in self._updatable:  # a database creates its file
                self.note_output(path)
            elif path in self.stamps or not relevance.could_be_settings(path):  # the user may write those meanwhile
                self.note_made(path)

    def news(self) -> list[Read]:
        """Return the reads since the last call."""
        for event_path in self._unsettled_found:
            self._settle_found(event_path)
        for event_path in self._unsettled_missing:
            self._settle_missing(event_path)
        for kind, path in self._unsettled_outputs:
            if os.path.lexists(path) or path in self.stamps:  # a scratch file that is gone needs no record
                self.add(Read(kind=kind, name=self.place.name(path)))
        reads = self._unsent
        self._unsent = []
        self._unsettled_found = []
        self._unsettled_missing = []
        self._unsettled_outputs = []
        return reads

    def _settle_found(self, event_path: str) -> None:
        """Record a file that was found and not read. An empty one is a mere flag, and no input."""
        path = os.path.normpath(event_path)
        is_known = path in self.stamps or path in self.outputs or path in self._missing
        if not is_known and os.path.isfile(path) and contents.size_in(contents.present_stamp(path)):
            self.add_path("file", event_path, contents.PRESENT)

    def _settle_missing(self, event_path: str) -> None:
        """Record a file that was looked for in vain, unless the attempt has written it since.

        A program may ask whether a token that it was given is the name of a file, and that must not be recorded.
        """
        path = os.path.normpath(event_path)
        if path not in self.outputs and not relevance.is_log(path) and not self._redactor.found_in(path):
            self.add_path("file", event_path, ABSENT, contents.short_stamp(""))

    @functools.cached_property
    def _redactor(self) -> Redactor:
        return Redactor(self._secrets)


@functools.lru_cache(maxsize=2**18)
def _content_at(path: str, stamp: str) -> str:
    """Return the digest that a file had under a stamp, or UNKNOWN if it has changed and was not hashed before."""
    digests = Digests()
    with contextlib.suppress(OSError):
        content = contents.file_content(path, digests)
        if contents.present_stamp(path) == stamp:
            digests.remember()
            return content
    return UNKNOWN
