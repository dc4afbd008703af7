"""How a proxy steers the real planner, on losses whose optimum is known."""

import itertools
import math
import random

import pytest

from benchmarks import proxy as benchmark
from orchestrator.core.errors import SpecError
from orchestrator.core.proxy import verdicts_in
from orchestrator.spec.loading import from_document, load
from orchestrator.spec.proxy_rungs import plan_rungs
from tests.support import samples

BASE = {
    "name": "proxy",
    "recipe": "function",
    "function": f"{benchmark.__file__}:main",
    "objective": {"minimize": "loss"},
    "params": {"steps": 1000, "x": 0, "y": 0, "kind": "a"},
    "space": {"params.x": {"uniform": [0, 1]}},
    "proxy": [{"params.steps": 40}, {"params.steps": 200}],
    "search": {"tolerance": "0.3%"},
}


def bowl(params, optimum=0.7):
    """Shorter runs have a higher loss. Being a tenth of the axis from the optimum costs 0.5%."""
    return 2 * (params["steps"] / 1000) ** -0.1 * (1 + 0.5 * (params["x"] - optimum) ** 2)


class Search:
    def __init__(self, loss_of, slots=1, **keys):
        spec = load(BASE | keys)
        *self.rungs, self.full = benchmark.climb(spec, loss_of, slots)
        self.tried = [trial.spec.config.params for trial in self.full.trials.values()]
        self.verdicts = verdicts_in(itertools.chain(*self.full.history.notes.values()), spec.ladder.rungs)


def test_the_drift_is_followed_beyond_the_last_rung():
    def drifting(params):
        return bowl(params, optimum=0.75 + 0.08 * math.log(params["steps"] / 1000))  # 0.49 and 0.62 on the rungs

    search = Search(drifting)
    assert search.tried[0]["x"] > 0.65 and min(map(drifting, search.tried)) < 2 * 1.003
    assert len(search.tried) <= 3 and not search.verdicts
    assert sum(len(rung.trials) * cost for rung, cost in zip(search.rungs, (0.04, 0.2), strict=True)) < 2


def test_free_slots_start_no_more_full_runs_than_the_decision_needs():
    search = Search(bowl, slots=8, search={})
    assert len(search.tried) == 2 and search.tried[0]["x"] == pytest.approx(0.7, abs=0.05)
    assert search.full.stops[0]["reason"] == "tolerance"


def test_a_written_number_of_trials_counts_full_runs():
    assert len(Search(bowl, search={"trials": 4}, proxy={"params.steps": 400}).tried) == 4


def test_a_rung_ends_early_once_its_optimum_is_clear():
    space = BASE["space"] | {"params.kind": {"choice": ["a", "b"]}}
    [rung] = Search(bowl, space=space, search={"tolerance": "3%"}, proxy={"params.steps": 10}).rungs
    assert len(rung.trials) < rung.spec.total == 11


def test_an_accuracy_in_per_cent_is_maximized_over_a_choice_and_up_to_a_cliff():
    def accuracy(params):
        if params["x"] > 0.8:
            return math.nan
        penalty = {"a": 3, "b": 0, "c": 5}[params["kind"]]
        return 90 - 200 / params["steps"] - 40 * (params["x"] - 0.6) ** 2 - penalty

    space = BASE["space"] | {"params.kind": {"choice": ["a", "b", "c"]}}
    search = Search(accuracy, objective={"maximize": "loss"}, space=space, search={"tolerance": 0.3})
    assert max(accuracy(params) for params in search.tried if params["x"] <= 0.8) > 89.8 - 0.3
    assert len(search.tried) <= 3


def test_each_cell_gets_its_own_optimum_and_where_holds():
    space = BASE["space"] | {"params.y": [0.25, 0.95]}
    keys = {"space": space, "where": "params.x < 0.8", "proxy": {"params.steps": 200}}
    search = Search(lambda params: bowl(params, optimum=params["y"]), **keys)
    first_picks = {params["y"]: params["x"] for params in reversed(search.tried)}
    assert first_picks == {0.25: pytest.approx(0.25, abs=0.08), 0.95: pytest.approx(0.76, abs=0.04)}


@pytest.mark.parametrize(
    ("cheap_loss", "reason", "drops"),
    [
        (lambda params: 3.0, "do not show", True),
        (lambda params: 3 + random.Random(params["x"]).random(), "do not show", True),
        (lambda params: 6 - bowl(params), "beat its choice by far", False),
        (lambda params: bowl(params, optimum=0.1), "beat its choice by far", False),
    ],
    ids=["flat", "noise", "reversed", "far"],
)
def test_a_proxy_that_does_not_predict_is_noticed_and_the_answer_is_still_good(cheap_loss, reason, drops):
    def loss(params):
        return bowl(params) if params["steps"] == 1000 else cheap_loss(params)

    search = Search(loss, proxy={"params.steps": 50})
    assert reason in search.verdicts[-1].reason and search.verdicts[-1].drops == drops
    assert min(map(bowl, search.tried)) < 2 * 1.003


def test_two_rungs_that_agree_on_a_wrong_optimum_are_dropped_for_the_scheduler():
    search = Search(lambda params: bowl(params, optimum=0.7 if params["steps"] == 1000 else 0.1), search={"trials": 8})
    assert search.verdicts[-1] == ("the full-size trials did not score as it predicted", True, True)
    assert search.full.scopes[0].active_guide is None and min(map(bowl, search.tried)) < 2 * 1.003


def test_a_rung_of_gpt_is_costed_by_its_size_and_searches_the_priors_of_the_full_size(tmp_path):
    gpt = samples.gpt(tmp_path) | {"name": "gpt", "space": {"optimizer.lr": {"search": "recommended"}}}
    gpt["model"] |= {"width": 256, "vocab_size": 64}
    spec = load(gpt | {"proxy": {"model.width": 64, "train.duration": 3}})
    [plan] = plan_rungs(spec)
    assert plan.rung["cost"] == pytest.approx(1 / 16 / 2, rel=0.15)
    assert from_document(plan.document).cells[0].cell.dimensions() == spec.cells[0].cell.dimensions()
    with pytest.raises(SpecError, match="costs more than the full size"):
        plan_rungs(load(gpt | {"proxy": {"model.width": 512}}))


def test_auto_searches_a_run_that_is_too_short_to_shorten_at_full_size(tmp_path):
    gpt = samples.gpt(tmp_path) | {"name": "gpt", "space": {"optimizer.lr": {"search": "recommended"}}}
    spec = load(gpt | {"proxy": "auto"})
    assert plan_rungs(spec) == [] and "The search runs at full size" in str(spec.warnings[-1])
    plans = plan_rungs(load(gpt | {"proxy": "auto"}, ["train.duration=3200"]))
    assert [plan.rung["cost"] for plan in plans] == [1 / 16, 1 / 4]
