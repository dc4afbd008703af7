import contextlib
import errno
import json
import math
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import orchestrator
from benchmarks import faults, week
from orchestrator.core import snapshot
from orchestrator.core.encoding import decode, encode
from orchestrator.core.errors import StoreError
from orchestrator.core.records import Pin
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.search.test_kills import SPACE, training
from tests.support.simulation import Simulation

RELEASED = Path(__file__).with_name("released")


def state(history):
    """All that a history holds."""
    trials = [
        {**asdict(trial), "memo": None, "numbers": [x.number for x in trial.reports]}
        for trial in history.trials.values()
    ]
    last = history.runs and asdict(history.runs[-1]) | {"members": None}
    return repr(
        (trials, last, len(history.runs), history.pins, history.notes, sorted((+history.counts).items()), history.count)
    )


def test_a_tail_cut_at_any_byte_opens_with_every_whole_record(tmp_path):
    simulation = Simulation(tmp_path, lambda params, step, state: [1, math.inf][step - 1], steps=2)
    simulation.run({"params.text": "é\n😀"}, die_after=2)
    store, (segment,) = SweepStore(str(tmp_path), "sim"), tmp_path.glob("sim/ledger/*.jsonl")
    data, first = segment.read_bytes(), len(next(tmp_path.glob("sim/ledger/*spare")).read_bytes())
    for length in range(first, len(data) + 1):
        segment.write_bytes(data[:length] + bytes(length % 3 * 100))  # a power loss may leave zeros
        assert store.reader().read().count == data[first:length].count(b"\n")
    shutil.copytree(tmp_path / "sim", tmp_path / "killed")
    for length in range(first, len(data), 97):  # and a driver can go on from there
        shutil.rmtree(tmp_path / "sim")
        shutil.copytree(tmp_path / "killed", tmp_path / "sim")
        segment.write_bytes(data[:length])
        assert simulation.run({"params.text": "é\n😀"}).trials[0]["score"] == 1


@pytest.mark.parametrize("scheduler", ["auto", "pbt"])
def test_a_snapshot_holds_all_that_the_records_gave(tmp_path, scheduler):
    def curve(*arguments):
        return {"other": 1.0} if isinstance(found := training(*arguments), dict) else found

    def check(coordinator):
        history = coordinator.journal.history
        assert state(snapshot.copy(history)) == state(history)

    spec = {"space": SPACE, "search.trials": 8, "scheduler": scheduler, "limits.failures": 99}
    Simulation(tmp_path, curve, steps=5, check=check).run(spec, slots=2)


def test_a_rerun_writes_no_ledger(tmp_path):
    simulation = Simulation(tmp_path, lambda *_: 1, logs=True)
    simulation.run({})
    before = {x: x.read_bytes() for x in tmp_path.glob("sim/ledger/*")}
    simulation.run({})
    assert {x: x.read_bytes() for x in tmp_path.glob("sim/ledger/*")} == before and len(before) == 2
    assert not any(b'"kind":"log"' in data for data in before.values())


def test_requests_for_a_poll_and_a_resume_do_not_grow_with_age():
    early, *_, late = week.requests(days=2, seconds_a_day=771)
    assert late["poll"] <= early["poll"] and late["resume"] <= early["resume"] + 2


def test_kills_and_store_faults_lose_and_repeat_nothing(tmp_path):
    outcome = faults.torture(tmp_path, faults=80, seed=0)
    assert outcome["kills"] > 20 and outcome["errors"] > 20
    assert [outcome[x] for x in ("lost", "repeated", "different", "left over")] == [0] * 4


def test_a_full_disk_leaves_the_ledger_intact(tmp_path, monkeypatch):
    def half(descriptor, data, write=os.write):
        write(descriptor, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    store = SweepStore(str(tmp_path), "s")
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(Pin("first", "", "0"))
        journal.flush()
        journal.emit(Pin("a", "", "1"))
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
            patch.setattr(os, "write", half)
            journal.flush()
        journal.flush()
    assert store.history().pins == {"first": "0", "a": "1"}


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
    assert len(lines) > 20 and [encode(decode(line)) for line in lines] == lines
