"""Tells the program and the script in a command from its other words."""

import os
import re
import shutil
import sys
from collections.abc import Sequence

from orchestrator.core.findings import Level
from orchestrator.core.paths import Locator, MissingPath

PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
SHELLS = ("bash", "sh", "zsh", "dash")
LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "uv", "poetry", "pixi", "conda", "micromamba", "mpirun", "srun"}
LAUNCHERS |= {"Rscript", "julia", "node", "perl", "ruby", "lua", "xvfb-run", "time", "timeout", "nice", "taskset"}
SUFFIXES = (".py", ".sh", ".R", ".r", ".jl", ".js", ".mjs", ".pl", ".rb", ".lua")
TAKE_A_VALUE = ("-W", "-X", "-o", "--check-hash-based-pycs")

Found = tuple[int | None, str | None]


def search_path() -> str:
    """The tools that were installed with this interpreter come first, as in an activated environment."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def program_at(words: Sequence[str]) -> int:
    """The place of the program, which may follow `env NAME=VALUE`."""
    if os.path.basename(words[0]) != "env":
        return 0
    at = next((at for at, word in enumerate(words) if at and "=" not in word), 0)
    return 0 if words[at].startswith("-") else at


def find_script(words: Sequence[str], folder: str, locator: Locator, installs: bool) -> Found:
    """The place of the script among the words, and its file. A module has a file and no place.

    Only a word that is run can be the script: any other file in the command may be an output.
    `installs` says that the workers will have packages that this machine may lack.
    """
    return _Search(words, folder, locator, installs).from_program(program_at(words))


class _Search:
    def __init__(self, words: Sequence[str], folder: str, locator: Locator, installs: bool) -> None:
        self.words, self.folder, self.locator = words, folder, locator
        self.absent_tool = Level.WARNING if installs else Level.BLOCKER

    def path(self, at: int) -> str:
        return os.path.normpath(os.path.join(self.folder, os.path.expanduser(self.words[at])))

    def file(self, at: int) -> Found:
        if not self.locator.existing("command", self.path(at)):
            where = "" if os.path.isabs(self.words[at]) else f" in {self.folder}"
            raise MissingPath(f"runs {self.words[at]}, but there is no such file{where}", Level.BLOCKER)
        if os.path.isdir(self.path(at)):
            return None, self.locator.existing("command", os.path.join(self.path(at), "__main__.py"))
        return at, self.path(at)

    def from_program(self, at: int) -> Found:
        word, name = self.words[at], os.path.basename(self.words[at])
        runs_others = PYTHON.fullmatch(name) or name in SHELLS or name in LAUNCHERS
        if "/" in word:
            found = self.file(at)
            if not runs_others and os.path.dirname(self.path(at)) not in search_path().split(os.pathsep):
                return found
        elif word and word not in ("python", "python3") and not shutil.which(word, path=search_path()):
            if word.endswith(SUFFIXES) or os.path.isfile(self.path(at)):
                return self.file(at)
            raise MissingPath(f"runs {word}, but no such program is on the PATH", self.absent_tool)
        if runs_others:
            return self.launched(at + 1) if name in LAUNCHERS else self.interpreted(at + 1, name in SHELLS)
        follows = at + 1 < len(self.words) and self.words[at + 1].endswith(SUFFIXES)
        return self.file(at + 1) if follows and os.path.isfile(self.path(at + 1)) else (None, None)

    def interpreted(self, at: int, shell: bool) -> Found:
        while at < len(self.words) and self.words[at].startswith("-"):
            if re.fullmatch(r"-[a-zA-Z]*c", self.words[at]):
                return None, None
            if not shell and re.fullmatch(r"-[a-zA-Z]*m", self.words[at]) and at + 1 < len(self.words):
                return self.module(at + 1)
            at += 2 if self.words[at] in TAKE_A_VALUE else 1
        return self.file(at) if at < len(self.words) else (None, None)

    def launched(self, start: int) -> Found:
        for at in range(start, len(self.words)):
            word = self.words[at]
            if PYTHON.fullmatch(word) or word in SHELLS:
                return self.interpreted(at + 1, word in SHELLS)
            if word in ("-m", "--module") and at + 1 < len(self.words):
                return self.module(at + 1)
            if word.endswith(SUFFIXES) and not word.startswith("-"):
                return self.file(at)
        return None, None

    def module(self, at: int) -> Found:
        name = self.words[at]
        stem = os.path.join(self.folder, *name.split("."))
        file = next(filter(os.path.isfile, (f"{stem}/__main__.py", f"{stem}.py")), None)
        file = file or self.locator.module("command", f"{name}.__main__") or self.locator.module("command", name)
        if file and "-packages/" not in file and not file.startswith(os.path.dirname(os.__file__)):
            return None, file
        if not file and os.path.basename(self.words[program_at(self.words)]) == self.words[program_at(self.words)]:
            raise MissingPath(f"runs the module {name}, but it cannot be found from {self.folder}", self.absent_tool)
        launches = name.startswith(("torch.distributed.", "accelerate.", "deepspeed."))
        return self.launched(at + 1) if launches else (None, None)
