"""Runs a sweep for a caller in Python, to whom a bad ending is an exception."""

import signal

from orchestrator.chains.chain import Chain
from orchestrator.core.errors import SweepError
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec.merging import Overrides, Source


def run_to_end(
    spec: Source,
    overrides: Overrides = (),
    *,
    address: str | None,
    progress: bool = True,
    refresh: bool = True,
    accept_changes: bool = False,
) -> SweepOutcome:
    """Run a spec, and return its sweep's outcome. `orchestrator.run` describes arguments and errors."""
    from orchestrator.cluster import launch
    from orchestrator.driver.stale_trials import OnStale

    on_stale = OnStale.from_options(refresh, accept_changes)
    ending = launch.run(Chain(spec, overrides), address, progress, on_stale=on_stale)
    if ending.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if ending.signal:
        raise SystemExit(ending.status)
    if ending.failure:
        trials = [scored.trial for scored in ending.results.ranking.order]
        errors = [trial.error or "" for trial in trials if trial.state == "failed"]
        example_error = errors[-1:]  # empty if no trial failed
        raise SweepError("\n".join([ending.failure, *example_error]))
    return ending.results
