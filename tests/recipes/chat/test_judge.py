import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import judge, rubrics
from orchestrator.recipes.chat.sections import Judge
from tests.support.local import run_trial

KEY = "sk-never-to-be-seen"


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script, whose last entry repeats. Every reply quotes the key."""

    def do_POST(self):
        server, key = self.server, self.headers["Authorization"]
        server.seen.append((self.path, key, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        step = server.script[min(len(server.seen), len(server.script)) - 1]
        if step == "slow":
            server.closing.wait()
            return
        self.send_response(step if isinstance(step, int) else 200)
        if step == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        reply = json.dumps({"choices": [{"message": {"content": f"{key} {step}"}}]})
        with contextlib.suppress(OSError):
            self.wfile.write((f"<html>{key}" if step == "garbage" else reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.seen, made.closing = [], threading.Event()
        made.keys = {"url": f"http://127.0.0.1:{made.server_port}/v1", "model": "m", "api_key_env": "JUDGE_KEY"}
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.closing.set()
        made.shutdown()


@pytest.fixture
def judged(spec, server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    evaluation = {"metric": "judge", "judge": {**server.keys, "concurrency": 1, "retries": 0}}
    return {**spec, "evaluation": evaluation, "generation": {"max_new_tokens": 3}}


@pytest.mark.parametrize(
    ("script", "score", "waits"),
    [
        (["SCORE: 0 at first, but SCORE: **0.75** of 1"], 0.75, []),
        (["slow", 429, 500, "SCORE: 1"], 1, [1, 7, 4]),
        (["garbage"], None, [1, 2, 4]),
        ([401], None, []),
        (["nonsense 1"], None, []),
        (["SCORE: 8"], None, []),
    ],
)
def test_retries(server, monkeypatch, script, score, waits):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    server.script, slept = script, []
    options = Judge(**server.keys, timeout=2 if "slow" in script else 60)
    [verdict] = judge.Client(options, rubrics.load("general"), slept.append).grade(["question"])
    assert (verdict.score, slept) == (score, waits)
    assert KEY not in verdict.explanation
    body = {"model": "m", "messages": [{"role": "user", "content": "question"}], "temperature": 0, "max_tokens": 1024}
    assert server.seen[-1] == ("/v1/chat/completions", f"Bearer {KEY}", body)


def test_failed_calls_are_counted_and_left_out(tmp_path, judged, server):
    server.script = [500, "nonsense", "SCORE: 2", "SCORE: 8"]
    metrics = run_trial(tmp_path, judged, {"evaluation.judge.template": "mt-bench"}).metrics
    assert [metrics[f"eval/judge{x}"] for x in ("", "_failed", "/a", "/b")] == [6.5, 2, 5, 8]


def test_the_evaluation_fails_if_all_calls_do(tmp_path, judged, server):
    server.script = [500]
    with pytest.raises(TrialError, match="All 6 calls to the judge failed.*status 500"):
        run_trial(tmp_path, judged)


def test_the_key_reaches_the_judge_and_nothing_else(project, judged, server):
    server.script = [401, "SCORE: 0.5"]
    project.write("sweep.yaml", judged)
    finished = project.run()
    assert finished.trials[0]["score"] == 0.5
    assert {key for _, key, _ in server.seen} == {f"Bearer {KEY}"}
    files = [path for path in project.folder.rglob("*") if path.is_file()]
    assert sum(path.name == "predictions-step-4.csv" for path in files) == 2  # the store's and MLflow's
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert KEY not in finished.out + finished.err
