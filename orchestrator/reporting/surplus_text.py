"""Says how much of a sweep's weights lies beyond `checkpoints.keep`, and how to free it."""

import shlex
from collections import Counter
from pathlib import Path

from orchestrator.core.formatting import format_bytes, format_count
from orchestrator.outcomes.surplus_weights import Kind, SurplusWeights
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec.reading import display

# For each kind of trial: the noun that is counted, and the words that follow it.
KIND_WORDS: dict[Kind, tuple[str, str]] = {
    "ranked": ("ranked trial", ""),
    "outside": ("trial", " outside the space"),
    "archived": ("replaced stale trial", ""),
}


def describe_surplus(surplus: SurplusWeights) -> str:
    """Return a phrase such as `3.1 GB in 4 ranked trials and 2 replaced stale trials`."""
    counts = Counter(trial.kind for trial in surplus.trials)
    parts = [format_count(counts[kind], noun) + suffix for kind, (noun, suffix) in KIND_WORDS.items() if counts[kind]]
    return f"{format_bytes(surplus.size)} in {' and '.join(parts)}"


def sentence(outcome: SweepOutcome) -> str:
    """Return the summary's line on the weights beyond `checkpoints.keep`, or an empty text if there are none."""
    if not outcome.records:
        return ""
    surplus = SurplusWeights(outcome)
    if not surplus.trials:
        return ""
    text = f"Beyond checkpoints.keep, weights take {describe_surplus(surplus)}."
    latest_run = outcome.history.runs[-1]
    is_latest_run = outcome.spec == latest_run.spec and {record.id for record in outcome.records} == set(
        latest_run.trials
    )
    if not is_latest_run:  # the sweep's folder stands for its latest run, so only the spec frees these same weights
        return f"{text} `sweep delete --weights` frees that, with this spec and its overrides."
    address = outcome.store.address
    argument = shlex.quote(address if "://" in address else display(Path(address)))
    return f"{text} To free that: sweep delete {argument} --weights"
