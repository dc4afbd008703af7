"""Defines the keys under `train`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from orchestrator.core.config import FreeMap, Seconds, Section, Text, key, section
from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.training import starting_point
from orchestrator.training.durations import Duration, Interval, IntervalOrTime, Length
from orchestrator.training.sections.evaluator import Evaluator

PASSES_PER_STAGE = 4  # equal stages of a pipeline are then busy for four fifths of a step, or more
FP32_BYTES = 4
MAX_GRADIENT_SHARE = 0.25  # of a device's memory, that a sharded model's whole gradients may take by default


class Load(Section):
    """The keys that start a trial from a checkpoint of another run."""

    path: Text | None = key(None, "A checkpoint, or a folder of them, to start from.")
    strategy: Literal["if_available", "always", "never"] | None = key(
        None,
        "`always` fails when there is nothing to load, and is the default where `path` is given. "
        "`if_available` then starts fresh, and `never` ignores `path`.",
    )
    optimizer: bool | None = key(
        None, "True requires its optimizer state, and false ignores it. By default, if present."
    )
    trainer: bool | None = key(None, "The same for the step, the data position and the random state.")

    def folder(self) -> Path | None:
        """Return the checkpoint or the exported weights to start from, or None if training starts fresh.

        Raises TrialError if there must be some, and there are none. A path on S3 gives None until it is fetched.
        """
        if self.strategy == "always" and not self.path:
            raise TrialError("train.load.strategy is always, so train.load.path is required.")
        if self.strategy == "never" or not self.path or "://" in self.path:
            return None
        folder = starting_point.find_latest(Path(self.path))
        if folder is None and self.strategy != "if_available":
            raise TrialError(self._describe_absence(Path(self.path)))
        return folder

    @staticmethod
    def _describe_absence(path: Path) -> str:
        advice = "To start fresh when there is nothing to load, set train.load.strategy to if_available."
        return f"train.load.path: {starting_point.describe_absence(path)} {advice}"

    def check(self) -> Iterator[Finding]:
        """Yield a finding if there is nothing to load."""
        try:
            folder = self.folder()
        except TrialError as error:
            yield Finding(key="train.load.path" if self.path else "train.load", message=str(error))
            return
        if folder is None and self.strategy == "if_available" and self.path and "://" not in self.path:
            absence = starting_point.describe_absence(Path(self.path))
            yield Finding(key="train.load.path", message=f"{absence} Training starts fresh.", level=Level.WARNING)


class CallbackConfig(Section):
    """The keys of one entry under `train.callbacks`."""

    target: str = key(..., "`file.py:Class` or `package.module:Class`, a subclass of `Callback`.", alias="class")
    args: FreeMap = key({}, "Keyword arguments for it.")
    priority: int | None = key(None, "Higher ones run first. By default the class's own.")


class Bookkeeping(Section):
    """The keys that say how training metrics are reduced and delivered."""

    background: bool | None = key(
        None, "Reduce and deliver metrics on a thread. By default, where possible.", alias="async"
    )
    soft_timeout: Seconds = key(30.0, "Warn when one such operation takes longer.")


class Train(Section):
    """The keys of the training loop."""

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
        """Whether the strategy shards the model's weights over the workers."""
        return self.strategy in ("zero2", "zero3")

    def reduces_once_per_step(self, trainable_parameters: int, device_bytes: float) -> bool:
        """Tell whether a sharded model reduces its gradients only after a step's last pass, and not after every pass.

        Each worker then holds unsharded 32-bit gradients, so by default this is done only if those fit easily.
        """
        if self.reduce_gradients:
            return self.reduce_gradients == "step"
        return FP32_BYTES * trainable_parameters <= device_bytes * MAX_GRADIENT_SHARE

    def skips(self, step: int) -> bool:
        """Tell whether this step lies in one of the ranges of `skip_steps`."""
        return any(start <= step < stop for start, stop in self.skip_steps)

    def pass_size(self, workers: int) -> int:
        """Return the most examples in one of a worker's forward passes during training."""
        if self.strategy != "pipeline":
            worker_share = math.ceil(self.batch_size / workers)
            return min(self.micro_batch_size or self.batch_size, worker_share)
        # A pipeline's stages overlap only if a step has several passes for each of them.
        passes = PASSES_PER_STAGE * workers if workers > 1 else 1
        return min(self.micro_batch_size or math.ceil(self.batch_size / passes), self.batch_size)

    def eval_size(self, workers: int) -> int:
        """Return the most examples in one of a worker's forward passes during an evaluation."""
        if self.eval_batch_size:
            return self.eval_batch_size
        if self.micro_batch_size and self.strategy != "pipeline":
            return self.micro_batch_size  # an evaluation is not limited to the worker's share of a batch
        return self.pass_size(workers)
