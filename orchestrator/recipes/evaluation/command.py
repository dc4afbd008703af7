"""Runs the command of an evaluation, and reads its metrics as a script's are read."""

import contextlib
import tempfile
import time
from pathlib import Path

from orchestrator.core.errors import TrialError
from orchestrator.core.evaluation import EvaluationTask, Measurements
from orchestrator.recipes.capture.config import SOURCES
from orchestrator.recipes.evaluation.command_metrics import CommandMetrics
from orchestrator.recipes.evaluation.required import describe_missing
from orchestrator.recipes.script import launching
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.events import EventReceiver
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.process import Process
from orchestrator.trial.trial import Trial

POLL_INTERVAL = 0.1  # seconds
HOW_TO_GIVE_METRICS = "Print a line such as `accuracy=0.9`, or set evaluate.{name}.metrics.patterns."


def evaluate(config: Config, trial: Trial, evaluation: EvaluationTask) -> Measurements:
    """Run the command on a copy of the weights. Raise TrialError if it fails, or lacks the metrics that are needed."""
    context = trial.context
    weights = context.copy_of_weights()
    reader = CommandMetrics(evaluation, config.metrics.patterns, Vocabulary.of(context.task.params), context.redact)
    started = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sweep-script-")))
        cleanup.callback(context.inputs.reads.close)
        # The command may be waiting at an event, so it is ended only after the events are closed.
        process_cleanup = cleanup.enter_context(contextlib.ExitStack())
        events = EventReceiver(scratch, evaluation.required, SOURCES)
        cleanup.callback(events.close)
        process = launching.start_evaluation(config, trial, weights=weights, scratch=scratch, events=events)
        process_cleanup.callback(process.close)
        _follow(process, events, reader, trial)
        if process.status:
            raise TrialError(f"The command of evaluate.{evaluation.name} {process.describe_failure()}")
        measurements = reader.finish(seconds=time.monotonic() - started)
        _require_metrics(measurements, evaluation, process)
    return measurements


def _follow(process: Process, events: EventReceiver, reader: CommandMetrics, trial: Trial) -> None:
    """Give the reader all that the command prints and logs until it ends. Raise TrialStopped if the driver says so."""
    context = trial.context
    while process.status is None:
        context.reporter.obey(context.channel.link.notice())
        batches = process.read(POLL_INTERVAL, events.wakeup_descriptor)
        for event in events.read():
            reader.read_event(event)
        events.acknowledge()
        for lines, is_stderr, is_first_rank in batches:
            for line in lines:
                reader.read_line(line, is_stderr, is_first_rank)


def _require_metrics(measurements: Measurements, evaluation: EvaluationTask, process: Process) -> None:
    """Raise TrialError, with the command's last lines, if it has given no metric or lacks a required one."""
    error = describe_missing(evaluation, measurements.metrics)
    if not error and not measurements.metrics:
        error = f"The command of evaluate.{evaluation.name} gave no metric."
    if error:
        advice = HOW_TO_GIVE_METRICS.format(name=evaluation.name)
        raise TrialError(f"{error}\n{advice} {process.describe_untapped_python()}{process.describe_last_lines()}")
