"""Runs a spec's driver on Ray. Ray is imported only once there is work, or for a class that the spec names.

A chain is a sweep together with the earlier sweeps whose results it needs, and each of these sweeps is a stage. An
embedded cluster is a Ray head that this process starts and ends.
"""

import contextlib
import functools
import gc
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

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
from orchestrator.driver.shares.tenants import Board
from orchestrator.driver.stale_trials import OnStale
from orchestrator.spec.sweep import Spec

if TYPE_CHECKING:
    from ray.tune import Callback

    from orchestrator.cluster.train import RayCluster

log = logging.getLogger(__name__)

EMBEDDED = "local"  # the address that asks for a cluster of our own
CLOSE_TIMEOUT = 20.0  # seconds for which the worker groups may take to end
HURRIED_CLOSE_TIMEOUT = 2.0  # after a second interrupt
_ONE_YEAR = "31536000"  # seconds, for intervals that should never pass
RAY_ENV = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints its tables whatever the verbosity
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # SIGTERM is a pause, not a crash
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": _ONE_YEAR,  # the pool decides how long a group waits for nodes
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more actor for each slot, where the driver asks once for all
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it would print around the filter for secrets
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": _ONE_YEAR,  # the ledger is what a sweep resumes from
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_RESULT_BUFFER_LENGTH": "1000",
    "TUNE_WARN_INSUFFICIENT_RESOURCE_THRESHOLD_S": _ONE_YEAR,
}


def run(
    chain: Chain,
    address: str | None = None,
    progress: bool = True,
    dashboard: bool = False,
    on_stale: OnStale = OnStale.RERUN,
) -> driver_run.Outcome:
    """Run the sweeps of a chain on one cluster, and return the outcome.

    Args:
        address: The cluster's address. By default it is this process's connection, $RAY_ADDRESS or an embedded one.
        progress: Whether to show the progress on the console.
        dashboard: Whether an embedded cluster starts Ray's dashboard.
        on_stale: What to do with stored trials whose inputs have changed since they ran.
    """
    address = _choose_address(address)
    debug_log = logs.DebugLog()
    preload = preload_for(chain)
    with (
        contextlib.closing(Progress(progress)) as console,
        logs.capturing(console, debug_log, Redactor(driver_chain.secrets_of(chain))),
        _ray_environment(address),
        contextlib.closing(_Session(address, dashboard, preload)) as session,
    ):
        hooks.warn_if_untested()
        for stage in chain.stages[1:]:  # their mistakes must not wait until the earlier sweeps have run
            plugins.check(stage.spec)

        def connector(spec: Spec) -> driver_run.Connect:
            return functools.partial(session.connect, callbacks=plugins.callbacks(spec))

        return driver_chain.run(chain, connector, plugins.sampler_maker, debug_log, console, on_stale)


@contextlib.contextmanager
def attached(address: str | None, preload: list[str]) -> Iterator[None]:
    """Connect this process to a cluster for the duration of the block, choosing the cluster as `run` would.

    Calls of `run` inside the block share this connection, and the cluster can be queried between them. `preload` names
    the modules that an embedded head imports for its workers.
    """
    address = _choose_address(address)
    with _ray_environment(address), contextlib.ExitStack() as stack:
        embedded = None
        if address == EMBEDDED:
            embedded = stack.enter_context(contextlib.closing(EmbeddedCluster(preload)))
        from orchestrator.cluster import connection  # Ray is imported while the head starts

        if embedded:
            address = embedded.wait()["address"]
        stack.enter_context(connection.connected(address))
        yield


def preload_for(chain: Chain) -> list[str]:
    """Return the modules that an embedded head imports once, for all the workers of a chain."""
    modules = ["torch", "torch.distributed"]
    for spec in [chain.spec, *(stage.spec for stage in chain.stages)]:
        modules += spec.cells[0].first.config.preload()
    return list(dict.fromkeys(modules))


def check_plugins(spec: Spec) -> None:
    """Raise SpecError if a Tune callback or a sampler class that the spec names cannot be used.

    The check may import Ray, which reads some environment variables only then. So they are set as for a later run.
    """
    with _ray_environment(_choose_address(None)):
        plugins.check(spec)


def _choose_address(given: str | None) -> str | None:
    """Return the address to connect to, or EMBEDDED, or None if this process is connected already.

    An existing connection wins even over a given address.
    """
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if is_connected:
        return None
    return given or os.environ.get("RAY_ADDRESS") or EMBEDDED


@contextlib.contextmanager
def _ray_environment(address: str | None) -> Iterator[None]:
    """Set Ray's environment variables, some of which it reads when it is imported.

    They are restored afterwards, since the caller may be a notebook.
    """
    variables = RAY_ENV | LOOPBACK_ENV if address == EMBEDDED else RAY_ENV
    values_before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in values_before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class _Session:
    """The connection and the worker groups, from the first sweep of a chain that has work to the end of the last."""

    def __init__(self, address: str | None, dashboard: bool, preload: list[str]) -> None:
        self._address = address
        self._dashboard = dashboard
        self._preload = preload
        self._cleanup = contextlib.ExitStack()
        self._cluster: RayCluster | None = None
        self._board: Board | None = None

    def close(self) -> None:
        """End the worker groups, the connection and an embedded cluster. A second call does nothing."""
        self._cleanup.close()

    @contextlib.contextmanager
    def connect(self, driver: Driver, callbacks: list["Callback"]) -> Iterator[Cluster]:
        """Yield the cluster for one sweep, while Tune and the gauges follow that sweep's ledger.

        The first call opens the cluster, and the block of the chain's last sweep closes it.
        """
        with contextlib.ExitStack() as stack:
            is_last_sweep = not driver.handover.later
            if is_last_sweep:  # so that the cluster ends now, and not after the wait for the tracker
                stack.callback(self.close)
            self._driver = driver
            if not self._cluster:
                self._cluster = self._open_cluster()
            cluster = self._cluster
            from orchestrator.cluster import nodes, tune
            from orchestrator.cluster.callbacks import SpecCallbacks
            from orchestrator.cluster.data_tasks import RayDataTasks
            from orchestrator.cluster.gauges import Gauges

            journal = driver.journal
            nodes.check_store_is_shared(journal.store)
            cluster.serve(driver.spec)
            driver.board = self._board
            driver.data.run_task = stack.enter_context(contextlib.closing(RayDataTasks(cluster))).run

            # Tune gets no relay unless the spec has callbacks, since it imports MLflow as soon as it has any callback.
            tune_callbacks = [SpecCallbacks(callbacks, journal.store)] if callbacks else []
            follower = tune.TuneFollower(journal.history, cluster.mailbox, tune_callbacks)
            follower.start(cluster.name, tempfile.mkdtemp(dir=cluster.scratch), nodes.this_node_resource())
            stack.callback(follower.finish, hurry=lambda: self._is_hurried() or cluster.health.lost)

            gauges = stack.enter_context(contextlib.closing(Gauges(driver.spec.settings.name, journal.history)))
            journal.listeners += [follower.follow, gauges.follow]
            gauges.start()
            yield cluster

    def _is_hurried(self) -> bool:
        """Tell whether the user has interrupted twice, and so wants the run to end at once."""
        return self._driver.interrupts() > 1

    def _open_cluster(self) -> "RayCluster":
        """Connect to Ray, after starting an embedded cluster if one is wanted, and start the mailbox."""
        cleanup = self._cleanup
        handover = self._driver.handover
        embedded = None
        if self._address == EMBEDDED:
            embedded = cleanup.enter_context(contextlib.closing(EmbeddedCluster(self._preload, self._dashboard)))
        from orchestrator.cluster import connection, train, tune  # noqa: F401 (imported while the head starts)

        hooks.warn_of_missing_names()
        address = self._address
        if embedded:
            head = embedded.wait(is_interrupted=lambda: self._driver.interrupts() > 0)
            address = head["address"]
            if head["dashboard"]:
                log.info(f"Ray dashboard: http://{head['dashboard']}")
        cleanup.enter_context(connection.connected(address))

        # An embedded head removes its own folder even when this process is killed.
        scratch_parent = embedded.scratch if embedded else None
        scratch_folder = tempfile.TemporaryDirectory(prefix="sweep-", dir=scratch_parent, ignore_cleanup_errors=True)
        scratch = cleanup.enter_context(scratch_folder)
        # Otherwise every worker group would wait for the driver while its collector walks Ray's modules and the spec.
        gc.freeze()
        cleanup.callback(gc.unfreeze)
        cluster = train.RayCluster(
            events=handover.events,
            embedded=embedded is not None,
            scratch=scratch,
            name=f"sweep-{uuid.uuid4().hex[:8]}",
        )

        def close_cluster() -> None:
            cluster.close(HURRIED_CLOSE_TIMEOUT if self._is_hurried() else CLOSE_TIMEOUT)

        def close_groups() -> None:
            if not cluster.health.lost:
                handover.close()

        cleanup.callback(close_cluster)
        cleanup.callback(close_groups)  # callbacks run in reverse order, so the groups are closed before the cluster
        is_within_reach_of_others = not embedded or self._dashboard
        if is_within_reach_of_others and hooks.SHARES.on:
            self._join_board(cluster)
        return cluster

    def _join_board(self, cluster: "RayCluster") -> None:
        """Let the cluster's other sweeps and this one see each other, until the session is closed."""
        from orchestrator.cluster.share_board import ShareBoard

        board = ShareBoard(key=cluster.name)
        self._board = board

        def leave_board() -> None:
            if not cluster.health.lost:
                board.close()

        self._cleanup.callback(leave_board)
