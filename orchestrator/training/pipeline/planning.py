"""From profiles to the partition that all ranks follow, with its record and its picture."""

import json
import tempfile
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from orchestrator.training.config import TrainingConfig
from orchestrator.training.peers import Peers
from orchestrator.training.pipeline import config, planning
from orchestrator.training.pipeline.allocation import DoesNotFit, allocate
from orchestrator.training.pipeline.layers import Layer
from orchestrator.training.pipeline.partition import MIB, Partition, PartitionProblem
from orchestrator.training.pipeline.profiling import LayerProfile, Profiles
from orchestrator.trial.trial import Trial


class Partitioner:
    def __init__(
        self, run: TrainingConfig, options: config.Pipeline, layers: Sequence[Layer], profiles: Profiles, passes: int
    ) -> None:
        self.run, self.options, self.layers, self.profiles, self.passes = run, options, layers, profiles, passes
        block = sum(profiles.layers[layer.kind].seconds for layer in layers if layer.block == 0)
        self.work = {kind: x.seconds / block for kind, x in profiles.layers.items()}  # in blocks, as devices are timed
        self.sizes = {kind: self._size(x) for kind, x in profiles.layers.items()}
        self.problem = PartitionProblem(
            [self.work[layer.kind] for layer in layers],
            [self.sizes[layer.kind] for layer in layers],
            [device.seconds for device in profiles.devices],
            [device.memory for device in profiles.devices],
        )

    def _size(self, layer: LayerProfile) -> int:
        # As on the first stage, which holds the most. A layer's size then does not depend on the plan.
        in_flight = min(self.passes, len(self.profiles.devices))
        outputs = 2 * layer.output_bytes * (1 if self.run.train.activation_checkpointing else in_flight)
        weights = self.options.profile.scale(self.run.optimizer) * layer.parameter_bytes
        return int(in_flight * layer.input_bytes + outputs + weights)

    def agree(self, peers: Peers) -> Partition:
        """Rank 0 decides, because a search that runs out of time would end differently on each rank."""
        answer: Partition | str | None = None
        if peers.rank == 0:
            try:
                answer = allocate(self.problem, self.options.allocation, self.options.time_limit)
            except DoesNotFit as error:
                answer = str(error)
        answer = peers.gather(answer)[0]
        if not isinstance(answer, Partition):
            raise DoesNotFit(answer)
        return answer

    def describe(self, plan: Partition) -> dict[str, Any]:
        devices = self.profiles.devices
        return {
            "allocation": plan.allocation,
            "proven_optimal": plan.proven,
            "slowest_stage_seconds": plan.slowest,
            "lower_bound_seconds": plan.lower_bound,
            "predicted_step_seconds": plan.step_time(self.passes),
            "micro_batches": self.passes,
            "profiles_reused": self.profiles.reused,
            "stages": [
                {
                    "rank": part.device,
                    "layers": [layer.name for layer in self.layers[part.start : part.stop]],
                    "seconds": cost,
                    "memory_mib": self.problem.size(part) / MIB,
                }
                for part, cost in zip(plan.stages, plan.costs, strict=True)
            ],
            "devices": [
                {"name": x.name, "slowdown": x.slowdown, "block_seconds": x.seconds, "memory_mib": x.memory / MIB}
                for x in devices
            ],
            "layers": {kind: {"work": work, "memory_mib": self.sizes[kind] / MIB} for kind, work in self.work.items()},
        }


def publish(plan: Partition, record: dict[str, Any], trial: Trial) -> None:
    """On rank 0. Each start of a trial has files of its own, since a resume may find other devices."""
    if plan.allocation == "optimal" and not plan.proven:
        trial.warn(
            f"The pipeline's split is not proven optimal. Its slowest stage takes {plan.slowest:.3g} s, "
            f"{plan.gap:.1%} above the lower bound of {plan.lower_bound:.3g} s. More pipeline.time_limit may help."
        )
    metrics: dict[str, Any] = {name: value for name, value in record.items() if isinstance(value, int | float)}
    for rank, device in enumerate(record["devices"]):
        metrics[f"device_{rank}"] = {name: device[name] for name in ("block_seconds", "memory_mib")}
    trial.log({"pipeline": metrics})
    stem = "pipeline" if trial.context.start_count == 1 else f"pipeline-start-{trial.context.start_count}"
    with tempfile.TemporaryDirectory() as scratch:
        for suffix, text in ((".json", json.dumps(record, indent=1)), (".svg", planning.draw(record))):
            (path := Path(scratch, stem + suffix)).write_text(text, encoding="utf-8")
            trial.log_artifact(path)


LABELS, BARS, FIGURES, ROW = 190, 480, 230, 26  # in pixels
COLOURS = ("#0072b2", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#d55e00")


def _text(x: float, row: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{(row + 0.65) * ROW:.1f}">{escape(text)}</text>'


def _box(x: float, row: int, width: float, colour: str, title: str) -> str:
    place = f'x="{x:.1f}" y="{row * ROW + 3}" width="{width:.1f}" height="{ROW - 6}"'
    return f'<rect {place} fill="{colour}" stroke="white" stroke-width="0.5"><title>{escape(title)}</title></rect>'


def draw(record: dict[str, Any]) -> str:
    """From what `Partitioner.describe` gives."""
    stages, devices, layers = record["stages"], record["devices"], record["layers"]
    scale = BARS / record["slowest_stage_seconds"]
    colours = {kind: COLOURS[at % len(COLOURS)] for at, kind in enumerate(layers)}
    unproven = " (unproven)" if record["allocation"] == "optimal" and not record["proven_optimal"] else ""
    title = f"{record['allocation']}{unproven}: a step should take {record['predicted_step_seconds']:.3g} s."
    parts = [_text(10, 0, f"{title} The dashed line is the lower bound for the slowest stage.")]
    for row, stage in enumerate(stages, start=1):
        device, x = devices[stage["rank"]], float(LABELS)
        parts.append(_text(10, row, f"stage {row - 1}: device {device['name']}"))
        for name in stage["layers"]:
            kind = name if name in layers else name.rpartition(" ")[0]
            width = layers[kind]["work"] * device["block_seconds"] * scale
            parts.append(_box(x, row, width, colours[kind], name))
            x += width
        memory = f"{stage['memory_mib']:,.1f} of {device['memory_mib']:,.0f} MiB"
        parts.append(_text(LABELS + BARS + 10, row, f"{stage['seconds'] * 1000:.1f} ms, {memory}"))
    bound, row = LABELS + record["lower_bound_seconds"] * scale, len(stages) + 1
    parts.append(f'<path d="M{bound:.1f} {ROW}V{row * ROW}" stroke="black" stroke-dasharray="4"/>')
    for rank in sorted(set(range(len(devices))) - {stage["rank"] for stage in stages}):
        parts.append(_text(10, row, f"idle: device {devices[rank]['name']}"))
        row += 1
    for at, (kind, colour) in enumerate(colours.items()):
        parts += [_box(10 + 140 * at, row, 14, colour, kind), _text(30 + 140 * at, row, kind)]
    size = f'width="{LABELS + BARS + FIGURES}" height="{(row + 1) * ROW + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])
