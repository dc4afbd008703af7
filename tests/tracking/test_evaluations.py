"""A trial's run shows its fold and the evaluations of its weights, and the sweep's run shows its description."""

import contextlib
import math

import pytest

from orchestrator.core.records import Evaluated, EvaluationSetAside
from orchestrator.search.evaluation_schedule import new_result
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import Target
from tests.support.simulation import Simulation
from tests.tracking.test_follower import mirror, runs_of


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")


def test_evaluations_that_are_added_replaced_or_set_aside_reach_the_run(tmp_path, target):
    results = Simulation(tmp_path, lambda params, step, state: 1 / step, steps=3).run({})
    weights = results.trials[0]["checkpoint"].rpartition("/")[2]

    def evaluated(name, metrics, **fields):
        result = new_result(name, None, weights) | {"metrics": metrics, **fields}
        return Evaluated(id=results.best, result=result)

    def run_after(*records):
        with contextlib.closing(Journal(SweepStore(str(tmp_path), "sim"))) as journal:
            for record in records:
                journal.emit(record)
            journal.flush()
        mirror(tmp_path, target)
        (run,) = runs_of(target.uri, tmp_path.name)[2]
        return run

    run_id = run_after().info.run_id
    test = evaluated("test", {"test/loss": 0.5}, sample="20 rows")
    run = run_after(test, evaluated("bench", {"bench/a": 9.0, "bench/b": 2.0}))
    assert run.data.metrics.items() >= {"test/loss": 0.5, "bench/a": 9, "bench/b": 2}.items()
    assert run.data.tags["sweep.evaluation.test"] == "completed on 20 rows"

    metrics = run_after(evaluated("bench", {"bench/a": 3.0})).data.metrics
    assert metrics["bench/a"] == 3 and math.isnan(metrics["bench/b"])
    run = run_after(evaluated("bench", {}, error="It broke."))
    assert math.isnan(run.data.metrics["bench/a"]) and run.data.tags["sweep.evaluation.bench"] == "failed: It broke."
    run = run_after(EvaluationSetAside(id=results.best, name="test"))
    assert math.isnan(run.data.metrics["test/loss"]) and run.data.tags["sweep.evaluation.test"] == "outdated"

    run = run_after(test)
    assert (run.info.run_id, run.data.metrics["test/loss"]) == (run_id, 0.5)
    history = runs_of(target.uri, tmp_path.name)[0].get_metric_history(run_id, "test/loss")
    assert sorted(point.step for point in history) == [3, 4, 5]


def test_folds_are_params_and_the_description_follows_the_spec(tmp_path, target):
    simulation = Simulation(tmp_path, lambda params, step, state: params["part"], steps=1)
    spec = {"folds": 2, "params": {"part": "${fold}"}}
    for description in ("Two **folds**.", "Reworded.", None):
        simulation.run(spec | ({"description": description} if description else {}))
        mirror(tmp_path, target)
        _, (parent,), runs = runs_of(target.uri, tmp_path.name)
        assert parent.data.tags["mlflow.note.content"] == (description or "")
    shown = sorted((run.data.params["fold"], run.info.run_name.split()[0]) for run in runs)
    assert shown == [("0", "fold=0"), ("1", "fold=1")]
