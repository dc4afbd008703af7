"""The training loop that the built-in recipes share."""

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from orchestrator.core.config import parse_seconds
from orchestrator.core.errors import Diverged, MicroBatchTooLarge
from orchestrator.core.metric_names import FLOPS, PARAMETERS, TOKENS
from orchestrator.training import checkpoints, compiler_cache, devices, optimizers, timing
from orchestrator.training.batches import StepData, Steps
from orchestrator.training.callbacks import build_callbacks, unsaved_state
from orchestrator.training.config import TrainingConfig
from orchestrator.training.durations import RunLength, is_wall_time
from orchestrator.training.evaluators.run import Evaluators
from orchestrator.training.metrics import MetricReducer, ThroughputMeter
from orchestrator.training.peers import Peers
from orchestrator.training.schedule import Schedule
from orchestrator.training.strategies import strategy_class
from orchestrator.training.task import Examples, Measure, Task
from orchestrator.trial.randomness import derived_seed, seed_everything, separate_randomness
from orchestrator.trial.trial import Trial


def train(config: TrainingConfig, task: Task, trial: Trial) -> None:
    device = devices.of(trial.device)
    if trial.context.options.max_micro_batch_size:
        config = config.within(trial.context.options.max_micro_batch_size, trial.world_size)
    compiles = trial.context.storage.compiler_cache and (config.train.compile or device.fixed_shapes)
    with compiler_cache.kept(trial, device) if compiles else contextlib.nullcontext():
        trainer = None
        try:
            (trainer := Trainer(config, task, trial)).fit()
        except (RuntimeError, MemoryError) as error:
            size = config.max_micro_batch_size(trial.world_size)
            # No micro batch helps a model that does not fit, but a pipeline begins by timing one.
            began = trainer or config.train.strategy == "pipeline"
            if began and device.has_run_out(error) and (size > 1 or (trainer and trainer.strategy.holds_gradients)):
                raise MicroBatchTooLarge(str(error), math.ceil(size / 2)) from error
            raise


class Trainer:
    def __init__(self, config: TrainingConfig, task: Task, trial: Trial) -> None:
        self.config, self.options, self.task, self.trial = config, config.train, task, trial
        device = devices.of(trial.device)
        precision = config.precision(device.name, device.has_bf16())
        self.peers = Peers(trial, "training")
        self.callbacks = build_callbacks(self.options)
        seed_everything(trial.seed)  # whether data and code were already loaded must not shape the model
        self.model = task.build_model()
        self.size = sum(parameter.numel() for parameter in self.model.parameters())
        self.flops_per_token = task.flops_per_token(self.size)
        matrices = optimizers.block_matrices(self.model, task.blocks(self.model))
        if self.options.duration != "0 steps":
            optimizers.check_groups(
                (name for name, x in self.model.named_parameters() if x.requires_grad), config.optimizer
            )
        self.strategy = strategy_class(self.options.strategy)(config, task, self.model, trial, self.peers, precision)
        seed_everything(derived_seed(trial.seed, trial.rank))  # each rank has its own dropout
        self.parameters = self.strategy.trainable()
        self.optimizer = optimizers.build_optimizer(self.parameters, config.optimizer, matrices, task.factors)
        self.groups_as_built = [dict(group) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(trial.device.type, enabled=precision == "fp16" and task.autocast)
        self.data = Steps(task, self.strategy.options, trial.seed, self.strategy.data_rank, self.strategy.data_size)
        batch = min(self.options.batch_size, len(task.examples))
        self.scale = RunLength(self.data.per_epoch, batch * task.mean_tokens, self.options.duration)
        self.total_steps = self.scale.total
        self.schedule = self._schedule()
        self.position = checkpoints.Position()
        self.evaluators = Evaluators(self)
        peak = device.peak_flops()
        share = self.flops_per_token / (peak * trial.world_size) if peak else None
        self.meter = ThroughputMeter(trial, self.total_steps, trial.rank == 0 or self.options.log_all_ranks, share)
        self.books = MetricReducer(trial, self.options.bookkeeping, self._deliver)
        self._fresh: list[str] = []
        self._reason: str | None = None
        self._diverged: str | None = None
        self._saved_at, self._saved_step = time.monotonic(), -1

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def epoch(self) -> int:
        """From 1."""
        return max(self.step - 1, 0) // self.data.per_epoch + 1

    def record(self, name: str, value: torch.Tensor | float, reduce: str = "mean") -> None:
        """Log a value for this step. The workers' values are reduced by `mean`, `sum`, `max` or `l2`."""
        self.books.record(self.step, name, value, reduce)

    def cancel(self, reason: str) -> None:
        """From any rank. At the next check all ranks evaluate, save and end the trial as cancelled."""
        self._reason = self._reason or reason or "no reason was given"

    def fit(self) -> None:
        try:
            folder = checkpoints.start(self)
            self.trial.context.tell_data_size(self.scale.steps_per_epoch, self.scale.tokens_per_step, self.step)
            if folder:
                self._call("after_load", folder)
            self._call("before_train")
            self._fresh = unsaved_state(self.callbacks)
            reason = self._loop()
            self._call("after_train")
            self._settle()
            if reason:
                self.trial.cancel(f"Cancelled at step {self.step}: {reason}")
        except Exception as error:
            self._call("on_error", error)
            raise
        finally:
            self.books.close()
            self._call("close")

    def _loop(self) -> str | None:
        """Gives the reason, if the run was cancelled."""
        options, scale, trial = self.options, self.scale, self.trial
        end = timing.last_step(self.config, scale)
        log_every, eval_every = scale.every(options.log_every), scale.every(options.eval_every)
        check_every = 1 if trial.world_size == 1 else scale.every(options.cancel_check_every)
        reported = trial.context.resume.reports > 0 and trial.context.resume.step == self.step
        is_branch = trial.context.resume.parent is not None  # its callbacks hear what they would have alone
        if not reported and trial.context.resume.source and self.step == end and end % self.data.per_epoch:
            self._call("after_epoch")
        if not reported and (self.step >= end or (self.step == 0 and options.eval_at_start and eval_every)):
            self._report(last=self.step >= end)
        elif (
            not reported and trial.context.resume.source and self._is_evaluated(eval_every)
        ):  # a fork point comes first
            self._report(last=False, validate=_due(self.step, eval_every))
        first = self.step + 1
        self.model.train()
        optimizers.set_mode(self.optimizer, training=True)
        self.meter.restart(self.position.examples, self.position.tokens)
        for step, data in enumerate(self.data.stream(range(first, end + 1)), start=first):
            self.position.step = step
            if (step == first and not is_branch) or (step - 1) % self.data.per_epoch == 0:
                self._call("before_epoch")
            self._call("before_step")
            self._train_step(data)
            self._call("after_step")
            if step % self.data.per_epoch == 0:
                self._call("after_epoch")
            if _due(step, log_every):
                self.books.flush()
            reason = self._agreed_reason() if _due(step, check_every) else None
            if not reason and (step == end or self._is_evaluated(eval_every)):
                trial.context.reporter.offer_fork(step, self._save)
            if step == end and step % self.data.per_epoch:
                self._call("after_epoch")
                self._saved_step = -1 if self.callbacks else self._saved_step
            if step == end or reason:
                self._report(last=True)
                return reason if step < end else None
            if self._is_evaluated(eval_every):
                self._report(last=False, validate=_due(step, eval_every))
            else:
                trial.heartbeat(step, self._save, due=self._checkpoint_due())
        return None

    def _is_evaluated(self, every: int | None) -> bool:
        return bool(every and self.step and (_due(self.step, every) or self.evaluators.due(self.step)))

    def _train_step(self, data: StepData) -> None:
        position, factor = self.position, self.schedule.factor(self.step)
        count, tokens = (
            self.peers.total(data.count, data.tokens) if self.strategy.data_size > 1 else (data.count, data.tokens)
        )
        position.examples += data.examples
        position.tokens += tokens
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.record("train/lr", self.config.optimizer.lr * factor, "max")
        self.record("train/examples", position.examples, "max")
        self.record(TOKENS, position.tokens, "max")
        self.record("train/progress", self.step / self.total_steps, "max")
        if count == 0 or any(start <= self.step < stop for start, stop in self.options.skip_steps):
            return
        self.record("train/loss", self.strategy.accumulate(data, count, self.scaler.scale), "sum")
        self.scaler.unscale_(self.optimizer)
        self.record(
            "train/grad_norm", self.strategy.clip(list(self.parameters.values()), self.options.grad_clip), "max"
        )
        self._call("before_update")
        with self.strategy.updating(self.record):
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)

    def _report(self, last: bool, validate: bool = True) -> None:
        self._settle()
        optimizers.set_mode(self.optimizer, training=False)  # until the weights have been exported
        metrics = {} if self.position.loss is None else {"train/loss": self.position.loss}
        if self.options.eval_every != "never":
            self.model.eval()
            with torch.no_grad(), separate_randomness(self.trial.seed):
                metrics |= self.task.evaluate(self) if validate else {}
                metrics |= self.evaluators.run(self.step, validate, last)
            self.model.train()
        if metrics.get("eval/loss", math.inf) < (self.position.best or {}).get("eval/loss", math.inf):
            self.position.best = {"step": self.step, **metrics}
        self._call("on_metrics", self.step, dict(metrics))
        self.meter.print(self.step, metrics)
        # A run with a hard stop leaves a checkpoint, for `train.load`.
        due = self.options.hard_stop is not None and self._saved_step != self.step if last else self._checkpoint_due()
        progress = self.step / self.total_steps if self.total_steps else 1.0
        tokens = self.position.tokens
        metrics |= {PARAMETERS: self.size, TOKENS: tokens, FLOPS: float(self.flops_per_token * tokens)}
        self.trial.report(metrics, self.step, self._save, export=self._export, progress=progress, due=due, last=last)
        optimizers.set_mode(self.optimizer, training=not last)
        self.meter.restart(self.position.examples, self.position.tokens)

    def predict(self, examples: Examples, measure: Measure, order: Sequence[int] | None = None) -> torch.Tensor:
        """One row for each example, each exactly once, on every rank. `order` lets similar lengths share a batch."""
        rank, workers = self.strategy.data_rank, self.strategy.data_size
        size = self.options.eval_size(self.trial.world_size)
        order = range(len(examples)) if order is None else order
        own, parts = order[rank::workers], []
        for start in range(0, math.ceil(len(order) / workers), size):
            indices = own[start : start + size]  # a worker that has run out still joins the others' collective calls
            parts.append(self.strategy.measure(examples.batch(indices or order[:1]), measure)[: len(indices)])
        measured = self.strategy.measured(torch.cat(parts).cpu().double())
        rows = torch.empty(len(examples), measured[0].shape[1], dtype=torch.float64)
        for other, theirs in enumerate(measured):
            rows[list(order[other::workers])] = theirs
        return rows

    def _schedule(self) -> Schedule:
        options = self.config.optimizer
        warmup = self.scale.steps(options.warmup)
        if warmup > self.total_steps > 0:
            self.trial.warn(f"optimizer.warmup, {warmup} steps, is longer than the run of {self.total_steps}.")
        if len(self.task.examples) < self.options.batch_size and self.total_steps:
            self.trial.warn(f"There are {len(self.task.examples)} examples, so each epoch is one short batch.")
        return timing.schedule_of(options, self.scale)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, hook)(self, *arguments)

    def _deliver(self, steps: dict[int, dict[str, float]]) -> None:
        self.meter.add_throughput(steps[max(steps)])
        for step, metrics in steps.items():
            self.position.loss = loss = metrics.get("train/loss", self.position.loss)
            if loss is not None and not math.isfinite(loss):
                self._diverged = self._diverged or f"train/loss was {loss} at step {step}."
            self._call("on_metrics", step, dict(metrics))
        self.meter.log(steps)

    def _settle(self) -> None:
        """Deliver every metric so far. All ranks then know alike whether the loss has diverged."""
        self.books.drain()
        if self._diverged:
            raise Diverged(self._diverged)

    def _agreed_reason(self) -> str | None:
        flags = self.peers.gather((self._reason, self._diverged))
        if any(diverged for _, diverged in flags):
            self._settle()
        return next((reason for reason, _ in flags if reason), None)

    def _checkpoint_due(self) -> bool:
        every = self.options.checkpoint_every
        if is_wall_time(every):
            return time.monotonic() - self._saved_at >= parse_seconds(every)
        return _due(self.step, self.scale.every(every))

    def _save(self, folder: Path) -> None:
        self._settle()
        checkpoints.save(self, folder)
        self._call("after_save", folder)
        if self.trial.context.fork_plan.at and unsaved_state(self.callbacks) != self._fresh:
            self.trial.context.forks.saves_all_state = False
        self._saved_at, self._saved_step = time.monotonic(), self.step

    def _export(self, folder: Path) -> None:
        weights = self.strategy.whole_weights()
        if self.trial.rank == 0:
            self.task.export(weights, folder)


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
