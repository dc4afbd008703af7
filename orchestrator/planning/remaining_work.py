"""Lists what a spec has still to run, as example trials that each stand for a number of whole runs.

A "configuration" is one set of params. Its "repeats" are its trials under further seeds.
"""

import contextlib
import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.scoring.repeats import repeats_outside_top
from orchestrator.planning.timings import Timings
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.search.stored_trials import is_done, members
from orchestrator.spec.space import Cell, at_random
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec

MAX_EXAMPLES = 200  # of new configurations, in all
MAX_EXAMPLES_PER_CELL = 32
SHARE_NOT_PRUNED = 0.25  # the fraction of new configurations that is taken to escape pruning, and so be repeated


class Work(NamedTuple):
    """A number of whole runs of trials like the example, before any pruning or sharing of steps."""

    example: TrialSpec
    runs: float
    is_repeat: bool  # a scheduler never stops a repeat


class _OpenCell(NamedTuple):
    planned: PlannedCell
    unstarted: float  # configurations, or the whole runs that an open-ended search may still spend


class RemainingWork:
    """Compares what a spec asks for with what its store has."""

    def __init__(
        self,
        spec: Spec,
        history: History,
        stored_configurations: list[list[TrialSpec]],
        timings: Timings,
        reruns: Collection[str] = (),
    ) -> None:
        """`reruns` are the stored trials that start again from nothing."""
        self._reruns = reruns
        self._spec = spec
        self._replicates = spec.replicates
        self._history = history
        self._configurations = stored_configurations
        self._timings = timings
        self._records = [member.as_planned() for member in members(stored_configurations, history)]
        self._stored_trial_count = len(self._records)
        self._searches = StoredSearches(spec, history, (trials[0] for trials in stored_configurations), reruns)

    def __iter__(self) -> Iterator[Work]:
        """Yield the rest of the stored configurations, then the new ones, and then the repeats of the best.

        Some items may have no runs.
        """
        owed_repeats = 0
        for trials in self._configurations:
            if self._awaits_open_search(trials[0]):
                continue
            yield from self._unfinished_trials(trials)
            missing = self._missing_repeats(trials)
            if missing > 0:
                owed_repeats += missing
                yield Work(example=trials[0], runs=missing, is_repeat=True)
        yield from self._new_configurations(owed_repeats)
        if self._replicates.repeats_only_the_best:
            yield self._final_repeats()

    def _awaits_open_search(self, first: TrialSpec) -> bool:
        """Tell whether a trial is left to an open-ended search's scheduler, so that it counts within its cell's cap."""
        if not self._spec.open_ended or not self._spec.settings.scheduler.kind.prunes or not first.cell.searched:
            return False
        record = self._history.trials.get(first.id)
        return record is None or first.id in self._reruns or not is_done(record, self._spec.settings)

    def _unfinished_trials(self, trials: Sequence[TrialSpec]) -> Iterator[Work]:
        """Yield what is left of each of a configuration's known trials."""
        for trial in trials:
            record = None if trial.id in self._reruns else self._history.trials.get(trial.id)
            if record and is_done(record, self._spec.settings):
                continue
            self._timings.whole_run_seconds(trial)  # called so that `share_done` has timed runs to compare with
            fraction_done = 0.0
            if record and (record.resume_point or record.state == "running"):
                fraction_done = self._timings.share_done(record)
            yield Work(example=trial, runs=1 - fraction_done, is_repeat=trial is not trials[0])

    def _missing_repeats(self, trials: Sequence[TrialSpec]) -> int:
        """Return how many more trials a stored configuration is certain to get."""
        first = self._history.trials.get(trials[0].id)
        if first and first.state in ("pruned", "cancelled"):
            return 0
        return self._replicates.certain_count - len(trials)

    def _new_configurations(self, owed_repeats: int) -> Iterator[Work]:
        """Yield examples from a sample of the cells, weighted to stand for all that `limits.trials` lets start.

        `owed_repeats` is the number of trials that stored configurations are still to get, which use up the limit
        first.
        """
        trial_limit = self._spec.settings.limits.trials or math.inf
        room = (trial_limit - self._stored_trial_count - owed_repeats) / self._replicates.certain_count
        cells = self._open_cells()
        unstarted = sum(cell.unstarted for cell in cells)
        if not self._spec.searched and room < unstarted:
            cells = cells[: max(round(room), 0)]  # a grid runs in order
        to_start = max(min(unstarted, room), 0)
        repeats_each = self._replicates.certain_count - 1
        fraction_repeated = SHARE_NOT_PRUNED if self._spec.settings.scheduler.kind.prunes else 1.0

        sampled_cells = random.Random(0).sample(cells, min(len(cells), MAX_EXAMPLES))
        unstarted_in_sample = sum(cell.unstarted for cell in sampled_cells)
        for cell in sampled_cells:
            runs = cell.unstarted * to_start / unstarted_in_sample
            examples = self._examples(cell.planned, min(MAX_EXAMPLES_PER_CELL, MAX_EXAMPLES // len(sampled_cells)))
            for example in examples:
                yield Work(example=example, runs=runs / len(examples), is_repeat=False)
                yield Work(
                    example=example, runs=repeats_each * runs / len(examples) * fraction_repeated, is_repeat=True
                )

    def _open_cells(self) -> list[_OpenCell]:
        """Return the cells that have configurations left to start."""
        is_capped_by_compute = self._spec.open_ended and self._spec.settings.scheduler.kind.prunes
        spent_runs = self._spent_runs() if is_capped_by_compute else {}
        cells = []
        for planned in self._spec.cells:
            unstarted: float = self._searches.unstarted(planned)
            if planned.cell in spent_runs and not self._searches.has_stopped(planned):
                unstarted = planned.nominal_size - spent_runs[planned.cell]
            if unstarted > 0:
                cells.append(_OpenCell(planned=planned, unstarted=unstarted))
        return cells

    def _spent_runs(self) -> dict[Cell, float]:
        """Return the whole runs that each searched cell has had, without repeats and trials that start again."""
        spent_runs: dict[Cell, float] = defaultdict(float)
        for first, *_ in self._configurations:
            if not first.cell.searched:
                continue
            record = None if first.id in self._reruns else self._history.trials.get(first.id)
            self._timings.whole_run_seconds(first)  # called so that `share_done` has timed runs to compare with
            spent_runs[first.cell] += self._timings.share_done(record) if record else 0.0
        return spent_runs

    def _examples(self, planned: PlannedCell, draws: int) -> list[TrialSpec]:
        """Return the valid trials among so many random draws in a searched cell, or else the cell's first trial."""
        if not planned.cell.searched:
            return [planned.first]
        pick = at_random(random.Random(0))
        examples = []
        for _ in range(draws):
            with contextlib.suppress(SpecError):
                trial = self._spec.trial(planned.cell, planned.cell.draw(pick))
                if trial:
                    examples.append(trial)
        return examples or [planned.first]

    def _final_repeats(self) -> Work:
        """Return the repeats of the best configurations that follow the search, less those that they have."""
        outside_top = repeats_outside_top(self._records, self._spec.settings.objective, self._replicates)
        stored_repeats = self._stored_trial_count - len(self._configurations) - len(outside_top)
        runs = max(self._spec.final_repeats - stored_repeats, 0)
        example = self._configurations[0][0] if self._configurations else self._spec.cells[0].first
        return Work(example=example, runs=runs, is_repeat=True)
