"""search.learn_from and search.share_cells."""

import itertools
import math
import statistics

import pytest
import yaml

from benchmarks import search as replay
from orchestrator import SpecError, api
from orchestrator.core.scoring.ranking import rank
from orchestrator.planning.summary import plan_summary
from tests.support import simulation
from tests.support.timed import Timed

SPACE = {f"params.{name}": {"loguniform": [0.001, 1000]} for name in "abc"}


def distance(params):
    return sum((math.log10(params.get(name, 10)) - 1) ** 2 for name in "abc")


@pytest.fixture
def timed(tmp_path, monkeypatch):
    return Timed(tmp_path, monkeypatch, lambda params, step: distance(params) + 1 / step, steps=4)


def found(timed, name, keys, seeds=range(3)):
    """The median distance of the winners of short searches."""
    runs = [
        timed.run({"name": f"{name}{x}", "space": SPACE, "search.trials": 12, "search.seed": x} | keys) for x in seeds
    ]
    return statistics.median(x.trials[0]["score"] - 1 / 4 for x in runs)


def source(timed, curve, keys):
    usual, timed.curve = timed.curve, curve
    timed.run({"name": "source", "space": SPACE, "search.trials": 60, "search.seed": 99, "scheduler": "auto"} | keys)
    timed.curve = usual
    return {"search.learn_from": str(timed.folder / "source")}


@pytest.mark.parametrize("method", [{"scheduler": "auto"}, {"search.sampler": "tpe"}, {"search.sampler": "cmaes"}])
def test_a_source_with_another_metric_other_ranges_and_other_axes_helps(timed, method):
    space = {key: {"loguniform": [0.1, 1e5]} for key in SPACE} | {"params.other": {"choice": ["x", "y"]}}
    keys = {"space": space, "objective": {"maximize": "gain"}}
    learned = source(timed, lambda params, step: {"gain": 1e6 - 500 * distance(params) + step}, keys)
    assert found(timed, "warm", method | learned) < found(timed, "cold", method) / 3


def test_a_source_that_points_the_wrong_way_loses_its_trust(timed):
    learned = source(timed, lambda params, step: 1 / step - distance(params), {})
    for method in ({"scheduler": "auto"}, {"search.sampler": "tpe"}):
        keys = {"name": next(iter(method.values())), "space": SPACE, "search.trials": 40} | method | learned
        drawn = [{key[-1]: x for key, x in record.params.items()} for record in timed.run(keys).outcome.records]
        assert distance(drawn[1]) > 25 and statistics.median(map(distance, drawn[20:])) < 8


def test_each_cell_of_a_sources_grid_speaks_for_its_own_value(timed):
    def curve(params, step):
        return (math.log10(params["a"]) - params["width"]) ** 2 - 50 * params["width"] + 1 / step

    timed.curve, line = curve, {"params.a": SPACE["params.a"]}
    learned = source(timed, curve, {"space": line | {"params.width": [-2, 2]}, "search.trials": 15})
    for width in (-2, 2):
        keys = {"name": f"w{width}", "space": line, "params": {"a": 1, "width": width}, "search.trials": 7}
        assert math.log10(timed.run(keys | learned).trials[0]["params"]["params.a"]) == pytest.approx(width, abs=0.3)


@pytest.mark.parametrize("scheduler", ["none", "auto"])
def test_cells_that_share_all_do_better_and_get_the_same_trials(timed, scheduler):
    timed.curve = lambda params, step: 10 ** params["cell"] * (1 + distance(params) + 1 / step)
    worst = {False: [], True: []}
    for share, seed in itertools.product(worst, range(3)):
        keys = {"name": f"{share}{seed}", "space": SPACE | {"params.cell": [0, 1, 2]}, "scheduler": scheduler}
        trials = timed.run(keys | {"search": {"trials": 14, "share_cells": share, "seed": seed}}, slots=2).trials
        cells = [[x for x in trials if x["params"]["params.cell"] == cell] for cell in range(3)]
        assert [(len(own), own[0]["state"]) for own in cells] == [(14, "completed")] * 3
        worst[share].append(max(own[0]["score"] / 10**cell - 1.25 for cell, own in enumerate(cells)))
    assert statistics.median(worst[True]) < 0.7 * statistics.median(worst[False])


@pytest.mark.parametrize("scheduler", ["none", "auto", "pbt"])
def test_neither_key_renames_a_trial(timed, scheduler):
    keys = {"space": SPACE, "scheduler": scheduler, "search.trials": 5}
    ids = {x["id"] for x in timed.run(keys).trials}
    timed.evaluated.clear()
    again = timed.run(keys | {"search.share_cells": True, "search.learn_from": str(timed.folder / "sim")})
    assert {x["id"] for x in again.trials} == ids and not timed.evaluated


def test_a_source_is_a_spec_a_folder_or_a_needed_sweep(timed):
    base = {"recipe": "function", "function": f"{simulation.__file__}:main", "objective": {"minimize": "loss"}}
    (timed.folder / "specs").mkdir()

    def plan(learn_from, **keys):
        text = yaml.safe_dump(base | {"space": SPACE, "search": {"learn_from": learn_from}} | keys)
        (path := timed.folder / "specs/next.yaml").write_text(text)
        return api.plan(path, [f"store={timed.folder}"])

    (timed.folder / "specs/source.yaml").write_text(yaml.safe_dump(base | {"space": SPACE}))
    assert "source has no results yet" in plan("source.yaml").warnings[0]
    assert not plan("first", needs={"first": "source.yaml"}).warnings
    source(timed, timed.curve, {"search.trials": 5})
    for planned in (plan(["source.yaml", "../source"]), plan("first", needs={"first": "source.yaml"})):
        assert "Earlier results: source (5 trials)\n" in plan_summary(planned.details) and "learn_from" not in str(
            planned.warnings
        )
    assert "varied none of this sweep's axes" in plan("../source", space={"params.z": {"int": [1, 9]}}).warnings[0]
    assert "no axis is searched" in plan("../source", space={"params.a": [1, 2]}).warnings[0]
    for name in ("sorce.yaml", "..", "", "http://localhost/x"):
        with pytest.raises(SpecError, match=r"next\.yaml:\d+: search\.learn_from: .* is neither a spec, nor"):
            plan(name)
    (timed.folder / "specs/notes.yaml").write_text("a: 1")
    with pytest.raises(SpecError, match="names a file that is no valid spec"):
        plan("notes.yaml")


def test_the_replay_gives_a_source_twenty_runs_and_starts_from_its_winner():
    table = replay.read("generated:steady")
    earlier = replay.source_sweep(table, 0)
    assert sum(len(record.reports) for record in earlier.records) == 20 * 30
    second = replay.run_auto([replay.Replay(table, 1, 1)], 0, earlier=[earlier]).records[1]
    assert second.params == rank(earlier.records, [earlier.objective]).best.trial.params


def test_a_secret_in_a_sources_name_is_not_shown(timed, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-secret")
    with pytest.raises(SpecError, match=r"runs/\$\{env:TOKEN\}"):
        timed.plan({"space": SPACE, "search.learn_from": "runs/${env:TOKEN}"})


def test_patience_does_not_end_a_sweep_in_its_first_cell(timed):
    keys = {"space": SPACE | {"params.cell": [0, 1, 2]}, "scheduler": "auto", "search.share_cells": True}
    assert {x.params["params.cell"] for x in timed.run(keys | {"limits.patience": 2}).outcome.records} == {0, 1, 2}
