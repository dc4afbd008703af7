"""Finds out which words of a command are its program and its script.

In `python train.py`, the program is `python` and the script is `train.py`. A launcher is a program such as torchrun,
which starts the script in turn.
"""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.core.findings import Level
from orchestrator.core.paths import Locator, MissingPath

PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
SHELLS = ("bash", "sh", "zsh", "dash")
LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "uv", "poetry", "pixi", "conda", "micromamba", "mpirun", "srun"}
LAUNCHERS |= {"Rscript", "julia", "node", "perl", "ruby", "lua", "xvfb-run", "time", "timeout", "nice", "taskset"}
LAUNCHER_MODULES = ("torch.distributed.", "accelerate.", "deepspeed.")
SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".r", ".jl", ".js", ".mjs", ".pl", ".rb", ".lua")
OPTIONS_WITH_A_VALUE = ("-W", "-X", "-o", "--check-hash-based-pycs")  # of Python and of shells
INLINE_CODE_OPTION = re.compile(r"-[a-zA-Z]*c")
MODULE_OPTION = re.compile(r"-[a-zA-Z]*m")


class ScriptLocation(NamedTuple):
    """The script that a command runs."""

    word_index: int | None  # of the word that names its file. A module has no such word
    path: str | None


NO_SCRIPT = ScriptLocation(word_index=None, path=None)


def search_path() -> str:
    """Return the PATH for a script. This interpreter's own tools come first, as in an activated environment."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def program_index(words: Sequence[str]) -> int:
    """Return the index of a command's program, which may follow `env NAME=VALUE`.

    If `env` has options, it counts as the program itself.
    """
    if os.path.basename(words[0]) != "env":
        return 0
    for index, word in enumerate(words[1:], start=1):
        if "=" not in word:
            return 0 if word.startswith("-") else index
    return 0


def find_script(words: Sequence[str], folder: str, locator: Locator, installs_packages: bool) -> ScriptLocation:
    """Return the script that a command runs from `folder`. Raise MissingPath if it, or the program, is not there.

    Only a word that is run can be the script, since any other file in the command may be an output.
    `installs_packages` says that the workers will have packages that this machine may lack.
    """
    return _ScriptSearch(words, folder, locator, installs_packages).from_program(program_index(words))


class _ScriptSearch:
    """Follows one command from its program, through launchers and interpreters, to its script."""

    def __init__(self, words: Sequence[str], folder: str, locator: Locator, installs_packages: bool) -> None:
        self._words = words
        self._folder = folder
        self._locator = locator
        self._missing_tool_level = Level.WARNING if installs_packages else Level.BLOCKER

    def from_program(self, index: int) -> ScriptLocation:
        """Return the script, given the index of the command's program, which may be the script itself.

        Return NO_SCRIPT if the command runs none. Raise MissingPath if the program or the script does not exist.
        """
        word = self._words[index]
        name = os.path.basename(word)
        is_interpreter = bool(PYTHON.fullmatch(name)) or name in SHELLS
        if "/" in word:
            program = self._require_file(index)
            is_installed_tool = os.path.dirname(self._path(index)) in search_path().split(os.pathsep)
            if not is_interpreter and name not in LAUNCHERS and not is_installed_tool:
                return program
        elif word and word not in ("python", "python3") and not shutil.which(word, path=search_path()):
            if word.endswith(SCRIPT_SUFFIXES) or os.path.isfile(self._path(index)):
                return self._require_file(index)
            raise MissingPath(f"runs {word}, but no such program is on the PATH", self._missing_tool_level)

        following = index + 1
        if name in LAUNCHERS:
            return self._after_launcher(following)
        if is_interpreter:
            return self._after_interpreter(following, is_shell=name in SHELLS)
        # Any other tool counts as running a script only if one is its first argument.
        if following < len(self._words) and self._words[following].endswith(SCRIPT_SUFFIXES):
            if os.path.isfile(self._path(following)):
                return self._require_file(following)
        return NO_SCRIPT

    def _after_interpreter(self, start: int, is_shell: bool) -> ScriptLocation:
        """Return the script among the arguments of Python or of a shell, which begin at `start`."""
        index = start
        while index < len(self._words):
            word = self._words[index]
            if not word.startswith("-"):
                return self._require_file(index)
            if INLINE_CODE_OPTION.fullmatch(word):
                return NO_SCRIPT
            if not is_shell and MODULE_OPTION.fullmatch(word) and index + 1 < len(self._words):
                return self._from_module(index + 1)
            index += 2 if word in OPTIONS_WITH_A_VALUE else 1
        return NO_SCRIPT

    def _after_launcher(self, start: int) -> ScriptLocation:
        """Return the script among the arguments of a launcher such as torchrun, which begin at `start`."""
        for index in range(start, len(self._words)):
            word = self._words[index]
            if PYTHON.fullmatch(word) or word in SHELLS:
                return self._after_interpreter(index + 1, is_shell=word in SHELLS)
            if word in ("-m", "--module") and index + 1 < len(self._words):
                return self._from_module(index + 1)
            if word.endswith(SCRIPT_SUFFIXES) and not word.startswith("-"):
                return self._require_file(index)
        return NO_SCRIPT

    def _from_module(self, index: int) -> ScriptLocation:
        """Return the script of a command with `-m`, given the index of the module's name.

        A module of the user's is itself the script. An installed one is not, but if it is a launcher such as
        `torch.distributed.run`, the script is looked for in its arguments. Raise MissingPath if the module cannot be
        found, unless the program is given by its path.
        """
        module = self._words[index]
        path = self._module_file(module)
        if path:
            is_installed = "-packages/" in path or path.startswith(os.path.dirname(os.__file__))
            if not is_installed:
                return ScriptLocation(word_index=None, path=path)
        else:
            # A program that is named by its path may be another environment's Python, which has the module.
            program = self._words[program_index(self._words)]
            if os.path.basename(program) == program:
                reason = f"runs the module {module}, but it cannot be found from {self._folder}"
                raise MissingPath(reason, self._missing_tool_level)
        return self._after_launcher(index + 1) if module.startswith(LAUNCHER_MODULES) else NO_SCRIPT

    def _module_file(self, module: str) -> str | None:
        """Return the file that `python -m` would run for a module, looking in the command's folder first."""
        stem = os.path.join(self._folder, *module.split("."))
        for path in (f"{stem}/__main__.py", f"{stem}.py"):
            if os.path.isfile(path):
                return path
        return self._locator.module("command", f"{module}.__main__") or self._locator.module("command", module)

    def _require_file(self, index: int) -> ScriptLocation:
        """Return the script that a word names, which for a folder is its `__main__.py`. Raise if nothing is there."""
        word = self._words[index]
        path = self._path(index)
        if not self._locator.existing("command", path):
            where = "" if os.path.isabs(word) else f" in {self._folder}"
            raise MissingPath(f"runs {word}, but there is no such file{where}", Level.BLOCKER)
        if os.path.isdir(path):
            return ScriptLocation(
                word_index=None, path=self._locator.existing("command", os.path.join(path, "__main__.py"))
            )
        return ScriptLocation(word_index=index, path=path)

    def _path(self, index: int) -> str:
        """Return a word of the command as a path from the command's folder."""
        return os.path.normpath(os.path.join(self._folder, os.path.expanduser(self._words[index])))
