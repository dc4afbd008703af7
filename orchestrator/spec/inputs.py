"""Finds the files that a trial reads, and names each by its content."""

import contextlib
import fnmatch
import glob
import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from orchestrator.core.assignment import InputFile
from orchestrator.core.errors import StoreError
from orchestrator.core.paths import MissingPath
from orchestrator.core.values import digest
from orchestrator.spec.merging import locate
from orchestrator.spec.reading import display
from orchestrator.store.digests import Digests, visible_files


class Finder:
    """Looks each path up once for a whole sweep."""

    def __init__(self) -> None:
        self.digests = Digests()
        self._seen: dict[tuple[str, Path], str | None] = {}
        self._globs: dict[tuple[str, Path], list[Path]] = {}
        self._beneath: dict[str, list[str]] = {}

    def continued(self) -> "Finder":
        """For an edited spec in the same run. Files count as they were found, and missing ones are looked for again."""
        finder = Finder()
        finder.digests, finder._beneath = self.digests.continued(), self._beneath.copy()
        finder._seen = {key: found for key, found in self._seen.copy().items() if found}
        finder._globs = {key: found for key, found in self._globs.copy().items() if found}
        return finder

    def existing(self, name: str, folder: Path) -> str | None:
        if (name, folder) not in self._seen:
            location = name if name.startswith("s3://") else str(locate(name, folder))
            try:
                self._seen[name, folder] = location if self.digests.exists(location) else None
            except StoreError as error:
                raise MissingPath(f"cannot be read: {error}") from None
        return self._seen[name, folder]

    def beneath(self, location: str) -> list[str]:
        if location not in self._beneath:
            names = self.digests.beneath(location)
            stored = {x for x in set(map(os.path.dirname, names)) if _in_a_store(Path(location, x))}
            own = _in_a_store(Path(location))  # data that an earlier sweep wrote
            self._beneath[location] = [x for x in names if own or os.path.dirname(x) not in stored]
        return self._beneath[location]

    def matches(self, pattern: str, folder: Path) -> list[Path]:
        if (pattern, folder) not in self._globs:
            paths = [locate(name, folder) for name in glob.glob(pattern, root_dir=folder, recursive=True)]
            paths += [inner for path in paths if path.is_dir() for inner in visible_files(path).values()]
            files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
            self._globs[pattern, folder] = sorted({path for path in files if not _in_a_store(path.parent)})
        return self._globs[pattern, folder]


class TrialLocator:
    """The recipes' `Locator` for one trial."""

    def __init__(self, finder: Finder, folders: dict[str, Path]) -> None:
        self._finder, self._folders = finder, folders
        self.inputs: dict[str, InputFile] = {}

    def folder(self, key: str) -> Path:
        return self._folders.get(key) or Path.cwd()

    def existing(self, key: str, name: str) -> str | None:
        return self._finder.existing(name, self.folder(key)) if name and "\0" not in name else None

    def require(self, key: str, name: str) -> str:
        if found := self.existing(key, name):
            return found
        where = "" if "://" in name or os.path.isabs(name) else f" in {display(self.folder(key))}{os.sep}"
        raise MissingPath(f"does not exist{where}")

    def module(self, key: str, name: str) -> str | None:
        """Found without importing it, since that could take minutes."""
        search = [str(self.folder(key)), os.getcwd(), *sys.path]
        found = None
        for part in name.split("."):
            found = PathFinder.find_spec(part, search) if part.isidentifier() else None
            if found is None:
                return _installed(name)
            search = list(found.submodule_search_locations or [])
        return found.origin if found else None

    def names(self, location: str) -> list[str]:
        return self._finder.digests.names(location)

    def beneath(self, location: str) -> list[str]:
        return self._finder.beneath(location)

    def matching(self, key: str, pattern: str) -> list[str]:
        if not pattern.startswith("s3://"):
            found = [] if "\0" in pattern else self._finder.matches(os.path.expanduser(pattern), self.folder(key))
            return list(map(str, found))
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), pattern.split("/"))
        root = "/".join(fixed)
        if root == "s3:/" or not self.existing(key, root):
            return []
        parts = pattern.removeprefix(root).strip("/").split("/")
        return [f"{root}/{name}" for name in self.beneath(root) if _leads_to(parts, name.split("/"))]

    def count_files(self, key: str, locations: Sequence[str]) -> None:
        shards = []
        for location in locations:
            self.count(key, location)
            shards.append(self.inputs[key])
        if len(shards) > 1:
            content = digest([shard.content for shard in shards], 32)
            self.inputs[key] = InputFile("", content, content, shards=tuple(shards))

    def count(self, key: str, location: str, suffix: str = "", identity: str | None = None) -> None:
        try:
            content = self._finder.digests.of(location)
        except (OSError, StoreError) as error:
            raise MissingPath(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
        self.inputs[key] = InputFile(location, content, (identity or content) + suffix)

    def count_globs(self, key: str, patterns: Iterable[str]) -> None:
        folder, files = self.folder(key), {}
        for pattern in patterns:
            if "\0" in pattern or not (paths := self._finder.matches(pattern, folder)):
                raise MissingPath(f"matches no file with {pattern} in {display(folder)}{os.sep}")
            files |= dict.fromkeys(paths)
        root = os.path.commonpath([path.parent for path in files]) if files else ""
        content = digest({os.path.relpath(x, root): self._finder.digests.of(str(x)) for x in files}, 32)
        self.inputs[key] = InputFile(
            "", content, content, tuple((str(x), self._finder.digests.of(str(x))) for x in files)
        )

    def identify(self, key: str, value: str) -> None:
        self.inputs[key] = InputFile("", "", value)


def _leads_to(pattern: list[str], path: list[str]) -> bool:
    """Whether a glob matches an object on S3, or a folder above it. Both are split at their slashes."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return _leads_to(pattern[1:], path) or _leads_to(pattern, path[1:])
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _leads_to(pattern[1:], path[1:])


def content_or_none(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return Digests().of(path)
    return None


def _in_a_store(folder: Path) -> bool:
    """A store changes with every run, so it is never code."""
    is_store = (folder / "format.json").is_file() and any(folder.glob("*/claims"))
    return is_store or (folder != folder.parent and _in_a_store(folder.parent))


def _installed(name: str) -> str | None:
    """An editable install has a finder of its own."""
    first, *rest = name.split(".")
    for finder in sys.meta_path if first.isidentifier() else []:
        found = finder.find_spec(first, None)
        for part in rest:
            found = found and PathFinder.find_spec(part, list(found.submodule_search_locations or []))
        if found and found.has_location:
            return found.origin
    return None
