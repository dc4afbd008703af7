"""Turns what workers say into ledger records and answers. No Ray here, so every fault can be tested without it."""

import math
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core import history as causes
from orchestrator.core.config import nearest
from orchestrator.core.history import TrialRecord
from orchestrator.engine.observer import Observer
from orchestrator.search.planner import Planner, Work
from orchestrator.search.retention import Retention
from orchestrator.search.schedulers.base import Entry, Verdict
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.spec.sweep import Spec
from orchestrator.store.journal import Journal
from orchestrator.trial import Action, Brief, Event

# Seconds that a trial has to reach a report or a heartbeat once it is asked to stop.
GRACE = 5.0
GRACE_TO_SAVE = 60.0  # when it is known to save, so that waiting keeps its work
GRACE_WHILE_SAVING = 1800.0


@dataclass
class Ending:
    """How a trial is to end, once it stops."""

    state: str
    reason: str | None = None
    error: str | None = None
    verdict: Any = None

    @property
    def action(self) -> Action:
        return Action.PAUSE if self.state == "paused" or self.reason == causes.TRIAL_TIME else Action.STOP


@dataclass(eq=False)
class Attempt:
    """One stretch of a trial on a group."""

    work: Work
    brief: Brief
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    started: float = field(default_factory=time.monotonic)
    ending: Ending | None = None
    notified: bool = False
    deadline: float = math.inf  # when to kill its group
    error: Event | None = None
    saves: bool = False
    retried: bool = False  # it had failed in an earlier run
    saving: int = 0
    parts: dict[str, int] = field(default_factory=dict)

    @property
    def record(self) -> TrialRecord:
        return self.work.entry.record


class Coordinator:
    def __init__(self, spec: Spec, journal: Journal, planner: Planner, observer: Observer) -> None:
        self.spec, self.journal, self.planner, self.observer = spec, journal, planner, observer
        self.limits = spec.settings.limits
        self.metrics = tuple(objective.metric for objective in spec.settings.objective)
        self.retention = Retention(planner)
        self.attempts: dict[str, Attempt] = {}
        self.halted: str | None = None  # why no more trials start
        self.failure: str | None = None  # set when the sweep gave up
        self.trial_seconds = 0.0
        self._losses: dict[str, int] = {}
        self._failures = 0
        self._warned: set[str] = set()

    def begin(self, work: Work, slot: int, facts: dict[str, Any]) -> Attempt:
        record, config = work.entry.record, work.spec.config
        retried = record.state == "failed"
        if work.source and work.source[1].name not in self.journal.history.trials[work.source[0]].checkpoints:
            work.source = None  # another trial's, which was dropped while this one waited for a group
        start: Event = {
            "reports": work.reports,
            "resumed": work.source is not None,
            "change": work.change,
            "slot": slot,
        }
        start |= {"device": facts["description"], "precision": config.precision(facts["device"], facts["bf16"])}
        for name in [x.name for x in record.checkpoints.values() if x.reports > work.reports or not work.source]:
            self.journal.drop(record.id, name)
        if record.starts:
            self.journal.discard_unfinished(record.id)
        self.journal.emit({"kind": "start", "id": record.id, "time": time.time(), **start})
        brief = Brief(
            id=record.id,
            seed=work.spec.seed,
            start=record.starts,
            source=work.source and (work.source[0], work.source[1].name),
            step=work.change["step"] if work.change else record.reports[-1].step if record.reports else 0,
            reports=len(record.reports),
            objectives=self.metrics,
            judged=self.spec.settings.scheduler.name != "none" and not work.entry.repeat,
            pins=dict(self.journal.history.pins),
            inputs={key: found.identity for key, found in work.spec.inputs.items()},
            compiler_cache=self.spec.settings.cache.compiler,
            shown={} if config.own_code else work.spec.shown(),
        )
        attempt = Attempt(work, brief, saves=record.saves, retried=retried)
        self.attempts[attempt.ticket] = attempt
        return attempt

    def handle(self, attempt: Attempt, event: Event) -> tuple[int, bool] | None:
        """The answer, for a report."""
        record = attempt.record
        match event["kind"]:
            case "report":
                return self._report(attempt, event)
            case "log" | "artifact":
                self.journal.emit({**event, "id": record.id})
            case "warning":
                self.warn_once(event["text"])
            case "cancel":
                attempt.ending, attempt.notified = Ending("cancelled", causes.REQUEST, event["text"]), True
            case "saves":
                attempt.saves = True
            case "saving":
                attempt.saving += 1
            case "saved":
                attempt.parts[event["name"]] = attempt.parts.get(event["name"], 0) + 1
                if attempt.parts[event["name"]] == attempt.work.spec.resources.workers:
                    del attempt.parts[event["name"]]
                    attempt.saving -= 1
                    attempt.deadline = max(attempt.deadline, time.monotonic() + GRACE)
                    if attempt.work.change and event["reports"] == attempt.work.reports:
                        # An exploit stands from its first report, so a resume would pair these with the old values.
                        self.journal.discard(self.journal.store.checkpoint(record.id, event["name"]))
                    else:
                        self.journal.emit({**event, "kind": "checkpoint", "id": record.id})
                    self.tidy(attempt.work.entry)
            case "error":
                attempt.error = attempt.error or event  # the first is the cause, and the others follow from it
            case "end":
                self._end(attempt, event)
        return None

    def _report(self, attempt: Attempt, event: Event) -> tuple[int, bool]:
        record, metrics = attempt.record, event["metrics"]
        if event.get("returned") and record.reports and metrics.items() <= record.reports[-1].metrics.items():
            return Action.CONTINUE, False  # the function returned what it had just reported, with its weights
        attempt.saves |= event.get("saves", False)
        report = {"kind": "report", "id": record.id, **{x: event[x] for x in ("step", "progress", "metrics", "time")}}
        own_code = attempt.work.spec.config.own_code
        missing = [metric for metric in self.metrics if metric not in metrics]
        broken = [metric for metric in self.metrics if not math.isfinite(metrics.get(metric, 0))]
        if broken:
            cause = f"{broken[0]} was {metrics[broken[0]]} at step {event['step']}."
            attempt.ending = Ending("diverged", error=cause)
        elif missing and own_code and not any(missing[0] in earlier.metrics for earlier in record.reports):
            attempt.ending = Ending("failed", error=self._never_reported(record, metrics))
        # The decision shapes the record, so it is taken on a draft that stands in the history for a moment.
        record.reports.append(causes.Report(event["step"], event["progress"], metrics))
        record.saves |= attempt.saves
        verdict = Verdict.CONTINUE if broken or missing else self.planner.judge(attempt.work.entry)
        if verdict is not Verdict.CONTINUE and event.get("asks") and not (attempt.ending or event.get("last")):
            pruned = Ending("pruned", verdict=prune_verdict(self.spec.settings))
            attempt.ending = Ending("paused", causes.SCHEDULER) if verdict is Verdict.PAUSE else pruned
        more_to_come = not own_code and not attempt.ending and not event.get("last")
        wanted = bool(event.get("offer")) and self.retention.wants_weights(record, more_to_come)
        record.reports.pop()
        self.journal.emit({**report, "saves": attempt.saves, "weights": event["offer"] if wanted else None})
        self.observer.reported(record)
        if self.planner.on_target and not self.halted:
            self._reach_target()
        attempt.notified |= bool(attempt.ending and event.get("asks"))
        return attempt.ending.action if attempt.ending else Action.CONTINUE, wanted

    def _never_reported(self, record: TrialRecord, latest: dict[str, float]) -> str:
        names = sorted({*latest, *(name for report in record.reports for name in report.metrics)})
        metric = next((metric for metric in self.metrics if metric not in names), ", ".join(self.metrics))
        said = f"It reported: {', '.join(names[:50])}." if names else "It reported nothing."
        return f"The trial did not report its objective, {metric}. {said}{nearest(metric, names)}"

    def _end(self, attempt: Attempt, event: Event) -> None:
        record, entry = attempt.record, attempt.work.entry
        del self.attempts[attempt.ticket]
        ending, again = self._outcome(attempt, event)
        seconds = event.get("seconds") or time.monotonic() - attempt.started
        self.trial_seconds += seconds
        state = {**vars(ending), "seconds": seconds, "time": time.time(), "modules": event.get("modules")}
        self.journal.emit({"kind": "state", "id": record.id, **{key: x for key, x in state.items() if x}})
        if event.get("broken") or attempt.error:
            self.journal.discard_unfinished(record.id)
        self.planner.settle(entry, again)
        self.tidy(entry)
        self.observer.ended(record)
        if ending.state == "failed":
            # A rerun tries all the old failures first, which would put them in a row.
            self._failures += not (attempt.retried and self.journal.history.counts["completed"])
            if self._failures >= self.limits.failures:
                self.give_up(f"Giving up after {self._failures} failed trials in a row.")
        elif ending.state != "paused":
            self._failures = 0
        if self.planner.on_target and not self.halted:
            self._reach_target()

    def _outcome(self, attempt: Attempt, event: Event) -> tuple[Ending, bool]:
        """How the trial ended, and whether to run it again at once."""
        record, asked, error = attempt.record, attempt.ending, attempt.error
        if asked and asked.state in ("diverged", "failed"):
            return asked, False
        if event.get("lost"):
            if asked and asked.reason != causes.SCHEDULER:
                return asked, False
            losses = self._losses[record.id] = self._losses.get(record.id, 0) + 1
            if losses <= self.limits.retries:
                self.observer.warn(
                    f"Trial {record.id} lost its workers ({event['lost']}). It continues on a new group."
                )
                return Ending("paused", causes.LOST), True
            return Ending("failed", error=f"The trial lost its workers {losses} times: {event['lost']}."), False
        if error and error.get("store"):
            self.give_up(error["text"])
            return Ending("paused", causes.INTERRUPT), False
        if error:
            return Ending("diverged" if error.get("diverged") else "failed", error=error["text"]), False
        if asked and event.get("stopped"):
            return asked, False
        if not any(all(metric in report.metrics for metric in self.metrics) for report in record.reports):
            return Ending("failed", error=self._never_reported(record, {})), False
        return Ending("completed"), False

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.observer.warn(message)

    def tidy(self, *changed: Entry) -> None:
        """Drop the checkpoints that are no longer needed."""
        borrowed = {
            x.brief.source for x in self.attempts.values() if x.brief.source and x.brief.source[0] != x.record.id
        }
        for record, name in list(self.retention.surplus(changed)):
            if (record.id, name) in borrowed:
                self.retention.holders[record.id] = self.planner.entries[record.id]
            else:
                self.journal.drop(record.id, name)

    def stop(self, attempt: Attempt, ending: Ending, patient: bool = True) -> None:
        if not attempt.ending or (ending.reason == causes.REQUEST and attempt.ending.state == "paused"):
            attempt.ending, attempt.notified = ending, False
        worth_waiting = patient and attempt.saves and attempt.ending.action is Action.PAUSE
        attempt.deadline = min(attempt.deadline, time.monotonic() + (GRACE_TO_SAVE if worth_waiting else GRACE))

    def halt(self, why: str, spare: TrialRecord | None = None) -> None:
        """Start no more trials, and pause those that run."""
        if not self.halted:
            self.halted = why
            self.observer.say(why)
        for attempt in self.attempts.values():
            if attempt.record is not spare:
                self.stop(attempt, Ending("paused", causes.INTERRUPT))

    def give_up(self, why: str) -> None:
        self.failure, self.halted = self.failure or why, self.halted or why
        self.halt(why)

    def _reach_target(self) -> None:
        assert self.planner.on_target
        record = self.planner.on_target.record
        self.halt(f"Trial {record.id} has reached the target.", spare=record)

    def cancel(self, trial: str) -> None:
        ending = Ending("cancelled", causes.REQUEST)
        for attempt in self.attempts.values():
            if attempt.record.id == trial:
                return self.stop(attempt, ending)
        entry = self.planner.entries.get(trial)
        if entry and entry.record.state in ("pending", "paused", "failed"):
            self.journal.emit(
                {"kind": "state", "id": trial, "state": "cancelled", "reason": ending.reason, "time": time.time()}
            )
            self.planner.withdraw(entry)
            self.tidy(entry)
            self.observer.ended(entry.record)
        return None

    def overdue(self) -> list[Attempt]:
        """Applies limits.trial_time, and gives the attempts whose groups must be killed."""
        now, limit = time.monotonic(), self.limits.trial_time
        for attempt in self.attempts.values():
            if limit and attempt.record.clock + now - attempt.started > limit:
                error = f"The trial ran past limits.trial_time, {limit:g} s."
                self.stop(attempt, Ending("cancelled", causes.TRIAL_TIME, error, limit), patient=False)
        return [x for x in self.attempts.values() if now > x.deadline + (GRACE_WHILE_SAVING if x.saving > 0 else 0)]
