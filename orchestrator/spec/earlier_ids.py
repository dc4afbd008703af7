"""Finds the trials that an earlier release stored under ids in which the values of their secrets counted.

Such a trial keeps its id and its group. Its stored configuration identifies it, whatever the secrets are today, if
that refers to credentials alone. It does not if a variable also held something that counts, such as the host beside a
password, since the store has only the variable's name. The same goes for a trial of a population. Then only the old
values can give the id, and a run that has them records a "link" from today's id to it, after which they may be renewed.

A trial that sets a key to an earlier release's default is linked in the same way, where that value made no difference.
"""

import os
import re
from collections.abc import Iterable
from functools import cached_property

from orchestrator.core.assignment import InputFile
from orchestrator.core.history import History
from orchestrator.core.records import Definition
from orchestrator.core.redaction import is_credential
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest, exact_json, flatten, to_plain
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.identity import identify
from orchestrator.spec.reference_syntax import has_reference
from orchestrator.spec.spellings import Spelling, Spellings, whole_floats
from orchestrator.spec.trials import TrialSpec, defaults_of

VARIABLE_REFERENCE = re.compile(r"\$\{\s*(?:oc\.)?env:\s*(?P<name>\w+)\s*(,[^{}]*)?\}")
POPULATION_SCHEDULERS = ("pbt", "replay")


class EarlierIds:
    """Gives a trial that has secrets the names under which a sweep's history has it."""

    def __init__(self, history: History, recipe: Recipe) -> None:
        self._history = history
        self._recipe = recipe
        self._records = list(history.trials.values())
        self._links = {name: earlier for run in history.runs for name, earlier in run.earlier_ids.items()}

    def spelling_of(self, trial: TrialSpec) -> Spelling:
        """Return the trial's spelling, with the id and the group of an earlier release if that has stored it.

        A new repeat of a stored configuration joins its group.
        """
        today = trial.spelling
        assert today
        by_value = self._stored_by_value(trial)
        if today.group in self._links:
            group = self._links[today.group]
            known_ids = [self._links.get(today.id), by_value.id if by_value and by_value.group == group else None]
        elif by_value:
            group = by_value.group
            known_ids = [by_value.id]
        else:
            return self._by_configuration(trial, today)
        stored_id = next((name for name in known_ids if name and self._stored.has(name, today.floats)), None)
        if stored_id:
            return Spelling(id=stored_id, group=group, floats=today.floats)
        _, final_group = self._stored.names(today._replace(group=group))
        return _added_repeat(today, final_group)

    def new_links(self, trials: Iterable[TrialSpec]) -> dict[str, str]:
        """Return the links that no run has recorded yet: the earlier id or group of these trials, by today's."""
        links = {}
        for trial in trials:
            by_value = self._stored_by_value(trial)
            if by_value and trial.spelling and self._stored.has(by_value.id, by_value.floats):
                links |= {trial.spelling.id: by_value.id, trial.spelling.group: by_value.group}
        return {name: earlier for name, earlier in links.items() if name != earlier and name not in self._links}

    def _stored_by_value(self, trial: TrialSpec) -> Spelling | None:
        """Return the spelling in which the present values of the trial's secrets count, if its group is stored so."""
        if not trial.names_by_value or not trial.spelling:
            return None
        trial_id, group = trial.names_by_value
        if trial.has_former_default and group in self._groups_that_depend_on_a_default:
            return None
        floats = trial.spelling.floats
        is_stored = self._stored.has(trial_id, floats) or self._stored.has(group, floats)
        is_another_name = trial_id != trial.spelling.id
        return Spelling(id=trial_id, group=group, floats=floats) if is_stored and is_another_name else None

    def _by_configuration(self, trial: TrialSpec, today: Spelling) -> Spelling:
        """Return the spelling of the stored trial with the same configuration and inputs, or else today's."""
        if trial.has_former_default or "population" in trial.identity or self._stored.has(today.group, today.floats):
            return today
        keys = self._keys_of(trial.definition())
        if not keys:
            return today
        trial_key, group_key = keys
        records = self._records_by_group_key.get(group_key)
        if not records:
            return today
        # After a renewal the earlier release ran it all again, so there may be several groups.
        group = max(reversed(records), key=lambda pair: pair[1].ledger_status.state == "completed")[1].group
        stored_id = next((record.id for key, record in records if key == trial_key and record.group == group), None)
        return Spelling(id=stored_id, group=group, floats=today.floats) if stored_id else _added_repeat(today, group)

    @cached_property
    def _groups_that_depend_on_a_default(self) -> set[str]:
        return {record.group for record in self._records if not self._recipe.ran_alike_under_both_defaults(record)}

    @cached_property
    def _stored(self) -> Spellings:
        return Spellings(self._records)

    @cached_property
    def _records_by_group_key(self) -> dict[str, list[tuple[str, TrialRecord]]]:
        """The stored trials that their configuration identifies, each with its own key from `_keys_of`."""
        in_population = {
            trial_id
            for run in self._history.runs
            if run.spec.get("scheduler", {}).get("name") in POPULATION_SCHEDULERS
            for trial_id in run.trials
        }
        records: dict[str, list[tuple[str, TrialRecord]]] = {}
        for record in self._records:
            keys = None if record.id in in_population or record.changes else self._keys_of(record)
            if keys:
                trial_key, group_key = keys
                records.setdefault(group_key, []).append((trial_key, record))
        return records

    @cached_property
    def _defaults(self) -> dict[str, object]:
        return {key: to_plain(value) for key, value in defaults_of(self._recipe).items()}

    def _keys_of(self, definition: Definition) -> tuple[str, str] | None:
        """Return digests of what counts in a trial's id and in its group, or None if its definition lacks a part."""
        values = flatten(definition.config)
        inputs = {key: InputFile(location="", content="", identity=text) for key, text in definition.inputs.items()}
        identity = identify(
            values,
            recipe=self._recipe,
            defaults=self._defaults,
            inputs=inputs,
            varied=definition.written.keys(),
            inactive=(),
            hidden=[key for key, value in values.items() if has_reference(value)],
            salt=None,
        )
        if not _refers_only_to_credentials(exact_json(identity.counted)):
            return None
        floats = whole_floats(definition.config.get("params"))
        return digest([identity.id, floats]), digest([identity.group, floats])


def _added_repeat(today: Spelling, earlier_group: str) -> Spelling:
    """Return the spelling of a trial that joins an earlier release's group. Its id depends on no secret."""
    return Spelling(id=digest([today.id, earlier_group]), group=earlier_group, floats=today.floats)


def _refers_only_to_credentials(text: str) -> bool:
    """Tell whether each reference in a text names a variable that holds a credential and nothing else."""
    names = [reference["name"] for reference in VARIABLE_REFERENCE.finditer(text)]
    are_credentials = all(is_credential(name, os.environ.get(name) or name) for name in names)
    return are_credentials and len(names) == text.count("${")
