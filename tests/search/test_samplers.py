"""One contract for every sampler."""

import statistics

import pytest

from orchestrator.search.samplers import optuna_study
from orchestrator.spec.methods import SAMPLERS
from tests.support.simulation import Simulation

every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
SPACE = {"params.x": {"uniform": [-2, 2]}, "params.y": {"loguniform": [0.01, 10]}}


def bowl(params, step, state):
    return (params.get("x", 0) - 1) ** 2 + (params.get("y", 1) - 1) ** 2 / 10


def sweep(folder, sampler, space=SPACE, trials=14, seed=0, spec=(), **options):
    simulation = Simulation(folder, bowl, steps=1, saves=False)
    search = {"sampler": sampler, "trials": trials, "seed": seed}
    results = simulation.run({"space": space, "search": search, "scheduler": "none", **dict(spec)}, **options)
    return [record.params for record in results.outcome.records], simulation


@every_sampler
def test_it_is_repeatable_from_its_seed(tmp_path, sampler):
    points = sweep(tmp_path / "a", sampler)[0]
    assert len(points) == 14 and points == sweep(tmp_path / "b", sampler)[0]
    assert all(point not in points for point in sweep(tmp_path / "c", sampler, trials=4, seed=1)[0])


@every_sampler
def test_a_restart_keeps_the_past_and_runs_only_the_rest(tmp_path, sampler):
    before, _ = sweep(tmp_path, sampler, slots=3, die_after=11)
    after, second = sweep(tmp_path, sampler, slots=3)
    assert after[: len(before)] == before and len({str(point) for point in after}) == 14
    assert len(second.evaluated) <= 14 - 11 + 3


@pytest.mark.parametrize("sampler", ["tpe", "random", "sobol"])
def test_a_restart_does_not_change_the_points(tmp_path, sampler):
    sweep(tmp_path / "a", sampler, trials=12)
    assert sweep(tmp_path / "a", sampler)[0] == sweep(tmp_path / "b", sampler)[0]


@every_sampler
def test_a_finite_space_ends_with_each_point_once(tmp_path, sampler):
    space = {"params.x": {"int": [2, 11], "step": 3}, "params.y": {"logint": [1, 9], "step": 4}}
    points, simulation = sweep(tmp_path, sampler, space, 50, spec={"where": "params.x != params.y"}, slots=2)
    expected = [(x, y) for x in (2, 5, 8, 11) for y in (1, 5, 9) if x != y]
    assert sorted((point["params.x"], point["params.y"]) for point in points) == expected
    assert len(simulation.evaluated) == 11 and all(type(value) is int for point in points for value in point.values())


@every_sampler
def test_start_points_go_first_in_each_cell_and_variants_are_conditional(tmp_path, sampler):
    kinds = {"one": {"params.y": {"lognormal": [0, 1]}}, "two": {"params.z": {"normal": [0, 3], "step": 2}}}
    space = {"params.cell": ["a", "b"], "params.x": {"uniform": [-2, 2]}, "kind": {"choice": kinds}}
    points, _ = sweep(
        tmp_path, sampler, space, 12, spec={"search.start": [{"params.x": 1, "kind": "two", "params.z": 4}]}
    )
    assert points[:2] == [{"params.cell": cell, "params.x": 1, "kind": "two", "params.z": 4} for cell in "ab"]
    assert [point["params.cell"] for point in points].count("a") == 12 and len(points) == 24
    assert all(("params.y" in x) == (x["kind"] == "one") == ("params.z" not in x) for x in points)
    assert all(point.get("params.z", 0) % 2 == 0 and point.get("params.y", 1) > 0 for point in points)


@pytest.mark.parametrize(("sampler", "trials"), [("tpe", 40), ("gp", 20), ("cmaes", 60), ("nsga2", 60)])
def test_a_model_learns(tmp_path, sampler, trials):
    losses = [
        bowl({key[7:]: x for key, x in point.items()}, 1, {}) for point in sweep(tmp_path, sampler, trials=trials)[0]
    ]
    assert statistics.median(losses[-10:]) < statistics.median(losses[:10]) / 2


def test_weights_shape_the_draws(tmp_path):
    space = {**SPACE, "params.kind": {"choice": ["a", "b", "c"], "weights": [9, 1, 0]}}
    kinds = [point["params.kind"] for point in sweep(tmp_path, "random", space, 100)[0]]
    assert 80 <= kinds.count("a") < 100 and "c" not in kinds


def test_the_history_behind_a_suggestion_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(optuna_study, "MAX_STUDY_POINTS", 24)
    points, simulation = sweep(tmp_path, "tpe", trials=120, slots=2)
    assert len(points) == 120
    (cell,) = simulation.coordinator.planner.cells.values()
    assert sum(x.state.name != "FAIL" for x in cell.sampler._study.trials) <= 24 + 2
