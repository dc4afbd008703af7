import re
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
from tests.support.simulation import Simulation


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


def test_the_address_opens_the_sweeps_own_table_best_first(folder, browser):
    def curve(params, step, state):
        return {"acc@1": params["x"] * step, "other": 5}

    simulation, spec = Simulation(folder.folder / "runs", curve, steps=2), {"objective": {"maximize": "acc@1"}}
    spec |= {"tracking": True, "params": {"x": 0, "fixed": "same"}}
    simulation.run(spec | {"space": {"params.x": [9, 1]}})
    folder.sweep("sync", "runs/sim")
    simulation.run(spec | {"space": {"params.x": [2, 10 / 3, 1]}})
    port, log = free_port(), folder.folder / "log"
    with process(ui("runs/sim", port), log, cwd=folder.folder):
        wait_for(
            lambda: succeeds(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2)), "the UI"
        )
        page = browser.new_page(viewport={"width": 1500, "height": 700})
        page.route(re.compile(r"^(?!http://127\.0\.0\.1)"), lambda route: route.abort())
        page.goto(re.search(r"best first: (\S+)", log.read_text())[1], timeout=200_000)
        page.get_by_text("x=3.333").wait_for(timeout=200_000)
        cells = {x.bounding_box()["y"]: x.inner_text().split()[0] for x in page.get_by_role("link", name="x=").all()}
        headers = [text.strip() for text in page.get_by_role("columnheader").all_inner_texts()]
    assert [cells[y] for y in sorted(cells)] == ["x=3.333", "x=2", "x=1"]
    assert "params.x" in headers and "params.fixed" not in headers and any("best/acc_1" in x for x in headers)
    assert len(log.read_text().splitlines()) == 2
