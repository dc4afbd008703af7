"""Finds the sweeps that `search.learn_from` names, and reads their ledgers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, cast

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError, StoreError
from orchestrator.core.formatting import format_count
from orchestrator.core.history import History
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import Objective, report_losses
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_value, is_within
from orchestrator.outcomes import spec_owner
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.search import stored_trials
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec import loading, reading
from orchestrator.spec.merging import merge
from orchestrator.spec.nodes import Origin
from orchestrator.spec.space import axis_keys
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

KEY = "search.learn_from"
MAX_SWEEPS = 8
MAX_PROBLEMS_SHOWN = 3  # of an earlier spec that is not valid


class _NeededSweep(Protocol):
    """A sweep that the spec lists under `needs`, as it is found in `spec.document.upstream`.

    The type that the spec package declares for those entries lacks `outcome`, so they are cast to this one.
    """

    outcome: SweepOutcome


class EarlierSweeps:
    """The results of the sweeps that a spec learns from, which are read on construction.

    Attributes:
        sweeps: The earlier sweeps that have results.
        warnings: A problem for each earlier sweep that cannot guide the search.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.sweeps: list[EarlierSweep] = []
        self.warnings: list[Problem] = []
        self._redact = Redactor(spec.secrets)
        for store in stores(spec):
            with _redacted_errors(spec):
                self._read(store)

    def text(self) -> str:
        """Return a line that names each sweep with its number of trials."""
        sweeps = [f"{sweep.name} ({format_count(len(sweep.records), 'trial')})" for sweep in self.sweeps]
        return "Earlier results: " + ", ".join(sweeps)

    def _read(self, store: SweepStore) -> None:
        """Add one sweep to `sweeps` if any of its trials has reported, and warn if it cannot guide the search.

        Its trials are scored by this spec's first objective if they reported that metric, and otherwise by their own
        sweep's. Having no results is no cause for a warning in this sweep itself, or in one under `needs`, which will
        run first.
        """
        spec = self.spec
        history = store.history()
        is_this_sweep = (store.location, store.name) == (spec.settings.store_location, spec.settings.name)
        # A sweep that names itself learns from its own trials that lie outside the present space.
        records = _trials_outside_space(spec, history) if is_this_sweep else history.members
        if not any(record.reports for record in records):
            if not is_this_sweep and not _is_needed(spec, store):
                self._warn(f"{store.address} has no results yet, so nothing is learned from it.")
            return

        latest_run = history.runs[-1]
        objective = spec.settings.objective[0]
        has_objective = any(report_losses(record.reports[-1], [objective]) for record in records if record.reports)
        if not has_objective:
            objective = Objective.from_stored(latest_run.objective[0])
        history.judge_by([objective])  # so that the states are those under the objective that scores the trials
        self.sweeps.append(
            EarlierSweep(
                name=self._redact(store.name),
                recipe=latest_run.spec.get("recipe"),
                records=records,
                objective=objective,
            )
        )
        if spec.searched and _varied_keys(records).isdisjoint(axis_keys(spec.document.space)):
            self._warn(f"{store.name} varied none of this sweep's axes, so it cannot guide the search.")

    def _warn(self, text: str) -> None:
        self.warnings.append(_key_origin(self.spec).problem(self._redact(f"{KEY}: {text}")))


def stores(spec: Spec) -> list[SweepStore]:
    """Return the store of each sweep that the spec learns from, without reading a ledger.

    Raises SpecError for an entry that names no sweep, and for more than MAX_SWEEPS entries.
    """
    names = list(dict.fromkeys(spec.settings.search.learn_from))
    if len(names) > MAX_SWEEPS:
        raise SpecError(f"{KEY} may name at most {MAX_SWEEPS} sweeps.", _key_origin(spec))
    store_by_address: dict[str, SweepStore] = {}
    with _redacted_errors(spec):
        for name in names:
            store = _find_store(spec, name)
            store_by_address[store.address] = store
    return list(store_by_address.values())


def _key_origin(spec: Spec) -> Origin:
    """Return the place at which the spec sets `search.learn_from`."""
    return spec.document.settings[KEY].origin


@contextlib.contextmanager
def _redacted_errors(spec: Spec) -> Iterator[None]:
    """Raise errors again as a SpecError without secrets, since a sweep's name may hold a value from the environment."""
    redact = Redactor(spec.secrets)
    try:
        yield
    except SpecError as error:
        problems = [Problem(place=redact(problem.place), message=redact(problem.message)) for problem in error.problems]
        raise SpecError(problems) from None
    except StoreError as error:
        raise SpecError(redact(f"{KEY}: {error}"), _key_origin(spec)) from None


def _needed_stores(spec: Spec) -> dict[str, SweepStore]:
    """Return the store of each sweep under `needs`, by its name there."""
    upstreams = spec.document.upstream
    return {name: cast(_NeededSweep, upstream).outcome.store for name, upstream in upstreams.items()}


def _is_needed(spec: Spec, store: SweepStore) -> bool:
    """Tell whether the store is that of a sweep under `needs`, which runs before this one."""
    return any(needed.address == store.address for needed in _needed_stores(spec).values())


def _find_store(spec: Spec, name: str) -> SweepStore:
    """Return the store of the sweep that one entry of `search.learn_from` names.

    The entry is a name under `needs`, a spec file, or a sweep's folder or s3:// address. Anything else raises
    SpecError.
    """
    needed_stores = _needed_stores(spec)
    if name in needed_stores:
        return needed_stores[name]

    origin = _key_origin(spec)
    is_local_path = bool(name.strip()) and "\0" not in name and "://" not in name
    path = reading.locate(name, origin.folder) if is_local_path else None
    if path and os.path.isfile(path):
        return _store_of_spec_file(spec, path)
    if path or name.startswith("s3://"):
        store = SweepStore.at(str(path or name))
        if _is_needed(spec, store) or store.ledger.exists():
            return store

    hint = did_you_mean(name, needed_stores) or f" Paths start from {origin.folder}"
    raise SpecError(
        f"{KEY}: {format_value(name, limit=200)} is neither a spec, nor the folder of a sweep that has run, "
        f"nor a name in needs.{hint}",
        origin,
    )


def _store_of_spec_file(spec: Spec, path: Path) -> SweepStore:
    """Return the store of the sweep whose spec is at this path, from the first likely place that holds a ledger.

    A command that overrides `store` most likely did so for the earlier sweep too, so that place is tried first. Then
    come the place that the earlier spec names, and the store of this sweep. If none holds a ledger, the first is
    returned. Raises SpecError if the file is no valid spec, or if the sweep that is found is another spec's.
    """
    origin = _key_origin(spec)
    root = reading.read_file(path, origin)
    store_overrides = [node for node in spec.document.overrides if all(is_within(key, "store") for key in node.value)]
    candidates = []
    for overrides in (store_overrides, []):
        document = merge(root, path, overrides)
        settings, _ = loading.read_settings(document)
        if not settings:
            problem = origin.problem(f"{KEY} names a file that is no valid spec.")
            raise SpecError([problem, *document.problems[:MAX_PROBLEMS_SHOWN]])
        candidates.append(settings)
    candidates.append(candidates[0].model_copy(update={"store": spec.settings.store_location}))
    has_run = (place for place in candidates if SweepStore(place.store_location, place.name).ledger.exists())
    return spec_owner.own_store(document, next(has_run, candidates[0]), lambda: loading.load(path))


def _trials_outside_space(spec: Spec, history: History) -> list[TrialRecord]:
    """Return the stored trials that do not lie inside the spec's present space."""
    members = stored_trials.members(stored_trials.stored_configurations(spec, history), history)
    member_ids = {record.id for record, _ in members}
    return [record for record in history.trials.values() if record.id not in member_ids]


def _varied_keys(records: list[TrialRecord]) -> set[str]:
    """Return the keys on which some trial has another value than the first trial."""
    first_params = records[0].params
    return {key for record in records for key, value in record.params.items() if value != first_params.get(key)}
