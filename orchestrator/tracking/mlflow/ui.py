"""Serves MLflow's UI on loopback, and gives the links to sweeps' tables in it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from orchestrator.core.errors import SpecError, StoreError, SweepError
from orchestrator.core.log_tail import log_tail
from orchestrator.core.redaction import without_password
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.environment import QUIET
from orchestrator.tracking.mlflow.target import USUAL_PORT, Target, require_password

LOG_TAIL_BYTES = 2000


def check(target: Target, port: int) -> None:
    """Raise SpecError if the UI cannot be served, since the database does not exist or the port cannot be used."""
    require_password(target.uri)
    if target.database and not target.database.exists():
        raise SpecError(
            f"There is no {target.database} yet. Run a sweep first, or name its spec or store: sweep ui SPEC."
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise SpecError(f"Port {port} cannot be used ({error}). Choose another with --port.") from None


def tables(target: Target, stores: Sequence[SweepStore], port: int = USUAL_PORT) -> list[str]:
    """Return a line with a link for each of these sweeps that has its table in this MLflow."""
    server = target.ui_address(port)
    if not server:
        return []
    states = {store.name: store.tracked() for store in stores}
    return [
        f"{name}, best first: {server}{state['page']}"
        for name, state in states.items()
        if "page" in state and state["uri"] == target.shown
    ]


def serve(target: Target, port: int) -> None:
    """Run MLflow's server until a signal ends it. What it prints is shown only if it fails, in a SweepError."""
    os.environ.update(QUIET)
    if target.database and os.access(target.database.parent, os.W_OK):
        _prepare_database(target)
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": target.uri}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    if target.artifacts:
        command += ["--no-serve-artifacts", "--default-artifact-root", target.artifacts]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        was_stopped = _wait_and_forward_signals(server)
        if server.returncode and not was_stopped:
            raise SweepError(f"MLflow's server has failed:\n{without_password(log_tail(log, LOG_TAIL_BYTES))}")


def _prepare_database(target: Target) -> None:
    """Make or upgrade the database's tables, and repair its addresses if it has moved.

    The server would make missing tables step by step, and a Ctrl-C in between would ruin the database.
    """
    from orchestrator.tracking.mlflow import moving
    from orchestrator.tracking.mlflow.sinks import open_client

    try:
        with target.write_lock():
            open_client(target)
            moving.repair_addresses(target)
    except Exception as error:
        raise StoreError(f"MLflow cannot open {target.database}: {error}") from None


def _wait_and_forward_signals(server: subprocess.Popen[bytes]) -> bool:
    """Wait for the server to exit, ending it if this process gets a stop signal. Return whether such a signal came."""
    was_stopped = False

    def stop(signal_number: int, frame: object) -> None:
        nonlocal was_stopped
        was_stopped = True
        server.terminate()

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # one that is ignored, as under nohup, stays so
            signal.signal(signal_number, stop)
    server.wait()
    return was_stopped
