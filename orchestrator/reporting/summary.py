"""Writes a sweep's results, or a fit of scaling laws, as text for a terminal."""

from collections.abc import Iterable

from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.size_effects import size_effects
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import Table, format_count, format_params, format_table, printable
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.recipes.recipe import Recipe
from orchestrator.reporting import documents, findings, fit_text, score_text, surplus_text, tables

DEFAULT_ROWS = 20


def full(outcome: SweepOutcome, rows: int = DEFAULT_ROWS) -> str:
    """Return all that `sweep results` prints, with at most `rows` rows in each table.

    The answer comes last, where a terminal leaves it in view.
    """
    analysis = Analysis(outcome)
    effects = size_effects(analysis)
    paragraphs = [ranking(outcome, rows)]
    for table in tables.further_tables(analysis, effects, rows):
        paragraphs.append(f"{table.title}\n{_table_text(table)}")
    paragraphs.append(_lines(findings.size_verdicts(effects)))
    if outcome.records:
        paragraphs.append(printable(findings.compute_summary(outcome)))
    paragraphs.append(printable(surplus_text.sentence(outcome)))
    paragraphs.append(warning_lines(ranking_warnings(outcome)))
    verdicts = [printable(verdict) for verdict in findings.verdicts(analysis)]
    paragraphs.append("\n".join([winner(outcome), *verdicts]))
    for advice in findings.advice(analysis):
        paragraphs.append(f"{printable(advice.text)} with\n  {printable(advice.arguments)}")
    return join_paragraphs(paragraphs)


def ranking(outcome: SweepOutcome, rows: int = DEFAULT_ROWS) -> str:
    """Return the sweep's name with its counts of trials, and the table of the best ones."""
    return f"{printable(outcome.name)}: {findings.tally(outcome)}\n\n{_table_text(tables.ranking(outcome, rows))}"


def winner(outcome: SweepOutcome) -> str:
    """Return the lines on the best trial: its score and values, those from sweeps under `needs`, and its weights."""
    best = outcome.ranking.best
    if best is None:
        return findings.no_winner(outcome)
    row = documents.trial_row(outcome, best)
    name = f"{row['id']} (stale)" if row["stale"] else row["id"]
    settings = score_text.settings_text(outcome, best)
    lines = [printable(f"Best: {name} with {_explained_scores(outcome, best)}  {settings}".rstrip())]
    if outcome.history.scores_last and not outcome.objectives[0].is_at_written:
        lines.append("Scores are last values, as that is the result this program keeps. `objective.at` overrides that.")
    if "borrowed" in row:
        lines.append(f"From needed sweeps: {format_params(row['borrowed'])}")
    lines.append(f"Weights: {printable(_weights_text(best, row['checkpoint'], outcome.recipe))}")
    return "\n".join(lines)


def _explained_scores(outcome: SweepOutcome, best: ScoredTrial) -> str:
    """Return the winner's scores, with the number of reports that they smooth, and with their mean over the seeds."""
    text = score_text.trial_scores(outcome, best)
    window = outcome.objectives[0].smooth
    if window > 1:
        points = LearningCurve.of(best.trial, outcome.objectives).points
        scoring_point = next(point for point in points if point.report is best.report)
        report_count = min(window, scoring_point.position + 1)
        text += f" (the mean of {format_count(report_count, 'report')})"
    if outcome.replicates.count > 1:
        text += f" (over its seeds, {score_text.best_score_text(outcome)})"
    return text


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


def _table_text(table: Table) -> str:
    return f"{format_table(table.header, table.rows)}\n{table.more}".rstrip()
