"""Sweeps whose ledgers are written directly, so that thousands of trials need no Ray."""

import json
import math
import random
from pathlib import Path

from orchestrator import api
from orchestrator.chains import chain
from orchestrator.core.records import Checkpoint, Report, Run, RunEnd, Start, StateChange
from orchestrator.spec import writing
from orchestrator.spec.space import at_random
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore

START = 1_800_000_000.0
HOSTILE = '</script><script>window.broken=1</script><img src="x"><a href="x">{{data}}</a>'


def function_spec(folder, **keys):
    (folder / "train.py").write_text("def main(params, trial): return 0\n")
    base = {"name": "made", "recipe": "function", "function": f"{folder}/train.py:main", "tracking": False}
    return {**base, "store": str(folder / "runs"), "objective": {"minimize": "loss"}, **keys}


def planned_trials(spec):
    pick = at_random(random.Random(1))
    for planned in spec.cells:
        points = [*planned.starts, *(planned.cell.draw(pick) for _ in range(planned.nominal_size))][
            : planned.nominal_size
        ]
        if planned.cell.size() == planned.nominal_size:
            points = list(planned.cell.points())
        for place, point in enumerate(points):
            yield from (spec.trial(planned.cell, point, replicate, place) for replicate in spec.replicates.in_order)


def write(source, train, weights=None, slots=4, extra=()):
    """`train(params, seed)` gives a loss, a list of reports, or that list with a state and an error.

    Each report takes a second. `weights` are the files of every trial's last checkpoint.
    """
    spec = chain.load(source)
    store = SweepStore(spec.settings.store_location, spec.settings.name)
    journal, free = Journal(store), [START] * slots
    objectives = [objective.model_dump() for objective in spec.settings.objective]
    asked = writing.merged(spec.document), objectives, list(spec.replicates.seeds), spec.total
    comparison = spec.replicates.stored()
    journal.emit(Run(*asked, "0" * 32, START, [], "here", None, "c0ffee", {"torch": "2.13"}, comparison=comparison))
    for trial in planned_trials(spec):
        outcome = train({key.removeprefix("params."): value for key, value in trial.params.items()}, trial.seed)
        reports, state, error = outcome if isinstance(outcome, tuple) else (outcome, "completed", None)
        reports = [x if isinstance(x, dict) else {"loss": x} for x in (reports if type(reports) is list else [reports])]
        slot = free.index(min(free))
        start, free[slot] = free[slot], free[slot] + (len(reports) or 1)
        journal.emit(trial.definition())
        journal.emit(Start(trial.id, start, 0, False, None, slot, "cpu", None, trial.recipe.revision))
        for step, metrics in enumerate(reports, start=1):
            saved = "last" if weights and step == len(reports) else None
            journal.emit(Report(trial.id, step, step, metrics, start + step, bool(saved), saved))
        if weights and reports:
            journal.emit(Checkpoint("last", step, step, True, trial.id))
            for name, text in weights.items():
                store.files.write(f"{store.checkpoint(trial.id, 'last')}/{name}", text.encode())
        journal.emit(StateChange(trial.id, state, error=error, seconds=free[slot] - start, time=free[slot]))
    for record in (*extra, RunEnd("finished", max(free), slots * (max(free) - START), sum(free) - slots * START)):
        journal.emit(record)
    journal.flush()
    journal.close()
    return api.results(store.address)


def mixed(folder, count, **keys):
    """A search in which trials complete, are pruned, diverge and fail."""
    noise = random.Random(0)
    space = {"params.lr": {"loguniform": [1e-5, 1.0]}, "params.dropout": {"uniform": [0.0, 0.5]}}
    space |= {"params.note": {"choice": ["plain", HOSTILE, "=1+1"]}, "params.depth": [2, 4] if count > 3 else [2]}

    def train(params, seed):
        floor = 0.3 + (math.log10(params["lr"]) + 3) ** 2 / 5 + params["dropout"] / 4 + 0.4 / params["depth"]
        losses = [floor + 2 / step + noise.gauss(0, 0.02) for step in range(1, 10)]
        reports = [{"loss": loss, "latency": params["depth"] + 1 / (0.1 + params["dropout"])} for loss in losses]
        if params["lr"] > 0.3:
            return [reports[0], {"loss": 1e12, "latency": 1}, {"loss": math.nan}], "diverged", "loss was nan at step 3."
        if params["dropout"] > 0.45:
            return [], "failed", f"Traceback\nRuntimeError: out of memory at {noise.randint(1, 99)} GiB {HOSTILE}"
        return (reports[:3], "pruned", None) if floor > 1.1 else reports

    trials = count // len(space["params.depth"])
    return write(function_spec(folder, space=space, search={"trials": trials}, **keys), train)


def read_json(path):
    return json.loads(Path(path).read_text())
