"""Finds the paths and variables that a trial's command, params and shell script name.

Native code and shells raise no audit events, so what they may open is known only from these names.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.core.values import flatten
from orchestrator.trial import audit
from orchestrator.trial.dependencies import contents, relevance
from orchestrator.trial.overlay import on_disk
from orchestrator.trial.reads import Access

# An option with such a name holds what the program writes, unless Python is seen to read from it.
OUTPUT_OPTION = re.compile(
    r"(.*[._-])?(out|output|save|log|logging|cache|work|run|result|tmp|temp)s?([._-]?(dir|folder|path|file))?",
    re.IGNORECASE,
)
OBJECT = "object"  # the kind of the event for an s3:// address
S3_ADDRESS = re.compile(r"s3://[a-z0-9][a-z0-9.-]+/[^\s{}*$]+")
SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
SHELL_EXPANSION = re.compile(r"\$(\{[^}]*\}|\w+)")
SHELL_COMMENT = re.compile(r"(^|\s)#.*")
SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")


def accesses_in_config(config: Mapping[str, Any], folder: str) -> Iterator[Access]:
    """Yield an event for each path and variable that is named, as if an auditor had seen it given to native code.

    `config` is that of a script or a function, and `folder` its working folder.
    """
    command = config.get("command", [])
    yield from script_accesses(config.get("script") or "", folder)
    for name, value in flatten(config.get("params", {})).items():
        if not OUTPUT_OPTION.fullmatch(name):
            for text in _texts_in(value):
                for word in {text, *text.split(",")}:
                    yield from path_accesses(word, folder)
    for previous, word in zip(["", *command], command, strict=False):
        if not OUTPUT_OPTION.fullmatch(_option_name(word, previous)):
            yield from path_accesses(word, folder)
            yield from _shell_accesses(word, folder)


def _option_name(word: str, previous: str) -> str:
    """Return the name of the option whose value a command's word holds, or "" for a positional argument."""
    if "=" in word:
        return word.partition("=")[0].lstrip("-+")
    return previous.lstrip("-") if previous.startswith("-") else ""


def script_accesses(path: str, folder: str) -> Iterator[Access]:
    """Yield the events for the files and variables that a shell script spells out. Other files give none."""
    if not path.endswith(SHELL_SUFFIXES):
        return
    text = SHELL_COMMENT.sub("", (on_disk(path) or b"").decode(errors="replace"))
    folders = [folder, os.path.dirname(path)]
    for access in _shell_accesses(text, folder):
        if access.detail != audit.FOLDER:
            yield access
        elif access.subject.strip("/."):  # the script may only change into a folder, or find other files from there
            folders.append(os.path.normpath(access.subject))
    folders += [os.environ[name] for name in SHELL_VARIABLE.findall(text) if os.path.isdir(os.environ.get(name, ""))]
    for word, is_output in audit.shell_words(text):
        if not is_output:
            yield from _possible_files(word, dict.fromkeys(folders))


def _possible_files(word: str, folders: Iterable[str]) -> Iterator[Access]:
    """Yield an event for each file that a shell's word may stand for, from any of some folders.

    A variable at the word's start is taken for one of those folders, and any other for a wildcard.
    """
    pattern = re.sub(r"^\*?/", "", SHELL_EXPANSION.sub("*", word))
    if "." not in os.path.basename(pattern).strip("."):  # without a suffix, it would match too much
        return
    for folder in folders:
        for name in glob.glob(pattern, root_dir=folder):
            path = os.path.normpath(os.path.join(folder, name))
            if os.path.isfile(path) and not relevance.is_log(path):
                yield Access(kind=audit.OPENED, subject=path, detail=contents.present_stamp(path))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _shell_accesses(text: str, folder: str) -> Iterator[Access]:
    for name in SHELL_VARIABLE.findall(text):
        yield Access(kind=audit.ASKED, subject=name, detail="")
    for word, is_output in audit.shell_words(text):
        if is_output:
            yield Access(kind=audit.OUTPUT, subject=_event_path(word, folder), detail="")
        else:
            yield from path_accesses(word, folder)


def path_accesses(word: str, folder: str) -> Iterator[Access]:
    """Yield the events for a word that may be the path of a file or a folder, a glob or an s3:// address."""
    if S3_ADDRESS.fullmatch(word):
        yield Access(kind=OBJECT, subject=word.rstrip("/"), detail="")
    could_be_a_path = 0 < len(word) <= audit.MAX_PATH_LENGTH and not re.search(r"[\0\n]|://|\{trial\.", word)
    if not could_be_a_path:
        return
    path = _event_path(word, folder)
    if os.path.isfile(path):
        yield Access(kind=audit.OPENED, subject=path, detail=contents.present_stamp(path))
    elif os.path.isdir(path):
        yield Access(kind=audit.NAMED, subject=path, detail=audit.FOLDER)
    elif "*" in word and ("/" in word or "*." in word) and " " not in word:
        base_folder, pattern = audit.split_glob(word)
        base_path = _event_path(base_folder, folder)
        matches = glob.glob(pattern, root_dir=base_path, recursive=True)
        if matches:
            yield Access(kind=audit.LISTED, subject=base_path, detail=pattern)
        for match in matches:
            if relevance.is_log(pattern) or not relevance.is_log(match):  # logs may be the data
                yield from path_accesses(os.path.join(base_folder, match), folder)
    elif not relevance.is_log(path):
        yield Access(kind=audit.NAMED, subject=path, detail="")


def _event_path(word: str, folder: str) -> str:
    path = os.path.normpath(os.path.expanduser(word))
    return path if os.path.isabs(path) else f"{folder}{audit.RELATIVE}{path}"
