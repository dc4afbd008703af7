"""The ranking and the plan, for people."""

from orchestrator.core.values import show
from orchestrator.results import findings
from orchestrator.results.analysis import Analysis
from orchestrator.results.plan import Plan
from orchestrator.results.text import printable, table, values
from orchestrator.results.view import Results
from orchestrator.spec.space import walk

PLAN_ROWS = 10


def ranking(results: Results, rows: int = 20) -> str:
    return f"{printable(results.name)}: {findings.tally(results)}\n\n{_text(findings.ranking(results, rows))}"


def _text(found: findings.Table) -> str:
    return f"{table(found.header, found.rows)}\n{found.more}".rstrip()


def full(results: Results, rows: int = 20) -> str:
    """The answer comes last, where a terminal leaves it in view."""
    parts = [ranking(results, rows)]
    analysis = Analysis(results)
    parts += [f"{found.title}\n{_text(found)}" for found in findings.tables(analysis, rows)]
    parts += [printable(findings.compute(analysis))] if results.records else []
    parts.append("\n".join([winner(results), *map(printable, findings.verdicts(analysis))]))
    parts += [f"{printable(x.text)} with\n  {printable(x.arguments)}" for x in findings.advice(analysis)]
    return "\n\n".join(parts)


def winner(results: Results) -> str:
    if results.ranking.best is None:
        return "No trial has a score."
    best = results.row(results.ranking.best)
    scores = ", ".join(f"{x.metric} = {show(best['metrics'][x.metric])}" for x in results.objectives)
    weights = best["checkpoint"] or "none are kept"
    headline = printable(f"Best: {best['id']} with {scores}  {values(best['params'])}".rstrip())
    return f"{headline}\nWeights: {printable(weights)}"


def plan(planned: Plan) -> str:
    spec, settings = planned.spec, planned.spec.settings
    goals = " and ".join(f"{'minimize' if x.minimize else 'maximize'} {x.metric}" for x in settings.objective)
    sampler = getattr(settings.search.sampler, "path", settings.search.sampler)
    cells = f" in {findings.count(len(spec.cells), 'cell')}, by {sampler}" if spec.searched else ""
    parts = [
        f"{planned.name}: {findings.count(planned.total, 'trial')} of {settings.recipe}{cells}, to {goals}\n"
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
