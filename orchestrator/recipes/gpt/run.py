"""Runs one trial of the recipe `gpt` on the shared trainer."""

import functools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.data.faults import settle
from orchestrator.recipes.gpt import conversion, data, layers, saved
from orchestrator.recipes.gpt.config import Config
from orchestrator.recipes.gpt.model import GPT, initialize
from orchestrator.recipes.gpt.parametrization import Parametrization
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Layered
from orchestrator.training.losses import perplexity, token_losses
from orchestrator.training.optimizers import Multipliers
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.splits import held_out_fold
from orchestrator.training.task import LanguageTask
from orchestrator.training.trainer import train
from orchestrator.trial.trial import Trial


class Pretraining(LanguageTask):
    """The task of predicting each next token of a corpus, with a GPT that starts from random weights."""

    def __init__(self, config: Config, trial: Trial) -> None:
        self.config = config
        self.seed = trial.seed
        self.parametrization = Parametrization(config.model)
        self.corpus = data.load(config, trial)
        self._vocabulary = trial.cached(self.corpus.tokenizer, lambda: saved.vocabulary_digest(self.corpus.tokenizer))
        self._require_fitting_weights()
        self.examples = self.corpus.train
        fold = held_out_fold(trial) or ()
        self.fingerprint = digest([self.corpus.key, len(self.corpus.train), config.sequence_length, *fold])
        self.mean_tokens = config.sequence_length
        self.context = config.sequence_length
        self.end_of_text = self.corpus.end_of_text
        self.compiles_loss = config.train.compile and trial.device.type == "cuda"

    def _require_fitting_weights(self) -> None:
        """Raise TrialError if `train.load.path` holds the weights of another model, or those for another tokenizer."""
        folder = self.config.train.load.folder()
        if folder:
            settle(self.config.conflicts_with_saved_weights())
            saved.require_same_vocabulary(self._vocabulary, folder)

    def describe(self) -> dict[str, object]:
        return {"vocabulary": self._vocabulary}

    def build_model(self) -> GPT:
        with torch.device("meta"):
            return GPT(self.config.model, self.corpus.vocabulary)

    def initialize(self, model: GPT) -> None:
        initialize(model, self.seed)

    def blocks(self, model: GPT) -> Sequence[nn.Module]:
        return list(model.blocks)

    def optimizer_multipliers(self, name: str) -> Multipliers:
        return self.parametrization.optimizer_multipliers(name, self.config.optimizer.algorithm)

    def layers(self, model: GPT) -> Layered:
        keys_that_change_no_layers_cost = {"depth", "init_std", "parametrization", *saved.MUP_KEYS}
        shape = model.shape.model_dump(exclude=keys_that_change_no_layers_cost)
        return Layered(
            layers=layers.split(model),
            signature=digest([shape, self.corpus.vocabulary]),
            sample=lambda size: self.examples.batch(range(size)),
        )

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return model(batch["input_ids"], for_loss=True)

    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        return loss_metrics(trainer.predict(self.corpus.validation, token_losses))

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write the tokenizer and the model so that transformers loads them as a plain GPT-2."""
        shutil.copytree(self.corpus.tokenizer, folder, dirs_exist_ok=True)
        standard_weights = self.parametrization.to_standard_form(weights)
        save_file(conversion.to_transformers(standard_weights), folder / "model.safetensors", {"format": "pt"})
        model_config = conversion.transformers_config(self.config.model, self.corpus.vocabulary, self.end_of_text)
        (folder / "config.json").write_text(json.dumps(model_config, indent=1))

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        names = self.build_model().state_dict().keys()
        exported = super().read_export(folder)
        if not self.config.model.bias and conversion.has_biases(exported):
            raise TrialError(f"model.bias is false, but {folder} was saved with biases. Set it to true.")
        standard_weights = conversion.from_transformers(exported, names)
        return self.parametrization.from_standard_form(standard_weights)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.corpus.tokenizer / "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def flops_per_token(self, parameters: int) -> float:
        return self.config.model.flops_per_token(parameters, self.context)


def loss_metrics(losses: torch.Tensor) -> dict[str, float]:
    """Return the loss and the perplexity, given each example's summed loss and its number of labels."""
    total_loss, tokens = losses.sum(0).tolist()
    loss = total_loss / tokens
    return {"eval/loss": loss, "eval/perplexity": perplexity(loss)}


def run(config: Config, trial: Trial) -> None:
    """Pretrain a GPT as the trial's configuration says."""
    train(config, Pretraining(config, trial), trial)
