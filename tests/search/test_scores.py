"""Which score a trial has, and which trial may win by it."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.records import Report, Start
from orchestrator.core.scoring import curve
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.transitions import apply_record
from orchestrator.core.trial_record import TrialRecord
from orchestrator.reporting import summary
from tests.results import ledgers
from tests.support.simulation import Simulation

LAST = {"minimize": "loss", "at": "last"}


def run(folder, curves, steps=None, **spec):
    def curve(params, step, state):
        state["loss"] = value = curves[params["name"]][step - 1]
        return value if not isinstance(value, Exception) else 1 / 0

    simulation = Simulation(folder, curve, steps=steps or len(next(iter(curves.values()))))
    results = simulation.run({"space": {"params.name": list(curves)}, **spec})
    return results, {trial["params"]["params.name"]: trial for trial in results.trials}


def test_under_last_a_pruned_trial_does_not_beat_one_that_was_ahead_of_it(tmp_path):
    curves = {"whole": [1, 2, 3, 4, 5, 6], "early": [1.5] * 6, "later": [0.5, 2, 3.5, 9, 9, 9]}
    results, trials = run(tmp_path, curves, objective=LAST, scheduler="asha", checkpoints={"keep": 1})
    assert [(name, x["score"]) for name, x in trials.items()] == [("whole", 6), ("later", 3.5), ("early", 1.5)]
    assert results.best == trials["whole"]["id"] and trials["whole"]["checkpoint"]
    assert "2 trials stopped early with a better score" in results.warnings[0]
    assert "is behind by 0.5 at step 3, where that was pruned" in summary.full(results.outcome)


def test_a_sampler_is_not_drawn_to_trials_that_only_stopped_early(tmp_path):
    simulation = Simulation(tmp_path, lambda params, step, state: params["x"] + step, steps=4)
    spec = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 30, "objective": LAST, "scheduler": "asha"}
    assert statistics.median(x.params["params.x"] for x in simulation.run(spec).outcome.records[-12:]) < 0.2


@pytest.mark.parametrize("ending", [ValueError(), math.nan])
def test_a_trial_that_crashed_or_diverged_never_wins(tmp_path, ending):
    results, trials = run(tmp_path / "all", {"a": [1, ending], "b": [2, ending]})
    assert results.best is None and trials["a"]["score"] == 1 and "There is no winner" in summary.full(results.outcome)
    results, trials = run(tmp_path / "one", {"a": [1, ending], "b": [2, 2]})
    assert results.best == trials["b"]["id"]
    (warning,) = results.to_json()["warnings"]
    assert warning.startswith("1 of 2 trials") and "loss = 1, which is better than the winner's" in warning


def test_smoothing_prefers_a_steady_curve_to_a_lucky_report(tmp_path):
    curves = {"lucky": [0.1, 5, 5, 0, 5, 5], "steady": [9, 3, 2, 1, 1.5, 4]}
    assert next(iter(run(tmp_path, curves)[1])) == "lucky"
    results, trials = run(tmp_path / "smooth", curves, objective={"minimize": "loss", "smooth": 3})
    assert [(name, x["score"], x["step"]) for name, x in trials.items()] == [("steady", 1.5, 5), ("lucky", 10 / 3, 4)]
    assert "step-5" in trials["steady"]["checkpoint"] and "the mean of 3 reports" in summary.full(results.outcome)


def test_smoothing_holds_for_schedulers_and_targets(tmp_path):
    curves = {"first": [2] * 9, "spike": [1, 1, 3, 1, 1, 1, 1, 1, 1], "lucky": [2.1, 2.1, 1.9, 9, 9, 9, 9, 9, 9]}
    objective = {**LAST, "smooth": 3}
    _, trials = run(tmp_path / "a", curves, objective=objective, scheduler={"name": "asha", "grace": 3})
    assert {name: x["state"] for name, x in trials.items()} == {
        "spike": "completed",
        "first": "completed",
        "lucky": "pruned",
    }
    _, trials = run(
        tmp_path / "b",
        {"a": [0, 9, 9], "b": [1, 1, 1], "c": [0] * 3},
        objective={"minimize": "loss", "smooth": 2, "target": 1},
    )
    assert list(trials) == ["b", "a"]


def test_a_pruned_trial_without_a_whole_window_does_not_win_by_one_report(tmp_path):
    curves = {"whole": [1, 4, 4, 4], "pruned": [2, 9, 9, 9]}
    _, trials = run(tmp_path, curves, objective={"minimize": "loss", "smooth": 3}, scheduler="asha")
    assert [(name, x["score"]) for name, x in trials.items()] == [("whole", 3), ("pruned", 2)]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=8), st.integers(1, 5), st.sampled_from(["best", "last"]))
def test_a_smoothed_score_is_the_plain_mean_of_a_window(values, size, at):
    objectives = [Objective(maximize="m", smooth=size, at=at)]
    reports = [Report("", 0, 0, metrics, 0) for value in values for metrics in ({"m": value}, {})]
    means = [statistics.fmean(values[max(end - size, 0) : end]) for end in range(1, len(values) + 1)]
    counted = means[size - 1 :] or means
    assert -LearningCurve(objectives, reports).best.losses[0] == (max(counted) if at == "best" else counted[-1])


@pytest.mark.parametrize(("options", "stop"), [({}, 10), ({"grace": 1}, 10), ({"grace": 9}, 9)])
def test_asha_skips_a_rung_near_the_end_unless_grace_asks_for_it(tmp_path, options, stop):
    curves = {"first": [5, 5, 5, 1, 1, 1, 1, 1, 1, 1], "overtaken": [2] * 10}
    assert run(tmp_path, curves, scheduler={"name": "asha", **options})[1]["overtaken"]["last_step"] == stop


@pytest.mark.parametrize("options", [{}, {"every": 2}])
@pytest.mark.parametrize("seed", range(3))
def test_pbt_compares_the_same_step_when_reports_lack_the_objective(tmp_path, options, seed):
    """At every step the order is that of `x`, and each step is far better than the one before."""

    def curve(params, step, state):
        lacks = step > 1 and random.Random(f"{params['x']} {step}").random() < 0.4
        return {"other": 0} if lacks else params["x"] - 10 * step

    spec = {"space": {"params.x": {"uniform": [0, 1]}}, "search": {"trials": 8, "sampler": "random", "seed": seed}}
    results = Simulation(tmp_path, curve, steps=8).run({**spec, "scheduler": {"name": "pbt", **options}})
    changes = [(record, change) for record in results.outcome.records for change in record.changes]
    assert len(changes) >= 2
    for record, change in changes:
        own, donor = record.reports[change["reports"] - 1], results.outcome.history.trials[change["donor"]]
        theirs = next(report for report in donor.reports if report.step == change["step"])
        assert theirs.metrics["loss"] < own.metrics["loss"]
        assert theirs.step // options.get("every", 1) == own.step // options.get("every", 1)
        peers = [x.metrics for other in results.outcome.records for x in other.reports if x.step == own.step]
        losses = sorted(metrics["loss"] for metrics in peers if "loss" in metrics)
        assert options or (own.metrics["loss"] in losses[-2:] and theirs.metrics["loss"] in losses[:2])


def test_a_pause_from_outside_does_not_carry_a_trial_past_its_rung(tmp_path):
    def interrupt(coordinator):
        if len(simulation.evaluated) == 9 + 2:
            coordinator.halt()

    simulation = Simulation(tmp_path, lambda params, step, state: params["x"], check=interrupt)
    spec = {"space": {"params.x": [1, 2]}, "scheduler": {"name": "asha", "grace": 3}}
    simulation.run(spec)
    assert [(x["state"], x["last_step"]) for x in simulation.run(spec).trials] == [("completed", 9), ("pruned", 3)]


def test_under_last_a_cancelled_trial_ranks_behind_whole_runs_and_its_seeds_all_count(tmp_path):
    def train(params, seed):
        whole = params["name"] == "whole" or (params["name"], seed) == ("mixed", 0)
        return [0.1, 0.3 if params["name"] == "mixed" else 0.7] if whole else ([0.2 + seed], "cancelled", "hopeless")

    spec = ledgers.function_spec(
        tmp_path, space={"params.name": ["cancels", "mixed", "whole"]}, objective=LAST, seeds=2
    )
    means = [(x["params"]["params.name"], x["mean"]) for x in ledgers.write(spec, train).groups]
    assert means == [("whole", 0.7), ("cancels", 0.7), ("mixed", 0.75)]


def test_a_winner_with_no_whole_window_gets_a_warning(tmp_path):
    results, _ = run(tmp_path, {"a": [0.1, 2], "b": [1, 1]}, objective={"minimize": "loss", "smooth": 5})
    assert "has 2 reports" in results.warnings[0] and "(the mean of 1 report)" in summary.full(results.outcome)


@pytest.mark.parametrize("seed", range(20))
def test_a_score_that_is_kept_up_equals_one_from_the_whole_curve(monkeypatch, seed):
    monkeypatch.setattr(curve, "LONG_CURVE", 3)
    draw, trial = random.Random(seed), TrialRecord("t", "t", None, 0, {}, {}, 0, {}, {})
    options = {"at": draw.choice(["best", "last"]), "smooth": draw.choice([1, 2, 5])}
    objectives = [Objective(maximize="a", **options), Objective(minimize="b", smooth=3)][: 1 + seed % 2]
    for step in range(60):
        if draw.random() < 0.05:
            apply_record(trial, Start("t", 0, draw.randint(0, len(trial.reports)), True, None, 0, None, None))
        apply_record(trial, Report("t", step, step, {x: draw.randrange(6) for x in "ab" if draw.random() < 0.9}, 0))
        found, expected = (
            score_trial(trial, objectives),
            LearningCurve(objectives, trial.reports).best,
        )
        assert (found.losses, found.report) == ((expected.losses, expected.report) if expected else (None, None))
