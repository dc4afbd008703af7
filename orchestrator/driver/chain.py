"""Runs a chain: first what the needed sweeps lack, and then the spec itself, all on the same workers.

A spec can take values from the results of other sweeps, which it lists under `needs`. Together they form a chain, and
each sweep is one stage of it. The spec that the user asked to run is the last stage.
"""

import logging
import time
from collections.abc import Callable

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.chains.chain import Chain
from orchestrator.chains.progress import is_complete
from orchestrator.chains.stage import Stage
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import format_params
from orchestrator.core.scoring.evaluated import deciding_evaluations
from orchestrator.driver.handover import Handover
from orchestrator.driver.logs import DebugLog
from orchestrator.driver.notifying import notify_of_end
from orchestrator.driver.progress import Progress
from orchestrator.driver.proxy_rungs import run_rungs
from orchestrator.driver.run import Connect, Outcome
from orchestrator.driver.run import run as run_sweep
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes import earlier_sweeps, sweep_outcome
from orchestrator.reporting import headline, summary
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.spec import needs, writing
from orchestrator.spec.sweep import Spec

log = logging.getLogger(__name__)


def run(
    chain: Chain,
    connector: Callable[[Spec], Connect],
    sampler_maker: Callable[[Spec], MakeSampler],
    debug: DebugLog,
    progress: Progress,
    on_stale: OnStale = OnStale.RERUN,
) -> Outcome:
    """Run the chain's stages in order, and return the last one's outcome.

    The chain stops at a stage that ends without a final winner, since the later ones take their values from it.

    `connector` gives the function that connects a stage to the cluster, and `sampler_maker` the one that makes its
    samplers. `on_stale` holds for every stage, also for one that had finished.
    """
    _check_stages(chain)
    handover = Handover()
    for stage in chain.stages[1:]:
        if not stage.needs:  # its trials have their ids already. Any other spec is loaded again when its turn comes
            handover.copy_code_ahead(stage.spec)
    secrets = secrets_of(chain)

    def run_stage(stage: Stage) -> Outcome:
        """Run one sweep, and tell the `notify` command how it ended."""
        position = chain.stages.index(stage)
        handover.later = [later.spec for later in chain.stages[position + 1 :]]
        borrowed = _describe_borrowed_values(stage.spec)
        if borrowed:
            log.info(f"{stage.name} takes {borrowed}")
        stage.spec.secrets.update(secrets)  # a warm worker may still hold an earlier sweep's
        began = time.monotonic()

        def run_one(sweep: Stage) -> Outcome:
            return run_sweep(sweep, connector(sweep.spec), sampler_maker, debug, progress, on_stale, handover, began)

        try:
            outcome = run_rungs(stage, run_one, handover, on_stale) or run_one(stage)
            retrained: set[str] = set()
            while on_stale is OnStale.RERUN and _lacking_weights_to_decide(outcome) - retrained:
                retrained |= _lacking_weights_to_decide(outcome)
                outcome = run_one(stage)
        except Exception as error:
            _notify_of_error(chain, stage, error)
            raise
        notify_of_end(stage.spec, outcome.event, outcome.results, outcome.failure)
        return outcome

    for stage in chain.stages[:-1]:
        if not _has_finished(stage) or (on_stale is not OnStale.LEAVE and stage.results.stale):
            outcome = run_stage(stage)
            obstacle = _obstacle_to_later_stages(stage, outcome)
            if obstacle:
                return _end_before_last_stage(chain, outcome, obstacle)
            _reload_later_stages(chain, stage)
        else:
            log.info(f"Sweep {stage.name} has finished already.")
        log.info(f"{summary.answer(Analysis(stage.results))}\n")
    return run_stage(chain.stages[-1])


def _lacking_weights_to_decide(outcome: Outcome) -> set[str]:
    """Return the ids of the trials without weights that could win, after a run's evaluations. They must run again."""
    was_halted = outcome.failure or outcome.signal or outcome.cut_short
    return set() if was_halted else set(outcome.results.lacking_weights)


def secrets_of(chain: Chain) -> dict[str, str]:
    """Return the secrets of all stages, by the reference that takes the place of each in output."""
    return {name: value for stage in chain.stages for name, value in stage.spec.secrets.items()}


def _check_stages(chain: Chain) -> None:
    """Raise SpecError for a mistake in any stage now, so that it does not wait until the earlier sweeps have run."""
    sweeps = [*chain.stages, *(rung_stage for stage in chain.stages for _, rung_stage in stage.rungs)]
    blockers = list(dict.fromkeys(problem for sweep in sweeps for problem in sweep.spec.blockers))
    if blockers:
        raise SpecError(blockers)
    chain.require_own_sweeps()
    for stage in chain.stages[1:]:
        earlier_sweeps.stores(stage.spec)  # this raises for a wrong name


def _describe_borrowed_values(spec: Spec) -> str:
    """Return the values that the spec's first trial takes from needed sweeps, or an empty text if it takes none."""
    keys = needs.borrowed_keys(writing.merged(spec.document)) if spec.document.needs else []
    return format_params(needs.borrowed(keys, spec.cells[0].first.shown()))


def _has_finished(stage: Stage) -> bool:
    """Tell whether a stage has finished under its present spec, with a winner and no failed trial.

    Such a stage is not run, and its store is only read, so several chains can use it at one time.
    """
    results = stage.results
    if not results.history.runs:
        return False
    last_run = results.history.runs[-1]
    if last_run.spec != results.spec or not last_run.end or last_run.end.state != "finished":
        return False
    if results.missing_evaluations or results.failed_evaluations:
        return False
    has_failures = any(record.state == "failed" for record in results.records)
    return is_complete(stage.spec, results) and not has_failures and bool(results.best)


def _notify_of_error(chain: Chain, stage: Stage, error: Exception) -> None:
    """Tell the last stage's `notify` command, or else the failing stage's, of an error that ends the chain.

    A SpecError in the first stage is not sent, since it comes at once, while the user is still at the terminal.
    """
    user_is_still_watching = isinstance(error, SpecError) and stage is chain.stages[0]
    if user_is_still_watching:
        return
    last_spec = chain.stages[-1].spec
    notify_of_end(last_spec if last_spec.settings.notify else stage.spec, "failed", None, str(error))


def _obstacle_to_later_stages(stage: Stage, outcome: Outcome) -> str | None:
    """Return why later stages cannot build on a stage that has just run, or None if they can."""
    if outcome.failure:
        return f"{stage.name} gave up. {outcome.failure}"
    if outcome.signal:
        return f"{stage.name} was interrupted."
    if outcome.cut_short:
        return (
            f"{stage.name} is unfinished, so its winner may change. The same command continues it. "
            "To go on with what it has, lower its search.trials or set its limits.trials."
        )
    if not outcome.results.best:
        return f"{stage.name} has no winner. {headline.no_winner(outcome.results)}"
    deciding = deciding_evaluations(outcome.results.evaluations, outcome.results.objectives)
    for _, result in outcome.results.failed_evaluations:
        if result["name"] in deciding:
            return f"evaluate.{result['name']} has failed in {stage.name}, so its winner may change."
    return None


def _reload_later_stages(chain: Chain, finished: Stage) -> None:
    """Load the later specs again, with a finished stage's results. Raises SweepError if they are not valid then."""
    finished.has_run = True
    last_spec = chain.stages[-1].spec
    for stage in chain.stages[chain.stages.index(finished) :]:
        stage.forget(spec=stage is not finished)
    try:
        _ = chain.spec  # reading the property loads and validates the specs
    except SpecError as error:  # a SpecError would tell the caller that nothing ran
        text = f"{finished.name} has finished, but what follows cannot start:\n{error}"
        notify_of_end(last_spec, "failed", None, text)
        raise SweepError(text) from None


def _end_before_last_stage(chain: Chain, outcome: Outcome, obstacle: str) -> Outcome:
    """Notify that the last stage did not start, and return the chain's outcome after an earlier stage's `outcome`.

    The results are the last sweep's, so that no program takes another sweep's winner for its own.
    """
    last = chain.stages[-1]
    text = f"{last.name} did not start: {obstacle}"
    results = sweep_outcome.from_spec(last.spec)
    results.spec_warnings.append(text)
    errors = [record.error for record in outcome.results.records if record.state == "failed" and record.error]
    failure = f"{text}\n{errors[-1]}" if errors else text
    notify_of_end(last.spec, "stopped" if outcome.event == "stopped" else "failed", None, text)
    return Outcome(
        results=results,
        failure=None if outcome.signal else failure,
        signal=outcome.signal,
        busy_share=outcome.busy_share,
    )
