"""list, show, logs, compare, and the help."""

import contextlib
import subprocess

import pytest

from orchestrator.cli.common import GROUPS, app
from orchestrator.core.records import Start, StateChange
from orchestrator.reporting import one_trial
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.piped import run_chain
from tests.support.project import Project
from tests.support.simulation import Simulation

TRAIN = """
    def main(params, trial):
        print("training with", params["x"], "\\x1b[2J")
        assert params["x"] < 3, "too large \\x1b[2J"
        for step in (1, 2):
            trial.report({"loss": params["x"] + params["shift"] / step}, save=lambda to: (to / "w").write_text("w" * 999))
"""


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = Project(tmp_path_factory.mktemp("two"))
    folder.function(TRAIN, params={"x": 0, "shift": 1}, space={"params.x": [1, 2, 3]})
    folder.write("other.yaml", {"extends": "sweep.yaml", "params.shift": 4, "space.params.x": [2], "seeds": 2})
    with contextlib.chdir(folder.folder):
        for name in ("sweep.yaml", "other.yaml"):
            run_chain(folder.folder, name)
    return folder


def test_list_has_every_sweep_also_beside_a_damaged_one(two):
    (two.folder / "runs/broken/ledger").mkdir(parents=True)
    (two.folder / "runs/broken/ledger/000001-000001-000000.jsonl").write_text("rubbish\n" * 2)
    (two.folder / "runs/notes/metrics").mkdir(parents=True)
    other, sweep, broken = two.sweep("list", "--json").json["sweeps"]
    assert (other["name"], other["state"], other["score"], other["total"]) == ("other", "finished", 4, 2)
    assert sweep["trials"] == {"completed": 2, "failed": 1} and sweep["disk"]["bytes"] > 2 * 999
    assert broken["state"] == "damaged" and sweep["compute"]["steps"] == 4
    assert "3 of 3 (1 failed)  loss = 1.5" in two.sweep("list", "runs/sweep").out
    assert "no folder nowhere" in two.sweep("list", "nowhere", status=2).err


def test_show_and_logs_find_a_trial_by_its_start_or_as_the_best(two):
    best, _, failed = two.sweep("results", "sweep.yaml", "--json").trials
    shown = two.sweep("show", "sweep.yaml", "best", "--json").json
    assert shown.items() >= best.items() and shown["rank"] == 1 and shown["config"]["params"] == {"x": 1, "shift": 1}
    assert [x["metrics"]["loss"] for x in shown["reports"]] == [2, 1.5]
    text = two.sweep("show", "runs/sweep", failed["id"][:6]).out
    assert "AssertionError: too large" in text and "\x1b" not in text
    assert two.sweep("logs", "sweep.yaml", "best", "-f").out.startswith("training with 1")
    assert "begins with 'zz'" in two.sweep("logs", "sweep.yaml", "zz", status=2).err
    assert "latest run" in two.sweep("show", "sweep.yaml", "best", "params.shift=9").err


def test_compare_names_what_differs_and_what_makes_scores_incomparable(two):
    found = two.sweep("compare", "sweep.yaml", "runs/other", "--json").json
    assert found["spec"] == {"params.shift": [1, 4], "space.params.x": [[1, 2, 3], [2]], "seeds": [None, 2]}
    assert found["winners"]["params.x"] == [1, 2] and [x["score"] for x in found["sweeps"]] == [1.5, 4]
    assert not any("objectives differ" in text for text in found["warnings"])
    text = two.sweep("compare", "sweep.yaml", "runs/other", "objective.maximize=loss").out
    assert "The objectives differ" in text and "loss = 4" in text and "±" not in text  # the repeats are identical


@pytest.mark.parametrize("on_s3", [False, True])
def test_following_gives_each_byte_once_across_attempts_and_ends_with_the_trial(tmp_path, request, monkeypatch, on_s3):
    monkeypatch.setattr(one_trial, "POLL_EVERY", (0, 0))
    place = request.getfixturevalue("s3") if on_s3 else tmp_path
    trial, store = Simulation(place, lambda *_: 1, steps=1).run({}).best, SweepStore(str(place), "sim")
    with contextlib.closing(Journal(store)) as journal:
        journal.emit(Start(trial, 0, 1, True, None, 0, "cpu", None))
        journal.flush()
        output = one_trial.output(store, trial, 0, follow=True)
        for name, whole, new in [("9", b"a", b"a"), ("9", b"ab", b"b"), ("10", b"c", b"c")]:
            store.files.write(store.trial_folder(trial, "logs", f"rank-0.{name}.log"), whole)
            assert next(output) == new
        store.files.write(store.trial_folder(trial, "logs", "rank-0.10.log"), b"cd")
        journal.emit(StateChange(trial, "completed", time=1))
        journal.flush()
        assert list(output) == [b"d"]


def test_the_help_has_every_command_in_a_group(folder):
    import typer.main

    assert sorted(typer.main.get_command(app).commands) == sorted(x for names in GROUPS.values() for x in names)
    assert all(f"{title}:" in folder.sweep("--help").out for title in list(GROUPS)[:1])


@pytest.mark.parametrize(("typed", "offered"), [("sweep co", "compare"), ("sweep show sweep.yaml b", "best")])
def test_bash_completes_commands_and_trials(two, typed, offered):
    two = Project(
        two.folder, {"_SWEEP_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    )
    assert offered in two.finish(two.start(stdin=subprocess.DEVNULL)).out.split()
