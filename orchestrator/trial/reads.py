"""Collects what the overlay has seen of the user's files, in this process and in the interpreters that it starts.

The overlay is the patch to `import` and `open` by which Python reads the user's files as they were when the run began.
Those contents are called the run's copy.
"""

import marshal
import os
from pathlib import Path
from typing import IO, NamedTuple

from orchestrator.core.platforms import shared_file
from orchestrator.trial import overlay


class _SharedFiles(NamedTuple):
    """The two files through which child interpreters take part."""

    code: IO[bytes]  # they read the run's copy of the code from here
    events: IO[bytes]  # they append their overlay's events here


class Reads:
    """What a trial has run, read and written of the user's files.

    Attributes:
        modules: The digest of each local module that has run, by its real path.
        suffixes: The suffixes of the files that were read from the run's copy.
        edited: The files that were read from the copy while the disk had other content.
    """

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}
        self.suffixes: set[str] = set()
        self.edited: set[str] = set()
        self._written: set[str] = set()
        self._shared: _SharedFiles | None = None
        self._bytes_read = 0  # of the shared events

    def note(self, event: str, path: str, content: str) -> None:
        """Take in one event of an overlay. A module that the trial wrote itself is an output, and is not noted."""
        if event == overlay.WROTE:
            self._written.add(path)
        elif event == overlay.RAN:
            if path not in self._written:
                self.modules[path] = content
        else:  # READ or EDITED
            self.suffixes.add(os.path.splitext(path)[1])
            if event == overlay.EDITED:
                self.edited.add(path)

    def note_here(self, event: str, path: str, content: str) -> None:
        """Take in an event of this process's overlay. Children are told of a write, so that they read it back too."""
        self.note(event, path, content)
        if event == overlay.WROTE and self._shared:
            os.write(self._shared.events.fileno(), overlay.encode((event, path, content)))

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
        self._shared = _SharedFiles(code=code_file, events=events_file)
        oldest_marshal_version = 2  # a child may be an older Python
        code_file.write(marshal.dumps((overlay.__file__, root, generated, copy), oldest_marshal_version))
        code_file.flush()
        return {"SWEEP_CODE": code_path, "SWEEP_READS": events_path}

    def catch_up(self) -> None:
        """Take in the events that child interpreters have written since the last call."""
        if not self._shared:
            return
        descriptor = self._shared.events.fileno()
        new_bytes = os.fstat(descriptor).st_size - self._bytes_read
        if not new_bytes:
            return
        events, unfinished_bytes = overlay.decode(os.pread(descriptor, new_bytes, self._bytes_read))
        self._bytes_read += new_bytes - unfinished_bytes
        for event in events:
            self.note(*event)

    def close(self) -> None:
        """Take in the children's last events, and close the shared files."""
        self.catch_up()
        for file in self._shared or ():
            file.close()
        self._shared = None
