"""Runs the rungs of a stage's `proxy`, from the cheapest up, before the stage's own trials."""

import contextlib
import logging
from collections.abc import Callable

from orchestrator.chains import proxy_ladder
from orchestrator.chains.stage import Stage
from orchestrator.core.formatting import format_params
from orchestrator.driver.handover import Handover
from orchestrator.driver.resume import RunRecorder
from orchestrator.driver.run import Outcome
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes import sweep_outcome
from orchestrator.search import stored_trials
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore

log = logging.getLogger(__name__)


def run_rungs(
    stage: Stage, run_rung: Callable[[Stage], Outcome], handover: Handover, on_stale: OnStale
) -> Outcome | None:
    """Run what the stage's rungs lack. Return None if the stage may go on, and otherwise the outcome that it ends with.

    Afterwards the stage's spec holds the rungs' results.
    """
    if not stage.rungs:
        return None
    stage.forget(spec=False)
    proxy_ladder.hand_results_up(stage)
    if not proxy_ladder.needs_its_rungs(stage, reruns_stale=on_stale is not OnStale.LEAVE):
        return None
    _record_run_ahead(stage)

    later_sweeps = handover.later
    specs = [*(rung_stage.spec for _, rung_stage in stage.rungs), stage.spec]
    for spec in specs[1:]:
        handover.copy_code_ahead(spec)
    for number, (rung, rung_stage) in enumerate(stage.rungs, start=1):
        log.info(f"Proxy {number} of {len(stage.rungs)}: {format_params(rung['values'])}")
        handover.later = [*specs[number:], *later_sweeps]
        rung_stage.spec.secrets.update(stage.spec.secrets)
        outcome = run_rung(rung_stage)
        failure = _failure_of(outcome, number)
        if failure or outcome.signal or outcome.cut_short:
            store = stage.results.store
            results = sweep_outcome.from_history(store, store.history())
            return Outcome(results=results, failure=failure, signal=outcome.signal, cut_short=outcome.cut_short)
        proxy_ladder.hand_results_up(stage)
    handover.later = later_sweeps
    log.info("At full size:")
    return None


def _record_run_ahead(stage: Stage) -> None:
    """Record the run in the full-size sweep's ledger now, so that its folder leads to the rungs while they run."""
    spec = stage.spec
    store = SweepStore(spec.settings.store_location, spec.settings.name)
    with contextlib.closing(Journal(store)) as journal:
        members = stored_trials.members(stored_trials.stored_configurations(spec, journal.history), journal.history)
        RunRecorder(spec, journal, [record.id for record, _ in members]).begin_if_edited()
        journal.finish()


def _failure_of(outcome: Outcome, number: int) -> str | None:
    """Return why the sweep must not go on after a rung: it gave up, or all its trials failed. Otherwise return None."""
    records = outcome.results.records
    errors = [record.error or "" for record in records if record.state == "failed"]
    have_all_failed = bool(errors) and len(errors) == len(records)
    if not outcome.failure and not have_all_failed:
        return None
    lines = [
        f"Proxy {number} failed, so no full-size trial has started. {outcome.failure or 'None of its trials ran.'}",
        *errors[-1:],
        f"Its trials are in {outcome.results.store.address}. If its values are the cause, change proxy or remove it.",
    ]
    return "\n".join(lines)
