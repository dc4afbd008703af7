"""Finds the stored trials of `function` that an earlier release ran differently from this one."""

import math
import re

from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.recipes import placeholders

# Format 2 has these warnings where it read several runs as one curve, or chose between sources that disagree.
SIGNS_OF_SEVERAL_SERIES = re.compile(
    r"so several (?:runs|curves) may be read as one\.$|several calls to wandb\.init|as one curve\.$|, where it ends at "
)
LOADS_AN_OPTIMIZER = re.compile(r"(?:opt|sched)\w*\.load_state_dict\(|ckpt_path|resume_from_checkpoint|load_state\(")
RETURN_ZERO = re.compile(r"\breturn 0\s*(?:#.*)?$", re.MULTILINE)


def _calls_tune_report(record: TrialRecord, evidence: Evidence) -> bool:
    return "tune.report(" in evidence.code()


def has_placeholders(record: TrialRecord) -> bool:
    """Tell whether the trial's params hold a placeholder such as `{trial.folder}`."""
    return placeholders.is_in(record.config.get("params"))


def mixed_logged_series(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether a trial's reports, or the warnings about them, show that its score is of the wrong series."""
    if any(SIGNS_OF_SEVERAL_SERIES.search(text) for text in record.warnings.values()):
        return True
    for objective in evidence.objectives:
        values = [report.metrics[objective.metric] for report in record.reports if objective.metric in report.metrics]
        if len(values) < 2 or objective.at == "last":
            continue
        is_last_the_score = objective.sign * values[-1] < min(objective.sign * value for value in values[:-1])
        if is_last_the_score and _ends_with_a_second_evaluation(record):
            return True
        if not is_last_the_score and _ends_with_a_mean(record, values):
            return True
    return False


def _ends_with_a_second_evaluation(record: TrialRecord) -> bool:
    """Tell whether the trial's last report is the only one that repeats an epoch, as a test after training does."""
    *earlier, last = [report.metrics.get("epoch") for report in record.reports]
    return "eval_runtime" in record.reports[-1].metrics and last == earlier[-1] and len(set(earlier)) == len(earlier)


def _ends_with_a_mean(record: TrialRecord, values: list[float]) -> bool:
    *folds, last = values
    if (
        record.state != "completed"
        or len(set(folds)) < 2
        or any("epoch" in report.metrics for report in record.reports)
    ):
        return False
    return math.isclose(last, sum(folds) / len(folds), rel_tol=1e-6)


def _returned_an_exit_status(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether a function's `return 0` was taken for its score, although it gave a curve."""
    last = record.reports[-1].metrics if record.reports else {}
    has_curve = len(record.reports) > 1 or any("what the function returns" in text for text in record.warnings.values())
    return has_curve and list(last.values()) == [0] and RETURN_ZERO.search(evidence.code()) is not None


def restored_the_donors_values(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether PBT changed the values of a trial whose code seems to load an optimizer, which undid the change."""
    return bool(record.changes) and LOADS_AN_OPTIMIZER.search(evidence.code()) is not None


def _was_given_a_trial_by_mistake(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the function has a second argument with a default, which is not meant for our Trial."""
    name = str(record.config.get("function", "")).rpartition(":")[2]
    signature = re.search(rf"def {re.escape(name)}\(\s*\w+[^,()]*,\s*(\w+)[^,=()]*=\s*(\w*)", evidence.code())
    if not signature:
        return False
    argument, default = signature.groups()
    is_used_as_trial = "trial" in argument.lower() or f"{argument}.report(" in evidence.code()
    return default != "None" or not is_used_as_trial


ALL = (
    Correction("tune.report was dropped", shown_by=_calls_tune_report),
    Correction("{trial.folder} was not filled in", affects=has_placeholders),
    Correction("several series of their objective were read as one", shown_by=mixed_logged_series),
    Correction("their exit status was taken for their score", shown_by=_returned_an_exit_status),
    Correction("their optimizer undid the values that pbt chose", shown_by=restored_the_donors_values),
    Correction("their function's second argument was given a Trial", shown_by=_was_given_a_trial_by_mistake),
)
