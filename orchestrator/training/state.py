"""Builds the state of a training run: the model, the optimizer and all else that a checkpoint saves and restores."""

import dataclasses
from collections.abc import Sequence

import torch

from orchestrator.training import devices, durations, optimizers, prediction
from orchestrator.training.batches import Steps
from orchestrator.training.callbacks import build_callbacks
from orchestrator.training.config import TrainingConfig
from orchestrator.training.examples import Examples, Measure
from orchestrator.training.peers import Peers
from orchestrator.training.strategy_factory import strategy_class
from orchestrator.training.task import Task
from orchestrator.trial.randomness import derived_seed, seed_everything
from orchestrator.trial.trial import Trial


@dataclasses.dataclass
class Position:
    """How far training has come. The position in the data follows from the step. Checkpoints hold these fields."""

    step: int = 0
    examples: int = 0
    tokens: int = 0
    loss: float | None = None  # of the latest step
    best: dict[str, float] | None = None  # the metrics of the evaluation with the lowest loss


class TrainingState:
    """One worker's parts of a training run, as they are before the first step or after a checkpoint is loaded.

    Attributes:
        options: The keys under `train`.
        tensor_names: The names of all tensors in the whole model.
        parameter_count: The number of parameters in the whole model.
        parameters: The parameters that this worker updates, by their names in the unsplit model.
        initial_param_groups: Copies of the optimizer's groups as they were built, to tell what it has changed since.
        scaler: The loss scaler, which does nothing unless the precision is fp16.
        data: This worker's data for each step.
    """

    def __init__(self, config: TrainingConfig, task: Task, trial: Trial) -> None:
        self.config = config
        self.options = config.train
        self.task = task
        self.trial = trial
        self.device_kind = devices.of(trial.device)
        precision = config.precision(self.device_kind.name, self.device_kind.has_bf16())
        self.peers = Peers(trial, "training")
        self.callbacks = build_callbacks(self.options)

        seed_everything(trial.seed)  # loading data and code may have drawn numbers, which must not change the model
        self.model = task.build_model()
        if task.layout:
            from orchestrator.training import attention  # `gpt` has no layout, and does without transformers' models

            attention.install(self.model)
        # All this needs the whole model, which the strategy is about to divide.
        self.tensor_names = set(self.model.state_dict())
        self.parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        self.flops_per_token = task.flops_per_token(self.parameter_count)
        block_matrices = optimizers.block_matrices(self.model, task.blocks(self.model))
        if self.options.duration != durations.ZERO:
            optimizers.check_groups(self.model, config.optimizer)

        self.strategy = strategy_class(self.options.strategy)(config, task, self.model, trial, self.peers, precision)
        if task.layout and self.options.activation_checkpointing is None:  # more passes cost less than recomputing
            max_tokens = min(task.layout.max_tokens, self.strategy.max_pass_tokens)
            task.layout = dataclasses.replace(task.layout, max_tokens=max_tokens)
        seed_everything(derived_seed(trial.seed, trial.rank))  # each rank has its own dropout
        self.parameters = self.strategy.trainable_parameters()
        self.optimizer = optimizers.build_optimizer(
            self.parameters, config.optimizer, block_matrices, task.optimizer_multipliers
        )
        self.initial_param_groups = [dict(group) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(trial.device.type, enabled=precision == "fp16" and task.autocast)
        self.data = Steps(
            task,
            self.strategy.options,
            seed=trial.seed,
            rank=self.strategy.data_rank,
            workers=self.strategy.data_workers,
        )
        self.position = Position()

    @property
    def step(self) -> int:
        """The step that is being made or was made last, from 1. It is 0 before the first."""
        return self.position.step

    @property
    def epoch(self) -> int:
        """The epoch that the current step is in, from 1."""
        return max(self.step - 1, 0) // self.data.per_epoch + 1

    def predict(self, examples: Examples, measure: Measure, order: Sequence[int] | None = None) -> torch.Tensor:
        """Run the model on each example, as `EvaluationContext.predict` describes."""
        if order is None:
            order = range(len(examples))
        batch_size = self.options.eval_size(self.trial.world_size)
        return prediction.predict(self.strategy, examples, measure, order, batch_size)
