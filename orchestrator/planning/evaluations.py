"""Says in a plan which evaluations a run would make."""

from collections.abc import Sequence

from orchestrator.core.evaluation import TEST
from orchestrator.core.formatting import format_count
from orchestrator.core.scoring.evaluated import deciding_evaluations, wanted_evaluations
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.trial_record import TrialRecord
from orchestrator.spec.sweep import Spec


def evaluation_lines(spec: Spec, reusable: Sequence[TrialRecord]) -> list[str]:
    """Return a line for each evaluation, with the trials that it is for, and how many stored ones still lack it."""
    if not spec.evaluations:
        return []
    objectives = spec.settings.objective
    deciding = deciding_evaluations(spec.evaluations, objectives)
    lacking = dict.fromkeys(spec.evaluations, 0)
    ranking = rank(reusable, objectives, spec.replicates)
    for scored, name in wanted_evaluations(ranking, spec.evaluations, objectives):
        result = scored.trial.evaluations_of(scored.report).get(name)
        has_weights = scored.report is not None and scored.report.weights in scored.trial.checkpoints
        if has_weights and (result is None or result["error"]):
            lacking[name] += 1
    lines = []
    for name, top in spec.evaluations.items():
        key = spec.recipe.keys.test_data if name == TEST else f"evaluate.{name}"
        best = "the best trial" if top == 1 else f"the best {top:,} trials"
        line = f"{key} scores {'every trial that completes' if name in deciding else best}"
        if lacking[name]:
            line += f", and has yet to score {format_count(lacking[name], 'stored trial')}"
        lines.append(line)
    return lines
