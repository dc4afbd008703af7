"""Describes the recipe `gpt`."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import paths
from orchestrator.core.metric_names import PARAMETERS
from orchestrator.core.paths import PathResolver
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.gpt import memory, narrower, priors, serving
from orchestrator.recipes.gpt.config import Config, Model, likely_vocabulary
from orchestrator.recipes.memory_model import MemoryEstimate
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.recipe import Runner
from orchestrator.recipes.serving import ServedModel
from orchestrator.recipes.shorter_runs import shorter_runs
from orchestrator.recipes.size_model import Lookup, Sibling
from orchestrator.recipes.training_recipe import TrainingMemoryModel, TrainingRecipe, TrainingSizeModel
from orchestrator.training import durations
from orchestrator.training.sections.train import Train

if TYPE_CHECKING:
    from orchestrator.training.dry_run import Outline

FEWEST_PROXY_STEPS = 30  # a shorter run learns little more than how often each token occurs


class GptSizeModel(TrainingSizeModel):
    """Works out a GPT's parameters, tokens and FLOPs from its keys."""

    def parameters(self, lookup: Lookup, sibling: Sibling | None) -> float:
        """Return the number of parameters in the model.

        Unless the spec gives it, the vocabulary's size is unknown until the tokenizer is loaded. It is then worked out
        from `sibling`, a trial that has already run, or else guessed.
        """
        model = _model_shape(lookup)
        tokenizer = lookup("data.tokenizer")
        measured = _measured_vocabulary(sibling, tokenizer) if sibling and not model.vocab_size else None
        return model.parameters(likely_vocabulary(model, tokenizer) if measured is None else measured)

    def tokens(self, lookup: Lookup) -> float | None:
        # The value is not validated yet. `Train` gives it its canonical spelling, in which a bare number has a unit.
        amount, unit = durations.parse(Train(duration=lookup("train.duration")).duration)
        if unit != "step":
            return super().tokens(lookup)
        return float(amount) * lookup("train.batch_size") * _sequence_length(lookup)

    def step_size(self, values: Mapping[str, Any]) -> float:
        return values["train.batch_size"] * _sequence_length(values.__getitem__)

    def token_cost(self, values: Mapping[str, Any]) -> float:
        model = _model_shape(values.get)
        parameters = model.parameters(likely_vocabulary(model, values["data.tokenizer"]))
        return model.flops_per_token(parameters, _sequence_length(values.__getitem__))


class GptMemoryModel(TrainingMemoryModel[Config]):
    """A GPT's shape is all in the spec, so its memory can be estimated without loading anything."""

    def estimate(self, config: Config, workers: int, accelerator: str, device_bytes: float) -> MemoryEstimate:
        return MemoryEstimate(
            parameters=config.model.parameters(config.likely_vocabulary),
            bytes_per_worker=memory.estimate(config, workers, accelerator, device_bytes),
        )


def _model_shape(lookup: Lookup) -> Model:
    """Return a model section with only the keys that its size depends on."""
    names = ("depth", "width", "context", "vocab_size", "bias", "tie_embeddings")
    return Model(**{name: lookup(f"model.{name}") for name in names})


def _sequence_length(lookup: Lookup) -> int:
    return lookup("data.sequence_length") or lookup("model.context")


def _measured_vocabulary(sibling: Sibling, tokenizer: str) -> int | None:
    """Work out the size of the vocabulary from the number of parameters that an earlier trial has reported.

    Return None if that trial reported no such number or set `model.vocab_size` itself, or if only one of the two trials
    uses the tokenizer `char`.
    """
    if PARAMETERS not in sibling.metrics or "model.width" not in sibling.config:
        return None
    model = _model_shape(sibling.config.get)
    if model.vocab_size or (tokenizer == "char") != (sibling.config["data.tokenizer"] == "char"):
        return None
    without_vocabulary = model.parameters(0)
    per_token = model.parameters(1) - without_vocabulary
    return round((sibling.metrics[PARAMETERS] - without_vocabulary) / per_token)


class GptRecipe(TrainingRecipe[Config]):
    """Pretrains a GPT from random weights."""

    config_class = Config
    revision = 2
    data_revision = 1
    size_model = GptSizeModel()
    memory_model = GptMemoryModel()
    serves_model = True
    starter = {
        "data": {"train": "input.txt", "tokenizer": "char"},
        "model": {"depth": 2, "width": 128, "heads": 4, "context": 64},
        "train": {"duration": "500 steps", "batch_size": 32},
        "space": {"optimizer.lr": {"search": "recommended"}},
        "proxy": "auto",
    }

    def priors(self, values: Mapping[str, Any]) -> dict[str, Prior]:
        return priors.priors(values)

    def cheaper_versions(self, values: Mapping[str, Any], axes: Collection[str]) -> list[dict[str, Any]]:
        """Return narrower models under muP, and otherwise shorter runs."""
        tokens_per_step = self.size_model.step_size(values)
        return narrower.narrower_models(values, axes) or shorter_runs(values, axes, FEWEST_PROXY_STEPS, tokens_per_step)

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        if values.get("data.tokenizer") != "char":
            yield "data.tokenizer", paths.folder_or_hub_name

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.gpt.run import run

        return run

    def data_preparer(self) -> Runner[Config]:
        from orchestrator.recipes.gpt.data import prepare

        return prepare

    def tester(self) -> Runner[Config]:
        from orchestrator.recipes.gpt.tester import score_test_rows

        return score_test_rows

    def served_model(self, record: TrialRecord, weights: Path) -> ServedModel:
        return serving.served_model(record)

    def outline(self, config: Config) -> "Outline":
        from orchestrator.recipes.gpt.outline import outline

        return outline(config)
