"""Counts the trials that a sweep is still owed, where its stored results leave fewer than the spec alone asks for.

A pruned configuration gets no repeats, `seeds.top` may find too few completed ones, and a target ends the sweep.
"""

from collections.abc import Sequence

from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.target import ended_on_target
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class OwedTrials:
    """Compares a spec's stored configurations with the repeats and the further configurations that it asks for."""

    def __init__(
        self,
        spec: Spec,
        configurations: list[list[TrialSpec]],
        records: Sequence[TrialRecord],
        searches: StoredSearches,
    ) -> None:
        """`records` are the stored trials inside the spec, without those that run again because of stale ones."""
        self._spec = spec
        self._configurations = configurations
        self._records = records
        self._searches = searches
        self._done = {record.id: record for record in records if is_done(record, spec.settings)}
        self._known_count = sum(len(trials) for trials in configurations)
        self._owed: dict[str, int] = {}
        if spec.replicates.repeats_only_the_best:
            self._owed = rank(records, spec.settings.objective, spec.replicates).owed

    def final_total(self) -> int | None:
        """Return how many trials the sweep will have, or None while its search has yet to decide that."""
        if self._may_add_configurations():
            return None
        has_search_ended = all(trials[0].id in self._done for trials in self._configurations)
        if self._spec.replicates.repeats_only_the_best and not has_search_ended:
            return None
        missing = sum(self._missing_repeats(trials) for trials in self._configurations)
        return self._spec.settings.limits.cap_trials(self._known_count + missing)

    def trial_on_target(self) -> TrialRecord | None:
        """Return the trial that has ended the sweep at its target, or None if a run would start something."""
        settings = self._spec.settings
        best = ended_on_target(self._records, settings.objective, self._spec.replicates)
        if best is None:
            return None
        trials = next(trials for trials in self._configurations if any(trial.id == best.id for trial in trials))
        is_at_limit = settings.limits.cap_trials(self._known_count + 1) <= self._known_count
        lacks_repeats = self._missing_repeats(trials) > 0 and not is_at_limit
        if lacks_repeats or any(trial.id not in self._done for trial in trials):
            return None
        return best

    def _may_add_configurations(self) -> bool:
        """Tell whether a cell has configurations left to start, and `limits.trials` has room for one."""
        has_open_cell = any(self._searches.unstarted(planned) for planned in self._spec.cells)
        promised = max(self._known_count, self._spec.replicates.certain_count * len(self._configurations))
        return has_open_cell and self._spec.settings.limits.cap_trials(promised + 1) > promised

    def _missing_repeats(self, trials: Sequence[TrialSpec]) -> int:
        """Return how many more trials a stored configuration gets, going by the results so far."""
        replicates = self._spec.replicates
        if replicates.repeats_only_the_best:
            return len(replicates.missing(trials, self._owed.get(trials[0].group, 1)))
        first = self._done.get(trials[0].id)
        is_repeated = first is None or first.state not in ("pruned", "cancelled")
        return max(replicates.count - len(trials), 0) if is_repeated else 0
