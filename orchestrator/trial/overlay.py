"""Makes Python read the run's copy of the user's files, under their own paths, and notes the local modules it runs.

So `__file__`, `sys.path` and relative paths are what they would be without a copy. A script's interpreter loads this
file too, and may be an older one, so it needs only the standard library.
"""

from __future__ import annotations

import builtins
import io
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, spec_from_file_location

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, FrameType
    from typing import IO, Any

# The events that an overlay notes.
RAN = "ran"  # a local module has run
READ = "read"  # a file was read from the copy, and the disk has the same content
EDITED = "edited"  # a file was read from the copy, and the disk has other content
WROTE = "wrote"  # the trial has opened the file for writing

PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")
STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__))
OUR_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
INSTALLED_PREFIXES = (f"{STANDARD_LIBRARY}/", f"{OUR_PACKAGE}/")
OPENER_POSITION = 6  # `opener` is the sixth argument of `open` after the file and the mode

_real_open = builtins.open
_real_open_code = io.open_code


def content_of(data: bytes) -> str:
    """Return the digest by which the ledger knows a module's source."""
    import hashlib

    return hashlib.sha256(data).hexdigest()[:32]


class EventLog:
    """Appends this process's events to the worker's log. No path can hold the NUL characters that part the fields."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = -1
        self._inode = -1

    def append(self, kind: str, subject: str, detail: str) -> None:
        """Add an event, unless the trial has ended and the log is gone."""
        line = os.fsencode(f"{os.getpid()}\0{kind}\0{subject}\0{detail}\0\n")
        try:
            if not self._is_open():
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
                self._inode = os.fstat(self._descriptor).st_ino
            os.write(self._descriptor, line)
        except OSError:
            return

    def _is_open(self) -> bool:
        """Tell whether the descriptor is still the log's. A program may close all its descriptors, and reuse them."""
        try:
            return os.fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False


def decode(log: bytes) -> tuple[list[list[str]], int]:
    """Return the whole events in a log, each after its process's id, and the length of any unfinished one."""
    *lines, unfinished = log.split(b"\0\n")
    return [os.fsdecode(line).split("\0") for line in lines], len(unfinished)


def is_installed(path: str) -> bool:
    """Tell whether a path is a library's.

    Our own package counts, also where it is a clone inside the user's project.
    """
    as_folder = f"{path}/"
    for folder in PACKAGE_FOLDERS:
        if folder in as_folder:
            return True
    return as_folder.startswith(INSTALLED_PREFIXES)


def on_disk(path: str) -> bytes | None:
    """Return what the disk holds at a path, past any overlay, or None if it cannot be read."""
    try:
        with _real_open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class Overlay:
    """Serves the run's copy of the user's files to `import` and `open`, once it is installed.

    Attributes:
        note: Called with each event, the real path of its file, and for RAN the digest of the source.
        root: The folder that the paths of local modules are relative to.
        generated: Folders whose modules a program has written. Those are not the user's, unless the root is in there.
        files: The copy, by real path.
        writes: How many files local code has opened for writing.
    """

    def __init__(self, note: Callable[[str, str, str], object]) -> None:
        self.note = note
        self.root = ""
        self.generated: tuple[str, ...] = ()
        self.files: dict[str, bytes] = {}
        self.writes = 0
        self._file_names: set[str] = set()  # lets most paths be ruled out without resolving their links

    def add(self, files: dict[str, bytes]) -> None:
        """Add files to the copy, by path."""
        for path, data in files.items():
            real_path = os.path.realpath(path)
            self.files[real_path] = data
            self._file_names |= {os.path.basename(path), os.path.basename(real_path)}

    def install(self) -> None:
        """Patch this interpreter's import system and `open`, for the rest of its life."""
        real_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = loader.get_filename(name)
            data = self.source(path)
            return real_get_code(loader, name) if data is None else _compile_cached(loader, data, path)

        def open_code(path: str) -> IO[bytes]:
            data = self.source(path)
            return _real_open_code(path) if data is None else io.BytesIO(data)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
        io.open_code = open_code
        patched_open = _PatchedOpen(self)
        builtins.open = patched_open  # type: ignore[assignment]
        io.open = patched_open  # type: ignore[assignment]
        tokenize = sys.modules.get("tokenize")
        if tokenize:  # it keeps its own `open`, and through it Triton and TorchScript read a function's source
            tokenize._builtin_open = patched_open  # type: ignore[attr-defined]
        sys.meta_path.append(self)

    def is_local(self, path: str) -> bool:
        """Tell whether a file is the user's own: not installed, not generated, and not in a hidden folder.

        A file of the run's copy always counts. "Hidden" applies only below the folder that the file has in common with
        `root`, so the project itself may lie in a hidden folder.
        """
        if not os.path.isabs(path) or is_installed(path):
            return False
        path = os.path.realpath(path)
        if path in self.files:
            return True
        if not self.root or is_installed(path):
            return False
        common_folder = os.path.commonpath([path, self.root]).rstrip("/")
        for folder in self.generated:
            if path.startswith(f"{folder}/") and not common_folder.startswith(f"{folder}/"):
                return False
        return "/." not in path[len(common_folder) :]

    def source(self, path: str) -> bytes | None:
        """Return the source of a local module that is about to run, and note that. Return None for any other file."""
        if not path.endswith(".py") or not self.is_local(os.path.abspath(path)):
            return None
        real_path = os.path.realpath(os.path.abspath(path))
        data = self._read_copy(real_path) if real_path in self.files else on_disk(real_path)
        if data is not None:
            self.note(RAN, real_path, content_of(data))
        return data

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Find a module that is in the copy but has left the disk. Python asks this finder after all others."""
        if not self.files:
            return None
        last_name = name.rpartition(".")[2]
        for folder in path or sys.path:
            if not isinstance(folder, str):
                continue
            stem = os.path.join(os.path.abspath(folder), last_name)
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if self._is_copied(file):
                    return spec_from_file_location(name, file)
        return None

    def opener(self, file: object, mode: str, caller: FrameType) -> Callable[..., int] | None:
        """Return the `opener` by which a call to `open` gets the copy of its file, or None to open the disk.

        A file that the program opens for writing leaves the copy, since the program must read back what it wrote.
        """
        path = os.fsdecode(file) if isinstance(file, (str, bytes, os.PathLike)) else ""
        if mode in ("r", "rb") and path.rpartition("/")[2] not in self._file_names:  # by far the most common case
            return None
        # For Path.open and its like, the caller that matters is the code that called pathlib.
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("pathlib"):
            caller = caller.f_back
        is_copied = self._is_copied(path)
        if set(mode) & set("wax+"):  # any mode that can write
            if self.is_local(caller.f_code.co_filename):
                self.writes += 1
            if is_copied or path.endswith(".py"):
                self.files.pop(os.path.realpath(path), None)
                self.note(WROTE, os.path.realpath(path), "")
            return None
        if not is_copied:
            return None
        real_path = os.path.realpath(path)
        # The user's code may be about to run it, as in exec(open(...).read()).
        if real_path.endswith(".py") and self.is_local(caller.f_code.co_filename):
            self.note(RAN, real_path, content_of(self.files[real_path]))
        return lambda *_: _anonymous_file(self._read_copy(real_path))

    def _is_copied(self, path: str) -> bool:
        return os.path.basename(path) in self._file_names and os.path.realpath(path) in self.files

    def _read_copy(self, real_path: str) -> bytes:
        """Return a file of the copy, and note whether the disk still agrees with it."""
        data = self.files[real_path]
        self.note(READ if on_disk(real_path) == data else EDITED, real_path, "")
        return data


class _PatchedOpen:
    """Stands in for the built-in `open`.

    It is an object, since a function that is made a class's attribute would be bound, and the built-in is not.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self.__wrapped__ = _real_open
        self.__name__ = "open"
        self.__qualname__ = "open"
        self.__module__ = "io"
        self.__doc__ = _real_open.__doc__

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> IO[Any]:
        has_own_opener = len(arguments) >= OPENER_POSITION or options.get("opener")
        if not has_own_opener:
            caller = sys._getframe().f_back or sys._getframe()
            options["opener"] = self._overlay.opener(file, mode, caller)
        return _real_open(file, mode, *arguments, **options)

    def __reduce__(self) -> str:
        """Pickle by name, as `io.open`."""
        return "open"


def _anonymous_file(data: bytes) -> int:
    """Return the descriptor of a temporary file without a name, which holds the data and is ready to be read."""
    import tempfile  # at the top of the file it would slow each script's start

    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def _compile_cached(loader: SourceFileLoader, source: bytes, path: str) -> CodeType:
    """Compile a module's source, with a bytecode cache that goes by content.

    Python's own cache goes by the size and the modification time of the file on the disk. It may therefore hold the
    code of an edited version, and not that of `source`.
    """
    if type(loader) is not SourceFileLoader:  # a subclass may rewrite the code
        return loader.source_to_code(source, path)
    cache_file = cache_from_source(path, optimization=f"sweep{sys.flags.optimize}")
    key = content_of(os.fsencode(path) + source).encode()
    cached = on_disk(cache_file) or b""
    if cached.startswith(key):
        return marshal.loads(cached[len(key) :])
    code = loader.source_to_code(source, path)
    if not sys.dont_write_bytecode:
        loader.set_data(cache_file, key + marshal.dumps(code))
    return code
