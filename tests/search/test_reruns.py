"""A run does what the spec asks for and the store lacks."""

import random

import pytest

from orchestrator.api.results_object import Results
from orchestrator.outcomes.sweep_outcome import from_history
from tests.support.simulation import Simulation


def level(params, step, state):
    return params["x"] + params["seed"] / 10


def ran(simulation, spec, **options):
    """The results, and how many trials this run started."""
    before = len(simulation.evaluated)
    results = simulation.run(spec, **options)
    return results, len({trial for trial, _ in simulation.evaluated[before:]})


def test_an_edit_runs_only_the_new_work(tmp_path):
    simulation = Simulation(tmp_path, level, steps=1)

    def spec(cells, low, high, trials):
        return {"space": {"params.cell": cells, "params.x": {"uniform": [low, high]}}, "search.trials": trials}

    assert ran(simulation, spec([1], 0, 1, 6))[1] == 6
    assert ran(simulation, spec([1, 2], 0, 1, 6))[1] == 6
    assert ran(simulation, spec([1, 2], 0, 2, 6))[1] == 0
    wide, started = ran(simulation, spec([1, 2], 0, 2, 8))
    assert started == 4
    inside = sum(trial["params"]["params.x"] <= 0.6 and trial["params"]["params.cell"] == 2 for trial in wide.trials)
    narrow, started = ran(simulation, spec([2], 0, 0.6, 8))
    assert (len(narrow.trials), started) == (8, 8 - inside) and 0 < inside < 8
    assert len(narrow.outcome.history.trials) == 16 + started


def test_a_fixed_value_counts_once_it_is_searched(tmp_path):
    simulation = Simulation(tmp_path, level, steps=1)
    first = simulation.run({"params.x": 0.001}).best
    results, started = ran(simulation, {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 3})
    assert (started, results.best, results.trials[0]["params"]) == (2, first, {"params.x": 0.001})


def test_failed_trials_are_retried_and_a_row_of_them_gives_up(tmp_path, caplog):
    caplog.set_level("INFO", "orchestrator")
    simulation = Simulation(tmp_path, lambda *_: 1 / 0, steps=1)
    spec = {"space": {"params.x": list(range(9))}, "limits.failures": 3}
    assert [trial["state"] for trial in simulation.run(spec).trials] == ["failed"] * 3
    assert "Giving up after 3" in simulation.coordinator.failure
    simulation.curve = level
    assert [trial["attempts"] for trial in simulation.run(spec).trials] == [2] * 3 + [1] * 6
    assert "0 reused, 0 continued, 3 retried, 6 new" in caplog.text


def test_the_target_ends_the_sweep(tmp_path):
    simulation = Simulation(tmp_path, level, steps=2)
    spec = {"space": {"params.x": [5, 4, 1, 0]}, "objective": {"minimize": "loss", "target": 1}}
    results = simulation.run(spec)
    assert [(trial["score"], trial["state"]) for trial in results.trials] == [(x, "completed") for x in (1, 4, 5)]
    assert ran(simulation, spec)[1] == 0


def test_seeds_rank_by_the_mean(tmp_path):
    scores = {1: [0.0, 9.0, 9.0], 2: [3.0, 2.0, 4.0], 3: [5.0, 5.0, 5.0], 4: [7.0, 0.0, 0.0]}
    simulation = Simulation(tmp_path, lambda params, *_: scores[params["x"]][params["seed"]], steps=1)
    spec = {"space": {"params.x": list(scores)}, "checkpoints.keep": 1}
    top = simulation.run({**spec, "seeds": {"count": 3, "top": 2}}, slots=2)
    assert [(x["params"]["params.x"], len(x["trials"]), x["mean"]) for x in top.groups] == [
        (2, 3, 3),
        (1, 3, 6),
        (3, 1, 5),  # its one seed is ahead of that finalist's mean by less than the noise
        (4, 1, 7),
    ]
    assert top.groups[0]["interval"] == pytest.approx([3 - 2.4841, 3 + 2.4841], abs=1e-4)
    assert (top.trials[0]["seed"], top.trials[0]["score"], top.best) == (1, 2, top.trials[0]["id"])
    assert [bool(trial["checkpoint"]) for trial in top.trials] == [True] + [False] * 7
    everything, started = ran(simulation, {**spec, "seeds": 3})
    assert (started, everything.groups[0]["params"]) == (4, {"params.x": 4})


def test_repeats_are_never_pruned(tmp_path):
    simulation = Simulation(tmp_path, level, steps=3)
    results = simulation.run({"space": {"params.x": [1, 2]}, "seeds": [0, 50], "scheduler": "asha"})
    assert [(trial["seed"], trial["state"]) for trial in results.trials] == [
        (0, "pruned"),  # its one score is better than the other's mean
        (0, "completed"),
        (50, "completed"),
    ]


def test_the_pareto_front_keeps_its_weights(tmp_path):
    sizes = {1: 1, 2: 3, 3: 2, 4: 5, 5: 5}
    simulation = Simulation(tmp_path, lambda params, *_: {"loss": params["x"], "size": sizes[params["x"]]}, steps=1)
    objective = [{"minimize": "loss"}, {"maximize": "size"}]
    results = simulation.run({"space": {"params.x": list(sizes)}, "objective": objective, "checkpoints.keep": 1})
    front = [trial for trial in results.trials if trial["id"] in results["pareto"]]
    assert [trial["score"] for trial in front] == [[1, 1], [2, 3], [4, 5]]
    assert [trial for trial in results.trials if trial["checkpoint"]] == front


@pytest.mark.parametrize("seed", range(8))
def test_keep_holds_throughout_and_the_best_always_has_its_weights(tmp_path, seed):
    def curve(params, step, state):
        state["loss"] = random.Random(f"{seed} {params['x']} {step}").random()
        return state["loss"]

    def check(coordinator):
        results = Results(from_history(coordinator.journal.store, coordinator.journal.history))
        assert sum(bool(x.checkpoints) and x.state in ("completed", "pruned") for x in results.outcome.records) <= 2
        if results.best:
            assert simulation.state_at(results.trials[0])["loss"] == results.trials[0]["score"]

    simulation = Simulation(tmp_path, curve, steps=5, check=check)
    spec = {"space": {"params.x": list(range(10))}, "checkpoints.keep": 2, "scheduler": ["none", "asha"][seed % 2]}
    simulation.run(spec, slots=3, die_after=7 + seed)
    assert [bool(trial["checkpoint"]) for trial in simulation.run(spec, slots=3).trials] == [True] * 2 + [False] * 8


def test_weights_outside_the_ranking_are_never_deleted(tmp_path):
    simulation = Simulation(tmp_path, level, steps=1)
    first = simulation.run({"space": {"params.x": [5]}, "checkpoints.keep": 1}).best
    assert (
        simulation.run({"space": {"params.x": [1, 2]}, "checkpoints.keep": 1}).outcome.history.trials[first].checkpoints
    )


@pytest.mark.parametrize(
    ("options", "step", "kept"),
    [
        ({}, 2, [2]),
        ({"objective.at": "last"}, 3, [3]),
        ({"checkpoints.save": "all"}, 2, [1, 2, 3]),
        ({"checkpoints.save": "none"}, 2, []),
    ],
)
def test_which_weights_are_saved(tmp_path, options, step, kept):
    results = Simulation(tmp_path, lambda params, at, state: abs(at - 2), steps=3).run(options)
    assert results.trials[0]["step"] == step and bool(results.trials[0]["checkpoint"]) == bool(kept)
    assert [checkpoint.step for checkpoint in results.outcome.records[0].checkpoints.values()] == kept


def test_a_seed_axis_is_an_axis_like_any_other(tmp_path):
    simulation, spec = Simulation(tmp_path, level, steps=1), {"space": {"seed": [0, 1, 2], "params.x": [1, 2]}}
    assert [ran(simulation, spec)[1] for _ in range(2)] == [6, 0]


def test_a_renamed_variant_keeps_its_trials(tmp_path):
    def spec(name):
        return {
            "space": {
                "kind": {"choice": {name: {"params.k": 1}, "b": {"params.k": 2}}},
                "params.x": {"uniform": [0, 1]},
            },
            "search.trials": 6,
        }

    simulation = Simulation(tmp_path, level, steps=1)
    assert [ran(simulation, spec(name))[1] for name in ("a", "renamed")] == [6, 0]


def test_a_typo_in_the_objective_deletes_no_weights(tmp_path):
    simulation, spec = Simulation(tmp_path, level, steps=2), {"space": {"params.x": [3, 2, 1, 4]}}
    simulation.run(spec)
    assert simulation.run({**spec, "objective": {"minimize": "los"}}).best is None
    assert [bool(trial["checkpoint"]) for trial in simulation.run(spec).trials] == [True] * 3 + [False]


def test_old_failures_do_not_block_new_work(tmp_path):
    simulation = Simulation(tmp_path, lambda params, *_: 1 / (params["x"] % 2), steps=1)
    simulation.run({"space": {"params.x": list(range(12))}})
    results = simulation.run({"space": {"params.x": list(range(14))}})
    assert len(results.trials) == 14 and simulation.coordinator.failure is None
