"""Gives the run of each winner a model, and takes away the models of former winners."""

from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.weights import Weights, scoring_weights
from orchestrator.tracking.models import Models, TrackedModel, model_content, weights_key
from orchestrator.tracking.tracked_sweep import TrackedSweep, run_key
from orchestrator.tracking.trial_files import as_local_folder

WINNER_MODEL = "model"  # as in runs:/RUN/model


def push_winner_models(sweep: TrackedSweep, outcome: SweepOutcome) -> None:
    """Bring the models up to date with the ranking of a sweep that has ended. The tracker says which it holds."""
    models = sweep.adapter.models()
    if models is None or not outcome.recipe.serves_model:
        return
    winners = [block.best for block in outcome.ranking.within_blocks if block.best]
    leaders = [winner.trial for winner in winners] or outcome.records
    if not leaders:
        return
    with sweep.tolerating_refusal(leaders[0], "model"):
        found = models.find()
        if found is None:
            sweep.send_news(refused="the winner's model: it takes a server of MLflow 3.")
            return
        held = [model for model in found if model.name == WINNER_MODEL]
        wanted = []
        for winner in winners:
            weights = scoring_weights(outcome, winner.trial, winner.report) if winner.report else None
            if weights and run_key(winner.trial) in sweep.runs:
                wanted.append(_push_model(sweep, models, held, weights))
        for model in held:
            if model not in wanted:
                models.remove_unless_registered(model)


def _push_model(sweep: TrackedSweep, models: Models, held: list[TrackedModel], weights: Weights) -> TrackedModel | None:
    """Return the model of a winner's weights, which is made unless it is held. Of a run's models, the newest counts."""
    record = weights.record
    run_id = sweep.runs[run_key(record)].id
    newest = next((model for model in held if model.run_id == run_id), None)
    if newest and newest.key == weights_key(weights):
        return newest
    with as_local_folder(sweep.store, weights.folder, sweep.send_news) as folder:
        content = model_content(weights, folder, record.params, record.id)
        return models.add(WINNER_MODEL, run_id, content) if content else None
