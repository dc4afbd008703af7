"""Builds the built-in sampler that `search.sampler` names."""

from orchestrator.search.samplers.interface import Sampler
from orchestrator.search.samplers.optuna_study import StudySampler
from orchestrator.search.samplers.sobol import SobolSampler
from orchestrator.spec.methods import SAMPLERS
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell


def named_sampler(cell: Cell, settings: Settings) -> Sampler:
    """Return the sampler for one cell. All but `sobol` are Optuna's."""
    if SAMPLERS[str(settings.search.sampler)].make is None:
        return SobolSampler(cell, settings)
    return StudySampler(cell, settings)
