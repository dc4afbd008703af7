"""Records the folders that an attempt lists, and the folders and missing paths that it hands to native code."""

import os

from orchestrator.core.reads import UNKNOWN
from orchestrator.trial.dependencies import contents
from orchestrator.trial.dependencies.file_recorder import FileRecorder
from orchestrator.trial.dependencies.module_recorder import ModuleRecorder
from orchestrator.trial.dependencies.named_folder import NamedFolder

MAX_UNSEEN_BYTES_TO_HASH = 2**33  # of one named folder. Further files are known by their size and time


class FolderRecorder:
    """Decides how much of each folder counts, which depends on the files that the attempt has read there."""

    def __init__(self, files: FileRecorder, modules: ModuleRecorder) -> None:
        self._files = files
        self._modules = modules
        self._place = files.place
        self._listed: set[tuple[str, str]] = set()  # each folder with its glob
        self._busy_listings: set[tuple[str, str]] = set()  # each event path with the glob of an auditor's event
        self._narrowed_at = (0, 0, 0)  # how many files, listings and busy listings there were
        self._named_folders: dict[str, NamedFolder] = {}
        self._unsettled_folders: list[NamedFolder] = []
        self._named_missing: set[str] = set()

    def note_listing(self, event_path: str, pattern: str) -> None:
        """Note a listing. The glob is empty if a library has listed the whole folder."""
        if pattern in ("", "*") and self._place.is_busy(os.path.normpath(event_path)):
            self._busy_listings.add((event_path, pattern))
        else:
            self._add_listing(event_path, pattern or "*")

    def note_named_folder(self, event_path: str) -> None:
        """Note a folder from which native code may read."""
        path = os.path.normpath(event_path)
        if not self._place.is_busy(path) and path not in self._named_folders:
            self._named_folders[path] = NamedFolder(event_path, self._place.store)
            self._unsettled_folders.append(self._named_folders[path])

    def note_named_missing(self, path: str) -> None:
        """Note a path that native code may create."""
        self._named_missing.add(path)

    def settle(self) -> None:
        """Record what counts of the folders so far, now that a result rests on it."""
        for folder in self._unsettled_folders:
            self._count_named_folder(folder)
        self._unsettled_folders = []
        counts = (len(self._files.stamps), len(self._listed), len(self._busy_listings))
        if counts != self._narrowed_at:
            self._narrowed_at = counts
            for event_path, pattern in self._busy_listings:
                self._narrow_listing(event_path, pattern)

    def find_unseen_writes(self) -> None:
        """Record as outputs the named paths that have appeared, and the new files in named folders."""
        for path in self._named_missing:
            if os.path.isdir(path):
                self._files.note_made(path)
            else:
                self._files.note_output(path)
        for folder in self._named_folders.values():
            for name in folder.new_files():
                self._files.note_output(f"{folder.path}/{name}")

    def _narrow_listing(self, event_path: str, pattern: str) -> None:
        """Record a listing of a busy folder, such as the project's own, only for the kinds of file read there.

        It counts whole if the user's code listed it, and then opened nothing in it.
        """
        folder = os.path.normpath(event_path)
        suffixes = {os.path.splitext(path)[1] for path in self._files.stamps if os.path.dirname(path) == folder}
        patterns = [f"*{suffix}" for suffix in suffixes]
        if any(os.path.dirname(listed) == folder for listed, _ in self._listed):
            patterns.append("*/")
        if not patterns and pattern:
            patterns.append(pattern)
        for narrowed in patterns:
            self._add_listing(event_path, narrowed)

    def _count_named_folder(self, folder: NamedFolder) -> None:
        """Record the files of a named folder that native code may have read."""
        names = folder.unseen_inputs(self._files.stamps)
        if names is folder.files:
            self._add_listing(folder.event_path, "*" if folder.is_too_large else "**")
        total_bytes = 0
        for name in sorted(names):
            path = f"{folder.path}/{name}"
            event_path = f"{folder.event_path}/{name}"
            stamp = contents.present_stamp(path)
            if not stamp or path in self._files.outputs or not os.path.isfile(path):
                continue
            total_bytes += contents.size_in(stamp)
            if path.endswith(".py"):
                self._modules.note_opened(os.path.realpath(path))
            elif self._files.is_from_this_attempt(stamp):  # the trial may have read it before the change, or after
                self._files.add_path("file", event_path, UNKNOWN)
                self._files.note_change(path, stamp)
            else:
                self._files.note_read(event_path, stamp, by_size=total_bytes > MAX_UNSEEN_BYTES_TO_HASH)

    def _add_listing(self, event_path: str, pattern: str) -> None:
        path = os.path.normpath(event_path)
        if (path, pattern) not in self._listed:
            self._listed.add((path, pattern))
            names = contents.listing_content(path, pattern, self._place.store)
            self._files.add_path("listing", event_path, names, pattern)
