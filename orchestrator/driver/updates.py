"""The driver's side of `sweep update`. All that can refuse an edit happens before anything changes."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.chains.chain import Stage
from orchestrator.core.errors import SpecError, StoreError, SweepError
from orchestrator.core.formatting import format_count
from orchestrator.core.records import Pin, RunEnd
from orchestrator.core.redaction import Redactor
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.preparation import Preparation
from orchestrator.driver.resume import RunRecorder
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.staleness import Staleness
from orchestrator.search import stored_trials
from orchestrator.search.planner import Planner
from orchestrator.search.samplers.base import MakeSampler
from orchestrator.search.warm_start.sources import Earlier
from orchestrator.spec import edits
from orchestrator.spec.sweep import Spec
from orchestrator.store.journal import Journal
from orchestrator.store.requests import UPDATE, Requests

log = logging.getLogger(__name__)
REPLY_PATIENCE = 10.0  # seconds


@dataclass
class Update:
    """A request that has been read. Without a stage, it is refused."""

    name: str
    refusal: str = ""
    stage: Stage | None = None
    make_sampler: Any = None
    earlier: list[Earlier] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)


class Updates:
    def __init__(self, stage: Stage, journal: Journal, sampler_maker: Callable[[Spec], MakeSampler]) -> None:
        self._stage, self._journal, self._sampler_maker = stage, journal, sampler_maker
        self._requests = Requests(journal.store, journal.claim.epoch)
        self._seen: set[str] = set()
        self._replies: list[threading.Thread] = []
        self.pending = False  # one is being read, and the next builds on it
        self.listeners: list[Callable[[Planner], object]] = []

    def is_next(self, name: str) -> bool:
        """If so, it must be read and then taken."""
        if self.pending or not name.startswith(UPDATE) or name in self._seen:
            return False
        self._seen.add(name)
        self.pending = True
        return True

    def read(self, name: str) -> Update:
        """Off the loop, since it builds every cell and may wait for the store or the hub."""
        running = self._stage.spec
        try:
            if (edit := self._requests.content(name)) is None:
                return Update(name)  # it has been withdrawn
            stage = self._stage.edited(edits.applied(self._stage.document, edit))
            if (spec := stage.spec).blockers:
                raise SpecError(spec.blockers)
            spec.secrets.update(running.secrets)
            spec.warnings += (earlier := EarlierSweeps(spec)).warnings
            make_sampler = self._sampler_maker(spec)
            pins = Preparation(self._journal).pin([x.first for x in spec.cells], strict=True).pins
        except Exception as error:
            log.debug("An update could not be read.", exc_info=not isinstance(error, SweepError))
            return Update(name, str(error) if isinstance(error, SweepError) else repr(error))
        return Update(name, "", stage, make_sampler, earlier.sweeps, pins)

    def take(self, update: Update, coordinator: Coordinator, check_fit: Callable[[Spec], None]) -> bool:
        """On the loop. True if the coordinator has a new planner."""
        self.pending = False
        if not update.stage:
            return self._refuse(update, update.refusal) if update.refusal else False
        spec, journal = update.stage.spec, self._journal
        if coordinator.halted:
            return self._refuse(update, f"{spec.settings.name} is ending. `sweep run` takes the edit too.")
        if not (changes := edits.changes(coordinator.spec.document, spec.document)):
            self._reply(update, {"changes": [], "warnings": [], "text": "The running sweep has this spec already."})
            return False
        try:
            check_fit(spec)
            stored = stored_trials.stored_configurations(spec, journal.history)
            recorder = RunRecorder(spec, journal, [x.id for x, _ in stored_trials.members(stored, journal.history)])
            planner = Planner(spec, journal.history, recorder.emit, update.make_sampler, update.earlier)
        except SweepError as error:
            return self._refuse(update, str(error))
        journal.emit(RunEnd("stopped", time.time(), 0.0, 0.0))  # the command's last one counts the slots' time
        recorder.begin()
        for pin in (x for x in update.pins if x.name not in journal.history.pins):
            journal.emit(pin)
        self._stage.become(update.stage)
        for listener in self.listeners:
            listener(planner)
        planner.restore(stored, Staleness(spec.settings.recipe, spec.settings.objective, journal.store.output).reasons)
        paused = coordinator.replan(planner)
        kept, outside = len(coordinator.attempts) - paused, len(journal.history.trials) - len(planner.trials)
        text = f"{spec.settings.name} now has {format_count(spec.total, 'trial')}, with {kept:,} running on and "
        text += f"{paused:,} pausing." + f" The ranking leaves out {format_count(outside, 'stored trial')}." * bool(
            outside
        )
        retried = sum(trial.record.state == "failed" for trial in planner.ready)
        text += f" {format_count(retried, 'failed trial')} will be tried again, as in any run." * bool(retried)
        log.info("\n  ".join([f"Updated: {text}", *changes]))
        self._reply(update, {"changes": changes, "warnings": list(map(str, spec.warnings)), "text": text})
        return True

    def _refuse(self, update: Update, why: str) -> bool:
        log.warning(f"An update was refused, and the sweep goes on as it was:\n{why}")
        self._reply(update, {"refusal": why})
        return False

    def _reply(self, update: Update, answer: dict[str, Any]) -> None:
        def write() -> None:
            with contextlib.suppress(StoreError):
                self._requests.reply(update.name, Redactor(self._stage.spec.secrets)(answer))

        self._replies.append(thread := threading.Thread(target=write, name="reply", daemon=True))
        thread.start()

    def close(self) -> None:
        """Before the claim is released, after which nobody waits for an answer."""
        for thread in self._replies:
            thread.join(REPLY_PATIENCE)
