import itertools
import json
import shutil

import pytest

import orchestrator
from orchestrator.core.encoding import encode
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.records import Pin, Refresh, Seal
from orchestrator.store.backends.local import LocalFiles
from orchestrator.store.journal import Journal
from orchestrator.store.migrations import to_format2
from orchestrator.store.repair import repair
from orchestrator.store.sweeps import SweepStore
from tests.store.test_ledger import RELEASED
from tests.support.faults import Faulty, store_on, without_threads
from tests.support.format1 import write_sweep
from tests.support.simulation import Killed


def shown(sweep):
    found = orchestrator.results(sweep)
    return found.trials, found.logs().values.tolist()


def test_a_kill_at_any_write_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(to_format2, "MAX_VALUES_IN_MEMORY", 70)
    write_sweep(tmp_path, trials=3, steps=8, reports=2)
    expected = shown(tmp_path / "runs/sweep")
    assert len(expected[1]) == 240
    for point in itertools.count():
        shutil.copytree(tmp_path / "runs", copy := tmp_path / f"copy-{point}")
        files = Faulty(LocalFiles(copy), iter([None] * point + ["kill"]).__next__)
        try:
            with without_threads():
                Journal(store_on(files, "sweep")).close()
            break
        except Killed:
            assert shown(copy / "sweep") == expected
        (journal := Journal(SweepStore(str(copy), "sweep"))).finish()
        journal.close()
        assert shown(copy / "sweep") == expected and len(list(copy.glob("sweep/ledger/*"))) == 2
        assert len(list(copy.glob("sweep/metrics/*/*"))) == sum(len(x.parts) for x in journal.history.trials.values())
    assert point > 20 and shown(copy / "sweep") == expected
    assert [json.loads((copy / x / "format.json").read_text())["version"] for x in ("", "sweep")] == [1, 3]


def test_a_released_sweep_goes_on_under_its_ids(project):
    shutil.copytree(RELEASED / "format-1", project.folder, dirs_exist_ok=True)
    before = {x["id"]: x["score"] for x in orchestrator.results("sweep.yaml").trials if x["state"] != "failed"}
    finished = project.run()
    assert "4 reused" in finished.err and before.items() <= {x["id"]: x["score"] for x in finished.trials}.items()


def test_on_s3_late_records_are_kept_aside_and_a_missing_segment_is_named(s3):
    store = SweepStore(s3, "s")
    segments = {"1-00000000": [Seal(1, {}), Pin("a", "", "")], "1-00000001": [Pin("b", "", "")]}
    segments |= {"1-00000002": [Pin("late", "", "")], "2-00000000": [Seal(2, {"1": 3}), Pin("c", "", "")]}
    for name in sorted(segments, key=lambda name: name == "1-00000001"):
        if name == "1-00000001":
            with pytest.raises(StoreDamaged, match="000001-00000001.jsonl is missing"):
                store.history()
        store.files.write(f"s/ledger/00000{name}.jsonl", b"".join(map(encode, segments[name])))
    Journal(store).close()
    assert list(store.history().pins) == list("abc") and len(store.files.list("s/set-aside")) == 4


def test_an_old_ledger_that_comes_back_is_not_taken_for_a_leftover(tmp_path):
    write_sweep(tmp_path / "here", trials=1, steps=2, reports=1)
    Journal(store := SweepStore(str(tmp_path / "here/runs"), "sweep")).close()
    write_sweep(tmp_path / "there", trials=3, steps=2, reports=1)
    shutil.copytree(tmp_path / "there/runs", tmp_path / "here/runs", dirs_exist_ok=True)
    with pytest.raises(StoreDamaged, match="files in format 1"):
        Journal(store)
    repair(store)
    assert shown(store.address) == shown(tmp_path / "there/runs/sweep")


def test_what_a_refresh_has_replaced_stays_out_of_the_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(to_format2, "MAX_VALUES_IN_MEMORY", 5)
    ledger, store = write_sweep(tmp_path, trials=1, steps=4, reports=1), SweepStore(str(tmp_path / "runs"), "sweep")
    ledger.write_bytes(ledger.read_bytes() + encode(Refresh(*store.history().trials, "aside")))
    Journal(store).close()
    assert store.files.list(store.metrics.root) == {}
