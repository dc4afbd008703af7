"""`sweep doctor`: tries the store, the tracker and the cluster as a sweep would use them."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.chains import chain
from orchestrator.cluster import hooks, launch
from orchestrator.commands.doctor import workers
from orchestrator.commands.doctor.check import Check, failed, skipped
from orchestrator.core.errors import StoreError, SweepError
from orchestrator.core.formatting import format_count
from orchestrator.core.redaction import Redactor
from orchestrator.spec.settings import Settings, Tracking
from orchestrator.spec.sweep import Spec
from orchestrator.store import checkup
from orchestrator.store.backends.files import open_files
from orchestrator.tracking.mlflow.checkup import try_tracker
from orchestrator.tracking.mlflow.target import target

STORE_PATIENCE = 10.0  # seconds


def checks(source: str | None, overrides: Sequence[str], address: str | None) -> Iterator[Check]:
    """Each as soon as it is known. Nothing stays in the store."""
    with tempfile.TemporaryDirectory(prefix="sweep-doctor-") as scratch:
        spec = chain.load(source or workers.small_sweep(Path(scratch)), overrides)
        redact = Redactor(spec.secrets)
        for check in _checks(spec, bool(source), Path(scratch), address):
            yield check._replace(detail=redact(check.detail))


def _checks(spec: Spec, given: bool, scratch: Path, address: str | None) -> Iterator[Check]:
    location, folder = spec.settings.store_location, f".doctor-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        try:
            files = open_files(location, patience=STORE_PATIENCE)
            stack.enter_context(contextlib.suppress(StoreError))
            new = [x for x in (*reversed(root.parents), root) if not x.exists()] if (root := files.local()) else []
            for made in new:
                stack.callback(_remove_if_empty, made)
            stack.callback(files.delete, folder)
            checkup.try_conditional_writes(files, folder)
            checkup.try_deletes(files, folder)
            store = files.address(folder)
            yield Check(
                "store", "ok", f"{location}{', a new folder,' * bool(new)} takes conditional writes, and deletes"
            )
        except SweepError as error:
            store = None
            yield failed("store", f"{location}: {error}")
        yield _tracker(spec.settings, scratch, has_store=bool(store))
        try:
            stack.enter_context(launch.attached(address, workers.PRELOAD))
        except SweepError as error:
            yield failed("cluster", error)
            yield from skipped(("versions", *workers.NAMES), "cluster")
            return
        from orchestrator.cluster import connection

        capacity, seen = connection.capacity(), set[str]()
        if os.environ.get("SLURM_GPUS_ON_NODE") and capacity.accelerator == "cpu":
            yield failed("cluster", f"Slurm has allotted GPUs, but Ray {capacity}.", "device")
        else:
            yield Check("cluster", "ok", f"Ray {capacity}")
        yield from _versions(seen)
        if store:
            yield from workers.checks(spec, given, scratch, store, capacity)
            yield from _versions(seen)  # of the nodes that an autoscaler has added
        else:
            yield from skipped(workers.NAMES, "store")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _tracker(settings: Settings, scratch: Path, has_store: bool) -> Check:
    if not settings.tracking.enabled:
        return Check("tracker", "skipped", "tracking is off.")
    real = tried = target(settings.tracking, settings.store_location)
    if real.database and not real.database.exists():  # a sweep will make it
        if not has_store:
            return skipped(("tracker",), "store")[0]
        tried = target(Tracking(uri=f"sqlite:///{scratch}/mlflow.db"), "")
    try:
        try_tracker(tried, settings.tracking.experiment or settings.name)
    except Exception as error:
        return failed("tracker", f"MLflow at {real.shown}: {str(error)[:400]}")
    where = f"MLflow at {real.shown}" if tried is real else f"{real.shown} is still to be made. A database like it"
    return Check("tracker", "ok", f"{where} takes a run, a metric and an artifact")


def _versions(seen: set[str]) -> Iterator[Check]:
    from orchestrator.commands.doctor import versions

    own, others = versions.on_nodes(but=seen)
    if not others:
        return
    seen.update(others)
    faults = list(versions.differences(own, others))
    faults += [f"This is Ray {hooks.version()}, and only {hooks.TESTED} has been tested."] * (not hooks.is_tested())
    listed = ", ".join(f"{name} {version}" for name, version in own.items())
    if faults:
        yield failed("versions", "\n".join(faults))
    else:
        yield Check("versions", "ok", f"{listed}, on {format_count(len(others), 'node')}")
