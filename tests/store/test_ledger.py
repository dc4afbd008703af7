import contextlib
import errno
import json
import math
import os
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.core import records
from orchestrator.core.errors import StoreError
from orchestrator.core.records import Pin
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.simulation import Simulation

RELEASED = Path(__file__).with_name("released")


def test_a_ledger_cut_at_any_byte_opens_with_every_whole_record(tmp_path):
    simulation = Simulation(tmp_path, lambda params, step, state: [1, math.inf][step - 1], steps=2)
    simulation.run({"params.text": "é\n😀"})
    store = SweepStore(str(tmp_path), "sim")
    (segment,) = (tmp_path / "sim/ledger").iterdir()
    data, written = segment.read_bytes(), store.reader().read()
    for length in range(len(data) + 1):
        segment.write_bytes(data[:length])
        whole = max(data[: length + 1].count(b"\n") - 1, 0)  # less the seal, and a record is whole without its newline
        assert store.reader().read() == written[:whole]
    for length in range(0, len(data), 97):  # and a driver can go on from there
        shutil.rmtree(segment.parent)
        segment.parent.mkdir()
        segment.write_bytes(data[:length])
        assert simulation.run({"params.text": "é\n😀"}).trials[0]["score"] == 1


def test_a_full_disk_leaves_the_ledger_intact(tmp_path, monkeypatch):
    def half(descriptor, data, write=os.write):
        write(descriptor, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    store = SweepStore(str(tmp_path), "s")
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(Pin("a", "", "1"))
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
            patch.setattr(os, "write", half)
            journal.flush()
        journal.flush()
    assert store.history().pins == {"a": "1"}


def test_damage_in_the_middle_is_named(tmp_path):
    store = SweepStore(str(tmp_path), "s")
    store.files.write("s/ledger/000001-00000000.jsonl", b'{"kind": "pin", "na\n{"kind": "pin"}\n')
    with pytest.raises(StoreError, match="damaged at .*000001-00000000.jsonl, byte 0"):
        store.history()


@pytest.mark.parametrize("release", sorted(RELEASED.glob("format-*")), ids=lambda path: path.name)
def test_a_released_store_opens_whole_and_is_reused(folder, release):
    """These folders were written by releases. Never write them again: add one for each new format."""
    shutil.copytree(release, folder.folder, dirs_exist_ok=True)
    expected = json.loads((release / "results.json").read_text())
    for source in ("store/sweep", "sweep.yaml"):
        found = orchestrator.results(source).to_json()
        assert found["best"] == expected["best"]
        for row, then in zip(found["trials"], expected["trials"], strict=True):
            assert {key: row[key] for key in then} == then
        assert Path(found["trials"][0]["checkpoint"], "step").read_text() == str(found["trials"][0]["step"])
    planned = orchestrator.plan("sweep.yaml")
    assert (planned.total, planned.done) == (5, 4)


@pytest.mark.parametrize("segment", sorted(RELEASED.glob("format-1/store/*/ledger/*")), ids=lambda path: path.name)
def test_records_are_written_as_the_release_wrote_them(segment):
    lines = segment.read_bytes().splitlines(keepends=True)
    assert len(lines) > 20 and [records.encode(records.decode(line)) for line in lines] == lines
