"""Everything that a script says, from all its sources, on its way into one curve."""

from collections.abc import Callable
from typing import Any

from orchestrator.core.messages import WroteOutside
from orchestrator.recipes.capture import tracked
from orchestrator.recipes.capture.curve import Curve
from orchestrator.recipes.capture.readings import Reading, Stream, Trust
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.near_misses import NearMisses
from orchestrator.recipes.script.output import OUTPUT, OutputReader
from orchestrator.trial.trial import Trial

SUMMARIES = ("min", "max", "best", "last")  # W&B names a metric's summary `loss.min`
SEVERAL_RUNS = (
    "The script logs {} after each of several calls to wandb.init. In a sweep those are all one run, so they are read "
    "as one curve. If they are folds, log their mean under a name of its own, and make that the objective."
)


class MetricReader:
    def __init__(self, config: Config, trial: Trial, was_read: Callable[[], bool | None]) -> None:
        self.trial, self.objectives = trial, trial.context.judging.objectives
        self.trust = Trust(config.metrics.sources, first="wandb" if config.wandb else None)
        self.curve = Curve(trial, self.trust, counted=config.wandb, was_read=was_read)
        self.settling = False  # a training loop has evaluated, and will say when it has saved
        self.settled: dict[str, Any] | None = None  # it has said so, and waits
        self._output = OutputReader(self.objectives, config.metrics.patterns, self._warn_of_output)
        self._output_warnings: list[tuple[str, str]] = []
        self._near = [NearMisses(name) for name in self.objectives]
        self.elsewhere: set[str] = set()
        self._sessions: set[str] = set()

    def printed(self, line: str, from_errors: bool) -> None:
        if OUTPUT in self.trust.sources:
            for reading in self._output.read(line, from_errors):
                self.curve.take(reading)
        for near in self._near if not self.curve.reported else ():
            near.note(line)
        self._pass_on_warnings()

    def _warn_of_output(self, text: str, topic: str) -> None:
        self._output_warnings.append((text, topic))

    def _pass_on_warnings(self) -> None:
        """They matter only if an objective is read from the output."""
        while self._output_warnings and any(x.source == OUTPUT for x in self.curve.choice.chosen.values()):
            self.trial.warn(*self._output_warnings.pop(0))

    def told(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "metrics":
                self.settling |= bool(event.get("settles"))
                for objective in self.objectives if event["source"] == "wandb" else ():
                    name, _, summary = objective.rpartition(".")
                    if summary in SUMMARIES and name in event["values"]:
                        event["values"].setdefault(objective, event["values"][name])
                self._note_session(event)
                self.curve.take(Reading.of_event(event))
            case "settled":
                self.settling, self.settled = False, event
            case "expect" if event["source"] in self.trust.sources:  # what is printed will only repeat it
                self.curve.choice.expect(Stream(event["source"]))
            case "wrote":
                self.wrote(event["path"])
            case _:
                tracked.keep(self.trial, event)

    def _note_session(self, event: dict[str, Any]) -> None:
        if "session" in event and not event["other_run"] and self.objectives[0] in event["values"]:
            if event["session"] not in self._sessions and len(self._sessions) == 1:
                self.trial.warn(SEVERAL_RUNS.format(self.objectives[0]))
            self._sessions.add(event["session"])

    def wrote(self, path: str) -> None:
        if path not in self.elsewhere and len(self.elsewhere) < 10 and not tracked.is_own(self.trial, path):
            self.elsewhere.add(path)
            self.trial.context.tell(WroteOutside(path))

    def finish(self, seconds: float) -> None:
        """The script has ended well."""
        for reading in self._output.finish():
            self.curve.take(reading)
        self.curve.finish(seconds=seconds)
        self._pass_on_warnings()

    def missing(self) -> str:
        """Why there is no report."""
        near = next(
            (x for name, x in zip(self.objectives, self._near, strict=True) if self.curve.choice.lacks(name)), ""
        )
        return f"The script {self.curve.choice.missing()}\n" + (
            str(near) or f"Print a line such as `{self.objectives[0]}=0.3`, or log it to TensorBoard or MLflow. "
        )
