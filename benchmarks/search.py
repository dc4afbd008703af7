"""Replays recorded learning curves through the planner that a sweep uses, and through Optuna's strategies.

    python benchmarks/search.py TABLE.json.gz [--json]
    python benchmarks/search.py TABLE.json.gz --learn-from [shuffled:]OTHER.json.gz
    python benchmarks/search.py TABLE.json.gz --cells OTHER.json.gz...
    python benchmarks/search.py generated:late --trials 20

The cost is the number of curve points evaluated until one reaches the best value of the top 1% of rows.
The regret is taken after 5, 10 and 20 whole runs of compute.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import curves
from benchmarks.replay import MAX_RUNS, REGRET_MARKS, Replay, ReplayOver, Table, read
from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report, Run, Start, StateChange
from orchestrator.search.planner import Planner
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec.loading import load

__all__ = ["Replay", "ReplayOver", "Table", "measure", "read"]
PEERS = ("random", "random+asha", "tpe", "tpe+median", "tpe+asha", "tpe+hyperband")
SOURCE_RUNS = 20  # the compute of a sweep that is learned from, in whole runs
SOURCE_SEED_OFFSET = 10_000  # so that such a sweep has a seed that no measured search has


def main(params, trial):
    """Do nothing. The spec needs a function, and the replay stands in for it."""


def _key(column):
    """Return the spec's key for one of a table's params."""
    return "params." + "".join(letter if letter.isalnum() else "_" for letter in column)


def _spec(replays, keys):
    """Return a spec that searches each replay's table, with these keys. Several tables are the cells of one grid."""
    spaces = [{_key(column): axis for column, axis in replay.table.space.items()} for replay in replays]
    if len(spaces) == 1:
        space = spaces[0]
    else:
        variants = {f"t{index}": {"params.table_name": f"t{index}", **axes} for index, axes in enumerate(spaces)}
        space = {"table": {"grid": variants}}
    return load(
        {
            "name": "replay",
            "recipe": "function",
            "function": f"{__file__}:main",
            "objective": {"minimize": "loss"},
            "space": space,
            **keys,
        }
    )


def run_auto(replays, seed, trials=None, earlier=()):
    """Search the replays with `scheduler: auto`. By default there are as many trials as the smallest table has rows."""
    fewest_rows = min(len(replay.table.curves) for replay in replays)
    search = {"trials": trials or fewest_rows, "seed": seed, "share_cells": True}
    return run_spec(replays, {"scheduler": "auto", "search": search}, earlier)


def run_spec(replays, keys, earlier=()):
    """Search the replays under a spec with these keys, and return the results in the form that `learn_from` takes.

    Each trial acts as a user's function with a `save`, so the scheduler learns neither a curve's length nor the
    table's rows. A cell whose replay is over gets no more compute.
    """
    spec = _spec(replays, keys)
    history = History()
    history.apply(
        Run(
            spec={},
            objective=[],
            seeds=[],
            total=0,
            uid="",
            time=0,
            members=[],
            host="",
            job=None,
            git=None,
            versions={},
        )
    )
    planner = Planner(spec, history, history.apply, earlier=earlier)
    replay_by_cell = {planned.cell: replay for planned, replay in zip(spec.cells, replays, strict=True)}
    row_by_trial = {}
    while planner.scopes:
        attempt = planner.next()
        if not attempt:
            break
        replay = replay_by_cell[attempt.spec.cell]
        try:
            if attempt.id not in row_by_trial:
                point = {column: attempt.spec.params[_key(column)] for column in replay.table.space}
                row_by_trial[attempt.id] = replay.take_nearest_row(point)
            history.apply(_run_attempt(planner, attempt, replay, row_by_trial[attempt.id]))
            planner.settle(attempt.trial)
        except ReplayOver:
            planner.scopes.remove(planner.cells[attempt.spec.cell].scope)
    records = list(history.trials.values())
    return EarlierSweep(name="source", recipe="function", records=records, objective=spec.settings.objective[0])


def _run_attempt(planner, attempt, replay, row):
    """Report a row's curve until it ends or the planner stops it, and return the state change that ends the attempt."""
    history = planner.history
    history.apply(
        Start(
            id=attempt.id,
            time=0,
            reports=attempt.reports,
            resumed=bool(attempt.source),
            change=None,
            slot=0,
            device=None,
            precision=None,
        )
    )
    for step in range(attempt.reports + 1, len(replay.table.curves[row]) + 1):
        loss = replay.evaluate(row, step)
        report = Report(
            id=attempt.id, step=step, progress=step, metrics={"loss": loss}, time=0, saves=replay.table.can_pause
        )
        if not math.isfinite(loss):
            history.apply(report)
            return StateChange(id=attempt.id, state="diverged")
        action = planner.judge(attempt.trial, report)
        history.apply(report)
        if action is Action.PAUSE:
            history.apply(Checkpoint(name=str(step), step=step, reports=step, resumable=True, id=attempt.id))
            return StateChange(id=attempt.id, state="paused", reason="scheduler")
        if action is Action.STOP:
            return StateChange(id=attempt.id, state="pruned", verdict=prune_verdict(planner.settings))
    return StateChange(id=attempt.id, state="completed")


def run_peer(strategy, replay, seed, trials=None):
    """Search the replay with one of PEERS, which names an Optuna sampler and perhaps a pruner."""
    import optuna
    from optuna import pruners, samplers

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler_name, _, pruner_name = strategy.partition("+")
    sampler_classes = {"random": samplers.RandomSampler, "tpe": samplers.TPESampler}
    pruner_by_name = {
        "": pruners.NopPruner(),
        "median": pruners.MedianPruner(),
        "asha": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
        "hyperband": pruners.HyperbandPruner(1, max(map(len, replay.table.curves)), 3),
    }
    study = optuna.create_study(
        study_name=f"replay-{seed}",  # Hyperband's brackets depend on it
        sampler=sampler_classes[sampler_name](seed=seed),
        pruner=pruner_by_name[pruner_name],
    )
    while len(study.get_trials(deepcopy=False)) < (trials or math.inf):
        trial = study.ask()
        row = replay.take_nearest_row(_suggest_point(trial, replay.table.space))
        best_loss = _run_peer_trial(trial, replay, row)
        if best_loss is None:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, best_loss)


def _suggest_point(trial, space):
    """Ask an Optuna trial for a value on each axis of a table's space."""
    point = {}
    for key, axis in space.items():
        ((form, values),) = axis.items()
        if form == "choice":
            point[key] = trial.suggest_categorical(key, values)
        elif "int" in form:
            point[key] = trial.suggest_int(key, *values, log="log" in form)
        else:
            point[key] = trial.suggest_float(key, *values, log="log" in form)
    return point


def _run_peer_trial(trial, replay, row):
    """Report a row's curve to an Optuna trial. Return its best loss, infinity if it diverges, or None if pruned."""
    best_loss = math.inf
    for step in range(1, len(replay.table.curves[row]) + 1):
        loss = replay.evaluate(row, step)
        if not math.isfinite(loss):
            return math.inf
        best_loss = min(best_loss, loss)
        trial.report(loss, step)
        if trial.should_prune():
            return None
    return best_loss


def source_sweep(table, seed, shuffled=False):
    """Return the results of an `auto` sweep with SOURCE_RUNS of compute, for another search to learn from."""
    replay = Replay(table.shuffled(seed) if shuffled else table, min_runs=SOURCE_RUNS, max_runs=SOURCE_RUNS)
    return run_auto([replay], seed + SOURCE_SEED_OFFSET)


def replayed(table, strategy, seed, min_runs=0, trials=None, earlier=()):
    """Search the table with `auto` or one of PEERS, and return the finished replay."""
    replay = Replay(table, min_runs, max_runs=REGRET_MARKS[-1] if trials else MAX_RUNS)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ReplayOver):
        if strategy == "auto":
            run_auto([replay], seed, trials, earlier)
        else:
            run_peer(strategy, replay, seed, trials)
    return replay


def measure(table, strategy, seeds):
    """Return the cost of the strategy under each seed, and the trace of each of those searches."""
    replays = [replayed(table, strategy, seed) for seed in seeds]
    return [replay.capped_cost for replay in replays], [replay.trace for replay in replays]


def as_cells(tables, seeds):
    """Return the total cost of the tables under each seed: as the cells of one grid, and each searched alone.

    The tables take turns at being the first cell.
    """
    shared = []
    alone = []
    for seed in seeds:
        replays = [Replay(tables[(index + seed) % len(tables)]) for index in range(len(tables))]
        run_auto(replays, seed)
        shared.append(sum(replay.capped_cost for replay in replays))
        alone.append(sum(replayed(table, "auto", seed).capped_cost for table in tables))
    return {"shared": shared, "alone": alone}


def _options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help=f"a file, or generated:{{{','.join(curves.KINDS)}}}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--learn-from", metavar="TABLE", help="auto first sweeps this one. shuffled: may precede it")
    parser.add_argument("--cells", nargs="+", metavar="TABLE", help="search these too, in one grid with share_cells")
    parser.add_argument("--trials", type=int, help="of each search. By default as many as the table has rows")
    parser.add_argument("--no-regret", action="store_true", help="end at the target, which is quicker")
    return parser.parse_args()


def _replays_of(strategy, table, options):
    """Return a finished replay for each seed. With --learn-from, `auto` first sweeps that table."""
    source = read(options.learn_from) if options.learn_from and strategy == "auto" else None
    min_runs = 0 if options.no_regret else REGRET_MARKS[-1]
    replays = []
    for seed in range(options.seeds):
        earlier = [source_sweep(source, seed, options.learn_from.startswith("shuffled:"))] if source else []
        replays.append(replayed(table, strategy, seed, min_runs, options.trials, earlier))
    return replays


def _compare_strategies(options):
    """Print the median cost and the mean regrets of `auto` and of each peer, as lines or as one JSON document."""
    table = read(options.table)
    result = {"cap": table.cap, "costs": {}, "regret": {}}
    for strategy in ("auto", *options.peers):
        replays = _replays_of(strategy, table, options)
        costs = [replay.capped_cost for replay in replays]
        median_cost = statistics.median(costs)
        result["costs"][strategy] = costs
        result[strategy] = median_cost
        if strategy == "auto":
            result["traces"] = [replay.trace[: replay.points_to_target] for replay in replays]
        line = f"{strategy:14} {'never' if median_cost >= table.cap else median_cost:>6}"
        if not options.no_regret:
            regrets_by_mark = zip(*(replay.regrets() for replay in replays), strict=True)
            mean_regrets = dict(zip(REGRET_MARKS, map(statistics.fmean, regrets_by_mark), strict=True))
            result["regret"][strategy] = mean_regrets
            line += "  regret " + ", ".join(f"{regret:.4f} after {runs}" for runs, regret in mean_regrets.items())
        if not options.json:
            print(line, flush=True)
    if options.json:
        print(json.dumps(result))


def _compare_cells(options):
    """Print the median cost of searching the tables as cells that share, and each alone."""
    costs = as_cells([read(name) for name in (options.table, *options.cells)], range(options.seeds))
    medians = {name: statistics.median(values) for name, values in costs.items()}
    if options.json:
        print(json.dumps({"costs": costs, **medians}))
    else:
        print(f"shared {medians['shared']}, alone {medians['alone']}")


if __name__ == "__main__":
    options = _options()
    if options.cells:
        _compare_cells(options)
    else:
        _compare_strategies(options)
