"""One contract for every scheduler, and then what is each one's own."""

import math
import statistics
from collections import Counter

import pytest

from benchmarks import search as replay
from orchestrator.core.trial_record import ENDED
from orchestrator.search.schedulers import auto
from orchestrator.spec.methods import SCHEDULERS
from tests.support.simulation import Simulation

every_scheduler = pytest.mark.parametrize("scheduler", SCHEDULERS)
stopping = pytest.mark.parametrize("scheduler", ["asha", "median", "auto"])
SEARCH = {"space": {"params.x": {"uniform": [0, 1]}}, "search": {"trials": 12, "sampler": "random"}}
GRID = {"space": {"params.x": [0.5, 0.9, 0.2, 0.8, 0.7, 0.1, 0.6, 0.3, 0.95, 0.4, 0.85, 0.75]}}


def falling(params, step, state):
    return params["x"] + 1 / step


@every_scheduler
@pytest.mark.parametrize("slots", [1, 3])
def test_every_trial_ends_and_the_winner_is_whole(tmp_path, scheduler, slots):
    simulation = Simulation(tmp_path, falling)
    results = simulation.run({**SEARCH, "scheduler": scheduler}, slots)
    assert len(results.trials) == 12 and all(trial["state"] in ENDED for trial in results.trials)
    assert (results.trials[0]["state"], simulation.state_at(results.trials[0])["step"]) == ("completed", 9)
    assert max(Counter(simulation.evaluated).values()) == 1
    assert sum(len(record.checkpoints) for record in results.outcome.records) == 3
    count = len(simulation.evaluated)
    assert (
        simulation.run({**SEARCH, "scheduler": scheduler}).trials == results.trials
        and len(simulation.evaluated) == count
    )


@every_scheduler
@pytest.mark.parametrize("moment", [5, 14, 23])
def test_a_restart_goes_on_with_what_was_learned(tmp_path, scheduler, moment):
    undisturbed, simulation = Simulation(tmp_path / "a", falling), Simulation(tmp_path / "b", falling)
    expected = undisturbed.run({**SEARCH, "scheduler": scheduler})
    simulation.run({**SEARCH, "scheduler": scheduler}, die_after=moment)
    results = simulation.run({**SEARCH, "scheduler": scheduler})
    assert len(results.trials) == 12 and all(trial["state"] in ENDED for trial in results.trials)
    assert len(simulation.evaluated) <= len(undisturbed.evaluated) + 12
    assert results.best == expected.best


@every_scheduler
def test_a_diverged_trial_ends_at_once_and_ranks_last(tmp_path, scheduler):
    def curve(params, step, state):
        return (-5 if step == 1 else math.nan) if params["x"] == 0.5 else falling(params, step, state)

    simulation = Simulation(tmp_path, curve)
    last = simulation.run({**SEARCH, "search.start": [{"params.x": 0.5}], "scheduler": scheduler}).trials[-1]
    assert (last["state"], last["score"], last["error"]) == ("diverged", -5, "loss was nan at step 2.")
    assert (last["id"], 3) not in simulation.evaluated


@stopping
@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_it_finds_the_best_with_less(tmp_path, scheduler, saves, goal):
    sign = 1 if goal == "minimize" else -1
    simulation = Simulation(tmp_path, lambda *arguments: sign * falling(*arguments), saves=saves)
    results = simulation.run({**GRID, "scheduler": scheduler, "objective": {goal: "loss"}})
    assert (results.trials[0]["params"], results.trials[0]["state"]) == ({"params.x": 0.1}, "completed")
    assert len(simulation.evaluated) < 0.7 * 12 * 9 and max(Counter(simulation.evaluated).values()) == 1


@stopping
def test_pruned_trials_reopen_under_another_scheduler(tmp_path, scheduler):
    simulation = Simulation(tmp_path, falling)
    completed = {x["id"] for x in simulation.run({**GRID, "scheduler": scheduler}).trials if x["state"] == "completed"}
    simulation.evaluated.clear()
    assert {trial["state"] for trial in simulation.run(GRID).trials} == {"completed"}
    assert completed and not completed & {trial for trial, _ in simulation.evaluated}


def test_asha_judges_at_its_rungs_and_within_its_scope(tmp_path):
    spec = {"space": {"params.x": [0.1, 0.2, 0.3]}, "scheduler": {"name": "asha", "grace": 2, "reduction": 2}}
    assert [x["step"] for x in Simulation(tmp_path / "a", falling).run(spec).trials] == [9, 2, 2]
    assert [x["step"] for x in Simulation(tmp_path / "b", falling).run({**spec, "scheduler.scope": "cell"}).trials] == [
        9
    ] * 3


def test_pbt_copies_state_and_applies_changed_values(tmp_path):
    def curve(params, step, state):
        state["rates"] = [*state.get("rates", []), params["x"]]
        return -sum(state["rates"])

    simulation = Simulation(tmp_path, curve)
    spec = {**SEARCH, "search.seed": 4, "scheduler": {"name": "pbt", "every": 2}, "checkpoints.keep": "all"}
    results = simulation.run(spec, slots=2)
    changed = [trial for trial in results.trials if "changes" in trial]
    assert len(changed) >= 3
    for trial in changed:
        rates, change = simulation.state_at(trial)["rates"], trial["changes"][-1]
        assert len(rates) == 9 and change["step"] % 2 == 0
        assert rates[0] > trial["params"]["params.x"] and rates[-1] == change["params"]["params.x"]
    plain = Simulation(tmp_path / "plain", curve).run({**spec, "scheduler": "none"})
    assert statistics.fmean(x["score"] for x in results.trials) < statistics.fmean(x["score"] for x in plain.trials)
    assert not {x["id"] for x in results.trials} & {x["id"] for x in plain.trials}


def test_auto_bounds_the_checkpoints_of_paused_trials(tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "MAX_PAUSED", 8)
    holders = []

    def check(coordinator):
        trials = [trial for trial in coordinator.journal.history.trials.values() if trial.checkpoints]
        holders.append(len(trials))
        assert all(len(trial.checkpoints) <= 2 for trial in trials if trial.state == "paused")  # to resume, and best

    Simulation(tmp_path, falling, check=check).run({**SEARCH, "search": {"trials": 60}, "scheduler": "auto"}, slots=2)
    assert 8 <= max(holders) <= 8 + 2 + 3  # paused, running and kept


def test_auto_measures_whether_early_ranks_hold(tmp_path):
    def crossing(params, step, state):
        return params["x"] + (3 - 3 * params["x"]) * 0.7**step

    found = []
    for curve in (falling, crossing):
        simulation = Simulation(tmp_path / curve.__name__, curve, steps=20)
        best = simulation.run({**SEARCH, "search": {"trials": 30}, "scheduler": "auto"}).trials[0]
        assert best["params"]["params.x"] < 0.1 and len(simulation.evaluated) <= 30 * 20 * 0.55
        scheduler = simulation.coordinator.planner.scopes[0].scheduler
        found.append(scheduler._models.final_score_model(scheduler._leaderboard()).agreement)
    assert found[0] > 0.7 and found[1] < 0.3


@pytest.mark.parametrize("table", [pytest.param("generated:late", marks=pytest.mark.long), "generated:diverging"])
def test_the_replay_counts_every_point_and_auto_beats_random_search(table):
    table = replay.read(table)
    costs, traces = replay.measure(table, "auto", range(3))
    for cost, trace in zip(costs, traces, strict=True):
        assert cost == len(trace) and table.curves[trace[-1]][trace.count(trace[-1]) - 1] <= table.target
    assert statistics.median(costs) < statistics.median(replay.measure(table, "random", range(3))[0])
