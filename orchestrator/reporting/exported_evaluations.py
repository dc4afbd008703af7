"""Finds what an export holds of a trial's evaluations: the keys that ask for them, and its test score."""

from collections.abc import Sequence
from typing import Any

from orchestrator.core.evaluation import TEST
from orchestrator.core.records import Evaluation
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome

PROGRAM_KEYS = ("command", "function", "folder", "metrics.patterns")  # those that an entry of `evaluate` has
KEYS_OF_DATA_SET = ("data.path", "data.train", "data.validation")


def resolved_test_data(outcome: SweepOutcome, record: TrialRecord) -> Any:
    """Return a trial's test rows with absolute paths, or None if no trial on its data has been scored on those.

    Only the best trials are scored, and the others take the value from one of them.
    """
    key = outcome.recipe.keys.test_data

    def data_set_of(trial: TrialRecord) -> list[Any]:
        keys = flatten(trial.config)
        return [flatten(trial.written).get(key), *(keys.get(name) for name in KEYS_OF_DATA_SET)]

    scored = [trial for trial in (record, *outcome.records) if TEST in trial.evaluations]
    alike = next((trial for trial in scored if data_set_of(trial) == data_set_of(record)), None)
    return flatten(alike.evaluations[TEST]["config"]).get(key) if alike else None


def describe_test(test: Evaluation, objective_metrics: Sequence[str]) -> str:
    """Return a sentence with the test metrics that match the objectives, or with all of them if none does."""
    of_objectives = [f"{TEST}/{metric.partition('/')[2]}" for metric in objective_metrics]
    names = [name for name in of_objectives if name in test["metrics"]] or list(test["metrics"])
    scores = []
    for name in names:
        score = f"{name} = {format_value(test['metrics'][name])}"
        if name in test["intervals"]:
            low, high = map(format_value, test["intervals"][name])
            score += f" (95% interval {low} to {high})"
        scores.append(score)
    return f"These weights have {', '.join(scores)}, on {test['sample'] or 'the test rows'}."


def deciding_programs(outcome: SweepOutcome, record: TrialRecord) -> dict[str, Any]:
    """Return the dotted keys of each entry of `evaluate` that gives an objective, with absolute paths."""
    names = {objective.metric.partition("/")[0] for objective in outcome.objectives if objective.is_evaluated}
    values = {}
    for name in sorted(names & record.evaluations.keys()):
        program = flatten(record.evaluations[name]["config"])
        values |= {f"evaluate.{name}.{key}": program[key] for key in PROGRAM_KEYS if program.get(key)}
    return values
