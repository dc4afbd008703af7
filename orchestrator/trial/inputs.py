"""Checks that the files from which a trial's id was computed stay unchanged, and holds what else it reads."""

import functools
import os
import tempfile
from pathlib import Path

from orchestrator.core.errors import InputChanged
from orchestrator.core.stamps import FileStamp, file_stamp
from orchestrator.store.digests import Digests, visible_files
from orchestrator.trial import overlay
from orchestrator.trial.dependencies.recording import Recording
from orchestrator.trial.reads import Access, Reads

STARTUP = str(Path(__file__).with_name("startup"))
MEMORY_MAPPED = (".bin", ".npy")  # data in such files is read for as long as the trial trains

PathStamp = tuple[FileStamp, ...] | None


def path_stamp(path: str) -> PathStamp:
    """Return the stamps of a file, or of all visible files in a folder. Return None if the path cannot be read.

    A stamp is metadata that changes when a file is written, and is much cheaper to get than a digest.
    """
    try:
        files = visible_files(Path(path)).values() if os.path.isdir(path) else [Path(path)]
        return tuple(file_stamp(file) for file in files)
    except OSError:
        return None


@functools.lru_cache(maxsize=10_000)
def has_content(path: str, content: str, stamp: PathStamp) -> bool:
    """Tell whether a file or a folder has this digest. The answer is cached for as long as its stamp stays the same."""
    digests = Digests()
    try:
        matches = stamp is not None and digests.of(path) == content
        digests.remember()
    except OSError:
        return False
    return matches


def with_startup(search_path: str | None) -> str:
    """Return a PYTHONPATH under which an interpreter finds our `sitecustomize` first."""
    if search_path and search_path.split(os.pathsep)[0] == STARTUP:
        return search_path
    return f"{STARTUP}{os.pathsep}{search_path}" if search_path else STARTUP


class InputGuard:
    """Notices when a file that counts in the trial's id changes while the trial runs.

    A file counts in the id if its digest is part of what the trial's id was computed from. After a change to such a
    file, the trial's result would be recorded under an id that stands for other content.

    A Python program reads the run's copy of the code, so an edit to a file in that copy does no harm. Any other
    program reads the disk. A file is therefore watched until the trial is seen to read files of its kind from the copy.

    Attributes:
        copy: The content that each of the user's code files had when the run started, by path.
        root: The folder that the paths of local modules are relative to.
        generated: The folders whose modules a program has written, and which are not the user's.
        recording: What the trial reads beside those files. It is None if the trial runs no code of the user's.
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
        """Start to watch the files. Without arguments, the guard watches nothing.

        Args:
            code: The digest of each code file that counts in the trial's id, by path.
            data: The digest of each data file or folder that counts in the trial's id, by path.
            store: The sweep's store. Modules in it, like those in the temporary folder, count as generated.
            reads: The record of what the trial runs and reads, which the overlay fills.
            is_python: Whether the trial runs Python code of the user's. No other program can read from `copy`.
        """
        self.copy = copy or {}
        self.root = os.path.realpath(root) if root else ""
        self.reads = reads or Reads()
        self.generated = tuple(os.path.realpath(folder) for folder in (tempfile.gettempdir(), store) if folder)
        self._digests = (data or {}) | (code or {})
        self._data_paths = set(data or ())
        self._readable_from_copy = self.copy if is_python else {}
        self._watched = {path: path_stamp(path) for path in self._digests if not self._is_read_from_copy(path)}
        self._code = code or {}
        self._accesses_checked = 0
        self.recording: Recording | None = None

    def share_with_children(self, folder: Path | None = None) -> dict[str, str]:
        """Return the environment variables under which child interpreters read the run's copy of the code too."""
        return self.reads.share(self.root, self.generated, self.copy, folder)

    def check(self, starting: bool = False) -> None:
        """Raise InputChanged if a watched file has changed.

        With `starting`, files of the copy are passed over, since it is not known yet how the program will read them.
        """
        self.reads.catch_up()
        self._check_code()
        for path, first_stamp in list(self._watched.items()):
            if self._is_read_from_copy(path):
                del self._watched[path]
                continue
            if starting and path in self._readable_from_copy:
                continue
            stamp = path_stamp(path)
            if not has_content(path, self._digests[path], stamp):
                raise InputChanged(path)
            if stamp != first_stamp:  # the content is right now, but the trial may have read it while it was not
                raise InputChanged(path, undone=True)

    def watched(self) -> "InputGuard":
        """Return a guard on the data files alone, which can be sent to another process."""
        guard = InputGuard()
        guard._digests = self._digests
        guard._watched = {path: stamp for path, stamp in self._watched.items() if path in self._data_paths}
        return guard

    def release_data(self) -> None:
        """Stop watching the data that is not memory-mapped. By its first report a recipe has read all of that."""
        for path in self._data_paths:
            if not path.endswith(MEMORY_MAPPED):
                self._watched.pop(path, None)

    def _check_code(self) -> None:
        """Raise InputChanged if the trial has run another version of a file than the one that its id names."""
        accesses = self.reads.seen[self._accesses_checked :]
        for access in accesses:
            if isinstance(access, Access) and access.kind == overlay.RAN:
                named_version = self.code_by_real_path.get(access.subject, access.detail)
                if named_version != access.detail:
                    raise InputChanged(access.subject)
        self._accesses_checked += len(accesses)

    @functools.cached_property
    def code_by_real_path(self) -> dict[str, str]:
        """The digest of each code file that counts in the trial's id."""
        return {os.path.realpath(path): content for path, content in self._code.items()}

    def _is_read_from_copy(self, path: str) -> bool:
        """Tell whether the trial reads this file from the run's copy, so that an edit on the disk does no harm.

        That is assumed once the trial has read any file with the same suffix from the copy.
        """
        return path in self._readable_from_copy and os.path.splitext(path)[1] in self.reads.suffixes
