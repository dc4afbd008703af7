import copy
import functools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.values import canonical_json, digest
from orchestrator.recipes.classify import data, layers, packing, scores
from orchestrator.recipes.classify.config import Config
from orchestrator.training import devices, pretrained
from orchestrator.training.config import FINGERPRINT
from orchestrator.training.padding import Layout
from orchestrator.training.pipeline.layers import Layered
from orchestrator.training.splits import Source
from orchestrator.training.task import Batch, Task
from orchestrator.training.trainer import Trainer, train
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

MOST_CLASSES_DRAWN = 200
SHAPING = {
    "text",
    "text_pair",
    "label",
    "labels",
    "task",
    "skip_invalid",
    "validation_fraction",
    "sample",
    "split_seed",
}


class Classification(Task):
    examples: data.Labelled

    def __init__(self, config: Config, trial: Trial) -> None:
        self.config, self.trial = config, trial
        model, options = config.model, config.data
        self.origin = pretrained.ModelSource(trial, "model.name", model.name, model.revision, model.trust_remote_code)
        own = options.tokenizer and pretrained.ModelSource(
            trial, "data.tokenizer", options.tokenizer, options.tokenizer_revision, model.trust_remote_code
        )
        self.tokenizer_folder, tokenizer_key = pretrained.tokenizer_folder(
            trial, own or self.origin, options.tokenizer_kwargs
        )
        self.tokenizer = trial.cached(tokenizer_key, self._open_tokenizer)
        self.architecture = self._architecture()
        limit = self._length_limit()
        sources = {split: Source(options, split, trial) for split in data.SPLITS}
        identities = [source.identity for source in sources.values()]
        self.fingerprint = digest(
            [FINGERPRINT, identities, tokenizer_key, limit, options.shaping(SHAPING, ["task"])], 32
        )
        arguments = sources, options, self.tokenizer_folder, limit, model.trust_remote_code
        folder = trial.shared(f"classify-{data.FORMAT}-{self.fingerprint}", functools.partial(data.prepare, *arguments))
        shape, fixed = self.architecture, [limit] * (options.padding == "max_length")
        separable = pretrained.is_stock(shape, model, packing.SEPARABLE) and shape.num_hidden_layers > 0
        separable &= not getattr(shape, "is_decoder", False) and shape._attn_implementation in (None, "sdpa", "eager")
        self.layout = layout = Layout.choose(shape, separable, limit, fixed, config.train, devices.of(trial.device))
        self.examples, self.validation = (data.Labelled(folder, x, self.tokenizer, layout) for x in data.SPLITS)
        self.mean_tokens = float(self.examples.lengths.mean())
        facts = json.loads((folder / "facts.json").read_text())
        self.kind: str = facts["task"]
        self.classes: list[str] = facts["classes"]
        for message in facts["warnings"]:
            trial.warn(message)
        if (options.skip_invalid or any(facts["skipped"].values())) and not trial.context.resume.parent:
            trial.log({f"data/{split}_skipped": count for split, count in facts["skipped"].items()}, step=0)
        self.architecture.problem_type = self.kind + "_classification" * (self.kind != "regression")
        self.architecture.id2label = dict(enumerate(self.classes))
        self.architecture.label2id = {name: at for at, name in enumerate(self.classes)}

    def _open_tokenizer(self) -> Any:
        tokenizer = pretrained.open_tokenizer(self.tokenizer_folder, self.config.model.trust_remote_code)
        if tokenizer.pad_token_id is None:
            raise TrialError(f"{self.config.model.name} has no pad token. Name one in data.tokenizer_kwargs.pad_token.")
        uncased = not any(word in tokenizer.get_vocab() for word in ("A", "The", "▁The", "ĠThe"))
        if uncased and tokenizer.tokenize("The") != tokenizer.tokenize("the"):
            self.trial.warn(
                "The vocabulary is uncased, but the text is not lower-cased. Set data.tokenizer_kwargs.do_lower_case."
            )
        return tokenizer

    def _architecture(self) -> Any:
        architecture = copy.deepcopy(
            self.trial.cached(("config", self.origin.identity), lambda: self.origin.load(AutoConfig))
        )
        for name, value in self.config.model.overrides.items():
            if not hasattr(architecture, name):
                raise TrialError(
                    f"model.overrides.{name} is not in the model's config.{did_you_mean(name, architecture.to_dict())}"
                )
            setattr(architecture, name, value)
        architecture.pad_token_id = self.tokenizer.pad_token_id
        return architecture

    def _length_limit(self) -> int:
        most = min(self.tokenizer.model_max_length, getattr(self.architecture, "max_position_embeddings", None) or 512)
        if (self.config.data.max_length or 0) > most:
            raise TrialError(
                f"data.max_length is {self.config.data.max_length}, but the model takes at most {most} tokens."
            )
        return int(self.config.data.max_length or most)

    def _load_base(self) -> nn.Module:
        options = {"ignore_mismatched_sizes": True, "dtype": torch.float32}
        kind, sharded = AutoModelForSequenceClassification, self.config.train.sharded
        model, loading = self.origin.model(kind, self.architecture, sharded, **options)
        encoder = model.base_model_prefix + "."
        if misshapen := [item[0] for item in loading["mismatched_keys"] if item[0].startswith(encoder)]:
            raise TrialError(f"model.overrides changes the shape of {misshapen[0]}. Set model.pretrained to false.")
        model.fresh = {
            name
            for name, _ in model.named_parameters()
            if name in loading["missing_keys"] or not name.startswith(encoder)
        }
        return model

    def _base(self) -> nn.Module:
        """The trial's own copy. A sharded one is not kept, since its weights are still in their files."""
        if self.config.train.sharded:
            with separate_randomness(0):
                return self._load_base()
        shaping = [self.config.model.overrides, self.kind, self.classes, self.tokenizer.pad_token_id]
        key = self.origin.identity, canonical_json(shaping)
        return copy.deepcopy(pretrained.base_model(self.trial, key, self._load_base))

    def build_model(self) -> nn.Module:
        if self.config.model.pretrained:
            model = self._base()
            for name, parameter in model.named_parameters():  # the head follows this trial's seed
                if name in model.fresh and parameter.ndim > 1:
                    nn.init.normal_(parameter, std=getattr(model.config, "initializer_range", 0.02))
                elif name in model.fresh and name.endswith("bias"):
                    nn.init.zeros_(parameter)
        else:
            options = {"trust_remote_code": self.config.model.trust_remote_code, "dtype": torch.float32}
            model = AutoModelForSequenceClassification.from_config(self.architecture, **options)
        self.architecture = model.config
        self.architecture.architectures = [type(model).__name__]
        self._blocks = self.blocks(model)
        return model

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def layers(self, model: nn.Module) -> Layered:
        longest = numpy.argsort(-self.examples.lengths, kind="stable")
        signature = model.config.to_json_string()
        return Layered(layers.split(model), signature, lambda size: self.examples.batch(longest[:size].tolist()))

    def lengths(self, whole: Sequence[int], epoch: int) -> Sequence[int]:
        return list(self.examples.lengths[list(whole)])

    def outputs(self, model: Any, batch: Batch) -> torch.Tensor:
        if "slots" in batch:
            return packing.logits(model, self.architecture, self._blocks[-1], batch)
        return model(**{name: tensor for name, tensor in batch.items() if name != "labels"}).logits

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return scores.losses(self.kind, outputs, batch["labels"]).sum()

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        def measure(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
            losses = scores.losses(self.kind, logits, batch["labels"])
            return torch.cat([losses[:, None], scores.predictions(self.kind, logits)], dim=1)

        by_length = numpy.argsort(self.validation.lengths, kind="stable").tolist()
        rows, labels = trainer.predict(self.validation, measure, by_length).numpy(), self.validation.labels(slice(None))
        loss = {"eval/loss": float(rows[:, 0].mean())}
        if self.kind == "regression":
            return loss | scores.regression_metrics(labels, rows[:, 1])
        if self.kind == "multi_label":
            return loss | scores.multi_label_metrics(labels, rows[:, 1:] > 0)
        matrix = scores.confusion(labels, rows[:, 1].astype("int64"), len(self.classes))
        if self.trial.rank == 0 and len(self.classes) <= MOST_CLASSES_DRAWN:
            with tempfile.TemporaryDirectory() as scratch:
                scores.write_matrix(
                    matrix, self.classes, trainer.step, path := Path(scratch, f"confusion-step-{trainer.step}.html")
                )
                self.trial.log_artifact(path)
        return loss | scores.metrics(matrix)

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        shutil.copytree(self.tokenizer_folder, folder, dirs_exist_ok=True)
        # So that plain truncation=True cuts texts where training did.
        settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({**settings, "model_max_length": self._length_limit()}, indent=1)
        )
        self.architecture.save_pretrained(folder)
        save_file(
            {name: tensor.contiguous() for name, tensor in weights.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )


def run(config: Config, trial: Trial) -> None:
    train(config, Classification(config, trial), trial)
