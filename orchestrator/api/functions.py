"""Defines the four functions of the Python API."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.api.plan_object import Plan
from orchestrator.api.results_object import Results
from orchestrator.api.running import run_to_end
from orchestrator.chains import proxy_ladder
from orchestrator.chains.chain import Chain
from orchestrator.chains.stage import Stage
from orchestrator.commands import lookup
from orchestrator.planning.plan import SweepPlan
from orchestrator.spec.merging import Overrides, Source

if TYPE_CHECKING:
    from orchestrator.analysis.scaling.fit import Fit


def plan(spec: Source, overrides: Overrides = ()) -> Plan:
    """Validate a spec, and return which trials would run and which are done. This writes nothing.

    The sweeps that the spec lists under `needs`, which run before it, are validated and planned too.

    Args:
        spec: The path of a spec, or the spec as a dict.
        overrides: Changes to the spec, as a list of "KEY=VALUE" or a dict of dotted keys.

    Raises:
        SpecError: The spec is invalid. The one error lists every mistake.
    """
    chain = Chain(spec, overrides)
    _ = chain.spec  # read first, since it validates all stages and reports their mistakes together
    chain.require_own_sweeps()
    for stage in chain.stages:  # each stage is one sweep, and the last is the spec's own
        settings = stage.spec.settings
        has_custom_sampler = settings.search.kind is None
        if settings.tune.callbacks or has_custom_sampler:  # check that the classes which these name can be used
            from orchestrator.cluster import launch

            launch.check_plugins(stage.spec)
    needed_plans = []
    for stage in chain.stages[:-1]:
        # Later sweeps take values from the winner, so a sweep that ended without one does not count as finished.
        is_finished = bool(stage.results.best) and not stage.unfinished and not stage.results.stale
        needed_plans.append(_plan_of(stage, finished=is_finished))
    return Plan(_plan_of(chain.stages[-1], needed_plans))


def _plan_of(stage: Stage, needs: Sequence[SweepPlan] = (), finished: bool = False) -> SweepPlan:
    """Return the plan of one sweep of a chain, with those of its proxy's rungs if they have run or would."""
    proxy_ladder.hand_results_up(stage)
    planned = SweepPlan(stage.spec, needs, finished)
    has_begun = any(rung_stage.results.records for _, rung_stage in stage.rungs)
    if stage.rungs and (has_begun or proxy_ladder.needs_its_rungs(stage, reruns_stale=True)):
        planned.rungs = [(rung, SweepPlan(rung_stage.spec)) for rung, rung_stage in stage.rungs]
    return planned


def run(
    spec: Source,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    progress: bool = True,
    refresh: bool = True,
    accept_changes: bool = False,
) -> Results:
    """Run the spec's trials that are not done yet, and return the sweep's results.

    The sweeps that the spec lists under `needs` run first.

    Args:
        spec: The path of a spec, or the spec as a dict. In a dict, `function` may be the function itself, even one
            from a notebook's cell or from `__main__`.
        overrides: Changes to the spec, as a list of "KEY=VALUE" or a dict of dotted keys.
        address: The address of a Ray cluster. It is ignored if this process is connected to Ray already. By default
            it is $RAY_ADDRESS, and without that a local cluster is started.
        progress: Whether to show the progress on the console.
        refresh: Whether to run stale trials again: those whose code, data or variables have changed since they ran.
            Otherwise they stay stale, and are ranked after the others.
        accept_changes: Vouch that those changes cannot matter, so that the stale trials count as fresh.

    Raises:
        SpecError: The spec is invalid.
        SweepError: The sweep could not go on, for example because its workers did not start, or because a sweep that
            it needs ended without a winner.
        KeyboardInterrupt: Ctrl-C was pressed. The trials are paused first, and the same call resumes them.
        SystemExit: Another signal, such as SIGTERM, paused the sweep.
    """
    outcome = run_to_end(
        spec, overrides, address=address, progress=progress, refresh=refresh, accept_changes=accept_changes
    )
    return Results(outcome)


def results(spec: Source, overrides: Overrides = ()) -> Results:
    """Return the results that a sweep has stored so far. The sweep may still be running.

    `spec` and `overrides` are as for `plan`, but `spec` may also be the sweep's folder or s3:// address.
    """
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
    """Fit scaling laws to the trials of a sweep, or to a table with one training run in each row.

    `size`, `tokens`, `score` and `tuned` are names: of a sweep's keys or metrics, or of a table's columns.

    Args:
        source: A sweep, given as for `results`, or the path of a table such as a CSV file.
        overrides: For a sweep, changes to its spec. For a table, conditions that choose its rows, as in ["corpus=c4"].
        size: What holds the model's size. By default it is `size`, or a sweep's count of parameters.
        tokens: What holds the number of training tokens. By default it is `tokens`, or a built-in recipe's count.
        score: What holds the loss. By default it is a sweep's first objective, or a table's `loss`.
        tuned: The hyperparameters whose best value gets a law of its own. By default a table has none, and a sweep
            has the numeric axes for which it tried several values at most combinations of size and tokens.
        at: A model size and a number of tokens, for which to predict the loss and the tuned hyperparameters.
        compute: A budget in FLOPs, for which to predict the best size and number of tokens.

    Raises:
        SpecError: The runs cannot support a law or the prediction, for example because they have too few sizes.
    """
    from orchestrator.analysis.scaling import from_sweep, from_table
    from orchestrator.analysis.scaling.fit import Fit
    from orchestrator.data import tables

    if isinstance(tuned, str):
        tuned = [tuned]
    is_table = not isinstance(source, Mapping) and tables.suffix(str(source)) in from_table.SUFFIXES
    if is_table:
        runs = from_table.read(str(source), size, tokens, score, tuned or (), from_table.conditions(overrides))
    else:
        runs = from_sweep.read(lookup.read_outcome(source, overrides), size, tokens, score, tuned)
    laws = Fit(runs, at, compute)
    laws.to_json()  # the laws are fitted on first use, and a refusal should be raised by this call
    return laws
