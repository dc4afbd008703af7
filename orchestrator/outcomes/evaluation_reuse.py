"""Applies the rules of reuse to evaluations: a stored result counts only if today's spec and files would give it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.records import Evaluated, Evaluation, EvaluationRecord, EvaluationSetAside
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.evaluated import deciding_evaluations
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.standing import ScoredTrial, has_finished, score_trial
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

    def changes(self, members: Iterable[Member], checks_reads: bool = True) -> Iterator[EvaluationRecord]:
        """Yield the records that set outdated results aside, and that bring earlier ones back where they hold again.

        Without `checks_reads`, a change to a file or a variable that an evaluation has read is overlooked.
        """
        for record, planned in members:
            known = [*record.evaluations.values(), *reversed(record.past_evaluations)]
            if not known:
                continue
            report = score_trial(record, self._spec.settings.objective).report
            weights = (report.weights or "") if report else None
            for name in dict.fromkeys(result["name"] for result in known):
                program = self._program(planned, name)
                current = record.evaluations.get(name)
                holding = (
                    result
                    for result in known
                    if (result["name"], result["weights"]) == (name, weights)
                    and (result is current or not result["error"])
                    and self._holds(result, program, checks_reads)
                )
                valid = next(holding, None)
                if valid is not current:
                    yield (
                        Evaluated(id=record.id, result=valid) if valid else EvaluationSetAside(id=record.id, name=name)
                    )

    def acceptances(self, members: Iterable[Member]) -> Iterator[Evaluated]:
        """Yield the records that vouch for stale results under today's files. Apply each before taking the next."""
        table = self._history.reads
        for record, planned in members:
            for name, result in list(record.evaluations.items()):
                program = self._program(planned, name)
                if not program or result["key"] != program.id or self._holds(result, program, checks_reads=True):
                    continue
                new_reads, rows = table.number(self._staleness.present_reads(as_trial(result), program))
                accepted = result.copy()
                accepted["reads"] = rows
                accepted["revision"] = program.recipe.revision
                yield Evaluated(id=record.id, result=accepted, first_new=len(table.rows), new=new_reads)

    def _program(self, planned: TrialSpec, name: str) -> TrialSpec | None:
        """Return what the spec evaluates under a name for one trial, or None if that is nothing valid."""
        try:
            return self._spec.evaluation(planned, name) if name in self._spec.evaluations else None
        except SpecError:
            return None

    def _holds(self, result: Evaluation, program: TrialSpec | None, checks_reads: bool) -> bool:
        if program is None or result["key"] != program.id:
            return False
        if not checks_reads:
            return True
        return result["revision"] == program.recipe.revision and not self._staleness.has_changed(result, program)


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
    if is_ranked_by_one_report and not replicates and not replicates.grid.compares_cells:
        if len(weightless) < len(unjudged):
            return {}
        best_losses = ranking.best.losses if ranking.best else None
        if best_losses:
            weightless = [scored for scored in weightless if scored.losses and scored.losses < best_losses]
    return {scored.trial.id: [LACKS_WEIGHTS] for scored in weightless}


def _lacks_any(scored: ScoredTrial, names: Sequence[str]) -> bool:
    """Tell whether a finished trial that could save weights has yet to get one of these evaluations."""
    trial = scored.trial
    if not has_finished(trial) or not trial.could_save or scored.breaks_constraints:
        return False
    return not trial.evaluations_of(scored.report).keys() >= set(names)
