"""Formats a configuration's scores, and the values that gave them. Tables and sentences share these."""

from collections.abc import Collection

from orchestrator.analysis.sweep_analysis import losses_of
from orchestrator.core.formatting import format_params
from orchestrator.core.scoring import intervals
from orchestrator.core.scoring.configuration import ScoredConfiguration, score_configuration
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.stored_axes import dimensions
from orchestrator.core.values import format_value
from orchestrator.outcomes.sweep_outcome import Score, SweepOutcome
from orchestrator.outcomes.tied_axes import keys_set_by

TIED = "(tied)"  # is shown in place of the value of an axis whose values all gave identical curves
MAX_STAGES_SHOWN = 4


def format_gap(gap: float) -> str:
    """Return a difference between scores to three digits."""
    return f"{gap + 0.0:.3g}"  # adding zero turns -0.0 into 0.0


def score_cells(outcome: SweepOutcome, configuration: ScoredConfiguration) -> list[str]:
    """Return a configuration's score for each objective as text for a table, with a dash where it has none.

    With several seeds, the text is the mean ± half the width of its 95% interval.
    """
    losses = losses_of(configuration)
    cells = []
    for index, objective in enumerate(outcome.objectives):
        text = format_value(objective.to_score(losses[index])) if losses else "-"
        if len(configuration.samples) > 1:
            interval = intervals.interval([sample[index] for sample in configuration.samples], outcome.replicates.folds)
            text += f" ± {format_gap(interval.half_width)}"
        cells.append(text)
    return cells


def configuration_scores(outcome: SweepOutcome, configuration: ScoredConfiguration) -> str:
    """Return a configuration's scores on one line, such as `loss = 0.5 ± 0.02, latency = 3 ± 0.1`."""
    cells = score_cells(outcome, configuration)
    return ", ".join(f"{metric} = {cell}" for metric, cell in zip(outcome.metrics, cells, strict=True))


def trial_scores(outcome: SweepOutcome, scored: ScoredTrial) -> str:
    """Return one trial's scores on one line, such as `loss = 0.5`, or an empty text if it has none."""
    return ", ".join(f"{metric} = {format_value(score)}" for metric, score in outcome.scores(scored).items())


def best_score(outcome: SweepOutcome) -> Score | None:
    """Return the score by which the winner won, which is its mean over the seeds if there are any."""
    configuration = _winning_configuration(outcome)
    return outcome.score(losses_of(configuration)) if configuration else None


def best_score_text(outcome: SweepOutcome) -> str:
    """Return the winning configuration's scores on one line, or a dash if there is no winner."""
    configuration = _winning_configuration(outcome)
    return configuration_scores(outcome, configuration) if configuration else "-"


def _winning_configuration(outcome: SweepOutcome) -> ScoredConfiguration | None:
    """Return the winner with its replicates, or None if there is no winner."""
    winner = outcome.ranking.best
    if not winner:
        return None
    for configuration in outcome.ranking.groups:
        if winner in configuration.members:
            return configuration
    return score_configuration([winner], replicate_count=1)


def settings_text(outcome: SweepOutcome, scored: ScoredTrial, keys: Collection[str] | None = None) -> str:
    """Return the values that gave a trial's score, for these keys, or for all if `keys` is None.

    No value of a tied axis is named.

    If PBT changed the values, the text lists each set of them with the step from which it applied.
    """
    scoring_step = scored.report.step if scored.report else 0
    stages = outcome.stages(scored.trial, scoring_step)
    tied_keys = keys_set_by(outcome.tied_axes, list(dimensions(outcome.spec.get("space", {}))))
    texts = []
    for stage in stages:
        params = {key: value for key, value in stage["params"].items() if keys is None or key in keys}
        texts.append(format_params({key: TIED if key in tied_keys else value for key, value in params.items()}))
    if len(stages) == 1:
        return texts[0]
    history = [f"{text} from step {stage['from_step']}" for text, stage in zip(texts, stages, strict=True)]
    if len(history) > MAX_STAGES_SHOWN:
        history = [history[0], "…", *history[-2:]]
    return "values that changed in mid-run: " + "; ".join(history)
