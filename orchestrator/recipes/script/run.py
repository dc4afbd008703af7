"""Follows a script on each rank. The ranks go round by round, and rank 0's output drives them all."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import IO

from orchestrator.core.config import nearest
from orchestrator.core.errors import TrialError
from orchestrator.recipes.script import launching
from orchestrator.recipes.script.checkpoints import CheckpointFolder
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.metrics import MetricReader
from orchestrator.recipes.script.process import Process
from orchestrator.trial import Trial, TrialStopped
from orchestrator.trial.ranks import HEARTBEAT

TICK = 0.1
QUIET = 0.2  # a checkpoint folder that stays the same for this long is taken to be whole
# How long a copy waits for a folder that keeps changing, for a file that stays open, and for one being written.
WAIT_FOR_QUIET, WAIT_FOR_OPEN, WAIT_FOR_WRITING = 1.0, 5.0, 300.0
RUNNING, ENDED, FAILED = range(3)
EMPTY, UNCHANGED, CHANGED = range(3)
NO_REPORT = -1


def run(config: Config, trial: Trial) -> None:
    folder = CheckpointFolder(trial)
    unreported = folder.restore(lambda: _exchange(trial))
    readings = MetricReader(trial, config.wandb, unreported if trial.rank == 0 else [])
    meets = trial.rank == 0 and (trial.world_size > 1 or config.torchrun)
    port = _exchange(trial, launching.free_port() if meets else 0)[0][0]
    try:
        with (
            tempfile.TemporaryDirectory(prefix="sweep-script-") as scratch,
            open(Path(scratch, launching.WANDB_LOG), "x+b") as logged,
            contextlib.closing(trial.inputs.reads),
            contextlib.closing(launching.start(config, trial, folder.path, Path(scratch), port)) as process,
        ):
            ScriptMonitor(trial, process, logged, readings, folder).follow()
    except TrialStopped:
        folder.clear()  # what is worth keeping has been copied
        raise


def _exchange(trial: Trial, *numbers: int) -> list[list[int]]:
    """Each rank's numbers, once all have come here."""
    return trial.ranks.agree(HEARTBEAT, numbers)


class ScriptMonitor:
    def __init__(
        self, trial: Trial, process: Process, logged: IO[bytes], readings: MetricReader, folder: CheckpointFolder
    ) -> None:
        self.trial, self.process, self.logged, self.readings, self.folder = trial, process, logged, readings, folder
        self.started, self.state, self.step = time.monotonic(), RUNNING, trial.assignment.step
        self._partial_line = b""

    def follow(self) -> None:
        waiting, next_step = self.readings.waiting, NO_REPORT
        while True:
            if not waiting:
                reported = self.readings.reported
                self.read(TICK if next_step == NO_REPORT else 0)
                if waiting and not reported:  # a script that prints and then saves has not shown yet that it saves
                    self.read_for(QUIET)
            listing = self.folder.listing()
            saved = EMPTY if not listing else UNCHANGED if listing == self.folder.copied else CHANGED
            rows = _exchange(self.trial, self.state, saved, waiting[0][0] if waiting else NO_REPORT)
            states, saved, next_step = [row[0] for row in rows], max(row[1] for row in rows), rows[0][2]
            if next_step != NO_REPORT:
                self.step, metrics = waiting.popleft() if waiting else (next_step, {})
                save, due = self.save if saved else None, None if saved == CHANGED else False
                self.trial.report(metrics, self.step, save, due=due, last=self.is_last(states))
            elif FAILED in states:
                raise self.failure(states.index(FAILED), saved == CHANGED)
            elif RUNNING in states:
                self.trial.heartbeat(self.step, self.save if saved == CHANGED else None)
            else:
                return self.require_report()

    def is_last(self, states: list[int]) -> bool:
        return set(states) == {ENDED} and not self.readings.waiting

    def read(self, patience: float) -> None:
        if self.state != RUNNING:
            return time.sleep(patience if self.trial.world_size > 1 else 0)
        lines = self.process.read(patience)
        if self.trial.rank == 0:
            *events, self._partial_line = (self._partial_line + self.logged.read()).split(b"\n")
            for event in events:
                self.readings.logged(event.decode())
            for line, from_errors in lines:
                self.readings.printed(line, from_errors)
        if self.process.status is not None:
            self.state = FAILED if self.process.status else ENDED
        if self.state == ENDED and self.trial.rank == 0:
            self.readings.finish(time.monotonic() - self.started)

    def read_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.state == RUNNING and (left := until - time.monotonic()) > 0:
            self.read(left)

    def save(self, target: Path) -> None:
        """The script cannot be asked to save, so its folder is copied at a moment when it is not writing there."""
        started = time.monotonic()
        while True:
            before = self.folder.listing()
            self.read_for(QUIET)
            with self.process.frozen() as files:
                changing, waited = self.folder.listing() != before, time.monotonic() - started
                if self.folder.holds(files):
                    ready = waited > (WAIT_FOR_WRITING if changing else WAIT_FOR_OPEN)
                else:
                    ready = not changing or waited > WAIT_FOR_QUIET
                if all(row[0] for row in _exchange(self.trial, ready)):
                    self.read(0)
                    self.folder.copy(target, list(self.readings.waiting))
                    _exchange(self.trial)
                    return

    def failure(self, rank: int, unsaved: bool) -> TrialError:
        """Every rank raises the same error, so that the group stays warm."""
        if unsaved:  # for the retry
            self.trial.heartbeat(self.step, self.save, due=True)
        cause = self.trial.ranks.share(self.process.failure() if self.trial.rank == rank else "")[rank]
        return TrialError(f"The script{f' of rank {rank}' * (self.trial.world_size > 1)} {cause}")

    def require_report(self) -> None:
        message, seen = "", self.readings.seen
        if self.trial.rank == 0 and not self.readings.reported:
            objectives = self.readings.objectives
            metric = next((name for name in objectives if name not in seen), objectives[0])
            message = f"The script did not report its objective, {metric}. "
            if seen:
                message += f"It reported: {', '.join(sorted(seen)[:50])}.{nearest(metric, seen)} "
            message += f"Print a line such as `{metric}=0.3`. {self.process.last_lines()}"
        if message := self.trial.ranks.share(message)[0]:
            raise TrialError(message)
