"""Says in words what the rungs of a sweep's `proxy` have run and found."""

from collections.abc import Iterator

from orchestrator.core.formatting import format_count, format_duration, format_params
from orchestrator.core.values import format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome


def rung_sentences(outcome: SweepOutcome) -> Iterator[str]:
    """Yield a sentence for each rung that has run, with its compute and its best settings."""
    for number, rung, results in outcome.proxies:
        seconds = sum(record.seconds for record in results.records)
        runs = rung["cost"] * len(results.records)
        text = (
            f"Proxy {number} ({format_params(rung['values'])}): {format_count(len(results.records), 'trial')} in "
            f"{format_duration(seconds)}, worth about {runs:.2g} full runs."
        )
        best = results.ranking.best
        if best:
            score = format_value(results.score(best.losses))
            text += f" Its best, which is not ranked, had {score} at {format_params(best.trial.params)}."
        yield text
