"""Copies the user's code as it was when the run began. Workers run this copy, so the files can be edited meanwhile."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.usercode import is_exported_code
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.overlay import content_of, is_installed

MOST_BYTES = 50 * 2**20  # of all files together
MAX_FILE_BYTES = 4 * 2**20
# A project may hold a data set, or be a home folder, so the search for code is bounded.
MAX_ENTRIES = 20_000
MAX_ENTRIES_PER_FOLDER = 2_000
SKIPPED_FOLDERS = ("node_modules", "__pycache__")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def python_files(root: str, store: str = "") -> Iterator[str]:
    """Yield the Python files under `root`, the nearest first, outside the store and any installed environment."""
    folders = deque([root])
    entries_seen = 0
    while folders and entries_seen < MAX_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as listing:
            entries = list(itertools.islice(listing, MAX_ENTRIES_PER_FOLDER))
            entries_seen += len(entries)
            if any(entry.name in ENVIRONMENT_MARKERS for entry in entries):
                continue
            yield from sorted(entry.path for entry in entries if entry.name.endswith(".py") and entry.is_file())
            folders += sorted(entry.path for entry in entries if _may_hold_user_code(entry, store))


def _may_hold_user_code(entry: os.DirEntry[str], store: str) -> bool:
    """Tell whether an entry is a folder in which to look for the user's modules."""
    if not entry.is_dir(follow_symlinks=False) or entry.path == store:
        return False
    if entry.name.startswith(".") or entry.name in SKIPPED_FOLDERS or is_exported_code(Path(entry.path)):
        return False
    return not is_installed(os.path.realpath(entry.path))


class CodeCopy:
    """The run's copy of the code. It lives in memory, since code may hold secrets.

    Attributes:
        files: The content of each file, by path. One that is not here is read from the disk.
    """

    def __init__(self, store: str) -> None:
        self.files: dict[str, bytes] = {}
        self._store_location = store  # is left out of the search for modules, as it may lie in the project
        self._total_bytes = 0
        self._versions: list[tuple[str, bytes]] = []  # each file that was added or replaced, in order
        self._programs_seen: set[tuple[str, str]] = set()  # the location and digest of each that `add` has handled
        self._folders_searched: set[str] = set()

    @classmethod
    def of(cls, spec: Spec) -> "CodeCopy":
        """Return a copy of all code that a spec's trials name."""
        code = cls(spec.settings.store_location)
        for trial in (*spec.with_code.values(), *spec.programs):
            code.add(trial)
        return code

    def add(self, trial: TrialSpec) -> None:
        """Copy the programs that a trial names, and for Python code also the modules around it."""
        for key, input_file in trial.inputs.items():
            version = (input_file.location, input_file.content)
            if input_file.is_program(key) and version not in self._programs_seen:
                self._programs_seen.add(version)
                for path, expected_digest in input_file.parts:
                    self._copy_file(path, expected_digest)
        # A shell script may write modules before it runs them, so those beside it stay as they are on the disk.
        runs_python = any(input_file.is_code for input_file in trial.inputs.values())
        if runs_python:
            for folder in (trial.code_root, getattr(trial.config, "folder", None)):
                if folder:
                    self._copy_modules(folder)

    def files_after(self, count: int) -> list[tuple[str, bytes]]:
        """Return the path and the content of each file that was added or replaced after the first `count`."""
        return self._versions[count:]

    def conflicts_with(self, other: "CodeCopy") -> bool:
        """Tell whether the two copies hold different versions of some file."""
        return any(other.files.get(path, content) != content for path, content in self.files.items())

    def _copy_modules(self, folder: str) -> None:
        if folder in self._folders_searched or is_installed(folder):
            return
        self._folders_searched.add(folder)
        for path in python_files(folder, self._store_location):
            self._copy_file(path)

    def _copy_file(self, path: str, expected_digest: str | None = None) -> None:
        """Add a file to the copy, unless it is unreadable or exceeds the size limits.

        `expected_digest` is the content from which a trial's id was computed. That replaces any other version, which
        was copied as a mere neighbour of some program. If the disk no longer has it, workers refuse the file.
        """
        if path in self.files and expected_digest in (None, content_of(self.files[path])):
            return
        with contextlib.suppress(OSError):
            if os.stat(path).st_size > min(MAX_FILE_BYTES, MOST_BYTES - self._total_bytes):
                return
            content = Path(path).read_bytes()
            if expected_digest is None or expected_digest == content_of(content):
                self.files[path] = content
                self._versions.append((path, content))
                self._total_bytes += len(content)
