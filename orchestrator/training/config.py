"""Defines the base of the built-in recipes' configurations, with the rules that span several sections."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import ClassVar, Self

from orchestrator.core import usercode
from orchestrator.core.config import as_list, section
from orchestrator.core.findings import Finding, Level
from orchestrator.core.metric_names import FLOPS, PARAMETERS, TOKENS
from orchestrator.core.recipe_config import HubName, RecipeConfig
from orchestrator.core.values import flatten, is_within
from orchestrator.data import tables
from orchestrator.training import durations
from orchestrator.training.data_paths import reuse_of_test
from orchestrator.training.sections.data import SPLITS, Data
from orchestrator.training.sections.optimizer import DEFAULT_COOLDOWN, Optimizer
from orchestrator.training.sections.train import Train

# The keys and sections that can change how much memory a trial needs.
MEMORY_KEYS = (
    "model",
    "data",
    "lora",
    "generation",
    "pipeline",
    "optimizer.name",
    "optimizer.class",
    "evaluation.metric",
    "train.strategy",
    "train.precision",
    "train.compile",
    "train.activation_checkpointing",
    "train.micro_batch_size",
    "train.eval_batch_size",
    "train.reduce_gradients",
)


class TrainingConfig(RecipeConfig):
    """The keys that every recipe on the shared trainer has. A recipe changes a default by subclassing a section."""

    reports: ClassVar[tuple[str, ...]] = ("eval/loss",)  # the metrics of the recipe's own evaluation
    causal: ClassVar[bool] = False  # whether it trains a language model, to which `train.evaluators` apply

    data: Data = section(Data)
    train: Train = section(Train)
    optimizer: Optimizer = section(Optimizer)

    _folds: int | None = None  # only the driver knows it. A running trial has `trial.folds`

    @property
    def planned_folds(self) -> int | None:
        """The spec's number of folds, if it has any."""
        return self._folds

    def under_folds(self, folds: int) -> Self:
        config = self.model_copy()
        config._folds = folds
        return config

    def inactive(self) -> Iterator[str]:
        """Yield the keys and sections that have no effect under the other keys' values."""
        yield from self.optimizer.inactive()
        if not self.data.path:
            yield "data.revision"
        if self.data.validation or self.planned_folds:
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
        names = [PARAMETERS, TOKENS, FLOPS]
        if self.train.duration != durations.ZERO:
            names.append("train/loss")
        if self.train.eval_every != "never":
            names.extend(self.reports)
            for name, evaluator in self.train.evaluators.items():
                names.extend(evaluator.metrics(name))
        return frozenset(names)

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        """Yield a finding for each rule across keys that the configuration breaks."""
        train = self.train
        if not (self.data.train or self.data.path):
            yield Finding(key="data", message="data.train or data.path is required.")
        yield from self._check_training_on_validation()
        yield from self._check_test_split_on_hub()
        if train.batch_size < workers and train.strategy != "pipeline":
            yield Finding(
                key="train.batch_size",
                message=f"train.batch_size is {train.batch_size}, but each of the {workers} workers needs an example. "
                f"Raise it to {workers}, or use fewer workers.",
            )
        if any(start >= stop for start, stop in train.skip_steps):
            yield Finding(
                key="train.skip_steps", message="train.skip_steps takes ranges [start, stop) with start below stop."
            )
        if train.sharded:
            yield from self._check_sharding(workers)
        yield from self.optimizer.check()
        yield from self._check_schedule()
        yield from train.load.check()
        yield from self._check_callbacks()
        yield from self._check_evaluators()

    def _check_training_on_validation(self) -> Iterator[Finding]:
        key = "data.train_on_validation"
        if not self.data.train_on_validation:
            return
        if self.planned_folds:
            yield Finding(key=key, message=f"{key} would train on the fold that is held out. Remove it, or folds.")
        elif self.train.eval_every != "never":
            yield Finding(key=key, message=f"{key} makes the scores look better than they are.", level=Level.WARNING)

    def _check_test_split_on_hub(self) -> Iterator[Finding]:
        """Yield an error if `data.test` names a part of a hub data set that also trains or selects."""
        data = self.data
        if not data.path or not data.test:
            return
        for split in ("train", "validation"):
            given = getattr(data, split)
            # A slice, such as `train[:10%]`, overlaps its whole split. Two slices are compared by their rows later.
            used = set(as_list(given or split))
            for name in as_list(data.test):
                if name in used or name.partition("[")[0] in used:
                    yield Finding(
                        key="data.test", message=f"data.test has {name}, which {reuse_of_test(split, given)}."
                    )

    def _check_sharding(self, workers: int) -> Iterator[Finding]:
        strategy = self.train.strategy
        if self.optimizer.algorithm == "adamw8bit":
            yield Finding(
                key="optimizer.name", message=f"adamw8bit cannot be sharded by {strategy}. Use adamw, or ddp."
            )
        if workers == 1:
            yield Finding(
                key="train.strategy", message=f"{strategy} on one worker shards nothing.", level=Level.WARNING
            )

    def _check_schedule(self) -> Iterator[Finding]:
        """Warn of a warmup or a cooldown that does not fit into the run, where the units allow a comparison."""
        warmup_fraction = self._share_of_run(self.optimizer.warmup)
        if warmup_fraction is None:
            return
        if warmup_fraction > 1:
            yield Finding(
                key="optimizer.warmup", message="optimizer.warmup is longer than train.duration.", level=Level.WARNING
            )
        if self.optimizer.schedule != "wsd":
            return
        cooldown_fraction = self._share_of_run(self.optimizer.decay or DEFAULT_COOLDOWN)
        if cooldown_fraction is not None and warmup_fraction + cooldown_fraction > 1:
            yield Finding(
                key="optimizer.decay",
                message="The cooldown, optimizer.decay, reaches into the warmup, so it is shortened.",
                level=Level.WARNING,
            )

    def _share_of_run(self, duration: str) -> Fraction | None:
        """Return a duration as a fraction of `train.duration`.

        Return None if the run has no steps, or if the two have different units, such as steps and epochs.
        """
        part = durations.parse(duration)
        run = durations.parse(self.train.duration)
        if not run.amount:
            return None
        if part.unit == "%":
            return part.amount / 100
        return part.amount / run.amount if part.unit == run.unit else None

    def _check_callbacks(self) -> Iterator[Finding]:
        for name, callback in self.train.callbacks.items():
            problem = usercode.find_problem(callback.target)
            if problem:
                yield Finding(key=f"train.callbacks.{name}.class", message=f"train.callbacks.{name}: {problem}")

    def _check_evaluators(self) -> Iterator[Finding]:
        for name, evaluator in self.train.evaluators.items():
            prefix = f"train.evaluators.{name}"
            if not self.causal:
                yield Finding(key=prefix, message="train.evaluators need a language model, as in gpt or chat.")
            yield from evaluator.check(prefix)

    def check_columns(self, columns_by_key: Mapping[str, str | None]) -> Iterator[Finding]:
        """Yield a finding for each named column that a local table lacks.

        `columns_by_key` maps a dotted key, such as `data.text`, to the column that it names, or to None if it is unset.
        """
        keys_by_column = {column: dotted_key for dotted_key, column in columns_by_key.items() if column}
        for split in SPLITS:
            for error in tables.missing_columns(getattr(self.data, split), keys_by_column):
                dotted_key = keys_by_column.get(error.column or "", f"data.{split}")
                yield Finding(key=dotted_key, message=f"{dotted_key}: {error}")

    def hub_names(self) -> Iterator[HubName]:
        if self.data.path:
            yield HubName(key="data.path", kind="dataset", name=self.data.path, revision=self.data.revision)

    def precision(self, device: str, has_bf16: bool) -> str:
        """Return the precision to train in: the spec's, or else the default for this kind of device."""
        if self.train.precision:
            return self.train.precision
        return "bf16" if device != "cpu" and has_bf16 else "fp32"

    def max_micro_batch_size(self, workers: int) -> int:
        """Return the most examples in any of a worker's forward passes, in training or in an evaluation."""
        return max(self.train.pass_size(workers), self.train.eval_size(workers))

    def with_micro_batch_limit(self, max_examples: int, workers: int) -> Self:
        """Return a copy in which no pass takes more than `max_examples`, to retry a trial that ran out of memory.

        Unless the spec sets `train.reduce_gradients`, the copy also reduces a sharded model's gradients after every
        pass, so that no worker keeps unsharded gradients. At one example it also recomputes activations, if the spec
        leaves that open.
        """
        changes: dict[str, object] = {
            "micro_batch_size": min(self.train.pass_size(workers), max_examples),
            "eval_batch_size": min(self.train.eval_size(workers), max_examples),
            "reduce_gradients": self.train.reduce_gradients or "micro_batch",
        }
        if max_examples == 1 and self.train.activation_checkpointing is None:
            changes["activation_checkpointing"] = True
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})

    def memory_keys(self) -> dict[str, object]:
        """Return the dotted keys that decide how much memory the trial needs, with their values.

        Floats are left out, because a rate or a probability is never a size.
        """
        values = flatten(self.model_dump(by_alias=True))
        return {
            dotted_key: value
            for dotted_key, value in values.items()
            if is_within(dotted_key, MEMORY_KEYS) and not isinstance(value, float)
        }

    def tokens_per_step(self) -> int | None:
        """Return the number of tokens in a step, or None if that depends on the data."""
        return None
