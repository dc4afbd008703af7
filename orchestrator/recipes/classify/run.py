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

from orchestrator.core.config import nearest
from orchestrator.core.errors import TrialError
from orchestrator.core.values import canonical, digest
from orchestrator.recipes.classify import data, layers, scores
from orchestrator.recipes.classify.config import Config
from orchestrator.training import devices, pretrained
from orchestrator.training.pipeline.layers import Layered
from orchestrator.training.sources import Source
from orchestrator.training.task import Batch, Task
from orchestrator.training.trainer import Trainer, train
from orchestrator.trial import Trial
from orchestrator.trial.randomness import separate_randomness

MOST_CLASSES_DRAWN = 200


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
        sources = [Source(options, split, trial) for split in ("train", "validation")]
        shaping = options.model_dump(
            include={"text", "text_pair", "label", "labels", "validation_fraction", "sample", "split_seed"}
        )
        self.fingerprint = digest(
            [data.FORMAT, [source.identity for source in sources], tokenizer_key, limit, shaping], 32
        )
        arguments = sources[0], sources[1], options, self.tokenizer_folder, limit, model.trust_remote_code
        folder = trial.shared(f"classify-{self.fingerprint}", functools.partial(data.prepare, *arguments))
        fixed = options.padding == "max_length" or devices.of(trial.device).fixed_shapes
        self.examples, self.validation = (
            data.Labelled(folder, split, self.tokenizer, limit if fixed else None) for split in ("train", "validation")
        )
        self.mean_tokens = float(self.examples.lengths.mean())
        self.classes: list[str] = json.loads((folder / "classes.json").read_text())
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
                    f"model.overrides.{name} is not in the model's config.{nearest(name, architecture.to_dict())}"
                )
            setattr(architecture, name, value)
        architecture.pad_token_id = self.tokenizer.pad_token_id
        architecture.problem_type = "single_label_classification"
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
        key = self.origin.identity, canonical([self.config.model.overrides, self.classes, self.tokenizer.pad_token_id])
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
        return model

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def layers(self, model: nn.Module) -> Layered:
        longest = numpy.argsort(-self.examples.lengths, kind="stable")
        signature = model.config.to_json_string()
        return Layered(layers.split(model), signature, lambda size: self.examples.batch(longest[:size].tolist()))

    def outputs(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**{name: tensor for name, tensor in batch.items() if name != "labels"}).logits

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        def measure(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
            losses = nn.functional.cross_entropy(logits.float(), batch["labels"], reduction="none")
            return torch.stack([losses, logits.argmax(1).float()], dim=1)

        by_length = numpy.argsort(self.validation.lengths, kind="stable").tolist()
        losses, predictions = trainer.predict(self.validation, measure, by_length).numpy().T
        matrix = scores.confusion(self.validation.labels, predictions.astype("int64"), len(self.classes))
        if self.trial.rank == 0 and len(self.classes) <= MOST_CLASSES_DRAWN:
            with tempfile.TemporaryDirectory() as scratch:
                scores.write_matrix(
                    matrix, self.classes, trainer.step, path := Path(scratch, f"confusion-step-{trainer.step}.html")
                )
                self.trial.log_artifact(path)
        return {"eval/loss": float(losses.mean()), **scores.metrics(matrix)}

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
