"""Tells, without running a script, whether any of its own code names a variable such as SWEEP_PARAMS_FILE."""

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.core.assignment import InputFile
from orchestrator.core.usercode import import_root
from orchestrator.recipes.script.commands import SCRIPT_SUFFIXES
from orchestrator.recipes.script.config import Config

PARAMS_FILE_VARIABLE = re.compile(b"SWEEP_PARAMS_FILE")
MAX_FILES = 2_000
MAX_FILE_BYTES = 256 * 2**20  # the script may be a compiled program
SHELL_VARIABLE = re.compile(rb"\$\w+")
PATH_OR_MODULE = re.compile(rb"[\w./-]+")


def is_named_by_program(
    config: Config, inputs: Mapping[str, InputFile], variable: re.Pattern[bytes] = PARAMS_FILE_VARIABLE
) -> bool:
    """Tell whether the variable is in the command, the script, `code`, or a local file that those import or name."""
    command = " ".join(config.command).encode(errors="replace")
    if variable.search(command):
        return True
    folders = [Path(config.folder or ".")]
    if config.script:
        folders += [Path(config.script).parent, import_root(Path(config.script))]
    folders.append(folders[0] / "src")

    waiting = [Path(path) for file in inputs.values() for path, _ in file.parts]
    waiting += _files_named_in(command, folders)
    seen: set[Path] = set()
    while waiting and len(seen) < MAX_FILES:
        path = waiting.pop(0).resolve()
        if path in seen or not os.path.isfile(path):
            continue
        seen.add(path)
        source = _read(path)
        if variable.search(source):
            return True
        nearest_first = [path.parent, *folders]
        if path.suffix == ".py":
            waiting += _imported_files(source, path, nearest_first)
        if path.suffix in SCRIPT_SUFFIXES or source.startswith(b"#!"):
            waiting += _files_named_in(source, nearest_first, with_modules=path.suffix != ".py")
    return False


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)
    return b""


def _files_named_in(source: bytes, folders: list[Path], with_modules: bool = True) -> Iterator[Path]:
    """Yield the places at which each script that a text names may lie, and each module that it runs with `-m`."""
    words = [word.decode() for word in PATH_OR_MODULE.findall(SHELL_VARIABLE.sub(b"", source))]
    for previous, word in zip(["", *words], words, strict=False):
        if word.endswith(SCRIPT_SUFFIXES):
            yield Path(word)
            yield from (folder / word.lstrip("/") for folder in folders)  # it may follow a variable, as in $HERE/a.py
        elif with_modules and previous == "-m":
            yield from _module_files(f"{word}.__main__", folders)


def _imported_files(source: bytes, path: Path, folders: list[Path]) -> Iterator[Path]:
    """Yield the places at which each module that a Python file imports may lie."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            starts = list(path.parents[node.level - 1 : node.level]) if node.level else folders
            for alias in node.names:
                yield from _module_files(f"{node.module}.{alias.name}" if node.module else alias.name, starts)


def _module_files(name: str, folders: list[Path]) -> Iterator[Path]:
    """Yield the files of a dotted module and of the packages above it, from each folder in which they exist."""
    for folder in folders:
        for part in name.split("."):
            yield folder / f"{part}.py"
            folder = folder / part
            if not os.path.isdir(folder):
                break
            yield folder / "__init__.py"
