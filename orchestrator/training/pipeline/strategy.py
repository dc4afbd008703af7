"""Implements the strategy `pipeline`, in which each worker holds one slice of the model and sees the whole batch."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.training.batches import StepData
from orchestrator.training.examples import Batch, Measure, to_device
from orchestrator.training.layers import Layer, Layered, modules_of
from orchestrator.training.pipeline import planning
from orchestrator.training.pipeline.clock import Clock
from orchestrator.training.pipeline.config import Pipeline
from orchestrator.training.pipeline.profiling import Profiler, Profiles
from orchestrator.training.pipeline.schedule import Route, StageRunner
from orchestrator.training.pipeline.stage import Stage
from orchestrator.training.strategies import RecordMetric, ScaleLoss, Strategy, is_on_meta_device
from orchestrator.trial.randomness import separate_randomness

LayersByRank = dict[int, list[Layer]]  # in the order of the stages. An idle rank has no entry


class PipelineStrategy(Strategy):
    """Pipeline parallelism. Outside its own stage, a worker's copy of the model is on the meta device."""

    def _prepare_blocks(self) -> None:
        """Leave the blocks as they are. A cut may fall inside one, so `Stage` compiles and recomputes its own parts."""

    def _distribute(self) -> None:
        """Agree on a partition, keep only this worker's stage, and connect it to the other stages."""
        rank = self.trial.rank
        layered = self.task.layers(self.model)
        pipeline_options: Pipeline = self.config.pipeline  # type: ignore[attr-defined]
        # The workers do not divide a batch between them: every stage sees all of it.
        self.data_rank = 0
        self.data_workers = 1
        micro_batch_size = self.options.pass_size(self.trial.world_size)
        self.options = self.options.model_copy(update={"micro_batch_size": micro_batch_size})
        profiles = self._plan(layered, pipeline_options, micro_batch_size)

        has_own_gpus = self.device.type == "cuda" and not any(device.shared for device in profiles.devices)
        sends_directly = pipeline_options.transfer == "auto" and has_own_gpus
        self._transfer_device = self.device if sends_directly else torch.device("cpu")
        self._clock = Clock(self.device, profiles.devices[rank].slowdown)
        layers_by_rank = {stage.device: layered.layers[stage.start : stage.stop] for stage in self._partition.stages}
        self._holders = self._find_holders(layers_by_rank)
        self._keep_only(layers_by_rank.get(rank, []))
        self._runner = self._connect(layers_by_rank, profiles)
        self._tied_groups = {name: self._group_of(ranks) for name, ranks in self._holders.items() if len(ranks) > 1}

        all_parameters = super().trainable_parameters()
        self._parameters = {name: parameter for name, parameter in all_parameters.items() if not parameter.is_meta}
        if not self._parameters and self.precision == "fp16":
            # An idle worker's loss scaler keeps in step with the others only by looking at some gradient.
            self._parameters = {"idle": nn.Parameter(torch.zeros(1, device=self.device))}

    def _plan(self, layered: Layered, pipeline_options: Pipeline, micro_batch_size: int) -> Profiles:
        """Profile the layers and the devices, then choose, store and publish the partition. Return the profiles."""
        examples = min(self.options.batch_size, len(self.task.examples))
        micro_batches = math.ceil(examples / micro_batch_size)
        sample = layered.sample(math.ceil(examples / micro_batches))
        profiler = Profiler(layered, sample, pipeline_options, self.trial, self.peers, self.autocast, self.task.loss)
        profiles = profiler.profile(self.precision)
        partitioner = planning.Partitioner(self.config, pipeline_options, layered.layers, profiles, micro_batches)
        self._partition = partitioner.agree_on_partition(self.peers)
        self._plan_record = partitioner.describe(self._partition)
        if self.trial.rank == 0:
            planning.publish(self._partition, self._plan_record, self.trial)
        return profiles

    def _find_holders(self, layers_by_rank: LayersByRank) -> dict[str, list[int]]:
        """Return the ranks that hold each of the model's tensors, by its name and in the order of the stages.

        Only a tied weight can have several holders. Raise TrialError if a tensor belongs to no layer.
        """
        tensor_ids_by_rank = {
            rank: {id(tensor) for tensor in modules_of(layers).state_dict(keep_vars=True).values()}
            for rank, layers in layers_by_rank.items()
        }
        holders: dict[str, list[int]] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            holders[name] = [rank for rank, tensor_ids in tensor_ids_by_rank.items() if id(tensor) in tensor_ids]
            if not holders[name]:
                raise TrialError(f"train.strategy: pipeline has no layer for the model's {name}. Use zero3 or ddp.")
        return holders

    def _keep_only(self, layers: Sequence[Layer]) -> None:
        """Put these layers on the device, and the rest of the model on the meta device."""
        stage_modules = modules_of(layers)
        for module in set(self.model.modules()) - set(stage_modules.modules()):
            module.to_empty(device="meta", recurse=False)
        if is_on_meta_device(stage_modules):
            stage_modules.to_empty(device=self.device)
            self.task.initialize(self.model)
        else:
            stage_modules.to(self.device)

    def _group_of(self, ranks: Sequence[int]) -> dist.ProcessGroup | None:
        """Return a process group of these ranks, for the transfer device. Every rank calls this, member or not."""
        if self.trial.world_size == 1:
            return None
        members = sorted(ranks)
        backend = "gloo" if self._transfer_device.type == "cpu" else None
        return self.trial.cached(("stages", backend, *members), lambda: dist.new_group(members, backend=backend))

    def _connect(self, layers_by_rank: LayersByRank, profiles: Profiles) -> StageRunner | None:
        """Return the runner of this worker's stage, or None if the worker is idle."""
        ranks = list(layers_by_rank)
        group = self._group_of(ranks)
        if self.trial.rank not in ranks:
            return None
        stage_index = ranks.index(self.trial.rank)
        stage_outputs = [profiles.layers[layers[-1].kind].outputs for layers in layers_by_rank.values()]
        route = Route(
            ranks=ranks,
            stage_index=stage_index,
            group=group,
            transfer_device=self._transfer_device,
            inputs=stage_outputs[stage_index - 1] if stage_index > 0 else (),
            outputs=stage_outputs[stage_index] if stage_index < len(ranks) - 1 else (),
        )
        stage = Stage(layers_by_rank[self.trial.rank], self.options, self.device, self.autocast)
        return StageRunner(stage, route, self._clock)

    def accumulate_gradients(self, data: StepData, loss_terms: int, scale_loss: ScaleLoss) -> torch.Tensor:
        """Run a step's micro-batches through the pipeline. Return the mean loss on the last stage, and 0 elsewhere."""
        self._step_started = self._clock.now()
        total_loss = torch.zeros((), device=self.device)
        scale_loss(total_loss)  # a loss scaler starts at its first use, and the earlier stages never see a loss

        def scaled_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
            with self.autocast():
                loss = self.task.loss(logits, batch) / loss_terms
            total_loss.add_(loss.detach())
            return scale_loss(loss)

        if self._runner:
            with separate_randomness():
                batches = [to_device(batch, self.device) for batch in data.batches]
                self._runner.train(batches, scaled_loss, dropout_key=(self.trial.seed, data.step))
        self._sum_tied_gradients()
        if self.precision == "fp16":
            self._share_overflow()
        return total_loss

    def _sum_tied_gradients(self) -> None:
        """Give each copy of a weight that several stages hold the sum of all its copies' gradients."""
        for name, group in self._tied_groups.items():
            if name in self._parameters:
                gradient = self._parameters[name].grad.to(self._transfer_device)
                dist.all_reduce(gradient, group=group)
                self._parameters[name].grad = gradient.to(self.device)

    def _share_overflow(self) -> None:
        """Make a gradient infinite on every stage if any stage has overflowed, so that all skip the update."""
        first_parameter = next(iter(self._parameters.values()))
        if first_parameter.grad is None:
            first_parameter.grad = torch.zeros_like(first_parameter)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        has_overflowed = not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()
        (overflowed_stages,) = self.peers.total(int(has_overflowed))
        if overflowed_stages:
            first_parameter.grad.fill_(math.inf)

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return self._parameters

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> torch.Tensor:
        """Clip this stage's gradients by the norm of the whole model's, and return that norm.

        The stages exchange one norm for each tensor. A tied tensor then counts once, and the rounding is the same
        under any split.
        """
        zero = torch.zeros((), device=self.device)
        tensor_norms: list[torch.Tensor] = []
        for name, holders in self._holders.items():
            gradient = self._parameters[name].grad if name in self._parameters else None
            is_first_holder = holders[0] == self.trial.rank
            tensor_norms.append(gradient.norm() if gradient is not None and is_first_holder else zero)
        norms = torch.stack(tensor_norms).cpu()
        if self.peers.group is not None:
            dist.all_reduce(norms, group=self.peers.group)
        norm = norms.norm().to(self.device)
        if max_norm and parameters:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    @contextlib.contextmanager
    def around_update(self, record: RecordMetric) -> Iterator[None]:
        """Time the update, and then record how long this stage has spent on each part of the step."""
        with self._clock.timing("update", slowed=False):
            yield
        seconds = self._clock.take()
        if not self._runner:
            return
        stage_index = self._runner.route.stage_index
        for name in ("forward", "backward", "update"):
            record(f"pipeline/stage_{stage_index}/{name}_seconds", seconds[name], "max")
        if stage_index == 0:  # where a step both begins and ends
            record("pipeline/step_seconds", self._clock.now() - self._step_started, "max")

    def measure(self, batch: Batch, measure: Measure) -> torch.Tensor:
        """Return the measure of a batch on the last stage, and rows without columns on all other workers."""
        batch = to_device(batch, self.device)
        logits = self._runner.infer(batch) if self._runner else None
        if logits is None:
            return torch.empty(len(batch["input_ids"]), 0)
        return measure(logits, batch)

    def gather_measured(self, rows: torch.Tensor) -> list[torch.Tensor]:
        last_stage_rank = self._partition.stages[-1].device
        return [self.peers.gather(rows)[last_stage_rank]]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in super().tensors().items() if not tensor.is_meta}

    def gather_weights(self) -> dict[str, torch.Tensor]:
        """Return the whole weights on the CPU to rank 0. Each tensor that it lacks is sent by its first holder."""
        rank = self.trial.rank
        weights: dict[str, torch.Tensor] = {}
        for name, tensor in super().tensors().items():
            holders = self._holders[name]
            if 0 in holders:
                if rank == 0:
                    weights[name] = tensor.cpu()
            elif rank == 0:
                weights[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
                dist.recv(weights[name], holders[0], self.peers.group)
            elif rank == holders[0]:
                dist.send(tensor.cpu().contiguous(), 0, self.peers.group)
        return weights

    def describe(self) -> dict[str, object]:
        return {**super().describe(), "plan": self._plan_record}
