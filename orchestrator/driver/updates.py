"""Applies `sweep update` to a running sweep. All that can refuse an edit happens before anything changes."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from orchestrator.chains.proxy_ladder import hand_results_up
from orchestrator.chains.stage import Stage
from orchestrator.core.errors import SpecError, StoreError, SweepError
from orchestrator.core.formatting import format_count
from orchestrator.core.records import RunEnd
from orchestrator.core.redaction import Redactor
from orchestrator.driver import stale_trials
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.events import EditedSpec, Update
from orchestrator.driver.preparation import Preparation
from orchestrator.driver.resume import RunRecorder
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.evaluation_reuse import EvaluationReview
from orchestrator.outcomes.reruns import trials_to_rerun
from orchestrator.outcomes.staleness import Staleness
from orchestrator.search import stored_trials
from orchestrator.search.planner import Planner
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.spec import edits
from orchestrator.spec.methods import OPEN_ENDED
from orchestrator.spec.sweep import Spec
from orchestrator.store.journal import Journal
from orchestrator.store.requests import UPDATE, Requests

log = logging.getLogger(__name__)
REPLY_TIMEOUT = 10.0  # seconds


class Updates:
    """Takes the update requests of one run, one at a time: each is claimed, read off the loop, and then applied.

    Attributes:
        pending: A request is being read. The next must wait, since it builds on that one.
        listeners: These are called with each new planner.
    """

    def __init__(
        self,
        stage: Stage,
        journal: Journal,
        sampler_maker: Callable[[Spec], MakeSampler],
        on_stale: OnStale = OnStale.RERUN,
    ) -> None:
        self.pending = False
        self.listeners: list[Callable[[Planner], object]] = []
        self._stage = stage
        self._journal = journal
        self._sampler_maker = sampler_maker
        self._on_stale = on_stale
        self._requests = Requests(journal.store, journal.claim.epoch)
        self._claimed: set[str] = set()
        self._reply_threads: list[threading.Thread] = []

    def claim(self, name: str) -> bool:
        """Take on a request if it is a new update and none is pending. If so, the caller must read and apply it."""
        if self.pending or not name.startswith(UPDATE) or name in self._claimed:
            return False
        self._claimed.add(name)
        self.pending = True
        return True

    def read(self, name: str) -> Update:
        """Read and check a request. Call this off the loop, as it builds every cell and waits for the store and hub."""
        try:
            return Update(name=name, edit=self._read_edit(name))
        except Exception as error:
            is_expected = isinstance(error, SweepError)
            log.debug("An update could not be read.", exc_info=not is_expected)
            return Update(name=name, refusal=str(error) if is_expected else repr(error))

    def _read_edit(self, name: str) -> EditedSpec | None:
        """Return the spec that a request asks for, or None if it has been withdrawn. Raises if the spec cannot run."""
        running_spec = self._stage.spec
        content = self._requests.content(name)
        if content is None:
            return None
        if running_spec.ladder.own_rung:
            raise SpecError("The sweep is still on its proxy. Wait for the full size, or stop it and run it again.")
        stage = self._stage.edited(edits.applied(self._stage.document, content))
        spec = stage.spec
        if spec.blockers:
            raise SpecError(spec.blockers)
        hand_results_up(stage)
        spec.secrets.update(running_spec.secrets)
        earlier = EarlierSweeps(spec)
        spec.warnings += earlier.warnings
        make_sampler = self._sampler_maker(spec)
        prepared = Preparation(self._journal).pin([planned.first for planned in spec.cells], strict=True)
        return EditedSpec(stage=stage, make_sampler=make_sampler, earlier=earlier.sweeps, pins=prepared.pins)

    def apply(self, update: Update, coordinator: Coordinator, check_fit: Callable[[Spec], None]) -> bool:
        """Apply or refuse a request that has been read, and reply to it. Return whether the planner was replaced.

        `check_fit` raises SpecError if the cluster could never run the edited spec's trials.
        """
        self.pending = False
        edit = update.edit
        if not edit:
            if update.refusal:
                self._refuse(update, update.refusal)
            return False
        spec = edit.stage.spec
        history = self._journal.history
        if coordinator.halted:
            self._refuse(update, f"{spec.settings.name} is ending. `sweep run` takes the edit too.")
            return False
        changes = edits.changes(coordinator.spec.document, spec.document)
        if not changes:
            self._reply(update, {"changes": [], "warnings": [], "text": "The running sweep has this spec already."})
            return False
        try:
            check_fit(spec)
            configurations = stored_trials.stored_configurations(spec, history)
            members = stored_trials.members(configurations, history)
            staleness = Staleness.of(spec, self._journal.store, history)
            newcomers = [member for member in members if member.record.id not in coordinator.planner.trials]
            stale = staleness.among(newcomers) if self._on_stale is OnStale.RERUN else {}
            to_rerun = trials_to_rerun(spec, [record for record, _ in newcomers], stale)
            if to_rerun:
                stale_trials.require_rerun_is_possible(spec, self._journal, to_rerun)
            recorder = RunRecorder(spec, self._journal, [record.id for record, _ in members])
            planner = Planner(spec, history, recorder.emit, edit.make_sampler, edit.earlier)
        except SweepError as error:
            self._refuse(update, str(error))
            return False

        if to_rerun:
            stale_trials.rerun(self._journal, to_rerun, stale, len(members))
        self._begin_new_run(edit, recorder, planner)
        review = EvaluationReview(spec, history, staleness)
        stale_trials.review_evaluations(review, members, OnStale.LEAVE, self._journal.emit)
        planner.restore(configurations, staleness.as_donor(spec, members))
        pausing = coordinator.replan(planner)
        text = _describe_effect(planner, running_on=len(coordinator.attempts) - pausing, pausing=pausing)
        log.info("\n  ".join([f"Updated: {text}", *changes]))
        self._reply(update, {"changes": changes, "warnings": [str(problem) for problem in spec.warnings], "text": text})
        return True

    def _begin_new_run(self, edit: EditedSpec, recorder: RunRecorder, planner: Planner) -> None:
        """End the ledger's present run and begin one under the edited spec, and tell all who follow the spec."""
        journal = self._journal
        # The times are 0 here, since the RunEnd at the end of the command counts them for all its runs.
        journal.emit(RunEnd(state="stopped", time=time.time(), slot_seconds=0.0, trial_seconds=0.0))
        recorder.begin()
        for pin in edit.pins:
            if pin.name not in journal.history.pins:
                journal.emit(pin)
        self._stage.become(edit.stage)
        for listener in self.listeners:
            listener(planner)

    def _refuse(self, update: Update, reason: str) -> None:
        log.warning(f"An update was refused, and the sweep goes on as it was:\n{reason}")
        self._reply(update, {"refusal": reason})

    def _reply(self, update: Update, answer: dict[str, object]) -> None:
        """Write the answer to the store, without secrets, on another thread."""

        def write() -> None:
            redact = Redactor(self._stage.spec.secrets)
            with contextlib.suppress(StoreError):
                self._requests.reply(update.name, redact(answer))

        thread = threading.Thread(target=write, name="reply", daemon=True)
        self._reply_threads.append(thread)
        thread.start()

    def close(self) -> None:
        """Wait until the replies are written. Call this before the claim is released, after which nobody reads them."""
        for thread in self._reply_threads:
            thread.join(REPLY_TIMEOUT)


def _describe_effect(planner: Planner, running_on: int, pausing: int) -> str:
    """Return what an applied update means for the sweep's trials."""
    spec = planner.spec
    size = f"searches {OPEN_ENDED}" if spec.open_ended else f"has {format_count(spec.total, 'trial')}"
    text = f"{spec.settings.name} now {size}, with {running_on:,} running on and {pausing:,} pausing."
    left_out = len(planner.history.trials) - len(planner.trials)
    if left_out:
        text += f" The ranking leaves out {format_count(left_out, 'stored trial')}."
    retried = sum(trial.record.state == "failed" for trial in planner.ready)
    if retried:
        text += f" {format_count(retried, 'failed trial')} will be tried again, as in any run."
    return text
