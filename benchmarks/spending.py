"""Gives a plain spec only a tolerance, and compares what it spends with peers that are stopped in hindsight.

    python -m benchmarks.spending TABLE.json.gz... [--seeds 20] [--peer-cache FOLDER]

Compute is in mean whole runs of the table. The regret is the winner's loss above the mean of the table's best 1% of
rows, on the second validation set where there is one. The tolerances are the mean regrets that the best peer has after
3, 6, 12 and 20 runs. A peer's cost is the least compute at which its mean regret over the seeds is within the tolerance.
"""

import argparse
import contextlib
import json
import math
import random
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks import search
from benchmarks.replay import Replay, ReplayOver, read

OPTUNA_PEERS = ("tpe", "random+asha", "tpe+median", "tpe+asha", "tpe+hyperband")
ONE_EPOCH_SETTINGS = (25, 50, 100, 200)  # each is a peer of its own, which then finishes them in their order
ONE_EPOCH_SEEDS = 100
PEER_RUNS = (3, 6, 12, 20)
MARKS = numpy.arange(0.5, 20.01, 0.25)  # whole runs, at which a peer's regret is taken
STUDY_TRIALS = 100


class Result(NamedTuple):
    """The mean regret and the mean compute of some searches."""

    regret: float
    runs: float


def regret_of(table, lead):
    """Return the regret of a winning point."""
    return table.judged_loss(lead.row, lead.step) - table.top_loss


def result_of(replays):
    """Return the means of finished replays."""
    return Result(
        regret=statistics.fmean(regret_of(replay.table, replay.leads[-1]) for replay in replays),
        runs=statistics.fmean(replay.spent / replay.table.length for replay in replays),
    )


def run_one_epoch(replay, seed, settings):
    """Take so many rows at random to their first point, and then run them in full from the best down."""
    table = replay.table
    rows = random.Random(seed).sample(range(len(table.curves)), min(settings, len(table.curves)))
    first_losses = {row: replay.evaluate(row, 1) for row in rows}
    finite_rows = [row for row in rows if math.isfinite(first_losses[row])]
    for row in sorted(finite_rows, key=first_losses.get):
        for step in range(2, len(table.curves[row]) + 1):
            if not math.isfinite(replay.evaluate(row, step)):
                break


def replays_of(table, seeds, runs, run):
    """Return a replay for each seed, on which `run(replay, seed)` has gone to its end or has used so many runs."""
    replays = [Replay(table, min_runs=runs, max_runs=runs) for _ in range(seeds)]
    for seed, replay in enumerate(replays):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ReplayOver):
            run(replay, seed)
    return replays


def mean_regrets(replays):
    """Return the lowest mean regret that the replays have had by each of MARKS."""
    means = []
    for runs in MARKS:
        leads = [replay.lead_after(runs) or replay.leads[0] for replay in replays]
        means.append(statistics.fmean(regret_of(replays[0].table, lead) for lead in leads))
    return numpy.minimum.accumulate(means).tolist()


def measure_peers(table, seeds):
    """Return each peer's mean regrets by its name, and the result of an ordinary Optuna study."""
    regrets = {}
    for name in OPTUNA_PEERS:
        replays = replays_of(
            table, seeds, MARKS[-1], lambda replay, seed, name=name: search.run_peer(name, replay, seed)
        )
        regrets[name] = mean_regrets(replays)
    for count in ONE_EPOCH_SETTINGS:
        replays = replays_of(
            table, ONE_EPOCH_SEEDS, MARKS[-1], lambda *given, count=count: run_one_epoch(*given, count)
        )
        regrets[f"one epoch of {count}"] = mean_regrets(replays)
    study = replays_of(table, seeds, 1000, lambda replay, seed: search.run_peer("tpe", replay, seed, STUDY_TRIALS))
    return {"regrets": regrets, "study": result_of(study)}


def plain_spec(table, seeds, tolerance):
    """Return the result of a spec that sets nothing but the space, the objective and perhaps a tolerance."""

    def run(replay, seed):
        search.run_spec([replay], {"search": {"seed": seed, "tolerance": tolerance}})

    return result_of(replays_of(table, seeds, 1000, run))


def compare(name, table, peers, seeds):
    """Print a table's rows, and return our cost over the best peer's at each tolerance that is above zero."""
    best_regrets = numpy.min(list(peers["regrets"].values()), axis=0)
    ratios = []
    for tolerance in dict.fromkeys(best_regrets[numpy.searchsorted(MARKS, PEER_RUNS)].tolist()):
        if tolerance <= 0:
            continue
        peer_runs = MARKS[numpy.argmax(best_regrets <= tolerance)]
        ours = plain_spec(table, seeds, tolerance)
        ratios.append(ours.runs / peer_runs)
        verdict = "within" if ours.regret <= tolerance else "OUTSIDE"
        print(
            f"{name}, tolerance {tolerance:.3g}: regret {ours.regret:.3g} ({verdict}) for {ours.runs:.1f} runs, "
            f"the best peer {peer_runs:.1f}",
            flush=True,
        )
    ours = plain_spec(table, seeds, tolerance=None)
    study = Result(*peers["study"])
    print(
        f"{name}, no tolerance: regret {ours.regret:.3g} for {ours.runs:.1f} runs, "
        f"{STUDY_TRIALS} trials of Optuna {study.regret:.3g} for {study.runs:.1f}",
        flush=True,
    )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--peer-cache", type=Path, help="a folder that keeps the peers' results between runs")
    parser.add_argument("--no-pauses", action="store_true", help="act as code that cannot save")
    options = parser.parse_args()
    table_ratios = []
    for path in options.tables:
        name = Path(path).name.removesuffix(".json.gz")
        table = read(path)
        table.can_pause = not options.no_pauses
        cached = options.peer_cache and options.peer_cache / f"{name}-{options.seeds}.json"
        peers = json.loads(cached.read_text()) if cached and cached.exists() else measure_peers(table, options.seeds)
        if cached:
            cached.write_text(json.dumps(peers))
        ratios = compare(name, table, peers, options.seeds)
        if ratios:
            table_ratios.append(statistics.geometric_mean(ratios))
    print(f"Our compute over the best peer's, in the geometric mean: {statistics.geometric_mean(table_ratios):.2f}")


if __name__ == "__main__":
    main()
