"""Carries out `sweep debug`: it stands in for the driver of one trial, and shows what that trial tells it."""

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from orchestrator.core import messages, records
from orchestrator.core.assignment import AttemptOptions
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import format_bytes, format_count, format_params, format_table, printable
from orchestrator.core.messages import Action, Answer, Message, Reported, SyncRequest
from orchestrator.core.records import Metrics
from orchestrator.core.redaction import Redactor, secrets_among
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.scoring.state import missing_objective_error
from orchestrator.core.series import series_refusal, series_table
from orchestrator.core.transitions import apply_record
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, format_value, is_within
from orchestrator.driver.assignments import build_assignment
from orchestrator.driver.policies import folds, reports
from orchestrator.driver.report_weights import ReportWeights
from orchestrator.outcomes import sweep_outcome
from orchestrator.spec import written_secrets
from orchestrator.spec.axes import Axis, Choice, Grid, Setting, Variants
from orchestrator.spec.document import Document
from orchestrator.spec.space import Cell, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.worker.descriptor_filter import filtered_descriptors

MAX_VALUES_PER_LINE = 12


def choose(spec: Spec, name: str | None) -> TrialSpec:
    """Return the trial to debug: the one whose id begins with `name`, the `best` one, or by default the first.

    From a stored trial only the values of the axes and the seed are taken. All else comes from the spec as it is now,
    so that a fix can be tried on that trial. Raises SpecError if the spec's `where` rules those values out.
    """
    if name is None:
        return spec.cells[0].first
    results = sweep_outcome.from_spec(spec)
    planned_matches = [planned.first for planned in spec.cells if name and planned.first.id.startswith(name)]
    is_stored = any(trial_id.startswith(name) for trial_id in results.history.trials)
    if len(planned_matches) == 1 and not is_stored:
        return planned_matches[0]
    # After an edit to the code, no stored trial may match the spec any more. The latest run's winner is then meant.
    if name == "best" and not results.best and results.history.runs:
        results = sweep_outcome.from_history(results.store, results.history)
    record = results.find(name)
    trial = spec.trial(_cell_of(record, spec), {}, spec.replicates.replicate_of(record))
    if not trial:
        raise SpecError(f"`where` rules out the values of trial {record.id}. Add where=null to the command.")
    return trial


def _cell_of(record: TrialRecord, spec: Spec) -> Cell:
    """Return a cell, which is a choice of values for axes, that fixes every axis at a stored trial's value.

    A key that the command line overrides does not take the stored value.
    """
    document = spec.document
    overridden_keys = list(_overrides(spec))
    axes = {key: axis for _, key, axis in walk(document.space)}
    fixed: dict[str, Setting] = {}
    for key, value in record.written.items():
        if not is_within(key, overridden_keys):
            fixed[key] = _setting_for(key, value, axes.get(key), document)
    # An axis that is newer than the trial takes its first value.
    first_trial = spec.cells[0].first
    for key, setting in first_trial.cell.fill(first_trial.point).fixed.items():
        if key in document.space and key not in fixed:
            fixed[key] = setting
    variant_keys = frozenset(key for key in fixed if isinstance(axes.get(key), Variants))
    return Cell(fixed, variant_keys)


def _setting_for(key: str, stored_value: object, axis: Axis | None, document: Document) -> Setting:
    """Return the setting for a stored value of an axis. A secret is not stored, and comes from the axis."""
    if isinstance(axis, Grid | Choice):
        for option in axis.options:
            as_stored = written_secrets.hide(key, option.value, document.redact)
            if as_stored != option.value and as_stored == stored_value:
                return option
    return Setting(stored_value, axis.origin if axis else document.origin)


def _overrides(spec: Spec) -> dict[str, object]:
    """Return the values that the command line gives, by dotted key."""
    return {key: value for layer in spec.document.overrides for key, value in flatten(layer.data()).items()}


def run(spec: Spec, trial: TrialSpec, debugger: bool = True) -> None:
    """Run a trial in this process and print its score. Raises SweepError where a sweep would give it no score.

    Whatever the trial saves goes to a temporary store. With `debugger`, an exception opens pdb.
    """
    from orchestrator.worker import debugging

    if spec.provisional:
        raise SpecError(f"{spec.settings.name} takes values from a sweep that has no winner yet. Run that one first.")
    real_store = SweepStore(spec.settings.store_location, spec.settings.name)
    with tempfile.TemporaryDirectory(prefix="sweep-debug-", ignore_cleanup_errors=True) as scratch_folder:
        scratch_store = SweepStore(scratch_folder, real_store.name)
        assignment = build_assignment(
            trial,
            spec,
            trial_id=trial.id,
            store=scratch_store,
            pins=real_store.history().pins,
            judge_every_report=True,
            options=AttemptOptions(debug=True, debugger=debugger),
        )
        redact = Redactor(assignment.environment.secrets)
        link = ConsoleLink(spec, trial, scratch_store, SharedCache(real_store.files), redact)
        _introduce(link, spec, trial)
        try:
            with _filtered_output(assignment.environment.secrets):
                returned = debugging.run(assignment, trial.resources, link)
            link.print_summary(returned)
        except SweepError as error:
            raise SweepError(redact(str(error))) from None


def _filtered_output(secrets: dict[str, str]) -> contextlib.AbstractContextManager[None]:
    """Hide secrets in all that the trial prints. If there are none, pdb keeps the terminal and its line editing."""
    if secrets or secrets_among(os.environ):
        return filtered_descriptors(secrets)
    return contextlib.nullcontext()


def _introduce(link: "ConsoleLink", spec: Spec, trial: TrialSpec) -> None:
    """Say which trial runs, and warn of the spec's problems and of how this run differs from one in a sweep."""
    overrides = _overrides(spec).items()
    redact = spec.document.redact
    overridden = {key: written_secrets.hide(key, value, redact) for key, value in overrides if key in spec.builder.base}
    link.say(f"Trial {trial.id} of {spec.settings.name}: {format_params(trial.params | overridden)}".rstrip(": "))
    for problem in spec.warnings:
        link.warn(str(problem))
    if trial.resources.workers > 1:
        link.warn(f"It runs on one worker here, and on {trial.resources.workers} in a sweep.")
    if trial.resources.packages:
        link.warn("resources.packages are not installed here.")


class _Series(NamedTuple):
    """One metric from one source."""

    metric: str
    source: str


class ConsoleLink:
    """The trial's Link under `sweep debug`, which prints what it is told and judges reports as a sweep would.

    Its lines go to standard error, among the trial's own, and its summary goes to standard output.
    """

    def __init__(
        self, spec: Spec, trial: TrialSpec, scratch_store: SweepStore, real_cache: SharedCache, redact: Redactor
    ) -> None:
        self._objectives = spec.settings.objective
        self._objective_names = [objective.metric for objective in self._objectives]
        self._recipe = trial.recipe
        self._record = TrialRecord(**dataclasses.asdict(trial.definition()))
        self._weights = ReportWeights(self._record, is_resumed=False)
        self._scratch_store = scratch_store
        self._real_cache = real_cache
        self._redact = redact
        self._value_counts: Counter[_Series] = Counter()
        self._last_values: dict[_Series, float] = {}
        # Numbers captured from the program's output come again in logs and reports, and are not shown or counted
        # twice. They are kept as reprs, so that NaN matches NaN.
        self._captured_values: set[str] = set()
        self._warned_topics: set[str] = set()
        self._failure = ""  # why a sweep would have ended the trial, or empty if it would not
        self._has_asked_for_weights = False  # whether an answer has told the trial to save its weights

    def say(self, text: str) -> None:
        """Print a line of our own, after whatever the trial has printed so far."""
        sys.stdout.flush()
        print(f"[sweep] {printable(self._redact(text))}", file=sys.stderr, flush=True)

    def warn(self, text: str, topic: str = "") -> None:
        """Print a warning, but only the first for each topic. Without a topic, the text itself is the topic."""
        topic = topic or text
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self.say(f"Warning: {text}")

    # The Link protocol

    def tell(self, message: Message) -> None:
        """Show what a message says."""
        match message:
            case messages.RawMetrics():
                self._on_raw_metrics(message)
            case Reported():
                self._on_report(message)
            case records.Log():
                self._on_log(message)
            case records.SeriesRead():
                self._record.series = message.choices
            case records.ScoredAtLast():
                apply_record(self._record, message)
                self._record.sweep_scores_last = True
            case records.Retraction():
                self._record.reports.clear()
                self._weights.forget_reports()
                self.say("The reports so far are taken back, since the objective is now read in another way.")
            case records.Unsaved():
                apply_record(self._record, message)
            case messages.FinalSave():
                self._weights.final_save = message
            case records.Checkpoint():
                self._on_checkpoint(message)
            case records.Warned():
                self.warn(message.text, message.topic)
            case messages.RunWarning() | messages.Cancelled():
                self.warn(message.text)
            case messages.Pruned():
                self._failure = f"The trial pruned itself, so it has no final score. {message.text}".rstrip()
            case messages.WroteOutside():
                self.warn(f"It saves to {message.path}, where trials would overwrite each other. Use {{trial.folder}}.")

    def ask(self, message: Reported | SyncRequest) -> Answer:
        """Show a message and answer it. Weights are asked for once, so that the code which saves them is tried too."""
        self.tell(message)
        offers_weights = isinstance(message, Reported) and bool(message.report.weights)
        save_weights = offers_weights and not self._has_asked_for_weights
        if save_weights:
            self._has_asked_for_weights = True
        return Answer(action=Action.STOP if self._failure else Action.CONTINUE, save_weights=save_weights)

    def notice(self) -> Action:
        return Action.CONTINUE

    def forks(self) -> frozenset[int]:
        return frozenset()

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        """Return a cache entry from the real store, or else build it in `cache`, leaving the real store unchanged."""
        return self._real_cache.find(key) or cache.entry(key, build)

    # Messages

    def _on_raw_metrics(self, message: messages.RawMetrics) -> None:
        """Show and count values that were captured from the program's output, and remember them as shown."""
        self._count(message.source, message.metrics)
        self._captured_values.update(repr(value) for value in message.metrics.values())
        text = f"read {self._format_metrics(message.metrics)} from {message.source}"
        self.say(f"{text}: {message.line}" if message.line else text)

    def _on_log(self, logged: records.Log) -> None:
        """Show and count logged values, except for those that were already shown when they were captured."""
        metrics = self._without_captured(logged.metrics)
        runs_users_code = self._recipe.takes_params
        source = "trial.log" if runs_users_code else "the recipe's log"
        prints_own_progress = bool(self._recipe.step_metric)  # only recipes with our training loop have a step metric
        to_show = metrics
        if prints_own_progress:  # then a metric is shown only the first time, before it has been counted
            to_show = {
                name: value for name, value in metrics.items() if _Series(name, source) not in self._value_counts
            }
        self._count(source, metrics)
        if to_show:
            self.say(f"logged {self._format_metrics(to_show)} at step {logged.step} from {source}")

    def _on_report(self, message: Reported) -> None:
        """Show and keep a report, and note if it would end the trial in a sweep."""
        earlier = self._record.reports
        if reports.repeats_last_report(message, earlier):
            return
        report = dataclasses.replace(message.report)
        if not self._recipe.saves_unasked and not self._recipe.saves_on_request:
            for record in self._weights.note_offer(message, report, self._objectives):
                apply_record(self._record, record)
        report.weights = None
        if message.returned and folds.is_result_of_folds(self._record, report, self._objective_names[0]):
            self._record.sweep_scores_last = True
        line = f"REPORT at step {report.step}: {self._format_metrics(report.metrics)}"
        given_directly = self._without_captured(report.metrics)
        if given_directly:
            source = self._source_of(message)
            self._count(source, given_directly)
            line += f" from {source}"
        self.say(line)
        ending = reports.fatal_ending(
            report, earlier, self._objective_names, must_have_objective=not self._recipe.reports_objective_later
        )
        if ending:
            self._failure = f"The trial diverged: {ending.error}" if ending.state == "diverged" else str(ending.error)
        earlier.append(report)

    def _source_of(self, message: Reported) -> str:
        """Return who made a report. Under a recipe that takes params, that is the user's own code."""
        if message.returned:
            return "the return value"
        return "trial.report" if self._recipe.takes_params else "the recipe"

    def _on_checkpoint(self, checkpoint: records.Checkpoint) -> None:
        """Show a checkpoint's size, and delete it, since nothing will read it."""
        files = format_count(max(checkpoint.files, 0), "file")
        self.say(f"saved {files} of {format_bytes(checkpoint.size)} at step {checkpoint.step}")
        store = self._scratch_store
        shutil.rmtree(store.files.address(store.checkpoint(checkpoint.id, checkpoint.name)), ignore_errors=True)

    def _count(self, source: str, metrics: Metrics) -> None:
        """Add values to the summary's table."""
        for name, value in metrics.items():
            series = _Series(metric=name, source=source)
            self._value_counts[series] += 1
            self._last_values[series] = value

    def _without_captured(self, metrics: Metrics) -> Metrics:
        """Leave out the values that were captured from the program, and have been shown with their real source."""
        return {name: value for name, value in metrics.items() if repr(value) not in self._captured_values}

    def _format_metrics(self, metrics: Metrics) -> str:
        """Return the first few metrics as NAME=VALUE, beginning with the objectives."""
        names = sorted(metrics, key=lambda name: name not in self._objective_names)
        text = " ".join(f"{name}={format_value(metrics[name])}" for name in names[:MAX_VALUES_PER_LINE])
        if len(names) > MAX_VALUES_PER_LINE:
            text += f" and {len(names) - MAX_VALUES_PER_LINE} more"
        return text

    # The summary

    def print_summary(self, returned: str | None) -> None:
        """Print the table of all metrics and then the score. Raises SweepError if the trial has no score.

        `returned` describes what the trial's function returned, if that could not be read as a result.
        """
        print(self._metric_table(), flush=True)
        if self._failure:
            raise SweepError(self._failure)
        self._record.state = "completed"
        for record in self._weights.on_completion(self._objectives):
            apply_record(self._record, record)
        if self._recipe.takes_params and not self._record.series and not self._record.sweep_scores_last:
            self._look_for_folds()
        self._print_series()
        scored = score_trial(self._record, self._objectives)
        if not scored.report:
            raise SweepError(missing_objective_error(self._objective_names, self._record.reports, returned))
        scores = []
        for name, score in scored.scores(self._objectives).items():
            source = f" (from {self._record.series[name]['counted']})" if name in self._record.series else ""
            scores.append(f"{name} = {format_value(score)}{source}")
        report_count = format_count(len(self._record.reports), "report")
        line = f"Score: {', '.join(scores)} at step {scored.report.step}, of {report_count}. Nothing was stored."
        print(printable(line))

    def _look_for_folds(self) -> None:
        """Score a function's own reports as a sweep would, if they are folds."""
        objective = self._objectives[0]
        record = self._record
        record.sweep_scores_last = folds.ends_with_mean_of_folds(record, [], objective.metric)
        offer = None if record.sweep_scores_last else folds.series_of_folds(record, objective)
        if not offer:
            return
        record.series = {objective.metric: offer.choice}
        if objective.series == folds.MEAN:
            offer.choice["counted"] = folds.MEAN
            record.reports = [dataclasses.replace(record.reports[-1], metrics={objective.metric: offer.mean})]

    def _print_series(self) -> None:
        """Print the series of each objective that has several. Raises SweepError where a sweep would stop for them."""
        for objective in self._objectives:
            choice = self._record.series.get(objective.metric)
            error = series_refusal(objective.metric, choice, objective.series) if choice else None
            if error:
                raise SweepError(error)
            if choice and len(choice["series"]) > 1:
                print(f"The series of {objective.metric}:\n{series_table(choice)}\n", flush=True)

    def _metric_table(self) -> str:
        """Return a table with a row for each metric and source, or an empty text if there were no metrics."""
        rows = [
            [series.metric, series.source, f"{count:,}", format_value(self._last_values[series])]
            for series, count in sorted(self._value_counts.items())
        ]
        if not rows:
            return ""
        table: str = self._redact(format_table(["metric", "from", "values", "last"], rows))
        return f"\n{table}\n"
