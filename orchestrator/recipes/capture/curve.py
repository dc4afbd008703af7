"""Sorts readings into reports, which hold the objective, and logs. It runs on rank 0."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import ProfileUpdate, RawMetrics
from orchestrator.recipes.capture.choice import Choice, advice, shorten
from orchestrator.recipes.capture.continuing import Continuation, Course, Verdict
from orchestrator.recipes.capture.readings import COUNTERS, OWN, Reading, Stream, Trust, Value
from orchestrator.trial.trial import Trial

Metrics = dict[str, float]
# Their steps are batches, so trials with different batch sizes would not meet at the same evaluations.
COUNTED = ("wandb", "trainer", "lightning")
RESTARTS = (
    "The script does not resume: after a pause it started again from nothing, so that trial's curve begins anew, and "
    "no more trials are paused. If it needs arguments to go on from its checkpoint, list them under `resume`."
)


@dataclass
class Evaluation:
    step: int
    metrics: Metrics
    first: bool = False  # of the curve
    unsure: bool = False  # its step may yet turn out to be no count of anything
    logs: int = 0  # that the attempt had made by then


class Curve:
    """Logs go to the trial at once. Reports wait in `waiting`, and `retraction` must be acted on before them."""

    def __init__(
        self, trial: Trial, trust: Trust, counted: bool = False, was_read: Callable[[], bool | None] = lambda: True
    ) -> None:
        assignment, bookmark = trial.context, trial.context.resume.reader_state
        self.trial, self.trust, self.objectives = trial, trust, assignment.judging.objectives
        self.choice = Choice(trial, trust)
        own = assignment.resume.source and assignment.resume.source[0] == trial.id  # PBT starts from another's
        self.waiting = deque(Evaluation(*item) for item in bookmark.get("unreported", ()) if own)
        self.retraction: bool | None = None  # whether it is for a restart
        self.step = self.waiting[-1].step if self.waiting else assignment.resume.step
        self.reported = bool(self.waiting or assignment.resume.reports)
        self._counts: bool | None = counted or bookmark.get("counts", assignment.options.program_profile.get("counts"))
        self._course = Course(**bookmark.get("course", {}))
        self._continuation = Continuation(self._course, self.step, was_read) if self.reported else None
        self._doubted: tuple[Metrics, Reading] | None = None
        self._partial: Metrics = {}
        self._held: list[Reading] = []
        self._summaries: dict[Stream, Reading] = {}
        self._owners: dict[str, Stream] = {}
        self._logs: Counter[str] = Counter()
        self._first: tuple[Metrics, int | None] | None = None  # until there is a second

    @property
    def is_continuing(self) -> bool:
        """It has been given a checkpoint, and nothing new has come yet."""
        return self._continuation is not None

    @property
    def tells_repeats(self) -> bool:
        """Whether the evaluations that it makes again after a resume would be known by their positions."""
        return self._course.rising and self._course.first < self._course.last

    def bookmark(self) -> dict[str, Any]:
        """For a checkpoint. A script runs ahead of the sweep, so it carries the reports that are not yet made."""
        streams = {name: list(stream) for name, stream in self.choice.chosen.items()}
        unreported = [(x.step, x.metrics) for x in self.waiting]
        unreported = unreported if self.retraction is None else []  # this checkpoint will be dropped
        return {
            "streams": streams,
            "counts": self._counts,
            "course": vars(self._course).copy(),
            "unreported": unreported,
        }

    def take(self, reading: Reading) -> None:
        reading.values = [x for x in reading.values if x.stream.source in self.trust.sources]
        for own in dict.fromkeys(x.stream for x in reading.values) if self.trial.context.options.debug else ():
            given = {x.name: x.number for x in reading.values if x.stream == own}
            self.trial.context.tell(RawMetrics(own.description, given, shorten(reading.line)))
        for value in reading.values:
            self.choice.note(value, reading.line)
        stream = next((x.stream for x in reading.values if x.name in self.objectives), None)
        if stream and any(map(self.choice.sums_up, reading.values)):
            self._summaries[stream] = reading
            return
        if stream and stream in self._summaries:  # it was the start of a curve after all
            self._sort(self._summaries.pop(stream))
        self._sort(reading)

    def _sort(self, reading: Reading) -> None:
        if waiting := [x for x in reading.values if x.name in self.objectives and self.choice.waits(x)]:
            self._held.append(reading)
        metrics = self._named([value for value in reading.values if value not in waiting])
        if not self._report(metrics, reading):
            self._log(metrics, reading.step)

    def yield_to_code(self) -> None:
        """The function has given the objective itself."""
        for objective in self.objectives:
            if self.choice.displaces(Value(objective, 0, Stream(OWN))):
                self._retract()

    def finish(self, **measured: float) -> None:
        """The program has ended well. `measured` are objectives for the case that it has not given them."""
        best = {name: self.choice.best_given(name) for name in self.objectives if name not in self.choice.chosen}
        best = {name: stream for name, stream in best.items() if not self.choice.falls_short(name)}
        for reading in self._held:
            if values := [x for x in reading.values if best.get(x.name) == x.stream]:
                self._report(
                    self._named(values + [x for x in reading.values if x.name not in self.objectives]), reading
                )
        for name in measured.keys() & set(self.objectives) - self.choice.chosen.keys():
            self._report({name: measured[name]}, Reading([]))
        self.choice.finish()

    def _named(self, values: list[Value]) -> Metrics:
        """A name stays with its stream. The same from another phase is renamed, and from another source left out."""
        metrics = {}
        for value in sorted(values, key=lambda x: self.trust(x.stream)):
            name, stream = value.name, value.stream
            if name in self.objectives:
                if self.choice.displaces(value):
                    self._retract()
                    self._partial.pop(name, None)
                owner = self.choice.chosen[name]
            elif name == "step":
                continue
            else:
                owner = stream if name.lower() in COUNTERS else self._owners.setdefault(name, stream)
            other_phase = stream.phase not in ("", owner.phase)
            if owner == stream or (name not in self.objectives and owner.source == stream.source and not other_phase):
                metrics[name] = value.number
            elif owner.source == stream.source and other_phase:
                if (name := f"{stream.phase} {name}") not in self.objectives:
                    metrics[name] = value.number
        return metrics

    def _log(self, metrics: Metrics, step: int | None) -> None:
        if OWN in (stream.source for stream in self.choice.chosen.values()):
            metrics = {
                name: value for name, value in metrics.items() if name not in self.trial.context.reporter.reported_names
            }
        if metrics:
            self._logs.update(metrics.keys())
            self.trial.log(metrics, max(self._logs[name] for name in metrics) if step is None else step)

    def _retract(self, restarted: bool = False) -> None:
        if self.trial.context.position.reports or restarted:
            self.retraction = restarted or bool(self.retraction)
        self.waiting.clear()
        self.step, self.reported, self._course = 0, False, Course()
        self._continuation = self._first = self._doubted = None

    def _report(self, metrics: Metrics, reading: Reading) -> bool:
        """False if these are no report yet. Several objectives may come one by one."""
        if metrics.keys().isdisjoint(self.objectives):
            return False
        self._logs.update(metrics.keys())
        self._partial |= metrics
        if any(name not in self._partial for name in self.objectives):
            return False
        metrics, self._partial = self._partial, {}
        if self._is_new(metrics, reading):
            self._append(metrics, reading)
        return True

    def _is_new(self, metrics: Metrics, reading: Reading) -> bool:
        """After a resume a program may repeat what came after its last save, or start again."""
        if not self._continuation:
            return True
        verdict = self._continuation.judge(reading.position, metrics[self.objectives[0]], self._own_step(reading))
        if verdict is Verdict.DOUBTED:
            self._doubted = metrics, reading
        elif verdict is Verdict.RESTARTED:
            doubted = self._doubted
            self._retract(restarted=True)
            self.trial.warn(RESTARTS)
            self.trial.context.tell(ProfileUpdate({"restarts": True}))
            if doubted:
                self._append(*doubted)
        elif verdict is Verdict.NEW:
            if self.trial.context.resume.parent and self._course.skips(reading.position):
                raise TrialError("It left out an evaluation, so the checkpoint was of a later step.")
            self._continuation = None
        return not self._continuation

    def _own_step(self, reading: Reading) -> int | None:
        source = self.choice.chosen.get(self.objectives[0], Stream("")).source
        return None if self._counts or source in COUNTED else reading.step

    def _append(self, metrics: Metrics, reading: Reading) -> None:
        step, objective = self._own_step(reading), self.objectives[0]
        number, course = metrics[objective], self._course
        repeated = self.reported and list(reading.position) == course.last and number == course.last_number
        if repeated and reading.step and not reading.line:
            return  # the same call twice, or a summary of it
        if step is not None and self.reported and step <= self.step and not repeated:
            step = self._stands_still(step, reading)
        elif self._first and self._first[1] is not None and self._counts is None:
            self._set_counts(False)
        if reading.position and list(reading.position) < course.last and step is None and not reading.line:
            self._warn_of_step("starts again from an earlier step, so several runs may be read as one", reading)
        first = not self.reported
        self._first = (metrics, step) if first else None
        unsure = bool(first and self._counts is None and step and step > 1 and len(reading.position) > 1)
        self._course.add(reading.position, number)
        self.step, self.reported = self.step + 1 if step is None or step < self.step else step, True
        self.waiting.append(Evaluation(self.step, metrics, first, unsure, self.trial.context.forks.logs))

    def _stands_still(self, step: int, reading: Reading) -> int | None:
        """Gives the step to use. None counts on."""
        if not reading.line and not step:  # MLflow's, for a call without one
            return None
        if not (self._first and self._first[1] == step):
            self._warn_of_step("comes at a step that does not advance, so several curves may be read as one", reading)
            return step
        self._warn_of_step(f"always comes at step {step}, so its reports are counted instead", reading)
        self._set_counts(True)
        if step != 1:
            first, course = self._first[0], self._course
            self._retract()
            self.step, self.reported, self._course = 1, True, course
            self.waiting.append(Evaluation(1, first, first=True))
        return None

    def _set_counts(self, counts: bool) -> None:
        self._counts = counts
        self.trial.context.tell(ProfileUpdate({"counts": counts}))

    def _warn_of_step(self, what: str, reading: Reading) -> None:
        objective = self.objectives[0]
        text = f"{objective} {what}."
        if reading.line:
            text += (
                f" {advice(reading.line, objective)}" if "curves" in what else f" The line: `{shorten(reading.line)}`"
            )
        self.trial.warn(text, f"steps of {objective}")
