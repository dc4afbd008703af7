"""Holds a trial to the files that its id names, and collects the other local modules that it runs."""

import contextlib
import functools
import marshal
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from orchestrator.core.errors import InputChanged
from orchestrator.store.digests import Digests, visible_files
from orchestrator.trial import overlay

MAPPED = (".bin", ".npy")  # data that is read for as long as the trial trains


def stamp(path: str) -> tuple[Any, ...] | None:
    """It changes with any write to the file or into the folder."""
    try:
        files = visible_files(Path(path)).values() if os.path.isdir(path) else [Path(path)]
        return tuple((x.st_ino, x.st_size, x.st_mtime_ns) for x in map(os.stat, files))
    except OSError:
        return None


@functools.lru_cache(maxsize=10_000)
def holds(path: str, content: str, stamped: tuple[Any, ...] | None) -> bool:
    digests = Digests()
    with contextlib.suppress(OSError):
        found = stamped is not None and digests.of(path) == content
        digests.remember()
        return found
    return False


class Reads:
    """What an overlay has noted."""

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}
        self.suffixes: set[str] = set()  # of the files that were read from the copy
        self.edited: set[str] = set()

    def note(self, event: str, path: str, content: str) -> None:
        if event == overlay.RAN:
            self.modules[path] = content
        else:
            self.suffixes.add(os.path.splitext(path)[1])
            self.edited |= {path} if event == overlay.EDITED else set()


class Inputs:
    """`code` and `data` give the content of each path that counts in the id. `copy` is the run's copy of the code.

    Only Python reads from the copy. A file of a kind that has not been read from it must therefore stay as it is.
    """

    def __init__(
        self,
        code: dict[str, str] | None = None,
        data: dict[str, str] | None = None,
        copy: dict[str, bytes] | None = None,
        root: str = "",
        store: str = "",
        reads: Reads | None = None,
    ) -> None:
        self._named, self._data, self.copy = {**(data or {}), **(code or {})}, set(data or ()), copy or {}
        self.root, self.reads = root and os.path.realpath(root), reads or Reads()
        self.generated = tuple(os.path.realpath(x) for x in (tempfile.gettempdir(), store) if x)
        self._stamps = {path: stamp(path) for path in self._named if not self._is_served(path)}
        self._counted: set[str] | None = None
        self._told: dict[str, str] = {}
        self._log: IO[bytes] | None = None

    def _is_served(self, path: str) -> bool:
        return path in self.copy and os.path.splitext(path)[1] in self.reads.suffixes

    def check(self, starting: bool = False) -> None:
        """Raises InputChanged. At the start it cannot be known yet how the files of the copy will be read."""
        self._read_log()
        for path, before in list(self._stamps.items()):
            if self._is_served(path):
                del self._stamps[path]
            elif not (starting and path in self.copy and not path.endswith(".sh")):
                if not holds(path, self._named[path], now := stamp(path)):
                    raise InputChanged(path)
                if now != before:
                    raise InputChanged(path, undone=True)

    def watched(self) -> "Inputs":
        """The same for the data alone, in a form that can be sent to another process."""
        alone = Inputs()
        alone._named, alone._stamps = self._named, {x: y for x, y in self._stamps.items() if x in self._data}
        return alone

    def release_data(self) -> None:
        """By its first report a built-in recipe has read its tables and weights."""
        for path in self._data:
            if not path.endswith(MAPPED):
                self._stamps.pop(path, None)

    def new_modules(self) -> dict[str, str]:
        """Those since the last call, by their path from the root."""
        self._read_log()
        if not (new := dict(self.reads.modules.copy().items() - self._told.items())):
            return {}
        self._told |= new
        self._counted = self._counted or set(map(os.path.realpath, self._named))
        return {os.path.relpath(path, self.root): new[path] for path in sorted(new.keys() - self._counted)}

    @contextlib.contextmanager
    def shared_through(self, scratch: Path) -> Iterator[None]:
        """For interpreters in other processes, whose `sitecustomize` looks in this folder."""
        (scratch / "code").write_bytes(marshal.dumps((overlay.__file__, self.root, self.generated, self.copy), 2))
        with open(scratch / "imports", "x+b") as self._log:
            try:
                yield
            finally:
                self._read_log()
                self._log = None

    def _read_log(self) -> None:
        if self._log and (data := self._log.read()):
            *events, rest = data.split(b"\0\n")
            self._log.seek(-len(rest), os.SEEK_CUR)
            for event in events:
                self.reads.note(*os.fsdecode(event).split("\0"))
