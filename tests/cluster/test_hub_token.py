"""The driver's token and the workers of a cluster that was started without it, against a mock of the hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.worker import hub_token
from tests.support import samples

TOKEN = "hf_MadeUp0123456789"
CALLBACK = """
import os, orchestrator

class Talker(orchestrator.Callback):
    def before_step(self, trainer):
        print("the token is", os.environ.get("HF_TOKEN"))
"""


class GatedHub(BaseHTTPRequestHandler):
    """Serves the files of one folder as any repository, to those who have the token."""

    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        has_token = self.headers["Authorization"] == f"Bearer {TOKEN}"
        body = b""
        if not has_token:
            self.send_response(401)
        elif "/tree/" in self.path:
            self.send_response(200)
            body = b"[]"
        elif file.is_file():
            self.send_response(200)
            body = file.read_bytes()
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        else:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        server.folder = tmp_path / "bert"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def logged_in(project, hub):
    """A project whose driver has saved a token, in a home that the workers do not use."""
    project.write("driver-home/token", TOKEN)
    project.env |= {"HF_HOME": str(project.folder / "driver-home"), "HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0"}
    project.env |= {"HF_TOKEN": ""}
    return project


def test_a_gated_model_loads_in_the_workers_and_the_token_is_in_no_file(logged_in):
    spec = samples.classify(logged_in.folder) | {"tracking": False}
    spec["model"]["name"] = "team/gated"
    spec["train"] |= {"callbacks": {"talker": {"class": "talker.py:Talker"}}}
    spec["resources"] = {"env": {"HF_HOME": str(logged_in.folder / "worker-home"), "HF_HUB_OFFLINE": "0"}}
    logged_in.write("talker.py", CALLBACK)
    logged_in.write("sweep.yaml", spec)
    finished = logged_in.run()
    stored = b"".join(file.read_bytes() for file in (logged_in.folder / "runs").rglob("*") if file.is_file())
    assert [trial["state"] for trial in finished.trials] == ["completed"]
    assert b"the token is ${env:HF_TOKEN}" in stored
    assert TOKEN.encode() not in stored and TOKEN not in finished.out + finished.err


def test_a_function_is_not_given_the_token(logged_in):
    logged_in.function(f"import os\ndef main(params, trial): return float(os.environ.get('HF_TOKEN') == {TOKEN!r})")
    assert [trial["score"] for trial in logged_in.run().trials] == [0]


@pytest.mark.parametrize(
    ("workers_hub", "kept"), [("http://127.0.0.1:1", {"HF_TOKEN": TOKEN}), ("http://127.0.0.1:2", {})]
)
def test_the_token_is_only_for_the_drivers_hub(monkeypatch, workers_hub, kept):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "http://127.0.0.1:1")
    variables = hub_token.variables_for_workers()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", workers_hub)
    assert hub_token.withhold_from_other_hub(variables) == (not kept)
    assert variables == kept
