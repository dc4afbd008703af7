"""Shows all that the store has of one trial, for `sweep show` and `sweep logs`."""

import time
from collections.abc import Iterator
from typing import Any, TypedDict, cast

from orchestrator.core.formatting import (
    format_bytes,
    format_count,
    format_duration,
    format_params,
    format_table,
    printable,
)
from orchestrator.core.history import History
from orchestrator.core.records import Metrics
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.core.values import flatten, format_param, format_value, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import documents, score_text, summary
from orchestrator.store.sweeps import SweepStore

MAX_METRIC_COLUMNS = 6
MAX_VALUE_LENGTH = 200  # characters
LABEL_WIDTH = 11
POLL_EVERY = (0.5, 3.0)  # the seconds between looks for new output: in a local folder, and on S3


class CheckpointRow(TypedDict):
    """One of the checkpoints that a trial keeps."""

    path: str | None
    step: int
    bytes: int
    resumable: bool


class ReportRow(TypedDict):
    """One of a trial's reports."""

    step: int
    metrics: Metrics


class TrialDetails(documents.TrialRow):
    """The JSON of `sweep show`, which is the trial's row in the results and all that the row leaves out."""

    rank: int | None  # None for a stored trial that is not in the sweep's present space
    reason: str | None
    checkpoints: list[CheckpointRow]
    config: dict[str, Any]
    warnings: list[str]
    folder: str
    artifacts: list[str]
    reports: list[ReportRow]


def details(outcome: SweepOutcome, record: TrialRecord) -> TrialDetails:
    """Return the document that `sweep show --json` prints."""
    store = outcome.store
    ranked_ids = _ids_in_block_of(outcome, record)
    stale_reasons = outcome.why_stale(record)
    stale_warnings = [f"It is among the stale trials: {reason}." for reason in stale_reasons]
    checkpoints = [
        CheckpointRow(
            path=outcome.checkpoint(record, name), step=saved.step, bytes=saved.size, resumable=saved.resumable
        )
        for name, saved in record.checkpoints.items()
    ]
    document = {
        **documents.trial_row(outcome, score_trial(record, outcome.objectives)),
        "stale": bool(stale_reasons),  # `trial_row` knows this only for a trial that is in the ranking
        "rank": ranked_ids.index(record.id) + 1 if record.id in ranked_ids else None,
        "reason": record.reason,
        "checkpoints": checkpoints,
        "config": record.config,
        "warnings": [*record.warnings.values(), *stale_warnings],
        "folder": store.files.address(store.trial_folder(record.id)),
        "artifacts": sorted(record.artifacts),
        "reports": [ReportRow(step=report.step, metrics=report.metrics) for report in record.reports],
    }
    return cast(TrialDetails, json_safe(document))


def _ids_in_block_of(outcome: SweepOutcome, record: TrialRecord) -> list[str]:
    """Return the ids of the trials that this one is ranked among, the best first, or none if it is not ranked."""
    rankings = ([scored.trial.id for scored in block.order] for block in outcome.ranking.within_blocks)
    return next((ids for ids in rankings if record.id in ids), [])


def text(outcome: SweepOutcome, record: TrialRecord, rows: int) -> str:
    """Return what `sweep show` prints, with about `rows` rows in the table of reports."""
    document = details(outcome, record)
    scored = score_trial(record, outcome.objectives)
    facts = _facts(outcome, scored, document)
    error_lines = (record.error or "").splitlines()
    return summary.join_paragraphs(
        [
            f"Trial {record.id} of {printable(outcome.name)}",
            "\n".join(f"{label:<{LABEL_WIDTH}}{printable(fact)}" for label, fact in facts.items() if fact),
            _reports_table(outcome, scored, rows),
            _checkpoints_table(document["checkpoints"]),
            _config_table(record),
            summary.warning_lines(document["warnings"]),
            "\n".join(printable(line) for line in error_lines),
        ]
    )


def _facts(outcome: SweepOutcome, scored: ScoredTrial, document: TrialDetails) -> dict[str, str]:
    """Return the facts at the top of `sweep show`, by their labels. One that does not apply is absent or empty."""
    record = scored.trial
    scores = score_text.trial_scores(outcome, scored)
    rank = document["rank"]  # None if the store has the trial, but the sweep's present space does not
    values_from_needed_sweeps = document.get("borrowed", {})
    facts = {
        "State": f"{record.state} ({record.reason})" if record.reason else record.state,
        "Rank": f"{rank} of {len(_ids_in_block_of(outcome, record)):,}" if rank else "outside this space",
        "Score": f"{scores} at step {document['step']}" if scores else "none",
        "Values": format_params(record.params | values_from_needed_sweeps),
        "Seed": str(record.seed),
        "Fold": "" if record.fold is None else str(record.fold),
    }
    evaluations = record.evaluations_of(scored.report).values()
    facts["Evaluated"] = format_params(
        {name: value for found in evaluations for name, value in found["metrics"].items()}
    )
    if record.starts:
        device = record.ran_on or "an unknown device"
        attempts = format_count(record.attempts, "attempt")
        facts["Ran"] = f"{format_duration(record.busy_seconds)} on {device}, in {attempts}"
    if record.origin:  # another trial, the donor, trained its first steps
        facts["Shared"] = f"{record.shared_steps:,} steps from trial {record.origin['donor']}"
    changes = [f"{format_params(change['params'])} at step {change['step']}" for change in record.changes]
    facts["Changed"] = "; ".join(changes)
    facts["Weights"] = document["checkpoint"] or "none are kept for its score"
    output_sizes = outcome.store.files.list(outcome.store.trial_folder(record.id, "outputs"))
    if output_sizes:
        total_size = format_bytes(sum(output_sizes.values()))
        facts["Outputs"] = f"{format_count(len(output_sizes), 'file')} of {total_size} under outputs/"
    facts["Artifacts"] = ", ".join(document["artifacts"])
    facts["Folder"] = document["folder"]
    return facts


def _reports_table(outcome: SweepOutcome, scored: ScoredTrial, row_count: int) -> str:
    """Return a table of evenly spread reports, which include the last one and the one that gives the score."""
    reports = scored.trial.reports
    if not reports:
        return ""
    last_index = len(reports) - 1
    chosen_indices = {round(row * last_index / max(row_count - 1, 1)) for row in range(row_count)}
    chosen_indices.add(last_index)
    shown = [report for index, report in enumerate(reports) if index in chosen_indices or report is scored.report]

    reported_metrics = [metric for report in shown for metric in report.metrics]
    metrics = list(dict.fromkeys([*outcome.metrics, *reported_metrics]))[:MAX_METRIC_COLUMNS]
    rows = []
    for report in shown:
        values = [format_value(report.metrics.get(metric, "-")) for metric in metrics]
        marker = "score" if report is scored.report else ""
        rows.append([str(report.step), *values, marker])
    table = format_table(["step", *metrics, ""], rows)
    if len(shown) < len(reports):
        table += f"\n… of {len(reports):,} reports. --json gives all"
    return table


def _checkpoints_table(checkpoints: list[CheckpointRow]) -> str:
    rows = [[str(saved["step"]), format_bytes(saved["bytes"]), str(saved["path"])] for saved in checkpoints]
    return format_table(["step", "size", "checkpoint"], rows) if rows else ""


def _config_table(record: TrialRecord) -> str:
    values = {key: value for key, value in flatten(record.config).items() if value not in (None, {}, [])}
    rows = [[key, format_param(key, value, MAX_VALUE_LENGTH)] for key, value in values.items()]
    return format_table(["key", "value"], rows)


def output(store: SweepStore, trial_id: str, rank: int, follow: bool, evaluation: str | None = None) -> Iterator[bytes]:
    """Yield what one worker of a trial has printed, where `rank` is its rank in distributed training.

    With `follow`, keep polling for more until the trial ends or no driver is running the sweep. With the name of
    an `evaluation`, the output is that of its latest attempt, which is followed until it has ended.
    """
    local_pause, s3_pause = POLL_EVERY
    ledger_reader = store.reader()
    bytes_read: dict[str, int] = {}
    while True:
        # This is asked before the files are read, so that the last pass sees all the output.
        may_print_more = follow and store.holder() and _is_under_way(ledger_reader.read(), trial_id, evaluation)
        for name, size in store.log_files(trial_id, rank, evaluation).items():
            offset = bytes_read.get(name, 0)
            if size > offset:
                new_output = store.files.read(name, offset) or b""
                yield new_output
                bytes_read[name] = offset + len(new_output)
        if not may_print_more:
            return
        time.sleep(s3_pause if store.files.local() is None else local_pause)


def _is_under_way(history: History, trial_id: str, evaluation: str | None) -> bool:
    """Tell whether a trial, or its evaluation of this name, may yet print something in the present run."""
    record = history.trials[trial_id]
    if evaluation is None:
        return record.state in UNFINISHED
    result = record.evaluations.get(evaluation)
    return result is None or (bool(result["error"]) and result["time"] < history.runs[-1].time)
