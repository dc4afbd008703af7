"""Each worker holds one slice of the model and sees the whole batch. The rest of its copy is on the meta device."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.training.batches import StepData, to_device
from orchestrator.training.pipeline import config, planning
from orchestrator.training.pipeline.layers import Layer, modules_of
from orchestrator.training.pipeline.profiling import Profiler, Profiles
from orchestrator.training.pipeline.schedule import Flow, Route
from orchestrator.training.pipeline.stage import Clock, Stage
from orchestrator.training.strategies import Strategy
from orchestrator.training.task import Batch, Measure
from orchestrator.trial.randomness import separate_randomness


class Pipelined(Strategy):
    def prepare_blocks(self) -> None:
        """A cut may fall inside a block, so `Stage` compiles and recomputes its own parts."""

    def distribute(self) -> None:
        layered, trial = self.task.layers(self.model), self.trial
        options: config.Pipeline = self.config.pipeline  # type: ignore[attr-defined]
        self.data_rank, self.data_size = 0, 1
        size = self.options.pass_size(trial.world_size)
        self.options = self.options.model_copy(update={"micro_batch_size": size})
        batch = min(self.options.batch_size, len(self.task.examples))
        passes = math.ceil(batch / size)
        sample = layered.sample(math.ceil(batch / passes))
        profiler = Profiler(layered, sample, options, trial, self.peers, self.autocast, self.task.loss)
        profiles = profiler.profile(self.precision)
        planner = planning.Partitioner(self.config, options, layered.layers, profiles, passes)
        self.plan = planner.agree(self.peers)
        self.record = planner.describe(self.plan)
        if trial.rank == 0:
            planning.publish(self.plan, self.record, trial)
        direct = options.transfer == "auto" and not any(device.shared for device in profiles.devices)
        self.wire = self.device if direct and self.device.type == "cuda" else torch.device("cpu")
        self.clock = Clock(self.device, profiles.devices[trial.rank].slowdown)
        slices = {part.device: layered.layers[part.start : part.stop] for part in self.plan.stages}
        self.holders = self._holders(slices)
        self._keep_only(slices.get(trial.rank, []))
        self.flow = self._connect(slices, profiles)
        self.ties = {name: self._group(ranks) for name, ranks in self.holders.items() if len(ranks) > 1}
        self.own = {name: x for name, x in super().trainable().items() if not x.is_meta}
        if not self.own and self.precision == "fp16":  # a loss scaler keeps in step only by looking at gradients
            self.own = {"idle": nn.Parameter(torch.zeros(1, device=self.device))}

    def _holders(self, slices: dict[int, list[Layer]]) -> dict[str, list[int]]:
        """The ranks that hold each tensor. The first answers for it."""
        held = {rank: set(map(id, modules_of(x).state_dict(keep_vars=True).values())) for rank, x in slices.items()}
        tensors = self.model.state_dict(keep_vars=True)
        holders = {name: [rank for rank in held if id(tensor) in held[rank]] for name, tensor in tensors.items()}
        if lost := [name for name, ranks in holders.items() if not ranks]:
            raise TrialError(f"train.strategy: pipeline has no layer for the model's {lost[0]}. Use zero3 or ddp.")
        return holders

    def _keep_only(self, layers: Sequence[Layer]) -> None:
        own = modules_of(layers)
        for module in set(self.model.modules()) - set(own.modules()):
            module.to_empty(device="meta", recurse=False)
        if any(parameter.is_meta for parameter in own.parameters()):
            own.to_empty(device=self.device)
            self.task.initialize(self.model)
        else:
            own.to(self.device)

    def _group(self, ranks: Sequence[int]) -> Any:
        """Every rank calls this, member or not."""
        if self.trial.world_size == 1:
            return None
        members, backend = sorted(ranks), "gloo" if self.wire.type == "cpu" else None
        return self.trial.cached(("stages", backend, *members), lambda: dist.new_group(members, backend=backend))

    def _connect(self, slices: dict[int, list[Layer]], profiles: Profiles) -> Flow | None:
        """None on an idle worker."""
        ranks = list(slices)
        group = self._group(ranks)
        if self.trial.rank not in ranks:
            return None
        index = ranks.index(self.trial.rank)
        cuts = [(), *(profiles.layers[slices[rank][-1].kind].outputs for rank in ranks[:-1]), ()]
        stage = Stage(slices[self.trial.rank], self.options, self.device, self.autocast)
        return Flow(stage, Route(ranks, index, group, self.wire, cuts[index], cuts[index + 1]), self.clock)

    def accumulate(self, data: StepData, count: int, scale: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        self._started = self.clock.now()
        total = torch.zeros((), device=self.device)
        scale(total)  # a loss scaler starts at its first use, and earlier stages see no loss

        def loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
            with self.autocast():
                part = self.task.loss(logits, batch) / count
            total.add_(part.detach())
            return scale(part)

        if self.flow:
            with separate_randomness():
                self.flow.train([to_device(x, self.device) for x in data.batches], loss, (self.trial.seed, data.step))
        for name, group in self.ties.items():
            if name in self.own:
                dist.all_reduce(summed := self.own[name].grad.to(self.wire), group=group)
                self.own[name].grad = summed.to(self.device)
        if self.precision == "fp16":
            self._share_overflow()
        return total

    def _share_overflow(self) -> None:
        """If one stage's gradients overflowed, every stage's scaler must skip the update."""
        first = next(iter(self.own.values()))
        if first.grad is None:
            first.grad = torch.zeros_like(first)
        peak = torch.nn.utils.get_total_norm([x.grad for x in self.own.values() if x.grad is not None], math.inf)
        if self.peers.total(int(not peak.isfinite()))[0]:
            first.grad.fill_(math.inf)

    def trainable(self) -> dict[str, nn.Parameter]:
        return self.own

    def clip(self, parameters: list[nn.Parameter], limit: float) -> torch.Tensor:
        # A place for each tensor, so that a tied one counts once and the rounding is the same under any split.
        gradients = {name: x.grad for name, x in self.own.items() if x.grad is not None}
        zero = torch.zeros((), device=self.device)
        counted = (gradients.get(name) if ranks[0] == self.trial.rank else None for name, ranks in self.holders.items())
        norms = torch.stack([zero if gradient is None else gradient.norm() for gradient in counted]).cpu()
        if self.peers.group is not None:
            dist.all_reduce(norms, group=self.peers.group)
        norm = norms.norm().to(self.device)
        if limit and parameters:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm

    @contextlib.contextmanager
    def updating(self, record: Callable[[str, float, str], None]) -> Iterator[None]:
        with self.clock.timing("update", slowed=False):
            yield
        seconds = self.clock.take()
        if self.flow:
            for name in ("forward", "backward", "update"):
                record(f"pipeline/stage_{self.flow.route.index}/{name}_seconds", seconds[name], "max")
            if self.flow.route.index == 0:  # where a step both begins and ends
                record("pipeline/step_seconds", self.clock.now() - self._started, "max")

    def measure(self, batch: Batch, measure: Measure) -> torch.Tensor:
        batch = to_device(batch, self.device)
        logits = self.flow.infer(batch) if self.flow else None
        return torch.empty(len(batch["input_ids"]), 0) if logits is None else measure(logits, batch)

    def measured(self, rows: torch.Tensor) -> list[torch.Tensor]:
        return [self.peers.gather(rows)[self.plan.stages[-1].device]]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in super().tensors().items() if not tensor.is_meta}

    def whole_weights(self) -> dict[str, torch.Tensor]:
        rank, weights = self.trial.rank, {}
        for name, tensor in super().tensors().items():
            holders = self.holders[name]
            if rank == 0 and 0 in holders:
                weights[name] = tensor.cpu()
            elif rank == 0:
                weights[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
                dist.recv(weights[name], holders[0], self.peers.group)
            elif rank == holders[0] and 0 not in holders:
                dist.send(tensor.cpu().contiguous(), 0, self.peers.group)
        return weights

    def notes(self) -> dict[str, Any]:
        return {**super().notes(), "plan": self.record}
