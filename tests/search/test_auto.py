"""How `auto` spends. Its contract as a scheduler is in test_schedulers.py."""

import math
import statistics

import pytest

from orchestrator.search.models import curves
from tests.support.timed import Timed

SEARCH = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 40, "scheduler": "auto"}
SIZES = SEARCH | {"space": SEARCH["space"] | {"params.size": {"choice": [1, 10]}}}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    return Timed(tmp_path, monkeypatch)


def large_share(timed):
    return statistics.fmean(params["size"] == 10 for params, _ in timed.evaluated)


@pytest.mark.parametrize("promise", [0, 1])
def test_ten_times_the_flops_must_promise_more(timed, promise):
    def curve(params, step):
        loss = (params["x"] - 0.4) ** 2 + 1 / step - promise * (params["size"] == 10)
        return {"loss": loss, "train/flops": 1e9 * step * params["size"]}

    timed.curve = curve
    bests = [timed.run(SIZES | {"name": f"s{seed}", "search.seed": seed}).trials[0] for seed in range(3)]
    assert all(best["score"] < 0.06 - promise for best in bests)
    assert promise or large_share(timed) < 0.25


def test_time_steers_it_only_under_a_budget(timed):
    def ids(name, keys):
        timed.evaluated.clear()
        return [record.id for record in timed.run(SIZES | {"name": name} | keys).outcome.records]

    even = ids("even", {})
    timed.seconds = lambda params: 10.0 * params["size"]
    assert ids("uneven", {}) == even
    blind = large_share(timed)
    ids("budget", {"limits.device_hours": 100})
    assert large_share(timed) < blind / 2


def test_a_costly_checkpoint_is_written_less(timed):
    written = {}
    for seconds in (0.01, 400):
        timed.save_seconds, timed.written = seconds, 0
        best = timed.run(SEARCH | {"name": str(seconds), "checkpoints.save": "none"}).trials[0]
        assert best["state"] == "completed" and best["params"]["params.x"] < 0.05
        written[seconds] = timed.written
    assert written[400] < written[0.01] / 3


def test_weights_are_written_only_near_the_top(timed):
    timed.steps = 10
    results = timed.run(SEARCH | {"search.trials": 20})
    assert timed.written < 0.8 * len(timed.evaluated) and all(x["checkpoint"] for x in results.trials[:3])


def test_runs_that_learn_nothing_do_not_hide_those_that_start_worse(timed):
    def curve(params, step):
        x = params["x"]
        return 0.693 if x < 0.5 else 0.71 - 0.003 * step**1.5 if x < 0.7 else 1 + x / step

    timed.curve = curve
    assert timed.run(SEARCH).trials[0]["score"] < 0.5


def test_a_best_that_is_flat_from_its_first_report_is_still_refined(timed):
    timed.curve = lambda params, step: 1 + (params["x"] - 0.3) ** 2 * (1 + 5 / step)
    assert timed.run(SEARCH).trials[0]["params"]["params.x"] == pytest.approx(0.3, abs=0.02)


def test_no_curve_is_stuck_when_none_moves():
    assert not any(curves.stuck([[x] * 3 for x in range(5)] + [[]], [*range(5), math.inf]))
