"""Records the Python files that an attempt runs or opens."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from orchestrator.core.reads import UNKNOWN
from orchestrator.trial import overlay
from orchestrator.trial.dependencies import contents
from orchestrator.trial.dependencies.file_recorder import FileRecorder


class _Module(NamedTuple):
    path: str
    content: str  # the digest of what ran
    source: bytes  # as it was when the recorder looked


class ModuleRecorder:
    """Gives each Python file a digest of its syntax, so that a comment is no change. All paths are real ones."""

    def __init__(self, files: FileRecorder, in_id: Collection[str], copy: Mapping[str, bytes]) -> None:
        """`in_id` are the files that count in the trial's id. `copy` is the run's copy of the code."""
        self._files = files
        self._in_id = in_id
        self._copy = copy
        self._run: set[str] = set()
        self._opened: list[str] = []
        self._unparsed: list[_Module] = []

    def source(self, path: str) -> bytes | None:
        """Return the source that this trial would run for a module."""
        return self._copy[path] if path in self._copy else overlay.on_disk(path)

    def note_run(self, path: str, content: str) -> None:
        """Note a module that has run, with the digest of its source."""
        self._run.add(path)
        self._note(path, content)

    def note_opened(self, path: str) -> None:
        """Note a Python file that was opened as data, or was named in a command."""
        if path not in self._run and path not in self._opened and not overlay.is_installed(path):
            self._opened.append(path)
            self._note(path, overlay.content_of(self.source(path) or b""))

    def never_run(self) -> Iterator[str]:
        """Yield the opened files that were never seen to run, including those that are noted meanwhile."""
        return (path for path in self._opened if path not in self._run)

    def settle(self) -> None:
        """Record the new modules with their syntax.

        Call this on the trial's own thread, since before Python 3.11.8 two threads that parse at once can fail.
        """
        for path, content, source in self._unparsed:
            is_what_ran = overlay.content_of(source) == content
            syntax = contents.syntax_digest(source, remember=True) if is_what_ran else UNKNOWN
            self._files.add_path("module", path, content, syntax)
        self._unparsed = []

    def _note(self, path: str, content: str) -> None:
        if path in self._in_id or path in self._files.outputs:
            return
        stamp = "" if path in self._copy else contents.present_stamp(path)
        if stamp and self._files.is_from_this_attempt(stamp):  # the trial may have had it generated
            self._files.note_change(path, stamp)
        self._unparsed.append(_Module(path=path, content=content, source=self.source(path) or b""))
