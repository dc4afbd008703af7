"""Runs one `chat` trial: opens its data, builds its model, and hands both to the trainer."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.recipes.chat import artifacts, base, export, forward, generation, tuning
from orchestrator.recipes.chat.adapted_model import AdaptedModel
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.dataset import Dataset
from orchestrator.recipes.chat.evaluation import Validation
from orchestrator.recipes.chat.examples import Augmenter, Conversations, loss_weights
from orchestrator.recipes.chat.prepared import Prepared
from orchestrator.training import devices, pretrained, starting_point
from orchestrator.training.batches import Steps
from orchestrator.training.examples import Batch, by_example
from orchestrator.training.losses import IGNORED
from orchestrator.training.padding import Layout
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.task import LanguageTask
from orchestrator.training.trainer import train
from orchestrator.trial.trial import Trial

MIN_PASS_COSTS_IN_A_ROW = 10  # so that dividing a step into more passes adds at most a tenth to it
MAX_EVALUATOR_CONTEXT = 2048  # tokens in one window of `train.evaluators`


class Chat(LanguageTask):
    """The task of fine-tuning a causal language model on conversations."""

    examples: Conversations

    def __init__(self, config: Config, trial: Trial) -> None:
        self.trial = trial
        self.dataset = Dataset(config, trial)
        self.config = self.dataset.config
        self.architecture = self.dataset.architecture
        self.template = self.dataset.template
        self.fingerprint = self.dataset.fingerprint
        self._is_stock = pretrained.is_stock(self.architecture, self.config.model, forward.SEPARABLE)
        self._refuse_checkpoint_of_other_tokenizer()

        data = self.config.data
        self.examples = self.conversations(self.dataset.train, data.max_length)
        self.layout = self.examples.layout
        padding_quantile = 0.0 if self.config.train.compile else data.padding_quantile
        self.augmenter = Augmenter(self.examples, self.config.augment, padding_quantile, trial.seed)
        validation_examples = self.conversations(self.dataset.validation, data.max_length)
        self.validation = Validation(self.config, validation_examples, self.dataset.model_limit)
        self.mean_tokens = float(self.dataset.train.lengths.mean())
        self.context = min(self.dataset.model_limit or MAX_EVALUATOR_CONTEXT, MAX_EVALUATOR_CONTEXT)
        self.start_of_text = self.template.start_tokens
        self.end_of_text = self.template.tokenizer.eos_token_id
        self.autocast = self.config.autocasts
        self.dataset.report()

    def conversations(self, split: Prepared, max_length: int | None) -> Conversations:
        """Return a split's examples, with the rules by which they are packed or padded."""
        config = self.config
        device = devices.of(self.trial.device)
        can_pack = (
            self._is_stock
            and not config.augment.token_mask
            and config.model.attention in ("auto", "sdpa")
            and not getattr(self.architecture, "use_bidirectional_attention", False)  # a switch of Gemma's
        )
        widest = max(max_length or 0, int(split.lengths.max()))
        pads_to_widest = config.data.padding_quantile == 0 and not config.train.compile
        text_config = self.architecture.get_text_config()
        layout = Layout.choose(text_config, can_pack, widest, [widest] if pads_to_widest else [], config.train, device)
        if layout.packs:
            max_tokens = max(device.roomy_row_tokens, layout.pass_cost * MIN_PASS_COSTS_IN_A_ROW)
            layout = dataclasses.replace(layout, one_row=True, max_tokens=max_tokens)
        return Conversations(split, self.template, layout, device.fixed_shapes)

    @property
    def _special_tokens_digest(self) -> str:
        return digest(self.template.tokenizer.get_added_vocab())

    def _refuse_checkpoint_of_other_tokenizer(self) -> None:
        """Raise TrialError if `train.load.path` is a checkpoint in which the special tokens have other ids."""
        folder = self.config.train.load.folder()
        if not folder or not starting_point.is_checkpoint(folder):
            return
        saved_digest = starting_point.read_manifest(folder).get("task", {}).get("special_tokens")
        if saved_digest not in (None, self._special_tokens_digest):
            raise TrialError(
                f"train.load.path: {folder} was trained with other special tokens. "
                "Give model.name and data.add_marker_tokens as they were then, or load the exported weights."
            )

    def build_model(self) -> nn.Module:
        """Return the base model with its adapters or trainable parts, set up to generate and to be saved."""
        config = self.config
        start = self.dataset.start
        tokenizer = self.template.tokenizer
        model = base.build(config, start.base, self.architecture, self.trial)
        new_tokens = tuning.grow_embeddings(model, self.template)
        model.requires_grad_(False)
        self.adapter = None
        if config.lora.enabled:
            self.adapter = AdaptedModel(model, config, self.template, start.adapter, new_tokens)
        elif not config.model.quantized:
            tuning.train_in_full(model, config.model.freeze)
        self._choose_saved_tensors(model)
        self.architecture = model.config
        model.config.architectures = [type(model).__name__]
        special_tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        model.config.get_text_config().update(special_tokens)
        model.generation_config = generation.generation_config(config.generation, self.template)
        head_gives_logits = self._is_stock and not forward.changes_its_logits(model.config)
        self.forward = forward.Forward(model, config.augment.neftune_alpha, head_gives_logits)
        return model

    def _choose_saved_tensors(self, model: nn.Module) -> None:
        """Decide which tensors a checkpoint holds, stop sharing those with the base, and check that the disk has room.

        Training and loading write only to what is saved, so all else can stay shared with the worker's cached base.
        """
        config = self.config
        saved = dict(model.named_parameters())
        if self.adapter:
            saved = self.adapter.saved
        elif config.model.quantized:
            saved = {}
        self._saved_names = set(saved)
        if saved and not self.adapter:
            self._saved_names.update(dict(model.named_buffers()))
        if not config.train.sharded:
            for parameter in saved.values():
                base.unshare(parameter, self.trial.device)
        weight_bytes = sum(parameter.nbytes for parameter in saved.values())
        trained_bytes = sum(parameter.nbytes for parameter in saved.values() if parameter.requires_grad)
        optimizer_bytes = config.optimizer.moments * trained_bytes if config.train.has_steps else 0
        export.check_disk(weight_bytes + optimizer_bytes, self.trial.folder)

    def saved_names(self, model: nn.Module) -> Callable[[str], bool]:
        return lambda name: name in self._saved_names

    def may_start_without(self, name: str) -> bool:
        return self.adapter is not None and self.config.model.pretrained and self.adapter.may_start_without(name)

    def describe(self) -> dict[str, object]:
        adapter = self.adapter.describe(list(self.config.lora.unfreeze)) if self.adapter else None
        return {"adapter": adapter, "special_tokens": self._special_tokens_digest}

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def lengths(self, global_batch: Sequence[int], epoch: int) -> Sequence[int]:
        examples = self.augmenter.global_batch(global_batch, epoch)
        return [len(examples[index].tokens) for index in global_batch]

    def training_batches(
        self, micro_batches: Sequence[Sequence[int]], global_batch: Sequence[int], epoch: int
    ) -> list[Batch]:
        by_sample = self.config.train.loss == "sample"
        batches = self.augmenter.batches(micro_batches, global_batch, epoch)
        return [batch | {"weights": loss_weights(batch, by_sample)} for batch in batches]

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self.forward(model, batch)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the outputs, which for a training batch are already its summed loss."""
        return outputs

    def example_losses(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return forward.example_losses(outputs, batch)

    def count(self, batch: Batch) -> int:
        """Return the number of labels or, with `train.loss: sample`, the number of examples that have any."""
        has_label = batch["labels"] != IGNORED
        if self.config.train.loss == "sample":
            return int(by_example(has_label, batch).any(1).sum())
        return int(has_label.sum())

    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        return self.validation.run(trainer)

    def encode(self, text: str) -> list[int]:
        return self.template.tokenize(text)

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write the tokenizer, the generation settings, and the adapter or else the whole model unless quantized."""
        swap = self.adapter.swap if self.adapter else None
        export.write_tokenizer(self.template, swap, folder)
        export.write_generation_config(self.config.generation, self.template, swap, folder)
        if self.adapter:
            self.adapter.write(weights, self.dataset.start.base, folder)
        elif not self.config.model.quantized:
            export.write_model(weights, self.architecture, folder)

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        tensors = super().read_export(folder)
        return self.adapter.from_peft(tensors) if self.adapter else tensors

    def read_own_export(self, folder: Path) -> dict[str, torch.Tensor]:
        tensors = super().read_export(folder)
        return self.adapter.from_own_export(tensors) if self.adapter else tensors

    def flops_per_token(self, parameters: int) -> float:
        """Return the usual 6 operations for each parameter, or 4 under LoRA, where frozen weights need no gradient."""
        return (4 if self.adapter else 6) * parameters


def _log_first_batch(task: Chat, trial: Trial) -> None:
    """Log the examples of the first step."""
    indices, epoch = Steps(task, task.config.train, trial.seed, rank=0, workers=1).global_batch(step=1)
    examples = task.augmenter.global_batch(indices, epoch)
    artifacts.log_first_batch(trial, list(examples.values()), task.template.tokenizer)


def run(config: Config, trial: Trial) -> None:
    """Run one trial on this rank."""
    task = Chat(config, trial)
    task.validation.try_judge(trial)
    starts_afresh = not trial.context.resume.source
    if trial.rank == 0 and starts_afresh and config.train.has_steps:
        _log_first_batch(task, trial)
    train(task.config, task, trial)
