"""What the store promises, in a folder and on a real S3 server alike."""

import contextlib
import errno
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.core.records import Pin
from orchestrator.store import claim, mirror
from orchestrator.store.backends.factory import open_files
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from tests.support.servers import wait_for


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return SweepStore(
        str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("s3"), "swéep 1"
    )


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_INTERVAL", 0.05)
    monkeypatch.setattr(claim, "HEARTBEAT_TIMEOUT", 2.0)


def pin(name):
    return Pin(name, "", "c")


def test_files(store, tmp_path):
    files = store.files
    assert (files.read("a/b"), files.list("a"), files.folders("a")) == (None, {}, set())
    files.write("a/b", b"old")
    files.write("a/b", b"newer")
    (tmp_path / "source").write_bytes(b"1")
    files.upload({"a/c/d": tmp_path / "source", "ab/e": tmp_path / "source"})
    assert (files.read("a/b", 2), files.list("a"), files.folders("a")) == (b"wer", {"b": 5, "c/d": 1}, {"c"})
    files.rename("a", "z/a")
    files.download("z", tmp_path / "copy")
    assert ((tmp_path / "copy/a/c/d").read_bytes(), files.list("a")) == (b"1", {})
    files.delete("z/a")
    files.delete("z/a")
    assert files.list("") == {"ab/e": 1}


@pytest.mark.parametrize("way", ["write", "copy", "upload", "move", "move from another disk"])
def test_replacing_a_copy_leaves_its_original_alone(store, tmp_path, monkeypatch, way):
    files = store.files
    files.write("a/original", b"old")
    files.write("a/other", b"new")
    files.copy({"a/copy": "a/original"})
    (tmp_path / "source").write_bytes(b"new")
    if way == "move from another disk":
        monkeypatch.setattr(os, "rename", mock.Mock(side_effect=OSError(errno.EXDEV, "Invalid cross-device link")))
    if way == "write":
        files.write("a/copy", b"new")
    elif way == "copy":
        files.copy({"a/copy": "a/other"})
    else:
        files.upload({"a/copy": tmp_path / "source"}, move=way != "upload")
    assert {name: files.read(f"a/{name}") for name in files.list("a")} == {
        "original": b"old",
        "other": b"new",
        "copy": b"new",
    }


def test_a_copy_can_be_repeated(store, tmp_path):
    store.files.write("a/original", b"old")
    for _ in range(2):
        store.files.copy({"b/copy": "a/original"})
    assert store.files.read("b/copy") == b"old"
    assert not list(tmp_path.rglob(".draft-*"))


def test_a_download_does_not_write_through_a_hard_link(store, tmp_path):
    store.files.write("a/weights", b"new")
    (tmp_path / "original").write_bytes(b"old")
    (tmp_path / "target").mkdir()
    (tmp_path / "target/weights").hardlink_to(tmp_path / "original")
    store.files.download("a", tmp_path / "target")
    assert ((tmp_path / "target/weights").read_bytes(), (tmp_path / "original").read_bytes()) == (b"new", b"old")


def test_exactly_one_caller_creates(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.files.create("lock", str(number).encode()), range(8)))
    assert won.count(True) == 1 and store.files.read("lock") == str(won.index(True)).encode()


def test_a_digest_follows_the_content(store):
    found = []
    for content in (b"one", b"two", b"one"):
        store.files.write("data/file", content)
        found.append([Digests().of(store.files.address(name)) for name in ("data", "data/file")])
    assert found[0] == found[2] and set(found[0]).isdisjoint(found[1])
    assert not Digests().exists(store.files.address("dat"))


def test_the_ledger_is_read_in_order_across_drivers(store):
    reader, seen = store.reader(), []
    for names in ("ab", "", "c"):
        with contextlib.closing(Journal(store)) as journal:
            for name in names:
                journal.emit(pin(name))
                journal.flush()
                seen.append("".join(reader.read().pins))
    assert seen == ["a", "ab", "abc"] and list(store.history().pins) == list("abc")


def test_a_run_counts_after_the_claims_were_deleted(store):
    for name in "abc":
        with contextlib.closing(Journal(store)) as journal:
            journal.emit(pin(name))
            journal.flush()
        store.files.delete(store.claims if name == "b" else "nothing")
    assert list(store.history().pins) == list("abc")


def test_a_second_driver_is_told_who_holds_the_sweep(store, impatient):
    with contextlib.closing(Journal(store)), pytest.raises(SpecError, match=r"held by process \d+ on "):
        Journal(store)
    Journal(store).close()


def test_a_silent_driver_is_taken_over_and_writes_no_more(store, impatient, monkeypatch):
    old = Journal(store)
    old.emit(pin("before"))
    old.flush()
    old.claim._stop_heartbeat.set()  # as if its machine had frozen
    with contextlib.closing(Journal(store)) as new:
        new.emit(pin("new"))
        new.flush()
    old.emit(pin("late"))
    with pytest.raises(claim.ClaimLost):
        old.flush()
    monkeypatch.setattr(old.claim, "check", lambda: None)  # as if it had frozen between its check and its write
    with contextlib.suppress(StoreError):
        old.flush()
    old._queue_snapshot()
    with contextlib.suppress(StoreError):
        old.flush()
    assert list(store.history().pins) == ["before", "new"]


def test_a_newer_store_is_refused_untouched(store):
    store.files.write("format.json", json.dumps({"version": 99}).encode())
    for opening in (store.history, lambda: Journal(store)):
        with pytest.raises(SpecError, match="format version 99"):
            opening()
    assert list(store.files.list("")) == ["format.json"]


def test_a_reset_deletes_nothing(store):
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(pin("kept"))
        journal.flush()
        store.files.write(store.checkpoint("t", "c") + "/weights", b"w")
        archive = store.archive()
    with contextlib.closing(Journal(archive)) as journal:
        journal.emit(pin("later"))
        journal.flush()
    assert (store.history().pins, list(archive.history().pins)) == ({}, ["kept", "later"])
    assert archive.files.read(archive.checkpoint("t", "c") + "/weights") == b"w"


def test_the_ranks_folders_merge_into_one_checkpoint(store):
    workspace, done = Workspace(store, "t", "uid"), []
    for rank in (1, 0):
        staged = workspace.staging("c", rank)
        (staged / "same").write_text(f"rank {rank}")
        (staged / f"own-{rank}").write_text("")
        workspace.publish("c", staged, {"same"} if rank else set(), lambda: done.append(True))
    workspace.drain()
    (workspace.outputs / "note").write_text("kept")
    workspace.close()
    later = Workspace(store, "t", "another")
    assert {x.name: x.read_text() for x in later.checkpoint("t", "c").iterdir()} == {
        "same": "rank 0",
        "own-0": "",
        "own-1": "",
    }
    assert (later.outputs / "note").read_text() == "kept" and len(done) == 2
    later.close()


def test_outputs_and_logs_reach_s3_while_the_trial_runs(s3, monkeypatch):
    monkeypatch.setattr(mirror, "SYNC_INTERVAL", 0.05)
    store = SweepStore(s3, "s")
    workspace = Workspace(store, "t", "first")
    workspace.begin(1, mirrors=True)
    workspace.log_file("rank-0", 1).write_text("a line\n")
    for name in ("old", "new"):
        (workspace.outputs / name).write_text(name)
    wait_for(lambda: len(store.files.list("s/trials/t")) == 3 and store.output("t") == "a line\n", "the files")
    (workspace.outputs / "old").unlink()
    wait_for(lambda: list(store.files.list("s/trials/t/outputs")) == ["new"], "the deletion")
    workspace.stop_mirroring()  # as if it were killed
    later = Workspace(store, "t", "second")
    later.begin(2, mirrors=True)
    assert [x.read_text() for x in later.outputs.iterdir()] == ["new"] and not workspace.root.exists()
    assert later.root.stat().st_mode & 0o077 == 0
    (later.outputs / "new").rename(later.outputs / "newer")
    later.close()
    assert list(store.files.list("s/trials/t/outputs")) == ["newer"]


def test_a_failed_build_leaves_no_cache_entry(store):
    def build(folder):
        (folder / "part").write_text("half of the rows")
        raise OSError("disk full")

    cache = SharedCache(store.files)
    store.files.write(".cache/data/left-by-a-kill/part", b"half")
    with pytest.raises(OSError, match="disk full"):
        cache.entry("data", build)
    assert cache.find("data") is None


def test_one_builds_while_the_others_wait(store, tmp_path, impatient):
    builders = []

    def build(folder):
        builders.append(threading.get_ident())
        time.sleep(0.5)
        (folder / "rows").write_text("all")

    with ThreadPoolExecutor(3) as pool:
        folders = list(
            pool.map(lambda node: SharedCache(store.files, str(tmp_path / node)).entry("data", build), "abc")
        )
    assert len(builders) == 1 and [(folder / "rows").read_text() for folder in folders] == ["all"] * 3


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(StoreError, match="s3://no-such-bucket/x"):
        open_files("s3://no-such-bucket/x").list("")
