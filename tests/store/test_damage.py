"""Damage gives the right results or an error that names it, and `sweep repair` keeps all that is whole."""

import random
import shutil

import pytest

import orchestrator
from orchestrator.core.errors import StoreDamaged
from orchestrator.store import ledger_writer
from orchestrator.store.repair import repair
from orchestrator.store.sweeps import SweepStore
from tests.search.test_kills import ending
from tests.support.faults import without_threads
from tests.support.format1 import write_sweep
from tests.support.simulation import Simulation

SPEC = {"space": {"params.x": [3, 1, 2]}}


def curve(params, step, state):
    return params["x"] + abs(step - 2)


def results_of(folder, name="sim"):
    found = orchestrator.results(folder / name)
    return ending(found), found.warnings, found.logs().drop(columns="time").values.tolist()


@pytest.fixture
def finished(tmp_path):
    Simulation(tmp_path, curve, steps=3, logs=True).run(SPEC)
    return SweepStore(str(tmp_path), "sim")


def test_any_byte_of_the_ledger_changed_is_named(tmp_path, finished):
    draw = random.Random(0)
    for path in (*tmp_path.glob("sim/ledger/*.jsonl"), tmp_path / "sim/head.json"):
        data = path.read_bytes()
        for at, byte in enumerate(data):
            other = draw.choice([x for x in (0, 10, 32, byte ^ 1, byte ^ 32, draw.randrange(256)) if x != byte])
            path.write_bytes(data[:at] + bytes([other]) + data[at + 1 :])
            with pytest.raises(StoreDamaged, match=f"{path.name} .*sweep repair"):
                finished.history()
        path.write_bytes(data)


def test_any_file_removed_changes_nothing_or_is_named(tmp_path, finished):
    expected, named = results_of(tmp_path), 0
    for path in [x for x in tmp_path.rglob("*") if x.is_file()]:
        data = path.read_bytes()
        path.unlink()
        try:
            found = results_of(tmp_path)
            assert found[::2] == expected[::2] and all(str(path.parent) in warning for warning in found[1])
            named += bool(found[1])
        except StoreDamaged as error:
            assert str(path) in str(error)
            named += 1
        path.write_bytes(data)
    assert named == 5  # the ledger, the winner's weights, and each trial's metrics


def test_a_changed_byte_among_the_metrics_changes_nothing_or_is_named(tmp_path, finished):
    trial = next(iter(finished.history().trials.values()))
    expected, (path,) = finished.metrics.read(trial.id, trial.parts[0]), (tmp_path / "sim/metrics" / trial.id).iterdir()
    data = path.read_bytes()
    for at, byte in enumerate(data):
        path.write_bytes(data[:at] + bytes([byte ^ (1 << at % 8)]) + data[at + 1 :])
        try:
            assert finished.metrics.read(trial.id, trial.parts[0]).equals(expected)
        except StoreDamaged as error:
            assert path.name in str(error)
    path.write_bytes(data[:50])
    assert "loses 6 logged values" in repair(finished)[0] and len(results_of(tmp_path)[2]) == 12


@pytest.mark.parametrize("damage", ["zeros", "newline", "removed", "both copies", "head"])
def test_a_repair_loses_nothing_while_one_copy_of_each_line_is_whole(tmp_path, finished, damage):
    expected, (ledger, spare) = results_of(tmp_path), sorted(tmp_path.glob("sim/ledger/*"))
    data = ledger.read_bytes()
    assert repair(finished) == [] and ledger.read_bytes() == data
    if damage == "removed":
        ledger.unlink()
    elif damage == "head":
        (tmp_path / "sim/head.json").write_text("{}")
    else:
        ledger.write_bytes(data.replace(b"\n", b" ", 3) if damage == "newline" else bytes(900) + data[900:])
        spare.write_bytes(data[:-30] if damage == "both copies" else data)
    assert repair(finished)[0] == "Nothing was lost." and results_of(tmp_path) == expected


def test_trials_whose_lines_are_gone_run_again(tmp_path, finished):
    expected = results_of(tmp_path)
    for path in tmp_path.glob("sim/ledger/*"):
        path.write_bytes(path.read_bytes()[:-30])
    assert "1 lines of the snapshot are lost" in repair(finished)[0]
    (simulation := Simulation(tmp_path, curve, steps=3, logs=True)).run(SPEC)
    assert results_of(tmp_path) == expected and len(simulation.evaluated) == 3


def test_a_resumed_trial_whose_start_is_lost_begins_anew(tmp_path):
    simulation = Simulation(tmp_path, curve, steps=6, save_every=1)
    for reports in (4, 1):
        simulation.run({"params.x": 1}, die_after=reports)
    (ledger,) = tmp_path.glob("sim/ledger/*.jsonl")
    ledger.write_bytes(ledger.read_bytes().replace(b'"kind":"start"', b'"kind":"stArt"'))
    repair(SweepStore(str(tmp_path), "sim"))
    assert simulation.run({"params.x": 1}).curves()["step"].tolist() == [1, 2, 3, 4, 5, 6]


def test_after_any_lost_record_a_repair_and_a_run_give_the_right_results(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_writer, "HEAD_EVERY", -1)
    Simulation(tmp_path / "whole", curve, steps=3, logs=True).run(SPEC)
    expected, killed = results_of(tmp_path / "whole")[0], Simulation(tmp_path / "killed", curve, steps=3, logs=True)
    killed.run(SPEC, slots=2, die_after=8)
    (name,) = (x.relative_to(killed.folder) for x in killed.folder.glob("sim/ledger/*.jsonl"))
    lines = (killed.folder / name).read_bytes().splitlines(keepends=True)
    for at in range(2, len(lines)):
        for how, instead in enumerate([[], [lines[at][:-40] + b"\0" + lines[at][-39:]]]):
            shutil.copytree(killed.folder, folder := tmp_path / f"{at}-{how}")
            (folder / name).write_bytes(b"".join([*lines[:at], *instead, *lines[at + 1 :]]))
            with pytest.raises(StoreDamaged), without_threads():
                SweepStore(str(folder), "sim").history()
            assert "from line" in repair(SweepStore(str(folder), "sim"))[0]
            found = Simulation(folder, curve, steps=3, logs=True, saved=killed.saved).run(SPEC)
            assert ending(found) == expected, lines[at]


def test_a_damaged_last_record_is_not_taken_for_a_torn_one(tmp_path):
    Simulation(tmp_path, curve, steps=3).run(SPEC, die_after=1)
    (ledger,) = tmp_path.glob("sim/ledger/*.jsonl")
    ledger.write_bytes(ledger.read_bytes().replace(b'"resumable"', b'"resumablE"'))
    assert "has lost its latest records" in repair(SweepStore(str(tmp_path), "sim"))[0]


def test_a_sweep_without_ledger_and_head_is_not_a_new_one(tmp_path, finished):
    expected = results_of(tmp_path)
    for name in (finished.ledger.folder, finished.ledger.head):
        finished.files.delete(name)
    with pytest.raises(StoreDamaged, match="ledger is missing"):
        Simulation(tmp_path, curve, steps=3, logs=True).run(SPEC)
    repair(finished)
    Simulation(tmp_path, curve, steps=3, logs=True).run(SPEC)
    assert results_of(tmp_path) == expected and len(list(tmp_path.glob("sim/metrics/*/*"))) == 3


def test_one_nul_in_format_1_is_named_and_costs_one_trial(folder):
    ledger = write_sweep(folder.folder, trials=4, steps=4, reports=2)
    data = ledger.read_bytes()
    at = data.index(b'"progress"')
    ledger.write_bytes(data[:at] + b"\0" + data[at + 1 :])
    for command in ("results", "run"):
        assert f"{ledger} has no record at byte" in folder.sweep(command, "sweep.yaml", status=1).err
    assert "counts as failed" in folder.sweep("repair", "sweep.yaml").out
    found = orchestrator.results("sweep.yaml")
    assert [x["state"] for x in found.trials] == ["completed"] * 3 + ["failed"] and len(found.logs()) == 160
    assert b"\0" in next(folder.folder.glob("runs/sweep/set-aside/*/*.jsonl")).read_bytes()
