"""Finds the sweep that a command's argument means: a spec, or the folder or s3:// address of a stored sweep.

"Folder" below stands for both kinds of address. A sweep's latest run is the last call of `sweep run` on it.
"""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from orchestrator.chains.chain import Chain
from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.outcomes import spec_owner, sweep_outcome
from orchestrator.outcomes.proxy_sweeps import running_rung
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec import loading
from orchestrator.spec.document import Document
from orchestrator.spec.merging import Overrides, Source, read_document
from orchestrator.spec.settings import Settings, Tracking
from orchestrator.store.sweeps import SweepStore

# Commands that are given no spec load this one, to get the default store and tracker with any overrides.
MINIMAL_SPEC = {"name": "any", "recipe": "function"}
FROM_LATEST_RUN = "No stored trial lies inside this spec as it is now, so this is from the sweep's latest run."


class TrackedSweep(NamedTuple):
    """Where a sweep is stored, and how it is tracked."""

    store: SweepStore
    tracking: Tracking


def is_address(source: Source) -> bool:
    """Tell whether an argument is a folder or an s3:// address, as opposed to a spec."""
    if isinstance(source, Mapping):
        return False
    return str(source).startswith("s3://") or os.path.isdir(source)


def settings_of(source: Source, overrides: Overrides = ()) -> Settings:
    """Return a spec's settings for the sweep as a whole, such as its name, store and tracking, or raise SpecError.

    No trial is built, so this works after the sweep's data or code has gone.
    """
    return _valid_settings(read_document(source, overrides or ()))


def sweep_of(source: Source, overrides: Overrides = (), to_delete: bool = False) -> TrackedSweep:
    """Return where a spec's sweep is stored and how it is tracked, whether or not it has run.

    Raises SpecError if the sweep in that place is another spec's. With `to_delete`, a doubt is enough for that.
    """
    document = read_document(source, overrides or ())
    settings = _valid_settings(document)
    store = spec_owner.own_store(document, settings, lambda: Chain(source, overrides).spec, to_delete)
    return TrackedSweep(store=store, tracking=settings.tracking)


def _valid_settings(document: Document) -> Settings:
    settings, _ = loading.read_settings(document)
    if settings is None or document.problems:
        raise SpecError(document.problems)
    return settings


def find_store(source: Source, overrides: Overrides = ()) -> SweepStore:
    """Return the store of a sweep, without reading its ledger. Raises SpecError if the sweep has never run."""
    if is_address(source):
        return _require_ledger(SweepStore.at(str(source)))
    return _require_ledger(sweep_of(source, overrides).store)


def find_tracked(source: Source, overrides: Overrides = ()) -> TrackedSweep:
    """Return the store and the tracking settings of a sweep, or raise SpecError if it has never run.

    For a folder, the settings are those of the sweep's latest run, and only `tracking` may be overridden.
    """
    if not is_address(source):
        sweep = sweep_of(source, overrides)
        _require_ledger(sweep.store)
        return sweep
    store = find_store(source)
    if any(not str(override).startswith("tracking") for override in overrides or ()):
        raise SpecError("With a sweep's folder only `tracking` can be overridden. Give the spec for other keys.")
    spec = dict(MINIMAL_SPEC)
    runs = store.history().runs
    if runs and "tracking" in runs[-1].spec:
        spec["tracking"] = runs[-1].spec["tracking"]
    return TrackedSweep(store=store, tracking=settings_of(spec, overrides).tracking)


def find_remains(source: Source, overrides: Overrides = ()) -> TrackedSweep:
    """Return the store and the tracking of a sweep that is to be deleted, and may be damaged or half deleted.

    If a folder's ledger cannot be read, the default tracking applies.
    """
    is_folder = is_address(source)
    if is_folder:
        sweep = TrackedSweep(store=SweepStore.at(str(source)), tracking=settings_of(MINIMAL_SPEC, overrides).tracking)
    else:
        sweep = sweep_of(source, overrides, to_delete=True)
    store = sweep.store
    store.check_format()
    if not store.is_sweep():
        raise SpecError(f"No sweep has run at {store.address}. `sweep list` shows those of a store.")
    try:
        if is_folder and store.ledger.exists():
            return find_tracked(source, overrides)
    except StoreDamaged:
        pass
    return sweep


def find_running_stage(source: Source, overrides: Overrides = ()) -> SweepStore | None:
    """Return the store of the sweep that is running now, among a spec's own and those that it needs (its chain).

    That may be a rung of a proxy. Return None if none of them is running. A folder names no chain, but only its rungs.
    """
    if is_address(source):
        return running_rung(find_store(source))
    running = Chain(source, overrides).running()
    return running[1] if running else None


def store_location(argument: str | None) -> str:
    """Return the location of a whole store, given the store itself, one of its sweeps, a spec, or nothing."""
    if not argument:
        return settings_of(MINIMAL_SPEC).store_location
    if not is_address(argument):
        if not os.path.exists(argument):
            raise SpecError(f"There is no folder {argument}.")
        return settings_of(argument).store_location
    location = argument.rstrip("/") if "://" in argument else os.path.abspath(argument)
    is_whole_bucket = location.startswith("s3://") and location.count("/") == 2
    if is_whole_bucket:
        return location
    sweep = SweepStore.at(location)
    return sweep.location if sweep.is_sweep() else location


def read_outcome(source: Source, overrides: Overrides = ()) -> SweepOutcome:
    """Return the stored trials inside a spec's space, or for a folder those of the sweep's latest run."""
    if not is_address(source):
        # With `leaders`, a value that the spec takes from an unfinished sweep comes from its best trial so far.
        return Chain(source, overrides, leaders=True).results
    store = find_tracked(source, overrides).store
    return sweep_outcome.from_history(store, store.history())


def read_outcome_or_latest_run(source: Source, overrides: Overrides = ()) -> SweepOutcome:
    """Return a spec's stored trials. If it has none, as after an edit to its code, return those of its latest run."""
    outcome = read_outcome(source, overrides)
    if outcome.records:
        return outcome
    latest = sweep_outcome.from_history(outcome.store, outcome.history)
    latest.spec_warnings = [*latest.spec_warnings, FROM_LATEST_RUN]
    return latest


def tracking_of(outcome: SweepOutcome, source: Source, overrides: Overrides = ()) -> Tracking:
    """Return how the sweep behind an outcome is tracked, given the arguments that the outcome was read with."""
    return outcome.tracking or find_tracked(source, overrides).tracking


def _require_ledger(store: SweepStore) -> SweepStore:
    """Return the store, after checking that it holds a sweep in a format that this release reads."""
    store.check_format()
    if not store.ledger.exists():
        raise SpecError(f"No sweep has run at {store.address}.")
    return store


def require_evaluation(name: str, known_names: Collection[str]) -> None:
    """Raise SpecError unless the name that was given for `--evaluation` is one of the sweep's."""
    if name not in known_names:
        known = ", ".join(known_names) or "none"
        raise SpecError(f"--evaluation is {name}, but the sweep has no evaluation of that name. It has {known}.")
