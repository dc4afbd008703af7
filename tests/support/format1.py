"""Writes finished sweeps as the first release did."""

import random

from orchestrator.core import records
from orchestrator.core.encoding import encode
from orchestrator.spec import loading, writing
from tests.support.project import Project

METRICS = ["loss", "lr", "grad_norm", "accuracy", "tokens", "step_time", "mfu", "memory", "entropy", "kl"]


def write_sweep(folder, trials, steps, reports):
    """Two trials run at a time. Every logged value is a random double, which nothing can compress."""
    path = Project(folder).function("def main(params, trial): return 0", space={"params.x": list(range(trials))})
    spec, draw, start = loading.load(path), random.Random(0), 1_800_000_000.0
    asked = writing.merged(spec.document), [x.stored() for x in spec.settings.objective], spec.seeds, spec.total
    (ledger := folder / "runs/sweep/ledger").mkdir(parents=True)
    for place in (folder / "runs", ledger.parent):
        (place / "format.json").write_text('{"version": 1}')

    def lines():
        yield from (records.Seal(1, {}), records.Run(*asked, "0" * 32, start, [], "here", None, None, {}))
        for at in range(0, trials, 2):
            pair, began = [planned.first for planned in spec.cells[at : at + 2]], start + at * steps
            for slot, trial in enumerate(pair):
                yield from (trial.definition(), records.Start(trial.id, began, 0, False, None, slot, "cpu", None, 99))
            for step in range(1, steps + 1):
                for trial in pair:
                    now = began + step + draw.random()
                    yield records.Log(step, {name: draw.random() for name in METRICS}, now, trial.id)
                    if step % (steps // reports) == 0:
                        yield records.Report(trial.id, step, step, {"loss": draw.random() + 1 / step}, now)
            yield from (records.StateChange(x.id, "completed", seconds=steps, time=began + steps) for x in pair)
        yield records.RunEnd("finished", start + trials * steps, trials * steps, trials * steps)

    with open(ledger / "000001-00000000.jsonl", "wb") as file:
        file.writelines(map(encode, lines()))
    return ledger / "000001-00000000.jsonl"
