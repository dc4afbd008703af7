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
from collections.abc import Iterator
from typing import IO, Any

from orchestrator.core import text as decoding
from orchestrator.data.faults import TableError

CODECS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
CODECS |= {".lz4": "lz4", ".br": "brotli", ".snappy": "snappy", ".xz": "xz", ".lzma": "xz"}
ARCHIVES = (".zip", ".tar")
MOST_MEMBERS = 1000
MEMBER = re.compile(r"(.+?\.(?:zip|tgz|tar(?:\.\w+)?))::(.+)", re.IGNORECASE | re.DOTALL)
BROKEN = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def codec(path: str) -> str | None:
    return CODECS.get(os.path.splitext(path.lower())[1])


@functools.lru_cache(maxsize=1024)
def suffix(path: str) -> str:
    """The ending that tells the format, before that of the compression."""
    stem, last = os.path.splitext(path.lower())
    return ".tar" if last == ".tgz" else os.path.splitext(stem)[1] if last in CODECS else last


def members(path: str) -> list[str]:
    """The names of the files in an archive."""
    with open_bytes(path) as file:
        if suffix(path) == ".zip":
            return [item.filename for item in zipfile.ZipFile(file).infolist() if not item.is_dir()]
        names = []
        for item in tarfile.open(fileobj=file, mode="r|"):  # noqa: SIM115
            names += [item.name] * item.isfile()
            if len(names) > MOST_MEMBERS:  # each is reached from the archive's start
                raise TableError(f"{path} holds more than {MOST_MEMBERS:,} files. Unpack it.")
        return names


def _stored(path: str, stack: contextlib.ExitStack) -> Any:
    if not (inside := MEMBER.fullmatch(path)):
        return stack.enter_context(open(path, "rb"))
    file = stack.enter_context(open_bytes(inside[1]))
    if suffix(inside[1]) == ".zip":
        try:
            return zipfile.ZipFile(file).open(inside[2])
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise OSError(str(error)) from None
    archive = stack.enter_context(tarfile.open(fileobj=file, mode="r|"))  # noqa: SIM115
    return archive.extractfile(next(item for item in archive if item.name == inside[2]))


@contextlib.contextmanager
def open_bytes(path: str, unpack: bool = True) -> Iterator[IO[bytes]]:
    """It may not be able to seek."""
    try:
        with contextlib.ExitStack() as stack:
            file = _stored(path, stack)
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
