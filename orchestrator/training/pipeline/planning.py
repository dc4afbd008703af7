"""Turns profiles into the partition that all ranks follow, and publishes its record and its picture."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from orchestrator.training.config import TrainingConfig
from orchestrator.training.layers import Layer
from orchestrator.training.peers import Peers
from orchestrator.training.pipeline.allocation import DoesNotFit, allocate
from orchestrator.training.pipeline.config import Pipeline
from orchestrator.training.pipeline.drawing import draw
from orchestrator.training.pipeline.partition import MIB, Partition, PartitionProblem
from orchestrator.training.pipeline.plan_record import DeviceRecord, LayerRecord, PlanRecord, StageRecord
from orchestrator.training.pipeline.profiling import LayerProfile, Profiles
from orchestrator.trial.trial import Trial


class Partitioner:
    """States a profiled model as a PartitionProblem, has that solved, and describes the result."""

    def __init__(
        self, config: TrainingConfig, options: Pipeline, layers: Sequence[Layer], profiles: Profiles, micro_batches: int
    ) -> None:
        self._config = config
        self._options = options
        self._layers = layers
        self._profiles = profiles
        self._micro_batches = micro_batches
        # Work is counted in blocks, because each device was timed on one block.
        block_seconds = sum(profiles.layers[layer.kind].seconds for layer in layers if layer.block == 0)
        self._work_by_kind = {kind: profile.seconds / block_seconds for kind, profile in profiles.layers.items()}
        self._bytes_by_kind = {kind: self._layer_bytes(profile) for kind, profile in profiles.layers.items()}
        self._problem = PartitionProblem(
            work=[self._work_by_kind[layer.kind] for layer in layers],
            sizes=[self._bytes_by_kind[layer.kind] for layer in layers],
            seconds_per_work=[device.block_seconds for device in profiles.devices],
            memory_limits=[device.memory for device in profiles.devices],
        )

    def _layer_bytes(self, layer: LayerProfile) -> int:
        """Estimate a layer's memory: its inputs, its outputs, and its weights with their gradients and optimizer state.

        The layer is assumed to be on the first stage, which holds the most micro-batches at once. Its size then does
        not depend on the stage that it ends up in.
        """
        in_flight = min(self._micro_batches, len(self._profiles.devices))
        batches_with_outputs = 1 if self._config.train.activation_checkpointing else in_flight
        output_bytes = 2 * layer.output_bytes * batches_with_outputs
        weight_bytes = self._options.profile.bytes_per_parameter_byte(self._config.optimizer) * layer.parameter_bytes
        return int(in_flight * layer.input_bytes + output_bytes + weight_bytes)

    def agree_on_partition(self, peers: Peers) -> Partition:
        """Return the same partition on every rank, or raise DoesNotFit on every rank.

        Rank 0 decides, because a search that runs out of time would end differently on each rank.
        """
        partition_or_error: Partition | str = ""
        if peers.rank == 0:
            try:
                partition_or_error = allocate(self._problem, self._options.allocation, self._options.time_limit)
            except DoesNotFit as error:
                partition_or_error = str(error)
        partition_or_error = peers.gather(partition_or_error)[0]
        if isinstance(partition_or_error, str):
            raise DoesNotFit(partition_or_error)
        return partition_or_error

    def describe(self, partition: Partition) -> PlanRecord:
        """Return a partition and the measurements behind it as plain data."""
        stages = [
            StageRecord(
                rank=stage.device,
                layers=[layer.name for layer in self._layers[stage.start : stage.stop]],
                seconds=cost,
                memory_mib=self._problem.size(stage) / MIB,
            )
            for stage, cost in zip(partition.stages, partition.costs, strict=True)
        ]
        devices = [
            DeviceRecord(
                name=device.name,
                slowdown=device.slowdown,
                block_seconds=device.block_seconds,
                memory_mib=device.memory / MIB,
            )
            for device in self._profiles.devices
        ]
        layers = {
            kind: LayerRecord(work=work, memory_mib=self._bytes_by_kind[kind] / MIB)
            for kind, work in self._work_by_kind.items()
        }
        return PlanRecord(
            allocation=partition.allocation,
            proven_optimal=partition.proven,
            slowest_stage_seconds=partition.slowest,
            lower_bound_seconds=partition.lower_bound,
            predicted_step_seconds=partition.step_time(self._micro_batches),
            micro_batches=self._micro_batches,
            profiles_reused=self._profiles.reused,
            stages=stages,
            devices=devices,
            layers=layers,
        )


def publish(partition: Partition, record: PlanRecord, trial: Trial) -> None:
    """Log a plan's numbers as metrics, and its record and its picture as artifacts. Only rank 0 calls this."""
    if partition.allocation == "optimal" and not partition.proven:
        trial.warn(
            f"The pipeline's split is not proven optimal. Its slowest stage takes {partition.slowest:.3g} s, "
            f"{partition.gap:.1%} above the lower bound of {partition.lower_bound:.3g} s. "
            "More pipeline.time_limit may help."
        )
    metrics: dict[str, object] = {name: value for name, value in record.items() if isinstance(value, int | float)}
    for rank, device in enumerate(record["devices"]):
        metrics[f"device_{rank}"] = {"block_seconds": device["block_seconds"], "memory_mib": device["memory_mib"]}
    trial.log({"pipeline": metrics})

    # Each start of a trial has files of its own, since a resumed trial may find other devices.
    start_count = trial.context.start_count
    stem = "pipeline" if start_count == 1 else f"pipeline-start-{start_count}"
    artifacts = {f"{stem}.json": json.dumps(record, indent=1), f"{stem}.svg": draw(record)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in artifacts.items():
            path = Path(scratch, name)
            path.write_text(text, encoding="utf-8")
            trial.log_artifact(path)
