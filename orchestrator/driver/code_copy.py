"""The user's code as it was when the run began. Workers run this copy, so that the files can be edited meanwhile."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.overlay import content_of, is_installed

MOST_BYTES = 50 * 2**20
LARGEST_FILE = 4 * 2**20
MOST_ENTRIES, FULLEST_FOLDER = 20_000, 2_000  # a project may hold a data set, or be a home folder
NOT_CODE = ("node_modules", "__pycache__")


def python_files(root: str, store: str = "") -> Iterator[str]:
    """The nearest first."""
    folders, seen = deque([root]), 0
    while folders and seen < MOST_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as listing:
            entries = list(itertools.islice(listing, FULLEST_FOLDER))
            seen += len(entries)
            if all(entry.name not in ("pyvenv.cfg", "conda-meta") for entry in entries):
                yield from sorted(x.path for x in entries if x.name.endswith(".py") and x.is_file())
                inner = (x for x in entries if x.is_dir(follow_symlinks=False) and x.path != store)
                visible = (x.path for x in inner if x.name[0] != "." and x.name not in NOT_CODE)
                folders += sorted(path for path in visible if not is_installed(os.path.realpath(path)))


class CodeCopy:
    """It lives in memory, since code may hold secrets. A file that is not in it is read from the disk."""

    def __init__(self, store: str) -> None:
        self.files: dict[str, bytes] = {}  # it only grows
        self._store, self._size = store, 0
        self._seen: set[str] = set()

    def add(self, trial: TrialSpec) -> None:
        for key, found in trial.inputs.items():
            if found.is_program(key) and (name := found.location + found.content) not in self._seen:
                self._seen.add(name)
                for path, content in found.parts:
                    self._take(path, content)
        # A shell script may write modules before it runs them, so those beside it stay as they are on the disk.
        if any(found.is_code for found in trial.inputs.values()):
            for root in filter(None, (trial.code_root, getattr(trial.config, "folder", None))):
                if root not in self._seen and not is_installed(root):
                    self._seen.add(root)
                    for path in python_files(root, self._store):
                        self._take(path)

    def _take(self, path: str, content: str | None = None) -> None:
        """One that is no longer what the id names is left out, and the worker then refuses it."""
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if path not in self.files and status.st_size <= min(LARGEST_FILE, MOST_BYTES - self._size):
                data = Path(path).read_bytes()
                if content is None or content == content_of(data):
                    self.files[path], self._size = data, self._size + len(data)
