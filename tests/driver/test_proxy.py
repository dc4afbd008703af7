"""A sweep with `proxy`, on the real driver and real workers, without Ray."""

import json
import threading
import time

import pytest

import orchestrator
from orchestrator.api.results_object import Results
from orchestrator.core.errors import SpecError
from orchestrator.core.records import Definition
from orchestrator.store.journal import Journal
from tests.support.in_process import sweep
from tests.support.piped import run_chain
from tests.support.simulation import Killed

# A cheap run has the lower loss, so it would win if it were ever ranked.
TRAIN = """
import os, time

def main(params, trial):
    with open("calls", "a") as file:
        print(params["steps"], params["x"], trial.seed, file=file)
    if params["steps"] == 13:
        raise ValueError("too short")
    while params["steps"] == 7 and not os.path.exists("go"):
        time.sleep(0.02)
    if params["steps"] == 50:
        return {"loss": 1}
    time.sleep(params["pace"] * params["steps"])
    return {"loss": params["steps"] / 100 + 1 + (params["x"] - 0.6) ** 2}

"""
PLAIN = {
    "name": "s",
    "recipe": "function",
    "function": "train.py:main",
    "objective": {"minimize": "loss"},
    "tracking": False,
    "params": {"steps": 100, "x": 0, "pace": 0},
    "space": {"params.x": {"uniform": [0, 1]}},
    "search": {"tolerance": "1%"},
}
SPEC = PLAIN | {"proxy": [{"params.steps": 15}, {"params.steps": 30}]}


@pytest.fixture
def run(folder):
    folder.write("train.py", TRAIN)
    folder.write("s.json", json.dumps(SPEC))
    return lambda *overrides, spec=SPEC: run_chain(folder.folder, spec, overrides)


def steps_run(folder):
    return [int(line.split()[0]) for line in folder.lines("calls")]


def test_the_rungs_and_the_full_size_are_one_sweep_to_the_user(folder, run):
    planned = orchestrator.plan(SPEC).to_json()["proxies"]
    assert [(rung["cost"], rung["total"], rung["done"]) for rung in planned] == [(0.15, 4, 0), (0.3, 3, 0)]
    assert "params.steps=15" in sweep("plan", "s.json").out

    outcome, groups = run()
    assert (groups, outcome.status) == (1, 0)
    assert steps_run(folder) == [15] * 4 + [30] * 3 + [100] * 2
    results = Results(outcome.results)
    assert len(results.trials) == 2 and 2 <= results.trials[0]["score"] < 2.01
    assert results.answer["stopped"] == "tolerance"
    assert [row["rung"] for row in results.proxies] == [1] * 4 + [2] * 3
    assert results.proxies[0]["proxy"] == {"params.steps": 15} and results.proxies[0]["score"] < 1.2
    seconds = sum(row["seconds"] for row in (*results.trials, *results.proxies))
    assert results.compute["device_hours"] * 3600 == pytest.approx(seconds, abs=0.02)
    for source in ("s.json", "runs/s"):
        document = json.loads(sweep("results", source, "--json").out)
        assert document["proxies"] == results.proxies and document["best"] == results.best
    assert "Proxy 2 (params.steps=30): 3 trials" in sweep("results", "runs/s").out
    [row] = json.loads(sweep("list", "--json").out)["sweeps"]
    assert (row["name"], row["state"], row["compute"]) == ("s", "finished", results.compute)

    assert run()[1] == 0 and len(steps_run(folder)) == 9
    sweep("export", "s.json", "--no-weights", "--to", "out")
    assert "proxy" not in (folder.folder / "out/spec.yaml").read_text()
    assert "4 trials of its proxy" in sweep("delete", "s.json", "--yes").out
    assert not list(folder.folder.glob("runs/s*"))


def test_a_sweep_that_is_killed_on_a_rung_and_at_full_size_decides_alike(folder, run, monkeypatch):
    one_rung = "proxy={params.steps: 40}"
    run("name=whole", one_rung)
    whole = folder.lines("calls")
    emit = Journal.emit
    kills = [3, 5]  # after so many trials

    def emit_or_die(journal, record):
        if isinstance(record, Definition) and kills and len(folder.lines("calls")) == len(whole) + kills[0]:
            kills.pop(0)
            journal.flush()
            raise Killed
        emit(journal, record)

    monkeypatch.setattr(Journal, "emit", emit_or_die)
    for proxy_trials in (3, 4):
        with pytest.raises(Killed):
            run(one_rung)
        assert len(orchestrator.results("runs/s").proxies) == proxy_trials
    run(one_rung)
    assert folder.lines("calls")[len(whole) :] == whole


def test_a_finished_sweep_that_is_given_a_proxy_trains_nothing(folder, run):
    first, _ = run("search.trials=3", spec=PLAIN)
    assert "proxies" not in orchestrator.plan(SPEC, ["search.trials=3"]).to_json()
    again, groups = run("search.trials=3")
    assert (groups, again.results.best, steps_run(folder)) == (0, first.results.best, [100] * 3)


def test_only_the_full_size_is_repeated_and_takes_its_values_from_a_needed_sweep(folder, run):
    first = PLAIN | {"name": "first", "space": {"params.steps": [90, 95]}}
    needing = SPEC | {"needs": {"first": first}, "params": PLAIN["params"] | {"steps": "${best:first,params.steps}"}}
    outcome, groups = run("seeds=[4, 5]", "proxy={params.steps: 30}", spec=needing)
    assert groups == 1 and outcome.results.history.runs[-1].rungs[0]["cost"] == pytest.approx(1 / 3)
    runs = {(line.split()[0], line.split()[2]) for line in folder.lines("calls")[2:]}
    assert runs == {("30", "4"), ("90", "4"), ("90", "5")}


def test_the_budget_covers_the_rungs_and_leaves_a_full_run(folder, run):
    outcome, _ = run("params.pace=0.006", "limits.device_hours=1.2s", "search.trials=5")
    results = Results(outcome.results)
    assert results.trials[0]["state"] == "completed" and 1 <= len(results.proxies) < 8
    assert any("limits.device_hours ended the sweep" in warning for warning in results.warnings)


def test_a_flat_proxy_is_reported_as_dropped(run):
    outcome, _ = run("proxy={params.steps: 50}", "search.trials=1")
    [warning] = Results(outcome.results).warnings
    assert warning.startswith("The proxy did not predict in 1 cell") and "It was dropped" in warning


def test_a_rung_that_fails_keeps_the_full_size_from_starting(folder, run):
    outcome, _ = run("proxy={params.steps: 13}")
    assert outcome.status == 1 and set(steps_run(folder)) == {13}
    assert outcome.failure.startswith("Proxy 1 failed") and "too short" in outcome.failure
    assert (outcome.results.name, outcome.results.best) == ("s", None)


def test_stop_reaches_the_rung_that_runs_and_reset_sets_it_aside(folder, run):
    seen = {}

    def steer():
        while not folder.lines("calls"):
            time.sleep(0.02)
        try:
            seen["state"] = json.loads(sweep("list", "--json").out)["sweeps"][0]["state"]
            seen["update"] = sweep("update", "runs/s", "search.trials=3", status=2).err
            sweep("stop", "runs/s")
            time.sleep(1.2)  # the driver looks for requests once a second
        finally:
            folder.write("go", "")

    thread = threading.Thread(target=steer)
    thread.start()
    outcome, _ = run("proxy={params.steps: 7}")
    thread.join()
    assert seen["state"] == "running" and "still on its proxy" in seen["update"]
    assert outcome.event == "stopped" and steps_run(folder) == [7]
    sweep("reset", "runs/s")
    assert orchestrator.plan(SPEC, ["proxy={params.steps: 7}"])["proxies"][0]["done"] == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["proxy={params.stepz: 5}"], "params.stepz, which is not among the spec's params. Did you mean params.steps"),
        (["proxy={train.duration: 5}"], "proxy: train.duration is not a key"),
        (["proxy={search.trials: 5}"], "proxy cannot set search.trials"),
        (["proxy={seed: 5}"], "proxy cannot set seed"),
        (["proxy={params.x: 0.5}"], "params.x is an axis"),
        (["proxy={params.steps: 100}"], "gives the same trial"),
        (["proxy=[{params.steps: 5}, {params.steps: 5}]"], "gives the same trial"),
        (["proxy=[{}]"], "an empty rung"),
        (["proxy=auto"], "knows no cheaper version"),
        (["proxy=small"], "must be keys with cheaper values"),
        (["scheduler=pbt", "search.trials=4"], "cannot go with `pbt`"),
        (["objective=[{minimize: loss}, {minimize: time}]"], "one objective"),
        (["space.params.x=[0, 1]"], "needs a searched axis"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(run, overrides, message):
    with pytest.raises(SpecError, match=message):
        orchestrator.plan(SPEC, overrides)


def test_a_proxy_is_inherited_amended_and_removed_like_any_key(folder, run):
    folder.write("base.json", json.dumps(PLAIN | {"proxy": {"params": {"steps": 50}}}))

    def rungs(*overrides):
        document = orchestrator.plan({"extends": "base.json", "name": "t"}, overrides).to_json()
        return [(rung["proxy"], rung["cost"]) for rung in document.get("proxies", [])]

    assert rungs() == [({"params.steps": 50}, 0.5)]
    assert rungs("proxy.params.steps=20") == [({"params.steps": 20}, 0.2)]
    assert rungs("proxy=null") == rungs("proxy=false") == []
