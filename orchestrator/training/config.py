"""The keys that the built-in recipes share. A recipe changes a default by subclassing."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, create_model

from orchestrator.core import paths, usercode
from orchestrator.core.config import FreeMap, Seconds, Section, Text, key, section
from orchestrator.core.findings import Finding, Level
from orchestrator.core.metric_names import FLOPS, PARAMETERS, TOKENS
from orchestrator.core.recipe_config import HubName, RecipeConfig
from orchestrator.core.values import flatten, is_within
from orchestrator.data import tables
from orchestrator.training import durations, timing
from orchestrator.training.durations import Duration, Interval, IntervalOrTime, Length
from orchestrator.training.evaluators.config import Evaluator
from orchestrator.training.optimizer_config import Optimizer

FINGERPRINT = 1  # checkpoints hold digests of it, so it stays when the format of prepared data changes
MEMORY_KEYS = ["model", "data", "lora", "generation", "pipeline", "optimizer.name", "optimizer.class"]
MEMORY_KEYS += ["evaluation.metric"]
MEMORY_KEYS += [f"train.{x}" for x in ("strategy", "precision", "compile", "activation_checkpointing")]
MEMORY_KEYS += [f"train.{x}" for x in ("micro_batch_size", "eval_batch_size", "reduce_gradients")]
LOSS_CHUNK = 2**26  # logits that the loss holds in 32 bits at one time
PASSES_PER_STAGE = 4  # equal stages of a pipeline are then busy for four fifths of a step, or more


class Load(Section):
    path: Text | None = key(None, "A checkpoint, or a folder of them, to start from.")
    strategy: Literal["if_available", "always", "never"] = key(
        "if_available", "`always` fails when there is nothing to load, and `never` ignores `path`."
    )
    optimizer: bool | None = key(
        None, "True requires its optimizer state, and false ignores it. By default, if present."
    )
    trainer: bool | None = key(None, "The same for the step, the data position and the random state.")


class CallbackConfig(Section):
    target: str = key(..., "`file.py:Class` or `package.module:Class`, a subclass of `Callback`.", alias="class")
    args: FreeMap = key({}, "Keyword arguments for it.")
    priority: int | None = key(None, "Higher ones run first. By default the class's own.")


class Bookkeeping(Section):
    background: bool | None = key(
        None, "Reduce and deliver metrics on a thread. By default, where possible.", alias="async"
    )
    soft_timeout: Seconds = key(30.0, "Warn when one such operation takes longer.")


class Train(Section):
    duration: Length = key("1 epoch", "The length of the run and of the schedule. Zero only evaluates.")
    hard_stop: Duration | None = key(None, "End here, successfully, without changing the schedule.")
    batch_size: PositiveInt = key(32, "Examples for each optimizer step, over all workers.")
    micro_batch_size: PositiveInt | None = key(
        None,
        "Examples for each worker and pass. "
        "By default its whole share, or under `pipeline` up to four passes for each worker.",
    )
    shuffle: bool = key(True, "Reshuffle in every epoch.")
    drop_last: bool = key(True, "Drop an epoch's short last batch.")
    loader_workers: NonNegativeInt = key(0, "Processes that load data for each worker.")
    precision: Literal["fp32", "bf16", "fp16"] | None = key(
        None, "By default `bf16` where the device has it, else `fp32`."
    )
    grad_clip: NonNegativeFloat = key(1.0, "The limit on the gradient's global L2 norm. Zero is off.")
    skip_steps: list[tuple[PositiveInt, PositiveInt]] = key([], "Ranges `[start, stop)` of steps that make no update.")
    strategy: Literal["ddp", "zero2", "zero3", "pipeline"] = key("ddp", "How the workers share the model.")
    reduce_gradients: Literal["step", "micro_batch"] | None = key(
        None,
        "How often `zero2` and `zero3` reduce. Once a `step` keeps whole gradients on each worker, "
        "and is the default where those take at most a quarter of its device.",
    )
    compile: bool = key(False, "Use `torch.compile`.")
    activation_checkpointing: bool = key(False, "Recompute each block's activations in the backward pass.")
    find_unused_parameters: bool = key(False, "Passed to DDP.")
    log_every: Interval = key("10 steps", "How often buffered metrics are sent. Every step's values are kept.")
    log_all_ranks: bool = key(False, "Every rank prints progress, not only the first.")
    eval_every: Interval = key("20%", "An evaluation also runs at the last step. `never` turns all of them off.")
    eval_at_start: bool = key(False, "Also evaluate before the first step.")
    eval_batch_size: PositiveInt | None = key(None, "For each worker. By default the micro batch.")
    checkpoint_every: IntervalOrTime = key("10m", "How often to write a checkpoint to resume from, or `never`.")
    cancel_check_every: Interval = key("25 steps", "How often several workers agree on whether to stop.")
    load: Load = section(Load)
    bookkeeping: Bookkeeping = section(Bookkeeping)
    callbacks: dict[str, CallbackConfig] = key({}, "Names mapped to `class`, `args` and `priority`.")
    evaluators: dict[str, Evaluator] = key({}, "Names mapped to evaluators of `type: lm` or `type: choice`.")

    @property
    def sharded(self) -> bool:
        return self.strategy in ("zero2", "zero3")

    def holds_gradients(self, trainable: int, device_bytes: float) -> bool:
        """Whether a sharded model's gradients stay whole, in 32 bits, until a step's last pass."""
        return self.reduce_gradients == "step" if self.reduce_gradients else 4 * trainable <= device_bytes / 4

    def pass_size(self, workers: int) -> int:
        """The examples in a worker's forward pass. A pipeline's stages overlap only if a step has several for each."""
        if self.strategy == "pipeline":
            passes = PASSES_PER_STAGE * workers if workers > 1 else 1
            return min(self.micro_batch_size or math.ceil(self.batch_size / passes), self.batch_size)
        return min(self.micro_batch_size or self.batch_size, math.ceil(self.batch_size / workers))

    def eval_size(self, workers: int) -> int:
        """The same in an evaluation."""
        unshared = self.strategy != "pipeline" and self.micro_batch_size
        return self.eval_batch_size or unshared or self.pass_size(workers)


class Data(Section):
    path: Text | None = key(
        None, "A hub data set or a folder. `train` and `validation` then name splits or files in it."
    )
    revision: Text = key("main", "A branch, tag or commit of a hub data set. It is pinned at a sweep's first run.")
    train: Text | list[Text] | None = key(
        None, "A file, a folder, a glob or a list of them, local or `s3://`. With `path`, by default the split `train`."
    )
    validation: Text | list[Text] | None = key(
        None, "Likewise. With `path`, by default the split `validation`, where it exists."
    )
    skip_invalid: bool = key(False, "Leave unusable rows out, and warn of how many. By default they are an error.")
    validation_fraction: float = key(0.1, "The share held out when there is no validation data.", gt=0, lt=1)

    def shaping(self, names: Collection[str], newer: Collection[str]) -> dict[str, Any]:
        """These keys, for a fingerprint. `newer` ones count only when set, so that older checkpoints still resume."""
        unset = {name for name in (*newer, "skip_invalid") if not getattr(self, name)}
        return self.model_dump(include=set(names) - unset)


def defaults(base: type[Section], **changed: Any) -> Any:
    """A subclass of a section in which only these defaults differ."""
    fields: dict[str, Any] = {
        name: (base.model_fields[name].rebuild_annotation(), key(value, base.model_fields[name].description or ""))
        for name, value in changed.items()
    }
    return create_model(base.__name__, __base__=base, **fields)


class TrainingConfig(RecipeConfig):
    reports: ClassVar[tuple[str, ...]] = ("eval/loss",)
    causal: ClassVar[bool] = False  # whether the `lm` and `choice` evaluators apply

    data: Data = section(Data)
    train: Train = section(Train)
    optimizer: Optimizer = section(Optimizer)

    def inactive(self) -> Iterator[str]:
        yield from self.optimizer.inactive()
        if not self.data.path:
            yield "data.revision"
        if self.data.validation:
            yield "data.validation_fraction"
        if self.train.strategy != "ddp" or self.train.activation_checkpointing:
            yield "train.find_unused_parameters"
        if not self.train.sharded:
            yield "train.reduce_gradients"
        if self.train.strategy != "pipeline":
            yield "pipeline"
        if not self.train.load.path or self.train.load.strategy == "never":
            yield "train.load"

    def reported(self) -> frozenset[str]:
        names = ["train/loss"] if self.train.duration != "0 steps" else []
        if self.train.eval_every != "never":
            names += self.reports
            names += [x for name, evaluator in self.train.evaluators.items() for x in evaluator.metrics(name)]
        return frozenset([*names, PARAMETERS, TOKENS, FLOPS])

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        train, optimizer = self.train, self.optimizer
        if not (self.data.train or self.data.path):
            yield Finding("data", "data.train or data.path is required.")
        if train.batch_size < workers and train.strategy != "pipeline":
            yield Finding(
                "train.batch_size",
                f"train.batch_size is {train.batch_size}, but each of the {workers} workers needs an example. "
                f"Raise it to {workers}, or use fewer workers.",
            )
        if any(start >= stop for start, stop in train.skip_steps):
            yield Finding("train.skip_steps", "train.skip_steps takes ranges [start, stop) with start below stop.")
        if train.sharded:
            if optimizer.algorithm == "adamw8bit":
                yield Finding("optimizer.name", f"adamw8bit cannot be sharded by {train.strategy}. Use adamw, or ddp.")
            if workers == 1:
                yield Finding("train.strategy", f"{train.strategy} on one worker shards nothing.", Level.WARNING)
        yield from optimizer.check()
        (warmup, unit), (length, length_unit) = durations.parse(optimizer.warmup), durations.parse(train.duration)
        if unit == length_unit and warmup > length > 0:
            yield Finding("optimizer.warmup", "optimizer.warmup is longer than train.duration.", Level.WARNING)
        if optimizer.schedule == "wsd" and unit in (length_unit, "%") and length:
            cooldown, own_unit = durations.parse(optimizer.decay or timing.COOLDOWN)
            shares = (x / (100 if of == "%" else length) for x, of in ((warmup, unit), (cooldown, own_unit)))
            if own_unit in (length_unit, "%") and sum(shares) > 1:
                text = "The cooldown, optimizer.decay, reaches into the warmup, so it is shortened."
                yield Finding("optimizer.decay", text, Level.WARNING)
        yield from self._check_load()
        for name, callback in train.callbacks.items():
            if fault := usercode.find_problem(callback.target):
                yield Finding(f"train.callbacks.{name}.class", f"train.callbacks.{name}: {fault}")
        for name, evaluator in train.evaluators.items():
            if not self.causal:
                yield Finding(f"train.evaluators.{name}", "train.evaluators need a language model, as in gpt or chat.")
            yield from evaluator.check(f"train.evaluators.{name}")

    def _check_load(self) -> Iterator[Finding]:
        load = self.train.load
        if load.strategy == "never" or (load.path and ("://" in load.path or os.path.exists(load.path))):
            return
        if load.strategy == "always":
            yield Finding(
                "train.load",
                f"train.load.strategy is always, but there is nothing at {load.path or 'train.load.path'}.",
            )
        elif load.path:
            yield Finding("train.load.path", f"{load.path} does not exist, so training starts fresh.", Level.WARNING)

    def check_columns(self, by_key: Mapping[str, str | None]) -> Iterator[Finding]:
        """That the local tables have the columns which these keys name."""
        keys = {column: name for name, column in by_key.items() if column}
        for split in ("train", "validation"):
            for error in tables.missing_columns(getattr(self.data, split), keys):
                culprit = keys.get(error.column or "", f"data.{split}")
                yield Finding(culprit, f"{culprit}: {error}")

    def hub_names(self) -> Iterator[HubName]:
        if self.data.path:
            yield HubName("data.path", "dataset", self.data.path, self.data.revision)

    def precision(self, device: str, has_bf16: bool) -> str:
        return self.train.precision or ("bf16" if device != "cpu" and has_bf16 else "fp32")

    def max_micro_batch_size(self, workers: int) -> int:
        return max(self.train.pass_size(workers), self.train.eval_size(workers))

    def within(self, examples: int, workers: int) -> Self:
        """After it has run out of memory: with no pass of more than so many examples."""
        train = self.train
        changes = {
            "micro_batch_size": min(train.pass_size(workers), examples),
            "eval_batch_size": min(train.eval_size(workers), examples),
            "reduce_gradients": train.reduce_gradients or "micro_batch",
        }
        return self.model_copy(update={"train": train.model_copy(update=changes)})

    def memory_keys(self) -> dict[str, Any]:
        """A rate or a probability is never a size."""
        values = flatten(self.model_dump(by_alias=True))
        return {key: x for key, x in values.items() if is_within(key, MEMORY_KEYS) and not isinstance(x, float)}

    def tokens_per_step(self) -> int | None:
        """Where the spec alone gives them."""
        return None


def is_hub_name(name: str | None) -> bool:
    return bool(name and paths.HUB_NAME.fullmatch(name))


class PretrainedModel(Section):
    name: Text = key(..., "A hub name or a folder.")
    revision: Text = key("main", "A branch, tag or commit. It is pinned at a sweep's first run.")
    trust_remote_code: bool = key(False, "Let the repository run its own code.")
    pretrained: bool = key(True, "False builds random weights from the model's config.")
