"""Measures the prior of `chat` for LoRA's learning rate on recorded runs: `python -m benchmarks.prior RATES.csv`.

The table has the columns model, rank, lr and loss, for runs with an alpha of 32. A rate that it lacks has diverged.
The prior is fitted to every other model in the order of their names, and measured on the rest. Each search is one of
the real planner, with `optimizer.lr: {search: recommended}`. Its regret is its best loss over the best recorded one.
"""

import argparse
import csv
import math
import statistics
import tempfile
from pathlib import Path

import numpy

from orchestrator.core.history import History
from orchestrator.core.records import Report, Run, Start, StateChange
from orchestrator.recipes.chat import priors
from orchestrator.recipes.pretrained_size import rough_parameters
from orchestrator.search.planner import Planner
from orchestrator.spec.loading import load

ALPHA = 32
RATES = (4e-5, 1e-4, 3e-4, 1e-3, 3e-3)
RUN_MARKS = (1, 3, 5, 8)
DIVERGED_REGRET = 0.15  # for a search in which every run has diverged so far. It is that of the worst recorded run
PRIOR_ERRORS = {"as shipped": 1, "10 times too high": 10, "10 times too low": 0.1}


def read(path):
    """Return the mean loss at each rate, by the model and the rank."""
    runs = {}
    with open(path, encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_rate = runs.setdefault((row["model"], int(row["rank"])), {})
            by_rate.setdefault(float(row["lr"]), []).append(float(row["loss"]))
    return {cell: {rate: statistics.fmean(by_rate[rate]) for rate in sorted(by_rate)} for cell, by_rate in runs.items()}


def best_rate(losses):
    """Return the lowest point of a parabola through the best rate and its neighbours, or the best rate at an edge."""
    rates = list(losses)
    best = rates.index(min(losses, key=losses.get))
    if best in (0, len(rates) - 1):
        return rates[best]
    around = rates[best - 1 : best + 2]
    square, linear, _ = numpy.polyfit(numpy.log(around), [losses[rate] for rate in around], 2)
    return math.exp(-linear / (2 * square))


def fit(cells):
    """Return the best rate at the prior's reference size and rank, and its exponents over the size and the rank."""
    rows = []
    for model, rank in cells:
        size = rough_parameters(model, by_word={}, otherwise=math.nan)
        rows.append([1, math.log(size / priors.REFERENCE_PARAMETERS), math.log(rank / priors.REFERENCE_RANK)])
    log_rates = [math.log(best_rate(losses)) for losses in cells.values()]
    log_rate, size_exponent, rank_exponent = numpy.linalg.lstsq(rows, log_rates)[0]
    return math.exp(log_rate), size_exponent, rank_exponent


def nearest_loss(losses, rate):
    """Return the loss of the nearest rate on the table's grid, which is NaN if that run diverged."""
    nearest = min(RATES, key=lambda other: abs(math.log(other / rate)))
    return losses.get(nearest, math.nan)


def interpolated_loss(losses, rate):
    """Return the loss on straight lines between the recorded rates. The lowest line goes on below them.

    Those lines lie above the true curve, so this is the harsher reading. Above the recorded rates the nearest counts.
    """
    if rate > max(losses):
        return nearest_loss(losses, rate) if rate < 2 * RATES[-1] else math.nan
    log_rates = numpy.log(list(losses))
    values = list(losses.values())
    if rate < min(losses):
        slope = (values[1] - values[0]) / (log_rates[1] - log_rates[0])
        return float(values[0] + slope * (math.log(rate) - log_rates[0]))
    return float(numpy.interp(math.log(rate), log_rates, values))


def search(spec, loss_at):
    """Return the loss of each run that the planner asks for, in order. Each run is whole, and reports once."""
    history = History()
    unknown = {"uid": "", "time": 0, "host": "", "job": None, "git": None, "versions": {}}
    history.apply(Run(spec={}, objective=[], seeds=[], total=0, members=[], **unknown))
    planner = Planner(spec, history, history.apply)
    losses = []
    while attempt := planner.next():
        where = {"slot": 0, "device": None, "precision": None}
        history.apply(Start(id=attempt.id, time=0, reports=0, resumed=False, change=None, **where))
        loss = loss_at(attempt.spec.params["optimizer.lr"])
        report = Report(id=attempt.id, step=1, progress=1.0, metrics={"eval/loss": loss}, time=0, saves=True)
        if math.isfinite(loss):
            planner.judge(attempt.trial, report)
        history.apply(report)
        history.apply(StateChange(id=attempt.id, state="completed" if math.isfinite(loss) else "diverged"))
        planner.settle(attempt.trial)
        losses.append(loss)
    return losses


def spec_for(model, rank, data, steering):
    """Return the plain spec that tunes the rate for one model and rank."""
    keys = {"name": "prior", "recipe": "chat", "model.name": model, "data.train": data}
    keys |= {"lora": {"r": rank, "alpha": ALPHA}, "objective": {"minimize": "eval/loss"}}
    return load(keys | steering | {"space": {"optimizer.lr": {"search": "recommended"}}})


def regret(tried, recorded):
    """Return by what share the best of the tried losses lies above the best recorded one."""
    best = min(recorded.values())
    return min((loss / best - 1 for loss in tried if math.isfinite(loss)), default=DIVERGED_REGRET)


def measure(cells, data, reading, prior_error, steering):
    """Return the mean regret after each of RUN_MARKS and at the search's end, and the mean number of runs.

    A prior that is too high by some factor is played by a table whose rates are too low by it.
    """
    regrets = []
    run_counts = []
    for (model, rank), recorded in cells.items():
        spec = spec_for(model, rank, data, steering)
        tried = search(spec, lambda rate, recorded=recorded: reading(recorded, rate * prior_error))
        regrets.append([regret(tried[:runs], recorded) for runs in (*RUN_MARKS, len(tried))])
        run_counts.append(len(tried))
    return numpy.mean(regrets, axis=0), statistics.fmean(run_counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--tolerance", default="0.5%", help="the searches' search.tolerance")
    options = parser.parse_args()
    cells = read(options.table)
    models = sorted({model for model, _ in cells})
    kept_out = models[1::2]
    rate, size_exponent, rank_exponent = fit({cell: cells[cell] for cell in cells if cell[0] not in kept_out})
    print(f"Fitted: a rate of {rate:.2g}, and exponents of {size_exponent:.2f} (size) and {rank_exponent:.2f} (rank).")
    print(f"Kept out: {', '.join(kept_out)}\n")

    measured = {cell: cells[cell] for cell in cells if cell[0] in kept_out}
    header = ["Prior", "Losses", *(f"After {runs}" for runs in RUN_MARKS), "At its end", "Runs"]
    print(f"| {' | '.join(header)} |", "|---" * len(header) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.csv")
        data.write_text("instruction,output\nSay yes.,Yes.\nSay no.,No.\n")
        for name, prior_error in PRIOR_ERRORS.items():
            for reading_name, reading in (("nearest", nearest_loss), ("interpolated", interpolated_loss)):
                steering = {"search.tolerance": options.tolerance}
                regrets, runs = measure(measured, str(data), reading, prior_error, steering)
                row = [name, reading_name, *(f"{value:.2%}" for value in regrets), f"{runs:.1f}"]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
