"""From profiles to the plan that all ranks follow, and its record."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.training.config import TrainingConfig
from orchestrator.training.peers import Peers
from orchestrator.training.pipeline import config, picture
from orchestrator.training.pipeline.allocation import DoesNotFit, allocate
from orchestrator.training.pipeline.layers import Layer
from orchestrator.training.pipeline.problem import MIB, Plan, Problem
from orchestrator.training.pipeline.profiling import LayerProfile, Profiles
from orchestrator.trial import Trial


class Planner:
    def __init__(
        self, run: TrainingConfig, options: config.Pipeline, layers: Sequence[Layer], profiles: Profiles, passes: int
    ) -> None:
        self.run, self.options, self.layers, self.profiles, self.passes = run, options, layers, profiles, passes
        block = sum(profiles.layers[layer.kind].seconds for layer in layers if layer.block == 0)
        self.work = {kind: x.seconds / block for kind, x in profiles.layers.items()}  # in blocks, as devices are timed
        self.sizes = {kind: self._size(x) for kind, x in profiles.layers.items()}
        self.problem = Problem(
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

    def agree(self, peers: Peers) -> Plan:
        """Rank 0 decides, because a search that runs out of time would end differently on each rank."""
        answer: Plan | str | None = None
        if peers.rank == 0:
            try:
                answer = allocate(self.problem, self.options.allocation, self.options.time_limit)
            except DoesNotFit as error:
                answer = str(error)
        answer = peers.gather(answer)[0]
        if not isinstance(answer, Plan):
            raise DoesNotFit(answer)
        return answer

    def describe(self, plan: Plan) -> dict[str, Any]:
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


def publish(plan: Plan, record: dict[str, Any], trial: Trial) -> None:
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
    stem = "pipeline" if trial.assignment.start == 1 else f"pipeline-start-{trial.assignment.start}"
    with tempfile.TemporaryDirectory() as scratch:
        for suffix, text in ((".json", json.dumps(record, indent=1)), (".svg", picture.draw(record))):
            (path := Path(scratch, stem + suffix)).write_text(text, encoding="utf-8")
            trial.log_artifact(path)
