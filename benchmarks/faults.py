"""Kills a simulated sweep, and fails its writes before and after they land, in a folder and in a bucket in memory.

The coordinator, the planner and the store are the real ones. Each sweep is held against an undisturbed one.

python benchmarks/faults.py [--faults 1000] [--seed 0]
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.api.results_object import Results
from orchestrator.core.errors import StoreDown
from orchestrator.core.trial_record import ENDED
from orchestrator.outcomes.sweep_outcome import from_history
from orchestrator.store import journal, ledger_writer
from orchestrator.store.backends.local import LocalFiles
from tests.search.test_kills import SPACE, ending, training
from tests.support.faults import Bucket, Faulty, store_on, without_threads
from tests.support.simulation import Killed, Simulation


def outcome(store):
    results = Results(from_history(store, store.history()))
    logs = results.logs().drop(columns="time").sort_values(["id", "step", "metric"])
    return ending(results), logs.values.tolist()


def strays(store):
    """Files that the ledger names and the store lacks, and the other way round."""
    trials = store.history().trials.values()
    named = {f"metrics/{x.id}/{part.name}" for x in trials for part in x.parts}
    named |= {f"trials/{x.id}/checkpoints/{name}/state" for x in trials for name in x.checkpoints}
    found = {name for name in store.files.list("sim") if name.startswith(("metrics/", "trials/"))}
    return named - found, found - named


def one_sweep(folder, draw, counts):
    spec = {"space": SPACE, "search": {"trials": 10, "seed": draw.randrange(999)}, "limits.failures": 999}
    spec["scheduler"] = draw.choice(["none", "asha", "median", "auto", "pbt"])
    Simulation(folder / "whole", training, 6, logs=True, store=(whole := store_on(Bucket()))).run(spec)
    files, ended = draw.choice([Bucket(), LocalFiles(folder / "struck")]), {}
    budget = {"kill": 12, "error": 12}

    def fault():
        if draw.random() < 0.03 and budget[kind := draw.choice(list(budget))]:
            budget[kind] -= 1
            counts[f"{kind}s"] += 1
            return kind
        return None

    def between_events(coordinator):
        if draw.random() < 0.7:
            coordinator.journal.commit()
        if budget["kill"] and draw.random() < 0.02:
            budget["kill"] -= 1
            counts["kills"] += 1
            raise Killed

    struck = Simulation(folder, training, 6, save_every=draw.choice([0, 1, 2]), check=between_events, logs=True)
    results = None
    while not results:
        struck.store = store_on(Faulty(files, fault))
        try:
            results = struck.run(spec)
        except (Killed, StoreDown):
            tails = sorted(folder.glob("struck/sim/ledger/*.jsonl"))
            for tail in tails[-1:]:  # a record that was being written
                tail.write_bytes(tail.read_bytes() + b'{"kind":"report","id'[: draw.randrange(20)])
        trials = store_on(files).history().trials
        counts["lost"] += sum(name not in trials or trials[name].state != state for name, (state, _) in ended.items())
        counts["repeated"] += sum(
            name in trials and trials[name].starts != starts for name, (_, starts) in ended.items()
        )
        ended = {name: (x.state, x.starts) for name, x in trials.items() if x.state in ENDED}
    store = store_on(files)
    missing, extra = strays(store)
    counts.update({"sweeps": 1, "different": int(outcome(store) != outcome(whole)), "lost": len(missing)})
    counts["left over"] += len(extra)


def torture(folder, faults, seed):
    counts, draw = Counter(), random.Random(seed)
    with (
        without_threads(),
        mock.patch.multiple(journal, MAX_SEGMENTS=8, MAX_TAIL_SECONDS=-1),
        mock.patch.object(ledger_writer, "HEAD_EVERY", -1),
    ):
        while counts["kills"] + counts["errors"] < faults:
            one_sweep(folder / str(counts["sweeps"]), draw, counts)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(torture(Path(scratch), options.faults, options.seed)))
