"""Writes a sweep's results, or a fit of scaling laws, as text for a terminal."""

from collections.abc import Iterable, Iterator

from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.size_effects import size_effects
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import Table, format_params, format_table, printable
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.recipes.recipe import Recipe
from orchestrator.reporting import documents, findings, fit_text, headline, proxy_text, surplus_text, tables

DEFAULT_ROWS = 20


def full(outcome: SweepOutcome, rows: int = DEFAULT_ROWS) -> str:
    """Return all that `sweep results` prints, with at most `rows` rows in each table.

    The answer comes last, where a terminal leaves it in view.
    """
    analysis = Analysis(outcome)
    paragraphs = [ranking(outcome, rows)]
    for block in analysis.within_blocks:
        effects = size_effects(block)
        paragraphs += map(_titled_table, tables.of_block(block, effects, rows))
        paragraphs.append(_lines(findings.size_verdicts(effects)))
    paragraphs += map(_titled_table, tables.of_whole_sweep(analysis, rows))
    paragraphs.append(_lines(proxy_text.rung_sentences(outcome)))
    if outcome.records:
        paragraphs.append(printable(findings.compute_summary(outcome)))
    paragraphs.append(printable(surplus_text.sentence(outcome)))
    paragraphs.append(warning_lines(ranking_warnings(outcome)))
    paragraphs.append(answer(analysis))
    for advice in findings.advice(analysis):
        paragraphs.append(f"{printable(advice.text)} with\n  {printable(advice.arguments)}")
    return join_paragraphs(paragraphs)


def ranking(outcome: SweepOutcome, rows: int = DEFAULT_ROWS) -> str:
    """Return the sweep's name with its counts of trials, and the table of the best ones."""
    return f"{printable(outcome.name)}: {findings.tally(outcome)}\n\n{_table_text(tables.ranking(outcome, rows))}"


def answer(analysis: Analysis) -> str:
    """Return the headline with the winner's weights and the verdicts. Under `blocks`, each has a paragraph."""
    paragraphs = []
    for block in analysis.within_blocks:
        title, details = headline.headline(block)
        paragraphs.append(_lines([title, *details, *_facts_of_winner(block.outcome), *findings.verdicts(block)]))
    if analysis.outcome.blocks:
        paragraphs.append(printable(headline.over_blocks(analysis).text))
    return join_paragraphs(paragraphs)


def _facts_of_winner(outcome: SweepOutcome) -> Iterator[str]:
    """Yield the lines on the winner's values from sweeps under `needs`, on its weights and on its git commit."""
    best = outcome.ranking.best
    if best is None:
        return
    row = documents.trial_row(outcome, best)
    if outcome.history.scores_last and not outcome.objectives[0].is_at_written:
        yield "Scores are last values, as that is the result this program keeps. `objective.at` overrides that."
    if "borrowed" in row:
        yield f"From needed sweeps: {format_params(row['borrowed'])}"
    yield f"Weights: {_weights_text(best, row['checkpoint'], outcome.recipe)}"
    checkout = outcome.checkout_of(best.trial)
    if checkout:
        yield checkout.sentence


def _weights_text(best: ScoredTrial, address: str | None, recipe: Recipe) -> str:
    """Return where the winner's weights are, with their step if that is not the score's, or say that none are kept.

    `address` is that of the checkpoint which goes with the score, or None if the store has none.
    """
    if best.report and best.report.unsaved:
        return f"the program saved none at step {best.report.step}. `sweep export` gives the best that it did save"
    if not address or not best.report:
        code_can_save = best.trial.saves  # otherwise retraining would give no weights either
        if code_can_save:
            return "none are kept. `sweep export --retrain` makes them again"
        return "none are kept"
    weights_step = best.trial.weights_step(best.report, recipe.saves_unasked)
    if weights_step == best.report.step:
        return address
    step_text = "an unknown step" if weights_step is None else f"step {weights_step}"
    return f"{address} (of {step_text}, and the score is of {best.report.step})"


def fit(laws: Fit, rows: int) -> str:
    """Return all that `sweep fit` prints: a table of at most `rows` sizes and lengths, the warnings, and the laws."""
    table = fit_text.table(laws, rows)
    return join_paragraphs(
        [
            f"{printable(laws.ladder.name)}: {table.title.lower()}\n{_table_text(table)}",
            warning_lines(laws.warnings),
            _lines(fit_text.sentences(laws)),
        ]
    )


def warning_lines(warnings: Iterable[str]) -> str:
    """Return each warning on a line of its own."""
    return _lines(f"Warning: {warning}" for warning in warnings)


def join_paragraphs(paragraphs: Iterable[str]) -> str:
    """Join the paragraphs that are not empty, with a blank line between each two."""
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(printable(text) for text in texts)


def _titled_table(table: Table) -> str:
    return f"{printable(table.title)}\n{_table_text(table)}"


def _table_text(table: Table) -> str:
    return f"{format_table(table.header, table.rows)}\n{table.more}".rstrip()
