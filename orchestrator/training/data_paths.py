"""Finds the files of `data.train` and `data.validation`. One file stays a path, and several become a list."""

import glob
import os
from collections.abc import Iterator
from typing import Any

from orchestrator.core import paths
from orchestrator.core.config import as_list
from orchestrator.core.paths import Locator, MissingPath, PathResolver
from orchestrator.core.values import as_text
from orchestrator.data import shards
from orchestrator.data.streams import suffix

KEYS = ("data.train", "data.validation")
MOST_FILES = 10_000


def path_keys(values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
    """A folder in `data.path` gives way to the files in it, so that both spellings name one trial."""
    finder = _SplitFinder(values)
    yield "data.path", finder.root
    for key in KEYS:
        yield key, finder.split
    if all(os.path.isabs(name := str(x)) or "://" in name for key in KEYS for x in as_list(values.get(key))):
        values.pop("data.path", None)


class _SplitFinder:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.folder = values, ""
        self.trained: list[str] = []

    def root(self, key: str, value: Any, locator: Locator) -> Any:
        if not isinstance(text := as_text(value), str):
            return value
        if paths.HUB_NAME.fullmatch(text) and not locator.existing(key, text):
            return text
        folder = locator.require(key, text).rstrip("/")
        if not (locator.names(folder) or locator.beneath(folder)):
            raise MissingPath("holds no files. Name a single file as data.train")
        self.folder, train = folder, as_text(self.values.setdefault("data.train", "train"))
        if "data.validation" not in self.values:
            if self._single("validation", locator):
                self.values["data.validation"] = "validation"
            # Beside a single file to train on, other names have never been taken, and trials keep their ids.
            elif not (isinstance(train, str) and (self._single(train, locator) or locator.existing(KEYS[0], train))):
                found = (name for name in shards.VALIDATION if shards.named(locator.beneath(folder), name))
                if name := next(found, None):
                    self.values["data.validation"] = name
        return None

    def split(self, key: str, value: Any, locator: Locator) -> Any:
        names = [as_text(item) for item in as_list(value)]
        if not all(isinstance(name, str) for name in names):
            return value
        if not names:
            raise MissingPath("names no file")
        if self.values.get("data.path") and not self.folder and all(_is_on_hub(key, x, locator) for x in names):
            return names if len(names) > 1 else names[0]
        files = []
        for name in names:
            try:
                files += self._files(key, name, locator)
            except MissingPath as error:
                raise (MissingPath(f"has {name}, which {error}") if len(names) > 1 else error) from None
        if len(files) > MOST_FILES:
            raise MissingPath(f"has {len(files):,} files, but a split takes {MOST_FILES:,}. Join some")
        if len(set(files)) < len(files):
            raise MissingPath(f"names {next(x for x in files if files.count(x) > 1)} twice")
        if len(files) + len(self.trained) > 2 and (both := sorted(set(files) & set(self.trained))):
            raise MissingPath(f"is also part of data.train: {shards.some(both)}")
        self.trained = files
        locator.count_files(key, files)
        return files if len(files) > 1 else files[0]

    def _files(self, key: str, name: str, locator: Locator) -> list[str]:
        folder = self.folder
        if folder and (found := self._single(name, locator)):
            return _expanded(key, found, locator)
        if not folder or ("." in name and locator.existing(key, name)):
            return _expanded(key, name, locator)
        if glob.has_magic(name):
            return _expanded(key, name if "://" in name else os.path.join(glob.escape(folder), name), locator)
        if inside := shards.named(locator.beneath(folder), name):
            return [f"{folder}/{x}" for x in inside]
        held = shards.some(locator.names(folder))
        raise MissingPath(f"is not in {folder}. That holds: {held}. To read them all, give the folder as {key}")

    def _single(self, name: str, locator: Locator) -> str | None:
        """The file in the folder that has the split's very name, or the path there that `name` is."""
        found = [x for x in locator.names(self.folder) if x.partition(".")[0] == name and suffix(x) in shards.SUFFIXES]
        if len(found) > 1:  # an archive lies beside what came out of it, and train.0.csv beside train.1.csv
            found = [x for x in found if suffix(x) not in shards.ARCHIVES] or found
            if all(x.split(".")[1][:1].isdecimal() for x in found):
                return None
        if len(found) > 1:
            raise MissingPath(f"leaves open which file is meant: {', '.join(found)}. Name one in full")
        if found:
            return f"{self.folder}/{found[0]}"
        return locator.existing("data.path", f"{self.folder}/{name}") if "." in name or "/" in name else None


def _is_on_hub(key: str, name: str, locator: Locator) -> bool:
    return not (name.startswith(("/", ".", "~", "s3://")) or ("." in name and locator.existing(key, name)))


def _expanded(key: str, name: str, locator: Locator) -> list[str]:
    """A file, a folder or a glob."""
    if glob.has_magic(name) and not locator.existing(key, name):
        if not (found := locator.matching(key, name)):
            raise MissingPath("matches no file")
        root = os.path.commonprefix(found).rpartition("/")[0] + "/"  # noqa: RUF071
        inside = [x.removeprefix(root) for x in found]
        inside = shards.data_among(inside) or inside
        shards.refuse_mixed_splits(inside)
        return [root + x for x in inside]
    location = locator.require(key, name)
    if (inside := locator.beneath(location)) or os.path.isdir(location):
        return [f"{location.rstrip('/')}/{x}" for x in shards.one_split(inside)]
    return [location]
