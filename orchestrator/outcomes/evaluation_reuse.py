"""Applies the rules of reuse to evaluations: a stored result counts only if today's spec and files would give it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.records import Evaluated, Evaluation, EvaluationRecord, EvaluationSetAside
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.evaluated import deciding_evaluations
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import Ranking, rank, rank_scored
from orchestrator.core.scoring.standing import UNMEASURED, ScoredTrial, has_finished, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.staleness import Staleness, as_trial
from orchestrator.search.stored_trials import Member
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

LACKS_WEIGHTS = "their weights are gone, and an evaluation that decides the winner has yet to judge them"


class EvaluationReview:
    """Compares the stored evaluations with those that a spec asks for."""

    def __init__(self, spec: Spec, history: History, staleness: Staleness) -> None:
        self._spec = spec
        self._history = history
        self._staleness = staleness
        self._deciding = deciding_evaluations(spec.evaluations, spec.settings.objective)
        self._programs: dict[tuple[str, str], TrialSpec | None] = {}  # by the trial's id and the evaluation's name

    def changes(self, members: Iterable[Member], leaves_stale: bool = False) -> list[EvaluationRecord]:
        """Return the records that set outdated results aside, and that bring earlier ones back where they hold again.

        With `leaves_stale`, a deciding result stays although something that it has read has changed, since the trial's
        score rests on it. `stale_reasons` then names that trial.
        """
        changes: list[EvaluationRecord] = []
        for record, planned in members:
            names = dict.fromkeys([*record.evaluations, *(past["name"] for past in record.past_evaluations)])
            for name in names:
                valid = self._valid_result(record, planned, name, leaves_stale and name in self._deciding)
                if valid is record.evaluations.get(name):
                    continue
                changes.append(
                    Evaluated(id=record.id, result=valid) if valid else EvaluationSetAside(id=record.id, name=name)
                )
        return changes

    def stale_reasons(self, members: Iterable[Member]) -> dict[str, list[str]]:
        """Return why today's files would not give a trial's deciding results, by the id of each such trial."""
        reasons: dict[str, list[str]] = {}
        for record, planned in members:
            for result, program in self._stale_results(record, planned, self._deciding):
                reasons.setdefault(record.id, []).extend(self._why_stale(result, program))
        return reasons

    def acceptances(self, members: Iterable[Member]) -> Iterator[Evaluated]:
        """Yield the records that vouch for stale results under today's files. Apply each before taking the next."""
        table = self._history.reads
        for record, planned in members:
            for result, program in self._stale_results(record, planned, list(record.evaluations)):
                new_reads, rows = table.number(self._staleness.present_reads(as_trial(result), program))
                accepted = result.copy()
                accepted["reads"] = rows
                accepted["revision"] = program.recipe.revision
                yield Evaluated(id=record.id, result=accepted, first_new=len(table.rows), new=new_reads)

    def _valid_result(
        self, record: TrialRecord, planned: TrialSpec, name: str, may_be_stale: bool
    ) -> Evaluation | None:
        """Return the result that counts under a name: the present one if it holds, or else the latest that does."""
        program = self._program(planned, name)
        report = score_trial(record, self._spec.settings.objective).report
        if program is None or report is None:
            return None
        present = [record.evaluations[name]] if name in record.evaluations else []
        earlier = [past for past in reversed(record.past_evaluations) if past["name"] == name and not past["error"]]
        matching = [
            result
            for result in (*present, *earlier)
            if result["key"] == program.id and result["weights"] == (report.weights or "")
        ]
        fresh = next((result for result in matching if not self._why_stale(result, program)), None)
        return fresh or (matching[0] if matching and may_be_stale else None)

    def _stale_results(
        self, record: TrialRecord, planned: TrialSpec, names: Iterable[str]
    ) -> Iterator[tuple[Evaluation, TrialSpec]]:
        """Yield each named result that is of today's program, but not of today's files, together with that program."""
        for name in names:
            result = record.evaluations.get(name)
            program = self._program(planned, name) if result else None
            if result and program and result["key"] == program.id and self._why_stale(result, program):
                yield result, program

    def _program(self, planned: TrialSpec, name: str) -> TrialSpec | None:
        """Return what the spec evaluates under a name for one trial, or None if that is nothing valid."""
        key = (planned.id, name)
        if key not in self._programs:
            self._programs[key] = None
            with contextlib.suppress(SpecError):
                if name in self._spec.evaluations:
                    self._programs[key] = self._spec.evaluation(planned, name)
        return self._programs[key]

    def _why_stale(self, result: Evaluation, program: TrialSpec) -> list[str]:
        if result["revision"] != program.recipe.revision:
            return [f"their evaluation {result['name']} ran before a fix to the recipe {program.recipe.name}"]
        return self._staleness.changes_since(result, program)


def trials_lacking_weights(
    records: Sequence[TrialRecord], tops: Mapping[str, int], objectives: Sequence[Objective], replicates: Replicates
) -> dict[str, list[str]]:
    """Return the trials that could win, but must be trained again for that to be known, each with that reason.

    A deciding evaluation may be added or edited after `checkpoints.keep` has removed most weights. Where it gives only
    a constraint, the trials that still have weights are evaluated first, and those that the winner beats are left out.
    """
    deciding = deciding_evaluations(tops, objectives)
    if not deciding:
        return {}
    ranking = rank(records, objectives, replicates)
    unjudged = [scored for scored in ranking.order if _lacks_any(scored, deciding)]
    weightless = [
        scored for scored in unjudged if scored.report and scored.report.weights not in scored.trial.checkpoints
    ]
    is_ranked_by_one_report = len(objectives) == 1 and not objectives[0].is_evaluated
    if is_ranked_by_one_report and weightless:
        if len(weightless) < len(unjudged):
            return {}
        contending_ids = set(_ids_that_could_win(ranking, objectives, replicates))
        weightless = [scored for scored in weightless if scored.trial.id in contending_ids]
    return {scored.trial.id: [LACKS_WEIGHTS] for scored in weightless}


def _ids_that_could_win(ranking: Ranking, objectives: Sequence[Objective], replicates: Replicates) -> Iterator[str]:
    """Yield the trials that could be a winner or a finalist, if they meet the constraints that are still unmeasured."""
    hopeful = [replace(scored, violation=0.0) if scored.violation == UNMEASURED else scored for scored in ranking.order]
    feasible_ids = {scored.trial.id for scored in ranking.order if scored.may_win}
    grid = replicates.grid
    feasible_groups: dict[str, set[str]] = {}  # of those that rank higher, for each cell that needs a winner
    for scored in rank_scored(hopeful, objectives, replicates).order:
        trial = scored.trial
        ahead = feasible_groups.setdefault(grid.cell_of(trial) if grid.compares_cells else "", set())
        if len(ahead) - (trial.group in ahead) < (replicates.top or 1):
            yield trial.id
        if trial.id in feasible_ids:
            ahead.add(trial.group)


def _lacks_any(scored: ScoredTrial, names: Sequence[str]) -> bool:
    """Tell whether a finished trial that could save weights has yet to get one of these evaluations."""
    trial = scored.trial
    if not has_finished(trial) or not trial.could_save or scored.breaks_constraints:
        return False
    return not trial.evaluations_of(scored.report).keys() >= set(names)
