"""Defines the record of a pipeline's plan, as `pipeline.json` and the trial's checkpoints hold it."""

from typing import TypedDict


class StageRecord(TypedDict):
    """One stage, with its predicted time for a micro-batch and its predicted memory."""

    rank: int
    layers: list[str]
    seconds: float
    memory_mib: float


class DeviceRecord(TypedDict):
    """One worker's device, with its time for one of the model's blocks and its usable memory."""

    name: str
    slowdown: float
    block_seconds: float
    memory_mib: float


class LayerRecord(TypedDict):
    """One kind of layer, with its time relative to that of a whole block, and its memory."""

    work: float
    memory_mib: float


class PlanRecord(TypedDict):
    """A partition, and the measurements that it was made from."""

    allocation: str
    proven_optimal: bool
    slowest_stage_seconds: float
    lower_bound_seconds: float
    predicted_step_seconds: float
    micro_batches: int
    profiles_reused: bool
    stages: list[StageRecord]
    devices: list[DeviceRecord]  # by rank
    layers: dict[str, LayerRecord]  # by kind
