"""Evaluations under failures and kills, and beside the sweep's other features."""

import itertools

import pytest

from orchestrator.api.results_object import Results
from orchestrator.core.evaluation import Measurements
from orchestrator.core.messages import Action, AttemptEnded, Failed, Reported
from orchestrator.core.records import Checkpoint, Report
from orchestrator.driver import loop
from orchestrator.reporting import listing
from tests.support.evaluated import EVALUATE, TRAINING
from tests.support.piped import run_chain
from tests.support.scripted import PATIENCE, driving

BY_ACCURACY = {"objective": {"maximize": "bench/accuracy"}}


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_failure_is_shown_without_secrets_and_tried_again_by_the_next_run(sweep, folder, monkeypatch):
    source = """
        import os

        def score(weights, params):
            if not os.path.exists("mended"):
                raise ConnectionError("the judge has refused " + os.environ["JUDGE_TOKEN"])
            return {"accuracy": 1}
    """
    monkeypatch.setenv("JUDGE_TOKEN", "made-up-token-1")
    folder.write("bench.py", source)
    keys = TRAINING | EVALUATE | {"name": "s", "tracking": False, "checkpoints.keep": 0}
    failed, _ = run_chain(folder.folder, keys)
    assert failed.status == 1 and "ConnectionError: the judge has refused" in str(Results(failed.results).warnings)
    assert b"made-up" not in stored_bytes(folder.folder / "runs")
    assert [row["state"] for row in listing.sweeps(str(folder.folder / "runs"))] == ["failed"]
    folder.write("mended", "")
    mended, _ = run_chain(folder.folder, keys)
    winner = mended.results.find("best")
    assert mended.status == 0 and winner.evaluations["bench"]["metrics"] == {"bench/accuracy": 1}
    assert len(folder.lines("calls")) == 3


def test_an_objective_runs_on_every_trial_and_a_killed_worker_costs_it_one_retry(sweep):
    count = itertools.count()
    keys = BY_ACCURACY | {"checkpoints.keep": 1}
    sweep.run(keys, kills=lambda message: isinstance(message, Measurements) and next(count) == 1)
    assert sweep.calls == ["train 1", "bench 1", "train 2", "bench 2", "bench 2", "train 3", "bench 3"]
    assert [trial["score"] for trial in sweep.results.trials] == [0.3, 0.2, 0.1] and sweep.with_weights == [3]


def test_folds_and_their_evaluations_survive_a_driver_that_is_killed_again_and_again(sweep, folder, monkeypatch):
    keys = BY_ACCURACY | {"folds": 2, "params": {"x": 0, "fold": "{trial.fold}"}, "space": {"params.x": [1, 2]}}
    kills = 0
    while not sweep.run(keys | {"checkpoints.keep": 1}, records=14 + kills):
        kills += 1
    assert kills >= 2 and sweep.winner == 2
    assert sorted(trial["score"] for trial in sweep.results.trials) == [0.1, 0.1, 0.2, 0.2]
    assert sweep.with_weights == [2]


def test_trials_that_share_steps_are_each_judged_by_their_own_weights(sweep, folder):
    source = """
        def main(params, trial):
            value = int((trial.checkpoint / "weights.txt").read_text()) if trial.checkpoint else 0
            for step in (2,) if trial.checkpoint else (1, 2):
                value += 1 if step == 1 else params["x"] + trial.fold
                with open("calls", "a") as calls:
                    print("step", step, file=calls)
                trial.report({"loss": value}, step, lambda folder: (folder / "weights.txt").write_text(str(value)))
    """
    folder.write("train.py", source)
    results = sweep.run(BY_ACCURACY | {"branch": {"params.x": 1}, "folds": 2, "space": {"params.x": [1, 3]}})
    assert sweep.calls.count("step 1") == 2
    assert sorted(trial["score"] for trial in results.trials) == [0.2, 0.3, 0.4, 0.5]


def test_a_chain_takes_the_winner_that_an_evaluation_has_chosen(sweep, folder):
    first = TRAINING | EVALUATE | BY_ACCURACY | {"tracking": False}
    second = TRAINING | EVALUATE | {"name": "second", "tracking": False, "needs": {"first": first}}
    second |= {"space": None, "params": {"x": "${best:first,params.x}"}}
    outcome, groups = run_chain(folder.folder, second)
    assert (outcome.status, groups, folder.lines("calls")[6:]) == (0, 1, ["train 3", "bench 3"])
    assert run_chain(folder.folder, second)[1] == 0


def test_a_chain_stops_where_a_failed_evaluation_leaves_the_winner_in_doubt(sweep, folder):
    folder.write("bench.py", "def score(weights, params): return {'accuracy': 1 / (3 - params['x'])}")
    first = TRAINING | EVALUATE | BY_ACCURACY | {"tracking": False}
    second = TRAINING | {"name": "second", "tracking": False, "needs": {"first": first}}
    outcome, _ = run_chain(folder.folder, second | {"space": None, "params": {"x": "${best:first,params.x}"}})
    assert (outcome.status, folder.lines("calls")) == (1, ["train 1", "train 2", "train 3"])
    assert "evaluate.bench has failed" in outcome.failure


def test_the_weights_and_the_log_may_be_on_s3(sweep, folder, s3):
    folder.write("bench.sh", 'echo "accuracy=$(cat $1/weights.txt)"')
    evaluate = EVALUATE["evaluate"] | {"shell": {"command": "sh bench.sh {weights}"}}
    sweep.run({"store": s3, "evaluate": evaluate, "space": {"params.x": [3]}})
    assert sweep.metrics(3)["bench/accuracy"] == 0.3 and sweep.metrics(3, "shell") == {"shell/accuracy": 3}
    store = sweep.results.outcome.store
    assert [store.files.read(name) for name in store.log_files(sweep.results.best, 0, "shell")] == [b"accuracy=3\n"]


def complete_with_weights(cluster, job, loss):
    report = Report(job.id, 1, 1, {"loss": loss}, 0, weights="step-1.1.1", saves=True)
    cluster.post(job, Reported(report), Checkpoint("step-1.1.1", 1, 1, True, job.id), AttemptEnded())


def measure(cluster, job, accuracy):
    cluster.post(job, Measurements(metrics={"accuracy": accuracy}), AttemptEnded())


@pytest.mark.parametrize("objective", [{"minimize": "loss"}, {"maximize": "bench/accuracy"}])
def test_an_update_keeps_an_evaluation_that_is_still_wanted_and_stops_an_edited_one(
    sweep, folder, monkeypatch, objective
):
    monkeypatch.setattr(loop, "POLL_EVERY", 0.02)

    def evaluate(word, **others):
        return {"bench": {"command": ["true", "{weights}", word]}, **others}

    with driving(folder.folder / "runs", objective=objective, evaluate=evaluate("old")) as cluster:
        complete_with_weights(cluster, cluster.take(), loss=1)
        old = cluster.take()
        cluster.update(description="An edit that leaves the evaluation alone.")
        assert cluster.notices.empty() and cluster.assigned.empty()
        cluster.update(evaluate=evaluate("new"))
        assert cluster.notices.get(timeout=PATIENCE) == (old.attempt_id, Action.PAUSE)
        cluster.update(evaluate=evaluate("new"), description="Another one.")
        measure(cluster, old, accuracy=0.1)
        new = cluster.take()
        assert new.task.config["command"][-1] == "new"
        measure(cluster, new, accuracy=0.9)
        assert cluster.states() == ["completed"] and cluster.assigned.empty()
        assert cluster.driver.journal.history.trials[new.id].evaluations["bench"]["metrics"] == {"bench/accuracy": 0.9}


def test_a_sweep_gives_up_on_an_evaluation_that_always_fails_although_another_works(folder):
    evaluate = {name: {"command": ["true", "{weights}"]} for name in ("bench", "speed")}
    objective = {"maximize": "bench/accuracy", "constraints": {"speed/accuracy": {"min": 0}}}
    keys = {"objective": objective, "evaluate": evaluate, "space": {"params.x": [1, 2, 3]}, "limits.failures": 2}
    with driving(folder.folder / "runs", nodes=[{"CPU": 1}], **keys) as cluster:
        complete_with_weights(cluster, cluster.take(), loss=1)
        cluster.post(cluster.take(), Failed("no such task"), AttemptEnded())
        measure(cluster, cluster.take(), accuracy=1)
        complete_with_weights(cluster, cluster.take(), loss=1)
        cluster.post(cluster.take(), Failed("no such task"), AttemptEnded())
        assert cluster.states().count("completed") == 2
        assert "the evaluation bench has failed 2 times in a row" in cluster.driver.coordinator.failure


def test_a_sweep_gives_up_early_if_no_trial_saves_weights_to_evaluate(folder):
    keys = {"evaluate": {"bench": {"command": ["true", "{weights}"]}}, "space": {"params.x": [1, 2, 3]}}
    with driving(folder.folder / "runs", nodes=[{"CPU": 1}], limits={"failures": 2}, **keys) as cluster:
        cluster.complete(cluster.take(), loss=1)
        cluster.complete(cluster.take(), loss=2)
        assert cluster.states().count("completed") == 2
        assert "none has saved weights for `evaluate`" in cluster.driver.coordinator.failure


def test_the_drivers_own_secrets_are_kept_out_of_an_evaluations_error(folder, monkeypatch):
    monkeypatch.setenv("DRIVER_TOKEN", "made-up-token-2")
    with driving(folder.folder / "runs", evaluate={"bench": {"command": ["true", "{weights}"]}}) as cluster:
        complete_with_weights(cluster, cluster.take(), loss=1)
        cluster.post(cluster.take(), Failed("Ray has refused made-up-token-2"), AttemptEnded())
        cluster.states()
        cluster.driver.journal.flush()  # as a run does after its loop
    stored = stored_bytes(folder.folder / "runs")
    assert b"Ray has refused" in stored and b"made-up" not in stored
