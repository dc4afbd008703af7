"""A sweep is scored by its trials' last values once one of them says so, unless `objective.at` is written."""

import pytest

from orchestrator.core import snapshot
from orchestrator.core.records import ScoredAtLast
from orchestrator.core.scoring.ranking import rank
from tests.support.simulation import Simulation

CURVES = {0: [0.9, 0.6, 0.45, 0.35], 1: [0.9, 0.3, 0.8, 1.5], 2: [0.2, 2.0, 3.0, 4.0]}
SPACE = {"params.curve": [0, 1, 2]}


def loss(params, step, state):
    return CURVES[params["curve"]][step - 1]


def first_trial_says_so(coordinator):
    for attempt in list(coordinator.attempts.values()):
        if attempt.spec.params["params.curve"] == 0 and not attempt.trial.record.scored_at_last:
            coordinator.handle(attempt, ScoredAtLast(attempt.id))


def scores(results):
    return [(row["params"]["params.curve"], row["score"]) for row in results.trials]


@pytest.mark.parametrize(
    ("at", "expected"),
    [({}, [(0, 0.35), (1, 1.5), (2, 4.0)]), ({"at": "best"}, [(2, 0.2), (1, 0.3), (0, 0.35)])],
)
def test_one_trial_decides_for_all_unless_the_spec_does(tmp_path, at, expected):
    simulation = Simulation(tmp_path, loss, steps=4, check=first_trial_says_so)
    spec = {"space": SPACE, "objective": {"minimize": "loss", **at}}
    assert scores(simulation.run(spec, slots=3)) == expected
    assert scores(simulation.run(spec)) == expected
    assert len(simulation.evaluated) == 12

    restored = snapshot.copy(simulation.coordinator.journal.history)
    ranking = rank(restored.members, simulation.coordinator.planner.objectives)
    assert [scored.losses[0] for scored in ranking.order] == [score for _, score in expected]


def test_a_trial_that_was_pruned_after_an_early_best_does_not_win(tmp_path):
    simulation = Simulation(tmp_path, loss, steps=4, check=first_trial_says_so)
    results = simulation.run({"space": SPACE, "scheduler": {"name": "asha", "reduction": 2}})
    assert scores(results)[0] == (0, 0.35)
    assert [row["state"] for row in results.trials if row["params"]["params.curve"] == 2] == ["pruned"]


def test_a_trial_outside_the_space_decides_nothing(tmp_path):
    simulation = Simulation(tmp_path, loss, steps=4, check=first_trial_says_so)
    simulation.run({"space": SPACE})
    assert scores(simulation.run({"space": {"params.curve": [1, 2]}})) == [(2, 0.2), (1, 0.3)]
