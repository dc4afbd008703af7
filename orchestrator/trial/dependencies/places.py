"""Names paths so that they can be found again after a project has moved."""

import functools
import os
import tempfile
from typing import NamedTuple

from orchestrator.core.reads import Read
from orchestrator.trial.audit import RELATIVE


class Place(NamedTuple):
    """Where a trial runs."""

    root: str  # the real path of the folder of its code
    folder: str  # the real path of its working folder, or "" if that is not known
    store: str = ""  # the real path of the store, which changes with every run

    def is_busy(self, folder: str) -> bool:
        """Tell whether all sorts of files come and go in a folder: the project's or above, the store, home or /tmp."""
        holds_project = is_beneath(self.root, folder) or is_beneath(self.folder, folder)
        return holds_project or folder in (self.store, tempfile.gettempdir(), os.path.expanduser("~"))

    def name(self, path: str) -> str:
        """Return the path from the root, for an absolute and normal path."""
        if path.startswith(f"{self.root}/"):
            return path[len(self.root) + 1 :]
        if path == self.root:
            return "."
        parent, base_name = os.path.split(path)
        return os.path.normpath(os.path.join(_relative_path(parent, self.root), base_name))

    def given(self, event_path: str) -> str:
        """Return what, beside its name, is needed to find the path of an auditor's event again.

        That is the relative path if it was given from the working folder, and the whole path if it lies outside the
        root.
        """
        working_folder, _, relative_path = event_path.partition(RELATIVE)
        if relative_path and working_folder == self.folder:
            return relative_path
        path = os.path.normpath(event_path)
        return "" if is_beneath(path, self.root) else path

    def locate(self, read: Read) -> str:
        """Return the path that the same program would use today.

        A relative path follows the working folder, if it exists there, and else the root. A path outside the root has
        either moved along with the project or stayed where it was.
        """
        from_root = f"{self.root}/{read.name}"
        if read.name.startswith(".."):
            from_root = os.path.normpath(from_root)
        if read.given.startswith("/"):
            return from_root if from_root == read.given or os.path.exists(from_root) else read.given
        is_same_path = read.given == read.name and self.folder == self.root
        if not read.given or not self.folder or is_same_path or read.kind == "listing":
            return from_root
        from_folder = f"{self.folder}/{read.given}"
        return from_folder if os.path.exists(from_folder) else from_root


def is_beneath(path: str, folder: str) -> bool:
    """Tell whether a path is this folder or lies in it."""
    return path == folder or path.startswith(f"{folder.rstrip('/')}/")


_relative_path = functools.lru_cache(maxsize=10_000)(os.path.relpath)
