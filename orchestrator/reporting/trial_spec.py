"""Writes the spec that runs one stored trial again, from any folder.

A reference is a `${...}` in a spec. Values from the environment are stored as their references, so that the store holds
no secrets. A pin is the commit that a name on the Hugging Face Hub stood for in this sweep.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.recipe_config import HubName
from orchestrator.core.stored_axes import dimensions
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import as_text, exact_json, flatten, is_within, nest, to_plain
from orchestrator.outcomes.needed_weights import moved_paths
from orchestrator.outcomes.sweep_outcome import SweepOutcome, TrainingStage
from orchestrator.recipes import registry
from orchestrator.reporting.exported_evaluations import deciding_programs, resolved_test_data
from orchestrator.spec.axes import Setting
from orchestrator.spec.forms import EXAMPLES
from orchestrator.spec.nodes import Origin
from orchestrator.spec.reference_syntax import escape, has_reference
from orchestrator.spec.references import Resolver
from orchestrator.spec.trials import defaults_of

MAX_NAME_LENGTH = 40  # characters of the sweep's name that go into the trial's
REFERENCE = re.compile(r"(?<!\\)\$\{\s*([^${}]+?)\s*\}")  # an unescaped ${...} without another one inside
FOLD_IN_KEY = re.compile(r"\$\{[^}]*\bfolds?\b|\{trial\.folds?\}")


class HubPin(NamedTuple):
    """The commit that a trial used of a repository on the hub."""

    key: str  # the dotted key that names the repository
    name: str  # the value of that key
    commit: str


class StandaloneSpec:
    """The spec of one trial: the keys that the user set, at the values that it ran with, and with absolute paths.

    Attributes:
        sweep_spec: The spec of the whole sweep, from the latest run that the trial was part of.
        recipe: The recipe that this spec names.
    """

    def __init__(self, outcome: SweepOutcome, record: TrialRecord) -> None:
        self._outcome = outcome
        self._record = record
        planned = outcome.planned.get(record.id)
        if planned:  # the user gave a spec that still produces this trial, so today's paths are known
            sweep_specs = [outcome.spec]
            config = planned.shown()
            axis_values = planned.written
        else:
            sweep_specs = [run.spec for run in outcome.history.runs if record.id in run.trials]
            config = record.config
            axis_values = record.written
        self.sweep_spec = sweep_specs[-1]
        self.recipe = registry.load_stored(self.sweep_spec["recipe"])
        self._defaults = defaults_of(self.recipe)
        self._config = flatten(config)
        if not planned:  # weights that it took from another sweep may have moved into an archive since
            for old_part, new_part in moved_paths(outcome.store.location, record).items():
                self._config = {key: _replace_text(value, old_part, new_part) for key, value in self._config.items()}

        axes = [axis for spec in sweep_specs for axis in dimensions(spec.get("space", {}))]
        variant_keys = {axis.key for axis in axes if axis.has_variants}
        self._variant_names = {key: value for key, value in axis_values.items() if key in variant_keys}
        # An axis is inactive if it was given a value that has no effect in this trial.
        self._inactive_axes = [key for key in axis_values if key not in record.params]
        # The trial's keys as each of its runs wrote them. The stored configuration may come from any of those runs.
        written_axes = flatten({key: value for key, value in axis_values.items() if key not in variant_keys})
        self._written_by_run = [flatten({**spec, "space": None}) | written_axes for spec in sweep_specs]

    def tree(self, last_step: int | None = None) -> dict[str, Any]:
        """Return the spec as nested mappings.

        If `last_step` is given and the recipe has a hard stop, the spec ends training at that step. A hard stop is a
        key that stops a run without changing its schedule. Each repository on the hub that has a revision key is fixed
        to the commit that the trial used.
        """
        values = dict(self._values()) | self._evaluation_values()
        for pin in self.hub_pins():
            revision_key = self._revision_key(pin.key)
            if revision_key:
                values[revision_key] = pin.commit
        if last_step is not None and self.recipe.keys.hard_stop:
            values[self.recipe.keys.hard_stop] = f"{last_step} steps"
        # If it were nested, a param that is named like a form of axis would be read as an axis.
        dotted_values = {key: value for key, value in values.items() if _would_look_like_an_axis(key, value)}
        nested_values = nest({key: value for key, value in values.items() if key not in dotted_values})

        objectives = [
            escape(objective.model_dump(exclude={"target", "constraints"}, exclude_unset=True, exclude_none=True))
            for objective in self._outcome.objectives
        ]
        tree = {
            "name": escape(f"{self._outcome.name[:MAX_NAME_LENGTH]}-{self._record.id}"),
            "recipe": self.recipe.name,
            **nested_values,
            **dotted_values,
            "objective": objectives if len(objectives) > 1 else objectives[0],
        }
        if self.sweep_spec.get("tracking") in (False, {"enabled": False}):
            tree["tracking"] = False
        return tree

    @property
    def lacks_test_data(self) -> bool:
        """Whether the sweep names test rows that this spec cannot, since their path has never been resolved."""
        return self._has_test_data and resolved_test_data(self._outcome, self._record) is None

    @property
    def _has_test_data(self) -> bool:
        key = self.recipe.keys.test_data
        if self._variant_names:  # a variant may set the key, or unset it
            return resolved_test_data(self._outcome, self._record) is not None
        return self._written_by_run[-1].get(key) is not None

    @property
    def passes_fold_in_key(self) -> bool:
        """Whether some key of the sweep's spec holds the fold, by a reference or a placeholder."""
        return bool(FOLD_IN_KEY.search(exact_json(self.sweep_spec)))

    def _evaluation_values(self) -> dict[str, Any]:
        """Return the test rows and the entries of `evaluate` that give an objective, by dotted key."""
        stored = deciding_programs(self._outcome, self._record)
        if self._has_test_data and not self.lacks_test_data:
            stored[self.recipe.keys.test_data] = resolved_test_data(self._outcome, self._record)
        written = self._written_by_run[-1]
        return {
            key: self._fill_in_sweep_names(value) if has_reference(written.get(key)) else escape(value)
            for key, value in stored.items()
        }

    def replay_scheduler(self, stages: list[TrainingStage]) -> dict[str, Any] | None:
        """Return the `scheduler` section that repeats PBT's pauses and changes of values, or None without PBT.

        `stages` come from `SweepOutcome.stages`. Each change lists only the keys that differ from the stage before.
        """
        scheduler = self.sweep_spec.get("scheduler", {})
        if scheduler.get("name") not in ("pbt", "replay"):
            return None
        changes = []
        before = self._config
        for stage in stages[1:]:
            after = self._config_of_stage(stage, before)
            changed = {key: value for key, value in after.items() if exact_json(value) != exact_json(before.get(key))}
            if changed:
                changes.append({"step": stage["from_step"], "values": escape(changed)})
            before = after
        section: dict[str, Any] = {"name": "replay"}
        if "every" in scheduler:
            section["every"] = scheduler["every"]
        section["changes"] = changes
        return section

    def hub_pins(self) -> list[HubPin]:
        """Return the commit of each repository on the hub that the trial used."""
        commit_by_pin = self._outcome.history.pins
        if not commit_by_pin or self.recipe.takes_params:  # what the user's own code reads from the hub is not pinned
            return []
        pins = []
        for key, value in self._config.items():
            if not isinstance(value, str):
                continue
            revision_key = self._revision_key(key)
            revision = self._resolved_value(revision_key) if revision_key else "main"
            # The ledger knows a pin only by a digest of its kind, name and revision, so every text is tried as a name.
            for kind in ("model", "dataset"):
                hub_name = HubName(key=key, kind=kind, name=self._resolved_value(key), revision=revision)
                if hub_name.pin in commit_by_pin:
                    pins.append(HubPin(key=key, name=value, commit=commit_by_pin[hub_name.pin]))
        return pins

    def _config_of_stage(self, stage: TrainingStage, before: dict[str, Any]) -> dict[str, Any]:
        """Return the configuration of a PBT stage by dotted key, given that of the stage `before` it.

        An older ledger stores only a stage's axis values, which are then laid over `before`. Keys that refer to those
        axes keep their earlier values in that case.
        """
        if stage["config"]:
            return flatten(stage["config"])
        axis_values = {key: value for key, value in stage["params"].items() if key not in self._variant_names}
        return before | flatten(axis_values)

    def _values(self) -> Iterator[tuple[str, Any]]:
        """Yield each dotted key that the spec has to set, with its value as it is to be written.

        A key is written if the user set it, if it differs from its default, or if it names an input file. `params`,
        `seed` and the fold always are. Unset keys are left out, and so are inactive axes that no reference mentions.
        """
        written = self._written_by_run[-1]
        given_keys = [key for key, value in written.items() if value is not None]
        always_written = [*given_keys, "params", "seed", "folds", "fold"]
        reference_texts = " ".join(str(value) for key, value in self._config.items() if self._is_reference(key))
        for key, value in self._config.items():
            is_unset = value in (None, {}) and not self.recipe.keys.keeps_null(key)
            is_unused_axis = is_within(key, self._inactive_axes) and key not in reference_texts
            if is_unset or is_unused_axis:
                continue
            differs_from_default = key in self._defaults and value != to_plain(self._defaults[key])
            if self._is_reference(key):
                yield key, self._fill_in_sweep_names(value)
            elif _holds_sections(value) and isinstance(written.get(key), list) and not has_reference(written[key]):
                yield key, written[key]  # the stored form has every default filled in
            elif differs_from_default or is_within(key, always_written) or key in self._record.inputs:
                yield key, escape(value)

    def _is_reference(self, key: str) -> bool:
        """Tell whether a key's stored value is an unresolved `${...}` from the spec, such as one to the environment.

        A stored `${` that the spec did not write under this key is literal text.
        """
        value = self._config[key]
        return has_reference(value) and any(written.get(key) == value for written in self._written_by_run)

    def _fill_in_sweep_names(self, value: Any) -> Any:
        """Return a value with its references to the sweep's name and to the chosen variants filled in.

        The exported spec has another name and no axes, so it could not resolve those. Other references are kept.
        """
        if isinstance(value, list):
            return [self._fill_in_sweep_names(item) for item in value]
        if not isinstance(value, str):
            return value
        names = {"name": self._outcome.name, **self._variant_names}

        def resolve(reference: re.Match[str]) -> str:
            key = reference[1]
            return str(escape(as_text(names[key]))) if key in names else reference[0]

        return REFERENCE.sub(resolve, value)

    def _revision_key(self, key: str) -> str | None:
        """Return the key that sets the revision of the repository which this key names, or None if there is none."""
        suffixed_key = f"{key}_revision"
        # A recipe that is not installed has no defaults here, so its keys are known only from the configuration.
        if suffixed_key in self._defaults or suffixed_key in self._config:
            return suffixed_key
        section, _, last_part = key.rpartition(".")
        if last_part in ("name", "path") and f"{section}.revision" in self._config:
            return f"{section}.revision"
        return None

    def _resolved_value(self, key: str) -> Any:
        """Return a key's value, with a reference to the environment resolved if that variable is set here."""
        if key not in self._config:  # the key is newer than the trial
            return self._defaults[key]
        if self._is_reference(key):
            with contextlib.suppress(SpecError):
                setting = Setting(self._config[key], Origin("", 1, Path.cwd()))
                return Resolver({key: setting}, {}).value(key)
        return self._config[key]


def _would_look_like_an_axis(key: str, value: object) -> bool:
    """Tell whether a key such as `params.noise.uniform` holds a list, which would read as an axis if it were nested.

    `params: {noise: {uniform: [0, 1]}}` is how a spec writes a distribution. EXAMPLES has a key for each form of axis.
    """
    last_part = key.rpartition(".")[2]
    return key.count(".") > 1 and last_part in EXAMPLES and isinstance(value, list)


def _replace_text(value: object, old: str, new: str) -> object:
    """Return a value with a text replaced in it, also in the items of a list."""
    if isinstance(value, list):
        return [_replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _holds_sections(value: object) -> bool:
    """Tell whether a value is a list with a mapping among its items."""
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
