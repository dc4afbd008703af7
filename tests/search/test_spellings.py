"""To a user's code 1 and 1.0 may mean different things."""

import pytest

import orchestrator
from orchestrator.planning.summary import plan_summary
from orchestrator.reporting import summary
from tests.support.simulation import Simulation


def by_type(params, step, state):
    return float(isinstance(params["x"], float)) + params["seed"] / 10


def ids(folder, values, **spec):
    """Of the first seed, by the repr of its value. Each trial must have been given its own spelling."""
    results = Simulation(folder, by_type, steps=1).run({"space": {"params.x": values}, **spec})
    assert all(int(x["score"]) == isinstance(x["params"]["params.x"], float) for x in results.trials)
    return {repr(x["params"]["params.x"]): x["id"] for x in results.trials if x["seed"] == 0}


def test_a_lone_value_has_one_id_and_the_second_spelling_gets_another(tmp_path):
    lone = ids(tmp_path / "a", [1])["1"]
    assert ids(tmp_path / "b", [1.0]) == {"1.0": lone}
    both, swapped = ids(tmp_path / "c", [1, 1.0]), ids(tmp_path / "d", [1.0, 1])
    assert both["1"] == swapped["1.0"] == lone and len({lone, both["1.0"], swapped["1"]}) == 3


@pytest.mark.parametrize(("stored", "other"), [(1, 1.0), (1.0, 1)])
def test_the_store_keeps_its_id_for_the_spelling_that_ran(tmp_path, stored, other):
    first = ids(tmp_path, [stored])
    second = ids(tmp_path, [other])
    assert first[repr(stored)] != second[repr(other)]
    assert ids(tmp_path, [other, stored]) == ids(tmp_path, {"choice": [other, stored]}) == first | second


def test_seeds_and_searches_keep_them_apart(tmp_path):
    simulation = Simulation(tmp_path, by_type, steps=1)
    spec = {"space": {"params.x": {"choice": [1, 1.0, 0.5]}}, "seeds": [3, 4]}
    for _ in range(2):
        results = simulation.run(spec)
        assert repr(results.groups[0]["params"]["params.x"]) == "1" and len(simulation.evaluated) == 6
    assert sorted(len(x["trials"]) for x in results.groups) == [2, 2, 2]
    assert {line.split()[-1] for line in summary.ranking(results.outcome).splitlines()[3:]} == {"1", "1.0", "0.5"}


def test_a_plan_has_both_under_params_and_one_elsewhere(folder):
    folder.function(
        "def main(params, trial): pass", space={"params.x": [[1], [1.0]], "params.y": [2, 2.0], "seed": [1, 1.0]}
    )
    plan = orchestrator.plan("sweep.yaml")
    assert plan.total == 4 and "2, 2.0" in plan_summary(plan.details)
