"""Runs one `chat` trial: prepares its data, builds its model, and hands both to the trainer."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.recipes.chat import artifacts, base, export, forward, generation, prepared, splits, templates, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.evaluation import Validation
from orchestrator.recipes.chat.examples import Augmenter, Conversations
from orchestrator.recipes.chat.sections import TOKENIZER_OPTIONS, Data, EosAfter
from orchestrator.training import devices, pretrained
from orchestrator.training.batches import Steps
from orchestrator.training.examples import Batch, by_example
from orchestrator.training.losses import IGNORED
from orchestrator.training.padding import Layout
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source
from orchestrator.training.task import LanguageTask
from orchestrator.training.trainer import train
from orchestrator.trial.trial import Trial

FINGERPRINT_LENGTH = 32


class Chat(LanguageTask):
    """The task of fine-tuning a causal language model on conversations."""

    examples: Conversations

    def __init__(self, config: Config, trial: Trial) -> None:
        """Open the model's config and tokenizer, and prepare the data unless the shared cache already has it."""
        self.trial = trial
        self.config, ignored_keys = config.reset_inactive_multi_turn_keys()
        model = self.config.model
        data = self.config.data
        self.source = pretrained.ModelSource(trial, "model.name", model.name, model.revision, model.trust_remote_code)
        self.architecture = base.load_architecture(self.config, self.source, trial)
        max_positions = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        if max_positions and data.max_length > max_positions:
            raise TrialError(
                f"data.max_length is {data.max_length}, but the model takes at most {max_positions} tokens."
            )

        tokenizer_options = TOKENIZER_OPTIONS | data.tokenizer_kwargs
        tokenizer_folder, tokenizer_key = pretrained.tokenizer_folder(trial, self.source, tokenizer_options)
        self.template = templates.build(self._open_tokenizer(tokenizer_folder, tokenizer_key), data)
        sources = {name: Source(data, name, trial) for name in splits.NAMES}
        self.fingerprint = _data_fingerprint(config.data, list(sources.values()), tokenizer_key)
        prepare = functools.partial(prepared.prepare, sources, data, tokenizer_folder, model.trust_remote_code)
        data_folder = trial.shared(f"chat-{prepared.FORMAT}-{self.fingerprint}", prepare)

        device = devices.of(trial.device)
        layout = self._choose_layout(device)
        train_split = prepared.Prepared(data_folder, "train")
        validation_split = prepared.Prepared(data_folder, "validation")
        self.layout = layout
        self.examples = Conversations(train_split, self.template, layout, device.fixed_shapes)
        validation_examples = Conversations(validation_split, self.template, layout, device.fixed_shapes)
        padding_quantile = 0.0 if self.config.train.compile else data.padding_quantile
        self.augmenter = Augmenter(self.examples, self.config.augment, padding_quantile, trial.seed)
        self.validation = Validation(self.config, validation_examples, max_positions)
        self.mean_tokens = float(train_split.lengths.mean())
        self.context = data.max_length
        self.end_of_text = self.template.tokenizer.eos_token_id
        self.autocast = self.config.autocasts

        for message in prepared.warnings(data_folder):
            trial.warn(message)
        self._warn_of_keys_without_effect(ignored_keys)
        self._report_example_counts({"train": train_split, "validation": validation_split})

    def _open_tokenizer(self, folder: Path, tokenizer_key: str) -> PreTrainedTokenizerBase:
        """Return the tokenizer with its pad and marker tokens, from the worker's cache if an earlier trial used it."""
        data = self.config.data

        def open_tokenizer() -> PreTrainedTokenizerBase:
            tokenizer = pretrained.open_tokenizer(folder, self.config.model.trust_remote_code)
            return templates.configure_tokenizer(tokenizer, data)

        added_tokens = (data.template, *data.markers) if data.add_marker_tokens else ()
        return self.trial.cached(("chat", tokenizer_key, added_tokens), open_tokenizer)

    def _choose_layout(self, device: devices.Device) -> Layout:
        """Decide whether examples may be packed into shared rows, and which widths a batch may have."""
        config = self.config
        can_pack = (
            pretrained.is_stock(self.architecture, config.model, forward.SEPARABLE)
            and not config.augment.token_mask
            and config.model.attention != "flash_attention_2"
            and not getattr(self.architecture, "use_bidirectional_attention", False)  # a switch of Gemma's
        )
        max_length = config.data.max_length
        pads_to_max_length = config.data.padding_quantile == 0 and not config.train.compile
        fixed_widths = [max_length] if pads_to_max_length else []
        text_config = self.architecture.get_text_config()
        return Layout.choose(text_config, can_pack, max_length, fixed_widths, config.train, device)

    def _warn_of_keys_without_effect(self, ignored_keys: list[str]) -> None:
        """Warn of keys that turn out to have no effect, now that the data and the template are known.

        `ignored_keys` are those that the user has set, and that `Config.reset_inactive_multi_turn_keys` has reset.
        """
        data = self.config.data
        has_undeclared_turns = self.examples.prepared.has_turns and not data.has_turns and not data.system
        if ignored_keys and has_undeclared_turns:
            self.trial.warn(f"Lists of messages outside data.messages are not affected by {', '.join(ignored_keys)}.")
        auto_chose_model_template = data.template == "auto" and isinstance(self.template, templates.ModelTemplate)
        sets_marker_options = data.add_marker_tokens or data.eos_after.model_dump() != EosAfter().model_dump()
        if auto_chose_model_template and sets_marker_options:
            self.trial.warn(
                "data.add_marker_tokens and data.eos_after have no effect under the model's chat template. "
                + templates.USE_MARKERS
            )

    def _report_example_counts(self, split_by_name: dict[str, prepared.Prepared]) -> None:
        """Log how many examples each split has, and how many were cut or skipped. Warn if any were cut."""
        data = self.config.data
        counts: dict[str, int] = {}
        for name, split in split_by_name.items():
            counts[f"data/{name}_examples"] = len(split)
            counts[f"data/{name}_cut"] = split.cut
            if data.skip_invalid:
                counts[f"data/{name}_skipped"] = split.skipped
            if split.cut:
                self.trial.warn(
                    f"{split.cut:,} of {len(split):,} {name} examples were cut to data.max_length, {data.max_length}."
                )
        if not self.trial.context.resume.parent:  # a trial that continues another inherits its logs
            self.trial.log(counts, step=0)

    def build_model(self) -> nn.Module:
        """Return the base model with its adapters or trainable parts, set up to generate and to be saved."""
        config = self.config
        tokenizer = self.template.tokenizer
        model = base.build(config, self.source, self.architecture, self.trial)
        grown = tuning.grow_embeddings(model, len(tokenizer)) if config.data.add_marker_tokens else []
        model.requires_grad_(False)
        self.adapter = tuning.attach_adapter(model, config.lora) if config.lora.enabled else None
        if not self.adapter and not config.model.quantized:
            tuning.train_in_full(model, config.model.freeze)
        self._choose_saved_tensors(model, grown)
        self.architecture = model.config
        model.config.architectures = [type(model).__name__]
        special_tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        model.config.get_text_config().update(special_tokens)
        model.generation_config = generation.generation_config(config.generation, self.template)
        self.forward = forward.Forward(model, config.augment.neftune_alpha)
        return model

    def _choose_saved_tensors(self, model: nn.Module, grown: list[nn.Parameter]) -> None:
        """Decide which tensors a checkpoint holds, stop sharing those with the base, and check that the disk has room.

        Training and loading write only to what is saved, so all else can stay shared with the worker's cached base.

        `grown` holds the embeddings that were resized for the marker tokens. They are saved even if they are frozen.
        """
        config = self.config
        base_can_be_reloaded = config.model.quantized or (self.adapter is not None and config.model.pretrained)
        saved = dict(model.named_parameters())
        if base_can_be_reloaded:
            resized = set(grown)
            saved = {name: tensor for name, tensor in saved.items() if tensor.requires_grad or tensor in resized}
            self._saved_names = set(saved)
        else:
            self._saved_names = {*saved, *dict(model.named_buffers())}
        if not config.train.sharded:
            for parameter in saved.values():
                base.unshare(parameter, self.trial.device)
        weight_bytes = sum(parameter.nbytes for parameter in saved.values())
        trained_bytes = sum(parameter.nbytes for parameter in saved.values() if parameter.requires_grad)
        optimizer_bytes = config.optimizer.moments * trained_bytes if config.train.has_steps else 0
        export.check_disk(weight_bytes + optimizer_bytes, self.trial.folder)

    def saved_names(self, model: nn.Module) -> Callable[[str], bool]:
        return lambda name: name in self._saved_names

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def lengths(self, global_batch: Sequence[int], epoch: int) -> Sequence[int]:
        examples = self.augmenter.global_batch(global_batch, epoch)
        return [len(examples[index].tokens) for index in global_batch]

    def training_batches(
        self, micro_batches: Sequence[Sequence[int]], global_batch: Sequence[int], epoch: int
    ) -> list[Batch]:
        return self.augmenter.batches(micro_batches, global_batch, epoch)

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self.forward(model, batch)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the sum of the tokens' losses or, with `train.loss: sample`, the sum of each example's mean loss."""
        summed_losses, label_counts = forward.example_losses(outputs, batch).unbind(1)
        if self.config.train.loss == "sample":
            return (summed_losses / label_counts.detach().clamp(min=1)).sum()
        return summed_losses.sum()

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
        export.write_tokenizer(self.template, folder)
        settings = generation.generation_config(self.config.generation, self.template)
        settings.stop_strings = [string for string in self.config.generation.stop if string] or None
        settings.save_pretrained(folder)
        if self.adapter:
            export.write_adapter(weights, self.adapter, self.source, folder)
        elif not self.config.model.quantized:
            export.write_model(weights, self.architecture, folder)

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the exported tensors, with peft's names turned back into the model's."""
        name_by_adapter_key = {export.adapter_key(name): name for name in self._saved_names}
        return {name_by_adapter_key.get(key, key): tensor for key, tensor in super().read_export(folder).items()}

    def flops_per_token(self, parameters: int) -> float:
        """Return the usual 6 operations for each parameter, or 4 under LoRA, where frozen weights need no gradient."""
        return (4 if self.adapter else 6) * parameters


def _data_fingerprint(data: Data, sources: Sequence[Source], tokenizer_key: str) -> str:
    """Return a hash of all that the prepared data depends on: the tables, the tokenizer and the `data` keys."""
    deciding_keys = type(data).model_fields.keys() - prepared.KEYS_OUTSIDE_FINGERPRINT
    key_values = data.shaping(deciding_keys, ("history", "text"))
    identities = [source.identity for source in sources]
    return digest([FINGERPRINT, identities, tokenizer_key, key_values], FINGERPRINT_LENGTH)


def _log_first_batch(task: Chat, config: Config, trial: Trial) -> None:
    """Log the examples of the first step, each as a batch of its own so that none is packed."""
    indices, _ = Steps(task, config.train, trial.seed, rank=0, workers=1).global_batch(step=1)
    batches = task.training_batches([[index] for index in indices], indices, epoch=0)
    artifacts.log_first_batch(trial, batches, task.template.tokenizer)


def run(config: Config, trial: Trial) -> None:
    """Run one trial on this rank."""
    task = Chat(config, trial)
    task.validation.try_judge(trial)
    starts_afresh = not trial.context.resume.source
    if trial.rank == 0 and starts_afresh and config.train.has_steps:
        _log_first_batch(task, config, trial)
    train(config, task, trial)
