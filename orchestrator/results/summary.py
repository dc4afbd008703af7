"""The ranking and the plan, for people."""

from collections import Counter

from orchestrator.history import STATES
from orchestrator.results.plan import Plan
from orchestrator.results.text import table, values
from orchestrator.results.view import Results
from orchestrator.spec.space import walk
from orchestrator.values import show

PLAN_ROWS = 10


def ranking(results: Results, rows: int = 20) -> str:
    keys = list(dict.fromkeys(key for trial in results.trials[:rows] for key in trial["params"]))
    metrics = [objective.metric for objective in results.objectives]
    lines = [
        [
            str(place),
            trial["id"],
            trial["state"],
            *(show(trial["metrics"][metric]) if trial["score"] is not None else "-" for metric in metrics),
            show(trial["step"]) if trial["step"] is not None else "-",
            *(show(trial["params"][key], 40) if key in trial["params"] else "-" for key in keys),
        ]
        for place, trial in enumerate(results.trials[:rows], start=1)
    ]
    counts = Counter(trial["state"] for trial in results.trials)
    tally = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state]) or "no trials"
    return f"{results.name}: {tally}\n\n" + table(["#", "trial", "state", *metrics, "step", *keys], lines)


def winner(results: Results) -> str:
    best = next((trial for trial in results.trials if trial["id"] == results.best), None)
    if best is None:
        return "No trial has a score."
    scores = ", ".join(f"{x.metric} = {show(best['metrics'][x.metric])}" for x in results.objectives)
    weights = best["checkpoint"] or "none are kept"
    return f"Best: {best['id']} with {scores}  {values(best['params'])}".rstrip() + f"\nWeights: {weights}"


def plan(planned: Plan) -> str:
    spec, settings = planned.spec, planned.spec.settings
    goals = " and ".join(f"{'minimize' if x.minimize else 'maximize'} {x.metric}" for x in settings.objective)
    cells = (
        f" in {len(spec.cells):,} cell{'s' * (len(spec.cells) > 1)}, by {settings.search.sampler}"
        if spec.searched
        else ""
    )
    parts = [
        f"{planned.name}: {planned.total:,} trial{'s' * (planned.total > 1)} of {settings.recipe}{cells}, to {goals}\n"
        f"{planned.done:,} done and {planned.total - planned.done:,} to run, in {planned.store.address}"
    ]
    if planned.memory:
        count, size, _ = planned.memory
        parts[0] += (
            f"\nThe largest model has {count:,} parameters, and needs about {size / 2**30:,.2f} GiB on each worker"
        )
    axes = [[path + key, str(axis)] for path, key, axis in walk(spec.document.space)]
    if axes := axes + [["seeds", show(spec.seeds)]] * bool(spec.seeds):
        parts.append(table(["axis", "values"], axes))
    first = planned.listed[:PLAN_ROWS]
    keys = list(dict.fromkeys(key for trial in first for key in trial.params))
    rows = [[x.id, planned.state(x), *(show(x.params.get(key, "-"), 40) for key in keys)] for x in first]
    more = f"\n… and {planned.total - len(first):,} more" if planned.total > len(first) else ""
    parts.append(table(["trial", "state", *keys], rows) + more)
    return "\n\n".join(parts)
