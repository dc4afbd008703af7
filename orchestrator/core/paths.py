"""Resolves the kinds of path that recipes' keys hold.

Each resolver takes a key, its written value and a Locator, and returns the value that the worker sees. A value of the
wrong type is returned as it is, for validation to refuse. A path that cannot be used raises MissingPath.

A trial's id is a hash of its configuration. A file "counts" in the id when a digest of its content is hashed in place
of its path, so that editing the file gives new trials and moving it does not. Resolvers arrange that through the
Locator's `count` methods.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from orchestrator.core.config import as_list
from orchestrator.core.findings import Level
from orchestrator.core.usercode import PICKLE_FOLDER, PICKLE_PREFIX, find_problem
from orchestrator.core.values import as_text

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PYTHON_REFERENCE = re.compile(r"(?P<source>.+):(?P<name>[^\W\d][\w.]*)")
PICKLED_FUNCTION_FILE = re.compile(rf".*/{PICKLE_FOLDER}/{PICKLE_PREFIX}(?P<digest>\w+)\.py")


class MissingPath(Exception):
    """A path leads nowhere. The text continues the sentence "KEY is VALUE, which ..."."""

    def __init__(self, reason: str, level: Level = Level.ERROR) -> None:
        super().__init__(reason)
        self.level = level


class Locator(Protocol):
    """Finds the files that one trial's keys name, and notes which contents are hashed into the trial's id."""

    def folder(self, key: str) -> Path:
        """Return the folder of the spec file in which the key was written."""

    def existing(self, key: str, name: str) -> str | None:
        """Return the absolute path or the s3:// address of a name, or None if nothing is there."""

    def require(self, key: str, name: str) -> str:
        """Return the absolute path or the s3:// address of a name. Raises MissingPath if nothing is there."""

    def module(self, key: str, name: str) -> str | None:
        """Return the file of a Python module, or None if it cannot be found."""

    def names(self, location: str) -> list[str]:
        """Return the names of the files in a folder."""

    def beneath(self, location: str) -> list[str]:
        """Return the relative paths of the files at any depth in a folder, without hidden ones."""

    def matching(self, key: str, pattern: str) -> list[str]:
        """Return the files that a glob matches, and those in the folders that it matches."""

    def count(self, key: str, location: str, suffix: str = "", identity: str | None = None) -> None:
        """Have the content at `location` hashed into the trial's id in place of the key's value.

        `identity` is hashed instead of the content's digest if it is given, and `suffix` is appended to either. Other
        nodes get a copy of the file. Raises MissingPath if it cannot be read.
        """

    def hold(self, key: str, path: str, max_bytes: int) -> bytes:
        """Return the start of a local file, which is read once for the run, and have it hashed into the trial's id.

        Workers are sent that content, and never look at the file. Raises MissingPath if it cannot be read.
        """

    def count_files(self, key: str, locations: Sequence[str]) -> None:
        """Have the contents of these files, in this order and without their names, hashed into the trial's id."""

    def count_globs(self, key: str, patterns: Iterable[str]) -> None:
        """Have all the files that match these globs hashed into the trial's id in place of the key's value."""

    def identify(self, key: str, value: str) -> None:
        """Have this text hashed into the trial's id in place of the key's value."""


PathResolver = Callable[[str, Any, Locator], Any]


def data_file(key: str, value: Any, locator: Locator) -> Any:
    """Return the location of a single file that must exist, and have its content hashed into the trial's id."""
    name = as_text(value)
    if not isinstance(name, str):
        return value
    location = locator.require(key, name)
    if os.path.isdir(location):
        raise MissingPath("is a folder. Name a file, or give the folder as data.path")
    locator.count(key, location)
    return location


def folder_or_hub_name(key: str, value: Any, locator: Locator) -> Any:
    """Return the location of a folder, and have its content hashed into the trial's id.

    A name that could be a repository on the Hugging Face hub is returned as it is, unless such a folder exists.
    """
    name = as_text(value)
    if not isinstance(name, str):
        return value
    if HUB_NAME.fullmatch(name) and not os.path.isdir(locator.existing(key, name) or ""):
        return name
    location = locator.require(key, name)
    locator.count(key, location)
    return location


def required_folder(key: str, value: Any, locator: Locator) -> Any:
    """Return the location of a folder that must exist, and have its content hashed into the trial's id."""
    if not isinstance(value, str):
        return value
    location = locator.require(key, value)
    locator.count(key, location)
    return location


def optional_folder(key: str, value: Any, locator: Locator) -> Any:
    """Return the location of a folder that need not exist.

    If it exists, its content is hashed into the trial's id. An absent folder gives the same id whatever its path.
    """
    if not isinstance(value, str):
        return value
    location = locator.existing(key, value)
    if location:
        locator.count(key, location)
        return location
    locator.identify(key, "absent")
    return value if "://" in value else str(locator.folder(key) / value)


def working_folder(key: str, value: Any, locator: Locator) -> Any:
    """Return the location of a local folder that must exist. Its content does not count in the trial's id."""
    name = as_text(value)
    if not isinstance(name, str):
        return value
    location = locator.require(key, name)
    if not os.path.isdir(location):
        raise MissingPath("is not a local folder")
    return location


def python_name(key: str, value: Any, locator: Locator) -> str:
    """Resolve `file.py:name` or `package.module:name` to `/path/to/file.py:name`.

    The file's content and the name are hashed into the trial's id. Raises MissingPath if the value is malformed or the
    file cannot be found.
    """
    reference = PYTHON_REFERENCE.fullmatch(value) if isinstance(value, str) else None
    if not reference:
        raise MissingPath("must be FILE.py:NAME or PACKAGE.MODULE:NAME")
    source = reference["source"]
    location = locator.require(key, source) if source.endswith(".py") else locator.module(key, source)
    if location is None:
        raise MissingPath("names a module that cannot be found. For a file, write FILE.py:NAME")
    # A pickle's bytes differ from process to process, so a pickled function counts by the digest in its file's name.
    pickled = PICKLED_FUNCTION_FILE.fullmatch(location)
    locator.count(key, location, suffix=f":{reference['name']}", identity=pickled["digest"] if pickled else None)
    return f"{location}:{reference['name']}"


def class_name(key: str, value: Any, locator: Locator) -> str:
    """Resolve `file.py:Class` or `package.module.Class`, and check that the file defines that class.

    A class from an installed package is returned as `package.module:Class`. It counts in the trial's id by its name
    and not by its code, so an upgrade changes no id. Any other class is returned as `/path/to/file.py:Class`, and the
    content of that file counts. Raises MissingPath if the value is malformed or names no such class.
    """
    if not isinstance(value, str) or value.endswith(".py") or not re.search("[.:]", value):
        raise MissingPath("must be PACKAGE.MODULE.CLASS or FILE.py:CLASS")
    source, _, name = value.rpartition(":" if ":" in value else ".")
    module_file = None if source.endswith(".py") else locator.module(key, source)
    if module_file and _is_installed(module_file):
        resolved = f"{source}:{name}"
        problem = find_problem(f"{module_file}:{name}")
    else:
        resolved = python_name(key, f"{source}:{name}", locator)
        problem = find_problem(resolved)
    if problem:
        # The text of a MissingPath becomes part of a longer sentence, which brings its own final punctuation.
        raise MissingPath(f"cannot be used: {problem.rstrip('.?')}")
    return resolved


def _is_installed(module_file: str) -> bool:
    """Tell whether a module's file belongs to an installed package, and not to the user's own code."""
    return any(folder in ("site-packages", "dist-packages") for folder in module_file.split(os.sep))


def globs(key: str, value: Any, locator: Locator) -> Any:
    """Resolve one glob or a list of them to absolute patterns, and have the matches hashed into the trial's id."""
    patterns = as_list(value)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        return value
    locator.count_globs(key, patterns)
    return [os.path.join(locator.folder(key), pattern) for pattern in patterns]
