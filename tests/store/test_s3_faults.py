"""A real S3 server, behind a proxy that fails as networks and S3 do."""

import contextlib
import os
import random
import threading

import pytest

from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.core.records import Pin
from orchestrator.store.backends import s3 as s3_files
from orchestrator.store.backends.factory import open_files
from orchestrator.store.cache import SharedCache
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from tests.support.faults import Proxy
from tests.support.servers import wait_for


@pytest.fixture
def proxy(s3, monkeypatch):
    with contextlib.closing(Proxy(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))) as made:
        monkeypatch.setenv("AWS_ENDPOINT_URL", made.address)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # botocore's own tries would hide ours
        yield made


def test_botocores_own_setting_is_left_alone(s3, proxy):
    assert open_files(s3).client.meta.config.retries["total_max_attempts"] == 1


@pytest.mark.parametrize("fault", ["drop reply", 409, 503, "away"])
def test_a_conditional_write_knows_its_own_object(s3, proxy, fault):
    files = open_files(s3)
    for won in (True, False):
        proxy.next("PUT", fault, fault)
        assert files.create("lock", b"same") is won
    assert proxy.struck == [fault] * 4


def test_a_cache_entry_outlives_a_lost_reply_to_its_manifest(s3, proxy, tmp_path):
    proxy.next("PUT", "drop reply", on="manifest")
    SharedCache(open_files(s3), str(tmp_path / "a")).entry("key", lambda folder: (folder / "rows").write_text("all"))
    assert (SharedCache(open_files(s3), str(tmp_path / "b")).find("key") / "rows").read_text() == "all" and proxy.struck


def test_bodies_that_are_cut_off_are_fetched_again(s3, proxy, tmp_path):
    files, data = open_files(s3), random.randbytes(100_000)
    (tmp_path / "file").write_bytes(data)
    proxy.next("PUT", 503, "drop reply")
    files.upload({"a/file": tmp_path / "file"})
    proxy.next("GET", "cut body", "cut body")
    assert files.read("a/file") == data
    proxy.next("GET", "cut body", "cut body")
    assert files.list("a") == {"file": len(data)}
    proxy.next("GET", *["cut body"] * 6, on="a/file")
    files.download("a", tmp_path / "copy")
    assert (tmp_path / "copy/file").read_bytes() == data and len(proxy.struck) == 12


def test_a_refusal_is_not_waited_out_and_an_outage_is_told_apart(s3, proxy):
    proxy.next("PUT", 403)
    with pytest.raises(StoreError, match="AccessDenied") as refusal:
        open_files(s3).write("a", b"")
    proxy.fault = lambda *_: "away"
    with pytest.raises(StoreDown):
        open_files(s3, patience=0.3).read("a")
    assert not isinstance(refusal.value, StoreDown)


def test_a_delete_that_fails_inside_a_200_is_noticed_and_made_up_for(s3, proxy, caplog):
    def reply(code):
        return 200, f"<DeleteResult><Error><Key>k</Key><Code>{code}</Code></Error></DeleteResult>".encode()

    store = SweepStore(s3, "s")
    for name, code, left in (("a", "AccessDenied", 1), ("b", "InternalError", 0)):
        proxy.next("POST", *[reply(code)] * (99 if left else 2))
        with contextlib.closing(Journal(store)) as journal:
            journal.emit(Pin(name, "", ""))
            if left:
                store.files.write(f"{store.checkpoint('t', 'c')}/weights", b"w")
                journal.discard("t", "c")
            journal.finish()
        assert len(store.files.list("s/trials")) == left
    assert caplog.text.count("pile up") == 1 and "AccessDenied" in caplog.text


def test_records_wait_out_an_outage(s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_files, "PATIENCE", 0.2)
    store = SweepStore(s3, "s")
    with contextlib.closing(Journal(store)) as journal:
        for index, fault in enumerate([None, "drop reply", "away", 503, None]):
            proxy.fault = lambda method, _, fault=fault: fault if method == "PUT" else None
            journal.emit(Pin(str(index), "", ""))
            with pytest.raises(StoreDown) if fault else contextlib.nullcontext():
                journal.flush()
            journal.commit()  # the loop's own call raises nothing
    assert list(store.history().pins) == list("01234")


def test_checkpoints_and_artifacts_queue_up_while_the_store_is_away(s3, proxy, tmp_path):
    store, done = SweepStore(s3, "s", patience=600), []
    workspace, proxy.fault = Workspace(store, "t", "uid"), lambda *_: "away"
    for name in "abc":
        (workspace.staging(name, 0) / "weights").write_text(name)
        workspace.publish(name, workspace.staging(name, 0), set(), lambda name=name: done.append(name))
    (tmp_path / "plot").write_text("first")
    workspace.add_artifact(tmp_path / "plot", "plot", lambda: done.append("plot"))
    (tmp_path / "plot").unlink()
    assert done == []
    proxy.fault = lambda *_: None
    workspace.drain()
    workspace.close()
    assert done == [*"abc", "plot"] and store.files.read("s/trials/t/artifacts/plot") == b"first"


STEADY = """
import os, time

def main(params, trial):
    assert not trial.checkpoint
    (trial.folder / "note").write_text("kept")
    for step in range(1, 61):
        trial.log({"lr": step}, step)
        trial.report({"loss": params["x"] / step}, step, save=lambda folder: (folder / "step").write_text(str(step)))
        print(step, file=open(f"progress-{params['x']}", "a"), flush=True)
        while step == 5 and not os.path.exists("away"):
            time.sleep(0.05)
"""


def test_a_sweep_trains_on_while_s3_is_away_and_then_flaky(project, s3, proxy):
    draw, lock = random.Random(0), threading.Lock()

    def flaky(*_):
        with lock:
            return draw.choice(["drop reply", "cut body", 409, 503]) if draw.random() < 0.1 else None

    variables = {"AWS_ENDPOINT_URL": proxy.address, "AWS_MAX_ATTEMPTS": "1"}
    project.function(STEADY, space={"params.x": [1, 2]}, store=s3, resources={"env": variables})
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: len(project.lines("progress-1")) == len(project.lines("progress-2")) == 5, "both trials")
    proxy.fault = lambda *_: "away"
    project.write("away", "")
    wait_for(lambda: len(project.lines("progress-1")) == len(project.lines("progress-2")) == 60, "the last steps")
    proxy.fault = flaky
    trials = project.finish(driver).trials
    proxy.fault, store = lambda *_: None, SweepStore(s3, "sweep")
    assert [(x["state"], x["attempts"], x["step"]) for x in trials] == [("completed", 1, 60)] * 2
    assert {"away", "drop reply", "cut body", 409, 503} <= set(proxy.struck)
    for trial in store.history().trials.values():
        assert store.files.read(f"{store.checkpoint(trial.id, *trial.checkpoints)}/step") == b"60"
        assert len(store.files.list(store.trial_folder(trial.id))) == 2 and sum(x.rows for x in trial.parts) == 60
