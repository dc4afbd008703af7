"""Opens a file as bytes or as text, through its compression. A file inside an archive has the path `ARCHIVE::NAME`."""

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
from typing import IO, TYPE_CHECKING, Protocol, cast

from orchestrator.core.stamps import FileStamp, file_stamp
from orchestrator.core.text import NOT_TEXT, encoding_of
from orchestrator.data.faults import TableError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
    ".snappy": "snappy",
    ".xz": "xz",
    ".lzma": "xz",
}
ARCHIVES = (".zip", ".tar")
MAX_TAR_MEMBERS = 10_000
BUFFER_BYTES = 1 << 16
LONGEST_MAGIC_NUMBER = 8  # bytes
MEMBER_PATH = re.compile(r"(?P<archive>.+?\.(?:zip|tgz|tar(?:\.\w+)?))::(?P<name>.+)", re.IGNORECASE | re.DOTALL)
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def codec(path: str) -> str | None:
    """Return the compression that the file's ending names, if any."""
    _, ending = os.path.splitext(path.lower())
    return CODECS.get(ending)


@functools.lru_cache(maxsize=1024)
def suffix(path: str) -> str:
    """Return the ending that tells the file's format, in lower case. For `a.csv.gz` that is `.csv`."""
    stem, ending = os.path.splitext(path.lower())
    if ending == ".tgz":
        return ".tar"
    if ending in CODECS:
        _, ending = os.path.splitext(stem)
    return ending


def stamp(path: str) -> FileStamp:
    """Return the change stamp of a file, or of the archive that holds it. Raises TableError if it cannot be reached."""
    member = MEMBER_PATH.fullmatch(path)
    try:
        return file_stamp(member["archive"] if member else path)
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error}") from None


class _Archive:
    """An open zip or tar file. `openers` holds a function that opens each file in it, by name."""

    def __init__(self, path: str) -> None:
        self.openers: dict[str, Callable[[], IO[bytes]]] = {}
        if suffix(path) == ".zip":
            self._index_zip(path)
        else:
            self._unpack_tar(path)

    def _index_zip(self, path: str) -> None:
        archive = zipfile.ZipFile(path)
        for member in archive.infolist():
            if not member.is_dir():
                self.openers[member.filename] = functools.partial(archive.open, member)

    def _unpack_tar(self, path: str) -> None:
        """Copy the members to a temporary folder, since a tar file can only be read from its start."""
        self._folder = tempfile.TemporaryDirectory(prefix="sweep-archive-")  # it is deleted with this object
        with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            regular_files = (member for member in archive if member.isfile())
            for number, member in enumerate(regular_files):
                if number == MAX_TAR_MEMBERS:
                    raise TableError(f"{path} holds more than {MAX_TAR_MEMBERS:,} files.")
                copy = Path(self._folder.name, str(number))
                with open(copy, "wb") as target:
                    shutil.copyfileobj(cast("IO[bytes]", archive.extractfile(member)), target)
                # pandas gives its one file the archive's own name, such as `a.csv.tar.gz`.
                name = re.sub(r"(?<=\w)\.tar(\.\w+)?$", "", member.name)
                self.openers[name] = functools.partial(io.FileIO, copy)


@functools.lru_cache(maxsize=2)
def _open_archive(path: str, _stamp: FileStamp) -> _Archive:
    """Open an archive once. The stamp only keeps the cache from answering for a changed file."""
    try:
        return _Archive(path)
    except READ_ERRORS as error:
        raise TableError(f"{path} cannot be read: {error}") from None


def members(path: str) -> list[str]:
    """Return the names of the files in an archive."""
    return list(_open_archive(path, stamp(path)).openers)


def _open_raw(path: str) -> IO[bytes]:
    """Open a file on disk or inside an archive, without undoing its own compression."""
    member = MEMBER_PATH.fullmatch(path)
    if not member:
        return open(path, "rb")
    try:
        archive = _open_archive(member["archive"], stamp(path))
        return archive.openers[member["name"]]()
    except RuntimeError as error:  # a password, or a compression method that Python lacks
        raise OSError(str(error)) from None


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _RawStream(io.RawIOBase):
    """Adapts any library's readable stream to the interface that `io.BufferedReader` needs."""

    def __init__(self, source: _Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._source.read(len(target))
        target[: len(data)] = data
        return len(data)


def _decompressing(file: IO[bytes], codec_name: str) -> _Readable:
    """Return a stream of the file's decompressed bytes. Raises OSError if pyarrow was built without the codec."""
    if codec_name == "xz":
        return lzma.LZMAFile(file)
    import pyarrow

    try:
        return pyarrow.CompressedInputStream(file, codec_name)
    except pyarrow.ArrowNotImplementedError as error:
        raise OSError(str(error)) from None


@contextlib.contextmanager
def open_bytes(path: str, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Open a file as a buffered stream, which may not be able to seek. Any failure to read it raises TableError."""
    codec_name = codec(path) if decompress else None
    try:
        with _open_raw(path) as file:
            stream = _decompressing(file, codec_name) if codec_name else file
            if type(stream) is io.BufferedReader:
                yield stream
            else:
                yield io.BufferedReader(_RawStream(stream), BUFFER_BYTES)
    except READ_ERRORS as error:
        raise TableError(f"{path} cannot be read: {error}") from None


@contextlib.contextmanager
def on_disk(path: str, magic_numbers: tuple[bytes, ...]) -> Iterator[str]:
    """Yield the path of an uncompressed file on disk with the content of `path`, for formats that need to seek.

    That is `path` itself, or a temporary copy if the file is compressed or inside an archive. A file that starts with
    one of the `magic_numbers` is not decompressed, whatever its ending: in `a.parquet.gzip` the ending may only say how
    Parquet compresses its pages.
    """
    with open_bytes(path, decompress=False) as file:
        is_compressed = codec(path) is not None and not file.read(LONGEST_MAGIC_NUMBER).startswith(magic_numbers)
    if not is_compressed and not MEMBER_PATH.fullmatch(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        with open_bytes(path, decompress=is_compressed) as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        yield copy.name


@contextlib.contextmanager
def open_text(path: str, whole: bool = True) -> Iterator[IO[str]]:
    """Open a file as text, in which any line ending reads as a newline. Raises TableError if it cannot be decoded.

    Without `whole`, the encoding is judged by the file's start alone, so the caller should read no more than that.
    """
    try:
        with open_bytes(path) as file:
            encoding = encoding_of(file, whole)
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        if getattr(error, "encoding", None) != "utf-8":
            raise TableError(f"{path} {NOT_TEXT}.") from None
        line = _first_line_not_utf8(path)
        raise TableError(f"{path}:{line}: this line is not UTF-8, as the rest is. Save it again.") from None


def _first_line_not_utf8(path: str) -> int:
    """Return the number of the first line that is not valid UTF-8, in a file that is known to have one."""
    with open_bytes(path) as file:
        return next(
            number for number, line in enumerate(file, start=1) if line.decode(errors="ignore").encode() != line
        )
