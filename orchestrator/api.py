"""The Python API, and what the commands share with it."""

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.records import Pin
from orchestrator.results import view
from orchestrator.results.chain import Chain
from orchestrator.results.plan import Plan
from orchestrator.results.view import Results
from orchestrator.spec import loading
from orchestrator.spec.merging import Overrides, Source, read_document
from orchestrator.spec.settings import Settings, Tracking
from orchestrator.store.sweeps import SweepStore

if TYPE_CHECKING:
    from orchestrator.results.export import Export, Weights
    from orchestrator.results.scaling.fit import Fit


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
    return outcome.results


def results(spec: Source, overrides: Overrides = ()) -> Results:
    """The ranking, also during a run. `spec` may be the sweep's folder or s3:// address."""
    if not is_address(spec):
        return view.from_spec(Chain(spec, overrides, leaders=True).spec)
    store, _ = find(spec, overrides)
    return view.from_history(store, store.history())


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
    from orchestrator.data import tables
    from orchestrator.results.scaling import from_sweep, from_table
    from orchestrator.results.scaling.fit import Fit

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
    from orchestrator.store.journal import Journal
    from orchestrator.tracking.tracker import Tracker

    if not tracking.enabled:
        return "It is not attached to MLflow, since this sweep has `tracking: false`."
    if store.holder():
        return "It is not attached to MLflow, since the sweep is running. Repeat the command when it has ended."
    try:
        with contextlib.closing(Journal(store)) as journal:  # so that MLflow has only one writer
            journal.finish()
            tracker = Tracker(tracking, store)
            tracker.start(str(path))
            done = tracker.finish(journal.count, backlog=lambda: 0)
    except SweepError as error:
        return f"It is not attached to MLflow. {error}"
    if not done:
        return "It is not attached to MLflow. Repeat the command when the server is back."
    return f"It is attached to the parent run in MLflow at {tracker.address}"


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


def running(spec: Source, overrides: Overrides = ()) -> SweepStore | None:
    """The sweep of a chain that is running now, the last one first."""
    chain = [] if is_address(spec) else Chain(spec, overrides).settings()
    stores = (SweepStore(settings.store_location, settings.name) for settings in reversed(chain))
    return next((store for store in stores if store.ledger.exists() and store.holder()), None)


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
    return store, settings_of({"name": "stored", "recipe": "function", **stored}, overrides).tracking
