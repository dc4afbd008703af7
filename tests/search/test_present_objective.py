"""A trial's state, and the target, follow from its reports and the present objective."""

import contextlib
import math
import random

import pytest

from orchestrator.core import snapshot
from orchestrator.outcomes.logged_objectives import needs_new_reading
from orchestrator.outcomes.sweep_outcome import from_spec
from orchestrator.reporting import summary
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.refresh import refresh
from orchestrator.store.sweeps import SweepStore
from tests.support import simulation as simulation_module
from tests.support.simulation import Simulation

LOSS = {"objective": {"minimize": "loss", "at": "last"}}
ACCURACY = {"objective": {"maximize": "acc"}}
RATES = {"space": {"params.lr": [0.1, 1]}}


def blows_up(params, step, state):
    """The high rate leads at first. Its loss is NaN at step 4 only, and its accuracy stays finite."""
    if params["lr"] < 1:
        return {"loss": 1 / step, "acc": step / 100}
    return {"loss": math.nan if step == 4 else 0.05 / step, "acc": step / 10}


def rows(results):
    return [(trial["id"], trial["state"], trial["score"], trial["step"], trial["error"]) for trial in results.trials]


def steps_of(simulation, spec, **options):
    """Run a spec, and return its results with the number of steps that it trained."""
    before = len(simulation.evaluated)
    results = simulation.run(spec, **options)
    return results, len(simulation.evaluated) - before


def read(folder, spec):
    base = {"name": "sim", "recipe": "function", "function": f"{simulation_module.__file__}:main", "store": str(folder)}
    return from_spec(load(base | spec))


def test_a_completed_trial_has_diverged_under_an_objective_that_went_nan(tmp_path):
    simulation = Simulation(tmp_path / "used", blows_up)
    first = rows(simulation.run(RATES | ACCURACY))
    expected = rows(Simulation(tmp_path / "empty", blows_up).run(RATES | LOSS))
    assert [record.state for record in read(tmp_path / "used", RATES | LOSS).records] == ["completed", "diverged"]

    results, steps = steps_of(simulation, RATES | LOSS)
    assert (rows(results), steps) == (expected, 0)
    assert snapshot.copy(results.outcome.history).counts["diverged"] == 1
    results, steps = steps_of(simulation, RATES | ACCURACY)
    assert (rows(results), steps) == (first, 0)


def test_a_diverged_trial_is_unfinished_under_an_objective_that_stayed_finite(tmp_path):
    simulation = Simulation(tmp_path / "used", blows_up)
    first = rows(simulation.run(RATES | LOSS))
    assert [record.state for record in read(tmp_path / "used", RATES | ACCURACY).records] == ["completed", "paused"]

    expected = rows(Simulation(tmp_path / "empty", blows_up).run(RATES | ACCURACY))
    assert rows(simulation.run(RATES | ACCURACY)) == expected
    results, steps = steps_of(simulation, RATES | LOSS)
    assert (rows(results), steps) == (first, 0)


def test_a_missing_metric_fails_a_trial_only_while_it_is_the_objective(tmp_path):
    simulation = Simulation(tmp_path, blows_up)
    typo = RATES | {"objective": {"maximize": "ac"}}
    simulation.run(typo)
    assert {record.state for record in read(tmp_path, RATES | ACCURACY).records} == {"paused"}

    finished = rows(simulation.run(RATES | ACCURACY))
    results, steps = steps_of(simulation, typo)
    assert steps == 0 and {trial["state"] for trial in results.trials} == {"failed"}
    assert "did not report its objective, ac." in results.trials[0]["error"]
    results, steps = steps_of(simulation, RATES | ACCURACY)
    assert (rows(results), steps) == (finished, 0)


@pytest.mark.parametrize(("metric", "is_needed"), [("skill", True), ("skil", False), ("acc", False)])
def test_only_an_objective_that_was_logged_but_not_reported_needs_a_new_reading(tmp_path, metric, is_needed):
    Simulation(tmp_path, blows_up, steps=2, logs=True).run(RATES | LOSS)
    outcome = read(tmp_path, RATES | {"objective": {"maximize": metric}})
    assert needs_new_reading(outcome.records[0], [metric], outcome.store) == is_needed


def test_a_pruned_trial_is_unfinished_under_another_objective(tmp_path):
    spec = {"space": {"params.x": [1, 2]}, "scheduler": "asha"}
    Simulation(tmp_path, lambda params, *_: params["x"]).run(spec)
    states = [
        [record.state for record in read(tmp_path, spec | {"objective": {goal: "loss"}}).records]
        for goal in ("minimize", "maximize")
    ]
    assert states == [["completed", "pruned"], ["completed", "paused"]]


@pytest.mark.parametrize("seed", range(6))
def test_after_any_objectives_and_kills_the_results_are_those_of_an_empty_store(tmp_path, seed):
    def curve(params, step, state):
        draw = random.Random(f"{seed} {params['x']} {params['seed']} {step}")
        return {name: math.nan if draw.random() < 0.08 else draw.random() for name in "ab"}

    draw = random.Random(seed)
    simulation = Simulation(tmp_path / "used", curve, steps=4)
    base = {"space": {"params.x": [1, 2, 3]}, "seeds": draw.choice([None, 2]), "checkpoints.save": "none"}
    for edit in range(4):
        objective = {draw.choice(["minimize", "maximize"]): draw.choice("ab"), "at": draw.choice(["best", "last"])}
        spec = base | {"objective": objective}
        simulation.run(spec, slots=2, kill_after=draw.randint(1, 20))
        expected = Simulation(tmp_path / str(edit), curve, steps=4).run(spec)
        assert rows(simulation.run(spec, slots=2)) == rows(expected)
        assert steps_of(simulation, spec)[1] == 0


def test_a_summary_under_another_objective_leaves_the_states_of_that_objective(tmp_path):
    Simulation(tmp_path, blows_up).run(RATES | LOSS)
    outcome = read(tmp_path, RATES | ACCURACY)
    assert "may still change, with 1 trial" in summary.full(outcome)
    assert [record.state for record in outcome.records] == ["completed", "paused"]


# Pruning under another objective or scheduler

GRID = {"space": {"params.x": [0, 1, 2, 3]}, "scheduler": "asha"}


def starts_slowly(params, step, state):
    """By accuracy x=1 wins, but at first it leads only x=0. By loss it is pruned at once."""
    accuracy = [[0.5, 0.55, 0.6], [0.6, 0.8, 0.99], [0.7, 0.72, 0.75], [0.8, 0.81, 0.82]][params["x"]]
    return {"loss": [1, 2, 0.5, 0.2][params["x"]] / step, "acc": accuracy[(step - 1) // 3]}


@pytest.mark.parametrize("saves", [True, False])
def test_a_reopened_trial_is_not_judged_against_later_ones(tmp_path, saves):
    simulation = Simulation(tmp_path, starts_slowly, saves=saves)
    simulation.run(GRID)
    winner = simulation.run(GRID | ACCURACY).trials[0]
    assert (winner["params"], winner["score"]) == ({"params.x": 1}, 0.99)


def test_a_stale_trial_that_runs_again_is_not_judged_against_later_ones(tmp_path):
    simulation = Simulation(tmp_path, starts_slowly)
    winner_id = simulation.run(GRID | ACCURACY).best
    with contextlib.closing(Journal(SweepStore(str(tmp_path), "sim"))) as journal:
        refresh(journal, [winner_id])
    assert simulation.run(GRID | ACCURACY).best == winner_id


def test_a_reopened_trial_whose_stored_reports_lose_again_does_not_train(tmp_path):
    simulation = Simulation(tmp_path, starts_slowly)
    simulation.run(GRID)
    results, steps = steps_of(simulation, GRID | {"objective": {"minimize": "acc"}})
    assert (steps, results.trials[1]["params"], results.trials[1]["state"]) == (0, {"params.x": 1}, "pruned")


@pytest.mark.parametrize("seed", range(12))
def test_after_any_objectives_schedulers_and_kills_a_grid_trains_what_an_empty_store_would_and_no_more(tmp_path, seed):
    def curve(params, step, state):
        draw = random.Random(f"{seed} {params['x']} {step}")
        return {name: draw.random() for name in "ab"}

    def last_steps(results):
        return {trial["id"]: trial["last_step"] for trial in results.trials}

    draw = random.Random(seed)
    simulation = Simulation(tmp_path / "used", curve, steps=6, saves=seed % 3 > 0)
    for edit in range(4):
        spec = {
            "space": {"params.x": list(range(6 + edit))},
            "objective": {
                draw.choice(["minimize", "maximize"]): draw.choice("ab"),
                "at": draw.choice(["best", "last"]),
            },
            "scheduler": draw.choice(["asha", "median", {"name": "asha", "reduction": 2}]),
        }
        already_evaluated = len(simulation.evaluated)
        simulation.run(spec, kill_after=draw.randint(1, 30))
        results = simulation.run(spec)
        empty = Simulation(tmp_path / str(edit), curve, steps=6)
        expected = empty.run(spec)

        assert set(simulation.evaluated[already_evaluated:]) <= set(empty.evaluated)
        assert all(last_steps(results)[trial_id] >= step for trial_id, step in last_steps(expected).items())
        winner = results.trials[0]
        has_score_of_earlier_run = last_steps(results)[winner["id"]] > last_steps(expected)[winner["id"]]
        assert has_score_of_earlier_run or (winner["id"], winner["score"]) == (
            expected.best,
            expected.trials[0]["score"],
        )
        assert steps_of(simulation, spec)[1] == 0


# The target

TARGET = {"space": {"params.x": [9, 2, 0.1, 3]}, "objective": {"minimize": "loss", "target": 0.5}}


def touches_and_ends(ending):
    """Return a curve on which x=2 meets the target at step 2, and then calls `ending`. Only x=0.1 stays there."""

    def curve(params, step, state):
        if params["x"] != 2:
            return params["x"] + 1 / step
        return [1, 0.4][step - 1] if step < 3 else ending()

    return curve


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("ending", [lambda: math.nan, lambda: 1 / 0], ids=["diverges", "fails"])
def test_a_trial_that_touches_the_target_and_drops_out_does_not_end_the_sweep(tmp_path, ending, saves, slots):
    simulation = Simulation(tmp_path, touches_and_ends(ending), steps=5, saves=saves)
    winner = simulation.run(TARGET, slots=slots).trials[0]
    assert (winner["params"], winner["state"]) == ({"params.x": 0.1}, "completed")
    assert simulation.coordinator.planner.has_ended_on_target
    assert steps_of(simulation, TARGET)[1] == 0


def test_the_target_gives_the_same_end_after_a_kill_anywhere(tmp_path):
    curve = touches_and_ends(lambda: math.nan)
    whole = Simulation(tmp_path / "whole", curve, steps=4)
    expected = rows(whole.run(TARGET))
    for records in range(1, whole.coordinator.journal.count, 3):
        killed = Simulation(tmp_path / str(records), curve, steps=4)
        killed.run(TARGET, kill_after=records)
        assert rows(killed.run(TARGET)) == expected


def test_the_others_pause_while_the_trial_at_the_target_finishes(tmp_path):
    results = Simulation(tmp_path, lambda params, *_: params["x"]).run(TARGET, slots=3)
    assert [(trial["score"], trial["state"]) for trial in results.trials] == [
        (0.1, "completed"),
        (2, "paused"),
        (9, "paused"),
    ]


@pytest.mark.parametrize(("seeds", "counts"), [(3, [3, 3, 3]), ({"count": 3, "top": 2}, [3, 1, 1])])
def test_the_configuration_at_the_target_gets_its_repeats(tmp_path, seeds, counts):
    simulation = Simulation(tmp_path, lambda params, *_: params["x"] + params["seed"] / 100, steps=1)
    groups = simulation.run(TARGET | {"seeds": seeds}).groups
    assert [group["params"]["params.x"] for group in groups] == [0.1, 2, 9]
    assert [group["runs"] for group in groups] == counts
    assert steps_of(simulation, TARGET | {"seeds": seeds})[1] == 0
