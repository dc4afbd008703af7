"""The spec of one stored trial, which runs from any folder."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.recipe_config import HubName
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import as_text, exact_json, flatten, is_within, keeps_null, nest, to_plain
from orchestrator.outcomes.stored_axes import dimensions
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.recipes import registry
from orchestrator.spec.axes import Setting
from orchestrator.spec.forms import EXAMPLES
from orchestrator.spec.reading import Origin
from orchestrator.spec.references import Resolver, escape, has_reference
from orchestrator.spec.trials import defaults_of


class StandaloneSpec:
    """The keys that the user set, at the values that the trial ran with. Paths in them are absolute."""

    def __init__(self, results: SweepOutcome, record: TrialRecord) -> None:
        self.results, self.record = results, record
        specs = [run.spec for run in results.history.runs if record.id in run.trials]
        if planned := results.planned.get(record.id):
            specs, config, axes = [results.spec], planned.shown(), planned.written
        else:
            config, axes = record.config, record.written
        self.sweep = specs[-1]
        self.recipe = registry.load_stored(self.sweep["recipe"])
        self.config = flatten(config)
        labels = {axis.key for spec in specs for axis in dimensions(spec.get("space", {})) if axis.label}
        self.labels = {key: value for key, value in axes.items() if key in labels}
        self.idle = [key for key in axes if key not in record.params]  # axes that are inactive in this trial
        # One for each run that it was part of. The stored configuration may come from any of them.
        own = flatten({key: value for key, value in axes.items() if key not in labels})
        self.spellings = [flatten({**spec, "space": None}) | own for spec in specs]

    def tree(self, last_step: int | None = None) -> dict[str, Any]:
        """A built-in recipe stops at `last_step`, on the schedule of its whole duration."""
        values = dict(self._values())
        for pin in self.pins():
            if revision := self._revision_key(pin["key"]):
                values[revision] = pin["commit"]
        if last_step is not None and self.recipe.keys.hard_stop:
            values[self.recipe.keys.hard_stop] = f"{last_step} steps"
        # Nested, a param named like an axis form would be read as an axis.
        dotted = {key: values.pop(key) for key in list(values) if _looks_like_an_axis(key, values[key])}
        goals = [escape(x.model_dump(exclude={"target"}, exclude_defaults=True)) for x in self.results.objectives]
        tree = {"name": escape(f"{self.results.name[:40]}-{self.record.id}"), "recipe": self.recipe.name}
        tree |= nest(values) | dotted | {"objective": goals if len(goals) > 1 else goals[0]}
        return tree | ({"tracking": False} if self.sweep.get("tracking") in (False, {"enabled": False}) else {})

    def replay(self, stages: list[dict[str, Any]]) -> dict[str, Any] | None:
        """The scheduler that takes this trial through the pauses and values of the later stages, if it had any."""
        scheduler = self.sweep.get("scheduler", {})
        if scheduler.get("name") not in ("pbt", "replay"):
            return None
        changes, before = [], self.config
        for stage in stages[1:]:
            # An older ledger has only the axes, and not the keys that refer to them.
            axes = {key: x for key, x in stage["params"].items() if key not in self.labels}
            now = flatten(stage["config"]) if stage["config"] else before | flatten(axes)
            moved = {key: x for key, x in now.items() if exact_json(x) != exact_json(before.get(key))}
            changes.append({"step": stage["from_step"], "values": escape(moved)})
            before = now
        every = {"every": scheduler["every"]} if "every" in scheduler else {}
        return {"name": "replay", **every, "changes": [change for change in changes if change["values"]]}

    def _values(self) -> Iterator[tuple[str, Any]]:
        written, defaults = self.spellings[-1], defaults_of(self.recipe)
        given = [key for key, value in written.items() if value is not None]
        referred = " ".join(str(value) for key, value in self.config.items() if self._is_reference(key))
        for key, value in self.config.items():
            if value in (None, {}) and not keeps_null(key):
                continue
            if is_within(key, self.idle) and key not in referred:
                continue
            changed = key in defaults and value != to_plain(defaults[key])
            if self._is_reference(key):
                yield key, self._detached(value)
            elif _holds_sections(value) and isinstance(written.get(key), list) and not has_reference(written[key]):
                yield key, written[key]  # the stored form has every default filled in
            elif changed or is_within(key, [*given, "params", "seed"]) or key in self.record.inputs:
                yield key, escape(value)

    def _is_reference(self, key: str) -> bool:
        """A value from the environment is stored as it was written. Any other `${` is the value's own text."""
        value = self.config[key]
        return has_reference(value) and any(written.get(key) == value for written in self.spellings)

    def _detached(self, value: Any) -> Any:
        """Fill in what only the sweep has: its name, and the names of its variants."""
        if isinstance(value, list):
            return [self._detached(item) for item in value]
        if not isinstance(value, str):
            return value
        known = {"name": self.results.name, **self.labels}
        return re.sub(
            r"(?<!\\)\$\{\s*([^${}]+?)\s*\}", lambda x: escape(as_text(known[x[1]])) if x[1] in known else x[0], value
        )

    def _revision_key(self, key: str) -> str | None:
        if f"{key}_revision" in defaults_of(self.recipe):
            return f"{key}_revision"
        section, _, last = key.rpartition(".")
        return f"{section}.revision" if last in ("name", "path") and f"{section}.revision" in self.config else None

    def _resolved(self, key: str) -> Any:
        if key not in self.config:  # it is newer than the trial
            return defaults_of(self.recipe)[key]
        if self._is_reference(key):
            with contextlib.suppress(SpecError):
                return Resolver({key: Setting(self.config[key], Origin("", 1, Path.cwd()))}, {}).value(key)
        return self.config[key]

    def pins(self) -> list[dict[str, Any]]:
        """The hub commits that it used."""
        found, pins = [], self.results.history.pins
        for key, value in self.config.items() if pins and self.recipe.saves_on_request else ():
            revision = self._revision_key(key)
            for kind in ("model", "dataset") if isinstance(value, str) else ():
                name = HubName(key, kind, self._resolved(key), self._resolved(revision) if revision else "main")
                if name.pin in pins:
                    found.append({"key": key, "name": value, "commit": pins[name.pin]})
        return found


def _looks_like_an_axis(key: str, value: Any) -> bool:
    return key.count(".") > 1 and key.rpartition(".")[2] in EXAMPLES and isinstance(value, list)


def _holds_sections(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
