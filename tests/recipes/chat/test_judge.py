import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.recipes.chat import judge, rubrics
from orchestrator.recipes.chat.sections import Judge
from orchestrator.trial.worker_cache import WorkerCache
from tests.support.local import run_trial, score_test

KEY = "sk-never-to-be-seen"
REFUSALS = {
    "max_tokens": "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
    "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
}


class Handler(BaseHTTPRequestHandler):
    """Plays the server's script, whose last entry repeats. Every reply quotes the key."""

    def do_POST(self):
        server, key = self.server, self.headers["Authorization"]
        server.seen.append((self.path, key, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        server.user_agent = self.headers["User-Agent"]
        step = server.script[min(len(server.seen), len(server.script)) - 1]
        if step == "reasoning" and (refused := [x for x in REFUSALS if x in server.seen[-1][2]]):
            self.send_response(400)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": REFUSALS[refused[0]], "param": refused[0]}}).encode())
            return
        step = "SCORE: 1" if step == "reasoning" else step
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
    assert server.user_agent == "sweep-judge"


def test_failed_calls_are_counted_and_left_out(tmp_path, judged, server):
    server.script = ["SCORE: 9", 500, "nonsense", "SCORE: 2", "SCORE: 8"]
    metrics = run_trial(tmp_path, judged, {"evaluation.judge.template": "mt-bench"}).metrics
    assert [metrics[f"eval/judge{x}"] for x in ("", "_failed", "/a", "/b")] == [6.5, 2, 5, 8]


def test_the_judge_grades_the_test_rows_on_its_own_scale(tmp_path, judged, server, table):
    rows = [("instruction", "output", "category"), *((f"new {at}", "red", "ab"[at // 10]) for at in range(12))]
    keys = {"data.test": table(rows, "test.csv"), "evaluation.judge.template": "mt-bench"}
    server.script = ["SCORE: 9"]
    trained = run_trial(tmp_path, judged, {"train.eval_every": "never"})
    found = score_test(tmp_path, judged, trained.weights, {**keys, "train.eval_every": "never"})
    assert (found.metrics["judge"], found.metrics["judge/b"], found.metrics["judge_failed"]) == (9, 9, 0)
    low, high = found.intervals["judge"]
    assert 1 < low < 8.5 and 9 < high <= 10  # equal grades do not make twelve rows certain
    assert set(found.intervals) == {"loss", "perplexity", "judge", "judge/a"}
    with pytest.raises(SpecError, match=r"There are 12 test examples, but evaluation.judge.max_rows is 7"):
        run_trial(tmp_path, judged, {**keys, "evaluation.judge.max_rows": 7})


def test_the_evaluation_fails_if_all_calls_do(tmp_path, judged, server):
    server.script = ["SCORE: 1", 500]
    with pytest.raises(TrialError, match="All 6 calls to the judge failed.*status 500"):
        run_trial(tmp_path, judged)


def test_a_mean_of_less_than_half_of_the_rows_is_no_score(tmp_path, judged, server):
    server.script = ["SCORE: 1", "SCORE: 1", "SCORE: 1", 500]
    with pytest.raises(TrialError, match="4 of 6 calls to the judge failed.*status 500"):
        run_trial(tmp_path, judged)


def test_the_key_reaches_the_judge_and_nothing_else(project, judged, server):
    server.script = ["SCORE: 1", 401, "SCORE: 0.5"]
    project.write("sweep.yaml", judged)
    finished = project.run()
    assert finished.trials[0]["score"] == 0.5
    assert {key for _, key, _ in server.seen} == {f"Bearer {KEY}"}
    files = [path for path in project.folder.rglob("*") if path.is_file()]
    assert sum(path.name == "predictions-step-4.csv" for path in files) == 2  # the store's and MLflow's
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert KEY not in finished.out + finished.err


def test_a_judge_that_cannot_be_asked_costs_no_training(tmp_path, judged, server, monkeypatch):
    monkeypatch.setattr("orchestrator.recipes.chat.run.train", lambda *_: pytest.fail("it trained"))
    server.script = [404]
    with pytest.raises(TrialError, match="tried before training.*status 404"):
        run_trial(tmp_path, judged)
    server.script = ["reasoning"]
    with pytest.raises(TrialError, match="does not support 0"):  # what the user has set is not taken back
        run_trial(tmp_path, judged, {"evaluation.judge.request.temperature": 0})


def test_the_request_adapts_to_a_reasoning_model_once(tmp_path, judged, server):
    server.script, kept = ["reasoning"], WorkerCache()
    assert [run_trial(tmp_path, judged, kept=kept).metrics["eval/judge_failed"] for _ in range(2)] == [0, 0]
    assert len(server.seen) == 3 + 2 * 6
    assert server.seen[-1][2].keys() == {"model", "messages", "max_completion_tokens"}


def test_the_request_can_be_changed(tmp_path, judged, server):
    server.script = ["SCORE: 1"]
    judged["evaluation"]["judge"]["request"] = {"temperature": None, "max_completion_tokens": 9, "extra": {"a": 1}}
    run_trial(tmp_path, judged)
    assert server.seen[-1][2] | {"messages": 0} == {
        "model": "m",
        "messages": 0,
        "max_completion_tokens": 9,
        "extra": {"a": 1},
    }
