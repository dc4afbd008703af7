"""limits.device_hours, limits.cost and limits.patience."""

import random

import pytest

from orchestrator import SpecError
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.migrations.correction import Correction
from orchestrator.reporting import summary
from tests.support.corrections import add_correction
from tests.support.timed import HOUR, Timed

SEARCH = {
    "space": {"params.x": {"uniform": [0, 1]}},
    "search.trials": 40,
    "search.sampler": "random",
    "scheduler": "none",
}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    return Timed(tmp_path, monkeypatch)


def states(results):
    return {trial["state"] for trial in results.trials}


@pytest.mark.parametrize("scheduler", ["none", "asha", "median", "auto", "pbt"])
@pytest.mark.parametrize("seed", range(4))
def test_a_budget_is_kept_and_ends_with_a_whole_winner(timed, scheduler, seed):
    draw = random.Random(f"{scheduler} {seed}")
    slots, hours = [1, 2, 4, 6][seed], draw.uniform(2.7, 4)
    timed.saves = scheduler == "pbt" or seed != 1
    timed.seconds = lambda params: HOUR / 20 * draw.uniform(0.9, 1.1)
    keys = SEARCH | {
        "scheduler": scheduler,
        "limits.device_hours": hours,
        "objective.at": draw.choice(["best", "last"]),
    }
    results = timed.run(keys, slots)
    assert hours - 1.6 < results.compute["device_hours"] <= max(1.05 * hours, hours + slots / 20)
    assert results.trials[0]["state"] == "completed" and "paused" not in states(results)
    assert results.outcome.history.runs[-1].end.state == "finished"
    steps = len(timed.evaluated)
    assert timed.run(keys, slots).best == results.best and len(timed.evaluated) == steps


@pytest.mark.parametrize("scheduler", ["none", "auto"])
def test_it_counts_across_runs_and_a_larger_one_goes_on(timed, scheduler):
    keys = SEARCH | {"scheduler": scheduler, "resources.price": 2.5, "limits.cost": 10}
    assert 0 < timed.run(keys, hours=1.5).compute["cost"] < 5
    first = timed.run(keys)
    assert 7 < first.compute["cost"] <= 10.5 and first.compute["cost"] == pytest.approx(
        2.5 * first.compute["device_hours"]
    )
    assert any(text.startswith("limits.cost ended the sweep") for text in first.warnings)
    assert "a cost of" in summary.full(first.outcome)
    second = timed.run(keys | {"limits.cost": 20})
    assert 17 < second.compute["cost"] <= 21 and {x["id"] for x in first.trials} <= {x["id"] for x in second.trials}


def test_trials_of_an_earlier_space_and_an_earlier_price_still_count(timed):
    timed.run({"space": {"params.x": [5, 6]}, "resources.price": 3})
    results = timed.run({"space": {"params.x": [1, 2, 3, 4, 5]}, "resources.price": 1, "limits.cost": 8.2})
    assert [x["params"]["params.x"] for x in results.trials if x["state"] == "completed"] == [1, 2, 5]
    assert results.compute["cost"] == pytest.approx(3 + 2)


def test_every_worker_counts(timed):
    results = timed.run(SEARCH | {"resources.workers": 3, "limits.device_hours": "10h", "checkpoints.keep": 0})
    assert len(results.trials) == 3 and results.compute["device_hours"] == pytest.approx(9)


def test_one_too_small_for_any_run_says_so_and_keeps_the_work(timed):
    results = timed.run(SEARCH | {"limits.device_hours": "30m"})
    assert len(timed.evaluated) <= 11 and any("too small for the best trial" in text for text in results.warnings)
    results = timed.run(SEARCH | {"limits.device_hours": 1.2})
    assert (len(timed.evaluated), states(results)) == (20, {"completed"})


def test_a_costly_cell_gives_way_to_those_that_fit(timed):
    timed.seconds = lambda params: HOUR / 20 * params["size"]
    space = {"params.x": [0.3, 0.2, 0.1], "params.size": [1, 8]}
    results = timed.run({"space": space, "limits.device_hours": 5})
    assert [x["params"]["params.size"] for x in results.trials if x["state"] == "completed"] == [1, 1, 1]
    assert results.compute["device_hours"] <= 5.25


def test_the_repeats_of_the_best_are_paid_for(timed):
    results = timed.run(SEARCH | {"seeds": {"count": 3, "top": 1}, "limits.device_hours": 6.1})
    assert [len(group["trials"]) for group in results.groups] == [3, 1, 1, 1]


def test_under_auto_each_cell_gets_its_share_and_a_whole_run(timed):
    keys = SEARCH | {"scheduler": "auto", "limits.device_hours": 9}
    results = timed.run(keys | {"space": SEARCH["space"] | {"params.cell": [0, 1, 2]}}, slots=2)
    for cell in range(3):
        assert 40 <= sum(params["cell"] == cell for params, _ in timed.evaluated) <= 66
        assert next(x for x in results.trials if x["params"]["params.cell"] == cell)["state"] == "completed"


def test_a_price_is_in_no_id_and_a_cost_needs_one(timed):
    def ids(price):
        space = {"gpu": {"grid": {"a": {"params.x": 1, "resources.price": price}, "b": {"params.x": 2}}}}
        return [trial["id"] for trial in timed.plan({"space": space}).trials]

    assert ids(1) == ids(2)
    with pytest.raises(SpecError, match=r"limits\.cost needs resources\.price"):
        timed.spec(SEARCH | {"limits.cost": 5})


@pytest.mark.parametrize("hours", [0, -1, "soon", True, float("inf")])
def test_a_budget_must_be_an_amount(timed, hours):
    with pytest.raises(SpecError, match=r"limits\.device_hours"):
        timed.spec(SEARCH | {"limits.device_hours": hours})


def test_patience_counts_trials_since_the_last_new_best_across_runs(timed):
    keys = {"space": {"params.x": [5, 6, 4, 7, 4.5, 8, 1, 9, 10, 11, 12, 13]}, "limits.patience": 3}
    timed.run(keys, hours=3.5)
    results = timed.run(keys)
    assert len(results.trials) == len(timed.run(keys).trials) == 6 and states(results) == {"completed"}
    assert any(text.startswith("limits.patience ended") for text in results.warnings)
    assert len(timed.run(keys | {"limits.patience": 4}).trials) == 11


def test_with_two_objectives_a_new_point_of_the_front_is_a_new_best(timed):
    timed.curve = lambda params, step: {"loss": params["x"], "size": abs(params["x"] - 3)}
    keys = {"space": {"params.x": [1, 2, 3, 4, 5, 6]}, "objective": [{"minimize": "loss"}, {"minimize": "size"}]}
    assert len(timed.run(keys | {"limits.patience": 2}).trials) == 5


def test_under_auto_patience_ends_with_a_whole_winner(timed):
    results = timed.run(SEARCH | {"search.trials": 300, "scheduler": "auto", "limits.patience": 3}, slots=2)
    assert len(results.trials) < 200 and results.trials[0]["state"] == "completed"
    assert states(results) == {"completed", "pruned"}


@pytest.mark.parametrize(
    ("scheduler", "saves", "slots"), [("none", True, 16), ("asha", False, 4), ("auto", False, 4), ("pbt", True, 2)]
)
def test_a_leader_finishes_although_its_last_value_falls_behind(timed, scheduler, saves, slots):
    timed.curve, timed.saves = lambda params, step: params["x"] + abs(step / 20 - 0.3), saves
    keys = SEARCH | {"scheduler": scheduler, "search.trials": 16, "limits.device_hours": 4.5, "objective.at": "last"}
    results = timed.run(keys, slots)
    assert results.trials[0]["state"] == "completed" and results.compute["device_hours"] < 4.5 * 1.05
    assert saves or max(record.starts for record in results.outcome.records) <= 3


def test_a_replay_keeps_its_changes_under_a_budget(timed):
    changes = [{"step": 15, "values": {"params.y": 1}}]
    keys = {"params": {"x": 0, "y": 0}, "space": {"params.x": [1, 2, 3]}, "limits.device_hours": 2.6}
    best = timed.run(keys | {"scheduler": {"name": "replay", "changes": changes}}).trials[0]
    assert (best["state"], best["changes"][0]["step"]) == ("completed", 15)


def test_a_refresh_that_cannot_be_paid_for_sets_nothing_aside(timed, monkeypatch):
    before = timed.run(keys := SEARCH | {"limits.trials": 2, "limits.device_hours": 3}).best
    add_correction(monkeypatch, Correction("it was wrong"))
    with pytest.raises(SpecError, match=r"will have used about 4\. Raise it"):
        timed.run(keys)
    assert timed.run(keys, on_stale=OnStale.LEAVE).best == before and len(timed.evaluated) == 40
    timed.run(keys | {"limits.device_hours": 4.1})
    assert len(timed.run(SEARCH | {"limits.device_hours": 5.1}).trials) == 3
