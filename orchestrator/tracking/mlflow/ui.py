"""Serves MLflow's UI on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from orchestrator.core.errors import SpecError, StoreError, SweepError
from orchestrator.core.redaction import without_password
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import QUIET, Target

USUAL_PORT = 5000


def check(target: Target, port: int) -> None:
    if target.database and not target.database.exists():
        raise SpecError(
            f"There is no {target.database} yet. Run a sweep first, or name its spec or store: sweep ui SPEC."
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise SpecError(f"Port {port} cannot be used ({error}). Choose another with --port.") from None


def tables(target: Target, stores: Sequence[SweepStore], port: int = USUAL_PORT) -> list[str]:
    """A line for each of these sweeps that has its table there."""
    server = target.shown.rstrip("/") if target.uri.startswith("http") else f"http://127.0.0.1:{port}"
    states = {} if target.uri.startswith("databricks") else {store.name: store.tracked() for store in stores}
    return [
        f"{name}, best first: {server}{x['page']}"
        for name, x in states.items()
        if "page" in x and x["uri"] == target.shown
    ]


def _make_tables(target: Target) -> None:
    """The server would make missing ones step by step, and a Ctrl-C in between would ruin the database."""
    from orchestrator.tracking.mlflow import moving
    from orchestrator.tracking.mlflow.sinks import open_client

    try:
        with target.write_lock():
            open_client(target)
            moving.settle(target)
    except Exception as error:
        raise StoreError(f"MLflow cannot open {target.database}: {error}") from None


def serve(target: Target, port: int) -> None:
    """Until a signal ends it. What the server prints is shown only if it fails."""
    os.environ.update(QUIET)
    if target.database and os.access(target.database.parent, os.W_OK):
        _make_tables(target)
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": target.uri}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", target.artifacts] if target.artifacts else []
    asked: list[int] = []
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)

        def stop(number: int, frame: object) -> None:
            asked.append(number)
            server.terminate()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, stop)
        if server.wait() and not asked:
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            raise SweepError(f"MLflow's server has failed:\n{without_password(log.read().decode(errors='replace'))}")
