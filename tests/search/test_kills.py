"""A sweep that is killed anywhere, any number of times, ends as an undisturbed one does."""

import math
import random

import pytest

from orchestrator.search.samplers import optuna_study
from orchestrator.search.schedulers import auto
from orchestrator.spec.methods import SAMPLERS, SCHEDULERS
from tests.search.test_custom_samplers import CLASSES
from tests.support.outlooks import halve_gain_with_each_run
from tests.support.simulation import Simulation

SPACE = {"params.x": {"uniform": [0, 1]}, "params.n": {"int": [1, 6]}, "params.kind": {"choice": ["a", "b", "c"]}}
OPTIONS = {
    "pbt": [{}, {"every": 2}],
    "replay": [{"changes": [{"step": 2, "values": {"params.n": 3}}, {"step": 4, "values": {"params.x": 0.5}}]}],
    "asha": [{}, {"grace": 2, "reduction": 2}],
}


def training(params, step, state):
    """It depends on every value that the weights have been trained under, and early ranks mislead."""
    state["skill"] = state.get("skill", 0) + params["x"] * (1.3 - params["x"]) + params["n"] / 40
    if params["x"] > 0.96 and step == 3:
        return math.nan
    if 0.3 < params["x"] < 0.4 and step == 5:
        raise ValueError("it always fails here")
    loss = 2 / (1 + state["skill"]) + params["x"] / step + "abc".index(params["kind"]) / 20 + params.get("cell", 0) / 50
    loss += random.Random(f"{state['skill']} {params['seed']}").random() / 10
    return {"other": 1} if step == 4 and params["n"] % 2 else loss


def ending(results):
    fields = ("id", "state", "params", "score", "step", "last_step", "changes")
    return results.best, [[trial.get(field) for field in fields] for trial in results.trials]


def compare(folder, sampler, scheduler, seed, trials=14, tolerance=None):
    draw = random.Random(f"{sampler} {scheduler} {seed}")
    spec = {
        "space": dict(SPACE),
        "search": {"sampler": sampler, "trials": trials, "seed": seed},
        "scheduler": {"name": scheduler, **draw.choice(OPTIONS.get(scheduler, [{}]))},
        "objective": {"minimize": "loss", "at": draw.choice(["best", "last"]), "smooth": draw.choice([1, 1, 2])},
        "limits.failures": 1000,
        "where": "params.n != 2 or params.x < 0.5",
    }
    if sampler != "gp" and draw.random() < 0.4:
        spec["space"]["params.cell"] = [0, 1]
        spec["scheduler"] |= {"scope": "sweep"} if "scope" in SCHEDULERS[scheduler].options and seed % 2 else {}
        spec["limits.trials"] = 2 * trials - 3
        spec["search"]["share_cells"] = draw.random() < 0.7
    if scheduler != "pbt" and draw.random() < 0.3:
        spec["seeds"] = draw.choice([2, {"count": 2, "top": 2}])
    if tolerance:
        spec["search"] |= {"trials": None, "tolerance": tolerance}
        spec.pop("limits.trials", None)
        if spec["scheduler"] == {"name": "auto"}:
            del spec["scheduler"]
    options = {"steps": 6, "saves": scheduler in ("pbt", "replay") or draw.random() < 0.8}
    undisturbed = Simulation(folder / "whole", training, **options)
    expected = undisturbed.run(spec)
    records = undisturbed.coordinator.journal.count
    killed, kills = Simulation(folder / "killed", training, save_every=draw.choice([0, 1, 2]), **options), 0
    while not (results := killed.run(spec, kill_after=draw.randint(1, records // 4) if kills < 10 else math.inf)):
        kills += 1
    assert kills >= 3 and ending(results) == ending(expected)
    assert results.answer["searches"] == expected.answer["searches"]
    assert bool(results.trials[0]["checkpoint"]) == options["saves"]
    return results


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_for_every_sampler_and_scheduler(tmp_path, sampler, scheduler):
    compare(tmp_path, sampler, scheduler, seed=0, trials=12 if sampler == "gp" else 14)


@pytest.mark.parametrize("scheduler", ["asha", "auto", "pbt"])
@pytest.mark.parametrize("sampler", CLASSES, ids=lambda x: x["class"].rpartition(".")[2])
def test_for_a_sampler_class(tmp_path, sampler, scheduler):
    compare(tmp_path, sampler, scheduler, seed=1)


@pytest.mark.parametrize(
    ("sampler", "scheduler", "seed"),
    [("tpe", "none", 0), ("tpe", "asha", 1), ("tpe", "auto", 0), ("random", "auto", 1)],
)
def test_for_a_search_that_stops_by_itself(tmp_path, monkeypatch, sampler, scheduler, seed):
    halve_gain_with_each_run(monkeypatch, steps=6)
    assert compare(tmp_path, sampler, scheduler, seed, tolerance=0.04).answer["stopped"] == "tolerance"


def test_at_each_record_of_winding_a_search_up(tmp_path, monkeypatch):
    halve_gain_with_each_run(monkeypatch, steps=6)
    spec = {"space": SPACE, "search": {"sampler": "random", "tolerance": 0.6}, "limits.failures": 1000}
    undisturbed = Simulation(tmp_path / "whole", training, steps=6)
    expected = undisturbed.run(spec)
    records = undisturbed.coordinator.journal.count
    for point in range(records - 2 * len(expected.trials) - 3, records):
        killed = Simulation(tmp_path / str(point), training, steps=6)
        assert killed.run(spec, kill_after=point) is None
        results = killed.run(spec)
        assert ending(results) == ending(expected) and results.answer == expected.answer


@pytest.mark.parametrize("seed", range(1, 5))
def test_with_exploits(tmp_path, seed):
    assert any("changes" in trial for trial in compare(tmp_path, "random", "pbt", seed).trials)


@pytest.mark.parametrize("seed", range(1, 4))
def test_when_auto_follows_refits_and_gives_up(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(auto, "MAX_PAUSED", 8)
    notes = [x for own in compare(tmp_path, "tpe", "auto", seed, trials=36).outcome.history.notes.values() for x in own]
    assert sum("followed" in note for note in notes) > 1 and sum("model" in note for note in notes) > 1


@pytest.mark.parametrize("sampler", ["tpe", "cmaes", "nsga2"])
def test_past_the_size_of_a_study(tmp_path, monkeypatch, sampler):
    monkeypatch.setattr(optuna_study, "MAX_STUDY_POINTS", 16)
    compare(tmp_path, sampler, "asha", seed=2, trials=36)
