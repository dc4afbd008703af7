"""Turns the rungs of a stage's `proxy` into stages of their own, and hands their results up the ladder."""

from orchestrator.chains.stage import Stage
from orchestrator.core.proxy import Ladder, RungResults
from orchestrator.core.usage import Usage
from orchestrator.outcomes.proxy_sweeps import rung_stores
from orchestrator.search import stored_trials
from orchestrator.search.budget.limits import limits_of, spent_in
from orchestrator.search.planner import Planner
from orchestrator.search.proxy.observations import observations_of
from orchestrator.search.stored_trials import Member
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore


def hand_results_up(stage: Stage) -> None:
    """Read the stores anew, and tell the spec of the stage, and that of each of its rungs, what lies below it."""
    if not stage.rungs:
        return
    spent_by_sweep = _spent_by_sweep(stage.spec)

    def spent_beside(name: str) -> Usage:
        return Usage.total(usage for sweep, usage in spent_by_sweep.items() if sweep != name)

    cheaper: list[RungResults] = []
    for rung, rung_stage in stage.rungs:
        spent = spent_beside(rung_stage.name)
        rung_stage.spec.ladder = Ladder(own_rung=rung, cheaper=tuple(cheaper), spent_elsewhere=spent)
        rung_stage.forget(spec=False)
        results = rung_stage.results
        members = [Member(record, results.planned[record.id]) for record in results.records]
        cheaper.append(RungResults(cost=rung["cost"], observations=observations_of(members, results.objectives)))
    rungs = tuple(rung for rung, _ in stage.rungs)
    stage.spec.ladder = Ladder(rungs=rungs, cheaper=tuple(cheaper), spent_elsewhere=spent_beside(stage.name))


def _spent_by_sweep(spec: Spec) -> dict[str, Usage]:
    """Return what the full-size sweep and each rung that it has ever had have used, if there is a budget."""
    if not limits_of(spec):
        return {}
    store = SweepStore(spec.settings.store_location, spec.settings.name)
    return {sweep.name: spent_in(sweep.history(), spec) for sweep in (store, *rung_stores(store))}


def needs_its_rungs(stage: Stage, reruns_stale: bool) -> bool:
    """Tell whether the stage's rungs are worth running, which they are only while its own search has trials to run.

    So a finished sweep that is given a `proxy` trains nothing. `hand_results_up` must have been called.
    """
    spec = stage.spec
    results = stage.results
    if not results.records:
        return True
    if reruns_stale and results.stale:
        return any(rung_stage.results.records for _, rung_stage in stage.rungs)
    history = results.store.history()  # a copy of its own, since the planner adds to it
    configurations = stored_trials.stored_configurations(spec, history)
    planner = Planner(spec, history, history.apply)
    planner.restore(configurations, stale=lambda record: record.id in results.stale)
    return any(not attempt.evaluation and not attempt.trial.repeat for attempt in iter(planner.next, None))
