"""The plan's estimate of time, device hours and cost."""

import random

import pytest

from orchestrator.core.records import Measured, Report, Start, StateChange
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support import pretend_trainer
from tests.support.piped import spec_in
from tests.support.timed import HOUR, Timed

SEARCH = {
    "space": {"params.x": {"uniform": [0, 1]}},
    "search.trials": 60,
    "search.sampler": "random",
    "scheduler": "none",
}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    return Timed(tmp_path, monkeypatch)


def test_with_nothing_to_go_on_it_says_so_and_offers_a_probe(timed):
    assert timed.plan(SEARCH).estimate is None
    timed.run(SEARCH, hours=0.5)
    assert timed.plan(SEARCH).estimate is None
    assert "since no trial has completed. `sweep plan --probe" in plan_summary(timed.plan(SEARCH))


@pytest.mark.parametrize(
    ("keys", "tenth"),
    [
        ({}, 2),
        ({"scheduler": "asha"}, 1.2),
        ({"scheduler": "median"}, 1.2),
        ({"scheduler": "auto"}, 1.8),
        ({"seeds": 2, "limits.trials": 50}, 2),
        ({"seeds": {"count": 5, "top": 6}, "search.trials": 20}, 2),
    ],
)
def test_after_a_tenth_it_is_near_what_follows(timed, keys, tenth):
    draw = random.Random(0)
    timed.seconds = lambda params: HOUR / 20 * draw.uniform(0.8, 1.2)
    timed.curve = lambda params, step: params["x"] + 1 / step + draw.gauss(0, 0.02)
    keys = SEARCH | {"resources.price": 2} | keys
    before = timed.run(keys, slots=3, hours=tenth).compute["device_hours"]
    estimate, began = timed.plan(keys).estimate, timed.now
    hours = timed.run(keys, slots=3).compute["device_hours"] - before
    assert estimate == pytest.approx({"seconds": timed.now - began, "device_hours": hours, "cost": 2 * hours}, rel=0.25)
    assert timed.plan(keys).estimate == {"seconds": 0, "device_hours": 0, "cost": 0}


def test_it_follows_the_params_that_explain_the_time(timed):
    timed.seconds = lambda params: params["size"] * 18.0
    space = {"params.x": [1, 2, 3], "params.size": [1, 2, 4, 8]}
    timed.run({"space": space, "limits.trials": 5})
    estimate = timed.plan({"space": space | {"params.x": [1, 2, 3, 4], "params.size": [8]}}).estimate
    assert estimate["cost"] is None and estimate["device_hours"] == pytest.approx(3 * 0.8, rel=0.1)


def test_a_budget_caps_it(timed):
    timed.run(SEARCH | {"limits.trials": 2})
    planned = timed.plan(SEARCH | {"limits.device_hours": 5})
    assert planned.estimate["device_hours"] == pytest.approx(3)
    assert (
        "Spent: 2.0 h of 5.0 h in limits.device_hours" in (text := plan_summary(planned))
        and "ends the sweep there" in text
    )


def test_a_source_of_the_same_program_serves(timed):
    timed.run(SEARCH | {"name": "earlier", "limits.trials": 3})
    keys = SEARCH | {"search.learn_from": str(timed.folder / "earlier")}
    estimate = timed.plan(keys | {"limits.concurrency": 6}).estimate
    assert (estimate["seconds"], estimate["device_hours"]) == pytest.approx((10 * HOUR, 60), rel=0.05)
    (timed.folder / "other.py").write_text("def main(params): pass")
    assert timed.plan(keys | {"function": f"{timed.folder}/other.py:main"}).estimate is None


def test_a_built_in_recipe_is_scaled_by_flops_from_part_of_one_trial(tmp_path):
    base = pretend_trainer.base_keys(tmp_path) | {"optimizer.schedule": "cosine", "model.heads": 1, "model.depth": 8}
    trial = spec_in(tmp_path, base | {"model.width": 512}, "s").cells[0].first
    journal = Journal(SweepStore(trial.settings.store_location, "s"))
    resumed, _ = pretend_trainer.resume(spec_in(tmp_path, base | {"model.width": 512}, "s"), journal)
    records = [Start(trial.id, 2e9, 0, False, None, 0, "cpu", "fp32"), Measured(trial.id, 20, 64, 0)]
    records += [Report(trial.id, step, step / 100, {"eval/loss": 1}, 2e9 + step) for step in (10, 20)]
    for record in [*records, StateChange(trial.id, "paused", "interrupt", seconds=20, time=2e9 + 20)]:
        resumed.journal.emit(record)
    journal.finish()
    journal.close()

    def seconds(keys):
        return SweepPlan(spec_in(tmp_path, base | keys, "s")).estimate["device_hours"] * HOUR

    assert seconds({"model.width": 512, "train.duration": 300}) == pytest.approx(300)
    assert seconds({"model.width": 512, "train.batch_size": 8, "train.hard_stop": 25}) == pytest.approx(50)
    assert seconds({"model.width": 1024}) == pytest.approx(400, rel=0.02)


@pytest.mark.parametrize("limit", [{"limits.device_hours": 2.5}, {"limits.patience": 2}])
def test_nothing_is_estimated_for_a_sweep_that_a_limit_has_ended(timed, limit):
    timed.run(SEARCH | limit)
    planned = timed.plan(SEARCH | limit)
    assert planned.estimate["seconds"] == 0 and f"until {next(iter(limit))} is raised" in plan_summary(planned)


def test_it_names_a_param_whose_effect_it_cannot_know(timed):
    timed.run(SEARCH | {"params": {"x": 0, "epochs": 2}, "limits.trials": 1})
    assert "as if" not in plan_summary(timed.plan(SEARCH | {"params": {"x": 0, "epochs": 2}}))
    assert "as if params.epochs had no effect" in plan_summary(timed.plan(SEARCH | {"params": {"x": 0, "epochs": 20}}))
