"""Finds the files of the splits, such as `data.train`. One file stays a path, and several become a list.

A resolver takes a key, the value written in the spec and a `Locator`, and returns the value that the worker will see.
It raises MissingPath if the value leads to no usable files. `values` holds one trial's values by dotted key.
"""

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

SPLIT_KEYS = ("data.train", "data.validation")
TEST_KEY = "data.test"
MAX_FILES = 10_000  # in one split


def path_keys(values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
    """Yield `data.path` and then the splits' keys, each with its resolver.

    The caller must store each resolver's result in `values` before it takes the next key. If all splits have become
    files in the end, `data.path` is removed from `values`. Naming a folder and naming the files in it then give the
    same trial id.
    """
    finder = _SplitFinder(values)
    yield "data.path", finder.resolve_data_path
    for key in SPLIT_KEYS:
        yield key, finder.resolve_split
    yield TEST_KEY, finder.resolve_split
    names = [str(name) for key in SPLIT_KEYS for name in as_list(values.get(key))]
    names += map(str, as_list(values.get(TEST_KEY) or []))
    if all(os.path.isabs(name) or "://" in name for name in names):
        values.pop("data.path", None)


def reuse_of_test(split: str, is_given: object) -> str:
    """Return the end of an error about test rows that are also in another split, which the spec may have left out."""
    if is_given:
        return f"is also part of data.{split}"
    return f"is also data.{split}, by default. Give data.{split} other rows, or name files without data.path"


class _SplitFinder:
    """Resolves `data.path` and the three splits in their order, since each depends on those before."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._folder = ""  # the folder that `data.path` names, if it names one
        self._given_keys = set(values)
        self._files_by_key: dict[str, list[str]] = {}

    def resolve_data_path(self, key: str, value: object, locator: Locator) -> object:
        """Return the name of a hub data set unchanged, or None if `data.path` names a folder.

        A folder is remembered for `resolve_split`, and the splits that the spec omits get their default names.
        """
        name = as_text(value)
        if not isinstance(name, str):
            return value  # validation will refuse it
        if paths.HUB_NAME.fullmatch(name) and not locator.existing(key, name):
            return name
        folder = locator.require(key, name).rstrip("/")
        if not (locator.names(folder) or locator.beneath(folder)):
            raise MissingPath("holds no files. Name a single file as data.train")
        self._folder = folder
        self._values.setdefault("data.train", "train")
        if "data.validation" not in self._values:
            validation = self._default_validation_split(locator)
            if validation:
                self._values["data.validation"] = validation
        return None

    def _default_validation_split(self, locator: Locator) -> str | None:
        """Return the name of the split in the folder that holds validation data, or None if there is none."""
        if self._single_file("validation", locator):
            return "validation"
        train = as_text(self._values["data.train"])
        if isinstance(train, str) and (self._single_file(train, locator) or locator.existing("data.train", train)):
            # Names such as `val` or `dev` are not tried here, because finding one would change existing trials' ids.
            return None
        return next((name for name in shards.VALIDATION if shards.named(locator.beneath(self._folder), name)), None)

    def resolve_split(self, key: str, value: object, locator: Locator) -> object:
        """Return a split's only file, or the list of its files. Names within a hub data set stay as they are."""
        names = [as_text(item) for item in as_list(value)]
        if not all(isinstance(name, str) for name in names):
            return value  # validation will refuse it
        if not names:
            raise MissingPath("names no file")
        has_hub_data_set = self._values.get("data.path") and not self._folder
        if has_hub_data_set and not any(_is_own_file(key, name, locator) for name in names):
            return _one_or_list(names)

        files: list[str] = []
        for name in names:
            try:
                files += self._files_for(key, name, locator)
            except MissingPath as error:
                if len(names) == 1:
                    raise
                raise MissingPath(f"has {name}, which {error}") from None
        _check_files(files)
        self._refuse_files_of_earlier_splits(key, files)
        self._files_by_key[key] = files
        locator.count_files(key, files)  # makes their contents part of the trial's id
        return _one_or_list(files)

    def _refuse_files_of_earlier_splits(self, key: str, files: list[str]) -> None:
        """Raise MissingPath if a split shares files with one that was resolved before it."""
        for earlier_key, earlier_files in self._files_by_key.items():
            in_both = sorted(set(files) & set(earlier_files))
            if not in_both:
                continue
            if key == TEST_KEY:
                reuse = reuse_of_test(earlier_key.removeprefix("data."), earlier_key in self._given_keys)
                raise MissingPath(f"has {shards.some(in_both)}. That {reuse}")
            # One file for both splits is left to the recipe, which can say how many rows the splits have in common.
            is_one_file_each = len(files) + len(earlier_files) <= 2
            if not is_one_file_each:
                raise MissingPath(f"is also part of {earlier_key}: {shards.some(in_both)}")

    def _files_for(self, key: str, name: str, locator: Locator) -> list[str]:
        """Return the files that one name stands for, or raise MissingPath.

        The name may be a path or a glob. If `data.path` is a folder, it may also be the name of a split in that folder.
        """
        folder = self._folder
        if not folder:
            return _expand(key, name, locator)
        single_file = self._single_file(name, locator)
        if single_file:
            return _expand(key, single_file, locator)
        if "." in name and locator.existing(key, name):
            return _expand(key, name, locator)
        if glob.has_magic(name):
            pattern = name if "://" in name else os.path.join(glob.escape(folder), name)
            return _expand(key, pattern, locator)
        shard_names = shards.named(locator.beneath(folder), name)
        if shard_names:
            return [f"{folder}/{shard_name}" for shard_name in shard_names]
        contents = shards.some(locator.names(folder))
        raise MissingPath(f"is not in {folder}. That holds: {contents}. To read them all, give the folder as {key}")

    def _single_file(self, name: str, locator: Locator) -> str | None:
        """Return the path of the one data file in the `data.path` folder whose stem is `name`, such as `train.csv`.

        If no file has that stem and `name` looks like a path, it is looked up within the folder. Return None if nothing
        is found, or if the files of that stem are numbered shards. Raise MissingPath if several other files have the
        stem.
        """
        matches = [
            file
            for file in locator.names(self._folder)
            if file.partition(".")[0] == name and suffix(file) in shards.SUFFIXES
        ]
        if len(matches) > 1:
            unpacked = [file for file in matches if suffix(file) not in shards.ARCHIVES]
            if unpacked:  # an archive may lie beside what came out of it
                matches = unpacked
            if all(_is_numbered_shard(file) for file in matches):
                return None
        if len(matches) > 1:
            raise MissingPath(f"leaves open which file is meant: {', '.join(matches)}. Name one in full")
        if matches:
            return f"{self._folder}/{matches[0]}"
        looks_like_path = "." in name or "/" in name
        return locator.existing("data.path", f"{self._folder}/{name}") if looks_like_path else None


def _check_files(files: list[str]) -> None:
    """Raise MissingPath if a split has too many files, or has one twice."""
    if len(files) > MAX_FILES:
        raise MissingPath(f"has {len(files):,} files, but a split takes {MAX_FILES:,}. Join some")
    if len(set(files)) < len(files):
        repeated = next(file for file in files if files.count(file) > 1)
        raise MissingPath(f"names {repeated} twice")


def _one_or_list(names: list[str]) -> str | list[str]:
    return names if len(names) > 1 else names[0]


def _is_numbered_shard(file: str) -> bool:
    """Tell whether a file's name has a number after its stem, as `train.0.csv` has."""
    after_stem = file.split(".")[1]
    return after_stem[:1].isdecimal()


def _is_own_file(key: str, name: str, locator: Locator) -> bool:
    """Tell whether a split's name means a file of the user's own, and not a split or a file in a hub data set."""
    if name.startswith(("/", ".", "~", "s3://")):
        return True
    return "." in name and bool(locator.existing(key, name))


def _expand(key: str, name: str, locator: Locator) -> list[str]:
    """Return the data files that a file's name, a folder's name or a glob stands for."""
    if glob.has_magic(name) and not locator.existing(key, name):
        return _expand_glob(key, name, locator)
    location = locator.require(key, name)
    contents = locator.beneath(location)
    if contents or os.path.isdir(location):
        return [f"{location.rstrip('/')}/{file}" for file in shards.one_split(contents)]
    return [location]


def _expand_glob(key: str, pattern: str, locator: Locator) -> list[str]:
    """Return the data files that a glob matches, or all its matches if none looks like data."""
    matches = locator.matching(key, pattern)
    if not matches:
        raise MissingPath("matches no file")
    common_folder = os.path.commonprefix(matches).rpartition("/")[0] + "/"  # noqa: RUF071 (commonpath breaks s3://)
    relative_names = [match.removeprefix(common_folder) for match in matches]
    data_names = shards.data_among(relative_names) or relative_names
    shards.refuse_mixed_splits(data_names)
    return [common_folder + name for name in data_names]
