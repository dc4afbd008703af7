"""Runs one `classify` trial: prepares its data, builds its model, and hands both to the trainer."""

import copy
import functools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.values import canonical_json, digest
from orchestrator.recipes.classify import data, layers, packing, scores
from orchestrator.recipes.classify.config import FALLBACK_MAX_LENGTH, Config
from orchestrator.training import base_models, devices, pretrained
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Layered
from orchestrator.training.padding import Layout
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source
from orchestrator.training.task import Task
from orchestrator.training.trainer import train
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

MAX_CLASSES_DRAWN = 200  # in a confusion matrix
FINGERPRINT_LENGTH = 32
# The `data` keys that change the prepared data, besides those of the tables, the tokenizer and the length.
FINGERPRINT_KEYS = {
    *("text", "text_pair", "label", "labels", "task"),
    *("skip_invalid", "validation_fraction", "sample", "split_seed"),
}
# What transformers calls each task.
PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
CASED_TOKENS = ("A", "The", "▁The", "ĠThe")  # a cased vocabulary has one of these
DEFAULT_INITIALIZER_RANGE = 0.02


class Classification(Task):
    """The task of fine-tuning an encoder, under a new head, to predict classes or a number."""

    examples: data.Labelled

    def __init__(self, config: Config, trial: Trial) -> None:
        """Open the model's config and tokenizer, and prepare the data unless the shared cache already has it."""
        self.config = config
        self.trial = trial
        model = config.model
        self.source = pretrained.ModelSource(trial, "model.name", model.name, model.revision, model.trust_remote_code)
        self.tokenizer_folder, tokenizer_key = pretrained.tokenizer_folder(
            trial, self._tokenizer_source(), config.data.tokenizer_kwargs
        )
        self.tokenizer = trial.cached(tokenizer_key, self._open_tokenizer)
        self.architecture = self._load_architecture()
        self.max_length = self._resolve_max_length()

        sources = {split: Source(config.data, split, trial) for split in data.SPLITS}
        identities = [source.identity for source in sources.values()]
        key_values = config.data.shaping(FINGERPRINT_KEYS, ["task"])
        self.fingerprint = digest(
            [FINGERPRINT, identities, tokenizer_key, self.max_length, key_values], FINGERPRINT_LENGTH
        )
        prepare = functools.partial(
            data.prepare, sources, config.data, self.tokenizer_folder, self.max_length, model.trust_remote_code
        )
        data_folder = trial.shared(f"classify-{data.FORMAT}-{self.fingerprint}", prepare)

        layout = self._choose_layout()
        self.layout = layout
        self.examples = data.Labelled(data_folder, "train", self.tokenizer, layout)
        self.validation = data.Labelled(data_folder, "validation", self.tokenizer, layout)
        self.mean_tokens = float(self.examples.lengths.mean())
        facts = data.read_facts(data_folder)
        self._report_data_facts(facts)
        self.kind = facts.task
        self.classes = facts.classes
        self.architecture.problem_type = PROBLEM_TYPES[self.kind]
        self.architecture.id2label = dict(enumerate(self.classes))
        self.architecture.label2id = {name: index for index, name in enumerate(self.classes)}

    def _tokenizer_source(self) -> pretrained.ModelSource:
        """Return where the tokenizer comes from: `data.tokenizer`, or else the model."""
        options = self.config.data
        if not options.tokenizer:
            return self.source
        trust_remote_code = self.config.model.trust_remote_code
        return pretrained.ModelSource(
            self.trial, "data.tokenizer", options.tokenizer, options.tokenizer_revision, trust_remote_code
        )

    def _open_tokenizer(self) -> PreTrainedTokenizerBase:
        """Open the tokenizer, which must have a pad token. Warn if it keeps capitals that its vocabulary lacks."""
        tokenizer = pretrained.open_tokenizer(self.tokenizer_folder, self.config.model.trust_remote_code)
        if tokenizer.pad_token_id is None:
            raise TrialError(f"{self.config.model.name} has no pad token. Name one in data.tokenizer_kwargs.pad_token.")
        vocabulary = tokenizer.get_vocab()
        is_uncased = not any(token in vocabulary for token in CASED_TOKENS)
        if is_uncased and tokenizer.tokenize("The") != tokenizer.tokenize("the"):
            self.trial.warn(
                "The vocabulary is uncased, but the text is not lower-cased. Set data.tokenizer_kwargs.do_lower_case."
            )
        return tokenizer

    def _load_architecture(self) -> PretrainedConfig:
        """Return the trial's own copy of the model's transformers config, with `model.overrides` applied."""
        original = self.trial.cached(("config", self.source.identity), lambda: self.source.load(AutoConfig))
        architecture = copy.deepcopy(original)
        for name, value in self.config.model.overrides.items():
            if not hasattr(architecture, name):
                suggestion = did_you_mean(name, architecture.to_dict())
                raise TrialError(f"model.overrides.{name} is not in the model's config.{suggestion}")
            setattr(architecture, name, value)
        architecture.pad_token_id = self.tokenizer.pad_token_id
        return architecture

    def _resolve_max_length(self) -> int:
        """Return `data.max_length`, or else the most tokens that both the model and the tokenizer take."""
        max_positions = getattr(self.architecture, "max_position_embeddings", None) or FALLBACK_MAX_LENGTH
        model_limit = min(self.tokenizer.model_max_length, max_positions)
        requested = self.config.data.max_length
        if requested is None:
            return int(model_limit)
        if requested > model_limit:
            raise TrialError(f"data.max_length is {requested}, but the model takes at most {model_limit} tokens.")
        return requested

    def _choose_layout(self) -> Layout:
        """Decide whether examples may be packed into shared rows, and which widths a batch may have."""
        config = self.config
        architecture = self.architecture
        can_pack = (
            pretrained.is_stock(architecture, config.model, packing.SEPARABLE)
            and architecture.num_hidden_layers > 0
            and not getattr(architecture, "is_decoder", False)
            and architecture._attn_implementation in (None, "sdpa", "eager")
        )
        fixed_widths = [self.max_length] if config.data.padding == "max_length" else []
        device = devices.of(self.trial.device)
        return Layout.choose(architecture, can_pack, self.max_length, fixed_widths, config.train, device)

    def _report_data_facts(self, facts: data.Facts) -> None:
        """Pass on the warnings about the data, and log how many rows were skipped if any could be."""
        for message in facts.warnings:
            self.trial.warn(message)
        may_have_skipped = self.config.data.skip_invalid or any(facts.skipped.values())
        inherits_logs = bool(self.trial.context.resume.parent)  # from the trial that this one continues
        if may_have_skipped and not inherits_logs:
            self.trial.log({f"data/{split}_skipped": count for split, count in facts.skipped.items()}, step=0)

    def _load_pretrained(self) -> PreTrainedModel:
        """Load the encoder under a new head, and list the head and any missing weights in its `new_parameter_names`."""
        model, loading_info = self.source.model(
            AutoModelForSequenceClassification,
            self.architecture,
            self.config.train.sharded,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
        encoder_prefix = f"{model.base_model_prefix}."
        for name, *_shapes in loading_info["mismatched_keys"]:
            if name.startswith(encoder_prefix):
                raise TrialError(f"model.overrides changes the shape of {name}. Set model.pretrained to false.")
        model.new_parameter_names = {
            name
            for name, _ in model.named_parameters()
            if name in loading_info["missing_keys"] or not name.startswith(encoder_prefix)
        }
        return model

    def _copy_of_pretrained(self) -> PreTrainedModel:
        """Return the trial's own copy of the pretrained model, which the worker loads only once unless sharded."""
        if self.config.train.sharded:  # there is nothing to cache: its weights are still in their files
            with separate_randomness(0):
                return self._load_pretrained()
        settings = [self.config.model.overrides, self.kind, self.classes, self.tokenizer.pad_token_id]
        key = (self.source.identity, canonical_json(settings))
        return copy.deepcopy(base_models.base_model(self.trial, key, self._load_pretrained))

    def build_model(self) -> nn.Module:
        """Return the pretrained encoder under a freshly drawn head, or else a model with random weights."""
        if self.config.model.pretrained:
            model = self._copy_of_pretrained()
            _initialize_new_parameters(model)
        else:
            model = AutoModelForSequenceClassification.from_config(
                self.architecture, trust_remote_code=self.config.model.trust_remote_code, dtype=torch.float32
            )
        self.architecture = model.config
        self.architecture.architectures = [type(model).__name__]
        self._blocks = self.blocks(model)
        return model

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def layers(self, model: nn.Module) -> Layered:
        longest_first = numpy.argsort(-self.examples.lengths, kind="stable")
        return Layered(
            layers=layers.split(model),
            signature=model.config.to_json_string(),
            sample=lambda size: self.examples.batch(longest_first[:size].tolist()),
        )

    def lengths(self, global_batch: Sequence[int], epoch: int) -> Sequence[int]:
        return list(self.examples.lengths[list(global_batch)])

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        is_packed = "slots" in batch
        if is_packed:
            return packing.logits(model, self.architecture, self._blocks[-1], batch)
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return model(**inputs).logits

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return scores.losses(self.kind, outputs, batch["labels"]).sum()

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return the validation loss and the task's metrics. For single labels, also log the confusion matrix."""
        shortest_first = numpy.argsort(self.validation.lengths, kind="stable").tolist()
        results = trainer.predict(self.validation, self._loss_and_predictions, shortest_first).numpy()
        losses = results[:, 0]
        predictions = results[:, 1:]
        labels = self.validation.labels(slice(None))
        if self.kind == "regression":
            metrics = scores.regression_metrics(labels, predictions[:, 0])
        elif self.kind == "multi_label":
            metrics = scores.multi_label_metrics(labels, predictions > 0)
        else:
            confusion = scores.confusion_matrix(labels, predictions[:, 0].astype("int64"), len(self.classes))
            if self.trial.rank == 0 and len(self.classes) <= MAX_CLASSES_DRAWN:
                self._log_confusion_matrix(confusion, trainer.step)
            metrics = scores.single_label_metrics(confusion)
        return {"eval/loss": float(losses.mean()), **metrics}

    def _loss_and_predictions(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return a row for each example, with its loss in the first column and its predictions in the others."""
        losses = scores.losses(self.kind, logits, batch["labels"])
        return torch.cat([losses[:, None], scores.predictions(self.kind, logits)], dim=1)

    def _log_confusion_matrix(self, confusion: numpy.ndarray, step: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"confusion-step-{step}.html")
            scores.write_confusion_page(confusion, self.classes, step, path)
            self.trial.log_artifact(path)

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write the model and its tokenizer as transformers saves them."""
        shutil.copytree(self.tokenizer_folder, folder, dirs_exist_ok=True)
        settings_path = folder / "tokenizer_config.json"
        settings = json.loads(settings_path.read_text(encoding="utf-8"))
        settings["model_max_length"] = self.max_length  # so that plain truncation=True cuts texts where training did
        settings_path.write_text(json.dumps(settings, indent=1))
        self.architecture.save_pretrained(folder)
        contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
        save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})


def _initialize_new_parameters(model: PreTrainedModel) -> None:
    """Draw the weights that are not pretrained again, so that they follow this trial's seed and not the cache's."""
    std = getattr(model.config, "initializer_range", DEFAULT_INITIALIZER_RANGE)
    for name, parameter in model.named_parameters():
        if name not in model.new_parameter_names:
            continue
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=std)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def run(config: Config, trial: Trial) -> None:
    """Run one trial on this rank."""
    train(config, Classification(config, trial), trial)
