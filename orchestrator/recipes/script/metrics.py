"""Gathers a script's printed lines and its taps' events into one curve."""

from collections.abc import Callable

from orchestrator.core.messages import WroteOutside
from orchestrator.recipes.capture import saved_outputs
from orchestrator.recipes.capture.curve import CurveBuilder
from orchestrator.recipes.capture.readings import OUTPUT, Reading
from orchestrator.recipes.capture.taps.events import Event, SettledEvent
from orchestrator.recipes.capture.trust import Trust
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.near_misses import NearMisses
from orchestrator.recipes.script.output import OutputReader
from orchestrator.trial.trial import Trial

WANDB_SUMMARIES = ("min", "max", "best", "last")  # W&B names a metric's summary `loss.min`
MAX_OUTSIDE_PATHS = 10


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
        context = trial.context
        self.trust = Trust(config.metrics.sources, preferred="wandb" if config.wandb else None)
        self.curve = CurveBuilder(
            trial, self.trust, counts_reports=config.wandb, was_checkpoint_read=was_checkpoint_read
        )
        self.awaits_save = False
        self.settled: SettledEvent | None = None
        self.outside_paths: set[str] = set()
        self._trial = trial
        self._objectives = context.judging.objectives
        self._reads_output = OUTPUT in self.trust.sources
        vocabulary = Vocabulary.of(context.task.params)
        # All ranks but the first print to one pipe, and are taken for rank 1 unless their lines name another.
        self._outputs = [
            OutputReader(self._objectives, config.metrics.patterns, vocabulary, context.redact, rank) for rank in (0, 1)
        ]
        self._near_misses = {objective: NearMisses(objective) for objective in self._objectives}

    def read_line(self, line: str, is_stderr: bool, is_first_rank: bool = True) -> None:
        """Take in a line that the script has printed. Under a launcher such as torchrun, any rank may have."""
        if self._reads_output:
            for reading in self._outputs[0 if is_first_rank else 1].read(line, is_stderr):
                self.curve.add(reading)
        if self._near_misses:
            self._consider_near_miss(line)

    def _consider_near_miss(self, line: str) -> None:
        """Keep a line for the error about an objective, for as long as that has not come."""
        for objective, near_misses in self._near_misses.items():
            if self.curve.selections[objective].table.series:
                del self._near_misses[objective]
                return
            near_misses.consider(line)

    def read_event(self, event: Event) -> None:
        """Take in an event from the script's taps."""
        if event["kind"] == "metrics":
            if event.get("settles"):
                self.awaits_save = True
            if event["source"] == "wandb":
                self._add_wandb_summaries(event["values"])
            self.curve.add(Reading.from_event(event))
        elif event["kind"] == "settled":
            self.awaits_save = False
            self.settled = event
        elif event["kind"] == "expect":
            if event["source"] in self.trust.sources:  # what is printed will only repeat that source
                for selection in self.curve.selections.values():
                    selection.awaited_source = event["source"]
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
        for output in self._outputs:
            for reading in output.finish():
                self.curve.add(reading)
        self.curve.finish(seconds=seconds)

    def explain_missing_objective(self) -> str:
        """Return the error for a script that has ended without a report, with advice on how to get one."""
        objective = (self.curve.missing_objectives() or self._objectives)[0]
        advice = self._near_misses[objective].describe() if objective in self._near_misses else ""
        if not advice:
            advice = f"Print a line such as `{objective}=0.3`, or log it to TensorBoard or MLflow. "
        return f"The script {self.curve.names.explain_missing(objective)}\n{advice}"

    def _add_wandb_summaries(self, values: dict[str, float]) -> None:
        """Give an objective such as `loss.min` the value of `loss`, in place."""
        for objective in self._objectives:
            name, _, summary = objective.rpartition(".")
            if summary in WANDB_SUMMARIES and name in values:
                values.setdefault(objective, values[name])
