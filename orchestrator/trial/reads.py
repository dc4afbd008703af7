"""Collects what the overlay and the auditor have seen, in this process and in the processes that it starts.

The overlay is the patch to `import` and `open` by which Python reads the user's files as they were when the run began.
Those contents are called the run's copy. The auditor notes all other files, and folders and variables.
"""

import contextlib
import marshal
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from orchestrator.core.platforms import shared_file
from orchestrator.core.reads import Read
from orchestrator.trial import audit, overlay


class Access(NamedTuple):
    """One event of an overlay or an auditor."""

    kind: str
    subject: str  # a path, or a variable's name
    detail: str


Seen = Access | Read  # a Read comes from an earlier trial, which built something that this one uses
Collected = set[Seen]


class _SharedFiles(NamedTuple):
    """The two files through which other processes take part."""

    code: IO[bytes]  # child interpreters read the run's copy of the code from here
    events: IO[bytes]  # they and forks append their events here
    log: overlay.EventLog  # this process's own way to append


class Reads:
    """What the present trial has run, read and written.

    Attributes:
        seen: Each distinct access, in order. The list only grows during a trial.
        suffixes: The suffixes of the files that were read from the run's copy.
        edited: The files that were read from the copy while the disk had other content.
    """

    def __init__(self) -> None:
        self.seen: list[Seen] = []
        self.suffixes: set[str] = set()
        self.edited: set[str] = set()
        self._distinct: set[Seen] = set()
        self._collections: list[Collected] = []  # of the `collecting` blocks that are open
        self._by_child: dict[int, list[Access]] = {}
        self._idle_children: dict[int, int] = {}  # the context switches of each when this trial began
        self._written: set[str] = set()
        self._auditor: audit.Auditor | None = None
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._shared: _SharedFiles | None = None
        self._bytes_read = 0  # of the shared events
        self._stand_in: Reads | None = None

    def __reduce__(self) -> tuple[type["Reads"], tuple[()]]:
        """Pickle as an empty record, since the locks and files belong to this process."""
        return Reads, ()

    def watch_this_process(self, local_code: overlay.Overlay) -> None:
        """Have an auditor report to this object for the rest of the process's life."""
        self._auditor = audit.Auditor(local_code, self.note_here)
        self._auditor.install()

    @contextlib.contextmanager
    def redirected_to(self, other: "Reads") -> Iterator[None]:
        """Give this process's events to another record during the block, and keep this one as it is."""
        assert self._auditor is not None
        other._auditor = self._auditor
        self._stand_in = other
        self._auditor.seen.clear()
        try:
            yield
        finally:
            self._stand_in = None
            self._auditor.seen.clear()

    def begin_trial(self) -> None:
        """Forget the last trial's accesses. Those of child processes that live on wait for `credit_busy_children`."""
        with self._lock:
            self.catch_up()
            self.seen = []
            self._distinct = set()
            switches = {child: _context_switches(child) for child in self._by_child}
            self._idle_children = {child: count for child, count in switches.items() if count is not None}
            self._by_child = {child: self._by_child[child] for child in self._idle_children}
            if self._auditor:
                self._auditor.seen.clear()

    def credit_busy_children(self) -> None:
        """Count all that a child of an earlier trial has accessed, once it works for this one. It tells only once."""
        with self._lock:
            for child, count in list(self._idle_children.items()):
                if _context_switches(child) != count:
                    del self._idle_children[child]
                    self.replay(self._by_child[child])

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Collected]:
        """Yield a set that is filled with all that the block accesses, even if the trial has accessed it before."""
        self.catch_up()
        collection: Collected = set()
        self._collections = [*self._collections, collection]
        if self._auditor:
            self._auditor.seen.clear()
        try:
            yield collection
        finally:
            self.catch_up()
            self._collections = [other for other in self._collections if other is not collection]

    def replay(self, accesses: Iterable[Seen]) -> None:
        """Count these as the present trial's too, since it uses what was built from them."""
        for access in accesses:
            for collection in self._collections:
                collection.add(access)
            if access not in self._distinct:
                self._distinct.add(access)
                self.seen.append(access)

    def note_here(self, kind: str, subject: str, detail: str) -> None:
        """Take in an event of this process, or pass it on if this is a fork.

        Children are told of a write to a file of the copy too, so that they read it back from the disk.
        """
        if self._stand_in:
            self._stand_in.note_here(kind, subject, detail)
            return
        is_fork = os.getpid() != self._process_id
        if not is_fork:
            self._note(Access(kind=kind, subject=subject, detail=detail))
        if self._shared and (is_fork or kind == overlay.WROTE):
            self._shared.log.append(kind, subject, detail)

    def _note(self, access: Access) -> None:
        """Take in one event. A module that the trial wrote itself is an output, and does not count as run."""
        if access.kind == overlay.WROTE:
            self._written.add(access.subject)
        elif access.kind in (overlay.READ, overlay.EDITED):
            self.suffixes.add(os.path.splitext(access.subject)[1])
            if access.kind == overlay.EDITED:
                self.edited.add(access.subject)
        elif access.kind != overlay.RAN or access.subject not in self._written:
            self.replay([access])

    def share(
        self, root: str, generated: tuple[str, ...], copy: dict[str, bytes], folder: Path | None = None
    ) -> dict[str, str]:
        """Return the environment variables under which child interpreters set up an overlay and report to this object.

        The first three arguments are the overlay's settings. The shared files lie in `folder`, or else have no name.
        """
        if folder:
            code_path = str(folder / "code")
            events_path = str(folder / "reads")
            code_file: IO[bytes] = open(code_path, "a+b")  # noqa: SIM115
            events_file: IO[bytes] = open(events_path, "a+b")  # noqa: SIM115
        else:
            code_file, code_path = shared_file()
            events_file, events_path = shared_file()
        self._shared = _SharedFiles(code=code_file, events=events_file, log=overlay.EventLog(events_path))
        oldest_marshal_version = 2  # a child may be an older Python
        code_file.write(marshal.dumps((root, generated, copy), oldest_marshal_version))
        code_file.flush()
        return {"SWEEP_CODE": code_path, "SWEEP_READS": events_path}

    def catch_up(self) -> None:
        """Take in the events that other processes have written since the last call."""
        if os.getpid() != self._process_id:  # a fork may have copied the lock while it was held
            return
        with self._lock:
            if not self._shared:
                return
            descriptor = self._shared.events.fileno()
            new_bytes = os.fstat(descriptor).st_size - self._bytes_read
            if not new_bytes:
                return
            log = os.pread(descriptor, new_bytes, self._bytes_read)
            events, unfinished_bytes = overlay.decode(log)
            self._bytes_read += len(log) - unfinished_bytes
            for process_id, *fields in events:
                access = Access._make(fields)
                self._note(access)
                if access in self._distinct:
                    self._by_child.setdefault(int(process_id), []).append(access)
                    self._spare_later_forks(access)

    def _spare_later_forks(self, access: Access) -> None:
        """Let the forks of later epochs inherit that a file has been told of, so that they do not tell of it again."""
        if self._auditor and access.kind == audit.OPENED and access.detail:
            self._auditor.seen.add((audit.OPENED, access.subject, ""))

    def close(self) -> None:
        """Take in the children's last events, and close the shared files."""
        with self._lock:
            self.catch_up()
            if self._shared:
                self._shared.code.close()
                self._shared.events.close()
            self._shared = None


def _context_switches(process_id: int) -> int | None:
    """Return a number that rises whenever a process has run, or None if the process is gone."""
    try:
        return sum(psutil.Process(process_id).num_ctx_switches())
    except psutil.Error:
        return None
