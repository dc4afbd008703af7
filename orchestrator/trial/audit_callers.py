"""Tells from the stack whose code uses a path or a variable: the user's, a library's, or our own.

A script's interpreter loads this file too, so it needs only the standard library, and its imports are relative.
"""

from __future__ import annotations

import os

from . import overlay

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from types import FrameType

OURS = "ours"
USERS = "user's"
LIBRARY = "library"
STANDARD = "standard"

# These modules read source files and list folders only to find code, which the overlay notes already.
CODE_FINDERS = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "pkg_resources", "linecache", "site.")
# These libraries look up the variables and the files that the user's configuration names.
CONFIG_LIBRARIES = ("hydra", "omegaconf", "click", "decouple", "environs")
# These functions of ours only stand between a caller and what it has called.
OUR_WRAPPERS = ("__call__", "announcing", "cached_function", "_new_slot")
ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")  # these define the methods of `os.environ`


class Callers:
    """Looks up the stack, past the standard library."""

    def __init__(self, local_code: overlay.Overlay) -> None:
        self._local_code = local_code
        self._authors: dict[str, str] = {}  # by the name of a code file

    def author(self, frame: FrameType) -> str:
        """Return whose code a frame runs: OURS, USERS, LIBRARY or STANDARD."""
        file = frame.f_code.co_filename
        if file not in self._authors:
            self._authors[file] = self._author_of_file(file)
        return self._authors[file]

    def of_path(self, frame: FrameType | None, is_data: bool = False) -> str:
        """Return who had the standard library use a path: USERS or LIBRARY, or OURS if the use does not count.

        With `is_data`, the import system may be reading a package's data for its caller, and is not finding code.
        """
        while frame:
            if not is_data and f"{frame.f_globals.get('__name__')}.".startswith(CODE_FINDERS):
                return OURS
            author = self.author(frame)
            is_wrapper = author == OURS and frame.f_code.co_name in OUR_WRAPPERS
            if author != STANDARD and not is_wrapper:
                return author
            frame = frame.f_back
        return LIBRARY  # a thread of a pool, which was handed a function of the standard library

    def of_variable(self, frame: FrameType | None) -> FrameType | None:
        """Return the frame that asked for a variable, if it is the user's or acts for the user's configuration."""
        while frame:
            module = str(frame.f_globals.get("__name__"))
            if module not in ENVIRON_MODULES and frame.f_code.co_name != "expandvars":
                return frame if self._acts_for_user(frame) else None
            frame = frame.f_back
        return None

    def is_users_call(self, wrapper: FrameType | None) -> bool:
        """Tell whether one of our wrappers was called by the user's code itself, or for the user's configuration."""
        return bool(wrapper and wrapper.f_back and self._acts_for_user(wrapper.f_back))

    def _acts_for_user(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return self.author(frame) == USERS or package in CONFIG_LIBRARIES

    def _author_of_file(self, file: str) -> str:
        if file.startswith("<frozen"):
            return STANDARD
        real_path = file if overlay.is_installed(file) else os.path.realpath(file)  # resolving takes 30 µs
        if real_path in self._local_code.files or not overlay.is_installed(real_path):  # a notebook's cell, too
            return USERS
        if real_path.startswith(f"{overlay.OUR_PACKAGE}/"):
            return OURS
        return LIBRARY if any(folder in real_path for folder in overlay.PACKAGE_FOLDERS) else STANDARD
