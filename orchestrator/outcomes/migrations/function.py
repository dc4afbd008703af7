"""Finds the stored trials of `function` that the earlier release (format 1) ran differently from this one."""

from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.recipes import placeholders


def _calls_tune_report(record: TrialRecord, evidence: Evidence) -> bool:
    return "tune.report(" in evidence.code()


def has_placeholders(record: TrialRecord) -> bool:
    """Tell whether the trial's params hold a placeholder such as `{trial.folder}`."""
    return placeholders.is_in(record.config.get("params"))


ALL = (
    Correction("tune.report was dropped", shown_by=_calls_tune_report),
    Correction("{trial.folder} was not filled in", affects=has_placeholders),
)
