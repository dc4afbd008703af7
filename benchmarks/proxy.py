"""Measures `proxy` with the real planner, on a table of runs at several sizes and lengths.

    python -m benchmarks.proxy step_law.csv [--held-out] [--seeds N]

The table has the columns size, tokens, lr, batch_size and loss. A trial reports once, with the loss of the nearest
row of its size and length, and costs size times tokens. Regret is the winner's loss over the best of the table's cell.
"""

import argparse
import csv
import itertools
import math
import random
import statistics
from collections import deque
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.core.proxy import Ladder, RungResults, verdicts_in
from orchestrator.core.records import Report, Run, Start, StateChange
from orchestrator.search.planner import Planner
from orchestrator.search.proxy.observations import observations_of
from orchestrator.search.stored_trials import Member
from orchestrator.spec import loading
from orchestrator.spec.proxy_rungs import plan_rungs

AXES = ("lr", "batch_size")
TOLERANCE = "0.3%"
MOST_VALUES_CUT = 3


class Scale(NamedTuple):
    """One cell of the table: a model's size, and the tokens that it is trained on."""

    size: int
    tokens: int


def scales(*pairs):
    """Return scales from their millions of parameters, rounded down, and their billions of tokens."""
    sizes = {214: 214663680, 268: 268304384, 429: 429260800, 536: 536872960}
    return [Scale(sizes[millions], round(billions * 1e9)) for millions, billions in pairs]


# Each ladder ends with its full size. The model's constants were chosen on TUNING, which never uses HELD_OUT's cell.
HELD_OUT = {
    "1 rung, tokens": [scales((536, 10), (536, 28.4))],
    "1 rung, size": [scales((214, 20), (536, 28.4)), scales((268, 25), (536, 28.4))],
    "1 rung, both": [scales((214, 4), (536, 28.4)), scales((268, 5), (536, 28.4))],
    "2 rungs": [
        scales((214, 4), (214, 11.4), (536, 28.4)),
        scales((214, 4), (268, 14.2), (536, 28.4)),
        scales((214, 4), (429, 8), (536, 28.4)),
        scales((214, 4), (536, 10), (536, 28.4)),
    ],
    "3 rungs": [
        scales((214, 4), (268, 5), (429, 8), (536, 28.4)),
        scales((214, 4), (214, 11.4), (214, 20), (536, 28.4)),
    ],
}
TUNING = {
    "1 rung, tokens": [scales((429, 8), (429, 22.7)), scales((536, 10), (536, 50)), scales((268, 5), (268, 25))],
    "1 rung, size": [scales((214, 20), (429, 22.7)), scales((268, 25), (429, 40))],
    "1 rung, both": [scales((214, 4), (429, 22.7)), scales((268, 5), (536, 50)), scales((214, 4), (429, 40))],
    "2 rungs": [
        scales((214, 4), (214, 11.4), (429, 22.7)),
        scales((214, 4), (268, 14.2), (536, 50)),
        scales((214, 4), (429, 8), (429, 40)),
        scales((268, 5), (268, 14.2), (268, 80)),
    ],
    "3 rungs": [
        scales((214, 4), (268, 5), (429, 8), (429, 50)),
        scales((214, 4), (214, 11.4), (214, 20), (536, 50)),
    ],
}


class Measured(NamedTuple):
    """What one search has spent, in full runs, and how far its winner is from the best, in per cent."""

    runs: float
    full_runs: int
    regret: float
    was_noticed: bool


def main(params):
    """The spec needs a function. The table stands in for it."""


def read(path):
    """Return the loss of each (lr, batch size), by scale."""
    table = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            losses = table.setdefault(Scale(int(row["size"]), int(row["tokens"])), {})
            losses[float(row["lr"]), int(row["batch_size"])] = float(row["loss"])
    return table


def misled(losses, kind, seed):
    """Return a scale's losses as they are, `shuffled` among its settings, or `mirrored` on both axes."""
    if kind == "shuffled":
        return dict(zip(losses, random.Random(seed).sample(list(losses.values()), len(losses)), strict=True))
    if kind == "mirrored":
        products = [min(values) * max(values) for values in zip(*losses, strict=True)]
        return {(products[0] / rate, products[1] / batch): loss for (rate, batch), loss in losses.items()}
    return losses


def nearest_loss(losses, params):
    wanted = [math.log(params[axis]) for axis in AXES]
    return losses[min(losses, key=lambda setting: math.dist(map(math.log, setting), wanted))]


def space_of(losses, form, seed):
    """Return axes over a scale's settings, as `choice`s or as `loguniform` ranges.

    The table's grids are centred on its optima, and a user's are not. So each axis loses a few values at one end.
    """
    generator = random.Random(seed)
    columns = []
    for column in zip(*losses, strict=True):
        values = sorted(set(column))
        cut = generator.randint(-MOST_VALUES_CUT, MOST_VALUES_CUT)
        columns.append(values[cut:] if cut >= 0 else values[:cut])
    axes = [{"choice": values} if form == "choice" else {"loguniform": [values[0], values[-1]]} for values in columns]
    return {f"params.{name}": axis for name, axis in zip(AXES, axes, strict=True)}


def search(spec, loss_of, slots=1):
    """Run a spec's planner to its end, with trials that report `loss_of(params)` once. Return the planner."""
    history = History()
    run = Run(
        spec={}, objective=[], seeds=[], total=0, uid="", time=0, members=[], host="", job=None, git=None, versions={}
    )
    history.apply(run)
    planner = Planner(spec, history, history.apply)
    running = deque()
    while True:
        for attempt in itertools.islice(iter(planner.next, None), slots - len(running)):
            start = Start(
                id=attempt.id, time=0, reports=0, resumed=False, change=None, slot=0, device=None, precision=None
            )
            history.apply(start)
            running.append(attempt)
        if not running:
            return planner
        attempt = running.popleft()
        loss = loss_of(attempt.spec.config.params)
        history.apply(Report(id=attempt.id, step=1, progress=1, metrics={"loss": loss}, time=0, saves=False))
        history.apply(StateChange(id=attempt.id, state="completed" if math.isfinite(loss) else "diverged"))
        planner.settle(attempt.trial)


def climb(spec, loss_of, slots=1):
    """Search each rung of a spec's proxy and then the full size, as a run does. Return their planners in that order."""
    plans = plan_rungs(spec)
    planners = []
    cheaper = []
    for plan in plans:
        rung_spec = loading.from_document(plan.document)
        rung_spec.ladder = Ladder(own_rung=plan.rung, cheaper=tuple(cheaper))
        planners.append(search(rung_spec, loss_of, slots))
        members = [Member(trial.record, trial.spec) for trial in planners[-1].trials.values()]
        cheaper.append(RungResults(plan.rung["cost"], observations_of(members, rung_spec.settings.objective)))
    spec.ladder = Ladder(rungs=tuple(plan.rung for plan in plans), cheaper=tuple(cheaper))
    return [*planners, search(spec, loss_of, slots)]


def measure(table, ladder, form, seed, kind="honest"):
    """Search for the best settings of a ladder's last scale, on the other scales as its proxy."""
    *rungs, full = ladder
    losses = {rung: misled(table[rung], kind, seed) for rung in rungs} | {full: table[full]}
    spec = loading.load(
        {
            "name": "proxy",
            "recipe": "function",
            "function": f"{__file__}:main",
            "objective": {"minimize": "loss"},
            "params": {**full._asdict(), **dict.fromkeys(AXES, 1)},
            "space": space_of(table[full], form, seed),
            "proxy": [{"params": rung._asdict()} for rung in rungs],
            "search": {"tolerance": TOLERANCE, "seed": seed},
        }
    )
    planners = climb(spec, lambda params: nearest_loss(losses[Scale(params["size"], params["tokens"])], params))
    work = sum(len(planner.trials) * math.prod(scale) for planner, scale in zip(planners, ladder, strict=True))
    history = planners[-1].history
    best = min(record.reports[-1].metrics["loss"] for record in history.trials.values())
    return Measured(
        runs=work / math.prod(full),
        full_runs=len(history.trials),
        regret=100 * (best / min(table[full].values()) - 1),
        was_noticed=bool(verdicts_in(itertools.chain(*history.notes.values()), spec.ladder.rungs)),
    )


def print_row(title, results):
    runs, full_runs, regret, noticed = (statistics.fmean(column) for column in zip(*results, strict=True))
    print(f"| {title} | {len(results)} | {runs:.1f} | {full_runs:.1f} | {regret:.2f}% | {noticed:.0%} |", flush=True)


def report(table, groups, seeds):
    """Print a Markdown table with a row for each kind of ladder, for misleading proxies, and for none."""

    def measure_all(ladders, kind="honest"):
        cases = itertools.product(ladders, ("loguniform", "choice"), range(seeds))
        return [measure(table, ladder, form, seed, kind) for ladder, form, seed in cases]

    print(
        "| Proxy | Searches | Compute in full runs | Of those at full size | Regret | Said not to predict |\n"
        + "|---" * 6
        + "|"
    )
    honest = []
    for title, ladders in groups.items():
        results = measure_all(ladders)
        honest += results
        print_row(title, results)
    print_row("All of those", honest)
    examples = [ladders[0] for ladders in groups.values()]
    for kind in ("shuffled", "mirrored"):
        print_row(kind.capitalize(), measure_all(examples, kind))
    full_sizes = dict.fromkeys(ladder[-1] for ladder in examples)
    cases = itertools.product(full_sizes, ("loguniform", "choice"), range(seeds * len(examples) // len(full_sizes)))
    print_row("None", [measure(table, [full], form, seed) for full, form, seed in cases])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--held-out", action="store_true", help="search the cell that no tuning has seen")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    report(read(arguments.table), HELD_OUT if arguments.held_out else TUNING, arguments.seeds)
