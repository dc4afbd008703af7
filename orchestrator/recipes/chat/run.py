import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.recipes.chat import artifacts, base, export, forward, generation, prepared, splits, templates, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.evaluation import Validation
from orchestrator.recipes.chat.examples import Augmenter, Conversations
from orchestrator.recipes.chat.sections import TOKENIZER_OPTIONS, EosAfter
from orchestrator.training import devices, pretrained
from orchestrator.training.batches import Steps
from orchestrator.training.config import FINGERPRINT
from orchestrator.training.padding import Layout
from orchestrator.training.splits import Source
from orchestrator.training.task import IGNORED, Batch, LanguageTask, by_example
from orchestrator.training.trainer import Trainer, train
from orchestrator.trial.trial import Trial

BIDIRECTIONAL = "use_bidirectional_attention"  # a switch of Gemma's


class Chat(LanguageTask):
    examples: Conversations

    def __init__(self, config: Config, trial: Trial) -> None:
        self._written, (config, self._idle) = config, config.without_idle_keys()
        self.config, self.trial = config, trial
        model, data = config.model, config.data
        self.origin = pretrained.ModelSource(trial, "model.name", model.name, model.revision, model.trust_remote_code)
        self.architecture = base.architecture(config, self.origin, trial)
        positions = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        if positions and data.max_length > positions:
            raise TrialError(f"data.max_length is {data.max_length}, but the model takes at most {positions} tokens.")
        folder = self._prepare()
        device = devices.of(trial.device)
        quantile = 0.0 if config.train.compile else data.padding_quantile
        separable = pretrained.is_stock(self.architecture, model, forward.SEPARABLE) and not config.augment.token_mask
        separable &= model.attention != "flash_attention_2" and not getattr(self.architecture, BIDIRECTIONAL, False)
        fixed = [data.max_length] * (data.padding_quantile == 0 and not config.train.compile)
        shape = self.architecture.get_text_config()
        self.layout = layout = Layout.choose(shape, separable, data.max_length, fixed, config.train, device)
        self.examples, validation = (
            Conversations(prepared.Prepared(folder, name), self.template, layout, device.fixed_shapes)
            for name in splits.NAMES
        )
        self.augmenter = Augmenter(self.examples, config.augment, quantile, trial.seed)
        self.validation = Validation(config, validation, positions)
        self.mean_tokens = float(self.examples.prepared.lengths.mean())
        self.context, self.end_of_text = data.max_length, self.template.tokenizer.eos_token_id
        self.autocast = config.autocasts
        self._describe_data(folder)

    def _prepare(self) -> Path:
        trial, data, trust = self.trial, self.config.data, self.config.model.trust_remote_code
        folder, key = pretrained.tokenizer_folder(trial, self.origin, TOKENIZER_OPTIONS | data.tokenizer_kwargs)
        added = (data.template, *data.markers) if data.add_marker_tokens else ()
        tokenizer = trial.cached(
            ("chat", key, added), lambda: templates.complete(pretrained.open_tokenizer(folder, trust), data)
        )
        self.template = templates.build(tokenizer, data)
        sources = {name: Source(data, name, trial) for name in splits.NAMES}
        shaping = self._written.data.shaping(type(data).model_fields.keys() - prepared.UNSHAPING, ("history", "text"))
        self.fingerprint = digest([FINGERPRINT, [source.identity for source in sources.values()], key, shaping], 32)
        build = functools.partial(prepared.prepare, sources, data, folder, trust)
        return trial.shared(f"chat-{prepared.FORMAT}-{self.fingerprint}", build)

    def _describe_data(self, folder: Path) -> None:
        data, counts = self.config.data, {}
        for message in prepared.warnings(folder):
            self.trial.warn(message)
        if self._idle and self.examples.prepared.has_turns and not (data.has_turns or data.system):
            self.trial.warn(f"Lists of messages outside data.messages are not affected by {', '.join(self._idle)}.")
        if isinstance(self.template, templates.ModelTemplate) and data.template == "auto":
            if data.add_marker_tokens or data.eos_after.model_dump() != EosAfter().model_dump():
                self.trial.warn(
                    "data.add_marker_tokens and data.eos_after have no effect under the model's chat template. "
                    + templates.USE_MARKERS
                )
        for name, split in zip(splits.NAMES, (self.examples.prepared, self.validation.examples.prepared), strict=True):
            counts |= {f"data/{name}_examples": len(split), f"data/{name}_cut": split.cut}
            counts |= {f"data/{name}_skipped": split.skipped} if data.skip_invalid else {}
            if split.cut:
                self.trial.warn(
                    f"{split.cut:,} of {len(split):,} {name} examples were cut to data.max_length, {data.max_length}."
                )
        if not self.trial.context.resume.parent:
            self.trial.log(counts, step=0)

    def build_model(self) -> nn.Module:
        config, tokenizer = self.config, self.template.tokenizer
        model = base.build(config, self.origin, self.architecture, self.trial)
        grown = tuning.grow(model, len(tokenizer)) if config.data.add_marker_tokens else []
        model.requires_grad_(False)
        self.adapter = tuning.attach_adapter(model, config.lora) if config.lora.enabled else None
        if not (self.adapter or config.model.quantized):
            tuning.train_in_full(model, config.model.freeze)
        self._choose_saved(model, grown)
        self.architecture = model.config
        model.config.architectures = [type(model).__name__]
        model.config.get_text_config().update({x: getattr(tokenizer, x) for x in ("eos_token_id", "pad_token_id")})
        model.generation_config = generation.settings(config.generation, self.template)
        self.forward = forward.Forward(model, config.augment.neftune_alpha)
        return model

    def _choose_saved(self, model: nn.Module, grown: list[nn.Parameter]) -> None:
        """Training and loading write only to what is saved, so that is all the trial must not share with the base."""
        options, changed = self.config.model, set(grown)
        whole = not options.quantized and not (self.adapter and options.pretrained)
        saved = {name: x for name, x in model.named_parameters() if whole or x.requires_grad or x in changed}
        for parameter in () if self.config.train.sharded else saved.values():
            base.own(parameter, self.trial.device)
        self.saved = {*saved, *(name for name, _ in model.named_buffers() if whole)}
        moments = self.config.optimizer.moments * (self.config.train.duration != "0 steps")
        export.check_disk(sum(x.nbytes * (1 + moments * x.requires_grad) for x in saved.values()), self.trial.folder)

    def saved_names(self, model: nn.Module) -> Callable[[str], bool]:
        return self.saved.__contains__

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def lengths(self, whole: Sequence[int], epoch: int) -> Sequence[int]:
        examples = self.augmenter.whole_batch(whole, epoch)
        return [len(examples[index].tokens) for index in whole]

    def training_batches(self, parts: Sequence[Sequence[int]], whole: Sequence[int], epoch: int) -> list[Batch]:
        return self.augmenter.batches(parts, whole, epoch)

    def outputs(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.forward(model, batch)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        totals, counts = forward.example_losses(outputs, batch).unbind(1)
        return (totals / counts.detach().clamp(min=1) if self.config.train.loss == "sample" else totals).sum()

    def count(self, batch: Batch) -> int:
        labelled = batch["labels"] != IGNORED
        return int((by_example(labelled, batch).any(1) if self.config.train.loss == "sample" else labelled).sum())

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        return self.validation.run(trainer)

    def encode(self, text: str) -> list[int]:
        return self.template.tokens(text)

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        export.write_tokenizer(self.template, folder)
        settings = generation.settings(self.config.generation, self.template)
        settings.stop_strings = [text for text in self.config.generation.stop if text] or None
        settings.save_pretrained(folder)
        if self.adapter:
            export.write_adapter(weights, self.adapter, self.origin, folder)
        elif not self.config.model.quantized:
            export.write_model(weights, self.architecture, folder)

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        names = {export.adapter_key(name): name for name in self.saved}
        return {names.get(key, key): tensor for key, tensor in super().read_export(folder).items()}

    def flops_per_token(self, parameters: int) -> float:
        """A frozen weight needs no gradient of its own."""
        return (4 if self.adapter else 6) * parameters


def run(config: Config, trial: Trial) -> None:
    task = Chat(config, trial)
    task.validation.try_judge(trial)
    if trial.rank == 0 and not trial.context.resume.source and config.train.duration != "0 steps":
        whole, _ = Steps(task, config.train, trial.seed, 0, 1).whole(1)
        artifacts.log_first_batch(trial, task.training_batches([[x] for x in whole], whole, 0), task.template.tokenizer)
    train(config, task, trial)
