"""The kinds of path that recipes' keys hold."""

import os
import re
from typing import Any

from orchestrator.core.config import listed
from orchestrator.core.recipe import Locator, Missing
from orchestrator.core.usercode import PICKLED, PICKLES_IN, inspect
from orchestrator.core.values import as_text

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
CODE = re.compile(r"(.+):([^\W\d][\w.]*)")


def data_file(key: str, value: Any, locator: Locator) -> Any:
    if not isinstance(name := as_text(value), str):
        return value
    location = locator.require(key, name)
    if os.path.isdir(location):
        raise Missing("is a folder. Name a file, or give the folder as data.path")
    locator.count(key, location)
    return location


def folder_or_hub_name(key: str, value: Any, locator: Locator) -> Any:
    if not isinstance(name := as_text(value), str):
        return value
    if HUB_NAME.fullmatch(name) and not os.path.isdir(locator.existing(key, name) or ""):
        return name
    locator.count(key, location := locator.require(key, name))
    return location


def optional_folder(key: str, value: Any, locator: Locator) -> Any:
    if not isinstance(value, str):
        return value
    if location := locator.existing(key, value):
        locator.count(key, location)
        return location
    locator.identify(key, "absent")
    return value if "://" in value else str(locator.folder(key) / value)


def python_name(key: str, value: Any, locator: Locator) -> Any:
    """`file.py:name` or `package.module:name`. The worker is given the file, and the name."""
    if not isinstance(value, str) or not (match := CODE.fullmatch(value)):
        raise Missing("must be FILE.py:NAME or PACKAGE.MODULE:NAME")
    source, name = match.groups()
    location = locator.require(key, source) if source.endswith(".py") else locator.module(key, source)
    if location is None:
        raise Missing("names a module that cannot be found. For a file, write FILE.py:NAME")
    pickled = re.fullmatch(rf".*/{PICKLES_IN}/{PICKLED}(\w+)\.py", location)
    locator.count(key, location, f":{name}", pickled[1] if pickled else None)
    return f"{location}:{name}"


def class_name(key: str, value: Any, locator: Locator) -> Any:
    """The same, or `package.module.Class`. An installed one counts by its name, so an upgrade renames no trial."""
    if not isinstance(value, str) or value.endswith(".py") or not re.search("[.:]", value):
        raise Missing("must be PACKAGE.MODULE.CLASS or FILE.py:CLASS")
    source, _, name = value.rpartition(":" if ":" in value else ".")
    file = None if source.endswith(".py") else locator.module(key, source)
    installed = file and {"site-packages", "dist-packages"} & set(file.split(os.sep))
    found = f"{source}:{name}" if installed else python_name(key, f"{source}:{name}", locator)
    if fault := inspect(f"{file}:{name}" if installed else found):
        raise Missing(f"cannot be used: {fault.rstrip('.?')}")
    return found


def globs(key: str, value: Any, locator: Locator) -> Any:
    patterns = listed(value)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        return value
    locator.count_globs(key, patterns)
    return [os.path.join(locator.folder(key), pattern) for pattern in patterns]
