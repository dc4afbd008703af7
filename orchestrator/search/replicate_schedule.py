"""Decides when a configuration's repeats join the sweep. Nothing else in the search knows when they start."""

from collections.abc import Iterator, Sequence

from orchestrator.core.scoring.finalists import finalists
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.configurations import ConfigurationFactory
from orchestrator.search.roster import Roster
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class ReplicateSchedule:
    """Says which repeats (a configuration's trials under further seeds) are due at each of these moments.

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

    @property
    def awaited_finalists(self) -> int:
        """The number of best configurations that are yet to be chosen for repeats, once the search has ended."""
        return 0 if self._finalists_chosen else self._replicates.top or 0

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
        if first.record.state == "completed" and first in self._finalists():
            yield from self._missing_repeats(first.spec)

    def due_after_search(self) -> Iterator[TrialSpec]:
        """Yield the repeats of the best completed configurations, for `seeds.top`. They are chosen only once."""
        if not self.awaited_finalists:
            return
        self._finalists_chosen = True
        for first in self._finalists():
            yield from self._missing_repeats(first.spec)

    def _finalists(self) -> list[Candidate]:
        first_records = [trials[0].record for trials in self._roster.groups.values()]
        best = finalists(first_records, self._settings.objective, self._replicates)
        return [self._roster.trials[record.id] for record in best]

    def _missing_repeats(self, first: TrialSpec) -> Iterator[TrialSpec]:
        """Yield a trial for each seed that the configuration lacks, as far as `limits.trials` allows."""
        present_seeds = {trial.spec.seed for trial in self._roster.groups[first.group]}
        for seed in self._replicates.missing_seeds(present_seeds):
            if self._roster.is_at_limit():
                return
            repeat = self._factory.build(first.cell, first.point, seed)
            if repeat:
                repeat.group = first.group  # also where a key refers to the seed
                yield repeat
