"""Gathers a script's printed lines and its taps' events into one curve."""

from collections.abc import Callable

from orchestrator.core.messages import WroteOutside
from orchestrator.recipes.capture import saved_outputs
from orchestrator.recipes.capture.curve import CurveBuilder
from orchestrator.recipes.capture.readings import Reading, Stream, Trust
from orchestrator.recipes.capture.taps.events import Event, MetricsEvent, SettledEvent
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.near_misses import NearMisses
from orchestrator.recipes.script.output import OUTPUT, OutputReader
from orchestrator.trial.trial import Trial

WANDB_SUMMARIES = ("min", "max", "best", "last")  # W&B names a metric's summary `loss.min`
MAX_OUTSIDE_PATHS = 10
SEVERAL_RUNS_WARNING = (
    "The script logs {} after each of several calls to wandb.init. In a sweep those are all one run, so they are read "
    "as one curve. If they are folds, log their mean under a name of its own, and make that the objective."
)


class MetricReader:
    """Reads the metrics of one script from all its sources. Only rank 0 gives it lines and events.

    Attributes:
        awaits_save: A tapped training loop, such as Lightning's, has evaluated, and will say when it has saved.
        settled: The event by which the loop has said so, or None. The script is blocked until the monitor has dealt
            with that event.
        outside_paths: The first few paths outside the trial's folder that the script has saved to. If there
            are any, the spares (our own copies of those weights) are kept when the script ends.
    """

    def __init__(self, config: Config, trial: Trial, was_checkpoint_read: Callable[[], bool | None]) -> None:
        self.trust = Trust(config.metrics.sources, preferred="wandb" if config.wandb else None)
        self.curve = CurveBuilder(
            trial, self.trust, counts_reports=config.wandb, was_checkpoint_read=was_checkpoint_read
        )
        self.awaits_save = False
        self.settled: SettledEvent | None = None
        self.outside_paths: set[str] = set()
        self._trial = trial
        self._objectives = trial.context.judging.objectives
        self._output = OutputReader(self._objectives, config.metrics.patterns, self._hold_output_warning)
        self._output_warnings: list[tuple[str, str]] = []  # the text and the topic of each
        self._near_misses = {objective: NearMisses(objective) for objective in self._objectives}
        self._wandb_sessions: set[str] = set()

    def read_line(self, line: str, is_stderr: bool, is_first_rank: bool = True) -> None:
        """Take in a line that the script has printed. Under a launcher such as torchrun, any rank may have."""
        if OUTPUT in self.trust.sources and is_first_rank:
            for reading in self._output.read(line, is_stderr):
                self.curve.add(reading)
        if not self.curve.has_evaluations:
            for near_misses in self._near_misses.values():
                near_misses.consider(line)
        self._give_output_warnings()

    def read_event(self, event: Event) -> None:
        """Take in an event from the script's taps."""
        if event["kind"] == "metrics":
            if event.get("settles"):
                self.awaits_save = True
            if event["source"] == "wandb":
                self._add_wandb_summaries(event["values"])
            self._warn_of_second_session(event)
            self.curve.add(Reading.from_event(event))
        elif event["kind"] == "settled":
            self.awaits_save = False
            self.settled = event
        elif event["kind"] == "expect":
            if event["source"] in self.trust.sources:  # what is printed will only repeat that source
                self.curve.choice.expect(Stream(source=event["source"]))
        elif event["kind"] == "wrote":
            self.record_save(event["path"])
        else:
            saved_outputs.keep_params_or_artifacts(self._trial, event)

    def record_save(self, path: str) -> None:
        """Tell the driver if the script has saved to a new path outside the trial's folder."""
        if path in self.outside_paths or len(self.outside_paths) >= MAX_OUTSIDE_PATHS:
            return
        if not saved_outputs.is_in_trial_folder(self._trial, path):
            self.outside_paths.add(path)
            self._trial.context.tell(WroteOutside(path))

    def finish(self, seconds: float) -> None:
        """Complete the curve, now that the script has ended well after running for so many seconds."""
        for reading in self._output.finish():
            self.curve.add(reading)
        self.curve.finish(seconds=seconds)
        self._give_output_warnings()

    def explain_missing_objective(self) -> str:
        """Return the error for a script that has ended without a report, with advice on how to get one."""
        choice = self.curve.choice
        missing = [objective for objective in self._objectives if objective not in choice.chosen]
        advice = self._near_misses[missing[0]].describe() if missing else ""
        if not advice:
            advice = f"Print a line such as `{self._objectives[0]}=0.3`, or log it to TensorBoard or MLflow. "
        return f"The script {choice.explain_missing_objective()}\n{advice}"

    def _hold_output_warning(self, text: str, topic: str) -> None:
        self._output_warnings.append((text, topic))

    def _give_output_warnings(self) -> None:
        """Give the held warnings about printed lines, but only once an objective is read from those lines."""
        if not self._output_warnings:
            return
        if any(stream.source == OUTPUT for stream in self.curve.choice.chosen.values()):
            for text, topic in self._output_warnings:
                self._trial.warn(text, topic)
            self._output_warnings.clear()

    def _add_wandb_summaries(self, values: dict[str, float]) -> None:
        """Give an objective such as `loss.min` the value of `loss`, in place."""
        for objective in self._objectives:
            name, _, summary = objective.rpartition(".")
            if summary in WANDB_SUMMARIES and name in values:
                values.setdefault(objective, values[name])

    def _warn_of_second_session(self, event: MetricsEvent) -> None:
        """Warn when the objective is logged to the trial's run after a second call to wandb.init."""
        objective = self._objectives[0]
        if "session" not in event or event["other_run"] or objective not in event["values"]:
            return
        if event["session"] not in self._wandb_sessions and len(self._wandb_sessions) == 1:
            self._trial.warn(SEVERAL_RUNS_WARNING.format(objective))
        self._wandb_sessions.add(event["session"])
