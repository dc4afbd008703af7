"""The driver's work for each trial does not grow with the sweep. Work is counted in looks at a trial, not in time."""

import random

import numpy
import pytest

from orchestrator.search.candidate import Candidate
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.samplers import optuna_study
from orchestrator.search.schedulers import auto, pbt, trial_sample
from orchestrator.search.schedulers.compute_use import compute_use
from tests.search.test_kills import compare
from tests.support.simulation import Simulation

SPACE = {"params.x": {"uniform": [0, 1]}}


def curve(params, step, state):
    state["skill"] = state.get("skill", 0) + params["x"] * (1.3 - params["x"])
    return 2 / (1 + state["skill"]) + params["x"] / step


@pytest.fixture
def low_bounds(monkeypatch):
    """Lower the bounds on what a decision looks at, so that a small sweep reaches them."""
    monkeypatch.setattr(auto, "MAX_PAUSED", 8)
    monkeypatch.setattr(pbt, "MAX_DONORS_CONSIDERED", 4)
    monkeypatch.setattr(trial_sample, "MAX_UNSAMPLED", 12)
    monkeypatch.setattr(trial_sample, "BEST_KEPT", 6)
    monkeypatch.setattr(trial_sample, "MAX_REPRESENTATIVES", 6)


@pytest.mark.parametrize("more_keys", [{}, {"checkpoints.keep": "all", "limits.device_hours": 1e9}])
@pytest.mark.parametrize(("scheduler", "steps"), [("pbt", 3), ("auto", 9)])
def test_looks_at_each_trial(tmp_path, monkeypatch, low_bounds, scheduler, steps, more_keys):
    looks = [0]

    def counting(trial, name):
        looks[0] += 1
        return object.__getattribute__(trial, name)

    def looks_per_trial(trials):
        looks[0] = 0
        keys = {"space": SPACE, "search": {"trials": trials, "sampler": "random"}, **more_keys}
        Simulation(tmp_path / str(trials), curve, steps=steps).run(keys | {"scheduler": scheduler}, slots=3)
        return looks[0] / trials

    monkeypatch.setattr(Candidate, "__getattribute__", counting)
    assert looks_per_trial(240) < 1.5 * looks_per_trial(40)


def test_a_study_is_bounded_while_no_member_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(optuna_study, "MAX_STUDY_POINTS", 8)
    simulation = Simulation(tmp_path, curve, steps=2)
    simulation.run({"space": SPACE, "search.trials": 60, "scheduler": "pbt"}, die_after=59)
    (cell,) = simulation.coordinator.planner.cells.values()
    assert len(cell.sampler._study.trials) < 24


@pytest.mark.parametrize(("scheduler", "seed"), [("auto", 1), ("auto", 2), ("pbt", 1)])
def test_a_sweep_that_decides_from_a_sample_survives_kills(tmp_path, low_bounds, scheduler, seed):
    compare(tmp_path, "random", scheduler, seed, trials=36)


def test_the_compute_of_trials_outside_the_sample_counts(tmp_path, monkeypatch, low_bounds):
    simulation = Simulation(tmp_path, curve, steps=9)
    simulation.run({"space": SPACE, "search.trials": 60, "scheduler": "auto"})
    scheduler = simulation.coordinator.planner.scopes[0].scheduler

    def compute_used():
        board = scheduler._leaderboard()
        return len(board.sample.trials), compute_use(board, scheduler._costs(board), scheduler._followed).total

    sampled_count, from_sample = compute_used()
    monkeypatch.setattr(trial_sample, "MAX_UNSAMPLED", 60)
    whole_count, from_all = compute_used()
    assert sampled_count <= 12 and whole_count == 60
    assert from_sample == pytest.approx(from_all, rel=0.3) and from_all == pytest.approx(len(simulation.evaluated) / 9)


@pytest.mark.parametrize("seed", range(5))
def test_a_weighted_loss_ranks_like_so_many_equal_ones(seed):
    draw = random.Random(seed)
    losses = [draw.choice([draw.random(), 0.5, numpy.inf]) for _ in range(30)]
    weights = [draw.randint(1, 5) for _ in losses]
    repeated = gp.normal_scores(numpy.repeat(losses, weights))
    assert numpy.repeat(gp.normal_scores(losses, weights), weights) == pytest.approx(repeated)
