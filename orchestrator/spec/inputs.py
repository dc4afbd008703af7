"""Finds the files that a trial reads, and names each by its content.

A file "counts" in a trial's id when the digest of its content is hashed into that id, in place of its path.
"""

import fnmatch
import glob
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from orchestrator.core.assignment import InputFile
from orchestrator.core.errors import StoreError
from orchestrator.core.paths import MissingPath
from orchestrator.core.usercode import is_exported_code
from orchestrator.core.values import digest
from orchestrator.spec.reading import display, locate
from orchestrator.store.digests import Digests, visible_files

DIGEST_LENGTH = 32  # of the digest that stands for several files


class Finder:
    """Looks up paths and globs, each only once for a whole sweep."""

    def __init__(self) -> None:
        self.digests = Digests()
        self._locations: dict[tuple[str, Path], str | None] = {}
        self._glob_matches: dict[tuple[str, Path], list[Path]] = {}
        self._listings: dict[str, list[str]] = {}
        self._held: dict[str, InputFile] = {}

    def continued(self) -> "Finder":
        """Return a finder for an edited spec in the same run.

        It keeps the paths and digests found so far, so a file that has changed meanwhile does not change any trial's
        id. Files that were missing are looked for again.
        """
        finder = Finder()
        finder.digests = self.digests.continued()
        # Each cache is copied before it is read, since the running sweep may add to it from another thread.
        finder._listings = self._listings.copy()
        finder._held = self._held.copy()
        finder._locations = {name: location for name, location in self._locations.copy().items() if location}
        finder._glob_matches = {pattern: paths for pattern, paths in self._glob_matches.copy().items() if paths}
        return finder

    def existing(self, name: str, folder: Path) -> str | None:
        """Return the absolute path or the s3:// address of a name in a folder, or None if nothing is there.

        Raises MissingPath if the storage cannot be read.
        """
        if (name, folder) not in self._locations:
            location = name if name.startswith("s3://") else str(locate(name, folder))
            try:
                self._locations[name, folder] = location if self.digests.exists(location) else None
            except StoreError as error:
                raise MissingPath(f"cannot be read: {error}") from None
        return self._locations[name, folder]

    def beneath(self, location: str) -> list[str]:
        """Return the relative paths of the files at any depth in a folder, without those of any store inside it."""
        if location not in self._listings:
            names = self.digests.beneath(location)
            if not _is_in_a_store(Path(location)):  # if it is, the user wants an earlier sweep's files, so keep all
                folders = {os.path.dirname(name) for name in names}
                store_folders = {folder for folder in folders if _is_in_a_store(Path(location, folder))}
                names = [name for name in names if os.path.dirname(name) not in store_folders]
            self._listings[location] = list(names)
        return self._listings[location]

    def held(self, path: str, max_bytes: int) -> InputFile:
        """Return an input that holds at most so many bytes of a local file. Raises OSError if that cannot be read."""
        if path not in self._held:
            with open(path, "rb") as file:
                data = file.read(max_bytes)
            content = hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]
            self._held[path] = InputFile(location="", content=content, identity=content, data=data)
        return self._held[path]

    def matches(self, pattern: str, folder: Path) -> list[Path]:
        """Return the local files that a glob matches or that lie in a folder it matches.

        Caches and stores are left out, and so is the code in an export, unless the glob spells out that folder.
        """
        if (pattern, folder) not in self._glob_matches:
            paths = [locate(name, folder) for name in glob.glob(pattern, root_dir=folder, recursive=True)]
            paths += [file for path in paths if path.is_dir() for file in visible_files(path).values()]
            files = {path for path in paths if path.is_file() and "__pycache__" not in path.parts}
            spelled_out = locate(_start_without_wildcards(pattern), folder)
            files = {file for file in files if not _is_in_an_export(file, beneath=spelled_out)}
            self._glob_matches[pattern, folder] = sorted(file for file in files if not _is_in_a_store(file.parent))
        return self._glob_matches[pattern, folder]


class TrialLocator:
    """Implements the recipes' `Locator` for one trial, and gathers in `inputs` the files that count in its id."""

    def __init__(self, finder: Finder, folders: dict[str, Path]) -> None:
        self._finder = finder
        self._folders = folders  # the folder of the file in which each key is written
        self.inputs: dict[str, InputFile] = {}

    def folder(self, key: str) -> Path:
        return self._folders.get(key) or Path.cwd()

    def existing(self, key: str, name: str) -> str | None:
        if not name or "\0" in name:
            return None
        return self._finder.existing(name, self.folder(key))

    def require(self, key: str, name: str) -> str:
        location = self.existing(key, name)
        if location:
            return location
        if "://" in name or os.path.isabs(name):
            raise MissingPath("does not exist")
        raise MissingPath(f"does not exist in {display(self.folder(key))}{os.sep}")

    def module(self, key: str, name: str) -> str | None:
        """Return the file of a module, or None. The module is not imported, since that could take minutes."""
        search_path = [str(self.folder(key)), os.getcwd(), *sys.path]
        file = None
        for part in name.split("."):
            module = PathFinder.find_spec(part, search_path) if part.isidentifier() else None
            if module is None:
                return _find_with_import_hooks(name)
            search_path = _submodule_path(module)
            file = module.origin
        return file

    def names(self, location: str) -> list[str]:
        return self._finder.digests.names(location)

    def beneath(self, location: str) -> list[str]:
        return self._finder.beneath(location)

    def matching(self, key: str, pattern: str) -> list[str]:
        if pattern.startswith("s3://"):
            return self._matching_on_s3(key, pattern)
        if "\0" in pattern:
            return []
        return [str(path) for path in self._finder.matches(os.path.expanduser(pattern), self.folder(key))]

    def _matching_on_s3(self, key: str, pattern: str) -> list[str]:
        """Return the objects that a glob matches, by listing all beneath the part of it that has no wildcard."""
        root = _start_without_wildcards(pattern)
        has_wildcard_in_bucket = root == "s3:/"
        if has_wildcard_in_bucket or not self.existing(key, root):
            return []
        pattern_parts = pattern.removeprefix(root).strip("/").split("/")
        return [f"{root}/{name}" for name in self.beneath(root) if _glob_covers(pattern_parts, name.split("/"))]

    def count(self, key: str, location: str, suffix: str = "", identity: str | None = None) -> None:
        """Record a file or a folder as the key's input. Raises MissingPath if it cannot be read.

        In the trial's id, the key's value is replaced by `identity`, or else the content's digest, followed by
        `suffix`.
        """
        try:
            content = self._finder.digests.of(location)
        except (OSError, StoreError) as error:
            reason = getattr(error, "strerror", None) or error
            raise MissingPath(f"cannot be read: {reason}") from None
        self.inputs[key] = InputFile(location=location, content=content, identity=(identity or content) + suffix)

    def hold(self, key: str, path: str, max_bytes: int) -> bytes:
        try:
            self.inputs[key] = self._finder.held(path, max_bytes)
        except OSError as error:
            raise MissingPath(f"cannot be read: {error.strerror or error}") from None
        return self.inputs[key].data

    def count_files(self, key: str, locations: Sequence[str]) -> None:
        """Record several files as the key's one input, which enters the id by their contents in order, not by name."""
        shards: list[InputFile] = []
        for location in locations:
            # Each call overwrites `inputs[key]`, which is already the right result if there is only one file.
            self.count(key, location)
            shards.append(self.inputs[key])
        if len(shards) > 1:
            content = digest([shard.content for shard in shards], DIGEST_LENGTH)
            self.inputs[key] = InputFile(location="", content=content, identity=content, shards=tuple(shards))

    def count_globs(self, key: str, patterns: Iterable[str]) -> None:
        """Record the files that the globs match as the key's input. Raises MissingPath if a glob matches none.

        They enter the trial's id by their contents and by their paths below their common folder.
        """
        folder = self.folder(key)
        files: list[Path] = []
        for pattern in patterns:
            matches = [] if "\0" in pattern else self._finder.matches(pattern, folder)
            if not matches:
                raise MissingPath(f"matches no file with {pattern} in {display(folder)}{os.sep}")
            files += matches
        contents = {path: self._finder.digests.of(path) for path in map(str, files)}
        root = os.path.commonpath([file.parent for file in files]) if files else ""
        content = digest({os.path.relpath(path, root): contents[path] for path in contents}, DIGEST_LENGTH)
        self.inputs[key] = InputFile(location="", content=content, identity=content, matched=tuple(contents.items()))

    def identify(self, key: str, value: str) -> None:
        """Put this text into the trial's id in place of the key's value, without recording any file."""
        self.inputs[key] = InputFile(location="", content="", identity=value)


def content_or_none(path: str) -> str | None:
    """Return the digest of what a path holds now, or None if it cannot be read."""
    try:
        return Digests().of(path)
    except OSError:
        return None


def _start_without_wildcards(pattern: str) -> str:
    """Return the parts of a glob's path that come before its first wildcard."""
    return "/".join(itertools.takewhile(lambda part: not glob.has_magic(part), pattern.split("/")))


def _is_in_an_export(file: Path, beneath: Path) -> bool:
    """Tell whether a file belongs to the code of an export that lies somewhere beneath a folder."""
    return any(is_exported_code(folder) and folder.parent.is_relative_to(beneath) for folder in file.parents)


def _glob_covers(pattern: list[str], path: list[str]) -> bool:
    """Tell whether a glob matches a path or a folder above it. Both are split at their slashes."""
    if not pattern:
        return True
    if not path:
        return False
    if pattern[0] == "**":
        return _glob_covers(pattern[1:], path) or _glob_covers(pattern, path[1:])
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _glob_covers(pattern[1:], path[1:])


def _is_in_a_store(folder: Path) -> bool:
    """Tell whether a folder is a sweep store or lies in one. A store changes with every run, so it is never code."""
    return any(
        (ancestor / "format.json").is_file() and any(ancestor.glob("*/claims"))
        for ancestor in (folder, *folder.parents)
    )


def _submodule_path(package: ModuleSpec) -> list[str]:
    return list(package.submodule_search_locations or [])


def _find_with_import_hooks(name: str) -> str | None:
    """Return the file of a module that is not on the search path. An editable install has a finder of its own."""
    top_package, *submodules = name.split(".")
    if not top_package.isidentifier():
        return None
    for finder in sys.meta_path:
        module = finder.find_spec(top_package, None)
        for submodule in submodules:
            if module:
                module = PathFinder.find_spec(submodule, _submodule_path(module))
        if module and module.has_location:
            return module.origin
    return None
