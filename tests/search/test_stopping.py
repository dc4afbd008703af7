"""A search without `search.trials` stops by itself, and the default scheduler is `auto` where that is safe."""

import dataclasses
from collections import Counter

import pytest

from orchestrator.chains.progress import why_unfinished
from orchestrator.driver import resume
from orchestrator.outcomes.migrations.correction import Correction
from orchestrator.outcomes.sweep_outcome import from_spec
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from orchestrator.reporting import listing, summary
from orchestrator.search.outlook import Outlook
from orchestrator.search.stopping import reason_to_stop
from orchestrator.spec.loading import load
from tests.support import simulation as simulation_module
from tests.support.corrections import add_correction
from tests.support.outlooks import halve_gain_with_each_run
from tests.support.simulation import Simulation

STEPS = 6
SEARCH = {"space": {"params.x": {"uniform": [0, 1]}}, "search.sampler": "random"}
WHOLE = SEARCH | {"scheduler": "none"}
TWO_CELLS = {"space": {**SEARCH["space"], "params.cell": [0, 1]}}


def falling(params, step, state):
    return params["x"] + 1 / step + params["seed"] / 100


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    halve_gain_with_each_run(monkeypatch, STEPS)
    return Simulation(tmp_path, falling, steps=STEPS)


def spec_of(folder, keys):
    base = {"name": "sim", "recipe": "function", "function": f"{simulation_module.__file__}:main"}
    return load({**base, "objective": {"minimize": "loss"}, "store": str(folder), "tracking": False, **keys})


def steps_of(simulation, keys, **options):
    """Run a spec, and return how many steps that trained."""
    before = len(simulation.evaluated)
    simulation.run(keys, **options)
    return len(simulation.evaluated) - before


def states(results):
    return Counter(trial["state"] for trial in results.trials)


@pytest.mark.parametrize(
    ("outlook", "tolerance", "reason"),
    [
        (Outlook(3, best_loss=-2, expected_gain=0.02), "1%", "tolerance"),
        (Outlook(3, best_loss=-2, expected_gain=0.021), "1%", None),
        (Outlook(3, best_loss=2, expected_gain=0.02, noise=0.03), None, "tolerance"),
        (Outlook(3, best_loss=2, expected_gain=0.02, noise=0.03), 0.01, None),
        (Outlook(19.9, best_loss=2), 100, None),
        (Outlook(20, best_loss=2, expected_gain=1), 0.5, "compute"),
        (Outlook(20, best_loss=2, expected_gain=1), 1, "tolerance"),
    ],
)
def test_the_rule(outlook, tolerance, reason):
    assert reason_to_stop(outlook, tolerance) == reason


def test_it_stops_at_the_tolerance_and_a_smaller_one_continues(simulation):
    results = simulation.run(WHOLE | {"search.tolerance": 0.2})
    assert states(results) == {"completed": 3}
    assert (results.answer["stopped"], results.answer["expected_gain"]) == ("tolerance", 0.125)
    assert results.answer["searches"] == [
        {"params": {}, "stopped": "tolerance", "expected_gain": 0.125, "tolerance": 0.2, "spent_runs": 3}
    ]
    assert (
        "The search stopped after the compute of 3.0 whole runs, since more would probably improve loss by about "
        "0.12, within the tolerance of 0.2. To go on, set a smaller one, such as search.tolerance=0.06."
    ) in summary.full(results.outcome)
    records = simulation.coordinator.journal.count
    assert steps_of(simulation, WHOLE | {"search.tolerance": 0.2}) == 0
    assert simulation.coordinator.journal.count == records
    assert steps_of(simulation, WHOLE | {"search.tolerance": 0.13}) == 0
    assert steps_of(simulation, WHOLE | {"search.tolerance": "0.5%"}) == 2 * STEPS


def test_no_tolerance_lifts_the_cap_but_a_number_of_trials_does(simulation):
    results = simulation.run(WHOLE)
    assert (states(results), results.answer["stopped"]) == ({"completed": 20}, "compute")
    assert "stopped at the cap of 20 whole runs" in results.answer["text"]
    assert "To go on, set search.trials above the 20 that it tried." in results.answer["text"]
    assert steps_of(simulation, WHOLE | {"search.tolerance": 1e-30}) == 0
    results = simulation.run(WHOLE | {"search.trials": 22, "search.tolerance": 1})
    assert (states(results), results.answer["stopped"]) == ({"completed": 22}, "trials")


def test_a_stored_stop_holds_whatever_the_outlook_has_become(simulation, monkeypatch):
    keys = SEARCH | {"search.tolerance": 0.2}
    results = simulation.run(keys)
    assert results.trials[0]["state"] == "completed" and states(results)["pruned"] > 5
    halve_gain_with_each_run(monkeypatch, steps=2 * STEPS)
    assert steps_of(simulation, keys | {"description": "Another run is recorded."}) == 0
    assert simulation.run(keys).answer["stopped"] == "tolerance"
    assert steps_of(simulation, keys | {"space": {"params.x": {"uniform": [0, 2]}}}) > 0


@pytest.mark.parametrize("further", [{"search.tolerance": 0.01}, {"search.trials": 30}])
def test_going_on_takes_up_what_the_stop_left_paused(simulation, further):
    first = simulation.run(SEARCH | {"search.tolerance": 0.3})
    pruned = {trial["id"] for trial in first.trials if trial["state"] == "pruned"}
    simulation.run(SEARCH | further, die_after=1)
    trials = simulation.coordinator.planner.trials
    assert len(pruned) > 3 and all(trials[trial_id].record.state != "pruned" for trial_id in pruned)


def test_stale_trials_lift_a_stop(simulation, monkeypatch):
    keys = WHOLE | {"search.tolerance": 0.3}
    assert len(simulation.run(keys).trials) == 2
    add_correction(monkeypatch, Correction("it was wrong"))
    halve_gain_with_each_run(monkeypatch, steps=2 * STEPS)
    assert SweepPlan(spec_of(simulation.folder, keys)).is_open_ended
    assert len(simulation.run(keys).trials) == 4


def test_start_points_run_whatever_the_outlook(simulation):
    starts = [{"params.x": x} for x in (0.1, 0.2, 0.3)]
    assert len(simulation.run(WHOLE | {"search.tolerance": 5, "search.start": starts[:2]}).trials) == 2
    results = simulation.run(WHOLE | {"search.tolerance": 5, "search.start": starts})
    assert [trial["params"] for trial in results.trials] == starts


@pytest.mark.parametrize(
    "keys",
    [
        {"search.share_cells": True, "search.sampler": "tpe"},
        {"scheduler": {"name": "none"}, "blocks": ["params.cell"]},
        {"scheduler": {"name": "asha", "scope": "sweep"}},
        {"baseline": {"params.cell": 0}, "scheduler": "auto"},
    ],
)
def test_each_cell_stops_by_itself(simulation, keys):
    results = simulation.run(WHOLE | TWO_CELLS | {"search.tolerance": 0.2} | keys, slots=2)
    searches = results.answer["searches"]
    assert [(row["params"], row["stopped"]) for row in searches] == [({"params.cell": x}, "tolerance") for x in (0, 1)]
    assert all(3 <= row["spent_runs"] < 6 for row in searches)


@pytest.mark.parametrize(("seeds", "least_repeats"), [(3, 2), ({"count": 3, "top": 1}, 2), ("auto", 0)])
def test_screened_trials_are_not_repeated(simulation, seeds, least_repeats):
    keys = SEARCH | {"search.tolerance": 0.1, "seeds": seeds}
    results = simulation.run(keys)
    records = results.outcome.records
    completed = {record.group for record in records if record.seed == 0 and record.state == "completed"}
    repeats = [record for record in records if record.seed]
    assert states(results)["pruned"] > 5 and len(repeats) >= least_repeats
    assert {record.group for record in repeats} <= completed
    assert steps_of(simulation, keys) == 0 and SweepPlan(spec_of(simulation.folder, keys)).to_run == 0


def test_limits_and_finite_spaces_keep_their_own_reasons(simulation):
    results = simulation.run(WHOLE | {"limits.trials": 2})
    assert (len(results.trials), results.answer["stopped"]) == (2, "trials")
    assert simulation.run(WHOLE | {"limits.patience": 2}).answer["stopped"] == "patience"
    results = simulation.run(WHOLE | {"space": {"params.x": {"choice": [2, 3, 4]}}, "search.tolerance": 0.2})
    assert (len(results.trials), results.answer["stopped"]) == (3, "trials")


def test_taking_the_scheduler_away_runs_no_more_than_twenty_trials_whole(simulation):
    assert len(simulation.run(SEARCH | {"search.tolerance": 0.002}).trials) > 25
    before = len(simulation.evaluated)
    results = simulation.run(WHOLE | {"search.tolerance": 0.002})
    assert len(simulation.evaluated) - before <= 20 * STEPS and states(results)["pruned"]


def test_no_view_takes_the_cap_on_trials_for_a_plan(simulation):
    keys = SEARCH | {"search.tolerance": 0.2}
    plan = SweepPlan(spec_of(simulation.folder, keys))
    assert "until more is not worth it, at most 20 whole runs for each cell" in plan_summary(plan)
    assert (plan.total, plan.to_json()["open_ended"]) == (20, {"most_runs_per_cell": 20, "tolerance": 0.2})
    simulation.run(keys, die_after=1)
    assert sum(count for _, count in simulation.coordinator.planner.demand()) <= 20
    spec = spec_of(simulation.folder, keys)
    assert why_unfinished(spec, from_spec(spec)) == "its search has not stopped yet, after 1 trial"

    count = len(simulation.run(keys).trials)
    spec = spec_of(simulation.folder, keys | {"description": "The stop still holds."})
    plan = SweepPlan(spec)
    assert (plan.total, plan.to_run, plan.is_open_ended, why_unfinished(spec, from_spec(spec))) == (count, 0, False, "")
    assert f"{count} of {count}" in listing.text(listing.sweeps(str(simulation.folder)))

    plan = SweepPlan(spec_of(simulation.folder, keys | {"search.tolerance": 0.01}))
    whole_run = SweepPlan(spec_of(simulation.folder, keys | {"space": {"params.x": [2]}})).estimate["device_hours"]
    runs_left = 20 - len(simulation.evaluated) / STEPS
    assert plan.estimate["device_hours"] == pytest.approx(runs_left * whole_run, rel=0.1)
    assert "Estimate: at most" in plan_summary(plan)


@pytest.mark.parametrize(
    ("keys", "scheduler", "open_ended", "size"),
    [
        ({}, "auto", True, 400),
        ({"search.trials": 7}, "auto", False, 7),
        ({"scheduler": "asha"}, "asha", True, 400),
        ({"scheduler": "pbt"}, "pbt", False, 20),
        ({"space": {"params.x": [1, 2]}}, "none", False, 1),
        ({"branch": {"params.x": 3}}, "none", True, 20),
        ({"space": {"params.x": {"int": [1, 30]}}}, "auto", True, 30),
        ({"objective": [{"minimize": "loss"}, {"minimize": "size"}]}, "none", False, 20),
        ({"objective": {"minimize": "own/loss"}, "evaluate.own.command": ["echo", "{weights}"]}, "none", True, 20),
        ({"search.sampler": {"class": "optuna.samplers.TPESampler"}}, "none", True, 20),
    ],
)
def test_the_defaults(tmp_path, keys, scheduler, open_ended, size):
    spec = spec_of(tmp_path, {"space": SEARCH["space"]} | keys)
    assert (spec.settings.scheduler.name, spec.open_ended, spec.cells[0].size) == (scheduler, open_ended, size)


def test_a_population_of_twenty_has_the_same_ids_written_or_not(tmp_path):
    keys = {"space": SEARCH["space"], "scheduler": "pbt"}
    assert (
        spec_of(tmp_path, keys).cells[0].first.id == spec_of(tmp_path, keys | {"search.trials": 20}).cells[0].first.id
    )


def test_a_plain_cell_beside_a_search_runs_whole(simulation):
    space = {"params.kind": {"grid": {"plain": {"params.x": 5}, "tuned": SEARCH["space"]}}}
    results = simulation.run({"space": space, "search.tolerance": 0.3})
    (plain,) = [record for record in results.outcome.records if record.params["params.x"] == 5]
    assert (plain.state, plain.starts) == ("completed", 1)


@pytest.mark.parametrize("saves", [True, False])
def test_code_that_reports_once_is_never_cut_off(tmp_path, saves):
    results = Simulation(tmp_path, falling, steps=1, saves=saves).run(SEARCH | {"search.trials": 8}, slots=4)
    assert [(record.state, record.starts) for record in results.outcome.records] == [("completed", 1)] * 8


def test_a_written_sampler_chooses_the_points_and_learns_from_screened_trials(tmp_path):
    def points(name, keys):
        results = Simulation(tmp_path / name, falling, steps=STEPS).run(SEARCH | {"search.sampler": "tpe"} | keys)
        return [record.params["params.x"] for record in results.outcome.records]

    screened = points("screened", {"search.trials": 24})
    assert screened[:10] == points("whole", {"search.trials": 10, "scheduler": "none"})
    assert sum(x < 0.25 for x in screened[10:]) >= 9


@pytest.mark.parametrize("scheduler", [{}, {"scheduler": "asha"}])
def test_a_search_that_an_earlier_release_began_keeps_its_defaults(simulation, monkeypatch, scheduler):
    keys = SEARCH | scheduler
    record_run = resume.Run

    def as_earlier_release(**fields):
        return dataclasses.replace(record_run(**fields), spec=fields["spec"] | written, steering=None)

    written = {"search": {"sampler": "random"}, "scheduler": {"name": "asha"} if scheduler else None}
    with monkeypatch.context() as patch:
        patch.setattr(resume, "Run", as_earlier_release)
        simulation.run({"scheduler": "none", "search.trials": 20} | keys, die_after=10)
    results = simulation.run(keys)
    assert len(results.trials) == 20 and bool(states(results)["pruned"]) == bool(scheduler)
    assert SweepPlan(spec_of(simulation.folder, keys)).to_run == 0
    assert steps_of(simulation, keys | {"description": "Still under the earlier defaults."}) == 0
