import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from orchestrator.core import paths
from orchestrator.core.config import Section, Text, key, listed, section
from orchestrator.core.recipe import PARAMETERS, Finding, HubName, Level, PathResolver, Sibling
from orchestrator.data import tables
from orchestrator.data.streams import ARCHIVES
from orchestrator.recipes.gpt import memory
from orchestrator.training import config as shared
from orchestrator.training import durations, misreading
from orchestrator.training.pipeline.config import Pipeline

GPT2_VOCABULARY = 50_257
MUP_KEYS = ("base_width", "base_depth", "input_multiplier", "output_multiplier")
TOKEN_FILES = (".bin", ".npy")


class Model(Section):
    depth: PositiveInt = key(12, "Blocks.")
    width: PositiveInt = key(768, "The size of the residual stream.")
    heads: PositiveInt = key(12, "Attention heads. They must divide the width.")
    context: PositiveInt = key(2048, "The size of the position table.")
    vocab_size: PositiveInt | None = key(None, "By default the tokenizer's.")
    dropout: float = key(0.0, "On the embeddings, the attention probabilities and the MLP's output.", ge=0, lt=1)
    bias: bool = key(True, "Biases in the blocks' linear layers.")
    tie_embeddings: bool = key(True, "The output layer shares the token embeddings.")
    init_std: PositiveFloat = key(0.02, "The deviation of the initial weights.")
    parametrization: Literal["standard", "mup"] = key(
        "standard", "Under `mup`, the settings that are best for a narrow model stay best for a wide one."
    )
    base_width: PositiveInt | None = key(None, "The width at which `mup` scales nothing. It requires one.")
    base_depth: PositiveInt | None = key(None, "With this, `mup` scales over depth too.")
    input_multiplier: PositiveFloat = key(1.0, "On the sum of the embeddings, under `mup`.")
    output_multiplier: PositiveFloat = key(1.0, "On the logits, under `mup`.")

    def parameters(self, vocabulary: int) -> int:
        block = 12 * self.width**2 + (13 if self.bias else 4) * self.width
        tables_ = (vocabulary * (1 if self.tie_embeddings else 2) + self.context) * self.width
        return tables_ + self.depth * block + 2 * self.width

    def flops_per_token(self, parameters: int, length: int) -> float:
        return 6 * parameters + 12 * self.depth * self.width * length


class Data(shared.defaults(shared.Data, validation_fraction=0.05)):  # type: ignore[misc]
    tokenizer: Text = key("gpt2", "A hub name, a folder, or `char`.")
    tokenizer_revision: Text = key("main", "Its branch, tag or commit on the hub.")
    text: Text = key("text", "The column that holds a table's documents.")
    sequence_length: PositiveInt | None = key(None, "Tokens in an example. By default `model.context`.")


Train = shared.defaults(shared.Train, duration="10000 steps", batch_size=120, log_every="5 steps", eval_every="10%")
Optimizer = shared.defaults(
    shared.Optimizer, lr=6e-4, weight_decay=0.1, betas=(0.9, 0.95), schedule="cosine", min_lr_ratio=0.1, warmup="15%"
)


def _has_lists(path: str, keys: dict[str, Any]) -> bool:
    """A corpus's first rows tell its type."""
    rows = tables.rows(path, [keys["text"]]) if tables.suffix(path) in tables.SUFFIXES else ()
    return any(isinstance(row[keys["text"]], list | dict | bytes) for _, row in itertools.islice(rows, 1000))


class Config(shared.TrainingConfig):
    name = "gpt"
    corrections = misreading.correction("lists in their data were learned as text", _has_lists)[:1]
    causal = True
    reports = ("eval/loss", "eval/perplexity")
    starter = {
        "data": {"train": "input.txt", "tokenizer": "char"},
        "model": {"depth": 2, "width": 128, "heads": 4, "context": 64},
        "train": {"duration": "500 steps", "batch_size": 32},
        "space": {"optimizer.lr": {"loguniform": [0.0003, 0.01]}},
    }

    model: Model = section(Model)
    data: Data = section(Data)
    train: Train = section(Train)  # type: ignore[valid-type]
    optimizer: Optimizer = section(Optimizer)  # type: ignore[valid-type]
    pipeline: Pipeline = section(Pipeline)

    @property
    def length(self) -> int:
        return self.data.sequence_length or self.model.context

    @classmethod
    def path_keys(cls, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        if values.get("data.tokenizer") != "char":
            yield "data.tokenizer", paths.folder_or_hub_name

    @classmethod
    def parameters_of(cls, lookup: Callable[[str], Any], sibling: Sibling | None) -> float:
        """The vocabulary is not known before the tokenizer is, so it is worked out from the sibling's size."""
        model, tokenizer = _shape(lookup), lookup("data.tokenizer")
        if not model.vocab_size and sibling and PARAMETERS in sibling.metrics and "model.width" in sibling.config:
            theirs = _shape(sibling.config.get)
            if not theirs.vocab_size and (tokenizer == "char") == (sibling.config["data.tokenizer"] == "char"):
                rest = theirs.parameters(0)
                return model.parameters(round((sibling.metrics[PARAMETERS] - rest) / (theirs.parameters(1) - rest)))
        return model.parameters(_likely_vocabulary(model, tokenizer))

    @classmethod
    def tokens_of(cls, lookup: Callable[[str], Any]) -> float | None:
        steps, unit = durations.parse(shared.Train(duration=lookup("train.duration")).duration)
        if unit != "step":
            return super().tokens_of(lookup)
        return float(steps) * lookup("train.batch_size") * (lookup("data.sequence_length") or lookup("model.context"))

    @classmethod
    def step_of(cls, values: Mapping[str, Any]) -> tuple[float, float]:
        model = _shape(values.get)
        length = values["data.sequence_length"] or model.context
        parameters = model.parameters(_likely_vocabulary(model, values["data.tokenizer"]))
        return values["train.batch_size"] * length, model.flops_per_token(parameters, length)

    def inactive(self) -> Iterator[str]:
        yield from super().inactive()
        yield from self.pipeline.inactive()
        if self.model.parametrization != "mup":
            yield from (f"model.{name}" for name in MUP_KEYS)
        if self.data.sequence_length == self.model.context:
            yield "data.sequence_length"
        if self.data.tokenizer == "char" or not shared.is_hub_name(self.data.tokenizer):
            yield "data.tokenizer_revision"

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        yield from super().check(workers, accelerator)
        yield from self.pipeline.check(self.train, workers)
        model = self.model
        if model.width % model.heads:
            yield Finding(
                "model.heads" if "heads" in model.model_fields_set else "model.width",
                f"model.heads is {model.heads}, which does not divide model.width, {model.width}. "
                "Change one, or add `where: model.width % model.heads == 0`.",
            )
        yield from self._check_mup()
        if self.length > model.context:
            yield Finding(
                "data.sequence_length", f"data.sequence_length is {self.length}, above model.context, {model.context}."
            )
        for split, path in ((x, path) for x in ("train", "validation") for path in listed(getattr(self.data, x) or [])):
            if tables.suffix(path) in ARCHIVES:  # it may hold plain text
                continue
            if tables.suffix(path) in tables.SUFFIXES:
                for error in tables.missing_columns(path, [self.data.text]):
                    yield Finding("data.text" if error.column else f"data.{split}", f"data.{split}: {error}")
            elif tables.suffix(path) in TOKEN_FILES and self.data.tokenizer == "char":
                yield Finding(
                    f"data.{split}", f"data.{split} holds tokens, so data.tokenizer must name their tokenizer."
                )
            elif os.path.isfile(path) and not os.path.getsize(path):
                yield Finding(f"data.{split}", f"data.{split}: {path} is empty.")

    def _check_mup(self) -> Iterator[Finding]:
        model, given = self.model, self.model.model_fields_set
        optimizer: shared.Optimizer = self.optimizer
        if model.parametrization != "mup":
            for name in (x for x in MUP_KEYS if x in given and "parametrization" not in given):
                text = f"model.{name} has no effect without `model.parametrization: mup`."
                yield Finding(f"model.{name}", text, Level.WARNING)
        elif not model.base_width:
            yield Finding("model.parametrization", "mup needs model.base_width: the width of the model that is tuned.")
        elif optimizer.algorithm in ("sgd", "adadelta"):
            yield Finding("optimizer.name", f"mup has no rules for {optimizer.name}. Use adamw or muon.")
        elif optimizer.target or (optimizer.name in ("adam", "rmsprop") and optimizer.weight_decay):
            text = f"mup scales {optimizer.algorithm.lstrip(':')} as it does AdamW, so its settings may not transfer."
            yield Finding("model.parametrization", text, Level.WARNING)

    def tokens_per_step(self) -> int:
        options: shared.Train = self.train
        return options.batch_size * self.length

    def preload(self) -> list[str]:
        return ["orchestrator.recipes.gpt.run", "torch._dynamo", *self.pipeline.preload(self.train)]

    def hub_names(self) -> Iterator[HubName]:
        yield from super().hub_names()
        if self.data.tokenizer != "char" and shared.is_hub_name(self.data.tokenizer):
            yield HubName("data.tokenizer", "model", self.data.tokenizer, self.data.tokenizer_revision)

    @property
    def likely_vocabulary(self) -> int:
        return _likely_vocabulary(self.model, self.data.tokenizer)

    def memory(self, workers: int, accelerator: str, device_bytes: float) -> tuple[int, int]:
        parameters = self.model.parameters(self.likely_vocabulary)
        return parameters, memory.estimate(self, workers, accelerator, device_bytes)


def _likely_vocabulary(model: Model, tokenizer: str) -> int:
    """Before the tokenizer is at hand, it is taken as GPT-2's, and that of `char` as 100."""
    return model.vocab_size or (100 if tokenizer == "char" else GPT2_VOCABULARY)


def _shape(lookup: Callable[[str], Any]) -> Model:
    """With only the keys that its size depends on."""
    names = ("depth", "width", "context", "vocab_size", "bias", "tie_embeddings")
    return Model(**{name: lookup(f"model.{name}") for name in names})
