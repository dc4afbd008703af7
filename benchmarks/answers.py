"""Measures how far a sweep's answer can be trusted, in seeded simulations whose truth is known.

    python -m benchmarks.answers [PART...] [--sweeps 400] [--rivals 2 10 50]

The real planner runs each sweep, and the real analysis gives its answer. Only the training is pretended: a trial's loss
is its configuration's true loss plus noise, of which a part is shared by all trials of one seed or fold. The status is
1 if a figure misses its bound by more than two standard errors of the simulation.
"""

import argparse
import itertools
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.analysis.answer import answer_of
from orchestrator.analysis.baseline import cell_results
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.history import History
from orchestrator.core.records import Report, Start, StateChange
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.search.planner import Planner
from orchestrator.spec import writing
from orchestrator.spec.loading import load
from orchestrator.store.sweeps import SweepStore

MAX_FALSE_WINS = 0.05
MIN_COVERAGE = 0.93
MAX_SHARE_OF_RUNS = 0.4
SHARED_NOISE = 0.5  # the standard deviation of a seed's or a fold's own effect, where a trial's noise has 1
FOLDS = 5
FINALISTS = 10
NEGLIGIBLE_GAP = 0.5  # a winner within so many standard deviations of the best is right

# Each has a mean of 0 and a standard deviation of 1.
NOISES: dict[str, Callable[[random.Random], float]] = {
    "normal": lambda draws: draws.gauss(0, 1),
    "skewed": lambda draws: draws.expovariate(1) - 1,  # a few runs are far worse
    "lognormal": lambda draws: (draws.lognormvariate(0, 1) - math.exp(0.5)) / math.sqrt(math.e * (math.e - 1)),
}
DESIGNS = {
    "seeds: 3": {"seeds": 3},
    "seeds: 5": {"seeds": 5},
    "top 3 of 5": {"seeds": {"count": 5, "top": 3}},
    "seeds: auto": {"seeds": "auto"},
    "folds: 5": {"folds": FOLDS},
}
BASELINE = {"baseline": {"params.x": 0}}
ALL_FINALISTS = {"seeds": {"count": 10, "top": FINALISTS}}


class World:
    """The true losses of one simulated sweep, and the noise of each of its possible trials."""

    def __init__(self, seed, rivals, spread, noise):
        self._seed = seed
        self._noise = NOISES[noise]
        draws = random.Random(f"{seed} truth")
        self.truth = [draws.gauss(0, spread) for _ in range(rivals)]

    def loss(self, x, seed, fold):
        """Return a trial's loss. The folds of one configuration are correlated as Nadeau and Bengio assume."""
        shared = SHARED_NOISE * self._draw("shared", seed, fold)
        own = self._draw(x, seed, fold)
        overlap = 0 if fold is None else self._draw(x, "all folds") / math.sqrt(FOLDS - 1)
        return self.truth[x] + shared + own + overlap

    def _draw(self, *name):
        return self._noise(random.Random(f"{self._seed} {name}"))


def train(params, trial):
    """The spec needs a function that uses its fold. `World.loss` stands in for it."""
    return trial.fold


class Sweeps:
    """Runs one spec in many worlds, without a store."""

    def __init__(self, rivals, keys):
        self._store = SweepStore(tempfile.gettempdir(), "simulated-answers")  # nothing is written there
        base = {"name": "simulated", "recipe": "function", "function": f"{__file__}:train", "tracking": False}
        self._spec = load(base | {"objective": {"minimize": "loss"}, "space": {"params.x": list(range(rivals))}} | keys)
        self._written = writing.merged(self._spec.document)

    def run(self, world):
        """Return the analysis of the sweep that the planner makes in this world."""
        spec = self._spec
        history = History()
        history.judge_by(spec.settings.objective)
        planner = Planner(spec, history, history.apply)
        planner.restore([], stale=lambda record: False)
        while attempt := planner.next():
            trial = attempt.spec
            loss = world.loss(trial.params["params.x"], trial.seed, trial.fold)
            history.apply(Start(trial.id, 0.0, 0, False, None, 0, "cpu", None, trial.recipe.revision))
            history.apply(Report(trial.id, 1, 1, {"loss": loss}, 0.0, False, None))
            history.apply(StateChange(trial.id, "completed", seconds=1.0, time=1.0))
            planner.settle(attempt.trial)
        outcome = SweepOutcome(
            store=self._store,
            history=history,
            records=list(history.trials.values()),
            objectives=spec.settings.objective,
            replicates=spec.replicates,
            spec=self._written,
        )
        outcome.stale = {}
        return Analysis(outcome)


def true_loss(world, analysis):
    """Return the true loss of the configuration that a sweep has chosen."""
    return world.truth[analysis.outcome.ranking.best.trial.params["params.x"]]


def claims_a_win(world, analysis):
    """Tell whether the answer names no tie, or some cell is said to differ from the baseline."""
    if analysis.outcome.replicates.grid.baseline:
        return any(result.difference.is_clear for result in cell_results(analysis) if result.difference)
    return not answer_of(analysis).ties


def holds_the_truth(world, analysis):
    """Tell whether the headline's interval holds the winner's true loss. A headline without one does not."""
    estimate = answer_of(analysis).estimate
    return estimate is not None and estimate.interval.low <= true_loss(world, analysis) <= estimate.interval.high


class Race(NamedTuple):
    """How `seeds: auto` has done, beside ten seeds for every finalist."""

    right: float
    right_with_ten: float
    exact: float
    exact_with_ten: float
    share_of_runs: float  # of the finalists' runs, their first ones included


def share(question, sweeps, rivals, keys, spread, noise):
    """Return the share of so many seeded sweeps for which `question(world, analysis)` holds."""
    runner = Sweeps(rivals, keys)
    worlds = [World(seed, rivals, spread, noise) for seed in range(sweeps)]
    return statistics.fmean(question(world, runner.run(world)) for world in worlds)


def race(sweeps, rivals, spread, noise):
    """Run both designs in the same worlds."""
    worlds = [World(seed, rivals, spread, noise) for seed in range(sweeps)]
    regrets = []
    runs = []
    for keys in (DESIGNS["seeds: auto"], ALL_FINALISTS):
        runner = Sweeps(rivals, keys)
        analyses = ((world, runner.run(world)) for world in worlds)
        ends = [(true_loss(world, found) - min(world.truth), len(found.outcome.records)) for world, found in analyses]
        regrets.append([regret for regret, _ in ends])
        runs.append(statistics.fmean(count for _, count in ends) - max(rivals - FINALISTS, 0))
    right = [statistics.fmean(regret <= NEGLIGIBLE_GAP for regret in design) for design in regrets]
    exact = [statistics.fmean(regret == 0 for regret in design) for design in regrets]
    return Race(*right, *exact, share_of_runs=runs[0] / runs[1])


def margin(rate, sweeps):
    """Return two standard errors of a rate that is measured in so many sweeps."""
    return 2 * math.sqrt(rate * (1 - rate) / sweeps)


def false_wins(sweeps, rivals):
    """Yield a line for each design, with whether it meets its bound."""
    designs = DESIGNS | {
        f"baseline, {name}": DESIGNS[name] | BASELINE for name in ("seeds: 3", "seeds: auto", "folds: 5")
    }
    for name, keys in designs.items():
        rates = {noise: share(claims_a_win, sweeps, rivals, keys, 0, noise) for noise in NOISES}
        figures = "  ".join(f"{noise} {rate:5.1%}" for noise, rate in rates.items())
        yield f"{name:22} {figures}", max(rates.values()) <= MAX_FALSE_WINS + margin(MAX_FALSE_WINS, sweeps)


def coverage(sweeps, rivals):
    """Yield a line for each design and each spread of the true losses, with whether it meets its bound."""
    for (name, keys), spread in itertools.product(DESIGNS.items(), (0, 2)):
        rates = {noise: share(holds_the_truth, sweeps, rivals, keys, spread, noise) for noise in NOISES}
        figures = "  ".join(f"{noise} {rate:5.1%}" for noise, rate in rates.items())
        yield (
            f"{name:12} spread {spread}  {figures}",
            min(rates.values()) >= MIN_COVERAGE - margin(MIN_COVERAGE, sweeps),
        )


def races(sweeps, rivals):
    """Yield a line for each spread of the true losses and each noise, with whether it meets its bounds."""
    for spread, noise in itertools.product((1, 2, 4), ("normal", "skewed")):
        found = race(sweeps, rivals, spread, noise)
        line = (
            f"spread {spread} {noise:7} right {found.right:.1%} against {found.right_with_ten:.1%}, the very best "
            f"{found.exact:.1%} against {found.exact_with_ten:.1%}, with {found.share_of_runs:.2f} of the runs"
        )
        is_as_right = found.right >= found.right_with_ten - margin(found.right, sweeps)
        yield line, is_as_right and found.share_of_runs <= MAX_SHARE_OF_RUNS


PARTS = {"false-wins": false_wins, "coverage": coverage, "race": races}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}. By default all")
    parser.add_argument("--sweeps", type=int, default=400)
    parser.add_argument("--rivals", nargs="+", type=int, default=[2, 10, 50])
    arguments = parser.parse_args()
    is_all_met = True
    for part, rivals in itertools.product(arguments.parts or PARTS, arguments.rivals):
        for line, is_met in PARTS[part](arguments.sweeps, rivals):
            print(f"{part:10} {rivals:3} rivals  {line}{'' if is_met else '  MISSED'}", flush=True)
            is_all_met &= is_met
    return 0 if is_all_met else 1


if __name__ == "__main__":
    sys.exit(main())
