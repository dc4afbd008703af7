"""Reads a Hydra config and its overrides into what the multirun would do: its fixed values, axes and sweeper."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.importers.hydra.app import App
from orchestrator.importers.hydra.composing import ComposedConfig, Composer
from orchestrator.importers.hydra.overrides import Override, parse_override
from orchestrator.importers.hydra.sweeper import Sweeper, left_out_settings, read_sweeper
from orchestrator.recipes.script.arguments import spell_for_hydra
from orchestrator.spec import reading
from orchestrator.spec.nodes import Origin

# These keys set up the multirun itself. A sweep does that job, so they are not passed on to the app.
MULTIRUN_KEY = re.compile(r"hydra[./](sweeper|launcher|sweep|mode)\b|hydra\.run\.dir")
SEARCH_KEYS = ("hydra.sweeper.params", "hydra.sweeper.search_space", "hydra.sweeper.direction")
METRIC_KEY = "optimized_metric"  # by it, common project templates name the metric that the app returns


@dataclass(kw_only=True)
class Multirun:
    """What a Hydra multirun would run."""

    file: Path  # the config that was named
    origin: Origin  # the start of that file
    app: App
    config: ComposedConfig
    sweeper: Sweeper
    left_out: list[str]  # the sweeper's settings that a spec has nothing for
    assumed: list[str]  # the configs that are taken to be registered by the app's code
    files: set[Path]  # the configs that some trial reads
    optimized_metric: str | None
    arguments: list[str]  # what every trial's command line has after the script
    params: dict[str, Any]  # the fixed values, by Hydra's key
    space: dict[str, Any]  # the axes in our forms, by Hydra's key


class MultirunReader:
    """Reads one multirun, and goes on after a mistake in an override so that all of those are found."""

    def __init__(self, file: Path, app: App) -> None:
        self._file = file
        self._origin = Origin(source=reading.display(file), line=1, folder=file.parent)
        self._app = app
        self._problems: list[Problem] = []
        reading.read_source(file, kind="config")  # this raises if the file is missing or is no text
        # A file in a subfolder is an option of a config group, and the app starts from its default config.
        self._is_option = bool(app.name) and file.parent != app.root
        own_name = file.relative_to(app.root).as_posix().removesuffix(".yaml")
        self._config_name = str(app.name) if self._is_option else own_name
        self._composer = Composer(app, self._config_name, self._origin)

    def read(self, texts: Sequence[str]) -> Multirun:
        """Return the multirun for these overrides. Raises one SpecError with every mistake in them."""
        command_line: list[Override] = []
        for number, text in enumerate(texts, start=1):
            with self._collecting_problems():
                origin = Origin(source=reading.OVERRIDE_SOURCE, line=number, folder=Path.cwd())
                command_line.append(parse_override(text, origin))
        self._raise_problems()
        if self._is_option:
            command_line = self._selection_of_file(command_line) + command_line
        config = self._composer.compose(command_line)
        sweeper = read_sweeper(config)
        if not self._app.registers_configs:
            self._composer.compose(command_line, checks_keys=True)

        multirun = Multirun(
            file=self._file,
            origin=self._origin,
            app=self._app,
            config=config,
            sweeper=sweeper,
            left_out=left_out_settings(config, command_line),
            assumed=self._composer.assumed,
            files=set(config.files),
            optimized_metric=None,
            arguments=self._config_arguments() + self._needed_plugin_selections(command_line),
            params={},
            space=dict(sweeper.legacy_space),
        )
        # For each key the last of these counts.
        by_name = {override.name: override for override in (*sweeper.params, *command_line)}
        overrides = [override for override in by_name.values() if not MULTIRUN_KEY.match(override.name)]
        for override in overrides:
            with self._collecting_problems():
                self._apply(override, multirun, command_line)
        self._raise_problems()
        self._read_trials_configs(multirun, overrides, command_line)
        if not multirun.space:
            message = "nothing is swept. Give overrides such as `lr=0.1,0.01`, or a config with hydra.sweeper.params."
            raise SpecError(message, self._origin)
        return multirun

    @contextlib.contextmanager
    def _collecting_problems(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            self._problems += error.problems

    def _raise_problems(self) -> None:
        if self._problems:
            raise SpecError(self._problems)

    def _config_arguments(self) -> list[str]:
        """Return the options by which the app loads its primary config, where that is not its default."""
        app = self._app
        arguments = []
        if not app.knows_root and app.script:
            arguments.append(f"--config-path={os.path.relpath(app.root, app.script.parent)}")
        if self._config_name != app.name:
            arguments.append(f"--config-name={self._config_name}")
        return arguments

    def _selection_of_file(self, command_line: list[Override]) -> list[Override]:
        """Return the override that selects the named file from its group, or nothing if it is selected already."""
        with contextlib.suppress(SpecError):
            if self._file in self._composer.compose(command_line).files:
                return []
        # In `experiment/vision/small.yaml`, the group may be `experiment/vision` or `experiment`.
        parts = self._file.relative_to(self._app.root).with_suffix("").parts
        selections = [
            f"{'/'.join(parts[:length])}={spell_for_hydra('/'.join(parts[length:]))}"
            for length in range(len(parts) - 1, 0, -1)
        ]
        for text in selections:
            selection = parse_override(text, self._origin)
            try:
                self._composer.compose([selection, *command_line])
            except SpecError as error:
                is_group_unlisted = f"Could not override '{selection.group}'" in str(error)
                if is_group_unlisted:
                    continue
            return [selection]
        return [parse_override(f"+{selections[0]}", self._origin)]

    def _needed_plugin_selections(self, command_line: list[Override]) -> list[str]:
        """Return overrides such as `hydra/sweeper=optuna` if the configs set keys that only that plug-in has."""
        selections = [override for override in command_line if MULTIRUN_KEY.match(override.name)]
        try:
            self._composer.compose([override for override in command_line if override not in selections])
        except SpecError:
            return [override.text for override in selections if override.group in ("hydra/sweeper", "hydra/launcher")]
        return []

    def _apply(self, override: Override, multirun: Multirun, command_line: list[Override]) -> None:
        """Add an override to a multirun: as an axis, as a fixed value, or as a plain argument if it can be neither."""
        multirun.space.pop(override.name, None)  # it replaces any axis from the legacy `search_space`
        if override.is_sweep:
            options = self._composer.options(override.group, command_line)
            if multirun.sweeper.sampler in (None, "grid"):
                multirun.space[override.key] = override.as_grid(options)
            else:
                multirun.space[override.key] = override.as_searched_axis(options)
        elif override.is_deletion or isinstance(override.value, dict):
            multirun.arguments.append(override.text)
        else:
            multirun.params[override.key] = override.value

    def _read_trials_configs(self, multirun: Multirun, overrides: list[Override], command_line: list[Override]) -> None:
        """Compose a trial's config with each option of each swept group, for its files and its optimized metric.

        Raises SpecError if an option brings a search of its own, which Hydra would silently ignore.
        """
        fixed = [override for override in command_line if MULTIRUN_KEY.match(override.name)]
        fixed += [override for override in overrides if not override.is_sweep]
        swept_groups = [
            self._selections_in(override, command_line)
            for override in overrides
            if override.is_sweep and self._composer.is_group(override, command_line)
        ]
        first_selections = [selections[0] for selections in swept_groups]
        configs = [] if swept_groups else [self._composer.compose(fixed)]
        for index, selections in enumerate(swept_groups):
            for selection in selections:
                chosen = [*first_selections[:index], selection, *first_selections[index + 1 :]]
                config = self._composer.compose([*fixed, *chosen])
                _require_same_search(config, multirun.config, chosen)
                configs.append(config)
        multirun.files.update(file for config in configs for file in config.files)
        metrics = {_optimized_metric(config) for config in configs}
        is_metric_swept = any(override.is_sweep and override.name == METRIC_KEY for override in overrides)
        if len(metrics) == 1 and not is_metric_swept:
            multirun.optimized_metric = metrics.pop()

    def _selections_in(self, sweep: Override, command_line: list[Override]) -> list[Override]:
        """Return an override for each option that a sweep over a config group selects."""
        options = sweep.as_grid(self._composer.options(sweep.group, command_line))
        return [parse_override(f"{sweep.key}={spell_for_hydra(option)}", sweep.origin) for option in options]


def _require_same_search(trials_config: ComposedConfig, config: ComposedConfig, selections: list[Override]) -> None:
    """Raise SpecError if the options that a trial selects give the sweeper other axes, or another direction."""
    for key in SEARCH_KEYS:
        if trials_config.as_written(key) != config.as_written(key):
            texts = " ".join(selection.text for selection in selections)
            raise SpecError(
                f"{texts} brings its own {key}, which Hydra ignores in an option that is swept. "
                "Import each option by itself, as a sweep of its own.",
                selections[0].origin,
            )


def _optimized_metric(config: ComposedConfig) -> str | None:
    """Return the name of the metric that the app returns, or None if the config names none that can be resolved."""
    try:
        metric = config.get(METRIC_KEY)
    except SpecError:
        return None
    return metric if isinstance(metric, str) else None
