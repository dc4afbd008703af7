"""Which stored trials an earlier release misread. Their output is read again, and held against their reports."""

import re

from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.recipes import placeholders
from orchestrator.recipes.script.arguments import as_the_agent_has_them

OTHER_RUNS = re.compile(
    r"wandb\.config\s*=[^=](?s:.*)wandb\.init\(|reinit\s*=|wandb\.init\((?s:.*?)\.finish\((?s:.*?)wandb\.init\("
)


def _reread(output: str, objective: str) -> tuple[str, list[tuple[str, bool]]]:
    """The objective's phase and values, each with whether it was indented. A log does not say what was stderr."""
    from orchestrator.recipes.capture.readings import Trust
    from orchestrator.recipes.script.output import OutputReader

    reader, word = OutputReader((objective,), [], lambda *_: None), re.split(r"[ /.]", objective)[-1]
    readings = [x for line in output.split("\n") if word in line for x in reader.read(line, False)]
    found = [(x, reading.line) for reading in [*readings, *reader.finish()] for x in reading.values]
    found = [(value, line) for value, line in found if value.name == objective]
    best = min((value.stream for value, _ in found), key=Trust(None), default=None)
    values = [(repr(value.number), line.startswith(("  ", "\t"))) for value, line in found if value.stream == best]
    return best.phase if best else "", values


def _misread(record: TrialRecord, evidence: Evidence) -> bool:
    if record.config.get("wandb") and "wandb.init" in evidence.code():
        return False
    for objective in evidence.objectives:
        stored = [repr(x.metrics[objective]) for x in record.reports if objective in x.metrics]
        if not stored or not (output := evidence.output()) or objective not in output:
            continue
        known, (phase, values) = set(stored), _reread(output, objective)
        now = [number for number, indented in values if number in known or not indented]
        if not now and (record.config.get("wandb") or objective == "seconds"):  # it was not read from the output
            continue
        if not known.issubset(now) or (record.state == "pruned" and phase == "train"):  # before its first evaluation
            return True
        if record.state == "completed" and record.starts == 1 and now[-1] != stored[-1]:
            return True
        # A stopped script has run ahead of its last report, and an interrupted one has printed values that were void.
        now = now if record.state == "completed" else now[: now.index(stored[-1]) + 1]
        if record.starts == 1 and not known.issuperset(now):
            return True
    return False


def _step_stood_still(record: TrialRecord) -> bool:
    return len(record.reports) > 1 and record.reports[0].step == record.reports[1].step


def _was_joined(record: TrialRecord) -> bool:
    """After a pause its epoch went back to the first, or its first report came again."""
    if record.starts < 2 or len(record.reports) < 2 or record.changes:
        return False
    first, later = record.reports[0].metrics, [report.metrics for report in record.reports[1:]]
    counters = [name for name in first if name.lower() in ("epoch", "iter", "iteration")]
    counts = [x[counters[0]] for x in (first, *later) if counters and counters[0] in x]
    if len(set(counts)) > 1:
        return counts != sorted(counts) or first in later
    return first in later and later[-1] != first


def _used_wandb_otherwise(record: TrialRecord, evidence: Evidence) -> bool:
    has_groups = record.config.get("arguments", {}).get("groups") and re.search(r"\bconfig\s*=", evidence.code())
    return bool(has_groups or OTHER_RUNS.search(evidence.code()))


def _failed_on_a_whole_float(record: TrialRecord) -> bool:
    params = record.config.get("params")
    return (
        bool(record.config.get("wandb"))
        and record.state == "failed"
        and repr(as_the_agent_has_them(params)) != repr(params)
    )


ALL = (
    Correction("their printed lines were misread", lambda x: bool(x.reports), shown_by=_misread),
    Correction("all their reports were put at one step", _step_stood_still),
    Correction("their script started again after a pause, and its curves were joined", _was_joined),
    Correction("{trial.folder} and its like were not filled in", lambda x: placeholders.is_in(x.config.get("params"))),
    Correction(
        "the wandb stand-in took all runs for one, or gave another config than the real client",
        lambda record: bool(record.config.get("wandb")),
        shown_by=_used_wandb_otherwise,
    ),
    Correction("whole floats were passed with a fraction, unlike by W&B's agent", _failed_on_a_whole_float),
)
