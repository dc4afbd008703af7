"""Repeats decide whether a configuration stands at the target, and what is said and kept once the sweep ends there."""

import logging
import math
import random

import pytest

from orchestrator.core.scoring.ranking import rank
from orchestrator.outcomes.sweep_outcome import from_spec
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from orchestrator.reporting import summary
from orchestrator.spec.loading import load
from tests.search.test_present_objective import rows, steps_of
from tests.support import simulation as simulation_module
from tests.support.simulation import Simulation

TOP = {"count": 3, "top": 1}
TARGET = {"space": {"params.x": [0.3, 0.06, 0.08, 0.5]}, "objective": {"minimize": "loss", "target": 0.1}}


def level(params, step, state):
    return params["x"] + params["seed"] / 1000


def with_second_seed(loss):
    """Return a curve on which x=0.06 meets the target under every seed but the second."""
    return lambda params, *rest: loss if (params["x"], params["seed"]) == (0.06, 1) else level(params, *rest)


def spec_in(folder, keys):
    base = {"name": "sim", "recipe": "function", "function": f"{simulation_module.__file__}:main", "store": str(folder)}
    return load(base | {"objective": {"minimize": "loss"}, "tracking": False} | keys)


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("seeds", [3, TOP], ids=["all", "top"])
@pytest.mark.parametrize("loss", [math.nan, 2], ids=["diverges", "misses"])
def test_the_others_go_on_when_a_repeat_takes_a_configuration_off_the_target(tmp_path, loss, seeds, slots):
    simulation = Simulation(tmp_path, with_second_seed(loss), steps=2)
    winner = simulation.run(TARGET | {"seeds": seeds}, slots=slots).trials[0]
    assert (winner["params"], winner["state"]) == ({"params.x": 0.08}, "completed")
    assert simulation.coordinator.planner.has_ended_on_target
    assert steps_of(simulation, TARGET | {"seeds": seeds})[1] == 0


@pytest.mark.parametrize("seeds", [3, TOP], ids=["all", "top"])
def test_a_configuration_leaves_the_target_alike_after_a_kill_anywhere(tmp_path, seeds):
    spec = TARGET | {"seeds": seeds}
    whole = Simulation(tmp_path / "whole", with_second_seed(math.nan), steps=1)
    expected = rows(whole.run(spec))
    for records in range(1, whole.coordinator.journal.count, 2):
        killed = Simulation(tmp_path / str(records), whole.curve, steps=1)
        killed.run(spec, kill_after=records)
        assert rows(killed.run(spec)) == expected


def test_a_mean_that_meets_the_target_ends_the_sweep_although_one_seed_misses_it(tmp_path):
    results = Simulation(tmp_path, with_second_seed(0.16), steps=1).run(TARGET | {"seeds": TOP})
    assert [(group["params"]["params.x"], group["runs"]) for group in results.groups] == [(0.06, 3), (0.3, 1)]


@pytest.mark.parametrize("seeds", [2, {"count": 3, "top": 2}], ids=["all", "top"])
def test_a_run_that_ends_at_the_target_keeps_what_keep_says(tmp_path, seeds):
    spec = TARGET | {"space": {"params.x": [0.7, 0.5, 0.3, 0.06]}, "seeds": seeds, "checkpoints.keep": 1}
    trials = Simulation(tmp_path, level, steps=2).run(spec).trials
    assert [trial for trial in trials if trial["checkpoint"]] == trials[:1]


def test_the_runner_up_keeps_its_weights_until_the_repeats_at_the_target_are_in(tmp_path):
    spec = TARGET | {"space": {"params.x": [0.3, 0.06]}, "seeds": {"count": 2, "top": 2}, "checkpoints.keep": 1}
    winner = Simulation(tmp_path, with_second_seed(math.nan), steps=2).run(spec).trials[0]
    assert (winner["params"], winner["seed"]) == ({"params.x": 0.3}, 0) and winner["checkpoint"]


def test_nothing_is_announced_for_the_trials_that_the_target_leaves_unfinished(tmp_path, caplog):
    spec = TARGET | {"space": {"params.x": [0.3, 0.5, 0.06, 0.7]}}
    simulation = Simulation(tmp_path, level)
    results = simulation.run(spec, slots=3)
    assert [trial["state"] for trial in results.trials] == ["completed", "paused", "paused"]
    assert "may still change" not in summary.full(results.outcome)

    plan = SweepPlan(spec_in(tmp_path, spec))
    assert "1 done and 0 to run" in plan_summary(plan) and "Estimate" not in plan_summary(plan)
    assert (plan.to_json()["on_target"], plan.estimate["seconds"]) == (results.best, 0)
    with caplog.at_level(logging.INFO, "orchestrator"):
        simulation.run(spec)
    assert f"1 reused, 0 continued, 0 retried, 0 new. Nothing to run. Trial {results.best} has" in caplog.text

    stricter = spec_in(tmp_path, spec | {"objective": {"minimize": "loss", "target": 0.01}})
    assert SweepPlan(stricter).to_run == 3
    assert "may still change, with 2 trials" in summary.full(from_spec(stricter))


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_announces_every_run_that_trains_and_nothing_after_it(tmp_path, seed):
    def curve(params, step, state):
        noise = random.Random(f"{seed} {params['x']} {params['seed']}").random()
        return math.nan if noise < 0.1 else params["x"] + noise + 1 / step

    draw = random.Random(seed)
    simulation = Simulation(tmp_path, curve, steps=4)
    base = {"space": {"params.x": draw.sample(range(5), 5)}, "scheduler": ["none", "asha", "auto"][seed % 3]}
    for _ in range(3):
        spec = base | {"objective": {"minimize": "loss", "target": draw.choice([None, 1, 2])}}
        spec |= {"seeds": draw.choice([2, 3, TOP, {"count": 2, "top": 4}]), "limits.trials": draw.choice([None, 7])}
        to_run = SweepPlan(spec_in(tmp_path, spec)).to_run
        steps = steps_of(simulation, spec)[1]
        assert to_run or not steps
        assert SweepPlan(spec_in(tmp_path, spec)).to_run == 0


def test_a_configuration_with_stale_and_fresh_trials_has_one_row_of_means(tmp_path):
    outcome = Simulation(tmp_path, level, steps=1).run({"space": {"params.x": [1, 2]}, "seeds": 3}).outcome
    stale_ids = [record.id for record in outcome.records if record.seed == 0]
    outcome.ranking = rank(outcome.records, outcome.objectives, outcome.replicates, stale_ids)
    means = summary.full(outcome).partition("Means over seeds")[2].partition("\n\n")[0].splitlines()[2:]
    assert len(means) == 2 and all("2 of 3 (1 more stale)" in row for row in means)


def test_a_rerun_adds_no_repeats_beyond_the_limit_on_trials(tmp_path):
    simulation = Simulation(tmp_path, level, steps=1)
    simulation.run({"space": {"params.x": [1, 2, 3]}, "seeds": 2})
    assert len(simulation.run({"space": {"params.x": [1, 2, 3]}, "seeds": 3, "limits.trials": 7}).trials) == 7
