"""Runs all checks of `sweep doctor` in their order, and skips those that need something that has failed."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.chains import chain
from orchestrator.cluster import launch
from orchestrator.commands.doctor import versions, workers
from orchestrator.commands.doctor.check import Check, failed, passed, skipped
from orchestrator.core.errors import StoreError, SweepError
from orchestrator.core.redaction import Redactor
from orchestrator.driver.capacity import Capacity
from orchestrator.spec.settings import Settings, Tracking
from orchestrator.spec.sweep import Spec
from orchestrator.store import checkup
from orchestrator.store.backends.factory import open_files
from orchestrator.tracking.mlflow.checkup import try_tracker
from orchestrator.tracking.mlflow.target import target

STORE_PATIENCE = 10.0  # seconds
MAX_TRACKER_ERROR_CHARACTERS = 400


def run_checks(source: str | None, overrides: Sequence[str], address: str | None) -> Iterator[Check]:
    """Yield each check's result as soon as it is known. The checks leave nothing in the store.

    `source` is the spec whose store, tracker and resources are checked, or None for the defaults. `address` is the Ray
    cluster's, or None for the cluster that `sweep run` would use.
    """
    with tempfile.TemporaryDirectory(prefix="sweep-doctor-") as scratch:
        spec = chain.load(source or workers.small_sweep(Path(scratch)), overrides)
        redact = Redactor(spec.secrets)
        for check in _all_checks(spec, bool(source), Path(scratch), address):
            yield check._replace(detail=redact(check.detail))


def _all_checks(spec: Spec, is_users_spec: bool, scratch: Path, address: str | None) -> Iterator[Check]:
    """Yield the checks of the store, the tracker, the cluster, its versions and its workers."""
    with contextlib.ExitStack() as cleanup:
        store_check, probe_store = _check_store(spec.settings.store_location, cleanup)
        yield store_check
        yield _check_tracker(spec.settings, scratch, has_store=bool(probe_store))
        try:
            cleanup.enter_context(launch.attached(address, workers.PRELOAD))
        except SweepError as error:
            yield failed("cluster", error)
            yield from skipped(("versions", *workers.CHECK_NAMES), lacking="cluster")
            return
        from orchestrator.cluster import nodes  # it imports Ray, which must wait until `attached` has set its variables

        capacity = nodes.capacity()
        yield _check_cluster(capacity)
        checked_nodes: set[str] = set()
        yield from versions.check_new_nodes(checked_nodes)
        if not probe_store:
            yield from skipped(workers.CHECK_NAMES, lacking="store")
            return
        yield from workers.check_workers(spec, is_users_spec, scratch, probe_store, capacity)
        yield from versions.check_new_nodes(checked_nodes)  # an autoscaler may have added some for the workers


def _check_store(location: str, cleanup: contextlib.ExitStack) -> tuple[Check, str | None]:
    """Try the store in a folder of the doctor's own. Return the result, and that folder's address if it passed.

    `cleanup` deletes the folder, and any local folders that had to be created for it.
    """
    probe_folder = f".doctor-{uuid.uuid4().hex[:8]}"
    try:
        files = open_files(location, patience=STORE_PATIENCE)
        cleanup.enter_context(contextlib.suppress(StoreError))  # a store that fails the check may fail the cleanup too
        root = files.local()
        new_folders = _missing_folders(root) if root else []
        for folder in new_folders:
            cleanup.callback(_remove_if_empty, folder)
        cleanup.callback(files.delete, probe_folder)
        checkup.try_conditional_writes(files, probe_folder)
        checkup.try_deletes(files, probe_folder)
    except SweepError as error:
        return failed("store", f"{location}: {error}"), None
    subject = f"{location}, a new folder," if new_folders else location
    return passed("store", f"{subject} takes conditional writes, and deletes"), files.address(probe_folder)


def _missing_folders(path: Path) -> list[Path]:
    """Return the folders that would have to be created for a path, the outermost first."""
    return [folder for folder in (*reversed(path.parents), path) if not folder.exists()]


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _check_tracker(settings: Settings, scratch: Path, has_store: bool) -> Check:
    """Try writing a run to MLflow.

    If the settings name a local database that does not exist yet, it is not created, and one in `scratch` is tried
    instead. In that case the check is skipped unless the store has passed its own, as `has_store` says.
    """
    if not settings.tracking.enabled:
        return Check(name="tracker", status="skipped", detail="tracking is off.")
    configured = target(settings.tracking, settings.store_location)
    if configured.database and not configured.database.exists():
        if not has_store:
            return skipped(["tracker"], lacking="store")[0]
        tried = target(Tracking(uri=f"sqlite:///{scratch}/mlflow.db"), "")
        subject = f"{configured.shown} is still to be made. A database like it"
    else:
        tried = configured
        subject = f"MLflow at {configured.shown}"
    try:
        try_tracker(tried, settings.tracking.experiment or settings.name)
    except Exception as error:
        return failed("tracker", f"MLflow at {configured.shown}: {str(error)[:MAX_TRACKER_ERROR_CHARACTERS]}")
    return passed("tracker", f"{subject} takes a run, a metric and an artifact")


def _check_cluster(capacity: Capacity) -> Check:
    """Describe the cluster, and fail if Ray does not see the GPUs of a Slurm job."""
    if os.environ.get("SLURM_GPUS_ON_NODE") and capacity.accelerator == "cpu":
        return failed("cluster", f"Slurm has allotted GPUs, but Ray {capacity}.", advice_topic="device")
    return passed("cluster", f"Ray {capacity}")
