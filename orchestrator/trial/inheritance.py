"""Starts a branch: it tells the driver all that its donor had said by the fork, as if it had trained those steps."""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.core.errors import Damaged, TrialError
from orchestrator.core.messages import Action, Assignment, Reported, Saving
from orchestrator.core.records import Attribution, Checkpoint, Log, Report
from orchestrator.store.sweeps import BELONGINGS, checkpoint_name
from orchestrator.store.workspace import Workspace
from orchestrator.trial.forks import Forks
from orchestrator.trial.link import AttemptLink
from orchestrator.trial.metrics import are_finite

TRIES, PAUSE = 5, 1.0  # the driver may be writing or merging the donor's files of logs


class Heir:
    def __init__(self, assignment: Assignment, workspace: Workspace, link: AttemptLink, forks: Forks) -> None:
        assert assignment.inheritance and assignment.saved and assignment.saved.fork
        self.assignment, self.workspace, self.link, self.forks = assignment, workspace, link, forks
        self.donor, self.length = assignment.inheritance.donor, assignment.inheritance.length
        self.store, self.point, self.log_counts = workspace.store, assignment.saved, assignment.saved.fork["logs"]
        self.last = assignment.saved.fork["record"]

    def retell(self, workers: int) -> Action:
        """By rank 0. A scheduler judges each report. A pause takes effect at the fork, since the way there is free."""
        action, made = Action.CONTINUE, 0
        streams: list[Iterable[Log | Report]] = [self._logs(self._tables()), self.donor.reports]
        for item in heapq.merge(*streams, key=lambda x: x.number):
            if isinstance(item, Log):
                self.forks.logs += 1
                self.link.tell(item)
            elif (action := self._report(item, made := made + 1, workers) or action) is Action.STOP:
                return action
        return action

    def _report(self, theirs: Report, number: int, workers: int) -> Action:
        own, weights = self.assignment.id, self.donor.checkpoints.get(theirs.weights or "")
        weights = weights if weights and not self.store.lacks(weights) else None
        name = f"{checkpoint_name(theirs.step, self.assignment.start, 0)}-{number}-weights" if weights else None
        progress = theirs.step / self.length if self.length else theirs.progress
        report = Report(own, theirs.step, progress, theirs.metrics, time.time(), theirs.saves, name)
        if are_finite(report.metrics, self.assignment.objectives) and not (weights or self.assignment.judged):
            self.link.tell(Reported(report, inherited=True))
            return Action.CONTINUE
        answer = self.link.ask(Reported(report, waits=True, inherited=True))
        if weights and name and answer.save_weights:
            self._copy_weights(weights, replace(weights, name=name, reports=number, id=own), workers)
        return answer.action

    def _copy_weights(self, theirs: Checkpoint, own: Checkpoint, workers: int) -> None:
        self.link.tell(Saving())
        folder = self.store.checkpoint(theirs.id, theirs.name)
        sizes = {x: size for x, size in self.store.files.list(folder).items() if not x.startswith(f"{BELONGINGS}/")}
        self.workspace.take_over(own.name, {inner: f"{folder}/{inner}" for inner in sizes})
        if theirs.name in self.donor.attributions:
            self.link.tell(Attribution(own.id, {own.name: self.donor.attributions[theirs.name]}))
        own = replace(own, resumable=False, fork=None, files=len(sizes) or theirs.files, size=sum(sizes.values()))
        for _ in range(workers):  # the driver counts on a part from each
            self.link.tell(own)

    def _tables(self) -> list[Any]:
        """An error here has the trial trained from the start."""
        donor, tables = self.donor, list[Any]()
        for left in reversed(range(TRIES if any(self.log_counts.values()) else 0)):
            try:
                tables = list(self.store.metrics.tables(donor))
                break
            except Damaged as error:
                if not left:
                    raise TrialError(f"{error.what}.") from error
                time.sleep(PAUSE)
                stored = self.store.reader().read().trials.get(donor.id)
                donor = stored if stored and self.point.name in stored.checkpoints else donor
        found: Counter[str] = Counter()
        for table in tables:
            records = table.group_by(["attempt", "record"]).aggregate([]).to_pydict()
            found.update(str(x) for x, at in zip(records["attempt"], records["record"], strict=True) if at <= self.last)
        if Counter(self.log_counts) - found:
            raise TrialError("Some of its logged metrics are gone.")
        return tables

    def _logs(self, tables: list[Any]) -> Iterator[Log]:
        """Of each attempt, those before the checkpoint that the next one went on from."""
        seen: Counter[int] = Counter()
        for (attempt, number, step, at), rows in itertools.groupby(_rows(tables), key=lambda row: row[:4]):
            seen[attempt] += 1
            if seen[attempt] <= self.log_counts.get(str(attempt), 0):
                log = Log(step, dict(row[4:] for row in rows), at / 1000, self.assignment.id)
                if self.length and "train/progress" in log.metrics:
                    log.metrics["train/progress"] = step / self.length
                log.number = number
                yield log


def _rows(tables: list[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in (batch for table in tables for batch in table.to_batches(10_000)):
        numbers = batch["attempt"], batch["record"], batch["step"], batch["time"].cast("int64")
        yield from zip(*(x.to_pylist() for x in (*numbers, batch["metric"], batch["value"])), strict=True)
