"""Defines the keys of the recipe `gpt`."""

import filecmp
import functools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from orchestrator.core.config import Section, Text, as_list, key, section
from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.core.recipe_config import HubName
from orchestrator.data import tables
from orchestrator.data.faults import Faults
from orchestrator.data.streams import ARCHIVES
from orchestrator.recipes.gpt import saved
from orchestrator.recipes.gpt.saved import MUP_KEYS
from orchestrator.training.config import TrainingConfig
from orchestrator.training.pipeline.config import Pipeline
from orchestrator.training.sections.data import SPLITS
from orchestrator.training.sections.data import Data as SharedData
from orchestrator.training.sections.defaults import with_defaults
from orchestrator.training.sections.model import is_hub_name
from orchestrator.training.sections.optimizer import Optimizer as SharedOptimizer
from orchestrator.training.sections.train import Train as SharedTrain

GPT2_VOCABULARY = 50_257
GUESSED_CHAR_VOCABULARY = 100
TOKEN_FILE_SUFFIXES = (".bin", ".npy")
MAX_COMPARED_BYTES = 2**26  # larger files with the same content are found when the data is prepared

if TYPE_CHECKING:  # a type checker cannot follow classes that are made at run time, and defaults change no type
    _DataWithDefaults = SharedData
    Train = SharedTrain
    Optimizer = SharedOptimizer
else:
    _DataWithDefaults = with_defaults(SharedData, validation_fraction=0.05)
    Train = with_defaults(SharedTrain, duration="10000 steps", batch_size=120, log_every="5 steps", eval_every="10%")
    Optimizer = with_defaults(
        SharedOptimizer, lr=6e-4, weight_decay=0.1, betas=(0.9, 0.95), schedule="cosine", min_lr_ratio=0.1, warmup="15%"
    )


class Model(Section):
    """The keys that give a GPT's shape and parametrization."""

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

    @property
    def block_weights(self) -> int:
        """The number of parameters in one block's matrices: 4 width² for attention, and 8 width² for the MLP."""
        return 12 * self.width**2

    def parameters(self, vocabulary: int) -> int:
        """Return the number of parameters in the model, for a vocabulary of this size."""
        layer_norm = 2 * self.width
        biases = 9 * self.width if self.bias else 0  # 3 widths for qkv, 4 for the MLP's first layer, 1 for each output
        block = self.block_weights + 2 * layer_norm + biases
        token_tables = 1 if self.tie_embeddings else 2
        embeddings = (token_tables * vocabulary + self.context) * self.width
        return embeddings + self.depth * block + layer_norm

    def flops_per_token(self, parameters: int, length: int) -> float:
        """Return the FLOPs of the forward and backward pass for one token, in sequences of this length."""
        attention = 12 * self.depth * self.width * length
        return 6 * parameters + attention


class Data(_DataWithDefaults):
    """The keys that give a GPT's text, and say how it is cut into examples."""

    tokenizer: Text = key("gpt2", "A hub name, a folder, or `char`.")
    tokenizer_revision: Text = key("main", "Its branch, tag or commit on the hub.")
    text: Text = key("text", "The column that holds a table's documents.")
    sequence_length: PositiveInt | None = key(None, "Tokens in an example. By default `model.context`.")

    @property
    def has_hub_tokenizer(self) -> bool:
        """Whether the tokenizer comes from the hub, and not from a folder or from the text's own characters."""
        return self.tokenizer != "char" and is_hub_name(self.tokenizer)

    def repeats(self, split: str, others: Sequence[str]) -> bool:
        """Tell whether each file or hub split of one split is in the others too, by its name or by its content."""
        names = as_list(getattr(self, split) or [])
        other_names = [name for other in others for name in as_list(getattr(self, other) or [])]
        return bool(names) and all(any(_is_same_data(name, other) for other in other_names) for name in names)

    def describe_all_rows(self, split: str) -> str:
        """Return "N of N rows" where counting them is quick, and otherwise "All rows". A text file is one row."""
        files = tables.local_files(getattr(self, split))
        if not files or sum(os.path.getsize(file.path) for file in files) > MAX_COMPARED_BYTES:
            return "All rows"
        try:
            count = sum(_count_documents(file, self.text) for file in files)
        except TrialError:  # another check tells what is wrong with the table
            return "All rows"
        return f"{count:,} of {count:,} rows"


@functools.cache
def _count_documents(file: tables.LocalFile, column: str) -> int:
    if tables.suffix(file.path) not in tables.SUFFIXES:
        return 1
    return sum(1 for text in tables.texts(tables.Files(file.path), column, Faults()) if text)


class Config(TrainingConfig):
    """The keys of one trial of the recipe `gpt`."""

    causal = True
    reports = ("eval/loss", "eval/perplexity")

    model: Model = section(Model)
    data: Data = section(Data)
    train: Train = section(Train)
    optimizer: Optimizer = section(Optimizer)
    pipeline: Pipeline = section(Pipeline)

    @property
    def sequence_length(self) -> int:
        """The number of tokens in an example."""
        return self.data.sequence_length or self.model.context

    @property
    def likely_vocabulary(self) -> int:
        """The size of the vocabulary, or a guess at it where only the tokenizer could tell."""
        return likely_vocabulary(self.model, self.data.tokenizer)

    def inactive(self) -> Iterator[str]:
        yield from super().inactive()
        yield from self.pipeline.inactive()
        if self.model.parametrization != "mup":
            yield from (f"model.{name}" for name in MUP_KEYS)
        if self.data.sequence_length == self.model.context:
            yield "data.sequence_length"
        if not self.data.has_hub_tokenizer:
            yield "data.tokenizer_revision"

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        """Yield a finding for each rule across keys that the configuration breaks, and for each unusable data file."""
        yield from super().check(workers, accelerator)
        yield from self.pipeline.check(self.train, workers)
        yield from self.conflicts_with_saved_weights()
        model = self.model
        if model.width % model.heads:
            yield Finding(
                key="model.heads" if "heads" in model.model_fields_set else "model.width",
                message=f"model.heads is {model.heads}, which does not divide model.width, {model.width}. "
                "Change one, or add `where: model.width % model.heads == 0`.",
            )
        if model.parametrization == "mup":
            yield from self._check_mup()
        else:
            yield from self._check_unused_mup_keys()
        if self.sequence_length > model.context:
            yield Finding(
                key="data.sequence_length",
                message=f"data.sequence_length is {self.sequence_length}, above model.context, {model.context}.",
            )
        for split in SPLITS:
            for path in as_list(getattr(self.data, split) or []):
                yield from self._check_data_file(f"data.{split}", path)
        yield from self._check_repeated_files()

    def _check_repeated_files(self) -> Iterator[Finding]:
        """Yield an error for a split that would have nothing left to score, since other splits have all its files."""
        if tables.local_files(self.data.test) and self.data.repeats("test", ["train", "validation"]):
            yield Finding(
                key="data.test",
                message=f"{self.data.describe_all_rows('test')} of data.test also occur in the training or the "
                "validation data, so none is left to score. Give it other rows.",
            )
        scores_validation = self.train.eval_every != "never" and not self.planned_folds
        leaves_copies_out = scores_validation and not self.data.train_on_validation
        if leaves_copies_out and self.data.repeats("validation", ["train"]):
            yield Finding(
                key="data.validation",
                message=f"{self.data.describe_all_rows('validation')} of data.validation also occur in data.train, "
                "so none is left to score. "
                "Give it other rows, or leave it out to have the end of the training data held out.",
            )

    def conflicts_with_saved_weights(self) -> list[Finding]:
        """Return an error for each key that contradicts the weights of `train.load.path`, if those are at hand."""
        try:
            folder = self.train.load.folder()
            return list(saved.conflicts(self.model.model_dump(), folder)) if folder else []
        except TrialError:  # there is nothing to load, or it cannot be read. Loading it says so
            return []

    def _check_mup(self) -> Iterator[Finding]:
        """Yield a finding if muP lacks its base width, or has no rules for the optimizer."""
        optimizer = self.optimizer
        # Unlike AdamW, these two add the weight decay to the gradient.
        couples_weight_decay = optimizer.name in ("adam", "rmsprop") and optimizer.weight_decay
        if not self.model.base_width:
            yield Finding(
                key="model.parametrization", message="mup needs model.base_width: the width of the model that is tuned."
            )
        elif optimizer.algorithm in ("sgd", "adadelta"):
            yield Finding(key="optimizer.name", message=f"mup has no rules for {optimizer.name}. Use adamw or muon.")
        elif optimizer.target or couples_weight_decay:
            name = optimizer.algorithm.lstrip(":")
            yield Finding(
                key="model.parametrization",
                message=f"mup scales {name} as it does AdamW, so its settings may not transfer.",
                level=Level.WARNING,
            )

    def _check_unused_mup_keys(self) -> Iterator[Finding]:
        """Warn of muP's keys in a spec that never mentions the parametrization, which is likely an oversight."""
        written_keys = self.model.model_fields_set
        if "parametrization" in written_keys:
            return
        for name in MUP_KEYS:
            if name in written_keys:
                yield Finding(
                    key=f"model.{name}",
                    message=f"model.{name} has no effect without `model.parametrization: mup`.",
                    level=Level.WARNING,
                )

    def _check_data_file(self, split_key: str, path: str) -> Iterator[Finding]:
        """Yield a finding for a table without the text column, tokens without their tokenizer, or an empty file."""
        suffix = tables.suffix(path)
        if suffix in ARCHIVES:  # it may hold plain text
            return
        if suffix in tables.SUFFIXES:
            for error in tables.missing_columns(path, [self.data.text]):
                yield Finding(key="data.text" if error.column else split_key, message=f"{split_key}: {error}")
        elif suffix in TOKEN_FILE_SUFFIXES and self.data.tokenizer == "char":
            yield Finding(
                key=split_key, message=f"{split_key} holds tokens, so data.tokenizer must name their tokenizer."
            )
        elif os.path.isfile(path) and not os.path.getsize(path):
            yield Finding(key=split_key, message=f"{split_key}: {path} is empty.")

    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.sequence_length

    def preload(self) -> list[str]:
        return ["orchestrator.recipes.gpt.run", "torch._dynamo", *self.pipeline.preload(self.train)]

    def hub_names(self) -> Iterator[HubName]:
        yield from super().hub_names()
        data = self.data
        if data.has_hub_tokenizer:
            yield HubName(key="data.tokenizer", kind="model", name=data.tokenizer, revision=data.tokenizer_revision)


def _is_same_data(name: str, other_name: str) -> bool:
    """Tell whether two names are equal, or are those of small local files with the same content."""
    if name == other_name:
        return True
    are_local = all(os.path.isabs(path) and os.path.isfile(path) for path in (name, other_name))
    return are_local and os.path.getsize(name) <= MAX_COMPARED_BYTES and filecmp.cmp(name, other_name, shallow=False)


def likely_vocabulary(model: Model, tokenizer: str) -> int:
    """Return `model.vocab_size`, or else a guess that needs no tokenizer: any but `char` is taken to be GPT-2's."""
    if model.vocab_size:
        return model.vocab_size
    return GUESSED_CHAR_VOCABULARY if tokenizer == "char" else GPT2_VOCABULARY
