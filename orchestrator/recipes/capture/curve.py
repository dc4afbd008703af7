"""Turns a program's readings into the trial's reports and logs. It runs on rank 0."""

from collections.abc import Callable

from orchestrator.core.messages import RawMetrics, RunWarning
from orchestrator.core.records import Metrics, ScoredAtLast, SeriesRead
from orchestrator.core.series import WORSE_PHASE, SeriesChoice
from orchestrator.recipes.capture import stored_series
from orchestrator.recipes.capture.advice import shorten
from orchestrator.recipes.capture.candidates import Candidate
from orchestrator.recipes.capture.choice import Choice
from orchestrator.recipes.capture.evaluations import Evaluations, Measurement
from orchestrator.recipes.capture.metric_names import MetricNames, Routes
from orchestrator.recipes.capture.readings import BAR, Field, Reading, Times, phase_in_name
from orchestrator.recipes.capture.selection import Selection
from orchestrator.recipes.capture.series import Series
from orchestrator.recipes.capture.spool import Row, Spool
from orchestrator.recipes.capture.summary import Value
from orchestrator.recipes.capture.trust import Trust
from orchestrator.trial.trial import Trial

MAX_STORED_VALUES = 10_000  # of a series that the rules have set aside. To pick a longer one, the trial runs again


class CurveBuilder:
    """Builds a trial's curve from readings. Logs go to the trial at once, and reports are left for the caller.

    Attributes:
        evaluations: The reports that the caller has yet to make, or to take back.
        selections: The series of each objective.
        has_own_reports: The user's function reports the objectives itself, so libraries' values of them are ignored.
        read_between: When the readings that are being added were given, if the caller keeps track of that.
    """

    def __init__(
        self,
        trial: Trial,
        trust: Trust,
        counts_reports: bool = False,
        was_checkpoint_read: Callable[[], bool | None] = lambda: True,
    ) -> None:
        """Begin a curve, or continue that of the trial's checkpoint. `Evaluations` explains the last two arguments."""
        context = trial.context
        judging = context.judging
        self.trust = trust
        self.evaluations = Evaluations(trial, counts_reports, was_checkpoint_read)
        self.names = MetricNames(judging.objectives, trust.sources, context.redact)
        self.selections: dict[str, Selection] = {}
        for objective in judging.objectives:
            known = context.options.program_profile.get("series", {}).get(objective, {})
            selection = Selection(objective, judging.series.get(objective, ""), trust, judging.scored_by, known)
            selection.resume(context.resume.reader_state)
            self.selections[objective] = selection
        self.has_own_reports = False
        self.read_between: Times = None
        self._trial = trial
        self._context = context
        self._counts_reports = counts_reports
        self._spool = Spool()
        self._partial: Metrics = {}  # the metrics of the next evaluation, while some objectives are still missing
        self._log_counts: dict[str, int] = {}
        self._overruled_by = ""
        self._choices: dict[str, Choice] = {}  # once the program has ended
        self._stored: dict[str, frozenset[str]] = {}  # the names of each objective's stored series

    def reader_state(self) -> dict[str, object]:
        """Return what a checkpoint stores of this curve."""
        series = {objective: selection.reader_state() for objective, selection in self.selections.items()}
        return self.evaluations.reader_state() | {"series": series}

    def add(self, reading: Reading) -> None:
        """Take in one printed line or one call to a library, and make an evaluation or a log of it."""
        routes = self.names.routes(reading.layout)
        numbers = reading.numbers
        others = {name: numbers[index] for name, index in routes.others}
        if routes.near_objectives or self._context.options.debug:
            self._remark_on(reading, routes)
        is_reported = False
        unchosen: Metrics = {}
        for index, field in routes.objectives:
            value = Value(numbers[index], reading.texts[index] if reading.texts else "")
            if self._add_objective(field, value, reading, others):
                is_reported = True
            elif field.label.phase and not field.label.rank:
                unchosen[f"{field.label.phase} {field.name}"] = value.number
        if unchosen:
            unchosen = {name: number for name, number in unchosen.items() if name not in self.selections}
        if not is_reported:
            self._log(others | unchosen if unchosen else others, reading.step)
        elif unchosen and self.evaluations.waiting:
            self.evaluations.waiting[-1].metrics |= unchosen

    def _add_objective(self, field: Field, value: Value, reading: Reading, others: Metrics) -> bool:
        """Add a value to its series, and return whether that is the one that is reported."""
        if self.has_own_reports:
            return False
        selection = self.selections[field.name]
        series = selection.table.add(field, value, reading)
        if series is None:  # it only repeats a value
            if selection.is_return_to_best(field.label, value):
                self._context.saver.has_restored_best = True
            return True
        row = (field.name, series.index, value.number, others, reading.step, reading.position, self.read_between)
        self._spool.append(row)
        if selection.is_news(series) and self._switch(selection, selection.likeliest(), just_added=series):
            return series.index in selection.members
        if selection.current is None or series.index not in selection.members:
            return False
        self._collect(stored_series.measurement_of(Row(*row), selection.current, selection.is_doubtful))
        return True

    def _switch(self, selection: Selection, candidate: Candidate | None, just_added: Series | None = None) -> bool:
        """Report this candidate from now on. Return whether all values so far had to be gone through again for that.

        They need not if the candidate is the present one, or only adds the series of the value that was `just_added`.
        """
        if candidate is None:
            return False
        was_reporting = selection.current is not None
        earlier_members = selection.members
        selection.take(candidate)
        added = selection.members - earlier_members
        if candidate.is_whole_series and earlier_members <= selection.members:
            is_only_the_latest = (
                just_added is not None and just_added.summary.count == 1 and added == {just_added.index}
            )
            if not added or is_only_the_latest:
                return False
        if was_reporting or len(self.selections) > 1:
            self.evaluations.retract()
        self._replay()
        return True

    def _replay(self) -> None:
        """Make evaluations of all values so far of the series that are reported."""
        self._partial = {}
        for row in self._spool:
            selection = self.selections[row.objective]
            current = selection.current
            if current and current.is_whole_series and row.series in selection.members:
                self._collect(stored_series.measurement_of(row, current, selection.is_doubtful))
        for objective, selection in self.selections.items():
            if selection.current and not selection.current.is_whole_series:
                self._collect(next(stored_series.measurements_of(objective, selection.current, self._spool)))

    def _collect(self, measurement: Measurement) -> None:
        """Make an evaluation once all objectives have come. They may come in separate readings."""
        if len(self.selections) > 1:
            self._partial |= measurement.metrics
            if not self._partial.keys() >= self.selections.keys():
                return
            is_doubtful = any(selection.is_doubtful for selection in self.selections.values())
            measurement = measurement._replace(metrics=self._partial, is_doubtful=is_doubtful)
            self._partial = {}
        self._count(measurement.metrics)
        self.evaluations.add(measurement)

    def _log(self, metrics: Metrics, step: int | None) -> None:
        """Log the metrics, without those that the user's function reports itself.

        Without a step, the step is the number of times that the most frequent of these metrics has come.
        """
        if self.has_own_reports:
            reported_names = self._context.reporter.reported_names
            metrics = {name: number for name, number in metrics.items() if name not in reported_names}
        if metrics:
            count = self._count(metrics)
            self._context.reporter.send_log(metrics, count if step is None else step)

    def _count(self, metrics: Metrics) -> int:
        """Count that these metrics have come, and return the greatest of their counts."""
        counts = self._log_counts
        greatest = 0
        for name in metrics:
            count = counts[name] = counts.get(name, 0) + 1
            if count > greatest:
                greatest = count
        return greatest

    def _remark_on(self, reading: Reading, routes: Routes) -> None:
        """Warn of a name that is almost an objective's, and show `sweep debug` what a reading holds."""
        for field in routes.near_objectives:
            objective = self.names.likely_objective(field)
            if objective:
                text = f"No trial has given {objective} yet, but {field.label.source} has {field.name}."
                self._context.tell(RunWarning(f"{text} Is that the objective?"))
        fields = reading.layout.fields
        if self._context.options.debug and fields and fields[0].label.source in self.trust.sources:
            metrics = {field.name: number for field, number in zip(fields, reading.numbers, strict=True)}
            self._context.tell(RawMetrics(source=fields[0].label.source, metrics=metrics, line=shorten(reading.line)))

    def prefer_own_reports(self) -> None:
        """Stop reading the objectives from libraries, since the function gives them itself."""
        self.has_own_reports = True
        for selection in self.selections.values():
            if selection.current:
                selection.take(None)
                self.evaluations.retract()

    def overrule(self, name: str) -> None:
        """Take back the reports, since the program has ended with a score of its own. `name` stands for that."""
        self.prefer_own_reports()
        self._overruled_by = name

    def finish(self, **measured: float) -> None:
        """Choose each objective's series, now that the program has ended without an error.

        `measured` holds our own values for objectives, such as `seconds`, which count if the program has not given
        them.
        """
        for objective, selection in self.selections.items():
            if self.has_own_reports or not selection.table.series:
                continue
            candidate, self._choices[objective] = selection.settle()
            selection.is_doubtful = False
            if not self._append_closing_value(selection, candidate):
                self._switch(selection, candidate)
            self._announce_choice(objective, self._choices[objective])
        for name in measured.keys() & set(self.missing_objectives()):
            self._collect(Measurement(metrics={name: measured[name]}, named_step=None, position=()))
        self._store_series()

    def _append_closing_value(self, selection: Selection, candidate: Candidate | None) -> bool:
        """If the final candidate only adds a closing value to the curve, report that and keep the earlier reports."""
        if not candidate or not selection.current or not candidate.is_whole_series or len(self.selections) > 1:
            return False
        added = [series for series in candidate.members if series.index not in selection.members]
        if len(added) != 1 or len(candidate.members) != len(selection.members) + 1 or added[0].summary.count != 1:
            return False
        selection.take(candidate)
        *_, last = stored_series.measurements_of(selection.objective, candidate, self._spool)
        if last.metrics[selection.objective] != added[0].summary.last.number:
            self.evaluations.retract()
            self._replay()
        else:
            self._collect(last)
        return True

    def _announce_choice(self, objective: str, choice: Choice) -> None:
        """Tell the driver if an evident choice is scored by its last value, and warn of what may surprise the user."""
        chosen = self.selections[objective].current
        if not chosen or chosen is not choice.evident or objective in self._context.judging.series:
            return
        if not chosen.is_whole_series and self._context.judging.every_report:
            self._context.tell(ScoredAtLast(id=self._trial.id))  # a trial that is stopped among its folds cannot win
        if chosen.label.shape == BAR:
            text = f"{objective} is read from a progress bar, which rounds it, and may show one batch"
            self._trial.warn(f"{text}: `{chosen.members[0].sample}`", f"bar of {objective}")
        other_phases = [name for name, reason in choice.set_aside.items() if reason == WORSE_PHASE]
        if other_phases and not phase_in_name(objective):
            text = f"{objective} comes in several phases. It is read from the series {chosen.name}"
            self._trial.warn(f"{text}, and not from {other_phases[0]}.", f"phases of {objective}")

    def _store_series(self) -> None:
        """Store the series' values if there is more than one way to read them, and this attempt has seen them all."""
        listed = {objective: self.selections[objective].listed(choice) for objective, choice in self._choices.items()}
        if self._context.resume.reports or all(len(candidates) == 1 for candidates in listed.values()):
            return
        for objective, candidates in listed.items():
            set_aside = self._choices[objective].set_aside
            candidates[:] = [
                candidate
                for candidate in candidates
                if candidate.name not in set_aside or candidate.summary.count <= MAX_STORED_VALUES
            ]
            self._stored[objective] = frozenset(candidate.name for candidate in candidates)
        stored_series.store(listed, self._spool, self._context.workspace, self._counts_reports)

    def missing_objectives(self) -> list[str]:
        """Return the objectives that no source has given."""
        return [objective for objective, selection in self.selections.items() if not selection.table.series]

    def close(self) -> None:
        """Tell the driver which series the reports came from. Call this however the attempt ends."""
        self._spool.close()
        choices: dict[str, SeriesChoice] = {}
        for objective, selection in self.selections.items():
            if selection.current:
                stored = self._stored.get(objective, frozenset())
                choices[objective] = selection.described(self._choices.get(objective), stored)
            elif self._overruled_by and selection.table.series:
                choices[objective] = selection.overruled_by(self._overruled_by)
        for row in (row for choice in choices.values() for row in choice["series"]):
            row["sample"] = self._context.redact(row["sample"])
        if choices:
            self._context.tell(SeriesRead(id=self._trial.id, choices=choices))
