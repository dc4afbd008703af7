"""Explains why trials of the last run are no longer part of a spec."""

from collections.abc import Sequence

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, format_value
from orchestrator.spec.trials import TrialSpec

MAX_REASONS = 5
GENERAL_REASON = "the space, the seeds or a value from the environment has changed"


def left_out_warnings(left_out: Sequence[TrialRecord], planned: Sequence[TrialSpec]) -> list[str]:
    """Return a warning about stored trials that lie outside the spec, or nothing if there are none.

    It gives the differences between the latest of them and a planned trial, with the same params if there is one.
    """
    if not left_out:
        return []
    stored = left_out[-1]
    counterpart = next((trial for trial in planned if trial.params == stored.params), planned[0])
    reasons = [*_changed_files(stored, counterpart), *_changed_keys(stored, counterpart)]
    explanation = "; ".join(reasons[:MAX_REASONS]) if reasons else GENERAL_REASON
    return [
        f"{len(left_out):,} trials of the last run lie outside this spec, because {explanation}. "
        "They stay in the store."
    ]


def _changed_files(stored: TrialRecord, planned: TrialSpec) -> list[str]:
    """Return a phrase for each input file that both trials have, with different content."""
    return [
        f"the content of {key} has changed"
        for key, file in planned.inputs.items()
        if key in stored.inputs and stored.inputs[key] != file.identity
    ]


def _changed_keys(stored: TrialRecord, planned: TrialSpec) -> list[str]:
    """Return a phrase for each config key that differs between the two trials.

    Axes and input files are left out. So are the recipe's neutral keys, which do not change a trial's result.
    """
    before = flatten(stored.config)
    after = flatten(planned.shown())
    axes_and_files = {*planned.inputs, *stored.inputs, *planned.params, *stored.params}
    phrases = []
    for key in sorted((before.keys() | after.keys()) - axes_and_files):
        if before.get(key) != after.get(key) and not key.startswith(planned.recipe.keys.neutral):
            phrases.append(f"{key} was {format_value(before.get(key))} and is {format_value(after.get(key))}")
    return phrases
