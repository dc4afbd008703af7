"""Runs a chain: first what the needed sweeps lack, and then the spec itself, all on the same workers."""

import logging
from collections.abc import Callable

from orchestrator.chains.chain import Chain, Stage
from orchestrator.chains.upstream import is_complete
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import format_params
from orchestrator.driver import notifying
from orchestrator.driver import run as one
from orchestrator.driver.handover import Handover
from orchestrator.driver.logs import DebugLog
from orchestrator.driver.progress import Progress
from orchestrator.outcomes import earlier_sweeps, sweep_outcome
from orchestrator.reporting import findings, summary
from orchestrator.search.samplers.base import MakeSampler
from orchestrator.spec import needs, writing
from orchestrator.spec.sweep import Spec

log = logging.getLogger(__name__)


def run(
    chain: Chain,
    connector: Callable[[Spec], one.Connect],
    sampler_maker: Callable[[Spec], MakeSampler],
    debug: DebugLog,
    progress: Progress,
    refresh: bool = False,
) -> one.Outcome:
    if blockers := [problem for stage in chain.stages for problem in stage.spec.blockers]:
        raise SpecError(blockers)
    for stage in chain.stages[1:]:  # a wrong name must not wait until the earlier sweeps have run
        earlier_sweeps.stores(stage.spec)
    handover, secrets, last = Handover(), secrets_of(chain), chain.stages[-1]

    def run_stage(stage: Stage) -> one.Outcome:
        handover.later = [x.spec for x in chain.stages[chain.stages.index(stage) + 1 :]]
        if taken := borrowed_values(stage.spec):
            log.info(f"{stage.name} takes {taken}")
        stage.spec.secrets.update(secrets)  # a warm worker may still hold an earlier sweep's
        try:
            outcome = one.run(stage, connector(stage.spec), sampler_maker, debug, progress, refresh, handover)
        except Exception as error:
            if not isinstance(error, SpecError) or stage is not chain.stages[0]:  # else the user is still watching
                notifying.ended(last.spec if last.spec.settings.notify else stage.spec, "failed", None, str(error))
            raise
        notifying.ended(stage.spec, outcome.event, outcome.results, outcome.failure)
        return outcome

    for at, stage in enumerate(chain.stages[:-1]):
        if refresh or not _needs_nothing(stage):
            outcome = run_stage(stage)
            if why := _obstacle(stage, outcome):
                return _not_started(chain, outcome, why)
            stage.has_run, waiting = True, last.spec
            for later in chain.stages[at:]:
                later.forget(spec=later is not stage)
            try:
                _ = chain.spec
            except SpecError as error:  # no SpecError, which says that nothing ran
                text = f"{stage.name} has finished, but what follows cannot start:\n{error}"
                notifying.ended(waiting, "failed", None, text)
                raise SweepError(text) from None
        else:
            log.info(f"Sweep {stage.name} has finished already.")
        log.info(f"{summary.winner(stage.results)}\n")
    return run_stage(last)


def borrowed_values(spec: Spec) -> str:
    """Those of its first trial."""
    keys = needs.borrowed_keys(writing.merged(spec.document)) if spec.document.needs else []
    return format_params(needs.borrowed(keys, spec.cells[0].first.shown()))


def secrets_of(chain: Chain) -> dict[str, str]:
    return {name: value for stage in chain.stages for name, value in stage.spec.secrets.items()}


def _needs_nothing(stage: Stage) -> bool:
    """Then its store is only read, so that several chains can share it at one time."""
    runs, results = stage.results.history.runs, stage.results
    same = bool(runs) and runs[-1].spec == results.spec and runs[-1].end and runs[-1].end.state == "finished"
    whole = is_complete(stage.spec, results.records) and all(x.state != "failed" for x in results.records)
    return bool(same and whole and results.best)


def _obstacle(stage: Stage, outcome: one.Outcome) -> str:
    if outcome.failure:
        return f"{stage.name} gave up. {outcome.failure}"
    if outcome.signal:
        return f"{stage.name} was interrupted."
    if outcome.left:
        return (
            f"{stage.name} is unfinished, so its winner may change. The same command continues it. "
            "To go on with what it has, lower its search.trials or set its limits.trials."
        )
    return "" if outcome.results.best else f"{stage.name} has no winner. {findings.no_winner(outcome.results)}"


def _not_started(chain: Chain, outcome: one.Outcome, why: str) -> one.Outcome:
    """The results are the last sweep's, so that no program takes another sweep's winner for its own."""
    text, results = f"{chain.stages[-1].name} did not start: {why}", sweep_outcome.from_spec(chain.stages[-1].spec)
    results.spec_warnings.append(text)
    errors = [record.error for record in outcome.results.records if record.state == "failed" and record.error]
    failure = None if outcome.signal else "\n".join([text, *errors[-1:]])
    notifying.ended(chain.stages[-1].spec, "stopped" if outcome.event == "stopped" else "failed", None, text)
    return one.Outcome(results, failure, outcome.signal, outcome.busy_share)
