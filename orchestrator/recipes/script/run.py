"""Follows a script on each rank. The ranks go round by round, and rank 0's output drives them all."""

import contextlib
import functools
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.core.errors import NoObjective, TrialError
from orchestrator.core.messages import ProfileUpdate
from orchestrator.core.records import Attribution
from orchestrator.recipes.capture import tracked
from orchestrator.recipes.script import launching
from orchestrator.recipes.script.checkpoints import CheckpointFolder, weights_in
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.events import Events
from orchestrator.recipes.script.metrics import MetricReader
from orchestrator.recipes.script.process import Process
from orchestrator.recipes.script.timeline import QUIET, Timeline
from orchestrator.trial.ranks import HEARTBEAT
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial

TICK, SHORT_TICK = 0.1, 0.02  # the second while a report waits for its weights
# How long a copy waits for a folder that keeps changing, for a file that stays open, and for one being written.
WAIT_FOR_QUIET, WAIT_FOR_OPEN, WAIT_FOR_WRITING = 1.0, 5.0, 300.0
RUNNING, ENDED, FAILED = range(3)
EMPTY, UNCHANGED, CHANGED = range(3)


def run(config: Config, trial: Trial) -> None:
    trial.context.reporter.heartbeats_show_life = False
    trial.context.saver.recipe_describes_forks = True
    folder = CheckpointFolder(trial, launching.may_save(config, trial))
    folder.restore(lambda: _exchange(trial))
    readings = MetricReader(config, trial, folder.was_read)
    meets = trial.rank == 0 and (trial.world_size > 1 or config.torchrun)
    port = _exchange(trial, launching.free_port() if meets else 0)[0][0]
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(folder.stop_watching)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sweep-script-")))
            stack.callback(trial.context.inputs.reads.close)
            running = stack.enter_context(contextlib.ExitStack())  # it ends after the events, for which it may wait
            events = Events(scratch, trial.context.judging.objectives, readings.trust.sources)
            stack.callback(events.close)
            running.callback((process := launching.start(config, trial, folder, scratch, events, port)).close)
            ScriptMonitor(config, trial, process, events, readings, folder).follow()
    except TrialStopped:
        folder.clear()  # what is worth keeping has been copied
        raise
    if trial.rank == 0 and not readings.elsewhere:  # the originals are the trial's own
        folder.drop_spares()


def _exchange(trial: Trial, *numbers: int) -> list[list[int]]:
    """Each rank's numbers, once all have come here."""
    return trial.context.ranks.agree(HEARTBEAT, numbers)


class ScriptMonitor:
    def __init__(
        self,
        config: Config,
        trial: Trial,
        process: Process,
        events: Events,
        readings: MetricReader,
        folder: CheckpointFolder,
    ) -> None:
        self.trial, self.process, self.events, self.readings, self.folder = trial, process, events, readings, folder
        self.curve, self.state, self.step = readings.curve, RUNNING, trial.context.resume.step
        self._needs_weights = bool(config.resume)  # its arguments would fail on a folder of logs
        self._started, self._frozen_for = time.monotonic(), 0.0
        self._looked = self._listened = 0.0
        self.timeline = Timeline(0.0, folder.is_known, trial.context.options.program_profile.get("lag"))
        self._listing, self._timed = folder.listing(), self.curve.waiting[-1] if self.curve.waiting else None
        self._exact: dict[str, int | None] = {}
        self._logs = 0  # before the latest report
        if trial.rank > 0:
            self.curve.waiting.clear()

    def now(self) -> float:
        """The script's own time."""
        return time.monotonic() - self._started - self._frozen_for

    def follow(self) -> None:
        try:
            self._follow()
        finally:
            if steps := self.timeline.steps(finished=self.state == ENDED) | self._exact:
                self.trial.context.tell(Attribution(self.trial.id, steps))
            lag = self.timeline.lag or (0.0 if self.state == ENDED else None)
            if lag is not None and lag > self.trial.context.options.program_profile.get("lag", -1):
                self.trial.context.tell(ProfileUpdate({"lag": lag}))

    def _follow(self) -> None:
        busy = False
        while True:
            if not self._is_due():
                self.read(0 if busy else SHORT_TICK if self.curve.waiting else TICK)
            files = weights_in(self._listing) if self._needs_weights else self._listing
            files = {} if self.folder.are_spares(files) else files
            saved = EMPTY if not files else UNCHANGED if self._listing == self.folder.copied else CHANGED
            rows = _exchange(self.trial, self.state, saved, self._is_due() + 2 * bool(self.curve.waiting))
            states, saved, busy = [row[0] for row in rows], max(row[1] for row in rows), bool(rows[0][2] % 2)
            if busy:
                self._act(saved, set(states) == {ENDED})
            elif FAILED in states and not rows[0][2]:
                raise self.failure(states.index(FAILED), saved == CHANGED)
            elif RUNNING in states:
                due = False if rows[0][2] else None  # a report's save may be under way
                self.trial.heartbeat(self.step, self.save if saved == CHANGED else None, due=due)
            else:
                return self.require_report()

    def _is_due(self) -> bool:
        """Whether rank 0 has something for all ranks to do."""
        waiting = self.curve.waiting
        if self.curve.retraction is not None or len(waiting) > 1:
            return True
        if not waiting or self.state != RUNNING or self.readings.settled:
            return bool(waiting)
        return not self.readings.settling and (not self.timeline.reports or self.timeline.is_ripe(self.now()))

    def _act(self, saved: int, ended: bool) -> None:
        order: dict[str, Any] = {}
        if self.curve.retraction is not None:
            order, self.curve.retraction = {"restarted": self.curve.retraction}, None
        elif self.trial.rank == 0:
            evaluation = self.curve.waiting.popleft()
            self._logs = evaluation.logs
            settled = (not self.curve.waiting and self.readings.settled) or {}
            last = evaluation.unsure or (not self.curve.waiting and (ended or settled.get("last", False)))
            order = {"step": evaluation.step, "last": last, "saved": settled.get("saved")}
            order["inside"] = bool(order["saved"] and self.folder.holds([order["saved"]]))
            order["spares"] = not saved and self.folder.are_spares(self._listing)
            self.folder.drop_superseded()
        if "restarted" in (order := self.trial.context.ranks.share(order)[0]):
            self.step, self._exact = 0, {}
            return self.trial.context.retract(order["restarted"])
        self.step, metrics = order["step"], evaluation.metrics if self.trial.rank == 0 else {}
        save = functools.partial(self.save, ripe=True, exact=order["inside"]) if saved else None
        in_shards = order["inside"] and self.trial.world_size > 1  # other nodes may have parts
        export = functools.partial(self.export, order["saved"]) if order["saved"] and not in_shards else None
        if order["spares"] and not export:
            export = functools.partial(self.save, ripe=True)
        due = None if saved == CHANGED else False
        self.trial.report(metrics, self.step, save, export=export, due=due, last=order["last"])
        self._release()
        return None

    def _release(self) -> None:
        if not (self.readings.settled and self.curve.waiting):
            self.readings.settled = None
            self.events.release()

    def read(self, patience: float, release: bool = True) -> None:
        if self.state != RUNNING:
            return time.sleep(patience if self.trial.world_size > 1 else 0)
        deaf = self.now() - self._listened  # a line may have waited for so long
        lines = self.process.read(patience, self.events.bell)
        events = self.events.read()
        if any(event["kind"] == "settled" for event in events):  # it waits, so all that it printed before is here
            lines += self.process.read(0)
        self._listened = self.now()
        self._look()
        if self.process.status is not None:
            self.state = FAILED if self.process.status else ENDED
        if self.trial.rank == 0:
            for event in events:
                self.readings.told(event)
            for line, from_errors in lines:
                self.readings.printed(line, from_errors)
            if self.state == ENDED:
                self.readings.finish(time.monotonic() - self._started)
            self._time_reports(self._listened - deaf)
        if events and release:
            self._release()
        return None

    def _look(self) -> None:
        before, self._listing, since, now = self._listing, self.folder.listing(), self._looked, self.now()
        changed = weights_in(dict(self._listing.items() - before.items()))
        for _, modified in sorted(changed.values(), key=lambda stamp: stamp[1]):
            self.timeline.changed(
                min(max(now - (time.time() - modified / 1e9), since), now)
            )  # a disk's clock may differ
        self._looked = now

    def _time_reports(self, earliest: float) -> None:
        waiting = list(self.curve.waiting)
        known = next((at + 1 for at, item in enumerate(waiting) if item is self._timed), 0)
        for evaluation in waiting[known:]:
            if self.timeline.reports and evaluation.first:
                self.timeline.forget_reports()
            self.timeline.printed(evaluation.step, earliest, self._listened)
            self._timed = evaluation
        if self.curve.reported and not self.curve.is_continuing:
            self.folder.stop_watching()

    def read_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.state == RUNNING and (left := until - time.monotonic()) > 0:
            self.read(left, release=not self.readings.settled)

    def export(self, path: str, target: Path) -> None:
        """What a training loop has just saved. It waits meanwhile."""
        if self.trial.rank == 0:
            self._exact[str(self.trial.context.saver.writing)] = tracked.copy_weights(
                self.trial, path, target, self.step
            )
            self.readings.wrote(path)

    def save(self, target: Path, ripe: bool = False, exact: bool = False) -> None:
        """The script cannot be asked to save, so its folder is copied at a moment when it is not writing there."""
        started = time.monotonic()
        while True:
            before = self._listing
            self.read_for(0 if ripe else QUIET)
            with self.process.frozen() as files:
                frozen = time.monotonic()
                self.read(0, release=False) if self.state == RUNNING else self._look()
                changing, waited = self._listing != before and not ripe, time.monotonic() - started
                if self.folder.holds(files) and not exact:
                    ready = waited > (WAIT_FOR_WRITING if changing or ripe else WAIT_FOR_OPEN)
                else:
                    ready = not changing or waited > WAIT_FOR_QUIET
                if done := all(row[0] for row in _exchange(self.trial, ready)):
                    self._copy(target, exact)
                self._frozen_for += time.monotonic() - frozen
                self._listened = self._looked = self.now()
            if done:
                return self.events.release() if not self.readings.settled else None
            ripe = False

    def _copy(self, target: Path, exact: bool) -> None:
        self.folder.copy(target)
        self.timeline.copied(name := str(self.trial.context.saver.writing))
        self._exact |= {name: self.step} if exact else {}
        self.trial.context.saver.reader_state = self.trial.context.ranks.share(
            self.curve.bookmark() if self.trial.rank == 0 else {}
        )[0]
        if self.trial.context.fork_plan.at:
            self._describe(name, target)

    def _describe(self, name: str, target: Path) -> None:
        """The script may have run past the fork, so other trials start only from a copy that is known not to have."""
        trial, for_others = self.trial, self.trial.context.forks.serving is not None
        trial.context.saver.snapshot_outputs(target, without=(self.folder.path, self.folder.spares))
        certain = for_others and trial.rank == 0 and not self.curve.waiting and self.curve.retraction is None
        if certain and name not in self._exact:
            of_this_step = self.timeline.steps(finished=self.state == ENDED)[name] == self.step
            certain = self.timeline.is_behind() and (of_this_step or self.curve.tells_repeats)
        point = trial.context.forks.point(name, self.step, at_report=True, has_files=True)
        trial.context.tell(replace(point, open=certain, logs=self._logs if for_others else point.logs))

    def failure(self, rank: int, unsaved: bool) -> TrialError:
        """Every rank raises the same error, so that the group stays warm."""
        if unsaved:  # for the retry
            self.trial.heartbeat(self.step, self.save, due=True)
        cause = self.trial.context.ranks.share(self.process.failure() if self.trial.rank == rank else "")[rank]
        return TrialError(f"The script{f' of rank {rank}' * (self.trial.world_size > 1)} {cause}")

    def require_report(self) -> None:
        lacking = self.trial.rank == 0 and not self.curve.reported
        if message := self.trial.context.ranks.share(
            self.readings.missing() + self.process.last_lines() if lacking else ""
        )[0]:
            raise NoObjective(message)
