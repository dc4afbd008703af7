"""Keeps the files of the user's project with which a sweep has run, so that an export does not need that folder.

Each distinct content is stored once, under its digest. Each run that has trained or evaluated something has a manifest,
which says where those contents lay in the project. Stores of earlier releases have neither.
"""

import concurrent.futures
import hashlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from orchestrator.core.errors import SweepError
from orchestrator.core.records import Run
from orchestrator.store.digests import DIGEST_LENGTH
from orchestrator.store.sweeps import CODE_FOLDER, SweepStore

TRANSFER_THREADS = 8
READ_BITS = 0o444

# Why a file that trials used is not in the store. A file is "lost" if it had changed or gone before it was stored.
Omission = Literal["secret", "size", "outside", "lost"]


def _require_inside(name: str) -> str:
    path = PurePosixPath(name)
    if not name or path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ValueError(f"{name!r} is no path inside a folder")
    return name


Name = Annotated[str, AfterValidator(_require_inside)]  # a path within the project folder
Digest = Annotated[str, Field(pattern=rf"^[0-9a-f]{{{DIGEST_LENGTH}}}$")]


class Manifest(BaseModel):
    """What the store holds of the project as one run found it."""

    files: dict[Name, list[Digest]] = {}  # a file that was edited during the run may have several versions, in order
    executable: list[Name] = []
    folders: list[Name] = []  # those that trials ran in, listed or were given
    working_folder: Name | None = None  # where the run was started, if that lies in the project
    left_out: dict[str, Omission] = {}  # by the path from the project folder


def digest_of(content: bytes) -> str:
    """Return the digest under which a content is stored. The ledger knows inputs and reads by the same one."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


class KeptCode:
    """Reads and writes the folder `code` of one sweep."""

    def __init__(self, store: SweepStore) -> None:
        self._files = store.files
        self._folder = f"{store.name}/{CODE_FOLDER}"

    def digests(self) -> set[str]:
        """Return the digests of all stored contents."""
        return set(self._files.list(f"{self._folder}/files"))

    def add(self, contents: Mapping[str, bytes]) -> None:
        """Store contents, which are given by their digests."""
        with concurrent.futures.ThreadPoolExecutor(TRANSFER_THREADS) as threads:
            list(threads.map(self._files.write, map(self._content_name, contents), contents.values()))

    def manifest(self, run: Run) -> Manifest | None:
        """Return a run's manifest, or None if it has none. Raises SweepError if that is damaged."""
        name = self._manifest_name(run)
        stored = self._files.read(name)
        try:
            return Manifest.model_validate_json(stored) if stored else None
        except ValidationError as error:
            raise self._damage(name, error.errors()[0]["msg"]) from None

    def write_manifest(self, run: Run, manifest: Manifest) -> None:
        """Store a run's manifest. Its contents must have been added."""
        self._files.write(self._manifest_name(run), manifest.model_dump_json().encode())

    def restore(self, digests: Mapping[str, str], executable: Collection[str], target: Path) -> None:
        """Write files of a manifest into a new folder. `digests` gives each one's content by its name.

        Raises SweepError if a content is missing or damaged.
        """

        def restore_file(name: str) -> None:
            stored_name = self._content_name(digests[name])
            content = self._files.read(stored_name)
            if content is None or digest_of(content) != digests[name]:
                raise self._damage(stored_name, f"it is not the content that {name} had")
            path = target / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if name in executable:
                mode = path.stat().st_mode
                path.chmod(mode | (mode & READ_BITS) >> 2)  # whoever may read it may run it

        with concurrent.futures.ThreadPoolExecutor(TRANSFER_THREADS) as threads:
            list(threads.map(restore_file, digests))

    def copy_to(self, other: "KeptCode", runs: Iterable[Run]) -> None:
        """Give another sweep of the same store the manifests of these runs, with their contents."""
        stored_digests = self.digests()
        digests = set()
        manifests = {}
        for run in runs:
            try:
                manifest = self.manifest(run)
            except SweepError:  # damage must not keep the sweep from running
                continue
            if manifest:
                digests.update(*manifest.files.values())
                manifests[other._manifest_name(run)] = self._manifest_name(run)
        contents = {other._content_name(digest): self._content_name(digest) for digest in digests & stored_digests}
        self._files.copy(contents)
        self._files.copy(manifests)

    def _content_name(self, digest: str) -> str:
        return f"{self._folder}/files/{digest}"

    def _manifest_name(self, run: Run) -> str:
        return f"{self._folder}/runs/{run.time:.6f}.json"

    def _damage(self, name: str, problem: str) -> SweepError:
        return SweepError(
            f"{self._files.address(name)} is damaged: {problem}. "
            f"To export without the code, delete {self._files.address(self._folder)}."
        )
