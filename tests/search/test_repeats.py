"""How a configuration's repeats are grouped, counted and added."""

import math
import random

import pytest

from orchestrator.chains.progress import is_complete
from orchestrator.core.scoring.ranking import rank
from orchestrator.reporting import summary
from orchestrator.spec.loading import load
from tests.results import ledgers
from tests.search.test_present_objective import read, steps_of
from tests.support.simulation import Simulation


def by_table(folder, scores, steps=1):
    """Return a simulation whose loss is `scores[x][seed]`."""
    return Simulation(folder, lambda params, *_: scores[params["x"]][params["seed"]], steps=steps)


def means(results):
    return [(group["params"]["params.x"], group["mean"], group["runs"]) for group in results.groups]


def test_a_configuration_with_fewer_repeats_is_ranked_by_what_it_has_and_gets_the_rest_later(tmp_path):
    simulation = by_table(tmp_path, {9: [8, 9, 10], 5: [4, 5, 6], 1: [1, 2, 3]})
    spec = {"space": {"params.x": [9, 5, 1]}, "seeds": 3}
    results = simulation.run(spec | {"limits.trials": 7})
    assert means(results) == [(1, 1, 1), (5, 5, 3), (9, 9, 3)]
    assert [group["complete"] for group in results.groups] == [False, True, True]
    text = summary.full(results.outcome)
    assert "from 1 of 3 seeds" in text and "95% confidence" not in text

    results, steps = steps_of(simulation, spec)
    assert (means(results)[0], steps) == ((1, 2, 3), 2)


def test_a_diverged_repeat_counts_against_its_configuration_and_a_failed_one_does_not(tmp_path):
    simulation = by_table(tmp_path, {1: [1, math.nan], 2: [2], 3: [3, 4]})
    assert means(simulation.run({"space": {"params.x": [1, 2, 3]}, "seeds": 2})) == [(2, 2, 1), (3, 3.5, 2), (1, 1, 1)]


def test_an_unfinished_repeat_stays_out_of_the_mean(tmp_path):
    simulation = Simulation(tmp_path, lambda params, step, state: params["seed"] + 1 / step, steps=4)
    assert simulation.run({"seeds": 2}, die_after=5).groups[0]["mean"] == 0.25


def test_stale_trials_rank_apart_and_win_only_alone(tmp_path):
    spec = {"space": {"params.x": [1, 2]}, "seeds": 2}
    outcome = by_table(tmp_path, {1: [0, 8], 2: [4, 6]}).run(spec).outcome

    def ranked(is_stale):
        stale_ids = {record.id for record in outcome.records if is_stale(record)}
        ranking = rank(outcome.records, outcome.objectives, outcome.replicates, stale_ids)
        return ranking.best.losses[0], [(group.mean[0], group.is_stale) for group in ranking.groups]

    assert ranked(lambda record: record.seed == 0) == (6, [(6, False), (8, False), (0, True), (4, True)])
    assert ranked(lambda record: True) == (0, [(4, True), (5, True)])


@pytest.mark.parametrize("seed", range(10))
def test_only_the_top_gets_repeats_after_any_edits_and_kills(tmp_path, seed):
    def score(x, trial_seed):
        return random.Random(f"{seed} {x} {trial_seed}").random()

    draw = random.Random(seed)
    simulation = Simulation(tmp_path, lambda params, *_: score(params["x"], params["seed"]), steps=2)
    for _ in range(6):
        values = draw.sample(range(8), 4)
        goal = draw.choice(["minimize", "maximize"])
        spec = {"space": {"params.x": values}, "seeds": {"count": 3, "top": 2}, "objective": {goal: "loss"}}
        top = sorted(values, key=lambda x: score(x, 0), reverse=goal == "maximize")[:2]
        steps_before = len(simulation.evaluated)
        simulation.run(spec, slots=2, kill_after=draw.choice([math.inf, *range(10, 50, 10)]))
        if draw.random() < 0.4:
            continue
        results = simulation.run(spec, slots=2)

        stored = results.outcome.history.trials
        trained = [stored[trial_id] for trial_id, _ in simulation.evaluated[steps_before:]]
        assert {trial.params["params.x"] for trial in trained if trial.seed} <= set(top)
        assert all(group["complete"] for group in results.groups if group["params"]["params.x"] in top)
        assert {trial["state"] for trial in results.trials} == {"completed"}
        assert is_complete(simulation.coordinator.spec, read(tmp_path, spec))
        assert steps_of(simulation, spec)[1] == 0


def test_a_sweep_is_unfinished_while_a_new_finalist_lacks_its_repeats(tmp_path):
    simulation = by_table(tmp_path, {1: [1, 2], 2: [3, 4]})
    spec = {"space": {"params.x": [1, 2]}, "seeds": {"count": 2, "top": 1}}
    simulation.run(spec)
    assert not is_complete(
        load(ledgers.function_spec(tmp_path) | spec | {"objective": {"maximize": "loss"}}),
        read(tmp_path, spec | {"objective": {"maximize": "loss"}}),
    )


@pytest.mark.parametrize("axis", [[1, 2], {"choice": [1, 2]}], ids=["grid", "search"])
@pytest.mark.parametrize(
    "params",
    [{"fold": "${seed}"}, {"fold": "${calc:params.other + 0}", "other": "${seed}"}, {"fold": "${calc:seed / 2 * 2}"}],
)
def test_a_reference_to_the_seed_does_not_part_the_repeats(tmp_path, axis, params):
    simulation = Simulation(tmp_path, lambda params, *_: params["x"] * 10 + params["fold"], steps=1)
    spec = {"params": params | {"x": 0}, "space": {"params.x": axis}, "seeds": 3, "objective": {"minimize": "loss"}}
    assert means(simulation.run(spec)) == [(1, 11, 3), (2, 21, 3)]
    assert steps_of(simulation, spec)[1] == 0

    later_seeds = spec | {"seeds": [1, 2]}  # another trial is now the first, so the stored groups are not today's
    assert [group.mean for group in read(tmp_path, later_seeds).ranking.groups] == [(11.5,), (21.5,)]
    results, steps = steps_of(simulation, later_seeds)
    assert (means(results), steps) == ([(1, 11.5, 2), (2, 21.5, 2)], 0)


def test_identical_curves_count_as_one_run(tmp_path):
    def curve(params, step, state):
        loss = {1: [1, 1, 1], 2: [2, 2, 5]}[params["x"]][params["seed"]]
        return {"loss": loss, "seconds": params["seed"]}

    results = Simulation(tmp_path, curve, steps=2).run({"space": {"params.x": [1, 2]}, "seeds": 3})
    assert means(results) == [(1, 1, 1), (2, 3.5, 2)]
    assert results.groups[0]["interval"] is None
    text = summary.full(results.outcome)
    assert "identical curves" in text and "95% confidence" not in text and "± 0 " not in text


def test_single_scores_that_tie_each_count_if_another_seed_differs(tmp_path):
    results = by_table(tmp_path, {1: [3, 3, 0], 2: [4, 4, 4]}).run({"space": {"params.x": [1, 2]}, "seeds": 3})
    assert means(results) == [(1, 2, 3), (2, 4, 1)]


def test_runs_that_only_tie_on_the_objective_each_count(tmp_path):
    simulation = Simulation(tmp_path, lambda params, *_: {"acc": 0.9, "val_loss": params["seed"]}, steps=1)
    assert simulation.run({"seeds": 3, "objective": {"maximize": "acc"}}).groups[0]["runs"] == 3
