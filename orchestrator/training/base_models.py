"""Keeps pretrained models in a worker, so that its later trials do not load them again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from torch import nn

from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

KEPT_BYTES = 4 * 2**30  # the most that a worker keeps of base models, beside the one in use

Model = TypeVar("Model", bound=nn.Module)


def base_model(trial: Trial, key: Hashable, load: Callable[[], Model]) -> Model:
    """Return the model that this worker keeps under `key` from an earlier trial, or else call `load` and keep that.

    Before loading, the least recently used models are dropped until the rest take at most KEPT_BYTES. With plain
    `trial.cached`, a sweep over many models would keep too many.
    """
    models: OrderedDict[Hashable, Model] = trial.cached("base models", OrderedDict)
    if key not in models:
        while _parameter_bytes(models.values()) > KEPT_BYTES:
            models.popitem(last=False)
            trial.context.worker_cache.free_dropped()
        with separate_randomness(0):
            models[key] = load()
    models.move_to_end(key)
    return models[key]


def _parameter_bytes(models: Iterable[nn.Module]) -> int:
    return sum(parameter.nbytes for model in models for parameter in model.parameters())
