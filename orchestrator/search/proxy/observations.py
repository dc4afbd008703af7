"""Reads what a trial has shown, in a form that holds on every rung of a proxy."""

import math
from collections.abc import Iterable, Sequence

from orchestrator.core.proxy import Observation
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import has_finished, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import canonical_json, to_plain
from orchestrator.search.stored_trials import Member
from orchestrator.spec.space import Cell


def cell_key(cell: Cell) -> str:
    """Return a text that is the same for one grid cell on every rung and at full size."""
    return canonical_json({key: to_plain(setting.value) for key, setting in cell.fixed.items()})


def final_loss(record: TrialRecord, objectives: Sequence[Objective]) -> float | None:
    """Return the loss of a trial that ran to its end, infinity if it diverged, and otherwise None."""
    scored = score_trial(record, objectives)
    if scored.has_diverged:
        return math.inf
    return scored.losses[0] if scored.losses and has_finished(record) else None


def observations_of(members: Iterable[Member], objectives: Sequence[Objective]) -> list[Observation]:
    """Return the outcomes of those of a rung's trials that have one."""
    observations = []
    for record, trial in members:
        loss = final_loss(record, objectives)
        if loss is not None:
            values = {key: setting.value for key, setting in trial.cell.fill(trial.point).fixed.items()}
            observations.append(Observation(cell=cell_key(trial.cell), values=values, loss=loss))
    return observations
