import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing

from mlflow import MlflowClient

from tests.support.doomed import killed_after
from tests.support.servers import free_port, process, succeeds, wait_for


def ui(store, port, start=("-m", "orchestrator")):
    return [sys.executable, *start, "ui", str(store), "--port", str(port)]


def test_a_ui_killed_while_it_makes_the_tables_serves_the_next_time(tmp_path):
    (tmp_path / "mlflow.db").touch()  # as a killed writer leaves it
    port, log = free_port(), tmp_path / "log"
    with process(ui(tmp_path, port, killed_after("ADD COLUMN", "orchestrator.cli")), log, cwd=tmp_path) as doomed:
        assert doomed.wait(120) == -signal.SIGKILL

    address = f"http://127.0.0.1:{port}"
    with process(ui(tmp_path, port), log, cwd=tmp_path):
        wait_for(lambda: succeeds(lambda: urllib.request.urlopen(f"{address}/health", timeout=2)), "the UI")
        MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").create_experiment("later", str(tmp_path / "artifacts"))
        assert MlflowClient(address).get_experiment_by_name("later")


def test_what_keeps_the_ui_from_starting_is_named(tmp_path):
    def refusal(port):
        ended = subprocess.run(ui(tmp_path, port), cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert ended.returncode and "Traceback" not in ended.stderr
        return ended.stderr

    assert "Run a sweep first" in refusal(free_port())
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        database.execute("CREATE TABLE experiments (of_something_else)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in refusal(taken.getsockname()[1])
    assert "MLflow cannot open" in refusal(free_port())
