import os
import shlex
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from orchestrator.core import paths
from orchestrator.core.config import FreeMap, Section, Text, Texts, key, section
from orchestrator.core.findings import Finding, Level
from orchestrator.core.paths import Locator, MissingPath
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.values import as_text, digest
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import config as sources
from orchestrator.recipes.script import arguments as passing
from orchestrator.recipes.script import commands, patterns

SHELL_WORDS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}


class Arguments(Section):
    style: passing.Style = key("equals", "How the params reach the script. `arguments: STYLE` is short for this.")
    flags: bool = key(False, "`equals`, `space`: give true as a bare `--key`, and leave false out.")
    booleans: Literal["json", "python"] = key("json", "`equals`, `space`, `env`: spell them `true`, or `True`.")
    nulls: bool = key(False, "Pass a null param too, as `null`, or with Python's booleans as `None`.")
    groups: Texts = key([], "Params that are passed as one mapping, not as a dotted name for each of their keys.")

    @model_validator(mode="before")
    @classmethod
    def _short(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"style": value}


class Metrics(sources.Metrics):
    patterns: Texts = key([], "Regular expressions for printed lines. Their named groups are metrics.")


class Config(RecipeConfig):
    command: Texts = key(..., "The program and its arguments, run with no shell. The params follow, or go at {params}.")
    params: FreeMap = key({}, "What the script is given. Axes are `params.NAME`.")
    arguments: Arguments = section(Arguments)
    metrics: Metrics = section(Metrics)
    resume: Texts = key([], "Arguments that are added only when a trial continues from a checkpoint.")
    script: Text | None = key(None, "The file whose content counts in a trial's id. By default found in `command`.")
    code: Texts = key([], "Globs of further files whose content counts in a trial's id.")
    folder: Text | None = key(None, "Where the command runs. By default the folder of the file that holds `command`.")
    torchrun: bool = key(False, "Set torchrun's variables for a single worker too. Several workers always get them.")
    wandb: bool = key(False, "Spell values as the W&B agent does, and answer `import wandb` with an offline stand-in.")

    @property
    def spelling(self) -> passing.Spelling:
        given, for_hydra = self.arguments, "hydra" in str(passing.styles(self.command, self.arguments.style))
        return passing.Spelling(
            given.flags, given.booleans == "python", given.nulls, self.wandb, self.wandb or for_hydra
        )

    def outputs(self) -> Iterator[tuple[str, str]]:
        return placeholders.fixed_outputs(self.params, self.command)

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        if not self.command or not self.command[0]:
            yield Finding("command", "command must start with a program, such as [python, train.py].")
        styles = passing.styles(self.command, self.arguments.style)
        for style in sorted(styles - set(passing.STYLES)):
            yield Finding("command", f"command: {style} is not a style. There are {', '.join(passing.STYLES)}.")
        if self.arguments.flags and styles.isdisjoint(("equals", "space")):
            yield Finding("arguments", "arguments.flags works only with the styles equals and space.")
        for pattern in self.metrics.patterns:
            if mistake := patterns.mistake(pattern):
                yield Finding("metrics.patterns", f"metrics.patterns: {pattern[:200]} {mistake}.")
        if self.metrics.patterns and self.metrics.sources is not None and "output" not in self.metrics.sources:
            yield Finding("metrics.patterns", "metrics.patterns reads printed lines, so metrics.from needs `output`.")
        values = passing.named(self.params, self.arguments.groups, self.spelling)
        if "env" in styles:
            yield from (Finding(f"params.{name}", f"params.{name} {why}") for name, why in passing.clashes(values))
        given = {"command": self.command, "resume": self.resume} | {f"params.{x}": [y] for x, y in values.items()}
        for name, value in given.items():
            if any(isinstance(item, str) and "\0" in item for item in value):
                yield Finding(name, f"{name} holds a NUL character, which no program can be given.")


def resolve_command(values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
    """Split the command into words, and resolve its folder and its script, in place."""
    try:
        if words := _words(values.get("command")):
            values["command"] = words
            yield from _enter_folder(values, locator)
            _find_script(values, locator)
    except MissingPath as error:
        yield Finding("command", str(error), error.level)


def resolve_script(key: str, value: Any, locator: Locator) -> Any:
    if isinstance(value, str) and not locator.existing(key, value):
        raise MissingPath("does not exist", Level.BLOCKER)
    return paths.data_file(key, value, locator)


def _words(command: Any) -> list[str] | None:
    """None for what validation will refuse."""
    if not isinstance(command, str):
        words = [as_text(item) for item in command] if isinstance(command, list) else []
        return words if all(isinstance(word, str) and "\0" not in word for word in words) else None
    try:
        words = shlex.split(command)
    except ValueError:
        raise MissingPath("has a quote that is never closed. Write it as a list, such as [python, train.py]") from None
    if found := SHELL_WORDS.intersection(words):
        raise MissingPath(
            f"holds {min(found)}, but no shell reads it. Put the steps in a script, and run [bash, run.sh]"
        )
    return None if "\0" in command else words


def _enter_folder(values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
    written = as_text(values.get("folder", "."))
    if isinstance(written, str):
        start = locator.folder("folder" if "folder" in values else "command")
        values["folder"] = os.path.normpath(start / os.path.expanduser(written))
        locator.identify("folder", "." if os.path.isabs(written) else os.path.normpath(written))
        if not os.path.isdir(values["folder"]):
            yield Finding("folder", "is not a folder", Level.BLOCKER)


def _find_script(values: dict[str, Any], locator: Locator) -> None:
    """The script counts in the id by its content, and the rest of the command as it is written."""
    words, folder = values["command"], str(values["folder"])
    at, location = commands.find_script(words, folder, locator, installs=bool(values.get("resources.packages")))
    if location and not values.get("script"):
        values["script"] = location
        locator.count("script", location)
    if at is not None and location == values["script"]:
        values["command"] = [*words[:at], location, *words[at + 1 :]]
        words = [*words[:at], None, *words[at + 1 :]]
    locator.identify("command", digest(words, 32))
