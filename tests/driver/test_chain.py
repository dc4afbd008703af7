"""A chain on the real driver and real workers, without Ray."""

import pytest

import orchestrator
from orchestrator.api.results_object import Results
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.events import Requested
from orchestrator.driver.loop import Driver
from orchestrator.reporting.documents import trial_rows
from tests.support import samples
from tests.support.piped import run_chain

TRAIN = """
import os, time

def main(params, trial):
    with open("calls", "a") as file:
        print(params["stage"], params["x"], trial.cached("stage", lambda: params["stage"]), file=file)
    if params["stage"] == "broken":
        raise ValueError("no good")
    while params["stage"] == "slow" and params["x"] == 1 and not os.path.exists("go"):
        time.sleep(0.05)
    return {"loss": (params["x"] - 2) ** 2}
"""
FIRST = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}, "tracking": False}
FIRST |= {"params": {"stage": "first", "x": 0}, "space": {"params.x": [1, 2, 3]}}
SECOND = FIRST | {"name": "second", "needs": {"first": FIRST}, "space": None}
SECOND |= {"params": {"stage": "second", "x": "${best:first,params.x}"}}


@pytest.fixture
def run(folder):
    folder.write("train.py", TRAIN)
    return lambda *overrides: run_chain(folder.folder, SECOND, overrides)


def test_one_group_serves_both_and_the_same_winner_reruns_nothing(folder, run):
    outcome, groups = run()
    assert groups == 1 and outcome.status == 0 and folder.lines("calls")[3:] == ["second 2 second"]
    assert run()[1] == 0
    again, _ = run("needs.first.space.params.x=[0, 1, 2, 3]")
    assert again.results.best == outcome.results.best and folder.lines("calls")[4:] == ["first 0 first"]
    run("needs.first.space.params.x=[0, 1, 2.5, 4]")
    assert folder.lines("calls")[-1] == "second 2.5 second"


@pytest.mark.parametrize(
    ("override", "why"),
    [("needs.first.params.stage=broken", "no good"), ("needs.first.limits.time=1ms", "second-first is unfinished")],
)
def test_the_costly_stage_does_not_start_without_a_final_winner(folder, run, override, why):
    outcome, _ = run(override)
    assert outcome.status == 1 and outcome.failure.startswith("second did not start") and why in outcome.failure
    assert (outcome.results.name, outcome.results.best) == ("second", None) and not (
        folder.folder / "runs/second"
    ).exists()


def test_a_stage_that_was_halted_between_two_trials_is_not_finished(folder, run, monkeypatch):
    halt = Coordinator.halt
    monkeypatch.setattr(Driver, "_read_requests", lambda driver: Requested(["stop"] * bool(folder.lines("calls"))))
    monkeypatch.setattr(
        Coordinator, "halt", lambda *arguments: (halt(*arguments), arguments[1:] and folder.write("go", ""))
    )
    outcome, _ = run("needs.first.params.stage=slow")
    assert outcome.status == 1 and "is unfinished" in outcome.failure
    assert not orchestrator.plan(SECOND, ["needs.first.params.stage=slow"])["needs"][0]["finished"]
    monkeypatch.setattr(Driver, "_read_requests", lambda driver: Requested([]))
    assert trial_rows(run("needs.first.params.stage=slow")[0].results)[0]["borrowed"] == {"params.x": 2}


def test_a_target_ends_a_stage_with_a_winner(folder, run):
    assert run("needs.first.objective.target=0")[0].status == 0
    assert folder.lines("calls") == ["first 1 first", "first 2 first", "second 2 second"]
    assert orchestrator.plan(SECOND, ["needs.first.objective.target=0"]).done == 1


def test_a_later_stage_that_can_never_fit_is_refused_first(folder, run):
    with pytest.raises(orchestrator.SpecError, match="can never fit"):
        run("resources.cpus=64")
    assert not (folder.folder / "calls").exists()


def test_a_ladder_gives_its_rate_and_a_winner_its_weights(folder):
    gpt = samples.gpt(folder.folder) | {"tracking": False}
    ladder = gpt | {"name": "ladder", "space": {"model.width": [4, 8, 16], "optimizer.lr": [0.003, 0.03]}}
    large = gpt | {"name": "large", "needs": {"ladder": ladder}, "optimizer": {"lr": "${fit:ladder,optimizer.lr}"}}
    large["model"] = gpt["model"] | {"width": 32}
    check = large | {"name": "check", "needs": {"large": large}, "optimizer": {}}
    check["train"] = {"duration": 0, "load": {"path": "${weights:large}", "strategy": "always"}}
    assert set(orchestrator.plan(check)["unknown"]) == {"train.load.path"}
    outcome, groups = run_chain(folder.folder, check)
    trained = orchestrator.results(large).outcome.ranking.best
    place = [trained.report.metrics[name] for name in ("model/parameters", "train/tokens")]
    assert (
        trained.trial.config["optimizer"]["lr"] == orchestrator.fit(ladder, at=place)["at"]["settings"]["optimizer.lr"]
    )
    assert groups == 1 and trial_rows(outcome.results)[0]["score"] == pytest.approx(trained.losses[0], rel=1e-6)
    assert {"model/parameters", "train/tokens", "train/flops"} < set(Results(outcome.results).to_dataframe())


WEIGHTS = """
import pathlib

def main(params, trial):
    start = float(pathlib.Path(params["start"]).read_text()) if params["start"] else 0
    trial.report({"loss": start + params["x"]}, save=lambda folder: (folder / "w").write_text(str(params["x"])))
"""


def test_weights_on_s3_reach_a_param_as_a_local_path(folder, s3):
    folder.write("train.py", WEIGHTS)
    first = FIRST | {"params": {"start": None, "x": 0}}
    second = SECOND | {"needs": {"first": first}, "params": {"start": "${weights:first}/w", "x": 10}, "store": s3}
    assert trial_rows(run_chain(folder.folder, second)[0].results)[0]["score"] == 11
