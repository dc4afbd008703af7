"""The findings as HTML, for the report and for notebooks. Every piece of text is escaped here."""

from html import escape

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import Table
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings

NOTEBOOK_ROWS = 10


def tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{f' class={style}' * bool(style)}>{escape(text)}</{name}>"


def table(source: Table) -> str:
    head = "".join(tag("th", name) for name in source.header)
    body = "".join("<tr>" + "".join(tag("td", cell) for cell in row) + "</tr>" for row in source.rows)
    more = tag("p", source.more, "note") if source.more else ""
    return f"<div class=scroll><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{more}"


def answer(analysis: Analysis) -> str:
    parts = [f"<p class=headline>{tag('strong', findings.headline(analysis))}</p>"]
    parts += [tag("p", f"Warning: {text}", "warning") for text in analysis.results.warnings]
    parts += [tag("p", verdict) for verdict in (*findings.verdicts(analysis), *findings.scaling_verdicts(analysis))]
    parts += [f"<p>{escape(x.text)} with {tag('code', x.arguments)}</p>" for x in findings.advice(analysis)]
    return "".join(parts)


def notebook(results: SweepOutcome) -> str:
    analysis = Analysis(results)
    parts = [tag("h4", f"{results.name}: {findings.tally(results)}"), answer(analysis)]
    for found in (findings.ranking(results, NOTEBOOK_ROWS), *findings.tables(analysis, NOTEBOOK_ROWS)):
        parts += [tag("h5", found.title), table(found)]
    parts.append(tag("p", findings.compute(analysis)))
    # These classes keep a notebook from reading text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
