"""Remembers the micro batch that each shape of trial has been lowered to, after running out of device memory."""

from collections.abc import Iterable

from orchestrator.core.records import MicroBatch
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.search.attempt import Attempt


class MicroBatchLimits:
    """The largest micro batch that may fit, for each memory shape: a device with the keys that decide memory."""

    def __init__(self, stored: Iterable[TrialRecord]) -> None:
        self._size_by_shape: dict[str, int] = {}
        for record in stored:
            if record.state == "failed":  # it failed all the same, so the micro batch was probably not the cause
                continue
            for shape, size in record.micro_batches.items():
                self._lower_to(shape, size)

    def limit_for(self, attempt: Attempt, ran_on: str) -> MicroBatch | None:
        """Return the record of the limit under which an attempt must run, or None if it can run as its spec says.

        `ran_on` describes the device and the precision that the attempt is about to run with.
        """
        if not self._size_by_shape:
            return None
        shape = _memory_shape(attempt, ran_on)
        size = self._size_by_shape.get(shape)
        if size is None:
            return None
        trial = attempt.spec
        size_in_spec = trial.recipe.memory_model.max_micro_batch_size(trial.config, trial.resources.workers)
        # A limit of 1 applies even if the spec says 1 too, since any limit also makes a sharded model save memory.
        if size < size_in_spec or size == 1:
            return MicroBatch(id=attempt.id, size=size, shape=shape)
        return None

    def lower(self, attempt: Attempt, size: int) -> MicroBatch:
        """Limit the attempt's shape to `size`, unless its limit is lower already. Return the record of the limit."""
        shape = _memory_shape(attempt, attempt.trial.record.ran_on)
        self._lower_to(shape, size)
        return MicroBatch(id=attempt.id, size=self._size_by_shape[shape], shape=shape)

    def _lower_to(self, shape: str, size: int) -> None:
        self._size_by_shape[shape] = min(self._size_by_shape.get(shape, size), size)


def _memory_shape(attempt: Attempt, ran_on: str) -> str:
    """Return a digest of all that decides how much device memory the attempt needs. The ledger stores it."""
    trial = attempt.spec
    shape_keys = trial.recipe.memory_model.shape_keys(trial.config)
    return digest([ran_on, trial.resources.workers, trial.resources.devices, shape_keys])
