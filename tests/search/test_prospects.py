"""What a search expects to gain still, and where a plain spec therefore stops."""

import random
import statistics

import pytest

from benchmarks import replay, spending
from orchestrator.search.schedulers.prospects import curve_noise, expected_gain
from tests.support.timed import Timed

SPACE = {"params.x": {"uniform": [0, 1]}}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    return Timed(tmp_path, monkeypatch)


def test_the_noise_of_a_curve_leaves_its_trend_out():
    draw = random.Random(0)
    noisy = [1 / step + draw.gauss(0, 0.01) for step in range(1, 2000)]
    assert curve_noise(noisy) == pytest.approx(0.01, rel=0.15)
    assert curve_noise([(30 - step) ** 2 for step in range(30)]) == 0
    assert curve_noise(noisy[:5]) == 0


def test_the_gain_has_the_objectives_units_and_falls_with_the_effort():
    gaps = [1, 2, 3, 4, 9]
    assert expected_gain([10 * gap for gap in gaps], 50, 5) == pytest.approx(10 * expected_gain(gaps, 50, 5))
    assert 0 < expected_gain(gaps, 400, 20) < expected_gain(gaps, 100, 10) < expected_gain(gaps, 50, 5)


def test_a_plain_spec_ends_within_its_tolerance_and_a_wider_one_costs_less():
    table = replay.read("generated:steady")
    wide = spending.plain_spec(table, seeds=2, tolerance=0.5)
    narrow = spending.plain_spec(table, seeds=2, tolerance=0.1)
    assert wide.regret <= 0.5 and narrow.regret <= 0.1
    assert wide.runs < narrow.runs < 12


@pytest.mark.parametrize("scheduler", ["auto", "none", "asha"])
def test_every_scheduler_stops_by_the_tolerance(timed, scheduler):
    timed.steps = 6
    timed.curve = lambda params, step: (params["x"] - 0.3) ** 2 + 1 / step
    results = timed.run({"space": SPACE, "scheduler": scheduler, "search.tolerance": 0.1})
    assert results.answer["stopped"] == "tolerance"
    assert results.trials[0]["score"] - 1 / 6 < 0.1 and len(timed.evaluated) < 15 * 6


def test_trials_that_all_learn_nothing_do_not_end_the_search(timed):
    timed.steps = 1
    timed.curve = lambda params, step: 0.693
    results = timed.run({"space": SPACE, "search.tolerance": 0.1})
    assert (results.answer["stopped"], len(results.trials)) == ("compute", 20)


def test_no_search_takes_more_than_twenty_runs(timed):
    timed.steps = 5
    draw = random.Random(0)
    timed.curve = lambda params, step: statistics.NormalDist().inv_cdf(params["x"] * 997 % 1 or 0.5) + draw.random()
    results = timed.run({"space": SPACE, "search.tolerance": 1e-9}, slots=3)
    assert results.answer["stopped"] == "compute" and 18 * 5 <= len(timed.evaluated) <= 20 * 5
