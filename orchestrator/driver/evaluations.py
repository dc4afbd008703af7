"""Follows the attempts that evaluate a trial's stored weights, and records what they find.

An evaluation leaves one record, at its end. So one that is interrupted, or whose driver is killed, simply runs again.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.core import messages
from orchestrator.core.assignment import Assignment, AttemptOptions, Resume
from orchestrator.core.evaluation import Measurements
from orchestrator.core.messages import Action, Answer, AttemptEnded, Failed, Message
from orchestrator.core.reads import Read
from orchestrator.core.records import Evaluated, Evaluation, Warned
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.assignments import FileTransfer, build_assignment, pulse_interval
from orchestrator.driver.read_intake import used_record
from orchestrator.driver.trial_warnings import TrialWarnings
from orchestrator.search.attempt import Attempt
from orchestrator.search.evaluation_results import measured_result, new_result
from orchestrator.spec.settings import Limits
from orchestrator.spec.sweep import Spec
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)


@dataclass
class _Findings:
    """What a running evaluation has sent so far."""

    measurements: Measurements | None = None
    reads: list[Read] = field(default_factory=list)


class EvaluationKeeper:
    """Begins evaluations for the coordinator, takes in their messages, and decides how each has ended."""

    def __init__(self, journal: Journal, warnings: TrialWarnings) -> None:
        self._journal = journal
        self._warnings = warnings
        self._findings: dict[str, _Findings] = {}  # by the attempt's uid
        self._retries_used: Counter[tuple[str, str]] = Counter()  # by the trial's id and the evaluation's name
        self._failures_in_a_row: Counter[str] = Counter()  # by the evaluation's name

    def begin(self, attempt: Attempt, spec: Spec, files: FileTransfer) -> Assignment:
        """Follow an evaluation that starts, and return what its workers are told."""
        assert attempt.source
        self._findings[attempt.uid] = _Findings()
        record = attempt.trial.record
        return build_assignment(
            attempt.spec,
            spec,
            trial_id=attempt.id,
            attempt_id=attempt.uid,
            store=self._journal.store,
            pins=self._journal.history.pins,
            judge_every_report=False,
            resume=Resume(source=attempt.source, checkpoint=record.checkpoints.get(attempt.source[1])),
            options=AttemptOptions(
                max_micro_batch_size=min(record.micro_batches.values(), default=0),
                pulse_every=pulse_interval(spec.settings),
            ),
            files=files,
            evaluation=attempt.evaluation,
        )

    def handle(self, attempt: Attempt, message: Message) -> Answer | None:
        """Take in any message but the last. Return the answer if the worker waits for one."""
        findings = self._findings[attempt.uid]
        match message:
            case Measurements():
                findings.measurements = message
            case messages.ReadsSeen():
                findings.reads += message.reads
            case Failed() if attempt.error is None:
                attempt.error = message
            case messages.RunWarning() | Warned():
                self._warnings.warn_once(message.text)
            case messages.SyncRequest() | messages.Reported(waits=True):
                return Answer(action=Action.CONTINUE)
        return None

    def forget(self, attempt: Attempt) -> None:
        """Drop what an evaluation has found that the spec no longer asks for."""
        del self._findings[attempt.uid]

    def end(self, attempt: Attempt, message: AttemptEnded, max_retries: int) -> bool:
        """Record the result of an evaluation that has left its slot. Return False if it must run again instead."""
        assert attempt.evaluation
        findings = self._findings.pop(attempt.uid)
        name = attempt.evaluation.name
        error = attempt.error
        has_succeeded = findings.measurements is not None and not error and not message.lost
        if not has_succeeded and (attempt.ending or (error and (error.halts or error.leftover))):
            return False
        is_transient = message.lost or (error and error.void)
        if is_transient and self._retries_used[attempt.id, name] < max_retries:
            self._retries_used[attempt.id, name] += 1
            log.warning(f"The evaluation {name} of trial {attempt.id} was interrupted, and runs again.")
            return False
        record = self._record(attempt, findings, message)
        self._count(record.result, attempt.trial.record)
        self._journal.emit(record)
        return True

    def reason_to_give_up(self, limits: Limits) -> str | None:
        """Return why the sweep must end, if one of its evaluations has failed too often in a row."""
        for name, count in self._failures_in_a_row.items():
            if count >= limits.failures:
                return f"Giving up after the evaluation {name} has failed {count} times in a row. A rerun tries again."
        return None

    def _count(self, result: Evaluation, trial: TrialRecord) -> None:
        """Take a result that is about to be recorded into the failures in a row.

        A rerun tries all old failures first. Those say nothing new once the evaluation has succeeded for some trial.
        """
        name = result["name"]
        if not result["error"]:
            self._failures_in_a_row[name] = 0
            return
        is_retry = name in trial.evaluations
        results = (other.evaluations.get(name) for other in self._journal.history.members)
        if not is_retry or not any(other and not other["error"] for other in results):
            self._failures_in_a_row[name] += 1

    def _record(self, attempt: Attempt, findings: _Findings, message: AttemptEnded) -> Evaluated:
        assert attempt.evaluation and attempt.source
        weights = attempt.source[1]
        error = _describe_failure(attempt, message)
        if error:
            result = new_result(attempt.evaluation.name, attempt.spec, weights, error)
        else:
            found = findings.measurements or Measurements(metrics={})
            result = measured_result(attempt.evaluation, attempt.spec, weights, found)
        result["seconds"] = message.seconds or time.monotonic() - attempt.started
        if result["error"]:
            return Evaluated(id=attempt.id, result=result)
        used = used_record(attempt.id, attempt.spec, findings.reads, self._journal.history.reads)
        result["reads"] = used.rows
        return Evaluated(id=attempt.id, result=result, first_new=used.first_new, new=used.new)


def _describe_failure(attempt: Attempt, message: AttemptEnded) -> str | None:
    """Return the error of an evaluation that has not run to its end, or None if it has."""
    if attempt.error:
        return f"The checkpoint {attempt.error.text}." if attempt.error.lost_checkpoint else attempt.error.text
    return f"It lost its workers: {message.lost}." if message.lost else None
