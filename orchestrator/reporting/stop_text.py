"""Words why a sweep's open-ended searches have stopped, and what more compute would probably buy."""

from orchestrator.analysis.answer import deciding_stop, why_stopped
from orchestrator.core.formatting import format_count
from orchestrator.core.records import SearchStop
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec.methods import SEARCH_RUNS


def sentences(outcome: SweepOutcome) -> list[str]:
    """Return why the searches stopped and which key takes them further, or nothing if none stopped by itself."""
    stop = deciding_stop(outcome)
    if stop is None or why_stopped(outcome) != stop["reason"]:  # a limit has ended the searches of other cells
        return []
    alike = [other for other in outcome.search_stops if other["reason"] == stop["reason"]]
    subject = _subject(len(alike), len(outcome.search_stops))
    gain = _gain(stop, outcome.metrics[0], is_one_of_several=len(alike) > 1)
    go_on_with_trials = (
        f"To go on, set search.trials above the {outcome.most_configurations_in_a_cell:,} that it tried."
    )
    if stop["reason"] == "compute":
        cap = f"the cap of {SEARCH_RUNS} whole runs" if stop["spent_runs"] >= SEARCH_RUNS else "the cap on trials"
        return [f"{subject} stopped at {cap}, and {gain}. {go_on_with_trials}"]
    spent = f"{sum(other['spent_runs'] for other in alike):,.1f} whole runs"
    bound = (
        "the tolerance" if outcome.history.runs[-1].spec.get("search", {}).get("tolerance") else "the default tolerance"
    )
    reason = f"{subject} stopped after the compute of {spent}, since {gain}, within {bound} of {stop['tolerance']:.2g}."
    if not stop["expected_gain"]:  # so no tolerance is smaller
        return [f"{reason} {go_on_with_trials}"]
    return [f"{reason} To go on, set a smaller one, such as search.tolerance={stop['expected_gain'] / 2:.1g}."]


def _subject(count: int, stopped_count: int) -> str:
    """Return the words for `count` of the searches that have stopped."""
    if stopped_count == 1:
        return "The search"
    cells = format_count(stopped_count, "cell")
    return f"The searches of {cells}" if count == stopped_count else f"In {count:,} of {cells} the search"


def _gain(stop: SearchStop, metric: str, is_one_of_several: bool) -> str:
    """Return a clause on what a far longer search would buy. Among several cells, `stop` is that with the most."""
    if stop["expected_gain"] is None:
        return "the trials do not tell what more would gain"
    amount = f"{stop['expected_gain']:.2g}"
    return f"more would probably improve {metric} by {'at most' if is_one_of_several else 'about'} {amount}"
