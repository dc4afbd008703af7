"""Stands in for the driver under `sweep debug`: it shows what a trial tells it, and scores the trial."""

import dataclasses
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from orchestrator.core import messages, records
from orchestrator.core.errors import SweepError
from orchestrator.core.evaluation import NO_WEIGHTS
from orchestrator.core.formatting import format_bytes, format_count, format_table, printable
from orchestrator.core.messages import Action, Answer, Message, Reported, SyncRequest
from orchestrator.core.records import Metrics, Report
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import constraints_of, reported_objectives
from orchestrator.core.scoring.standing import constrained_value, score_trial
from orchestrator.core.scoring.state import missing_objective_error
from orchestrator.core.series import series_refusal, series_table
from orchestrator.core.transitions import apply_record
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_value
from orchestrator.driver.policies import folds, reports
from orchestrator.driver.report_weights import ReportWeights
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore

MAX_VALUES_PER_LINE = 12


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
        self._reported = reported_objectives(self._objectives)  # the others come from evaluations
        self._objective_names = [objective.metric for objective in self._reported]
        self._is_evaluated = bool(spec.settings.evaluate)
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
        self._offers: dict[str, Report] = {}  # the report that each checkpoint was offered with, by its name
        self._kept_weights: list[str] = []  # the checkpoints that may be evaluated, the newest last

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
        """Show a message and answer it.

        Weights are asked for once, so that the code which saves them is tried too, or each time if they are evaluated.
        """
        self.tell(message)
        offers_weights = isinstance(message, Reported) and bool(message.report.weights)
        save_weights = offers_weights and (self._is_evaluated or not self._has_asked_for_weights)
        if save_weights:
            self._has_asked_for_weights = True
        return Answer(action=Action.STOP if self._failure else Action.CONTINUE, save_weights=save_weights)

    def notice(self) -> Action:
        return Action.CONTINUE

    def forks(self) -> frozenset[int]:
        return frozenset()

    def lent_cores(self) -> int:
        return 0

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
        if report.weights:
            self._offers[report.weights] = report
        report.weights = None
        may_sum_up_folds = message.returned and bool(self._objective_names)
        if may_sum_up_folds and folds.is_result_of_folds(self._record, report, self._objective_names[0]):
            self._record.sweep_scores_last = True
        line = f"REPORT at step {report.step}: {self._format_metrics(report.metrics)}"
        given_directly = self._without_captured(report.metrics)
        if given_directly:
            source = self._source_of(message)
            self._count(source, given_directly)
            line += f" from {source}"
        if report.metrics or not message.returned:  # an empty one only closes the trial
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
        """Show a checkpoint's size, and delete those that nothing will read."""
        files = format_count(max(checkpoint.files, 0), "file")
        self.say(f"saved {files} of {format_bytes(checkpoint.size)} at step {checkpoint.step}")
        final_save = self._weights.final_save
        holds_weights = checkpoint.name in self._offers or (final_save and final_save.name == checkpoint.name)
        if not self._is_evaluated or not holds_weights:
            self._delete(checkpoint.name)
            return
        scoring_report = score_trial(self._record, self._objectives).report
        outdated = [name for name in self._kept_weights if self._offers.get(name) is not scoring_report]
        for name in outdated:
            self._delete(name)
            self._kept_weights.remove(name)
        self._kept_weights.append(checkpoint.name)

    def _delete(self, checkpoint: str) -> None:
        store = self._scratch_store
        shutil.rmtree(store.files.address(store.checkpoint(self._record.id, checkpoint)), ignore_errors=True)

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

    def conclude(self, returned: str | None) -> None:
        """End the training, and print the table of all metrics. Raises SweepError if no report can give a score.

        `returned` describes what the trial's function returned, if that could not be read as a result.
        """
        print(self._metric_table(), flush=True)
        if self._failure:
            raise SweepError(self._failure)
        self._record.state = "completed"
        for record in self._weights.on_completion(self._objectives):
            apply_record(self._record, record)
        is_rule_known = self._record.series or self._record.sweep_scores_last or not self._reported
        if self._recipe.takes_params and not is_rule_known:
            self._look_for_folds()
        self._print_series()
        if not score_trial(self._record, self._objectives).report:
            raise SweepError(missing_objective_error(self._objective_names, self._record.reports, returned))

    def weights_to_evaluate(self) -> str:
        """Return the name of the checkpoint that goes with the score. Raises SweepError if the trial has saved none."""
        report = score_trial(self._record, self._objectives).report
        assert report
        if not self._kept_weights:
            raise SweepError(NO_WEIGHTS)
        if not report.weights:
            own = (name for name in self._kept_weights if self._offers.get(name) is report)
            report.weights = next(own, self._kept_weights[-1])
            if self._offers.get(report.weights) is not report:
                self.warn("The last weights are evaluated here. A sweep evaluates those of the score.")
        return report.weights

    def print_evaluation(self, result: records.Evaluation) -> None:
        """Print the table of an evaluation's metrics."""
        rows = [
            [name, format_value(value), " to ".join(map(format_value, result["intervals"].get(name, ())))]
            for name, value in result["metrics"].items()
        ]
        table = format_table(["metric", "value", "95% interval" if result["intervals"] else ""], rows)
        print(f"\n{self._redact(table)}\n", flush=True)

    def add_evaluation(self, result: records.Evaluation) -> None:
        """Let an evaluation count for the trial's score."""
        apply_record(self._record, records.Evaluated(id=self._record.id, result=result))

    def print_score(self) -> None:
        """Print the trial's score, and warn of each constraint that it does not meet."""
        scored = score_trial(self._record, self._objectives)
        assert scored.report
        for metric, bounds in constraints_of(self._objectives):
            value = constrained_value(scored, metric)
            if value is None:
                raise SweepError(f"objective.constraints names {metric}, which the trial has not given.")
            if bounds.violation(value):
                self.warn(f"{metric} is {format_value(value)}, which breaks its constraint. This trial could not win.")
        scores = []
        for name, score in scored.scores(self._objectives).items():
            source = f" (from {self._record.series[name]['counted']})" if name in self._record.series else ""
            scores.append(f"{name} = {format_value(score)}{source}")
        report_count = format_count(len(self._record.reports), "report")
        line = f"Score: {', '.join(scores)} at step {scored.report.step}, of {report_count}. Nothing was stored."
        print(printable(line))

    def _look_for_folds(self) -> None:
        """Score a function's own reports as a sweep would, if they are folds."""
        objective = self._reported[0]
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
