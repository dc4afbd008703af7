"""Schedulers on runs whose length is searched too, and whose schedules decay."""

import math
import random

import pytest

from benchmarks import replay, search
from orchestrator.search.run_length import CompletedRun, Law, RunLengths, positive_numbers
from orchestrator.spec.loading import load
from orchestrator.spec.space import at_random
from tests.support.timed import Timed

SPACE = {
    "params.epochs": {"int": [1, 8]},
    "params.passes": {"int": [1, 8]},
    "params.batch_size": {"choice": [16, 32, 64]},
    "params.lr": {"loguniform": [1e-5, 1e-2]},
}


def law_after(runs, length):
    keys = {"name": "s", "recipe": "function", "function": f"{search.__file__}:main", "objective.minimize": "loss"}
    cell = load(keys | {"space": SPACE}).cells[0].cell
    pick = at_random(random.Random(1))
    drawn = [positive_numbers(cell, cell.draw(pick)) for _ in range(runs)]
    lengths = RunLengths([cell])
    lengths.fit([CompletedRun(numbers=numbers, length=length(numbers, index)) for index, numbers in enumerate(drawn)])
    return lengths.law


def test_a_name_sets_the_length_until_a_run_has_completed():
    assert law_after(0, None) == Law(lengthening=("params.epochs",))


def test_completed_runs_overrule_the_name():
    assert law_after(3, lambda numbers, index: 10) == Law()
    assert law_after(5, lambda numbers, index: 7 * numbers["params.passes"]) == Law(lengthening=("params.passes",))


def test_a_larger_batch_makes_fewer_steps_at_the_same_cost():
    law = law_after(4, lambda numbers, index: 6400 * numbers["params.epochs"] // numbers["params.batch_size"])
    assert law == Law(lengthening=("params.epochs",), shortening=("params.batch_size",))
    assert law.cost({"params.epochs": 2, "params.batch_size": 16}) == 2


def test_one_run_that_gave_up_does_not_change_the_law():
    law = law_after(6, lambda numbers, index: 100 * numbers["params.epochs"] if index else 1)
    assert law == Law(lengthening=("params.epochs",))


def decaying_table(length_key):
    """Return runs whose loss falls with the share that is done. So at any step a longer one is behind, yet it wins."""
    draw = random.Random(0)
    rows = []
    for _ in range(600):
        length = draw.randint(8, 40)
        rate = draw.random()
        final_loss = 1 + 8 / length + (rate - 0.5) ** 2
        curve = [final_loss + 1.5 * math.cos(math.pi / 2 * step / length) for step in range(1, length + 1)]
        rows.append({"params": {length_key: length, "rate": rate}, "curve": curve})
    return replay.Table({"goal": "min", "log_axes": [], "rows": rows})


@pytest.mark.parametrize(
    ("scheduler", "length_key"), [("auto", "epochs"), ("auto", "horizon"), ("asha", "epochs"), ("median", "horizon")]
)
def test_a_long_run_that_is_behind_at_first_wins(scheduler, length_key):
    table = decaying_table(length_key)
    served = replay.Replay(table, min_runs=100)
    search.run_spec([served], {"scheduler": scheduler, "search": {"trials": 30}})
    winner = served.leads[-1]
    assert winner.step == len(table.curves[winner.row]) >= 34
    assert served.spent < 24 * table.length


def test_a_high_rate_that_trails_until_it_has_decayed_wins(tmp_path, monkeypatch):
    def curve(params, step):
        rate_left = (1 + math.cos(math.pi * step / 30)) / 2
        return 0.3 + 1 / step + 0.05 * math.log10(params["lr"]) ** 2 + 0.2 * rate_left * math.sqrt(params["lr"])

    timed = Timed(tmp_path, monkeypatch)
    timed.steps = 30
    timed.curve = curve
    results = timed.run({"space": {"params.lr": {"loguniform": [0.003, 30]}}, "search.tolerance": "1%"})
    assert results.trials[0]["score"] < 1.01 * (0.3 + 1 / 30) and len(timed.evaluated) < 15 * 30
