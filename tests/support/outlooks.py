"""Gives every scheduler an outlook that a test can work out by hand."""

from orchestrator.search.outlook import Outlook
from orchestrator.search.schedulers.auto import Auto
from orchestrator.search.schedulers.base import Scheduler


def halve_gain_with_each_run(monkeypatch, steps, noise=0.0):
    """The expected gain is 1 at first, and halves with each whole run of `steps` steps. The leader's loss is 10."""

    def outlook(scheduler, cell):
        trials = [trial for trial in scheduler.trials if trial.spec.cell is cell]
        spent_runs = sum(steps if trial.active else trial.reached for trial in trials) / steps
        trained_runs = sum(trial.reached for trial in trials) // steps
        return Outlook(spent_runs=spent_runs, best_loss=10.0, expected_gain=0.5**trained_runs, noise=noise)

    monkeypatch.setattr(Scheduler, "outlook", outlook)
    monkeypatch.setattr(Auto, "outlook", outlook)
