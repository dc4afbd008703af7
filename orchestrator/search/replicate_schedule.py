"""Decides when a configuration's repeats join the sweep. Nothing else in the search knows when they start."""

from collections.abc import Iterator, Sequence

from orchestrator.core.scoring.ranking import rank
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.configurations import ConfigurationFactory
from orchestrator.search.roster import Roster
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class ReplicateSchedule:
    """Says which repeats (a configuration's trials under further seeds or folds) are due at each of these moments.

    The moments are when a run begins, when trials that share steps join together, when a configuration's first trial
    ends, when a trial stands at the target, and when the search ends. Most methods are generators that look at the
    roster as they go. Add each repeat to the roster before taking the next, so that `limits.trials` holds.
    """

    def __init__(self, spec: Spec, roster: Roster, factory: ConfigurationFactory) -> None:
        self._replicates = spec.replicates
        self._settings = spec.settings
        self._scheduler_judges = spec.settings.scheduler.kind.judges
        self._roster = roster
        self._factory = factory
        self._finalists_chosen = False
        self._has_race_ended = False
        self.finalist_groups: set[str] = set()  # once they are chosen

    @property
    def awaited_finalists(self) -> int:
        """The number of best configurations that are yet to be chosen for repeats, once the search has ended."""
        return 0 if self._finalists_chosen else self._replicates.top or 0

    @property
    def is_racing(self) -> bool:
        """Whether `seeds: auto` may yet give any finalist another repeat."""
        return self._replicates.races and not self._has_race_ended

    @property
    def runs_to_pay_for(self) -> int:
        """The number of whole runs that starting a configuration commits to. One that may be pruned commits to one."""
        return 1 if self._scheduler_judges else self._replicates.certain_count

    def is_due_at_start(self, stored_repeat: TrialRecord) -> bool:
        """Tell whether a stored repeat joins as soon as a run begins.

        Under `seeds.top` one that has work left waits for the finalists, since its configuration may not be one again.
        """
        if not self._replicates.repeats_only_the_best:
            return True
        return stored_repeat.state == "running" or is_done(stored_repeat, self._settings)

    def due_with_lineage(self, members: Sequence[Candidate]) -> Iterator[TrialSpec]:
        """Yield the repeats that join together with these trials that begin alike, so that they share steps too.

        Repeats are only certain this early if every configuration gets them, and nothing can prune one.
        """
        if self._replicates.repeats_only_the_best or self._scheduler_judges:
            return
        for member in members:
            yield from self._missing_repeats(member.spec)

    def due_after_trial(self, first: Candidate) -> Iterator[TrialSpec]:
        """Yield the repeats of a configuration whose first trial has ended, unless that was pruned or cancelled."""
        if self._replicates.repeats_only_the_best or first.record.state in ("pruned", "cancelled"):
            return
        yield from self._missing_repeats(first.spec)

    def due_on_target(self, trial: Candidate) -> Iterator[TrialSpec]:
        """Yield the repeats that `seeds.top` owes the configuration of the trial that has ended the search."""
        if not self._replicates.repeats_only_the_best:
            return
        first = self._roster.groups[trial.spec.group][0]
        if first.record.state == "completed" and first.spec.group in self._owed():
            count = self._replicates.least_in_race if self._replicates.races else None
            yield from self._missing_repeats(first.spec, count)

    def due_after_search(self) -> Iterator[TrialSpec]:
        """Yield the repeats of the best completed configurations, whenever nothing runs.

        Those of `seeds.top` are chosen only once. A race yields those of its next round, until a round has none.
        """
        if not self.awaited_finalists and not self.is_racing:
            return
        self._finalists_chosen = True
        trial_count = len(self._roster.trials)
        for group, count in self._owed().items():
            self.finalist_groups.add(group)
            yield from self._missing_repeats(self._roster.groups[group][0].spec, count)
        self._has_race_ended = len(self._roster.trials) == trial_count

    def _owed(self) -> dict[str, int]:
        records = (trial.record for trial in self._roster.trials.values())
        return rank(records, self._settings.objective, self._replicates).owed

    def _missing_repeats(self, first: TrialSpec, count: int | None = None) -> Iterator[TrialSpec]:
        """Yield what a configuration lacks of its first `count` replicates, or of all, within `limits.trials`."""
        present = [trial.spec for trial in self._roster.groups[first.group]]
        for replicate in self._replicates.missing(present, count):
            if self._roster.is_at_limit():
                return
            repeat = self._factory.build(first.cell, first.point, replicate)
            if repeat:
                repeat.group = first.group  # also where a key refers to the seed or the fold
                yield repeat
