"""Writes the spec for a Hydra config and its overrides."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.core.errors import Problem, SpecError
from orchestrator.importers.hydra.app import find_app
from orchestrator.importers.hydra.multirun import Multirun, MultirunReader
from orchestrator.importers.page import INDENT, CommentedYaml, Imported
from orchestrator.recipes.script.arguments import protect_dots
from orchestrator.spec.reference_syntax import escape

CONVERTED_SWEEPER_KEYS = (
    "_target_",
    "params",
    "search_space",
    "direction",
    "n_trials",
    "sampler._target_",
    "sampler.seed",
)
OPTUNA_SWEEPER_DEFAULT_TRIALS = 20


def convert(config: str, overrides: Sequence[str], script: str | None = None) -> Imported:
    """Return the spec for a multirun. Raises one SpecError with every mistake in the overrides.

    Args:
        config: The app's config, or the one that sets up its sweeper.
        script: The app. By default it is found from its `@hydra.main`.
    """
    file = Path(os.path.abspath(config))
    app = find_app(file, Path(os.path.abspath(script)) if script else None)
    texts = [text for text in overrides if text not in ("-m", "--multirun")]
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
        self._note_left_out_keys()
        self._write_search()
        return Imported(text=str(page), notes=self._notes)

    def _note(self, message: str, about_key: str | None = None) -> None:
        """Write a comment into the spec, and keep it as a note.

        The note points at the line of the Hydra config that sets `about_key`, or at the file's start if that is None.
        """
        origin = self._config.values[about_key].origin if about_key else self._multirun.origin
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
        if self._config.get("hydra.mode"):
            command.append("hydra.mode=RUN")
        self._page.put("command", escape(command))

        passes_null = any(_holds_null(value) for value in (*multirun.params.values(), *multirun.space.values()))
        self._page.put("arguments", {"style": "hydra", "nulls": True} if passes_null else "hydra")

    def _write_code(self) -> None:
        """Write `code`, so that a change to the app's configs gives new trials.

        It is a glob over the app's folder of configs where that works, and otherwise lists the configs that were read.
        """
        root = self._multirun.app.root
        # The spec is to be kept in the working folder. If it counted as code, every edit of it would give new trials.
        glob_would_match_spec = root == Path.cwd()
        if not glob_would_match_spec and any(root.glob("**/*.yaml")):
            patterns = [f"{os.path.relpath(root)}/**/*.yaml"]
        else:  # the glob would match the spec, or nothing at all, as when the configs end in .yml
            patterns = [os.path.relpath(file) for file in sorted(self._config.files)]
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
        direction = self._config.get("hydra.sweeper.direction") or "minimize"
        written_goals = direction if isinstance(direction, list) else [direction]
        goals = [str(goal).lower() for goal in written_goals]
        if not set(goals) <= {"minimize", "maximize"}:
            raise SpecError("hydra.sweeper.direction must be minimize or maximize.", self._multirun.origin)

        metric = self._optimized_metric()
        if len(goals) == 1 and isinstance(metric, str) and "${" not in metric:
            self._page.put("objective", {goals[0]: metric})
            return
        note = "The objective is what the app returns. Name a metric that it logs, and a scheduler can stop trials."
        if not self._multirun.sampler:
            note = f"A multirun has no objective, so check the direction. {note}"
        self._note(note)
        if len(goals) == 1:
            self._page.put("objective", {goals[0]: "result"})
        else:
            self._page.put("objective", [{goal: f"result_{number}"} for number, goal in enumerate(goals, start=1)])

    def _optimized_metric(self) -> object:
        """Return the value of `optimized_metric`, by which common project templates name the metric to return."""
        overridden = [value for key, value in self._multirun.params.items() if key.lstrip("+") == "optimized_metric"]
        if overridden and overridden[0]:
            return overridden[0]
        return self._config.get("optimized_metric")

    def _note_left_out_keys(self) -> None:
        """Note the sweeper's keys and the launcher that the spec has nothing for."""
        left_out = [
            key
            for key, node in self._config.section("hydra.sweeper").items()
            if node.value is not None and not key.startswith(CONVERTED_SWEEPER_KEYS)
        ]
        if left_out:
            self._note(f"Left out of hydra.sweeper: {', '.join(left_out)}.", about_key=f"hydra.sweeper.{left_out[0]}")
        if self._config.get("hydra/launcher") not in (None, "basic"):
            note = "The launcher is left out. Say under `resources` what one trial needs."
            self._note(note, about_key="hydra/launcher")

    def _write_search(self) -> None:
        """Write the Optuna sweeper's sampler, number of trials and seed. The basic sweeper has none of these."""
        sampler = self._multirun.sampler
        trials = self._config.get("hydra.sweeper.n_trials") or OPTUNA_SWEEPER_DEFAULT_TRIALS
        if sampler == "grid":
            self._page.put("limits", {"trials": trials})
        elif sampler:
            search = {"sampler": sampler, "trials": trials}
            seed = self._config.get("hydra.sweeper.sampler.seed")
            if seed is not None:
                search["seed"] = seed
            self._page.put("search", search)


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
