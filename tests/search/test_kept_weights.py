"""Only `sweep delete` removes what a finished run has kept, and `checkpoints.keep` bounds what a run adds."""

import random
from pathlib import Path

import pytest

from orchestrator.commands.delete import WeightsBeyondKeep
from orchestrator.outcomes.surplus_weights import SurplusWeights
from orchestrator.search import retention
from orchestrator.spec.settings import Tracking
from tests.support.simulation import Simulation


def curve(params, step, state):
    generator = random.Random(f"{params['x']} {params['seed']} {step}")
    return {"loss": generator.random(), "acc": generator.random()}


def on_disk(folder):
    """Return each checkpoint that has files, as the trial's id and its name."""
    return {(path.parts[-4], path.parts[-2]) for path in Path(folder).glob("sim/trials/*/checkpoints/*/state")}


def random_spec(generator):
    return {
        "space": {"params.x": generator.sample(range(9), generator.randint(2, 7))},
        "objective": generator.choice([{"minimize": "loss"}, {"maximize": "acc"}, {"minimize": "loss", "at": "last"}]),
        "scheduler": generator.choice(["none", "asha"]),
        "checkpoints.keep": generator.choice([0, 1, 2, "all"]),
        "checkpoints.save": generator.choice(["best", "best", "last", "all", "none"]),
    }


@pytest.mark.parametrize("seed", range(10))
def test_no_edit_or_kill_loses_weights_and_a_run_adds_at_most_keep(tmp_path, seed):
    generator = random.Random(seed)
    simulation = Simulation(tmp_path, curve, steps=4, logs=True)
    kept = set()
    for _ in range(4):
        spec = random_spec(generator)
        if generator.random() < 0.5:
            simulation.run(spec, slots=2, kill_after=generator.randint(1, 60))
        outcome = simulation.run(spec, slots=2).outcome
        assert kept <= on_disk(tmp_path)
        if spec["checkpoints.keep"] != "all":
            assert len({trial_id for trial_id, _ in on_disk(tmp_path) - kept}) <= spec["checkpoints.keep"]
        kept = on_disk(tmp_path)

    winner = outcome.ranking.best
    had_weights = (winner.trial.id, winner.report.weights) in kept
    surplus = SurplusWeights(outcome)
    WeightsBeyondKeep(outcome, Tracking(), store_only=True).carry_out()
    freed = kept - on_disk(tmp_path)
    assert freed == {(trial.record.id, name) for trial in surplus.trials for name in trial.checkpoints}
    if spec["checkpoints.keep"] != "all":
        assert len({trial_id for trial_id, _ in on_disk(tmp_path)}) <= max(spec["checkpoints.keep"], 1)
    if had_weights and spec["checkpoints.save"] != "last":
        assert (winner.trial.id, winner.report.weights) not in freed


def test_new_weights_stay_only_if_they_are_among_the_best_of_the_whole_ranking(tmp_path):
    simulation = Simulation(tmp_path, lambda params, *_: params["x"], steps=1, logs=True)
    simulation.run({"space": {"params.x": [2, 6, 7]}, "checkpoints.keep": "all"})
    results = simulation.run({"space": {"params.x": [2, 6, 7, 3, 4, 1]}, "checkpoints.keep": 2})
    assert [trial["score"] for trial in results.trials if trial["checkpoint"]] == [1, 2, 6, 7]


def test_kept_weights_outlive_a_trial_that_starts_again_from_nothing(tmp_path):
    simulation = Simulation(tmp_path, lambda params, step, _: params["x"] / step, steps=4, logs=True)
    spec = {"space": {"params.x": [1, 2]}, "checkpoints.keep": "all"}
    pruned = simulation.run(spec | {"scheduler": "asha"}).trials[1]
    assert pruned["state"] == "pruned"

    simulation.resumable = False
    simulation.run({"space": {"params.x": [1, 3]}, "scheduler": "asha", "checkpoints.keep": "all"})
    kept = on_disk(tmp_path)
    outcome = simulation.run({"space": {"params.x": [1, 2, 3]}, "checkpoints.keep": "all"}).outcome
    restarted = outcome.ranking.order[2].trial
    assert (restarted.state, len(restarted.set_aside)) == ("completed", 1) and kept < on_disk(tmp_path)

    WeightsBeyondKeep(outcome, Tracking(), store_only=True).carry_out()
    assert sorted(name.partition(".")[0] for _, name in on_disk(tmp_path)) == ["step-4"] * 3


@pytest.mark.parametrize(
    "keys",
    [
        {"checkpoints.keep": 40},
        {"checkpoints.keep": "all", "scheduler": "pbt"},
        {"checkpoints.keep": 2, "scheduler": "pbt"},
        {"checkpoints.keep": 40, "seeds": 2},
    ],
    ids=str,
)
def test_the_work_for_each_event_is_bounded_and_the_end_is_exact(tmp_path, monkeypatch, keys):
    looks = []
    events = []
    monkeypatch.setattr(retention, "TRIALS_PER_EVENT", 2)
    has_ended, rank = retention._has_ended, retention.rank
    monkeypatch.setattr(retention, "_has_ended", lambda trial: looks.append(trial) or has_ended(trial))
    monkeypatch.setattr(retention, "rank", lambda trials, *rest: looks.extend(trials) or rank(trials, *rest))
    simulation = Simulation(tmp_path, curve, steps=3, check=events.append)
    results = simulation.run({"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 60, **keys}, slots=3)
    assert len(looks) < 10 * len(events)
    keep = len(results.trials) if keys["checkpoints.keep"] == "all" else keys["checkpoints.keep"]
    holders = [len(scored.trial.checkpoints) for scored in results.outcome.ranking.order]
    assert holders == [1] * keep + [0] * (len(holders) - keep)
