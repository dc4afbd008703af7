"""Names files by their content. Each machine caches the digests of large files on its disk."""

import contextlib
import hashlib
import io
import os
import stat
from pathlib import Path

from orchestrator.core.values import digest
from orchestrator.store.backends.disk import files_under

MIN_BYTES_TO_CACHE = 2**20
DIGEST_LENGTH = 32


def machine_cache() -> Path:
    """Return the folder for this user's caches on this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweep"


def visible_files(folder: Path) -> dict[str, Path]:
    """Return the files beneath a folder without .git, .cache and the like, which change while the content does not."""
    return {name: path for name, path in files_under(folder).items() if not _is_hidden(name)}


def _is_hidden(name: str) -> bool:
    """Tell whether any part of a relative path begins with a dot."""
    return "/." in f"/{name}"


class Digests:
    """Lists and digests locations, which are local paths or s3:// addresses. It works each digest out only once."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}  # by location
        self._etags: dict[str, dict[str, str]] = {}  # what `S3Files.etags` gave for each address
        self._unsaved: dict[Path, str] = {}  # the digests of large files, by the cache file that each belongs in

    def continued(self) -> "Digests":
        """Return a copy that keeps the known digests and S3 listings, but looks again at addresses that were empty."""
        copy = Digests()
        copy._digests = self._digests.copy()
        copy._etags = {address: etags for address, etags in self._etags.copy().items() if etags}
        return copy

    def exists(self, location: str) -> bool:
        """Tell whether there is a file or a folder at a location."""
        if location.startswith("s3://"):
            return bool(self._etags_at(location))
        return os.path.exists(location)

    def names(self, location: str) -> list[str]:
        """Return the sorted names directly in a folder, or nothing if the location is no folder."""
        if location.startswith("s3://"):
            return sorted(name for name in self._etags_at(location) if name and "/" not in name)
        return sorted(os.listdir(location)) if os.path.isdir(location) else []

    def beneath(self, location: str) -> list[str]:
        """Return the sorted names of the files at any depth in a folder, without hidden ones."""
        if not location.startswith("s3://"):
            return sorted(visible_files(Path(location))) if os.path.isdir(location) else []
        names = []
        for name, etag in self._etags_at(location).items():
            if name and not name.endswith("/") and not _is_hidden(name):
                names.append(name)
                self._etags[f"{location.rstrip('/')}/{name}"] = {"": etag}  # saves a request when it is digested
        return sorted(names)

    def of(self, location: str) -> str:
        """Return the digest of a file's or a folder's content. On S3 it is made from the objects' ETags."""
        if location not in self._digests:
            self._digests[location] = self._compute_digest(location)
        return self._digests[location]

    def remember(self) -> None:
        """Write the digests of large files to this machine's cache, and ignore any failure.

        It is a separate step because `sweep plan` computes digests too, and must write nothing.
        """
        if not self._unsaved:
            return
        with contextlib.suppress(OSError):
            for cache_file, file_digest in self._unsaved.items():
                cache_file.parent.mkdir(parents=True, exist_ok=True)
                cache_file.write_text(file_digest)

    def _etags_at(self, address: str) -> dict[str, str]:
        if address not in self._etags:
            from orchestrator.store.backends.s3 import S3Files  # boto3 is slow to import

            self._etags[address] = S3Files(address).etags()
        return self._etags[address]

    def _compute_digest(self, location: str) -> str:
        if location.startswith("s3://"):
            return digest(self._etags_at(location), DIGEST_LENGTH)
        if os.path.isdir(location):
            file_digests = {name: self.of_file(str(path)) for name, path in visible_files(Path(location)).items()}
            return digest(file_digests, DIGEST_LENGTH)
        return self.of_file(location)

    def of_file(self, path: str) -> str:
        """Return the digest that a local file has now. A large one's comes from this machine's cache if it is there."""
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        if status.st_size < MIN_BYTES_TO_CACHE:
            with io.FileIO(path) as file:
                return hashlib.sha256(file.read()).hexdigest()[:DIGEST_LENGTH]
        cache_file = _cache_file_for(path, status)
        with contextlib.suppress(OSError):
            cached = self._unsaved.get(cache_file) or cache_file.read_text()
            if len(cached) == DIGEST_LENGTH:  # otherwise it is half written
                return cached
        with io.FileIO(path) as file:
            self._unsaved[cache_file] = hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
        return self._unsaved[cache_file]


def _cache_file_for(path: str, status: os.stat_result) -> Path:
    """Return where the digest of a file in this state is cached."""
    stamp = [os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return machine_cache() / "digests" / digest(stamp, DIGEST_LENGTH)
