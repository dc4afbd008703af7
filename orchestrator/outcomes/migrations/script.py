"""Finds the stored trials of `script` that the earlier release (format 1) misread, or ran differently from this one.

This recipe reads metrics from what a script prints. To find a misreading, a trial's stored output is parsed again and
compared with its reports. With `wandb: true`, the script imports a stand-in: an offline imitation of the wandb package,
which passes the logged metrics to the trial.
"""

import re
from typing import NamedTuple

from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.outcomes.migrations.function import has_placeholders
from orchestrator.recipes.script.arguments import whole_floats_as_ints

# This matches code that assigns `wandb.config` before an `init`, passes `reinit`, or calls `init` again after `finish`.
SEVERAL_WANDB_RUNS = re.compile(
    r"wandb\.config\s*=[^=](?s:.*)wandb\.init\(|reinit\s*=|wandb\.init\((?s:.*?)\.finish\((?s:.*?)wandb\.init\("
)


class _PrintedValue(NamedTuple):
    """One value of an objective in a trial's output."""

    text: str  # its repr, by which NaN equals NaN
    is_indented: bool  # its line may be source code that a warning quoted. A log does not say what was stderr


class _PrintedCurve(NamedTuple):
    """The values that an objective would be given from a trial's output today."""

    phase: str  # such as "train", or empty if the output does not say
    values: list[_PrintedValue]


def _parse_stored_output(output: str, objective: str) -> _PrintedCurve:
    """Return the values that today's reader finds for an objective in a trial's stored output.

    The output may give the objective in several streams, such as a progress bar and plain lines. Only the most trusted
    stream counts. The curve is empty if the objective is not found. All lines are read as stdout, since a log does not
    say which were stderr.
    """
    from orchestrator.recipes.capture.readings import Reading, Trust
    from orchestrator.recipes.script.output import OutputReader

    reader = OutputReader(objectives=(objective,), patterns=[], warn=lambda text, topic: None)
    # Only lines that mention the objective are read. A name such as `val/loss` need not be printed in one piece, so
    # its last word is looked for.
    last_word = re.split(r"[ /.]", objective)[-1]
    readings: list[Reading] = []
    for line in output.split("\n"):
        if last_word in line:
            readings += reader.read(line, is_stderr=False)
    readings += reader.finish()

    values_and_lines = [
        (value, reading.line) for reading in readings for value in reading.values if value.name == objective
    ]
    if not values_and_lines:
        return _PrintedCurve(phase="", values=[])
    best_stream = min((value.stream for value, _ in values_and_lines), key=Trust(chosen_sources=None).rank)
    values = [
        _PrintedValue(text=repr(value.number), is_indented=line.startswith(("  ", "\t")))
        for value, line in values_and_lines
        if value.stream == best_stream
    ]
    return _PrintedCurve(phase=best_stream.phase, values=values)


def _has_reports(record: TrialRecord) -> bool:
    return bool(record.reports)


def _uses_wandb(record: TrialRecord) -> bool:
    return bool(record.config.get("wandb"))


def _was_misread(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial's output would now give other values for any objective."""
    if _uses_wandb(record) and "wandb.init" in evidence.code():  # it reports through the stand-in
        return False
    return any(_objective_was_misread(record, evidence, objective) for objective in evidence.objectives)


def _objective_was_misread(record: TrialRecord, evidence: Evidence, objective: str) -> bool:
    """Tell whether parsing the trial's output today gives other values for this objective than its reports hold.

    Values are compared by their repr. Without stored values, or output that names the objective, the answer is no.
    """
    stored = [repr(report.metrics[objective]) for report in record.reports if objective in report.metrics]
    if not stored:
        return False
    output = evidence.output()
    if not output or objective not in output:
        return False
    stored_set = set(stored)
    curve = _parse_stored_output(output, objective)
    # An indented line may be source code that a warning quoted, so its value counts only if it was also reported.
    printed = [value.text for value in curve.values if value.text in stored_set or not value.is_indented]
    # The stored values may not come from the output at all, but from wandb or from timing the script.
    if not printed and (_uses_wandb(record) or objective == "seconds"):
        return False
    if not stored_set.issubset(printed):
        return True
    if record.state == "pruned" and curve.phase == "train":  # it was pruned before its first evaluation
        return True
    # Every stored value was printed. It remains to check whether printed values are missing from the reports.
    if record.starts != 1:  # a restarted script may have printed values whose reports were rightly discarded
        return False
    if record.state == "completed":
        return printed[-1] != stored[-1] or not stored_set.issuperset(printed)
    # A script that was stopped may have printed more after its last report, and those values do not count.
    printed_until_stop = printed[: printed.index(stored[-1]) + 1]
    return not stored_set.issuperset(printed_until_stop)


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
)
