import functools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from orchestrator.core.values import digest
from orchestrator.recipes.gpt import data, model
from orchestrator.recipes.gpt.config import MUP_KEYS, Config
from orchestrator.recipes.gpt.parametrization import Parametrization
from orchestrator.training.config import Train
from orchestrator.training.optimizer_config import Optimizer
from orchestrator.training.optimizers import Factors
from orchestrator.training.pipeline.layers import Layered
from orchestrator.training.task import Batch, LanguageTask, perplexity, token_losses
from orchestrator.training.trainer import Trainer, train
from orchestrator.trial.trial import Trial


class Pretraining(LanguageTask):
    def __init__(self, config: Config, trial: Trial) -> None:
        self.config, self.seed, self.form = config, trial.seed, Parametrization(config.model)
        self.corpus = data.load(config, trial)
        self.examples, self.mean_tokens = self.corpus.train, config.length
        self.fingerprint = digest([self.corpus.key, len(self.corpus.train), config.length])
        self.context, self.end_of_text = config.length, self.corpus.end_of_text
        options: Train = config.train
        self.compiles_loss = options.compile and trial.device.type == "cuda"

    def build_model(self) -> model.GPT:
        with torch.device("meta"):
            return model.GPT(self.config.model, self.corpus.vocabulary)

    def initialize(self, gpt: model.GPT) -> None:
        model.initialize(gpt, self.seed)

    def blocks(self, gpt: model.GPT) -> Sequence[torch.nn.Module]:
        return list(gpt.blocks)

    def factors(self, name: str) -> Factors:
        options: Optimizer = self.config.optimizer
        return self.form.factors(name, options.algorithm)

    def layers(self, gpt: model.GPT) -> Layered:
        costs_nothing = {"depth", "init_std", "parametrization", *MUP_KEYS}
        signature = digest([gpt.shape.model_dump(exclude=costs_nothing), self.corpus.vocabulary])
        return Layered(model.split(gpt), signature, lambda size: self.examples.batch(range(size)))

    def outputs(self, gpt: Any, batch: Batch) -> torch.Tensor:
        return gpt(batch["input_ids"], for_loss=True)

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        total, count = trainer.predict(self.corpus.validation, token_losses).sum(0).tolist()
        return {"eval/loss": total / count, "eval/perplexity": perplexity(total / count)}

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        shutil.copytree(self.corpus.tokenizer, folder, dirs_exist_ok=True)
        save_file(model.to_transformers(self.form.folded(weights)), folder / "model.safetensors", {"format": "pt"})
        config = model.transformers_config(self.config.model, self.corpus.vocabulary, self.end_of_text)
        (folder / "config.json").write_text(json.dumps(config, indent=1))

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        weights = model.from_transformers(super().read_export(folder), list(self.build_model().state_dict()))
        return self.form.folded(weights, power=-1)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.corpus.tokenizer / "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def flops_per_token(self, parameters: int) -> float:
        return self.config.model.flops_per_token(parameters, self.context)


def run(config: Config, trial: Trial) -> None:
    train(config, Pretraining(config, trial), trial)
