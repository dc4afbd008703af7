"""The gauge of the best score shows the ranking's winner. None of this needs a cluster."""

import collections
import itertools
import math
from unittest import mock

import pytest

from orchestrator.cluster import gauges
from orchestrator.core.history import History
from orchestrator.core.records import Definition, Evaluated, Report, Run, Start, StateChange
from orchestrator.search.evaluation_results import new_result


class Sweep:
    """A history whose records also reach its listeners, as a journal's do."""

    def __init__(self):
        self.history = History()
        self.listeners = []

    def emit(self, record):
        self.history.apply(record)
        for listener in self.listeners:
            listener(record)

    def begin_run(self, objective=None, seeds=(), members=()):
        objectives = [objective or {"minimize": "loss"}]
        self.emit(Run({}, objectives, list(seeds), 0, "uid", 0.0, list(members), "host", None, None, {}))

    def train(self, trial, loss, state="completed", group=None, seed=0):
        self.emit(Definition(trial, group or trial, None, seed, {}, {}, 0, {}, {}))
        self.emit(Start(trial, 0.0, 0, False, None, 0, "cpu", None))
        self.emit(Report(trial, 1, 1.0, {"loss": loss}, 1.0))
        if state != "running":
            self.emit(StateChange(trial, state, time=2.0))

    def watch(self, clock=lambda: 0.0):
        winner_score = gauges.WinnerScore(self.history, clock)
        self.listeners.append(winner_score.follow)
        return winner_score


@pytest.fixture
def sweep():
    return Sweep()


def test_stored_trials_count_and_failed_ones_do_not(sweep):
    sweep.begin_run()
    sweep.train("stored", 2.0)
    sweep.begin_run(members=["stored"])
    score = sweep.watch()
    assert score.current() == 2.0
    sweep.train("worse", 3.0)
    sweep.train("better", 1.0, state="running")
    assert score.current() == 1.0
    sweep.emit(StateChange("better", "failed", time=2.0))
    assert score.current() == 2.0


def test_with_replicates_the_best_mean_wins(sweep):
    sweep.begin_run(seeds=[0, 1])
    score = sweep.watch()
    for group, losses in {"lucky": [0.0, 10.0], "steady": [2.0, 4.0]}.items():
        for seed, loss in enumerate(losses):
            sweep.train(f"{group}{seed}", loss, group=group, seed=seed)
    assert score.current() == 3.0


def test_an_update_changes_the_space_and_the_objective(sweep):
    sweep.begin_run()
    score = sweep.watch()
    for trial, loss in {"a": 1.0, "b": 2.0, "c": 3.0}.items():
        sweep.train(trial, loss)
    assert score.current() == 1.0
    sweep.begin_run(members="bc")
    assert score.current() == 2.0
    sweep.begin_run({"maximize": "loss"}, members="bc")
    assert score.current() == 3.0


def test_only_changes_are_scored_and_a_slow_ranking_is_rare(sweep, monkeypatch):
    for name in ("score_trial", "rank_scored"):
        monkeypatch.setattr(gauges, name, mock.Mock(wraps=getattr(gauges, name)))
    sweep.begin_run()
    for number in range(20):
        sweep.train(f"stored{number}", 2.0 + number)
    score = sweep.watch(clock=itertools.count().__next__)  # so a ranking takes a second, and so does any other call
    assert [score.current() for _ in range(200)] == [2.0] * 200
    assert (gauges.score_trial.call_count, gauges.rank_scored.call_count) == (20, 1)

    sweep.train("better", 1.0)
    assert score.current() == 1.0
    sweep.train("best", 0.5)
    shown = [score.current() for _ in range(100)]
    assert shown.index(0.5) == pytest.approx(1 / gauges.MAX_RANKING_SHARE, abs=2)
    assert (gauges.score_trial.call_count, gauges.rank_scored.call_count) == (22, 3)


def test_the_gauge_is_unset_before_a_winner_and_nan_once_there_is_none(sweep, monkeypatch):
    made = collections.defaultdict(mock.Mock)
    monkeypatch.setattr(gauges, "Gauge", lambda name, *_: made[name])
    monkeypatch.setattr(gauges, "MAX_RANKING_SHARE", 1.0)
    sweep.begin_run()
    shown = gauges.Gauges("name", sweep.history)
    sweep.listeners.append(shown.follow)
    shown.publish()
    sweep.train("only", 1.0, state="running")
    shown.publish()
    sweep.emit(StateChange("only", "diverged", time=2.0))
    shown.publish()
    assert made["sweep_best_score"].set.call_args_list == [
        mock.call(score, {"sweep": "name"}) for score in (1.0, math.nan)
    ]


def test_an_evaluation_that_gives_the_objective_changes_the_score(sweep):
    sweep.begin_run({"maximize": "bench/accuracy", "evaluated": True})
    score = sweep.watch(clock=itertools.count().__next__)
    sweep.train("only", 2.0)
    assert score.current() is None
    result = new_result("bench", None, weights="")
    result["metrics"] = {"bench/accuracy": 0.75}
    sweep.emit(Evaluated("only", result))
    assert 0.75 in [score.current() for _ in range(100)]
