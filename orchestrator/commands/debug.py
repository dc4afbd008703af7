"""`sweep debug`: stands in for the driver of one trial, and shows what that trial tells it."""

import dataclasses
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from orchestrator.core import messages, records
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import format_bytes, format_count, format_params, format_table, printable
from orchestrator.core.messages import Action, Answer, Message, Reported, SyncRequest
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, format_value, is_within
from orchestrator.driver import outcomes
from orchestrator.driver.assignments import assignment_for
from orchestrator.outcomes import sweep_outcome
from orchestrator.recipes.capture.readings import Stream
from orchestrator.spec.axes import Setting, Variants
from orchestrator.spec.space import Cell, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore

MOST_SHOWN = 12  # values in one line


def choose(spec: Spec, name: str | None) -> TrialSpec:
    """A stored trial gives its values of the axes. All else is today's, so that a fix can be tried on it."""
    if name is None:
        return spec.cells[0].first
    results = sweep_outcome.from_spec(spec)
    planned = [x.first for x in spec.cells if name and x.first.id.startswith(name)]
    if len(planned) == 1 and not any(stored.startswith(name) for stored in results.history.trials):
        return planned[0]
    if name == "best" and not results.best and results.history.runs:  # its code may have been edited since
        results = sweep_outcome.from_history(results.store, results.history)
    record, document = results.find(name), spec.document
    given = [key for layer in document.overrides for key in flatten(layer.data())]
    axes = {key: axis for _, key, axis in walk(document.space)}
    kept = {key: x for key, x in record.written.items() if not is_within(key, given)}
    labels = {key for key, axis in axes.items() if isinstance(axis, Variants)}
    fixed = {key: Setting(x, axes[key].origin if key in axes else document.origin) for key, x in kept.items()}
    # An axis that is newer than the trial has its first value.
    first = spec.cells[0].first.cell.fill(spec.cells[0].first.point).fixed
    fixed |= {key: x for key, x in first.items() if key in document.space and key not in fixed}
    trial = spec.trial(Cell(fixed, frozenset(labels & fixed.keys())), {}, record.seed if spec.seeds else None)
    if not trial:
        raise SpecError(f"`where` rules out the values of trial {record.id}. Add where=null to the command.")
    return trial


def run(spec: Spec, trial: TrialSpec, debugger: bool = True) -> None:
    """Raises SweepError where a sweep would give the trial no score."""
    from orchestrator.worker import debugging

    if spec.provisional:
        raise SpecError(f"{spec.settings.name} takes values from a sweep that has no winner yet. Run that one first.")
    real = SweepStore(spec.settings.store_location, spec.settings.name)
    assignment = assignment_for(trial, spec, real.history().pins)
    with tempfile.TemporaryDirectory(prefix="sweep-debug-", ignore_cleanup_errors=True) as scratch:
        store = SweepStore(scratch, real.name)
        console = Console(spec, trial, store, SharedCache(real.files), Redactor(assignment.environment.secrets))
        given = {key: x for layer in spec.document.overrides for key, x in flatten(layer.data()).items()}
        given = {key: x for key, x in given.items() if key in spec.builder.base}
        console.say(f"Trial {trial.id} of {real.name}: {format_params(trial.params | given)}".rstrip(": "))
        for remark in (*map(str, spec.warnings), *_differences(trial)):
            console.warn(remark)
        (
            assignment.storage.store,
            assignment.judging.every_report,
            assignment.options.debug,
            assignment.options.debugger,
        ) = scratch, True, True, debugger
        try:
            console.conclude(debugging.run(assignment, trial.resources, console))
        except SweepError as error:
            raise SweepError(console.redact(str(error))) from None


def _differences(trial: TrialSpec) -> list[str]:
    asked = trial.resources
    found = [f"It runs on one worker here, and on {asked.workers} in a sweep."] * (asked.workers > 1)
    return found + ["resources.packages are not installed here."] * bool(asked.packages)


class Console:
    """The trial's Link. Its lines go to standard error, among the trial's own, and its summary to standard output."""

    def __init__(self, spec: Spec, trial: TrialSpec, store: SweepStore, cache: SharedCache, redact: Redactor) -> None:
        self.objectives, self.store, self.cache, self.redact = spec.settings.objective, store, cache, redact
        self.record, self._own_code = (
            TrialRecord(**dataclasses.asdict(trial.definition())),
            not trial.recipe.reports_objective_later,
        )
        self._metrics = [objective.metric for objective in self.objectives]
        self._counts, self._latest = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
        self._read: set[str] = set()  # the values that have been shown with their source, as text
        self._chosen: dict[str, str] = {}
        self._warned: set[str] = set()
        self._fault, self._has_saved = "", False

    def say(self, text: str) -> None:
        sys.stdout.flush()
        print(f"[sweep] {printable(self.redact(text))}", file=sys.stderr, flush=True)

    def warn(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            self.say(f"Warning: {text}")

    def _note(self, source: str, metrics: records.Metrics) -> None:
        self._counts.update((name, source) for name in metrics)
        self._latest |= {(name, source): value for name, value in metrics.items()}

    def _text(self, metrics: records.Metrics) -> str:
        names = sorted(metrics, key=lambda name: name not in self._metrics)
        more = f" and {len(names) - MOST_SHOWN} more" * (len(names) > MOST_SHOWN)
        return " ".join(f"{name}={format_value(metrics[name])}" for name in names[:MOST_SHOWN]) + more

    def _unseen(self, metrics: records.Metrics) -> records.Metrics:
        return {name: value for name, value in metrics.items() if repr(value) not in self._read}

    def tell(self, message: Message) -> None:
        match message:
            case messages.RawMetrics():
                self._note(message.source, message.metrics)
                self._read.update(map(repr, message.metrics.values()))
                line = f": {message.line}" * bool(message.line)
                self.say(f"read {self._text(message.metrics)} from {message.source}{line}")
            case Reported():
                self._report(message)
            case records.Log() if new := self._unseen(message.metrics):
                source = "trial.log" if self._own_code else "the recipe's log"
                shown = {x: y for x, y in new.items() if self._own_code or (x, source) not in self._counts}
                self._note(source, new)
                if shown:  # a built-in recipe prints its own progress
                    self.say(f"logged {self._text(shown)} at step {message.step} from {source}")
            case messages.ProfileUpdate() if streams := message.profile.get("streams"):
                self._chosen = {name: Stream(*stream).description for name, stream in streams.items()}
            case records.Retraction():
                self.record.reports.clear()
                self.say("The reports so far are taken back, since the objective is now read in another way.")
            case records.Checkpoint():
                self.say(
                    f"saved {format_count(max(message.files, 0), 'file')} of {format_bytes(message.size)} at step {message.step}"
                )
                shutil.rmtree(
                    self.store.files.address(self.store.checkpoint(message.id, message.name)), ignore_errors=True
                )
            case records.Warned():
                self.warn(message.text, message.topic)
            case messages.RunWarning() | messages.Cancelled():
                self.warn(message.text)
            case messages.WroteOutside():
                self.warn(f"It saves to {message.path}, where trials would overwrite each other. Use {{trial.folder}}.")

    def _report(self, message: Reported) -> None:
        report, reports = dataclasses.replace(message.report, weights=None), self.record.reports
        if outcomes.repeats_the_last(message, reports):
            return
        source = "the return value" if message.returned else "trial.report" if self._own_code else "the recipe"
        self._note(source, own := self._unseen(report.metrics))
        self.say(f"REPORT at step {report.step}: {self._text(report.metrics)}" + f" from {source}" * bool(own))
        if ending := outcomes.ending_at(report, reports, self._metrics, self._own_code):
            self._fault = "The trial diverged: " * (ending.state == "diverged") + str(ending.error)
        reports.append(report)

    def ask(self, message: Reported | SyncRequest) -> Answer:
        """Weights are asked for once, so that the code which saves them is tried too."""
        self.tell(message)
        wanted = isinstance(message, Reported) and bool(message.report.weights) and not self._has_saved
        self._has_saved |= wanted
        return Answer(Action.STOP if self._fault else Action.CONTINUE, wanted)

    def notice(self) -> Action:
        return Action.CONTINUE

    def forks(self) -> frozenset[int]:
        return frozenset()

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        """Data that the store has prepared is used, and none is added to it."""
        return self.cache.find(key) or cache.entry(key, build)

    def conclude(self, returned: str | None) -> None:
        rows = [[*key, f"{times:,}", format_value(self._latest[key])] for key, times in sorted(self._counts.items())]
        print(
            self.redact(f"\n{format_table(['metric', 'from', 'values', 'last'], rows)}\n") if rows else "", flush=True
        )
        self.record.state = "completed"
        found = score_trial(self.record, self.objectives)
        if self._fault or not found.report:
            raise SweepError(self._fault or outcomes.never_reported(self._metrics, self.record.reports, returned))
        scores = [
            f"{name} = {format_value(score)}" + (f" (from {self._chosen[name]})" if name in self._chosen else "")
            for name, score in found.scores(self.objectives).items()
        ]
        made = format_count(len(self.record.reports), "report")
        print(printable(f"Score: {', '.join(scores)} at step {found.report.step}, of {made}. Nothing was stored."))
