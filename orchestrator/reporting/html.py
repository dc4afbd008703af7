"""Writes a sweep's findings as HTML, for the report and for notebooks. Every piece of text is escaped here."""

from collections.abc import Sequence
from html import escape

from orchestrator.analysis.size_effects import SizeEffects, size_effects
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import Table
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.reporting import findings, headline, proxy_text, tables

NOTEBOOK_ROWS = 10


def tag(name: str, text: str, css_class: str = "") -> str:
    """Return an element that holds the escaped text."""
    attributes = f" class={css_class}" if css_class else ""
    return f"<{name}{attributes}>{escape(text)}</{name}>"


def note(text: str) -> str:
    """Return a paragraph in small print."""
    return tag("p", text, css_class="note")


def table(source: Table) -> str:
    """Return a table without its title, followed by a note if rows were left out."""
    head = _table_row("th", source.header)
    body = "".join(_table_row("td", row) for row in source.rows)
    more = note(source.more) if source.more else ""
    return f"<div class=scroll><table><thead>{head}</thead><tbody>{body}</tbody></table></div>{more}"


def _table_row(cell_tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(tag(cell_tag, cell) for cell in cells) + "</tr>"


def answer(analysis: Analysis, effects: Sequence[SizeEffects]) -> str:
    """Return the paragraphs that answer the sweep: the headline, the verdicts, the warnings and the advice.

    `effects` holds those of each block, or of the whole sweep if it has no blocks.
    """
    paragraphs = []
    if analysis.outcome.blocks:
        paragraphs += _headline(headline.over_blocks(analysis), css_class="headline")
    for block, block_effects in zip(analysis.within_blocks, effects, strict=True):
        paragraphs += _headline(headline.headline(block), css_class="block" if block.block_values else "headline")
        verdicts = (*findings.verdicts(block), *findings.size_verdicts(block_effects))
        paragraphs += [tag("p", verdict) for verdict in verdicts]
    paragraphs += [tag("p", sentence) for sentence in proxy_text.rung_sentences(analysis.outcome)]
    for warning in ranking_warnings(analysis.outcome):
        paragraphs.append(tag("p", f"Warning: {warning}", css_class="warning"))
    for advice in findings.advice(analysis):
        paragraphs.append(f"<p>{escape(advice.text)} with {tag('code', advice.arguments)}</p>")
    return "".join(paragraphs)


def _headline(source: headline.Headline, css_class: str) -> list[str]:
    title = f"<p class={css_class}>{tag('strong', source.title)}</p>"
    return [title, *(tag("p", sentence) for sentence in source.details)]


def description(outcome: SweepOutcome) -> str:
    """Return a paragraph with the spec's `description`, or nothing if it has none."""
    return tag("p", outcome.description, css_class="description") if outcome.description else ""


def notebook(outcome: SweepOutcome) -> str:
    """Return the answer and the first rows of each table, as a notebook's cell shows them."""
    analysis = Analysis(outcome)
    effects = [size_effects(block) for block in analysis.within_blocks]
    parts = [tag("h4", f"{outcome.name}: {findings.tally(outcome)}"), description(outcome), answer(analysis, effects)]
    sources = [tables.ranking(outcome, NOTEBOOK_ROWS)]
    for block, block_effects in zip(analysis.within_blocks, effects, strict=True):
        sources += tables.of_block(block, block_effects, NOTEBOOK_ROWS)
    for source in (*sources, *tables.of_whole_sweep(analysis, NOTEBOOK_ROWS)):
        parts += [tag("h5", source.title), table(source)]
    parts.append(tag("p", findings.compute_summary(outcome)))
    # These classes keep a notebook from reading text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
