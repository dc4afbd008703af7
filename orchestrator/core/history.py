"""Holds what a sweep's ledger says. Applying its records in order is the only way in which this state changes.

The "ledger" is the sweep's append-only log of records. A "run" is one `sweep run` command, and the "driver" is its
process. A "pin" fixes a repository on the Hugging Face hub at one commit.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.core import records
from orchestrator.core.errors import SpecError
from orchestrator.core.reads import ReadTable
from orchestrator.core.records import Definition, Record, Run, State
from orchestrator.core.scoring.objective import Objective, scoring_rules
from orchestrator.core.scoring.rule import LastValueEvidence
from orchestrator.core.scoring.state import present_status
from orchestrator.core.transitions import apply_record
from orchestrator.core.trial_record import TrialRecord


class History:
    """The state of one sweep: its runs, its trials, its pins, the schedulers' notes and what trials have read."""

    def __init__(self) -> None:
        self.trials: dict[str, TrialRecord] = {}
        self.runs: list[Run] = []
        self.pins: dict[str, str] = {}  # the commit of each hub repository, by its HubName.pin
        self.notes: dict[str, list[dict[str, Any]]] = {}  # the schedulers' notes, by trial
        self.reads = ReadTable()
        self.counts: Counter[State] = Counter()  # the number of trials in each state
        self.count = 0  # the number of records that have been applied
        self.scores_last = False  # whether the last value is the score, where `objective.at` is not written
        self._objectives: Sequence[Objective] = ()  # those under which the trials have their states
        self._last_value_evidence = LastValueEvidence()

    @property
    def members(self) -> list[TrialRecord]:
        """The trials of the latest run: the stored ones inside its search space, and those that it added."""
        if not self.runs:
            return []
        return [self.trials[trial_id] for trial_id in self.runs[-1].trials]

    @property
    def objectives(self) -> Sequence[Objective]:
        """The objectives under which the trials have their states. Their targets may be out of date."""
        return self._objectives

    def find(self, prefix: str) -> TrialRecord:
        """Return the one trial whose id begins with the prefix. Raises SpecError if there are none or several."""
        matches = [trial for trial in self.trials.values() if prefix and trial.id.startswith(prefix)]
        if len(matches) != 1:
            raise SpecError(f"{len(matches) or 'No'} trials of this sweep have an id that begins with {prefix!r}.")
        return matches[0]

    def runs_at(self, times: Iterable[float]) -> list[Run]:
        """Return each run that was the latest at one of these times, in order."""
        starts = [run.time for run in self.runs]
        numbers = {bisect.bisect_right(starts, time) - 1 for time in times}
        return [self.runs[number] for number in sorted(numbers) if number >= 0]

    def runs_that_trained(self, trial: TrialRecord) -> list[Run]:
        """Return the runs during which an attempt of this trial began."""
        return self.runs_at(span.start for span in trial.spans)

    def apply(self, record: Record) -> None:
        """Count the ledger's next record, and change the run, the pin, the notes or the trial that it is about."""
        self.count += 1
        if isinstance(record, Run):
            self.add_run(record)
        elif isinstance(record, records.RunEnd):
            self.runs[-1].end = record
        elif isinstance(record, records.Pin):
            self.pins[record.name] = record.commit
        elif isinstance(record, records.Restamped):
            self.reads.restamp(record.stamps)
        elif isinstance(record, Definition):
            self._define(record)
        elif isinstance(record, records.Note):
            self.notes.setdefault(record.id, []).append(record.facts)
        elif isinstance(record, records.Refresh):
            self._refresh(record)
        else:
            self._advance_trial(self.trials[record.id], record)

    def add_run(self, run: Run) -> None:
        """Add a run as the latest, whose objectives then decide the trials' states."""
        run.trials = dict.fromkeys(run.members)  # an ordered set of ids
        self.runs.append(run)
        self.judge_by([Objective.from_stored(objective) for objective in run.objective])
        self._choose_rule()

    def add_trial(self, trial: TrialRecord) -> None:
        """Add a trial as a snapshot holds it."""
        self.trials[trial.id] = trial
        self.counts[trial.state] += 1
        self._judge(trial)
        self._weigh_evidence(trial)

    def judge_by(self, objectives: Sequence[Objective]) -> None:
        """Give every trial the state that it has under these objectives, until the next run. Nothing stores that."""
        if scoring_rules(objectives) != scoring_rules(self._objectives):
            self._objectives = objectives
            for trial in self.trials.values():
                self._judge(trial)

    def _judge(self, trial: TrialRecord) -> None:
        self.counts[trial.state] -= 1
        trial.show_status(present_status(trial.ledger_status, trial, self._objectives))
        self.counts[trial.state] += 1

    def _weigh_evidence(self, trial: TrialRecord) -> None:
        """Take in what a new or changed trial shows about whether the sweep is scored by its trials' last values."""
        trial.sweep_scores_last = self.scores_last
        was_evidence = trial.id in self._last_value_evidence
        self._last_value_evidence.note(trial)
        if was_evidence or trial.id in self._last_value_evidence:
            self._choose_rule()

    def _choose_rule(self) -> None:
        """Decide from the latest run's trials whether the last value is the score, and tell every trial of a change."""
        scores_last = bool(self.runs) and self._last_value_evidence.holds_among(self.runs[-1].trials)
        if scores_last != self.scores_last:
            self.scores_last = scores_last
            for trial in self.trials.values():
                trial.sweep_scores_last = scores_last

    def _advance_trial(self, trial: TrialRecord, record: Record) -> None:
        """Apply a record of what a trial did, and keep the number of trials in each state up to date."""
        self.counts[trial.state] -= 1
        if isinstance(record, records.Start | records.StateChange):  # these act on the state that the ledger holds
            trial.show_status(trial.ledger_status)
        apply_record(trial, record)
        self.counts[trial.state] += 1
        if isinstance(record, records.StateChange | records.SeriesRead):
            self._judge(trial)
        if isinstance(record, records.StateChange | records.SeriesRead | records.ScoredAtLast):
            self._weigh_evidence(trial)
        if isinstance(record, records.Start):
            self._inherit_from_donor(trial, record)
        elif isinstance(record, records.Used | records.Evaluated):
            self.reads.add(record.first_new, record.new)

    def _define(self, definition: Definition) -> None:
        """Create a trial or update its definition, and add it to the latest run.

        A known trial may be defined again with other resources. A "bill" is a stretch of its time at one count of
        devices and one price, so such a change closes the present bill.
        """
        fields = _definition_fields(definition)
        if definition.id not in self.trials:
            self.trials[definition.id] = TrialRecord(**fields)
            self.counts["pending"] += 1
        trial = self.trials[definition.id]
        bill_before = trial.open_bill(trial.seconds)
        for name, value in fields.items():
            setattr(trial, name, value)
        devices_or_price_changed = bill_before != trial.open_bill(trial.seconds)
        if devices_or_price_changed and bill_before.seconds > 0:
            # Close the bill, so that time which is already spent keeps the devices and the price that it had.
            trial.bills.append(bill_before)
        trial.count += 1  # a definition is numbered among the trial's records, like any other
        if self.runs:
            self.runs[-1].trials[definition.id] = None  # adds the id to an ordered set
        self._weigh_evidence(trial)

    def _refresh(self, refresh: records.Refresh) -> None:
        """Replace a trial that is to run anew by a pending one, with only its definition and what it has cost."""
        old = self.trials[refresh.id]
        self.trials[old.id] = TrialRecord(
            **_definition_fields(old),
            archived_sweeps=[*old.archived_sweeps, refresh.archived_sweep],
            old_bills=[*old.old_bills, *old.bills, old.open_bill(old.seconds + old.evaluation_seconds)],
        )
        self.notes.pop(old.id, None)
        self.counts[old.state] -= 1
        self.counts["pending"] += 1
        self._weigh_evidence(self.trials[old.id])

    def _inherit_from_donor(self, trial: TrialRecord, start: records.Start) -> None:
        """If the trial starts from the weights of another, the donor, record that it depends on the donor's code.

        The trial takes on the donor's reads, the older of the two recipe revisions, and the donor's measured
        size of the data. So a later change to the donor's code marks this trial's result as stale too.
        """
        source = start.change or start.origin  # a PBT exploit, or first steps that another trial trained
        donor = self.trials.get(source["donor"]) if source else None
        if donor:
            trial.add_modules(donor.modules)
            trial.add_reads(donor.reads)
            trial.revision = min(trial.revision, donor.revision)
            trial.scale = donor.scale

    def abandoned(self) -> list[Record]:
        """Return the records that end all running attempts, for use when their driver has died.

        A trial ends as its scheduler had decided, if that decision is fully stored, and is otherwise paused. Each
        attempt is taken to have lasted until its last sign of life. The caller must apply the records.
        """
        endings: list[Record] = []
        for trial in self.trials.values():
            if trial.state != "running":
                continue
            ending = trial.ending or records.Abandoned(id=trial.id, state="paused", reason="interrupt")
            ending.time = trial.last_heard
            ending.seconds = trial.last_heard - trial.spans[-1].start
            endings.append(ending)
        return endings


def _definition_fields(trial: Definition) -> dict[str, Any]:
    """Return the fields that a Definition is made from, without the state that a TrialRecord adds to them."""
    return {name: getattr(trial, name) for name in Definition.__match_args__}
