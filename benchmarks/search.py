"""Replays recorded learning curves through the planner that a sweep uses, and through Optuna's strategies.

    python benchmarks/search.py TABLE.json.gz [--json]
    python benchmarks/search.py generated:late

A table is gzip JSON, {metric, goal, rows: [{params, curve}]}, with null where a run diverged. The cost is
the number of curve points evaluated until one reaches the best value of the top 1% of rows.
"""

import argparse
import gzip
import json
import math
import statistics
import sys
import warnings
from pathlib import Path

import numpy

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import curves
from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Report, Run, Start, StateChange
from orchestrator.core.values import is_number
from orchestrator.search.planner import Planner
from orchestrator.search.stored_trials import prune_verdict
from orchestrator.spec.loading import load

CAP = 200  # mean curve lengths
PEERS = ("random", "random+asha", "tpe", "tpe+median", "tpe+asha", "tpe+hyperband")


class Over(Exception):
    pass


class Table:
    def __init__(self, data):
        sign = 1 if data["goal"].startswith("min") else -1
        self.curves = [[math.nan if x is None else sign * x for x in row["curve"]] for row in data["rows"]]
        self.params = {name: [row["params"][name] for row in data["rows"]] for name in data["rows"][0]["params"]}
        bests = sorted(min((x for x in curve if math.isfinite(x)), default=math.inf) for curve in self.curves)
        self.target = bests[math.ceil(len(bests) / 100) - 1]
        self.cap = round(CAP * statistics.fmean(map(len, self.curves)))
        self.space, self.scales = {}, {}
        for name, values in self.params.items():
            distinct, numeric = list(dict.fromkeys(values)), all(map(is_number, values))
            log = numeric and min(values) > 0
            if numeric and len(distinct) > 10:
                self.space[name] = {"loguniform" if log else "uniform": [min(values), max(values)]}
            else:
                self.space[name] = {"choice": sorted(distinct) if numeric else distinct}
            if numeric:
                transform = numpy.log if log else numpy.asarray
                self.scales[name] = transform, transform(values), numpy.ptp(transform(values)) or 1

    def distances(self, point):
        total = numpy.zeros(len(self.curves))
        for name, value in point.items():
            if name in self.scales:
                transform, column, span = self.scales[name]
                total += ((column - transform(value)) / span) ** 2
            else:
                total += [1e6 * (other != value) for other in self.params[name]]
        return total


class Replay:
    """Hands out each row once, and counts every point that is looked at."""

    def __init__(self, table):
        self.table, self.trace, self.reached = table, [], False
        self.tried = numpy.zeros(len(table.curves), bool)

    def row(self, point):
        if self.tried.all():
            raise Over
        row = int(numpy.where(self.tried, numpy.inf, self.table.distances(point)).argmin())
        self.tried[row] = True
        return row

    def evaluate(self, row, step):
        self.trace.append(row)
        value = self.table.curves[row][step - 1]
        self.reached = value <= self.table.target
        if self.reached or len(self.trace) >= self.table.cap:
            raise Over
        return value


def main(params, trial):
    """The spec needs a function. The replay stands in for it."""


def ours(replay, seed):
    """As a user's function with a `save`: the scheduler learns neither a curve's length nor the table's rows."""
    names = {f"params.p{at}": name for at, name in enumerate(replay.table.space)}
    spec = {"name": "replay", "recipe": "function", "function": f"{__file__}:main", "objective": {"minimize": "loss"}}
    spec |= {"space": {key: replay.table.space[name] for key, name in names.items()}, "scheduler": "auto"}
    spec = load({**spec, "search": {"trials": min(len(replay.tried), 100_000), "seed": seed}})
    history, rows = History(), {}
    history.apply(Run({}, [], [], 0, "", 0, [], "", None, None, {}))
    planner = Planner(spec, history, history.apply)
    while attempt := planner.next():
        name, params = attempt.id, attempt.spec.params
        if name not in rows:
            rows[name] = replay.row({column: params[key] for key, column in names.items()})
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
                ending = StateChange(name, "pruned", verdict=prune_verdict(spec.settings))
            else:
                continue
            break
        history.apply(ending)
        planner.settle(attempt.trial)


def peer(name, replay, seed):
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
    while True:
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


def measure(table, strategy, seeds):
    costs, traces = [], []
    for seed in seeds:
        replay = Replay(table)
        try:
            with warnings.catch_warnings(action="ignore"):
                ours(replay, seed) if strategy == "auto" else peer(strategy, replay, seed)
        except Over:
            pass
        costs.append(len(replay.trace) if replay.reached else table.cap)
        traces.append(replay.trace)
    return costs, traces


def read(name):
    if name.startswith("generated:"):
        return Table(curves.generate(name.partition(":")[2]))
    with gzip.open(name) as file:
        return Table(json.load(file))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help=f"a file, or generated:{{{','.join(curves.KINDS)}}}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    table = read(options.table)
    result = {"cap": table.cap, "costs": {}}
    for strategy in ("auto", *options.peers):
        result["costs"][strategy], traces = measure(table, strategy, range(options.seeds))
        result[strategy] = statistics.median(result["costs"][strategy])
        result.setdefault("traces", traces)
        if not options.json:
            print(f"{strategy:14} {'never' if result[strategy] >= table.cap else result[strategy]}", flush=True)
    if options.json:
        print(json.dumps(result))
