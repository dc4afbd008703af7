"""The bytes and the text of a file, through its compression. A file in an archive is `ARCHIVE::NAME`."""

import contextlib
import functools
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from orchestrator.core import text as decoding
from orchestrator.data.faults import TableError

CODECS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
CODECS |= {".lz4": "lz4", ".br": "brotli", ".snappy": "snappy", ".xz": "xz", ".lzma": "xz"}
ARCHIVES = (".zip", ".tar")
MOST_MEMBERS = 10_000
MEMBER = re.compile(r"(.+?\.(?:zip|tgz|tar(?:\.\w+)?))::(.+)", re.IGNORECASE | re.DOTALL)
BROKEN = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def codec(path: str) -> str | None:
    return CODECS.get(os.path.splitext(path.lower())[1])


@functools.lru_cache(maxsize=1024)
def suffix(path: str) -> str:
    """The ending that tells the format, before that of the compression."""
    stem, last = os.path.splitext(path.lower())
    return ".tar" if last == ".tgz" else os.path.splitext(stem)[1] if last in CODECS else last


def stamp(path: str) -> tuple[int, int]:
    """It changes with the file, or with the archive that holds it."""
    try:
        status = os.stat(inside[1] if (inside := MEMBER.fullmatch(path)) else path)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error}") from None
    return status.st_ctime_ns, status.st_size


class _Archive:
    """A tar file can only be read from its start, so it is unpacked once."""

    def __init__(self, path: str) -> None:
        self.openers: dict[str, Callable[[], IO[bytes]]] = {}
        if suffix(path) == ".zip":
            packed = zipfile.ZipFile(path)
            self.openers = {x.filename: functools.partial(packed.open, x) for x in packed.infolist() if not x.is_dir()}
            return
        self._folder = tempfile.TemporaryDirectory(prefix="sweep-archive-")  # it goes when this object does
        with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r|") as tar:
            for number, item in enumerate(item for item in tar if item.isfile()):
                if number == MOST_MEMBERS:
                    raise TableError(f"{path} holds more than {MOST_MEMBERS:,} files.")
                with open(copy := Path(self._folder.name, str(number)), "wb") as target:
                    shutil.copyfileobj(tar.extractfile(item), target)  # type: ignore[arg-type]
                name = re.sub(r"(?<=\w)\.tar(\.\w+)?$", "", item.name)  # pandas names its one file as the archive
                self.openers[name] = functools.partial(io.FileIO, copy)


@functools.lru_cache(maxsize=2)
def _archive(path: str, _stamp: tuple[int, int]) -> _Archive:
    try:
        return _Archive(path)
    except BROKEN as error:
        raise TableError(f"{path} cannot be read: {error}") from None


def members(path: str) -> list[str]:
    """The names of the files in an archive."""
    return list(_archive(path, stamp(path)).openers)


def _stored(path: str) -> IO[bytes]:
    if not (inside := MEMBER.fullmatch(path)):
        return open(path, "rb")
    try:
        return _archive(inside[1], stamp(path)).openers[inside[2]]()
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise OSError(str(error)) from None


@contextlib.contextmanager
def open_bytes(path: str, unpack: bool = True) -> Iterator[IO[bytes]]:
    """It may not be able to seek."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(_stored(path))
            if unpack and codec(path) == "xz":
                file = lzma.LZMAFile(file)  # noqa: SIM115
            elif unpack and codec(path):
                import pyarrow

                try:
                    file = pyarrow.CompressedInputStream(file, codec(path))
                except pyarrow.ArrowNotImplementedError as error:
                    raise OSError(str(error)) from None
            yield file if type(file) is io.BufferedReader else io.BufferedReader(_Forward(file), 1 << 16)
    except BROKEN as error:
        raise TableError(f"{path} cannot be read: {error}") from None


class _Forward(io.RawIOBase):
    """Gives the libraries' streams one interface."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def on_disk(path: str, magic: tuple[bytes, ...]) -> Iterator[str]:
    """A plain file, for formats that seek. In `a.parquet.gzip` the ending may only say how Parquet packs its pages."""
    with open_bytes(path, unpack=False) as file:
        unpack = bool(codec(path)) and not file.read(8).startswith(magic)
    if not unpack and not MEMBER.fullmatch(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        with open_bytes(path, unpack) as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        yield copy.name


@contextlib.contextmanager
def open_text(path: str, whole: bool = True) -> Iterator[IO[str]]:
    """Any line ending reads as a newline. Without `whole`, only the file's start may be read."""
    try:
        with open_bytes(path) as file:
            encoding = decoding.encoding_of(file, whole)
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        if getattr(error, "encoding", None) != "utf-8":
            raise TableError(f"{path} {decoding.NOT_TEXT}.") from None
        with open_bytes(path) as file:
            line = next(at for at, data in enumerate(file, start=1) if data.decode(errors="ignore").encode() != data)
        raise TableError(f"{path}:{line}: this line is not UTF-8, as the rest is. Save it again.") from None
