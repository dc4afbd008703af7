"""Finds and parses the user's own modules, and reads the defaults of their command lines."""

import ast
from collections.abc import Sequence
from pathlib import Path

from orchestrator.core.errors import SpecError
from orchestrator.core.usercode import import_root
from orchestrator.importers.optuna.walk.values import UNKNOWN, Built, Call, External, Instance

CONVERTERS = {External("builtins.int"): int, External("builtins.float"): float, External("builtins.str"): str}


class Sources:
    """The files of one program. Each is parsed once, however many walks read it.

    Attributes:
        trees: The files that have been parsed.
    """

    def __init__(self, entry_file: Path) -> None:
        self.entry_file = entry_file
        self.trees: dict[Path, ast.Module] = {}
        self.import_path = [entry_file.parent, import_root(entry_file.absolute()), Path()]

    def tree(self, file: Path) -> ast.Module:
        """Return a file's syntax tree. Raises SpecError if it cannot be read."""
        if file not in self.trees:
            try:
                self.trees[file] = ast.parse(file.read_bytes(), str(file))
            except OSError as error:
                raise SpecError(f"{file} cannot be read: {error.strerror}.") from None
            except (SyntaxError, ValueError) as error:
                raise SpecError(f"{file} is not valid Python: {error}.") from None
        return self.trees[file]


def find_module(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the file of a module that lies in one of the folders, or None if it is a library's."""
    for folder in folders:
        stem = folder.joinpath(*name.split("."))
        for file in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
            if file.is_file():
                return file
    return None


def default_arguments(parser: Built) -> Instance:
    """Return what an ArgumentParser gives for an empty command line, which is what a trial has."""
    namespace = Instance(kind=None)
    for method, call in parser.method_calls:
        if method == "set_defaults":
            namespace.attributes.update(call.keywords.items())
        elif method == "add_argument":
            flags = [flag for flag in call.arguments if isinstance(flag, str)]
            long_flags = [flag for flag in flags if flag.startswith("--")]
            name = next(iter(long_flags or flags), "").lstrip("-").replace("-", "_")
            is_option = all(flag.startswith("-") for flag in flags)
            namespace.attributes[call.get("dest") or name] = _default_of(call) if is_option else UNKNOWN
    return namespace


def _default_of(option: Call) -> object:
    """Return the value that an option has if it is not given."""
    if option.get("required"):
        return UNKNOWN
    implied = {"store_true": False, "store_false": True}.get(str(option.get("action")))
    default = option.get("default", default=implied)
    converter = option.get("type")
    if not isinstance(default, str) or converter is None:
        return default
    try:
        return CONVERTERS[converter](default) if isinstance(converter, External) else UNKNOWN
    except (KeyError, ValueError):
        return UNKNOWN
