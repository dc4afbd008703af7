"""Reads a Hydra config and its overrides into what the multirun would do: its fixed values, axes and sampler."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import is_number
from orchestrator.importers.hydra.app import App
from orchestrator.importers.hydra.configs import ComposedConfig
from orchestrator.importers.hydra.overrides import Override, numeric_axis, parse_override
from orchestrator.recipes.script.arguments import spell_for_hydra
from orchestrator.spec import reading
from orchestrator.spec.nodes import Origin

# Our sampler for each of Optuna's. "grid" is none of ours, and stands for plain grid axes.
SAMPLERS = {
    "tpe": "tpe",
    "motpe": "tpe",
    "random": "random",
    "cmaes": "cmaes",
    "nsgaii": "nsga2",
    "gp": "gp",
    "qmc": "sobol",
    "grid": "grid",
}
# These keys set up the multirun itself. A sweep does that job, so they are not passed on to the app.
MULTIRUN_KEY = re.compile(r"hydra[./](sweeper|launcher|sweep|mode)\b|hydra\.run\.dir")


@dataclass
class Multirun:
    """What a Hydra multirun would run."""

    file: Path  # the config that was named
    origin: Origin  # the start of that file
    app: App
    config: ComposedConfig
    sampler: str | None  # None for Hydra's basic sweeper
    arguments: list[str]  # what every trial's command line has after the script
    params: dict[str, Any]  # the fixed values, by Hydra's key
    space: dict[str, Any]  # the axes in our forms, by Hydra's key


class MultirunReader:
    """Reads one multirun, and goes on after a mistake so that all mistakes are found."""

    def __init__(self, file: Path, app: App) -> None:
        self._file = file
        self._origin = Origin(source=reading.display(file), line=1, folder=file.parent)
        self._app = app
        self._arguments: list[str] = []
        self._problems: list[Problem] = []

    def read(self, texts: Sequence[str]) -> Multirun:
        """Return the multirun for these overrides. Raises one SpecError with every mistake."""
        command_line: list[Override] = []
        for number, text in enumerate(texts, start=1):
            command_line += self._parse(text, Origin(source=reading.OVERRIDE_SOURCE, line=number, folder=Path.cwd()))
        config, command_line = self._read_primary_config(command_line)
        from_selected_configs, command_line = self._read_selected_configs(config, command_line)
        # For each key the last of these counts.
        overrides = [*from_selected_configs, *self._sweeper_params(config), *command_line]
        by_name = {override.name: override for override in overrides if not MULTIRUN_KEY.match(override.name)}

        multirun = Multirun(
            file=self._file,
            origin=self._origin,
            app=self._app,
            config=config,
            sampler=self._sampler(config),
            arguments=self._arguments,
            params={},
            space=self._legacy_search_space(config),
        )
        for override in by_name.values():
            try:
                _apply(override, multirun)
            except SpecError as error:
                self._problems += error.problems
        if not multirun.space and not self._problems:
            self._add_problem(
                "nothing is swept. Give overrides such as `lr=0.1,0.01`, or a config with hydra.sweeper.params."
            )
        if self._problems:
            raise SpecError(self._problems)
        return multirun

    def _add_problem(self, message: str) -> None:
        """Record a mistake at the start of the named file. `read` raises it later, together with the others."""
        self._problems.append(self._origin.problem(message))

    def _parse(self, text: str, origin: Origin) -> list[Override]:
        """Return a list with the override that a text writes, or note its mistake and return an empty list."""
        try:
            return [parse_override(text, origin)]
        except SpecError as error:
            self._problems += error.problems
            return []

    def _read_primary_config(self, command_line: list[Override]) -> tuple[ComposedConfig, list[Override]]:
        """Return the config that the app starts from, and the command line.

        If the named file is an option of a config group, the app starts from its default config, and the command line
        gains an override that selects the named file. Otherwise the app starts from the named file, and unless that is
        its default config, `--config-name` is added to every trial's arguments.
        """
        app = self._app
        chosen_options = {
            override.name: override.value
            for override in command_line
            if not override.is_sweep and not override.is_deletion
        }
        primary = self._file
        default_config = app.option_file(".", app.name)  # "." is the top of the folder of configs
        is_in_group_folder = self._file.parent != app.root
        if default_config and is_in_group_folder:
            primary = default_config
            group = self._file.parent.relative_to(app.root).as_posix()
            chosen_options[group] = self._file.stem
            prefix = "" if _lists_group(default_config, group) else "+"
            selection = self._parse(f"{prefix}{group}={spell_for_hydra(self._file.stem)}", self._origin)
            command_line = selection + command_line
            reading.read_file(self._file)  # this raises if the file is missing, which composing would overlook
        elif self._file.stem != app.name:
            self._arguments.append(f"--config-name={self._file.stem}")
        config = ComposedConfig(app, chosen_options)
        config.read(primary)
        return config, command_line

    def _read_selected_configs(
        self, config: ComposedConfig, command_line: list[Override]
    ) -> tuple[list[Override], list[Override]]:
        """Add to the config what the command line selects, and what it sets for the multirun itself.

        An override that selects a sweeper's config, such as `hparams_search=optuna`, is not passed on, because every
        trial would then need the sweeper's plug-in. A `++key=value` for each of the app's keys in it takes its place.

        Returns:
            Those `++key=value` overrides, and the command line without the overrides that they replace.
        """
        replacements: list[Override] = []
        remaining: list[Override] = []
        for override in command_line:
            file = None if override.is_sweep else self._app.option_file(override.name, override.value)
            if file:
                config.read(file)
            if file and _is_sweeper_config(file):
                replacements += self._overrides_in_place_of(file)
            else:
                remaining.append(override)
        # These come after all configs are read, so that `hydra.sweeper.n_trials=5` beats them wherever it is written.
        for override in remaining:
            if MULTIRUN_KEY.match(override.name) and not override.is_sweep:
                config.values[override.name] = reading.from_python(override.value, override.origin)
        return replacements, remaining

    def _overrides_in_place_of(self, sweeper_config: Path) -> list[Override]:
        """Return a `++key=value` override for each of the app's own keys that a sweeper's config sets.

        Trials get these instead of selecting that config, for which they would need the sweeper's plug-in.
        """
        config = ComposedConfig(self._app, chosen_options={})
        config.read(sweeper_config)
        overrides: list[Override] = []
        for key, node in config.values.items():
            if not MULTIRUN_KEY.match(key):
                overrides += self._parse(f"++{key}={spell_for_hydra(node.data())}", node.origin)
        return overrides

    def _sweeper_params(self, config: ComposedConfig) -> list[Override]:
        """Return the overrides that are written under `hydra.sweeper.params`."""
        overrides: list[Override] = []
        for key, node in config.section("hydra.sweeper.params").items():
            value = str(node.value) if isinstance(node.value, str) else spell_for_hydra(node.data())
            overrides += self._parse(f"{key}={value}", node.origin)
        return overrides

    def _sampler(self, config: ComposedConfig) -> str | None:
        """Return our name for the Optuna sweeper's sampler, or None for Hydra's basic sweeper.

        An unsupported sweeper or sampler is recorded as a mistake, and also gives None.
        """
        # A key with slashes holds the option chosen from a group, such as `optuna`. A `_target_` holds a class's path.
        sweeper = str(config.get("hydra/sweeper") or config.get("hydra.sweeper._target_") or "basic").lower()
        if "optuna" not in sweeper:
            if "basic" not in sweeper:
                self._add_problem(f"the sweeper is {sweeper}. Only basic and optuna are read.")
            return None
        if config.get("hydra.sweeper.custom_search_space"):
            origin = config.values["hydra.sweeper.custom_search_space"].origin
            message = "custom_search_space is code. Remove it, and add its axes to the spec."
            self._problems.append(origin.problem(message))
        written = str(config.get("hydra.sweeper.sampler._target_") or config.get("hydra/sweeper/sampler") or "tpe")
        name = written.rpartition(".")[2].lower().removesuffix("sampler")  # optuna.samplers.TPESampler gives tpe
        if name not in SAMPLERS:
            self._add_problem(f"the sampler {written} is not one of {', '.join(SAMPLERS)}.")
        return SAMPLERS.get(name)

    def _legacy_search_space(self, config: ComposedConfig) -> dict[str, Any]:
        """Return the axes under `hydra.sweeper.search_space`, which `params` replaces from Hydra 1.2 on."""
        if config.section("hydra.sweeper.params"):
            return {}
        space: dict[str, Any] = {}
        for key, node in config.section("hydra.sweeper.search_space").items():
            axis = _legacy_axis(node.data())
            if axis:
                space[key] = axis
            else:
                message = f"{key} needs a `type` with `choices`, or `low` and `high`."
                self._problems.append(node.origin.problem(message))
        return space


def _apply(override: Override, multirun: Multirun) -> None:
    """Add an override to a multirun: as an axis, as a fixed value, or as a plain argument if it can be neither."""
    multirun.space.pop(override.name, None)  # it replaces any axis from the legacy `search_space`
    if override.is_sweep:
        if multirun.sampler in (None, "grid"):
            multirun.space[override.key] = override.as_grid(multirun.app)
        else:
            multirun.space[override.key] = override.as_searched_axis(multirun.app)
    elif override.is_deletion or isinstance(override.value, dict):
        multirun.arguments.append(override.text)
    else:
        multirun.params[override.key] = override.value


def _legacy_axis(entry: Any) -> dict[str, Any] | None:
    """Return our axis for an entry of `hydra.sweeper.search_space`, or None if it is malformed."""
    match entry:
        case {"type": "categorical", "choices": [*choices]} if choices:
            return {"choice": choices}
        case {"type": "int" | "float" as kind, "low": low, "high": high, **options}:
            if is_number(low) and is_number(high):
                step: Any = options["step"] if is_number(options.get("step")) else None
                return numeric_axis(low, high, whole=kind == "int", log=bool(options.get("log")), step=step)
    return None


def _lists_group(config: Path, group: str) -> bool:
    """Tell whether a config's defaults list has this group, so that an override selects from it without a +."""
    text, _ = reading.read_source(config)
    return bool(re.search(rf"(?m)^\s*- (optional )?{re.escape(group)}:", text))


def _is_sweeper_config(file: Path) -> bool:
    """Tell whether a config sets up a sweeper, and selects nothing but options of Hydra's own groups."""
    config = reading.read_file(file).data()
    hydra_section = config.get("hydra") if isinstance(config, dict) else None
    if not isinstance(hydra_section, dict) or "sweeper" not in hydra_section:
        return False
    return all("hydra/" in str(item) or item == "_self_" for item in config.get("defaults") or ())
