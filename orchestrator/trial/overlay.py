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
    from collections.abc import Callable
    from typing import Any

# A local module ran; a read came from the copy; the disk differs from the copy; the trial wrote to the file.
RAN, READ, EDITED, WROTE = "ran", "read", "edited", "wrote"
INSTALLED = ("/site-packages/", "/dist-packages/")
NOT_LOCAL = (
    os.path.dirname(os.path.realpath(os.__file__)),
    os.path.dirname(os.path.dirname(os.path.realpath(__file__))),
)
_open, _open_code = builtins.open, io.open_code


def content_of(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()[:32]


def encode(event: tuple[str, ...]) -> bytes:
    return os.fsencode("\0".join(event)) + b"\0\n"


def decode(log: bytes) -> tuple[list[list[str]], int]:
    """The whole events, and the length of what follows them."""
    *events, rest = log.split(b"\0\n")
    return [os.fsdecode(event).split("\0") for event in events], len(rest)


def is_installed(path: str) -> bool:
    """Our own package counts, also where it is a clone inside the user's project."""
    return any(folder in f"{path}/" for folder in INSTALLED) or f"{path}/".startswith(tuple(f"{x}/" for x in NOT_LOCAL))


def on_disk(path: str) -> bytes | None:
    try:
        with _open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class Overlay:
    """Paths are real ones. `note` is called with an event, a path, and for RAN its content."""

    def __init__(self, note: Callable[[str, str, str], object]) -> None:
        self.note, self.root = note, ""
        self.generated: tuple[str, ...] = ()  # folders whose modules are not the user's, unless the root is in there
        self.files: dict[str, bytes] = {}
        self.writes = 0  # files that local code has opened for writing
        self._names: set[str] = set()

    def add(self, files: dict[str, bytes]) -> None:
        for path, data in files.items():
            self.files[real := os.path.realpath(path)] = data
            self._names |= {os.path.basename(path), os.path.basename(real)}

    def is_local(self, path: str) -> bool:
        """Not installed, and not in a cache."""
        path = os.path.realpath(path) if os.path.isabs(path) and not is_installed(path) else ""
        if path in self.files:
            return True
        if not (path and self.root) or is_installed(path):
            return False
        shared = os.path.commonpath([path, self.root]).rstrip("/")
        made = any(path.startswith(f"{x}/") and not shared.startswith(f"{x}/") for x in self.generated)
        return not made and "/." not in path[len(shared) :]

    def source(self, path: str) -> bytes | None:
        """Of a local module that is about to run."""
        if not path.endswith(".py") or not self.is_local(path := os.path.abspath(path)):
            return None
        real = os.path.realpath(path)
        if (data := self._copy(real) if real in self.files else on_disk(real)) is not None:
            self.note(RAN, real, content_of(data))
        return data

    def _copy(self, path: str) -> bytes:
        self.note(READ if on_disk(path) == self.files[path] else EDITED, path, "")
        return self.files[path]

    def install(self) -> None:
        overlay, plain_code = self, SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            data = overlay.source(path := loader.get_filename(name))
            return plain_code(loader, name) if data is None else _compiled(loader, data, path)

        def open_code(path: str) -> Any:
            return _open_code(path) if (data := overlay.source(path)) is None else io.BytesIO(data)

        SourceFileLoader.get_code, io.open_code = get_code, open_code  # type: ignore[method-assign,assignment]
        builtins.open = io.open = _Open(self)  # type: ignore[assignment]
        if tokenize := sys.modules.get("tokenize"):  # for `inspect`, by which Triton and TorchScript read code
            tokenize._builtin_open = builtins.open  # type: ignore[attr-defined]
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The last finder, for a module that has left the disk."""
        last = name.rpartition(".")[2]
        for folder in (path or sys.path) if self.files else ():
            stem = os.path.join(os.path.abspath(folder), last) if isinstance(folder, str) else ""
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if os.path.basename(file) in self._names and os.path.realpath(file) in self.files:
                    return spec_from_file_location(name, file)
        return None

    def opener(self, file: Any, mode: str, caller: Any) -> Callable[..., int] | None:
        """One that opens the copy, if this `open` should."""
        path = os.fsdecode(file) if isinstance(file, (str, bytes, os.PathLike)) else ""
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("pathlib"):
            caller = caller.f_back
        copied = os.path.basename(path) in self._names and os.path.realpath(path) in self.files
        if set(mode) & set("wax+"):
            self.writes += self.is_local(caller.f_code.co_filename)
            if copied or path.endswith(".py"):  # what a program writes, it must read back
                self.files.pop(os.path.realpath(path), None)
                self.note(WROTE, os.path.realpath(path), "")
            return None
        if not copied:
            return None
        path = os.path.realpath(path)
        executed = path.endswith(".py") and self.is_local(caller.f_code.co_filename)  # as in exec(open(...).read())
        if executed:
            self.note(RAN, path, content_of(self.files[path]))
        return lambda *_: _anonymous_file(self._copy(path))


class _Open:
    """An object, since a function that is made a class's attribute would be bound, and the built-in is not."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self.__wrapped__, self.__name__, self.__qualname__ = overlay, _open, "open", "open"
        self.__module__, self.__doc__ = "io", _open.__doc__

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if len(arguments) < 6 and not options.get("opener"):
            options["opener"] = self._overlay.opener(file, mode, sys._getframe().f_back or sys._getframe())
        return _open(file, mode, *arguments, **options)

    def __reduce__(self) -> str:
        return "open"


def _anonymous_file(data: bytes) -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def _compiled(loader: Any, data: bytes, path: str) -> Any:
    """Python's own cache goes by a file's size and second, so it may hold an edit's code. This goes by content."""
    if type(loader) is not SourceFileLoader:
        return loader.source_to_code(data, path)
    cache = cache_from_source(path, optimization=f"sweep{sys.flags.optimize}")
    key = content_of(os.fsencode(path) + data).encode()
    if (stored := on_disk(cache) or b"").startswith(key):
        return marshal.loads(stored[len(key) :])
    code = loader.source_to_code(data, path)
    if not sys.dont_write_bytecode:
        loader.set_data(cache, key + marshal.dumps(code))
    return code
