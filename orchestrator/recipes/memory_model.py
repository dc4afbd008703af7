"""Lets a recipe tell what a trial needs of its device."""

from typing import Generic, NamedTuple, TypeVar

from orchestrator.core.recipe_config import RecipeConfig

Config = TypeVar("Config", bound=RecipeConfig)


class MemoryEstimate(NamedTuple):
    """The size of a model, and the device memory that training it takes."""

    parameters: int
    bytes_per_worker: int


class MemoryModel(Generic[Config]):
    """Describes a trial's use of device memory.

    This base class knows nothing, so running out of memory is a failure.
    """

    def precision(self, config: Config, device: str, has_bf16: bool) -> str | None:
        """Return the precision in which the trial would train on this kind of device, if the recipe chooses one."""
        return None

    def estimate(self, config: Config, workers: int, accelerator: str, device_bytes: float) -> MemoryEstimate | None:
        """Estimate the trial's memory from the spec alone, or return None if that is not possible."""
        return None

    def max_micro_batch_size(self, config: Config, workers: int) -> int:
        """Return the most examples that a worker takes in one forward pass.

        0 means that the sweep may not use a smaller micro batch to save memory, since that would change the result.
        """
        return 0

    def shape_keys(self, config: Config) -> dict[str, object]:
        """Return the keys that decide memory, with their values. Trials that agree in them need the same memory."""
        return {}
