"""Defines what the planner asks of a scheduler. The base class is `scheduler: none`, which lets every trial finish."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Note, Report
from orchestrator.core.trial_record import ENDED
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import SLACK, Candidate
from orchestrator.search.outlook import Outlook
from orchestrator.search.run_length import MAX_RUNS_FITTED, CompletedRun, RunLengths, positive_numbers
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.schedulers.prospects import outlook_of
from orchestrator.search.schedulers.trial_sample import Sample
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.spec import methods
from orchestrator.spec.space import Cell, Point


@dataclass(frozen=True)
class Decision:
    """What a free slot should do: continue `trial`, or start a new trial if that is None."""

    trial: Candidate | None = None
    donor: Checkpoint | None = None  # another trial's checkpoint, to continue from under the first valid point
    points: tuple[Point, ...] = ()  # to try first, in order
    values: dict[str, Any] | None = None  # by dotted key, to continue from `donor` under, in place of a point
    note: dict[str, Any] | None = None  # to store with the trial, and to give back to `add` after a restart


class SearchProgress(NamedTuple):
    """The size of one scheduler's search and how far it has come, for an estimate of the rest."""

    size: float  # the number of trials that compete
    first_report: float  # the progress at which a trial first reports
    end: float  # the progress of a whole run
    started: float  # the number of trials that have started
    spent: float  # the compute that those have had, in whole runs


class Scheduler:
    """Judges the trials of one scope, and says what a free slot should do.

    A scope is the set of cells whose trials compete with each other: a single cell, or all cells of the sweep.

    Attributes:
        size: How many trials will compete, or at most may if the search is open-ended.
        open_ended: Whether the planner stops the search by its `outlook`, and not at `size` trials.
        end: The progress of a whole run. If the recipe does not know it, the furthest that a trial has completed at.
        run_lengths: How the params set a run's length. It is None if the recipe knows that, or no trial is pruned.
        first_report: The progress at which trials first report, once one has.
        unsaved_notes: Notes for the ledger. The planner stores them before it acts on a decision.
        closing: Whether the search is over for now: `limits.patience` has run out, or all its cells have stopped.
    """

    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        self.options = options
        self.seed = seed
        self.size = size
        self.cells = cells
        self.pauses = options.kind.pauses
        self.end = end
        self.recipe_knows_end = end is not None
        self.first_report: float | None = None
        self.run_lengths = RunLengths(cells) if options.kind.prunes and not self.recipe_knows_end else None
        self.trials: list[Candidate] = []
        self._first_completed: list[Candidate] = []  # the earliest to join of those that have completed
        self.unsaved_notes: list[Note] = []
        self.closing = False
        self.open_ended = False

    @classmethod
    def expected_runs(cls, options: methods.Scheduler, search: SearchProgress) -> float:
        """Return the compute that a search under this scheduler has still to spend, in whole runs."""
        return search.size - search.spent

    def join(self, budget: Budget, share: float, warm_start: WarmStartSources) -> None:
        """Take the sweep's budget, this scheduler's fraction of it, and the warm start, before any trial is added."""

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        """Add a trial. After a restart, its curve and its stored notes must lead to the same decisions as before."""
        self.trials.append(trial)
        self.observe(trial)

    def observe(self, trial: Candidate) -> None:
        """Take in the trial's curve. This is called after each of its reports, and after each change of its state."""
        trial.refresh()
        if self.first_report is None:
            self.first_report = _first_progress(trial)
        if trial.record.state == "completed" and not self.recipe_knows_end:
            self.end = max(self.end or 0, trial.reached)
            self._learn_run_length(trial)

    def _learn_run_length(self, trial: Candidate) -> None:
        """Take in the length of a completed trial. If that changes the law, every trial's progress changes with it."""
        if not trial.reached or trial in self._first_completed:
            return
        completed = sorted([*self._first_completed, trial], key=lambda trial: (trial.spec.place, trial.spec.id))
        self._first_completed = completed[:MAX_RUNS_FITTED]
        if not self.run_lengths:
            return
        runs = [
            CompletedRun(numbers=positive_numbers(run.spec.cell, run.spec.point), length=run.record.progress)
            for run in self._first_completed
            if run.record.progress > 0
        ]
        if self.run_lengths.fit(runs):
            self.end = None
            self.reconsider()

    @property
    def mean_end(self) -> float | None:
        """The progress at which a run ends on average, which is less than `end` if some runs stop early."""
        ends = [trial.reached for trial in self._first_completed if trial.record.state == "completed"]
        return statistics.fmean(ends) if ends else self.end

    def reconsider(self) -> None:
        """Observe all trials anew after a trial's reports have been retracted, since those may have set the rungs."""
        self.first_report = None
        for trial in self.trials:
            trial.refresh()
        # The first trial that is observed sets `first_report`, so the one that reported earliest in its run goes first.
        for trial in sorted(self.trials, key=lambda trial: _first_progress(trial) or math.inf):
            self.observe(trial)

    def is_at_end(self, trial: Candidate) -> bool:
        """Tell whether the trial has made its last report, where nothing is saved by stopping it."""
        return self.end is not None and trial.reached >= self.end * SLACK

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Return whether the trial continues, pauses or stops. The report is on its curve, but not in its record."""
        return Action.CONTINUE

    def rules_out(self, trial: Candidate) -> bool:
        """Tell whether a queued trial's stored reports are enough to prune it, so that it need not start again."""
        return False

    def outlook(self, cell: Cell) -> Outlook:
        """Return what the search of one of the scope's cells has spent, and what it may still gain."""
        trials = [trial for trial in self.trials if trial.spec.cell is cell]
        end = self.mean_end
        spent_runs = 0.0
        for trial in trials:
            share_of_run = min(trial.reached / end, 1) if end and trial.record.state == "pruned" else 1
            spent_runs += share_of_run * trial.relative_cost
        board = Leaderboard(Sample(trials=trials, weights={}), self.end or math.inf, rungs=[])
        return outlook_of(board, cell, spent_runs)

    def goes_first(self) -> bool:
        """Tell whether free slots go to this scheduler for now, and not to all scopes in turn."""
        return False

    def has_ended(self, trial: Candidate) -> bool:
        """Tell whether the trial has come far enough to count against `limits.patience`."""
        return trial.record.state in ENDED and not trial.active

    def is_worth_saving(self, trial: Candidate, seconds: float, pause: float) -> bool:
        """Tell whether a trial that is about to pause should write a checkpoint.

        Args:
            seconds: The training time that is lost without one.
            pause: The seconds that writing one takes.
        """
        return True

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """Return what a free slot should do, or None to leave it free until something changes.

        `open_cell` is the cell that a new trial would be in, or None if no new trial may start.
        """
        return Decision() if open_cell else None

    def go_on(self, trial: Candidate) -> Decision:
        """Return how a paused trial continues, when it has already been chosen, as by the budget."""
        return Decision(trial=trial)

    def resumable(self) -> Iterable[Candidate]:
        """Return the paused trials that `pick` would continue if slots were free, so that groups can be started."""
        return []

    def give_up(self) -> list[Candidate]:
        """Return the paused trials that are no longer worth their disk space, for the planner to prune."""
        return []

    def held(self, trial: Candidate) -> set[str]:
        """Return the names of the trial's checkpoints that other trials may still start from."""
        return set()


def _first_progress(trial: Candidate) -> float | None:
    """Return the progress that the trial gave in its first report after it began to train, if it has made one."""
    return next((progress * trial.relative_length for progress in trial.progress if progress > 0), None)
