"""The Python API, and what the commands share with it."""

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.api.results_object import Results
from orchestrator.chains.chain import Chain
from orchestrator.core.errors import SpecError, StoreDamaged, SweepError
from orchestrator.core.records import Pin
from orchestrator.outcomes import sweep_outcome
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.planning.plan import Plan
from orchestrator.spec import loading
from orchestrator.spec.merging import Overrides, Source, read_document
from orchestrator.spec.settings import Settings, Tracking
from orchestrator.store.claim import Claim
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import target

if TYPE_CHECKING:
    from orchestrator.analysis.scaling.fit import Fit
    from orchestrator.reporting.export import Export, Weights

LATEST_RUN = "No stored trial lies inside this spec as it is now, so this is from the sweep's latest run."
NO_SPEC = {"name": "any", "recipe": "function"}  # for commands that need only the usual store and tracker


def plan(spec: Source, overrides: Overrides = ()) -> Plan:
    """Validate a spec, and say what would run and what is done. Writes nothing.

    `spec` is a path or a dict. `overrides` is a list of "KEY=VALUE", or a dict of dotted keys.
    Raises SpecError with every mistake.
    """
    chain = Chain(spec, overrides)
    loaded, earlier = chain.spec, chain.stages[:-1]
    for stage in chain.stages:
        if stage.spec.settings.tune.callbacks or not stage.spec.settings.search.kind:
            from orchestrator.cluster import launch

            launch.check_plugins(stage.spec)
    return Plan(loaded, [Plan(x.spec, finished=bool(x.results.best and not x.unfinished)) for x in earlier])


def run(
    spec: Source, overrides: Overrides = (), *, address: str | None = None, progress: bool = True, refresh: bool = False
) -> Results:
    """Run the trials that the store lacks, first those of needed sweeps, and give the ranking.

    In a dict, `function` may be the function itself, also one from a notebook's cell or from `__main__`.
    It uses this process's Ray connection, or `address`, or else starts a cluster of its own.
    With `refresh`, stale trials run again. After Ctrl-C it pauses the trials and raises KeyboardInterrupt.
    """
    from orchestrator.cluster import launch

    outcome = launch.run(Chain(spec, overrides), address, progress, refresh=refresh)
    if outcome.signal:
        raise KeyboardInterrupt if outcome.signal == signal.SIGINT else SystemExit(outcome.status)
    if outcome.failure:
        errors = [trial["error"] for trial in outcome.results.trials if trial["state"] == "failed"]
        raise SweepError("\n".join([outcome.failure, *errors[-1:]]))
    return Results.of(outcome.results)


def results(spec: Source, overrides: Overrides = ()) -> Results:
    """The ranking, also during a run. `spec` may be the sweep's folder or s3:// address."""
    if not is_address(spec):
        return Results.of(sweep_outcome.from_spec(Chain(spec, overrides, leaders=True).spec))
    store, _ = find(spec, overrides)
    return Results.of(sweep_outcome.from_history(store, store.history()))


def fit(
    source: Source,
    overrides: Overrides = (),
    *,
    size: str | None = None,
    tokens: str | None = None,
    score: str | None = None,
    tuned: Sequence[str] | None = None,
    at: tuple[float, float] | None = None,
    compute: float | None = None,
) -> "Fit":
    """Fit scaling laws to a sweep or to a table. `at` is a size with its tokens, and `compute` a budget in FLOPs.

    For a table, `overrides` choose its rows, as in "corpus=c4". Raises SpecError where no law can be trusted.
    """
    from orchestrator.analysis.scaling import from_sweep, from_table
    from orchestrator.analysis.scaling.fit import Fit
    from orchestrator.data import tables

    tuned = [tuned] if isinstance(tuned, str) else tuned
    if isinstance(source, Mapping) or tables.suffix(str(source)) not in from_table.SUFFIXES:
        ladder = from_sweep.read(results(source, overrides), size, tokens, score, tuned)
    else:
        ladder = from_table.read(str(source), size, tokens, score, tuned or (), from_table.conditions(overrides))
    found = Fit(ladder, at, compute)
    found.to_json()  # so that whatever is refused is refused here
    return found


def attach(path: Path, store: SweepStore, tracking: Tracking) -> str:
    """Add a file to the sweep's MLflow parent run. Gives a sentence that says so, or why not."""
    if not tracking.enabled:
        return "It is not attached to MLflow, since this sweep has `tracking: false`."
    if store.holder():
        return "It is not attached to MLflow, since the sweep is running. Repeat the command when it has ended."
    try:
        done = _write_to_mlflow(store, tracking, str(path))
    except SweepError as error:
        return f"It is not attached to MLflow. {error}"
    if not done:
        return "It is not attached to MLflow. Repeat the command when the server is back."
    return f"It is attached to the parent run in MLflow at {target(tracking, store.location).shown}"


def catch_up_mlflow(store: SweepStore, tracking: Tracking) -> None:
    """Before its table is opened. The UI works without, as on a store that cannot be written to."""
    from orchestrator.tracking.tracker import Tracker

    with contextlib.suppress(SweepError):
        tracker = Tracker(target(tracking, store.location), tracking, store)
        if store.is_sweep() and not store.holder() and not tracker.is_up_to_date(store.history().count):
            _write_to_mlflow(store, tracking)


def _write_to_mlflow(store: SweepStore, tracking: Tracking, *attach: str) -> bool:
    """It holds the sweep, so that MLflow has only one writer. The ledger is left as it is."""
    from orchestrator.tracking.tracker import Tracker

    claim = Claim(store.files, store.claims, after=store.ledger.last_epoch())
    try:
        (tracker := Tracker(target(tracking, store.location), tracking, store)).start(*attach)
        return tracker.finish(store.history().count, backlog=lambda: 0)
    finally:
        claim.release()


@contextlib.contextmanager
def retrained(export: "Export", address: str | None = None) -> Iterator["Weights"]:
    """Train a trial again, in a store of its own inside the sweep's folder, which every worker can reach.

    That store is deleted once the weights have been used. After an interrupt it stays, and the next call goes on.
    """
    from orchestrator.store.journal import Journal

    home, history = export.results.store, export.results.history
    folder = f"{home.name}/retraining/{export.record.id}"
    store = SweepStore(home.files.address(folder), "retraining")
    spec = export.retraining_spec(store)
    with contextlib.closing(Journal(store)) as journal:
        for name, commit in history.pins.items() - journal.history.pins.items():
            journal.emit(Pin(name, "", commit))
        journal.flush()
    yield export.retrained_weights(run(spec, address=address))
    home.files.delete(folder)


def is_address(spec: Source) -> bool:
    return not isinstance(spec, Mapping) and (str(spec).startswith("s3://") or os.path.isdir(spec))


def settings_of(spec: Source, overrides: Overrides = ()) -> Settings:
    """Without the trials, so that a sweep can be stopped or reset after its data or code has gone."""
    document = read_document(spec, overrides or ())
    settings, _ = loading.read_settings(document)
    if settings is None or document.problems:
        raise SpecError(document.problems)
    return settings


def locate(spec: Source, overrides: Overrides = ()) -> SweepStore:
    """A sweep that has run. Its ledger is not read."""
    if is_address(spec):
        return _having_run(SweepStore.at(str(spec)))
    settings = settings_of(spec, overrides)
    return _having_run(SweepStore(settings.store_location, settings.name))


def results_of_any_run(spec: Source, overrides: Overrides = ()) -> SweepOutcome:
    """Where a spec has no stored trial, as after an edit to its code, these are the results of its latest run."""
    found: SweepOutcome = results(spec, overrides)
    if found.records:
        return found
    found = sweep_outcome.from_history(found.store, found.history)
    found.spec_warnings = [*found.spec_warnings, LATEST_RUN]
    return found


def store_location(given: str | None) -> str:
    """From a store, one of its sweeps, or a spec."""
    if not given:
        return settings_of(NO_SPEC).store_location
    if not is_address(given):
        if not os.path.exists(given):
            raise SpecError(f"There is no folder {given}.")
        return settings_of(given).store_location
    location = given.rstrip("/") if "://" in given else os.path.abspath(given)
    is_bucket = location.startswith("s3://") and location.count("/") == 2
    return location if is_bucket or not SweepStore.at(location).is_sweep() else SweepStore.at(location).location


def update(spec: Source, overrides: Overrides = ()) -> dict[str, Any]:
    """Hand an edit to the running sweep. Gives its `text`, `changes` and `warnings`, or raises its refusal."""
    from orchestrator.spec import edits
    from orchestrator.store.requests import Requests

    remarks = []
    if is_address(spec):
        store, layers = locate(spec), read_document({}, overrides)
        if layers.problems or not layers.overrides:
            raise SpecError(layers.problems or "With a sweep's folder, give the keys to change, as KEY=VALUE.")
        edit = edits.of_overrides(layers.overrides)
    else:
        chain = Chain(spec, overrides)
        stage, store = chain.running() or (
            chain.stages[-1],
            chain.stores().get(chain.stages[-1]) or locate(spec, overrides),
        )
        if stage.document.problems:
            raise SpecError(stage.document.problems)
        edit = edits.of_document(stage.document)
        remarks = [f"Only {store.name} is updated, since it runs now. The sweeps after it are not."] * (
            stage is not chain.stages[-1]
        )
    if not (holder := store.holder()):
        raise SpecError(f"{store.name} is not running at {store.address}. `sweep run` takes an edited spec too.")
    answer = Requests(store, holder["epoch"]).update(edit)
    if "refusal" in answer:
        raise SpecError(f"{answer['refusal']}\nThe update is refused, and {store.name} goes on as it was.")
    return answer | {"warnings": [*answer["warnings"], *remarks]}


def running(spec: Source, overrides: Overrides = ()) -> SweepStore | None:
    """The sweep of a chain that is running now."""
    found = None if is_address(spec) else Chain(spec, overrides).running()
    return found[1] if found else None


def _having_run(store: SweepStore) -> SweepStore:
    store.check_format()
    if not store.ledger.exists():
        raise SpecError(f"No sweep has run at {store.address}.")
    return store


def find(spec: Source, overrides: Overrides = ()) -> tuple[SweepStore, Tracking]:
    """The same, and where it is tracked."""
    if not is_address(spec):
        settings = settings_of(spec, overrides)
        return _having_run(SweepStore(settings.store_location, settings.name)), settings.tracking
    store = locate(spec)
    if any(not str(item).startswith("tracking") for item in overrides or ()):
        raise SpecError("With a sweep's folder only `tracking` can be overridden. Give the spec for other keys.")
    runs = store.history().runs
    stored = {key: value for key, value in (runs[-1].spec if runs else {}).items() if key == "tracking"}
    return store, settings_of(NO_SPEC | stored, overrides).tracking


def find_remains(spec: Source, overrides: Overrides = ()) -> tuple[SweepStore, Tracking]:
    """The same for a sweep that may be damaged, or half deleted."""
    settings = settings_of(NO_SPEC if is_address(spec) else spec, overrides)
    store = SweepStore.at(str(spec)) if is_address(spec) else SweepStore(settings.store_location, settings.name)
    store.check_format()
    if not store.is_sweep():
        raise SpecError(f"No sweep has run at {store.address}. `sweep list` shows those of a store.")
    with contextlib.suppress(StoreDamaged):
        return find(spec, overrides) if is_address(spec) and store.ledger.exists() else (store, settings.tracking)
    return store, settings.tracking
