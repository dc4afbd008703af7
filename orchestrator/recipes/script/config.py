"""Defines the keys of the recipe `script`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from orchestrator.core.config import FreeMap, Section, Text, Texts, key, section
from orchestrator.core.findings import Finding
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import config as capture_config
from orchestrator.recipes.script.arguments import STYLES, Spelling, Style, named, styles_used, variable_clashes
from orchestrator.recipes.script.patterns import find_mistake

CONFIG_PLACEHOLDER = "{trial.config}"


class Arguments(Section):
    """How the params are passed to the script."""

    style: Style = key("equals", "`arguments: STYLE` is short for this. With `config` the default is `none`.")
    flags: bool = key(False, "`equals`, `space`: give true as a bare `--key`, and leave false out.")
    booleans: Literal["json", "python"] = key("json", "`equals`, `space`, `env`: spell them `true`, or `True`.")
    nulls: bool = key(False, "Pass a null param too, as `null`, or with Python's booleans as `None`.")
    groups: Texts = key([], "Params that are passed as one mapping, not as a dotted name for each of their keys.")
    dotted: bool = key(False, "With `wandb`: `wandb.config` has nested params under dotted names, and not as mappings.")

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_style(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"style": value}


class Metrics(capture_config.Metrics):
    """The sources of a script's metrics, which include its printed lines."""

    patterns: Texts = key([], "Regular expressions for printed lines. Their named groups are metrics.")


class Config(RecipeConfig):
    """The keys of a trial that runs a command."""

    command: Texts = key(..., "The program and its arguments, run with no shell. The params follow, or go at {params}.")
    params: FreeMap = key({}, "What the script is given. Axes are `params.NAME`.")
    config: Text | None = key(
        None, "A YAML, TOML or JSON file that the params are laid over. The copy follows, or goes at {trial.config}."
    )
    arguments: Arguments = section(Arguments)
    metrics: Metrics = section(Metrics)
    resume: Texts = key([], "Arguments that are added only when a trial continues from a checkpoint.")
    script: Text | None = key(None, "The file whose content counts in a trial's id. By default found in `command`.")
    code: Texts = key([], "Globs of further files whose content counts in a trial's id.")
    folder: Text | None = key(None, "Where the command runs. By default the folder of the file that holds `command`.")
    torchrun: bool = key(False, "Set torchrun's variables for a single worker too. Several workers always get them.")
    wandb: bool = key(False, "Spell values as the W&B agent does, and answer `import wandb` with an offline stand-in.")

    @property
    def styles(self) -> set[str]:
        """The argument styles in which the params are passed."""
        return styles_used(self.command, self.arguments.style)

    @property
    def places_config(self) -> bool:
        """Whether the command, or a param that is passed, says where the path of the trial's config file goes."""
        passed_params = {} if self.styles == {"none"} else self.params
        return CONFIG_PLACEHOLDER in repr([self.command, passed_params])

    @property
    def spelling(self) -> Spelling:
        """How the params' names and values are written out."""
        uses_hydra = any("hydra" in style for style in self.styles)
        return Spelling(
            flags=self.arguments.flags,
            python_constants=self.arguments.booleans == "python",
            nulls=self.arguments.nulls,
            wandb=self.wandb,
            restores_dots=self.wandb or uses_hydra,
        )

    def outputs(self) -> Iterator[tuple[str, str]]:
        return placeholders.fixed_outputs(self.params, self.command)

    def command_line_keys(self) -> list[str]:
        params_are_arguments = not self.styles <= {"json_file", "env", "none"}
        return ["command", "resume", "params"] if params_are_arguments else ["command", "resume"]

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        yield from self._check_command()
        yield from self._check_patterns()
        yield from self._check_values()

    def _check_command(self) -> Iterator[Finding]:
        """Yield a finding for a command without a program, and for each style that is unknown or does not fit."""
        if not self.command or not self.command[0]:
            yield Finding(key="command", message="command must start with a program, such as [python, train.py].")
        for style in sorted(self.styles - set(STYLES)):
            yield Finding(key="command", message=f"command: {style} is not a style. There are {', '.join(STYLES)}.")
        if not self.config and any(CONFIG_PLACEHOLDER in word for word in self.command):
            message = f"command holds {CONFIG_PLACEHOLDER}, but there is no `config`. Name the program's file there."
            yield Finding(key="command", message=message)
        if self.arguments.flags and self.styles.isdisjoint(("equals", "space")):
            yield Finding(key="arguments", message="arguments.flags works only with the styles equals and space.")

    def _check_patterns(self) -> Iterator[Finding]:
        """Yield a finding for each pattern that cannot give a metric."""
        for pattern in self.metrics.patterns:
            mistake = find_mistake(pattern)
            if mistake:
                yield Finding(key="metrics.patterns", message=f"metrics.patterns: {pattern[:200]} {mistake}.")
        reads_output = self.metrics.sources is None or "output" in self.metrics.sources
        if self.metrics.patterns and not reads_output:
            yield Finding(
                key="metrics.patterns", message="metrics.patterns reads printed lines, so metrics.from needs `output`."
            )

    def _check_values(self) -> Iterator[Finding]:
        """Yield a finding for each word or param that cannot be passed to a program."""
        values = named(self.params, self.arguments.groups, self.spelling)
        if "env" in self.styles:
            for name, reason in variable_clashes(values):
                yield Finding(key=f"params.{name}", message=f"params.{name} {reason}")
        words_by_key = {"command": self.command, "resume": self.resume}
        words_by_key |= {f"params.{name}": [value] for name, value in values.items()}
        for dotted_key, words in words_by_key.items():
            if any(isinstance(word, str) and "\0" in word for word in words):
                message = f"{dotted_key} holds a NUL character, which no program can be given."
                yield Finding(key=dotted_key, message=message)
