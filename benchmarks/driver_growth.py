"""Measures how the driver's CPU time grows with the number of trials, and exits with 1 if it grows too fast.

    python benchmarks/driver_growth.py [CASE...] [--trials 100 1000 10000] [--profile]

The real coordinator, planner, retention and ledger run a whole sweep. Pretend workers answer at once, so no Ray is
needed. The time is the CPU time of this process, which other work on the machine changes little.
"""

import argparse
import cProfile
import itertools
import pstats
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.simulation import Simulation

ALLOWED_GROWTH = 1.5  # of the time per trial, for ten times the trials
SLOTS = 4
WARM_UP_TRIALS = 20  # a first sweep of this size pays for the imports
REPEATS = 5
SECONDS_TO_REPEAT = 10  # a sweep is repeated only until it has taken so long in all
SPACE = {"params.x": {"uniform": [0, 1]}, "params.y": {"uniform": [0, 1]}}
RANDOM = {"search.sampler": "random", "scheduler": "none"}
AMPLE_BUDGET = {"limits.device_hours": 1e9}

# Each case has its number of reports in a whole run, and its keys.
CASES = {
    "pbt": (6, {"scheduler": "pbt"}),
    "auto": (27, {"scheduler": "auto"}),
    "pbt-budget": (6, {"scheduler": "pbt", **AMPLE_BUDGET}),
    "auto-budget": (27, {"scheduler": "auto", **AMPLE_BUDGET}),
    "keep-3": (6, {**RANDOM, "checkpoints.keep": 3}),
    "keep-5000": (6, {**RANDOM, "checkpoints.keep": 5000}),
    "keep-all": (6, {**RANDOM, "checkpoints.keep": "all"}),
    "pbt-keep-all": (6, {"scheduler": "pbt", "checkpoints.keep": "all"}),
    "auto-keep-all": (27, {"scheduler": "auto", "checkpoints.keep": "all"}),
}


def curve(params, step, state):
    """Return a loss that depends on all the values that the weights were trained under. Early ranks mislead a bit."""
    state["skill"] = state.get("skill", 0) + params["x"] * (1.3 - params["x"])
    return 2 / (1 + state["skill"]) + params["x"] / step + (params["y"] - 0.3) ** 2


def ask_for_demand(coordinator):
    """Ask what could start, as the driver does from time to time in order to size its pool."""
    list(itertools.islice(coordinator.planner.demand(), SLOTS))


def run_sweep(case, trials, folder):
    """Run one sweep of a case to its end."""
    steps, keys = CASES[case]
    simulation = Simulation(folder, curve, steps=steps, check=ask_for_demand)
    simulation.run({"space": SPACE, "search.trials": trials, **keys}, slots=SLOTS)


def cpu_seconds(case, trials):
    """Return the CPU time of a whole sweep. Of several, the least counts, since noise only adds to it."""
    times = []
    while len(times) < REPEATS and sum(times) < SECONDS_TO_REPEAT:
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            run_sweep(case, trials, folder)
            times.append(time.process_time() - started)
    return min(times)


def measure(case, sizes):
    """Print a case's time at each size, with its ratio to the size before. Return whether all ratios are allowed."""
    is_met = True
    previous_trials = 0
    previous_seconds = 0.0
    for trials in sizes:
        seconds = cpu_seconds(case, trials)
        line = f"{case:14} {trials:>6,} trials {seconds:8.2f} s {1000 * seconds / trials:7.1f} ms each"
        if previous_trials:
            ratio = seconds / previous_seconds
            allowed = ALLOWED_GROWTH * trials / previous_trials
            line += f"  {ratio:.1f} times, of {allowed:.0f} allowed"
            if ratio > allowed:
                line += "  MISSED"
                is_met = False
        print(line, flush=True)
        previous_trials = trials
        previous_seconds = seconds
    return is_met


def profile(case, trials):
    """Print the functions in which a sweep spends the most time."""
    with tempfile.TemporaryDirectory() as folder, cProfile.Profile() as profiler:
        run_sweep(case, trials, folder)
    pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(50)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}. By default all")
    parser.add_argument("--trials", nargs="+", type=int, default=[100, 1000, 10_000])
    parser.add_argument("--profile", action="store_true", help="profile the largest size, and measure nothing")
    arguments = parser.parse_args()
    unknown = [case for case in arguments.cases if case not in CASES]
    if unknown:
        parser.error(f"There is no case {unknown[0]}.")

    verdicts = []
    for case in arguments.cases or CASES:
        cpu_seconds(case, WARM_UP_TRIALS)
        if arguments.profile:
            profile(case, max(arguments.trials))
        else:
            verdicts.append(measure(case, arguments.trials))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
