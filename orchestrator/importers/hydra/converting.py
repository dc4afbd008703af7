"""Writes the spec for a Hydra config and its overrides."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.core.errors import Problem
from orchestrator.importers.hydra.app import find_app
from orchestrator.importers.hydra.composing import separate_hydra
from orchestrator.importers.hydra.multirun import Multirun, MultirunReader
from orchestrator.importers.optuna.study import stated_directions
from orchestrator.importers.page import INDENT, CommentedYaml, Imported
from orchestrator.recipes.script.arguments import protect_dots
from orchestrator.spec.reference_syntax import escape
from orchestrator.trial.overlay import is_installed


def convert(config: str, overrides: Sequence[str], script: str | None = None) -> Imported:
    """Return the spec for a multirun. Raises one SpecError with every mistake in the overrides.

    Args:
        config: The app's config, or the one that sets up its sweeper.
        script: The app. By default it is found from its `@hydra.main`.
    """
    file = Path(os.path.abspath(config))
    app = find_app(file, Path(os.path.abspath(script)) if script else None)
    texts = [text for text in overrides if text not in ("-m", "--multirun")]
    with separate_hydra():
        return _SpecWriter(MultirunReader(file, app).read(texts)).write()


class _SpecWriter:
    """Writes the spec for one multirun, from top to bottom."""

    def __init__(self, multirun: Multirun) -> None:
        self._multirun = multirun
        self._config = multirun.config
        self._page = CommentedYaml()
        self._notes: list[Problem] = []

    def write(self) -> Imported:
        """Return the whole spec with its notes."""
        page = self._page
        source = self._multirun.origin.source
        page.comment([f"Imported from the Hydra config {source}. Keep it where you would start the app."])
        page.put("name", escape(self._multirun.file.stem.lstrip(".") or "sweep"))
        page.put("recipe", "script")
        page.blank_line()
        self._write_command()
        self._write_code()
        self._write_section("params", self._multirun.params, key_prefix="")
        self._write_section("space", self._multirun.space, key_prefix="params.")
        page.blank_line()
        self._write_objective()
        self._note_what_is_left_out()
        self._write_search()
        return Imported(text=str(page), notes=self._notes)

    def _note(self, message: str, about_key: str | None = None) -> None:
        """Write a comment into the spec, and keep it as a note.

        The note points at the line of the Hydra config that sets `about_key`, or at the file's start if that is None.
        """
        origin = self._config.origin_of(about_key) if about_key else self._multirun.origin
        self._notes.append(origin.problem(message))
        self._page.comment([message])

    def _write_command(self) -> None:
        """Write `command`, which runs the app once in the trial's folder, and `arguments`."""
        multirun = self._multirun
        script = multirun.app.script
        if not script:
            self._note("No script here loads this config with @hydra.main, so the spec says train.py. See --script.")
        script_path = os.path.relpath(script) if script else "train.py"
        command = ["python", script_path, *multirun.arguments, "hydra.run.dir='{trial.folder}'"]
        # The config may set MULTIRUN, but a trial must run the app only once.
        if self._config.as_written("hydra.mode"):
            command.append("hydra.mode=RUN")
        self._page.put("command", escape(command))

        passes_null = any(_holds_null(value) for value in (*multirun.params.values(), *multirun.space.values()))
        self._page.put("arguments", {"style": "hydra", "nulls": True} if passes_null else "hydra")

    def _write_code(self) -> None:
        """Write `code`, so that a change to the app's configs gives new trials.

        It is a glob over the app's folder of configs where that works, and lists the other configs that were read.
        """
        root = self._multirun.app.root
        # The spec is to be kept in the working folder. If it counted as code, every edit of it would give new trials.
        glob_would_match_spec = root == Path.cwd()
        files = self._multirun.files
        patterns = []
        if not glob_would_match_spec and any(root.glob("**/*.yaml")):
            patterns.append(f"{os.path.relpath(root)}/**/*.yaml")
            files = {file for file in files if not (file.is_relative_to(root) and file.suffix == ".yaml")}
        patterns += [os.path.relpath(file) for file in sorted(files) if not is_installed(str(file))]
        self._page.put("code", escape(patterns))

    def _write_section(self, section: str, entries: dict[str, object], key_prefix: str) -> None:
        """Write `params` or `space`, unless it has no entries."""
        if not entries:
            return
        all_keys = [*self._multirun.params, *self._multirun.space]
        self._page.start_section(section)
        for key, value in entries.items():
            self._page.put(key_prefix + _param_name(key, all_keys), escape(value), INDENT)

    def _write_objective(self) -> None:
        """Write `objective`: the metric that `optimized_metric` names, or else what the app returns."""
        multirun = self._multirun
        directions = multirun.sweeper.directions
        if not directions and multirun.app.script:
            directions = stated_directions(multirun.app.script) or []
        if not directions:
            self._note("No direction is stated, so the spec says minimize, as Optuna would. Check that.")
            directions = ["minimize"]

        if len(directions) == 1 and multirun.optimized_metric:
            self._page.put("objective", {directions[0]: escape(multirun.optimized_metric)})
            return
        self._note(
            "The objective is what the app returns. Name a metric that it logs, and a scheduler can stop trials."
        )
        if len(directions) == 1:
            self._page.put("objective", {directions[0]: "result"})
        else:
            goals = [{direction: f"result_{number}"} for number, direction in enumerate(directions, start=1)]
            self._page.put("objective", goals)

    def _note_what_is_left_out(self) -> None:
        """Note the sweeper's keys and the launcher that the spec has nothing for, and the configs that are unread."""
        left_out = self._multirun.left_out
        if left_out:
            self._note(f"Left out of hydra.sweeper: {', '.join(left_out)}.", about_key=left_out[0])
        if not str(self._config.as_written("hydra.launcher._target_")).endswith(".BasicLauncher"):
            note = "The launcher is left out. Say under `resources` what one trial needs."
            self._note(note, about_key="hydra/launcher")
        if self._multirun.assumed:
            names = ", ".join(self._multirun.assumed)
            self._note(f"These configs are in no file, and are taken to be the app's own, with no sweeper: {names}.")

    def _write_search(self) -> None:
        """Write the Optuna sweeper's sampler, number of trials and seed. The basic sweeper has none of these."""
        sweeper = self._multirun.sweeper
        if sweeper.sampler == "grid":
            self._page.put("limits", {"trials": sweeper.trials})
        elif sweeper.sampler:
            search = {"sampler": sweeper.sampler, "trials": sweeper.trials}
            if sweeper.seed is not None:
                search["seed"] = sweeper.seed
            self._page.put("search", search)
            self._page.put("scheduler", "none")  # the sweeper prunes nothing


def _holds_null(value: object) -> bool:
    """Tell whether a fixed value is null, or a list, a grid or a choice has null among its values."""
    if isinstance(value, dict):
        value = value.get("choice", [])
    return None in value if isinstance(value, list) else value is None


def _param_name(key: str, all_keys: Collection[str]) -> str:
    """Return a Hydra key as the name of a param.

    A group and a key inside it, such as `model` and `model.depth`, cannot both be nested, so the inner key's dots are
    then written as `%2E`, which does not nest.
    """
    lies_in_other_key = any(key.startswith(f"{other}.") for other in all_keys)
    return protect_dots(key) if lies_in_other_key else key
