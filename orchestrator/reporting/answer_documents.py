"""Builds the fields `answer`, `cells`, `blocks` and `methods` of the results' JSON. Users rely on the keys."""

from typing import Any, NotRequired, TypedDict

from orchestrator.analysis.answer import Source, answer_of, deciding_stop, why_stopped
from orchestrator.analysis.baseline import CellResult, cell_results
from orchestrator.analysis.sweep_analysis import Analysis, best_member
from orchestrator.core.records import StopReason
from orchestrator.core.scoring.intervals import Interval
from orchestrator.outcomes.sweep_outcome import Score, SweepOutcome
from orchestrator.reporting import headline

# `from` is a keyword of Python, so a class cannot declare it.
EstimateRow = TypedDict(
    "EstimateRow", {"value": float, "interval": list[float] | None, "from": Source, "metric": str, "sample": str}
)


class SearchRow(TypedDict):
    """Why the open-ended search of one cell has stopped. The gain and the tolerance are in the objective's units."""

    params: dict[str, Any]  # the cell's
    stopped: StopReason
    expected_gain: float | None
    tolerance: float
    spent_runs: float


class AnswerRow(TypedDict):
    """The field `answer`, and each entry of `blocks`."""

    trial: str | None
    selected_on: Score | None
    ties: list[str]
    stopped: str | None
    expected_gain: float | None  # of a far longer search, in the cell where that is most. None if it is not known
    searches: list[SearchRow]  # those that have stopped by themselves
    estimate: EstimateRow | None  # None where only the selecting score exists
    lead: list[float] | None  # the interval of its lead over the runner-up, if it is clearly ahead of all
    nearest: str | None  # if no trial meets the constraints, the one that comes closest
    text: str
    block: NotRequired[dict[str, Any]]


class DifferenceRow(TypedDict):
    """A cell's score less the baseline's."""

    value: float
    interval: list[float] | None


class CellRow(TypedDict):
    """One entry of `cells`."""

    params: dict[str, Any]
    trial: str | None  # None if no trial of the cell may win
    score: Score | None
    difference: DifferenceRow | None
    baseline: NotRequired[bool]


class MethodRow(TypedDict):
    """One entry of `methods`, which sums up over the blocks."""

    params: dict[str, Any]
    mean_rank: float
    wins: int


def answer_row(analysis: Analysis) -> AnswerRow:
    """Return the answer of a sweep or of one block. Under `blocks`, the sweep's figures are of its first block."""
    answer = answer_of(analysis)
    estimate = answer.estimate
    estimate_row: EstimateRow | None = None
    if estimate:
        estimate_row = {
            "value": estimate.value,
            "interval": _bounds(estimate.interval),
            "from": estimate.source,
            "metric": estimate.metric,
            "sample": estimate.sample,
        }
    stop = deciding_stop(analysis.outcome)
    row = AnswerRow(
        trial=answer.winner.trial.id if answer.winner else None,
        selected_on=answer.selected_on,
        ties=answer.ties,
        stopped=why_stopped(analysis.outcome),
        expected_gain=stop["expected_gain"] if stop else None,
        searches=_search_rows(analysis.outcome),
        estimate=estimate_row,
        lead=_bounds(answer.lead),
        nearest=answer.nearest.trial.id if answer.nearest else None,
        text=" ".join(line.text for line in headline.headlines(analysis)),
    )
    block_values = analysis.within_blocks[0].block_values
    if block_values:
        row["block"] = block_values
    return row


def _search_rows(outcome: SweepOutcome) -> list[SearchRow]:
    records = {record.id: record for record in outcome.records}
    return [
        SearchRow(
            params=outcome.replicates.grid.cell_values(records[stop["trial"]]),
            stopped=stop["reason"],
            expected_gain=stop["expected_gain"],
            tolerance=stop["tolerance"],
            spent_runs=stop["spent_runs"],
        )
        for stop in outcome.search_stops
    ]


def cell_rows(analysis: Analysis) -> list[CellRow]:
    """Return a row for each cell of the grid: one block after the other, and within each the best first."""
    return [_cell_row(result) for result in cell_results(analysis)]


def _cell_row(result: CellResult) -> CellRow:
    best = best_member(result.cell.best)
    difference = result.difference
    row = CellRow(
        params=result.cell.fixed,
        trial=best.trial.id if best.may_win else None,
        score=result.block.outcome.score(result.cell.best.mean),
        difference=DifferenceRow(value=difference.value, interval=_bounds(difference.interval)) if difference else None,
    )
    if result.block.outcome.replicates.grid.baseline:
        row["baseline"] = result.is_baseline
    return row


def method_rows(analysis: Analysis) -> list[MethodRow]:
    """Return a row for each method, the best first. There are none without `blocks`."""
    methods = analysis.outcome.ranking.methods
    return [MethodRow(params=method.values, mean_rank=method.mean_rank, wins=method.wins) for method in methods]


def _bounds(interval: Interval | None) -> list[float] | None:
    return list(interval) if interval else None
