import json
import sys

import pytest

from orchestrator import api
from orchestrator.core.errors import SpecError
from orchestrator.driver import notifying, stalls
from tests.support.piped import run_chain
from tests.support.scripted import driving
from tests.support.servers import wait_for

KEEP = "import sys; open('events', 'a').write(sys.stdin.read()); open('words', 'w').write(repr(sys.argv[1:]))"
TRAIN = "def main(params):\n    assert params['x'], 'no good'\n    return params['x']"


def events(folder):
    return [json.loads(line) for line in folder.lines("events")]


def test_the_end_is_told_without_a_shell_and_the_command_is_not_stored(folder):
    folder.write("keep.py", KEEP)
    command = f"{sys.executable} keep.py '$(touch pwned)' https://hooks.example/secret-token"
    folder.function(TRAIN, space={"params.x": [2, 1]}, notify=command)
    outcome, _ = run_chain(folder.folder, "sweep.yaml")
    (event,) = events(folder)
    assert (event["event"], event["best"]["id"], event["sweep"]) == ("finished", outcome.results.best, "sweep")
    assert "2 completed" in event["text"] and "$(touch pwned)" in folder.lines("words")[0]
    assert not (folder.folder / "pwned").exists()
    assert not any(b"secret-token" in x.read_bytes() for x in (folder.folder / "runs").rglob("*") if x.is_file())


def test_a_chain_tells_when_a_needed_sweep_gives_up(folder):
    folder.function(TRAIN, params={"x": 0})
    folder.write(
        "last.yaml", {"extends": "sweep.yaml", "needs": {"a": "sweep.yaml"}, "notify": [sys.executable, "-c", KEEP]}
    )
    run_chain(folder.folder, "last.yaml")
    assert [(x["sweep"], x["event"], "did not start" in x["text"]) for x in events(folder)] == [
        ("last", "failed", True)
    ]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["./missing"], "cannot be started"),
        (["sh", "-c", "echo no; exit 3"], "status 3. no"),
        (["sleep", "100"], "was ended"),
    ],
)
def test_its_failure_harms_nothing(folder, monkeypatch, caplog, command, said):
    monkeypatch.setattr(notifying, "TIMEOUT", 2)
    folder.function(TRAIN, params={"x": 1}, notify=command)
    assert run_chain(folder.folder, "sweep.yaml")[0].status == 0 and said in caplog.text


def test_a_stall_is_told(folder, monkeypatch):
    monkeypatch.setattr(stalls, "WARN_AFTER", 0.1)
    with driving(folder.folder / "runs", notify=[sys.executable, "-c", KEEP]) as cluster:
        job = cluster.take()
        wait_for(lambda: folder.lines("words"), "the event")
    assert [(x["event"], x["trial"]) for x in events(folder)] == [("stalled", job.id)]


def test_mistakes_surface_in_the_plan(folder):
    folder.function(TRAIN, params={"x": 1})
    assert "no program" in api.plan("sweep.yaml", ["notify=no-such-program"]).warnings[0]
    with pytest.raises(SpecError, match="without a shell"):
        api.plan("sweep.yaml", ["notify=cat | mail me"])
