"""The micro batch that each shape of trial has been lowered to, after running out of device memory."""

from collections.abc import Iterable

from orchestrator.core.records import MicroBatch
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.search.attempt import Attempt


class MicroBatches:
    def __init__(self, stored: Iterable[TrialRecord]) -> None:
        self._sizes: dict[str, int] = {}
        for record in stored:
            # Where it failed all the same, the micro batch was probably not the cause.
            for shape, size in record.micro_batches.items() if record.state != "failed" else ():
                self._lower(shape, size)

    def _lower(self, shape: str, size: int) -> int:
        self._sizes[shape] = min(self._sizes.get(shape, size), size)
        return self._sizes[shape]

    def limit(self, attempt: Attempt, ran_on: str) -> MicroBatch | None:
        """None if it can run as its spec says."""
        if not self._sizes or (size := self._sizes.get(shape := _shape(attempt, ran_on))) is None:
            return None
        own = attempt.spec.recipe.memory_model.max_micro_batch_size(attempt.spec.config, attempt.spec.resources.workers)
        return MicroBatch(attempt.id, size, shape) if size < own or size == 1 else None

    def lower(self, attempt: Attempt, size: int) -> MicroBatch:
        return MicroBatch(attempt.id, self._lower(shape := _shape(attempt, attempt.trial.record.ran_on), size), shape)


def _shape(attempt: Attempt, ran_on: str) -> str:
    asked = attempt.spec.resources
    return digest(
        [ran_on, asked.workers, asked.devices, attempt.spec.recipe.memory_model.shape_keys(attempt.spec.config)]
    )
