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
from benchmarks.replay import CAP, MARKS, Over, Replay, Table, read
from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report, Run, Start, StateChange
from orchestrator.search.planner import Planner
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec.loading import load

__all__ = ["Over", "Replay", "Table", "measure", "read"]
PEERS = ("random", "random+asha", "tpe", "tpe+median", "tpe+asha", "tpe+hyperband")
SOURCE_RUNS = 20


def main(params, trial):
    """The spec needs a function. The replay stands in for it."""


def _key(name):
    return "params." + "".join(letter if letter.isalnum() else "_" for letter in name)


def ours(replays, seed, trials=None, earlier=()):
    """As a user's function with a `save`: the scheduler learns neither a curve's length nor the table's rows.

    Several replays are the cells of one grid. A cell whose replay is over gets no more compute.
    """
    spaces = [{_key(name): axis for name, axis in replay.table.space.items()} for replay in replays]
    space = {"table": {"grid": {f"t{at}": own for at, own in enumerate(spaces)}}} if replays[1:] else spaces[0]
    if replays[1:]:
        space["table"]["grid"] = {name: {"params.table_name": name, **x} for name, x in space["table"]["grid"].items()}
    search = {"trials": trials or min(len(x.tried) for x in replays), "seed": seed, "share_cells": True}
    spec = {"name": "replay", "recipe": "function", "function": f"{__file__}:main", "objective": {"minimize": "loss"}}
    spec = load({**spec, "space": space, "scheduler": "auto", "search": search})
    history, rows = History(), {}
    history.apply(Run({}, [], [], 0, "", 0, [], "", None, None, {}))
    planner = Planner(spec, history, history.apply, earlier=earlier)
    by_cell = dict(zip((planned.cell for planned in spec.cells), replays, strict=True))
    while planner.scopes and (attempt := planner.next()):
        try:
            _run(planner, attempt, by_cell[attempt.spec.cell], rows)
        except Over:
            planner.scopes.remove(planner.cells[attempt.spec.cell].scope)
    return EarlierSweep("source", "function", list(history.trials.values()), spec.settings.objective[0])


def _run(planner, attempt, replay, rows):
    name, history = attempt.id, planner.history
    if name not in rows:
        rows[name] = replay.row({column: attempt.spec.params[_key(column)] for column in replay.table.space})
    history.apply(Start(name, 0, attempt.reports, bool(attempt.source), None, 0, None, None))
    ending = StateChange(name, "completed")
    for step in range(attempt.reports + 1, len(replay.table.curves[rows[name]]) + 1):
        value = replay.evaluate(rows[name], step)
        report = Report(name, step, step, {"loss": value}, 0, saves=True)
        verdict = planner.judge(attempt.trial, report) if math.isfinite(value) else None
        history.apply(report)
        if verdict is None:
            ending = StateChange(name, "diverged")
        elif verdict is Action.PAUSE:
            history.apply(Checkpoint(str(step), step, step, True, name))
            ending = StateChange(name, "paused", "scheduler")
        elif verdict is Action.STOP:
            ending = StateChange(name, "pruned", verdict=prune_verdict(planner.settings))
        else:
            continue
        break
    history.apply(ending)
    planner.settle(attempt.trial)


def peer(name, replay, seed, trials=None):
    import optuna
    from optuna import pruners, samplers

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, _, pruner = name.partition("+")
    study = optuna.create_study(
        study_name=f"replay-{seed}",  # Hyperband's brackets depend on it
        sampler={"random": samplers.RandomSampler, "tpe": samplers.TPESampler}[sampler](seed=seed),
        pruner={
            "": pruners.NopPruner(),
            "median": pruners.MedianPruner(),
            "asha": pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
            "hyperband": pruners.HyperbandPruner(1, max(map(len, replay.table.curves)), 3),
        }[pruner],
    )
    while len(study.get_trials(deepcopy=False)) < (trials or math.inf):
        trial, point = study.ask(), {}
        for key, axis in replay.table.space.items():
            ((form, values),) = axis.items()
            categorical = form == "choice"
            point[key] = (
                trial.suggest_categorical(key, values)
                if categorical
                else trial.suggest_float(key, *values, log="log" in form)
            )
        row, best, pruned = replay.row(point), math.inf, False
        for step in range(1, len(replay.table.curves[row]) + 1):
            if not math.isfinite(value := replay.evaluate(row, step)):
                best = math.inf
                break
            best = min(best, value)
            trial.report(value, step)
            if pruned := trial.should_prune():
                break
        study.tell(trial, state=optuna.trial.TrialState.PRUNED) if pruned else study.tell(trial, best)


def source_sweep(table, seed, shuffled=False):
    """A sweep of `auto` with the compute of 20 whole runs. Its seed is none that a measured search has."""
    replay = Replay(table.shuffled(seed) if shuffled else table, SOURCE_RUNS, SOURCE_RUNS)
    return ours([replay], seed + 10_000)


def replayed(table, strategy, seed, least=0, trials=None, earlier=()):
    replay = Replay(table, least, MARKS[-1] if trials else CAP)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Over):
        ours([replay], seed, trials, earlier) if strategy == "auto" else peer(strategy, replay, seed, trials)
    return replay


def measure(table, strategy, seeds):
    replays = [replayed(table, strategy, seed) for seed in seeds]
    return [replay.cost or table.cap for replay in replays], [replay.trace for replay in replays]


def as_cells(tables, seeds):
    """The costs of all the tables together: as the cells of one grid, each first in turn, and searched alone."""
    together, alone = [], []
    for seed in seeds:
        replays = [Replay(tables[(at + seed) % len(tables)]) for at in range(len(tables))]
        ours(replays, seed)
        together.append(sum(replay.cost or replay.table.cap for replay in replays))
        alone.append(sum(replayed(table, "auto", seed).cost or table.cap for table in tables))
    return {"shared": together, "alone": alone}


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


def _compare(table, options):
    result, seeds = {"cap": table.cap, "costs": {}, "regret": {}}, range(options.seeds)
    source, least = options.learn_from and read(options.learn_from), 0 if options.no_regret else MARKS[-1]
    for strategy in ("auto", *options.peers):
        replays = []
        for seed in seeds:
            learns = source and strategy == "auto"
            earlier = [source_sweep(source, seed, options.learn_from.startswith("shuffled:"))] if learns else []
            replays.append(replayed(table, strategy, seed, least, options.trials, earlier))
        result["costs"][strategy] = [replay.cost or table.cap for replay in replays]
        result[strategy] = statistics.median(result["costs"][strategy])
        result.setdefault("traces", [replay.trace[: replay.cost] for replay in replays])
        line = f"{strategy:14} {'never' if result[strategy] >= table.cap else result[strategy]:>6}"
        if least:
            means = map(statistics.fmean, zip(*(replay.regrets() for replay in replays), strict=True))
            result["regret"][strategy] = regret = dict(zip(MARKS, means, strict=True))
            line += "  regret " + ", ".join(f"{x:.4f} after {runs}" for runs, x in regret.items())
        if not options.json:
            print(line, flush=True)
    return result


if __name__ == "__main__":
    options = _options()
    if options.cells:
        costs = as_cells([read(name) for name in (options.table, *options.cells)], range(options.seeds))
        result = {"costs": costs} | {name: statistics.median(own) for name, own in costs.items()}
        print(json.dumps(result) if options.json else f"shared {result['shared']}, alone {result['alone']}")
    else:
        result = _compare(read(options.table), options)
        print(json.dumps(result) + "\n" if options.json else "", end="")
