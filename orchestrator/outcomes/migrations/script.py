"""Finds the stored trials of `script` that an earlier release misread, or ran differently from this one.

This recipe reads metrics from what a script prints. To find a misreading, a trial's stored output is parsed again and
compared with its reports. With `wandb: true`, the script imports a stand-in: an offline imitation of the wandb package,
which passes the logged metrics to the trial.
"""

import re

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.outcomes.migrations.function import has_placeholders, mixed_logged_series, restored_the_donors_values
from orchestrator.recipes.script.arguments import whole_floats_as_ints

# This matches code that assigns `wandb.config` before an `init`, passes `reinit`, or calls `init` again after `finish`.
SEVERAL_WANDB_RUNS = re.compile(
    r"wandb\.config\s*=[^=](?s:.*)wandb\.init\(|reinit\s*=|wandb\.init\((?s:.*?)\.finish\((?s:.*?)wandb\.init\("
)


def _has_reports(record: TrialRecord) -> bool:
    return bool(record.reports)


def _uses_wandb(record: TrialRecord) -> bool:
    return bool(record.config.get("wandb"))


def _was_misread(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the output of a trial of format 1, which had no other source, would now give another score."""
    if _uses_wandb(record) and "wandb.init" in evidence.code():  # it reports through the stand-in
        return False
    return any(_misread(record, evidence, objective, had_other_sources=False) for objective in evidence.objectives)


def _mixed_printed_series(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether a trial's score came from its output, and from another series than the one that counts."""
    if record.config.get("metrics", {}).get("patterns"):
        return False
    return any(_misread(record, evidence, objective, had_other_sources=True) for objective in evidence.objectives)


def _misread(record: TrialRecord, evidence: Evidence, objective: Objective, had_other_sources: bool) -> bool:
    """Tell whether reading the trial's output today gives another score for this objective than its reports do."""
    from orchestrator.outcomes.migrations import stored_output

    metric = objective.metric
    stored = [repr(report.metrics[metric]) for report in record.reports if metric in report.metrics]
    output = evidence.output() if stored else ""
    if re.split(r"[ /.]", metric)[-1] not in output:  # a name such as `val/loss` need not be printed in one piece
        return False
    printed = stored_output.read_output(output, objective, record, stored)
    if not {text for _, text in printed.values}.issuperset(stored):
        # Format 1 took numbers from paths and batches. Or the values came from a library, or from timing the script.
        may_be_unprinted = not printed.values and (_uses_wandb(record) or metric == "seconds")
        return not had_other_sources and not may_be_unprinted
    return stored_output.has_another_score(record, objective, printed, stored)


def _step_stood_still(record: TrialRecord) -> bool:
    return len(record.reports) > 1 and record.reports[0].step == record.reports[1].step


def _has_joined_curves(record: TrialRecord) -> bool:
    """Tell whether the script began from nothing after a pause, so that its reports hold two curves end to end.

    The signs are that its count of epochs or iterations went back, or that its first report came again. A trial whose
    values PBT has changed is never counted.
    """
    if record.starts < 2 or len(record.reports) < 2 or record.changes:
        return False
    first, *later = [report.metrics for report in record.reports]
    counter = next((name for name in first if name.lower() in ("epoch", "iter", "iteration")), None)
    counts = [metrics[counter] for metrics in (first, *later) if counter in metrics] if counter else []
    first_report_recurs = first in later
    counter_moves = len(set(counts)) > 1
    if counter_moves:
        counter_went_back = counts != sorted(counts)
        return counter_went_back or first_report_recurs
    # Without a counter that moves, a curve that also ends with its first report may only be flat.
    return first_report_recurs and later[-1] != first


def _needs_more_of_wandb(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the script seems to use wandb in a way that format 1's stand-in got wrong.

    That is to pass a `config=` while the spec sets `arguments.groups`, or to start several runs.
    """
    has_groups = record.config.get("arguments", {}).get("groups")
    if has_groups and re.search(r"\bconfig\s*=", evidence.code()):
        return True
    return SEVERAL_WANDB_RUNS.search(evidence.code()) is not None


def _failed_on_a_whole_float(record: TrialRecord) -> bool:
    """Tell whether a W&B script failed after it was given a value such as 2.0, which W&B's own agent passes as 2."""
    if not _uses_wandb(record) or record.state != "failed":
        return False
    params = record.config.get("params")
    return repr(whole_floats_as_ints(params)) != repr(params)


def _saved_only_after_its_score(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the script had saved nothing before its last report, while an earlier one gave its score."""
    objective = evidence.objectives[0]
    scored = [report for report in record.reports if objective.metric in report.metrics]
    if record.state != "completed" or objective.is_at_written or not scored:
        return False
    best = min(scored, key=lambda report: objective.sign * report.metrics[objective.metric])
    return best is not scored[-1] and [report for report in scored if report.saves] == [scored[-1]]


def _had_nested_wandb_params(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether a W&B script with defaults of its own was given a nested param, which did not replace those."""
    groups = record.config.get("arguments", {}).get("groups", ())
    params = record.config.get("params", {})
    nested = [name for name, value in params.items() if isinstance(value, dict) and name not in groups]
    reads_as_mapping = (rf"config(?:\.{re.escape(name)}\b|\[.{re.escape(name)}.\])" for name in nested)
    has_defaults = re.search(r"\bconfig\s*=", evidence.code()) is not None
    return has_defaults and any(re.search(pattern, evidence.code()) for pattern in reads_as_mapping)


ALL = (
    Correction("their printed lines were misread", affects=_has_reports, shown_by=_was_misread),
    Correction("all their reports were put at one step", affects=_step_stood_still),
    Correction("their script started again after a pause, and its curves were joined", affects=_has_joined_curves),
    Correction("{trial.folder} and its like were not filled in", affects=has_placeholders),
    Correction(
        "the wandb stand-in took all runs for one, or gave another config than the real client",
        affects=_uses_wandb,
        shown_by=_needs_more_of_wandb,
    ),
    Correction("whole floats were passed with a fraction, unlike by W&B's agent", affects=_failed_on_a_whole_float),
    Correction("their printed lines were misread", affects=_has_reports, shown_by=_mixed_printed_series),
    Correction("several series of their objective were read as one", shown_by=mixed_logged_series),
    Correction("their optimizer undid the values that pbt chose", shown_by=restored_the_donors_values),
    Correction("their score is not that of the weights that they saved", shown_by=_saved_only_after_its_score),
    Correction("a nested param did not reach wandb.config", affects=_uses_wandb, shown_by=_had_nested_wandb_params),
)
