"""Keeps pretrained models in a worker, so that its later trials do not load them again.

Each is an entry of the worker's cache, which weighs it and evicts it once trials have stopped using it. One that lies
on a device goes sooner: before any trial that does not use it needs that memory.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache

KEPT_BYTES = 4 * 2**30  # the most that a worker keeps of base models on its host, beside the one in use

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class _CacheKey:
    """The key of a base model among the other entries of the worker's cache."""

    key: Hashable


def base_model(trial: Trial, key: Hashable, load: Callable[[], Model]) -> Model:
    """Return the model that this worker keeps under `key` from an earlier trial, or else call `load` and keep that.

    First all other models on the device are dropped, and those on the host that exceed KEPT_BYTES.
    """
    cache = trial.context.worker_cache
    cache_key = _CacheKey(key)
    cache.free_device(except_for=cache_key)
    cache.drop(_surplus_keys(cache, in_use=cache_key))
    model = trial.cached(cache_key, load)
    cache.state_size(cache_key, _parameter_bytes(model))  # transformers may leave the weights mapped from their files
    if any(parameter.device.type != "cpu" for parameter in model.parameters()):
        cache.mark_on_device(cache_key)
    return model


def _surplus_keys(cache: WorkerCache, in_use: _CacheKey) -> list[Hashable]:
    """Return the keys of the least recently used models, without which the others take at most KEPT_BYTES."""
    surplus: list[Hashable] = []
    total_bytes = 0
    for key, entry in reversed(cache.entries_by_age()):
        if isinstance(key, _CacheKey) and key != in_use:
            total_bytes += _parameter_bytes(entry.value)
            if total_bytes > KEPT_BYTES:
                surplus.append(key)
    return surplus


def _parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
