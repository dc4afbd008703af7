"""Builds an export's `provenance.json`, which says where its score and its weights came from."""

import time
from typing import Any, TypedDict

from orchestrator.core.history import History
from orchestrator.core.records import Report
from orchestrator.core.scoring.rule import rule_for
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import json_safe
from orchestrator.outcomes.staleness import modules_of
from orchestrator.outcomes.sweep_outcome import SweepOutcome, TrainingStage
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.trial_spec import HubPin


class RunFacts(TypedDict):
    """The time and the code of one `sweep run`."""

    started: str
    git_commit: str | None
    versions: dict[str, str]


def provenance(
    outcome: SweepOutcome,
    scored: ScoredTrial,
    stages: list[TrainingStage],
    hub_pins: list[HubPin],
    weights: Weights | None,
) -> dict[str, Any]:
    """Return the provenance of a trial that has a score, and of the weights that are exported with it."""
    record = scored.trial
    assert scored.report
    document: dict[str, object] = {
        "sweep": outcome.name,
        "trial": record.id,
        "state": record.state,
        "stale": bool(outcome.why_stale(record)),
        "params": record.params,
    }
    if len(stages) > 1:
        document["changes"] = stage_rows(stages)
    at = "last" if rule_for(record, outcome.objectives) == "last" else "best"
    objectives = [
        {key: value for key, value in objective.stored().items() if value is not None} | {"at": at}
        for objective in outcome.objectives
    ]
    document |= {
        "seed": record.seed,
        "fold": record.fold,
        "objective": objectives,
        "score": outcome.score(scored.losses),
        **_report_facts(outcome.history, record, scored.report),
        "evaluations": _evaluation_facts(record, scored.report),
        "workers": record.config.get("resources", {}).get("workers"),
        "inputs": record.inputs,
        "modules": modules_of(record, outcome.history),
        "hub": {pin.key: {"name": pin.name, "commit": pin.commit} for pin in hub_pins},
        "config": record.config,
        "weights": _weights_facts(weights, record) if weights else None,
        "runs": _runs_that_trained(outcome.history, record),
    }
    return dict(json_safe(document))


def as_refit(document: dict[str, Any], weights: Weights, note: str) -> dict[str, Any]:
    """Return the provenance of a refit, given that of the trial whose settings it has.

    All that was measured on the trial's own weights moves under `selection`, so that nothing takes it for the refit's.
    """
    record = weights.record
    own_facts = {
        **_report_facts(weights.outcome.history, record, weights.report),
        "evaluations": _evaluation_facts(record, weights.report),
        "fold": None,
        "inputs": record.inputs,
        "config": record.config,
        "runs": _runs_that_trained(weights.outcome.history, record),
    }
    selection = {key: document[key] for key in ("objective", "score", *own_facts)}
    changes = {**own_facts, "score": None, "refit": True, "note": note, "selection": selection}
    return document | dict(json_safe(changes))


def _evaluation_facts(record: TrialRecord, report: Report) -> dict[str, object]:
    """Return what each evaluation of a report's weights has found, by its name. Those that failed are left out."""
    return {
        name: {"metrics": result["metrics"], "intervals": result["intervals"], "sample": result["sample"]}
        for name, result in record.evaluations_of(report).items()
        if not result["error"]
    }


def stage_rows(stages: list[TrainingStage]) -> list[dict[str, object]]:
    """Return the stages as an export lists them, which is without their whole configurations."""
    return [{"from_step": stage["from_step"], "trial": stage["trial"], "params": stage["params"]} for stage in stages]


def _weights_facts(weights: Weights, exported_record: TrialRecord) -> dict[str, object]:
    """Return the entry `weights` of the provenance, which says where the exported weights came from.

    They belong to another record than `exported_record` if they were retrained. If they were saved at another step than
    their report's, the entry gives that step and its metrics, each None where unknown.
    """
    facts: dict[str, object] = {"retrained": weights.record is not exported_record}
    facts |= _report_facts(weights.outcome.history, weights.record, weights.report)
    if weights.step != weights.report.step:
        reports_at_step = (report for report in weights.record.reports if report.step == weights.step)
        own_report = next(reports_at_step, None)
        facts["step"] = weights.step
        facts["metrics"] = own_report.metrics if own_report else None
    return facts


def _report_facts(history: History, record: TrialRecord, report: Report) -> dict[str, object]:
    """Return a report's step and metrics, with the device and the code of the trial's latest attempt."""
    runs = _runs_that_trained(history, record)
    return {
        "step": report.step,
        "metrics": report.metrics,
        "device": record.device,
        "precision": record.precision,
        "git_commit": runs[-1]["git_commit"] if runs else None,
        "versions": runs[-1]["versions"] if runs else None,
    }


def _runs_that_trained(history: History, record: TrialRecord) -> list[RunFacts]:
    """Return the runs of the sweep during which an attempt of this trial began."""
    runs = []
    for run in history.runs_that_trained(record):
        started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(run.time))
        runs.append(RunFacts(started=started, git_commit=run.git, versions=run.versions))
    return runs
