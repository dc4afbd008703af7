"""Holds a trial to the files that its id names, and collects the other local modules that it runs."""

import contextlib
import functools
import marshal
import os
import tempfile
from pathlib import Path
from typing import IO, Any

from orchestrator.core.errors import InputChanged
from orchestrator.core.platforms import shared_file
from orchestrator.store.digests import Digests, visible_files
from orchestrator.trial import overlay

STARTUP = str(Path(__file__).with_name("startup"))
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
    """What overlays have noted, in this process and in the interpreters that it starts."""

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}
        self.suffixes: set[str] = set()  # of the files that were read from the copy
        self.edited: set[str] = set()
        self._written: set[str] = set()
        self._files: list[IO[bytes]] = []
        self._position = 0

    def note(self, event: str, path: str, content: str) -> None:
        if event == overlay.WROTE:
            self._written.add(path)
        elif event == overlay.RAN:
            self.modules |= {} if path in self._written else {path: content}
        else:
            self.suffixes.add(os.path.splitext(path)[1])
            self.edited |= {path} if event == overlay.EDITED else set()

    def note_here(self, event: str, path: str, content: str) -> None:
        self.note(event, path, content)
        if event == overlay.WROTE and self._files:
            os.write(self._files[1].fileno(), overlay.encode((event, path, content)))

    def share(self, inputs: "Inputs", folder: Path | None = None) -> dict[str, str]:
        """Variables for children, which name two files."""
        if folder:
            code, log = str(folder / "code"), str(folder / "reads")
            self._files = [open(path, "a+b") for path in (code, log)]  # noqa: SIM115
        else:
            (first, code), (second, log) = shared_file(), shared_file()
            self._files = [first, second]
        self._files[0].write(marshal.dumps((overlay.__file__, inputs.root, inputs.generated, inputs.copy), 2))
        self._files[0].flush()
        return {"SWEEP_CODE": code, "SWEEP_READS": log}

    def catch_up(self) -> None:
        if self._files and (size := os.fstat(log := self._files[1].fileno()).st_size - self._position):
            events, rest = overlay.decode(os.pread(log, size, self._position))
            self._position += size - rest
            for event in events:
                self.note(*event)

    def close(self) -> None:
        self.catch_up()
        while self._files:
            self._files.pop().close()


def with_startup(search_path: str | None) -> str:
    """A PYTHONPATH under which an interpreter finds our `sitecustomize`."""
    return os.pathsep.join(filter(None, [STARTUP, search_path]))


class Inputs:
    """`code` and `data` give the content of each path that counts in the id. `copy` is the run's copy of the code.

    Only Python reads from the copy. A file must therefore stay as it is, unless the program `is_python` and has read
    files of that kind from the copy.
    """

    def __init__(
        self,
        code: dict[str, str] | None = None,
        data: dict[str, str] | None = None,
        copy: dict[str, bytes] | None = None,
        root: str = "",
        store: str = "",
        reads: Reads | None = None,
        is_python: bool = False,
    ) -> None:
        self._named, self._data, self.copy = {**(data or {}), **(code or {})}, set(data or ()), copy or {}
        self.root, self.reads = root and os.path.realpath(root), reads or Reads()
        self.generated = tuple(os.path.realpath(x) for x in (tempfile.gettempdir(), store) if x)
        self._servable = self.copy if is_python else {}
        self._stamps = {path: stamp(path) for path in self._named if not self._is_served(path)}
        self._counted: set[str] | None = None
        self._told: dict[str, str] = {}

    def _is_served(self, path: str) -> bool:
        return path in self._servable and os.path.splitext(path)[1] in self.reads.suffixes

    def check(self, starting: bool = False) -> None:
        """Raises InputChanged. At the start it cannot be known yet how the files of the copy will be read."""
        self.reads.catch_up()
        for path, before in list(self._stamps.items()):
            if self._is_served(path):
                del self._stamps[path]
            elif not (starting and path in self._servable):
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
        self.reads.catch_up()
        if not (new := dict(self.reads.modules.copy().items() - self._told.items())):
            return {}
        self._told |= new
        self._counted = self._counted or set(map(os.path.realpath, self._named))
        return {os.path.relpath(path, self.root): new[path] for path in sorted(new.keys() - self._counted)}
