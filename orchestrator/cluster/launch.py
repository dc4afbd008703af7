"""Runs a spec's driver on Ray. Ray is imported only once there is work, or for a class that the spec names."""

import contextlib
import functools
import gc
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from orchestrator.chains.chain import Chain
from orchestrator.cluster import hooks, plugins
from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster
from orchestrator.core.redaction import Redactor
from orchestrator.driver import chain as driver_chain
from orchestrator.driver import logs
from orchestrator.driver import run as driver_run
from orchestrator.driver.loop import Driver
from orchestrator.driver.pool import Cluster
from orchestrator.driver.progress import Progress
from orchestrator.spec.sweep import Spec

if TYPE_CHECKING:
    from orchestrator.cluster.train import RayCluster

log = logging.getLogger(__name__)
RAY_ENV = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints its tables whatever the verbosity
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # SIGTERM is a pause, not a crash
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "31536000",  # the pool decides how long a group waits for nodes
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more actor for each slot, where the driver asks once for all
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it would print around the filter for secrets
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "31536000",  # the ledger is what a sweep resumes from
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_RESULT_BUFFER_LENGTH": "1000",
    "TUNE_WARN_INSUFFICIENT_RESOURCE_THRESHOLD_S": "31536000",
}


def run(
    chain: Chain, address: str | None = None, progress: bool = True, dashboard: bool = False, refresh: bool = False
) -> driver_run.Outcome:
    address, debug, preload = _address(address), logs.DebugLog(), preload_for(chain)
    with (
        contextlib.closing(Progress(progress)) as console,
        logs.capturing(console, debug, Redactor(driver_chain.secrets_of(chain))),
        _environment(address),
        contextlib.closing(_Session(address, dashboard, preload)) as session,
    ):
        hooks.warn_of_version()
        for stage in chain.stages[1:]:  # their mistakes must not wait until the earlier sweeps have run
            plugins.check(stage.spec)

        def connector(spec: Spec) -> driver_run.Connect:
            return functools.partial(session.connect, callbacks=plugins.callbacks(spec))

        return driver_chain.run(chain, connector, plugins.sampler_maker, debug, console, refresh)


@contextlib.contextmanager
def attached(address: str | None, preload: list[str]) -> Iterator[None]:
    """Connects this process as `run` would, for several runs and for questions between them."""
    address = _address(address)
    with _environment(address), contextlib.ExitStack() as stack:
        embedded = stack.enter_context(contextlib.closing(EmbeddedCluster(preload))) if address == "local" else None
        from orchestrator.cluster import connection

        stack.enter_context(connection.connected(embedded.wait()["address"] if embedded else address))
        yield


def preload_for(chain: Chain) -> list[str]:
    """What a head of our own imports once, for all its workers."""
    specs = [chain.spec, *(stage.spec for stage in chain.stages)]
    modules = (name for spec in specs for name in spec.cells[0].first.config.preload())
    return list(dict.fromkeys(["torch", "torch.distributed", *modules]))


def check_plugins(spec: Spec) -> None:
    with _environment(_address(None)):
        plugins.check(spec)


def _address(given: str | None) -> str | None:
    """None for the connection that this process already has, and `local` for a cluster of our own."""
    attached = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return None if attached else given or os.environ.get("RAY_ADDRESS") or "local"


@contextlib.contextmanager
def _environment(address: str | None) -> Iterator[None]:
    """Ray reads some of these when it is imported. They are undone afterwards, since the caller may be a notebook."""
    variables: Mapping[str, str] = RAY_ENV | (LOOPBACK_ENV if address == "local" else {})
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.__setitem__(name, value)


class _Session:
    """The connection and the worker groups, from the first sweep of a chain that has work to the end of the last."""

    def __init__(self, address: str | None, dashboard: bool, preload: list[str]) -> None:
        self._address, self._dashboard, self._preload = address, dashboard, preload
        self._stack, self._cluster = contextlib.ExitStack(), cast("RayCluster | None", None)

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def connect(self, driver: Driver, callbacks: list[Any]) -> Iterator[Cluster]:
        with contextlib.ExitStack() as stack:
            if not driver.handover.later:  # now, and not after the wait for the tracker
                stack.callback(self.close)
            self._driver = driver
            cluster = self._cluster = self._cluster or self._open()
            from orchestrator.cluster import connection, tune
            from orchestrator.cluster.callbacks import SpecCallbacks

            journal, gauges = driver.journal, connection.Gauges(driver.planner)
            connection.check_store_is_shared(journal.store)
            cluster.serve(driver.spec, gauges.publish)
            guarded = [SpecCallbacks(callbacks, journal.store)] if callbacks else []  # with any, Tune imports MLflow
            follower = tune.TuneFollower(journal.history, cluster.mailbox, guarded)
            follower.start(cluster.name, tempfile.mkdtemp(dir=cluster.scratch), connection.own_node_resource())
            stack.callback(follower.finish, hurry=lambda: driver.interrupts() > 1 or cluster.health.lost)
            journal.listeners += [follower.follow, gauges.follow]
            yield cluster

    def _open(self) -> "RayCluster":
        stack, address, embedded, handover = self._stack, self._address, None, self._driver.handover
        if address == "local":
            embedded = stack.enter_context(contextlib.closing(EmbeddedCluster(self._preload, self._dashboard)))
        from orchestrator.cluster import connection, train, tune  # noqa: F401 (imported while the head starts)

        hooks.warn_of_misfits()
        if embedded:
            address = embedded.wait()["address"]
            if embedded.wait()["dashboard"]:
                log.info(f"Ray dashboard: http://{embedded.wait()['dashboard']}")
        stack.enter_context(connection.connected(address))
        within = embedded.scratch if embedded else None  # which goes also when this process is killed
        scratch = stack.enter_context(tempfile.TemporaryDirectory("", "sweep-", within, ignore_cleanup_errors=True))
        gc.freeze()  # every slot waits while the collector walks Ray's modules and the spec's cells
        stack.callback(gc.unfreeze)
        cluster = train.RayCluster(handover.events, embedded is not None, scratch, f"sweep-{uuid.uuid4().hex[:8]}")
        stack.callback(lambda: cluster.close(2 if self._driver.interrupts() > 1 else 20))
        stack.callback(lambda: None if cluster.health.lost else handover.close())
        return cluster
