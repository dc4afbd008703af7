"""Builds the JSON document of a sweep's results, and its parts. Users rely on the keys and on their order."""

from typing import Any, NotRequired, TypedDict, cast

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.records import Metrics, State
from orchestrator.core.scoring import intervals
from orchestrator.core.scoring.objective import Losses, constraints_of
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.core.values import json_safe
from orchestrator.outcomes.sweep_outcome import Score, SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.reporting import answer_documents
from orchestrator.spec import needs

USAGE_DECIMALS = 9
SECONDS_DECIMALS = 3


class SharedSteps(TypedDict):
    """The first steps of a trial, which another trial trained."""

    trial: str
    steps: int


class ValueChange(TypedDict):
    """The new values that PBT gave a trial, with the weights of a donor."""

    step: int
    donor: str
    params: dict[str, Any]


class TrialRow(TypedDict):
    """One entry of `trials`."""

    id: str
    state: State
    params: dict[str, Any]
    seed: int
    score: Score | None
    step: int | None  # this, the metrics and the checkpoint are those of the report that gave the score
    metrics: Metrics
    checkpoint: str | None
    attempts: int
    error: str | None
    mlflow_run_id: str | None
    last_checkpoint: str | None
    last_step: int | None
    seconds: float
    device: str | None
    precision: str | None
    stale: bool
    fold: NotRequired[int]
    feasible: NotRequired[bool]  # only under objective.constraints
    borrowed: NotRequired[dict[str, Any]]  # the values that came from the sweeps under `needs`
    micro_batch_size: NotRequired[int]  # only if it was lowered to fit the device
    shared: NotRequired[SharedSteps]
    changes: NotRequired[list[ValueChange]]


class ProxyRow(TypedDict):
    """One entry of `proxies`, which is a trial on a cheaper version. Its score does not compare with full-size ones."""

    id: str
    rung: int  # from 1, for the cheapest
    proxy: dict[str, Any]  # the keys that make it cheaper
    state: State
    params: dict[str, Any]
    score: Score | None
    step: int | None
    metrics: Metrics
    error: str | None
    seconds: float


class GroupRow(TypedDict):
    """One entry of `groups`, which stands for the replicates of one configuration."""

    params: dict[str, Any]
    trials: list[str]
    mean: Score | None
    interval: list[float] | list[list[float]] | None  # one pair of bounds, or one for each of several objectives
    runs: int  # how many trials the mean is of. Those with identical curves count as one
    complete: bool  # every seed has run to its end
    stale: bool


class ComputeTotals(TypedDict):
    """The compute that the ranked trials and those of the proxy have used.

    A step that one trial took over from another counts once, and a CPU worker counts as a device.
    """

    steps: int
    device_hours: float
    cost: float | None  # None if no trial has a price


class DiskTotals(TypedDict):
    """The size of all the sweep's checkpoints, and the number and size of the fork points among them.

    A fork point is a checkpoint that was saved so that other trials can start from it.
    """

    bytes: int
    forks: int
    fork_bytes: int


class GitFacts(TypedDict):
    """The commit from which the first trial of the ranking ran."""

    commit: str
    dirty: bool  # some tracked file differed from it


def results_document(outcome: SweepOutcome) -> dict[str, object]:
    """Return the document that `sweep results --json` and `sweep run --json` print."""
    document: dict[str, object] = {
        "name": outcome.name,
        "best": outcome.best,
        "warnings": ranking_warnings(outcome),
        "compute": compute_totals(outcome),
        "disk": disk_totals(outcome),
        "trials": trial_rows(outcome),
    }
    if outcome.spec.get("proxy") or outcome.proxies:
        document["proxies"] = proxy_rows(outcome)
    if outcome.replicates:
        document["groups"] = json_safe(group_rows(outcome))
    if len(outcome.objectives) > 1:
        document["pareto"] = outcome.pareto
    if outcome.tied_axes:
        document["tied_axes"] = json_safe(outcome.tied_axes)
        document["ties"] = outcome.ties
    analysis = Analysis(outcome)
    document["answer"] = json_safe(answer_documents.answer_row(analysis))
    document["cells"] = json_safe(answer_documents.cell_rows(analysis))
    if outcome.blocks:
        document["blocks"] = json_safe([answer_documents.answer_row(block) for block in analysis.within_blocks])
        document["methods"] = json_safe(answer_documents.method_rows(analysis))
    if outcome.checkout:
        document["git"] = GitFacts(commit=outcome.checkout.commit, dirty=outcome.checkout.is_dirty)
    return document


def trial_rows(outcome: SweepOutcome) -> list[TrialRow]:
    """Return a row for each trial, the best first."""
    return [trial_row(outcome, scored) for scored in outcome.ranking.order]


def trial_row(outcome: SweepOutcome, scored: ScoredTrial) -> TrialRow:
    """Return one trial's row, with None in place of any NaN or infinity."""
    trial = scored.trial
    report = scored.report
    row = TrialRow(
        id=trial.id,
        state=trial.state,
        params=trial.params,
        seed=trial.seed,
        score=outcome.score(scored.losses),
        step=report.step if report else None,
        metrics=trial.metrics_of(report),
        checkpoint=outcome.checkpoint(trial, report.weights if report else None),
        attempts=trial.attempts,
        error=trial.error,
        mlflow_run_id=outcome.mlflow_run_ids.get(trial.id),
        last_checkpoint=outcome.checkpoint(trial, _last_kept_weights(trial)),
        last_step=trial.reports[-1].step if trial.reports else None,
        seconds=round(trial.seconds, SECONDS_DECIMALS),
        device=trial.device,
        precision=trial.precision,
        stale=trial.id in outcome.stale,
    )
    if trial.fold is not None:
        row["fold"] = trial.fold
    if constraints_of(outcome.objectives):
        row["feasible"] = bool(scored.losses) and not scored.violation
    borrowed = needs.borrowed(outcome.borrowed_keys, trial.config)
    if borrowed:
        row["borrowed"] = borrowed
    if trial.micro_batches:
        row["micro_batch_size"] = list(trial.micro_batches.values())[-1]
    if trial.origin:
        row["shared"] = SharedSteps(trial=trial.origin["donor"], steps=trial.shared_steps)
    if trial.changes:
        row["changes"] = [
            ValueChange(step=change["step"], donor=change["donor"], params=change["params"]) for change in trial.changes
        ]
    return cast(TrialRow, json_safe(row))


def proxy_rows(outcome: SweepOutcome) -> list[ProxyRow]:
    """Return a row for each trial of the proxy: the cheapest rung first, and within a rung the best first."""
    return [
        ProxyRow(
            id=row["id"],
            rung=number,
            proxy=rung["values"],
            state=row["state"],
            params=row["params"],
            score=row["score"],
            step=row["step"],
            metrics=row["metrics"],
            error=row["error"],
            seconds=row["seconds"],
        )
        for number, rung, results in outcome.proxies
        for row in trial_rows(results)
    ]


def _last_kept_weights(trial: TrialRecord) -> str | None:
    """Return the name of the latest checkpoint that goes with a report and is still stored."""
    for report in reversed(trial.reports):
        if report.weights in trial.checkpoints:
            return report.weights
    return None


def group_rows(outcome: SweepOutcome) -> list[GroupRow]:
    """Return a row for each configuration, the best first. A sweep without replicates has none."""
    return [
        GroupRow(
            params=group.members[0].trial.params,
            trials=[member.trial.id for member in group.members],
            mean=outcome.score(group.mean),
            interval=_score_intervals(outcome, group.samples),
            runs=len(group.counted),
            complete=group.is_complete,
            stale=group.is_stale,
        )
        for group in outcome.ranking.groups
    ]


def _score_intervals(outcome: SweepOutcome, samples: list[Losses]) -> list[float] | list[list[float]] | None:
    """Return the 95% interval of the mean score as [low, high], or one such pair for each of several objectives.

    `samples` holds the losses of each replicate. With fewer than two, the result is None.
    """
    if len(samples) < 2:
        return None
    bounds = []
    for column, objective in enumerate(outcome.objectives):
        scores = [objective.to_score(sample[column]) for sample in samples]
        bounds.append(list(intervals.interval(scores, outcome.replicates.folds)))
    return bounds if len(bounds) > 1 else bounds[0]


def compute_totals(outcome: SweepOutcome) -> ComputeTotals:
    """Add up the steps, the device hours and the cost of the ranked trials and of the proxy's."""
    sweeps = [outcome, *(proxy.results for proxy in outcome.proxies)]
    records = [record for sweep in sweeps for record in sweep.records]
    prices = [_price(sweep, record) for sweep in sweeps for record in sweep.records]
    usage = Usage.total(record.usage(price) for record, price in zip(records, prices, strict=True))
    has_price = any(price is not None for price in prices)
    return ComputeTotals(
        steps=sum(record.trained for record in records),
        device_hours=round(usage.device_hours, USAGE_DECIMALS),
        cost=round(usage.cost, USAGE_DECIMALS) if has_price else None,
    )


def _price(outcome: SweepOutcome, record: TrialRecord) -> float | None:
    """Return the price of a trial's device hour: from the spec if one was given, and otherwise as it was stored."""
    planned = outcome.planned.get(record.id)
    return planned.resources.price if planned else record.price


def disk_totals(outcome: SweepOutcome) -> DiskTotals:
    """Add up the checkpoints of all stored trials, including those that the present spec no longer produces.

    Checkpoints from the store's older format 1 have no recorded size, and add nothing.
    """
    checkpoints = [saved for record in outcome.history.trials.values() for saved in record.checkpoints.values()]
    # `open` says that other trials may start from a checkpoint, and `serves` that it was saved for a step they need.
    fork_points = [saved for saved in checkpoints if saved.fork and saved.fork["open"] and saved.fork["serves"]]
    return DiskTotals(
        bytes=sum(saved.size for saved in checkpoints),
        forks=len(fork_points),
        fork_bytes=sum(saved.size for saved in fork_points),
    )
