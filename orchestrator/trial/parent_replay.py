"""Starts a branch by repeating to the driver all that its parent had said, as if it had trained those steps itself.

A branch is a trial that starts from a checkpoint of another trial, its parent. That checkpoint is the fork point.
"""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import StoreDamaged, TrialError
from orchestrator.core.messages import Action, Reported, Saving
from orchestrator.core.metric_names import PROGRESS
from orchestrator.core.records import Attribution, Checkpoint, Log, Report
from orchestrator.core.scoring.objective import has_finite_values
from orchestrator.store.sweeps import OUTPUT_SNAPSHOT, checkpoint_name
from orchestrator.store.workspace import Workspace
from orchestrator.trial.channel import Channel
from orchestrator.trial.forks import Forks

if TYPE_CHECKING:
    import pyarrow

# The driver may be writing or merging the parent's metrics files, so reading them is tried several times.
READ_TRIES = 5
SECONDS_BETWEEN_TRIES = 1.0


class _LogKey(NamedTuple):
    """The columns that all rows of one log have in common."""

    attempt: int
    record: int
    step: int
    time_ms: int


class ParentReplay:
    """Replays the parent's history up to the fork point, on rank 0 of a branch."""

    def __init__(self, assignment: Assignment, workspace: Workspace, channel: Channel, forks: Forks) -> None:
        resume = assignment.resume
        assert resume.parent and resume.checkpoint and resume.checkpoint.fork
        self.fork_point = resume.checkpoint
        self._fork = resume.checkpoint.fork
        self._parent = resume.parent.donor
        self._schedule_length = resume.parent.length
        self._assignment = assignment
        self._workspace = workspace
        self._store = workspace.store
        self._channel = channel
        self._forks = forks

    def replay_parent_reports(self, workers: int) -> Action:
        """Send the parent's reports and logs in their order, and return what the scheduler has decided on the way.

        A stop ends the replay at once. A pause is returned only at the end, since replaying the rest needs no training.
        `workers` is the number of the trial's ranks.
        """
        action = Action.CONTINUE
        reports_made = 0
        streams: list[Iterable[Log | Report]] = [self._logs(self._metrics_tables()), self._parent.reports]
        for record in heapq.merge(*streams, key=lambda record: record.number):
            if isinstance(record, Log):
                self._forks.logs += 1
                self._channel.tell(record)
                continue
            reports_made += 1
            verdict = self._replay_report(record, reports_made, workers)
            if verdict == Action.STOP:
                return verdict
            if verdict == Action.PAUSE:
                action = verdict
        return action

    def _replay_report(self, original: Report, number: int, workers: int) -> Action:
        """Send one of the parent's reports as the branch's own, and return the driver's action.

        `number` is the report's place among the branch's reports, counted from 1. The parent's weights for this report
        are copied if they are intact and the driver wants them.
        """
        weights = self._parent.checkpoints.get(original.weights or "")
        if weights and self._store.checkpoint_damage(weights):
            weights = None
        name_of_step = checkpoint_name(original.step, self._assignment.start_count, 0, self._assignment.refresh_count)
        weights_name = f"{name_of_step}-{number}-weights"
        report = Report(
            id=self._assignment.id,
            step=original.step,
            progress=original.step / self._schedule_length if self._schedule_length else original.progress,
            metrics=original.metrics,
            time=time.time(),
            saves=original.saves,
            weights=weights_name if weights else None,
            unsaved=original.unsaved,
        )
        judging = self._assignment.judging
        needs_answer = weights or judging.every_report or not has_finite_values(report.metrics, judging.objectives)
        if not needs_answer:
            self._channel.tell(Reported(report=report, inherited=True))
            return Action.CONTINUE
        answer = self._channel.ask(Reported(report=report, waits=True, inherited=True))
        if weights and answer.save_weights:
            self._copy_weights(weights, weights_name, number, workers)
        return answer.action

    def _copy_weights(self, original: Checkpoint, name: str, reports: int, workers: int) -> None:
        """Copy a checkpoint of the parent to the branch under a new name, without the parent's own outputs."""
        self._channel.tell(Saving())
        folder = self._store.checkpoint(original.id, original.name)
        all_sizes = self._store.files.list(folder)
        sizes = {inner: size for inner, size in all_sizes.items() if not inner.startswith(f"{OUTPUT_SNAPSHOT}/")}
        self._workspace.copy_checkpoint(name, {inner: f"{folder}/{inner}" for inner in sizes})
        if original.name in self._parent.attributions:
            step = self._parent.attributions[original.name]
            self._channel.tell(Attribution(id=self._assignment.id, steps={name: step}))
        copy = replace(
            original,
            id=self._assignment.id,
            name=name,
            reports=reports,
            resumable=False,
            fork=None,
            files=len(sizes) or original.files,
            size=sum(sizes.values()),
        )
        for _ in range(workers):  # the driver waits for a part from each rank
            self._channel.tell(copy)

    def _metrics_tables(self) -> list["pyarrow.Table"]:
        """Return the parent's logged metrics.

        If some are gone this raises TrialError, and the driver has the branch trained from the start.
        """
        expected_logs = Counter(self._fork["logs"])  # how many of each of the parent's attempts lead to the fork point
        if not any(expected_logs.values()):
            return []
        tables = self._read_tables()
        found_logs: Counter[str] = Counter()
        for table in tables:
            logs = table.group_by(["attempt", "record"]).aggregate([]).to_pydict()
            for attempt, record_number in zip(logs["attempt"], logs["record"], strict=True):
                if record_number <= self._fork["record"]:
                    found_logs[str(attempt)] += 1
        if expected_logs - found_logs:
            raise TrialError("Some of the parent trial's logged metrics are gone.")
        return tables

    def _read_tables(self) -> list["pyarrow.Table"]:
        """Read the parent's metrics files. If one is missing, look in the ledger for the file that has replaced it."""
        parent = self._parent
        tries_left = READ_TRIES
        while True:
            try:
                return list(self._store.metrics.tables(parent))
            except StoreDamaged as error:
                tries_left -= 1
                if not tries_left:
                    raise TrialError(f"{error.what}.") from error
            time.sleep(SECONDS_BETWEEN_TRIES)
            latest = self._store.reader().read().trials.get(parent.id)
            if latest and self.fork_point.name in latest.checkpoints:
                parent = latest

    def _logs(self, tables: list["pyarrow.Table"]) -> Iterator[Log]:
        """Yield the parent's logs that lead to the fork point, as the branch's own.

        The fork point says how many logs of each of the parent's attempts count. An attempt's further logs come after
        the fork point, or after the checkpoint from which the next attempt resumed.
        """
        seen_by_attempt: Counter[int] = Counter()
        for key, rows in itertools.groupby(_rows(tables), key=lambda row: row[0]):
            seen_by_attempt[key.attempt] += 1
            if seen_by_attempt[key.attempt] > self._fork["logs"].get(str(key.attempt), 0):
                continue
            metrics = {name: value for _, name, value in rows}
            if self._schedule_length and PROGRESS in metrics:  # the branch's schedule may have another length
                metrics[PROGRESS] = key.step / self._schedule_length
            log = Log(id=self._assignment.id, step=key.step, metrics=metrics, time=key.time_ms / 1000)
            log.number = key.record
            yield log


def _rows(tables: list["pyarrow.Table"]) -> Iterator[tuple[_LogKey, str, float]]:
    """Yield each logged value with its metric's name and the log that it belongs to."""
    for table in tables:
        for batch in table.to_batches(10_000):
            key_columns = [batch["attempt"], batch["record"], batch["step"], batch["time"].cast("int64")]
            keys = map(_LogKey, *(column.to_pylist() for column in key_columns))
            yield from zip(keys, batch["metric"].to_pylist(), batch["value"].to_pylist(), strict=True)
