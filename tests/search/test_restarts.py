"""A function's curve is that of one whole run, whether it resumes, starts again or goes on from its own files."""

import textwrap

import pytest

from orchestrator.core.messages import Reported
from orchestrator.core.records import Checkpoint
from tests.support.piped import run_sweep

EPOCHS = 9
FUNCTION = """
    import os, random
    from pathlib import Path

    def main(params, trial):
        habit, labels, first = params["habit"], params["labels"], 1
        if habit == "baseline":
            trial.report({"loss": 9}, step=0)
        if habit == "forgets":
            print(trial.checkpoint)
        if habit in ("resumes", "baseline") and trial.checkpoint:
            first = int((trial.checkpoint / "epoch").read_text()) + 1
        if habit == "own files" and (trial.folder / "epoch").exists():
            first = int((trial.folder / "epoch").read_text()) + 1
        for epoch in range(first, 10):
            if trial.rank == 0:
                with open(os.environ["TRAINED"], "a") as trained:
                    print(trial.id, epoch, file=trained)
            metrics = {"loss": (params["x"] - 0.5) ** 2 + 1 / epoch, "at": epoch, "x": params["x"]}
            if habit == "logs":
                metrics["loss"] += random.SystemRandom().random() / 1e6
            if labels == "counter":
                metrics["epoch"] = epoch
            if habit in ("own files", "logs"):  # what it writes stands for the epoch before
                with open(trial.folder / "epoch", "w") as own:
                    own.write(str(epoch - 1))
            save = (lambda folder: (folder / "epoch").write_text(str(epoch))) if params["saves"] else None
            if epoch == params["dies"] and not Path(os.environ["TRAINED"] + ".died").exists() and trial.rank == 0:
                Path(os.environ["TRAINED"] + ".died").touch()
                os._exit(1)
            trial.report(metrics, step=epoch if labels == "steps" else None, save=save, due=epoch == 2)
"""
SEARCH = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 4, "search.sampler": "random"}


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Run the function, and give the results with all the epochs that have been trained so far."""
    (tmp_path / "train.py").write_text(textwrap.dedent(FUNCTION))
    monkeypatch.setenv("TRAINED", str(tmp_path / "trained"))

    def run(habit, labels, keys=None, *, saves=True, dies=0, **options):
        params = {"x": 0.25, "habit": habit, "labels": labels, "saves": saves, "dies": dies}
        base = {"recipe": "function", "function": f"{tmp_path}/train.py:main", "objective": {"minimize": "loss"}}
        results = run_sweep(tmp_path, {**base, "params": params, **(keys or {})}, **options)
        return results, (tmp_path / "trained").read_text().splitlines()

    return run


def assert_true_curves(results):
    for record in results.outcome.records:
        curve = [(report.step, report.metrics["at"]) for report in record.reports if report.step]
        length = EPOCHS if record.state == "completed" else len(curve)
        assert record.state in ("completed", "pruned")
        assert curve == [(epoch, epoch) for epoch in range(1, length + 1)]


def assert_own_values_trained(results):
    for record in results.outcome.records:
        assert record.state == "completed" and not record.changes
        assert {report.metrics["x"] for report in record.reports} == {record.params["params.x"]}
    assert any("pbt cannot change the values" in warning for warning in results.warnings)


@pytest.mark.parametrize("scheduler", ["auto", "pbt"])
@pytest.mark.parametrize(("habit", "labels"), [("ignores", "none"), ("ignores", "steps"), ("own files", "none")])
def test_a_function_that_never_asks_for_its_checkpoint_is_never_paused(sweep, scheduler, habit, labels):
    results, trained = sweep(habit, labels, SEARCH | {"scheduler": scheduler})
    assert_true_curves(results)
    assert len(trained) == len(set(trained))
    assert all(record.starts == 1 and record.saves for record in results.outcome.records)
    assert results.trials[0]["checkpoint"]
    if scheduler == "pbt":
        assert_own_values_trained(results)


@pytest.mark.parametrize("labels", ["steps", "counter"])
def test_pbt_ends_on_a_function_that_asks_and_yet_starts_again(sweep, labels):
    results, _ = sweep("forgets", labels, SEARCH | {"scheduler": "pbt"})
    assert_true_curves(results)
    assert_own_values_trained(results)


def test_a_later_run_does_not_pause_a_function_that_has_started_again(sweep):
    before, _ = sweep("forgets", "steps", SEARCH, dies=3)
    assert any(record.retractions for record in before.outcome.records)
    known = {record.id for record in before.outcome.records}
    results, _ = sweep("forgets", "steps", SEARCH | {"scheduler": "auto", "search.trials": 8}, dies=3)
    assert_true_curves(results)
    added = [record for record in results.outcome.records if record.id not in known]
    assert len(added) == 4 and all(record.starts == 1 and not record.retractions for record in added)


def test_a_baseline_before_the_checkpoint_is_read_is_reported_once(sweep):
    results, trained = sweep("baseline", "steps", SEARCH | {"scheduler": "pbt"})
    assert_true_curves(results)
    assert len(trained) == 4 * EPOCHS and any(record.changes for record in results.outcome.records)
    assert all([report.step for report in record.reports].count(0) == 1 for record in results.outcome.records)


@pytest.mark.parametrize("labels", ["none", "steps", "counter"])
@pytest.mark.parametrize("habit", ["ignores", "logs", "resumes", "own files"])
def test_after_a_lost_worker(sweep, habit, labels):
    results, trained = sweep(habit, labels, dies=6)
    assert_true_curves(results)
    assert not results.warnings
    assert len(trained) == (6 + EPOCHS if habit in ("ignores", "logs") else 10)


@pytest.mark.parametrize("labels", ["none", "steps"])
def test_a_function_without_a_save_goes_on_from_its_own_files(sweep, labels):
    results, trained = sweep("own files", labels, {"scheduler": "asha"}, saves=False, dies=6)
    assert_true_curves(results)
    assert len(trained) == 10 and not results.warnings


@pytest.mark.parametrize("habit", ["logs", "forgets"])
def test_all_ranks_start_again(sweep, habit):
    kills = iter([True])

    def at_the_fifth_report(message):
        return isinstance(message, Reported) and message.report.step == 5 and next(kills, False)

    results, _ = sweep(habit, "steps", {"resources.workers": 2}, cpus=2, kills=at_the_fifth_report)
    assert_true_curves(results)
    (record,) = results.outcome.records
    assert record.retractions == 1 and results.trials[0]["checkpoint"]


def test_what_cannot_be_resumed_from_is_stored_as_weights(sweep):
    saved = []
    sweep("ignores", "none", kills=lambda message: isinstance(message, Checkpoint) and saved.append(message))
    assert saved and not any(checkpoint.resumable for checkpoint in saved)
