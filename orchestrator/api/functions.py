"""Defines the four functions of the Python API."""

import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.api.plan_object import Plan
from orchestrator.api.results_object import Results
from orchestrator.chains.chain import Chain
from orchestrator.commands import lookup
from orchestrator.core.errors import SweepError
from orchestrator.planning.plan import SweepPlan
from orchestrator.spec.merging import Overrides, Source

if TYPE_CHECKING:
    from orchestrator.analysis.scaling.fit import Fit


def plan(spec: Source, overrides: Overrides = ()) -> Plan:
    """Validate a spec, and say what would run and what is done. This writes nothing.

    `spec` is a path or a dict. `overrides` is a list of "KEY=VALUE", or a dict of dotted keys.
    Raises SpecError with every mistake.
    """
    chain = Chain(spec, overrides)
    last_spec = chain.spec
    for stage in chain.stages:
        settings = stage.spec.settings
        names_own_classes = settings.tune.callbacks or not settings.search.kind
        if names_own_classes:
            from orchestrator.cluster import launch

            launch.check_plugins(stage.spec)
    needed_plans = []
    for stage in chain.stages[:-1]:
        is_finished = bool(stage.results.best) and not stage.unfinished
        needed_plans.append(SweepPlan(stage.spec, finished=is_finished))
    return Plan(SweepPlan(last_spec, needed_plans))


def run(
    spec: Source, overrides: Overrides = (), *, address: str | None = None, progress: bool = True, refresh: bool = False
) -> Results:
    """Run the trials that the store lacks, first those of needed sweeps, and return the ranking.

    In a dict, `function` may be the function itself, also one from a notebook's cell or from `__main__`.
    It uses this process's Ray connection, or `address`, or else starts a cluster of its own.
    With `refresh`, stale trials run again. After Ctrl-C it pauses the trials and raises KeyboardInterrupt.
    Raises SweepError if the sweep gives up.
    """
    from orchestrator.cluster import launch

    ending = launch.run(Chain(spec, overrides), address, progress, refresh=refresh)
    if ending.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if ending.signal:
        raise SystemExit(ending.status)
    ranking = Results(ending.results)
    if ending.failure:
        errors = [trial["error"] or "" for trial in ranking.trials if trial["state"] == "failed"]
        raise SweepError("\n".join([ending.failure, *errors[-1:]]))
    return ranking


def results(spec: Source, overrides: Overrides = ()) -> Results:
    """Return the ranking, also during a run. `spec` may be the sweep's folder or s3:// address."""
    return Results(lookup.read_outcome(spec, overrides))


def fit(
    source: Source,
    overrides: Overrides = (),
    *,
    size: str | None = None,
    tokens: str | None = None,
    score: str | None = None,
    tuned: Sequence[str] | None = None,
    at: tuple[float, float] | None = None,
    compute: float | None = None,
) -> "Fit":
    """Fit scaling laws to a sweep or to a table. `at` is a size with its tokens, and `compute` a budget in FLOPs.

    For a table, `overrides` choose its rows, as in "corpus=c4". Raises SpecError where no law can be trusted.
    """
    from orchestrator.analysis.scaling import from_sweep, from_table
    from orchestrator.analysis.scaling.fit import Fit
    from orchestrator.data import tables

    if isinstance(tuned, str):
        tuned = [tuned]
    is_table = not isinstance(source, Mapping) and tables.suffix(str(source)) in from_table.SUFFIXES
    if is_table:
        ladder = from_table.read(str(source), size, tokens, score, tuned or (), from_table.conditions(overrides))
    else:
        ladder = from_sweep.read(lookup.read_outcome(source, overrides), size, tokens, score, tuned)
    laws = Fit(ladder, at, compute)
    laws.to_json()  # the laws are fitted on first use, and a refusal should be raised by this call
    return laws
