"""Resolves a trial's command, folder and script while its spec is loaded, and says what of them counts in its id.

A trial's id is a hash of its settings. The `Locator` is told what stands for a path in that hash, such as a file's
content, so that the id does not depend on where the project lies.
"""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from orchestrator.core import paths
from orchestrator.core.findings import Finding, Level
from orchestrator.core.paths import Locator, MissingPath
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.core.values import as_text, digest
from orchestrator.recipes.script import commands
from orchestrator.recipes.script.config import CONFIG_PLACEHOLDER
from orchestrator.recipes.script.config_files import config_file
from orchestrator.recipes.script.config_files.formats import BrokenFile

SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}
WORD_OR_ITS_VALUE = re.compile(r"[^=]+")
WORD_IN_A_SHELL_LINE = re.compile(r"""[^\s='";]+""")


def resolve_command(values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
    """Split the command into words, and make its folder and its script absolute. Yield what is wrong with them.

    `values` holds the trial's settings by dotted key, and is changed in place. `locator` is told what counts in the
    trial's id. A command that is missing, empty or of the wrong type is left alone, since validation reports it later.
    """
    try:
        words = _command_words(values.get("command"))
        if words:
            values["command"] = words
            yield from _resolve_folder(values, locator)
            _fit_command_to_config_file(values)
            _resolve_script_in_command(values, locator)
    except MissingPath as error:
        yield Finding(key="command", message=str(error), level=error.level)


def resolve_script(key: str, value: Any, locator: Locator) -> Any:
    """Resolve the key `script`. If its file is missing, the sweep can be planned but not run."""
    if isinstance(value, str) and not locator.existing(key, value):
        raise MissingPath("does not exist", Level.BLOCKER)
    return paths.data_file(key, value, locator)


def resolve_config_file(key: str, value: Any, locator: Locator) -> Any:
    """Resolve the key `config`, and read its file once for the whole run. Raises MissingPath if it is of no use."""
    name = as_text(value)
    if not isinstance(name, str):
        return value
    if "://" in name:
        raise MissingPath("is an address. Name a local file")
    path = locator.require(key, name)
    if config_file.suffix_of(path) not in config_file.FORMAT_BY_SUFFIX:
        raise MissingPath(f"must be a file that ends in one of {', '.join(config_file.FORMAT_BY_SUFFIX)}")
    if os.path.exists(path) and not os.path.isfile(path):
        raise MissingPath("is not a file")
    try:
        config_file.parse(path, locator.hold(key, path, config_file.MAX_BYTES + 1))
    except BrokenFile as error:
        locator.identify(key, "broken")  # in place of its content, which later checks would try to read
        raise MissingPath(f"cannot be read. {os.path.basename(path)}:{error.line}: {error}") from None
    return path


def _fit_command_to_config_file(values: dict[str, Any]) -> None:
    """With `config`, pass no params unless the spec asks for that, and have the command name the trial's copy.

    A command that names the file itself, as it does outside a sweep, would run every trial on the same values.
    """
    path = values.get(CONFIG_KEY)
    if not isinstance(path, str):
        return
    words = values["command"]
    if "{params}" not in words and not isinstance(values.get("arguments"), str):
        values.setdefault("arguments.style", "none")

    def placeholder_or_same(match: re.Match[str]) -> str:
        named_path = os.path.normpath(os.path.join(str(values["folder"]), os.path.expanduser(match[0])))
        return CONFIG_PLACEHOLDER if named_path == path else match[0]

    for possible_path in (WORD_OR_ITS_VALUE, WORD_IN_A_SHELL_LINE):
        words[:] = [possible_path.sub(placeholder_or_same, word) for word in words]


def _command_words(command: Any) -> list[str] | None:
    """Return the words of a command that is a list or one string, or None for one that validation will refuse."""
    if isinstance(command, str):
        words = _split_without_shell(command)
    elif isinstance(command, list):
        words = [as_text(item) for item in command]
    else:
        return None
    are_valid = all(isinstance(word, str) and "\0" not in word for word in words)
    return words if are_valid else None


def _split_without_shell(command: str) -> list[str]:
    """Split a command as a shell would. Raise MissingPath if it has an open quote, or needs a real shell."""
    try:
        words = shlex.split(command)
    except ValueError:
        raise MissingPath("has a quote that is never closed. Write it as a list, such as [python, train.py]") from None
    operators = SHELL_OPERATORS.intersection(words)
    if operators:
        raise MissingPath(
            f"holds {min(operators)}, but no shell reads it. Put the steps in a script, and run [bash, run.sh]"
        )
    return words


def _resolve_folder(values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
    """Make `folder` absolute, in place. It counts in the id only as a relative path, so that a project can be moved."""
    written = as_text(values.get("folder", "."))
    if not isinstance(written, str):
        return
    spec_folder = locator.folder("folder" if "folder" in values else "command")
    values["folder"] = os.path.normpath(spec_folder / os.path.expanduser(written))
    locator.identify("folder", "." if os.path.isabs(written) else os.path.normpath(written))
    if not os.path.isdir(values["folder"]):
        yield Finding(key="folder", message="is not a folder", level=Level.BLOCKER)


def _resolve_script_in_command(values: dict[str, Any], locator: Locator) -> None:
    """Find the command's script, make its path absolute, and set `script` to it unless that is given.

    The script counts in the trial's id by its content, and the rest of the command as it is written.
    """
    words = values["command"]
    installs_packages = bool(values.get("resources.packages"))
    script = commands.find_script(words, str(values["folder"]), locator, installs_packages)
    if script.path and not values.get("script"):
        values["script"] = script.path
        locator.count("script", script.path)
    words_in_id = list(words)
    if script.word_index is not None and script.path == values["script"]:
        words[script.word_index] = script.path
        words_in_id[script.word_index] = None
    locator.identify("command", digest(words_in_id, 32))
