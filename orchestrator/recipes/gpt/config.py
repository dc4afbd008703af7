import os
from collections.abc import Iterator
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from orchestrator.core.config import Section, Text, as_list, key, section
from orchestrator.core.findings import Finding, Level
from orchestrator.core.recipe_config import HubName
from orchestrator.data import tables
from orchestrator.data.streams import ARCHIVES
from orchestrator.training import config as shared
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


class Config(shared.TrainingConfig):
    causal = True
    reports = ("eval/loss", "eval/perplexity")

    model: Model = section(Model)
    data: Data = section(Data)
    train: Train = section(Train)  # type: ignore[valid-type]
    optimizer: Optimizer = section(Optimizer)  # type: ignore[valid-type]
    pipeline: Pipeline = section(Pipeline)

    @property
    def length(self) -> int:
        return self.data.sequence_length or self.model.context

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
        for split, path in (
            (x, path) for x in ("train", "validation") for path in as_list(getattr(self.data, x) or [])
        ):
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
        return likely_vocabulary(self.model, self.data.tokenizer)


def likely_vocabulary(model: Model, tokenizer: str) -> int:
    """Before the tokenizer is at hand, it is taken as GPT-2's, and that of `char` as 100."""
    return model.vocab_size or (100 if tokenizer == "char" else GPT2_VOCABULARY)
