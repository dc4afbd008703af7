"""Names files by their content. Digests of large files are remembered on each machine."""

import contextlib
import hashlib
import os
from pathlib import Path

from orchestrator.core.values import digest
from orchestrator.store.backends.files import files_under

WORTH_REMEMBERING = 8 * 2**20


def machine_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweep"


def visible_files(folder: Path) -> dict[str, Path]:
    """Without .git, .cache and the like, which change while the content does not."""
    return {name: path for name, path in files_under(folder).items() if "/." not in f"/{name}"}


class Digests:
    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self._etags: dict[str, dict[str, str]] = {}
        self._unsaved: dict[Path, str] = {}

    def continued(self) -> "Digests":
        """With the contents that are known, but without the addresses that held nothing."""
        digests = Digests()
        digests._known, digests._etags = self._known.copy(), {x: y for x, y in self._etags.copy().items() if y}
        return digests

    def _objects(self, address: str) -> dict[str, str]:
        if address not in self._etags:
            from orchestrator.store.backends.s3 import S3Files

            self._etags[address] = S3Files(address).etags()
        return self._etags[address]

    def exists(self, location: str) -> bool:
        return bool(self._objects(location)) if location.startswith("s3://") else os.path.exists(location)

    def names(self, location: str) -> list[str]:
        """The files directly in a folder. None, for anything else."""
        if location.startswith("s3://"):
            return sorted(name for name in self._objects(location) if name and "/" not in name)
        return sorted(os.listdir(location)) if os.path.isdir(location) else []

    def beneath(self, location: str) -> list[str]:
        """The same at any depth, without hidden ones."""
        if not location.startswith("s3://"):
            return sorted(visible_files(Path(location))) if os.path.isdir(location) else []
        objects = {x: tag for x, tag in self._objects(location).items() if x[-1:] not in "/" and "/." not in f"/{x}"}
        self._etags |= {f"{location.rstrip('/')}/{name}": {"": tag} for name, tag in objects.items()}  # saves requests
        return sorted(objects)

    def of(self, location: str) -> str:
        if location not in self._known:
            if location.startswith("s3://"):
                self._known[location] = digest(self._objects(location), 32)
            elif os.path.isdir(location):
                parts = {name: self._file(path) for name, path in visible_files(Path(location)).items()}
                self._known[location] = digest(parts, 32)
            else:
                self._known[location] = self._file(Path(location))
        return self._known[location]

    def _file(self, path: Path) -> str:
        if not path.is_file():
            raise OSError("it is not a regular file")
        status = path.stat()
        stamp = [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        note = machine_cache() / "digests" / digest(stamp, 32) if status.st_size >= WORTH_REMEMBERING else None
        with contextlib.suppress(OSError):
            if note and len(content := note.read_text()) == 32:
                return content
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        if note:
            self._unsaved[note] = content
        return content

    def remember(self) -> None:
        """A separate step, because a plan writes nothing."""
        with contextlib.suppress(OSError):
            for note, content in self._unsaved.items():
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(content)
