"""Notes the files, folders and environment variables that a Python process uses, through its audit events.

A script's interpreter loads this file too, under another package name, and may be an older one. So it needs only the
standard library, and its imports are relative.
"""

from __future__ import annotations

import os
import stat
import sys

from . import overlay
from .audit_callers import LIBRARY, OURS, USERS, Callers
from .audit_variables import VariableWatcher

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

# The events that an auditor notes, beside those of the overlay.
OPENED = "opened"  # a file was opened for reading. The detail is its stamp, which is empty if it does not exist
UPDATED = "updated"  # the same, for a file that was opened for reading and writing
FOUND = "found"  # a path was asked for, and exists
OUTPUT = "output"  # a path is being written or removed
MADE = "made"  # a folder is being created
LISTED = "listed"  # a folder was listed. The detail is the glob, which is empty if a library listed all of it
NAMED = "named"  # a folder, or a path that does not exist, was given to native code. The detail says which
ASKED = "asked"  # an environment variable was asked for

FOLDER = "folder"
RELATIVE = "/./"  # in an event's path, this parts the working folder from a path that was given relative to it
MAX_PATH_LENGTH = 1024
CODE_SUFFIXES = (".py", ".pyc", ".pth", "-info", ">")  # the last ends a name such as <string>
KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")
SHELL_PUNCTUATION = str.maketrans(dict.fromkeys("|;&<()'\"`=,", " "))


def stamp_of(status: os.stat_result) -> str:
    """Return a text that changes whenever a file is written to or replaced. Its first part is the time of that."""
    return f"{status.st_ctime_ns}:{status.st_mtime_ns}:{status.st_size}:{status.st_ino}"


def shell_words(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each word of a command that could be a path, and whether output is redirected to it."""
    previous = ""
    for word in text.translate(SHELL_PUNCTUATION).replace(">", " > ").split():
        if word != ">":
            yield word, previous == ">"
        previous = word


def split_glob(pattern: str) -> tuple[str, str]:
    """Return the folder with which a glob begins, and the rest of it."""
    parts = pattern.split("/")
    first_wild = next((index for index, part in enumerate(parts) if set(part) & set("*?[")), len(parts) - 1)
    folder = "/".join([*parts[:first_wild], ""])
    return folder or ".", "/".join(parts[first_wild:])


class Auditor:
    """Tells of each path and variable once, as soon as the process uses it.

    Attributes:
        seen: The kind and the subject of each event so far. Clear it to be told of them again.
    """

    def __init__(self, local_code: overlay.Overlay, note: Callable[[str, str, str], object]) -> None:
        """`local_code` tells the user's files from libraries. `note` gets each event's kind, subject and detail."""
        self.seen: set[tuple[str, ...]] = set()
        self._local_code = local_code
        self._note = note
        self._callers = Callers(local_code)

    def install(self) -> None:
        """Listen for the rest of this interpreter's life."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "import": self._on_import,
            "ctypes.dlopen": self._on_read,
            "sqlite3.connect": self._on_database,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob": self._on_glob,
            "pathlib.Path.glob": self._on_path_glob,
            "pathlib.Path.rglob": self._on_path_rglob,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "os.link": self._on_link,
            "os.symlink": self._on_link,
            "os.remove": self._on_remove,
            "subprocess.Popen": self._on_subprocess,
            "os.system": self._on_command,
            # The taps on libraries raise the rest.
            "sweep.read": self._on_native_read,
            "sweep.write": self._on_write,
            "sweep.probe": self._on_probe,
            "sweep.measure": self._on_measure,
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                try:  # noqa: SIM105  # contextlib would slow each script's start
                    handlers[event](sys._getframe().f_back, *arguments)
                except (OSError, ValueError):  # the program's own call fails for the same path, and says why
                    pass

        sys.addaudithook(hook)
        VariableWatcher(self._callers, self._is_new_variable, self._note_variable).install()

    def _new_path(self, frame: FrameType | None, kind: str, given: object, detail: str = "") -> str | None:
        """Return the path for an event, or None if it was told of already or cannot matter.

        A library's use of a hidden folder does not matter, since those hold caches and settings.
        """
        if not isinstance(given, (str, bytes, os.PathLike)):
            return None
        text = os.fsdecode(given)
        if "://" in text:
            return None
        path = os.path.normpath(text)
        if not os.path.isabs(path):
            path = f"{os.getcwd()}{RELATIVE}{path}"
        key = (kind, path, detail)
        if key in self.seen or f"{path}/".startswith(KERNEL_FOLDERS) or overlay.is_installed(path):
            return None
        is_data = kind == OPENED and not path.endswith(CODE_SUFFIXES) and "-info/" not in path
        caller = self._callers.of_path(frame, is_data)
        if caller == OURS or (caller == LIBRARY and kind not in (OUTPUT, MADE) and self._is_in_hidden_folder(path)):
            return None
        self.seen.add(key)
        return path

    def _is_in_hidden_folder(self, path: str) -> bool:
        folder = os.path.dirname(os.path.normpath(path))
        if "/." not in folder:
            return False
        common_folder = os.path.commonpath([folder, self._local_code.root or "/"]).rstrip("/")
        return "/." in folder[len(common_folder) :]

    # Files

    def _on_open(self, frame: FrameType | None, given: object, _mode: object, flags: int) -> None:
        if frame and frame.f_code.co_name.startswith("_rmtree"):  # its paths are relative to an open folder
            return
        access = flags & (os.O_RDONLY | os.O_WRONLY | os.O_RDWR)
        if access == os.O_RDONLY:
            self._on_read(frame, given)
        elif access == os.O_WRONLY or flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND):
            self._on_write(frame, given)
        else:
            self._on_read(frame, given, UPDATED)

    def _on_read(self, frame: FrameType | None, given: object, kind: str = OPENED) -> None:
        path = self._new_path(frame, kind, given)
        if not path:
            return
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            self.seen.discard((kind, path, ""))  # it may be opened once it exists
            self._note(kind, path, "")
            return
        if stat.S_ISREG(status.st_mode):
            self._note(kind, path, stamp_of(status))

    def _on_import(self, frame: FrameType | None, module: str, file: str | None, *_: object) -> None:
        """Note an extension module's file, or that the project has no module of a name that the user imports."""
        if file:
            self._on_read(None, file)
        elif "." not in module and frame and self._callers.author(frame) == USERS:
            local_module = f"{self._local_code.root}/{module}.py"
            if not os.access(local_module, os.F_OK):
                self._on_read(frame, local_module)

    def _on_database(self, frame: FrameType | None, database: object) -> None:
        if isinstance(database, str) and database.startswith("file:"):
            database = database[len("file:") :].partition("?")[0]
        if database not in ("", ":memory:"):
            self._on_read(frame, database, UPDATED)

    def _on_probe(self, frame: FrameType | None, given: object, exists: bool) -> None:
        """Note the user's question whether a path exists, as for an optional configuration."""
        if not self._callers.is_users_call(frame):
            return
        if not exists:
            self._on_read(frame, given)
            return
        path = self._new_path(frame, FOUND, given)
        if path:
            self._note(FOUND, path, "")

    def _on_measure(self, frame: FrameType | None, given: object) -> None:
        """Note the user's question for a file's size or time as a read. A cache is often checked in that way."""
        if self._callers.is_users_call(frame):
            self._on_read(frame, given)

    def _on_native_read(self, frame: FrameType | None, given: str) -> None:
        """Note a word that was given to native code, which may read it or write it if it is a path."""
        if len(given) > MAX_PATH_LENGTH:
            return
        if os.path.isfile(given):
            self._on_read(frame, given)
            return
        path = self._new_path(frame, NAMED, given)
        if path:
            self._note(NAMED, path, FOLDER if os.path.isdir(path) else "")

    def _on_write(self, frame: FrameType | None, given: object) -> None:
        path = self._new_path(frame, OUTPUT, given)
        if path and not os.path.isdir(path):  # `tempfile` names the folder in place of its file
            self._note(OUTPUT, path, "")

    def _on_mkdir(self, frame: FrameType | None, given: object, *_: object) -> None:
        path = self._new_path(frame, MADE, given)
        if path and not os.path.exists(path):
            self._note(MADE, path, "")

    def _on_rename(self, frame: FrameType | None, source: Any, target: object, *_: object) -> None:
        if os.path.isdir(source):
            self._on_mkdir(frame, target)
        else:
            self._on_write(frame, source)
            self._on_write(frame, target)

    def _on_link(self, frame: FrameType | None, _source: object, link: object, *_: object) -> None:
        self._on_write(frame, link)

    def _on_remove(self, frame: FrameType | None, given: object, folder_descriptor: int | None) -> None:
        if folder_descriptor in (None, -1):
            self._on_write(frame, given)

    # Folders

    def _on_listing(self, frame: FrameType | None, given: object) -> None:
        is_part_of_a_glob = frame and frame.f_code.co_name in ("_iterdir", "_scandir", "scandir", "select_wildcard")
        if not is_part_of_a_glob:
            self._note_listing(frame, given or ".", "*" if self._callers.of_path(frame) == USERS else "")

    def _on_glob(self, frame: FrameType | None, pattern: Any, recursive: bool) -> None:
        root = frame.f_locals.get("root_dir") if frame else None
        text = os.path.join(os.fsdecode(root or ""), os.fsdecode(pattern))
        self._note_listing(frame, *split_glob(text if recursive else text.replace("**", "*")))

    def _on_path_glob(self, frame: FrameType | None, folder: object, pattern: object) -> None:
        self._note_listing(frame, folder, str(pattern))

    def _on_path_rglob(self, frame: FrameType | None, folder: object, pattern: object) -> None:
        self._note_listing(frame, folder, f"**/{pattern}")

    def _note_listing(self, frame: FrameType | None, folder: object, pattern: str) -> None:
        path = self._new_path(frame, LISTED, folder, pattern)
        if path:
            self._note(LISTED, path, pattern)

    # Other programs

    def _on_subprocess(self, frame: FrameType | None, _program: object, words: Any, folder: Any, *_: object) -> None:
        for word in [words] if isinstance(words, (str, bytes, os.PathLike)) else words:
            self._on_command(frame, word, os.fsdecode(folder or ""))

    def _on_command(self, frame: FrameType | None, command: Any, folder: str = "") -> None:
        """Note the paths in a command of the user's, or in one of its words, since its program is not watched."""
        if self._callers.of_path(frame) != USERS:
            return
        text = os.fsdecode(command)
        for word, is_output in [(text, False), *shell_words(text)]:
            handle = self._on_write if is_output else self._on_native_read
            handle(frame, os.path.join(folder, word))

    # Environment variables

    def _is_new_variable(self, name: str) -> bool:
        return (ASKED, name) not in self.seen

    def _note_variable(self, name: str) -> None:
        self.seen.add((ASKED, name))
        self._note(ASKED, name, "")
